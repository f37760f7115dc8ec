//! Watching how long running attempts take: naming those that are overdue, and taking items off slow hosts.

use crate::feasibility;
use crate::ops::tasks::recall;
use crate::ops::vtasks::moves;
use crate::policy::pace::{self, Assessment};
use crate::state::{State, Stored, Timer};
use scalebox_model::*;

/// Of the attempts that become overdue together, this many get an event.
const EVENTS_PER_REVIEW: usize = 10;

pub(crate) fn watch_pace(state: &mut State, id: ModuleId) {
    if !state.timers().is_set(Timer::Pace(id))
        && let Some(pause) = pace::review_pause(state, id)
    {
        state.set_timer(Timer::Pace(id), state.now() + pause);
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
    watch_pace(state, id);
    Ok(())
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
