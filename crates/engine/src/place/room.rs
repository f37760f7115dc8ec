//! Making room for a module that wants more than fits: by evicting, or by holding a host until it has cleared.

use super::claims::Holding;
use super::{claim_of, slot_of};
use crate::schedule::Woken;
use crate::state::entities::Phase;
use crate::{Engine, Stored};
use scalebox_model::*;
use scalebox_placement::Shape;
use std::collections::BTreeSet;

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
            let is_starving = lacks_quota && wants.slots > 0 && self.is_starving(id);
            if lacks_quota && wants.slots > 0 {
                self.dismiss_lingering(&self.lasting_slots_of_project(id));
            }
            self.dismiss_lingering_for_checks(id);
            self.contend(id, wants, lifted)?;
            // Otherwise the room would clear for a module that may no longer use it.
            self.keep_quota_for(id, is_starving || self.books.waiters[&id].holds_room());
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
        let fits = |(host, _): &mut (HostId, u64)| self.books.cell.fits(self.next_shape(id, *host), *host);
        let unused: Vec<_> = on_hosts.extract_if(.., fits).filter(|(host, _)| lifted.contains(host)).collect();
        self.agenda.declined.extend(unused.into_iter().map(|(host, _)| (id, host)));
        on_hosts.retain(|(host, _)| !self.agenda.declined.contains(&(id, *host)));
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

    /// Those that lack only their CPU to take a task.
    pub(super) fn warm_slots(&self, id: ModuleId, host: HostId) -> u64 {
        let is_warm = |id: &&SlotId| {
            let slot = &self.slots[id];
            let may_run =
                || (slot.live.gate.is_none() || slot.live.may_check) && self.health_gate(self.seat(**id)).is_ok();
            slot.live.holding == Holding::Warm && slot.phase == Phase::On && may_run()
        };
        self.slots_on_host(id, host).iter().filter(is_warm).count() as u64
    }

    pub(super) fn claimants(&self, host: HostId) -> impl Iterator<Item = SlotId> {
        self.books.cell.claims_on(host).into_iter().filter_map(slot_of)
    }

    fn passing_slots(&self, id: ModuleId, host: HostId) -> Vec<SlotId> {
        self.claimants(host).filter(|slot| self.slots[slot].module != id && self.is_passing(*slot)).collect()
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
