//! One run: its jobs become the tasks of an app, and their results come back to the printer.

use super::command::{Command, Job};
use super::events::{self, Event, Interruption};
use super::halt::{Stop, Tally};
use super::meter::Meter;
use super::printer::{Buffering, Ended, Printer, RunDetails, Texts};
use crate::client::Client;
use crate::commands::suspend::Suspends;
use crate::commands::{task, task_logs};
use crate::progress::Stalls;
use crate::{input, output};
use anyhow::{Context as _, Result, bail};
use scalebox_model::*;
use scalebox_protocol::{OutputFilter, Progress, TaskFilter, TaskView, ask};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

/// So many jobs, or so much of their text, are with the server at most. Endless input thus fills neither memory nor
/// the disk.
const MOST_JOBS_AHEAD: usize = 20_000;
const MOST_BYTES_AHEAD: usize = 32 << 20;
const BATCH_JOBS: usize = 5_000;
const RESULT_PAUSE: Duration = Duration::from_millis(10);
/// A running job's output stays on its host, which is asked this often for `--line-buffer` and `-u`.
const FOLLOW_PAUSE: Duration = Duration::from_millis(50);
/// An app that has printed more is deleted at its end, since its output has been delivered.
const MOST_KEPT_BYTES: usize = 10_000_000;

pub struct Pace {
    /// A job is given to the server only while fewer than this are there. That keeps any from starting out of turn.
    pub lockstep: Option<usize>,
    pub delay: Option<Duration>,
}

pub struct Session {
    command: Arc<Command>,
    printer: Printer,
    tally: Tally,
    meter: Option<Meter>,
    pace: Pace,
    /// None once no more jobs will start.
    input: Option<Receiver<Result<Job>>>,
    /// It is reported after the jobs before it have ended.
    input_error: Option<anyhow::Error>,
    /// The jobs that are with the server, with the sizes of their commands.
    open: BTreeMap<u64, (Job, usize)>,
    open_bytes: usize,
    last_start: Option<Instant>,
    submitted: u64,
    /// By the last progress, how many jobs no longer wait, and how many of those were cancelled.
    started: u64,
    cancelled: u64,
    outputs: OutputFilter,
    job_of_task: BTreeMap<TaskId, u64>,
    slot_numbers: BTreeMap<SlotId, u32>,
    stalls: Stalls,
}

impl Session {
    pub fn new(command: Arc<Command>, printer: Printer, tally: Tally, meter: Option<Meter>, pace: Pace) -> Self {
        Self {
            command,
            printer,
            tally,
            meter,
            pace,
            input: None,
            input_error: None,
            open: BTreeMap::new(),
            open_bytes: 0,
            last_start: None,
            started: 0,
            submitted: 0,
            cancelled: 0,
            outputs: OutputFilter { with_tasks: true, ..OutputFilter::default() },
            job_of_task: BTreeMap::new(),
            slot_numbers: BTreeMap::new(),
            stalls: Stalls::default(),
        }
    }

    /// Gives the exit status.
    pub fn run(
        mut self,
        spec: AppSpec,
        first: Job,
        rest: impl Iterator<Item = Result<Job>> + Send + 'static,
        client: &mut Client,
    ) -> Result<u8> {
        let (sender, events) = channel();
        self.input = Some(events::read_jobs(rest, sender.clone()));
        let (interruption, suspends) = (Interruption::catch(sender.clone())?, Suspends::catch()?);
        let (tasks, stream) = (vec![self.admit(first)?], input::new_stream_id());
        let created = client.call(ask::CreateApp { spec: spec.into(), tasks, input: Some(stream) })?;
        output::warn(&created.warnings);
        let app = created.app;
        (self.outputs.app, self.last_start) = (app, Some(Instant::now()));

        let mut holder = client.sibling();
        holder.hold_input(app, stream)?;
        let pause = if self.pace.lockstep.is_some() { Duration::ZERO } else { RESULT_PAUSE };
        events::await_results(app, holder, pause, sender.clone());
        events::watch(app, client.sibling(), sender);

        let ran = suspends.pause_app_during(app, client, |client| self.see_through(&events, &interruption, client));
        let closed = self.close(ran.is_ok() && interruption.has_come(), client);
        self.meter.take();
        interruption.obey()?;
        ran.and(closed)?;
        self.input_error.map_or(Ok(self.tally.status()), Err)
    }

