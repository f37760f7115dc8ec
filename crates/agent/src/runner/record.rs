//! Reads a task's `WORK_DIR` files into its report.

use super::emits::Emits;
use super::output::Capped;
use super::removals::Removals;
use super::timestamp::parse_timestamp_line;
use super::work_dir::{WorkDir, WorkFile};
use crate::files::total_bytes;
use crate::wire::{RunnerConfig, Writes, vtask_path};
use scalebox_model::{Cause, Details, Outcome, TextReader, limits};
use scalebox_protocol::{Report, VtaskDir};
use serde_json::{Map, Value};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MOST_NOTES: usize = 20;

struct ReportBuilder<'a> {
    config: &'a RunnerConfig,
    report: &'a mut Report,
    writes: &'a mut Writes,
    emits: Emits,
    removals: Removals,
    custom_text: Capped,
    /// The bytes of the timestamps and file names that are listed so far.
    listed_bytes: usize,
}

pub fn has_files(config: &RunnerConfig, vtask_dir: Option<VtaskDir>) -> bool {
    let entries = vtask_dir.and_then(|dir| vtask_path(&config.paths.apps_dir, dir).read_dir().ok());
    entries.is_some_and(|mut entries| entries.next().is_some())
}

/// Fails an attempt that has succeeded so far. For one that has failed already, the message becomes a note.
pub fn fail(report: &mut Report, outcome: Outcome, message: String) {
    let details = report.measured.details_mut();
    if report.outcome.is_success() {
        (report.outcome, details.message) = (outcome, Some(message));
    } else {
        details.notes.push(message);
    }
}

/// Completes a report whose outcome is the script's own, and clears the files. Says roughly how much memory that took.
pub fn collect(
    config: &RunnerConfig,
    work_dir: &mut WorkDir,
    emits: Emits,
    report: &mut Report,
    writes: &mut Writes,
) -> usize {
    let mut record = ReportBuilder {
        config,
        report,
        writes,
        emits,
        removals: Removals::default(),
        custom_text: Capped::new(&config.output),
        listed_bytes: 0,
    };
    let files = work_dir.present();
    for &file in &files {
        if let Err(cause) = record.read(file, &work_dir.path_of(file)) {
            record.complain(file, &cause);
        }
    }
    work_dir.remove(&files);
    let ReportBuilder { report, emits, removals, custom_text, listed_bytes, .. } = record;
    let custom_text = custom_text.finish();
    let memory = emits.memory() + removals.memory() + custom_text.len() + listed_bytes;
    report.removals = removals.after_commit;
    if !custom_text.is_empty() {
        report.measured.details_mut().custom_text = String::from_utf8_lossy(&custom_text).into();
    }
    if report.outcome.is_success() {
        report.emits = emits.tasks;
    }
    memory
}

