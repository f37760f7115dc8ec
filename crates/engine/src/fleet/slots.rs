//! Which slots exist, and starting and stopping their runners.

use crate::schedule::{Place, Seat};
use crate::state::entities::{IdleRank, Phase, Slot, SlotLive};
use crate::state::timers::Timer;
use crate::{Engine, Owner, SECOND, Stored, TaskState, seconds};
use scalebox_model::*;
use scalebox_protocol::{SlotSpec, ToAgent};
use std::collections::{BTreeMap, BTreeSet};

/// How long slots stay warm once their app has nothing to do. Those of `run -- CMD` have no set-up to save.
const IDLE_TIME: crate::Micros = 300 * SECOND;
const FILTER_IDLE_TIME: crate::Micros = SECOND;

impl Engine {
    pub(crate) fn app_of_slot(&self, slot: SlotId) -> AppId {
        self.modules[&self.slots[&slot].module].app
    }

    pub(crate) fn slots_of(&self, module: ModuleId) -> Vec<SlotId> {
        self.modules[&module].live.slots.by_index.values().copied().collect()
    }

    /// The group prefix of each slot that the module declares on the host.
    pub(crate) fn declared_slots(&self, id: ModuleId, host: HostId) -> Vec<Option<String>> {
        let module = &self.modules[&id];
        let (spec, app) = (&module.live.spec, &self.apps[&module.app]);
        let in_cluster = self.is_in(&spec.cluster, host);
        let matches = |(rule, pattern): &(&SlotRule, &HostPattern)| {
            rule.pattern == HEAD_HOST && host == self.head_of(&spec.cluster)
                || in_cluster && pattern.matches(&self.hosts[&host].name)
        };
        let rules = spec.slots.rules.iter().zip(&module.live.patterns.hosts).filter(matches);
        let slots: Vec<_> = rules.flat_map(|(rule, _)| (0..rule.count).map(|_| rule.group_prefix.clone())).collect();
        match app.live.spec.slot_group.get(&spec.name) {
            Some(count) if slots.is_empty() && in_cluster && !app.first_hosts.contains(&host) => {
                vec![None; *count as usize]
            }
            _ => slots,
        }
    }

    /// Makes the module's slots on the host those that it declares.
    pub(crate) fn declare_slots_on(&mut self, module: ModuleId, host: HostId) -> Stored<()> {
        self.keep_slots_on(module, host, self.scaled_slots(module, host, self.declared_slots(module, host)))
    }

    /// Gives the module one slot on the host for each of these group prefixes, and retires any other.
    pub(crate) fn keep_slots_on(&mut self, module: ModuleId, host: HostId, wanted: Vec<Option<String>>) -> Stored<()> {
        let mut wanted = wanted.into_iter();
        for id in self.modules[&module].live.slots.by_host.get(&host).cloned().unwrap_or_default() {
            let slot = &self.slots[&id];
            let retired = match slot.elastic {
                true => !self.is_elastic(module),
                false if wanted.as_slice().first() == Some(&slot.group_prefix) => wanted.next().is_none(),
                false => true,
            };
            if retired != slot.retired {
                self.slots.edit(&id).retired = retired;
                self.sync_slot(id)?;
            }
        }
        for group_prefix in wanted {
            let slot = self.add_slot(module, host, false, group_prefix);
            self.create_permits(self.seat(slot))?;
            self.sync_slot(slot)?;
        }
        if self.is_elastic(module) && self.runs_on(module, host) {
            self.create_permits(Seat { module, host, slot: None })?;
        }
        Ok(())
    }

    pub(crate) fn add_slot(
        &mut self,
        module: ModuleId,
        host: HostId,
        elastic: bool,
        group_prefix: Option<String>,
    ) -> SlotId {
        let slots = &self.modules[&module].live.slots;
        let index = slots.by_index.last_key_value().map_or(0, |(last, _)| last + 1);
        let kept =
            slots.by_host.get(&host).into_iter().flatten().map(|slot| &self.slots[slot]).filter(|slot| !slot.retired);
        let seq = kept.map(|slot| slot.seq + 1).max().unwrap_or(0);
        let id = self.next_id(|ids| &mut ids.slot);
        self.slots.insert(id, Slot { module, host, seq, index, elastic, group_prefix, ..Slot::default() });
        self.index_slot(id);
        id
    }

