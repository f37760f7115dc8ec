//! What lists and `show` print. As JSON, these shapes are part of the user interface.

use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub initial: u64,
    #[serde(default)]
    pub blocked: u64,
    pub ready: u64,
    pub queued: u64,
    pub running: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
    /// Those of the succeeded that were up to date, and so did not run.
    #[serde(default)]
    pub cached: u64,
}

impl Counts {
    pub fn unfinished(&self) -> u64 {
        self.initial + self.blocked + self.ready + self.queued + self.running
    }

    pub fn by_status(&self) -> [(TaskStatus, u64); 8] {
        [
            (TaskStatus::Succeeded, self.succeeded),
            (TaskStatus::Failed, self.failed),
            (TaskStatus::Cancelled, self.cancelled),
            (TaskStatus::Running, self.running),
            (TaskStatus::Queued, self.queued),
            (TaskStatus::Ready, self.ready),
            (TaskStatus::Blocked, self.blocked),
            (TaskStatus::Initial, self.initial),
        ]
    }

    pub fn total(&self) -> u64 {
        self.unfinished() + self.succeeded + self.failed + self.cancelled
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |a, b| Self {
            initial: a.initial + b.initial,
            blocked: a.blocked + b.blocked,
            cached: a.cached + b.cached,
            ready: a.ready + b.ready,
            queued: a.queued + b.queued,
            running: a.running + b.running,
            succeeded: a.succeeded + b.succeeded,
            failed: a.failed + b.failed,
            cancelled: a.cancelled + b.cancelled,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StatusView {
    pub server: ServerView,
    pub hosts_up: u64,
    pub hosts: u64,
    pub slots_on: u64,
    pub apps: u64,
    pub tasks: Counts,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ServerView {
    pub pid: u32,
    pub version: String,
    pub home: String,
    pub listen: Option<String>,
    /// A file, or a URL with no password.
    pub store: String,
    /// Why changes are refused, while they are.
    pub unwritable: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AppView {
    pub id: AppId,
    pub name: String,
    pub status: AppStatus,
    pub outcome: AppOutcome,
    pub result: Option<String>,
    pub label: Option<String>,
    pub version: Option<String>,
    pub cluster: String,
    pub project: Option<String>,
    pub source: Option<String>,
    pub commit: Option<String>,
    /// Whether it came from `run -- CMD`, so that its task lines are literal.
    pub literal_lines: bool,
    pub created: ShownTime,
    /// When an attempt last ended or the status was last set.
    pub last_active: ShownTime,
    pub tasks: Counts,
    /// Those of the tasks whose records `keep_days` has deleted.
    #[serde(default)]
    pub expired_tasks: u64,
    /// About how much the server keeps of its tasks, their attempts and their output.
    pub size_bytes: u64,
    pub modules: Vec<String>,
    pub remotes: Vec<crate::LinkView>,
    pub problems: Vec<String>,
    /// For each module of which something has been measured.
    pub requests: Vec<RequestAdvice>,
    /// Null unless the app has had time in batch jobs.
    pub allocated_time: Option<AllocatedTime>,
}

/// An app's time in batch jobs, and its three parts. Half of a node for a minute counts as 30 seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AllocatedTime {
    pub node_seconds: f64,
    /// Successes that have lasted, replicas, and what still runs.
    pub useful_seconds: f64,
    /// Attempts that did not succeed, and successes that a restart of their vtask has undone.
    pub redone_seconds: f64,
    pub idle_seconds: f64,
}

/// What one slot of a module asks for, the most that one has used, and what it had better ask for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RequestAdvice {
    pub module: String,
    #[schema(value_type = BTreeMap<String, f64>)]
    pub request: Resources,
    #[schema(value_type = BTreeMap<String, f64>)]
    pub peak: Usage,
    #[schema(value_type = BTreeMap<String, f64>)]
    pub suggested: Usage,
    /// What a slot claims for tasks that name no `mem_gb`, once they have been seen to use some.
    #[schema(value_type = Option<f64>)]
    pub learned_mem_gb: Option<Amount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QuotaView {
    pub project: String,
    #[schema(value_type = BTreeMap<String, f64>)]
    pub limits: Resources,
    #[schema(value_type = BTreeMap<String, f64>)]
    pub used: Resources,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ModuleView {
    pub id: ModuleId,
    pub app_id: AppId,
    pub name: String,
    pub label: Option<String>,
    pub cluster: String,
    pub image: Option<String>,
    pub code_path: Option<String>,
    pub commit: Option<String>,
    pub sink: Option<String>,
    /// `sink_modules` and `sink_vmodules`.
    pub declared_sinks: Vec<String>,
    pub sources: Vec<SourceView>,
    pub router: bool,
    pub host_bound: bool,
    pub task_dist_mode: DistMode,
    pub vtask_role: Option<VtaskRole>,
    pub paused: bool,
    pub visible: bool,
    pub slots_on: u64,
    pub tasks: Counts,
    /// Those of the tasks whose records `keep_days` has deleted.
    #[serde(default)]
    pub expired_tasks: u64,
    pub settings: BTreeMap<String, String>,
    #[schema(value_type = Object)]
    pub needs: Needs,
}

/// A module that another follows, gathers or comes after.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SourceView {
    pub module: String,
    /// As in `from`, `gather by sample` or `after`.
    pub relation: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SlotView {
    pub id: SlotId,
    pub app_id: AppId,
    pub module: String,
    pub module_id: ModuleId,
    pub host: String,
    pub host_id: HostId,
    /// Its number on its host.
    pub seq: u32,
    /// Its number within the module.
    pub index: u32,
    pub status: SlotStatus,
    /// Why it is in ERROR, quarantined or held by a gate.
    pub reason: Option<String>,
    pub elastic: bool,
    pub group_prefix: Option<String>,
    pub task: Option<TaskId>,
    /// Which member of that task's gang it is.
    pub gang_rank: Option<u32>,
    /// What it has of its host while it is up.
    #[schema(value_type = BTreeMap<String, f64>)]
    pub resources: Resources,
    pub devices: Vec<String>,
    /// When it was given that task.
    pub dispatched: Option<ShownTime>,
    /// It is idle, and has given up its CPU.
    pub warm: bool,
    /// The last output of `setup.sh`, `check.sh` and `teardown.sh`, by name.
    pub hook_output: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostView {
    pub id: HostId,
    pub name: String,
    pub cluster: String,
    pub status: HostStatus,
    pub drained: bool,
    pub head: bool,
    /// The own name of the machine that has, or last had, this name, if the two differ.
    pub machine: Option<String>,
    pub address: Option<String>,
    pub agent_pid: Option<u32>,
    /// For an agent with a time limit.
    pub seconds_left: Option<u64>,
    pub slots_on: u64,
    pub tasks_running: u64,
    /// For a drained host: the tasks that it has, and those that wait and can run only there.
    pub tasks_remaining: Option<u64>,
    #[schema(value_type = BTreeMap<String, f64>)]
    pub resources: Resources,
    /// The slots' requests, less the CPU of idle elastic slots and the CPU and memory of best-effort ones.
    #[schema(value_type = BTreeMap<String, f64>)]
    pub claimed: Resources,
    /// CPU and memory that best-effort work cannot have.
    #[schema(value_type = BTreeMap<String, f64>)]
    pub reserved: Resources,
    /// As last measured or set. It is measured while tasks run there.
    #[schema(value_type = BTreeMap<String, f64>)]
    pub used: Resources,
    pub devices: Vec<String>,
    pub enforcement: Enforcement,
    pub labels: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ClusterView {
    pub name: String,
    pub label: Option<String>,
    pub head: String,
    pub data_root: String,
    pub hosts: Vec<String>,
    /// How many its file names, apart from `h0`.
    pub declared_hosts: u64,
    pub parameters: BTreeMap<String, String>,
    /// Those that `cluster up` keeps running.
    pub agents: Vec<KeptAgentView>,
    pub backend: Option<BackendSpec>,
    pub jobs: Vec<JobView>,
    pub excluded_nodes: Vec<ExcludedNodeView>,
    /// What last went wrong with the batch system, until a job's agent joins.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct KeptAgentView {
    pub host: String,
    pub up: bool,
    pub ending: bool,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobView {
    pub id: Option<String>,
    pub host: String,
    /// The batch system's name for the job's node, once its agent has joined.
    pub node: Option<String>,
    /// `wanted`, `submitted`, the batch system's own state and reason, `joined` or `leaving`.
    pub state: String,
    /// For a successor, the id of the job before it.
    pub takes_over_from: Option<String>,
    pub by_hand: bool,
    pub seconds_left: Option<u64>,
}

/// A node that was given back as sick, and that the cluster's jobs keep away from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ExcludedNodeView {
    pub node: String,
    pub seconds_left: u64,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TokenView {
    pub id: TokenId,
    pub role: Role,
    pub created: ShownTime,
    pub revoked: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TaskView {
    pub id: TaskId,
    pub app_id: AppId,
    pub module: String,
    pub body: Text,
    #[schema(value_type = BTreeMap<String, String>)]
    pub headers: Headers,
    #[schema(value_type = BTreeMap<String, String>)]
    pub fields: Fields,
    /// The first of the tasks that led to it. A list gives only its emitter.
    pub parents: Vec<TaskId>,
    pub status: TaskStatus,
    pub code: i32,
    pub cause: Option<Cause>,
    pub attempts: u32,
    pub host: Option<String>,
    pub vtask_id: Option<VtaskId>,
    pub created: ShownTime,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AttemptView {
    pub id: AttemptId,
    pub task_id: TaskId,
    /// Counts from 1, as `TASK_ATTEMPT` does.
    pub attempt: u32,
    pub host: String,
    /// The own name of the machine that had the host's name then, if the two differ.
    pub machine: Option<String>,
    pub slot: SlotId,
    pub code: i32,
    pub cause: Cause,
    pub message: Option<String>,
    /// A list of words has the task's values filled in. A shell line is as it was written.
    pub command: Option<String>,
    /// Where the command started.
    pub directory: Option<String>,
    pub image: Option<String>,
    pub image_digest: Option<String>,
    /// Of the code, when the app was started or updated. It ends in `-dirty` if tracked files had been changed.
    pub commit: Option<String>,
    /// The task that emitted its task, or the first that this follows.
    pub parent_task_id: Option<TaskId>,
    /// The file on its host that has all that it printed.
    pub log: Option<String>,
    pub dispatched: ShownTime,
    pub started: Option<ShownTime>,
    pub ended: Option<ShownTime>,
    pub recorded: ShownTime,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_memory_kb: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub input_files: Vec<String>,
    pub output_files: Vec<String>,
    /// By host: `received_bytes` and `sent_bytes`.
    #[schema(value_type = Object)]
    pub network: BTreeMap<String, Traffic>,
    #[schema(value_type = Vec<Vec<String>>)]
    pub timestamps: Vec<(ShownTime, String)>,
    pub stdout: Text,
    /// Standard output goes on in this many pieces, for `Read::OutputChunk`.
    pub stdout_chunks: u32,
    /// How many bytes of standard output there were, if a part of it was cut out.
    pub stdout_cut_from: Option<u64>,
    pub stderr: Text,
    pub custom_text: String,
    /// The text of a JSON object.
    pub extra_attrs: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberOutput {
    pub member: Member,
    pub attempt: AttemptId,
    pub stdout: Text,
    /// Standard output goes on in this many pieces, for `Read::OutputChunk`.
    pub stdout_chunks: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputPage {
    pub outputs: Vec<TaskOutput>,
    /// The `after` of the next page. Nothing more is there for now when it has not moved.
    pub next: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskOutput {
    pub task: Option<Box<TaskView>>,
    pub task_id: TaskId,
    pub attempt: AttemptId,
    pub stdout: Text,
    pub stdout_chunks: u32,
    pub stdout_cut_from: Option<u64>,
    pub stderr: Text,
    /// What a resident script gave, as JSON. Only with `task`.
    pub result: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct VtaskView {
    pub id: VtaskId,
    pub app_id: AppId,
    pub body: Text,
    pub status: VtaskStatus,
    pub head_task: Option<TaskId>,
    pub host: Option<String>,
    pub hosts: Vec<String>,
    pub semaphore: Option<String>,
    pub open_tasks: u64,
    pub restarts: u32,
    pub reason: Option<String>,
    pub created: ShownTime,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EventView {
    pub id: u64,
    pub time: ShownTime,
    pub app_id: Option<AppId>,
    pub task_id: Option<TaskId>,
    pub slot_id: Option<SlotId>,
    pub tag: String,
    pub level: String,
    pub code: Option<i64>,
    pub text: String,
    pub json: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// Apps in which nothing runs and nothing can be admitted.
    pub stalled: Vec<AppId>,
    pub waiting: Vec<Waiting>,
    /// For a single app: the modules in which no task can start until someone helps.
    pub stuck_modules: Vec<String>,
    /// For a task that does not wait: what it does instead. With many apps: how many were left out.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    pub app_id: AppId,
    pub module: Option<String>,
    pub tasks: u64,
    /// The hosts to which the reason applies, if it is about hosts.
    pub hosts: Vec<String>,
    pub reason: Wait,
    /// How many more reasons of the same kind it stands for. Their tasks and hosts are included.
    pub alike: u64,
}

impl Waiting {
    /// The reason as a sentence.
    pub fn message(&self) -> String {
        match self.alike {
            0 => self.reason.to_string(),
            alike => format!("{} (and {alike} more reasons like this)", self.reason),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The `seen` of the next `Query::Watch`.
    pub version: u64,
    pub status: AppStatus,
    pub result: Option<String>,
    pub modules: Vec<ModuleProgress>,
    /// Nothing runs, no input stream is open, and nothing waits, or the app has ended or hit `max_failures`.
    pub settled: bool,
    /// Not empty while the app is stalled.
    pub stall: Vec<Waiting>,
    /// Besides failed tasks, what makes `app wait` exit 1.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModuleProgress {
    pub name: String,
    pub visible: bool,
    pub slots_on: u64,
    pub tasks: Counts,
    /// Those of the tasks whose records `keep_days` has deleted.
    pub expired_tasks: u64,
}
