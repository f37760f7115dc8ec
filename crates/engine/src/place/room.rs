//! Modules that want more than fits: evicting for them, holding room for them, and waking them.

use super::claims::Holding;
use super::{FIRST_HOLD, claim_of, slot_of};
use crate::schedule::{Seat, Woken};
use crate::state::entities::Phase;
use crate::{Engine, Micros, SECOND, Stored};
use scalebox_model::*;
use scalebox_placement::{ClaimId, Shape};
use std::collections::{BTreeMap, BTreeSet};

/// A slot that has work is not stopped for an equal until it has been up this long. Otherwise two stages that cannot
/// be up at once would restart for every task.
const SHORTEST_TURN: Micros = SECOND;
/// A slot that is slow to start, as one that loads a model, gets a turn this many times as long as that took.
const TURN_PER_START: u64 = 3;

#[derive(Default)]
pub(super) struct Waiter {
    pub since: Micros,
    /// The newest attempt when it began to wait. Later ones have overtaken it.
    last_attempt: u64,
    /// Hosts where only elastic slots of other modules are in its way.
    contested: BTreeSet<HostId>,
    holds: BTreeMap<HostId, u64>,
    /// No host takes another slot, so one more task that may run anywhere changes nothing.
    is_saturated: bool,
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

/// What a module lacks after it has taken all that fits.
#[derive(Default)]
pub(super) struct Wants {
    /// It should be woken when room comes free.
    pub waits: bool,
    /// How many more slots it has work for, which is as many as it may evict or hold room for.
    pub slots: u64,
    /// The most on each of the hosts that were looked at.
    pub on_hosts: Vec<(HostId, u64)>,
    pub is_saturated: bool,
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

    fn release_holds(&mut self, id: ModuleId, host: HostId) {
        self.books.waiters.get_mut(&id).map(|waiter| waiter.holds.remove(&host));
        self.forget_holds(host, |module, _| module == id);
    }

    fn forget_holds(&mut self, host: HostId, select: impl Fn(ModuleId, ClaimId) -> bool) -> Vec<ModuleId> {
        let holds = self.books.holds.entry(host).or_default();
        let gone: Vec<_> = holds.extract_if(.., |(module, hold)| select(*module, *hold)).collect();
        if holds.is_empty() {
            self.books.holds.remove(&host);
        }
        gone.into_iter().inspect(|(_, hold)| drop(self.books.cell.release(*hold))).map(|(module, _)| module).collect()
    }

    fn waiter(&mut self, id: ModuleId) -> &mut Waiter {
        let (since, last_attempt) = (self.now, self.meta[&()].last_ids.attempt);
        self.books.waiters.entry(id).or_insert_with(|| Waiter { since, last_attempt, ..Waiter::default() })
    }

    fn next_hold(&self) -> ClaimId {
        ClaimId(FIRST_HOLD + self.books.holds_made)
    }

    fn note_hold(&mut self, id: ModuleId, host: HostId) {
        let hold = self.next_hold();
        self.books.holds_made += 1;
        self.books.holds.entry(host).or_default().push((id, hold));
        *self.waiter(id).holds.entry(host).or_default() += 1;
    }

    pub(super) fn make_room(&mut self, id: ModuleId, wants: Wants, woken: &Woken, lifted: &[HostId]) -> Stored<()> {
        if self.agenda.gave_way {
            self.books.waiters.entry(id).and_modify(|waiter| waiter.is_saturated = false);
            return Ok(());
        }
        if wants.waits {
            let lacks_quota = self.quota_gate(id, 1).is_err();
            let looked_at = (!woken.anywhere).then(|| self.woken_hosts(woken));
            let waiter = self.waiter(id);
            (waiter.lacks_quota, waiter.is_saturated) = (lacks_quota, wants.is_saturated);
            match looked_at {
                Some(hosts) => hosts.iter().for_each(|host| _ = waiter.contested.remove(host)),
                None => waiter.contested.clear(),
            }
            self.keep_quota_for(id, lacks_quota && wants.slots > 0 && self.is_starving(id));
            if lacks_quota && wants.slots > 0 {
                self.dismiss_lingering(&self.lasting_slots_of_project(id));
            }
            self.contend(id, wants, lifted)?;
        } else {
            self.stop_waiting(id);
        }
        for host in lifted {
            if !self.books.waiters.get(&id).is_some_and(|waiter| waiter.holds_room_on(*host)) {
                self.wait_afresh(id);
                self.wake_waiters(*host, Some(id));
            }
        }
        Ok(())
    }

