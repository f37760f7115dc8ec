//! Running finished tasks again, and taking back what depends on them.

use crate::ops::apps::bulk_jobs;
use crate::ops::tasks::{emit, results};
use crate::ops::vtasks::recovery;
use crate::state::{Action, BulkJob, Handled, Node, State, Stored, Task, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::{RefusalKind, Rerun, TaskFilter};

const WHY_STOPPED: &str = "a task that it depends on runs again";

pub(crate) fn rerun_tasks(state: &mut State, selection: Rerun) -> Handled<u64> {
    let ids = match selection {
        Rerun::Tasks(ids) => std::collections::BTreeSet::from_iter(ids),
        Rerun::Module(app, module) => {
            check_is_open(state, app)?;
            let expired = state.module(state.find_module(app, &module)?).history.expired_total();
            if expired > 0 {
                let gone = format!("`keep_days` has deleted {} of module {module}", counted(expired, "task"));
                let advice = "name the tasks that are left by their ids, or run the app afresh";
                return Err(RefusalKind::Invalid.because(format!("{gone}, so not all can run again: {advice}")).into());
            }
            let filter = TaskFilter { app, module: Some(module), ..TaskFilter::default() };
            return bulk_jobs::begin_bulk_job(state, BulkJob::new(Action::Rerun, filter));
        }
    };
    let mut app = None;
    for id in &ids {
        let task = state.find_task(*id)?;
        check_is_open(state, task.app)?;
        if *app.get_or_insert(task.app) != task.app {
            return Err(RefusalKind::Invalid.because("the tasks to rerun must be of one app").into());
        }
        if let Some(status) = task.state.status().filter(|_| !Action::Rerun.applies_to(task.state)) {
            return Err(RefusalKind::Invalid
                .because(format!("task {id} is {status}: only a finished task can be rerun"))
                .into());
        }
    }
    ids.iter().try_for_each(|id| rerun_task(state, state.task(*id)?))?;
    Ok(ids.len() as u64)
}

fn check_is_open(state: &State, app: AppId) -> Handled<()> {
    let status = state.find_app(app)?.status;
    if status.has_ended() {
        let advice = format!("`scalebox app resume --app-id {app}` opens it again");
        return Err(RefusalKind::Invalid.because(format!("app {app} is {status}; {advice}")).into());
    }
    Ok(())
}

/// The files of a vtask that has succeeded are gone, so one of its members runs again from the head.
fn finished_vtask(state: &State, task: &Task) -> Stored<Option<Vtask>> {
    let vtask = task.vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten();
    Ok(vtask.filter(|vtask| vtask.status == VtaskStatus::Succeeded))
}

/// For a task that is being taken back. If its vtask has succeeded, it leaves that, and the head begins another.
fn leave_finished_vtask(state: &mut State, task: Task) -> Stored<Task> {
    let id = task.id;
    let Some(vtask) = finished_vtask(state, &task)?.filter(|vtask| vtask.head != Some(id)) else { return Ok(task) };
    let task_state = task.state;
    state.move_task(task, task_state, |task| task.vtask = None)?;
    if let Some(mut head) = vtask.head.map(|head| state.task(head)).transpose()? {
        stop(state, &mut head)?;
        let headers = head.headers.clone();
        emit::run_anew(state, head, headers)?;
    }
    state.task(id)
}

pub(crate) fn rerun_task(state: &mut State, mut task: Task) -> Stored<()> {
    if let Some(vtask) = finished_vtask(state, &task)? {
        let Some(head) = vtask.head.map(|head| state.task_if_any(head)).transpose()?.flatten() else { return Ok(()) };
        task = head;
    }
    if !Action::Rerun.applies_to(task.state) {
        return Ok(());
    }
    (task.extra.is_forced, task.extra.must_not_repeat) = (true, false);
    let headers = task.headers.clone();
    emit::run_anew(state, task, headers)
}

/// For a task that has been let go, when what it waited for has changed.
pub(super) fn reset(state: &mut State, task: Task) -> Stored<()> {
    if task.state == TaskState::Cleared {
        return Ok(());
    }
    let mut task = leave_finished_vtask(state, task)?;
    let (id, was_let_go) = (task.id, !task.is_waiting());
    let stays = !was_let_go || task.state == TaskState::Cancelled;
    if !stays {
        stop(state, &mut task)?;
    }
    let task_state = if stays { task.state } else { TaskState::Blocked };
    state.move_task(task, task_state, |task| {
        let lineage = task.lineage_mut();
        (lineage.is_waiting, lineage.after_met, task.due) = (true, 0, None);
    })?;
    let task = state.task(id)?;
    if stays || task.attempts == 0 {
        return Ok(());
    }
    let headers = task.extra.anew.clone().unwrap_or_else(|| task.headers.clone());
    emit::run_anew(state, task, headers)
}

/// Ends its attempt, if it has one, and notes if it may have no other.
fn stop(state: &mut State, task: &mut Task) -> Stored<()> {
    // A task that has been handed out may have started, with the news still on its way.
    let may_have_run = task.attempts > 0 || task.state.is_leased();
    task.extra.must_not_repeat |= may_have_run && state.module(task.module).live.spec.faults.never_rerun;
    if let Some(attempt) = task.attempt.filter(|_| task.state.is_leased()) {
        state.await_withdrawn(task.app, attempt);
    }
    results::fence(state, task, WHY_STOPPED)
}

/// Another task may have emitted it since it was listed.
pub(super) fn withdraw_child(state: &mut State, id: TaskId, parent: Node) -> Stored<()> {
    let task = state.task(id)?;
    let is_its = task.lineage().is_some_and(|lineage| lineage.parents.iter().any(|id| Node::Task(*id) == parent));
    if is_its && task.state != TaskState::Cleared { withdraw(state, task) } else { Ok(()) }
}

/// Users no longer see the task. If it is made again it has its old id, and what it has counted does not count again.
pub(super) fn withdraw(state: &mut State, task: Task) -> Stored<()> {
    let mut task = leave_finished_vtask(state, task)?;
    stop(state, &mut task)?;
    let (overwrites, earlier_vtasks) = emit::close_run(state, &task)?;
    let is_head = state.role(task.module) == Some(VtaskRole::Head);
    state.move_task(task, TaskState::Cleared, |task| {
        recovery::reset(task);
        (task.extra.overwrites, task.extra.earlier_vtasks) = (overwrites, earlier_vtasks);
        task.vtask = task.vtask.filter(|_| !is_head);
    })
}
