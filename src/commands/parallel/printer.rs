//! What becomes of a job's output and record: the terminal, `--results` and the job log, in the order that was asked for.

use super::command::{Command, Job, uses_slot};
use super::joblog::{self, JobLog};
use super::results::Results;
use crate::client::Client;
use crate::commands::task;
use crate::tags::Tagger;
use crate::{output, progress};
use anyhow::Result;
use scalebox_model::*;
use scalebox_protocol::{AttemptView, LiveOutput, OutputCursor, OutputPiece, marked_total, unread_part};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Arc;

const GATHERED_BYTES: usize = 64 << 10;
/// Past this much output that waits for its turn, more is left with the server until then.
const HELD_BYTES: usize = 32 << 20;
/// Under `--line-buffer`, a line this long is printed without waiting for its end.
const LONGEST_LINE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Buffering {
    Job,
    Line,
    None,
}

/// A job that will not run again.
pub struct Ended {
    pub job: Job,
    pub task: TaskId,
    pub outcome: Outcome,
    /// None for a job that was cancelled before it started.
    pub attempt: Option<AttemptId>,
    pub texts: Option<Texts>,
    /// Known if the printer [needs it](Printer::needs_details).
    pub details: RunDetails,
}

#[derive(Default)]
pub struct Texts {
    pub stdout: Text,
    pub stdout_chunks: u32,
    pub stderr: Text,
}

impl Texts {
    pub fn of(attempt: AttemptView) -> Self {
        Self { stdout: attempt.stdout, stdout_chunks: attempt.stdout_chunks, stderr: attempt.stderr }
    }
}

#[derive(Default)]
pub struct RunDetails {
    pub host: String,
    pub slot: u32,
    pub started: WallTime,
    pub seconds: f64,
    /// Why the platform has failed the job, where it has.
    pub message: Option<String>,
}

/// A job's row in the job log or a table of results.
pub struct Record<'a> {
    ended: &'a Ended,
    pub seconds: f64,
    printed: usize,
    command: Vec<u8>,
}

impl Record<'_> {
    /// In the order of [`joblog::HEADINGS`].
    pub fn fields(&self) -> [Vec<u8>; 9] {
        let Ended { job, outcome, details, .. } = self.ended;
        let (code, signal) = match outcome.cause {
            Cause::Signal | Cause::OutOfMemory => (0, outcome.code - 128),
            Cause::Timeout | Cause::Cancelled => (-1, libc::SIGTERM),
            _ => (outcome.code, 0),
        };
        [
            job.number.to_string().into(),
            if details.host == HEAD_HOST { ":" } else { &details.host }.into(),
            format!("{:.3}", details.started.0 as f64 / 1e6).into(),
            format!("{:.3}", self.seconds).into(),
            "0".into(),
            self.printed.to_string().into(),
            code.to_string().into(),
            signal.to_string().into(),
            self.command.clone(),
        ]
    }
}

/// How much of a running job's output has been printed.
struct Followed {
    cursor: OutputCursor,
    stdout: Tagger,
    stderr: Tagger,
}

pub struct Printer {
    command: Arc<Command>,
    tag: Option<JobTemplate>,
    pub buffering: Buffering,
    results: Option<Results>,
    joblog: Option<JobLog>,
    /// With `-k`, the jobs that have not been printed.
    order: Option<BTreeSet<u64>>,
    held: BTreeMap<u64, Ended>,
    held_bytes: usize,
    followed: BTreeMap<u64, Followed>,
    stdout: Vec<u8>,
    log_lines: Vec<u8>,
    pub delivered_bytes: usize,
}

impl Printer {
    pub fn new(command: Arc<Command>, tag: Option<JobTemplate>, buffering: Buffering, keeps_order: bool) -> Self {
        let (results, joblog, held, held_bytes, followed, stdout, log_lines) = Default::default();
        let order = keeps_order.then(BTreeSet::new);
        Self {
            command,
            tag,
            buffering,
            results,
            joblog,
            order,
            held,
            held_bytes,
            followed,
            stdout,
            log_lines,
            delivered_bytes: 0,
        }
    }

