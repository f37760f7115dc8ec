//! Every reason for which work waits. The code that holds work back returns one, and `explain` prints it.

use crate::{
    Amount, AppStatus, BatchSystem, HostStatus, NoFit, Shortfall, SlotId, SpaceHolders, TaskId, TaskStatus, VtaskId,
    counted, gib,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    #[error("the app is {0}; `scalebox app resume` starts it")]
    AppNotRunning(AppStatus),
    #[error(
        "the module is paused: {failed} tasks have failed, which reaches max_failures; `scalebox app resume` goes on"
    )]
    MaxFailures { failed: u64 },
    #[error("initial_task_status holds them; `scalebox app resume` or `scalebox task retry` releases them")]
    Initial,
    #[error("retry back-off (retry_delay_seconds): the next is due in {seconds:.1} s")]
    RetryDelay { seconds: f64 },
    #[error("task {task} is making {path}, which they read or write; they go on when its attempt has ended")]
    OutputHeld { task: TaskId, path: String },
    #[error("no host of cluster {cluster} matches the slot pattern {patterns}")]
    NoMatchingHost { cluster: String, patterns: String },
    #[error("the slot count of {patterns} is 0; `scalebox app update` can raise it")]
    ZeroSlots { patterns: String },
    #[error("autoscaling: it has 0 slots there, and gets some at the next check, in {seconds:.1} s")]
    ScalingUp { seconds: f64 },
    #[error("cluster {cluster} has no host that is up and takes new work")]
    NoHost { cluster: String },
    #[error("bound to host {host}, which has not joined")]
    UnknownHost { host: String },
    #[error("host {host} is {status}")]
    HostDown { host: String, status: HostStatus },
    #[error("agents cannot reach this server: run `scalebox server stop`, and start it with its --listen")]
    NotListening,
    #[error("host {host} is drained; `scalebox host undrain {host}` opens it")]
    HostDrained { host: String },
    #[error("host {host} has {seconds} s left, and task_max_seconds is {needed}")]
    TimeLeft { host: String, seconds: u64, needed: f64 },
    #[error("host {host} has {seconds} s left, and by task_max_seconds the stages of a vtask need {needed} s")]
    VtaskTimeLeft { host: String, seconds: u64, needed: f64 },
    #[error("later stage {stage} could not run there: {reason}")]
    LaterStage { stage: String, reason: Box<Wait> },
    #[error("vtask {vtask} restarts from its head once its {attempts} stopped attempts have ended: {why}")]
    Moving { vtask: VtaskId, attempts: u64, why: String },
    #[error("their vtasks are about to restart from their heads")]
    VtasksMoving,
    #[error("host {host} has {seconds} s left, and drains")]
    HostEnding { host: String, seconds: u64 },
    #[error("host {host} is down: {}", .problem.as_deref().unwrap_or("its agent is being started over SSH"))]
    AgentStarting { host: String, problem: Option<String> },
    #[error("{}, for cluster {cluster}: {state}", .system.title())]
    NodeComing { system: BatchSystem, cluster: String, state: String },
    #[error("{}, for cluster {cluster}: {why}", .system.title())]
    NoNode { system: BatchSystem, cluster: String, why: String },
    #[error("bound to {target}, where the module has no slot")]
    NoSlot { target: String },
    #[error("a slot is starting")]
    SlotStarting,
    #[error("slot {slot} is OFF; `scalebox slot set-status --slot-id {slot} --status READY` turns it on")]
    SlotOff { slot: SlotId },
    #[error("a slot is in ERROR: {reason}; `scalebox slot recover` tries again")]
    SlotError { reason: String },
    #[error("the host is short of processes, memory or open files, so fewer tasks run at once: {reason}")]
    Shortage { reason: String },
    #[error("they have ended, and succeed once what they wrote is on disk")]
    Syncing,
    #[error("every slot that could take them is busy")]
    SlotsBusy,
    #[error("no fit, not now: an idle slot {0}")]
    NoCpu(Shortfall),
    #[error("{0}")]
    NoFit(NoFit),
    #[error(
        "the host is short of memory: by what tasks have been measured to use, {free} of its {total} mem_gb are left, too little for another"
    )]
    MemoryShort { free: Amount, total: Amount },
    #[error(
        "they name no mem_gb, so each claims a learned {claim}: the module's tasks have been seen to use up to {seen}"
    )]
    LearnedMemory { claim: Amount, seen: Amount },
    #[error("quota: project {project} uses {used} of its {limit} {resource}, and a slot needs {needed}")]
    Quota { project: String, resource: String, needed: Amount, used: Amount, limit: Amount },
    #[error("quota: what is left of project {project}'s is kept for module {module}, which goes first")]
    QuotaKept { project: String, module: String },
    #[error("room is held for it here, until the work that is in the way has ended")]
    RoomHeld,
    #[error(
        "room is held for it here; by the time limits of the work in its way, its expected start is in {seconds:.1} s"
    )]
    ExpectedStart { seconds: f64 },
    #[error("the free room is held for a task of module {module}, and {}", lent(*.lent_seconds))]
    HeldForOther { module: String, lent_seconds: Option<f64> },
    #[error("no fit, not now: a gang needs {members} slots at once, and the hosts have room for {room}")]
    GangNoFit { members: u64, room: u64 },
    #[error("no fit, and never on the present hosts: a gang needs {members} slots at once, and they could hold {most}")]
    GangTooLarge { members: u64, most: u64 },
    #[error("the members of a gang that has been stopped are still ending")]
    GangEnding,
    #[error("its gang starts once every member is ready, and {ready} of {members} are")]
    GangGathering { ready: u64, members: u64 },
    #[error("they have {requests} other requests, and wait their turn; `scalebox explain --task-id ID` explains one")]
    OtherRequests { requests: u64 },
    #[error("a replica has ended, and starts again in {seconds:.1} s: {reason}")]
    Restarting { reason: String, seconds: f64 },
    #[error("a replica has started, and its `ready` command has not passed yet")]
    NotReady,
    #[error("vtask_size: semaphore {semaphore} is {value}{}", held_by(*.holders))]
    NoPermit { semaphore: String, value: i64, holders: u64 },
    #[error("{vtasks} vtasks hold permits with no task left to run, and wait for a task in tail module {tail}{joins}")]
    VtasksAwaitTail { vtasks: u64, tail: String, joins: String },
    #[error("a host was lost, and the vtasks that had data there are being restarted")]
    VtasksRecovering,
    #[error("node_progress_gap: {host} is {ahead} ahead of {slowest}, and the gap is {gap}")]
    ProgressGap { host: String, slowest: String, ahead: i64, gap: i64 },
    #[error("dir_quota_gb: {dir} holds {} GiB, with {} reserved and {} needed, of {}{holders}", gib(*.used_bytes), gib(*.reserved_bytes), gib(*.needed_bytes), gib(*.limit_bytes))]
    DirQuota {
        dir: String,
        used_bytes: u64,
        reserved_bytes: u64,
        needed_bytes: u64,
        limit_bytes: u64,
        holders: Box<SpaceHolders>,
    },
    #[error("free_space_gb: {dir} has {} GiB free, with {} reserved and {} needed, and must keep {}{holders}", gib(*.free_bytes), gib(*.reserved_bytes), gib(*.needed_bytes), gib(*.limit_bytes))]
    FreeSpace {
        dir: String,
        free_bytes: u64,
        reserved_bytes: u64,
        needed_bytes: u64,
        limit_bytes: u64,
        holders: Box<SpaceHolders>,
    },
    #[error("task_disk_gb: vtask {vtask} goes on once its space is reserved again{}", .shortage.as_ref().map(|why| format!(": {why}")).unwrap_or_default())]
    Reservation { vtask: VtaskId, shortage: Option<String> },
    #[error("check.sh exited {code}{}{output}", if .output.is_empty() { "" } else { ": " })]
    Check { code: i32, output: String },
    #[error("quarantine: {place} failed {failures} tasks in a row, and pauses until a result elsewhere decides")]
    Suspected { place: String, failures: u64 },
    #[error("quarantine: {place} fails tasks that succeed elsewhere; it is probed again in {seconds:.0} s")]
    Quarantined { place: String, seconds: f64 },
    #[error("they have failed on {place}, so they prefer to run elsewhere for another {seconds:.1} s")]
    Elsewhere { place: String, seconds: f64 },
    #[error(
        "host {host} is slow: a task of module {module} has taken {seconds:.1} s there, where {usual:.2} s is usual, so it gets only what it can finish in time"
    )]
    SlowHost { host: String, module: String, seconds: f64, usual: f64 },
    #[error("task {task} has run for {seconds:.0} s on host {host}, where {usual:.2} s is usual; it may hang")]
    Overdue { task: TaskId, host: String, seconds: f64, usual: f64 },
    #[error("no vtask of head module {head} can get a permit")]
    NoHeadPermit { head: String },
    #[error("input streams that are still open: {streams}")]
    InputOpen { streams: u64 },
    #[error("{why}; all goes on once it can")]
    Unwritable { why: String },
    #[error("in the outbox for remote cluster {cluster}{}", .error.as_ref().map(|error| format!(": {error}")).unwrap_or_default())]
    Outbox { cluster: String, error: Option<String> },
    #[error("they wait for task {task} (`{body}`) of module {module}, which {}{}", what_became_of(*.task, *.status), and_others(*.others))]
    Upstream { task: TaskId, module: String, body: String, status: Option<TaskStatus>, others: u64 },
    #[error("they wait for {} of {of}", counted(*.tasks, "unfinished task"))]
    Group { tasks: u64, of: String },
    #[error("they come after module {module}, which has nothing to gather and so does not run")]
    EmptyGather { module: String },
    #[error("they wait for the end of the app's input{}", if *.is_broken { ", which broke; submit that list again" } else { "" })]
    MoreInput { is_broken: bool },
    #[error("they wait for the rest of their graph; if its command has ended, submit the file again")]
    RestOfGraph,
    #[error("what they waited for has succeeded, and they are being let go")]
    Releasing,
    #[error(
        "a task runs again, and what depends on it is being taken back; {attempts} stopped attempts have yet to end"
    )]
    Withdrawing { attempts: u64 },
    #[error("the server is stopping")]
    ServerStopping,
}

