//! Pausing, resuming, ending and deleting apps.

use super::{archive, bulk_jobs, nesting, specs};
use crate::ops::fleet::{cleanups, slot_spec, slots};
use crate::ops::tasks::{recall, results, retry};
use crate::ops::vtasks::scans;
use crate::state::{Action, BulkJob, HEAD, Handled, State, Stored, StoredCleanup, TaskState, Timer};
use scalebox_model::*;
use scalebox_protocol::{Cleanup, Home, Refusal, TaskFilter};
use std::collections::BTreeSet;

pub(super) fn sync_app(state: &mut State, app: AppId) -> Stored<()> {
    state.app(app).modules.clone().into_iter().try_for_each(|module| slots::sync_slots(state, module))
}

pub(crate) fn set_app_status(
    state: &mut State,
    id: AppId,
    status: AppStatus,
    result: Option<String>,
    reviver: Option<Box<Submitter>>,
) -> Handled<()> {
    let had_ended = state.find_app(id)?.status.has_ended();
    if result.as_ref().is_some_and(|text| text.len() > limits::VALUE_BYTES) {
        return Err(Refusal::invalid(format!("a result is past the limit of {} bytes", limits::VALUE_BYTES)).into());
    }
    let is_revived = had_ended && !status.has_ended();
    if is_revived {
        nesting::check_not_nested(state, id, "opened again")?;
    }
    if is_revived && reviver.is_none() {
        return Err(Refusal::invalid(format!("app {id} has just ended; give the command again to open it")).into());
    }
    let (now, app) = (state.wall(), state.edit_app(id));
    (app.status, app.suspended, app.status_set) = (status, false, now);
    app.result = result.or(app.result.take());
    match reviver.filter(|_| is_revived) {
        Some(reviver) => {
            state.edit_spec(id, |spec| spec.submitter.replace_shell(*reviver))?;
            state.shape_app(id);
        }
        None => erase_variables_if_ended(state, id)?,
    }
    for module in state.app(id).modules.clone() {
        if is_revived {
            specs::declare_slots(state, module)?;
        }
        if status != AppStatus::Running {
            recall::recall_all(state, module);
        } else if state.module(module).paused {
            let module = state.edit_module(module);
            (module.paused, module.failures_forgiven) = (false, module.count(TaskState::Failed));
        }
    }
    let all = TaskFilter { app: id, ..TaskFilter::default() };
    if status == AppStatus::Cancelled {
        stop_tasks(state, id, Cause::Cancelled)?;
        scans::cancel_vtasks(state, id)?;
        bulk_jobs::begin_bulk_job(state, BulkJob::new(Action::Cancel, all))?;
    } else if status == AppStatus::Running {
        bulk_jobs::begin_bulk_job(
            state,
            BulkJob::new(Action::Retry, TaskFilter { status: Some(TaskStatus::Initial), ..all }),
        )?;
    } else {
        // A schedule never ends by itself. Its task waits for the app to run again.
        stop_tasks_of(state, id, Cause::Interrupted, |spec| spec.launch.is_builtin(Builtin::Cron))?;
    }
    Ok(sync_app(state, id)?)
}

/// An `on_end` command needs them once more, so such an app keeps them until it has come to rest.
pub(super) fn erase_variables_if_ended(state: &mut State, id: AppId) -> Stored<()> {
    if state.app(id).live.spec.on_end.is_some() { Ok(()) } else { erase_variables_at_rest(state, id) }
}

pub(crate) fn erase_variables_at_rest(state: &mut State, id: AppId) -> Stored<()> {
    let app = state.app(id);
    if app.status.has_ended() && app.live.spec.has_variables() {
        state.edit_spec(id, AppSpec::erase_variables)?;
    }
    Ok(())
}

pub(crate) fn check_not_cancelled(state: &State, app: AppId) -> Result<(), Refusal> {
    match state.find_app(app)?.status {
        AppStatus::Cancelled => Err(Refusal::invalid(format!(
            "app {app} is cancelled; `scalebox app resume --app-id {app}` opens it again"
        ))),
        _ => Ok(()),
    }
}

pub(crate) fn interrupt_app(state: &mut State, id: AppId) -> Handled<()> {
    if !state.find_app(id)?.status.has_ended() {
        set_app_status(state, id, AppStatus::Paused, None, None)?;
    }
    Ok(stop_tasks(state, id, Cause::Interrupted)?)
}

