//! Which task of a mixed module starts next, and where.
//!
//! The first waiting task is the one that room is made for. Whatever room it cannot use goes to the largest request
//! that fits, which leaves the least idle.

use super::gangs;
use super::turns::{self, TIME_SLICE};
use crate::feasibility;
use crate::state::{
    Candidate, Holding, Lane, Membership, Micros, Phase, SECOND, Size, State, Stored, bulk_of, claim_of, slot_of,
};
use scalebox_model::*;
use scalebox_placement::{ClaimId, Vacancy};
use std::rc::Rc;

/// Tasks that usually end within this time are packed by size. Longer ones start in their order where they fit.
const QUICK_RUN: Micros = 10 * SECOND;
/// Each try of a gang looks at every host. One that is further back waits until it has moved up.
const LANES_SEARCHED_FOR_GANGS: usize = 64;

pub(crate) fn is_quick(state: &State, id: ModuleId) -> bool {
    state.module(id).live.mean_run.is_some_and(|mean| mean < QUICK_RUN)
}

/// Whether the module's first waiting task goes before any larger one.
pub(crate) fn keeps_order(state: &State, id: ModuleId) -> bool {
    state.module(id).ordered || !is_quick(state, id) || state.is_starving(id)
}

/// Whether something other than resources bounds the number of the module's slots.
fn is_capped(state: &State, id: ModuleId) -> bool {
    let spec = &state.module(id).live.spec;
    let is_spread = spec.needs.spread.is_some() || spec.needs.max_per_host.is_some();
    !state.is_elastic(id) || spec.slots.unclaimed.is_some() || is_spread
}

/// Whether a slot on one host can keep the module from starting one on another.
pub(crate) fn is_capped_across_hosts(state: &State, id: ModuleId) -> bool {
    let spec = &state.module(id).live.spec;
    state.is_elastic(id) && (spec.slots.unclaimed.is_some() || spec.needs.spread.is_some())
}

fn is_idle(state: &State, id: SlotId) -> bool {
    state.slot(id).phase == Phase::On && state.slot(id).live.queue.is_empty()
}

pub(super) fn idle_slots(state: &State, id: ModuleId, host: HostId) -> impl Iterator<Item = SlotId> {
    state.slots_on_host(id, host).iter().copied().filter(|slot| is_idle(state, *slot))
}

/// The idle slots on the host that have the amounts of this size and may run a task of it, given their CPU.
pub(crate) fn idle_twins(state: &State, id: ModuleId, host: HostId, size: &Size) -> Stored<Vec<SlotId>> {
    let mut twins = Vec::new();
    for slot in idle_slots(state, id, host).filter(|slot| state.is_sized_for(*slot, &size.request)) {
        if feasibility::admits_request(state, state.candidate(slot), &size.request)? {
            twins.push(slot);
        }
    }
    Ok(twins)
}

/// An idle slot on the host that can take a task of this size now.
pub(crate) fn warm_slot(state: &State, id: ModuleId, host: HostId, size: &Size) -> Stored<Option<SlotId>> {
    let mut twins = idle_twins(state, id, host, size)?.into_iter();
    Ok(twins.find(|slot| feasibility::room_gate(state, state.candidate(*slot)).is_ok()))
}

/// The slots that the module could start on the host: declared ones that are down, and then a new one.
pub(crate) fn unstarted(state: &State, module: ModuleId, host: HostId) -> impl Iterator<Item = Candidate> {
    let here = state.slots_on_host(module, host);
    let is_down = move |id: &&SlotId| {
        let slot = state.slot(**id);
        !slot.elastic && slot.phase == Phase::Down && !slot.retired && !state.is_resting(**id)
    };
    let is_crowded = here.len() >= limits::SLOTS_PER_RULE as usize && !here.iter().any(|slot| state.is_spare(*slot));
    let may_grow = state.is_elastic(module)
        && !state.has_all_slots(module)
        && !is_crowded
        && !here.iter().any(|slot| state.is_resting(*slot));
    let declared = here.iter().filter(is_down).map(|slot| state.candidate(*slot));
    declared.chain(may_grow.then_some(Candidate { module, host, slot: None }))
}

/// A slot that can be started on the host now for a task of this size.
pub(crate) fn cold_slot(state: &State, id: ModuleId, host: HostId, size: &Size) -> Stored<Option<Candidate>> {
    if !state.cell().fits(size.shape(), host) || feasibility::quota_gate_for(state, id, &size.resources, 1).is_err() {
        return Ok(None);
    }
    first_admitting(state, unstarted(state, id, host), size)
}

