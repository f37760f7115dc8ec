//! Attempts on their way through the agent: to their runner past the gates, and back as results.

use super::Agent;
use super::outbox::Urgency;
use super::slots::Slot;
use super::syncer::Observation;
use crate::gates::{Claimant, Verdict};
use crate::wire::{FromRunner, ToRunner, vtask_path};
use scalebox_model::{AttemptId, Cause, RunnerId, Wait};
use scalebox_protocol::{Assignment, Cleanup, FromAgent, OutputCursor, Request, RequestId, SlotEnd, VtaskDir};

/// Tasks that the runner has not been given yet.
pub struct Held {
    pub tasks: Vec<Assignment>,
    /// The tasks wait until this many cleanups are done.
    after_cleanups: u64,
}

pub struct InRunner {
    pub has_started: bool,
    /// Member 0's attempt for a member of a gang, and else its own.
    pub leader: AttemptId,
    pub vtask_dir: Option<VtaskDir>,
    /// Another task has had that directory while this one ran.
    pub shared_vtask_dir: bool,
    /// The syncer's last observation before the runner got the task.
    pub observation: Observation,
}

impl Agent {
    pub(super) fn tell_runner(&mut self, runner: RunnerId, message: &ToRunner) {
        if let Some(link) =
            self.slots.get_mut(&runner).and_then(Slot::launcher).and_then(|launcher| launcher.link.as_mut())
        {
            link.send(message);
            self.dirty_slots.insert(runner);
        }
    }

    pub(super) fn accept_tasks(&mut self, runner: RunnerId, mut tasks: Vec<Assignment>) {
        tasks.iter().filter_map(|task| task.vtask_dir).for_each(|dir| self.gates.note_vtask(dir));
        let Some(slot) = self.slots.get_mut(&runner) else { return };
        tasks.retain(|task| !slot.in_runner.contains_key(&task.attempt) && !self.outbox.has_result(task.attempt));
        for member in tasks.iter_mut().filter_map(|task| task.gang.as_mut()).filter(|it| !it.devices.is_empty()) {
            member.device_variables = slot.recipe.variables_for_devices(&self.machine, &member.devices);
        }
        let launch = &slot.recipe.spec.launch;
        let is_gated = !launch.disk.dir_quota.is_empty() || !launch.disk.free_space.is_empty();
        // A vtask's permit also stands for disk space, so its tasks wait for earlier cleanups too.
        let needs_space = is_gated || tasks.iter().any(|task| task.vtask_dir.is_some());
        let after_cleanups = if needs_space { self.cleaner.begun } else { 0 };
        if is_gated && !launch.batch_atomic {
            slot.held.extend(tasks.into_iter().map(|task| Held { tasks: vec![task], after_cleanups }));
        } else if !tasks.is_empty() {
            slot.held.push_back(Held { tasks, after_cleanups });
        }
        self.dirty_slots.insert(runner);
    }

    /// For each dirty slot, gives the runner the tasks that may start and flushes its link.
    pub(super) fn serve_slots(&mut self) {
        while let Some(runner) = self.dirty_slots.pop_first() {
            self.pass_tasks(runner);
            self.dirty_slots.remove(&runner);
            let link = self.slots.get_mut(&runner).and_then(Slot::launcher).and_then(|launcher| launcher.link.as_mut());
            // A runner that has gone is noticed by reading, which first takes its last messages.
            let _ = link.map(|link| link.flush(&self.registry));
        }
    }

    pub(super) fn wake_held_slots(&mut self) {
        self.dirty_slots.extend(self.slots.iter().filter(|(_, slot)| !slot.held.is_empty()).map(|(&runner, _)| runner));
    }

