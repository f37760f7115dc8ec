//! When a slot must leave its room to a waiter that cannot evict it.

use super::{growth, sizes};
use crate::feasibility;
use crate::state::{Candidate, Holding, MILLISECOND, Micros, SECOND, SlotClaim, State, Stored, TaskState};
use scalebox_model::*;

/// How long a slot keeps its CPU from equal apps. Handing it over takes a commit or a new runner, so apps of short
/// tasks that did so for each task would spend their time on that.
pub(crate) const TIME_SLICE: Micros = 100 * MILLISECOND;
/// A slot that has work is not stopped for an equal until it has been up this long. Otherwise two stages that cannot
/// be up at once would restart for every task.
const SHORTEST_PROTECTION: Micros = SECOND;
/// A slot that is slow to start, as one that loads a model, is protected this many times as long as that took.
const PROTECTION_PER_START: u64 = 3;
/// Another stage of the same app waits for a CPU until it has this much work, but no longer than a time slice.
const WORTH_A_HANDOVER: Micros = 80 * MILLISECOND;

/// Until when a slot that has just come up is not stopped for an equal while it has work.
pub(crate) fn protection_of(state: &State, id: SlotId) -> Micros {
    state.now() + SHORTEST_PROTECTION.max((state.now() - state.slot(id).live.started) * PROTECTION_PER_START)
}

fn is_protected_from(state: &State, id: SlotId, waiter: ModuleId) -> bool {
    let slot = state.slot(id);
    slot.claim.as_ref().is_some_and(|claim| state.now() < claim.protected_until)
        && state.class(waiter) >= state.class(slot.module)
}

/// A waiter holds room only against work that has overtaken it. While a task from before, with no time limit, is in its
/// way, a hold would leave the host idle for nothing, perhaps for hours.
pub(super) fn must_yield(state: &State, id: SlotId, waiter: ModuleId) -> Stored<bool> {
    let slot = state.slot(id);
    let Some(attempt) = slot.live.queue.front() else {
        return Ok(slot.live.holding == Holding::Warm && (slot.module == waiter || !keeps_turn(state, id, waiter)?));
    };
    if is_worth_holding_against(state, id, waiter) {
        return Ok(true);
    }
    let has_overtaken = state.waiters().get(waiter).is_some_and(|waiter| attempt.0 > waiter.last_attempt);
    if slot.module == waiter {
        return Ok(has_overtaken && state.is_starving(waiter));
    }
    // One that asks for no more than the slot has gets that when the slice ends, with no hold.
    let can_wait = state.now() < slot.live.slice_ends && !state.asks_for_more(waiter, slot.module);
    Ok(has_overtaken && !can_wait && !is_protected_from(state, id, waiter) && state.goes_before(waiter, slot.module))
}

/// Against a smaller task with a time limit, room is held at once, since it can be lent meanwhile. Tasks that are known
/// to be quick clear a host soon enough without that, and use it better.
fn is_worth_holding_against(state: &State, id: SlotId, waiter: ModuleId) -> bool {
    let (slot, size) = (state.slot(id), state.wanted_size(waiter));
    let is_smaller = |claim: &SlotClaim| {
        let has_less = |(name, amount): (&String, &Amount)| claim.resources.get(name).is_some_and(|own| own < amount);
        size.is_gang() || size.resources.iter().any(has_less)
    };
    let is_its_turn = || {
        let (own, other) = (state.module(waiter), state.module(slot.module));
        let is_passed_over =
            own.app == other.app && own.live.demand.busy == 0 && state.class(waiter) == state.class(slot.module);
        slot.module == waiter || is_passed_over || state.goes_before(waiter, slot.module)
    };
    feasibility::ends_by(state, id).is_some()
        && !sizes::is_quick(state, slot.module)
        && slot.claim.as_ref().is_some_and(is_smaller)
        && is_its_turn()
}

/// Whether a warm slot is about to take a task, and may. That of a gang may wait long for the other members.
pub(super) fn keeps_turn(state: &State, id: SlotId, waiter: ModuleId) -> Stored<bool> {
    let candidate @ Candidate { module, .. } = state.candidate(id);
    Ok(state.has_ready(module)
        && state.members(module, state.request_at(candidate)) == 1
        && feasibility::module_gate(state, module).is_ok()
        && feasibility::room_gate(state, candidate).is_ok()
        && (is_protected_from(state, id, waiter) || state.rank(module) <= state.rank(waiter))
        && feasibility::has_admissible_task(state, candidate)?)
}

/// Whether the slot should get no tasks ahead, because a module that goes before its own waits for what it has.
pub(super) fn must_stop_prefetching(state: &State, id: SlotId) -> Stored<bool> {
    let Candidate { module, host, .. } = state.candidate(id);
    if state.is_mixed(module) && state.is_starving(module) && !state.is_of_wanted_size(id) {
        return Ok(true);
    }
    if !state.lends_cpu(id) {
        return Ok(false);
    }
    if state.holders_of(host).any(|holder| holder != module || state.is_mixed(module)) {
        return Ok(true);
    }
    let (app, waiters) = (state.module(module).app, &state.waiters());
    let goes_first = |waiter: &ModuleId| state.goes_before(*waiter, module);
    let own =
        waiters.lines_of(app).flat_map(|line| line.modules_of(app).filter(|id| *id != module).take_while(goes_first));
    let lines =
        waiters.lines().values().take(if state.now() < state.slot(id).live.slice_ends { 0 } else { usize::MAX });
    let others = lines.flat_map(|line| line.modules_but(app).take_while(goes_first));
    for waiter in own.filter(|waiter| !gathers_work(state, *waiter, module)).chain(others) {
        let shares_quota =
            feasibility::quota_gate(state, waiter, 1).is_err() && state.project_of(waiter) == state.project_of(module);
        if shares_quota || growth::contests(state, waiter, host)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether another stage's few short tasks should wait a moment for more.
fn gathers_work(state: &State, waiter: ModuleId, holder: ModuleId) -> bool {
    let module = state.module(waiter);
    let is_little = |mean: Micros| mean.saturating_mul(module.count(TaskState::Ready)) < WORTH_A_HANDOVER;
    let is_new = state.waiters().get(waiter).is_some_and(|waiter| state.now() < waiter.since + TIME_SLICE);
    state.class(waiter) == state.class(holder)
        && (module.live.demand.busy > 0 || is_new)
        && module.live.mean_run.is_some_and(is_little)
}