    fn contend(&mut self, id: ModuleId, Wants { slots, mut on_hosts, .. }: Wants, lifted: &[HostId]) -> Stored<()> {
        let mut held: u64 = self.waiter(id).holds.values().sum();
        while held > slots
            && let Some((host, count)) = self.waiter(id).holds.pop_last()
        {
            self.release_holds(id, host);
            self.wake_on_host(id, host);
            self.wake_waiters(host, Some(id));
            held -= count;
        }
        // Where it fits, something other than room is in its way.
        on_hosts.retain(|(host, _)| !self.books.cell.fits(self.next_shape(id, *host), *host));
        if self.books.cell.outranks_any(self.shape(id)) {
            let spared = self.spared_from(id, &on_hosts, lifted);
            while held < slots && self.quota_gate(id, held + 1).is_ok() && self.preempt(id, &on_hosts, &spared)? {
                held += 1;
            }
        }
        // If room is being made for all of its tasks, one more task is a reason to look again.
        self.waiter(id).is_saturated &= held < slots;
        if slots == 0 || self.quota_gate(id, 1).is_err() {
            return Ok(());
        }
        on_hosts.sort_by_key(|(host, _)| !lifted.contains(host));
        for (host, _) in on_hosts {
            let passing = self.passing_slots(id, host);
            if passing.is_empty() || !self.fits_without(id, host, &passing) {
                continue;
            }
            self.waiter(id).contested.insert(host);
            self.dismiss_lingering(&passing);
            // With two holds on a host, neither might ever fit.
            if held > 0 || self.books.holds.contains_key(&host) {
                continue;
            }
            let yielding: Vec<_> = passing.into_iter().filter(|slot| self.must_yield(*slot, id)).collect();
            if lifted.contains(&host) || self.fits_without(id, host, &yielding) {
                let (hold, shape) = (self.next_hold(), self.next_shape(id, host).clone());
                self.books.cell.hold_on(hold, &shape, host);
                self.note_hold(id, host);
                held += 1;
            }
        }
        Ok(())
    }

    /// Declared slots keep their claims while they are up, so those of a finished app go as soon as they are in the way.
    fn dismiss_lingering(&mut self, slots: &[SlotId]) {
        for slot in slots {
            let module = self.slots[slot].module;
            if !self.lends_cpu(*slot) && self.claims_resources(*slot) && self.lingers(module) {
                self.put_to_sleep(module);
            }
        }
    }

    /// The app has run out of work, which may leave its declared slots in a waiter's way for nothing.
    pub(crate) fn offer_lingering(&mut self, app: AppId) {
        let declares_claims = |id: &ModuleId| {
            let spec = &self.modules[id].live.spec;
            !spec.slots.rules.is_empty() && !self.modules[id].live.demand.resources.is_empty() && self.lingers(*id)
        };
        if self.apps[&app].modules.iter().any(declares_claims) {
            self.books.waiters.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.wake_module(id));
        }
    }

    pub(super) fn fits_without(&self, id: ModuleId, host: HostId, gone: &[SlotId]) -> bool {
        self.books.cell.fits_without(self.next_shape(id, host), host, gone.iter().copied().map(claim_of))
    }

    /// What the module's next busy slot on the host needs: a warm one only its CPU.
    pub(super) fn next_shape(&self, id: ModuleId, host: HostId) -> &Shape {
        if self.uses_warm_slot(id, host) { self.cpu_shape(id) } else { self.shape(id) }
    }

    fn uses_warm_slot(&self, id: ModuleId, host: HostId) -> bool {
        self.warm_slots(id, host) > self.holds_on(id, host)
    }

    fn holds_on(&self, id: ModuleId, host: HostId) -> u64 {
        self.books.waiters.get(&id).and_then(|waiter| waiter.holds.get(&host)).copied().unwrap_or(0)
    }

    pub(super) fn warm_slots(&self, id: ModuleId, host: HostId) -> u64 {
        let is_warm = |id: &&SlotId| {
            let slot = &self.slots[id];
            slot.live.holding == Holding::Warm && slot.phase == Phase::On && self.health_gate(self.seat(**id)).is_ok()
        };
        self.slots_on_host(id, host).iter().filter(is_warm).count() as u64
    }