    pub(crate) fn index_slot(&mut self, id: SlotId) {
        let Slot { module, host, index, runner, ref group_prefix, ref error, .. } = *self.slots[&id];
        if error.is_some() && self.recovers_by_itself(id) {
            self.timers.set(Timer::SlotRested(id), self.now);
        }
        let slots = &mut self.modules.live(&module).slots;
        slots.by_index.insert(index, id);
        slots.by_host.entry(host).or_default().push(id);
        slots.groups.extend(group_prefix.as_ref().map(|_| id));
        self.hosts.live(&host).slots.insert(id);
        self.directory.runners.extend(runner.map(|runner| (runner, id)));
    }

    /// Forgets the slot and what it holds, whose tasks must have been fenced. Its agent ends it unobserved.
    pub(crate) fn remove_slot(&mut self, id: SlotId) -> Stored<()> {
        let Slot { module, host, index, runner, .. } = *self.slots[&id];
        if let Some(runner) = runner {
            self.tell(host, ToAgent::StopSlot(runner));
        }
        for attempt in self.slots[&id].live.attempts() {
            self.flight.attempts.remove(&attempt);
        }
        self.set_phase(id, Phase::Down);
        self.clear_place(module, Place::Slot(id))?;
        let slots = &mut self.modules.live(&module).slots;
        slots.by_index.remove(&index);
        slots.dormant.remove(&id);
        slots.groups.retain(|slot| *slot != id);
        slots.by_host.entry(host).or_default().retain(|slot| *slot != id);
        if slots.by_host[&host].is_empty() {
            slots.by_host.remove(&host);
            self.modules.live(&module).progress.remove(&host);
        }
        self.hosts.live(&host).slots.remove(&id);
        self.slots.remove(&id);
        self.wake_module(module);
        Ok(())
    }

    pub(crate) fn idle_rank(&self, id: SlotId) -> IdleRank {
        let slot = &self.slots[&id];
        (slot.live.last_failed, slot.seq, id)
    }

    /// Puts the slot in the sets that its phase and queue call for.
    pub(crate) fn file_slot(&mut self, id: SlotId) {
        fn keep<T: Ord>(set: &mut BTreeSet<T>, item: T, wanted: bool) {
            if wanted {
                set.insert(item)
            } else {
                set.remove(&item)
            };
        }
        let (last_failed, seq, _) = self.idle_rank(id);
        let slot = &self.slots[&id];
        let module = self.modules.live(&slot.module);
        let prefetching = slot.live.queue.len() > 1 && !slot.live.recalled && !module.spec.launch.batch_atomic;
        let slots = &mut module.slots;
        slots.idle.remove(&(!last_failed, seq, id));
        let is_idle = slot.phase == Phase::On && slot.live.queue.is_empty() && module.spec.service.is_none();
        keep(&mut slots.idle, (last_failed, seq, id), is_idle);
        keep(&mut slots.prefetching, id, prefetching && slot.phase == Phase::On);
        keep(&mut slots.starting, id, slot.phase == Phase::Starting);
        keep(&mut slots.running, id, slot.phase != Phase::Down);
        self.account(id);
    }

    pub(super) fn set_phase(&mut self, id: SlotId, phase: Phase) {
        let app = self.app_of_slot(id);
        if phase == Phase::Down {
            self.release_claim(id);
        }
        let slot = self.slots.edit(&id);
        slot.phase = phase;
        if phase == Phase::Down {
            slot.runner.take().map(|runner| self.directory.runners.remove(&runner));
            let live = self.slots.live(&id);
            *live = SlotLive { false_starts: live.false_starts, shortages: live.shortages, ..SlotLive::default() };
            self.apps.live(&app).checking.remove(&id);
        }
        self.apps.live(&app).version += 1;
        self.file_slot(id);
    }

