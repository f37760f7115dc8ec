//! `task logs`: from the record of an attempt that has ended, or from the host of one that runs.

use super::task::{Filter, OneTask, PAGE_TASKS, print_chunks, read};
use crate::client::{Client, TimedOut};
use crate::context::Context;
use crate::exit::{incomplete, not_found};
use crate::output;
use anyhow::{Result, ensure};
use scalebox_model::{TaskId, TaskStatus};
use scalebox_protocol::*;
use std::time::{Duration, Instant};

/// A task's output stays on its host, which is asked this often while someone follows.
const FOLLOW_PAUSE: Duration = Duration::from_millis(100);
/// After a piece of this size, its host has more already.
const LONG_PIECE_BYTES: u64 = 512 << 10;
const HOST_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    task: OneTask,
    #[command(flatten)]
    filter: Filter,
    /// Which attempt, from 1 [default: the last]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Go on printing, through any retries, until the task has ended
    #[arg(long, short, conflicts_with = "attempt")]
    follow: bool,
    /// Only standard output
    #[arg(long, conflicts_with = "stderr")]
    stdout: bool,
    /// Only standard error
    #[arg(long)]
    stderr: bool,
    /// Why the standard output that has been printed is not whole.
    #[arg(skip)]
    gap: Option<String>,
}

impl Logs {
    pub fn print(mut self, context: &mut Context) -> Result<()> {
        if self.filter == Filter::default() {
            self.print_attempts(self.task.id()?, &mut context.client)?;
        } else {
            ensure!(!self.task.is_named(), "give a task's id or a filter such as --body, not both");
            let filter = std::mem::take(&mut self.filter).in_app(context.app_or_newest()?, context)?;
            self.print_matching(&filter, &mut context.client)?;
        }
        incomplete(self.gap)
    }

    /// Where several tasks match, a line on standard error names each.
    fn print_matching(&mut self, filter: &TaskFilter, client: &mut Client) -> Result<()> {
        let page =
            |after, client: &mut Client| client.call(ask::Tasks { filter: filter.clone(), after, limit: PAGE_TASKS });
        let mut tasks = page(TaskId(0), client)?;
        match &tasks[..] {
            [] => return Err(not_found(format!("no task of app {} matches", filter.app))),
            [only] if page(only.id, client)?.is_empty() => return self.print_attempts(only.id, client),
            _ => ensure!(!self.follow, "--follow takes one task, and several match; `scalebox task list` shows them"),
        }
        while let Some(last) = tasks.last().map(|task| task.id) {
            for task in tasks {
                let body = output::excerpt(&task.body.to_string());
                output::note(format_args!("==> task {} of {}: {body} <==", task.id, task.module));
                self.print_attempts(task.id, client)?;
            }
            tasks = page(last, client)?;
        }
        Ok(())
    }

    fn print_attempts(&mut self, id: TaskId, client: &mut Client) -> Result<()> {
        let (task, attempts) = read(id, client)?;
        if self.follow && is_open(&task) {
            return self.follow(task.id, attempts.len(), client);
        }
        let wants_running =
            task.status == TaskStatus::Running && self.attempt.is_none_or(|number| number == task.attempts);
        let mut cursor = OutputCursor::default();
        if wants_running && !client.in_task() {
            // The start and the end of a cut output come apart, and a whole one comes in many pieces.
            for pieces in 1.. {
                let before = cursor.stdout;
                live_output(task.id, cursor, client)?.map(|output| self.print_live(output, &mut cursor)).transpose()?;
                if pieces > 1 && (self.gap.is_some() || self.stderr || cursor.stdout < before + LONG_PIECE_BYTES) {
                    break;
                }
            }
        }
        let wanted = |attempt: &&AttemptView| self.attempt.is_none_or(|number| attempt.attempt == number);
        match (attempts.iter().rfind(wanted), self.attempt) {
            _ if cursor != OutputCursor::default() => Ok(()),
            (Some(attempt), _) => self.print_record(attempt, cursor, client),
            (None, Some(number)) => Err(not_found(format!("task {} has no ended attempt {number}", task.id))),
            (None, None) => {
                output::note(format_args!("task {} is {}, and has no output yet", task.id, task.status));
                Ok(())
            }
        }
    }

    /// A later attempt's output is printed only after the records of all before it.
    fn follow(&mut self, id: TaskId, mut printed: usize, client: &mut Client) -> Result<()> {
        let mut cursor = OutputCursor::default();
        loop {
            let live = live_output(id, cursor, client)?;
            let before = cursor;
            if live.as_ref().is_none_or(|output| output.attempt_id != cursor.attempt) {
                let (task, attempts) = read(id, client)?;
                for attempt in attempts.iter().skip(printed) {
                    self.print_record(attempt, cursor, client)?;
                }
                printed = attempts.len();
                if !is_open(&task) {
                    return Ok(());
                }
                if live.as_ref().is_some_and(|output| attempts.iter().any(|ended| ended.id == output.attempt_id)) {
                    continue;
                }
            }
            live.map(|output| self.print_live(output, &mut cursor)).transpose()?;
            std::thread::sleep(if cursor == before { FOLLOW_PAUSE } else { FOLLOW_PAUSE / 10 });
        }
    }

    fn print_live(&mut self, live: LiveOutput, cursor: &mut OutputCursor) -> Result<()> {
        *cursor = OutputCursor { attempt: live.attempt_id, stdout: live.stdout.next, stderr: live.stderr.next };
        if live.stdout.skipped > 0 && !self.stderr {
            self.gap = Some(
                "a part of the standard output was cut; the module's `output_text_size` sets how much is kept".into(),
            );
        }
        let pieces = [(!self.stderr).then_some(live.stdout), (!self.stdout).then_some(live.stderr)];
        for piece in pieces.into_iter().flatten() {
            if piece.skipped > 0 {
                output::line(format_args!("\n[... output cut: {} bytes were not kept ...]", piece.skipped))?;
            }
            output::write(&piece.text.0)?;
        }
        Ok(())
    }

    /// Leaves out what the cursor has passed.
    fn print_record(&mut self, attempt: &AttemptView, cursor: OutputCursor, client: &mut Client) -> Result<()> {
        let cursor = cursor.in_attempt(attempt.id);
        let (stdout, has_gap) = unread_part(&attempt.stdout.0, attempt.stdout_cut_from, cursor.stdout);
        let (stderr, _) = unread_part(&attempt.stderr.0, marked_total(&attempt.stderr.0), cursor.stderr);
        if !self.stderr {
            if has_gap {
                self.gap = attempt.describe_cut();
            }
            output::write(stdout)?;
            print_chunks(attempt.id, attempt.stdout_chunks, cursor.stdout, client)?;
        }
        if !self.stdout && !stderr.is_empty() {
            if !self.stderr && stdout.last().is_some_and(|&last| last != b'\n') {
                output::write(b"\n")?;
            }
            output::write(stderr)?;
        }
        attempt.message.iter().chain(&attempt.notes).for_each(output::note);
        Ok(())
    }
}

fn is_open(task: &TaskView) -> bool {
    !matches!(task.status, TaskStatus::Succeeded | TaskStatus::Failed | TaskStatus::Cancelled)
}

/// None if the task does not run, or its host does not answer.
pub fn live_output(task: TaskId, cursor: OutputCursor, client: &mut Client) -> Result<Option<LiveOutput>> {
    match client.call_until(ask::LiveOutput { task, cursor }, Some(Instant::now() + HOST_TIMEOUT)) {
        Err(error) if error.is::<TimedOut>() => Ok(None),
        answer => Ok(answer?),
    }
}
