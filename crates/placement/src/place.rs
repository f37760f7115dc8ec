//! Choosing a host and devices, and holding a host for a request that must wait.

use crate::claims::Stage;
use crate::host::{HostState, Room};
use crate::index::Class;
use crate::request::Need;
use crate::score::Scorer;
use crate::shares::Gaps;
use crate::{Cell, ClaimId, Placement, Shape, filter};
use scalebox_model::HostId;
use std::cmp::Reverse;
use std::sync::Arc;

/// A group this large gets a ranking of its own, in which the hosts that it has filled do not have to be skipped.
const LARGE_GROUP: i32 = 32;

impl Cell {
    /// Books the best host that fits, if any does. Asking again for a shape that did not fit costs next to nothing.
    pub fn place(&mut self, id: ClaimId, shape: &Shape) -> Option<Placement> {
        let host = self.best_host(shape)?;
        Some(self.start(id, shape, host))
    }

    /// As [`Cell::place`], among the given hosts only, at a cost in proportion to their number.
    pub fn place_among(
        &mut self,
        id: ClaimId,
        shape: &Shape,
        hosts: impl IntoIterator<Item = HostId>,
    ) -> Option<Placement> {
        let host = self.choose_among(shape, hosts)?;
        Some(self.start(id, shape, host))
    }

    /// The host that [`Cell::place_among`] would take.
    pub fn choose_among(&mut self, shape: &Shape, hosts: impl IntoIterator<Item = HostId>) -> Option<HostId> {
        self.prepare_scorer();
        let scorer = self.scorer.as_ref()?;
        let scored = hosts.into_iter().filter_map(|id| {
            let room = self.filter(shape, self.hosts.get(&id)?).ok()?;
            Some((scorer.score(&shape.need, &self.kinds.all[room.kind], &room, &mut None).0, id))
        });
        scored.min().map(|(_, host)| host)
    }

    /// Keeps room for a waiter on the host that is nearest to fitting it, so that smaller requests cannot starve it.
    /// Nothing is held if only a constraint, and not a shortage, stands in its way.
    pub fn hold(&mut self, id: ClaimId, shape: &Shape) -> Option<HostId> {
        let candidates =
            self.hosts.values().filter(|host| matches!(self.filter(shape, host), Ok(_) | Err(filter::Refusal::Short)));
        let holds = |host: &HostState| host.claims.iter().filter(|claim| self.is_held(**claim)).count();
        let host = candidates.min_by_key(|host| (holds(host), self.distance(&shape.need, host), host.id))?.id;
        self.hold_on(id, shape, host);
        Some(host)
    }

    /// Holds room on one host, with no check: for a waiter that can run only there.
    pub fn hold_on(&mut self, id: ClaimId, shape: &Shape, host: HostId) {
        let Some(state) = self.hosts.get(&host) else { return };
        let mut emptiest: Vec<(u32, i64)> =
            (0..).zip(state.booked.free_by_device(&self.kinds.all[state.kind], None)).collect();
        emptiest.retain(|(device, _)| shape.need.devices_on(host).is_none_or(|only| only.contains(device)));
        emptiest.sort_by_key(|(_, free)| Reverse(*free));
        let devices = emptiest.iter().take(shape.need.devices().0).map(|(device, _)| *device).collect();
        self.book(id, shape, Placement { host, devices }, Stage::Held);
    }

    pub fn is_held(&self, id: ClaimId) -> bool {
        self.claims.get(&id).is_some_and(|claim| claim.stage == Stage::Held)
    }

    /// Turns a hold into a claim if it fits now, on its host or else on any other. Otherwise the hold stays.
    /// Holds on one host are served by rank, then by age.
    pub fn place_held(&mut self, id: ClaimId) -> Option<Placement> {
        let hold = self.claims.get(&id).filter(|claim| claim.stage == Stage::Held)?;
        let (shape, held_host) = (hold.shape.clone(), hold.placement.host);
        let turn = |id: &ClaimId| (Reverse(self.claims[id].shape.rules.rank), self.claims[id].order);
        let mut behind = self.claims_on(held_host);
        behind.retain(|other| self.is_held(*other) && turn(other) > turn(&id));

        self.count(id, -1);
        self.prepare_scorer();
        let mut placement = self.without(&behind, |cell| {
            let host = &cell.hosts[&held_host];
            cell.filter(&shape, host).ok().map(|room| cell.choose_devices(&shape.need, host, &room))
        });
        if placement.is_none() {
            placement = self.best_host(&shape).map(|host| self.placement_on(&shape.need, host));
        }
        let Some(placement) = placement else {
            self.count(id, 1);
            return None;
        };
        self.claims.remove(&id);
        self.gains += 1;
        self.run(id, &shape, placement.clone());
        Some(placement)
    }

