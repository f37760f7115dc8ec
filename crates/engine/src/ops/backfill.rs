//! Backfill: starting short tasks in room that is held for a large one, where that cannot delay it.

use super::dispatch::{Turn, WakeScope};
use super::{gangs, placement, sizes};
use crate::feasibility;
use crate::ops::fleet::slots;
use crate::ops::tasks::recall;
use crate::policy::{self, backfill};
use crate::state::{Micros, Phase, Size, State, Stored, TaskState, Timer};
use scalebox_model::*;

/// Call it once the module has had all other room, and holds what it will.
pub(super) fn serve(state: &mut State, id: ModuleId, scope: &WakeScope, turn: &mut Turn) -> Stored<()> {
    if state.held_hosts().next().is_none() {
        return Ok(());
    }
    if backfill::may_borrow(state, id) {
        let named = placement::hosts_in(state, scope);
        let is_due = |host: &HostId| {
            scope.anywhere || named.binary_search(host).is_ok() || state.waiters().holds_on(id, *host) > 0
        };
        for (host, until) in backfill::loans(state, state.held_hosts().filter(is_due)) {
            state.with_room_lent(&[host], |state| borrow_on(state, id, host, until, turn))?;
        }
        if state.is_mixed(id) {
            borrow_for_gangs(state, id, turn)?;
        }
    }
    state.set_expected_start(id, feasibility::expected_start(state, id));
    Ok(())
}

fn borrow_on(state: &mut State, id: ModuleId, host: HostId, until: Micros, turn: &mut Turn) -> Stored<()> {
    loop {
        let ends_in_time = |size: &Size| backfill::latest_start(state, id, size, until).is_some();
        let size = match state.is_mixed(id) {
            true => policy::sizes::largest_to_start(state, id, host, &ends_in_time)?,
            false => Some(state.wanted_size(id).clone()).filter(|size| ends_in_time(size)),
        };
        let Some(size) = size else { return Ok(()) };
        let Some(slot) = sizes::ready_slot(state, id, &size, &[host], turn)? else { return Ok(()) };
        let mut handover = policy::dispatch::for_idle_slot(state, slot)?;
        handover.tasks.truncate(1);
        if !sizes::hand_over(state, slot, handover)? {
            return Ok(());
        }
        watch_loan(state, id, &size, until);
    }
}

fn borrow_for_gangs(state: &mut State, id: ModuleId, turn: &mut Turn) -> Stored<()> {
    let gangs = policy::sizes::waiting_gangs(state, id);
    let loans = if gangs.is_empty() { Vec::new() } else { backfill::loans(state, state.held_hosts()) };
    for (lane, size) in gangs {
        let long_enough = loans.iter().filter(|(_, until)| backfill::latest_start(state, id, &size, *until).is_some());
        let (hosts, ends): (Vec<_>, Vec<_>) = long_enough.copied().unzip();
        let Some(until) = ends.into_iter().min() else { continue };
        while state.count_in(id, &lane) > 0
            && !turn.gives_way(state, id)
            && state.with_room_lent(&hosts, |state| gangs::start::start(state, id, &lane, &size))?
        {
            watch_loan(state, id, &size, until);
        }
    }
    Ok(())
}

/// For the task that has just been handed out. Its time limit counts from its start, which a slow `setup.sh` delays.
fn watch_loan(state: &mut State, id: ModuleId, size: &Size, until: Micros) {
    let attempt = AttemptId(state.meta().last_ids.attempt + 1 - size.members);
    let latest = backfill::latest_start(state, id, size, until).expect("it was chosen for that");
    state.set_timer(Timer::LoanEnds(attempt), latest);
}

pub(crate) fn on_loan_ended(state: &mut State, attempt: AttemptId) {
    let Some(task) = state.task_of(attempt).filter(|task| task.state == TaskState::Queued) else { return };
    let others = task.gang().into_iter().flat_map(|gang| &gang.others).map(|(_, slot)| *slot);
    for slot in Vec::from_iter(others.chain([state.attempts()[&attempt].slot])) {
        recall::recall(state, slot, 0);
        if state.slot(slot).phase == Phase::Starting {
            slots::stop_slot(state, slot);
        }
    }
}
