//! Watching an app to its end, for `run --wait`, `app wait` and `app output`.

use super::app_output::Outputs;
use super::task;
use crate::client::{Client, TimedOut};
use crate::exit::Exit;
use crate::output;
use crate::progress::{Display, describe_counts};
use anyhow::Result;
use scalebox_model::{AppId, AppStatus, TaskId, TaskStatus, counted, describe_fields};
use scalebox_protocol::{Counts, Progress, TaskFilter, TaskView, ask};
use std::time::{Duration, Instant};

const SHOWN_FAILURES: u32 = 5;
const SHOWN_STDERR_LINES: usize = 20;
/// Past this much kept output, the summary says how to free it.
const NOTABLE_OUTPUT_BYTES: u64 = 10_000_000;

pub struct Watch {
    pub app: AppId,
    pub timeout: Option<Duration>,
    pub started: Instant,
}

impl Watch {
    /// The last progress that was seen when the app settled or the time ran out.
    pub fn follow(&self, mut outputs: Option<&mut Outputs>, client: &mut Client) -> Result<Progress> {
        let (app, deadline) = (self.app, self.timeout.map(|timeout| self.started + timeout));
        let mut display = Display::new();
        let mut progress = client.call(ask::Watch { app, seen: None })?;
        while !progress.settled {
            display.update(&progress);
            let caught_up = outputs.as_mut().map_or(Ok(true), |outputs| outputs.print_some(client))?;
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(progress);
            }
            let watch = ask::Watch { app, seen: caught_up.then_some(progress.version) };
            match client.call_until(watch, deadline) {
                Err(error) if error.is::<TimedOut>() => return Ok(progress),
                answer => progress = answer?,
            }
        }
        if let Some(outputs) = outputs {
            outputs.print_all(client)?;
        }
        Ok(progress)
    }

    pub fn summarise(&self, progress: &Progress, client: &mut Client) -> Result<()> {
        let app = self.app;
        let total: Counts = progress.modules.iter().map(|module| module.tasks).sum();
        if total.failed > 0 && progress.settled {
            describe_failures(app, total.failed, client)?;
        }
        if progress.modules.len() > 1 {
            for module in progress.modules.iter().filter(|module| module.visible || module.tasks.failed > 0) {
                output::note(format_args!("{}: {}", module.name, describe_counts(&module.tasks)));
            }
        }
        let ending = if progress.status.has_ended() { format!(" is {}", progress.status) } else { String::new() };
        let seconds = self.started.elapsed().as_secs_f64();
        output::note(format_args!("app {app}{ending}: {} after {seconds:.1} s", describe_counts(&total)));
        progress.result.iter().for_each(|result| output::note(format_args!("result: {result}")));
        if progress.status == AppStatus::Finished && progress.settled && total.unfinished() > 0 {
            let left = counted(total.unfinished(), "waiting task");
            output::note(format_args!("`scalebox app resume {app}` would start the {left}"));
        }
        note_kept_output(app, client)?;
        progress.problems.iter().for_each(|problem| output::note(format_args!("problem: {problem}")));
        if !progress.settled {
            output::note(format_args!(
                "timed out; the app goes on, and `scalebox explain --app-id {app}` says what waits"
            ));
            return Err(Exit::TIMED_OUT.into());
        }
        if total.failed > 0 || !progress.problems.is_empty() { Err(Exit::FAILED.into()) } else { Ok(()) }
    }
}

fn note_kept_output(app: AppId, client: &mut Client) -> Result<()> {
    let summary = client.call(ask::Summary(app))?;
    let totals = summary.modules.values().flat_map(|module| module.hosts.values());
    let bytes: u64 = totals.map(|totals| totals.kept_bytes).sum();
    if bytes > NOTABLE_OUTPUT_BYTES {
        let megabytes = bytes as f64 / 1e6;
        output::note(format_args!(
            "the server keeps {megabytes:.0} MB of output; `scalebox app delete {app}` frees it"
        ));
    }
    Ok(())
}

fn describe_failures(app: AppId, failed: u64, client: &mut Client) -> Result<()> {
    let filter = TaskFilter { app, status: Some(TaskStatus::Failed), ..TaskFilter::default() };
    let tasks = client.call(ask::Tasks { filter, after: TaskId(0), limit: SHOWN_FAILURES })?;
    for task in &tasks {
        describe_failure(task, client)?;
    }
    if failed > tasks.len() as u64 {
        let more = counted(failed - tasks.len() as u64, "more failure");
        output::note(format_args!("and {more}: `scalebox task list --app-id {app} --failed` lists all"));
    }
    Ok(())
}

fn describe_failure(task: &TaskView, client: &mut Client) -> Result<()> {
    let last = task::read(task.id, client)?.1.pop();
    let mut text = format!("task {} of {} failed with code {}", task.id, task.module, task.code);
    text.extend(task.cause.map(|cause| format!(" ({cause})")));
    text.extend(task.host.iter().map(|host| format!(" on {host}")));
    text += &format!(": {}", output::excerpt(&task.body.to_string()));
    if !task.fields.is_empty() {
        text += &format!("\n  fields: {}", output::excerpt(&describe_fields(&task.fields)));
    }
    if let Some(attempt) = last {
        let stderr = attempt.stderr.to_string();
        text.extend(
            attempt.message.filter(|message| !stderr.contains(message)).map(|message| format!("\n  {message}")),
        );
        let lines: Vec<_> = stderr.lines().collect();
        let last_lines = &lines[lines.len().saturating_sub(SHOWN_STDERR_LINES)..];
        text.extend(last_lines.iter().map(|line| format!("\n  | {}", output::excerpt(line))));
        text.extend(attempt.log.map(|log| format!("\n  log: {}", output::excerpt(&log))));
    }
    output::note(text);
    Ok(())
}
