//! Tasks that have been handed to a slot and have not started.
//!
//! A short task ends soon after it is handed out, and writing its row and indexes for the time between would cost more
//! than all the rest of it. So the row still says that the task is ready, and the small table `leases` says otherwise,
//! with one row for each range of tasks that went to a slot together. The next write of the task's row ends that.

use crate::sql::{Connection, values};
use scalebox_engine::{Lease, Stored, Task, TaskState};
use scalebox_model::{AttemptId, ModuleId, TaskId};
use std::collections::{BTreeMap, BTreeSet};

/// A search for ready tasks may take a query for each range that it passes, and every reader loads them all.
const MOST_RANGES: usize = 128;

/// Tasks with consecutive ids, whose attempts have consecutive ids too.
#[derive(Clone)]
struct Range {
    first: TaskId,
    first_attempt: AttemptId,
    module: ModuleId,
    host: String,
    lease: Lease,
}

impl Range {
    fn attempt_of(&self, task: TaskId) -> AttemptId {
        AttemptId(self.first_attempt.0 + (task.0 - self.first.0))
    }
}

#[derive(Default)]
pub(crate) struct Leases {
    /// By their last task, which stays the same while tasks leave from the front.
    ranges: BTreeMap<TaskId, Range>,
    /// The keys that have rows in the table, and those whose rows are out of date.
    saved: BTreeSet<TaskId>,
    changed: BTreeSet<TaskId>,
}

impl Leases {
    pub fn load(database: &(dyn Connection + 'static)) -> Stored<Self> {
        let sql = "SELECT last_task, first_task, first_attempt, module, host, lease FROM leases";
        let ranges = BTreeMap::from_iter(database.all(sql, &[], |mut row| {
            let (last, first, first_attempt) = (row.take()?, row.take()?, row.take()?);
            Ok((last, Range { first, first_attempt, module: row.take()?, host: row.take()?, lease: row.take_json()? }))
        })?);
        Ok(Self { saved: ranges.keys().copied().collect(), ranges, changed: BTreeSet::new() })
    }

    pub fn save(&mut self, database: &dyn Connection) -> Stored<()> {
        for last in std::mem::take(&mut self.changed) {
            if let Some(Range { first, first_attempt, module, host, lease }) = self.ranges.get(&last) {
                let sql = "INSERT INTO leases VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (last_task) DO UPDATE SET \
                           first_task = excluded.first_task, first_attempt = excluded.first_attempt, \
                           module = excluded.module, host = excluded.host, lease = excluded.lease";
                let lease = serde_json::to_string(lease)?;
                let values = values![last, *first, *first_attempt, *module, host.as_str(), lease.as_str()];
                database.write_row(sql, 1, values)?;
                self.saved.insert(last);
            } else if self.saved.remove(&last) {
                database.write_row("DELETE FROM leases WHERE last_task = ?1", 1, values![last])?;
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The last task of the range that holds this one, if any does.
    pub fn end_of_range(&self, task: TaskId) -> Option<TaskId> {
        self.ranges.range(task..).next().filter(|(_, range)| range.first <= task).map(|(last, _)| *last)
    }

    /// In id order.
    pub fn tasks_of(&self, is_wanted: impl Fn(ModuleId) -> bool) -> impl Iterator<Item = TaskId> {
        let ranges = self.ranges.iter().filter(move |(_, range)| is_wanted(range.module));
        ranges.flat_map(|(last, range)| (range.first.0..=last.0).map(TaskId))
    }

    /// The task of a row as it really is. A reader may have got the row after the task's lease has ended.
    pub fn applied_to(&self, mut task: Task) -> Task {
        if task.state == TaskState::Ready
            && let Some(last) = self.end_of_range(task.id)
        {
            let range = &self.ranges[&last];
            (task.state, task.attempt) = (TaskState::Queued, Some(range.attempt_of(task.id)));
            (task.host, task.extra.lease) = (Some(range.host.clone()), Some(range.lease.clone()));
        }
        task
    }

    /// Says whether there was room for it.
    pub fn add(&mut self, task: &Task) -> bool {
        let (Some(attempt), Some(host), Some(lease)) = (task.attempt, &task.host, &task.extra.lease) else {
            return false;
        };
        let previous = TaskId(task.id.0 - 1);
        let goes_on = |range: &Range| {
            (range.attempt_of(task.id), range.module, &range.host, &range.lease) == (attempt, task.module, host, lease)
        };
        let range = if self.ranges.get(&previous).is_some_and(goes_on) {
            self.take(previous)
        } else if self.ranges.len() < MOST_RANGES {
            let (host, lease) = (host.clone(), lease.clone());
            Range { first: task.id, first_attempt: attempt, module: task.module, host, lease }
        } else {
            return false;
        };
        self.put(task.id, range);
        true
    }

    /// For a task whose row is being written.
    pub fn remove(&mut self, task: TaskId) {
        let Some(last) = self.end_of_range(task) else { return };
        if self.ranges[&last].first < task {
            self.put(TaskId(task.0 - 1), self.ranges[&last].clone());
        }
        if task == last {
            self.take(last);
        } else if let Some(range) = self.ranges.get_mut(&last) {
            let next = TaskId(task.0 + 1);
            (range.first_attempt, range.first) = (range.attempt_of(next), next);
            self.changed.insert(last);
        }
    }

    fn put(&mut self, last: TaskId, range: Range) {
        self.ranges.insert(last, range);
        self.changed.insert(last);
    }

    fn take(&mut self, last: TaskId) -> Range {
        if self.saved.contains(&last) {
            self.changed.insert(last);
        } else {
            self.changed.remove(&last);
        }
        self.ranges.remove(&last).expect("the range exists")
    }
}