    /// Opens the files, so that one which cannot be written is found before any job runs.
    pub fn record_in(&mut self, results: Option<Results>, joblog: Option<JobLog>, resumes: bool) -> Result<()> {
        (self.results, self.joblog) = (results, joblog);
        if let Some(Results::Table(table)) = &mut self.results {
            table.open(resumes)?;
        }
        let start = self.joblog.as_mut().map(JobLog::open).transpose()?;
        self.log(start.unwrap_or_default());
        self.flush()
    }

    pub fn needs_details(&self) -> bool {
        self.joblog.is_some()
            || self.tag.as_ref().is_some_and(uses_slot)
            || self.results.as_ref().is_some_and(|results| !matches!(results, Results::Files(it) if !it.uses_slot()))
    }

    fn tagger(&self, job: &Job, slot: u32) -> Tagger {
        Tagger::new(self.tag.as_ref().map(|tag| self.command.notation.text(tag, job, slot)))
    }

    pub fn print_command(&mut self, job: &Job, slot: u32) -> Result<()> {
        let line = [self.command.line(job, slot), b"\n".into()].concat();
        output::write(&self.tagger(job, slot).tagged(&line))
    }

    pub fn expect(&mut self, job: &Job) {
        self.order.iter_mut().for_each(|order| _ = order.insert(job.number));
    }

    pub fn take(&mut self, mut ended: Ended, client: &mut Client) -> Result<()> {
        let size = |ended: &Ended| ended.texts.as_ref().map_or(0, |texts| texts.stdout.0.len() + texts.stderr.0.len());
        if !self.has_turn(ended.job.number) {
            ended.texts.take_if(|_| self.held_bytes > HELD_BYTES);
            self.held_bytes += size(&ended);
            self.held.insert(ended.job.number, ended);
            return Ok(());
        }
        self.print(ended, client)?;
        while let Some(next) = self.order.as_ref().and_then(|order| self.held.remove(order.first()?)) {
            self.held_bytes -= size(&next);
            self.print(next, client)?;
        }
        Ok(())
    }

    /// For when the jobs that they wait for will never run.
    pub fn print_held(&mut self, client: &mut Client) -> Result<()> {
        std::mem::take(&mut self.held).into_values().try_for_each(|ended| self.print(ended, client))
    }

    pub fn has_turn(&self, job: u64) -> bool {
        self.order.as_ref().is_none_or(|order| order.first() == Some(&job))
    }

    pub fn cursor(&self, job: u64) -> OutputCursor {
        self.followed.get(&job).map(|followed| followed.cursor).unwrap_or_default()
    }

    /// Says whether there was anything to print.
    pub fn print_live(&mut self, job: &Job, slot: u32, live: LiveOutput) -> Result<bool> {
        let Followed { cursor: before, mut stdout, mut stderr } = self.take_followed(job, slot);
        let printable = |piece: OutputPiece| {
            let mut text = piece.text.0;
            let whole_lines = text.iter().rposition(|byte| b"\n\r".contains(byte)).map_or(0, |last| last + 1);
            let rest = text.len() - whole_lines;
            let left = if self.buffering == Buffering::Line && rest < LONGEST_LINE_BYTES { rest } else { 0 };
            text.truncate(text.len() - left);
            (text, piece.next - left as u64)
        };
        let ((out, out_end), (err, err_end)) = (printable(live.stdout), printable(live.stderr));
        stdout.append(&out, &mut self.stdout);
        self.write_stderr(&stderr.tagged(&err))?;
        let cursor = OutputCursor { attempt: live.attempt_id, stdout: out_end, stderr: err_end };
        self.followed.insert(job.number, Followed { cursor, stdout, stderr });
        Ok(cursor != before)
    }

