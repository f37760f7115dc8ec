//! A module's `log`: a file that gets all that a task prints, in the order in which the runner reads it.

use super::record;
use super::slot::Prepared;
use crate::wire::RunnerConfig;
use scalebox_model::{Cause, Outcome, TaskValues, is_shared_log, log_path};
use scalebox_protocol::{Assignment, Report};
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

pub struct TaskLog {
    path: PathBuf,
    on_host: String,
    attempt: u32,
    is_shared: bool,
    /// It is opened when first needed, since a resident script may hold more tasks than there are descriptors.
    file: Option<File>,
    failure: Option<String>,
}

impl TaskLog {
    /// Call it in the task's start directory. None for a module with no `log`.
    pub fn of(config: &RunnerConfig, task: &Assignment, prepared: &Prepared) -> Result<Option<Self>, String> {
        let Some(template) = &config.log else { return Ok(None) };
        let dir = std::env::current_dir().map_err(|error| format!("cannot find the log's directory: {error}"))?;
        let values = TaskValues { body: &task.body.0, fields: &task.fields, lists: &prepared.lists };
        let mut path = log_path(template, task.task.0, values, &prepared.paths, &dir.to_string_lossy())?;
        path.extend(task.gang.iter().filter(|member| member.rank > 0).map(|member| format!(".{}", member.rank)));
        let path: PathBuf = dir.join(path).components().collect();
        let on_host = config.paths.to_host.on_host(&path).ok_or_else(|| {
            format!("the log {} would be lost with its container: put it in a volume", path.display())
        })?;
        let (on_host, is_shared) = (on_host.to_string_lossy().into(), is_shared_log(template));
        Ok(Some(Self { path, on_host, attempt: task.number, is_shared, file: None, failure: None }))
    }

    /// So that a task whose log cannot be written does not start.
    pub fn opened(mut self) -> Result<Self, String> {
        self.push(&[]);
        self.failure.take().map_or(Ok(self), Err)
    }

    /// A first attempt starts its own log afresh. A later one keeps what the failures before it have printed.
    fn open(&self) -> io::Result<File> {
        self.path.parent().map(std::fs::create_dir_all).transpose()?;
        let mut file = File::options().append(true).create(true).open(&self.path)?;
        if !self.is_shared && file.metadata()?.len() > 0 {
            match self.attempt {
                1 => file.set_len(0)?,
                number => file.write_all(format!("\n[scalebox: attempt {number}]\n").as_bytes())?,
            }
        }
        Ok(file)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if self.has_failed() {
            return;
        }
        let file = self.file.take().map_or_else(|| self.open(), Ok);
        if let Err(error) = file.and_then(|file| self.file.insert(file).write_all(bytes)) {
            self.failure = Some(format!("cannot write the log {}: {error}", self.on_host));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// A log with a gap fails the attempt.
    pub fn finish(mut self, report: &mut Report) {
        self.push(&[]);
        if let Some(message) = self.failure {
            match report.outcome.cause {
                Cause::OutputLimit => report.measured.details_mut().message = Some(message),
                _ => record::fail(report, Outcome::of(Cause::OutputLimit), message),
            }
        }
        report.measured.details_mut().log = Some(self.on_host);
    }
}
