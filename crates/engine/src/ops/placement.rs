//! Starting the slots that a module lacks, and making room or waiting for those that fit nowhere.

use super::dispatch::{self, Turn, WakeScope};
use super::{quarantine, services};
use crate::feasibility;
use crate::ops::fleet::{idle_apps, scaling, slots};
use crate::ops::tasks::results;
use crate::policy::growth::Wants;
use crate::policy::preemption::{Clearing, Preemption};
use crate::policy::turns::TIME_SLICE;
use crate::policy::{self, declared_slots, gangs, growth, idle_slots, preemption, quota_preemption};
use crate::state::{FailureDomain, Holding, State, Stored};
use scalebox_model::*;
use std::collections::BTreeSet;

/// Up to this many hosts are compared one by one. Among more, the cell's index finds the best.
pub(super) const FEW_HOSTS: usize = 16;

/// A declared slot that claims nothing starts at once. Any other takes its turn with those that want the same.
pub(crate) fn offer_start(state: &mut State, id: SlotId) -> Stored<()> {
    if !(state.resources_for(id).is_empty() && claim_and_start(state, id)?) {
        state.set_unplaced(id, true);
    }
    Ok(())
}

/// `lifted` are the hosts on which the module has held room until this turn.
pub(super) fn find_room(
    state: &mut State,
    id: ModuleId,
    scope: &WakeScope,
    lifted: &[HostId],
    turn: &mut Turn,
) -> Stored<()> {
    scaling::watch_scale(state, id);
    let is_service = state.is_service(id);
    if !is_service && lifted.is_empty() && has_only_gone_on(state, id, scope) {
        return Ok(());
    }
    let hosts = match () {
        () if is_service || scope.anywhere && growth::waits_for_room(state, id) => state.hosts().ids(),
        () => hosts_in(state, scope),
    };
    let needs_room = if is_service {
        services::keep_replicas(state, id, turn)?
    } else {
        start_declared(state, id, &hosts, turn)?;
        grow(state, id, &hosts, turn)?;
        true
    };
    if turn.gave_way {
        state.set_saturated(id, false);
    } else if growth::waits_for_room(state, id) {
        let wants = if needs_room { growth::wants(state, id, &hosts)? } else { Wants::default() };
        wait_for_room(state, id, wants, lifted, turn)?;
        let has_seen_all = scope.anywhere || state.waiters().is_saturated(id);
        state.set_saturated(id, has_seen_all && growth::stays_saturated(state, id));
    } else {
        state.stop_waiting(id);
    }
    Ok(())
}

/// Whether all that has happened to a saturated module is that some of its slots took their next tasks.
fn has_only_gone_on(state: &State, id: ModuleId, scope: &WakeScope) -> bool {
    let is_busy = |slot: &SlotId| state.slots().get(slot).is_some_and(|slot| !slot.live.queue.is_empty());
    let is_unchanged = !scope.anywhere && scope.hosts.is_empty() && scope.slots.iter().all(is_busy);
    is_unchanged && state.has_ready(id) && state.waiters().is_saturated(id) && state.waiters().holds(id) == 0
}

/// The hosts that a scope names, itself or through its slots.
pub(super) fn hosts_in(state: &State, scope: &WakeScope) -> Vec<HostId> {
    let of_slots = scope.slots.iter().filter_map(|slot| state.slots().get(slot)).map(|slot| slot.host);
    let hosts = scope.hosts.iter().copied().chain(of_slots).filter(|host| state.hosts().contains_key(host));
    hosts.collect::<BTreeSet<_>>().into_iter().collect()
}

fn may_start_slot(state: &State, id: ModuleId, turn: &mut Turn) -> bool {
    feasibility::quota_gate(state, id, 1).is_ok() && !turn.gives_way(state, id)
}

fn start_declared(state: &mut State, id: ModuleId, hosts: &[HostId], turn: &mut Turn) -> Stored<()> {
    if state.module(id).live.demand.unplaced.is_empty() {
        return Ok(());
    }
    for slot in growth::unplaced_slots(state, id, hosts) {
        if !declared_slots::awaits_start(state, slot) {
            state.set_unplaced(slot, false);
        } else if may_start_slot(state, id, turn) {
            claim_and_start(state, slot)?;
        }
    }
    Ok(())
}

/// Starts elastic slots for tasks that no slot, running or starting, will take soon.
pub(crate) fn grow(state: &mut State, id: ModuleId, hosts: &[HostId], turn: &mut Turn) -> Stored<()> {
    if !state.is_elastic(id) || !growth::lacks_slots(state, id) {
        return Ok(());
    }
    if state.module(id).live.demand.resources.is_empty() {
        grow_evenly(state, id, hosts, turn)?;
    } else if hosts.len() <= FEW_HOSTS {
        while grow_among(state, id, hosts, turn)? {}
    } else {
        start_while(state, id, turn, growth::lacks_slots, growth::needs_slot)?;
    }
    let is_spread = state.module(id).live.spec.needs.spread.is_some();
    if is_spread && state.has_ready(id) && growth::lacks_slots(state, id) && !turn.gave_way {
        idle_slots::useless_slots(state, id)?.into_iter().for_each(|slot| slots::stop_slot(state, slot));
    }
    Ok(())
}

