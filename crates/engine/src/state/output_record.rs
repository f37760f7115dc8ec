//! What the store remembers of each declared output. The records belong to no app, and outlive them all.

use super::Stored;
use scalebox_model::*;
use scalebox_protocol::{CacheCleared, Origin};

#[derive(Clone, Debug, PartialEq)]
pub struct OutputRecord {
    /// A full path.
    pub path: String,
    /// The task that was last handed the path.
    pub app: AppId,
    pub task: TaskId,
    /// Set until some attempt has reported that it made the output.
    pub handed_out: Option<WallTime>,
    /// Kept with the first of a task's outputs.
    pub success: Option<Text>,
}

impl OutputRecord {
    pub(crate) fn origin(&self) -> Origin {
        self.handed_out.map_or(Origin::Task, Origin::TaskSince)
    }
}

pub trait OutputStore {
    /// The record of this full path if there is one, and then those that lie in it.
    fn outputs_at(&self, path: &str, limit: usize) -> Stored<Vec<OutputRecord>>;
    /// Makes the record if there is none. `dir` is where the task runs, as a full path.
    fn hand_out_output(&mut self, path: &str, app: AppId, task: TaskId, dir: &str, now: WallTime) -> Stored<()>;
    fn set_output_made(&mut self, path: &str, success: Option<&[u8]>) -> Stored<()>;
    fn delete_output(&mut self, path: &str) -> Stored<()>;
    fn delete_outputs_inside(&mut self, path: &str) -> Stored<()>;
    /// Of the next `limit` records after the path `after`, those that lie in `dir` or were made from there lose their
    /// successes.
    fn forget_successes(&mut self, dir: &str, after: &str, limit: usize) -> Stored<CacheCleared>;
}
