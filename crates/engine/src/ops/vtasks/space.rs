//! A vtask's disk space: its head's reservation, and the directories that it keeps after a failure.
//!
//! Agents measure and admit. The engine tells them which vtasks count, and alone decides that files may go.

use super::{lifecycle, moves, recovery};
use crate::ops::fleet::cleanups;
use crate::state::{Candidate, State, Stored, StoredCleanup, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::{Cleanup, ToAgent, VtaskDir, VtaskSpace};
use std::collections::BTreeSet;

/// For a head that is being handed out. Its agent reserves the space when the head passes its gate.
pub(super) fn reserve(state: &mut State, id: VtaskId, head: Candidate) -> Stored<()> {
    if state.module(head.module).live.spec.launch.disk.task_disk_gb > 0.0 {
        let vtask = state.vtask_mut(id)?;
        (vtask.reserved_on, vtask.space) = (Some(head.host), VtaskSpace::Reserved);
    }
    Ok(())
}

/// A head that waits to run again holds no space. Otherwise a later head could shut the gate on it, and then wait for
/// that space for ever.
pub(super) fn release_waiting_head(state: &mut State, id: VtaskId) -> Stored<()> {
    let vtask = state.vtask_mut(id)?;
    let Some(head) = vtask.head.filter(|_| vtask.reserved_on.is_some() && vtask.open > 0) else { return Ok(()) };
    let is_alone = vtask.members <= 1 + u64::from(vtask.binder.is_some());
    if matches!(state.task(head)?.state, TaskState::Ready | TaskState::Delayed | TaskState::AwaitsPermit) {
        state.vtask_mut(id)?.reserved_on = None;
        if is_alone {
            lifecycle::drop_directories(state, id)?;
        }
    }
    Ok(())
}

/// Whether a retried vtask must get its reservation back before its members run. It takes its permit first, as a head
/// does, so that no two vtasks each hold what the other waits for.
pub(super) fn awaits_space(vtask: &Vtask) -> bool {
    let has_stopped =
        matches!(vtask.space, VtaskSpace::Kept(_) | VtaskSpace::Resuming) || vtask.status == VtaskStatus::Waiting;
    let has_data = !vtask.data_lost && vtask.reserved_on.is_some_and(|host| vtask.hosts.contains_key(&host));
    has_stopped && has_data && vtask.awaiting_permit > 0 && vtask.open == vtask.awaiting_permit
}

fn space_of(vtask: &Vtask, now: WallTime) -> VtaskSpace {
    let has_stopped = matches!(vtask.status, VtaskStatus::Failed | VtaskStatus::Cancelled) && vtask.open == 0;
    let awaits_permit = vtask.status == VtaskStatus::Waiting && vtask.open > 0 && vtask.open == vtask.awaiting_permit;
    match vtask.space {
        _ if vtask.directories.is_empty() => VtaskSpace::Unreserved,
        _ if awaits_space(vtask) && vtask.status == VtaskStatus::Running => VtaskSpace::Resuming,
        kept @ VtaskSpace::Kept(_) if has_stopped || awaits_space(vtask) => kept,
        _ if has_stopped || awaits_space(vtask) => VtaskSpace::Kept(now),
        // With a reservation, it could keep out the very vtask whose permit it waits for.
        _ if vtask.reserved_on.is_some() && !awaits_permit => VtaskSpace::Reserved,
        _ => VtaskSpace::Unreserved,
    }
}

/// The newest failed vtasks keep their directories for a look.
pub(super) fn settle_space(state: &mut State, id: VtaskId) -> Stored<()> {
    let now = state.wall();
    let vtask = state.vtask_mut(id)?;
    let (app, space) = (vtask.app, space_of(vtask, now));
    set_space(state, id, space)?;
    let keeps = matches!(space, VtaskSpace::Kept(_));
    if keeps == state.app(app).kept_vtasks.contains(&id) {
        return Ok(());
    }
    let kept = &mut state.edit_app(app).kept_vtasks;
    kept.retain(|other| *other != id);
    kept.extend(keeps.then_some(id));
    if kept.len() > limits::FAILED_VTASK_DIRS {
        let oldest = kept.pop_front().expect("it is not empty");
        discard_files(state, oldest)?;
    }
    Ok(())
}

fn set_space(state: &mut State, id: VtaskId, space: VtaskSpace) -> Stored<()> {
    let vtask = state.vtask_mut(id)?;
    if vtask.space == space {
        return Ok(());
    }
    (vtask.space, vtask.space_shortage) = (space, None);
    let dir = vtask.directory();
    for host in vtask.directories.clone() {
        if state.hosts().contains_key(&host) {
            state.tell(host, ToAgent::Space(dir, space));
        }
    }
    Ok(())
}

fn discard_files(state: &mut State, id: VtaskId) -> Stored<()> {
    state.vtask_mut(id)?.data_lost = true;
    lifecycle::drop_directories(state, id)
}

/// None if the host should no longer have that directory.
fn owner_of(state: &State, host: HostId, dir: VtaskDir) -> Stored<Option<Vtask>> {
    let owns = |vtask: &Vtask| vtask.directory() == dir && vtask.directories.contains(&host);
    Ok(state.peek_vtask(dir.vtask)?.filter(|vtask| owns(vtask) && state.apps().contains_key(&vtask.app)))
}

/// For the directories that an agent lists when it joins. One that no vtask owns, as after a restore, would hold its
/// space for ever.
pub(crate) fn reconcile_directories(state: &mut State, host: HostId, listed: Vec<VtaskDir>) -> Stored<()> {
    lifecycle::settle_vtasks(state)?;
    let pending = state.cleanups_of(host).into_iter().filter_map(|id| match &state.cleanups()[&id].what {
        StoredCleanup::Other(cleanup) => cleanup.vtask_dir(),
        StoredCleanup::Paths(_) => None,
    });
    let pending = BTreeSet::from_iter(pending);
    for dir in listed.into_iter().filter(|dir| !pending.contains(dir)) {
        match owner_of(state, host, dir)? {
            // A vtask that 0.1.0 has stored is kept since no known time, and so counts as the oldest.
            Some(vtask) => state.tell(host, ToAgent::Space(dir, space_of(&vtask, WallTime::default()))),
            None => cleanups::clean(state, host, dir.app, StoredCleanup::Other(Cleanup::VtaskDir(dir))),
        }
    }
    Ok(())
}

pub(crate) fn on_evict(state: &mut State, host: HostId, dir: VtaskDir) -> Stored<()> {
    let Some(vtask) = owner_of(state, host, dir)? else { return Ok(()) };
    let why = format!("work on {} needs their space", state.host(host).name);
    match space_of(&vtask, state.wall()) {
        // A restart would repeat what must run once, so it goes on with what space there is.
        VtaskSpace::Resuming if vtask.unrepeatable => set_space(state, vtask.id, VtaskSpace::Reserved)?,
        VtaskSpace::Kept(_) | VtaskSpace::Resuming => {
            discard_files(state, vtask.id)?;
            let text = format!("the kept files of vtask {} are removed, as {why}", vtask.id);
            state.log(Some(vtask.app), "vtask", "warn", text)?;
        }
        // Its head waits to run again, behind the task that has asked.
        VtaskSpace::Unreserved if moves::move_vtask(state, vtask.id, None, &format!("it has files, and {why}"))? => {}
        // It can neither start afresh nor get past that task, so the two would wait for each other for ever.
        VtaskSpace::Unreserved if vtask.unrepeatable => {
            recovery::lose_data(state, vtask.id, false, &format!("it has files, and {why}"))?
        }
        _ => state.tell(host, ToAgent::Space(dir, VtaskSpace::Reserved)),
    }
    Ok(())
}

pub(crate) fn on_resumable(state: &mut State, host: HostId, dir: VtaskDir, shortage: Option<Wait>) -> Stored<()> {
    let is_awaited = |vtask: &Vtask| vtask.space == VtaskSpace::Resuming && vtask.reserved_on == Some(host);
    let Some(vtask) = owner_of(state, host, dir)?.filter(is_awaited) else { return Ok(()) };
    state.touch_app(vtask.app);
    match shortage {
        Some(wait) => state.vtask_mut(vtask.id)?.space_shortage = Some(wait.to_string()),
        None => set_space(state, vtask.id, VtaskSpace::Reserved)?,
    }
    Ok(())
}
