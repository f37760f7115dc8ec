//! How attempts end: with a report, given back unstarted, lost, or fenced. Each way returns what the attempt held.

use super::emit::{List, Source};
use super::identity::occurrence;
use super::routing::FROM_MODULE;
use super::{emit, outputs, retry};
use crate::ops::apps::{archive, nesting};
use crate::ops::fleet::{cleanups, hosts, learning, slot_faults, usage};
use crate::ops::gangs;
use crate::ops::graph::{paths_ahead, upstream};
use crate::ops::provision::{charges, review};
use crate::ops::shared::journal;
use crate::ops::vtasks::{affinity, evacuation};
use crate::state::{AttemptRecord, Fault, Lease, Owner, State, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{OutputFate, Report, ToAgent};

/// What the record of an attempt is made from.
pub(crate) struct Ending {
    pub outcome: Outcome,
    pub measured: Measured,
    pub stdout_chunks: u32,
    /// How many attempts shared the run.
    pub batch: u64,
    pub product: Option<Box<Product>>,
}

impl Ending {
    fn unreported(cause: Cause, message: &str) -> Self {
        let mut measured = Measured::default();
        measured.details_mut().message = Some(message.into());
        Self { outcome: Outcome::of(cause), measured, stdout_chunks: 0, batch: 1, product: None }
    }
}

/// What a module with no script emits. No `scalebox` command has seen it to apply `CONFLICT_ACTION`.
fn forwarded(state: &State, task: &Task) -> NewTask {
    let variables = &state.module(task.module).live.spec.launch.environments;
    let action = variables.iter().rfind(|(name, _)| name == "CONFLICT_ACTION");
    let headers = action.map(|(_, action)| ("conflict_action".into(), action.clone())).into_iter().collect();
    NewTask { body: task.body.clone(), headers, ..NewTask::default() }
}

/// Frees the slot for its next task. The attempts stay open until their report comes.
pub(crate) fn on_syncing(
    state: &mut State,
    host: HostId,
    mut attempts: Vec<AttemptId>,
    duration_us: u64,
) -> Stored<()> {
    attempts.retain(|attempt| state.holds_attempt(host, *attempt) && !state.is_syncing(*attempt));
    // A member keeps its slot until its whole gang has ended.
    attempts.retain(|attempt| state.leader_of(*attempt).is_none());
    let Some(slot) = attempts.first().map(|attempt| state.attempts()[attempt].slot) else { return Ok(()) };
    attempts.iter().try_for_each(|attempt| state.on_started(*attempt))?;
    slot_faults::note_run(state, slot, Outcome::SUCCESS, duration_us, &attempts)?;
    attempts.into_iter().for_each(|attempt| state.set_syncing(attempt));
    Ok(())
}

pub(crate) fn on_finished(state: &mut State, host: HostId, report: Report) -> Stored<()> {
    record_report(state, host, report).map(drop)
}

/// Says whether it counts as a success.
pub(crate) fn record_report(state: &mut State, host: HostId, mut report: Report) -> Stored<bool> {
    let (attempt, mut fate) = (report.attempt, std::mem::take(&mut report.outputs));
    let is_success = record_outcome(state, host, report)?;
    if let OutputFate::Made(record) = &mut fate {
        record.take_if(|_| !is_success);
    }
    outputs::release(state, host, attempt, fate).map(|()| is_success)
}

fn record_outcome(state: &mut State, host: HostId, report: Report) -> Stored<bool> {
    let Report {
        attempt,
        batch,
        mut outcome,
        never_ran,
        mut measured,
        memory_used,
        stdout_chunks,
        mut emits,
        forward,
        removals,
        used_vtask_dir,
        product,
        outputs: _,
    } = report;
    let mut attempts: Vec<_> = [attempt].into_iter().chain(batch).collect();
    state.confirm(host, &attempts);
    attempts.retain(|attempt| state.holds_attempt(host, *attempt));
    let Some(slot) = attempts.first().map(|attempt| state.attempts()[attempt].slot) else { return Ok(false) };
    if never_ran {
        return attempts.into_iter().try_for_each(|attempt| on_never_ran(state, attempt)).map(|()| false);
    }
    for attempt in &attempts {
        state.on_started(*attempt)?;
    }
    if hosts::is_lost_with_its_host(state, host, outcome, measured.duration_us) {
        outcome = Outcome::of(Cause::Lost);
        measured.details_mut().message = Some("it was ended with its host's job".into());
    }
    if used_vtask_dir
        && outcome.is_success()
        && let Some(why) = affinity::note_vtask_files(state, attempts[0])?
    {
        outcome = Outcome::of(Cause::Interrupted);
        measured.details_mut().message = Some(why);
    }
    // One run serves a whole batch, so stopping or fencing one of its tasks interrupts the others.
    if attempts.iter().any(|attempt| is_called_off(state, *attempt)) {
        outcome = Outcome::of(Cause::Interrupted);
    }
    if outcome.is_success()
        && let Some(why) = nesting::abandoned_work(state, attempts[0])
    {
        outcome = Outcome::of(Cause::Background);
        measured.details_mut().message = Some(why);
    }
    let mut follow_on = None;
    if outcome.is_success() && (forward || !emits.is_empty()) {
        let source = source_of_follow_on(state, &attempts, forward, &mut emits)?;
        archive::unarchive_targets(state, &emits)?;
        match emit::plan_tasks(state, state.app_of_slot(slot), &source, emits) {
            Ok(plan) => follow_on = Some((source, plan)),
            Err(Fault::Store(error)) => return Err(error),
            Err(Fault::Refused(refusal)) => {
                outcome = Outcome::of(Cause::BadFollowOn);
                measured.details_mut().message = Some(refusal.message);
            }
        }
    }
    if outcome.is_success() {
        cleanups::take_removals(state, attempts[0], host, removals)?;
    }
    usage::note_peak(state, slot, &measured);
    learning::note_run(state, slot, memory_used, outcome)?;
    if !state.is_syncing(attempts[0]) {
        slot_faults::note_run(state, slot, outcome, measured.duration_us, &attempts)?;
    }
    let (started, duration_us) = (measured.started, measured.duration_us);
    let batch = attempts.len() as u64;
    let mut ending = Ending { outcome, measured, stdout_chunks, batch, product };
    for attempt in attempts {
        let rest = Ending {
            outcome,
            measured: Measured { started, duration_us, ..Measured::default() },
            stdout_chunks: 0,
            batch,
            product: None,
        };
        end_attempt(state, attempt, std::mem::replace(&mut ending, rest))?;
    }
    if let Some((source, plan)) = follow_on {
        emit::apply_plan(state, &source, plan)?;
    }
    Ok(outcome.is_success())
}

/// For the attempts of one run, which the engine holds. With `forward` it adds their own bodies to `emits`.
pub(crate) fn source_of_follow_on(
    state: &mut State,
    attempts: &[AttemptId],
    forward: bool,
    emits: &mut Vec<NewTask>,
) -> Stored<Source> {
    let slot = state.attempts()[&attempts[0]].slot;
    journal::calls_of(state, attempts[0])?;
    let is_batch = state.module(state.slot(slot).module).live.spec.launch.batch_atomic;
    let mut source = Source { slot: Some(slot), task: state.task_of(attempts[0]).cloned(), list: List::Own };
    // A batch passes on only the headers that all its tasks share, and emits anew if any of them does.
    for other in attempts[1..].iter().filter_map(|attempt| state.task_of(*attempt)) {
        let is_shared =
            |name: &String, value: &mut String| !name.starts_with('_') || other.headers.get(name) == Some(value);
        if let Some(task) = &mut source.task {
            task.headers.retain(is_shared);
            task.extra.fields.retain(|name, value| other.extra.fields.get(name) == Some(value));
            task.extra.overwrites = task.extra.overwrites.max(other.extra.overwrites);
        }
    }
    // Which tasks share a batch is chance, so one that holds a repeated line is told apart by that task's id.
    let tasks = attempts.iter().filter_map(|attempt| state.task_of(*attempt));
    let repeat = tasks.filter(|task| task.extra.occurrence != 0).map(|task| task.id).next();
    if let Some((task, repeat)) = source.task.as_mut().zip(repeat).filter(|_| is_batch) {
        task.extra.occurrence = occurrence(1, repeat.0);
    }
    if forward && has_sink(state, slot) {
        let tasks = attempts.iter().filter_map(|attempt| state.task_of(*attempt));
        emits.extend(tasks.map(|task| forwarded(state, task)));
    }
    Ok(source)
}

/// Whether the engine has taken the attempt's task away or told it to stop, so that its success counts for nothing.
pub(crate) fn is_called_off(state: &State, attempt: AttemptId) -> bool {
    state.task_of(attempt).is_none_or(|task| stopping(task).is_some())
}

fn has_sink(state: &State, slot: SlotId) -> bool {
    let module = state.module(state.slot(slot).module);
    state.app(module.app).live.spec.default_sink(&module.live.spec).is_some()
}

/// The attempt never started, so it leaves no record and costs nothing.
pub(crate) fn on_returned(state: &mut State, attempt: AttemptId) -> Stored<()> {
    // A member that gives up because its gang is being stopped is no loss.
    let is_told_to = state.leader_of(attempt).is_some() && gangs::end::stop_cause(state, attempt).is_some();
    let cause = if is_told_to { Cause::Interrupted } else { Cause::Lost };
    if gangs::end::on_member_gone(state, attempt, cause, "its slot gave it back")? {
        return Ok(());
    }
    if state.task_of(attempt).is_some_and(|task| task.state == TaskState::Running) {
        // The runner announces a start before a gate on the host or a stop can still prevent it.
        return end_attempt(
            state,
            attempt,
            Ending::unreported(cause, "its slot gave it back after announcing its start"),
        );
    }
    let Some(mut task) = state.vacate(attempt)? else { return Ok(()) };
    let lease = release_lease(state, &mut task, false)?;
    (task.attempt, task.host) = lease.previous.unzip();
    if let Some(headers) = task.extra.anew.take() {
        task.headers = headers;
    }
    if lease.stopping == Some(Cause::Cancelled) {
        return retry::conclude(state, task, TaskState::Cancelled, Outcome::of(Cause::Cancelled));
    }
    let target = task.lane.target.clone();
    retry::requeue(state, task, target, None)
}

/// Takes back a start that was announced and did not happen.
fn on_never_ran(state: &mut State, attempt: AttemptId) -> Stored<()> {
    if let Some(task) = state.task_of(attempt).filter(|task| task.state == TaskState::Running).cloned() {
        state.move_task(task, TaskState::Queued, |task| task.attempts -= 1)?;
    }
    on_returned(state, attempt)
}

pub(crate) fn on_lost(state: &mut State, attempt: AttemptId, why: &str) -> Stored<()> {
    state.on_started(attempt)?;
    end_attempt(state, attempt, Ending::unreported(Cause::Lost, why))
}

/// Ends the attempt with no word from its host, and at no cost to its task.
pub(crate) fn interrupt(state: &mut State, attempt: AttemptId, why: &str) -> Stored<()> {
    state.on_started(attempt)?;
    end_attempt(state, attempt, Ending::unreported(Cause::Interrupted, why))
}

/// Asks the agent to end the task's attempt. From now on `cause` is its outcome.
pub(crate) fn stop_task(state: &mut State, mut task: Task, cause: Cause) -> Stored<()> {
    let (Some(attempt), Some(lease)) = (task.attempt, &mut task.extra.lease) else { return Ok(()) };
    if lease.stopping != Some(Cause::Cancelled) {
        lease.stopping = Some(cause);
    }
    state.tell(state.slot(lease.slot).host, ToAgent::Stop(attempt, cause));
    gangs::end::stop_others(state, &task, cause);
    state.save_task(task)
}

/// Takes the task from its attempt at once, whose calls and result are refused from now on. The caller moves
/// the task on to its next state.
pub(crate) fn fence(state: &mut State, task: &mut Task, why: &str) -> Stored<()> {
    let Some(attempt) = task.attempt.filter(|_| task.state.is_leased()) else { return Ok(()) };
    let slot = state.detach_task(attempt);
    let host = state.slot(slot).host;
    state.tell(host, ToAgent::Stop(attempt, Cause::Interrupted));
    let lease = release_lease(state, task, false)?;
    if task.state == TaskState::Running {
        record(state, task, &lease, Ending::unreported(Cause::Interrupted, why))?;
        journal::settle_calls(state, task, attempt, false)?;
    }
    Ok(())
}

fn end_attempt(state: &mut State, attempt: AttemptId, mut ending: Ending) -> Stored<()> {
    let why = ending.measured.details.as_ref().and_then(|details| details.message.as_deref());
    if gangs::end::on_member_gone(state, attempt, ending.outcome.cause, why.unwrap_or_default())? {
        return Ok(());
    }
    if let Some(failure) = gangs::end::prevailing_failure(state, attempt, ending.outcome) {
        (ending.outcome, ending.measured.details_mut().message) = (failure.outcome, Some(failure.message.clone()));
    }
    let Some(mut task) = state.vacate(attempt)? else { return Ok(()) };
    if let Some(cause) = stopping(&task) {
        ending.outcome = Outcome::of(cause);
    }
    let outcome = ending.outcome;
    let lease = release_lease(state, &mut task, outcome.is_success())?;
    if !outcome.is_success() {
        evacuation::note_full_disk(state, &task, &ending.measured)?;
    } else {
        let has_stdout = !ending.measured.stdout.0.is_empty() || ending.stdout_chunks > 0;
        upstream::keep_product(&mut task, ending.product.take(), has_stdout);
    }
    if outcome == Outcome::SUCCESS {
        paths_ahead::note_run(state, &task)?;
    }
    record(state, &task, &lease, ending)?;
    journal::settle_calls(state, &mut task, attempt, outcome.is_success())?;
    slot_faults::recheck_soon(state, task.app);
    review::review_if_spent(state, state.slot(lease.slot).host);
    task.outcome = Some(outcome);
    match task.extra.anew.take().filter(|_| outcome.cause != Cause::Cancelled) {
        None => {
            let failed_member = lease.gang.and_then(|gang| gang.failure).map(|failure| failure.slot);
            let slot = failed_member.filter(|slot| state.slots().contains_key(slot)).unwrap_or(lease.slot);
            retry::judge(state, task, slot, outcome)
        }
        Some(headers) => {
            let id = task.id;
            retry::conclude(state, task, TaskState::Succeeded, outcome)?;
            emit::run_anew(state, state.task(id)?, headers)
        }
    }
}

fn release_lease(state: &mut State, task: &mut Task, succeeded: bool) -> Stored<Lease> {
    let lease = task.extra.lease.take().expect("a leased task has a lease");
    if let Some((attempt, gang)) = task.attempt.zip(lease.gang.as_ref()) {
        gangs::end::disband(state, attempt, lease.slot, gang)?;
    }
    task.attempt.into_iter().try_for_each(|attempt| nesting::end_nested_apps(state, attempt))?;
    for (name, delta) in lease.taken.iter().filter(|_| !succeeded) {
        state.add_if_exists(Owner::app(task.app), name, -delta)?;
    }
    Ok(lease)
}

pub(crate) fn record(state: &mut State, task: &Task, lease: &Lease, mut ending: Ending) -> Stored<()> {
    if let Some(machine) = state.slots().get(&lease.slot).and_then(|slot| state.machine_name(slot.host)) {
        ending.measured.details_mut().machine = Some(machine.into());
    }
    let recorded = state.wall();
    // An attempt that was never reported has no measured time.
    let ran = match ending.measured.duration_us {
        0 if !ending.outcome.is_success() => recorded.0.saturating_sub(lease.dispatched.0).max(0) as u64,
        duration => duration,
    };
    charges::charge_attempt(state, task, lease.slot, ran / ending.batch, ending.outcome.is_success())?;
    state.insert_attempt(AttemptRecord {
        id: task.attempt.expect("a leased task has an attempt"),
        app: task.app,
        module: task.module,
        source: task.header("last_from_module").or(task.header(FROM_MODULE)).map(Into::into),
        task: task.id,
        number: task.attempts,
        host: task.host.clone().unwrap_or_default(),
        slot: lease.slot,
        outcome: ending.outcome,
        waiting_since: if task.attempts > 1 { lease.dispatched } else { task.created },
        dispatched: lease.dispatched,
        recorded,
        measured: ending.measured,
        stdout_chunks: ending.stdout_chunks,
    })
}

fn stopping(task: &Task) -> Option<Cause> {
    task.extra.lease.as_ref()?.stopping
}
