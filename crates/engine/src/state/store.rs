//! What the engine needs of a store. Reads see the batch's own writes, and nothing lasts until `commit`.

use super::{AttemptsKept, Lane, Micros, Node, Task, TaskList, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::{NewEvent, Reply, RequestId};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The kind of the documents that hold apps' specs. They may hold secrets, so the store shreds one that is replaced.
pub const SPECS: &str = "spec";

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

pub type Stored<T> = Result<T, StoreError>;

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self(format!("a stored record cannot be read: {error}"))
    }
}

pub trait Store: TaskStore + GraphStore + HistoryStore + SharedStore + super::OutputStore {
    fn has_writes(&self) -> bool;
    fn commit(&mut self) -> Stored<()>;
    fn rollback(&mut self);

    /// Documents hold the small entities that the engine keeps in memory. Keys and values are JSON.
    fn documents(&self, kind: &str) -> Stored<Vec<(String, String)>>;
    fn document(&self, kind: &str, key: &str) -> Stored<Option<String>>;
    fn put_document(&mut self, kind: &str, key: &str, value: Option<&str>) -> Stored<()>;

    /// The answer that was stored for `id` in this generation or the one before.
    fn answer(&self, generation: u64, id: RequestId) -> Stored<Option<Reply>>;
    fn put_answer(&mut self, generation: u64, id: RequestId, reply: &Reply) -> Stored<()>;

    /// These delete up to about `limit` rows, and say whether that was all.
    fn forget_answers(&mut self, before_generation: u64, limit: usize) -> Stored<bool>;
    fn purge_app(&mut self, app: AppId, limit: usize) -> Stored<bool>;
}

/// Tasks and vtasks, and the tasks on their way to other servers.
pub trait TaskStore {
    /// So that readers of the store can name a task's module.
    fn name_module(&mut self, module: ModuleId, app: AppId, name: &str) -> Stored<()>;
    fn app_of_module(&self, module: ModuleId) -> Stored<Option<AppId>>;

    fn task(&self, id: TaskId) -> Stored<Option<Task>>;
    /// They come in id order.
    fn insert_tasks(&mut self, tasks: &[Task]) -> Stored<()>;
    fn update_task(&mut self, task: &Task) -> Stored<()>;
    /// The same for a ready task that is now queued, and of which only the attempt, host and lease have changed.
    fn lease_task(&mut self, task: &Task) -> Stored<()>;
    /// The first ready tasks of a lane, by sort key and then id.
    fn ready_tasks(&self, module: ModuleId, lane: &Lane, limit: usize) -> Stored<Vec<Task>>;
    /// For any state but `Succeeded`.
    fn tasks_in_state(&self, module: ModuleId, state: TaskState, limit: usize) -> Stored<Vec<Task>>;
    fn tasks_with_identity(&self, module: ModuleId, identity: i64) -> Stored<Vec<Task>>;
    /// The delayed tasks that are due by `now`, the earliest first.
    fn due_tasks(&self, now: Micros, limit: usize) -> Stored<Vec<Task>>;
    /// When the first delayed task of any module is due.
    fn first_due(&self) -> Stored<Option<Micros>>;
    fn next_due(&self, module: ModuleId) -> Stored<Option<Micros>>;
    /// Looks at the app's next `limit` tasks after `after`, and gives each one's id, module and state.
    fn scan_tasks(&self, app: AppId, after: TaskId, limit: usize) -> Stored<Vec<(TaskId, ModuleId, TaskState)>>;
    /// These two take the staged tasks with ids from `first` to `last`.
    fn staged_tasks(&self, first: TaskId, last: TaskId) -> Stored<Vec<Task>>;
    fn delete_staged_tasks(&mut self, first: TaskId, last: TaskId) -> Stored<()>;
    fn vtask_members(&self, vtask: VtaskId) -> Stored<Vec<TaskId>>;

