//! Slots, and the indexes of them that their modules and hosts keep.

use super::{Entry, Holding, Micros, SECOND, SlotClaim, State, StateChange, Table, Timer, keep};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

/// Slots whose last task failed go last. Then low numbers go first, which spreads work over hosts.
pub(crate) type IdleRank = (bool, u32, SlotId);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    #[default]
    Down,
    Starting,
    On,
    Stopping,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Slot {
    pub module: ModuleId,
    pub host: HostId,
    pub seq: u32,
    pub index: u32,
    pub elastic: bool,
    pub group_prefix: Option<String>,
    pub phase: Phase,
    pub runner: Option<RunnerId>,
    pub error: Option<String>,
    /// Its last error was a full disk or an absent container engine, which passes by itself.
    pub awaits_host: bool,
    /// `slot set-status` or `initial_slot_status` keeps it down.
    pub is_off: bool,
    /// It is no longer declared, and goes once it is down.
    pub retired: bool,
    /// For a head's slot: a host of its group that was lost. It starts no vtask until that host is back.
    pub lost_member: Option<HostId>,
    pub hook_output: BTreeMap<String, String>,
    /// That of its last container.
    #[serde(skip_serializing_if = "super::is_default")]
    pub image: Option<SlotImage>,
    /// Exactly while it has a runner.
    pub claim: Option<SlotClaim>,
}

#[derive(Default)]
pub(crate) struct SlotLive {
    /// What the agent holds, in order.
    pub queue: VecDeque<AttemptId>,
    /// Attempts that have left the queue and whose results wait for the host's disks, with the time at which they left.
    pub syncing: BTreeMap<AttemptId, Micros>,
    pub gate: Option<Wait>,
    /// Since when `gate` has been one of disk space.
    pub shut_since: Option<Micros>,
    /// Whether a `check.sh` that has said no may be asked again.
    pub may_check: bool,
    /// Its prefetched tasks were called back, so it gets no more until it finishes one.
    pub recalled: bool,
    pub holding: Holding,
    /// When its runner was started.
    pub started: Micros,
    /// Until then it keeps its CPU from other apps' waiters.
    pub slice_ends: Micros,
    /// Since when it has been up with nothing to do.
    pub idle_since: Option<Micros>,
    pub last_failed: bool,
    /// When its present run began, and whether an event has said that it is overdue.
    pub run_began: Micros,
    pub is_overdue: bool,
    pub stats: SlotStats,
}

/// Counts by which a slot is judged. No index holds them, and no gate reads them unless a timer runs too.
#[derive(Default)]
pub(crate) struct SlotStats {
    pub tasks_done: u64,
    /// The most memory that its running task has been seen to use, if that is learned.
    pub task_memory: Amount,
    pub recent_finishes: VecDeque<Micros>,
    pub quick_failures: u32,
    /// A limit on its prefetched tasks, once failures have made it give some back.
    pub most_ahead: Option<u64>,
    /// Deaths and failed starts since it last started a task.
    pub false_starts: u32,
    /// How often in a row `check.sh` has said no.
    pub check_refusals: u32,
    /// For a replica: why its last life ended.
    pub last_end: String,
    /// How often a shortage on its host has ended it since it last ran a task, and the last such shortage.
    pub shortages: u32,
    pub shortage: Option<String>,
}

impl SlotLive {
    /// All that its agent has yet to report, oldest first.
    pub fn attempts(&self) -> impl Iterator<Item = AttemptId> {
        self.syncing.keys().chain(&self.queue).copied()
    }

    pub fn has_attempts(&self) -> bool {
        self.attempts().next().is_some()
    }
}

impl State {
    pub fn slot(&self, id: SlotId) -> &Entry<Slot, SlotLive> {
        &self.fleet.slots[&id]
    }

    pub fn slots(&self) -> &Table<SlotId, Slot, SlotLive> {
        &self.fleet.slots
    }

    pub fn runners(&self) -> &BTreeMap<RunnerId, SlotId> {
        &self.fleet.runners
    }

    pub fn slot_of_runner(&self, host: HostId, runner: RunnerId) -> Option<SlotId> {
        self.fleet.runners.get(&runner).copied().filter(|slot| self.slot(*slot).host == host)
    }

    pub fn must_stay_up(&self, id: SlotId) -> bool {
        let module = self.slot(id).module;
        self.is_service(module) || self.module(module).live.spec.launch.options.always_running
    }

