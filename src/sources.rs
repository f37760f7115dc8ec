//! Input as GNU parallel takes it: lists after `:::`, files after `::::`, columns and header rows.

use crate::output;
use anyhow::{Context as _, Result, ensure};
use regex::bytes::Regex;
use scalebox_model::{Columns, TextReader, limits, without_bom};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub type Rows = Box<dyn Iterator<Item = Result<Columns>> + Send>;

pub struct Source {
    origin: Origin,
    /// Its values go side by side with those of the source before it, and not in every combination.
    is_linked: bool,
}

enum Origin {
    Words(Vec<OsString>),
    /// `-` is standard input.
    File(PathBuf),
}

pub fn starts_a_source(word: &OsStr) -> bool {
    matches!(word.as_bytes(), b":::" | b":::+" | b"::::" | b"::::+")
}

impl Source {
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self { origin: Origin::File(path.into()), is_linked: false }
    }

    /// The sources in these words, of which the first starts one.
    pub fn all_in(words: &[OsString]) -> Vec<Self> {
        let mut sources = Vec::new();
        for list in words.chunk_by(|_, next| !starts_a_source(next)) {
            let (mark, values) = (list[0].as_bytes(), &list[1..]);
            let origins = match mark.starts_with(b"::::") {
                true => values.iter().map(|path| Origin::File(path.into())).collect(),
                false => vec![Origin::Words(values.into())],
            };
            for origin in origins {
                sources.push(Self { origin, is_linked: mark.ends_with(b"+") && !sources.is_empty() });
            }
        }
        sources
    }

    fn open(self, format: &Format) -> Result<Lines> {
        let mut format = format.clone();
        let (reader, name): (Box<dyn Read + Send>, _) = match self.origin {
            Origin::Words(words) => {
                if std::mem::take(&mut format.tidies_files) {
                    format.delimiter = vec![0];
                }
                let text: Vec<_> =
                    words.iter().flat_map(|word| [word.as_bytes(), &format.delimiter].concat()).collect();
                (Box::new(Cursor::new(text)), "the list after `:::`".into())
            }
            Origin::File(path) if path == OsStr::new("-") => (Box::new(io::stdin()), "standard input".into()),
            Origin::File(path) => {
                let name = path.display().to_string();
                (Box::new(File::open(&path).with_context(|| format!("cannot read {name}"))?), name)
            }
        };
        let reader: Box<dyn BufRead + Send> =
            if format.tidies_files { Box::new(TextReader::new(reader)) } else { Box::new(BufReader::new(reader)) };
        Ok(Lines { reader, name, format, count: 0, has_warned: false })
    }
}

/// Cuts a line into columns.
#[derive(Clone)]
pub struct Separator {
    regex: Regex,
    trims: bool,
}

impl Separator {
    /// `--colsep`.
    pub fn parse(pattern: &str) -> Result<Self, String> {
        let regex = limits::regex(pattern)?;
        match regex.is_match(b"") {
            true => Err("it is a regex that matches between any two characters; for a bar, write '\\|'".into()),
            false => Ok(Self { regex, trims: true }),
        }
    }

    /// For a table that has a header row and names no separator.
    pub fn tab() -> Self {
        Self { regex: Regex::new("\t").expect("a valid regex"), trims: false }
    }

    pub fn split(&self, line: &[u8]) -> Columns {
        self.regex.split(line).map(|column| if self.trims { column.trim_ascii() } else { column }.into()).collect()
    }

    pub fn names(&self, header: &[u8]) -> Vec<String> {
        let name = |column: &[u8]| String::from_utf8_lossy(column.trim_ascii()).into_owned();
        self.regex.split(without_bom(header)).map(name).collect()
    }
}

#[derive(Clone)]
pub struct Format {
    pub delimiter: Vec<u8>,
    pub separator: Option<Separator>,
    /// Each source's first line names its columns.
    pub has_header: bool,
    pub skips_blank_lines: bool,
    /// As `run` reads its lines: a file loses its blank lines, CRs and byte order marks, and a list is taken word by
    /// word.
    pub tidies_files: bool,
    /// All sources go side by side, and the shorter ones start again.
    pub links_all: bool,
}

struct Lines {
    reader: Box<dyn BufRead + Send>,
    name: String,
    format: Format,
    count: u64,
    has_warned: bool,
}

