//! `vtask bind`: a permit taken ahead of the head. The binding task is a member, so the permit returns if it fails or
//! ends without a head.

use super::{lifecycle, permits};
use crate::feasibility;
use crate::ops::quarantine;
use crate::ops::shared::group_names;
use crate::ops::tasks::emit::Source;
use crate::ops::tasks::routing::{TARGET_HEADERS, VTASK_ID, VTASK_PERMIT, strip_vtask_headers};
use crate::ops::tasks::staging;
use crate::state::{Candidate, Handled, Owner, State, Stored, Target, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;
use std::collections::BTreeSet;

pub(crate) fn bind_vtask(state: &mut State, task: Option<Task>) -> Handled<String> {
    let invalid = |message: &str| RefusalKind::Invalid.because(message);
    let task = task.ok_or_else(|| invalid("`vtask bind` works only inside a task"))?;
    let head = state
        .module_with_role(task.app, VtaskRole::Head)
        .ok_or_else(|| invalid("the app has no module with vtask_role head"))?;
    let own = task.vtask.map(|id| state.find_vtask(id)).transpose()?;
    let id = match own {
        // An earlier attempt has bound it.
        Some(vtask) if vtask.binder == Some(task.id) && vtask.status != VtaskStatus::Cancelled => vtask.id,
        Some(vtask) if vtask.status != VtaskStatus::Cancelled => {
            return Err(invalid(&format!("this task is in vtask {} already", vtask.id)).into());
        }
        _ => match feasibility::freest_candidate(state, head)? {
            Some(candidate) => bind_at(state, candidate, task)?,
            // The permit that let it start has gone since, so its head will wait for one.
            None if state.head_behind_wait_queue(task.module).is_some() => return Ok(String::new()),
            None => return Err(invalid("no host or group has a free permit").into()),
        },
    };
    let vtask = state.find_vtask(id)?;
    Ok(match permits::target_of_permit(state, &vtask) {
        Target::Slot(index) => index.to_string(),
        _ => vtask.host.unwrap_or_default(),
    })
}

fn bind_at(state: &mut State, candidate: Candidate, task: Task) -> Stored<VtaskId> {
    let id = state.new_vtask(candidate.module, &task.body);
    permits::grant_permit(state, id, candidate)?;
    quarantine::note_admission(state, candidate);
    let host = (state.module(candidate.module).live.spec.routing.mode != DistMode::Default)
        .then(|| state.host(candidate.host).name.clone());
    let vtask = state.vtask_mut(id)?;
    vtask.binder = Some(task.id);
    vtask.hosts.extend(host.map(|name| (candidate.host, name)));
    let permit = vtask.permit.clone();
    state.move_task(task, TaskState::Running, |task| {
        (task.vtask, task.extra.has_bound) = (Some(id), true);
        task.headers.insert(VTASK_ID.into(), id.to_string());
        task.headers.extend(permit.map(|name| (VTASK_PERMIT.into(), name)));
    })?;
    Ok(id)
}

/// Sends a head with no target to the host or group whose counter its emitter names in `_vtask_size_sema`.
/// Beside a `_vtask_id` that header says where an earlier vtask ran, and chooses nothing.
pub(crate) fn aim_at_named_permit(state: &State, head: ModuleId, headers: &mut Headers) {
    let is_set = |name: &&str| headers.get(*name).is_some_and(|value| !value.is_empty());
    if TARGET_HEADERS.iter().chain(&[VTASK_ID]).any(is_set) {
        return;
    }
    let Some(named) = headers.get(VTASK_PERMIT).map(|name| name.trim_start_matches(':')) else { return };
    let named = group_names::stored_name(state, Owner::app(state.module(head).app), named);
    let Some(candidate) = state.candidates(head).find(|at| state.permit_name(*at).as_deref() == Some(&named)) else {
        return;
    };
    headers.extend(match (state.module(head).live.spec.routing.mode, candidate.slot) {
        (DistMode::HostBound, _) => Some(("to_host".into(), state.host(candidate.host).name.clone())),
        (DistMode::SlotBound, Some(slot)) => Some(("to_slot_index".into(), state.slot(slot).index.to_string())),
        _ => None,
    });
}

/// Gives a planned head the vtask that was bound for it, if there is one, and sends it where the permit is.
pub(crate) fn claim_bound_vtask(
    state: &State,
    claimed: &mut BTreeSet<VtaskId>,
    source: &Source,
    named: Option<VtaskId>,
    head: &mut Task,
) -> Stored<()> {
    let Some(id) = named.or(source.task.as_ref().and_then(|task| task.vtask)) else { return Ok(()) };
    let vtask = state.peek_vtask(id)?.filter(|vtask| vtask.head.is_none() && vtask.status == VtaskStatus::Running);
    if let Some(vtask) = vtask.filter(|vtask| vtask.head_module == head.module && claimed.insert(id)) {
        head.vtask = Some(id);
        head.extra.rebound = Some(permits::target_of_permit(state, &vtask));
    }
    Ok(())
}

/// Gives back a permit whose head has not been emitted. After that the engine returns it when the vtask ends,
/// so a script that also unbinds at the end changes nothing.
pub(crate) fn unbind_vtask(state: &mut State, id: VtaskId) -> Handled<()> {
    staging::release_all_for(state, id)?;
    let vtask = state.find_vtask(id)?;
    if vtask.head.is_none() && vtask.status == VtaskStatus::Running {
        dissolve(state, id)?;
    }
    Ok(())
}

/// Ends a vtask that has no head. Its members go on as ordinary tasks.
pub(super) fn dissolve(state: &mut State, id: VtaskId) -> Stored<()> {
    lifecycle::end_vtask(state, id, VtaskStatus::Cancelled)?;
    lifecycle::drop_directories(state, id)?;
    state.store().vtask_members(id)?.into_iter().try_for_each(|member| discharge(state, member))
}

/// Makes a member an ordinary task.
pub(super) fn discharge(state: &mut State, member: TaskId) -> Stored<()> {
    let mut task = state.task(member)?;
    if task.state == TaskState::Succeeded {
        lifecycle::close_member(state, &mut task)?;
    }
    let task_state = if task.state == TaskState::AwaitsPermit { TaskState::Ready } else { task.state };
    state.move_task(task, task_state, |task| {
        (task.vtask, task.lane.admitted) = (None, false);
        strip_vtask_headers(&mut task.headers);
    })
}
