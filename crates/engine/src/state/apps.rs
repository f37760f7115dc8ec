//! Apps in memory, and their specs.

use super::{
    BulkJob, Catalog, Entry, Inflow, Micros, RunningVtasks, SPECS, SlowHost, State, StateChange, StoppedVtasks,
    StoreError, Stored, Table, Timer, VtaskScan, compile_patterns, keep,
};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

/// More than one, so that memory shrinks again after many apps were at work together.
const LOOKS_PER_ARRIVAL: usize = 4;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct App {
    pub status: AppStatus,
    /// Ctrl-Z has paused it, so `fg` lets it go on.
    pub suspended: bool,
    pub result: Option<String>,
    pub created: WallTime,
    pub status_set: WallTime,
    /// The last for which its `on_end` has started.
    pub rest: Option<super::Rest>,
    /// In stage order.
    pub modules: Vec<ModuleId>,
    /// The hosts that had joined when it was created. `slot_group` is for the others.
    pub first_hosts: BTreeSet<HostId>,
    pub open_inputs: BTreeSet<InputId>,
    pub broken_inputs: BTreeMap<InputId, String>,
    /// The streams that were open at the last break, and so are not the broken one's list given again.
    pub inputs_beside_break: BTreeSet<InputId>,
    /// Counters that were taken back across zero.
    pub doubtful_joins: Vec<String>,
    #[serde(rename = "chores")]
    pub bulk_jobs: VecDeque<BulkJob>,
    pub vtask_scan: Option<VtaskScan>,
    /// None until they are first counted.
    pub stopped_vtasks: Option<StoppedVtasks>,
    /// How far each stream of tasks from another server has come.
    pub inflows: BTreeMap<u64, Inflow>,
    /// Failed vtasks that still have their directories, oldest first.
    pub kept_vtasks: VecDeque<VtaskId>,
    /// The kinds of input for whose end some task is blocked.
    pub awaited_inputs: BTreeSet<super::InputKind>,
    /// The numbers of the walks that it has put off, and whether it must start no task until they have ended.
    pub walks: std::ops::Range<u64>,
    pub is_withdrawing: bool,
    /// Why a `from` or `gather` could not make a task, for the first few.
    pub unmade_tasks: Vec<String>,
    /// It has been given the lines of an explicit graph, which need not use every module.
    pub has_graph: bool,
}

#[derive(Default)]
pub(crate) struct AppLive {
    pub spec: Rc<AppSpec>,
    pub modules: BTreeMap<String, ModuleId>,
    pub wiring: Rc<Wiring>,
    /// The names that no field may have.
    pub module_variables: BTreeSet<String>,
    /// Attempts whose tasks have been taken back, and that may still be running.
    pub withdrawn_attempts: BTreeSet<AttemptId>,
    /// Grows with every change that a watcher could see.
    pub version: u64,
    /// Blocked tasks are left out: with only those, the app has nothing to do.
    pub open_tasks: u64,
    pub leased_tasks: u64,
    pub running_vtasks: RunningVtasks,
    /// Whether it had nothing to do when it was last looked at.
    pub was_idle: bool,
    pub pending_cleanups: BTreeMap<HostId, u64>,
    /// Slots whose `check.sh` has said no.
    pub checking: BTreeSet<SlotId>,
    /// The claims of its slots that are not idle, for sharing between apps.
    pub in_use: Resources,
    pub last_served: Micros,
    /// For `on_end`: how it stood at the last look, and since when.
    pub seen: Option<(super::Rest, Micros)>,
    /// For `keep_days`: the last task that the present sweep has looked at.
    pub swept: TaskId,
    /// When a lane of its that was empty last got a task.
    pub last_new_lane: Micros,
    pub slow_hosts: BTreeMap<(HostId, ModuleId), SlowHost>,
}

impl State {
    pub fn app(&self, id: AppId) -> &Entry<App, AppLive> {
        &self.catalog.apps[&id]
    }

    pub fn apps(&self) -> &Table<AppId, App, AppLive> {
        &self.catalog.apps
    }

    pub fn insert_app(&mut self, id: AppId, app: App) {
        self.catalog.apps.insert(id, app);
        self.note(StateChange::App(id));
    }

    pub fn edit_app(&mut self, id: AppId) -> &mut App {
        self.touch_app(id);
        self.note_app_edit(id);
        self.note(StateChange::App(id));
        self.catalog.apps.edit(&id)
    }

    /// Tells the app's watchers that there is something new to see.
    pub fn touch_app(&mut self, id: AppId) {
        self.catalog.apps.live(&id).version += 1;
    }

    /// The same for a change that may matter to any app.
    pub fn touch_every_app(&mut self) {
        self.watchers.epoch += 1;
    }

    /// Says whether that is news.
    pub fn set_app_idle(&mut self, id: AppId, is_idle: bool) -> bool {
        if is_idle {
            self.note(StateChange::AppIdle(id));
        }
        std::mem::replace(&mut self.catalog.apps.live(&id).was_idle, is_idle) != is_idle
    }