impl Lines {
    fn read_line(&mut self) -> Result<Option<Vec<u8>>> {
        let (mut line, delimiter) = (Vec::new(), &self.format.delimiter);
        let last = *delimiter.last().expect("a delimiter is not empty");
        let mut reader = (&mut self.reader).take(limits::TASK_LINE_BYTES as u64);
        while !line.ends_with(delimiter) {
            if reader.read_until(last, &mut line).with_context(|| format!("cannot read {}", self.name))? == 0 {
                let (name, number, most) = (&self.name, self.count + 1, limits::TASK_LINE_BYTES);
                ensure!(line.len() < most, "{name}, line {number}: it is past the limit of {most} bytes");
                return Ok(Some(line).filter(|line| !line.is_empty()));
            }
        }
        self.count += 1;
        line.truncate(line.len() - delimiter.len());
        Ok(Some(line))
    }

    fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(mut line) = self.read_line()? {
            if self.format.tidies_files {
                line = without_bom(line.strip_suffix(b"\r").unwrap_or(&line)).into();
            }
            if line.contains(&0) {
                if !std::mem::replace(&mut self.has_warned, true) {
                    output::warn(&[format!(
                        "{} holds NUL bytes, which are passed as \\0; -0 ends lines at them",
                        self.name
                    )]);
                }
                line = line.split(|&byte| byte == 0).collect::<Vec<_>>().join(&b"\\0"[..]);
            }
            if !((self.format.skips_blank_lines || self.format.tidies_files) && line.trim_ascii().is_empty()) {
                return Ok(Some(line));
            }
        }
        Ok(None)
    }

    fn rows(mut self) -> Rows {
        Box::new(std::iter::from_fn(move || {
            let line = self.next_line().transpose()?;
            Some(
                line.map(|line| {
                    self.format.separator.as_ref().map_or_else(|| vec![line.clone()], |it| it.split(&line))
                }),
            )
        }))
    }
}

/// The columns' names, and a row for each combination. The first source is read as its rows are taken, unless all
/// are linked.
pub fn open(sources: Vec<Source>, mut format: Format) -> Result<(Vec<String>, Rows)> {
    if format.has_header {
        format.separator.get_or_insert_with(Separator::tab);
    }
    let (mut names, mut opened) = (Vec::new(), Vec::new());
    for source in sources {
        let (is_linked, mut lines) = (source.is_linked, source.open(&format)?);
        if let Some(separator) = format.separator.as_ref().filter(|_| format.has_header) {
            names.extend(lines.next_line()?.iter().flat_map(|header| separator.names(header)));
        }
        opened.push((is_linked, lines.rows()));
    }
    let rows = match opened.len() {
        1 => opened.remove(0).1,
        _ if format.links_all => {
            side_by_side(opened.into_iter().map(|(_, rows)| rows.collect()).collect::<Result<_>>()?)?
        }
        _ => combinations(opened)?,
    };
    Ok((names, rows))
}

fn side_by_side(sources: Vec<Vec<Columns>>) -> Result<Rows> {
    let longest = sources.iter().map(Vec::len).max().unwrap_or(0);
    ensure!(longest == 0 || sources.iter().all(|rows| !rows.is_empty()), "--link: one of the sources is empty");
    let row = move |index: usize| Ok(sources.iter().flat_map(|rows| rows[index % rows.len()].clone()).collect());
    Ok(Box::new((0..longest).map(row)))
}

/// Beside a source with values, an empty one counts as one empty value. Linked sources end with the shortest.
fn combinations(sources: Vec<(bool, Rows)>) -> Result<Rows> {
    let (mut groups, mut has_values) = (Vec::<Rows>::new(), false);
    for (is_linked, mut rows) in sources {
        let first = rows.next();
        has_values |= first.is_some();
        let rows = std::iter::once(first.unwrap_or_else(|| Ok(vec![Vec::new()]))).chain(rows);
        let group: Rows = match groups.pop_if(|_| is_linked) {
            Some(before) => {
                Box::new(before.zip(rows).map(|(left, right)| Ok([left?, right?].into_iter().flatten().collect())))
            }
            None => Box::new(rows),
        };
        groups.push(group);
    }
    let combine = |outer: Rows, inner: Rows| -> Result<Rows> {
        let inner: std::sync::Arc<[Columns]> = inner.collect::<Result<_>>()?;
        Ok(Box::new(outer.flat_map(move |left| -> Rows {
            let inner = inner.clone();
            match left {
                Ok(left) => Box::new((0..inner.len()).map(move |at| Ok([&left[..], &inner[at]].concat()))),
                Err(error) => Box::new(std::iter::once(Err(error))),
            }
        })))
    };
    let start: Rows = Box::new(std::iter::empty());
    let mut groups = groups.into_iter().filter(|_| has_values);
    let first = groups.next().unwrap_or(start);
    groups.try_fold(first, combine)
}