    fn claimants(&self, host: HostId) -> impl Iterator<Item = SlotId> {
        self.books.cell.claims_on(host).into_iter().filter_map(slot_of)
    }

    fn passing_slots(&self, id: ModuleId, host: HostId) -> Vec<SlotId> {
        self.claimants(host).filter(|slot| self.slots[slot].module != id && self.is_passing(*slot)).collect()
    }

    /// A waiter holds room only against work that has overtaken it. While a task from before is in its way, a hold
    /// would leave the host idle for nothing, perhaps for hours.
    fn must_yield(&self, id: SlotId, waiter: ModuleId) -> bool {
        let slot = &self.slots[&id];
        let has_overtaken = |attempt: &AttemptId| attempt.0 > self.books.waiters[&waiter].last_attempt;
        match slot.live.queue.front() {
            None => slot.live.holding == Holding::Warm && !self.keeps_turn(id, waiter),
            Some(attempt) => {
                has_overtaken(attempt) && self.turn_is_over(id, waiter) && self.goes_before(waiter, slot.module)
            }
        }
    }

    /// Call it when the slot is up.
    pub(crate) fn begin_turn(&mut self, id: SlotId) {
        let slot = self.slots.live(&id);
        slot.turn_ends = self.now + SHORTEST_TURN.max((self.now - slot.started) * TURN_PER_START);
    }

    fn turn_is_over(&self, id: SlotId, waiter: ModuleId) -> bool {
        let slot = &self.slots[&id];
        self.now >= slot.live.turn_ends || self.class(waiter) < self.class(slot.module)
    }

    /// Whether a warm slot is about to take a task, and may.
    fn keeps_turn(&self, id: SlotId, waiter: ModuleId) -> bool {
        let seat @ Seat { module, .. } = self.seat(id);
        let has_work = self.has_ready(module)
            && self.module_gate(module).is_ok()
            && self.room_gate(seat).is_ok()
            && self.health_gate(seat).is_ok()
            && self.has_admissible_task(seat);
        has_work && !(self.turn_is_over(id, waiter) && self.rank(waiter) < self.rank(module))
    }

    /// The slots on these hosts that the module may not evict, whatever the books say.
    fn spared_from(&self, id: ModuleId, hosts: &[(HostId, u64)], lifted: &[HostId]) -> BTreeSet<SlotId> {
        let is_spared = |host: HostId, other: &SlotId| {
            let slot = &self.slots[other];
            match slot.live.holding {
                _ if slot.module == id => true,
                Holding::Warm => !lifted.contains(&host) && self.keeps_turn(*other, id),
                _ => self.modules[&slot.module].live.spec.faults.never_rerun && !slot.live.queue.is_empty(),
            }
        };
        hosts.iter().flat_map(|(host, _)| self.claimants(*host).filter(move |slot| is_spared(*host, slot))).collect()
    }

    /// Evicts for one more slot, and holds the room. Says whether it could.
    fn preempt(&mut self, id: ModuleId, hosts: &[(HostId, u64)], spared: &BTreeSet<SlotId>) -> Stored<bool> {
        let open = hosts.iter().filter(|(host, most)| self.holds_on(id, *host) < *most).map(|(host, _)| *host);
        let (warm, cold): (Vec<_>, Vec<_>) = open.partition(|host| self.uses_warm_slot(id, *host));
        let choices = [(self.cpu_shape(id).clone(), warm), (self.shape(id).clone(), cold)];
        let (hold, is_spared) = (self.next_hold(), |claim| slot_of(claim).is_some_and(|slot| spared.contains(&slot)));
        let mut evictions = choices
            .into_iter()
            .filter_map(|(shape, hosts)| self.books.cell.preempt_sparing(hold, &shape, hosts, &is_spared));
        let Some(eviction) = evictions.next() else { return Ok(false) };
        self.note_hold(id, eviction.host);
        for module in self.forget_holds(eviction.host, |_, hold| eviction.broken_holds.contains(&hold)) {
            self.release_holds(module, eviction.host);
            self.wake_module(module);
            // With no victim to end, nothing else would say that the room is there.
            self.wake_on_host(id, eviction.host);
        }
        let module = &self.modules[&id];
        let (name, priority) = (&module.live.spec.name, module.live.spec.needs.priority);
        let why = format!("preempted for module {name} of app {}, with priority {priority}", module.app);
        eviction.victims.into_iter().filter_map(slot_of).try_for_each(|victim| self.evict(victim, &why))?;
        Ok(true)
    }
}
