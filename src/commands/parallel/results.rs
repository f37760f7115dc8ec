//! `--results`: the jobs' outputs go to files, or into one table.

use super::command::{Job, Notation, refuse_perl, uses_slot};
use super::joblog::HEADINGS;
use super::printer::Record;
use crate::output;
use anyhow::{Context as _, Result};
use scalebox_model::JobTemplate;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

const FILE_NAME_BYTES: usize = 255;

pub enum Results {
    Files(Files),
    Table(Table),
}

impl Results {
    pub fn new(name: &OsStr, notation: &Notation) -> Result<Self> {
        refuse_perl(name.as_bytes())?;
        let (template, notation) = (notation.template(name.as_bytes()), notation.clone());
        let style = match Path::new(name).extension().map(OsStr::as_bytes) {
            _ if template.placeholders().next().is_some() => None,
            Some(b"csv") => Some(Style::Separated(b',')),
            Some(b"tsv") => Some(Style::Separated(b'\t')),
            Some(b"json") => Some(Style::Json),
            _ => None,
        };
        Ok(match style {
            Some(style) => {
                Self::Table(Table { path: name.into(), style, names: notation.names, file: None, is_new: true })
            }
            None => Self::Files(Files { template, notation }),
        })
    }
}

#[derive(Clone)]
pub struct Files {
    template: JobTemplate,
    notation: Notation,
}

impl Files {
    pub fn uses_slot(&self) -> bool {
        uses_slot(&self.template)
    }

    /// Where the job's standard output, standard error and number go.
    fn paths(&self, job: &Job, slot: u32) -> [PathBuf; 3] {
        let mut name = self.notation.text(&self.template, job, slot);
        if self.template.placeholders().next().is_none() {
            // Each column gives two directories, its name and its value, and they are sorted by name.
            let per_row = job.columns.len().div_ceil(job.rows);
            let heading = |at: usize| self.notation.names.get(at).cloned().unwrap_or_else(|| (at + 1).to_string());
            for row in job.columns.chunks(per_row) {
                let mut columns: Vec<_> = row.iter().enumerate().map(|(at, value)| (heading(at), value)).collect();
                columns.sort_by_key(|(heading, _)| (heading.parse::<usize>().unwrap_or(0), heading.clone()));
                let parts = columns.iter().flat_map(|(heading, value)| [heading.as_bytes(), value]);
                name.extend(parts.flat_map(|part| [b"/".to_vec(), file_name(part)]).flatten());
            }
            name.push(b'/');
        }
        let endings = if name.ends_with(b"/") { ["stdout", "stderr", "seq"] } else { ["", ".err", ".seq"] };
        endings.map(|ending| OsString::from_vec([&name, ending.as_bytes()].concat()).into())
    }

    pub fn has(&self, job: &Job) -> bool {
        self.paths(job, 1)[0].exists()
    }

    /// The standard output gets its name last, since `--resume` takes that file for a job that has ended.
    pub fn write(
        &self,
        job: &Job,
        slot: u32,
        stderr: &[u8],
        write_stdout: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let [stdout_path, stderr_path, number_path] = self.paths(job, slot);
        let write = || -> Result<()> {
            stdout_path.parent().map(fs::create_dir_all).transpose()?;
            fs::write(&stderr_path, stderr)?;
            write_stdout(&mut File::create(&number_path)?)?;
            fs::rename(&number_path, &stdout_path)?;
            Ok(fs::write(&number_path, job.number.to_string())?)
        };
        write().with_context(|| format!("cannot write {}", stdout_path.display()))
    }
}

fn file_name(value: &[u8]) -> Vec<u8> {
    let escaped = value.iter().flat_map(|byte| match byte {
        b'\\' => b"\\\\",
        b'/' => b"\\_",
        byte => std::slice::from_ref(byte),
    });
    escaped.take(FILE_NAME_BYTES).copied().collect()
}

#[derive(Clone, Copy)]
enum Style {
    Separated(u8),
    Json,
}

pub struct Table {
    /// `-.csv` is standard output.
    path: PathBuf,
    style: Style,
    names: Vec<String>,
    file: Option<File>,
    is_new: bool,
}

impl Table {
    /// A run that resumes keeps the rows of the earlier ones.
    pub fn open(&mut self, resumes: bool) -> Result<()> {
        if self.path.with_extension("") != OsStr::new("-") {
            let file = File::options().create(true).write(true).append(resumes).truncate(!resumes).open(&self.path);
            let file = self.file.insert(file.with_context(|| format!("cannot write {}", self.path.display()))?);
            self.is_new = file.metadata()?.len() == 0;
        }
        Ok(())
    }

    pub fn write(&mut self, job: &Job, record: &Record, stdout: &[u8], stderr: &[u8]) -> Result<()> {
        let text = match self.style {
            Style::Json => json_line(job, record, stdout, stderr),
            Style::Separated(separator) => {
                let mut text = Vec::new();
                if std::mem::take(&mut self.is_new) {
                    let name = |at: usize| self.names.get(at).cloned().unwrap_or_else(|| format!("V{}", at + 1));
                    let headings = HEADINGS.map(String::from).into_iter().chain((0..job.columns.len()).map(name));
                    text = csv_line(headings.chain(["Stdout".into(), "Stderr".into()]).map(Vec::from), separator);
                }
                let fields =
                    record.fields().into_iter().chain(job.columns.clone()).chain([stdout.into(), stderr.into()]);
                [text, csv_line(fields, separator)].concat()
            }
        };
        match &mut self.file {
            Some(file) => file.write_all(&text).with_context(|| format!("cannot write {}", self.path.display())),
            None => output::write(&text),
        }
    }
}

/// GNU parallel also quotes a field that only holds a space, which no CSV library here does.
fn csv_line(fields: impl Iterator<Item = Vec<u8>>, separator: u8) -> Vec<u8> {
    let quoted = |field: Vec<u8>| match field.iter().any(|&byte| byte <= b' ' || byte == b'"' || byte == separator) {
        true => [b"\"", &field.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..])[..], b"\""].concat(),
        false => field,
    };
    [fields.map(quoted).collect::<Vec<_>>().join(&separator), b"\n".into()].concat()
}

fn json_line(job: &Job, record: &Record, stdout: &[u8], stderr: &[u8]) -> Vec<u8> {
    let text = |bytes: &[u8]| serde_json::Value::from(String::from_utf8_lossy(bytes));
    let field = |(heading, value): (&str, Vec<u8>)| match heading {
        "Host" | "Command" => (heading.to_owned(), text(&value)),
        _ => (heading.to_owned(), serde_json::from_slice(&value).unwrap_or_default()),
    };
    let mut line: serde_json::Map<_, _> = HEADINGS.into_iter().zip(record.fields()).map(field).collect();
    line.insert("V".into(), job.columns.iter().map(|column| text(column)).collect());
    line.extend([("Stdout".into(), text(stdout)), ("Stderr".into(), text(stderr))]);
    format!("{}\n", serde_json::Value::from(line)).into()
}