    fn pass_tasks(&mut self, runner: RunnerId) {
        while let Some(slot) = self.slots.get_mut(&runner).filter(|slot| slot.is_up && !slot.is_stopping)
            && slot.launcher().is_some()
            && let Some(next) = slot.held.front().filter(|next| next.after_cleanups <= self.cleaner.done)
        {
            let mut dirs = next.tasks.iter().filter_map(|task| task.vtask_dir);
            if dirs.clone().any(|dir| self.cleaner.has_earlier_copies(dir)) {
                return;
            }
            if self.gates.guards(runner) {
                // A gate is checked right before the start, so a gated runner never holds a prefetched task.
                if !slot.in_runner.is_empty() {
                    return;
                }
                let member = if slot.recipe.spec.is_head { Claimant::Head } else { Claimant::Member };
                match self.gates.admit(runner, dirs.next().map_or(Claimant::Task, member), next.tasks.len()) {
                    Verdict::Open => {}
                    Verdict::Pending => return,
                    Verdict::Evict(victims) => return self.outbox.send(FromAgent::Evict(victims), Urgency::Now),
                    Verdict::Closed(reason) => {
                        self.outbox.send(FromAgent::Gate(runner, Some(reason)), Urgency::Now);
                        return self.give_back_held(runner, |_| true);
                    }
                }
            }
            let tasks = slot.held.pop_front().expect("it was just seen").tasks;
            let observation = self.syncer.recent_observation();
            slot.in_runner.extend(tasks.iter().map(|task| {
                let leader = AttemptId(task.attempt.0 - task.gang.as_ref().map_or(0, |member| member.rank.into()));
                let (has_started, vtask_dir, shared_vtask_dir) = (false, task.vtask_dir, false);
                (task.attempt, InRunner { has_started, leader, vtask_dir, shared_vtask_dir, observation })
            }));
            self.tell_of_contact(runner);
            self.tell_runner(runner, &ToRunner::Run(tasks));
        }
    }

    pub(super) fn give_back_held(&mut self, runner: RunnerId, wanted: impl Fn(AttemptId) -> bool) {
        let Some(slot) = self.slots.get_mut(&runner) else { return };
        let taken = slot.held.iter_mut().flat_map(|held| held.tasks.extract_if(.., |task| wanted(task.attempt)));
        let attempts: Vec<_> = taken.map(|task| task.attempt).collect();
        slot.held.retain(|held| !held.tasks.is_empty());
        if !attempts.is_empty() {
            if slot.in_runner.is_empty() {
                self.gates.release(runner);
            }
            self.outbox.send(FromAgent::Returned(attempts), Urgency::Now);
            self.dirty_slots.insert(runner);
        }
    }

    pub(super) fn recall(&mut self, runner: RunnerId, mut attempts: Vec<AttemptId>) {
        attempts.sort();
        self.give_back_held(runner, |attempt| attempts.binary_search(&attempt).is_ok());
        self.tell_runner(runner, &ToRunner::Recall(attempts));
    }

    pub(super) fn stop_attempt(&mut self, attempt: AttemptId, cause: Cause) {
        let has_it =
            |slot: &Slot| slot.in_runner.contains_key(&attempt) || slot.waiting().any(|other| other == attempt);
        if let Some((&runner, _)) = self.slots.iter().find(|(_, slot)| has_it(slot)) {
            self.give_back_held(runner, |held| held == attempt);
            self.tell_runner(runner, &ToRunner::Stop(attempt, cause));
        } else {
            self.syncer.stop(cause, |syncing| syncing == attempt);
        }
    }

    pub(super) fn show_output(&mut self, runner: RunnerId, id: RequestId, cursor: OutputCursor) {
        if self.slots.get(&runner).is_some_and(|slot| slot.in_runner.contains_key(&cursor.attempt)) {
            self.tell_runner(runner, &ToRunner::ShowOutput(id, cursor));
        } else {
            self.outbox.send(FromAgent::LiveOutput(id, None), Urgency::Now);
        }
    }

    pub(super) fn begin_cleanups(&mut self) {
        let is_in_use = |cleanup: &Cleanup| {
            let live = self.slots.values().filter(|slot| !slot.has_ended());
            let mut dirs = live.flat_map(|slot| slot.in_runner.values()).filter_map(|state| state.vtask_dir);
            match cleanup {
                Cleanup::Paths(_) => false,
                Cleanup::VtaskDir(dir) | Cleanup::AbandonedVtask(dir) => dirs.any(|used| used == *dir),
                Cleanup::App(app) => dirs.any(|used| used.app == *app),
            }
        };
        self.cleaner.begin_unused(is_in_use);
    }

