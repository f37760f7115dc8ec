//! The requests that wait, and the passes that place them.

use super::{Event, Replay, claim};
use rustc_hash::FxHashMap;
use scalebox_model::HostId;
use scalebox_placement::Placement;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Bound;

/// Guaranteed before best-effort, then by priority, arrival and row.
type Turn = (bool, Reverse<i64>, u64, usize);
/// A shape, and a number of members.
type Kind = (usize, u64);

#[derive(Default)]
pub(super) struct Queue {
    by_kind: FxHashMap<Kind, BTreeSet<Turn>>,
    /// Those of each kind that have a time limit, the shortest first.
    by_limit: FxHashMap<Kind, BTreeSet<(u64, usize)>>,
    /// The first waiter of each kind. If it does not fit, nor do those behind it.
    heads: BTreeSet<Turn>,
    /// Heads that have not been tried since they became so.
    untried: BTreeSet<Turn>,
    /// Hosts that have gained room since the last pass.
    freed: BTreeSet<HostId>,
    pass_is_due: bool,
    refused: bool,
    pub evicted: bool,
}

impl Queue {
    pub fn has_failed_someone(&self) -> bool {
        self.refused || self.evicted
    }
}

impl Replay<'_> {
    fn turn(&self, item: usize) -> Turn {
        let request = &self.items[item].request;
        (request.best_effort, Reverse(request.priority), self.items[item].arrive_ms.unwrap_or(0), item)
    }

    pub(super) fn kind(&self, item: usize) -> Kind {
        (self.shape_of[item], self.size(item))
    }

    fn set_waiting(&mut self, item: usize, waits: bool) {
        let (kind, turn, queue) = (self.kind(item), self.turn(item), &mut self.queue);
        if let Some(limit) = self.items[item].limit_ms {
            keep(queue.by_limit.entry(kind).or_default(), (limit, item), waits);
        }
        let waiters = queue.by_kind.entry(kind).or_default();
        let old = waiters.first().copied();
        keep(waiters, turn, waits);
        if waiters.first() != old.as_ref() {
            for set in [&mut queue.heads, &mut queue.untried] {
                old.iter().for_each(|old| _ = set.remove(old));
                set.extend(waiters.first());
            }
        }
    }

    /// Queues a request or, with no times, gives it its one try.
    pub(super) fn submit(&mut self, item: usize) {
        if self.scenario.timed {
            self.set_waiting(item, true);
            return self.wake(None);
        }
        match self.place(item) {
            Some(placements) => self.start(item, placements),
            None => self.queue.refused = true,
        }
    }

    /// Books room for all of the request's members, if that is free.
    fn place(&mut self, item: usize) -> Option<Vec<Placement>> {
        self.decisions += 1;
        match self.size(item) {
            1 => self.cell.place(claim(item), &self.shapes[self.shape_of[item]]).map(|placement| vec![placement]),
            _ => self.place_gang(item),
        }
    }

    pub(super) fn wake(&mut self, freed: Option<HostId>) {
        if self.queue.heads.is_empty() {
            return;
        }
        self.queue.freed.extend(freed);
        if !std::mem::replace(&mut self.queue.pass_is_due, true) {
            self.events.push(Reverse((self.now, Event::Schedule)));
        }
    }

    pub(super) fn schedule(&mut self) {
        self.queue.pass_is_due = false;
        let freed = std::mem::take(&mut self.queue.freed);
        if self.scenario.is_first_come {
            return self.schedule_strictly();
        }
        let (mut after, mut overtaken, mut has_waiter) = (Bound::Unbounded, false, false);
        match self.holds.holder() {
            Some(holder) if !self.queue.heads.contains(&self.turn(holder)) => _ = self.try_holder(holder),
            _ => {
                self.lift_hold();
                self.renew_hold();
            }
        }
        loop {
            let due = if freed.is_empty() { &self.queue.untried } else { &self.queue.heads };
            let Some(&turn @ (.., item)) = due.range((after, Bound::Unbounded)).next() else { break };
            after = Bound::Excluded(turn);
            let untried = self.queue.untried.remove(&turn);
            let placed = match self.holds.holder() == Some(item) {
                true => self.try_holder(item),
                false => self.try_waiter(item, (!untried).then_some(&freed)),
            };
            overtaken |= placed && self.queue.heads.first().is_some_and(|first| *first < turn);
            self.queue.refused |= !placed;
            if !placed && !has_waiter && self.may_hold_by_limits(item) {
                has_waiter = true;
                self.hold_by_limits(item);
            }
        }
        if overtaken && self.is_hold_due() {
            let waiters: Vec<_> = self.queue.heads.iter().map(|(.., item)| *item).collect();
            self.hold_for_the_longest_waiter(waiters.into_iter());
        }
        self.backfill();
    }

    /// Only a request that could never start is passed over.
    fn schedule_strictly(&mut self) {
        let mut after = Bound::Unbounded;
        while let Some(&turn @ (.., item)) = self.queue.heads.range((after, Bound::Unbounded)).next() {
            after = Bound::Excluded(turn);
            if !self.try_waiter(item, None) {
                self.queue.refused = true;
                if self.could_ever_start(item) {
                    break;
                }
            }
        }
    }

    fn try_holder(&mut self, item: usize) -> bool {
        self.lift_hold();
        let Some(placements) = self.place(item) else {
            self.renew_hold();
            return false;
        };
        self.note_holder_starts();
        self.set_waiting(item, false);
        self.start(item, placements);
        true
    }

    /// An eviction is looked for on the `changed` hosts only, if it has failed on the others before.
    fn try_waiter(&mut self, item: usize, changed: Option<&BTreeSet<HostId>>) -> bool {
        let mut placements = self.place(item);
        if placements.is_none() && self.size(item) == 1 {
            placements = self.preempt(item, changed).map(|placement| vec![placement]);
        } else if placements.is_none() && self.make_room_for_gang(item) {
            placements = self.place(item);
        }
        let Some(placements) = placements else { return false };
        self.set_waiting(item, false);
        self.start(item, placements);
        true
    }

    fn preempt(&mut self, item: usize, changed: Option<&BTreeSet<HostId>>) -> Option<Placement> {
        let (id, shape) = (claim(item), &self.shapes[self.shape_of[item]]);
        let eviction = match changed {
            Some(hosts) => self.cell.preempt_among(id, shape, hosts.iter().copied()),
            None => self.cell.preempt(id, shape),
        }?;
        self.note_eviction(&[eviction.host]);
        self.evict(&eviction.victims);
        self.wake(Some(eviction.host));
        Some(
            self.cell
                .place_held(id)
                .unwrap_or_else(|| panic!("an eviction for {} bought nothing", self.items[item].name)),
        )
    }

    /// Lends the held room to requests whose limits end before the holder could start.
    fn backfill(&mut self) {
        let Some(until_ms) = self.expected_start() else { return };
        let kinds: Vec<_> = self.queue.heads.iter().map(|(.., item)| self.kind(*item)).collect();
        self.lift_hold();
        for kind in kinds {
            while let Some(item) = self.next_borrower(kind, until_ms)
                && let Some(placements) = self.place(item)
            {
                self.records[item].backfilled += 1;
                self.set_waiting(item, false);
                self.start(item, placements);
            }
        }
        self.renew_hold();
    }

    fn next_borrower(&self, kind: Kind, until_ms: u64) -> Option<usize> {
        let mut waiters = self.queue.by_limit.get(&kind)?.iter();
        let &(limit_ms, item) = waiters.find(|(_, item)| self.holds.holder() != Some(*item))?;
        (self.now + limit_ms <= until_ms).then_some(item)
    }
}

fn keep<T: Ord>(set: &mut BTreeSet<T>, item: T, is_wanted: bool) {
    _ = if is_wanted { set.insert(item) } else { set.remove(&item) };
}
