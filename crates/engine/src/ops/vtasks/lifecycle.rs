//! Who is a member of a vtask, and when the whole has succeeded or failed.
//!
//! [`settle_vtasks`] draws the consequences when an input ends, so that a result and its follow-on tasks count as one
//! step.

use super::{bind, moves, permits, recovery, space};
use crate::ops::fleet::cleanups;
use crate::ops::shared::digest::digest;
use crate::ops::shared::journal;
use crate::ops::tasks::emit::Source;
use crate::ops::tasks::identity;
use crate::ops::tasks::routing::{FROM_MODULE, VTASK_ID, VTASK_PERMIT};
use crate::ops::{graph, quarantine};
use crate::state::{
    CallKey, CallRecord, Candidate, State, Stored, StoredCleanup, Target, Task, TaskState, Trace, Vtask,
};
use scalebox_model::*;
use scalebox_protocol::{Cleanup, Reply, VtaskDir};

/// Makes a planned task a member of the vtask that its headers name, if its module takes part in vtasks or it
/// gathers `per` a member.
pub(crate) fn choose_vtask(state: &State, source: &Source, task: &mut Task) -> Stored<()> {
    let id = task.header(VTASK_ID).and_then(|id| id.parse().ok());
    let is_per = task.lineage().is_some_and(|lineage| lineage.group.is_some());
    let from_tail = source.task.as_ref().filter(|from| state.role(from.module) == Some(VtaskRole::Tail));
    if let Some(vtask) =
        from_tail.and_then(|tail| tail.vtask).filter(|_| from_tail.is_some_and(|tail| tail.app == task.app))
    {
        (task.vtask, task.state) = (Some(vtask), TaskState::Held);
    } else if let Some(id) =
        id.filter(|_| state.role(task.module).is_some() || state.module(task.module).live.is_router || is_per)
    {
        task.vtask =
            state.peek_vtask(id)?.filter(|vtask| vtask.app == task.app && vtask.takes_members()).map(|vtask| vtask.id);
    }
    Ok(())
}

/// Tells the vtask of a task that is being added to it, or that is leaving it.
pub(crate) fn enrol(state: &mut State, source: &Source, task: &Task) -> Stored<()> {
    let Some(id) = task.vtask else { return note_leaving(state, source, || leaving_digest(task)) };
    let cluster = &state.module(task.module).live.spec.cluster;
    let host = if let Target::Host(name) = task.target() { state.host_named(cluster, name) } else { None };
    let host = host.map(|id| (id, state.host(id).name.clone(), state.host_status(id)));
    let is_head = state.role(task.module) == Some(VtaskRole::Head);
    let vtask = state.vtask_mut(id)?;
    vtask.has_leftovers |= task.extra.has_calls;
    match host {
        _ if task.state == TaskState::Held => vtask.has_leftovers = true,
        Some((host, _, HostStatus::Lost)) if !vtask.outlived.contains(&host) => vtask.stranded_on = Some(host),
        Some((host, name, _)) => drop(vtask.hosts.insert(host, name)),
        None => {}
    }
    if is_head && task.state != TaskState::Held {
        vtask.head = Some(task.id);
    }
    Ok(())
}

/// The emitter's vtask, and its head, under which it records the tasks that leave it.
fn left_vtask(state: &State, source: &Source) -> Stored<Option<(Vtask, TaskId)>> {
    let vtask = source.task.as_ref().and_then(|from| from.vtask).map(|id| state.peek_vtask(id)).transpose()?;
    Ok(vtask.flatten().and_then(|vtask| vtask.head.map(|head| (vtask, head))))
}

pub(crate) fn note_leaving(state: &mut State, source: &Source, digest: impl FnOnce() -> [u8; 16]) -> Stored<()> {
    let Some((vtask, head)) = left_vtask(state, source)? else { return Ok(()) };
    let trace = Trace::LeftVtask(vtask.restarts);
    let record = CallRecord::new(AttemptId(0), Reply::Done, trace);
    state.vtask_mut(vtask.id)?.has_leftovers = true;
    state.store_mut().put_call(vtask.app, head, &CallKey { digest: digest(), occurrence: 0 }, Some(&record))
}

