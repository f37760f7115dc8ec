//! Room that is held for one waiting request, so that others cannot starve it, and lent to those that end in time.

use super::gangs::{Plan, hosts_of};
use super::{Replay, claim};
use crate::Item;
use scalebox_model::HostId;
use scalebox_placement::ClaimId;

/// A request that others have overtaken for this long gets room held for it.
const PATIENCE_MS: u64 = 30_000;

struct Hold {
    item: usize,
    plan: Plan,
    /// By when the time limits in its way said that it would start, when they first all did.
    promised_ms: Option<u64>,
}

pub(super) struct Holds {
    hold: Option<Hold>,
    /// Whether any request has a time limit.
    has_limits: bool,
    next_look_ms: u64,
    /// How many holders have started later than promised.
    pub delayed: usize,
}

impl Holds {
    pub fn new(items: &[Item]) -> Self {
        Self { hold: None, has_limits: items.iter().any(|item| item.limit_ms.is_some()), next_look_ms: 0, delayed: 0 }
    }

    pub fn holder(&self) -> Option<usize> {
        self.hold.as_ref().map(|hold| hold.item)
    }

    pub fn is_on_any(&self, hosts: &[HostId]) -> bool {
        self.hold.iter().flat_map(|hold| &hold.plan).any(|(host, _)| hosts.contains(host))
    }

    pub fn hosts(&self) -> Vec<HostId> {
        self.hold.iter().flat_map(|hold| &hold.plan).map(|(host, _)| *host).collect()
    }
}

impl Replay<'_> {
    fn hold(&mut self, item: usize, plan: Plan) {
        self.holds.hold = Some(Hold { item, plan, promised_ms: None });
        self.renew_hold();
    }

    /// Takes the held room out of the cell, until [`Self::renew_hold`].
    pub(super) fn lift_hold(&mut self) {
        for member in self.holds.holder().map_or(0..0, |item| self.members(item)) {
            self.cell.release(claim(member));
        }
    }

    /// Books the held room afresh, which takes in the devices that have come free.
    pub(super) fn renew_hold(&mut self) {
        let Some(Hold { item, plan, .. }) = &self.holds.hold else { return };
        for (member, host) in self.scenario.workload.gang_of(*item).zip(hosts_of(plan)) {
            self.cell.hold_on(claim(member), &self.shapes[self.shape_of[member]], host);
        }
    }

    pub(super) fn drop_hold(&mut self) {
        self.lift_hold();
        self.end_hold();
    }

    /// For a hold that is lifted.
    fn end_hold(&mut self) {
        self.holds.hosts().into_iter().for_each(|host| self.wake(Some(host)));
        self.holds.hold = None;
    }

    pub(super) fn note_holder_starts(&mut self) {
        let promised_ms = self.holds.hold.as_ref().and_then(|hold| hold.promised_ms);
        self.holds.delayed += usize::from(promised_ms.is_some_and(|promised_ms| promised_ms < self.now));
        self.end_hold();
    }

    /// Work that outranks the holder has taken room on these hosts.
    pub(super) fn note_eviction(&mut self, hosts: &[HostId]) {
        if self.holds.is_on_any(hosts) {
            self.drop_hold();
        }
    }

    fn ends_by(&self, item: usize) -> Option<u64> {
        let record = Some(&self.records[item]).filter(|record| record.is_running())?;
        Some(record.since_ms + self.items[item].limit_ms?)
    }

    /// When all the held room will be free. None unless all work in the holder's way has time limits.
    pub(super) fn expected_start(&mut self) -> Option<u64> {
        let Hold { item, plan, .. } = self.holds.hold.as_ref().filter(|_| self.holds.has_limits)?;
        let on_host = |&(host, copies): &(HostId, u64)| {
            let (held, running): (Vec<ClaimId>, Vec<_>) =
                self.cell.claims_on(host).into_iter().partition(|claim| self.cell.is_held(*claim));
            let ending = running.into_iter().filter_map(|claim| Some((self.ends_by(claim.0 as usize)?, claim)));
            self.cell.earliest_fit(self.shape(*item), host, copies, &held, ending.collect())
        };
        let start = plan.iter().map(on_host).try_fold(0, |latest, start| Some(latest.max(start?)))?;
        self.holds.hold.as_mut()?.promised_ms.get_or_insert(start.max(self.now));
        Some(start)
    }

    /// Whether a request that does not fit could have room held for it, given time limits in its way.
    pub(super) fn may_hold_by_limits(&self, item: usize) -> bool {
        let is_its_turn = self.holds.holder().is_none_or(|holder| self.outranks(item, holder));
        self.holds.has_limits && self.holds.next_look_ms != u64::MAX && is_its_turn && self.could_ever_start(item)
    }

    /// For the first such request of a pass. If time limits say when it can start, room is held at once, since it can
    /// be lent meanwhile.
    pub(super) fn hold_by_limits(&mut self, item: usize) {
        self.lift_hold();
        let running = self.ledger.packing.on.iter().flatten();
        let mut ends: Vec<_> = running.filter_map(|other| self.ends_by(*other)).collect();
        ends.sort_unstable();
        ends.dedup();
        let plan_for = |time: &u64| self.plan(item, Some(&|other| self.ends_by(other).is_some_and(|end| end <= *time)));
        match ends.get(ends.partition_point(|time| plan_for(time).is_none())).and_then(plan_for) {
            Some(plan) => {
                self.end_hold();
                self.hold(item, plan);
            }
            None => self.renew_hold(),
        }
    }

    /// For a pass in which a request has been overtaken. `waiters` are in their order.
    pub(super) fn hold_for_the_longest_waiter(&mut self, waiters: impl Iterator<Item = usize>) {
        let is_sure = |hold: &Hold| hold.promised_ms.is_some() || self.size(hold.item) > 1;
        if self.holds.hold.as_ref().is_some_and(is_sure) {
            return;
        }
        // A hold that has not paid off moves to the host that is now nearest to fitting.
        self.drop_hold();
        self.holds.next_look_ms = self.now + PATIENCE_MS;
        for item in waiters {
            if self.now - self.records[item].since_ms >= PATIENCE_MS
                && let Some(plan) = self.plan_by_waiting(item)
            {
                return self.hold(item, plan);
            }
        }
    }

    pub(super) fn is_hold_due(&self) -> bool {
        self.now >= self.holds.next_look_ms
    }

    fn plan_by_waiting(&mut self, item: usize) -> Option<Plan> {
        if self.size(item) == 1 {
            let host = self.cell.hold(claim(item), &self.shapes[self.shape_of[item]])?;
            self.cell.release(claim(item));
            return Some(vec![(host, 1)]);
        }
        // While work from before is in its way, a hold would leave many hosts idle for nothing.
        let since_ms = self.records[item].since_ms;
        let has_overtaken =
            |other: usize| self.items[other].run_ms.is_some() && self.records[other].since_ms >= since_ms;
        self.plan(item, Some(&has_overtaken))
    }

    /// With nothing left to happen a hold cannot pay off, and others may as well have its room.
    pub(super) fn give_up_hold(&mut self) -> bool {
        self.holds.next_look_ms = u64::MAX;
        let was_held = self.holds.hold.is_some();
        self.drop_hold();
        was_held
    }
}
