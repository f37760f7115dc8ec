//! What, besides failed tasks, keeps an app's results from being whole. Any problem makes `app wait` exit 1.

use super::explain;
use crate::state::{State, StoppedVtasks, Stored, TaskState, VTASKS_NAMED, Vtask};
use scalebox_model::*;
use std::collections::BTreeSet;

pub(super) fn problems(state: &State, id: AppId) -> Stored<Vec<String>> {
    let app = state.app(id);
    let paused = app.modules.iter().map(|module| state.module(*module)).filter(|module| module.paused);
    let paused = paused.map(|module| {
        format!("module {}: {}", module.live.spec.name, Wait::MaxFailures { failed: module.shown_counts().failed })
    });
    Ok(paused
        .chain(app.broken_inputs.values().map(|why| format!("an input stream broke: {why}")))
        .chain(cancelled_work(state, id))
        .chain(super::blocked::graph_problems(state, id)?)
        .chain(remote_problems(state, id))
        .chain(vtask_problems(state, id)?)
        .chain(app.doubtful_joins.iter().cloned())
        .collect())
}

/// A task that `task cancel` has dismissed is left out, since nobody wants its result.
fn cancelled_work(state: &State, id: AppId) -> Vec<String> {
    let app = state.app(id);
    let modules = app.modules.iter().map(|module| state.module(*module));
    let tasks: u64 = modules.map(|module| module.count(TaskState::Cancelled) - module.dismissed).sum();
    let mut problems = Vec::new();
    if tasks > 0 {
        problems.push(format!(
            "cancelling the app, a vtask or a task that others wait for has left {} undone, which `scalebox task list --app-id {id} --status \
                 cancelled` lists",
            counted(tasks, "task")
        ));
    }
    if app.status == AppStatus::Cancelled {
        if !app.open_inputs.is_empty() {
            problems.push("the app was cancelled before the end of its input".into());
        }
        problems.extend(state.link_views(id).into_iter().filter(|link| link.outbox > 0).map(|link| {
            let tasks = counted(link.outbox, "task");
            format!("the app was cancelled before it sent {tasks} to remote cluster {}", link.cluster)
        }));
    }
    problems
}

/// While tasks run or may start, any vtask can still get to its tail.
fn vtask_problems(state: &State, id: AppId) -> Stored<Vec<String>> {
    let app = state.app(id);
    let tasks_to_come = if app.status.has_ended() { app.live.leased_tasks } else { app.live.open_tasks };
    if tasks_to_come > 0 || state.module_with_role(id, VtaskRole::Head).is_none() {
        return Ok(Vec::new());
    }
    // A vtask with an open or unsuccessful member shows as that task.
    let mut problems = Vec::new();
    let idle = &app.live.running_vtasks.idle;
    if let Some((first, tail)) = idle.first().zip(state.module_with_role(id, VtaskRole::Tail)) {
        let (tail, joins) = (&state.module(tail).live.spec.name, explain::open_joins(state, id, *first)?);
        let idle = named(&examples(state, idle)?, idle.len() as u64);
        problems.push(format!("{idle} never reached tail module {tail}{joins}"));
    }
    let Some(StoppedVtasks { failed, cancelled }) = &app.stopped_vtasks else { return Ok(problems) };
    if failed.count > 0 {
        let vtasks = examples(state, &failed.examples)?;
        let reason = vtasks.first().and_then(|first| first.reason.as_deref());
        let reason = reason.unwrap_or("`scalebox vtask list` gives the reasons");
        problems.push(format!("{} failed: {reason}", named(&vtasks, failed.count)));
    }
    if cancelled.count > 0 {
        let vtasks = named(&examples(state, &cancelled.examples)?, cancelled.count);
        problems.push(format!("cancelling the app has left {vtasks} unfinished"));
    }
    Ok(problems)
}

fn remote_problems(state: &State, app: AppId) -> impl Iterator<Item = String> {
    state.link_views(app).into_iter().filter_map(move |view| {
        let first = state.links()[&(app, view.cluster.clone())].first_refusal.as_ref()?;
        Some(format!(
            "remote cluster {} refused {} tasks, which `scalebox event list` shows; first {first}",
            view.cluster, view.refused
        ))
    })
}

fn examples(state: &State, ids: &BTreeSet<VtaskId>) -> Stored<Vec<Vtask>> {
    ids.iter().take(VTASKS_NAMED).filter_map(|id| state.peek_vtask(*id).transpose()).collect()
}

/// As in "vtasks 1 (`a`), 2 (`b`) and 7 more".
fn named(examples: &[Vtask], count: u64) -> String {
    let names = examples.iter().map(|vtask| format!("{} (`{:.60}`)", vtask.id, vtask.body));
    let names = names.collect::<Vec<_>>().join(", ");
    match count - examples.len() as u64 {
        _ if examples.is_empty() => counted(count, "vtask"),
        0 if count == 1 => format!("vtask {names}"),
        0 => format!("vtasks {names}"),
        others => format!("vtasks {names} and {others} more"),
    }
}
