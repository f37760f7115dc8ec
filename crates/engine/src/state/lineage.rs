//! A task's place among the tasks that it depends on, and the stored lists and records that link them.

use super::{Task, TaskState, is_default};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Every task of an app with `from`, `gather` or `after` has one, and so has a task that waits for named others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// Its parent's, and then a number that grows. So tasks sort as their tables and lists do, whenever they end.
    #[serde(skip_serializing_if = "is_default")]
    pub order: Vec<u64>,
    /// The task that emitted it, or those that it follows. It is withdrawn when one of them runs again.
    #[serde(skip_serializing_if = "is_default")]
    pub parents: Vec<TaskId>,
    /// The engine has made it, for a `from` or a `gather`.
    #[serde(skip_serializing_if = "is_default")]
    pub is_derived: bool,
    /// The tasks that it descends from, itself included, in modules that a `per` names.
    #[serde(skip_serializing_if = "is_default")]
    pub ancestors: BTreeSet<(ModuleId, TaskId)>,
    /// The modules whose barriers lie behind it. It cannot hold those up.
    #[serde(skip_serializing_if = "is_default")]
    pub past: BTreeSet<ModuleId>,
    /// The group that it gathers.
    #[serde(skip_serializing_if = "is_default")]
    pub group: Option<GroupKey>,
    /// The tasks of `--after`, and how many of the first of them are known to have succeeded.
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<TaskId>,
    #[serde(skip_serializing_if = "is_default")]
    pub after_met: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub line: Option<LineState>,
    /// What it waits for has not been found complete, so it may not start.
    #[serde(skip_serializing_if = "is_default")]
    pub is_waiting: bool,
    /// It was cancelled because a task before it was, and comes back with that one.
    #[serde(skip_serializing_if = "is_default")]
    pub cancelled_with_upstream: bool,
    /// These two are of its last success.
    #[serde(skip_serializing_if = "is_default")]
    pub product: Option<Product>,
    #[serde(skip_serializing_if = "is_default")]
    pub has_stdout: bool,
}

/// A task of an explicit graph.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LineState {
    pub graph: u64,
    pub number: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub is_last: bool,
    pub ahead_ms: u64,
    /// The lines that it waits for, until the task is added and its [`LineRecord`] has them.
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<u32>,
    /// How many of those have not succeeded, and how many are cancelled. A line with none waits for the graph's last.
    /// Changes may be counted out of order, so either can be negative for a while.
    #[serde(skip_serializing_if = "is_default")]
    pub unmet: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub cancelled: i64,
    /// The sum of the result hashes of those that have succeeded.
    #[serde(skip_serializing_if = "is_default")]
    pub hash: u128,
}

/// Kept apart from its task, which is written again each time that one of these lines succeeds.
#[derive(Debug, Serialize, Deserialize)]
pub struct LineRecord {
    pub task: TaskId,
    pub after: Vec<u32>,
}

/// A hash of a barrier and of the fields' values, or the ancestor, that select some of its upstream tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupKey(pub(super) u128);

/// What a stored record or a list of tasks belongs to, within an app.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Node {
    Task(TaskId),
    Group(GroupKey),
    /// A graph's hash and a line's number.
    Line(u64, u32),
    /// The arrival of a graph's last line.
    Graph(u64),
    /// The end of the app's input of this kind.
    Input(InputKind),
    /// A walk that is put off to a later turn.
    Walk(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum InputKind {
    Stream = 0,
    LongList = 1,
}

/// How the tasks of a list stand to its node. The numbers are the stored form.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Relation {
    /// They have it among their `parents`.
    Children = 0,
    /// They have succeeded, and belong to the group.
    Members = 1,
    /// They have failed, and hold the group up.
    Failures = 2,
    /// They come after it, and must run again if it does.
    Dependents = 3,
    /// They are looked at again, once, when it next changes.
    Watchers = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskList(pub Node, pub Relation);

impl Node {
    /// Neighbouring tasks and lines get neighbouring keys, so that a batch writes few pages.
    pub fn stored_key(self) -> Vec<u8> {
        match self {
            Self::Task(task) => [&b"t"[..], &task.0.to_be_bytes()].concat(),
            Self::Group(key) => [&b"g"[..], &key.0.to_be_bytes()].concat(),
            Self::Line(graph, number) => [&b"l"[..], &graph.to_be_bytes(), &number.to_be_bytes()].concat(),
            Self::Graph(graph) => [&b"e"[..], &graph.to_be_bytes()].concat(),
            Self::Input(kind) => vec![b'i', kind as u8],
            Self::Walk(number) => [&b"w"[..], &number.to_be_bytes()].concat(),
        }
    }
}

impl TaskList {
    pub fn stored_key(self) -> Vec<u8> {
        let mut key = self.0.stored_key();
        key.insert(0, self.1 as u8);
        key
    }
}

/// A task's state, as far as those that depend on it care.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Progress {
    Absent,
    Blocked,
    Open,
    Failed,
    Cancelled,
    Succeeded,
}

impl From<TaskState> for Progress {
    fn from(state: TaskState) -> Self {
        match state {
            TaskState::Cleared | TaskState::Staged => Self::Absent,
            TaskState::Blocked => Self::Blocked,
            TaskState::Failed => Self::Failed,
            TaskState::Cancelled => Self::Cancelled,
            TaskState::Succeeded => Self::Succeeded,
            _ => Self::Open,
        }
    }
}

impl Task {
    pub fn lineage(&self) -> Option<&Lineage> {
        self.extra.lineage.as_deref()
    }

    pub(crate) fn lineage_mut(&mut self) -> &mut Lineage {
        Arc::make_mut(self.extra.lineage.get_or_insert_default())
    }

    pub fn line(&self) -> Option<&LineState> {
        self.lineage()?.line.as_ref()
    }

    pub fn is_waiting(&self) -> bool {
        self.lineage().is_some_and(|lineage| lineage.is_waiting)
    }

    pub fn as_member(&self, module: &str) -> Member {
        Member {
            task: self.id,
            module: module.into(),
            order: self.lineage().map(|lineage| lineage.order.clone()).unwrap_or_default(),
            body: self.body.clone(),
            fields: self.extra.fields.clone(),
            product: self.lineage().and_then(|lineage| lineage.product.clone()),
            has_stdout: self.lineage().is_some_and(|lineage| lineage.has_stdout),
        }
    }
}

/// A success that reported no product equals no other task's, so that what follows it is not skipped.
pub(crate) fn result_hash(task: TaskId, lineage: Option<&Lineage>) -> u128 {
    match lineage.and_then(|lineage| lineage.product.as_ref()) {
        Some(product) => u128::from_le_bytes(product.hash),
        None => xxhash_rust::xxh3::xxh3_128(&task.0.to_le_bytes()),
    }
}
