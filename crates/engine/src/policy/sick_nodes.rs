//! Which batch jobs hold a node that takes no work, and for how long the next jobs keep away from it.

use super::nodes;
use crate::feasibility::{self, HostHealth};
use crate::state::{Candidate, Micros, SECOND, State, back_off};
use scalebox_model::*;
use std::collections::BTreeSet;

/// A gate has a tenth of the job's time to open, within these bounds.
const GATE_PATIENCE: (Micros, Micros) = (2 * SECOND, 60 * SECOND);
const FIRST_EXCLUSION: Micros = 60 * SECOND;
pub(crate) const LONGEST_EXCLUSION: Micros = 24 * 3_600 * SECOND;
/// For a node that may be as good as any other, since the app itself may be at fault.
const LONGEST_DOUBTFUL_EXCLUSION: Micros = 600 * SECOND;

pub(crate) struct Sickness {
    pub reason: String,
    /// How long it must last before the node is given back.
    pub patience: Micros,
    /// A person, or work that goes well elsewhere, shows that the node is to blame.
    pub is_proven: bool,
}

/// Why the host takes none of the work that waits for it. One that runs anything is left to do that.
pub(crate) fn sickness(state: &State, host: HostId) -> Option<Sickness> {
    let slots = &state.host(host).live.slots;
    if state.host_status(host) != HostStatus::Up || slots.iter().any(|slot| nodes::is_at_work(state, *slot)) {
        return None;
    }
    if state.host(host).drained {
        let sickness = Sickness { reason: "it is drained".into(), patience: SECOND, is_proven: true };
        return (!nodes::holds_data(state, host)).then_some(sickness);
    }
    let mut found = None;
    for module in slots.iter().map(|slot| state.slot(*slot).module).collect::<BTreeSet<_>>() {
        let candidate = Candidate { module, host, slot: None };
        let Some(sickness) = sickness_for(state, candidate) else { continue };
        // Tasks that are stuck on the node can go on only once it has gone.
        if state.lanes_bound_to(candidate).next().is_some() {
            return Some(sickness);
        }
        found = found.or(Some(sickness));
    }
    if nodes::holds_data(state, host) { None } else { found }
}

fn sickness_for(state: &State, candidate @ Candidate { module, host, .. }: Candidate) -> Option<Sickness> {
    if feasibility::module_gate(state, module).is_err() || state.app(state.module(module).app).live.open_tasks == 0 {
        return None;
    }
    let name = &state.module(module).live.spec.name;
    let wait = match feasibility::sickness(state, host, module, 0) {
        Some(HostHealth::Quarantined(_)) => {
            let reason = format!("it is quarantined for module {name}");
            return Some(Sickness { reason, patience: 0, is_proven: true });
        }
        Some(HostHealth::Shut(slot)) => {
            let slot = state.slot(slot);
            slot.error.clone().map(|reason| Wait::SlotError { reason }).or_else(|| slot.live.gate.clone())?
        }
        _ => refusal_of_check(state, candidate)?,
    };
    let length = state.host(host).live.lifetime.map_or(Micros::MAX, |lifetime| lifetime.length);
    let works_elsewhere = |slot: &SlotId| {
        let slot = state.slot(*slot);
        slot.host != host && slot.live.stats.tasks_done > 0 && !slot.live.last_failed && slot.live.gate.is_none()
    };
    let slots = state.slots_on_host(module, host);
    let may_open = slots.iter().any(|slot| state.slot(*slot).error.is_none() || state.recovers_by_itself(*slot));
    Some(Sickness {
        reason: format!("its gate stays shut for module {name}: {wait}"),
        patience: if may_open { (length / 10).clamp(GATE_PATIENCE.0, GATE_PATIENCE.1) } else { GATE_PATIENCE.0 },
        is_proven: state.module(module).live.slots.running.iter().any(works_elsewhere),
    })
}

/// A `check.sh` that says no need not mean a sick host, but the node is wasted all the same. Its last answer stands
/// only while tasks wait for it.
fn refusal_of_check(state: &State, candidate: Candidate) -> Option<Wait> {
    let slots = state.slots_on_host(candidate.module, candidate.host).iter();
    let mut gates = slots.filter_map(|slot| state.slot(*slot).live.gate.as_ref());
    gates.find(|wait| matches!(wait, Wait::Check { .. }) && !state.lanes_for(candidate).is_empty()).cloned()
}

/// Four times as long each time. It starts no shorter than a wait in the queue, or it would end before the next job got
/// a node.
pub(crate) fn exclusion_time(state: &State, cluster: &String, times_before: u32, is_proven: bool) -> Micros {
    let first = FIRST_EXCLUSION.max(state.pools()[cluster].longest_queue_wait());
    let longest = if is_proven { LONGEST_EXCLUSION } else { LONGEST_DOUBTFUL_EXCLUSION };
    back_off(first, times_before.saturating_mul(2), longest.max(first))
}