    /// Its modules must be gone.
    pub fn forget_app(&mut self, id: AppId) {
        self.touched_vtasks.retain(|_, (vtask, _)| vtask.app != id);
        self.catalog.inputs.retain(|(app, _), _| *app != id);
        if let Some(loan) = self.catalog.apps[&id].live.spec.loan {
            self.catalog.nested.remove(&(loan.attempt, id));
        }
        self.forget_bulk_jobs(id);
        [Timer::Rest(id), Timer::Expire(id)].into_iter().for_each(|timer| self.timers.cancel(timer));
        self.catalog.apps.remove(&id);
    }

    pub fn note_arrival(&mut self, app: AppId) {
        self.catalog.arrivals.push_back(app);
        self.catalog.looks_due += LOOKS_PER_ARRIVAL;
    }

    /// The next app in memory to look at for archiving, while there are too many. Each arrival pays for a few looks.
    pub fn next_archive_candidate(&mut self) -> Option<AppId> {
        let Catalog { arrivals, looks_due, apps, .. } = &mut self.catalog;
        while *looks_due > 0 && arrivals.len() > self.config.apps_kept_in_memory {
            *looks_due = (*looks_due).min(arrivals.len()) - 1;
            if let Some(app) = arrivals.pop_front().filter(|app| apps.contains_key(app)) {
                return Some(app);
            }
        }
        *looks_due = 0;
        None
    }

    /// For a candidate that is still at work.
    pub fn keep_in_memory(&mut self, app: AppId) {
        self.catalog.arrivals.push_back(app);
    }

    pub fn find_app(&self, id: AppId) -> Result<&Entry<App, AppLive>, Refusal> {
        self.catalog.apps.get(&id).ok_or_else(|| RefusalKind::NotFound.because(format!("there is no app {id}")))
    }

    pub fn adopt_spec(&mut self, app: AppId, spec: AppSpec) {
        let ids = self.catalog.apps[&app].modules.clone();
        for (stage, (id, module)) in ids.iter().zip(&spec.modules).enumerate() {
            let live = self.catalog.modules.live(id);
            live.patterns = compile_patterns(module).expect("a spec is checked before it is stored");
            (live.spec, live.stage) = (Rc::new(module.clone()), stage);
            live.is_router = spec.router.as_ref() == Some(&module.name);
            keep(&mut self.catalog.wait_queues, *id, module.launch.is_builtin(Builtin::WaitQueue));
            keep(&mut self.catalog.avoiders, *id, !module.needs.avoid.is_empty());
        }
        self.catalog.nested.extend(spec.loan.map(|loan| (loan.attempt, app)));
        if spec.keep_days.is_some() {
            self.timers.set(Timer::Expire(app), self.now + super::SECOND);
        }
        let live = self.catalog.apps.live(&app);
        live.modules = spec.modules.iter().map(|module| module.name.clone()).zip(ids).collect();
        live.module_variables = live.modules.keys().map(|name| module_variable(name)).collect();
        live.wiring = Wiring::of(&spec).expect("a spec is checked before it is stored").into();
        live.spec = Rc::new(spec);
    }

    /// For a change that leaves the modules as they are.
    pub fn edit_spec(&mut self, id: AppId, edit: impl FnOnce(&mut AppSpec)) -> Stored<()> {
        let mut spec = AppSpec::clone(&self.catalog.apps[&id].live.spec);
        edit(&mut spec);
        self.put_spec(id, Some(&spec))?;
        self.catalog.apps.live(&id).spec = Rc::new(spec);
        Ok(())
    }

    pub fn load_spec(&mut self, app: AppId) -> Stored<()> {
        let spec = self.store.document(SPECS, &app.to_string())?;
        let spec = spec.ok_or_else(|| StoreError(format!("the spec of app {app} is missing from the store")))?;
        self.adopt_spec(app, serde_json::from_str(&spec)?);
        Ok(())
    }

    pub fn put_spec(&mut self, app: AppId, spec: Option<&AppSpec>) -> Stored<()> {
        let value = spec.map(serde_json::to_string).transpose()?;
        self.store.put_document(SPECS, &app.to_string(), value.as_deref())
    }

    /// The apps in memory that the attempt has started.
    pub fn nested_apps(&self, attempt: AttemptId) -> impl Iterator<Item = AppId> {
        self.catalog.nested.range((attempt, AppId(0))..=(attempt, AppId(u64::MAX))).map(|(_, app)| *app)
    }

    /// Whether a task has started the app.
    pub fn is_nested(&self, app: AppId) -> bool {
        self.app(app).live.spec.loan.is_some()
    }

    /// Of those in memory. A user means an app that they have started, so a nested one does not count.
    pub fn newest_app(&self) -> Option<AppId> {
        self.apps().keys().rev().copied().find(|app| !self.is_nested(*app))
    }

    pub fn module_with_role(&self, app: AppId, role: VtaskRole) -> Option<ModuleId> {
        self.app(app).modules.iter().copied().find(|module| self.role(*module) == Some(role))
    }
}