impl ReportBuilder<'_> {
    fn details(&mut self) -> &mut Details {
        self.report.measured.details_mut()
    }

    /// Only follow-on tasks that cannot be read fail the task.
    fn complain(&mut self, file: WorkFile, cause: &str) {
        let text = format!("{file}: {}", cause.chars().take(500).collect::<String>());
        if file == WorkFile::SinkTasks && self.report.outcome.is_success() {
            self.report.outcome = Outcome::of(Cause::BadFollowOn);
            self.details().message = Some(text);
        } else if self.details().notes.len() < MOST_NOTES {
            self.details().notes.push(text);
        }
    }

    fn read(&mut self, file: WorkFile, path: &Path) -> Result<(), String> {
        let (mut bytes, length) = open_regular(path).map_err(|error| error.to_string())?;
        // The runner has written these two itself, so they are not read.
        if !matches!(file, WorkFile::BatchTasks | WorkFile::Gathered) {
            self.writes.add_work_file(path);
        }
        let mut input = TextReader::new(&bytes);
        match file {
            WorkFile::BatchTasks | WorkFile::Gathered => Ok(()),
            WorkFile::SinkTasks | WorkFile::RemovedFiles if !self.report.outcome.is_success() => Ok(()),
            WorkFile::SinkTasks => self.emits.add_lines(self.config, input),
            WorkFile::RemovedFiles => self.each_line(file, input, |record, line| {
                record.removals.add(&record.config.paths, OsStr::from_bytes(line).as_ref())
            }),
            WorkFile::Timestamps => {
                self.each_line(file, input, |record, line| record.add_timestamp(&String::from_utf8_lossy(line)))
            }
            WorkFile::InputFiles | WorkFile::OutputFiles => {
                self.each_line(file, input, |record, line| record.add_file(file == WorkFile::InputFiles, line))
            }
            WorkFile::NetworkFiles => self.each_line(file, input, Self::add_traffic),
            WorkFile::AuxOut | WorkFile::CustomOut if length > limits::RECORD_MAP_BYTES as u64 => {
                self.custom_text.push_file(&mut bytes).map_err(|error| error.to_string())
            }
            WorkFile::AuxOut | WorkFile::CustomOut => {
                io::copy(&mut input, &mut self.custom_text).map(drop).map_err(|error| error.to_string())
            }
            WorkFile::ExecJson | WorkFile::ExecYaml => {
                let text = read_text(input)?;
                parse_map(&text, file).map(|fields| self.add_execution(file, &fields)).inspect_err(|_| {
                    if let Some(code) = salvage_status(&text).filter(|_| self.report.outcome.is_success()) {
                        self.report.outcome = Outcome::exit(code);
                    }
                })
            }
            WorkFile::ExtraAttrs => {
                self.details().extra_attrs = Some(Value::Object(parse_map(&read_text(input)?, file)?).to_string());
                Ok(())
            }
        }
    }

    fn each_line(
        &mut self,
        file: WorkFile,
        mut input: impl BufRead,
        mut take: impl FnMut(&mut Self, &[u8]) -> Result<(), String>,
    ) -> Result<(), String> {
        const MOST_BYTES: u64 = limits::RECORD_LINE_BYTES;
        let mut buffer = Vec::new();
        for number in 1.. {
            buffer.clear();
            match input.by_ref().take(MOST_BYTES).read_until(b'\n', &mut buffer).map_err(|error| error.to_string())? {
                0 => break,
                length if length as u64 == MOST_BYTES => {
                    return Err(format!("line {number}: past the limit of {MOST_BYTES} bytes"));
                }
                _ => {}
            }
            let line = buffer.strip_suffix(b"\n").unwrap_or(&buffer);
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            if !line.trim_ascii().is_empty()
                && !line.starts_with(b"#")
                && let Err(cause) = take(self, line)
            {
                self.complain(file, &format!("line {number}: {cause}"));
            }
        }
        Ok(())
    }

    fn may_list(&mut self, listed: usize, bytes: usize) -> bool {
        let fits = listed < limits::LISTED_ITEMS && self.listed_bytes + bytes <= limits::LISTED_BYTES;
        self.listed_bytes += if fits { bytes } else { 0 };
        fits
    }

    fn add_timestamp(&mut self, line: &str) -> Result<(), String> {
        let listed = self.details().timestamps.len();
        if !self.may_list(listed, line.len()) {
            return Err(format!(
                "past the limit of {} timestamps or {} bytes",
                limits::LISTED_ITEMS,
                limits::LISTED_BYTES
            ));
        }
        self.details().timestamps.push(parse_timestamp_line(line)?);
        Ok(())
    }

    /// `PATH[,bytes]`. Its bytes count even if there is no room to list it.
    fn add_file(&mut self, is_input: bool, line: &[u8]) -> Result<(), String> {
        let stated = line.iter().rposition(|&byte| byte == b',').and_then(|comma| {
            Some((&line[..comma], str::from_utf8(&line[comma + 1..]).ok()?.trim().parse::<u64>().ok()?))
        });
        let path = Path::new(OsStr::from_bytes(stated.map_or(line, |(path, _)| path)));
        if !is_input {
            self.writes.declare(self.config, path);
        }
        let details = self.details();
        let listed = if is_input { details.input_files.len() } else { details.output_files.len() };
        let (may_list, details) = (self.may_list(listed, line.len()), self.details());
        let (files, total) = match is_input {
            true => (&mut details.input_files, &mut details.input_bytes),
            false => (&mut details.output_files, &mut details.output_bytes),
        };
        if may_list {
            files.push(path.to_string_lossy().into());
        }
        let bytes = stated.map_or_else(|| total_bytes(path), |(_, bytes)| Ok(bytes));
        *total = total.saturating_add(bytes.map_err(|error| format!("{}: {error}", path.display()))?);
        Ok(())
    }

    /// `DIRECTION,HOST,SIZE[,REMOTE_PATH[,REMOTE_BYTES]]`, where SIZE is a count of bytes or a path to measure.
    fn add_traffic(&mut self, line: &[u8]) -> Result<(), String> {
        let fields: Vec<_> = line.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).collect();
        let [direction @ (b"from" | b"to"), host @ [_, ..], size @ [_, ..], ..] = fields[..] else {
            return Err("it is not `from,HOST,SIZE` or `to,HOST,SIZE`".into());
        };
        let (host, path) = (String::from_utf8_lossy(host).into_owned(), Path::new(OsStr::from_bytes(size)));
        let stated = str::from_utf8(size).ok().and_then(|text| text.parse().ok());
        let bytes =
            stated.map_or_else(|| total_bytes(path), Ok).map_err(|error| format!("{}: {error}", path.display()))?;
        let (listed, is_listed) = (self.details().network.len(), self.details().network.contains_key(&host));
        if !is_listed && !self.may_list(listed, host.len()) {
            return Err(format!("past the limit of {} hosts or {} bytes", limits::LISTED_ITEMS, limits::LISTED_BYTES));
        }
        let traffic = self.details().network.entry(host).or_default();
        let total = if direction == b"from" { &mut traffic.received_bytes } else { &mut traffic.sent_bytes };
        *total = total.saturating_add(bytes);
        Ok(())
    }

    /// Stated totals come last, so that they replace what was summed.
    fn add_execution(&mut self, file: WorkFile, fields: &Map<String, Value>) {
        for name in ["inputFiles", "outputFiles", "timestamps", "userText", "inputBytes", "outputBytes", "statusCode"] {
            let values = fields.get(name).map_or(&[][..], |value| match value {
                Value::Array(items) => items,
                single => std::slice::from_ref(single),
            });
            for value in values.iter().filter(|value| !value.is_null()) {
                let text = value.as_str().map_or_else(|| value.to_string(), String::from);
                if let Err(cause) = self.add_field(name, &text) {
                    self.complain(file, &format!("{name}: {cause}"));
                }
            }
        }
    }

    fn add_field(&mut self, name: &str, text: &str) -> Result<(), String> {
        let not_a_number = |_| format!("`{text}` is not a whole number");
        match name {
            "inputFiles" | "outputFiles" => self.add_file(name == "inputFiles", text.as_bytes())?,
            "timestamps" => self.add_timestamp(text)?,
            "userText" => self.custom_text.push(text.as_bytes()),
            "inputBytes" => self.details().input_bytes = text.trim().parse().map_err(not_a_number)?,
            "outputBytes" => self.details().output_bytes = text.trim().parse().map_err(not_a_number)?,
            _ if self.report.outcome.is_success() => {
                self.report.outcome = Outcome::exit(text.trim().parse().map_err(not_a_number)?);
            }
            _ => {}
        }
        Ok(())
    }
}

