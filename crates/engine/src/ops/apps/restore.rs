//! What a state that comes back from a backup must not take at its word.

use crate::ops::tasks::{results, retry};
use crate::ops::vtasks::{lifecycle, recovery};
use crate::state::{Lane, State, Stored, Task, TaskExtra, TaskState};
use scalebox_model::*;
use std::collections::BTreeSet;

const TASKS_PER_SCAN: usize = 4_000;

/// For a restored state. A token that `replaced` revoked stays so, and its ids are not given again: hosts may still
/// hold attempts, runners and directories under them, and other services may know a task by its id.
pub(crate) fn succeed(state: &mut State, replaced: &State) -> Stored<()> {
    let revoked: BTreeSet<_> =
        replaced.tokens().values().filter(|token| token.revoked).map(|token| &token.fingerprint).collect();
    for token in state.tokens().ids() {
        let token = state.tokens_mut().edit(&token);
        token.revoked |= revoked.contains(&token.fingerprint);
    }
    let last_task = TaskId(state.meta().last_ids.task);
    let (ids, given) = (&mut state.edit_meta().last_ids, &replaced.meta().last_ids);
    for (last, given) in [
        (&mut ids.app, given.app),
        (&mut ids.task, given.task),
        (&mut ids.attempt, given.attempt),
        (&mut ids.vtask, given.vtask),
        (&mut ids.slot, given.slot),
        (&mut ids.runner, given.runner),
        (&mut ids.cleanup, given.cleanup),
    ] {
        *last = given.max(*last);
    }
    fail_unrepeatable_tasks(state)?;
    adopt_unrepeatable_tasks(state, replaced, last_task)?;
    lifecycle::settle_vtasks(state)?;
    recovery::recover_restored_vtasks(state)
}

fn unrepeatable_modules(state: &State) -> impl Iterator<Item = ModuleId> {
    state.modules().iter().filter(|(_, module)| module.live.spec.faults.never_rerun).map(|(id, _)| *id)
}

/// Any `rerun: never` task that was unfinished in the backup may have run since.
fn fail_unrepeatable_tasks(state: &mut State) -> Stored<()> {
    for module in Vec::from_iter(unrepeatable_modules(state)) {
        let count = state.module(module).shown_counts().unfinished();
        for task_state in TaskState::ALL.into_iter().filter(|task_state| task_state.is_open()) {
            for mut task in state.store().tasks_in_state(module, task_state)? {
                results::fence(state, &mut task, "the state was restored from a backup")?;
                retry::conclude(state, task, TaskState::Failed, Outcome::of(Cause::Lost))?;
            }
        }
        tell_of_unrepeatable(state, module, count, "were unfinished in the backup and may have run since")?;
    }
    Ok(())
}

/// One that was added after the backup, and has run, would be added again by its emitter or its list. So it is
/// kept, as failed, and is then a repeat.
fn adopt_unrepeatable_tasks(state: &mut State, replaced: &State, last_in_backup: TaskId) -> Stored<()> {
    let is_same = |id: &ModuleId| {
        let (module, created) = (state.module(*id), |state: &State, app| state.apps().get(app).map(|app| app.created));
        created(replaced, &module.app) == created(state, &module.app)
    };
    let modules: BTreeSet<_> = unrepeatable_modules(state).filter(is_same).collect();
    let mut adopted = Vec::new();
    for app in BTreeSet::from_iter(modules.iter().map(|module| state.module(*module).app)) {
        let mut after = last_in_backup;
        loop {
            let rows = replaced.store().scan_tasks(app, after, TASKS_PER_SCAN)?;
            let Some((last, ..)) = rows.last() else { break };
            after = *last;
            for (id, ..) in rows.into_iter().filter(|(_, module, _)| modules.contains(module)) {
                let task = replaced.task(id)?;
                adopted.extend((task.attempts > 0 || task.state.is_leased()).then(|| as_failed(task)));
            }
        }
    }
    adopted.sort_by_key(|task| task.id);
    for module in modules {
        let count = adopted.iter().filter(|task| task.module == module).count() as u64;
        tell_of_unrepeatable(state, module, count, "were added after the backup and have run")?;
    }
    state.insert_tasks(&adopted)
}

fn tell_of_unrepeatable(state: &mut State, module: ModuleId, count: u64, what: &str) -> Stored<()> {
    if count == 0 {
        return Ok(());
    }
    let module = state.module(module);
    let text = format!(
        "module {} has `rerun: never`, so its tasks that {what} have failed with 123: {count} of them. `scalebox \
             task retry ID` runs one, and `scalebox task cancel ID` dismisses it",
        module.live.spec.name
    );
    state.log(Some(module.app), "restore", "error", text)
}

/// Only its identity comes over: its attempts, calls and vtask are not in the backup.
fn as_failed(task: Task) -> Task {
    let TaskExtra { target, emitter, given_headers, occurrence, .. } = task.extra;
    Task {
        state: TaskState::Failed,
        outcome: Some(Outcome::of(Cause::Lost)),
        lane: Lane::default(),
        vtask: None,
        due: None,
        attempt: None,
        extra: TaskExtra { target, emitter, given_headers, occurrence, ..TaskExtra::default() },
        ..task
    }
}
