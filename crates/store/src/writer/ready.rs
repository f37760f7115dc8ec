//! Finding the first ready tasks of a lane.

use super::Writer;
use crate::rows::{lane_text, read_task, select_tasks};
use crate::sql::values;
use scalebox_engine::{Lane, Stored, Task, TaskState};
use scalebox_model::{ModuleId, TaskId};

/// A place in a lane: a sort key and an id.
pub(super) type Place = (Vec<u8>, TaskId);

/// Nothing says when a lane has gone for good, so past this many all fronts are forgotten. That costs only time.
const MOST_FRONTS: usize = 16_384;

// `state <> 0` lets a query use the partial index.
const FROM_PLACE: &str = select_tasks!(
    "WHERE state <> 0 AND module = ?1 AND state = 1 AND lane = ?2 AND (sort_key, id) >= (?3, ?4) ORDER BY sort_key, id"
);
/// The same in two steps. SQLite would seek only the sort key of such a pair, and then pass the ids one by one.
const FROM_PLACE_IN_STEPS: [&str; 2] = [
    select_tasks!(
        "WHERE state <> 0 AND module = ?1 AND state = 1 AND lane = ?2 AND sort_key = ?3 AND id >= ?4 ORDER BY id"
    ),
    select_tasks!(
        "WHERE state <> 0 AND module = ?1 AND state = 1 AND lane = ?2 AND sort_key > ?3 AND ?4 >= 0 ORDER BY sort_key, id"
    ),
];

impl Writer {
    pub(super) fn first_ready(&self, module: ModuleId, lane: &Lane, limit: usize) -> Stored<Vec<Task>> {
        let (database, leases, mut fronts) = (self.up_to_date_tasks()?, self.leases()?, self.fronts.borrow_mut());
        if fronts.len() >= MOST_FRONTS {
            fronts.clear();
        }
        let front = fronts.entry((module, lane.clone())).or_default();
        let queries = if database.gathers_rows() { &[FROM_PLACE][..] } else { &FROM_PLACE_IN_STEPS };
        let (lane, mut tasks, mut next) = (lane_text(lane), Vec::new(), Some(front.clone()));
        while let Some((sort_key, mut id)) = next.take() {
            while let Some(last) = leases.end_of_range(id) {
                id = TaskId(last.0 + 1);
            }
            for sql in queries {
                if next.is_some() || tasks.len() == limit {
                    break;
                }
                let values = values![module, lane.as_str(), sort_key.as_slice(), id];
                database.fetch(limit - tasks.len(), sql, values, &mut |row| {
                    let task = read_task(row)?;
                    if leases.end_of_range(task.id).is_some() {
                        next = Some((task.sort_key, task.id));
                    } else {
                        tasks.push(task);
                    }
                    Ok(next.is_none() && tasks.len() < limit)
                })?;
            }
        }
        if let Some(first) = tasks.first() {
            *front = (first.sort_key.clone(), first.id);
        }
        Ok(tasks)
    }

    /// Moves the front of the task's lane back to it, if it has become ready before that.
    pub(super) fn note_if_ready(&mut self, task: &Task) {
        if task.state == TaskState::Ready
            && let Some(front) = self.fronts.get_mut().get_mut(&(task.module, task.lane.clone()))
            && (&task.sort_key, task.id) < (&front.0, front.1)
        {
            *front = (task.sort_key.clone(), task.id);
        }
    }
}