    pub(crate) fn sync_slots(&mut self, module: ModuleId) -> Stored<()> {
        self.slots_of(module).into_iter().try_for_each(|slot| self.sync_slot(slot))
    }

    /// Starts, stops or removes the slot, as the state of its app, module and host calls for.
    pub(crate) fn sync_slot(&mut self, id: SlotId) -> Stored<()> {
        let slot = &self.slots[&id];
        let module = &self.modules[&slot.module];
        let status = self.apps[&module.app].status;
        if slot.retired && slot.phase == Phase::Down {
            return self.remove_slot(id);
        }
        if slot.retired || slot.error.is_some() || status.has_ended() {
            self.stop_slot(id);
            return Ok(());
        }
        if self.awaits_start(id) { self.offer_start(id) } else { Ok(()) }
    }

    /// Whether it is a declared slot that should be up, and is not.
    pub(crate) fn awaits_start(&self, id: SlotId) -> bool {
        let slot = &self.slots[&id];
        let module = &self.modules[&slot.module];
        let needed = self.apps[&module.app].status == AppStatus::Running
            && !slot.retired
            && slot.error.is_none()
            && !module.live.slots.dormant.contains(&id)
            && (!module.live.asleep || module.live.spec.launch.options.always_running);
        let possible = self.host_status(slot.host) == HostStatus::Up
            && !self.stopping
            && !self.timers.is_set(Timer::SlotRested(id));
        slot.phase == Phase::Down && !slot.elastic && needed && possible
    }

    /// The slot must have its claim.
    pub(crate) fn start_slot(&mut self, id: SlotId) -> Stored<()> {
        let runner = self.next_id(|ids| &mut ids.runner);
        self.slots.edit(&id).runner = Some(runner);
        self.directory.runners.insert(runner, id);
        self.slots.live(&id).started = self.now;
        self.set_phase(id, Phase::Starting);
        let spec = self.slot_spec(id, runner)?;
        self.tell(self.slots[&id].host, ToAgent::StartSlot(Box::new(spec)));
        Ok(())
    }

    fn slot_spec(&self, id: SlotId, runner: RunnerId) -> Stored<SlotSpec> {
        let slot = &self.slots[&id];
        let module = &self.modules[&slot.module];
        let (spec, app) = (&module.live.spec, &self.apps[&module.app].live.spec);
        let mut parameters =
            self.cluster_spec(&spec.cluster).map(|cluster| cluster.parameters.clone()).unwrap_or_default();
        parameters.extend(self.hosts[&slot.host].parameters.clone().into_iter().chain(spec.settings.clone()));
        Ok(SlotSpec {
            runner,
            slot: id,
            seq: slot.seq,
            index: slot.index,
            group_prefix: slot.group_prefix.clone(),
            app: module.app,
            module: slot.module,
            module_name: spec.name.clone(),
            module_names: app.modules.iter().map(|module| module.name.clone()).collect(),
            sink_module: app.default_sink(spec).map(Into::into),
            cluster: spec.cluster.clone(),
            address: self.hosts[&slot.host].address.clone().unwrap_or_default(),
            data_root: self.data_root(&spec.cluster),
            launch: spec.launch.clone(),
            grant: self.grant(id),
            service: spec.service.clone(),
            checkpoints: self.claims_resources(id).then(|| self.checkpoints_of(module.app)),
            submitter: app.submitter.clone(),
            is_submitters_machine: self.is_submitters_machine(module.app, slot.host),
            app_asks_for_gpus: app.asks_for_gpus(),
            globals: self.globals_of(&spec.launch)?,
            parameters,
        })
    }

