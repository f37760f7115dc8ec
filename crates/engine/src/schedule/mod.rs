//! Handing tasks to slots. A pass looks only at what has changed since the last one.

mod gates;
mod health;
mod prefetch;
mod progress;

pub(crate) use gates::{Gate, Seat};
pub(crate) use health::{Health, Place};

use crate::place::Rank;
use crate::state::entities::Phase;
use crate::{Effect, Engine, Lane, Lease, Micros, Spot, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{Assignment, FromServer, ToAgent};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::Bound;

#[derive(Default)]
pub(crate) struct Agenda {
    woken: BTreeMap<ModuleId, Woken>,
    pub changed_apps: BTreeSet<AppId>,
    /// The first of another app in line after the module that is being served, and whether that module has given way to it.
    pub rival: Option<Rank>,
    pub gave_way: bool,
    /// Room that was held for a module, and that it then left unused. It takes it from no one again in this pass, or two
    /// waiters could break each other's holds without end.
    pub declined: BTreeSet<(ModuleId, HostId)>,
    /// Modules with a place that is paused or quarantined.
    suspicious: BTreeSet<ModuleId>,
    /// When the current generation of stored answers began.
    pub answers_since: Micros,
}

/// Where a module may now be able to start something.
#[derive(Default)]
pub(crate) struct Woken {
    pub anywhere: bool,
    pub hosts: BTreeSet<HostId>,
    pub slots: BTreeSet<SlotId>,
}

impl Engine {
    pub(crate) fn wake_module(&mut self, module: ModuleId) {
        self.agenda.woken.entry(module).or_default().anywhere = true;
    }

    pub(crate) fn wake_app(&mut self, app: AppId) {
        for module in self.apps[&app].modules.clone() {
            self.wake_module(module);
        }
    }

    pub(crate) fn wake_on_host(&mut self, module: ModuleId, host: HostId) {
        self.agenda.woken.entry(module).or_default().hosts.insert(host);
    }

    pub(crate) fn wake_slot(&mut self, slot: SlotId) {
        self.agenda.woken.entry(self.slots[&slot].module).or_default().slots.insert(slot);
    }

    pub(crate) fn wake_spot(&mut self, id: ModuleId, spot: &Spot) {
        let module = &self.modules[&id].live;
        if *spot == Spot::Any && self.is_saturated(id) {
            return;
        }
        let host = if let Spot::Host(name) = spot { self.host_named(&module.spec.cluster, name) } else { None };
        let woken = self.agenda.woken.entry(id).or_default();
        match spot {
            Spot::Host(_) => {
                woken.hosts.extend(host);
                woken.slots.extend(&module.slots.groups);
            }
            Spot::Slot(index) => woken.slots.extend(module.slots.by_index.get(index)),
            _ => woken.anywhere = true,
        }
    }

    pub(crate) fn dispatch(&mut self) -> Stored<()> {
        loop {
            for module in self.agenda.suspicious.clone() {
                self.review_health(module)?;
            }
            self.settle_vtasks()?;
            self.switch_usage_reports();
            if self.agenda.woken.is_empty() {
                self.note_changed_apps();
            }
            if self.agenda.woken.is_empty() {
                self.agenda.declined.clear();
                return Ok(());
            }
            self.review_soon();
            self.serve_in_order()?;
        }
    }

    fn note_changed_apps(&mut self) {
        for app in std::mem::take(&mut self.agenda.changed_apps) {
            if self.apps.contains_key(&app) {
                self.note_activity(app);
            }
        }
    }

    /// Serves the woken modules by rank. One whose app's share grows past the next one's goes back into the line.
    fn serve_in_order(&mut self) -> Stored<()> {
        self.agenda.woken.retain(|module, _| self.modules.contains_key(module));
        let mut line: BinaryHeap<_> = self.agenda.woken.keys().map(|id| Reverse((self.rank(*id), *id))).collect();
        while let Some(Reverse((own, id))) = line.pop() {
            let others = line.iter().map(|Reverse((rank, _))| *rank).filter(|rank| rank.app != own.app);
            let next = line.peek().map(|Reverse((rank, _))| *rank);
            self.agenda.rival = next.filter(|rank| rank.app != own.app).or_else(|| others.min());
            self.agenda.gave_way = false;
            if !self.gives_way(id) {
                let woken = self.agenda.woken.remove(&id).unwrap_or_default();
                self.serve(id, &woken)?;
                self.wake_wait_queues(id);
                if self.agenda.gave_way {
                    let again = self.agenda.woken.entry(id).or_default();
                    again.anywhere |= woken.anywhere;
                    again.hosts.extend(woken.hosts);
                    again.slots.extend(woken.slots);
                }
            }
            if self.agenda.gave_way {
                line.push(Reverse((self.rank(id), id)));
            }
        }
        (self.agenda.rival, self.agenda.gave_way) = (None, false);
        Ok(())
    }

    pub(crate) fn forget_module(&mut self, module: ModuleId) {
        self.agenda.suspicious.remove(&module);
        self.forget_demand(module);
    }

    /// Idle slots come first, then new slots, and only what is left is prefetched.
    fn serve(&mut self, id: ModuleId, woken: &Woken) -> Stored<()> {
        self.resume_vtasks(id)?;
        if self.module_gate(id).is_err() {
            self.stop_waiting(id);
            return Ok(());
        }
        if self.modules[&id].live.asleep && self.has_ready(id) {
            self.modules.live(&id).asleep = false;
            self.sync_slots(id)?;
        }
        let lifted = self.lift_holds(id, woken);
        let slots = &self.modules[&id].live.slots;
        let on_hosts = woken.hosts.iter().filter_map(|host| slots.by_host.get(host)).flatten();
        let mut named: BTreeSet<_> = woken.slots.iter().chain(on_hosts).copied().collect();
        named.retain(|slot| self.slots.get(slot).is_some_and(|slot| slot.phase == Phase::On));

        let mut idle: Vec<_> =
            named.iter().map(|slot| self.idle_rank(*slot)).filter(|rank| slots.idle.contains(rank)).collect();
        idle.sort();
        for slot in self.slots_on_trial(id) {
            self.serve_idle_slot(slot)?;
        }
        if woken.anywhere || idle.first().is_some_and(|(last_failed, ..)| *last_failed) {
            named.extend(self.serve_every_idle_slot(id)?);
        }
        for (_, _, slot) in idle {
            self.serve_idle_slot(slot)?;
        }
        self.wake_dormant_slots(id)?;
        self.find_room(id, woken, &lifted)?;
        self.wait_for_head(id);
        named.into_iter().try_for_each(|slot| self.prefetch(slot))
    }

    fn serve_every_idle_slot(&mut self, id: ModuleId) -> Stored<Vec<SlotId>> {
        let (mut fed, mut after) = (Vec::new(), Bound::Unbounded);
        while !self.agenda.gave_way && (self.has_ready(id) || !self.modules[&id].live.slots.prefetching.is_empty()) {
            let Some(rank) = self.modules[&id].live.slots.idle.range((after, Bound::Unbounded)).next().copied() else {
                break;
            };
            after = Bound::Excluded(rank);
            if self.serve_idle_slot(rank.2)? {
                fed.push(rank.2);
            }
        }
        Ok(fed)
    }

    fn serve_idle_slot(&mut self, slot: SlotId) -> Stored<bool> {
        let module = self.slots[&slot].module;
        if !self.slots[&slot].live.queue.is_empty() || self.lends_cpu(slot) && self.gives_way(module) {
            return Ok(false);
        }
        let fed = self.feed(slot, self.batch_size(module), true)?;
        if !fed {
            self.recall_for(slot)?;
        }
        Ok(fed)
    }

    fn batch_size(&self, module: ModuleId) -> usize {
        let spec = &self.modules[&module].live.spec;
        // Asking for batches accepts that the order is checked once per batch.
        spec.slots
            .batch_size
            .filter(|_| spec.launch.batch_atomic || !self.checks_each_start(module))
            .unwrap_or(1)
            .max(1) as usize
    }

    /// Hands the slot up to `most` tasks, the first in the module's order among those that its gates admit.
    fn feed(&mut self, id: SlotId, most: usize, awaited: bool) -> Stored<bool> {
        let (seat, most) = (self.seat(id), most.min(self.tasks_in_time(id)));
        let mut tasks = Vec::new();
        for lane in self.open_lanes(seat)? {
            tasks.extend(self.store.ready_tasks(seat.module, &lane, most)?);
        }
        tasks.sort_by(|a, b| (&a.sort_key, a.id).cmp(&(&b.sort_key, b.id)));
        if self.modules[&seat.module].live.spec.launch.batch_atomic {
            // One run has one VTASK_DIR, and its follow-on tasks join one vtask.
            let (vtask, is_head) =
                (tasks.first().and_then(|task| task.vtask), self.role(seat.module) == Some(VtaskRole::Head));
            tasks.retain(|task| task.vtask == vtask);
            tasks.truncate(if is_head { 1 } else { most });
        }
        let (mut assignments, mut bytes) = (Vec::new(), 0);
        let counts_starts = self.counts_starts(seat.module);
        for task in tasks.into_iter().take(most) {
            if !assignments.is_empty()
                && (bytes > limits::FRAME_BYTES / 4 || counts_starts && self.gate(seat, &task.lane)?.is_err())
            {
                break;
            }
            bytes += task.text_bytes();
            assignments.push(self.lease(id, task)?);
        }
        if assignments.is_empty() {
            return Ok(false);
        }
        self.file_slot(id);
        let app = self.modules[&seat.module].app;
        self.apps.live(&app).last_served = self.now;
        let peer = self.hosts[&seat.host].live.peer.expect("the gate admits only to hosts that are up");
        let runner = self.slots[&id].runner.expect("a slot that is on has a runner");
        self.outbox.effects.push(Effect::Send(peer, FromServer::Agent(ToAgent::Run(runner, assignments))));
        self.outbox.awaited |= awaited;
        Ok(true)
    }

    fn lease(&mut self, slot: SlotId, task: Task) -> Stored<Assignment> {
        let seat = self.seat(slot);
        let attempt = self.next_id(|ids| &mut ids.attempt);
        let host = self.hosts[&seat.host].name.clone();
        let mut headers = task.headers.clone();
        let vtask = self.admit_to_vtask(seat, &task, &mut headers)?;
        let taken = self.take_counters(seat)?;
        let mut assignment = Assignment {
            attempt,
            task: task.id,
            number: task.attempts + 1,
            body: task.body.clone(),
            headers: headers.clone(),
            vtask_dir: vtask,
        };
        if self.modules[&seat.module].live.spec.routing.mode == DistMode::HostBound && !headers.contains_key("to_host")
        {
            assignment.headers.insert("to_host".into(), host.clone());
        } else if task.extra.rebound.is_some() && !task.spot().is_bound() {
            assignment.headers.entry("to_host".into()).and_modify(|named| named.clone_from(&host));
        }
        self.hold(attempt, slot, task.id);
        let dispatched = self.wall;
        self.move_task(task, TaskState::Queued, |task| {
            let previous = task.attempt.replace(attempt).zip(task.host.replace(host));
            task.extra.lease = Some(Lease { slot, dispatched, previous, stopping: None, syncing: false, taken });
            task.vtask = vtask.map(|directory| directory.vtask);
            task.headers = headers;
        })?;
        Ok(assignment)
    }

    pub(crate) fn ready_lanes(&self, module: ModuleId) -> impl Iterator<Item = (&Lane, u64)> {
        self.lanes_from(module, Spot::Any)
    }

    fn lanes_from(&self, module: ModuleId, spot: Spot) -> impl Iterator<Item = (&Lane, u64)> {
        let lanes = self.lanes.range((module, Lane { spot, admitted: false })..);
        lanes.take_while(move |((other, _), _)| *other == module).map(|((_, lane), count)| (lane, **count))
    }

    pub(crate) fn has_ready(&self, module: ModuleId) -> bool {
        self.modules[&module].count(TaskState::Ready) > 0
    }

    /// The lanes that hold tasks which may run in this seat.
    pub(crate) fn lanes_for(&self, seat: Seat) -> Vec<(&Lane, u64)> {
        let slot = seat.slot.map(|slot| &self.slots[&slot]);
        let mut lanes: Vec<_> = self.ready_lanes(seat.module).take_while(|(lane, _)| !lane.spot.is_bound()).collect();
        lanes.retain(|(lane, _)| self.suits(seat, &lane.spot));
        let own_host = Spot::Host(self.hosts[&seat.host].name.clone());
        let prefix = slot.and_then(|slot| slot.group_prefix.as_ref());
        if let Some(prefix) = prefix {
            let in_group =
                |(lane, _): &(&Lane, u64)| matches!(&lane.spot, Spot::Host(name) if name.starts_with(prefix));
            let group = self.lanes_from(seat.module, Spot::Host(prefix.clone())).take_while(in_group);
            lanes.extend(group.filter(|(lane, _)| lane.spot != own_host));
        }
        for own in [Some(own_host), slot.map(|slot| Spot::Slot(slot.index))].into_iter().flatten() {
            lanes.extend(self.lanes_from(seat.module, own.clone()).take_while(|(lane, _)| lane.spot == own));
        }
        lanes
    }

    pub(crate) fn suits(&self, seat: Seat, spot: &Spot) -> bool {
        let slot = seat.slot.map(|slot| &self.slots[&slot]);
        match spot {
            Spot::Any => true,
            Spot::AwayFromHost(host) => *host != seat.host || !self.has_other_host(seat.module, *host),
            // An elastic slot that has started afresh is a new one, though it has the record of the old.
            Spot::AwayFromSlot(_) if slot.is_some_and(|slot| slot.elastic && slot.live.tasks_done == 0) => true,
            Spot::AwayFromSlot(other) => seat.slot != Some(*other) || !self.has_other_slot(*other),
            Spot::Host(name) => {
                let prefix = slot.and_then(|slot| slot.group_prefix.as_ref());
                *name == self.hosts[&seat.host].name || prefix.is_some_and(|prefix| name.starts_with(prefix))
            }
            Spot::Slot(index) => slot.is_some_and(|slot| slot.index == *index),
        }
    }

    fn open_lanes(&self, seat: Seat) -> Stored<Vec<Lane>> {
        let mut open = Vec::new();
        for (lane, _) in self.lanes_for(seat) {
            if self.gate(seat, lane)?.is_ok() {
                open.push(lane.clone());
            }
        }
        Ok(open)
    }
}