    fn vtask(&self, id: VtaskId) -> Stored<Option<Vtask>>;
    fn put_vtask(&mut self, vtask: &Vtask) -> Stored<()>;
    /// In id order.
    fn vtasks_after(&self, app: AppId, status: VtaskStatus, after: VtaskId, limit: usize) -> Stored<Vec<Vtask>>;
    fn vtasks_in_status(&self, app: AppId, status: VtaskStatus, limit: usize) -> Stored<Vec<Vtask>> {
        self.vtasks_after(app, status, VtaskId(0), limit)
    }

    fn push_outgoing(&mut self, app: AppId, server: &str, number: u64, task: &[u8]) -> Stored<()>;
    /// The first tasks of an outbox: up to `limit`, and no more once they make `bytes`.
    fn outgoing(&self, app: AppId, server: &str, limit: usize, bytes: usize) -> Stored<Vec<Vec<u8>>>;
    fn drop_outgoing(&mut self, app: AppId, server: &str, last: u64) -> Stored<()>;
}

/// What links tasks that depend on one another.
pub trait GraphStore {
    /// In id order.
    fn listed(&self, app: AppId, list: TaskList, after: TaskId, limit: usize) -> Stored<Vec<TaskId>>;
    fn put_listed(&mut self, app: AppId, list: TaskList, task: TaskId, is_listed: bool) -> Stored<()>;
    /// Records are JSON.
    fn graph_record(&self, app: AppId, node: Node) -> Stored<Option<String>>;
    fn put_graph_record(&mut self, app: AppId, node: Node, record: Option<&str>) -> Stored<()>;
}

/// What is kept for users. The engine reads it only to delete what is old.
pub trait HistoryStore {
    /// Says about how many bytes it takes.
    fn insert_attempt(&mut self, attempt: AttemptRecord) -> Stored<u64>;
    /// The record, which is JSON, holds from the attempt `first` on. That of slot 0 is the module's own.
    fn put_provenance(
        &mut self,
        app: AppId,
        module: ModuleId,
        slot: SlotId,
        first: AttemptId,
        record: &str,
    ) -> Stored<()>;
    fn attempts_kept(&self, task: TaskId) -> Stored<AttemptsKept>;
    /// The tasks go with their attempts, output and calls. The app's summary still counts them.
    fn delete_old(&mut self, app: AppId, tasks: &[(Task, AttemptsKept)], vtasks: &[VtaskId]) -> Stored<()>;
    /// Deletes up to about `limit` of the app's events from before `time`, and what deleted tasks up to `last` have
    /// left behind. Says whether that was all.
    fn trim_history(&mut self, app: AppId, time: WallTime, last: TaskId, limit: usize) -> Stored<bool>;
    fn put_output_chunk(&mut self, app: AppId, attempt: AttemptId, index: u32, bytes: &[u8]) -> Stored<()>;
    fn insert_event(&mut self, time: WallTime, event: &NewEvent) -> Stored<()>;
}

/// Semaphores, variables and queues, and the record of tasks' calls.
pub trait SharedStore {
    fn semaphore(&self, owner: Owner, name: &str) -> Stored<Option<i64>>;
    /// Those of them that exist, with few round trips to a database.
    fn semaphores_named(&self, owner: Owner, names: &[&str]) -> Stored<BTreeMap<String, i64>>;
    fn put_semaphore(&mut self, owner: Owner, name: &str, value: Option<i64>) -> Stored<()>;
    /// Replaces any semaphore of that name.
    fn create_semaphore(&mut self, owner: Owner, name: &str, value: i64, serial: u64) -> Stored<()>;
    /// The number that it was created with, or 0 for one of the engine's own.
    fn semaphore_serial(&self, owner: Owner, name: &str) -> Stored<Option<u64>>;
    /// In name order.
    fn first_semaphores(&self, owner: Owner, prefix: &str, limit: usize) -> Stored<Vec<(String, i64)>>;
    fn semaphores(&self, owner: Owner, prefix: &str) -> Stored<Vec<(String, i64)>> {
        self.first_semaphores(owner, prefix, usize::MAX)
    }
    fn variable(&self, owner: Owner, name: &str) -> Stored<Option<String>>;
    fn put_variable(&mut self, owner: Owner, name: &str, value: Option<&str>) -> Stored<()>;
    /// Calls `take` with each name and value, until it says false.
    fn variables(&self, owner: Owner, prefix: &str, take: &mut dyn FnMut(&str, &str) -> bool) -> Stored<()>;
    fn clear_shared(&mut self, owner: Owner) -> Stored<()>;
    /// The item of highest priority, and among those the oldest.
    fn queue_front(&self, queue: &str, count: usize) -> Stored<Vec<QueueItem>>;
    fn purge_queue(&mut self, queue: &str) -> Stored<()>;
    fn push_item(&mut self, item: &QueueItem) -> Stored<()>;
    fn remove_item(&mut self, item: &QueueItem) -> Stored<()>;

