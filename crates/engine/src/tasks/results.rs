//! How attempts end: with a report, given back unstarted, lost, or fenced. Each way returns what the attempt held.

use super::{List, Source};
use crate::{AttemptRecord, Engine, Fault, Lease, Owner, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{Report, ToAgent};

/// What the record of an attempt is made from.
pub(super) struct Ending {
    pub outcome: Outcome,
    pub measured: Measured,
    pub stdout_chunks: u32,
}

impl Ending {
    fn unreported(cause: Cause, message: &str) -> Self {
        let mut measured = Measured::default();
        measured.details_mut().message = Some(message.into());
        Self { outcome: Outcome::of(cause), measured, stdout_chunks: 0 }
    }
}

impl Engine {
    /// Whether this host holds the attempt. Anything else that it says of an attempt is stale.
    pub(crate) fn holds(&self, host: HostId, attempt: AttemptId) -> bool {
        self.flight.attempts.get(&attempt).is_some_and(|holding| self.slots[&holding.slot].host == host)
    }

    /// What a module with no script emits. No `scalebox` command has seen it to apply `CONFLICT_ACTION`.
    fn forwarded(&self, task: &Task) -> NewTask {
        let variables = &self.modules[&task.module].live.spec.launch.environments;
        let action = variables.iter().rfind(|(name, _)| name == "CONFLICT_ACTION");
        let headers = action.map(|(_, action)| ("conflict_action".into(), action.clone())).into_iter().collect();
        NewTask { body: task.body.clone(), headers, ..NewTask::default() }
    }

    /// Frees the slot for its next task. The attempts stay open until their report comes.
    pub(crate) fn on_syncing(&mut self, host: HostId, mut attempts: Vec<AttemptId>, duration_us: u64) -> Stored<()> {
        attempts.retain(|attempt| self.holds(host, *attempt) && !self.is_syncing(*attempt));
        let Some(slot) = attempts.first().map(|attempt| self.flight.attempts[attempt].slot) else { return Ok(()) };
        attempts.iter().try_for_each(|attempt| self.on_started(*attempt))?;
        self.note_run(slot, Outcome::SUCCESS, duration_us, attempts.len() as u64)?;
        for attempt in attempts {
            self.leave_queue(slot, attempt);
            self.slots.live(&slot).syncing.insert(attempt, self.now);
            self.flight.mark_syncing(attempt);
        }
        Ok(())
    }

    pub(crate) fn is_syncing(&self, attempt: AttemptId) -> bool {
        let holding = self.flight.attempts.get(&attempt);
        holding.is_some_and(|holding| self.slots[&holding.slot].live.syncing.contains_key(&attempt))
    }

    pub(crate) fn on_finished(&mut self, host: HostId, report: Report) -> Stored<()> {
        let Report {
            attempt,
            batch,
            mut outcome,
            never_ran,
            mut measured,
            stdout_chunks,
            mut emits,
            forward,
            removals,
            used_vtask_dir,
        } = report;
        let attempts: Vec<_> = [attempt].into_iter().chain(batch).collect();
        if let Some(peer) = self.hosts[&host].live.peer {
            self.outbox.confirmed.entry(peer).or_default().extend(&attempts);
        }
        let attempts: Vec<_> = attempts.into_iter().filter(|attempt| self.holds(host, *attempt)).collect();
        let Some(slot) = attempts.first().map(|attempt| self.flight.attempts[attempt].slot) else { return Ok(()) };
        if never_ran {
            return attempts.into_iter().try_for_each(|attempt| self.on_never_ran(attempt));
        }
        for attempt in &attempts {
            self.on_started(*attempt)?;
        }
        if self.is_lost_with_its_host(host, outcome, measured.duration_us) {
            outcome = Outcome::of(Cause::Lost);
            measured.details_mut().message = Some("it was ended with its host's job".into());
        }
        if used_vtask_dir
            && outcome.is_success()
            && let Some(why) = self.note_vtask_files(attempts[0])?
        {
            outcome = Outcome::of(Cause::Interrupted);
            measured.details_mut().message = Some(why);
        }
        // One run serves a whole batch, so stopping or fencing one of its tasks interrupts the others.
        if attempts.iter().any(|attempt| self.flight.task(*attempt).is_none_or(|task| stopping(task).is_some())) {
            outcome = Outcome::of(Cause::Interrupted);
        }
        let mut follow_on = None;
        if outcome.is_success() && (forward || !emits.is_empty()) {
            self.calls_of(attempts[0])?;
            let is_batch = self.modules[&self.slots[&slot].module].live.spec.launch.batch_atomic;
            let mut source = Source { slot: Some(slot), task: self.flight.task(attempts[0]).cloned(), list: List::Own };
            // A batch passes on only the headers that all its tasks share, and emits anew if any of them does.
            for other in attempts[1..].iter().filter_map(|attempt| self.flight.task(*attempt)) {
                let is_shared = |name: &String, value: &mut String| {
                    !name.starts_with('_') || other.headers.get(name) == Some(value)
                };
                if let Some(task) = &mut source.task {
                    task.headers.retain(is_shared);
                    task.extra.overwrites = task.extra.overwrites.max(other.extra.overwrites);
                }
            }
            // Which tasks share a batch is chance, so one that holds a repeated line is told apart by that task's id.
            let tasks = attempts.iter().filter_map(|attempt| self.flight.task(*attempt));
            let repeat = tasks.filter(|task| task.extra.occurrence != 0).map(|task| task.id).next();
            if let Some((task, repeat)) = source.task.as_mut().zip(repeat).filter(|_| is_batch) {
                task.extra.occurrence = super::occurrence(1, repeat.0);
            }
            if forward && self.has_sink(slot) {
                let tasks = attempts.iter().filter_map(|attempt| self.flight.task(*attempt));
                emits.extend(tasks.map(|task| self.forwarded(task)));
            }
            self.unshelve_targets(&emits)?;
            match self.plan_tasks(self.app_of_slot(slot), &source, emits) {
                Ok(plan) => follow_on = Some((source, plan)),
                Err(Fault::Store(error)) => return Err(error),
                Err(Fault::Refused(refusal)) => {
                    outcome = Outcome::of(Cause::BadFollowOn);
                    measured.details_mut().message = Some(refusal.message);
                }
            }
        }
        if outcome.is_success() {
            self.take_removals(attempts[0], host, removals)?;
        }
        self.note_peak(slot, &measured);
        if !self.is_syncing(attempts[0]) {
            self.note_run(slot, outcome, measured.duration_us, attempts.len() as u64)?;
        }
        let (started, duration_us) = (measured.started, measured.duration_us);
        let mut ending = Ending { outcome, measured, stdout_chunks };
        for attempt in attempts {
            let rest = Ending {
                outcome,
                measured: Measured { started, duration_us, ..Measured::default() },
                stdout_chunks: 0,
            };
            self.end_attempt(attempt, std::mem::replace(&mut ending, rest))?;
        }
        if let Some((source, plan)) = follow_on {
            self.apply_plan(&source, plan)?;
        }
        Ok(())
    }

    fn has_sink(&self, slot: SlotId) -> bool {
        let module = &self.modules[&self.slots[&slot].module];
        self.apps[&module.app].live.spec.default_sink(&module.live.spec).is_some()
    }

    /// The attempt never started, so it leaves no record and costs nothing.
    pub(crate) fn on_returned(&mut self, attempt: AttemptId) -> Stored<()> {
        if self.flight.task(attempt).is_some_and(|task| task.state == TaskState::Running) {
            // The runner announces a start before a gate on the host or a stop can still prevent it.
            return self.on_lost(attempt, "its slot gave it back after announcing its start");
        }
        let Some(mut task) = self.vacate(attempt)? else { return Ok(()) };
        let lease = self.release_lease(&mut task, false)?;
        (task.attempt, task.host) = lease.previous.unzip();
        if let Some(headers) = task.extra.anew.take() {
            task.headers = headers;
        }
        if lease.stopping == Some(Cause::Cancelled) {
            return self.conclude(task, TaskState::Cancelled, Outcome::of(Cause::Cancelled));
        }
        let spot = task.lane.spot.clone();
        self.requeue(task, spot, None)
    }

    /// Takes back a start that was announced and did not happen.
    fn on_never_ran(&mut self, attempt: AttemptId) -> Stored<()> {
        if let Some(task) = self.flight.task(attempt).filter(|task| task.state == TaskState::Running).cloned() {
            self.move_task(task, TaskState::Queued, |task| task.attempts -= 1)?;
        }
        self.on_returned(attempt)
    }

    pub(crate) fn on_lost(&mut self, attempt: AttemptId, why: &str) -> Stored<()> {
        self.on_started(attempt)?;
        self.end_attempt(attempt, Ending::unreported(Cause::Lost, why))
    }

    /// Asks the agent to end the task's attempt. From now on `cause` is its outcome.
    pub(crate) fn stop_task(&mut self, mut task: Task, cause: Cause) -> Stored<()> {
        let (Some(attempt), Some(lease)) = (task.attempt, &mut task.extra.lease) else { return Ok(()) };
        if lease.stopping != Some(Cause::Cancelled) {
            lease.stopping = Some(cause);
        }
        self.tell(self.slots[&lease.slot].host, ToAgent::Stop(attempt, cause));
        self.save_task(task)
    }

    /// Takes the task from its attempt at once, whose calls and result are refused from now on. The caller moves
    /// the task on to its next state.
    pub(crate) fn fence(&mut self, task: &mut Task, why: &str) -> Stored<()> {
        let Some(attempt) = task.attempt.filter(|_| task.state.is_leased()) else { return Ok(()) };
        let holding = self.flight.attempts.get_mut(&attempt).expect("a leased task is held");
        holding.task = None;
        let host = self.slots[&holding.slot].host;
        self.tell(host, ToAgent::Stop(attempt, Cause::Interrupted));
        let lease = self.release_lease(task, false)?;
        if task.state == TaskState::Running {
            self.record(task, &lease, Ending::unreported(Cause::Interrupted, why))?;
            self.settle_calls(task, attempt, false)?;
        }
        Ok(())
    }

    fn end_attempt(&mut self, attempt: AttemptId, mut ending: Ending) -> Stored<()> {
        let Some(mut task) = self.vacate(attempt)? else { return Ok(()) };
        if let Some(cause) = stopping(&task) {
            ending.outcome = Outcome::of(cause);
        }
        let outcome = ending.outcome;
        let lease = self.release_lease(&mut task, outcome.is_success())?;
        self.record(&task, &lease, ending)?;
        self.settle_calls(&mut task, attempt, outcome.is_success())?;
        self.recheck_soon(task.app);
        task.outcome = Some(outcome);
        match task.extra.anew.take().filter(|_| outcome.cause != Cause::Cancelled) {
            None => self.judge(task, lease.slot, outcome),
            Some(headers) => {
                let id = task.id;
                self.conclude(task, TaskState::Succeeded, outcome)?;
                self.run_anew(self.task(id)?, headers)
            }
        }
    }

    /// Frees the attempt's place in its slot, and gives its task unless it was fenced.
    fn vacate(&mut self, attempt: AttemptId) -> Stored<Option<Task>> {
        let Some(holding) = self.flight.attempts.remove(&attempt) else { return Ok(None) };
        if self.slots.live(&holding.slot).syncing.remove(&attempt).is_none() {
            self.leave_queue(holding.slot, attempt);
        } else {
            self.wake_slot(holding.slot);
        }
        // A wait queue runs one task at a time, so its other slots were held too.
        let module = self.slots[&holding.slot].module;
        if self.head_behind_wait_queue(module).is_some() {
            self.wake_module(module);
        }
        holding.task.map(|task| self.task(task)).transpose()
    }

    fn leave_queue(&mut self, slot: SlotId, attempt: AttemptId) {
        let queue = &mut self.slots.live(&slot).queue;
        queue.remove(queue.iter().position(|held| *held == attempt).expect("a held attempt is in its slot's queue"));
        self.file_slot(slot);
        self.wake_slot(slot);
    }

    fn release_lease(&mut self, task: &mut Task, succeeded: bool) -> Stored<Lease> {
        let lease = task.extra.lease.take().expect("a leased task has a lease");
        for (name, delta) in lease.taken.iter().filter(|_| !succeeded) {
            self.add_if_exists(Owner::app(task.app), name, -delta)?;
        }
        Ok(lease)
    }

    fn record(&mut self, task: &Task, lease: &Lease, ending: Ending) -> Stored<()> {
        self.store.insert_attempt(&AttemptRecord {
            id: task.attempt.expect("a leased task has an attempt"),
            app: task.app,
            module: task.module,
            source: task.header("last_from_module").or(task.header(super::FROM_MODULE)).map(Into::into),
            task: task.id,
            number: task.attempts,
            host: task.host.clone().unwrap_or_default(),
            slot: lease.slot,
            outcome: ending.outcome,
            waiting_since: if task.attempts > 1 { lease.dispatched } else { task.created },
            dispatched: lease.dispatched,
            recorded: self.wall,
            measured: ending.measured,
            stdout_chunks: ending.stdout_chunks,
        })
    }
}

fn stopping(task: &Task) -> Option<Cause> {
    task.extra.lease.as_ref()?.stopping
}
