//! Hosts that are short of processes, memory or open files. Each runner takes some of these, so slots give way.

use super::slots;
use crate::feasibility;
use crate::policy::dispatch;
use crate::state::{MILLISECOND, Micros, Phase, SECOND, State, Stored, TaskState, Timer, back_off};
use scalebox_model::*;

const FIRST_REST: Micros = 100 * MILLISECOND;
const LONGEST_REST: Micros = 3 * SECOND;

/// The slot is down. It is offered nothing until it has rested.
pub(super) fn rest_after_shortage(state: &mut State, id: SlotId, reason: String) {
    let due = state.now() + back_off(FIRST_REST, state.slot(id).live.stats.shortages, LONGEST_REST);
    state.set_timer(Timer::SlotRested(id), due);
    let stats = state.slot_stats(id);
    (stats.shortages, stats.shortage) = (stats.shortages.saturating_add(1), Some(reason));
    make_dormant(state, id);
    stop_idle_slots(state, state.slot(id).host);
}

/// Idle runners, of whichever app, may hold all the room that a task needs.
pub(super) fn stop_idle_slots(state: &mut State, host: HostId) {
    for id in state.host(host).live.slots.clone() {
        let slot = state.slot(id);
        if slot.phase == Phase::On && slot.live.queue.is_empty() && !state.must_stay_up(id) {
            stop_until_needed(state, id);
        }
    }
}

pub(super) fn stop_until_needed(state: &mut State, id: SlotId) {
    make_dormant(state, id);
    slots::stop_slot(state, id);
}

/// An elastic slot starts only for a task anyway.
fn make_dormant(state: &mut State, id: SlotId) {
    if !state.slot(id).elastic && !state.must_stay_up(id) {
        state.set_dormant(id, true);
    }
}

/// Starts dormant slots for the tasks, ready or prefetched, that no other slot is starting for.
pub(crate) fn wake_dormant_slots(state: &mut State, id: ModuleId) -> Stored<()> {
    let module = state.module(id);
    let waiting = module.count(TaskState::Ready) as usize + module.live.slots.prefetching.len();
    let wanted = waiting.saturating_sub(module.live.slots.starting.len());
    let mut needed = Vec::new();
    // One that is still stopping wakes its module when it has ended.
    for slot in module.live.slots.dormant.iter().filter(|slot| state.slot(**slot).phase == Phase::Down) {
        if needed.len() < wanted
            && (feasibility::has_admissible_task(state, state.candidate(*slot))?
                || dispatch::slot_to_recall_for(state, *slot)?.is_some())
        {
            needed.push(*slot);
        }
    }
    for slot in needed {
        state.set_dormant(slot, false);
        slots::sync_slot(state, slot)?;
    }
    Ok(())
}