fn grow_among(state: &mut State, id: ModuleId, hosts: &[HostId], turn: &mut Turn) -> Stored<bool> {
    let needy = growth::hosts_to_grow_on(state, id, hosts)?;
    Ok(!needy.is_empty() && may_start_slot(state, id, turn) && start_on_best(state, id, &needy)?.is_some())
}

/// Slots that claim nothing have no best host, so they go round the hosts.
fn grow_evenly(state: &mut State, id: ModuleId, hosts: &[HostId], turn: &mut Turn) -> Stored<()> {
    let mut hosts = hosts.to_vec();
    hosts.sort_by_key(|host| state.slots_on_host(id, *host).iter().filter(|slot| !state.is_spare(**slot)).count());
    while !hosts.is_empty() {
        for host in std::mem::take(&mut hosts) {
            if growth::lacks_slots(state, id) && grow_among(state, id, &[host], turn)? {
                hosts.push(host);
            }
        }
    }
    Ok(())
}

/// Starts slots on the best hosts of all that `is_wanted` allows, while the module `lacks` some and they fit.
pub(super) fn start_while(
    state: &mut State,
    id: ModuleId,
    turn: &mut Turn,
    lacks: impl Fn(&State, ModuleId) -> bool,
    is_wanted: impl Fn(&State, ModuleId, HostId) -> Stored<bool>,
) -> Stored<()> {
    let (shape, mut passed_over) = (state.shape(id).clone(), Vec::new());
    while lacks(state, id)
        && let Some(host) = state.best_host(&shape)
        && may_start_slot(state, id, turn)
    {
        if !is_wanted(state, id, host)? || start_on_best(state, id, &[host])?.is_none() {
            state.pass_over_host(host);
            passed_over.push(host);
        }
    }
    passed_over.into_iter().for_each(|host| state.open_host(host));
    Ok(())
}

pub(super) fn wait_for_room(
    state: &mut State,
    id: ModuleId,
    mut wants: Wants,
    lifted: &[HostId],
    turn: &mut Turn,
) -> Stored<()> {
    state.start_waiting(id);
    let lacks_quota = wants.slots > 0 && feasibility::quota_gate(state, id, 1).is_err();
    let mut in_the_way = idle_slots::slots_in_the_way_of_checks(state, id);
    if lacks_quota {
        in_the_way.extend(state.lasting_slots_of_project(id));
    }
    idle_slots::lingering_among(state, &in_the_way)
        .into_iter()
        .for_each(|module| idle_apps::put_to_sleep(state, module));
    while let Some(host) = preemption::surplus_hold(state, id, &wants)? {
        state.release_holds(id, host);
    }
    let evictable = if wants.slots > 0 { quota_preemption::evictable_quota(state, id) } else { None };
    let within_quota = evictable.map_or(0, |quota| quota.most_slots(state));
    // Where it fits, something other than room is in its way. Eviction helps there only if that is quota.
    let evicts_for_quota = lacks_quota && within_quota > 0;
    let fits = |(host, _): &mut (HostId, u64)| {
        !evicts_for_quota && state.cell().fits(preemption::next_shape(state, id, *host), *host)
    };
    let unused = wants.on_hosts.extract_if(.., fits).filter(|(host, _)| lifted.contains(host));
    turn.declined.extend(unused.map(|(host, _)| (id, host)));
    wants.on_hosts.retain(|(host, _)| !turn.declined.contains(&(id, *host)));
    preempt(state, id, &wants, lifted, within_quota, turn)?;
    if state.waiters().holds(id) < wants.slots {
        turn.denied.extend(wants.on_hosts.iter().map(|(host, _)| *host));
    }
    if !lacks_quota {
        wants.on_hosts.sort_by_key(|(host, _)| !lifted.contains(host));
        wants.on_hosts.iter().try_for_each(|(host, _)| clear_host(state, id, *host, lifted.contains(host)))?;
    }
    keep_quota(state, id, lacks_quota);
    Ok(())
}

pub(super) fn keep_quota(state: &mut State, id: ModuleId, lacks_quota: bool) {
    // Without its quota, the room would clear for a module that may no longer use it.
    let deserves = lacks_quota && state.is_starving(id) || state.waiters().holds(id) > 0;
    state.keep_quota_for(
        id,
        deserves && state.quotas().contains_key(state.project_of(id)) && feasibility::would_fit_quota(state, id),
    );
}

