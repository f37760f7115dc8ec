//! Keeping a restore from repeating the `rerun: never` tasks that may have run since its backup.

use super::archive;
use crate::ops::tasks::{results, retry, routing};
use crate::ops::vtasks::recovery::RESTORED;
use crate::state::{Lane, State, Stored, Task, TaskExtra, TaskState};
use scalebox_model::*;
use std::collections::BTreeMap;

const TASKS_PER_SCAN: usize = 4_000;

/// What keeps a task that was added after the backup, and has run, from running again unasked.
enum Guard {
    /// It is kept as failed, so that it is a repeat when its emitter or its list adds it again.
    Itself,
    /// Its vtask fails, where it would have started again from its head.
    Vtask(VtaskId),
    /// The backup does not have its vtask. A new one would have another id, and so other tasks, so the head fails.
    Head(TaskId),
}

/// Any task that was unfinished in the backup may have run since.
pub(super) fn fail_unfinished(state: &mut State) -> Stored<()> {
    for module in state.modules().ids() {
        if !never_reruns(state, module) {
            continue;
        }
        let count = state.module(module).shown_counts().unfinished();
        for task_state in TaskState::ALL {
            if task_state.is_open() {
                state
                    .store()
                    .tasks_in_state(module, task_state, usize::MAX)?
                    .into_iter()
                    .try_for_each(|task| fail(state, task))?;
            } else if matches!(task_state, TaskState::Held | TaskState::Cleared) {
                // These run only when their vtask goes on, or the task that they follow makes them again.
                for mut task in state.store().tasks_in_state(module, task_state, usize::MAX)? {
                    if let Some(vtask) = task.vtask {
                        state.vtask_mut(vtask)?.unrepeatable = true;
                    } else if task.lineage().is_some() {
                        task.extra.must_not_repeat = true;
                        state.save_task(task)?;
                    }
                }
            }
        }
        tell(
            state,
            module,
            count,
            "has `rerun: never`, so its tasks that were unfinished in the backup and may have run since",
        )?;
    }
    Ok(())
}

/// For the tasks of `replaced` that the backup does not have.
pub(super) fn guard_later_runs(state: &mut State, replaced: &State, last_in_backup: TaskId) -> Stored<()> {
    let (mut kept, in_backup) = (BTreeMap::new(), creation_times(state)?);
    for (app, created) in creation_times(replaced)? {
        let mut after = last_in_backup;
        // Another server's app may have the same id.
        while in_backup.get(&app) == Some(&created) {
            let rows = replaced.store().scan_tasks(app, after, TASKS_PER_SCAN)?;
            let Some((last, ..)) = rows.last() else { break };
            after = *last;
            archive::unarchive(state, app)?;
            for (id, module, _) in rows {
                if !never_reruns(state, module) {
                    continue;
                }
                let task = replaced.task(id)?;
                if task.attempts == 0 && !task.state.is_leased() {
                    continue;
                }
                let mut pending = Vec::from_iter(binder_of(state, replaced, &task)?.map(|binder| (binder, true)));
                pending.push((task, true));
                while let Some((task, must_not_repeat)) = pending.pop() {
                    let (task, must_not_repeat) = match guard_of(state, replaced, &task)? {
                        Guard::Itself => (task, must_not_repeat),
                        Guard::Head(head) => (replaced.task(head)?, true),
                        Guard::Vtask(vtask) => {
                            state.vtask_mut(vtask)?.unrepeatable = true;
                            continue;
                        }
                    };
                    // A task that follows others is known by their ids, so they must get the same ones again.
                    let parents = task.lineage().filter(|_| !kept.contains_key(&task.id)).map(|own| &own.parents);
                    for parent in parents.into_iter().flatten().filter(|parent| **parent > last_in_backup) {
                        pending.push((replaced.task(*parent)?, false));
                    }
                    kept.entry(task.id).or_insert((task, false)).1 |= must_not_repeat;
                }
            }
        }
    }
    let (mut adopted, mut counts) = (Vec::new(), BTreeMap::new());
    for (id, (task, must_not_repeat)) in kept {
        let module = task.module;
        match state.task_if_any(id)? {
            None if !state.modules().contains_key(&module) => continue,
            None if task.lineage().is_some() => {
                adopted.push(as_withdrawn(task, must_not_repeat));
                continue;
            }
            None => adopted.push(as_failed(task)),
            Some(head) if head.state.is_open() => fail(state, head)?,
            _ => continue,
        }
        *counts.entry(module).or_default() += 1;
    }
    for (module, count) in counts {
        let which = match never_reruns(state, module) {
            true => "has `rerun: never`, so its tasks that were added after the backup and have run",
            false => "has begun vtasks since the backup that led to a run under `rerun: never`, so their heads",
        };
        tell(state, module, count, which)?;
    }
    state.insert_tasks(&adopted)
}