    pub(super) fn read_runner(&mut self, runner: RunnerId) {
        self.dirty_slots.insert(runner);
        while let Some(link) =
            self.slots.get_mut(&runner).and_then(Slot::launcher).and_then(|launcher| launcher.link.as_mut())
        {
            match link.receive() {
                Ok(Some(message)) => self.on_runner_message(runner, message),
                Ok(None) => break,
                Err(_) => self.sweep(runner),
            }
        }
        self.guard_task(runner);
        self.pass_on_successes(runner);
    }

    fn on_runner_message(&mut self, runner: RunnerId, message: FromRunner) {
        let slot = self.slots.get_mut(&runner).expect("its link was just read");
        match message {
            FromRunner::Up => {
                slot.is_up = true;
                self.syncer.observe([]);
                self.early_deaths.remove(&slot.recipe.spec.slot);
                self.outbox.send(FromAgent::SlotUp(runner), Urgency::Now);
                self.guard_slot(runner);
            }
            FromRunner::HookOutput { hook, output } => {
                self.outbox.send(FromAgent::HookOutput { runner, hook, output }, Urgency::Soon);
            }
            FromRunner::CheckFailed(reason) => {
                self.outbox.send(FromAgent::Gate(runner, Some(reason)), Urgency::Now);
                self.give_back_held(runner, |_| true);
            }
            FromRunner::MemberReady(attempt, port) => {
                self.outbox.send(FromAgent::MemberReady(attempt, port), Urgency::Now)
            }
            FromRunner::Started(attempt) => {
                slot.in_runner.entry(attempt).and_modify(|state| state.has_started = true);
                self.note_shared_vtask_dir(runner, attempt);
                self.sampler.watch_tasks();
                self.outbox.send(FromAgent::Started(attempt), Urgency::Soon);
            }
            FromRunner::LiveOutput(id, output) => self.outbox.send(FromAgent::LiveOutput(id, output), Urgency::Now),
            FromRunner::Finished(report, writes) => self.finished(runner, report, writes),
            FromRunner::Returned(attempts) => {
                self.left_runner(runner, attempts.iter());
                self.outbox.send(FromAgent::Returned(attempts), Urgency::Now);
            }
            FromRunner::Call(attempt, call) => {
                let is_change = matches!(call.request, Request::Change(_) | Request::ChangeEachAttempt(_));
                let dir = attempt.filter(|_| is_change).and_then(|attempt| slot.in_runner.get(&attempt)?.vtask_dir);
                let files = dir.and_then(|dir| vtask_path(&self.machine.apps_dir(), dir).read_dir().ok());
                self.outbox.call(runner, attempt, call, files.is_some_and(|mut files| files.next().is_some()));
            }
            FromRunner::ServiceEnded(reason) => slot.end = Some(SlotEnd::Died(reason)),
            FromRunner::Shortage(reason) => {
                (slot.end, slot.is_stopping) = (Some(SlotEnd::Shortage(reason.clone())), true);
                self.lower_ceiling(&reason);
                self.outbox.send(FromAgent::Gate(runner, Some(Wait::Shortage { reason })), Urgency::Now);
                self.give_back_held(runner, |_| true);
            }
            FromRunner::Vacant => {
                self.pass_on_successes(runner);
                self.vacate(runner);
            }
            FromRunner::Ended(failure) => {
                slot.end = failure.map(SlotEnd::Failed).or(slot.end.take()).or(Some(SlotEnd::Stopped));
            }
        }
    }

    fn note_shared_vtask_dir(&mut self, runner: RunnerId, started: AttemptId) {
        let Some(dir) = self.slots[&runner].in_runner.get(&started).and_then(|state| state.vtask_dir) else { return };
        let states = self.slots.values_mut().flat_map(|slot| slot.in_runner.values_mut());
        let users: Vec<_> = states.filter(|state| state.has_started && state.vtask_dir == Some(dir)).collect();
        if users.len() > 1 {
            users.into_iter().for_each(|state| state.shared_vtask_dir = true);
        }
    }

    pub(super) fn left_runner<'a>(&mut self, runner: RunnerId, attempts: impl Iterator<Item = &'a AttemptId>) {
        let slot = self.slots.get_mut(&runner).expect("its link was just read");
        for attempt in attempts {
            slot.in_runner.remove(attempt);
        }
        self.gates.release(runner);
        self.begin_cleanups();
    }
}