    fn see_through(
        &mut self,
        events: &Receiver<Event>,
        interruption: &Interruption,
        client: &mut Client,
    ) -> Result<()> {
        let mut next_look = Instant::now();
        while !interruption.has_come() {
            let now = Instant::now();
            self.submit(client)?;
            if self.input.is_none() && self.open.is_empty() {
                break;
            }
            let follows = self.printer.buffering != Buffering::Job && !self.open.is_empty();
            let next_start = self.next_start().filter(|time| *time > now);
            let first = match next_start.into_iter().chain(follows.then_some(next_look)).min() {
                Some(deadline) => events.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok(),
                None => events.recv().ok(),
            };
            let (mut has_results, mut progress) = (false, None);
            for event in first.into_iter().chain(events.try_iter()) {
                match event {
                    Event::Wake => {}
                    Event::TasksEnded => has_results = true,
                    Event::Progress(seen) => progress = Some(seen),
                    Event::Failed(error) => return Err(error),
                }
            }
            let has_settled = progress.as_ref().is_some_and(|progress| progress.settled);
            if (has_results || has_settled) && self.collect(client)? == Some(Stop::Now) {
                break;
            }
            if let Some(progress) = progress
                && self.heed(&progress, client)? == Some(Stop::Now)
            {
                break;
            }
            if follows && Instant::now() >= next_look {
                let pause = if self.follow(client)? { FOLLOW_PAUSE / 10 } else { FOLLOW_PAUSE };
                next_look = Instant::now() + pause;
            }
            self.printer.flush()?;
        }
        self.printer.flush()
    }

    fn next_start(&self) -> Option<Instant> {
        Some(self.last_start? + self.pace.delay?)
    }

    fn has_room(&self) -> bool {
        let is_due = match self.pace.delay {
            // Jobs that wait for room together would start together.
            Some(_) if self.pace.lockstep.is_none() && self.started < self.submitted => false,
            _ => self.next_start().is_none_or(|time| time <= Instant::now()),
        };
        is_due && self.open.len() < self.pace.lockstep.unwrap_or(MOST_JOBS_AHEAD) && self.open_bytes < MOST_BYTES_AHEAD
    }

    fn admit(&mut self, job: Job) -> Result<NewTask> {
        let task = self.command.task(&job)?;
        self.printer.expect(&job);
        self.open_bytes += task.body.0.len();
        self.open.insert(job.number, (job, task.body.0.len()));
        (self.submitted, self.last_start) = (self.submitted + 1, Some(Instant::now()));
        Ok(task)
    }

    fn submit(&mut self, client: &mut Client) -> Result<()> {
        // Each request costs a commit, so a long backlog is topped up in large steps.
        if self.open.len() > MOST_JOBS_AHEAD - BATCH_JOBS {
            return Ok(());
        }
        let mut tasks = Vec::new();
        while tasks.len() < BATCH_JOBS
            && self.has_room()
            && let Some(input) = &self.input
        {
            match input.try_recv().map(|job| job.and_then(|job| self.admit(job))) {
                Ok(Ok(task)) => tasks.push(task),
                Ok(Err(error)) => (self.input, self.input_error) = (None, Some(error)),
                Err(TryRecvError::Disconnected) => self.input = None,
                Err(TryRecvError::Empty) => break,
            }
        }
        if !tasks.is_empty() {
            client.call(ask::AddTasks { app: self.outputs.app, tasks, direct: true })?;
            self.last_start = Some(Instant::now());
        }
        Ok(())
    }

    /// Takes the results that have come, up to one that halts the run at once.
    fn collect(&mut self, client: &mut Client) -> Result<Option<Stop>> {
        loop {
            let page = client.call(ask::Output { filter: self.outputs.clone(), settled: false })?;
            for output in page.outputs {
                let texts = Texts { stdout: output.stdout, stdout_chunks: output.stdout_chunks, stderr: output.stderr };
                if let Some(task) = output.task
                    && self.conclude(&task, Some((output.attempt, texts)), client)? == Some(Stop::Now)
                {
                    return Ok(Some(Stop::Now));
                }
            }
            if std::mem::replace(&mut self.outputs.after, page.next) == page.next {
                return Ok(None);
            }
        }
    }

    fn conclude(
        &mut self,
        task: &TaskView,
        run: Option<(AttemptId, Texts)>,
        client: &mut Client,
    ) -> Result<Option<Stop>> {
        // Someone may have added a task to the app, or retried one that has been counted.
        let Some((job, size)) = job_number(task).and_then(|number| self.open.remove(&number)) else { return Ok(None) };
        self.open_bytes -= size;
        self.job_of_task.remove(&task.id);
        let outcome = Outcome { cause: task.cause.unwrap_or(Cause::Cancelled), code: task.code };
        let is_own_end = matches!(outcome.cause, Cause::Exit | Cause::Signal);
        let details = match self.printer.needs_details() || !is_own_end {
            true => self.details(task.id, outcome, client)?,
            false => RunDetails::default(),
        };
        let stop = self.tally.count(outcome);
        let reason = stop.map(|_| {
            let how =
                if outcome.is_success() { "succeeded".into() } else { format!("failed with code {}", outcome.code) };
            format!("halting, since job {} {how}: {}\n", job.number, self.printer.excerpt(&job, details.slot))
        });
        let (attempt, texts) = run.unzip();
        self.printer.take(Ended { job, task: task.id, outcome, attempt, texts, details }, client)?;
        self.meter.iter_mut().for_each(|meter| meter.show(self.tally.ended, self.tally.failed));
        if let Some(reason) = reason {
            self.printer.write_stderr(reason.as_bytes())?;
            self.input = None;
            if self.pace.lockstep.is_none() && stop == Some(Stop::Soon) {
                self.set_status(AppStatus::Finished, client)?;
            }
        }
        Ok(stop)
    }