fn first_admitting(state: &State, among: impl Iterator<Item = Candidate>, size: &Size) -> Stored<Option<Candidate>> {
    for candidate in among {
        if feasibility::admits_request(state, candidate, &size.request)? {
            return Ok(Some(candidate));
        }
    }
    Ok(None)
}

/// The gangs among the module's first lanes, the largest first.
pub(crate) fn waiting_gangs(state: &State, id: ModuleId) -> Vec<(Lane, Rc<Size>)> {
    let sizes = state.sizes(id).expect("the module is mixed");
    let lanes = sizes.lanes().take(if sizes.has_gangs() { LANES_SEARCHED_FOR_GANGS } else { 0 });
    let with_size = lanes.filter_map(|lane| Some((lane.clone(), sizes.get(&lane.request)?.clone())));
    let mut gangs: Vec<_> = with_size.filter(|(_, size)| size.is_gang()).collect();
    gangs.sort_by_key(|(_, size)| std::cmp::Reverse(size.bulk().map(|amount| amount.0 * size.members)));
    gangs
}

/// The largest size, other than a gang's, of which a task can start on the host now.
pub(crate) fn largest_to_start(
    state: &State,
    id: ModuleId,
    host: HostId,
    is_allowed: &dyn Fn(&Size) -> bool,
) -> Stored<Option<Rc<Size>>> {
    let is_allowed = |size: &Size| !size.is_gang() && is_allowed(size);
    let mut largest = largest_without(state, id, host, &[], &is_allowed)?;
    let sizes = state.sizes(id).expect("the module is mixed");
    for slot in idle_slots(state, id, host) {
        let candidate = state.candidate(slot);
        if feasibility::room_gate(state, candidate).is_err() {
            continue;
        }
        let Some(claim) = &state.slot(slot).claim else { continue };
        let bulk = bulk_of(&claim.resources);
        let twins = sizes.within(bulk).take_while(|size| size.bulk() == bulk);
        for size in twins.filter(|size| is_allowed(size) && state.is_sized_for(slot, &size.request)) {
            if largest.as_ref().is_some_and(|largest| largest.bulk() > bulk) {
                break;
            }
            if feasibility::admits_request(state, candidate, &size.request)? {
                largest = Some(size.clone());
                break;
            }
        }
    }
    // Among tasks that differ only in their time limits, the first goes first.
    let first = sizes.first().and_then(|(lane, _)| sizes.get(&lane.request));
    if let Some(first) =
        first.filter(|first| is_allowed(first) && largest.as_ref().is_some_and(|it| it.resources == first.resources))
        && (warm_slot(state, id, host, first)?.is_some() || cold_slot(state, id, host, first)?.is_some())
    {
        return Ok(Some(first.clone()));
    }
    Ok(largest)
}

/// The largest size for which a new slot could start on the host once these claims have ended.
pub(super) fn largest_without(
    state: &State,
    id: ModuleId,
    host: HostId,
    gone: &[ClaimId],
    is_allowed: &dyn Fn(&Size) -> bool,
) -> Stored<Option<Rc<Size>>> {
    let sizes = state.sizes(id).expect("the module is mixed");
    let Some(free) = state.cell().free_without(&sizes.rules, host, gone.iter().copied()) else { return Ok(None) };
    let mut within = sizes.within(free).filter(|size| is_allowed(size)).peekable();
    if within.peek().is_none() {
        return Ok(None);
    }
    let mut open = Vec::new();
    for candidate in unstarted(state, id, host) {
        // A gate that holds tasks of every size is not worth asking about each.
        let is_closed = !sizes.has_special_lanes()
            && state.host(host).live.lifetime.is_none()
            && feasibility::gate_before_room(state, candidate, &Lane::default())?
                .is_err_and(|wait| !matches!(wait, Wait::MemoryShort { .. }));
        open.extend((!is_closed).then_some(candidate));
    }
    for size in within.take_while(|_| !open.is_empty()) {
        if state.cell().fits_without(size.shape(), host, gone.iter().copied())
            && feasibility::quota_gate_for(state, id, &size.resources, 1).is_ok()
            && first_admitting(state, open.iter().copied(), size)?.is_some()
        {
            return Ok(Some(size.clone()));
        }
    }
    Ok(None)
}

