//! Making room for a module that wants more than fits: by evicting, or by holding a host until it has cleared.

use super::growth::Wants;
use super::{growth, idle_slots, turns};
use crate::feasibility;
use crate::state::{Holding, Phase, State, Stored, claim_of};
use scalebox_model::*;
use scalebox_placement::Shape;
use std::collections::{BTreeMap, BTreeSet};

/// Where room for one more slot may be taken from lower or idle work.
pub(crate) struct Preemption {
    /// What is needed, and on which hosts. Those where room was held come first, so that no eviction is in vain, and
    /// then those with a warm slot that needs only its CPU.
    pub choices: Vec<(Shape, Vec<HostId>)>,
    /// The slot needs quota too, which only a victim of its own project gives.
    pub lacks_quota: bool,
}

/// How a host on which only passing work is in a waiter's way is cleared for it.
pub(crate) struct Clearing {
    /// Modules whose idle slots stop now.
    pub dismissed: BTreeSet<ModuleId>,
    /// Room is held, so that no further task overtakes the waiter.
    pub holds: bool,
}

/// A host on which the module holds room for more slots than it has work for.
pub(crate) fn surplus_hold(state: &State, id: ModuleId, wants: &Wants) -> Stored<Option<HostId>> {
    let Some(waiter) = state.waiters().get(id) else { return Ok(None) };
    for (&host, &held) in &waiter.holds {
        if held > growth::wanted_on(state, id, host)? {
            return Ok(Some(host));
        }
    }
    Ok(waiter.holds.last_key_value().map(|(host, _)| *host).filter(|_| state.waiters().holds(id) > wants.slots))
}

/// Eviction could free the quota for `within_quota` slots.
pub(crate) fn next_preemption(
    state: &State,
    id: ModuleId,
    wants: &Wants,
    lifted: &[HostId],
    within_quota: u64,
) -> Option<Preemption> {
    let held = state.waiters().holds(id);
    let lacks_quota = feasibility::quota_gate(state, id, held + 1).is_err();
    if held >= wants.slots || lacks_quota && held >= within_quota {
        return None;
    }
    let open = wants.on_hosts.iter().filter(|(host, most)| state.waiters().holds_on(id, *host) < *most);
    let mut by_order = BTreeMap::<_, Vec<_>>::new();
    for &(host, _) in open {
        let was_held = state.waiters().holds_on(id, host) == 0 && lifted.binary_search(&host).is_ok();
        by_order.entry((!was_held, !uses_warm_slot(state, id, host))).or_default().push(host);
    }
    let choices = by_order.into_values().map(|hosts| (next_shape(state, id, hosts[0]).clone(), hosts)).collect();
    Some(Preemption { choices, lacks_quota })
}

/// What the slots that are evicted for the module are told.
pub(crate) fn reason(state: &State, id: ModuleId) -> String {
    let module = state.module(id);
    let (name, priority) = (&module.live.spec.name, module.live.spec.needs.priority);
    format!("preempted for module {name} of app {}, with priority {priority}", module.app)
}

/// The busy slots of other projects on these hosts. Evicting them frees no quota for the module.
pub(crate) fn slots_of_other_projects(state: &State, id: ModuleId, wants: &Wants) -> BTreeSet<SlotId> {
    let is_foreign = |slot: &SlotId| {
        let slot = state.slot(*slot);
        slot.live.holding == Holding::All && state.project_of(slot.module) != state.project_of(id)
    };
    wants.on_hosts.iter().flat_map(|(host, _)| state.claimants(*host)).filter(is_foreign).collect()
}

/// Whether evicting all that the module outranks on the host would make room. It spares a search for victims.
pub(crate) fn could_evict_enough(state: &State, id: ModuleId, host: HostId) -> bool {
    let may_go = |slot: SlotId| {
        let slot = state.slot(slot);
        slot.live.holding == Holding::Warm
            || slot.phase == Phase::Stopping
            || state.class(id) < state.class(slot.module)
    };
    let gone = state
        .obstacles(id, host)
        .into_iter()
        .filter(|slot| may_go(*slot))
        .map(claim_of)
        .chain(state.hold_claims_on(host));
    state.cell().fits_without(next_shape(state, id, host), host, gone)
}

