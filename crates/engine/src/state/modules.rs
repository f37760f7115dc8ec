//! Modules: their counts of tasks, their slots, and what kind each is.

use super::{
    Catalog, Demand, Entry, FailureDomain, Health, HostRuns, IdleRank, Micros, State, StateChange, Table, TaskState,
    UsualRun, keep,
};
use scalebox_model::*;
use scalebox_protocol::{Counts, Refusal, RefusalKind};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Module {
    pub app: AppId,
    /// By `TaskState`.
    #[serde(deserialize_with = "counts_of_any_format")]
    pub counts: [u64; TaskState::ALL.len()],
    /// Those of its succeeded tasks that were skipped.
    #[serde(skip_serializing_if = "super::is_default")]
    pub cached: u64,
    /// Those of its cancelled tasks that `task cancel` has dismissed.
    pub dismissed: u64,
    pub paused: bool,
    /// Failures that `app resume` has accepted.
    pub failures_forgiven: u64,
    /// Some task has had a sort key, so the order is checked at each start.
    pub ordered: bool,
    pub health: Vec<(FailureDomain, Health)>,
    /// The quarantines of machines that have given up their hosts' names, by `machine_key`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub absent_machines: Vec<(String, Health)>,
    /// The most that one of its slots has used.
    pub peak: Usage,
    #[serde(skip_serializing_if = "super::is_default")]
    pub memory: super::SeenMemory,
    #[serde(skip_serializing_if = "super::is_default")]
    pub node_time: super::node_time::NodeTime,
    pub usual_run: Option<UsualRun>,
    pub history: super::History,
    /// For a gather: the sets of `by` fields by which upstream tasks have been counted.
    #[serde(skip_serializing_if = "super::is_default")]
    pub group_masks: BTreeSet<u64>,
    /// Where a `from` lists it with others: the fields that all its successes have had.
    #[serde(skip_serializing_if = "super::is_default")]
    pub common_fields: Option<BTreeSet<String>>,
    /// In a graph: how long its tasks take, and the longest path that starts with one that is ready.
    #[serde(skip_serializing_if = "super::is_default")]
    pub expected_run: Option<Micros>,
    #[serde(skip_serializing_if = "super::is_default")]
    pub path_ahead_ms: Option<u64>,
}

/// Format 1 had fewer states.
fn counts_of_any_format<'de, D: serde::Deserializer<'de>>(stored: D) -> Result<[u64; TaskState::ALL.len()], D::Error> {
    let counts = Vec::<u64>::deserialize(stored)?;
    Ok(std::array::from_fn(|state| counts.get(state).copied().unwrap_or(0)))
}

impl Module {
    pub fn count(&self, state: TaskState) -> u64 {
        self.counts[state as usize]
    }

    pub fn shown_counts(&self) -> Counts {
        let of = |status| {
            TaskState::ALL.iter().filter(|state| state.status() == Some(status)).map(|state| self.count(*state)).sum()
        };
        Counts {
            initial: of(TaskStatus::Initial),
            blocked: of(TaskStatus::Blocked),
            cached: self.cached,
            ready: of(TaskStatus::Ready),
            queued: of(TaskStatus::Queued),
            running: of(TaskStatus::Running),
            succeeded: of(TaskStatus::Succeeded),
            failed: of(TaskStatus::Failed),
            cancelled: of(TaskStatus::Cancelled),
        }
    }
}

#[derive(Default)]
pub(crate) struct ModuleLive {
    pub spec: Rc<ModuleSpec>,
    pub stage: usize,
    pub is_router: bool,
    pub patterns: Patterns,
    pub slots: ModuleSlots,
    pub demand: Demand,
    /// When autoscaling last changed its count on each host.
    pub scaled: BTreeMap<HostId, Micros>,
    /// Its slots are not kept up, because the app has had nothing to do.
    pub asleep: bool,
    /// A moving mean of its tasks' run time, which sizes the prefetch.
    pub mean_run: Option<Micros>,
    pub runs: BTreeMap<HostId, HostRuns>,
    pub usual_span: super::usual_span::UsualSpan,
    /// `node_progress` of each host, with its groups.
    pub progress: BTreeMap<HostId, (i64, ProgressGroups)>,
    /// The targets that it has passed over, each with an event.
    pub passed_over: BTreeSet<String>,
    /// Retried vtasks, by the semaphore whose permit they wait for.
    pub resuming: BTreeMap<Option<String>, BTreeSet<VtaskId>>,
}

/// The name of a host's group under each rule of `node_progress_gap`, where the rule matches it.
pub(crate) type ProgressGroups = Vec<Option<Vec<u8>>>;

/// A module's regexes, compiled.
#[derive(Default)]
pub(crate) struct Patterns {
    pub hosts: Vec<HostPattern>,
    pub group: Option<regex::bytes::Regex>,
    pub progress: Vec<(regex::bytes::Regex, i64)>,
}

#[derive(Default)]
pub(crate) struct ModuleSlots {
    pub by_index: BTreeMap<u32, SlotId>,
    pub by_host: BTreeMap<HostId, Vec<SlotId>>,
    pub groups: Vec<SlotId>,
    /// Up with nothing to do, in the order in which they are offered work.
    pub idle: BTreeSet<IdleRank>,
    /// Holding attempts that have not started and could run elsewhere.
    pub prefetching: BTreeSet<SlotId>,
    /// See [`State::keep_tasks_ahead`].
    pub keep_tasks_until: Micros,
    /// Declared slots that a shortage on their host keeps down until there is a task for them.
    pub dormant: BTreeSet<SlotId>,
    pub starting: BTreeSet<SlotId>,
    pub running: BTreeSet<SlotId>,
}