/// The idle slots on the host that should stop, because a waiting task of another size needs what they keep.
/// Those that are left only because they are about to take a task are added to `spared`.
pub(crate) fn slots_to_dismiss(
    state: &State,
    id: ModuleId,
    host: HostId,
    spared: &mut Vec<SlotId>,
) -> Stored<Vec<SlotId>> {
    let mut dismissed = Vec::new();
    for slot in idle_slots(state, id, host) {
        if stands_in_for_other_size(state, slot)? {
            dismissed.push(slot);
        }
    }
    let keeps_more_than_cpu = |slot: &SlotId| {
        let slot = state.slot(*slot);
        let is_pinned = state.module(slot.module).live.spec.needs.pin;
        let mut names = slot.claim.iter().flat_map(|claim| claim.resources.keys());
        slot.live.holding == Holding::Warm && (is_pinned || names.any(|name| name != CPU))
    };
    let mut idle = Vec::new();
    for slot in state.host(host).live.idle_slots.iter().map(|(_, slot)| *slot).filter(keeps_more_than_cpu) {
        if state.slot(slot).module == id || !turns::keeps_turn(state, slot, id)? {
            idle.push(slot);
        } else {
            spared.push(slot);
        }
    }
    if idle.is_empty() || !dismissed.is_empty() {
        return Ok(dismissed);
    }
    let is_leaving =
        |slot: &SlotId| state.slot(*slot).phase == Phase::Stopping && state.slot(*slot).live.queue.is_empty();
    // Another module may take the room that is about to come free, so what else must go is decided once it has.
    if state.claimants(host).filter(is_leaving).any(|slot| state.slot(slot).module != id) {
        return Ok(dismissed);
    }
    let mut gone: Vec<_> = state.claimants(host).filter(is_leaving).map(claim_of).collect();
    let all: Vec<_> = gone.iter().copied().chain(idle.iter().copied().map(claim_of)).collect();
    let Some(size) = largest_without(state, id, host, &all, &|size| !size.is_gang())? else { return Ok(dismissed) };
    for slot in idle {
        if state.cell().fits_without(size.shape(), host, gone.iter().copied()) {
            break;
        }
        gone.push(claim_of(slot));
        dismissed.push(slot);
    }
    Ok(dismissed)
}

