//! The requests that wait, and the passes that place them.

use super::{Event, Replay, claim};
use rustc_hash::FxHashMap;
use scalebox_model::HostId;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Bound;

/// A request that others have overtaken for this long gets a host held for it.
const PATIENCE_MS: u64 = 30_000;

/// Guaranteed before best-effort, then by priority, arrival and row.
type Turn = (bool, Reverse<i64>, u64, usize);

#[derive(Default)]
pub(super) struct Queue {
    by_shape: FxHashMap<usize, BTreeSet<Turn>>,
    /// The first waiter of each shape. If it does not fit, nor do those behind it.
    heads: BTreeSet<Turn>,
    /// Heads that have not been tried since they became so.
    untried: BTreeSet<Turn>,
    /// Hosts that have gained room since the last pass.
    freed: BTreeSet<HostId>,
    pass_is_due: bool,
    held_for: Option<usize>,
    next_hold_ms: u64,
    refused: bool,
    pub evicted: bool,
}

impl Queue {
    pub fn has_failed_someone(&self) -> bool {
        self.refused || self.evicted
    }

    fn change(&mut self, shape: usize, change: impl FnOnce(&mut BTreeSet<Turn>)) {
        let waiters = self.by_shape.entry(shape).or_default();
        let old = waiters.first().copied();
        change(waiters);
        if waiters.first() != old.as_ref() {
            for set in [&mut self.heads, &mut self.untried] {
                old.iter().for_each(|old| _ = set.remove(old));
                set.extend(waiters.first());
            }
        }
    }
}

impl Replay<'_> {
    fn turn(&self, item: usize) -> Turn {
        let request = &self.items[item].request;
        (request.best_effort, Reverse(request.priority), self.items[item].arrive_ms.unwrap_or(0), item)
    }

    /// Queues a request or, with no times, gives it its one try.
    pub(super) fn submit(&mut self, item: usize) {
        if self.scenario.timed {
            let turn = self.turn(item);
            self.queue.change(self.shape_of[item], |waiters| _ = waiters.insert(turn));
            return self.wake(None);
        }
        self.decisions += 1;
        match self.cell.place(claim(item), &self.shapes[self.shape_of[item]]) {
            Some(placement) => self.start(item, placement),
            None => self.queue.refused = true,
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
        let (mut after, mut overtaken) = (Bound::Unbounded, false);
        loop {
            let due = if freed.is_empty() { &self.queue.untried } else { &self.queue.heads };
            let Some(&turn) = due.range((after, Bound::Unbounded)).next() else { break };
            after = Bound::Excluded(turn);
            let untried = self.queue.untried.remove(&turn);
            let placed = self.try_waiter(turn, (!untried).then_some(&freed));
            overtaken |= placed && self.queue.heads.first().is_some_and(|first| *first < turn);
            self.queue.refused |= !placed;
        }
        if overtaken {
            self.hold_for_the_longest_waiter();
        }
    }

    /// An eviction is looked for on the `changed` hosts only, if it has failed on the others before.
    fn try_waiter(&mut self, turn: Turn, changed: Option<&BTreeSet<HostId>>) -> bool {
        let item = turn.3;
        let (id, shape) = (claim(item), self.shapes[self.shape_of[item]].clone());
        self.decisions += 1;
        let held_on = self.cell.placement(id).map(|hold| hold.host);
        let mut placement = if held_on.is_some() { self.cell.place_held(id) } else { self.cell.place(id, &shape) };
        let mut victims = Vec::new();
        if placement.is_none() && held_on.is_none() {
            let eviction = match changed {
                Some(hosts) => self.cell.preempt_among(id, &shape, hosts.iter().copied()),
                None => self.cell.preempt(id, &shape),
            };
            let Some(eviction) = eviction else { return false };
            victims = eviction.victims;
            self.evict(&victims);
            self.wake(Some(eviction.host));
            placement = self.cell.place_held(id);
        }
        let Some(placement) = placement else {
            assert!(victims.is_empty(), "an eviction for {} bought nothing", self.items[item].name);
            return false;
        };
        self.queue.change(self.shape_of[item], |waiters| _ = waiters.remove(&turn));
        self.start(item, placement);
        if held_on.is_some() {
            self.wake(held_on);
        }
        true
    }

    fn hold_for_the_longest_waiter(&mut self) {
        if self.now < self.queue.next_hold_ms {
            return;
        }
        // A hold that has not paid off moves to the host that is now nearest to fitting.
        let old = self.release_hold();
        self.queue.next_hold_ms = self.now + PATIENCE_MS;
        for &(.., item) in &self.queue.heads {
            let waited_long = self.now - self.records[item].since_ms >= PATIENCE_MS;
            if waited_long && self.cell.hold(claim(item), &self.shapes[self.shape_of[item]]).is_some() {
                self.queue.held_for = Some(item);
                break;
            }
        }
        if old.is_some() {
            self.wake(old);
        }
    }

    fn release_hold(&mut self) -> Option<HostId> {
        let id = claim(self.queue.held_for.take()?);
        self.cell.is_held(id).then(|| self.cell.release(id))?.map(|hold| hold.host)
    }

    /// With nothing left to happen a hold cannot pay off, and others may as well have its room.
    pub(super) fn give_up_hold(&mut self) -> bool {
        self.queue.next_hold_ms = u64::MAX;
        let freed = self.release_hold();
        freed.inspect(|host| self.wake(Some(*host))).is_some()
    }
}
