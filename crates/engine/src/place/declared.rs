//! Slots whose host is given, by the app file or by autoscaling. They start once their request fits there.

use super::room::Wants;
use crate::schedule::{Seat, Woken};
use crate::{Engine, Stored, TaskState};
use scalebox_model::*;
use std::collections::BTreeMap;

impl Engine {
    /// A slot that claims nothing starts at once. Any other takes its turn with those that want the same resources.
    pub(crate) fn offer_start(&mut self, id: SlotId) -> Stored<()> {
        let Seat { module, host, .. } = self.seat(id);
        if !(self.resources_for(id).is_empty() && self.claim_and_start(id)?) {
            self.modules.live(&module).demand.unplaced.insert(id);
            self.wake_on_host(module, host);
        }
        Ok(())
    }

    pub(super) fn start_declared(&mut self, id: ModuleId, woken: &Woken) -> Stored<Wants> {
        self.watch_scale(id);
        let module = &self.modules[&id].live;
        let is_scaled = module.spec.slots.autoscaling.is_some();
        if module.demand.unplaced.is_empty() && !is_scaled {
            return Ok(Wants::default());
        }
        let hosts =
            if woken.anywhere { module.slots.by_host.keys().copied().collect() } else { self.woken_hosts(woken) };
        let on_hosts = hosts.iter().flat_map(|host| self.slots_on_host(id, *host)).copied();
        let mut unplaced: Vec<_> = on_hosts.filter(|slot| module.demand.unplaced.contains(slot)).collect();
        // Under a quota, each host gets its first slot before any gets a second.
        unplaced.sort_by_key(|slot| self.slots[slot].seq);
        let mut lacking: BTreeMap<HostId, u64> = hosts.iter().map(|host| (*host, self.warm_slots(id, *host))).collect();
        for slot in unplaced {
            if !self.awaits_start(slot) {
                self.modules.live(&id).demand.unplaced.remove(&slot);
            } else if self.health_gate(self.seat(slot)).is_err() {
                // It could take no task, and would only push out a slot that can.
            } else if self.gives_way(id) || self.quota_gate(id, 1).is_err() || !self.claim_and_start(slot)? {
                *lacking.entry(self.slots[&slot].host).or_default() += 1;
            }
        }
        let module = &self.modules[&id];
        let slots = module.count(TaskState::Ready).saturating_sub(module.live.slots.starting.len() as u64);
        let has_task = |host: HostId| {
            slots > 0 && self.slots_on_host(id, host).iter().any(|slot| self.has_admissible_task(self.seat(*slot)))
        };
        Ok(Wants {
            waits: !module.live.demand.unplaced.is_empty() || is_scaled && self.has_ready(id),
            slots,
            on_hosts: lacking.into_iter().filter(|(host, count)| *count > 0 && has_task(*host)).collect(),
            is_saturated: false,
        })
    }
}