    fn call(&self, app: AppId, task: TaskId, key: &CallKey) -> Stored<Option<CallRecord>>;
    fn calls(&self, app: AppId, task: TaskId) -> Stored<Vec<(CallKey, CallRecord)>>;
    fn put_call(&mut self, app: AppId, task: TaskId, key: &CallKey, record: Option<&CallRecord>) -> Stored<()>;
}

/// Whose semaphore or variable it is. An id of 0 means none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub app: AppId,
    pub vtask: VtaskId,
}

impl Owner {
    pub const SERVER: Self = Self::app(AppId(0));

    pub const fn app(app: AppId) -> Self {
        Self { app, vtask: VtaskId(0) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueItem {
    pub queue: String,
    pub priority: f64,
    pub seq: u64,
    pub value: String,
}

/// A call's operation, name and arguments, hashed, and how many times the attempt had made it before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallKey {
    pub digest: [u8; 16],
    pub occurrence: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallRecord {
    /// The last attempt that made or repeated the call.
    pub attempt: AttemptId,
    pub reply: Reply,
    pub trace: Trace,
    /// A restart of the task's vtask undoes the call, so its record goes too.
    pub inside_vtask: bool,
    /// The serial number of the newest semaphore when the call was applied.
    #[serde(default)]
    pub last_semaphore: u64,
    /// An attempt that made it has succeeded, so it is never taken back.
    #[serde(default)]
    pub has_succeeded: bool,
    /// Its task has been overwritten, or retried by a person, since the call was applied.
    #[serde(default)]
    pub is_of_earlier_run: bool,
}

impl CallRecord {
    pub(crate) fn new(attempt: AttemptId, reply: Reply, trace: Trace) -> Self {
        Self {
            attempt,
            reply,
            trace,
            inside_vtask: false,
            last_semaphore: 0,
            has_succeeded: false,
            is_of_earlier_run: false,
        }
    }

    /// Whether it stands for tasks that were added, which a later run adds anew.
    pub(crate) fn has_added_tasks(&self) -> bool {
        matches!(self.reply, Reply::Added(_)) || matches!(self.trace, Trace::LeftVtask(_))
    }
}

/// What a call did, as far as it matters later.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Trace {
    #[default]
    Stays,
    Added(Owner, Vec<(String, i64)>),
    /// Semaphores that did not exist, with their first values.
    Created(Owner, Vec<(String, i64)>),
    Deleted(Owner, Vec<String>),
    Pulled(QueueItem),
    /// A hash of each task that a direct add named, by which the attempt's equal lines are counted.
    Listed(Vec<u64>),
    /// A task left its vtask after this many restarts.
    LeftVtask(u32),
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttemptRecord {
    pub id: AttemptId,
    pub app: AppId,
    pub module: ModuleId,
    /// The module that the task came from, past any router.
    pub source: Option<String>,
    pub task: TaskId,
    pub number: u32,
    pub host: String,
    pub slot: SlotId,
    pub outcome: Outcome,
    /// When its task was created, or for a later attempt dispatched.
    pub waiting_since: WallTime,
    pub dispatched: WallTime,
    pub recorded: WallTime,
    pub measured: Measured,
    pub stdout_chunks: u32,
}

impl Trace {
    pub fn can_be_taken_back(&self) -> bool {
        matches!(self, Self::Added(..) | Self::Pulled(_))
    }
}
