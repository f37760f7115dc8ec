//! Whether a host is fit for new work. Every policy that chooses among hosts, or gives one up, asks here.

use super::{later_stages, pace, stages, time_left};
use crate::state::{Candidate, FailureDomain, Lane, Micros, SECOND, State, Verdict};
use scalebox_model::*;

/// How long a disk gate may be shut before its host counts as sick.
pub(crate) const SHUT_PATIENCE: Micros = 10 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HostHealth {
    Fit,
    Down(HostStatus),
    Drained,
    /// Too little of its time is left.
    Ending,
    /// This later stage would have to run there, and never could.
    Unsuited(ModuleId),
    /// This stage has failed there several times in a row, and waits for a result elsewhere.
    Suspected(ModuleId),
    /// This stage fails there and succeeds elsewhere.
    Quarantined(ModuleId),
    /// Like this one, each slot that a stage has there is in ERROR or behind a disk gate that stays shut.
    Shut(SlotId),
    /// This stage takes so long there that the other hosts would finish all that is left first.
    Slow(ModuleId),
}

impl HostHealth {
    /// Whether it is fit, or only out of reach for a moment.
    pub fn can_be_waited_for(self) -> bool {
        matches!(self, Self::Fit | Self::Down(HostStatus::Away))
    }
}

/// The host's health for the module's new tasks. A head answers for every stage of its vtasks.
pub(crate) fn host_health(state: &State, host: HostId, module: ModuleId) -> HostHealth {
    let status = state.host_status(host);
    if !matches!(status, HostStatus::Up | HostStatus::Away) {
        HostHealth::Down(status)
    } else if state.host(host).drained {
        HostHealth::Drained
    } else if time_left::time_gate(state, Candidate { module, host, slot: None }, &Lane::default()).is_err() {
        HostHealth::Ending
    } else if let Some(sick) = stages(state, module).find_map(|stage| sickness(state, host, stage, SHUT_PATIENCE)) {
        sick
    } else if let Some(stage) = later_stages::misfit(state, module, host) {
        HostHealth::Unsuited(stage)
    } else if let Some(slow) = pace::holding_verdict(state, host, module) {
        HostHealth::Slow(slow.module)
    } else if status == HostStatus::Away {
        HostHealth::Down(status)
    } else {
        HostHealth::Fit
    }
}

/// What is wrong with the host for this one stage, whatever its time left. A disk gate counts after `patience`.
pub(crate) fn sickness(state: &State, host: HostId, stage: ModuleId, patience: Micros) -> Option<HostHealth> {
    match state.health(stage, FailureDomain::Host(host)).map(|health| health.verdict) {
        Some(Verdict::Quarantined { .. }) => Some(HostHealth::Quarantined(stage)),
        Some(Verdict::Suspected) => Some(HostHealth::Suspected(stage)),
        _ => shut_slot(state, host, stage, patience).map(HostHealth::Shut),
    }
}

pub(crate) fn shut_slot(state: &State, host: HostId, stage: ModuleId, patience: Micros) -> Option<SlotId> {
    let is_shut = |id: SlotId| {
        let slot = state.slot(id);
        slot.error.is_some() || slot.live.shut_since.is_some_and(|since| since + patience <= state.now())
    };
    let mut slots = state.slots_on_host(stage, host).iter().copied().filter(|slot| !state.is_spare(*slot));
    let first = slots.next().filter(|slot| is_shut(*slot))?;
    slots.all(is_shut).then_some(first)
}
