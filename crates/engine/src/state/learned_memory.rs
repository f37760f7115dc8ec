//! Memory that nobody has declared. A module claims what its tasks have been seen to use, as far as it could get that.

use super::{Class, Holding, Membership, Size, State, StateChange, Target, claim_of};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// A claim is this far above what has been seen.
const MARGIN_PERCENT: u64 = 5;

/// What a module's tasks have used. Less than [`LEAST_LEARNED_MEMORY`] counts as nothing.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SeenMemory {
    /// What its next task is expected to use.
    pub expected: Amount,
    /// The most since `expected` could last have fallen, and how many tasks have succeeded since.
    pub recent: Amount,
    pub successes: u64,
    /// The most in this app, and what is on record for the next one.
    pub most: Amount,
    pub remembered: Amount,
}

/// What a module's learned claim has been fitted to.
#[derive(Default)]
pub(crate) struct ClaimBounds {
    /// It changes with any host or quota.
    epoch: u64,
    /// Hosts to which tasks have been bound, and which had too little for the claim.
    small_hosts: BTreeSet<HostId>,
}

/// A host's last report of its memory.
#[derive(PartialEq)]
pub(crate) struct MemoryReading {
    pub memory: HostMemory,
    /// What the tasks of each class that declare their memory claimed at that moment. A task that has started since is
    /// not in the report, so its end would add nothing to the room.
    pub declared: BTreeMap<Class, u64>,
}

pub(crate) fn memory_in(resources: &Resources) -> Amount {
    resources.get(MEMORY).copied().unwrap_or_default()
}

impl State {
    /// Whether the memory of a task with this request is learned.
    pub fn learns_memory(&self, id: ModuleId, request: &TaskRequest) -> bool {
        let spec = &self.module(id).live.spec;
        let is_declared = spec.needs.resources.contains_key(MEMORY) || request.resources().contains_key(MEMORY);
        let has_tasks_that_end = spec.service.is_none() && !spec.launch.is_builtin(Builtin::Cron);
        self.is_elastic(id) && !is_declared && has_tasks_that_end && !spec.needs.ignores_memory_pressure
    }

    pub fn is_learning(&self, id: SlotId) -> bool {
        let slot = self.slot(id);
        slot.elastic && slot.claim.as_ref().is_some_and(|claim| self.learns_memory(slot.module, &claim.request))
    }

    /// What a slot claims for a task with this request, if that is learned.
    pub fn learned_claim(&self, id: ModuleId, request: &TaskRequest) -> Option<Amount> {
        let size = self.sizes(id).and_then(|sizes| sizes.get(request));
        let size = size.or(Some(self.wanted_size(id)).filter(|size| size.request == *request));
        let claim = size.map_or_else(|| self.full_claim(id), |size| memory_in(&size.resources));
        (claim.0 > 0 && self.learns_memory(id, request)).then_some(claim)
    }

    pub fn claimed_memory(&self, id: SlotId) -> Amount {
        self.slot(id).claim.as_ref().map_or(Amount(0), |claim| memory_in(&claim.resources))
    }

    /// A change of `expected` takes effect with [`Self::shape_module`].
    pub fn set_seen_memory(&mut self, id: ModuleId, seen: SeenMemory) {
        if self.module(id).memory != seen {
            self.catalog.modules.edit(&id).memory = seen;
        }
    }

    pub fn set_host_memory(&mut self, host: HostId, memory: HostMemory) {
        let mut declared = BTreeMap::new();
        let others = self.host(host).live.busy_slots.iter().filter(|slot| !self.is_learning(**slot));
        for &slot in others.take_while(|_| memory.has_other_tasks) {
            *declared.entry(self.class(self.slot(slot).module)).or_default() += self.claimed_memory(slot).0;
        }
        let (known, reading) = (&mut self.fleet.hosts.live(&host).memory, Some(MemoryReading { memory, declared }));
        // Less room concerns waiters too, since a mixed module may then turn to another of its tasks.
        if *known != reading {
            *known = reading;
            self.note(StateChange::RoomFreed { host, by: None });
        }
    }

    fn full_claim(&self, id: ModuleId) -> Amount {
        Amount((self.module(id).memory.expected.0 * (100 + MARGIN_PERCENT)).div_ceil(100))
    }

    /// What is left of `all` beside those of the slots that keep their claims for good.
    fn memory_beside(&self, all: Amount, slots: impl IntoIterator<Item = SlotId>) -> u64 {
        let lasting = slots.into_iter().filter(|slot| !self.is_passing(*slot));
        all.0.saturating_sub(lasting.map(|slot| self.claimed_memory(slot).0).sum())
    }

    fn memory_for_tasks(&self, host: HostId) -> u64 {
        self.memory_beside(memory_in(&self.host(host).live.capacity), self.claimants(host))
    }