/// Whether the vtask emitted this task before it was restarted, perhaps from another host or another member.
pub(crate) fn left_before_restart(state: &State, source: &Source, digest: impl FnOnce() -> [u8; 16]) -> Stored<bool> {
    let Some((vtask, head)) = left_vtask(state, source)?.filter(|(vtask, _)| vtask.restarts > 0) else {
        return Ok(false);
    };
    let record = state.store().call(vtask.app, head, &CallKey { digest: digest(), occurrence: 0 })?;
    Ok(record.is_some_and(|record| matches!(record.trace, Trace::LeftVtask(restarts) if restarts < vtask.restarts)))
}

/// The state in which a task waits for a slot, and whether its lane is an admitted one.
pub(crate) fn waiting_state(state: &State, task: &Task) -> Stored<(TaskState, bool)> {
    let Some(vtask) = task.vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten() else {
        return Ok((TaskState::Ready, false));
    };
    Ok(match vtask.status {
        VtaskStatus::Running => (TaskState::Ready, true),
        // A head with no other member takes its permit as a new one does.
        _ if vtask.head == Some(task.id) && vtask.members == 1 => (TaskState::Ready, false),
        VtaskStatus::Waiting => (TaskState::AwaitsPermit, true),
        // One member's failure does not stop the others, but the member itself needs the permit back.
        _ if task.outcome.is_some() && !task.state.is_leased() && task.state != TaskState::Delayed => {
            (TaskState::AwaitsPermit, true)
        }
        _ => (TaskState::Ready, true),
    })
}

/// For a task that is being handed to a slot: starts its vtask if it is a head, and names its `VTASK_DIR`.
pub(crate) fn admit_to_vtask(
    state: &mut State,
    candidate: Candidate,
    task: &Task,
    headers: &mut Headers,
) -> Stored<Option<VtaskDir>> {
    if state.role(task.module) != Some(VtaskRole::Head) {
        return task.vtask.map(|id| directory_on(state, id, candidate.host)).transpose();
    }
    let id = task.vtask.unwrap_or_else(|| state.new_vtask(task.module, &task.body));
    if !task.lane.admitted {
        permits::grant_permit(state, id, candidate)?;
        quarantine::note_admission(state, candidate);
    }
    let vtask = state.vtask_mut(id)?;
    (vtask.head, vtask.replaces) = (Some(task.id), task.extra.earlier_vtasks.clone());
    vtask.has_leftovers |= task.extra.has_calls;
    headers.insert(VTASK_ID.into(), id.to_string());
    headers.extend(vtask.permit.clone().map(|name| (VTASK_PERMIT.into(), name)));
    space::reserve(state, id, candidate)?;
    directory_on(state, id, candidate.host).map(Some)
}

/// It is noted before the start, of which the engine may never hear.
fn directory_on(state: &mut State, id: VtaskId, host: HostId) -> Stored<VtaskDir> {
    let vtask = state.vtask_mut(id)?;
    vtask.directories.insert(host);
    Ok(vtask.directory())
}

pub(crate) fn settle_vtasks(state: &mut State) -> Stored<()> {
    loop {
        // A success may owe its vtask a member that follows or gathers it.
        if state.has_graph_events() {
            graph::settle(state)?;
        }
        let Some(id) = state.first_touched_vtask() else { return Ok(()) };
        settle_vtask(state, id)?;
        state.save_vtask(id)?;
    }
}

fn settle_vtask(state: &mut State, id: VtaskId) -> Stored<()> {
    if let Some(host) = state.vtask_mut(id)?.stranded_on.take() {
        let name = state.host(host).name.clone();
        recovery::recover_vtask(state, id, host, &name, state.has_ended_as_planned(host))?;
    }
    if state.vtask_mut(id)?.moving.is_some() && moves::advance(state, id)? {
        return Ok(());
    }
    space::release_waiting_head(state, id)?;
    let vtask = state.vtask_mut(id)?.clone();
    let app_is_cancelled = state.app(vtask.app).status == AppStatus::Cancelled;
    let may_go_on = vtask.open > if vtask.unsuccessful > 0 { vtask.blocked } else { 0 };
    let is_still = !may_go_on && !state.accepted_list().is_some_and(|list| list.vtasks.contains(&id));
    let is_whole = is_still && vtask.unsuccessful == 0;
    match vtask.status {
        VtaskStatus::Succeeded => {}
        VtaskStatus::Running | VtaskStatus::Waiting if app_is_cancelled => {
            end_vtask(state, id, VtaskStatus::Cancelled)?
        }
        _ if vtask.awaiting_permit > 0 => permits::await_permit(state, id)?,
        VtaskStatus::Running if vtask.unsuccessful > vtask.excused => end_vtask(state, id, VtaskStatus::Failed)?,
        VtaskStatus::Running | VtaskStatus::Waiting if is_still && vtask.unsuccessful > 0 => {
            end_vtask(state, id, VtaskStatus::Failed)?;
        }
        VtaskStatus::Running if is_whole && vtask.head.is_none() => bind::dissolve(state, id)?,
        // Its binder has bound another, or its head has begun another and taken its members back.
        VtaskStatus::Cancelled if vtask.members == 0 => drop_directories(state, id)?,
        VtaskStatus::Failed if vtask.members == 0 && vtask.head.is_none() => {
            end_vtask(state, id, VtaskStatus::Cancelled)?;
            drop_directories(state, id)?;
        }
        VtaskStatus::Running if is_done(state, &vtask) => finish_vtask(state, id)?,
        _ => {}
    }
    space::settle_space(state, id)
}

