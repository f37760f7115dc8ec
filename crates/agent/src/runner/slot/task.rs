//! A task that runs as a process of its own: its start, and its report.

use super::{Program, Slot};
use crate::cgroups::memory_reason;
use crate::runner::emits::Emits;
use crate::runner::output::{Capped, Stdout};
use crate::runner::process::Process;
use crate::runner::task_log::TaskLog;
use crate::runner::writes::Baseline;
use crate::runner::{AgentLink, record};
use crate::wire::{FromRunner, Writes, vtask_path};
use scalebox_model::{AttemptId, Cause, Outcome, TaskId, Text};
use scalebox_protocol::{Report, VtaskDir, WireError};
use std::time::{Duration, Instant, SystemTime};

/// So much of the runner's memory would show in the next task's peak.
const LARGE_REPORT_BYTES: usize = 1 << 20;

pub(super) struct TaskRun {
    /// More than one only with `batch_atomic`.
    pub attempts: Vec<AttemptId>,
    /// The first, whose `CHECKPOINT_DIR` the run has.
    id: TaskId,
    pub leads_gang: bool,
    started: SystemTime,
    pub timeout: Option<Duration>,
    vtask_dir: Option<VtaskDir>,
    baseline: Baseline,
    pub stdout: Stdout,
    pub stderr: Capped,
    pub log: Option<TaskLog>,
    pub emits: Emits,
}

impl Slot {
    pub(super) fn start_task(&mut self, agent: &mut AgentLink) -> Result<(), WireError> {
        let batch = self.waiting.pop_front().expect("a task waits");
        let attempts: Vec<_> = batch.iter().map(|task| task.attempt).collect();
        let wall_time = SystemTime::now();
        if !self.programs.has_run() {
            for attempt in attempts {
                let report = Report { forward: true, ..new_report(&[attempt], wall_time, Outcome::SUCCESS) };
                match self.begin(&batch[0]) {
                    Ok(_) => self.report(agent, report, None),
                    Err(message) => self.could_not_start(agent, &[attempt], message),
                }
            }
            return Ok(());
        }
        attempts.iter().for_each(|&attempt| agent.send(&FromRunner::Started(attempt)));
        agent.flush_fully()?;
        if std::mem::take(&mut self.has_grown) {
            forget_peak_memory();
        }
        self.pipes.stdout.reset();
        self.pipes.stderr.reset();
        let port = self.gang_port();
        let listed = if self.config.batch_atomic { self.work_dir.write_batch(&batch) } else { Ok(()) };
        let prepared =
            listed.and_then(|()| self.start_dir.enter()).and_then(|()| self.begin(&batch[0])).and_then(|prepared| {
                prepared.members.iter().try_for_each(|members| self.work_dir.write_members(members)).map(|()| prepared)
            });
        let vtask_dir = batch[0].vtask_dir.map(|dir| vtask_path(&self.config.paths.apps_dir, dir));
        let (baseline, started) = (Baseline::take(&batch[0].body, vtask_dir), Instant::now());
        let start = |prepared| {
            let log = TaskLog::of(&self.config, &batch[0], &prepared)?.map(TaskLog::opened).transpose()?;
            Ok((self.programs.start_task(&batch[0], &prepared, port)?, log))
        };
        match prepared.and_then(start) {
            Ok((pid, log)) => {
                let stdout = Stdout::new(&self.config);
                let (stderr, emits) = (Capped::new(&self.config.output), Emits::default());
                self.supervise(
                    Program::Task(Box::new(TaskRun {
                        attempts,
                        id: batch[0].task,
                        leads_gang: batch[0].gang.as_ref().is_some_and(|member| member.rank == 0),
                        started: wall_time,
                        timeout: self.config.timeout_of(&batch[0]),
                        baseline,
                        vtask_dir: batch[0].vtask_dir,
                        stdout,
                        stderr,
                        log,
                        emits,
                    })),
                    pid,
                    started,
                );
            }
            Err(message) => self.could_not_start(agent, &attempts, message),
        }
        Ok(())
    }

    pub(super) fn could_not_start(&mut self, agent: &mut AgentLink, attempts: &[AttemptId], message: String) {
        let mut report = new_report(attempts, SystemTime::now(), Outcome::of(Cause::CouldNotStart));
        report.measured.stderr = Text(format!("scalebox: {message}\n").into());
        report.never_ran = self.ends_for_shortage(agent, &message);
        report.measured.details_mut().message = Some(message);
        self.report(agent, report, None);
    }

    pub(super) fn task_ended(&mut self, agent: &mut AgentLink, task: TaskRun, process: &Process, outcome: Outcome) {
        let mut report = new_report(&task.attempts, task.started, outcome);
        let measured = &mut report.measured;
        measured.duration_us = process.duration.as_micros() as u64;
        (measured.cpu_us, measured.peak_memory_kb) = (process.cpu_us, process.peak_memory_kb);
        measured.stderr = Text(task.stderr.finish());
        task.stdout.finish(&self.config, &mut report);
        if outcome.cause == Cause::OutOfMemory {
            report.measured.details_mut().message = memory_reason(outcome.cause).map(Into::into);
        }
        self.check_outcome(process, &mut report);
        task.log.into_iter().for_each(|log| log.finish(&mut report));
        let printed = report.measured.stdout.0.len() + report.measured.stderr.0.len();
        self.work_dir.replace_if_moved();
        let mut writes = Writes::default();
        let written = record::collect(&self.config, &mut self.work_dir, task.emits, &mut report, &mut writes);
        if report.outcome.is_success() {
            self.work_dir.keep();
        } else {
            self.work_dir.roll_back(&self.config, task.started);
        }
        report.used_vtask_dir = record::has_files(&self.config, task.vtask_dir);
        self.has_grown = printed + written > LARGE_REPORT_BYTES;
        writes.runners_renames =
            self.programs.checkpoints.as_ref().map_or(0, |all| all.close(task.id, report.outcome.is_success()));
        task.baseline.complete(&self.config, process.written_bytes, &mut writes);
        self.report(agent, report, Some(writes));
    }

    /// Names the command that has failed, and fails a run that has exited 0 with part of its work undone or lost.
    fn check_outcome(&mut self, process: &Process, report: &mut Report) {
        let failure = self.programs.shell_failure(report.outcome, &report.measured.stderr.0);
        let counts = |(outcome, _): &(Outcome, _)| outcome.cause != Cause::Background || !self.config.kills_background;
        if let Some((outcome, message)) = failure.filter(counts).or(process.background_failure(report.outcome)) {
            (report.outcome, report.measured.details_mut().message) = (outcome, Some(message));
        }
        for note in process.background.iter().flat_map(|background| &background.notes) {
            report.measured.details_mut().notes.push(note.clone());
        }
        if let Some(message) = self.start_dir.clear() {
            record::fail(report, Outcome::of(Cause::MissingDirectory), message);
        } else if let Some(absence) = self.start_dir.absence.as_ref().filter(|_| !report.outcome.is_success()) {
            report.measured.details_mut().notes.push(format!("{absence}, so the task started in an empty one"));
        }
    }
}

pub(super) fn new_report(attempts: &[AttemptId], started: SystemTime, outcome: Outcome) -> Report {
    let mut report = Report { batch: attempts[1..].into(), ..Report::new(attempts[0], outcome) };
    report.measured.started = Some(started.into());
    report
}

/// The kernel starts a child's peak at its parent's, so the runner gives back what it can and starts its own afresh.
fn forget_peak_memory() {
    // SAFETY: it only returns free memory to the kernel.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
    let _ = std::fs::write("/proc/self/clear_refs", "5");
}
