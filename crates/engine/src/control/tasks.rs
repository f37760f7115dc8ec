//! What people do to tasks: retry, cancel, and change a header.

use super::chores::{Action, Chore};
use crate::tasks::{FROM_MODULE, Source, VTASK_ID};
use crate::{Engine, Handled, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{RefusalKind, TaskFilter, TaskSelection};

const TARGET_HEADERS: [&str; 4] = ["to_host", "to_ip", "to_slot", "to_slot_index"];

impl Engine {
    pub(super) fn retry_tasks(&mut self, selection: TaskSelection) -> Handled<u64> {
        match selection {
            TaskSelection::One(id) => {
                let task =
                    self.find_for(Action::Retry, id, "only a failed, cancelled or initial task can be retried")?;
                self.check_not_cancelled(task.app)?;
                Ok(self.retry_task(task).map(|()| 1)?)
            }
            TaskSelection::Matching(filter) => {
                self.check_not_cancelled(filter.app)?;
                self.begin_chore(Chore::new(
                    Action::Retry,
                    TaskFilter { status: filter.status.or(Some(TaskStatus::Failed)), ..filter },
                ))
            }
        }
    }

    pub(super) fn cancel_tasks(&mut self, selection: TaskSelection) -> Handled<u64> {
        match selection {
            TaskSelection::One(id) => {
                let task = self.find_for(Action::Dismiss, id, "it has ended already")?;
                Ok(self.dismiss_task(task).map(|()| 1)?)
            }
            TaskSelection::Matching(filter) => self.begin_chore(Chore::new(Action::Dismiss, filter)),
        }
    }

    fn find_for(&self, action: Action, id: TaskId, otherwise: &str) -> Handled<Task> {
        let task = self.find_task(id)?;
        match task.state.status() {
            Some(status) if !action.applies_to(task.state) => {
                Err(RefusalKind::Invalid.because(format!("task {id} is {status}: {otherwise}")).into())
            }
            _ => Ok(task),
        }
    }

    /// The task gets its retry budget back, and keeps its recorded calls.
    pub(crate) fn retry_task(&mut self, mut task: Task) -> Stored<()> {
        task.extra.retries.clear();
        (task.extra.losses, task.extra.on_free_run) = (0, false);
        if task.state == TaskState::Failed {
            let module = self.modules.edit(&task.module);
            (module.paused, module.failures_forgiven) = (false, module.failures_forgiven.saturating_sub(1));
            self.wake_module(task.module);
        }
        let spot = self.spot_of_running_head(&task)?.unwrap_or_else(|| self.elsewhere(&task));
        self.make_ready(task, spot)
    }

    pub(super) fn dismiss_task(&mut self, mut task: Task) -> Stored<()> {
        task.extra.dismissed = true;
        self.cancel_task(task)
    }

    pub(super) fn cancel_task(&mut self, task: Task) -> Stored<()> {
        if task.state.is_leased() {
            return self.stop_task(task, Cause::Cancelled);
        }
        self.conclude(task, TaskState::Cancelled, Outcome::of(Cause::Cancelled))
    }

    /// A waiting task follows its new target and its new place in the order.
    pub(super) fn set_header(&mut self, id: TaskId, name: String, value: Option<String>) -> Handled<()> {
        let task = self.find_task(id)?;
        if [FROM_MODULE, VTASK_ID].contains(&name.as_str()) {
            return Err(RefusalKind::Invalid
                .because(format!("{name} is part of a task's identity, so it cannot change"))
                .into());
        }
        let mut headers = task.headers.clone();
        match value {
            Some(value) => headers.insert(name.clone(), value),
            None => headers.remove(&name),
        };
        check_headers(&headers).map_err(|message| RefusalKind::Invalid.because(message))?;
        let holds_permit = task.lane.admitted && self.role(task.module) == Some(VtaskRole::Head);
        let retargets = TARGET_HEADERS.contains(&name.as_str()) && !holds_permit;
        let spot = retargets.then(|| self.target(&Source::default(), task.module, &headers)).transpose()?;
        let sort_key = self.sort_key(task.module, &task.body, &headers);
        let (state, slot) = (task.state, task.extra.lease.as_ref().map(|lease| lease.slot));
        self.move_task(task, state, |task| {
            (task.headers, task.sort_key) = (headers, sort_key);
            if let Some(spot) = spot {
                (task.lane.spot, task.extra.rebound) = (spot.clone(), Some(spot));
            }
        })?;
        // Its agent has the old headers.
        if let Some(slot) = slot.filter(|_| state == TaskState::Queued) {
            self.recall(slot, 0);
        }
        Ok(())
    }
}
