//! A slot's claim, from its start to its confirmed end. An elastic slot has its CPU only while it starts or has a
//! task, so the stages of a pipeline share a host without starting and stopping processes.

use super::{add_to, claim_of, slot_of};
use crate::schedule::{Gate, Place, Seat};
use crate::state::entities::Phase;
use crate::{Engine, Stored};
use scalebox_model::*;
use scalebox_placement::Placement;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Claim {
    pub resources: Resources,
    /// Positions among its host's devices.
    pub devices: Vec<u32>,
    /// It was told to stop for other work, and keeps all of its claim until it has.
    pub evicted: bool,
    /// A replica that was started from an earlier spec.
    pub outdated: bool,
}

/// How much of its claim a slot has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Holding {
    #[default]
    Nothing,
    /// All but its CPU, until other work needs it. It counts towards no quota and no app's share.
    Warm,
    All,
}

impl Engine {
    /// An elastic slot that is down. It is a record to reuse, not a place to run.
    pub(crate) fn is_spare(&self, id: SlotId) -> bool {
        let slot = &self.slots[&id];
        slot.elastic && slot.phase == Phase::Down && slot.error.is_none()
    }

    pub(crate) fn claims_resources(&self, id: SlotId) -> bool {
        self.slots[&id].claim.as_ref().is_some_and(|claim| !claim.resources.is_empty())
    }

    /// Whether it gives up its CPU between tasks.
    pub(crate) fn lends_cpu(&self, id: SlotId) -> bool {
        let slot = &self.slots[&id];
        let spec = &self.modules[&slot.module].live.spec;
        (slot.elastic && spec.service.is_none() || spec.slots.autoscaling.is_some()) && self.claims_resources(id)
    }

    /// Whether it will give up its claim without being preempted.
    pub(super) fn is_passing(&self, id: SlotId) -> bool {
        self.lends_cpu(id) || self.slots[&id].phase == Phase::Stopping || self.lingers(self.slots[&id].module)
    }

    pub(crate) fn devices_of(&self, id: SlotId) -> &[u32] {
        self.slots[&id].claim.as_ref().map_or(&[], |claim| &claim.devices)
    }

    /// Starts a slot on the best of these hosts, and says which.
    pub(super) fn start_on_best(&mut self, module: ModuleId, hosts: &[HostId]) -> Stored<Option<HostId>> {
        let shape = self.shape(module).clone();
        let Some(host) = self.books.cell.choose_among(&shape, hosts.iter().copied()) else { return Ok(None) };
        let spare = self.slots_on_host(module, host).iter().copied().find(|slot| self.is_reusable(*slot));
        let slot = spare.unwrap_or_else(|| self.add_slot(module, host, true, None));
        // Its next life may have another device.
        self.clear_place(module, Place::Slot(slot))?;
        self.claim_and_start(slot).map(|started| started.then_some(host))
    }

    fn is_reusable(&self, id: SlotId) -> bool {
        self.is_spare(id) && !self.is_resting(id)
    }

    pub(crate) fn is_resting(&self, id: SlotId) -> bool {
        self.timers.is_set(crate::Timer::SlotRested(id))
    }

    /// What the slot would claim. One that `slot_group` has given an elastic module is pinned like any declared one.
    pub(super) fn resources_for(&self, id: SlotId) -> Resources {
        let module = &self.modules[&self.slots[&id].module].live;
        let is_pinned = !self.slots[&id].elastic && module.spec.slots.autoscaling.is_none();
        match is_pinned && module.spec.needs.resources.is_empty() && !module.spec.needs.pin {
            true => Resources::new(),
            false => module.demand.resources.clone(),
        }
    }

    /// Says whether the slot fits its host.
    pub(super) fn claim_and_start(&mut self, id: SlotId) -> Stored<bool> {
        let (Seat { module, host, .. }, resources) = (self.seat(id), self.resources_for(id));
        let shape = self.shape_for(module, &resources);
        let cell = &mut self.books.cell;
        let devices = if resources.is_empty() {
            // Placing it would teach the score a request for nothing.
            let placement = Placement { host, devices: Vec::new() };
            (cell.fits(&shape, host) && cell.restore(claim_of(id), &shape, placement)).then(Vec::new)
        } else {
            cell.place_among(claim_of(id), &shape, [host]).map(|placement| placement.devices)
        };
        let Some(devices) = devices else { return Ok(false) };
        self.slots.edit(&id).claim = Some(Claim { resources, devices, ..Claim::default() });
        self.modules.live(&module).demand.unplaced.remove(&id);
        self.start_slot(id).map(|()| true)
    }

    fn shape_for(&mut self, module: ModuleId, resources: &Resources) -> scalebox_placement::Shape {
        match *resources == self.modules[&module].live.demand.resources {
            true => self.shape(module).clone(),
            false => self.shape_with(module, resources),
        }
    }

    /// Books a claim that the slot has already.
    pub(crate) fn restore_claim(&mut self, id: SlotId) {
        let slot = &self.slots[&id];
        let Some(claim) = &slot.claim else { return };
        let (resources, placement) =
            (claim.resources.clone(), Placement { host: slot.host, devices: claim.devices.clone() });
        let shape = self.shape_for(slot.module, &resources);
        self.books.cell.restore(claim_of(id), &shape, placement);
    }

    /// Books the slot's claim again, under its module's present rules.
    pub(super) fn rebook(&mut self, id: SlotId) {
        self.set_holding(id, Holding::Nothing);
        self.books.cell.release(claim_of(id));
        self.restore_claim(id);
        self.account(id);
    }

