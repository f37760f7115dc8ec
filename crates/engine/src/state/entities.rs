//! The entities that stay in memory. Each has a saved part and a live part.

use crate::control::{Chore, Shelf};
use crate::place::{Claim, Demand, Holding};
use crate::schedule::{Health, Place};
use crate::{Micros, PeerId, TaskState};
use scalebox_model::*;
use scalebox_protocol::{Cleanup, Counts};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

/// `h0`, which every store has from its start.
pub(crate) const HEAD: HostId = HostId(1);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Meta {
    pub last_ids: LastIds,
    /// The engine's clock and the wall clock when this was saved.
    pub clock: (Micros, WallTime),
    /// Answers are stored by generation, and all but the newest two are deleted.
    pub answer_generation: u64,
    pub has_old_answers: bool,
    /// Deleted apps whose rows are still being removed.
    pub purges: Vec<AppId>,
    pub shelf: Shelf,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LastIds {
    pub app: u64,
    pub module: u64,
    pub task: u64,
    pub attempt: u64,
    pub vtask: u64,
    pub host: u64,
    pub slot: u64,
    pub runner: u64,
    pub cleanup: u64,
    pub token: u64,
    pub queue_item: u64,
    pub semaphore: u64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct App {
    pub status: AppStatus,
    /// Ctrl-Z has paused it, so `fg` lets it go on.
    pub suspended: bool,
    pub result: Option<String>,
    pub created: WallTime,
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
    pub chores: VecDeque<Chore>,
    /// How far each stream of tasks from another server has come.
    pub inflows: BTreeMap<u64, crate::remote::Inflow>,
    /// Failed vtasks that still have their directories, oldest first.
    pub kept_vtasks: VecDeque<VtaskId>,
}

#[derive(Default)]
pub(crate) struct AppLive {
    pub spec: Rc<AppSpec>,
    pub modules: BTreeMap<String, ModuleId>,
    /// Grows with every change that a watcher could see.
    pub version: u64,
    pub open_tasks: u64,
    pub leased_tasks: u64,
    /// Whether it had nothing to do when it was last looked at.
    pub was_idle: bool,
    pub pending_cleanups: BTreeMap<HostId, u64>,
    /// Slots whose `check.sh` has said no.
    pub checking: BTreeSet<SlotId>,
    /// The claims of its slots that are not idle, for sharing between apps.
    pub in_use: Resources,
    pub last_served: Micros,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Module {
    pub app: AppId,
    /// By `TaskState`.
    pub counts: [u64; TaskState::ALL.len()],
    /// Those of its cancelled tasks that `task cancel` has dismissed.
    pub dismissed: u64,
    pub paused: bool,
    /// Failures that `app resume` has accepted.
    pub failures_forgiven: u64,
    /// Some task has had a sort key, so the order is checked at each start.
    pub ordered: bool,
    pub health: Vec<(Place, Health)>,
    /// The most that one of its slots has used.
    pub peak: Usage,
    /// What `oom_growth` has made of its `mem_gb`.
    pub grown_memory: Option<Amount>,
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
    /// Declared slots that a shortage on their host keeps down until there is a task for them.
    pub dormant: BTreeSet<SlotId>,
    pub starting: BTreeSet<SlotId>,
    pub running: BTreeSet<SlotId>,
}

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
    /// It is no longer declared, and goes once it is down.
    pub retired: bool,
    /// For a head's slot: a host of its group that was lost. It starts no vtask until that host is back.
    pub lost_member: Option<HostId>,
    pub hook_output: BTreeMap<String, String>,
    /// Exactly while it has a runner.
    pub claim: Option<Claim>,
}

#[derive(Default)]
pub(crate) struct SlotLive {
    /// What the agent holds, in order.
    pub queue: VecDeque<AttemptId>,
    /// Attempts that have left the queue and whose results wait for the host's disks, with the time at which they left.
    pub syncing: BTreeMap<AttemptId, Micros>,
    pub gate: Option<Wait>,
    /// How often in a row `check.sh` has said no, and whether it may be asked again.
    pub check_refusals: u32,
    pub may_check: bool,
    /// Its prefetched tasks were called back, so it gets no more until it finishes one.
    pub recalled: bool,
    pub holding: Holding,
    pub started: Micros,
    /// Until then it is not stopped for an equal while it has work.
    pub turn_ends: Micros,
    /// For a replica: why its last life ended.
    pub last_end: String,
    pub last_failed: bool,
    pub tasks_done: u64,
    pub recent_finishes: VecDeque<Micros>,
    pub quick_failures: u32,
    /// Deaths and failed starts since it last started a task.
    pub false_starts: u32,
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

#[derive(Serialize, Deserialize)]
pub(crate) struct Host {
    pub name: String,
    pub cluster: String,
    /// Never `Up`: see `Engine::host_status`.
    pub status: HostStatus,
    pub drained: bool,
    pub address: Option<String>,
    pub machine: u64,
    pub kernel: String,
    pub boot: u64,
    pub agent_pid: Option<u32>,
    pub resources: Resources,
    pub labels: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, String>,
    #[serde(default)]
    pub devices: Vec<String>,
    #[serde(default)]
    pub device_names: Vec<DeviceNames>,
    #[serde(default)]
    pub locality: Locality,
    #[serde(default)]
    pub enforcement: Enforcement,
}

impl Host {
    pub fn declared(name: &str, cluster: &str) -> Self {
        Self {
            name: name.into(),
            cluster: cluster.into(),
            status: HostStatus::Declared,
            drained: false,
            address: None,
            machine: 0,
            kernel: String::new(),
            boot: 0,
            agent_pid: None,
            resources: Resources::new(),
            labels: BTreeMap::new(),
            parameters: BTreeMap::new(),
            devices: Vec::new(),
            device_names: Vec::new(),
            locality: Locality::default(),
            enforcement: Enforcement::default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct HostLive {
    pub peer: Option<PeerId>,
    pub last_heard: Micros,
    /// When it was last found to have been silent for half its timeout.
    pub missed_since: Option<Micros>,
    pub lifetime: Option<crate::provision::Lifetime>,
    pub slots: BTreeSet<SlotId>,
    /// Its agent's resources under the `total.*` parameters.
    pub capacity: Resources,
    /// Its spare devices count too.
    pub offers_all_devices: bool,
    /// Its agent's last report of the whole host, and when that came.
    pub usage: Option<(Usage, Micros)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PendingCleanup {
    pub host: HostId,
    pub app: AppId,
    pub what: StoredCleanup,
}

/// `Cleanup`, with paths as raw bytes, which JSON text would not keep.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum StoredCleanup {
    #[serde(alias = "Inputs")]
    Paths(Vec<Vec<u8>>),
    Other(Cleanup),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Token {
    pub role: Role,
    pub fingerprint: String,
    pub created: WallTime,
    pub revoked: bool,
}
