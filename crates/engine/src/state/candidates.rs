//! Where a module's tasks might run.

use super::{State, Target};
use scalebox_model::*;

/// Where a task might run: a slot, or for an elastic module a slot that a host could be given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub module: ModuleId,
    pub host: HostId,
    pub slot: Option<SlotId>,
}

impl State {
    pub fn candidate(&self, id: SlotId) -> Candidate {
        let slot = self.slot(id);
        Candidate { module: slot.module, host: slot.host, slot: Some(id) }
    }

    /// Every candidate of the module.
    pub fn candidates(&self, module: ModuleId) -> impl Iterator<Item = Candidate> {
        let slots = self.module(module).live.slots.by_index.values().map(|slot| self.candidate(*slot));
        let hosts = self.fleet.hosts.keys().take(if self.is_elastic(module) { usize::MAX } else { 0 });
        let hosts = hosts.filter(move |host| self.may_host(module, **host));
        slots
            .filter(|candidate| candidate.slot.is_some_and(|slot| !self.is_spare(slot)))
            .chain(hosts.map(move |host| Candidate { module, host: *host, slot: None }))
    }

    /// The hosts on which the module has slots, or for an elastic module may have them.
    pub fn hosts_of(&self, module: ModuleId) -> Vec<HostId> {
        self.fleet.hosts.keys().copied().filter(|host| self.runs_on(module, *host)).collect()
    }

    pub fn runs_on(&self, id: ModuleId, host: HostId) -> bool {
        let module = &self.module(id).live;
        module.slots.by_host.contains_key(&host) || self.is_elastic(id) && self.may_host(id, host)
    }

    /// Whether tasks with this target belong in the candidate at all. The rules say when they may start there.
    pub fn suits(&self, candidate: Candidate, target: &Target) -> bool {
        let slot = candidate.slot.map(|slot| self.slot(slot));
        match target {
            Target::Any | Target::AwayFromHost(_) | Target::AwayFromSlot(_) => true,
            Target::Host(name) => {
                let prefix = slot.and_then(|slot| slot.group_prefix.as_ref());
                *name == self.host(candidate.host).name || prefix.is_some_and(|prefix| name.starts_with(prefix))
            }
            Target::Slot(index) => slot.is_some_and(|slot| slot.index == *index),
        }
    }

    /// A host that has not joined yet counts if the module would get a slot on it.
    pub fn may_have_slot_on(&self, id: ModuleId, name: &str) -> bool {
        let module = self.module(id);
        let spec = &module.live.spec;
        match self.host_named(&spec.cluster, name) {
            Some(host) => self.runs_on(id, host) || spec.slots.rules.is_empty() && self.may_host_bound_task(id, host),
            None => {
                spec.slots.rules.is_empty()
                    || module.live.patterns.hosts.iter().any(|pattern| pattern.matches(name))
                    || self.app(module.app).live.spec.slot_group.contains_key(&spec.name)
            }
        }
    }
}
