//! `vtask_size`: semaphores whose permits the engine takes and gives back.

use super::{lifecycle, recovery, space};
use crate::state::{Candidate, Owner, State, Stored, Target, Task, TaskState, Vtask};
use scalebox_model::*;

pub(crate) fn create_permits(state: &mut State, candidate: Candidate) -> Stored<()> {
    let Some(name) = state.permit_name(candidate) else { return Ok(()) };
    let module = state.module(candidate.module);
    let (owner, admission) = (Owner::app(module.app), module.live.spec.admission.clone());
    for name in admission.vtask_size_sema_copy.then(|| format!(":{name}")).into_iter().chain([name]) {
        if state.store().semaphore(owner, &name)?.is_none() {
            state.set_semaphore(owner, &name, admission.vtask_size)?;
        }
    }
    Ok(())
}

pub(crate) fn take_permit(state: &mut State, module: ModuleId, name: &str) -> Stored<()> {
    let left = state.permits(module, name)? - 1;
    state.set_semaphore(Owner::app(state.module(module).app), name, Some(left))
}

pub(super) fn grant_permit(state: &mut State, id: VtaskId, candidate: Candidate) -> Stored<()> {
    let (permit, host) = (state.permit_name(candidate), state.host(candidate.host).name.clone());
    if let Some(name) = &permit {
        take_permit(state, candidate.module, name)?;
    }
    let vtask = state.vtask_mut(id)?;
    (vtask.status, vtask.permit, vtask.reason) = (VtaskStatus::Running, permit, None);
    // A head that has failed for good may have left files elsewhere, which its members must not follow.
    vtask.data_hosts.retain(|name| *name == host);
    (vtask.host, vtask.slot, vtask.data_lost) = (Some(host), candidate.slot, false);
    Ok(())
}

/// Leaves the vtask waiting, until the caller says otherwise.
pub(super) fn return_permit(state: &mut State, id: VtaskId) -> Stored<()> {
    let vtask = state.vtask_mut(id)?;
    let held = std::mem::replace(&mut vtask.status, VtaskStatus::Waiting) == VtaskStatus::Running;
    let (app, permit) = (vtask.app, vtask.permit.clone());
    match permit.filter(|_| held) {
        Some(name) => state.add_if_exists(Owner::app(app), &name, 1).map(drop),
        None => Ok(()),
    }
}

/// For a head that will run again. If nothing ties its vtask to a place, the permit goes back, so that it may go
/// anywhere. Otherwise it keeps the permit, and this gives the place.
pub(crate) fn return_head_permit(state: &mut State, task: &Task) -> Stored<Option<Target>> {
    let Some(id) = task.vtask.filter(|_| state.role(task.module) == Some(VtaskRole::Head)) else { return Ok(None) };
    let vtask = state.vtask_mut(id)?.clone();
    if task.target().is_bound() {
        return Ok(None);
    }
    if vtask.members > 1 {
        return Ok(Some(target_of_head(state, &vtask, task)));
    }
    return_permit(state, id)?;
    state.vtask_mut(id)?.hosts.clear();
    lifecycle::drop_directories(state, id).map(|()| None)
}

/// For a head that is retried after another member has taken the permit again.
pub(crate) fn target_of_running_head(state: &State, task: &Task) -> Stored<Option<Target>> {
    let vtask = task.vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten();
    let is_its_head = |vtask: &Vtask| vtask.head == Some(task.id) && vtask.status == VtaskStatus::Running;
    Ok(vtask.filter(is_its_head).map(|vtask| target_of_head(state, &vtask, task)))
}

/// A head goes back to its permit. One that is good anywhere leaves it its own target, or else its files.
fn target_of_head(state: &State, vtask: &Vtask, head: &Task) -> Target {
    match target_of_permit(state, vtask) {
        Target::Any if head.target().is_bound() => head.target().clone(),
        Target::Any => {
            let host = vtask.data_hosts.iter().find(|name| state.may_have_slot_on(head.module, name));
            host.cloned().map_or(Target::Any, Target::Host)
        }
        target => target,
    }
}

pub(super) fn target_of_permit(state: &State, vtask: &Vtask) -> Target {
    let slot = vtask.slot.and_then(|slot| state.slots().get(&slot));
    match state.module(vtask.head_module).live.spec.routing.mode {
        DistMode::Default => None,
        DistMode::HostBound => vtask.host.clone().map(Target::Host),
        DistMode::SlotBound => slot.map(|slot| Target::Slot(slot.index)),
    }
    .unwrap_or_default()
}

/// A member of a failed vtask has been retried.
pub(super) fn await_permit(state: &mut State, id: VtaskId) -> Stored<()> {
    let vtask = state.vtask_mut(id)?.clone();
    if vtask.data_lost && vtask.head.is_some() && recovery::may_restart_unasked(state, &vtask)? {
        return recovery::restart_vtask(state, id, "its local data was gone when it was retried");
    }
    let vtask = state.vtask_mut(id)?;
    if vtask.status == VtaskStatus::Running {
        return release_members(state, id);
    }
    vtask.status = VtaskStatus::Waiting;
    let (module, permit) = (vtask.head_module, vtask.permit.clone());
    state.set_resuming(module, &permit, id, true);
    Ok(())
}

/// Retried vtasks take free permits before new ones do, since their data is on disk already.
pub(crate) fn resume_vtasks(state: &mut State, module: ModuleId) -> Stored<()> {
    for permit in Vec::from_iter(state.module(module).live.resuming.keys().cloned()) {
        while let Some(&id) = state.module(module).live.resuming.get(&permit).and_then(|waiting| waiting.first()) {
            if permit.as_ref().map(|name| state.permits(module, name)).transpose()?.is_some_and(|free| free <= 0) {
                break;
            }
            state.set_resuming(module, &permit, id, false);
            let vtask = state.vtask_mut(id)?;
            if vtask.status == VtaskStatus::Waiting && vtask.awaiting_permit > 0 && vtask.permit == permit {
                (vtask.status, vtask.excused, vtask.reason) = (VtaskStatus::Running, vtask.unsuccessful, None);
                permit.iter().try_for_each(|name| take_permit(state, module, name))?;
                release_members(state, id)?;
            }
        }
    }
    Ok(())
}

fn release_members(state: &mut State, id: VtaskId) -> Stored<()> {
    if space::awaits_space(state.vtask_mut(id)?) {
        return Ok(());
    }
    for member in state.store().vtask_members(id)? {
        let task = state.task(member)?;
        if task.state == TaskState::AwaitsPermit {
            let vtask = state.vtask_mut(id)?.clone();
            let target = if vtask.head == Some(member) {
                target_of_head(state, &vtask, &task)
            } else {
                task.lane.target.clone()
            };
            state.move_task(task, TaskState::Ready, |task| (task.lane.target, task.lane.admitted) = (target, true))?;
        }
    }
    Ok(())
}

/// Applies a change of `vtask_size` to the semaphores, whatever permits are out and whichever candidates are left.
pub(crate) fn resize_permits(state: &mut State, module: ModuleId, by: i64) -> Stored<()> {
    let (owner, spec) = (Owner::app(state.module(module).app), state.module(module).live.spec.clone());
    for kind in ["", "host_", "slot_", ":", ":host_", ":slot_"] {
        let prefix = format!("{kind}vtask_size:{}", spec.name);
        for (name, value) in state.store().semaphores(owner, &prefix)? {
            if name == prefix || name[prefix.len()..].starts_with(':') {
                state.set_semaphore(owner, &name, Some(value.saturating_add(by)))?;
            }
        }
    }
    Ok(())
}
