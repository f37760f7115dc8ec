//! Keeping a number of replicas up through crashes, lost hosts, drains and updates.

use super::dispatch::Turn;
use super::placement;
use crate::ops::fleet::slots;
use crate::policy::services;
use crate::state::{Candidate, MILLISECOND, Micros, SECOND, State, Stored, Timer, back_off};
use scalebox_model::*;

const FIRST_PAUSE: Micros = 200 * MILLISECOND;
const LONGEST_PAUSE: Micros = 60 * SECOND;
/// After a life this long, the next pause is the first again.
const GOOD_LIFE: Micros = 60 * SECOND;
/// After this many short lives in a row, the host may be to blame.
const CRASHES_BEFORE_MOVING: u32 = 3;

pub(crate) fn outdate(state: &mut State, id: SlotId) {
    if let Some(claim) = &mut state.edit_slot(id).claim {
        claim.outdated = true;
    }
    state.cancel_timer(Timer::SlotRested(id));
    state.slot_stats(id).false_starts = 0;
}

/// Says whether the replicas that are still missing need room from others, and not from an old replica.
pub(super) fn keep_replicas(state: &mut State, id: ModuleId, turn: &mut Turn) -> Stored<bool> {
    let lacking = services::replicas_lacking(state, id);
    services::surplus_replicas(state, id).into_iter().for_each(|slot| slots::stop_slot(state, slot));
    start_replicas(state, id, lacking, turn)?;
    if let Some(time) = services::next_replacement(state, id) {
        state.set_timer_no_later_than(Timer::RuleOpens(id), time);
    }
    if services::replicas_lacking(state, id) == 0 || turn.gave_way {
        return Ok(false);
    }
    let replicas = services::replicas(state, id);
    let Some(slot) = services::old_replica_in_the_way(state, id, &replicas.old)? else { return Ok(true) };
    // Old replicas go one at a time, and only while all new ones are up.
    if replicas.stopping == 0 && replicas.count() == replicas.up.len() {
        slots::stop_slot(state, slot);
    }
    Ok(false)
}

/// A replica that keeps crashing tries the other hosts first, and takes its pause along.
fn start_replicas(state: &mut State, id: ModuleId, count: usize, turn: &mut Turn) -> Stored<()> {
    let before = state.module(id).live.slots.running.clone();
    let lacks = |state: &State, id| state.module(id).live.slots.running.len() < before.len() + count;
    let crashes = crashes_among(state, &state.slots_of(id));
    if crashes >= CRASHES_BEFORE_MOVING {
        placement::start_while(state, id, turn, lacks, |state, id, host| {
            let is_untried = crashes_among(state, state.slots_on_host(id, host)) < CRASHES_BEFORE_MOVING;
            Ok(is_untried && services::takes_replica(state, id, host)?)
        })?;
        let moved: Vec<_> = state.module(id).live.slots.running.difference(&before).copied().collect();
        for moved in moved {
            state.slot_stats(moved).false_starts = crashes;
        }
    }
    placement::start_while(state, id, turn, lacks, services::takes_replica)
}

/// The longest run of short lives among those of the slots that are down.
fn crashes_among(state: &State, slots: &[SlotId]) -> u32 {
    let spare = slots.iter().filter(|slot| state.is_spare(**slot));
    spare.map(|slot| state.slot(*slot).live.stats.false_starts).max().unwrap_or(0)
}

/// A replica has ended by itself. After a pause it is placed afresh.
pub(crate) fn rest_replica(state: &mut State, id: SlotId, started: Micros, reason: &str) -> Stored<()> {
    let crashes = if state.now() >= started + GOOD_LIFE { 0 } else { state.slot(id).live.stats.false_starts };
    let stats = state.slot_stats(id);
    (stats.false_starts, stats.last_end) = (crashes + 1, reason.into());
    state.set_timer(Timer::SlotRested(id), state.now() + back_off(FIRST_PAUSE, crashes, LONGEST_PAUSE));
    let Candidate { module, host, .. } = state.candidate(id);
    let (module, host) = (state.module(module), &state.host(host).name);
    let text = format!("a replica of module {} on {host} has ended: {reason}", module.live.spec.name);
    state.log(Some(module.app), "service", "warn", text)?;
    slots::sync_slot(state, id)
}
