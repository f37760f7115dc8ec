//! Which of a service's replicas count, and which should stop.

use super::preemption;
use crate::feasibility;
use crate::state::{Candidate, Lane, Membership, Micros, Phase, State, Stored};
use scalebox_model::*;

/// A service's slots by what they count for.
#[derive(Default)]
pub(crate) struct Replicas {
    pub up: Vec<SlotId>,
    pub starting: Vec<SlotId>,
    /// They have crashed, and wait out their pause.
    pub resting: Vec<SlotId>,
    /// Up, but outdated, or on a host that is drained or near its end.
    pub old: Vec<SlotId>,
    /// The same, but never up: they serve no one.
    old_starting: Vec<SlotId>,
    pub stopping: usize,
}

impl Replicas {
    pub fn count(&self) -> usize {
        self.up.len() + self.starting.len() + self.resting.len()
    }
}

/// Whether a service should be running.
pub(crate) fn has_service(state: &State) -> bool {
    state.measured().iter().any(|id| wanted_replicas(state, *id) > 0)
}

pub(crate) fn wanted_replicas(state: &State, id: ModuleId) -> usize {
    let module = state.module(id);
    let status = state.app(module.app).status;
    let service = module.live.spec.service.as_ref().filter(|_| !status.has_ended() && status != AppStatus::Initial);
    service.map_or(0, |service| service.replicas as usize)
}

pub(crate) fn replicas_lacking(state: &State, id: ModuleId) -> usize {
    wanted_replicas(state, id).saturating_sub(replicas(state, id).count())
}

pub(crate) fn replicas(state: &State, id: ModuleId) -> Replicas {
    let mut replicas = Replicas::default();
    for id in state.module(id).live.slots.by_index.values() {
        let slot = state.slot(*id);
        let is_ending = || feasibility::closing_time(state, slot.module, slot.host).is_some_and(|at| at < state.now());
        let is_old =
            || state.host(slot.host).drained || is_ending() || slot.claim.as_ref().is_some_and(|claim| claim.outdated);
        match slot.phase {
            Phase::Down if state.is_spare(*id) && state.is_resting(*id) => replicas.resting.push(*id),
            Phase::Down => {}
            Phase::Stopping => replicas.stopping += 1,
            Phase::Starting if is_old() => replicas.old_starting.push(*id),
            Phase::Starting => replicas.starting.push(*id),
            Phase::On if is_old() => replicas.old.push(*id),
            Phase::On => replicas.up.push(*id),
        }
    }
    replicas
}

/// When the next replica gets old because its host nears its end.
pub(crate) fn next_replacement(state: &State, id: ModuleId) -> Option<Micros> {
    let hosts = state.module(id).live.slots.running.iter().map(|slot| state.slot(*slot).host);
    let closings = hosts.filter_map(|host| feasibility::closing_time(state, id, host));
    closings.filter(|time| *time >= state.now()).min().map(|time| time + 1)
}

/// The replicas that should stop: those past the wanted number, and old ones that new ones have replaced.
pub(crate) fn surplus_replicas(state: &State, id: ModuleId) -> Vec<SlotId> {
    let (wanted, replicas) = (wanted_replicas(state, id), replicas(state, id));
    let surplus = replicas.up.iter().chain(&replicas.starting).skip(wanted);
    let replaced = replicas.old.iter().take((replicas.up.len() + replicas.old.len()).saturating_sub(wanted));
    surplus.chain(replaced).chain(&replicas.old_starting).copied().collect()
}

/// How many replicas the present hosts could hold if they ran nothing else.
pub(crate) fn most_replicas(state: &State, id: ModuleId) -> u64 {
    let present = state.hosts().iter().filter(|(_, host)| host.membership == Membership::Joined);
    state.cell().most_copies(state.shape(id), present.map(|(host, _)| *host))
}

pub(crate) fn takes_replica(state: &State, module: ModuleId, host: HostId) -> Stored<bool> {
    Ok(feasibility::gate_before_room(state, Candidate { module, host, slot: None }, &Lane::default())?.is_ok())
}

/// An old replica whose end lets a new one start, or that must leave its host anyway. One whose replacement fits
/// nowhere even then goes on serving.
pub(crate) fn old_replica_in_the_way(state: &State, id: ModuleId, old: &[SlotId]) -> Stored<Option<SlotId>> {
    for slot in old {
        let host = state.slot(*slot).host;
        if state.host(host).drained
            || takes_replica(state, id, host)? && preemption::fits_without(state, id, host, &[*slot])
        {
            return Ok(Some(*slot));
        }
    }
    Ok(None)
}
