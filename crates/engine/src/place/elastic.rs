//! Elastic modules: as many slots as the backlog and the free resources allow.

use super::room::Wants;
use crate::schedule::{Seat, Woken};
use crate::{Engine, Lane, Spot, Stored, TaskState};
use scalebox_model::*;

/// Up to this many hosts are compared one by one. Among more, the books' index finds the best.
const FEW_HOSTS: usize = 16;

/// How many more tasks could start on a host than have a slot starting for them.
#[derive(Clone, Copy, Default)]
struct Backlog {
    ready: u64,
    /// With tasks that busy slots could give back.
    with_prefetched: u64,
}

impl Engine {
    /// Starts slots for tasks that no slot, running or starting, will take soon.
    pub(super) fn grow(&mut self, id: ModuleId, woken: &Woken) -> Stored<Wants> {
        if !self.lacks_slots(id) {
            return Ok(Wants::default());
        }
        let hosts = if woken.anywhere { self.hosts.ids() } else { self.woken_hosts(woken).into_iter().collect() };
        if self.modules[&id].live.demand.resources.is_empty() {
            self.grow_evenly(id, &hosts)?;
        } else if hosts.len() <= FEW_HOSTS {
            while self.grow_among(id, &hosts)? {}
        } else {
            self.start_while(id, Self::lacks_slots, Self::needs_slot)?;
        }
        let module = &self.modules[&id];
        let mut wants = Wants { waits: self.lacks_slots(id), ..Wants::default() };
        if !wants.waits || self.agenda.gave_way {
            return Ok(wants);
        }
        wants.slots = module.count(TaskState::Ready).saturating_sub(module.live.slots.starting.len() as u64);
        for host in hosts.into_iter().filter(|host| wants.slots > 0 && self.may_host(id, *host)) {
            let ready = self.backlog(Seat { module: id, host, slot: None })?.ready;
            wants.on_hosts.extend((ready > 0).then_some((host, ready)));
        }
        if self.modules[&id].live.spec.needs.spread.is_some() && self.has_ready(id) {
            self.stop_useless_slots(id);
        }
        let is_plain = !self.counts_starts(id) && self.role(id).is_none();
        let has_one_lane = self.ready_lanes(id).all(|(lane, _)| lane.spot == Spot::Any);
        wants.is_saturated = wants.slots > 0 && is_plain && has_one_lane && (woken.anywhere || self.is_saturated(id));
        Ok(wants)
    }

    /// An idle slot that can take none of the waiting tasks would keep a new one out of its zone.
    fn stop_useless_slots(&mut self, id: ModuleId) {
        for (.., slot) in self.modules[&id].live.slots.idle.clone() {
            let seat = self.seat(slot);
            let is_open = |(lane, _): &(&Lane, u64)| matches!(self.gate_before_room(seat, lane), Ok(Ok(())));
            // A new slot would learn of a gate on the host only by starting, and would take over a quarantine.
            let is_held = self.slots[&slot].live.gate.is_some() || self.health_gate(seat).is_err();
            if (!is_held || self.hosts[&seat.host].drained) && !self.lanes_for(seat).iter().any(is_open) {
                self.stop_slot(slot);
            }
        }
    }

    /// Whether it has tasks for which no slot may be starting, and is allowed another slot.
    fn lacks_slots(&self, id: ModuleId) -> bool {
        let module = &self.modules[&id];
        let (slots, ready) = (&module.live.slots, module.count(TaskState::Ready));
        let has_special_lane = || self.ready_lanes(id).any(|(lane, _)| lane.spot != Spot::Any);
        !self.has_all_slots(id)
            && (ready as usize + slots.prefetching.len() > slots.starting.len() || has_special_lane())
    }

    /// `--slots N` allows no further slot once N are up, wherever they are.
    pub(crate) fn has_all_slots(&self, id: ModuleId) -> bool {
        let module = &self.modules[&id].live;
        module.spec.slots.unclaimed.is_some_and(|most| module.slots.running.len() >= most as usize)
    }

