//! The books: which claim has what on which host.

use crate::request::Rank;
use crate::{CPU_AT, Cell, MEMORY_AT, Shape};
use rustc_hash::FxHashMap;
use scalebox_model::HostId;
use serde::{Deserialize, Serialize};

/// Chosen by the caller: a slot's id, say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClaimId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub host: HostId,
    /// Positions in the host's list of devices, from 0, in rising order.
    pub devices: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It waits for its room, and keeps others out of it.
    Held,
    Running,
    /// It has been told to stop, and keeps its room until it is released.
    Leaving,
}

pub(crate) struct Claim {
    pub shape: Shape,
    pub placement: Placement,
    pub stage: Stage,
    /// It has given up its CPU.
    pub idle: bool,
    /// CPU and memory.
    pub reservation: [i64; 2],
    /// Counts up with every booking.
    pub order: u64,
}

impl Claim {
    /// The rank that a request must beat to displace it, or `None` if it yields to any.
    pub fn rank(&self) -> Option<Rank> {
        (!self.idle && self.stage != Stage::Leaving).then_some(self.shape.rules.rank)
    }
}

#[derive(Default)]
pub(crate) struct GroupState {
    pub size: i32,
    /// Members by spread label and value.
    pub spread: FxHashMap<(usize, u32), i32>,
}

impl Cell {
    /// Books a claim with no check: one known from before a restart, or one that must run where it is pinned.
    /// Returns false if the host is unknown.
    pub fn restore(&mut self, id: ClaimId, shape: &Shape, placement: Placement) -> bool {
        let known = self.hosts.contains_key(&placement.host);
        if known {
            self.book(id, shape, placement, Stage::Running);
        }
        known
    }

    /// Ends a claim or a hold, and says where it was.
    pub fn release(&mut self, id: ClaimId) -> Option<Placement> {
        self.claims.contains_key(&id).then(|| self.count(id, -1))?;
        self.gains += 1;
        self.claims.remove(&id).map(|claim| claim.placement)
    }

    /// Takes these holds out of every total, so that their room can be lent, until [`Cell::resume_holds`]. Nothing
    /// else may be done with them meanwhile.
    pub fn suspend_holds(&mut self, holds: &[ClaimId]) {
        holds.iter().for_each(|hold| self.count(*hold, -1));
    }

    pub fn resume_holds(&mut self, holds: &[ClaimId]) {
        holds.iter().for_each(|hold| self.count(*hold, 1));
    }

    /// Where a claim runs, or where a hold waits.
    pub fn placement(&self, id: ClaimId) -> Option<&Placement> {
        self.claims.get(&id).map(|claim| &claim.placement)
    }

    /// Gives up a claim's CPU while it has no task. It keeps the rest, but any request may now evict it for that.
    pub fn release_cpu(&mut self, id: ClaimId) {
        if self.claims.get(&id).is_some_and(|claim| !claim.idle && claim.stage != Stage::Held) {
            self.change(id, |claim| claim.idle = true);
            self.gains += 1;
        }
    }

    /// Takes an idle claim's CPU again, if that much is free and not held for another. True if it may run a task now.
    pub fn retake_cpu(&mut self, id: ClaimId) -> bool {
        let Some(claim) = self.claims.get(&id).filter(|claim| claim.stage == Stage::Running) else { return false };
        if !claim.idle {
            return true;
        }
        let fits = self.hosts[&claim.placement.host].open && self.cpu_shortfall(id).is_none();
        if fits {
            self.change(id, |claim| claim.idle = false);
        }
        fits
    }

    /// Notes that a claim has been told to stop: its room counts as coming free, and it is never named as a victim.
    pub fn set_leaving(&mut self, id: ClaimId) {
        if self.claims.get(&id).is_some_and(|claim| claim.stage == Stage::Running) {
            self.change(id, |claim| claim.stage = Stage::Leaving);
            self.gains += 1;
        }
    }

    pub(crate) fn book(&mut self, id: ClaimId, shape: &Shape, placement: Placement, stage: Stage) {
        let reservation = [CPU_AT, MEMORY_AT].map(|resource| shape.need.amount(resource));
        self.bookings += 1;
        let claim = Claim { shape: shape.clone(), placement, stage, idle: false, reservation, order: self.bookings };
        assert!(self.claims.insert(id, claim).is_none(), "claim {} is booked twice", id.0);
        self.count(id, 1);
    }

    pub(crate) fn change(&mut self, id: ClaimId, change: impl FnOnce(&mut Claim)) {
        self.count_amounts(id, -1);
        change(self.claims.get_mut(&id).expect("a booked claim"));
        self.count_amounts(id, 1);
    }

    /// Adds a claim to every total (`sign` 1), or takes it out of them (-1).
    pub(crate) fn count(&mut self, id: ClaimId, sign: i32) {
        self.count_amounts(id, sign.into());
        let claim @ Claim { shape, placement, .. } = &self.claims[&id];
        let host = self.hosts.get_mut(&placement.host).expect("a claim's host");
        if sign > 0 {
            host.claims.insert(id);
        } else {
            host.claims.remove(&id);
        }
        host.booked.count_presence(claim, sign);
        let Some(group) = &shape.rules.group else { return };
        let state = self.groups.entry(group.id).or_default();
        state.size += sign;
        if let Some(label) = shape.need.spread
            && let Some(value) = self.kinds.all[host.kind].labels[label]
        {
            *state.spread.entry((label, value)).or_default() += sign;
        }
        if state.size == 0 {
            self.groups.remove(&group.id);
        }
    }

    fn count_amounts(&mut self, id: ClaimId, sign: i64) {
        let claim = &self.claims[&id];
        let host_id = claim.placement.host;
        self.hosts.get_mut(&host_id).expect("a claim's host").booked.count_amounts(claim, sign);
        let ranked = self.ranks.entry(claim.rank()).or_default();
        *ranked = ranked.strict_add_signed(sign as isize);
        if *ranked == 0 {
            self.ranks.remove(&claim.rank());
        }
        self.touch(host_id);
    }
}
