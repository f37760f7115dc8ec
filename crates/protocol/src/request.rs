//! What a client or a task may ask, and the answers.

use crate::{
    AppView, AttemptRow, AttemptView, ClusterView, EventView, Explanation, HostView, LiveOutput, ModuleView,
    OutputCursor, OutputPage, Progress, QuotaView, SharedChange, SharedQuery, SlotView, Span, StatusView, Summary,
    TaskPage, TaskView, TokenView, VtaskView,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered once it is durable.
    Change(Change),
    /// `--each-attempt`: a change from a task that is not recorded against the task.
    ChangeEachAttempt(Change),
    /// Answered by the engine.
    Query(Query),
    /// Answered from the store, beside the scheduling loop.
    Read(Read),
    /// Ends `h0`'s tasks and the server. Answered with `Done`; the connection closes when the server has gone.
    StopServer,
    /// Answered with `Text`: a new join token with this role.
    CreateToken { role: Role },
    /// Answered with `Text`: the role of the token with this secret. Refused if it admits no one.
    CheckToken { secret: String },
    /// Answered with `Names`: the address on loopback at which the server now speaks HTTP, and a token for it.
    OpenDashboard { port: Option<u16>, role: Role },
    /// For backups and restores.
    Transfer(Transfer),
}

/// The size of every piece of a backup but the last.
pub const TRANSFER_BYTES: usize = 4 << 20;

/// A backup's way out of the server or into it. The server keeps one file for each connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transfer {
    /// Answered once the file holds a backup.
    BackUp,
    /// `Bytes`.
    Download { offset: u64 },
    /// Offset 0 begins a new file.
    Upload { offset: u64, bytes: Text },
    /// `Text`: where the state that the file replaced is kept. `Done` if that never had an app.
    Restore,
}