/// The slots on these hosts that the module may not evict, whatever their priority. `lifted` are the hosts on which
/// it has held room until now.
pub(crate) fn spared_from(state: &State, id: ModuleId, wants: &Wants, lifted: &[HostId]) -> Stored<BTreeSet<SlotId>> {
    let mut spared = BTreeSet::new();
    for other in wants.on_hosts.iter().flat_map(|(host, _)| state.claimants(*host)) {
        let slot = state.slot(other);
        let is_spared = match slot.live.holding {
            holding if slot.module == id => holding != Holding::Warm || state.is_of_wanted_size(other),
            Holding::Warm => !lifted.contains(&slot.host) && turns::keeps_turn(state, other, id)?,
            _ => state.must_not_evict(other),
        };
        if is_spared {
            spared.insert(other);
        }
    }
    Ok(spared)
}

/// Those of the spared slots that are other modules', and are spared only because they are about to take a task.
pub(crate) fn about_to_work(state: &State, id: ModuleId, spared: &BTreeSet<SlotId>) -> impl Iterator<Item = SlotId> {
    spared
        .iter()
        .copied()
        .filter(move |it| state.slot(*it).module != id && state.slot(*it).live.holding == Holding::Warm)
}

/// None if more than passing work is in the module's way on the host.
pub(crate) fn clearing(state: &State, id: ModuleId, host: HostId, was_held: bool) -> Stored<Option<Clearing>> {
    let passing = passing_slots(state, id, host);
    if passing.is_empty() || !fits_without(state, id, host, &passing) {
        return Ok(None);
    }
    let mut clearing = Clearing { dismissed: idle_slots::lingering_among(state, &passing), holds: false };
    // With two holds on a host, neither might ever fit.
    if state.waiters().holds(id) == 0 && state.holders_of(host).next().is_none() {
        let mut yielding = Vec::new();
        for slot in passing {
            if turns::must_yield(state, slot, id)? {
                yielding.push(slot);
            }
        }
        clearing.holds = was_held || fits_without(state, id, host, &yielding);
    }
    Ok(Some(clearing))
}

pub(crate) fn fits_without(state: &State, id: ModuleId, host: HostId, gone: &[SlotId]) -> bool {
    state.cell().fits_without(next_shape(state, id, host), host, gone.iter().copied().map(claim_of))
}

/// What the module's next busy slot on the host needs: a warm one only its CPU.
pub(crate) fn next_shape(state: &State, id: ModuleId, host: HostId) -> &Shape {
    if uses_warm_slot(state, id, host) { state.cpu_shape(id) } else { state.shape(id) }
}

fn uses_warm_slot(state: &State, id: ModuleId, host: HostId) -> bool {
    warm_slots(state, id, host) > state.waiters().holds_on(id, host)
}

/// Those that lack only their CPU to take a task.
pub(super) fn warm_slots(state: &State, id: ModuleId, host: HostId) -> u64 {
    let is_own_host = state.holders_of(host).all(|holder| holder == id);
    let is_warm = |id: &&SlotId| {
        let slot = state.slot(**id);
        let may_run = || {
            (slot.live.gate.is_none() || slot.live.may_check)
                && feasibility::health_gate(state, state.candidate(**id)).is_ok()
                && !feasibility::is_shunned(state, state.candidate(**id))
                && (is_own_host || feasibility::hold_gate(state, state.candidate(**id)).is_ok())
        };
        slot.live.holding == Holding::Warm && slot.phase == Phase::On && state.is_of_wanted_size(**id) && may_run()
    };
    state.slots_on_host(id, host).iter().filter(is_warm).count() as u64
}

pub(super) fn passing_slots(state: &State, id: ModuleId, host: HostId) -> Vec<SlotId> {
    state
        .obstacles(id, host)
        .into_iter()
        .filter(|slot| (state.slot(*slot).module != id || state.is_mixed(id)) && state.is_passing(*slot))
        .collect()
}