    fn grow_among(&mut self, id: ModuleId, hosts: &[HostId]) -> Stored<bool> {
        let mut needy = Vec::new();
        for host in hosts.iter().filter(|host| self.books.cell.fits(self.shape(id), **host)) {
            needy.extend(self.needs_slot(id, *host)?.then_some(*host));
        }
        let may_start = !needy.is_empty() && self.quota_gate(id, 1).is_ok() && !self.gives_way(id);
        Ok(may_start && self.start_on_best(id, &needy)?.is_some())
    }

    /// Slots that claim nothing have no best host, so they go round the hosts.
    fn grow_evenly(&mut self, id: ModuleId, hosts: &[HostId]) -> Stored<()> {
        let mut hosts = hosts.to_vec();
        hosts.sort_by_key(|host| self.slots_on_host(id, *host).iter().filter(|slot| !self.is_spare(**slot)).count());
        while !hosts.is_empty() {
            for host in std::mem::take(&mut hosts) {
                if self.lacks_slots(id) && self.grow_among(id, &[host])? {
                    hosts.push(host);
                }
            }
        }
        Ok(())
    }

    /// Starts slots on the best hosts of all that `suits` allows, while the module `lacks` some and they fit.
    pub(super) fn start_while(
        &mut self,
        id: ModuleId,
        lacks: impl Fn(&Self, ModuleId) -> bool,
        suits: impl Fn(&Self, ModuleId, HostId) -> Stored<bool>,
    ) -> Stored<()> {
        let (shape, mut passed_over) = (self.shape(id).clone(), Vec::new());
        while lacks(self, id)
            && self.quota_gate(id, 1).is_ok()
            && let Some(host) = self.books.cell.choose(&shape)
            && !self.gives_way(id)
        {
            if !suits(self, id, host)? || self.start_on_best(id, &[host])?.is_none() {
                self.books.cell.set_open(host, false);
                passed_over.push(host);
            }
        }
        passed_over.into_iter().for_each(|host| self.open_host(host));
        Ok(())
    }

    fn needs_slot(&self, module: ModuleId, host: HostId) -> Stored<bool> {
        let (slots, here) = (&self.modules[&module].live.slots, self.slots_on_host(module, host));
        let is_idle =
            |slot: &SlotId| slots.idle.contains(&self.idle_rank(*slot)) && self.health_gate(self.seat(*slot)).is_ok();
        let is_crowded = here.len() >= limits::SLOTS_PER_RULE as usize && !here.iter().any(|slot| self.is_spare(*slot));
        Ok(!is_crowded
            && !here.iter().any(is_idle)
            && self.backlog(Seat { module, host, slot: None })?.with_prefetched > 0)
    }

    fn backlog(&self, seat: Seat) -> Stored<Backlog> {
        let (slots, here) = (&self.modules[&seat.module].live.slots, self.slots_on_host(seat.module, seat.host));
        if here.iter().any(|slot| self.is_resting(*slot)) {
            return Ok(Backlog::default());
        }
        let (mut shared, mut bound, mut prefetched) = (0, 0, 0);
        for (lane, count) in self.lanes_for(seat) {
            if self.gate_before_room(seat, lane)?.is_ok() {
                *(if lane.spot.is_bound() { &mut bound } else { &mut shared }) += count;
            }
        }
        let starting = slots.starting.len() as u64;
        for slot in slots.prefetching.iter().take(if shared > starting { 0 } else { starting as usize + 1 }) {
            let last = self.slots[slot].live.queue.back().and_then(|attempt| self.flight.task(*attempt));
            if let Some(task) = last.filter(|task| task.state == TaskState::Queued && self.suits(seat, &task.lane.spot))
            {
                prefetched += u64::from(self.gate_before_room(seat, &task.lane)?.is_ok());
            }
        }
        let starting_here = here.iter().filter(|slot| slots.starting.contains(slot)).count() as u64;
        let permits = match self.permit_name(seat) {
            Some(name) => self.permits(seat.module, &name)?.max(1) as u64,
            None => u64::MAX,
        };
        let unmet = |shared: u64| {
            let anywhere = if shared > 0 { (shared + bound).saturating_sub(starting) } else { 0 };
            anywhere.max(bound.saturating_sub(starting_here)).min(permits.saturating_sub(starting_here))
        };
        Ok(Backlog { ready: unmet(shared), with_prefetched: unmet(shared + prefetched) })
    }
}