    fn details(&mut self, task: TaskId, outcome: Outcome, client: &mut Client) -> Result<RunDetails> {
        let last = task::read(task, client)?.1.pop();
        let message = match outcome.cause {
            // A job that cannot start has said why on its standard error.
            Cause::Exit | Cause::Signal | Cause::CouldNotStart => None,
            Cause::Timeout => Some("it ran past --timeout".into()),
            cause => Some(last.as_ref().and_then(|last| last.message.clone()).unwrap_or(cause.to_string())),
        };
        let Some(last) = last else { return Ok(RunDetails { message, ..RunDetails::default() }) };
        if !self.slot_numbers.contains_key(&last.slot) {
            let slots = client.call(ask::Slots(Some(self.outputs.app)))?;
            self.slot_numbers.extend(slots.iter().map(|slot| (slot.id, slot.seq + 1)));
        }
        let (slot, started) =
            (self.slot_numbers.get(&last.slot).copied().unwrap_or(1), last.started.unwrap_or(last.dispatched));
        Ok(RunDetails { host: last.host, slot, started: started.0, seconds: last.seconds, message })
    }

    /// Acts on what others have done to the app.
    fn heed(&mut self, progress: &Progress, client: &mut Client) -> Result<Option<Stop>> {
        let (app, counts) = (self.outputs.app, progress.modules[0].tasks);
        if let Some(Wait::SlotError { reason }) =
            progress.stall.iter().map(|waiting| &waiting.reason).find(|wait| matches!(wait, Wait::SlotError { .. }))
        {
            bail!("the jobs cannot start: {reason}");
        }
        for line in self.stalls.news(progress) {
            crate::progress::suspend(|| output::tell("stalled", line));
        }
        let started = counts.total() - counts.unfinished() + counts.running;
        if started > std::mem::replace(&mut self.started, started) && self.pace.lockstep.is_none() {
            self.last_start = Some(Instant::now());
        }
        match progress.status {
            AppStatus::Finished if progress.settled && self.tally.has_halted() => {
                return self.printer.print_held(client).map(|()| Some(Stop::Now));
            }
            status if progress.settled && (self.input.is_some() || !self.open.is_empty()) => {
                bail!("app {app} was set to {status} before all of its jobs had run")
            }
            AppStatus::Cancelled => return Ok(None),
            _ if std::mem::replace(&mut self.cancelled, counts.cancelled) == counts.cancelled => return Ok(None),
            _ => {}
        }
        let filter = TaskFilter { app, status: Some(TaskStatus::Cancelled), ..TaskFilter::default() };
        let mut after = TaskId(0);
        loop {
            let tasks = client.call(ask::Tasks { filter: filter.clone(), after, limit: BATCH_JOBS as u32 })?;
            let Some(last) = tasks.last() else { return Ok(None) };
            after = last.id;
            for task in &tasks {
                if self.conclude(task, None, client)? == Some(Stop::Now) {
                    return Ok(Some(Stop::Now));
                }
            }
        }
    }

    /// Prints what the running jobs have written, and says whether there was anything.
    fn follow(&mut self, client: &mut Client) -> Result<bool> {
        let mut running = Vec::new();
        for slot in client.call(ask::Slots(Some(self.outputs.app)))? {
            let Some(id) = slot.task else { continue };
            if !self.job_of_task.contains_key(&id) {
                let number = job_number(&task::read(id, client)?.0).filter(|number| self.open.contains_key(number));
                self.job_of_task.extend(number.map(|number| (id, number)));
            }
            running.extend(self.job_of_task.get(&id).map(|number| (*number, id, slot.seq + 1)));
        }
        running.sort();
        running.retain(|(number, ..)| self.printer.has_turn(*number));
        let mut has_printed = false;
        for (number, id, slot) in running {
            if let Some(live) = task_logs::live_output(id, self.printer.cursor(number), client)? {
                has_printed |= self.printer.print_live(&self.open[&number].0, slot, live)?;
            }
        }
        Ok(has_printed)
    }

    fn set_status(&self, status: AppStatus, client: &mut Client) -> Result<()> {
        client.call(ask::SetAppStatus { app: self.outputs.app, status, result: None, reviver: None })
    }

    /// Ends the app, and returns once none of its jobs runs.
    fn close(&mut self, takes_last_results: bool, client: &mut Client) -> Result<()> {
        let app = self.outputs.app;
        if self.open.is_empty() {
            self.set_status(AppStatus::Finished, client)?;
        } else {
            self.set_status(AppStatus::Cancelled, client).with_context(|| format!("app {app} may still run"))?;
            let mut progress = client.call(ask::Watch { app, seen: None })?;
            while !progress.settled {
                progress = client.call(ask::Watch { app, seen: Some(progress.version) })?;
            }
        }
        if takes_last_results {
            self.collect(client)?;
            self.printer.flush()?;
        }
        if self.printer.delivered_bytes > MOST_KEPT_BYTES {
            client.call(ask::DeleteApp { app })?;
        }
        Ok(())
    }
}

fn job_number(task: &TaskView) -> Option<u64> {
    task.headers.get(JOB_NUMBER)?.parse().ok()
}
