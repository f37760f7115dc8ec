//! What people do to tasks: retry, cancel, and change a header.

use super::chores::{Action, Chore};
use crate::tasks::{FROM_MODULE, Source, TARGET_HEADERS, VTASK_ID};
use crate::{CallRecord, Engine, Handled, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{RefusalKind, TaskFilter, TaskSelection};

const RETRY_RULE: &str = "only a failed, cancelled or initial task can be retried; to run one that has succeeded \
                          again, add it with --conflict-action OVERWRITE";
const CANCEL_RULE: &str = "only an unfinished or failed task can be cancelled";

/// Refuses a selection by a status to which the action never applies.
fn check_status(action: Action, filter: &TaskFilter, rule: &str) -> Handled<()> {
    let applies =
        |status| TaskState::ALL.iter().any(|state| state.status() == Some(status) && action.applies_to(*state));
    match filter.status {
        Some(status) if !applies(status) => {
            Err(RefusalKind::Invalid.because(format!("the selected tasks are {status}: {rule}")).into())
        }
        _ => Ok(()),
    }
}

impl Engine {
    pub(super) fn retry_tasks(&mut self, selection: TaskSelection) -> Handled<u64> {
        match selection {
            TaskSelection::One(id) => {
                let task = self.find_for(Action::Retry, id, RETRY_RULE)?;
                self.check_not_cancelled(task.app)?;
                Ok(self.retry_task(task).map(|()| 1)?)
            }
            TaskSelection::Matching(filter) => {
                check_status(Action::Retry, &filter, RETRY_RULE)?;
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
                let task = self.find_for(Action::Dismiss, id, CANCEL_RULE)?;
                Ok(self.dismiss_task(task).map(|()| 1)?)
            }
            TaskSelection::Matching(filter) => {
                check_status(Action::Dismiss, &filter, CANCEL_RULE)?;
                self.begin_chore(Chore::new(Action::Dismiss, filter))
            }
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
        self.revise_calls(&task, |record| Some(CallRecord { is_of_earlier_run: true, ..record }))?;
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
        if task.state == TaskState::Failed {
            let module = self.modules.edit(&task.module);
            module.failures_forgiven = module.failures_forgiven.saturating_sub(1);
        }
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