    fn take_followed(&mut self, job: &Job, slot: u32) -> Followed {
        self.followed.remove(&job.number).unwrap_or_else(|| {
            let tagger = self.tagger(job, slot);
            Followed { cursor: OutputCursor::default(), stdout: tagger.clone(), stderr: tagger }
        })
    }

    fn print(&mut self, mut ended: Ended, client: &mut Client) -> Result<()> {
        let texts = match ended.texts.take() {
            Some(texts) => texts,
            None => task::read(ended.task, client)?.1.pop().map(Texts::of).unwrap_or_default(),
        };
        let (job, slot, attempt) = (&ended.job, ended.details.slot, ended.attempt.unwrap_or_default());
        self.order.iter_mut().for_each(|order| _ = order.remove(&job.number));
        let mut printed = 0;
        let mut each_piece = |take: &mut dyn FnMut(&[u8]) -> Result<()>| {
            let chunks = (0..texts.stdout_chunks).map(|index| task::read_chunk(attempt, index, client));
            std::iter::once(Ok(texts.stdout.0.clone())).chain(chunks).try_for_each(|piece| {
                let piece = piece?;
                printed += piece.len();
                take(&piece)
            })
        };
        let mut whole = Vec::new();
        match &self.results {
            Some(Results::Files(files)) => {
                files.write(job, slot, &texts.stderr.0, |file| each_piece(&mut |piece| Ok(file.write_all(piece)?)))?;
            }
            Some(Results::Table(_)) => each_piece(&mut |piece| Ok(whole.write_all(piece)?))?,
            None => {
                let Followed { cursor, mut stdout, mut stderr } = self.take_followed(job, slot);
                let OutputCursor { stdout: mut seen, stderr: seen_errors, .. } = cursor.in_attempt(attempt);
                each_piece(&mut |piece| {
                    stdout.append(piece.get(seen as usize..).unwrap_or_default(), &mut self.stdout);
                    seen = seen.saturating_sub(piece.len() as u64);
                    if self.stdout.len() > GATHERED_BYTES { self.flush() } else { Ok(()) }
                })?;
                let (errors, _) = unread_part(&texts.stderr.0, marked_total(&texts.stderr.0), seen_errors);
                self.write_stderr(&stderr.tagged(errors))?;
            }
        }
        self.delivered_bytes += printed + texts.stderr.0.len();
        if let Some(message) = &ended.details.message {
            self.write_stderr(
                format!("job {} failed: {message}: {}\n", job.number, self.excerpt(job, slot)).as_bytes(),
            )?;
        }
        if self.needs_details() {
            let command = self.command.line(job, slot);
            let record = Record { ended: &ended, seconds: ended.details.seconds, printed, command };
            if let Some(Results::Table(table)) = &mut self.results {
                table.write(job, &record, &whole, &texts.stderr.0)?;
            }
            self.log(joblog::line(&record));
        }
        Ok(())
    }

    pub fn excerpt(&self, job: &Job, slot: u32) -> String {
        output::excerpt(&String::from_utf8_lossy(&self.command.line(job, slot)))
    }

    fn log(&mut self, text: Vec<u8>) {
        match &self.joblog {
            Some(log) if log.is_on_stdout() => self.stdout.extend(text),
            Some(_) => self.log_lines.extend(text),
            None => {}
        }
    }

    pub fn write_stderr(&mut self, text: &[u8]) -> Result<()> {
        if !text.is_empty() {
            self.flush()?;
            progress::suspend(|| output::write_error(text));
        }
        Ok(())
    }

    /// A job is logged only after its output has left, so that `--resume` loses none.
    pub fn flush(&mut self) -> Result<()> {
        let (stdout, log_lines) = (std::mem::take(&mut self.stdout), std::mem::take(&mut self.log_lines));
        if !stdout.is_empty() {
            progress::suspend(|| output::write(&stdout))?;
        }
        self.joblog.as_mut().map_or(Ok(()), |log| log.write(&log_lines))
    }
}
