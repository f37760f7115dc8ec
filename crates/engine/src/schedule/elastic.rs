//! Elastic modules: as many slots as the backlog and the free CPUs allow. A slot holds its CPU only while it starts
//! or has a task, so the stages of a pipeline share a host without starting and stopping processes.

use super::gates::Gate;
use super::{Seat, Woken};
use crate::state::entities::Phase;
use crate::state::timers::Timer;
use crate::{Engine, Micros, Stored, TaskState};
use scalebox_model::*;
use std::cmp::Reverse;

impl Engine {
    pub(crate) fn is_elastic(&self, module: ModuleId) -> bool {
        self.modules[&module].live.spec.slots.rules.is_empty()
    }

    /// An elastic slot that is down. It is a record to reuse, not a place to run.
    pub(crate) fn is_spare(&self, id: SlotId) -> bool {
        let slot = &self.slots[&id];
        slot.elastic && slot.phase == Phase::Down && slot.error.is_none()
    }

    fn claims_cpu(&self, seat: Seat) -> bool {
        seat.slot.is_none_or(|slot| self.slots[&slot].elastic)
            && self.modules[&seat.module].live.spec.slots.unclaimed.is_none()
    }

    fn cpus(&self, host: HostId) -> u64 {
        self.hosts[&host].resources.get("cpu").map_or(1, |cpu| cpu.0.div_ceil(Amount::ONE.0))
    }

    pub(super) fn cpu_gate(&self, seat: Seat) -> Gate {
        let (used, total) = (self.hosts[&seat.host].live.cpus_held, self.cpus(seat.host));
        let has_one = seat.slot.is_some_and(|slot| self.slots[&slot].live.holds_cpu);
        if used < total || has_one || !self.claims_cpu(seat) { Ok(()) } else { Err(Wait::NoCpu { used, total }) }
    }

    pub(crate) fn account_cpu(&mut self, id: SlotId) {
        let (slot, seat) = (&self.slots[&id], self.seat(id));
        let holds = self.claims_cpu(seat) && (slot.phase == Phase::Starting || !slot.live.queue.is_empty());
        if holds == slot.live.holds_cpu {
            return;
        }
        self.slots.live(&id).holds_cpu = holds;
        let app = self.modules[&seat.module].app;
        for held in [&mut self.hosts.live(&seat.host).cpus_held, &mut self.apps.live(&app).cpus_held] {
            *held = if holds { *held + 1 } else { *held - 1 };
        }
        if !holds {
            for waiter in &self.agenda.cpu_waiters {
                self.agenda.woken.entry(*waiter).or_default().hosts.insert(seat.host);
            }
        }
    }

    /// The order in which modules get free CPUs: the app that holds fewest and has waited longest, then its later
    /// stages, so that scratch space drains and first results come early.
    pub(super) fn rank(&self, id: ModuleId) -> (u64, Micros, AppId, Reverse<usize>) {
        let module = &self.modules[&id];
        let app = &self.apps[&module.app].live;
        (app.cpus_held, app.last_served, module.app, Reverse(module.live.stage))
    }

    /// Whether the slot should run dry, because a module that goes before its own waits for a CPU of this host.
    pub(super) fn should_yield_cpu(&self, slot: SlotId) -> bool {
        let seat = self.seat(slot);
        let (own_cpus, _, own_app, own_stage) = self.rank(seat.module);
        let goes_first = |waiter: &&ModuleId| {
            let (cpus, _, app, stage) = self.rank(**waiter);
            if app == own_app { stage < own_stage } else { cpus < own_cpus }
        };
        let could_run_here = |waiter: &ModuleId| {
            let there = Seat { module: *waiter, host: seat.host, slot: None };
            self.runs_on(*waiter, seat.host) && self.has_admissible_task(there)
        };
        self.slots[&slot].live.holds_cpu && self.agenda.cpu_waiters.iter().filter(goes_first).any(could_run_here)
    }

    pub(crate) fn forget_module(&mut self, module: ModuleId) {
        self.agenda.cpu_waiters.remove(&module);
        self.agenda.suspicious.remove(&module);
    }

    /// Starts slots for tasks that no slot, running or starting, will take soon. It goes round the hosts, so that
    /// new slots spread evenly.
    pub(super) fn grow(&mut self, id: ModuleId, woken: &Woken) -> Stored<()> {
        let module = &self.modules[&id];
        if !self.is_elastic(id) || !self.has_ready(id) && module.live.slots.prefetching.is_empty() {
            self.agenda.cpu_waiters.remove(&id);
            return Ok(());
        }
        if module.live.spec.slots.unclaimed.is_none() {
            self.agenda.cpu_waiters.insert(id);
        }
        let mut hosts = if woken.anywhere {
            self.hosts_of(id)
        } else {
            let of_slots = woken.slots.iter().filter_map(|slot| self.slots.get(slot)).map(|slot| slot.host);
            woken
                .hosts
                .iter()
                .copied()
                .chain(of_slots)
                .filter(|host| self.hosts.contains_key(host) && self.runs_on(id, *host))
                .collect()
        };
        hosts.sort_by_key(|host| (self.hosts[host].live.cpus_held * 1_000 / self.cpus(*host).max(1), *host));
        hosts.dedup();
        while !hosts.is_empty() {
            for host in std::mem::take(&mut hosts) {
                if self.needs_slot(Seat { module: id, host, slot: None })? {
                    self.start_elastic_slot(id, host)?;
                    hosts.push(host);
                }
            }
        }
        Ok(())
    }

    fn needs_slot(&self, seat: Seat) -> Stored<bool> {
        let module = &self.modules[&seat.module];
        let slots = &module.live.slots;
        let is_full = module.live.spec.slots.unclaimed.is_some_and(|most| slots.running.len() >= most as usize);
        if is_full || self.cpu_gate(seat).is_err() {
            return Ok(false);
        }
        let here = slots.by_host.get(&seat.host).map_or(&[][..], Vec::as_slice);
        let rests = |slot: &SlotId| self.timers.is_set(Timer::SlotRested(*slot));
        if here.iter().any(|slot| rests(slot) || slots.idle.contains(&self.idle_rank(*slot))) {
            return Ok(false);
        }
        let (mut shared, mut bound) = (0, 0);
        for (lane, count) in self.lanes_for(seat) {
            if self.gate(seat, lane)?.is_ok() {
                *(if lane.spot.is_bound() { &mut bound } else { &mut shared }) += count;
            }
        }
        for slot in slots.prefetching.iter().take(slots.starting.len() + 1) {
            let last = self.slots[slot].live.queue.back().and_then(|attempt| self.flight.task(*attempt));
            if let Some(task) = last.filter(|task| task.state == TaskState::Queued && self.suits(seat, &task.lane.spot))
            {
                shared += u64::from(self.gate(seat, &task.lane)?.is_ok());
            }
        }
        let starting_here = here.iter().filter(|slot| slots.starting.contains(slot)).count() as u64;
        let permits = match self.permit_name(seat) {
            Some(name) => self.permits(seat.module, &name)?.max(1) as u64,
            None => u64::MAX,
        };
        let wanted = bound > starting_here || shared > 0 && shared + bound > slots.starting.len() as u64;
        Ok(wanted && starting_here < permits)
    }

    fn start_elastic_slot(&mut self, module: ModuleId, host: HostId) -> Stored<()> {
        let here = self.modules[&module].live.slots.by_host.get(&host);
        let spare = here.into_iter().flatten().copied().find(|slot| self.is_spare(*slot));
        let slot = spare.unwrap_or_else(|| self.add_slot(module, host, true, None));
        self.start_slot(slot)
    }
}