/// Whether an idle slot takes up the place of one that could run a waiting task: it counts towards a bound on the
/// module's slots, or its `check.sh` has said no and it has no task to ask again with.
fn stands_in_for_other_size(state: &State, id: SlotId) -> Stored<bool> {
    let candidate @ Candidate { module, host, .. } = state.candidate(id);
    if matches!(state.slot(id).live.gate, Some(Wait::Check { .. })) {
        return Ok(state.has_ready(module) && state.lanes_for(candidate).is_empty());
    }
    if !is_capped(state, module) {
        return Ok(false);
    }
    let sizes = state.sizes(module).expect("the module is mixed");
    let is_shared = is_capped_across_hosts(state, module);
    for lane in sizes.lanes() {
        let size = sizes.get(&lane.request).expect("a lane's request is indexed");
        let is_twin = state.is_sized_for(id, &lane.request);
        // Under `--slots` or `spread`, its end may also let a slot start on another host.
        let is_wanted_elsewhere = || {
            is_shared && (!state.cell().could_ever_fit_on(size.shape(), host) || !state.suits(candidate, &lane.target))
        };
        let is_admitted = feasibility::admits_request(state, candidate, &lane.request)?;
        if is_wanted_elsewhere() || if is_admitted { !is_twin } else { is_shared && state.host(host).drained } {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether no host of the module could meet the request even when empty, or its project's quota never would.
pub(crate) fn is_hopeless(state: &State, id: ModuleId, size: &Size) -> bool {
    let is_above_quota = |(name, amount): (&String, &Amount)| {
        state.quota_limit(id, name).is_some_and(|limit| amount.0 * size.members > limit.0)
    };
    size.resources.iter().any(is_above_quota)
        || !present_hosts(state, id).any(|host| state.cell().could_ever_fit_on(size.shape(), host))
        || size.is_gang() && gangs::most_members(state, id, size) < size.members
}

pub(crate) fn present_hosts(state: &State, id: ModuleId) -> impl Iterator<Item = HostId> {
    let is_present = move |host: &HostId| {
        let spec = &state.module(id).live.spec;
        let has_place = match state.is_elastic(id) {
            true => state.is_in(&spec.cluster, *host),
            false => state.runs_on(id, *host),
        };
        has_place && state.host(*host).membership != Membership::Lost
    };
    state.hosts().keys().copied().filter(is_present)
}

/// Whether the rules would admit a task of the lane to the host, once it has a slot of its size there.
pub(super) fn is_open_to(state: &State, module: ModuleId, host: HostId, lane: &Lane) -> Stored<bool> {
    let declared = state.slots_on_host(module, host).iter().filter(|slot| !state.slot(**slot).elastic);
    let new = state.is_elastic(module).then_some(Candidate { module, host, slot: None });
    any_admits(state, new.into_iter().chain(declared.map(|slot| state.candidate(*slot))), lane)
}

/// Whether a task of the lane would start on the host if there were room.
pub(crate) fn lacks_only_room(state: &State, id: ModuleId, host: HostId, lane: &Lane) -> Stored<bool> {
    let twins = idle_slots(state, id, host).filter(|slot| state.is_sized_for(*slot, &lane.request));
    any_admits(state, unstarted(state, id, host).chain(twins.map(|slot| state.candidate(slot))), lane)
}

pub(super) fn admits(state: &State, candidate: Candidate, lane: &Lane) -> Stored<bool> {
    Ok(state.suits(candidate, &lane.target) && feasibility::gate_before_room(state, candidate, lane)?.is_ok())
}

fn any_admits(state: &State, among: impl Iterator<Item = Candidate>, lane: &Lane) -> Stored<bool> {
    for candidate in among {
        if admits(state, candidate, lane)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a task of the lane would have room once all holds, and the slots that `ends` selects, have gone.
pub(crate) fn fits_after(
    state: &State,
    id: ModuleId,
    lane: &Lane,
    size: &Size,
    ends: impl Fn(SlotId) -> bool,
) -> Stored<bool> {
    let gone = |host| state.cell().claims_on(host).into_iter().filter(|claim| slot_of(*claim).is_none_or(&ends));
    let mut vacancies = Vec::new();
    for &host in state.hosts().keys() {
        if !state.cell().could_ever_fit_on(size.shape(), host) || !is_open_to(state, id, host, lane)? {
            continue;
        }
        if size.is_gang() {
            let members = state.cell().copies_without(size.shape(), host, gone(host));
            vacancies.push(Vacancy { host, members: members.min(gangs::most_slots_on(state, id, host)), cost: 0 });
        } else if state.cell().fits(size.shape(), host) || state.cell().fits_without(size.shape(), host, gone(host)) {
            return Ok(true);
        }
    }
    Ok(gangs::plan(state, size, vacancies).is_some())
}

/// Whether waiting, with room held for it, would let the lane's first task start.
pub(crate) fn is_worth_waiting_for(state: &State, id: ModuleId, lane: &Lane, size: &Size) -> Stored<bool> {
    fits_after(state, id, lane, size, |slot| {
        let module = state.slot(slot).module;
        module == id || state.is_passing(slot) || state.class(id) < state.class(module)
    })
}

/// Whether no other task may start, because a hold would not keep them from the slots that the first one needs.
pub(crate) fn first_blocks_others(state: &State, id: ModuleId, lane: &Lane, size: &Size) -> Stored<bool> {
    let is_own = |slot| state.slot(slot).module == id;
    Ok(is_capped(state, id) && state.is_starving(id) && fits_after(state, id, lane, size, is_own)?)
}

/// A hold keeps resources, and not slots. Where their number is bounded, held hosts take only tasks that borrow.
pub(crate) fn hosts_to_fill(state: &State, id: ModuleId, hosts: &[HostId]) -> Vec<HostId> {
    let is_capped = is_capped(state, id);
    hosts.iter().copied().filter(|host| !is_capped || state.waiters().holds_on(id, *host) == 0).collect()
}

/// The slots whose tasks ahead wait behind a run that has turned out long, and when the next such case may arise.
pub(crate) fn slots_to_recall(state: &State, id: ModuleId) -> (Vec<SlotId>, Option<Micros>) {
    let due = |slot: &SlotId| state.slot(*slot).live.run_began.max(state.slot(*slot).live.started) + TIME_SLICE;
    let (late, others): (Vec<_>, Vec<_>) =
        state.module(id).live.slots.prefetching.iter().copied().partition(|slot| due(slot) <= state.now());
    (late, others.iter().map(due).min())
}
