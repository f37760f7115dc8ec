//! What hosts and slots have been measured to use.

use super::{MILLISECOND, Micros, SECOND, State, StateChange, claim_of, slot_of};
use scalebox_model::*;
use std::collections::BTreeSet;

/// Longer than the usual pause between two scrapes of the metrics.
const WATCHING_TIME: Micros = 90 * SECOND;
/// Several times the pause between an agent's unasked reports.
const GLIMPSE_LIFE: Micros = 30 * SECOND;

impl State {
    pub fn measured(&self) -> &BTreeSet<ModuleId> {
        &self.allocations.measured
    }

    pub fn reports_usage(&self) -> bool {
        self.allocations.reports_usage
    }

    pub fn usage_watched_until(&self) -> Micros {
        self.allocations.usage_watched_until
    }

    pub fn watch_usage(&mut self) {
        self.allocations.usage_watched_until = self.now + WATCHING_TIME;
    }

    pub fn set_glimpse(&mut self, host: HostId, whole: Usage) {
        self.fleet.hosts.live(&host).glimpse = Some((whole, self.now));
    }

    /// What the host has lately been seen to use, while it has tasks.
    pub fn glimpse(&self, id: HostId) -> Resources {
        let host = &self.host(id).live;
        let is_busy = host.slots.iter().any(|slot| self.slot(*slot).live.has_attempts());
        let fresh = host.glimpse.filter(|(_, time)| is_busy && self.now < time + GLIMPSE_LIFE);
        fresh.map(|(usage, _)| usage.resources()).unwrap_or_default()
    }

    pub fn raise_peak(&mut self, module: ModuleId, usage: Usage) {
        let peak = self.catalog.modules[&module].peak;
        if peak.max(usage) != peak {
            self.catalog.modules.edit(&module).peak = peak.max(usage);
        }
    }

    /// Says whether that is news. What is no longer measured may grow unseen, so it is booked in full again.
    pub fn set_reports_usage(&mut self, reports: bool) -> bool {
        if reports == std::mem::replace(&mut self.allocations.reports_usage, reports) {
            return false;
        }
        for host in self.fleet.hosts.ids() {
            self.fleet.hosts.live(&host).usage = None;
            for slot in Vec::from_iter(self.claimants(host).filter(|_| !reports)) {
                self.rebook(slot);
            }
        }
        true
    }

    /// Gives the best-effort slots that must end so that other work has its memory.
    pub fn record_usage(&mut self, host: HostId, whole: Usage, slots: Vec<(RunnerId, Usage)>) -> Vec<SlotId> {
        let last = self.fleet.hosts.live(&host).usage.replace((whole, self.now)).map_or(self.now, |(_, time)| time);
        let gains = self.allocations.cell.gains();
        for (runner, usage) in slots {
            let Some(id) = self.slot_of_runner(host, runner) else { continue };
            let elapsed = self.now - last.max(self.fleet.slots[&id].live.started);
            self.allocations.cell.record_usage(claim_of(id), &usage.resources(), elapsed / MILLISECOND);
            self.raise_peak(self.fleet.slots[&id].module, usage);
        }
        if self.allocations.cell.gains() != gains {
            self.note(StateChange::RoomFreed { host, by: None });
        }
        self.allocations.cell.relieve_memory(host).into_iter().filter_map(slot_of).collect()
    }
}
