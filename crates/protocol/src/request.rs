//! What a client or a task may ask, and the type of each reply.

use crate::ask::requests;
use crate::{
    Added, AppView, AttemptRow, AttemptView, ClusterView, Created, Dashboard, EventView, Explanation, HostView,
    ModuleView, OutputCursor, OutputPage, Progress, QuotaView, SharedChange, SharedQuery, SlotView, Span, StatusView,
    TaskView, TokenView, VtaskView,
};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Made by the client and stored with the answer to a change, so that a resend changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub [u8; 16]);

impl RequestId {
    pub fn random() -> Self {
        Self(crate::random_bytes())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: RequestId,
    pub request: Request,
}

impl Call {
    pub fn new(ask: impl crate::Ask) -> Self {
        Self { id: RequestId::random(), request: ask.into_request() }
    }
}

requests! {
    pub enum Request in server_requests, sent as std::convert::identity;

    /// Answered once it is durable.
    Change(Change),
    /// `--each-attempt`: a change from a task that is not recorded against the task.
    ChangeEachAttempt(Change),
    /// Answered by the engine.
    Query(Query),
    /// Answered from the store, beside the scheduling loop.
    Read(Read),
    /// Ends `h0`'s tasks and the server. The connection closes when the server has gone.
    StopServer -> (),
    /// A new join token with this role.
    CreateToken { role: Role } -> String,
    /// The role of the token with this secret. Refused if it admits no one.
    CheckToken { secret: String } -> Role,
    /// Has the server speak HTTP on loopback.
    OpenDashboard { port: Option<u16>, role: Role } -> Dashboard,
    /// For backups and restores.
    Transfer(Transfer),
    Gang(crate::GangCall),
    /// Answered from files, beside the scheduling loop.
    Blob(crate::BlobRequest),
}

/// The size of every piece of a backup or blob but the last.
pub const TRANSFER_BYTES: usize = 4 << 20;

requests! {
    /// A backup's way out of the server or into it. The server keeps one file for each connection.
    pub enum Transfer in transfers, sent as Request::Transfer;

    /// Answered once the file holds a backup.
    BackUp -> (),
    Download { offset: u64 } -> Text,
    /// Offset 0 begins a new file.
    Upload { offset: u64, bytes: Text } -> (),
    /// Replaces the state by the file's. The reply is the path at which the old state is kept.
    Restore -> String,
}

requests! {
    pub enum Change in changes, sent as Request::Change;

    /// The start tasks are added in the same transaction; `input` opens a stream for more.
    CreateApp { spec: Box<AppSpec>, tasks: Vec<NewTask>, input: Option<InputId> } -> Created,
    /// Slots whose launch changed start afresh between tasks. Only the reply's warnings are new.
    UpdateApp { app: AppId, spec: Box<AppSpec> } -> Created,
    /// Pause, resume, finish and cancel. RUNNING also releases initial tasks and modules paused by `max_failures`.
    SetAppStatus {
        app: AppId,
        status: AppStatus,
        result: Option<String>,
        /// The caller's variables, without which an app that has ended cannot be opened again.
        reviver: Option<Box<Submitter>>,
    } -> (),
    /// Ctrl-C: pauses the app and stops its running tasks, at no cost to them.
    InterruptApp { app: AppId } -> (),
    /// Ctrl-Z pauses a running app. `fg` ends that pause, unless the app's status has been set since.
    SuspendApp { app: AppId, suspended: bool } -> (),
    DeleteApp { app: AppId } -> (),
    /// One piece of `app prune`. The first comes after app 0.
    PruneApps { rule: crate::PruneRule, after: AppId } -> crate::Pruned,
    /// A stream is tied to the connection that last opened it, and breaks if that closes first. After a reconnect
    /// the client opens it again, with a new request id.
    SetInput { app: AppId, input: InputId, state: InputState } -> (),
    /// All or nothing. From a task without `direct`, the runner keeps them for the result.
    AddTasks { app: AppId, tasks: Vec<NewTask>, direct: bool } -> Added,
    /// Takes failed, cancelled and initial tasks; with no status filter and no id, failed ones.
    RetryTasks(TaskSelection) -> u64,
    CancelTasks(TaskSelection) -> u64,
    /// Runs finished tasks again, and then whatever depends on them.
    RerunTasks(Rerun) -> u64,
    /// Cancels those of the tasks that no slot has had or is starting for. The reply lists them.
    WithdrawTasks { app: AppId, tasks: Vec<TaskId> } -> Vec<TaskId>,
    /// None removes the header.
    SetHeader { task: TaskId, name: String, value: Option<String> } -> (),
    Shared(SharedChange),
    /// Slots in ERROR or quarantine that match every given field.
    RecoverSlots { app: Option<AppId>, module: Option<String>, slot: Option<SlotId>, host: Option<String> } -> u64,
    /// A slot that is off finishes its task and takes no more. Turning it on also recovers it.
    SwitchSlot { slot: SlotId, is_off: bool } -> (),
    /// `host` is `short` or `short.cluster`.
    Host { host: String, change: HostChange } -> (),
    /// All or nothing. The reply has a sentence for each value that was replaced.
    CreateClusters {
        clusters: Vec<ClusterSpec>,
        /// Refuse to replace a value under an app that is at work.
        only_if_idle: bool,
    } -> Vec<String>,
    /// Answered at once. `Query::Clusters` shows how it goes.
    Cluster { cluster: String, change: ClusterChange } -> (),
    /// Changes the limits that it names; None removes one. With no limits it removes them all.
    SetQuota { project: String, limits: BTreeMap<String, Option<Amount>> } -> (),
    FailVtask(VtaskId) -> (),
    RetryVtask(VtaskId) -> (),
    /// From its head, on another host if there is one, whether it has failed or still runs.
    RestartVtask(VtaskId) -> (),
    /// Only from a task. The reply is the host's short name or the group's number.
    BindVtask -> String,
    /// None is the caller's.
    UnbindVtask(Option<VtaskId>) -> (),
    AddEvent(NewEvent) -> (),
    RevokeToken(TokenId) -> (),
    /// One piece of `cache clear`. `dir` is absolute, and the first piece comes after the empty path.
    ClearCache { dir: String, after: String } -> crate::CacheCleared,
    Remote(crate::RemoteChange),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum InputState {
    Open,
    Closed,
    Broken(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostChange {
    Drain,
    /// Its vtasks restart from their heads elsewhere.
    DrainAndMove,
    Undrain,
    Delete,
    /// Parameters; an empty value removes one.
    Set(BTreeMap<String, String>),
}

/// `environment` holds variables for `ssh`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ClusterChange {
    Up {
        environment: BTreeMap<String, String>,
    },
    Down {
        environment: BTreeMap<String, String>,
    },
    Allocate {
        nodes: u32,
    },
    /// Jobs by their ids or their hosts' names. With none, all.
    Release {
        names: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rerun {
    /// Of one app.
    Tasks(Vec<TaskId>),
    Module(AppId, String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum UsualSecondsOf {
    App(AppId),
    /// An app that is about to be created.
    Spec(Box<AppSpec>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TaskSelection {
    One(TaskId),
    Matching(TaskFilter),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskFilter {
    pub app: AppId,
    pub module: Option<String>,
    pub status: Option<TaskStatus>,
    /// The short name.
    pub host: Option<String>,
    pub vtask: Option<VtaskId>,
    pub search: TaskSearch,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NewEvent {
    pub app: Option<AppId>,
    pub task: Option<TaskId>,
    pub slot: Option<SlotId>,
    pub tag: String,
    pub level: String,
    pub code: Option<i64>,
    pub text: String,
    pub json: Option<String>,
}

requests! {
    pub enum Query in queries, sent as Request::Query;

    /// Any token may ask it, to learn that it is good.
    Ping -> (),
    Status -> StatusView,
    /// The module's app if one is given, else the newest app.
    FindApp { module: Option<ModuleId> } -> AppId,
    /// One, or the first page of all.
    Apps(Option<AppId>) -> Vec<AppView>,
    /// The next page, in id order. Only an empty one is the last.
    AppsAfter { after: AppId, limit: u32 } -> Vec<AppView>,
    /// In stage order. Inside a task the runner answers for its own app.
    ModuleNames(AppId) -> Vec<String>,
    /// The modules of one app, or of all.
    Modules(Option<AppId>) -> Vec<ModuleView>,
    Slots(Option<AppId>) -> Vec<SlotView>,
    Hosts -> Vec<HostView>,
    /// For a while afterwards agents measure their hosts, so that later answers have `used`.
    MeasuredHosts -> Vec<HostView>,
    Clusters -> Vec<ClusterView>,
    Quotas -> Vec<QuotaView>,
    Tokens -> Vec<TokenView>,
    /// Read-only tokens may not ask for this.
    Invocation(AppId) -> Box<scalebox_model::Invocation>,
    /// With no app and no task, it explains every app that has waiting work.
    Explain { app: Option<AppId>, module: Option<String>, task: Option<TaskId> } -> Explanation,
    /// With `seen`, the answer waits until the app has settled, or has changed and 100 ms have passed.
    Watch { app: AppId, seen: Option<u64> } -> Progress,
    /// What the task has printed since `cursor`, or None if it does not run. If its host fails at that moment no answer
    /// comes, so ask with a deadline.
    LiveOutput { task: TaskId, cursor: OutputCursor } -> Option<crate::LiveOutput>,
    /// How long each module's tasks have taken in graphs so far. None names the module that takes start tasks.
    UsualSeconds(UsualSecondsOf) -> Vec<(Option<String>, f64)>,
    /// What tasks with these outputs, as full paths, would be told. The answer may cover only the first few tasks.
    OutputClaims(Vec<Vec<String>>) -> Vec<crate::OutputClaim>,
    /// The vtask of the calling task.
    OwnVtask -> VtaskId,
    Shared(SharedQuery),
}

/// The last attempt of each task that has ended, in the order in which they ended or were created.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputFilter {
    pub app: AppId,
    pub module: Option<String>,
    pub input_order: bool,
    /// Give each task with its output, and also those that printed nothing.
    pub with_tasks: bool,
    pub after: u64,
}

requests! {
    /// Lists come in pages in id order: ask again after the last id until a page is empty.
    pub enum Read in reads, sent as Request::Read;

    Tasks { filter: TaskFilter, after: TaskId, limit: u32 } -> Vec<TaskView>,
    /// Like `Tasks`, but it looks at a bounded number of tasks, however few of them match.
    TaskPage { filter: TaskFilter, after: TaskId, limit: u32 } -> crate::TaskPage,
    /// In the order in which they ended. Without `texts`, their output and custom text are left out.
    Attempts { app: AppId, after: u64, limit: u32, texts: bool } -> Vec<AttemptRow>,
    /// The attempts that ended last, newest first.
    Timeline { app: AppId, limit: u32 } -> Vec<Span>,
    Summary(AppId) -> crate::Summary,
    Report(AppId) -> Box<crate::ReportData>,
    /// The last few, newest first.
    LatestEvents { app: Option<AppId>, limit: u32 } -> Vec<EventView>,
    Task(TaskId) -> (TaskView, Vec<AttemptView>),
    /// Those of the tasks that it follows or gathers which have succeeded.
    Members { task: TaskId, after: TaskId } -> Vec<crate::MemberOutput>,
    /// It stops before a task that is still open, unless `settled` says that nothing more will run.
    Output { filter: OutputFilter, settled: bool } -> OutputPage,
    /// The answer waits until a task has ended since the cursor's last read. Quarantine may still take a failure back.
    Results { app: AppId, cursor: crate::ResultCursor } -> crate::ResultPage,
    /// One piece of an output that was too long for its record. Pieces count from 0.
    OutputChunk { attempt: AttemptId, index: u32 } -> Text,
    Vtasks { app: AppId, status: Option<VtaskStatus>, after: VtaskId } -> Vec<VtaskView>,
    /// A list of that one vtask.
    Vtask(VtaskId) -> Vec<VtaskView>,
    Events { app: Option<AppId>, task: Option<TaskId>, after: u64 } -> Vec<EventView>,
    /// The names and lengths of the queues that start with `prefix`, after the name `after`.
    Queues { prefix: String, after: String } -> Vec<(String, i64)>,
}
