//! Each host has a `VTASK_DIR` of its own. Once a member has left files in one, the others run on that host.

use crate::ops::tasks::routing::TARGET_HEADERS;
use crate::ops::tasks::{recall, results, retry};
use crate::state::{State, Stored, Target, Task, TaskState, Vtask};
use scalebox_model::*;

/// The first host with files of the vtask on which this member can run. A router, and a task with a target of its
/// own, stay where they are sent.
fn host_with_data<'a>(state: &State, vtask: &'a Vtask, task: &Task) -> Option<&'a String> {
    let module = &state.module(task.module).live;
    let is_named = |name: &&str| task.header(name).is_some_and(|value| !value.is_empty());
    let has_target = task.extra.target != Target::Any
        && (TARGET_HEADERS.iter().any(is_named) || module.spec.routing.pod_id.is_some());
    if module.is_router || has_target || task.state == TaskState::Held || vtask.head == Some(task.id) {
        return None;
    }
    vtask.data_hosts.iter().find(|name| state.may_have_slot_on(task.module, name))
}

/// For a task that is being added.
pub(crate) fn keep_with_data(state: &State, task: &mut Task) -> Stored<()> {
    let Some(vtask) = task.vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten() else { return Ok(()) };
    let host = host_with_data(state, &vtask, task).filter(|_| state.role(task.module) != Some(VtaskRole::Head));
    if let Some(target) = host.map(|name| Target::Host(name.clone())).filter(|target| target != task.target()) {
        task.extra.rebound = Some(target);
    }
    Ok(())
}

/// For an attempt that has files in its `VTASK_DIR`. Members that run side by side may each begin on another
/// host. If this one is not where the first has left its files, it must run again there, and this says why.
pub(crate) fn note_vtask_files(state: &mut State, attempt: AttemptId) -> Stored<Option<String>> {
    let Some((task, id)) = state.task_of(attempt).and_then(|task| Some((task.clone(), task.vtask?))) else {
        return Ok(None);
    };
    let (mut vtask, here) = (state.vtask_mut(id)?.clone(), task.host.clone().unwrap_or_default());
    if let Some(host) = host_with_data(state, &vtask, &task).filter(|host| **host != here) {
        return Ok(Some(format!("it left files in VTASK_DIR on {here}, but its vtask keeps them on {host}")));
    }
    if vtask.data_hosts.contains(&here) {
        return Ok(None);
    }
    vtask.data_hosts.push(here);
    state.vtask_mut(id)?.data_hosts.clone_from(&vtask.data_hosts);
    for member in state.store().vtask_members(id)? {
        let task = state.task(member)?;
        let has_run = matches!(task.state, TaskState::Succeeded | TaskState::Cleared);
        let target = host_with_data(state, &vtask, &task).map(|name| Target::Host(name.clone()));
        let Some(target) = target.filter(|target| !has_run && target != task.target()) else { continue };
        let is_elsewhere =
            task.state == TaskState::Queued && task.host.clone().map(Target::Host) != Some(target.clone());
        let (task_state, slot) = (task.state, task.extra.lease.as_ref().map(|lease| lease.slot));
        state.move_task(task, task_state, |task| {
            (task.lane.target, task.extra.rebound) = (target.clone(), Some(target))
        })?;
        if let Some(slot) = slot.filter(|_| is_elsewhere) {
            recall::recall(state, slot, 0);
        }
    }
    Ok(None)
}

/// A call may tell others that the attempt's files are there, so one from the wrong host must not go through.
pub(crate) fn note_vtask_files_at_call(state: &mut State, attempt: AttemptId) -> Stored<()> {
    let Some(why) = note_vtask_files(state, attempt)? else { return Ok(()) };
    state.on_started(attempt)?;
    let mut task = state.task_of(attempt).expect("it has just been looked at").clone();
    let slot = state.attempts()[&attempt].slot;
    results::fence(state, &mut task, &why)?;
    let outcome = Outcome::of(Cause::Interrupted);
    task.outcome = Some(outcome);
    retry::judge(state, task, slot, outcome)
}
