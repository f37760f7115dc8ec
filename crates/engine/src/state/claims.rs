//! A slot's claim, from its start to its confirmed end. An elastic slot has its CPU only while it starts or has a
//! task, so the stages of a pipeline share a host without starting and stopping processes.

use super::{Candidate, Micros, Phase, State, StateChange, add_to, claim_of, keep, pinned_cores, slot_of};
use scalebox_model::*;
use scalebox_placement::Placement;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SlotClaim {
    pub resources: Resources,
    /// That of the task that it was last given.
    #[serde(skip_serializing_if = "TaskRequest::is_default")]
    pub request: TaskRequest,
    /// Positions among its host's devices.
    pub devices: Vec<u32>,
    /// It was told to stop for other work, and keeps all of its claim until it has.
    pub evicted: bool,
    /// A replica that was started from an earlier spec.
    pub outdated: bool,
    /// Until then its slot is not stopped for an equal while it has work.
    pub protected_until: Micros,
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

impl State {
    pub fn claims_resources(&self, id: SlotId) -> bool {
        self.slot(id).claim.as_ref().is_some_and(|claim| !claim.resources.is_empty())
    }

    /// Whether it gives up its CPU between tasks.
    pub fn lends_cpu(&self, id: SlotId) -> bool {
        let slot = self.slot(id);
        let spec = &self.module(slot.module).live.spec;
        let is_for_a_task = slot.claim.as_ref().is_some_and(|claim| !claim.request.resources().is_empty());
        (slot.elastic && spec.service.is_none() || spec.slots.autoscaling.is_some() || is_for_a_task)
            && self.claims_resources(id)
    }

    /// Whether it will give up its claim without being preempted.
    pub fn is_passing(&self, id: SlotId) -> bool {
        self.lends_cpu(id) || self.slot(id).phase == Phase::Stopping || self.lingers(self.slot(id).module)
    }

    /// Whether its claim ends with no task left to wait for.
    pub fn is_leaving(&self, id: SlotId) -> bool {
        let slot = self.slot(id);
        slot.claim.as_ref().is_some_and(|claim| claim.evicted)
            || slot.phase == Phase::Stopping && slot.live.queue.is_empty()
    }

    pub fn devices_of(&self, id: SlotId) -> &[u32] {
        self.slot(id).claim.as_ref().map_or(&[], |claim| &claim.devices)
    }

    /// What the slot would claim. One that `slot_group` has given an elastic module is pinned like any declared one.
    pub fn resources_for(&self, id: SlotId) -> Resources {
        let module = &self.module(self.slot(id).module).live;
        let is_pinned = !self.slot(id).elastic && module.spec.slots.autoscaling.is_none();
        match is_pinned && module.spec.needs.resources.is_empty() && !module.spec.needs.pin {
            true => Resources::new(),
            false => module.demand.resources.clone(),
        }
    }

    /// Gives the slot its claim, if that fits its host.
    pub fn book_claim(&mut self, id: SlotId) -> bool {
        self.book_claim_of(id, self.resources_for(id), TaskRequest::default())
    }

    /// The same, for a task with this request.
    pub fn book_claim_of(&mut self, id: SlotId, resources: Resources, request: TaskRequest) -> bool {
        let Candidate { module, host, .. } = self.candidate(id);
        let shape = match self.sizes(module).and_then(|sizes| sizes.get(&request)) {
            Some(size) => size.shape().clone(),
            None => self.shape_for(module, &resources),
        };
        let cell = &mut self.allocations.cell;
        let devices = if resources.is_empty() {
            // Placing it would teach the score a request for nothing.
            let placement = Placement { host, devices: Vec::new() };
            (cell.fits(&shape, host) && cell.restore(claim_of(id), &shape, placement)).then(Vec::new)
        } else {
            cell.place_among(claim_of(id), &shape, [host]).map(|placement| placement.devices)
        };
        let Some(devices) = devices else { return false };
        self.fleet.slots.edit(&id).claim = Some(SlotClaim { resources, request, devices, ..SlotClaim::default() });
        self.set_unplaced(id, false);
        true
    }

    /// For a slot that has the amounts of this request, and is about to take a task of it.
    pub fn set_slot_request(&mut self, id: SlotId, request: &TaskRequest) {
        if self.request_at(self.candidate(id)) != request {
            self.fleet.slots.edit(&id).claim.as_mut().expect("it holds a claim").request = request.clone();
        }
    }

    fn shape_for(&mut self, module: ModuleId, resources: &Resources) -> scalebox_placement::Shape {
        match *resources == self.catalog.modules[&module].live.demand.resources {
            true => self.shape(module).clone(),
            false => self.shape_with(module, resources),
        }
    }

    /// Books a claim that the slot has already.
    pub(super) fn restore_claim(&mut self, id: SlotId) {
        let slot = &self.fleet.slots[&id];
        let Some(claim) = &slot.claim else { return };
        let (resources, placement) =
            (claim.resources.clone(), Placement { host: slot.host, devices: claim.devices.clone() });
        let shape = self.shape_for(slot.module, &resources);
        self.allocations.cell.restore(claim_of(id), &shape, placement);
    }

    /// Books the slot's claim again, under its module's present rules.
    pub(super) fn rebook(&mut self, id: SlotId) {
        self.set_holding(id, Holding::Nothing);
        self.allocations.cell.release(claim_of(id));
        self.restore_claim(id);
        self.account(id);
    }

    pub(super) fn release_claim(&mut self, id: SlotId) {
        self.set_unplaced(id, false);
        if self.fleet.slots[&id].claim.is_some() {
            self.set_holding(id, Holding::Nothing);
            self.fleet.slots.edit(&id).claim = None;
            self.allocations.cell.release(claim_of(id));
            self.note(StateChange::RoomFreed { host: self.fleet.slots[&id].host, by: None });
        }
    }

    /// Makes the allocations say what the slot's phase and queue call for.
    pub(super) fn account(&mut self, id: SlotId) {
        let slot = &self.fleet.slots[&id];
        let Some(claim) = &slot.claim else { return };
        let (module, host, before) = (slot.module, slot.host, slot.live.holding);
        let is_idle = slot.live.queue.is_empty() && slot.phase != Phase::Starting;
        let is_leaving = slot.phase == Phase::Stopping && (is_idle || claim.evicted);
        let holding = if is_idle && !claim.evicted && self.lends_cpu(id) { Holding::Warm } else { Holding::All };
        match (before, holding) {
            (Holding::Warm, Holding::All) => {
                let has_cpu = self.allocations.cell.retake_cpu(claim_of(id));
                assert!(has_cpu, "a task is handed only to a slot whose CPU is free");
            }
            (Holding::Nothing | Holding::All, Holding::Warm) => {
                self.allocations.cell.release_cpu(claim_of(id));
                self.note(StateChange::RoomFreed { host, by: Some(module) });
            }
            _ => {}
        }
        if is_leaving {
            self.allocations.cell.set_leaving(claim_of(id));
        }
        if self.fleet.slots[&id].phase == Phase::Stopping {
            self.note(StateChange::SlotStopping(id));
        }
        self.set_holding(id, holding);
    }

    pub(super) fn set_holding(&mut self, id: SlotId, holding: Holding) {
        let before = std::mem::replace(&mut self.fleet.slots.live(&id).holding, holding);
        let sign = i64::from(holding == Holding::All) - i64::from(before == Holding::All);
        let slot = &self.fleet.slots[&id];
        let Some(claim) = slot.claim.as_ref().filter(|claim| sign != 0 && !claim.resources.is_empty()) else { return };
        let (module, app) = (slot.module, self.catalog.modules[&slot.module].app);
        add_to(&mut self.catalog.apps.live(&app).in_use, &claim.resources, sign);
        keep(&mut self.fleet.hosts.live(&slot.host).busy_slots, id, sign > 0);
        let demand = &mut self.catalog.modules.live(&module).demand;
        demand.busy = demand.busy.strict_add_signed(sign);
        let is_busy = demand.busy > 0;
        keep(&mut self.allocations.busy, module, is_busy);
        if !is_busy && !self.is_mixed(module) {
            self.wait_afresh(module);
        }
        if sign > 0 {
            self.note_room_taken(module, self.fleet.slots[&id].host);
            if !self.lends_cpu(id) && self.claimed_memory(id).0 > 0 {
                self.note(StateChange::MemoryKept);
            }
        }
        self.update_standing(app);
        self.charge_quota(id, sign);
    }

    /// What the slot's agent is told of its claim.
    pub fn grant(&self, id: SlotId) -> Grant {
        let slot = self.slot(id);
        let Some(claim) = &slot.claim else { return Grant::default() };
        let (needs, ids) = (&self.module(slot.module).live.spec.needs, &self.host(slot.host).devices);
        let device = |position: &u32| ids.get(*position as usize).cloned().unwrap_or_else(|| position.to_string());
        let mut resources = claim.resources.clone();
        if self.learns_memory(slot.module, &claim.request) {
            // The agent would take it for a limit.
            resources.remove(MEMORY);
        }
        let may_be_stopped = !self.module(slot.module).live.spec.faults.never_rerun;
        Grant {
            resources,
            learning: self.is_learning(id).then_some(Learning { priority: needs.priority, may_be_stopped }),
            devices: claim.devices.iter().map(device).collect(),
            limits_cpu: needs.resources.contains_key(CPU) || claim.request.resources().contains_key(CPU),
            pinned_cores: pinned_cores(needs, &claim.resources) as u32,
            best_effort: needs.best_effort,
            is_borrowed: false,
        }
    }

    pub fn claimants(&self, host: HostId) -> impl Iterator<Item = SlotId> {
        self.allocations.cell.claims_on(host).into_iter().filter_map(slot_of)
    }

    /// A claim that is evicted stays whole until its slot has stopped.
    pub fn mark_evicted(&mut self, id: SlotId) {
        self.fleet.slots.edit(&id).claim.as_mut().expect("it holds a claim").evicted = true;
    }
}
