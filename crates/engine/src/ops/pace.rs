//! Watching how long running attempts take: naming those that are overdue, and taking work off slow hosts and from
//! behind long runs.

use crate::feasibility;
use crate::ops::tasks::recall;
use crate::ops::vtasks::moves;
use crate::policy::pace::{self, Assessment};
use crate::state::{Candidate, Micros, SECOND, State, Stored, Timer};
use scalebox_model::*;

/// Of the attempts that become overdue together, this many get an event.
const EVENTS_PER_REVIEW: usize = 10;

/// A run that has lasted this long keeps no tasks behind it that might run elsewhere.
const LONG_RUN: Micros = SECOND;

pub(crate) fn watch_pace(state: &mut State, id: ModuleId) {
    let for_prefetch = (!state.module(id).live.slots.prefetching.is_empty()).then_some(LONG_RUN);
    if let Some(pause) = pace::review_pause(state, id).into_iter().chain(for_prefetch).min() {
        state.set_timer_no_later_than(Timer::Pace(id), state.now() + pause);
    }
}

pub(crate) fn review_pace(state: &mut State, id: ModuleId) -> Stored<()> {
    let Some(app) = state.modules().get(&id).map(|module| module.app) else { return Ok(()) };
    if let Some(Assessment { usual, slow }) = pace::assess(state, id) {
        state.set_usual_run(id, usual);
        for (host, verdict) in slow.iter().filter(|(_, verdict)| verdict.is_held) {
            if !state.slowness(app, *host).any(|old| old.module == id && old.is_held) {
                state.log(
                    Some(app),
                    "slow_host",
                    "warn",
                    feasibility::slow_host_wait(state, *host, verdict).to_string(),
                )?;
            }
        }
        // Tasks that wait in a slot there could go nowhere else.
        for slot in Vec::from_iter(slow.keys().flat_map(|host| state.slots_on_host(id, *host)).copied()) {
            if state.module(id).live.slots.prefetching.contains(&slot) {
                recall::recall(state, slot, 1);
            }
        }
        state.set_slow_hosts(id, slow);
    }
    for (vtask, host) in pace::items_to_move(state, id)? {
        let why = format!("host {} is slow, and others have nothing to do", state.host(host).name);
        moves::move_vtask(state, vtask, Some(host), &why)?;
    }
    name_overdue_runs(state, id)?;
    recall_from_long_runs(state, id);
    watch_pace(state, id);
    Ok(())
}

/// Only a ready task has room made for it, probes a quarantined host, or shows in `explain` what keeps it from another.
fn recall_from_long_runs(state: &mut State, id: ModuleId) {
    let is_long = |slot: &SlotId| state.running_time(*slot).is_some_and(|lasted| lasted >= LONG_RUN);
    let slots = Vec::from_iter(state.module(id).live.slots.prefetching.iter().copied().filter(is_long));
    let is_free = |candidate: Candidate| {
        candidate.slot.is_none_or(|slot| state.slot(slot).live.queue.is_empty())
            && feasibility::has_room_in_sight(state, candidate)
    };
    if !slots.is_empty() && state.candidates(id).any(is_free) {
        slots.into_iter().for_each(|slot| recall::recall(state, slot, 1));
    }
}

fn name_overdue_runs(state: &mut State, id: ModuleId) -> Stored<()> {
    let fresh: Vec<_> = pace::overdue_runs(state, id).filter(|(slot, _)| !state.slot(*slot).live.is_overdue).collect();
    for (number, (slot, lasted)) in fresh.into_iter().enumerate() {
        state.mark_overdue(slot);
        if number < EVENTS_PER_REVIEW {
            let (module, wait) = (state.module(id), pace::overdue_wait(state, slot, lasted));
            state.log(Some(module.app), "overdue", "warn", format!("module {}: {wait}", module.live.spec.name))?;
        }
    }
    Ok(())
}