fn what_became_of(task: TaskId, status: Option<TaskStatus>) -> String {
    match status {
        Some(TaskStatus::Failed) => format!("has failed; `scalebox task retry {task}` runs it again"),
        Some(status) => format!("is {status}"),
        None => "has been withdrawn, since what it depends on has run again".into(),
    }
}

fn and_others(others: u64) -> String {
    if others == 0 { String::new() } else { format!(" ({others} more of those they wait for have not succeeded)") }
}

fn lent(seconds: Option<f64>) -> String {
    match seconds {
        Some(seconds) => format!("is lent only to tasks whose task_max_seconds is at most {seconds:.1}"),
        None => "is not lent, since work in that task's way has no task_max_seconds".into(),
    }
}

fn held_by(vtasks: u64) -> String {
    match vtasks {
        0 => ", and a script or a person must raise it".into(),
        _ => format!(", and {vtasks} unfinished vtasks hold its permits"),
    }
}

impl Wait {
    /// Whether it ends by itself, soon. An app whose every reason is of the other kind is stalled.
    pub fn passes_by_itself(&self) -> bool {
        matches!(
            self,
            Self::RetryDelay { .. }
                | Self::OutputHeld { .. }
                | Self::HostDown { status: HostStatus::Away, .. }
                | Self::Outbox { error: None, .. }
                | Self::SlotStarting
                | Self::Releasing
                | Self::Withdrawing { .. }
                | Self::Reservation { shortage: None, .. }
                | Self::ScalingUp { .. }
                | Self::AgentStarting { problem: None, .. }
                | Self::NodeComing { .. }
                | Self::SlotsBusy
                | Self::Elsewhere { .. }
                | Self::SlowHost { .. }
                | Self::Suspected { .. }
                | Self::Syncing
                | Self::Moving { .. }
                | Self::VtasksMoving
                | Self::VtasksRecovering
                | Self::NoCpu(_)
                | Self::MemoryShort { .. }
                | Self::NoFit(NoFit { never: false, .. })
                | Self::QuotaKept { .. }
                | Self::RoomHeld
                | Self::GangEnding
                | Self::GangGathering { .. }
                | Self::ExpectedStart { .. }
                | Self::HeldForOther { .. }
                | Self::ServerStopping
        ) || matches!(self, Self::Quota { needed, limit, .. } if needed <= limit)
    }
}