    /// The memory that a slot claims beside these other amounts. A learned claim must never keep a task from running,
    /// so it is no more than the quota and the hosts could give to each of the task's members.
    pub(super) fn memory_to_claim(&mut self, id: ModuleId, others: &Resources, members: u64) -> Amount {
        let mut most = self.full_claim(id).0;
        if most == 0 {
            return Amount(0);
        }
        if let Some(quota) = self.quota_limit(id, MEMORY) {
            most = most.min(self.memory_beside(quota, self.lasting_slots_of_project(id)) / members);
        }
        let shape = self.shape_with(id, others);
        let (live, cell) = (&self.module(id).live, self.cell());
        let is_present = |host: &&HostId| self.hosts().get(*host).is_some_and(|it| it.membership != Membership::Lost);
        for host in live.demand.bounds.small_hosts.iter().filter(is_present) {
            most = most.min(self.memory_for_tasks(*host));
        }
        let is_shut = |slot: &SlotId| self.slot(*slot).is_off || self.slot(*slot).error.is_some();
        let is_open = |host: &&HostId| {
            !self.host(**host).drained
                && !self.slots_on_host(id, **host).iter().any(is_shut)
                && cell.could_ever_fit_on(&shape, **host)
        };
        let rooms = || {
            let hosts = self.hosts().keys().filter(is_present).filter(is_open);
            hosts.map(|host| (self.memory_for_tasks(*host), cell.most_copies(&shape, [*host])))
        };
        let pool = self.pools().get(&live.spec.cluster).filter(|_| self.has_backend(&live.spec.cluster));
        let members = members.div_ceil(pool.map_or(1, |pool| pool.spec.max_nodes.max(1).into()));
        if most == 0 || holds(rooms(), members, most) {
            return Amount(most);
        }
        let mut rooms: Vec<_> = rooms().collect();
        if rooms.iter().all(|(memory, _)| *memory == 0) {
            rooms.extend(pool.iter().flat_map(|pool| &pool.live.sizes).map(|size| (memory_in(size).0, u64::MAX)));
        }
        let (mut fits, mut too_much) = (0, most + 1);
        while fits + 1 < too_much {
            let claim = fits.midpoint(too_much);
            *(if holds(rooms.iter().copied(), members, claim) { &mut fits } else { &mut too_much }) = claim;
        }
        Amount(fits)
    }

    /// Whether a host or a quota has changed since the module's claim was last checked.
    pub fn have_bounds_changed(&self, id: ModuleId) -> bool {
        self.module(id).live.demand.bounds.epoch != self.watchers.epoch
    }

    /// Says whether the claims of the module's first waiting tasks are still what they would be now.
    pub fn check_learned_claim(&mut self, id: ModuleId) -> bool {
        const LANES_CHECKED: usize = 8;
        let (live, claim) = (&self.module(id).live, self.full_claim(id).0);
        let bound_hosts = self.ready_lanes(id).filter_map(|(lane, _)| match &lane.target {
            Target::Host(name) => self.host_named(&live.spec.cluster, name),
            Target::Slot(index) => live.slots.by_index.get(index).map(|slot| self.slot(*slot).host),
            _ => None,
        });
        let is_small = |host: &HostId| !self.is_unknown(*host) && self.memory_for_tasks(*host) < claim;
        let small: Vec<_> = bound_hosts.filter(is_small).collect();
        let mut sizes = vec![self.wanted_size(id).clone()];
        if let Some(of_module) = self.sizes(id) {
            let lanes = of_module.parked().iter().take(LANES_CHECKED).chain(of_module.lanes().take(LANES_CHECKED));
            sizes.extend(lanes.filter_map(|lane| of_module.get(&lane.request).cloned()));
        }
        let bounds = &mut self.catalog.modules.live(&id).demand.bounds;
        bounds.small_hosts.extend(small);
        bounds.epoch = self.watchers.epoch;
        sizes.iter().all(|size| self.is_up_to_date(id, size))
    }

    fn is_up_to_date(&mut self, id: ModuleId, size: &Size) -> bool {
        let mut others = size.resources.clone();
        let claim = others.remove(MEMORY).unwrap_or_default();
        !self.learns_memory(id, &size.request) || claim == self.memory_to_claim(id, &others, size.members)
    }

    /// Gives a slot that is up the memory that its module now claims, whether or not its host has room for that.
    pub fn update_learned_claim(&mut self, id: SlotId) {
        let (candidate, before) = (self.candidate(id), self.claimed_memory(id));
        let request = self.request_at(candidate).clone();
        let after = memory_in(&self.size_of(candidate.module, &request).resources);
        if after == before {
            return;
        }
        self.set_holding(id, Holding::Nothing);
        self.allocations.cell.release(claim_of(id));
        let resources = &mut self.fleet.slots.edit(&id).claim.as_mut().expect("it holds a claim").resources;
        resources.insert(MEMORY.into(), after);
        resources.retain(|_, amount| amount.0 > 0);
        self.rebook(id);
        self.note(StateChange::RoomFreed { host: candidate.host, by: None });
    }
}

/// Whether so many members with this claim fit. Each room is a host's memory, and how many members it could take else.
fn holds(mut rooms: impl Iterator<Item = (u64, u64)>, mut members: u64, claim: u64) -> bool {
    rooms.any(|(memory, copies)| {
        members = members.saturating_sub(copies.min(memory / claim));
        members == 0
    })
}
