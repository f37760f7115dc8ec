//! Moving a vtask: a restart from its head, away from a host that is still alive. It counts as no lost host, and the
//! head runs again only once the old attempts have ended.

use super::{lifecycle, recovery};
use crate::feasibility;
use crate::ops::apps::status;
use crate::ops::tasks::{results, staging};
use crate::state::{Handled, Move, State, Stored, Target, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;

/// Begins the move, which goes on when the input is settled. Says whether the vtask can be moved.
pub(crate) fn move_vtask(state: &mut State, id: VtaskId, from: Option<HostId>, why: &str) -> Stored<bool> {
    let vtask = state.vtask_mut(id)?.clone();
    if obstacle(state, &vtask).is_some() {
        return Ok(false);
    }
    let begun = || Move { from, why: why.into(), unsuccessful: vtask.unsuccessful, ..Move::default() };
    state.vtask_mut(id)?.moving.get_or_insert_with(begun);
    Ok(true)
}

/// `vtask retry --restart`.
pub(crate) fn restart_by_hand(state: &mut State, id: VtaskId) -> Handled<()> {
    let vtask = state.find_vtask(id)?;
    status::check_not_cancelled(state, vtask.app)?;
    if let Some(why) = obstacle(state, &vtask) {
        return Err(RefusalKind::Invalid.because(format!("vtask {id} cannot restart from its head: {why}")).into());
    }
    let cluster = &state.module(vtask.head_module).live.spec.cluster;
    let host = vtask.data_hosts.first().or(vtask.host.as_ref()).and_then(|name| state.host_named(cluster, name));
    let from = host.filter(|host| feasibility::has_other_host(state, vtask.head_module, *host));
    recovery::renew_limits(state.vtask_mut(id)?);
    Ok(move_vtask(state, id, from, "`vtask retry --restart` asked for it").map(drop)?)
}

/// Why the vtask cannot start again from its head, if it cannot.
pub(crate) fn obstacle(state: &State, vtask: &Vtask) -> Option<&'static str> {
    if vtask.status == VtaskStatus::Succeeded {
        Some("it has succeeded already")
    } else if state.app(vtask.app).status == AppStatus::Cancelled {
        Some("its app is cancelled")
    } else if vtask.head.is_none() {
        Some("it has no head")
    } else if vtask.unrepeatable || may_have_begun_unrepeatable(state, vtask) {
        Some("a `rerun: never` member has started")
    } else {
        None
    }
}

/// A member that has been handed out may have started, with the news still on its way.
fn may_have_begun_unrepeatable(state: &State, vtask: &Vtask) -> bool {
    let modules = state.app(vtask.app).modules.iter().map(|module| &state.module(*module).live);
    let slots = modules.filter(|module| module.spec.faults.never_rerun).flat_map(|module| &module.slots.running);
    let mut tasks = slots.flat_map(|slot| state.slot(*slot).live.attempts()).filter_map(|it| state.task_of(it));
    tasks.any(|task| task.vtask == Some(vtask.id) && task.state == TaskState::Queued)
}

/// Takes a move as far as it can go. Says whether it still waits for attempts to end.
pub(super) fn advance(state: &mut State, id: VtaskId) -> Stored<bool> {
    // Members that are still to come from a long list must not start, nor be missing from a vtask that looks done.
    staging::release_all_for(state, id)?;
    let vtask = state.vtask_mut(id)?.clone();
    let Some(mut moving) = state.vtask_mut(id)?.moving.take() else { return Ok(false) };
    let has_finished = vtask.status == VtaskStatus::Running && lifecycle::is_done(state, &vtask);
    let is_ended_by_hand = vtask.unsuccessful > moving.unsuccessful;
    if has_finished || is_ended_by_hand || obstacle(state, &vtask).is_some() {
        return Ok(false);
    }
    for member in std::mem::take(&mut moving.stopping) {
        if state.task(member)?.state.is_leased() {
            moving.stopping.insert(member);
        }
    }
    if vtask.open > vtask.awaiting_permit + moving.stopping.len() as u64 {
        halt_members(state, id, &mut moving)?;
    }
    if !moving.stopping.is_empty() {
        state.vtask_mut(id)?.moving = Some(moving);
        return Ok(true);
    }
    recovery::restart_vtask(state, id, &moving.why)?;
    state.vtask_mut(id)?.uncounted_restarts += 1;
    if let Some((host, head)) = moving.from.filter(|host| state.hosts().contains_key(host)).zip(vtask.head) {
        recovery::note_unfit_member(state, &vtask, host);
        send_away(state, head, host)?;
    }
    Ok(false)
}

/// Stops the members that agents hold, and keeps the others from starting.
fn halt_members(state: &mut State, id: VtaskId, moving: &mut Move) -> Stored<()> {
    for member in state.store().vtask_members(id)? {
        let task = state.task(member)?;
        if task.state.is_leased() {
            if moving.stopping.insert(member) {
                results::stop_task(state, task, Cause::Interrupted)?;
            }
        } else if task.state.is_open() && !matches!(task.state, TaskState::AwaitsPermit | TaskState::Blocked) {
            state.move_task(task, TaskState::AwaitsPermit, |task| task.due = None)?;
        }
    }
    Ok(())
}

/// A head that is bound to another host stays so.
fn send_away(state: &mut State, head: TaskId, from: HostId) -> Stored<()> {
    let head = state.task(head)?;
    if matches!(head.target(), Target::Host(name) if *name != state.host(from).name) {
        return Ok(());
    }
    state.move_task(head, TaskState::Ready, |head| {
        head.extra.rebound = head.extra.target.is_bound().then_some(Target::Any);
        head.lane.target = Target::AwayFromHost(from);
    })
}
