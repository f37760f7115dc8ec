//! How a gang ends. Member 0's report is the gang's, and waits until every other member has ended. The first member
//! that fails, or is lost, has the rest stopped, and as a rule gives the gang its outcome.

use super::commands;
use crate::state::{GangFailure, GangLease, Input, Phase, State, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{FromAgent, ToAgent};

/// Of what each further member has printed, the gang's record keeps the end, and only so much in all.
const OUTPUT_BYTES_PER_MEMBER: usize = 8 << 10;
const OUTPUT_BYTES_PER_GANG: usize = 1 << 20;

/// Keeps a member's report, and gives any other input back.
pub(crate) fn intercept(state: &mut State, input: Input) -> Stored<Option<Input>> {
    let Input::Agent(peer, FromAgent::Finished(report)) = &input else { return Ok(Some(input)) };
    let is_held = || state.host_of_peer(*peer).is_some_and(|host| state.holds_attempt(host, report.attempt));
    let Some(leader) = state.leader_of(report.attempt).filter(|_| is_held() && !state.is_read_only()) else {
        return Ok(Some(input));
    };
    let Input::Agent(_, FromAgent::Finished(mut report)) = input else { unreachable!("it was just matched") };
    if std::mem::take(&mut report.never_ran) {
        report.outcome = Outcome::of(Cause::Interrupted);
    }
    if !report.outcome.is_success() {
        let how = report.measured.details_mut().message.clone().unwrap_or_else(|| match report.outcome {
            Outcome { cause: Cause::Exit, code } => format!("it exited {code}"),
            Outcome { cause, code } => format!("it ended with {code} ({cause})"),
        });
        fail(state, leader, report.attempt, report.outcome, &how)?;
    }
    if report.outcome.cause == Cause::Cached {
        let task = task_of(state, leader).clone();
        stop_others(state, &task, Cause::Interrupted);
    }
    if report.attempt == leader {
        state.gang_mut(leader).report = Some(report);
        commands::dismiss_listeners(state, leader);
    } else {
        let gang = state.gang_mut(leader);
        let room = OUTPUT_BYTES_PER_MEMBER.min(OUTPUT_BYTES_PER_GANG / gang.size as usize);
        let is_first_failure = !report.outcome.is_success() && report.outcome.cause != Cause::Interrupted;
        let printed = [report.measured.stdout.0, report.measured.stderr.0].concat();
        let kept = printed.len().saturating_sub(if is_first_failure { OUTPUT_BYTES_PER_MEMBER } else { room });
        gang.ended.insert(report.attempt, printed[kept..].into());
    }
    release_if_ended(state, leader);
    Ok(None)
}

fn is_blameless(outcome: Outcome) -> bool {
    matches!(outcome.cause, Cause::Lost | Cause::Interrupted | Cause::Preempted | Cause::Cancelled)
}

/// The earlier failure that stays the gang's outcome, now that a member has ended so. The others notice a member's loss
/// or eviction before the server does, and fail. So that replaces their failure.
pub(crate) fn prevailing_failure(state: &State, member: AttemptId, outcome: Outcome) -> Option<&GangFailure> {
    let leader = state.leader_of(member)?;
    let (gang, failure) = (state.gang(leader), task_of(state, leader).gang()?.failure.as_ref()?);
    let has_reported = if member == leader { gang.report.is_some() } else { gang.ended.contains_key(&member) };
    let is_the_cause = matches!(outcome.cause, Cause::Lost | Cause::Preempted) && !is_blameless(failure.outcome);
    (has_reported || !is_the_cause).then_some(failure)
}

/// Stops the gang for what has happened to one member, unless it is being stopped already.
fn fail(state: &mut State, leader: AttemptId, member: AttemptId, outcome: Outcome, how: &str) -> Stored<()> {
    let gang = state.gang(leader);
    let is_skipped = gang.report.as_ref().is_some_and(|report| report.outcome.cause == Cause::Cached);
    let is_called_off = task_of(state, leader).extra.lease.as_ref().is_some_and(|lease| lease.stopping.is_some());
    if is_skipped || gang.is_released || is_called_off || prevailing_failure(state, member, outcome).is_some() {
        return Ok(());
    }
    if !is_blameless(outcome) {
        // A member that cannot even start, as for a missing input, would fail every free try in the same way.
        state.on_started(leader)?;
    }
    let (slot, mut task) = (state.attempts()[&member].slot, task_of(state, leader).clone());
    let message =
        format!("member {} of the gang, on {}: {how}", member.0 - leader.0, state.host(state.slot(slot).host).name);
    lease_mut(&mut task).failure = Some(GangFailure { outcome, message, slot });
    state.tell(state.slot(state.attempts()[&leader].slot).host, ToAgent::Stop(leader, Cause::Interrupted));
    stop_others(state, &task, Cause::Interrupted);
    state.save_task(task)
}

/// Why the engine has told the members of the attempt's gang to stop, if it has.
pub(crate) fn stop_cause(state: &State, attempt: AttemptId) -> Option<Cause> {
    let lease = state.task_behind(attempt)?.extra.lease.as_ref()?;
    lease.stopping.or_else(|| lease.gang.as_ref()?.failure.as_ref().map(|_| Cause::Interrupted))
}

/// Does nothing unless the task is a gang's.
pub(crate) fn stop_others(state: &mut State, task: &Task, cause: Cause) {
    for (member, slot) in task.gang().into_iter().flat_map(|gang| &gang.others) {
        state.tell(state.slot(*slot).host, ToAgent::Stop(*member, cause));
    }
}

/// For an attempt that has ended with no report. Says whether it was a further member of a gang.
pub(crate) fn on_member_gone(state: &mut State, member: AttemptId, cause: Cause, why: &str) -> Stored<bool> {
    let Some(leader) = state.leader_of(member).filter(|leader| *leader != member) else { return Ok(false) };
    // Before the start, member 0 is given back too, and the gang has cost its task nothing.
    fail(state, leader, member, Outcome::of(cause), why)?;
    let (slot, mut task) = (state.attempts()[&member].slot, task_of(state, leader).clone());
    lease_mut(&mut task).others.retain(|(other, _)| *other != member);
    state.save_task(task)?;
    if state.gang_mut(leader).ended.remove(&member).is_some() {
        state.confirm(state.slot(slot).host, &[member]);
    }
    state.vacate(member)?;
    resume_stop(state, slot);
    release_if_ended(state, leader);
    Ok(true)
}

/// If member 0's host is not connected, it sends the report again when it is.
fn release_if_ended(state: &mut State, leader: AttemptId) {
    commands::tell_of_others(state, leader);
    let (gang, task) = (state.gang(leader), task_of(state, leader));
    let lease = task.gang().expect("a gang has its lease");
    if gang.report.is_none() || gang.ended.len() < lease.others.len() {
        return;
    }
    let Some(peer) = state.host(state.slot(state.attempts()[&leader].slot).host).live.peer else { return };
    let mut report = gang.report.clone().expect("it was just seen");
    for (member, slot) in lease.others.iter().filter(|(member, _)| !gang.ended[member].is_empty()) {
        let title = format!("--- member {} on {} ---\n", member.0 - leader.0, state.host(state.slot(*slot).host).name);
        let stderr = &mut report.measured.stderr.0;
        stderr.extend(stderr.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
        stderr.extend(title.bytes().chain(gang.ended[member].iter().copied()));
    }
    if let Some(GangFailure { outcome, message, .. }) = lease.failure.clone() {
        (report.outcome, report.measured.details_mut().message) = (outcome, Some(message));
        (report.emits, report.removals, report.forward) = Default::default();
    }
    report.never_ran = task.state == TaskState::Queued && is_blameless(report.outcome);
    state.gang_mut(leader).is_released = true;
    state.release_report(Input::Agent(peer, FromAgent::Finished(report)));
}

/// Call it when the gang's attempt is over, with the slot of member 0. Members that still run are stopped.
pub(crate) fn disband(state: &mut State, leader: AttemptId, first_slot: SlotId, lease: &GangLease) -> Stored<()> {
    let gang = state.forget_gang(leader, lease);
    // Member 0's report is stale now, but still frees its slot and its outputs.
    if let Some(report) = gang.report.filter(|_| !gang.is_released)
        && let Some(peer) = state.host(state.slot(first_slot).host).live.peer
    {
        state.release_report(Input::Agent(peer, FromAgent::Finished(report)));
    }
    resume_stop(state, first_slot);
    for &(member, slot) in &lease.others {
        let host = state.slot(slot).host;
        if gang.ended.contains_key(&member) {
            state.confirm(host, &[member]);
            state.vacate(member)?;
        } else {
            state.tell(host, ToAgent::Stop(member, Cause::Interrupted));
        }
        resume_stop(state, slot);
    }
    Ok(())
}

/// A slot is not told to stop while it is in a gang, since its end would be the gang's.
fn resume_stop(state: &mut State, id: SlotId) {
    let slot = state.slot(id);
    if let Some(runner) = slot.runner.filter(|_| slot.phase == Phase::Stopping) {
        state.tell(slot.host, ToAgent::StopSlot(runner));
    }
}

fn task_of(state: &State, leader: AttemptId) -> &Task {
    state.task_of(leader).expect("a gang ends with its task's lease")
}

fn lease_mut(task: &mut Task) -> &mut GangLease {
    task.extra.lease.as_mut().and_then(|lease| lease.gang.as_mut()).expect("a gang has its lease")
}
