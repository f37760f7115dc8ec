//! Modules that want more than fits: their records, the room that is held for them, and waking them.

use super::FIRST_HOLD;
use crate::schedule::Woken;
use crate::{Engine, Micros};
use scalebox_model::*;
use scalebox_placement::ClaimId;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Waiter {
    pub since: Micros,
    /// The newest attempt when it began to wait. Later ones have overtaken it.
    pub last_attempt: u64,
    /// Hosts where only elastic slots of other modules are in its way.
    pub contested: BTreeSet<HostId>,
    pub holds: BTreeMap<HostId, u64>,
    /// No host takes another slot, so one more task that may run anywhere changes nothing.
    pub is_saturated: bool,
    pub lacks_quota: bool,
}

impl Waiter {
    pub fn contests(&self, host: HostId) -> bool {
        self.contested.contains(&host)
    }

    pub fn contests_any(&self) -> bool {
        !self.contested.is_empty()
    }

    pub fn holds_room_on(&self, host: HostId) -> bool {
        self.holds.contains_key(&host)
    }

    pub fn holds_room(&self) -> bool {
        !self.holds.is_empty()
    }

    pub fn forget_host(&mut self, host: HostId) {
        self.contested.remove(&host);
        self.holds.remove(&host);
    }
}

impl Engine {
    pub(crate) fn is_saturated(&self, module: ModuleId) -> bool {
        self.books.waiters.get(&module).is_some_and(|waiter| waiter.is_saturated)
    }

    /// Whether all that has happened to a saturated module is that some of its slots took their next tasks.
    pub(super) fn has_only_gone_on(&self, id: ModuleId, woken: &Woken) -> bool {
        let is_busy = |slot: &SlotId| self.slots.get(slot).is_some_and(|slot| !slot.live.queue.is_empty());
        let is_unchanged = !woken.anywhere && woken.hosts.is_empty() && woken.slots.iter().all(is_busy);
        is_unchanged
            && self.has_ready(id)
            && self.books.waiters.get(&id).is_some_and(|w| w.is_saturated && !w.holds_room())
    }

    /// Room has come free on the host.
    pub(super) fn wake_waiters(&mut self, host: HostId, but: Option<ModuleId>) {
        let waiters = self.books.waiters.keys().copied();
        let helped: Vec<_> = waiters.filter(|id| Some(*id) != but && self.may_host(*id, host)).collect();
        helped.into_iter().for_each(|module| self.wake_on_host(module, host));
    }

    /// A wait queue binds only to a head that has room in sight. The head has no task yet, so it waits in its stead:
    /// whatever wakes the head wakes the queue.
    pub(crate) fn wait_for_head(&mut self, queue: ModuleId) {
        if let Some(head) = self.head_behind_wait_queue(queue).filter(|_| self.has_ready(queue))
            && self.seats(head).any(|seat| !self.has_room_in_sight(seat))
        {
            self.waiter(head);
        }
    }

    pub(crate) fn stop_waiting(&mut self, id: ModuleId) {
        let Some(waiter) = self.books.waiters.remove(&id) else { return };
        for host in waiter.holds.into_keys() {
            self.release_holds(id, host);
            self.wake_waiters(host, None);
        }
        self.keep_quota_for(id, false);
    }

    pub(super) fn wait_afresh(&mut self, id: ModuleId) {
        if let Some(waiter) = self.books.waiters.get_mut(&id) {
            (waiter.since, waiter.last_attempt) = (self.now, self.meta[&()].last_ids.attempt);
        }
    }

    /// Takes the module's holds off the woken hosts for its turn, so that it can use the room itself.
    pub(crate) fn lift_holds(&mut self, id: ModuleId, woken: &Woken) -> Vec<HostId> {
        let Some(waiter) = self.books.waiters.get(&id).filter(|waiter| waiter.holds_room()) else { return Vec::new() };
        let hosts: Vec<_> = match woken.anywhere || self.is_service(id) {
            true => waiter.holds.keys().copied().collect(),
            false => self.woken_hosts(woken).into_iter().filter(|host| waiter.holds_room_on(*host)).collect(),
        };
        hosts.iter().for_each(|host| self.release_holds(id, *host));
        // The room is its own, whoever else is in line.
        self.agenda.rival.take_if(|_| !hosts.is_empty());
        hosts
    }

    pub(super) fn release_holds(&mut self, id: ModuleId, host: HostId) {
        self.books.waiters.get_mut(&id).map(|waiter| waiter.holds.remove(&host));
        self.forget_holds(host, |module, _| module == id);
    }

    pub(super) fn forget_holds(&mut self, host: HostId, select: impl Fn(ModuleId, ClaimId) -> bool) -> Vec<ModuleId> {
        let holds = self.books.holds.entry(host).or_default();
        let gone: Vec<_> = holds.extract_if(.., |(module, hold)| select(*module, *hold)).collect();
        if holds.is_empty() {
            self.books.holds.remove(&host);
        }
        gone.into_iter().inspect(|(_, hold)| drop(self.books.cell.release(*hold))).map(|(module, _)| module).collect()
    }

    pub(super) fn waiter(&mut self, id: ModuleId) -> &mut Waiter {
        let (since, last_attempt) = (self.now, self.meta[&()].last_ids.attempt);
        self.books.waiters.entry(id).or_insert_with(|| Waiter { since, last_attempt, ..Waiter::default() })
    }

    pub(super) fn next_hold(&self) -> ClaimId {
        ClaimId(FIRST_HOLD + self.books.holds_made)
    }

    pub(super) fn note_hold(&mut self, id: ModuleId, host: HostId) {
        let hold = self.next_hold();
        self.books.holds_made += 1;
        self.books.holds.entry(host).or_default().push((id, hold));
        *self.waiter(id).holds.entry(host).or_default() += 1;
    }

    pub(super) fn holds_on(&self, id: ModuleId, host: HostId) -> u64 {
        self.books.waiters.get(&id).and_then(|waiter| waiter.holds.get(&host)).copied().unwrap_or(0)
    }
}