    pub fn recovers_by_itself(&self, id: SlotId) -> bool {
        let slot = self.slot(id);
        slot.awaits_host || self.module(slot.module).live.spec.slots.recoverable || self.is_service(slot.module)
    }

    pub fn app_of_slot(&self, slot: SlotId) -> AppId {
        self.module(self.slot(slot).module).app
    }

    pub fn slots_of(&self, module: ModuleId) -> Vec<SlotId> {
        self.module(module).live.slots.by_index.values().copied().collect()
    }

    pub fn add_slot(&mut self, module: ModuleId, host: HostId, elastic: bool, group_prefix: Option<String>) -> SlotId {
        let slots = &self.catalog.modules[&module].live.slots;
        let index = slots.by_index.last_key_value().map_or(0, |(last, _)| last + 1);
        let kept = slots
            .by_host
            .get(&host)
            .into_iter()
            .flatten()
            .map(|slot| &self.fleet.slots[slot])
            .filter(|slot| !slot.retired);
        let seq = kept.map(|slot| slot.seq + 1).max().unwrap_or(0);
        let id = self.next_id(|ids| &mut ids.slot);
        let is_off = self.catalog.modules[&module].live.spec.slots.start_off;
        self.fleet
            .slots
            .insert(id, Slot { module, host, seq, index, elastic, group_prefix, is_off, ..Slot::default() });
        self.index_slot(id);
        if !elastic {
            self.note(StateChange::ModuleOnHost(module, host));
        }
        id
    }

    pub(super) fn index_slot(&mut self, id: SlotId) {
        let Slot { module, host, index, runner, ref group_prefix, ref error, .. } = *self.fleet.slots[&id];
        if error.is_some() && self.recovers_by_itself(id) {
            self.timers.set(Timer::SlotRested(id), self.now);
        }
        let slots = &mut self.catalog.modules.live(&module).slots;
        slots.by_index.insert(index, id);
        slots.by_host.entry(host).or_default().push(id);
        slots.groups.extend(group_prefix.as_ref().map(|_| id));
        self.fleet.hosts.live(&host).slots.insert(id);
        self.fleet.runners.extend(runner.map(|runner| (runner, id)));
    }

    pub fn idle_rank(&self, id: SlotId) -> IdleRank {
        let slot = self.slot(id);
        (slot.live.last_failed, slot.seq, id)
    }

    /// Puts the slot in the sets that its phase and queue call for.
    pub(super) fn file_slot(&mut self, id: SlotId) {
        let (last_failed, seq, _) = self.idle_rank(id);
        let slot = &self.fleet.slots[&id];
        let module = self.catalog.modules.live(&slot.module);
        let prefetching = slot.live.queue.len() > 1 && !slot.live.recalled && !module.spec.launch.batch_atomic;
        let slots = &mut module.slots;
        slots.idle.remove(&(!last_failed, seq, id));
        let is_idle = slot.phase == Phase::On && slot.live.queue.is_empty() && module.spec.service.is_none();
        keep(&mut slots.idle, (last_failed, seq, id), is_idle);
        keep(&mut slots.prefetching, id, prefetching && slot.phase == Phase::On);
        keep(&mut slots.starting, id, slot.phase == Phase::Starting);
        keep(&mut slots.running, id, slot.phase != Phase::Down);
        let host = &mut self.fleet.hosts.live(&slot.host).idle_slots;
        match (slot.live.idle_since, is_idle) {
            (None, true) => _ = host.insert((*self.fleet.slots.live(&id).idle_since.insert(self.now), id)),
            (Some(since), false) => {
                host.remove(&(since, id));
                self.fleet.slots.live(&id).idle_since = None;
            }
            _ => {}
        }
        self.account(id);
    }

    pub fn set_phase(&mut self, id: SlotId, phase: Phase) {
        let app = self.app_of_slot(id);
        if phase == Phase::Down {
            self.release_claim(id);
        }
        let slot = self.fleet.slots.edit(&id);
        slot.phase = phase;
        if phase == Phase::Down {
            slot.runner.take().map(|runner| self.fleet.runners.remove(&runner));
            let live = self.fleet.slots.live(&id);
            let was_shut = live.gate.is_some();
            let stats = SlotStats {
                false_starts: live.stats.false_starts,
                shortages: live.stats.shortages,
                ..SlotStats::default()
            };
            *live = SlotLive { stats, idle_since: live.idle_since, ..SlotLive::default() };
            let module = self.fleet.slots[&id].module;
            self.note(if was_shut { StateChange::Health(module) } else { StateChange::Module(module) });
            // Its app may have waited for only this to be archived.
            self.catalog.looks_due += 1;
            self.catalog.apps.live(&app).checking.remove(&id);
        }
        self.catalog.apps.live(&app).version += 1;
        self.file_slot(id);
    }

