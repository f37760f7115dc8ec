//! Where slots live. The placement crate keeps the books and chooses hosts; this decides who asks it, and when.
//!
//! Every slot that has a runner has a claim. A module that wants more than it got is a waiter, and may hold room.

mod autoscale;
mod claims;
mod declared;
mod devices;
mod elastic;
mod grant;
mod hosts;
mod lingering;
mod quota;
mod reasons;
mod room;
mod services;
mod shapes;
mod sharing;
mod turns;
mod usage;
mod waiters;

pub(crate) use claims::{Claim, Holding};
pub(crate) use hosts::check_amounts;
pub(crate) use shapes::Demand;
pub(crate) use sharing::Rank;

use crate::schedule::Woken;
use crate::{Engine, Stored};
use scalebox_model::*;
use scalebox_placement::{Cell, ClaimId, Policy};
use std::collections::{BTreeMap, BTreeSet};

/// Claims from this number on are holds. Those below have their slots' ids.
const FIRST_HOLD: u64 = 1 << 63;

/// All of it is built afresh after a restart.
pub(crate) struct Books {
    pub cell: Cell,
    /// The capacity of all hosts.
    total: Resources,
    waiters: BTreeMap<ModuleId, waiters::Waiter>,
    holds: BTreeMap<HostId, Vec<(ModuleId, ClaimId)>>,
    holds_made: u64,
    projects: BTreeMap<String, quota::Project>,
    /// Services, best-effort and autoscaled modules, for which agents may have to report usage.
    measured: BTreeSet<ModuleId>,
    reports_usage: bool,
    /// They also report while someone looks at the hosts.
    usage_watched_until: crate::Micros,
}

impl Default for Books {
    fn default() -> Self {
        Self {
            cell: Cell::new(Policy::default()),
            total: Resources::new(),
            waiters: BTreeMap::new(),
            holds: BTreeMap::new(),
            holds_made: 0,
            projects: BTreeMap::new(),
            measured: BTreeSet::new(),
            reports_usage: false,
            usage_watched_until: 0,
        }
    }
}

fn claim_of(slot: SlotId) -> ClaimId {
    ClaimId(slot.0)
}

fn slot_of(claim: ClaimId) -> Option<SlotId> {
    (claim.0 < FIRST_HOLD).then_some(SlotId(claim.0))
}

/// Adds `amounts` to `total` (`sign` 1), or takes them out of it (-1).
fn add_to(total: &mut Resources, amounts: &Resources, sign: i64) {
    for (name, amount) in amounts {
        match total.get_mut(name) {
            Some(sum) => sum.0 = sum.0.saturating_add_signed(sign * amount.0 as i64),
            None => drop(total.insert(name.clone(), *amount)),
        }
    }
}

impl Engine {
    /// Whether its slots are started wherever there is room: for its backlog, or as a service's replicas.
    pub(crate) fn is_elastic(&self, module: ModuleId) -> bool {
        let slots = &self.modules[&module].live.spec.slots;
        slots.rules.is_empty() && slots.autoscaling.is_none()
    }

    pub(crate) fn is_service(&self, module: ModuleId) -> bool {
        self.modules[&module].live.spec.service.is_some()
    }

    /// Starts the slots that the module lacks, and makes room or waits for those that fit nowhere. `lifted` are the
    /// hosts on which it held room until this turn.
    pub(crate) fn find_room(&mut self, id: ModuleId, woken: &Woken, lifted: &[HostId]) -> Stored<()> {
        if self.is_service(id) {
            let wants = self.keep_replicas(id)?;
            return self.make_room(id, wants, woken, lifted);
        }
        if lifted.is_empty() && self.has_only_gone_on(id, woken) {
            return Ok(());
        }
        let mut wants = self.start_declared(id, woken)?;
        if self.is_elastic(id) {
            wants = self.grow(id, woken)?;
        }
        self.make_room(id, wants, woken, lifted)
    }

    /// The hosts that a wake-up names.
    fn woken_hosts(&self, woken: &Woken) -> BTreeSet<HostId> {
        let of_slots = woken.slots.iter().filter_map(|slot| self.slots.get(slot)).map(|slot| slot.host);
        woken.hosts.iter().copied().chain(of_slots).filter(|host| self.hosts.contains_key(host)).collect()
    }

    fn slots_on_host(&self, module: ModuleId, host: HostId) -> &[SlotId] {
        self.modules[&module].live.slots.by_host.get(&host).map_or(&[], Vec::as_slice)
    }
}