/// Evicts lower or idle work for as many slots as the module wants, and holds their room. Room comes first, so that
/// no work is evicted for the quota of a slot that would fit nowhere.
pub(super) fn preempt(
    state: &mut State,
    id: ModuleId,
    wants: &Wants,
    lifted: &[HostId],
    within_quota: u64,
    turn: &mut Turn,
) -> Stored<()> {
    if !state.cell().outranks_any(state.shape(id)) {
        return Ok(());
    }
    let is_open = |(host, _): &(HostId, u64)| {
        !gangs::is_held_for_earlier_gang(state, id, *host) && preemption::could_evict_enough(state, id, *host)
    };
    let on_hosts = wants.on_hosts.iter().copied().filter(is_open).collect();
    let wants = Wants { slots: wants.slots, on_hosts };
    let spared = preemption::spared_from(state, id, &wants, lifted)?;
    turn.spared.extend(preemption::about_to_work(state, id, &spared));
    let mut spared_for_quota = BTreeSet::new();
    if within_quota > 0 {
        spared_for_quota = &spared | &preemption::slots_of_other_projects(state, id, &wants);
    }
    while !wants.on_hosts.is_empty()
        && let Some(Preemption { choices, lacks_quota }) =
            preemption::next_preemption(state, id, &wants, lifted, within_quota)
    {
        // A victim of its own project gives both room and quota, so others are tried only after those.
        let tries = lacks_quota.then_some(&spared_for_quota).into_iter().chain([&spared]);
        let Some(victims) = tries
            .flat_map(|spared| choices.iter().map(move |choice| (choice, spared)))
            .find_map(|((shape, hosts), spared)| state.hold_room_by_eviction(id, shape, hosts.clone(), spared))
        else {
            break;
        };
        evict_for(state, id, victims)?;
    }
    let held = state.waiters().holds(id);
    if held > 0
        && feasibility::quota_gate(state, id, held).is_err()
        && let Some(quota) = quota_preemption::evictable_quota(state, id)
    {
        evict_for(state, id, quota.victims(state, held))?;
    }
    Ok(())
}

fn evict_for(state: &mut State, id: ModuleId, victims: Vec<SlotId>) -> Stored<()> {
    let reason = preemption::reason(state, id);
    victims.into_iter().try_for_each(|victim| evict(state, victim, &reason))
}

fn clear_host(state: &mut State, id: ModuleId, host: HostId, was_held: bool) -> Stored<()> {
    let Some(Clearing { dismissed, holds }) = preemption::clearing(state, id, host, was_held)? else { return Ok(()) };
    dismissed.into_iter().for_each(|module| idle_apps::put_to_sleep(state, module));
    if holds {
        let shape = preemption::next_shape(state, id, host).clone();
        state.hold_room(id, host, &shape);
    }
    Ok(())
}

/// Starts a slot on the best of these hosts, and says which.
fn start_on_best(state: &mut State, module: ModuleId, hosts: &[HostId]) -> Stored<Option<HostId>> {
    let Some(host) = state.best_host_among(module, hosts) else { return Ok(None) };
    let slot = spare_slot(state, module, host)?;
    if !claim_and_start(state, slot)? {
        return Ok(None);
    }
    if policy::dispatch::starts_with_tasks(state, module) {
        dispatch::hand_over(state, slot, policy::dispatch::for_idle_slot(state, slot)?)?;
        dispatch::prefetch(state, slot)?;
        state.keep_tasks_ahead(module, state.now() + TIME_SLICE);
    }
    Ok(Some(host))
}

/// The record for a new elastic slot on the host.
pub(super) fn spare_slot(state: &mut State, module: ModuleId, host: HostId) -> Stored<SlotId> {
    let spare = state.slots_on_host(module, host).iter().copied().find(|slot| is_reusable(state, *slot));
    let slot = spare.unwrap_or_else(|| state.add_slot(module, host, true, None));
    // Its next life may have another device.
    quarantine::clear_domain(state, module, FailureDomain::Slot(slot)).map(|_| slot)
}

fn is_reusable(state: &State, id: SlotId) -> bool {
    state.is_spare(id) && !state.is_resting(id)
}

/// Says whether the slot fits its host.
fn claim_and_start(state: &mut State, id: SlotId) -> Stored<bool> {
    if !state.book_claim(id) {
        return Ok(false);
    }
    slots::start_slot(state, id).map(|()| true)
}

/// Stops the slot and its task now, at no cost to the task.
pub(crate) fn evict(state: &mut State, id: SlotId, why: &str) -> Stored<()> {
    let slot = state.slot(id);
    let (module, host) = (state.module(slot.module), &state.host(slot.host).name);
    let (app, text) = (module.app, format!("slot {id} of module {} on {host} is {why}", module.live.spec.name));
    // Last first: a slot whose running task is stopped would start the next before it heard of that one.
    let tasks: Vec<_> = slot.live.queue.iter().rev().filter_map(|held| state.task_behind(*held).cloned()).collect();
    if slot.live.holding == Holding::All {
        state.mark_evicted(id);
        state.log(Some(app), "preemption", "warn", text)?;
    }
    tasks.into_iter().try_for_each(|task| results::stop_task(state, task, Cause::Preempted))?;
    slots::stop_slot(state, id);
    Ok(())
}
