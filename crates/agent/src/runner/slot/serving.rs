//! A slot whose tasks go to a resident script.

use super::Slot;
use crate::runner::programs::Hook;
use crate::runner::resident::Resident;
use crate::runner::{AgentLink, RESIDENT};
use crate::wire::{FromRunner, Writes};
use scalebox_model::{AttemptId, Cause};
use scalebox_protocol::{Report, WireError};
use std::time::{Duration, Instant};

/// A task may take less time than waking the agent does, so starts and results are held this long while more tasks
/// wait.
const HOLD: Duration = Duration::from_millis(2);
/// The name under which `slot show` has the runner's remarks on a script that has ended.
const OUTPUT: &str = "resident script";

#[derive(Default)]
pub(super) struct Serving {
    pub script: Option<Resident>,
    /// Whether the script has been started ahead of the first task, so that it loads meanwhile.
    pub is_warmed: bool,
    /// The identity of the start directory when the script started.
    started_in: Option<(u64, u64)>,
    reports: Vec<Report>,
    /// How many of the script's unanswered tasks the agent knows to have started.
    announced: usize,
    pub updates_due: Option<Instant>,
}

impl Slot {
    pub(super) fn is_resident(&self) -> bool {
        self.config.resident.is_some() && self.programs.has_run()
    }

    pub(super) fn start_resident(&mut self, agent: &AgentLink) -> Result<&mut Resident, String> {
        self.serving.is_warmed = true;
        if self.serving.script.is_none() {
            self.serving.started_in = self.start_dir.identity();
            self.start_dir.enter()?;
            self.serving.script =
                Some(Resident::start(&self.config, &mut self.programs, &self.pipes, &agent.registry, RESIDENT)?);
            self.has_run_anything = true;
        }
        Ok(self.serving.script.as_mut().expect("it was just started"))
    }

    /// A script cannot be moved to another directory, so it starts afresh if its own has been replaced.
    pub(super) fn follow_start_dir(&mut self) {
        let Some(script) = self.serving.script.as_mut().filter(|script| script.asked.is_empty()) else { return };
        if self.waiting.is_empty() || self.start_dir.identity() == self.serving.started_in {
            return;
        }
        if self.config.paths.start_dir == self.config.paths.work_dir {
            // The script has moved WORK_DIR itself. The runner follows, for the relative paths in its files.
            self.serving.started_in = self.start_dir.identity();
            let _ = self.start_dir.enter();
        } else {
            script.close_input(&self.config);
        }
    }

    /// Whether the next task may be checked and asked now. `check.sh` admits one task at a time.
    pub(super) fn resident_has_room(&self) -> bool {
        let most = self.config.resident.filter(|_| !self.programs.has(Hook::Check)).unwrap_or(1);
        let next = self.waiting.front().map(|batch| &batch[0]);
        self.serving.script.as_ref().zip(next).is_none_or(|(script, task)| script.takes(task, most))
    }

    pub(super) fn ask_resident(&mut self, agent: &mut AgentLink) {
        let task = self.waiting.pop_front().expect("a task waits").remove(0);
        let prepared = self.start_resident(agent).map(drop).and_then(|()| self.begin(&task));
        if let Err(message) = prepared
            .and_then(|prepared| self.serving.script.as_mut().expect("it runs").ask(&task, &prepared, &self.config))
        {
            self.could_not_start(agent, &[task.attempt], message);
        }
        self.serving.updates_due.get_or_insert_with(|| Instant::now() + HOLD);
    }

    /// Writes the queued tasks to the script. With no task waiting, as when a task must not repeat, the agent hears of
    /// a start before the script does.
    pub(super) fn feed_resident(&mut self, agent: &mut AgentLink) -> Result<(), WireError> {
        if self.serving.updates_due.is_some_and(|due| self.waiting.is_empty() || due <= Instant::now()) {
            self.send_updates(agent);
            agent.flush_fully()?;
        }
        self.serving.script.iter_mut().for_each(Resident::send);
        Ok(())
    }

    fn send_updates(&mut self, agent: &mut AgentLink) {
        let serving = &mut self.serving;
        let asked = serving.script.iter().flat_map(|script| &script.asked);
        let started = asked.skip(serving.announced.saturating_sub(serving.reports.len()));
        let started: Vec<_> = started.map(|asked| asked.attempt).collect();
        (serving.announced, serving.updates_due) =
            (serving.script.as_ref().map_or(0, |script| script.asked.len()), None);
        let measured = serving.script.as_mut().map(|script| script.meter.measure(&self.config));
        let mut measured = measured.into_iter().flatten();
        for report in std::mem::take(&mut serving.reports) {
            // A script that has ended can no longer be measured.
            let writes = measured.next().unwrap_or_else(|| Writes::unknown(&self.config));
            self.report(agent, report, Some(writes));
        }
        started.into_iter().for_each(|attempt| agent.send(&FromRunner::Started(attempt)));
    }

    /// Says whether the pipe may hold more.
    pub fn read_answers(&mut self, agent: &mut AgentLink) -> bool {
        let (lines, has_more) =
            self.serving.script.as_mut().map(|script| script.read(&mut self.buffer)).unwrap_or_default();
        // The answers were read first, so all that their tasks have printed is in the pipes by now.
        self.read_output();
        let Serving { script: Some(script), reports, updates_due, .. } = &mut self.serving else { return false };
        let before = reports.len();
        if !lines.is_empty() {
            script.take_answers(&lines, &self.config, &mut self.work_dir, &self.start_dir, reports);
        }
        // The brake counts a report when it is sent, so one that will stop the slot cannot be held.
        let will_stop = || {
            let mut brake = self.brake.clone();
            reports.iter().any(|report| brake.stops_after(report))
        };
        if reports[before..].iter().any(|report| !report.outcome.is_success()) && will_stop() {
            self.send_updates(agent);
        } else if reports.len() > before {
            updates_due.get_or_insert_with(|| Instant::now() + HOLD);
        }
        has_more
    }

    pub(super) fn watch_resident(&mut self, agent: &mut AgentLink, has_children: bool, now: Instant) {
        if self.serving.script.as_ref().is_some_and(|script| script.process.has_exited()) {
            while self.read_answers(agent) {}
        }
        let Some(script) = &mut self.serving.script else { return };
        script.check_timeout(now);
        let Some(exit) = script.process.conclude(has_children, Instant::now()) else { return };
        let mut script = self.serving.script.take().expect("it was just seen");
        script.read_last_line(&self.config, &mut self.work_dir, &self.start_dir, &mut self.serving.reports);
        let exit = self.with_oom_kill(exit);
        // What goes wrong after the last answer belongs to no task.
        let unfinished = script.process.background_failure(exit).map(|(_, message)| message);
        let remarks: Vec<_> = unfinished.into_iter().chain(self.start_dir.clear()).collect();
        if !remarks.is_empty() {
            agent.send(&FromRunner::HookOutput { hook: OUTPUT.into(), output: remarks.join("\n") + "\n" });
        }
        self.serving.reports.extend(script.ended(exit, &mut self.programs, &self.config, &mut self.work_dir));
        self.send_updates(agent);
    }

    /// Says whether the attempt was the script's.
    pub(super) fn stop_resident(&mut self, attempt: AttemptId, cause: Cause) -> bool {
        let Some(script) = &mut self.serving.script else { return false };
        script
            .asked
            .iter()
            .position(|asked| asked.attempt == attempt)
            .map(|index| script.stop(index, cause, None))
            .is_some()
    }
}