pub(super) fn is_done(state: &State, vtask: &Vtask) -> bool {
    let awaits_tail = || state.module_with_role(vtask.app, VtaskRole::Tail).is_some() && vtask.tails_succeeded == 0;
    vtask.open == 0 && vtask.unsuccessful == 0 && !awaits_tail()
}

/// The permit returns in the same transaction, however the vtask ends.
pub(super) fn end_vtask(state: &mut State, id: VtaskId, status: VtaskStatus) -> Stored<()> {
    permits::return_permit(state, id)?;
    let vtask = state.vtask_mut(id)?;
    (vtask.status, vtask.excused) = (status, 0);
    Ok(())
}

fn finish_vtask(state: &mut State, id: VtaskId) -> Stored<()> {
    end_vtask(state, id, VtaskStatus::Succeeded)?;
    drop_directories(state, id)?;
    let vtask = state.vtask_mut(id)?;
    // The age of a vtask that has been restarted or retried says little about the next.
    if vtask.restarts == 0 && !vtask.was_retried {
        let (head, created) = (vtask.head_module, vtask.created);
        if state.modules().contains_key(&head) {
            state.note_span(head, state.wall().0.saturating_sub(created.0).max(0) as u64);
        }
    }
    let vtask = state.vtask_mut(id)?;
    vtask.reason = None;
    if !vtask.has_leftovers {
        return Ok(());
    }
    for member in state.store().vtask_members(id)? {
        let mut task = state.task(member)?;
        close_member(state, &mut task)?;
        if task.state == TaskState::Held {
            let starts_initial = state.module(task.module).live.spec.tasks_start_initial;
            let task_state = if starts_initial { TaskState::Initial } else { TaskState::Ready };
            state.move_task(task, task_state, |task| (task.vtask, task.lane.admitted) = (None, false))?;
        }
    }
    Ok(())
}

/// Lets go of what a member has kept for a restart that can no longer come.
pub(super) fn close_member(state: &mut State, task: &mut Task) -> Stored<()> {
    if let Some((host, paths)) = task.extra.held_removals.take() {
        cleanups::clean(state, host, task.app, StoredCleanup::Paths(paths));
    }
    journal::close_calls(state, task)
}

pub(super) fn drop_directories(state: &mut State, id: VtaskId) -> Stored<()> {
    let vtask = state.vtask_mut(id)?;
    let (directory, hosts) = (vtask.directory(), std::mem::take(&mut vtask.directories));
    vtask.data_hosts.clear();
    vtask.reserved_on = None;
    // With no head it has been dissolved or replaced, and the tasks that go on may need its copies.
    let is_abandoned = vtask.status != VtaskStatus::Succeeded && vtask.head.is_some();
    let cleanup = if is_abandoned { Cleanup::AbandonedVtask(directory) } else { Cleanup::VtaskDir(directory) };
    vtask.generation += u32::from(!hosts.is_empty());
    for host in hosts {
        cleanups::clean(state, host, directory.app, StoredCleanup::Other(cleanup.clone()));
    }
    Ok(())
}

pub(crate) fn leaving_digest(task: &Task) -> [u8; 16] {
    let hash = digest(&(task.module, task.header(FROM_MODULE), &task.body));
    let variant = task.extra.occurrence ^ identity::hash_fields(&task.extra.fields);
    if variant == 0 { hash } else { digest(&(hash, variant)) }
}