    /// Looks at the cell as it would be without some claims.
    pub(crate) fn without<T>(&mut self, claims: &[ClaimId], look: impl FnOnce(&mut Self) -> T) -> T {
        claims.iter().for_each(|claim| self.count(*claim, -1));
        let seen = look(self);
        claims.iter().for_each(|claim| self.count(*claim, 1));
        seen
    }

    fn start(&mut self, id: ClaimId, shape: &Shape, host: HostId) -> Placement {
        let placement = self.placement_on(&shape.need, host);
        self.run(id, shape, placement.clone());
        placement
    }

    fn run(&mut self, id: ClaimId, shape: &Shape, placement: Placement) {
        self.book(id, shape, placement, Stage::Running);
        if self.history.record(&shape.need, self.hosts.len()) {
            self.start_epoch();
            self.needs.retain(|need| Arc::strong_count(need) > 1);
        }
    }

    pub(crate) fn prepare_scorer(&mut self) {
        if self.scorer.is_none() {
            let mut hosts = vec![0; self.kinds.all.len()];
            self.hosts.values().for_each(|host| hosts[host.kind] += 1);
            let devices =
                self.hosts.values().flat_map(|host| host.booked.free_by_device(&self.kinds.all[host.kind], None));
            let gaps = Gaps::new(devices, self.claims.len());
            self.scorer =
                Some(Scorer::new(self.policy, self.resources.all.len(), &self.kinds.all, &hosts, &self.history, &gaps));
        }
    }

    pub(crate) fn best_host(&mut self, shape: &Shape) -> Option<HostId> {
        // The index holds each host's room as all other needs see it.
        if shape.need.only_devices.is_some() {
            return self.choose_among(shape, self.hosts.keys().copied().collect::<Vec<_>>());
        }
        self.prepare_scorer();
        let Shape { need, rules } = shape;
        let view = usize::from(need.best_effort);
        let mut index = std::mem::take(&mut self.indexes[view]);
        index.refresh(|id| self.hosts.get(&id).filter(|host| host.open).map(|host| self.room(host, need)));

        let size = rules.group.as_ref().and_then(|group| self.groups.get(&group.id)).map_or(0, |group| group.size);
        let own_ranking = size >= LARGE_GROUP;
        let key = (Arc::as_ptr(need).addr(), own_ranking.then(|| Arc::as_ptr(rules).addr()));
        let scorer = self.scorer.as_ref().expect("just prepared");
        let score = |Class { room, worth, .. }: &mut Class| {
            let kind = &self.kinds.all[room.kind];
            let fits = filter::covers(&room.free, need)
                && filter::labels(need, kind).is_ok()
                && (!own_ranking || filter::neighbours(rules, room).is_ok());
            fits.then(|| scorer.score(need, kind, room, worth).0)
        };
        let allowed = |room: &Room| filter::neighbours(rules, room).and(self.spread_allows(shape, room.kind)).is_ok();
        let host = index.best(key, shape, score, allowed);
        self.indexes[view] = index;
        host
    }

    pub(crate) fn placement_on(&self, need: &Need, host: HostId) -> Placement {
        let host = &self.hosts[&host];
        self.choose_devices(need, host, &self.room(host, need))
    }

    fn choose_devices(&self, need: &Need, host: &HostState, room: &Room) -> Placement {
        let kind = &self.kinds.all[host.kind];
        let (_, chosen_free) = self.scorer.as_ref().expect("a prepared scorer").score(need, kind, room, &mut None);
        let matching = (0..)
            .zip(host.booked.free_by_device(kind, need.devices_on(host.id)))
            .filter(|(_, free)| *free == chosen_free);
        Placement { host: host.id, devices: matching.map(|(device, _)| device).take(need.devices().0).collect() }
    }
}