    /// An elastic slot that is down. It is a record to reuse, not a place to run.
    pub fn is_spare(&self, id: SlotId) -> bool {
        let slot = self.slot(id);
        slot.elastic && slot.phase == Phase::Down && slot.error.is_none() && !slot.is_off
    }

    pub fn is_resting(&self, id: SlotId) -> bool {
        self.timers.is_set(Timer::SlotRested(id))
    }

    pub fn slots_on_host(&self, module: ModuleId, host: HostId) -> &[SlotId] {
        self.module(module).live.slots.by_host.get(&host).map_or(&[], Vec::as_slice)
    }

    /// Whether the module has slots on the host, and all are turned off.
    pub fn are_slots_off(&self, module: ModuleId, host: HostId) -> bool {
        let slots = self.slots_on_host(module, host);
        !slots.is_empty() && slots.iter().all(|slot| self.slot(*slot).is_off)
    }

    /// For a slot that comes back from the archive.
    pub fn insert_slot(&mut self, id: SlotId, slot: Slot) {
        self.fleet.slots.insert(id, slot);
        self.index_slot(id);
    }

    /// For the fields that no index holds: its error, and whether it is off, retired or has lost a member.
    pub fn edit_slot(&mut self, id: SlotId) -> &mut Slot {
        self.touch_app(self.app_of_slot(id));
        self.note(StateChange::Health(self.fleet.slots[&id].module));
        self.fleet.slots.edit(&id)
    }

    pub fn set_hook_output(&mut self, id: SlotId, hook: String, output: String) {
        if self.fleet.slots[&id].hook_output.get(&hook) != Some(&output) {
            self.fleet.slots.edit(&id).hook_output.insert(hook, output);
        }
    }

    pub fn slot_stats(&mut self, id: SlotId) -> &mut SlotStats {
        &mut self.fleet.slots.live(&id).stats
    }

    /// Forgets a slot and the attempts that it holds, whose tasks must have been fenced.
    pub fn forget_slot(&mut self, id: SlotId) {
        let Slot { module, host, index, .. } = *self.fleet.slots[&id];
        for attempt in Vec::from_iter(self.fleet.slots[&id].live.attempts()) {
            self.in_flight.attempts.remove(&attempt);
            self.note_fenced_end(id, attempt);
        }
        self.set_phase(id, Phase::Down);
        let slots = &mut self.catalog.modules.live(&module).slots;
        slots.by_index.remove(&index);
        slots.dormant.remove(&id);
        slots.groups.retain(|slot| *slot != id);
        slots.by_host.entry(host).or_default().retain(|slot| *slot != id);
        if slots.by_host[&host].is_empty() {
            slots.by_host.remove(&host);
            self.catalog.modules.live(&module).progress.remove(&host);
        }
        self.fleet.hosts.live(&host).slots.remove(&id);
        self.fleet.slots.remove(&id);
    }

    /// Gives a slot that has its claim a runner, which is starting from now on.
    pub fn assign_runner(&mut self, id: SlotId) -> RunnerId {
        let runner = self.next_id(|ids| &mut ids.runner);
        self.fleet.slots.edit(&id).runner = Some(runner);
        self.fleet.runners.insert(runner, id);
        self.fleet.slots.live(&id).started = self.now;
        self.set_phase(id, Phase::Starting);
        runner
    }

    /// Until `protected_until` the slot is not stopped for an equal while it has work.
    pub fn set_slot_up(&mut self, id: SlotId, protected_until: Micros) {
        self.fleet.slots.edit(&id).claim.as_mut().expect("a slot with a runner has a claim").protected_until =
            protected_until;
        // The clock is saved with the meta record, and that time means nothing without it.
        self.meta.edit(&());
        self.note_start_time(id);
        self.set_phase(id, Phase::On);
        self.note(StateChange::SlotUp(id));
    }