    fn globals_of(&self, launch: &Launch) -> Stored<BTreeMap<String, String>> {
        let values = launch.environments.iter().map(|(_, value)| value);
        let limits =
            launch.disk.dir_quota.iter().chain(&launch.disk.free_space).flat_map(|limit| [&limit.dir, &limit.gb]);
        let mut globals = BTreeMap::new();
        for name in launch
            .command
            .iter()
            .chain(&launch.image)
            .chain(values)
            .chain(limits)
            .flat_map(|text| expression_globals(text))
        {
            if let Some(value) = self.store.variable(Owner::SERVER, &name)? {
                globals.insert(name, value);
            }
        }
        Ok(globals)
    }

    /// The running task may finish. A slot that is still wanted then starts afresh.
    pub(crate) fn stop_slot(&mut self, id: SlotId) {
        let slot = &self.slots[&id];
        if let Some(runner) = slot.runner.filter(|_| slot.phase != Phase::Stopping) {
            self.tell(slot.host, ToAgent::StopSlot(runner));
            self.set_phase(id, Phase::Stopping);
        }
    }

    pub(super) fn on_slot_up(&mut self, id: SlotId) -> Stored<()> {
        if self.slots[&id].phase == Phase::Starting {
            self.set_phase(id, Phase::On);
            self.begin_turn(id);
            self.offer_lingering(self.app_of_slot(id));
            self.wake_slot(id);
            // A task that counted on the starting slots may suit none of them, and need one on another host.
            let module = self.slots[&id].module;
            if self.modules[&module].live.slots.starting.is_empty() {
                self.wake_module(module);
            }
        }
        Ok(())
    }

    /// The slot's processes are gone: what had started is lost, and the rest goes back to its queue.
    pub(super) fn put_slot_down(&mut self, id: SlotId, why: &str) -> Stored<()> {
        for attempt in self.slots[&id].live.attempts().collect::<Vec<_>>() {
            match self.flight.task(attempt).map(|task| task.state) {
                Some(TaskState::Running) => self.on_lost(attempt, why)?,
                _ => self.on_returned(attempt)?,
            }
        }
        if self.slots[&id].phase != Phase::Down {
            self.set_phase(id, Phase::Down);
            self.wake_module(self.slots[&id].module);
        }
        Ok(())
    }

    /// Sets or cancels the timers that end an idle app's slots.
    pub(crate) fn note_activity(&mut self, id: AppId) {
        let app = &self.apps[&id];
        let is_idle = app.live.open_tasks == 0 || app.status != AppStatus::Running && app.live.leased_tasks == 0;
        if is_idle != app.live.was_idle {
            self.apps.live(&id).was_idle = is_idle;
            self.set_idle_timers(id);
        } else if is_idle {
            // A paused app is idle already when its last tasks are cancelled.
            self.offer_lingering(id);
        }
    }

    /// Call it too when the app has a new spec.
    pub(crate) fn set_idle_timers(&mut self, id: AppId) {
        let app = &self.apps[&id];
        let usual = if app.live.spec.every_line_is_a_task { FILTER_IDLE_TIME } else { IDLE_TIME };
        for module in &app.modules {
            let idle_time = self.modules[module].live.spec.slots.idle_seconds.map_or(usual, seconds);
            match app.live.was_idle {
                true => self.timers.set(Timer::ModuleIdle(*module), self.now + idle_time),
                false => self.timers.cancel(Timer::ModuleIdle(*module)),
            }
        }
        self.offer_lingering(id);
    }

    pub(crate) fn on_module_idle(&mut self, id: ModuleId) -> Stored<()> {
        let Some(module) = self.modules.get(&id) else { return Ok(()) };
        if module.live.spec.launch.options.always_running
            || module.live.spec.service.is_some()
            || self.agenda.changed_apps.contains(&module.app) && self.apps[&module.app].live.open_tasks > 0
        {
            return Ok(());
        }
        self.put_to_sleep(id);
        Ok(())
    }

    pub(crate) fn put_to_sleep(&mut self, id: ModuleId) {
        self.modules.live(&id).asleep = true;
        for slot in self.slots_of(id) {
            self.stop_slot(slot);
        }
    }
}
