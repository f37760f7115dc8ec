//! Restarting a vtask from its head, after a host that held its data is lost or when a person asks.

use super::{bind, lifecycle, permits, scans};
use crate::ops::apps::status;
use crate::ops::provision::charges;
use crate::ops::shared::journal;
use crate::ops::tasks::routing::VTASK_PERMIT;
use crate::ops::tasks::{by_hand, results, retry, staging};
use crate::state::{CallRecord, Handled, Membership, Owner, State, Stored, Target, Task, TaskExtra, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;

pub(crate) const RESTORED: &str = "the state was restored from a backup";

/// Their files on the hosts are no longer those of the backup's time. No server serves yet, so this takes no turns.
pub(crate) fn recover_restored_vtasks(state: &mut State) -> Stored<()> {
    for app in state.apps().ids() {
        for vtask in scans::unfinished_vtasks(state, app, VtaskId(0), usize::MAX)? {
            if !vtask.hosts.is_empty() || !vtask.directories.is_empty() || vtask.unrepeatable {
                lose_data(state, vtask.id, false, RESTORED)?;
                lifecycle::settle_vtasks(state)?;
            }
        }
    }
    Ok(())
}

pub(super) fn recover_vtask(state: &mut State, id: VtaskId, lost: HostId, name: &str, was_planned: bool) -> Stored<()> {
    let why = format!("host {name} was lost");
    let vtask = state.vtask_mut(id)?;
    vtask.outlived.insert(lost);
    let vtask = vtask.clone();
    note_unfit_member(state, &vtask, lost);
    lose_data(state, id, was_planned, &why)
}

/// For a member that its host's planned end has stopped. The loss of that host will restart its vtask, unless it is a
/// lone head, which has let go of the host already.
pub(crate) fn on_member_cut_short(state: &mut State, id: VtaskId, host: HostId) -> Stored<()> {
    let vtask = state.vtask_mut(id)?;
    if vtask.status != VtaskStatus::Waiting || !vtask.hosts.is_empty() {
        return Ok(());
    }
    lose_data(
        state,
        id,
        true,
        &format!("host {} has run out of time{}", state.host(host).name, state.machine_note(host)),
    )
}

/// The group of a SLOT-BOUND head starts no vtask while this host of it is lost or sick.
pub(super) fn note_unfit_member(state: &mut State, vtask: &Vtask, host: HostId) {
    let is_group = state.module(vtask.head_module).live.spec.routing.mode == DistMode::SlotBound;
    let is_lost = |host: HostId| state.hosts().get(&host).is_some_and(|host| host.membership == Membership::Lost);
    if let Some(slot) = vtask.slot.filter(|slot| is_group && state.slots().contains_key(slot))
        && (is_lost(host) || !state.slot(slot).lost_member.is_some_and(is_lost))
    {
        state.edit_slot(slot).lost_member = Some(host);
    }
}

pub(super) fn lose_data(state: &mut State, id: VtaskId, was_planned: bool, why: &str) -> Stored<()> {
    staging::release_all_for(state, id)?;
    presume_starts(state, id)?;
    let vtask = state.vtask_mut(id)?;
    vtask.data_lost = true;
    let vtask = vtask.clone();
    // Its failure has been taken back, since its host is under suspicion.
    let is_doubted = vtask.status == VtaskStatus::Failed && vtask.unsuccessful == 0 && vtask.open > 0;
    let goes_on = is_doubted || vtask.moving.is_some();
    match vtask.status {
        VtaskStatus::Succeeded => Ok(()),
        VtaskStatus::Failed | VtaskStatus::Cancelled if !goes_on => abort_members(state, id, Cause::Lost, why),
        _ if vtask.head.is_none() => bind::dissolve(state, id),
        _ if vtask.unrepeatable => {
            abort_vtask(state, id, Cause::Lost, format!("{why} after a `rerun: never` member had started"))
        }
        _ if was_planned && vtask.planned_ends + 1 >= limits::PLANNED_ENDS_PER_VTASK => {
            let why = format!("{why}, and none of {} allocations was long enough for it", vtask.planned_ends + 1);
            abort_vtask(state, id, Cause::Lost, why)
        }
        _ if was_planned || vtask.moving.is_some() => {
            let vtask = state.vtask_mut(id)?;
            vtask.uncounted_restarts += 1;
            vtask.planned_ends += u32::from(was_planned);
            restart_vtask(state, id, why)
        }
        _ if vtask.restarts + 1 >= limits::LOSSES_PER_TASK + vtask.uncounted_restarts => {
            abort_vtask(state, id, Cause::Lost, format!("{why}, and it has lost {} hosts", limits::LOSSES_PER_TASK))
        }
        _ => restart_vtask(state, id, why),
    }
}

/// A `rerun: never` member that has been handed out may have started, with the news still on its way.
fn presume_starts(state: &mut State, id: VtaskId) -> Stored<()> {
    for member in state.store().vtask_members(id)? {
        let task = state.task(member)?;
        if task.state == TaskState::Queued && state.module(task.module).live.spec.faults.never_rerun {
            state.on_started(task.attempt.expect("a queued task has an attempt"))?;
        }
    }
    Ok(())
}

/// Whether every `rerun: never` member that has started is one that a person has just retried.
pub(super) fn may_restart_unasked(state: &State, vtask: &Vtask) -> Stored<bool> {
    let members = if vtask.unrepeatable { state.store().vtask_members(vtask.id)? } else { Vec::new() };
    for member in members {
        let task = state.task(member)?;
        let must_not_repeat = task.attempts > 0 && state.module(task.module).live.spec.faults.never_rerun;
        if must_not_repeat && task.state != TaskState::AwaitsPermit {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Fences every member, then clears all but the head, which waits for a permit as a new one does.
pub(super) fn restart_vtask(state: &mut State, id: VtaskId, why: &str) -> Stored<()> {
    staging::release_all_for(state, id)?;
    let vtask = state.vtask_mut(id)?.clone();
    // What came before the head stays done.
    let is_before = |member: &TaskId| vtask.head.is_some_and(|head| *member < head) && vtask.binder.is_some();
    let (before, members): (Vec<_>, Vec<_>) = state.store().vtask_members(id)?.into_iter().partition(is_before);
    before.into_iter().try_for_each(|member| bind::discharge(state, member))?;
    journal::reset_own_semaphores(state, vtask.app, &members)?;
    let mut head = None;
    for member in members {
        let mut task = state.task(member)?;
        results::fence(state, &mut task, why)?;
        // The restart undoes the member's success, so what its next run does not repeat is taken back.
        journal::revise_calls(state, &task, |record| {
            let has_succeeded = record.has_succeeded && record.is_of_earlier_run;
            (!record.inside_vtask).then_some(CallRecord { has_succeeded, ..record })
        })?;
        let is_head = vtask.head == Some(member);
        state.move_task(task, TaskState::Cleared, reset)?;
        head = head.or(is_head.then_some(member));
    }
    state.store_mut().clear_shared(Owner { app: vtask.app, vtask: id })?;
    permits::return_permit(state, id)?;
    lifecycle::drop_directories(state, id)?;
    charges::charge_restart(state, id)?;
    let restarted = state.vtask_mut(id)?;
    restarted.restarts += 1;
    restarted.hosts.clear();
    restarted.moving = None;
    (restarted.binder, restarted.data_lost, restarted.unrepeatable, restarted.excused) = (None, false, false, 0);
    restarted.reason = Some(format!("restarted: {why}"));
    if let Some(head) = head {
        let head = state.task(head)?;
        let target = target_after_restart(state, &head, &vtask);
        state.move_task(head, TaskState::Ready, |head| {
            head.headers.remove(VTASK_PERMIT);
            head.extra.rebound = (target != head.extra.target).then(|| target.clone());
            (head.lane.target, head.lane.admitted) = (target, false);
        })?;
    }
    state.log(Some(vtask.app), "vtask", "warn", format!("vtask {id} restarts from its head: {why}"))
}

/// The head's own target, unless that is the place that was lost or only a binding chose it.
fn target_after_restart(state: &State, head: &Task, vtask: &Vtask) -> Target {
    let cluster = &state.module(head.module).live.spec.cluster;
    let is_lost = |host: HostId| state.hosts().get(&host).is_none_or(|host| host.membership == Membership::Lost);
    let slots = &state.module(head.module).live.slots.by_index;
    let is_gone = match head.target() {
        Target::Host(name) => state.host_named(cluster, name).is_none_or(is_lost),
        Target::Slot(index) => slots
            .get(index)
            .is_none_or(|slot| state.slot(*slot).lost_member.is_some_and(is_lost) || is_lost(state.slot(*slot).host)),
        _ => true,
    };
    if is_gone || vtask.binder.is_some() { Target::Any } else { head.target().clone() }
}

fn abort_vtask(state: &mut State, id: VtaskId, cause: Cause, why: String) -> Stored<()> {
    abort_members(state, id, cause, &why)?;
    lifecycle::end_vtask(state, id, VtaskStatus::Failed)?;
    let vtask = state.vtask_mut(id)?;
    vtask.moving = None;
    let (app, text) = (vtask.app, format!("vtask {id} has failed: {why}"));
    vtask.reason = Some(why);
    state.log(Some(app), "vtask", "error", text)
}

fn abort_members(state: &mut State, id: VtaskId, cause: Cause, why: &str) -> Stored<()> {
    staging::release_all_for(state, id)?;
    let task_state = if cause == Cause::Cancelled { TaskState::Cancelled } else { TaskState::Failed };
    for member in state.store().vtask_members(id)? {
        let mut task = state.task(member)?;
        if task.state.is_open() {
            results::fence(state, &mut task, why)?;
            retry::conclude(state, task, task_state, Outcome::of(cause))?;
        }
    }
    Ok(())
}

pub(crate) fn fail_vtask(state: &mut State, id: VtaskId) -> Handled<()> {
    if state.find_vtask(id)?.status == VtaskStatus::Succeeded {
        return Err(RefusalKind::Invalid.because(format!("vtask {id} has succeeded already")).into());
    }
    Ok(abort_vtask(state, id, Cause::Cancelled, "`vtask fail` ended it".into())?)
}

/// Goes on from the members that did not succeed. With none, or with its data gone, it starts from the head.
pub(crate) fn retry_vtask(state: &mut State, id: VtaskId) -> Handled<()> {
    let vtask = state.find_vtask(id)?;
    if !matches!(vtask.status, VtaskStatus::Failed | VtaskStatus::Cancelled) {
        return Err(RefusalKind::Invalid.because(format!("vtask {id} has not failed: it is {}", vtask.status)).into());
    }
    status::check_not_cancelled(state, vtask.app)?;
    renew_limits(state.vtask_mut(id)?);
    if vtask.moving.is_some() {
        return Ok(());
    }
    if vtask.head.is_some() && (vtask.data_lost || vtask.unsuccessful == 0) {
        state.vtask_mut(id)?.uncounted_restarts += 1;
        return Ok(restart_vtask(state, id, "`vtask retry` asked for it")?);
    }
    for member in state.store().vtask_members(id)? {
        let task = state.task(member)?;
        if task.state.is_unsuccessful() {
            by_hand::retry_task(state, task)?;
        }
    }
    Ok(())
}

/// A person has asked for another try, so what has happened to the vtask so far no longer counts.
pub(super) fn renew_limits(vtask: &mut Vtask) {
    (vtask.uncounted_restarts, vtask.evacuations, vtask.planned_ends) = (vtask.restarts, 0, 0);
    vtask.was_retried = true;
}

/// An overwritten head starts a new vtask, so its old one must not keep a permit.
pub(crate) fn disown_head(state: &mut State, head: &Task) -> Stored<()> {
    let Some(id) = head.vtask.filter(|_| state.role(head.module) == Some(VtaskRole::Head)) else { return Ok(()) };
    if matches!(state.vtask_mut(id)?.status, VtaskStatus::Running | VtaskStatus::Waiting) {
        lifecycle::end_vtask(state, id, VtaskStatus::Cancelled)?;
        state.vtask_mut(id)?.reason = Some(format!("its head, task {}, was overwritten", head.id));
    }
    state.vtask_mut(id)?.head = None;
    Ok(())
}

/// Keeps a cleared task's identity and the fact that it has recorded calls.
pub(crate) fn reset(task: &mut Task) {
    let old = std::mem::take(&mut task.extra);
    task.extra = TaskExtra {
        target: old.target,
        rebound: old.rebound,
        emitter: old.emitter,
        given_headers: old.given_headers,
        occurrence: old.occurrence,
        streams: old.streams,
        overwrites: old.overwrites,
        earlier_vtasks: old.earlier_vtasks,
        has_calls: old.has_calls,
        pod: old.pod,
        fields: old.fields,
        lineage: old.lineage,
        is_forced: old.is_forced,
        must_not_repeat: old.must_not_repeat,
        ..TaskExtra::default()
    };
    (task.outcome, task.due) = (None, None);
}