/// Unlike `app resume`, going on releases no initial task, forgives no failure and ends nobody else's pause.
pub(crate) fn suspend_app(state: &mut State, id: AppId, suspended: bool) -> Handled<()> {
    let app = state.find_app(id)?;
    if suspended && app.status == AppStatus::Running {
        set_app_status(state, id, AppStatus::Paused, None, None)?;
        state.edit_app(id).suspended = true;
    } else if !suspended && app.suspended {
        let app = state.edit_app(id);
        (app.status, app.suspended) = (AppStatus::Running, false);
        sync_app(state, id)?;
    }
    Ok(())
}

fn attempts_of(state: &State, app: AppId) -> Vec<AttemptId> {
    let slots = state.app(app).modules.iter().flat_map(|module| &state.module(*module).live.slots.running);
    // Last first: a slot whose running task is stopped would start the next before it heard of that one.
    let of_slot =
        |slot: &SlotId| state.slot(*slot).live.queue.iter().rev().chain(state.slot(*slot).live.syncing.keys());
    slots.flat_map(of_slot).copied().collect()
}

fn stop_tasks(state: &mut State, app: AppId, cause: Cause) -> Stored<()> {
    stop_tasks_of(state, app, cause, |_| true)
}

pub(super) fn stop_tasks_of(
    state: &mut State,
    app: AppId,
    cause: Cause,
    select: impl Fn(&ModuleSpec) -> bool,
) -> Stored<()> {
    // A run that has succeeded can still be cancelled, but there is nothing left of it to interrupt.
    let may_stop = |attempt: &AttemptId| cause == Cause::Cancelled || !state.is_syncing(*attempt);
    let tasks = attempts_of(state, app).into_iter().filter(may_stop).filter_map(|attempt| state.task_of(attempt));
    let tasks: Vec<_> = tasks.filter(|task| select(&state.module(task.module).live.spec)).cloned().collect();
    tasks.into_iter().try_for_each(|task| results::stop_task(state, task, cause))
}

/// The app is gone at once. Its rows go bit by bit, so that a huge one holds nobody up.
pub(crate) fn delete_app(state: &mut State, id: AppId) -> Stored<()> {
    let modules = state.app(id).modules.clone();
    state.edit_app(id).status = AppStatus::Cancelled;
    let hosts: BTreeSet<_> =
        modules.iter().flat_map(|module| state.module(*module).live.slots.by_host.keys()).copied().collect();
    for attempt in attempts_of(state, id) {
        if let Some(mut task) = state.task_of(attempt).cloned() {
            results::fence(state, &mut task, "its app was deleted")?;
            retry::conclude(state, task, TaskState::Cancelled, Outcome::of(Cause::Cancelled))?;
        }
    }
    let checkpoints = slot_spec::checkpoint_paths(state, id);
    let blobs = state.app(id).live.spec.blobs.map(|dir| Home(state.config().server.home.clone().into()).blob_dir(dir));
    remove_app(state, id)?;
    if let Some(dir) = blobs {
        cleanups::clean(state, HEAD, id, StoredCleanup::Paths(vec![dir.into_os_string().into_encoded_bytes()]));
    }
    for host in hosts {
        if !checkpoints.is_empty() {
            cleanups::clean(state, host, id, StoredCleanup::Paths(checkpoints.clone()));
        }
        cleanups::clean(state, host, id, StoredCleanup::Other(Cleanup::App(id)));
    }
    state.edit_meta().purges.push(id);
    Ok(())
}

pub(super) fn remove_app(state: &mut State, id: AppId) -> Stored<()> {
    drop_entities(state, id)?;
    archive::delete_from_archive(state, id)?;
    state.put_spec(id, None)
}

pub(super) fn drop_entities(state: &mut State, id: AppId) -> Stored<()> {
    let modules = state.app(id).modules.clone();
    modules.iter().for_each(|module| state.forget_health(*module));
    modules.into_iter().try_for_each(|module| remove_module(state, module))?;
    state.remove_links(id);
    state.forget_app(id);
    Ok(())
}

pub(super) fn remove_module(state: &mut State, id: ModuleId) -> Stored<()> {
    state.slots_of(id).into_iter().try_for_each(|slot| slots::remove_slot(state, slot))?;
    // The module may come back from the archive with work to do.
    state.cancel_timer(Timer::ModuleIdle(id));
    state.forget_module(id);
    Ok(())
}
