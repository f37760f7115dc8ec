//! Jobs over any number of rows, done a piece per batch so that they hold nothing else up. They survive a restart.

use crate::ops::graph::{self, rerun};
use crate::ops::tasks::{by_hand, staging};
use crate::ops::vtasks::{lifecycle, scans};
use crate::state::{Action, BulkJob, Handled, ListPhase, Module, State, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::TaskFilter;

/// A few seconds' work.
const PIECES_AT_A_STOP: usize = 250;

/// Does the first piece at once, and says how many tasks the whole will touch. Where only the job can tell, it keeps
/// its `request`, and answers that when it ends.
pub(crate) fn begin_bulk_job(state: &mut State, mut job: BulkJob) -> Handled<u64> {
    let app = job.filter.app;
    let modules = match &job.filter.module {
        Some(name) => vec![state.find_module(app, name)?],
        None => state.find_app(app)?.modules.clone(),
    };
    let states = || TaskState::ALL.into_iter().filter(|task_state| job.takes(*task_state));
    let stored = |module: &Module, task_state| module.count(task_state) - module.history.expired_in(task_state);
    let candidates = modules.iter().flat_map(|module| states().map(|it| stored(state.module(*module), it))).sum();
    job.last = TaskId(state.meta().last_ids.task);
    // Some of the app's tasks are not in its counts yet. The job's turn comes once they are.
    if state.accepted_list().is_some_and(|list| list.apps.contains(&app)) {
        state.queue_bulk_job(app, job);
        return Ok(candidates);
    }
    if candidates == 0 {
        return Ok(0);
    }
    do_piece(state, &mut job)?;
    if job.after >= job.last {
        return Ok(job.touched);
    }
    // The counts do not tell hosts, vtasks, bodies or fields apart.
    if job.filter.host.is_none() && job.filter.vtask.is_none() && job.filter.search.is_empty() {
        job.request = None;
    }
    state.queue_bulk_job(app, job);
    Ok(candidates)
}

fn do_piece(state: &mut State, job: &mut BulkJob) -> Stored<()> {
    let limit = state.rows_per_piece();
    let rows = state.store().scan_tasks(job.filter.app, job.after, limit)?;
    job.after = rows.get(limit - 1).map_or(job.last, |(id, ..)| *id);
    let only_module = job.filter.module.as_ref().map(|name| state.find_module(job.filter.app, name).ok());
    // Last first: a slot whose running task is stopped would start the next before it heard of that one.
    for (id, module, task_state) in rows.into_iter().rev() {
        if id > job.last
            || only_module.is_some_and(|only| only != Some(module))
            || !task_state.is_leased() && !job.takes(task_state)
        {
            continue;
        }
        let task = state.task(id)?;
        if job.takes(task.state) && is_at(&task, &job.filter) {
            job.touched += 1;
            match job.action {
                Action::Retry if state.app(task.app).status == AppStatus::Cancelled => {}
                Action::Retry => by_hand::retry_task(state, task)?,
                Action::Rerun => rerun::rerun_task(state, task)?,
                Action::Cancel => by_hand::cancel_task(state, task)?,
                Action::Dismiss => by_hand::dismiss_task(state, task)?,
            }
        }
    }
    lifecycle::settle_vtasks(state)
}

fn purge_piece(state: &mut State, app: AppId) -> Stored<()> {
    let limit = state.rows_per_turn();
    state.save_groups()?;
    if state.store_mut().purge_app(app, limit)? {
        state.edit_meta().purges.remove(0);
    }
    Ok(())
}

/// Whoever deletes an app and then stops the server expects the space back, and the next start may be far off.
pub(crate) fn purge_before_stop(state: &mut State) -> Stored<()> {
    for _ in 0..PIECES_AT_A_STOP {
        let Some(app) = state.meta().purges.first().copied().filter(|_| !state.is_read_only()) else { break };
        purge_piece(state, app)?;
    }
    Ok(())
}

pub(crate) fn do_bulk_jobs(state: &mut State) -> Stored<()> {
    let (generation, limit) = (state.meta().answer_generation, state.rows_per_turn());
    state.remove_orphaned_lanes(state.rows_per_piece());
    graph::continue_walks(state)?;
    lifecycle::settle_vtasks(state)?;
    if state.next_vtask_scan().is_some() {
        scans::continue_scans(state)?;
    } else if state.staged_list().is_some_and(|list| list.phase != ListPhase::Undecided) {
        staging::do_piece(state)?;
        lifecycle::settle_vtasks(state)?;
    } else if let Some((app, mut job)) = state.next_bulk_job() {
        do_piece(state, &mut job)?;
        state.update_bulk_job(app, job)?;
    } else if let Some(app) = state.meta().purges.first().copied() {
        purge_piece(state, app)?;
    } else if state.meta().has_old_answers && state.store_mut().forget_answers(generation - 1, limit)? {
        state.edit_meta().has_old_answers = false;
    }
    Ok(())
}

fn is_at(task: &Task, filter: &TaskFilter) -> bool {
    filter.vtask.is_none_or(|vtask| task.vtask == Some(vtask))
        && filter.host.as_deref().is_none_or(|host| task.shown_host() == Some(host))
        && filter.search.finds(&task.body.0, &task.extra.fields)
}
