//! Reports on their way from a runner to the server. A success waits until what it wrote is on disk.

use super::Agent;
use super::outbox::Urgency;
use super::syncer::{Finished, SuccessfulRun};
use crate::cgroups::{OomKills, memory_reason};
use crate::wire::{Writes, spool_file};
use scalebox_model::{Cause, Outcome, RunnerId};
use scalebox_protocol::{FromAgent, Report};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;

/// A slot with this many results that wait for the disk gets no further task.
const MOST_SYNCING: usize = 4_096;

fn syncing(finished: &Finished) -> FromAgent {
    FromAgent::Syncing { attempts: finished.attempts().collect(), duration_us: finished.report.measured.duration_us }
}

impl Agent {
    /// Reports the attempts of a runner that the kernel has killed for memory, so that they end with that cause and not
    /// as lost.
    pub(super) fn report_oom_kill(&mut self, runner: RunnerId, cause: Cause) {
        let mut started = self.slots[&runner].started();
        let Some(first) = started.next() else { return };
        let mut report = Report { batch: started.collect(), ..Report::new(first, Outcome::of(cause)) };
        report.measured.details_mut().message = memory_reason(cause).map(Into::into);
        self.finished(runner, Box::new(report), None);
    }

    pub(super) fn finished(&mut self, runner: RunnerId, mut report: Box<Report>, writes: Option<Writes>) {
        self.account_for_memory(runner, &mut report);
        let slot = &self.slots[&runner];
        let spec = &slot.recipe.spec;
        let removes_inputs = report.removals.iter().any(|removal| !removal.in_scratch);
        if let Some((writes, dir)) =
            writes.as_ref().zip(slot.in_runner.get(&report.attempt).and_then(|run| run.vtask_dir))
        {
            self.gates.declare_outputs(dir, writes.declared.iter().map(|path| OsStr::from_bytes(&path.0).into()));
        }
        // A task that removes its inputs is synced whatever the settings say: an output that was lost could not be made
        // again.
        let writes = writes.filter(|_| removes_inputs || !spec.launch.skips_sync);
        let run = writes.zip(slot.in_runner.get(&report.attempt)).map(|(writes, state)| SuccessfulRun {
            module: spec.module,
            since: state.observation,
            writes,
            shared_scratch: state.shared_vtask_dir,
            removes_inputs,
        });
        self.left_runner(runner, report.batch.iter().chain([&report.attempt]));
        let slot = self.slots.get_mut(&runner).expect("its link was just read");
        let spool = slot.launcher().filter(|_| report.stdout_chunks > 0).and_then(|launcher| {
            let path = spool_file(&launcher.dir.path, report.attempt);
            File::open(&path)
                .and_then(|file| std::fs::remove_file(path).map(|()| file))
                .map_err(|error| {
                    (report.outcome, report.stdout_chunks) = (Outcome::of(Cause::OutputLimit), 0);
                    report.measured.details_mut().message = Some(format!("standard output was lost: {error}"));
                })
                .ok()
        });
        if report.outcome.is_success() {
            let is_awaited = slot.in_runner.is_empty() && slot.held.is_empty();
            return self.successes.push((Finished { report, spool, is_awaited }, run));
        }
        slot.oom_kills.as_mut().and_then(OomKills::take);
        self.pass_on_successes(runner);
        self.outbox.report(report, spool, Urgency::Now);
        self.give_back_held(runner, |_| true);
    }

    /// The successes from one read of a runner's link share one observation of the disks.
    pub(super) fn pass_on_successes(&mut self, runner: RunnerId) {
        if self.successes.iter().any(|(_, run)| run.is_some()) {
            self.syncer.observe(self.successes.iter().filter_map(|(_, run)| run.as_ref()));
        }
        for (finished, run) in std::mem::take(&mut self.successes) {
            if let Some(finished) = self.syncer.add(runner, finished, run.as_ref()) {
                self.deliver(finished);
            } else if self.syncer.waiting(runner).len() <= MOST_SYNCING {
                let newest = self.syncer.waiting(runner).next_back().expect("it was just added");
                self.outbox.send(syncing(newest), if newest.is_awaited { Urgency::Now } else { Urgency::Soon });
            }
        }
    }

    fn deliver(&mut self, Finished { report, spool, is_awaited }: Finished) {
        let may_wait = !is_awaited && report.outcome.is_success();
        self.outbox.report(report, spool, if may_wait { Urgency::Soon } else { Urgency::Now });
    }

    pub(super) fn deliver_synced(&mut self) {
        let (runners, results): (BTreeSet<_>, Vec<_>) = self.syncer.take_released().into_iter().unzip();
        results.into_iter().for_each(|finished| self.deliver(finished));
        runners.into_iter().for_each(|runner| self.report_end(runner));
    }

    /// Tells the server again which results wait for a sync. Call it after each `Welcome`.
    pub(super) fn announce_syncing(&mut self) {
        for finished in self.slots.keys().flat_map(|runner| self.syncer.waiting(*runner).take(MOST_SYNCING)) {
            self.outbox.send(syncing(finished), Urgency::Now);
        }
    }
}
