//! The cell and its hosts.

use crate::claims::{Claim, GroupState};
use crate::host::{Booked, HostState, Kind, Room};
use crate::index::Index;
use crate::mix::History;
use crate::request::{Need, Rank};
use crate::score::Scorer;
use crate::{Amounts, CPU, ClaimId, GPU, GPU_AT, Host, HostLoad, MAX_DEVICES, MEMORY, ONE, Policy, to_amount};
use rustc_hash::{FxHashMap, FxHashSet};
use scalebox_model::HostId;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

/// Numbers things in the order in which they are first seen.
pub(crate) struct Numbered<T> {
    pub all: Vec<T>,
    numbers: FxHashMap<T, usize>,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { all: Vec::new(), numbers: FxHashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Numbered<T> {
    pub fn number<Q: ToOwned<Owned = T> + Eq + Hash + ?Sized>(&mut self, item: &Q) -> usize
    where
        T: std::borrow::Borrow<Q>,
    {
        if let Some(number) = self.numbers.get(item) {
            return *number;
        }
        self.numbers.insert(item.to_owned(), self.all.len());
        self.all.push(item.to_owned());
        self.all.len() - 1
    }
}

/// A set of hosts and the claims on them.
///
/// A call that names an unknown host or claim does nothing. Booking a claim id that is in use panics.
pub struct Cell {
    pub(crate) policy: Policy,
    pub(crate) resources: Numbered<String>,
    pub(crate) labels: Numbered<String>,
    pub(crate) values: Numbered<String>,
    pub(crate) kinds: Numbered<Kind>,
    pub(crate) needs: FxHashSet<Arc<Need>>,
    pub(crate) hosts: FxHashMap<HostId, HostState>,
    pub(crate) claims: FxHashMap<ClaimId, Claim>,
    pub(crate) groups: FxHashMap<u64, GroupState>,
    /// Claims by what it takes to evict them; `None` counts those that yield to anyone.
    pub(crate) ranks: BTreeMap<Option<Rank>, usize>,
    /// The open hosts as guaranteed and as best-effort requests see them.
    pub(crate) indexes: [Index; 2],
    pub(crate) history: History,
    /// Built when first needed in each epoch.
    pub(crate) scorer: Option<Scorer>,
    pub(crate) bookings: u64,
    pub(crate) gains: u64,
}

impl Cell {
    pub fn new(policy: Policy) -> Self {
        let mut cell = Self {
            policy,
            resources: Default::default(),
            labels: Default::default(),
            values: Default::default(),
            kinds: Default::default(),
            needs: Default::default(),
            hosts: Default::default(),
            claims: Default::default(),
            groups: Default::default(),
            ranks: Default::default(),
            indexes: Default::default(),
            history: Default::default(),
            scorer: None,
            bookings: 0,
            gains: 0,
        };
        for resource in [CPU, MEMORY, GPU] {
            cell.resources.number(resource);
        }
        cell
    }

    /// Adds an open host, or changes one. Its claims stay, even where they no longer fit.
    pub fn set_host(&mut self, id: HostId, spec: Host) {
        for resource in spec.resources.keys() {
            self.resource_number(resource);
        }
        let kind = self.kind_of(&spec);
        let claims = self.claims_on(id);
        claims.iter().for_each(|claim| self.count(*claim, -1));
        let old = self.hosts.remove(&id);
        let host = HostState {
            id,
            spec,
            kind,
            open: old.is_none_or(|old| old.open),
            booked: Booked::nothing(self.resources.all.len()),
            claims: Default::default(),
        };
        self.hosts.insert(id, host);
        claims.iter().for_each(|claim| self.count(*claim, 1));
        if self.scorer.as_ref().is_some_and(|scorer| !scorer.covers(kind, &self.kinds.all[kind])) {
            self.start_epoch();
        }
        self.touch(id);
        self.gains += 1;
    }

    /// A closed host (drained, away or lost) keeps its claims and takes no new ones.
    pub fn set_open(&mut self, id: HostId, open: bool) {
        if let Some(host) = self.hosts.get_mut(&id) {
            self.gains += u64::from(open && !host.open);
            host.open = open;
            self.touch(id);
        }
    }

    /// Removes a host, and releases and returns its claims and holds.
    pub fn remove_host(&mut self, id: HostId) -> Vec<ClaimId> {
        let claims = self.claims_on(id);
        claims.iter().for_each(|claim| drop(self.release(*claim)));
        self.hosts.remove(&id);
        self.touch(id);
        claims
    }

    /// The claims and holds on a host, in id order.
    pub fn claims_on(&self, id: HostId) -> Vec<ClaimId> {
        self.hosts.get(&id).map_or_else(Vec::new, |host| host.claims.iter().copied().collect())
    }

    pub fn load(&self, id: HostId) -> Option<HostLoad> {
        let host = self.hosts.get(&id)?;
        let named = |amounts: &[i64]| {
            let pairs = self.resources.all.iter().zip(amounts).filter(|(_, amount)| **amount > 0);
            pairs.map(|(name, amount)| (name.clone(), to_amount(*amount))).collect()
        };
        Some(HostLoad { claimed: named(&host.booked.claimed), reserved: named(&host.booked.reserved) })
    }

    /// Grows with every change that could help a waiter. While it stands still, what did not fit does not fit.
    pub fn gains(&self) -> u64 {
        self.gains
    }

    pub(crate) fn room(&self, host: &HostState, need: &Need) -> Room {
        host.booked.room(host, &self.kinds.all[host.kind], need)
    }

    /// The most that the host could give to this need.
    pub(crate) fn capacity(&self, host: &HostState, need: &Need) -> Cow<'_, Amounts> {
        let mut capacity = Cow::Borrowed(&self.kinds.all[host.kind].capacity);
        if let Some(only) = need.devices_on(host.id) {
            capacity.to_mut()[GPU_AT] = only.range(..(capacity[GPU_AT] / ONE) as u32).count() as i64 * ONE;
        }
        capacity
    }

    pub(crate) fn touch(&mut self, id: HostId) {
        self.indexes.iter_mut().for_each(|index| index.touch(id));
    }

    /// Forgets all scores.
    pub(crate) fn start_epoch(&mut self) {
        self.scorer = None;
        self.indexes.iter_mut().for_each(Index::forget_scores);
    }

    pub(crate) fn resource_number(&mut self, name: &str) -> usize {
        let known = self.resources.all.len();
        let number = self.resources.number(name);
        if number == known {
            self.classify_hosts();
        }
        number
    }

    pub(crate) fn label_number(&mut self, name: &str) -> usize {
        let known = self.labels.all.len();
        let number = self.labels.number(name);
        if number == known {
            self.classify_hosts();
        }
        number
    }

    /// Sorts the hosts into kinds again, now that one more resource or label tells them apart.
    fn classify_hosts(&mut self) {
        self.kinds = Numbered::default();
        self.indexes = Default::default();
        self.scorer = None;
        let mut hosts = std::mem::take(&mut self.hosts);
        for host in hosts.values_mut() {
            host.kind = self.kind_of(&host.spec);
            host.booked.claimed.resize(self.resources.all.len(), 0);
            self.touch(host.id);
        }
        self.hosts = hosts;
    }

    fn kind_of(&mut self, spec: &Host) -> usize {
        let amount = |name| spec.resources.get(name).map_or(0, |amount| amount.0 as i64);
        let mut capacity: Amounts = self.resources.all.iter().map(amount).collect();
        capacity[GPU_AT] = (capacity[GPU_AT] / ONE).min(MAX_DEVICES as i64) * ONE;
        let value = |label: &String| spec.label(label).map(|value| self.values.number(value) as u32);
        let labels = self.labels.all.iter().map(value).collect();
        self.kinds.number(&Kind { capacity, labels })
    }
}