    pub(crate) fn release_claim(&mut self, id: SlotId) {
        let Seat { module, host, .. } = self.seat(id);
        self.modules.live(&module).demand.unplaced.remove(&id);
        if self.slots[&id].claim.is_some() {
            self.set_holding(id, Holding::Nothing);
            self.slots.edit(&id).claim = None;
            self.books.cell.release(claim_of(id));
            self.wake_waiters(host, None);
            if self.modules[&module].live.spec.needs.spread.is_some() {
                self.wake_module(module);
            }
        }
    }

    /// Makes the books say what the slot's phase and queue call for.
    pub(crate) fn account(&mut self, id: SlotId) {
        let slot = &self.slots[&id];
        let Some(claim) = &slot.claim else { return };
        let (module, host, before) = (slot.module, slot.host, slot.live.holding);
        let is_idle = slot.live.queue.is_empty() && slot.phase != Phase::Starting;
        let is_leaving = slot.phase == Phase::Stopping && (is_idle || claim.evicted);
        let holding = if is_idle && !claim.evicted && self.lends_cpu(id) { Holding::Warm } else { Holding::All };
        match (before, holding) {
            (Holding::Warm, Holding::All) => {
                let has_cpu = self.books.cell.retake_cpu(claim_of(id));
                assert!(has_cpu, "a task is handed only to a slot whose CPU is free");
            }
            (Holding::Nothing | Holding::All, Holding::Warm) => {
                self.books.cell.release_cpu(claim_of(id));
                self.wake_waiters(host, Some(module));
            }
            _ => {}
        }
        if is_leaving {
            self.books.cell.set_leaving(claim_of(id));
        }
        self.set_holding(id, holding);
    }

    fn set_holding(&mut self, id: SlotId, holding: Holding) {
        let before = std::mem::replace(&mut self.slots.live(&id).holding, holding);
        let sign = i64::from(holding == Holding::All) - i64::from(before == Holding::All);
        let slot = &self.slots[&id];
        let Some(claim) = slot.claim.as_ref().filter(|claim| sign != 0 && !claim.resources.is_empty()) else { return };
        let (module, app) = (slot.module, self.modules[&slot.module].app);
        add_to(&mut self.apps.live(&app).in_use, &claim.resources, sign);
        let demand = &mut self.modules.live(&module).demand;
        demand.busy = demand.busy.strict_add_signed(sign);
        if demand.busy == 0 {
            self.wait_afresh(module);
        }
        self.charge_quota(id, sign);
    }

    /// Quota for a seat that would begin to use its claim, and the CPU of a warm slot.
    pub(crate) fn room_gate(&self, seat: Seat) -> Gate {
        match seat.slot.map(|slot| (slot, self.slots[&slot].live.holding)) {
            Some((_, Holding::All)) => Ok(()),
            Some((slot, Holding::Warm)) => {
                self.quota_gate(seat.module, 1)?;
                self.books.cell.cpu_shortfall(claim_of(slot)).map_or(Ok(()), |short| Err(Wait::NoCpu(short)))
            }
            _ => self.quota_gate(seat.module, 1),
        }
    }

    /// Whether the seat has what a task needs, or gets it without the end of a service or a declared slot.
    pub(crate) fn has_room_in_sight(&self, seat @ Seat { module, host, .. }: Seat) -> bool {
        let is_new = self.lacks_room(seat);
        if is_new && seat.slot.is_none() && self.has_all_slots(module) {
            return false;
        }
        let comes_free = |id: SlotId| match self.slots[&id].module {
            // Its own slots are never evicted for it, but they take turns at the CPUs.
            own if own == module => self.slots[&id].phase == Phase::Stopping || !is_new && self.lends_cpu(id),
            other => self.is_passing(id) || self.class(module) < self.class(other),
        };
        let (cell, shape) = (&self.books.cell, if is_new { self.shape(module) } else { self.cpu_shape(module) });
        let fits_later = || {
            let gone = cell.claims_on(host).into_iter().filter(|claim| slot_of(*claim).is_none_or(comes_free));
            cell.fits_without(shape, host, gone)
        };
        self.room_gate(seat).is_ok() && (!is_new || cell.fits(shape, host))
            || fits_later() && (self.quota_gate(module, 1).is_ok() || self.would_fit_quota(module))
    }

    /// Whether the seat needs a claim before it can take a task.
    pub(crate) fn lacks_room(&self, seat: Seat) -> bool {
        seat.slot.is_none_or(|slot| self.modules[&seat.module].live.demand.unplaced.contains(&slot))
    }

    /// Stops the slot and its task now, at no cost to the task.
    pub(super) fn evict(&mut self, id: SlotId, why: &str) -> Stored<()> {
        let slot = &self.slots[&id];
        let (module, host) = (&self.modules[&slot.module], &self.hosts[&slot.host].name);
        let (app, text) = (module.app, format!("slot {id} of module {} on {host} is {why}", module.live.spec.name));
        // Last first: a slot whose running task is stopped would start the next before it heard of that one.
        let tasks: Vec<_> = slot.live.queue.iter().rev().filter_map(|held| self.flight.task(*held).cloned()).collect();
        if slot.live.holding == Holding::All {
            self.slots.edit(&id).claim.as_mut().expect("it holds a claim").evicted = true;
            self.log(Some(app), "preemption", "warn", text)?;
        }
        tasks.into_iter().try_for_each(|task| self.stop_task(task, Cause::Preempted))?;
        self.stop_slot(id);
        Ok(())
    }
}