impl State {
    pub fn module(&self, id: ModuleId) -> &Entry<Module, ModuleLive> {
        &self.catalog.modules[&id]
    }

    pub fn modules(&self) -> &Table<ModuleId, Module, ModuleLive> {
        &self.catalog.modules
    }

    pub fn wait_queues(&self) -> &BTreeSet<ModuleId> {
        &self.catalog.wait_queues
    }

    pub fn find_module(&self, app: AppId, name: &str) -> Result<ModuleId, Refusal> {
        let modules = &self.find_app(app)?.live.modules;
        modules.get(name).copied().ok_or_else(|| {
            let names: Vec<_> = modules.keys().map(String::as_str).collect();
            RefusalKind::NotFound.because(format!("app {app} has no module `{name:.200}`; it has {}", names.join(", ")))
        })
    }

    /// Whether its slots are started wherever there is room: for its backlog, or as a service's replicas.
    pub fn is_elastic(&self, module: ModuleId) -> bool {
        let slots = &self.module(module).live.spec.slots;
        slots.rules.is_empty() && slots.autoscaling.is_none()
    }

    pub fn is_service(&self, module: ModuleId) -> bool {
        self.module(module).live.spec.service.is_some()
    }

    /// `--slots N` allows no further slot once N are up, wherever they are.
    pub fn has_all_slots(&self, id: ModuleId) -> bool {
        let module = &self.module(id).live;
        module.spec.slots.unclaimed.is_some_and(|most| module.slots.running.len() >= most as usize)
    }

    /// Whether its app has done all its work, so that its slots are up only in case more comes.
    pub fn lingers(&self, id: ModuleId) -> bool {
        let module = self.module(id);
        let (spec, app) = (&module.live.spec, self.app(module.app));
        let is_kept = spec.service.is_some() || spec.launch.options.always_running || spec.slots.idle_seconds.is_some();
        let has_worked = || app.modules.iter().any(|stage| self.module(*stage).shown_counts().total() > 0);
        app.live.open_tasks == 0 && app.open_inputs.is_empty() && !is_kept && has_worked()
    }

    /// Whether a start changes what the gates say next.
    pub fn counts_starts(&self, module: ModuleId) -> bool {
        let admission = &self.module(module).live.spec.admission;
        admission.vtask_size.is_some()
            || !admission.progress_gaps.is_empty()
            || self.head_behind_wait_queue(module).is_some()
    }

    pub fn insert_module(&mut self, id: ModuleId, module: Module) {
        self.catalog.modules.insert(id, module);
    }

    pub fn edit_module(&mut self, id: ModuleId) -> &mut Module {
        self.note(StateChange::Module(id));
        self.catalog.modules.edit(&id)
    }

    /// Its slots must be gone.
    pub fn forget_module(&mut self, id: ModuleId) {
        if self.ready_lanes(id).next().is_some() {
            self.catalog.gone_with_lanes.insert(id);
        }
        self.stop_waiting(id);
        self.set_slow_hosts(id, BTreeMap::new());
        let Catalog { suspicious, wait_queues, avoiders, .. } = &mut self.catalog;
        for index in [suspicious, wait_queues, avoiders, &mut self.allocations.measured] {
            index.remove(&id);
        }
        self.catalog.modules.remove(&id);
    }

    /// While a module sleeps, its declared slots are not kept up.
    pub fn set_asleep(&mut self, id: ModuleId, asleep: bool) {
        self.catalog.modules.live(&id).asleep = asleep;
    }

    pub fn note_scaled(&mut self, id: ModuleId, host: HostId) {
        self.catalog.modules.live(&id).scaled.insert(host, self.now);
        // New slots that find no room change no phase, and yet the app's watchers must hear of the stall.
        self.touch_app(self.catalog.modules[&id].app);
    }

    pub fn remember_passed_over(&mut self, id: ModuleId, target: String) {
        self.catalog.modules.live(&id).passed_over.insert(target);
    }

    pub fn set_resuming(&mut self, head: ModuleId, permit: &Option<String>, vtask: VtaskId, is_resuming: bool) {
        let resuming = &mut self.catalog.modules.live(&head).resuming;
        let waiting = resuming.entry(permit.clone()).or_default();
        let is_new = is_resuming && !waiting.contains(&vtask);
        keep(waiting, vtask, is_resuming);
        if waiting.is_empty() {
            resuming.remove(permit);
        }
        if is_new {
            self.note(StateChange::Module(head));
        }
    }

    /// For a `wait-queue` module, the head whose permits it waits for.
    pub fn head_behind_wait_queue(&self, id: ModuleId) -> Option<ModuleId> {
        let module = self.module(id);
        module
            .live
            .spec
            .launch
            .is_builtin(Builtin::WaitQueue)
            .then(|| self.module_with_role(module.app, VtaskRole::Head))?
    }

    pub fn role(&self, module: ModuleId) -> Option<VtaskRole> {
        self.module(module).live.spec.admission.vtask_role
    }
}

pub(crate) fn compile_patterns(spec: &ModuleSpec) -> Result<Patterns, String> {
    let gap = |(pattern, gap): &(String, i64)| Ok::<_, String>((limits::regex(pattern)?, *gap));
    Ok(Patterns {
        hosts: spec.slots.rules.iter().map(|rule| HostPattern::new(&rule.pattern)).collect::<Result<_, _>>()?,
        group: spec.routing.group_regex.as_deref().map(limits::regex).transpose()?,
        progress: spec.admission.progress_gaps.iter().map(gap).collect::<Result<_, _>>()?,
    })
}
