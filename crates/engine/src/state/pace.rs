//! How long each module's tasks take on each host, and what has been concluded from that.

use super::{MILLISECOND, Micros, State, StateChange, TaskState};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

/// How many of a host's latest successes are kept.
pub(crate) const RECENT_RUNS: usize = 8;

/// One module's successful runs on one host.
#[derive(Default)]
pub(crate) struct HostRuns {
    /// A name may pass to another machine, which starts with a clean record.
    pub machine: u64,
    /// Durations, the newest first.
    pub recent: VecDeque<Micros>,
    pub count: u64,
    pub shortest: Micros,
    pub longest: Micros,
    pub last_end: Micros,
}

/// How long a module's tasks take on hosts that are well. It is saved, so that an attempt which hangs through a restart
/// is still noticed.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct UsualRun {
    pub median: Micros,
    pub longest: Micros,
}

/// A host on which one of an app's modules is several times slower than on its peers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct SlowHost {
    pub module: ModuleId,
    pub machine: u64,
    /// The longest of its latest runs, and the usual time on its peers.
    pub here: Micros,
    pub usual: Micros,
    /// The others would have done all the work before it had done one more task, so it gets none.
    pub is_held: bool,
}

impl State {
    pub fn record_pace(&mut self, slot: SlotId, duration: Micros) {
        let (module, host, now) = (self.slot(slot).module, self.slot(slot).host, self.now);
        let machine = self.host(host).machine;
        let runs = self.catalog.modules.live(&module).runs.entry(host).or_default();
        if runs.machine != machine || runs.count == 0 {
            *runs = HostRuns { machine, shortest: duration, ..HostRuns::default() };
        }
        runs.recent.truncate(RECENT_RUNS - 1);
        runs.recent.push_front(duration);
        (runs.shortest, runs.longest) = (runs.shortest.min(duration), runs.longest.max(duration));
        (runs.count, runs.last_end) = (runs.count + 1, now);
    }

    pub(super) fn forget_pace(&mut self, module: ModuleId, host: HostId) {
        self.catalog.modules.live(&module).runs.remove(&host);
        self.catalog.apps.live(&self.catalog.modules[&module].app).slow_hosts.remove(&(host, module));
    }

    pub fn mark_overdue(&mut self, id: SlotId) {
        self.fleet.slots.live(&id).is_overdue = true;
        self.touch_app(self.app_of_slot(id));
    }

    /// Small changes are not worth a write.
    pub fn set_usual_run(&mut self, id: ModuleId, usual: UsualRun) {
        let is_near = |old: Micros, new: Micros| old.abs_diff(new) <= (old / 8).max(MILLISECOND);
        let old = self.module(id).usual_run;
        if !old.is_some_and(|old| is_near(old.median, usual.median) && is_near(old.longest, usual.longest)) {
            self.catalog.modules.edit(&id).usual_run = Some(usual);
        }
    }

    /// Replaces the verdicts that this module has given.
    pub fn set_slow_hosts(&mut self, id: ModuleId, slow: BTreeMap<HostId, SlowHost>) {
        let app = self.module(id).app;
        let all = &mut self.catalog.apps.live(&app).slow_hosts;
        let old: Vec<_> = all.extract_if(.., |&(_, module), _| module == id).collect();
        let were_held = old.iter().filter(|(_, old)| old.is_held).map(|((host, _), _)| host);
        let has_changed = !were_held.eq(slow.iter().filter(|(_, new)| new.is_held).map(|(host, _)| host));
        all.extend(slow.into_iter().map(|(host, slow)| ((host, id), slow)));
        if has_changed {
            self.note(StateChange::App(app));
        }
    }

    /// The verdicts of the app's modules against the host.
    pub fn slowness(&self, app: AppId, host: HostId) -> impl Iterator<Item = &SlowHost> {
        let verdicts = self.app(app).live.slow_hosts.range((host, ModuleId(0))..=(host, ModuleId(u64::MAX)));
        verdicts.map(|(_, slow)| slow).filter(move |slow| slow.machine == self.host(host).machine)
    }

    /// How long the slot's present run has lasted, if it has one.
    pub fn running_time(&self, id: SlotId) -> Option<Micros> {
        let slot = &self.slot(id).live;
        let task = self.task_of(*slot.queue.front()?)?;
        (task.state == TaskState::Running).then(|| self.now.saturating_sub(slot.run_began))
    }
}