/// Answered with `Done`, unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// `Created`. The start tasks are added in the same transaction; `input` opens a stream for more.
    CreateApp {
        spec: Box<AppSpec>,
        tasks: Vec<NewTask>,
        input: Option<InputId>,
    },
    /// `Created`, for its warnings. Slots whose launch changed start afresh between tasks.
    UpdateApp {
        app: AppId,
        spec: Box<AppSpec>,
    },
    /// Pause, resume, finish and cancel. RUNNING also releases initial tasks and modules paused by `max_failures`.
    SetAppStatus {
        app: AppId,
        status: AppStatus,
        result: Option<String>,
        /// The caller's variables, without which an app that has ended cannot be opened again.
        reviver: Option<Box<Submitter>>,
    },
    /// Ctrl-C: pauses the app and stops its running tasks, at no cost to them.
    InterruptApp {
        app: AppId,
    },
    /// Ctrl-Z pauses a running app. `fg` ends that pause, unless the app's status has been set since.
    SuspendApp {
        app: AppId,
        suspended: bool,
    },
    DeleteApp {
        app: AppId,
    },
    /// A stream is tied to the connection that last opened it, and breaks if that closes first. After a reconnect
    /// the client opens it again, with a new request id.
    SetInput {
        app: AppId,
        input: InputId,
        state: InputState,
    },
    /// `Added`. All or nothing. From a task without `direct`, the runner keeps them for the result.
    AddTasks {
        app: AppId,
        tasks: Vec<NewTask>,
        direct: bool,
    },
    /// `Count`. Takes failed, cancelled and initial tasks; with no status filter and no id, failed ones.
    RetryTasks(TaskSelection),
    /// `Count`.
    CancelTasks(TaskSelection),
    /// None removes the header.
    SetHeader {
        task: TaskId,
        name: String,
        value: Option<String>,
    },
    Shared(SharedChange),
    /// `Count`. Slots in ERROR or quarantine that match every given field.
    RecoverSlots {
        app: Option<AppId>,
        module: Option<String>,
        slot: Option<SlotId>,
        host: Option<String>,
    },
    /// `host` is `short` or `short.cluster`.
    Host {
        host: String,
        change: HostChange,
    },
    /// `Names`: a sentence for each value that it replaced. All or nothing.
    CreateClusters {
        clusters: Vec<ClusterSpec>,
        /// Refuse to replace a value under an app that is at work.
        only_if_idle: bool,
    },
    /// Answered at once. `Query::Clusters` shows how it goes.
    Cluster {
        cluster: String,
        change: ClusterChange,
    },
    /// Changes the limits that it names; None removes one. With no limits it removes them all.
    SetQuota {
        project: String,
        limits: BTreeMap<String, Option<Amount>>,
    },
    FailVtask(VtaskId),
    RetryVtask(VtaskId),
    /// `Text`: the host's short name or the group's number. Only from a task.
    BindVtask,
    /// None is the caller's.
    UnbindVtask(Option<VtaskId>),
    AddEvent(NewEvent),
    RevokeToken(TokenId),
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
pub enum TaskSelection {
    One(TaskId),
    Matching(TaskFilter),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskFilter {
    pub app: AppId,
    pub module: Option<String>,
    pub status: Option<TaskStatus>,
    /// The short name.
    pub host: Option<String>,
    pub vtask: Option<VtaskId>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    /// `Done`. Any token may ask it, to learn that it is good.
    Ping,
    Status,
    /// `AppId`: the module's app if one is given, else the newest app.
    FindApp {
        module: Option<ModuleId>,
    },
    /// `Apps`: one, or all in id order.
    Apps(Option<AppId>),
    /// `Names`, in stage order. Inside a task the runner answers for its own app.
    ModuleNames(AppId),
    /// `Modules`: of one app, or of all.
    Modules(Option<AppId>),
    Slots(Option<AppId>),
    Hosts,
    /// `Hosts`. For a while afterwards agents measure their hosts, so that later answers have `used`.
    MeasuredHosts,
    Clusters,
    Quotas,
    Tokens,
    /// `Invocation`. It is not for read-only tokens.
    Invocation(AppId),
    /// `Explanation`. With no app and no task, of every app that has waiting work.
    Explain {
        app: Option<AppId>,
        module: Option<String>,
        task: Option<TaskId>,
    },
    /// `Progress`. With `seen`, the answer waits until the app has settled, or has changed and 100 ms have passed.
    Watch {
        app: AppId,
        seen: Option<u64>,
    },
    /// `LiveOutput`: what the task has printed since `cursor`, or None if it does not run. If its host fails at that
    /// moment no answer comes, so ask with a deadline.
    LiveOutput {
        task: TaskId,
        cursor: OutputCursor,
    },
    /// `VtaskId`: the vtask of the calling task.
    OwnVtask,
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

/// Lists come in pages in id order: ask again after the last id until a page is empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Read {
    /// `Tasks`.
    Tasks {
        filter: TaskFilter,
        after: TaskId,
        limit: u32,
    },
    /// `TaskPage`: the same, but it looks at a bounded number of tasks, however few of them match.
    TaskPage {
        filter: TaskFilter,
        after: TaskId,
        limit: u32,
    },
    /// `Attempts`, in the order in which they ended. Without `texts`, their output and custom text are left out.
    Attempts {
        app: AppId,
        after: u64,
        limit: u32,
        texts: bool,
    },
    /// `Spans`: the attempts that ended last, newest first.
    Timeline {
        app: AppId,
        limit: u32,
    },
    /// `Summary`.
    Summary(AppId),
    /// `Events`: the last few, newest first.
    LatestEvents {
        app: Option<AppId>,
        limit: u32,
    },
    /// `Task`.
    Task(TaskId),
    /// `Output`. It stops before a task that is still open, unless `settled` says that nothing more will run.
    Output {
        filter: OutputFilter,
        settled: bool,
    },
    /// `Bytes`: one piece of an output that was too long for its record. Pieces count from 0.
    OutputChunk {
        attempt: AttemptId,
        index: u32,
    },
    Vtasks {
        app: AppId,
        status: Option<VtaskStatus>,
        after: VtaskId,
    },
    /// `Vtasks`, with the one.
    Vtask(VtaskId),
    Events {
        app: Option<AppId>,
        task: Option<TaskId>,
        after: u64,
    },
}

pub type Answer = Result<Reply, Refusal>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Created {
        app: AppId,
        added: Added,
        warnings: Vec<String>,
    },
    Added(Added),
    Count(u64),
    Number(i64),
    /// In name order.
    Numbers(Vec<(String, i64)>),
    Text(String),
    /// In name order.
    Texts(Vec<(String, String)>),
    Names(Vec<String>),
    Bytes(Text),
    AppId(AppId),
    VtaskId(VtaskId),
    Status(StatusView),
    Apps(Vec<AppView>),
    Modules(Vec<ModuleView>),
    Slots(Vec<SlotView>),
    Hosts(Vec<HostView>),
    Clusters(Vec<ClusterView>),
    Quotas(Vec<QuotaView>),
    Tokens(Vec<TokenView>),
    Invocation(Box<Invocation>),
    Explanation(Explanation),
    Progress(Progress),
    Tasks(Vec<TaskView>),
    Task(Box<TaskView>, Vec<AttemptView>),
    TaskPage(TaskPage),
    Attempts(Vec<AttemptRow>),
    Spans(Vec<Span>),
    Summary(Summary),
    LiveOutput(Option<LiveOutput>),
    Output(OutputPage),
    Vtasks(Vec<VtaskView>),
    Events(Vec<EventView>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Added {
    pub created: u64,
    /// Exact repeats, and clashes under IGNORE.
    pub skipped: u64,
    /// The first task, whether it is new or was there.
    pub first: Option<TaskId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefusalKind {
    Invalid,
    NotFound,
    /// A task or semaphore of that identity exists.
    Clash,
    Denied,
    /// The calling attempt has been superseded.
    Stale,
    /// The store cannot be written, as when its disk is full. Nothing was changed.
    Unwritable,
    /// Another server gives no answer.
    Unreachable,
}

impl RefusalKind {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into() }
    }
}
