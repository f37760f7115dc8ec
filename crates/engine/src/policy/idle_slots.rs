//! Which idle slots give way: those that keep claims from a waiter for nothing, and those past a host's bound.

use crate::feasibility;
use crate::state::{State, Stored};
use scalebox_model::*;
use std::collections::BTreeSet;

/// A host keeps this many slots warm, and more for each of its CPUs. Each is a process and a few open files.
const WARM_SLOTS: u64 = 64;
const WARM_SLOTS_PER_CPU: u64 = 2;

/// The slots that should stop before the host gets one more, the longest idle first.
pub(crate) fn surplus_warm_slots(state: &State, host: HostId) -> Vec<SlotId> {
    let host = &state.host(host).live;
    let most = (WARM_SLOTS + WARM_SLOTS_PER_CPU * host.capacity.get(CPU).map_or(0, |cpus| cpus.rounded_up())) as usize;
    if host.idle_slots.len() <= most {
        return Vec::new();
    }
    let is_warm = |id: &SlotId| state.slot(*id).elastic || state.lingers(state.slot(*id).module);
    let mut warm: Vec<_> = host.idle_slots.iter().map(|(_, slot)| *slot).filter(is_warm).collect();
    warm.truncate(warm.len().saturating_sub(most));
    warm.retain(|slot| !state.must_stay_up(*slot));
    warm
}

/// The modules of these slots that are up only in case more work comes, and have their claims meanwhile.
pub(crate) fn lingering_among(state: &State, slots: &[SlotId]) -> BTreeSet<ModuleId> {
    let lasting = slots.iter().filter(|slot| !state.lends_cpu(**slot) && state.claims_resources(**slot));
    lasting.map(|slot| state.slot(*slot).module).filter(|module| state.lingers(*module)).collect()
}

/// The slots in the way of a module whose `check.sh` has said no. It asks for no room meanwhile, but its warm slot
/// needs its CPU to ask again.
pub(crate) fn slots_in_the_way_of_checks(state: &State, id: ModuleId) -> Vec<SlotId> {
    let checking = state.app(state.module(id).app).live.checking.iter().map(|slot| state.candidate(*slot));
    let roomless =
        checking.filter(|candidate| candidate.module == id && feasibility::room_gate(state, *candidate).is_err());
    roomless.flat_map(|candidate| state.claimants(candidate.host)).collect()
}

/// Idle slots that can take none of the waiting tasks. Under `spread`, each would keep a new one out of its zone.
pub(crate) fn useless_slots(state: &State, id: ModuleId) -> Stored<Vec<SlotId>> {
    let mut useless = Vec::new();
    for &(.., slot) in &state.module(id).live.slots.idle {
        let candidate = state.candidate(slot);
        // A new slot would learn of a gate on the host only by starting, and would take over a quarantine.
        let is_held = state.slot(slot).live.gate.is_some() || feasibility::health_gate(state, candidate).is_err();
        if (!is_held || state.host(candidate.host).drained) && !feasibility::has_admissible_task(state, candidate)? {
            useless.push(slot);
        }
    }
    Ok(useless)
}
