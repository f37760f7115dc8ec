//! Learning how much memory a module's tasks use, and keeping the claims of its slots in step with that.

use super::slots;
use crate::ops::graph::paths_ahead::command_key;
use crate::state::{Holding, Phase, SeenMemory, State, Stored, memory_in};
use scalebox_model::*;
use scalebox_protocol::ToAgent;
use std::cmp::Reverse;

/// The kind of the documents that keep how much memory a command's tasks use, for later apps.
const REMEMBERED: &str = "learned_memory";
/// A claim can fall after this many successes, or two for each slot if that is more. So one huge task does not slow
/// down all that follow it.
const SUCCESSES_PER_WINDOW: u64 = 32;
/// Smaller changes are not worth new claims.
const LEAST_RISE_PERCENT: u64 = 1;
const LEAST_FALL_PERCENT: u64 = 10;

fn exceeds(amount: Amount, other: Amount, percent: u64) -> bool {
    amount.0 * 100 > other.0 * (100 + percent)
}

/// For an app that has got a spec, before its modules are shaped.
pub(crate) fn recall_memory(state: &mut State, app: AppId) -> Stored<()> {
    for id in state.app(app).modules.clone() {
        if state.module(id).memory == SeenMemory::default() && state.learns_memory(id, &TaskRequest::default()) {
            let key = command_key(&state.app(app).live.spec, &state.module(id).live.spec);
            let remembered = state.store().document(REMEMBERED, &key)?.and_then(|text| text.parse().ok());
            let remembered = remembered.unwrap_or_default();
            state.set_seen_memory(id, SeenMemory { expected: remembered, remembered, ..SeenMemory::default() });
        }
    }
    Ok(())
}

pub(super) fn tell_of_capacity(state: &mut State, host: HostId) {
    state.tell(host, ToAgent::OfferMemory(memory_in(&state.host(host).live.capacity)));
}

pub(crate) fn on_memory(
    state: &mut State,
    host: HostId,
    memory: HostMemory,
    mut tasks: Vec<(RunnerId, Amount)>,
) -> Stored<()> {
    state.set_host_memory(host, memory);
    // The largest first, so that a module's claims change once.
    tasks.sort_by_key(|(_, used)| Reverse(*used));
    for (runner, used) in tasks {
        if let Some(slot) = state.slot_of_runner(host, runner).filter(|slot| state.is_learning(*slot)) {
            state.slot_stats(slot).task_memory = used;
            learn(state, state.slot(slot).module, used, false)?;
        }
    }
    Ok(())
}

/// For a run that has ended.
pub(crate) fn note_run(state: &mut State, slot: SlotId, used: Amount, outcome: Outcome) -> Stored<()> {
    let id = state.slot(slot).module;
    if used.max(state.module(id).memory.expected) < LEAST_LEARNED_MEMORY || !state.is_learning(slot) {
        return Ok(());
    }
    state.slot_stats(slot).task_memory = Amount(0);
    // A task that was skipped says nothing of one that runs.
    learn(state, id, used, outcome == Outcome::SUCCESS)
}

fn learn(state: &mut State, id: ModuleId, used: Amount, has_succeeded: bool) -> Stored<()> {
    let used = if used < LEAST_LEARNED_MEMORY { Amount(0) } else { used };
    let (module, before) = (state.module(id), state.module(id).memory.expected);
    let (mut seen, running) = (module.memory, &module.live.slots.running);
    (seen.recent, seen.most) = (seen.recent.max(used), seen.most.max(used));
    seen.successes += u64::from(has_succeeded);
    let ends_window = seen.successes >= SUCCESSES_PER_WINDOW.max(2 * running.len() as u64);
    if exceeds(used, before, LEAST_RISE_PERCENT) {
        seen.expected = used;
    }
    if ends_window {
        let lately = running.iter().map(|slot| state.slot(*slot).live.stats.task_memory).fold(seen.recent, Amount::max);
        if exceeds(seen.expected, lately, LEAST_FALL_PERCENT) {
            seen.expected = lately;
        }
        (seen.recent, seen.successes) = (Amount(0), 0);
    }
    let is_outdated = exceeds(seen.most, seen.remembered, LEAST_RISE_PERCENT)
        || has_succeeded && exceeds(seen.remembered, seen.most, LEAST_FALL_PERCENT);
    if is_outdated {
        let key = command_key(&state.app(module.app).live.spec, &module.live.spec);
        seen.remembered = seen.most;
        let text = (seen.most.0 > 0).then(|| seen.most.to_string());
        state.store_mut().put_document(REMEMBERED, &key, text.as_deref())?;
    }
    state.set_seen_memory(id, seen);
    if seen.expected != before || ends_window && !state.check_learned_claim(id) {
        update_claims(state, id);
    }
    Ok(())
}

/// Fits the module's learned claim to the hosts and the quota, if those have changed or nothing of it runs.
pub(crate) fn review_claim(state: &mut State, id: ModuleId) {
    let module = state.module(id);
    let is_due = || state.has_ready(id) && (state.have_bounds_changed(id) || module.live.demand.busy == 0);
    if module.memory.expected.0 > 0 && is_due() && !state.check_learned_claim(id) {
        update_claims(state, id);
    }
}

fn update_claims(state: &mut State, id: ModuleId) {
    state.shape_module(id);
    let mut learning = Vec::from_iter(state.module(id).live.slots.running.iter().copied());
    learning.retain(|slot| state.is_learning(*slot));
    learning.iter().for_each(|slot| state.update_learned_claim(*slot));
    for host in std::collections::BTreeSet::from_iter(learning.iter().map(|slot| state.slot(*slot).host)) {
        surplus_slots(state, id, host).into_iter().for_each(|slot| slots::stop_slot(state, slot));
    }
}

/// The slots that must take no further task, now that the module's claims have outgrown the host: idle ones, and then
/// its own with the youngest tasks.
fn surplus_slots(state: &State, id: ModuleId, host: HostId) -> Vec<SlotId> {
    let stays = |slot: &SlotId| state.slot(*slot).phase != Phase::Stopping && state.claimed_memory(*slot).0 > 0;
    // Best-effort work borrows memory that others have claimed.
    let is_alike = |slot: &SlotId| state.class(state.slot(*slot).module).0 == state.class(id).0;
    let mut slots: Vec<_> = state.claimants(host).filter(stays).filter(is_alike).collect();
    let claimed: u64 = slots.iter().map(|slot| state.claimed_memory(*slot).0).sum();
    let mut excess = claimed.saturating_sub(memory_in(&state.host(host).live.capacity).0);
    let is_idle = |slot: SlotId| state.slot(slot).live.holding == Holding::Warm && !state.must_stay_up(slot);
    slots.retain(|slot| is_idle(*slot) || state.slot(*slot).module == id && state.is_learning(*slot));
    slots.sort_by_key(|slot| state.slot(*slot).live.queue.front().copied().map(Reverse));
    slots.retain(|slot| {
        let goes = excess > 0;
        excess = excess.saturating_sub(state.claimed_memory(*slot).0);
        goes
    });
    slots
}
