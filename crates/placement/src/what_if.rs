//! Questions that book nothing, for a caller that has rules of its own to apply first.

use crate::claims::Stage;
use crate::host::Room;
use crate::{CPU_AT, Cell, ClaimId, GPU_AT, MEMORY_AT, ONE, Shape, filter, to_amount};
use scalebox_model::{Amount, CPU, HostId, Shortfall};
use std::collections::BTreeSet;

impl Cell {
    /// The host that [`Cell::place`] would take.
    pub fn choose(&mut self, shape: &Shape) -> Option<HostId> {
        self.best_host(shape)
    }

    pub fn fits(&self, shape: &Shape, host: HostId) -> bool {
        self.hosts.get(&host).is_some_and(|host| self.filter(shape, host).is_ok())
    }

    /// Whether it would fit once these claims on the host have ended.
    pub fn fits_without(&self, shape: &Shape, host: HostId, gone: impl IntoIterator<Item = ClaimId>) -> bool {
        self.room_without(shape, host, gone).is_some_and(|room| filter::covers(&room.free, &shape.need))
    }

    /// The most `gpu`, `cpu` and `mem_gb` that a request with this shape's rules could get once these claims have
    /// ended. None if the rules keep it off the host.
    pub fn free_without(
        &self,
        shape: &Shape,
        host: HostId,
        gone: impl IntoIterator<Item = ClaimId>,
    ) -> Option<[Amount; 3]> {
        let room = self.room_without(shape, host, gone)?;
        Some([GPU_AT, CPU_AT, MEMORY_AT].map(|resource| to_amount(room.free[resource])))
    }

    /// None if something other than a shortage keeps the shape off the host.
    pub(crate) fn room_without(
        &self,
        shape: &Shape,
        host: HostId,
        gone: impl IntoIterator<Item = ClaimId>,
    ) -> Option<Room> {
        let host = self.hosts.get(&host).filter(|host| host.open)?;
        let (kind, mut booked, mut rivals) =
            (&self.kinds.all[host.kind], host.booked.clone(), self.spread_rivals(shape, host.kind));
        for claim in gone.into_iter().map(|id| &self.claims[&id]) {
            booked.count_amounts(claim, -1);
            booked.count_presence(claim, -1);
            let Shape { need, rules } = &claim.shape;
            rivals -= i32::from(rules.group == shape.rules.group && need.spread == shape.need.spread);
        }
        let room = booked.room(host, kind, &shape.need);
        self.ever(&shape.need, host).and(filter::neighbours(&shape.rules, &room)).ok()?;
        (rivals <= 0).then_some(room)
    }

    /// Whether the claim has some of a resource, other than CPU, of which its host is booked past what it has.
    pub fn is_overbooked(&self, id: ClaimId) -> bool {
        let Some(claim) = self.claims.get(&id) else { return false };
        let host = &self.hosts[&claim.placement.host];
        let capacity = &self.kinds.all[host.kind].capacity;
        let is_over = |&(at, _): &(usize, i64)| at != CPU_AT && host.booked.claimed[at] > capacity[at];
        claim.shape.need.amounts.iter().any(is_over)
    }

    /// The resources that hosts offer or requests have named. Each costs memory on every host for good.
    pub fn resource_names(&self) -> &[String] {
        &self.resources.all
    }

    /// Whether the host, open or not, could take it when empty.
    pub fn could_ever_fit_on(&self, shape: &Shape, host: HostId) -> bool {
        self.hosts.get(&host).is_some_and(|host| self.ever(&shape.need, host).is_ok())
    }

    /// How many claims of this shape the hosts could hold at most, if they were empty.
    pub fn most_copies(&self, shape: &Shape, hosts: impl IntoIterator<Item = HostId>) -> u64 {
        let Shape { need, rules } = shape;
        let hosts = hosts.into_iter().filter_map(|id| self.hosts.get(&id)).filter(|it| self.ever(need, it).is_ok());
        if let Some(label) = need.spread {
            return BTreeSet::from_iter(hosts.map(|host| self.kinds.all[host.kind].labels[label])).len() as u64;
        }
        let copies = hosts.map(|host| {
            let capacity = self.capacity(host, need);
            let by_amounts = need.amounts.iter().map(|&(at, amount)| match at {
                // Shares do not span devices.
                GPU_AT if amount < ONE => capacity[at] / ONE * (ONE / amount),
                _ => capacity[at] / amount,
            });
            by_amounts.map(|copies| copies as u64).chain(rules.max_per_host.map(u64::from)).min().unwrap_or(u64::MAX)
        });
        copies.fold(0, u64::saturating_add)
    }

    /// Whether any claim is idle, leaving or of lower rank, so that [`Cell::preempt`] is worth a try.
    pub fn outranks_any(&self, shape: &Shape) -> bool {
        self.lowest_rank_below(shape).is_some()
    }

    /// What keeps an idle claim from taking its CPU again.
    pub fn cpu_shortfall(&self, id: ClaimId) -> Option<Shortfall> {
        let claim = self.claims.get(&id).filter(|claim| claim.idle && claim.stage == Stage::Running)?;
        let (host, need) = (&self.hosts[&claim.placement.host], &claim.shape.need);
        let used = if need.best_effort { host.booked.reserved[CPU_AT] } else { host.booked.claimed[CPU_AT] };
        let capacity = self.kinds.all[host.kind].capacity[CPU_AT];
        let [needed, free, capacity] = [need.amount(CPU_AT), capacity - used, capacity].map(to_amount);
        (needed > free).then(|| Shortfall { resource: CPU.into(), needed, free, capacity })
    }
}
