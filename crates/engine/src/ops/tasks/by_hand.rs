//! What people do to tasks: retry, cancel, and change a header.

use super::emit::Source;
use super::routing::{FROM_MODULE, TARGET_HEADERS, VTASK_ID};
use super::{recall, requests, results, retry, routing};
use crate::ops::apps::{bulk_jobs, status};
use crate::ops::shared::journal;
use crate::ops::vtasks::permits;
use crate::state::{Action, BulkJob, CallRecord, Fault, Handled, Lane, State, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{RefusalKind, RequestId, TaskFilter, TaskSelection};
use std::collections::BTreeSet;

const RETRY_RULE: &str = "only a failed, cancelled or initial task can be retried; `scalebox task rerun` runs one \
                          that has succeeded again";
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

pub(crate) fn retry_tasks(state: &mut State, selection: TaskSelection, request: Option<RequestId>) -> Handled<u64> {
    match selection {
        TaskSelection::One(id) => {
            let task = find_for(state, Action::Retry, id, RETRY_RULE)?;
            status::check_not_cancelled(state, task.app)?;
            Ok(retry_task(state, task).map(|()| 1)?)
        }
        TaskSelection::Matching(filter) => {
            check_status(Action::Retry, &filter, RETRY_RULE)?;
            status::check_not_cancelled(state, filter.app)?;
            let filter = TaskFilter { status: filter.status.or(Some(TaskStatus::Failed)), ..filter };
            bulk_jobs::begin_bulk_job(state, BulkJob { request, ..BulkJob::new(Action::Retry, filter) })
        }
    }
}

pub(crate) fn cancel_tasks(state: &mut State, selection: TaskSelection, request: Option<RequestId>) -> Handled<u64> {
    match selection {
        TaskSelection::One(id) => {
            let task = find_for(state, Action::Dismiss, id, CANCEL_RULE)?;
            Ok(dismiss_task(state, task).map(|()| 1)?)
        }
        TaskSelection::Matching(filter) => {
            check_status(Action::Dismiss, &filter, CANCEL_RULE)?;
            bulk_jobs::begin_bulk_job(state, BulkJob { request, ..BulkJob::new(Action::Dismiss, filter) })
        }
    }
}

/// A module's starting slots are there for its first tasks, so those count as started. A task that a slot holds ahead
/// is asked back, so that a later request finds it waiting.
pub(crate) fn withdraw_tasks(state: &mut State, app: AppId, tasks: Vec<TaskId>) -> Handled<Vec<TaskId>> {
    let mut spared = BTreeSet::new();
    for &module in &state.find_app(app)?.modules {
        let starting = state.module(module).live.slots.starting.len();
        spared.extend(state.store().ready_tasks(module, &Lane::default(), starting)?.iter().map(|task| task.id));
    }
    let is_untouched = |task: &Task| {
        task.app == app && task.state == TaskState::Ready && task.attempts == 0 && !spared.contains(&task.id)
    };
    let (mut withdrawn, mut holders) = (Vec::new(), BTreeSet::new());
    for id in tasks {
        match state.find_task(id) {
            Ok(task) if is_untouched(&task) => {
                dismiss_task(state, task)?;
                withdrawn.push(id);
            }
            Ok(task) if task.app == app && task.state == TaskState::Queued => {
                holders.extend(task.extra.lease.as_ref().map(|lease| lease.slot));
            }
            Err(error @ Fault::Store(_)) => return Err(error),
            _ => {}
        }
    }
    holders.into_iter().for_each(|slot| recall::recall(state, slot, 1));
    Ok(withdrawn)
}

fn find_for(state: &State, action: Action, id: TaskId, otherwise: &str) -> Handled<Task> {
    let task = state.find_task(id)?;
    match task.state.status() {
        Some(status) if !action.applies_to(task.state) => {
            Err(RefusalKind::Invalid.because(format!("task {id} is {status}: {otherwise}")).into())
        }
        _ => Ok(task),
    }
}

/// The task gets its retry budget back, and keeps its recorded calls.
pub(crate) fn retry_task(state: &mut State, mut task: Task) -> Stored<()> {
    journal::revise_calls(state, &task, |record| Some(CallRecord { is_of_earlier_run: true, ..record }))?;
    task.extra.retries.clear();
    (task.extra.losses, task.extra.on_free_run) = (0, false);
    // Whoever releases held tasks has not been told that one of them has run before.
    task.extra.must_not_repeat &= task.state == TaskState::Initial;
    if task.state == TaskState::Failed {
        let module = state.edit_module(task.module);
        (module.paused, module.failures_forgiven) = (false, module.failures_forgiven.saturating_sub(1));
    }
    let target = permits::target_of_running_head(state, &task)?.unwrap_or_else(|| retry::elsewhere(state, &task));
    retry::make_ready(state, task, target)
}

pub(crate) fn dismiss_task(state: &mut State, mut task: Task) -> Stored<()> {
    task.extra.dismissed = true;
    if task.state == TaskState::Failed {
        let module = state.edit_module(task.module);
        module.failures_forgiven = module.failures_forgiven.saturating_sub(1);
    }
    cancel_task(state, task)
}

pub(crate) fn cancel_task(state: &mut State, task: Task) -> Stored<()> {
    if task.state.is_leased() {
        return results::stop_task(state, task, Cause::Cancelled);
    }
    retry::conclude(state, task, TaskState::Cancelled, Outcome::of(Cause::Cancelled))
}

/// A waiting task follows its new target, its new request and its new place in the order.
pub(crate) fn set_header(state: &mut State, id: TaskId, name: String, value: Option<String>) -> Handled<()> {
    let task = state.find_task(id)?;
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
    let holds_permit = task.lane.admitted && state.role(task.module) == Some(VtaskRole::Head);
    let retargets = TARGET_HEADERS.contains(&name.as_str()) && !holds_permit;
    let target =
        retargets.then(|| routing::choose_target(state, &Source::default(), task.module, &headers)).transpose()?;
    let request = is_request_header(&name)
        .then(|| requests::request_of(state, task.module, &task.body, &headers, &task.extra.fields));
    let request = request.transpose()?;
    let sort_key = routing::sort_key(state, task.module, &task.body, &headers, task.line());
    let (task_state, slot) = (task.state, task.extra.lease.as_ref().map(|lease| lease.slot));
    state.move_task(task, task_state, |task| {
        (task.headers, task.sort_key) = (headers, sort_key);
        if let Some(request) = request {
            task.lane.request = request;
        }
        if let Some(target) = target {
            (task.lane.target, task.extra.rebound) = (target.clone(), Some(target));
        }
    })?;
    // Its agent has the old headers.
    if let Some(slot) = slot.filter(|_| task_state == TaskState::Queued) {
        recall::recall(state, slot, 0);
    }
    Ok(())
}
