//! The results of an app's tasks, for a client that waits for each of them.

use crate::Counts;
use scalebox_model::{Outcome, TaskId, Text};
use serde::{Deserialize, Serialize};

/// How far a client has read. The default is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResultCursor {
    /// A position in the order in which attempts ended.
    pub after: u64,
    /// How many of the app's tasks had ended before the last read. None if that read left some results out.
    pub ended: Option<Counts>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResultPage {
    pub results: Vec<TaskResult>,
    pub next: ResultCursor,
}

/// The last attempt of a task that has succeeded or failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskResult {
    pub task: TaskId,
    pub outcome: Outcome,
    pub host: String,
    /// As JSON.
    pub result: Option<String>,
    pub message: Option<String>,
    /// Empty if there is a result.
    pub stderr: Text,
}
