//! What the agent's loop tells the guard of the host's memory, and what it does for it.

use super::Agent;
use super::outbox::Urgency;
use crate::memory::{Reading, RunningTask};
use crate::wire::ToRunner;
use scalebox_model::{Cause, Outcome, RunnerId};
use scalebox_protocol::{FromAgent, Report};

const SHORTAGE: &str = "its host ran short of memory, so it was stopped, and runs again at no cost";

impl Agent {
    /// Call it when the slot's runner is up.
    pub(super) fn guard_slot(&mut self, runner: RunnerId) {
        let slot = self.slots.get_mut(&runner).expect("its link was just read");
        if let Some((pid, mark)) = slot.launcher().and_then(|launcher| launcher.runner_pid).zip(slot.mark) {
            self.memory_guard.add_slot(runner, pid, mark, &slot.recipe.spec.grant);
        }
    }

    /// Call it when a task may have started or ended in the slot.
    pub(super) fn guard_task(&mut self, runner: RunnerId) {
        let mut started = self.slots.get(&runner).into_iter().flat_map(|slot| &slot.in_runner);
        let oldest = started.find(|(_, state)| state.has_started);
        let task = oldest.map(|(&attempt, state)| RunningTask { attempt, leader: state.leader });
        self.memory_guard.set_task(runner, task);
    }

    /// The server hears of the memory before it hears of the stops, so that it does not fill the freed room again.
    pub(super) fn on_memory_reading(&mut self, Reading { host, tasks, victims }: Reading) {
        if self.is_connected() {
            self.outbox.send(FromAgent::Memory { host, tasks }, Urgency::Now);
        }
        for (runner, attempt) in victims {
            self.tell_runner(runner, &ToRunner::Stop(attempt, Cause::Preempted));
        }
    }

    /// Adds what the run has used to its report, and does not let it fail for a shortage of its host.
    pub(super) fn account_for_memory(&mut self, runner: RunnerId, report: &mut Report) {
        let spec = &self.slots[&runner].recipe.spec;
        if spec.grant.learning.is_none() {
            return;
        }
        let (guard, largest_process) = (&mut self.memory_guard, report.measured.peak_memory_kb << 10);
        report.memory_used = guard.take_peak(runner, largest_process, spec.launch.resident.is_some());
        let has_failed =
            matches!(report.outcome.cause, Cause::Exit | Cause::Signal | Cause::BadAnswer | Cause::Preempted)
                && !report.outcome.is_success();
        let was_killed = report.outcome.code == Outcome::signal(libc::SIGKILL).code;
        if has_failed && (guard.has_stopped(runner, report.attempt) || was_killed && guard.excuses_kill(runner)) {
            report.outcome = Outcome::of(Cause::Preempted);
            report.measured.details_mut().message = Some(SHORTAGE.into());
        }
    }
}
