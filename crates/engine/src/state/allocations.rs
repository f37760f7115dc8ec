//! Where slots live. Every slot that has a runner has a claim in one cell of the placement crate. A module that wants
//! more than it got is a waiter, and may hold room.

use super::{Micros, Project, State, Table, Waiters};
use scalebox_model::*;
use scalebox_placement::{Cell, ClaimId, Policy, Shape};
use std::collections::{BTreeMap, BTreeSet};

/// Claims from this number on are holds. Those below have their slots' ids.
pub(super) const FIRST_HOLD: u64 = 1 << 63;

/// What is claimed, held and waited for. All but the quotas is built afresh after a restart.
pub(crate) struct Allocations {
    pub(super) cell: Cell,
    /// The capacity of all hosts.
    pub(super) total: Resources,
    pub(super) waiters: Waiters,
    /// The modules that have a slot with all of its claim.
    pub(super) busy: BTreeSet<ModuleId>,
    pub(super) holds: BTreeMap<HostId, Vec<(ModuleId, ClaimId)>>,
    pub(super) holds_made: u64,
    /// Limits by project.
    pub(super) quotas: Table<String, Resources>,
    pub(super) projects: BTreeMap<String, Project>,
    /// Services, best-effort and autoscaled modules, for which agents may have to report usage.
    pub(super) measured: BTreeSet<ModuleId>,
    pub(super) reports_usage: bool,
    /// They also report while someone looks at the hosts.
    pub(super) usage_watched_until: Micros,
}

impl Default for Allocations {
    fn default() -> Self {
        Self {
            cell: Cell::new(Policy::default()),
            total: Resources::new(),
            waiters: Waiters::default(),
            busy: BTreeSet::new(),
            holds: BTreeMap::new(),
            holds_made: 0,
            quotas: Table::default(),
            projects: BTreeMap::new(),
            measured: BTreeSet::new(),
            reports_usage: false,
            usage_watched_until: 0,
        }
    }
}

pub(crate) fn claim_of(slot: SlotId) -> ClaimId {
    ClaimId(slot.0)
}

pub(crate) fn slot_of(claim: ClaimId) -> Option<SlotId> {
    (claim.0 < FIRST_HOLD).then_some(SlotId(claim.0))
}

/// Adds `amounts` to `total` so many times. A negative number takes them out of it.
pub(crate) fn add_to(total: &mut Resources, amounts: &Resources, times: i64) {
    for (name, amount) in amounts {
        match total.get_mut(name) {
            Some(sum) => sum.0 = sum.0.saturating_add_signed(times * amount.0 as i64),
            None => drop(total.insert(name.clone(), Amount(amount.0 * times.unsigned_abs()))),
        }
    }
}

impl State {
    pub fn cell(&self) -> &Cell {
        &self.allocations.cell
    }

    pub fn waiters(&self) -> &Waiters {
        &self.allocations.waiters
    }

    pub fn hold_claims_on(&self, host: HostId) -> impl Iterator<Item = ClaimId> {
        self.allocations.holds.get(&host).into_iter().flatten().map(|(_, hold)| *hold)
    }

    /// The best host of all on which the shape fits.
    pub fn best_host(&mut self, shape: &Shape) -> Option<HostId> {
        self.allocations.cell.choose(shape)
    }

    /// The best of these hosts for a slot of the module.
    pub fn best_host_among(&mut self, id: ModuleId, hosts: &[HostId]) -> Option<HostId> {
        let shape = self.shape(id).clone();
        self.best_host_for(&shape, hosts.iter().copied())
    }

    pub fn best_host_for(&mut self, shape: &Shape, hosts: impl IntoIterator<Item = HostId>) -> Option<HostId> {
        self.allocations.cell.choose_among(shape, hosts)
    }

    /// Hides the host from [`Self::best_host`], until [`Self::open_host`].
    pub fn pass_over_host(&mut self, id: HostId) {
        self.allocations.cell.set_open(id, false);
    }
}
