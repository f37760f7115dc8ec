//! `--joblog`: a line for each job that has ended, from which `--resume` goes on.

use super::printer::Record;
use anyhow::{Context as _, Result, ensure};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

pub const HEADINGS: [&str; 9] =
    ["Seq", "Host", "Starttime", "JobRuntime", "Send", "Receive", "Exitval", "Signal", "Command"];

pub struct JobLog {
    /// `-` is standard output.
    path: PathBuf,
    appends: bool,
    file: Option<File>,
}

impl JobLog {
    pub fn new(name: &OsStr, resumes: bool) -> Self {
        let appended = name.as_bytes().strip_prefix(b"+").map(OsStr::from_bytes);
        Self { path: appended.unwrap_or(name).into(), appends: appended.is_some() || resumes, file: None }
    }

    /// The numbers of the jobs that it lists.
    pub fn ended_jobs(&self, only_successes: bool) -> Result<HashSet<u64>> {
        let (mut jobs, name) = (HashSet::new(), self.path.display());
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(jobs),
            file => file.with_context(|| format!("cannot read {name}"))?,
        };
        for (index, line) in BufReader::new(file).split(b'\n').enumerate() {
            let line = line.with_context(|| format!("cannot read {name}"))?;
            let line = String::from_utf8_lossy(&line);
            let fields: Vec<_> = line.splitn(HEADINGS.len(), '\t').collect();
            let number = fields[0].parse::<u64>().ok();
            ensure!(index > 0 || number.is_some() || fields[0] == HEADINGS[0], "{name} is not a job log");
            // A crash may have cut a line short.
            if let (Some(number), [.., code, signal, _], 9) = (number, &fields[..], fields.len())
                && (!only_successes || [*code, *signal] == ["0", "0"])
            {
                jobs.insert(number);
            }
        }
        Ok(jobs)
    }

    pub fn is_on_stdout(&self) -> bool {
        self.path == OsStr::new("-")
    }

    /// Gives the text that comes before the first job's line.
    pub fn open(&mut self) -> Result<Vec<u8>> {
        let headings = (HEADINGS.join("\t") + "\n").into_bytes();
        if self.is_on_stdout() {
            return Ok(headings);
        }
        let mut options = File::options();
        options.create(true).write(true).read(self.appends).append(self.appends).truncate(!self.appends);
        let file = options.open(&self.path).with_context(|| format!("cannot write {}", self.path.display()))?;
        let file = self.file.insert(file);
        let Some(last) = file.metadata()?.len().checked_sub(1).filter(|_| self.appends) else { return Ok(headings) };
        let mut byte = [0];
        file.read_exact_at(&mut byte, last)?;
        Ok(if byte == *b"\n" { Vec::new() } else { b"\n".into() })
    }

    pub fn write(&mut self, lines: &[u8]) -> Result<()> {
        let written = self.file.as_mut().map_or(Ok(()), |file| file.write_all(lines));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// A line break in the command is written as NUL, so that a job stays one line.
pub fn line(record: &Record) -> Vec<u8> {
    let mut fields = record.fields();
    fields[3] = format!("{:>10.3}", record.seconds).into();
    let line = fields.join(&b'\t').into_iter().map(|byte| if byte == b'\n' { 0 } else { byte });
    line.chain([b'\n']).collect()
}
