//! One host: what it has, what is booked on it, and the room that leaves.

use crate::claims::Claim;
use crate::request::{Choice, Need};
use crate::{Amounts, CPU_AT, ClaimId, GPU_AT, HOST_LABEL, MEMORY_AT, ONE};
use scalebox_model::{HostId, Resources};
use smallvec::SmallVec;
use std::collections::{BTreeMap, BTreeSet};

/// A host offers at most this many devices, whatever its `gpu` says.
pub const MAX_DEVICES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub resources: Resources,
    pub labels: BTreeMap<String, String>,
}

impl Host {
    pub fn label(&self, label: &str) -> Option<&str> {
        if label == HOST_LABEL { Some(&self.name) } else { self.labels.get(label).map(String::as_str) }
    }
}

/// What is booked on a host, holds included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostLoad {
    /// Requests, but for the CPU of idle claims and the CPU and memory of best-effort ones.
    pub claimed: Resources,
    /// CPU and memory: the reservations, and the requests of best-effort claims.
    pub reserved: Resources,
}

/// What never changes about a host while claims come and go.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    pub capacity: Amounts,
    /// Value numbers, for the labels that some request has named.
    pub labels: Vec<Option<u32>>,
}

impl Kind {
    pub fn meets(&self, (label, values): &Choice) -> bool {
        self.labels[*label].is_some_and(|value| values.contains(&value))
    }
}

/// Claims per group id, sorted and without zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Counts(Vec<(u64, i32)>);

impl Counts {
    pub fn get(&self, group: u64) -> u32 {
        self.0.binary_search_by_key(&group, |entry| entry.0).map_or(0, |at| self.0[at].1 as u32)
    }

    pub fn add(&mut self, group: u64, change: i32) {
        match self.0.binary_search_by_key(&group, |entry| entry.0) {
            Ok(at) if self.0[at].1 + change == 0 => drop(self.0.remove(at)),
            Ok(at) => self.0[at].1 += change,
            Err(at) => self.0.insert(at, (group, change)),
        }
    }
}

pub(crate) struct HostState {
    pub id: HostId,
    pub spec: Host,
    pub open: bool,
    pub kind: usize,
    pub booked: Booked,
    pub claims: BTreeSet<ClaimId>,
}

/// The sums over a host's claims.
#[derive(Clone, Default)]
pub(crate) struct Booked {
    pub claimed: Amounts,
    /// CPU and memory, as in [`HostLoad::reserved`].
    pub reserved: [i64; 2],
    /// Booked share by device. It may be longer than the host's devices, after some were taken away.
    device_use: Vec<i64>,
    pub members: Counts,
    /// Groups that a claim here avoids.
    shunned: Counts,
    claims: i32,
}

/// All that filters and scores see of a host. Hosts with equal rooms are interchangeable.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Room {
    pub kind: usize,
    /// For `gpu`, the most that one request could get: see [`gpu_offer`].
    pub free: Amounts,
    pub whole_devices: i64,
    /// What is free on each partly used device, smallest first.
    pub shares: SmallVec<[i16; 8]>,
    pub empty: bool,
    pub members: Counts,
    pub shunned: Counts,
}

/// The whole devices that are free or, with none, the largest free share.
pub(crate) fn gpu_offer(whole_devices: i64, shares: &[i16]) -> i64 {
    if whole_devices > 0 { whole_devices * ONE } else { shares.iter().copied().max().map_or(0, i64::from) }
}

impl Room {
    /// The free amount, adding up all devices.
    pub fn total_free(&self, resource: usize) -> i64 {
        match resource {
            GPU_AT => self.whole_devices * ONE + self.shares.iter().map(|share| i64::from(*share)).sum::<i64>(),
            _ => self.free[resource],
        }
    }
}

impl Booked {
    pub fn nothing(resources: usize) -> Self {
        Self { claimed: Amounts::from_elem(0, resources), ..Self::default() }
    }

    /// Adds the part of a claim that changes in its life (`sign` 1), or takes it out (-1).
    pub fn count_amounts(&mut self, claim: &Claim, sign: i64) {
        let need = &claim.shape.need;
        let counts = |resource: usize| !(claim.idle && resource == CPU_AT);
        for resource in [CPU_AT, MEMORY_AT].into_iter().filter(|resource| counts(*resource)) {
            self.reserved[resource] += sign * claim.reservation[resource];
        }
        for &(resource, amount) in &need.amounts {
            if counts(resource) && !(need.best_effort && resource <= MEMORY_AT) {
                self.claimed[resource] += sign * amount;
            }
        }
    }

    /// The same for the rest: its devices and its group.
    pub fn count_presence(&mut self, Claim { shape, placement, .. }: &Claim, sign: i32) {
        for device in placement.devices.iter().map(|device| *device as usize) {
            self.device_use.resize(self.device_use.len().max(device + 1), 0);
            self.device_use[device] += i64::from(sign) * shape.need.devices().1;
        }
        shape.rules.avoid.iter().for_each(|avoided| self.shunned.add(avoided.id, sign));
        shape.rules.group.iter().for_each(|group| self.members.add(group.id, sign));
        self.claims += sign;
    }

    /// A device that is not among `only` has nothing free.
    pub fn free_by_device(&self, kind: &Kind, only: Option<&BTreeSet<u32>>) -> impl Iterator<Item = i64> {
        (0..(kind.capacity[GPU_AT] / ONE) as u32).map(move |device| match only {
            Some(only) if !only.contains(&device) => 0,
            _ => ONE - self.device_use.get(device as usize).unwrap_or(&0),
        })
    }

    pub fn room(&self, host: &HostState, kind: &Kind, need: &Need) -> Room {
        let only = need.devices_on(host.id);
        let mut free: Amounts =
            kind.capacity.iter().zip(&self.claimed).map(|(all, used)| (all - used).max(0)).collect();
        let gap = |resource: usize| (kind.capacity[resource] - self.reserved[resource]).max(0);
        if need.best_effort {
            (free[CPU_AT], free[MEMORY_AT]) = (gap(CPU_AT), gap(MEMORY_AT));
        } else {
            // Best-effort work yields CPU by slowing down, but yields memory only by leaving.
            free[MEMORY_AT] = free[MEMORY_AT].min(gap(MEMORY_AT));
        }
        let whole_devices = self.free_by_device(kind, only).filter(|free| *free == ONE).count() as i64;
        let mut shares: SmallVec<_> =
            self.free_by_device(kind, only).filter(|free| (1..ONE).contains(free)).map(|free| free as i16).collect();
        shares.sort_unstable();
        free[GPU_AT] = gpu_offer(whole_devices, &shares);
        let (members, shunned) = (self.members.clone(), self.shunned.clone());
        Room { kind: host.kind, free, whole_devices, shares, empty: self.claims == 0, members, shunned }
    }
}