fn guard_of(state: &State, replaced: &State, task: &Task) -> Stored<Guard> {
    // A vtask that starts again on another host may give the same task another target, which makes it a new one.
    let emitter = task.extra.emitter.map(|(emitter, _)| replaced.task_if_any(emitter)).transpose()?.flatten();
    let followed = emitter.and_then(|emitter| emitter.vtask).filter(|_| task.extra.target.is_bound());
    let Some(id) = routing::identity_vtask(state, task).and_then(|id| id.parse().ok()).or(followed) else {
        return Ok(Guard::Itself);
    };
    if state.peek_vtask(id)?.is_none_or(|vtask| vtask.head.is_none()) {
        return Ok(replaced.peek_vtask(id)?.and_then(|vtask| vtask.head).map_or(Guard::Itself, Guard::Head));
    }
    Ok(if task.vtask == Some(id) || followed == Some(id) { Guard::Vtask(id) } else { Guard::Itself })
}

/// For a router's task on the way from `vtask bind` to the head. If the binding task ran again it would get another
/// vtask, and so emit a task that is not this one.
fn binder_of(state: &State, replaced: &State, task: &Task) -> Stored<Option<Task>> {
    let mut task = task.clone();
    while state.modules().get(&task.module).is_some_and(|module| module.live.is_router)
        && let Some(emitter) = task.extra.emitter.map(|(id, _)| replaced.task_if_any(id)).transpose()?.flatten()
    {
        if emitter.extra.has_bound {
            return Ok(Some(emitter));
        }
        task = emitter;
    }
    Ok(None)
}

fn never_reruns(state: &State, module: ModuleId) -> bool {
    state.modules().get(&module).is_some_and(|module| module.live.spec.faults.never_rerun)
}

/// Of all apps, in memory or archived.
fn creation_times(state: &State) -> Stored<BTreeMap<AppId, WallTime>> {
    let archived = archive::archived_views(state)?.into_iter().map(|app| (app.id, app.created.0));
    Ok(state.apps().iter().map(|(id, app)| (*id, app.created)).chain(archived).collect())
}

fn fail(state: &mut State, mut task: Task) -> Stored<()> {
    results::fence(state, &mut task, RESTORED)?;
    // If a task that it follows runs again, it is made again.
    task.extra.must_not_repeat |= task.lineage().is_some();
    retry::conclude(state, task, TaskState::Failed, Outcome::of(Cause::Lost))
}

fn tell(state: &mut State, module: ModuleId, count: u64, which: &str) -> Stored<()> {
    if count == 0 {
        return Ok(());
    }
    let module = state.module(module);
    let text = format!(
        "module {} {which} have failed with 123: {count} of them. `scalebox task retry ID` runs one, and `scalebox task \
         cancel ID` dismisses it",
        module.live.spec.name
    );
    state.log(Some(module.app), "restore", "error", text)
}

/// Only its identity and its request come over: its attempts, calls and vtask are not in the backup.
fn as_failed(task: Task) -> Task {
    let TaskExtra { target, emitter, given_headers, occurrence, has_bound, fields, .. } = task.extra;
    let extra = TaskExtra { target, emitter, given_headers, occurrence, has_bound, fields, ..TaskExtra::default() };
    Task {
        state: TaskState::Failed,
        outcome: Some(Outcome::of(Cause::Lost)),
        lane: Lane { request: task.lane.request, ..Lane::default() },
        vtask: None,
        due: None,
        attempt: None,
        extra: TaskExtra { is_adopted: true, ..extra },
        ..task
    }
}

/// A task that depends on others gets its place among them only when it is made again, so that is when it fails.
fn as_withdrawn(task: Task, must_not_repeat: bool) -> Task {
    let task = as_failed(task);
    Task { state: TaskState::Cleared, outcome: None, extra: TaskExtra { must_not_repeat, ..task.extra }, ..task }
}