    /// A declared slot that is dormant stays down until there is a task for it.
    pub fn set_dormant(&mut self, id: SlotId, is_dormant: bool) {
        keep(&mut self.catalog.modules.live(&self.fleet.slots[&id].module).slots.dormant, id, is_dormant);
    }

    /// A declared slot that is unplaced should be up, and waits for room.
    pub fn set_unplaced(&mut self, id: SlotId, is_unplaced: bool) {
        let Slot { module, host, .. } = *self.fleet.slots[&id];
        keep(&mut self.catalog.modules.live(&module).demand.unplaced, id, is_unplaced);
        if is_unplaced {
            self.note(StateChange::ModuleOnHost(module, host));
        }
    }

    /// What holds the slot's tasks back on its host, if anything does.
    pub fn set_gate(&mut self, id: SlotId, wait: Option<Wait>) {
        let (app, module) = (self.app_of_slot(id), self.fleet.slots[&id].module);
        keep(&mut self.catalog.apps.live(&app).checking, id, matches!(wait, Some(Wait::Check { .. })));
        let is_head = self.role(module) == Some(VtaskRole::Head);
        let slot = self.fleet.slots.live(&id);
        let lacks_disk = match &wait {
            // A head waits for earlier items in any healthy run, and their end opens its gate.
            Some(Wait::DirQuota { holders, .. } | Wait::FreeSpace { holders, .. }) => {
                !is_head || holders.unfinished.vtasks == 0
            }
            _ => false,
        };
        slot.shut_since = lacks_disk.then(|| slot.shut_since.unwrap_or(self.now));
        (slot.gate, slot.may_check) = (wait, false);
        self.touch_app(app);
        self.note(StateChange::Health(module));
    }

    /// Its host may count as sick by now, and so be no reason for heads to keep away from other sick hosts.
    pub fn note_slot_stays_shut(&mut self, id: SlotId) {
        self.note(StateChange::Health(self.fleet.slots[&id].module));
    }

    pub fn allow_check(&mut self, id: SlotId) {
        if self.fleet.slots.contains_key(&id) {
            self.fleet.slots.live(&id).may_check = true;
            self.note(StateChange::SlotFree(id));
        }
    }

    pub(super) fn note_slot_start(&mut self, id: SlotId) {
        let slot = self.fleet.slots.live(&id);
        (slot.stats.false_starts, slot.stats.check_refusals) = (0, 0);
        (slot.run_began, slot.is_overdue) = (self.now, false);
        if slot.gate.take_if(|wait| slot.may_check && matches!(wait, Wait::Check { .. })).is_some() {
            let Slot { module, host, .. } = *self.fleet.slots[&id];
            self.catalog.apps.live(&self.catalog.modules[&module].app).checking.remove(&id);
            self.note(StateChange::ModuleOnHost(module, host));
        }
    }

    /// Learns from one run in the slot how long the module's tasks take.
    pub fn record_run(&mut self, id: SlotId, has_failed: bool, duration: Micros) {
        let module = self.fleet.slots[&id].module;
        let module = self.catalog.modules.live(&module);
        module.mean_run =
            Some(module.mean_run.map_or(duration, |mean| (mean * 7).saturating_add(duration) / 8).min(3_600 * SECOND));
        let slot = self.fleet.slots.live(&id);
        (slot.recalled, slot.last_failed) = (false, has_failed);
        slot.stats.most_ahead = slot.stats.most_ahead.map(|most| most + u64::from(!has_failed));
        (slot.run_began, slot.is_overdue) = (self.now, false);
        // Ever more rarely while tasks are quick, since it costs as much as one of those.
        if (slot.stats.tasks_done + 1).is_power_of_two() || duration > SECOND / 100 {
            self.share_mean_run(self.slot(id).module);
        }
    }

    pub fn set_recalled(&mut self, id: SlotId) {
        self.fleet.slots.live(&id).recalled = true;
        self.file_slot(id);
    }

    /// Call it once the slot has been given tasks. If its time slice has ended, the next one begins.
    pub fn note_served(&mut self, id: SlotId, time_slice: Micros) {
        let slot = self.fleet.slots.live(&id);
        if slot.slice_ends <= self.now {
            slot.slice_ends = self.now + time_slice;
        }
        let app = self.app_of_slot(id);
        self.catalog.apps.live(&app).last_served = self.now;
        self.file_slot(id);
        self.update_standing(app);
    }
}