/// The file and its length. Opening a named pipe would wait for ever.
fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    match path.metadata()? {
        found if found.is_file() => Ok((File::open(path)?, found.len())),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

fn read_text(input: impl Read) -> Result<String, String> {
    let mut bytes = Vec::new();
    input.take(limits::RECORD_MAP_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn parse_map(text: &str, file: WorkFile) -> Result<Map<String, Value>, String> {
    match file {
        _ if text.len() > limits::RECORD_MAP_BYTES => {
            Err(format!("past the limit of {} bytes", limits::RECORD_MAP_BYTES))
        }
        _ if text.trim().is_empty() => Ok(Map::new()),
        WorkFile::ExecJson => serde_json::from_str(text).map_err(|error| error.to_string()),
        _ => serde_saphyr::from_str(text).map_err(|error| error.to_string()),
    }
}

/// The first failure that a broken file states. A stray quote in `userText` must not turn it into a success.
fn salvage_status(text: &str) -> Option<i32> {
    let number = |rest: &str| {
        let value = rest.trim_start_matches(['"', '\'', ':', ' ', '\t']);
        value.split(|c: char| !c.is_ascii_digit() && c != '-').next()?.parse().ok()
    };
    text.split("statusCode").skip(1).filter_map(number).find(|&code| code != 0)
}
