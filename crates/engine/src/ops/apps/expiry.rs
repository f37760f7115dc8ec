//! `keep_days`: sweeping an app for tasks that ended well long ago, a piece at a time.
//!
//! A task stays for as long as anything may read it again: a gather, a task that depends on it, or its vtask.

use crate::state::{
    AttemptsKept, MILLISECOND, Micros, Node, Relation, SECOND, State, Stored, Task, TaskList, TaskState, Timer, seconds,
};
use scalebox_model::*;
use std::collections::BTreeSet;

const LONGEST_PAUSE: Micros = 3_600 * SECOND;
/// A sweep is in no hurry, and leaves time to other work.
const PIECE_PAUSE: Micros = 5 * MILLISECOND;
/// Looking at a task and its attempts, which takes round trips to PostgreSQL, costs about as much as so many rows.
const ROWS_PER_TASK: usize = 16;

fn keeping_time(state: &State, app: AppId) -> Option<Micros> {
    state.app(app).live.spec.keep_days.map(|days| seconds(days * 86_400.0))
}

/// Whether later sweeps may still find something, even if the app does nothing more.
pub(super) fn has_records_to_expire(state: &State, app: AppId) -> bool {
    let idle = || state.wall().0.saturating_sub(state.last_active(app).0).max(0) as Micros;
    keeping_time(state, app).is_some_and(|keep| idle() / 2 < keep || state.app(app).live.swept.0 > 0)
}

pub(crate) fn sweep(state: &mut State, app: AppId) -> Stored<()> {
    let Some(keep) = keeping_time(state, app) else { return Ok(()) };
    // Work in pieces has named tasks that it will come back to.
    let pause = if state.staged_list().is_some() || state.has_work_in_pieces(app) {
        SECOND
    } else if do_piece(state, app, WallTime(state.wall().0.saturating_sub_unsigned(keep)))? {
        state.set_swept(app, TaskId(0));
        (keep / 10).clamp(SECOND, LONGEST_PAUSE)
    } else {
        PIECE_PAUSE
    };
    state.set_timer(Timer::Expire(app), state.now() + pause);
    Ok(())
}

/// Says whether the sweep is over.
fn do_piece(state: &mut State, app: AppId, cutoff: WallTime) -> Stored<bool> {
    let (after, limit) = (state.app(app).live.swept, state.rows_per_piece().div_ceil(ROWS_PER_TASK));
    let rows = state.store().scan_tasks(app, after, limit)?;
    let mut tasks = rows.iter().map(|(id, ..)| state.task(*id)).collect::<Stored<Vec<_>>>()?;
    tasks.retain(|task| task.created <= cutoff);
    let Some((last, ..)) = rows.last().filter(|_| !tasks.is_empty()) else {
        let limit = state.rows_per_piece();
        return state.store_mut().trim_history(app, cutoff, after, limit);
    };
    state.set_swept(app, *last);
    let (mut old, mut vtasks, mut gone) = (Vec::new(), Vec::new(), BTreeSet::new());
    // Last first, since a task can go only with or after those that depend on it.
    for task in tasks.into_iter().rev() {
        let vtask = task.vtask;
        if vtask.is_some_and(|vtask| vtasks.contains(&vtask)) {
            continue;
        }
        if let Some(unit) = expired_unit(state, task, cutoff, &gone)? {
            gone.extend(unit.iter().map(|(task, _)| task.id));
            old.extend(unit);
            vtasks.extend(vtask);
        }
    }
    old.iter().try_for_each(|(task, _)| unlist(state, task))?;
    if !old.is_empty() {
        state.delete_old(app, &old, &vtasks)?;
    }
    Ok(false)
}

/// The task, or for a head all of its vtask, if all of that can go.
fn expired_unit(
    state: &State,
    task: Task,
    cutoff: WallTime,
    gone: &BTreeSet<TaskId>,
) -> Stored<Option<Vec<(Task, AttemptsKept)>>> {
    let tasks = match task.vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten() {
        None if task.state == TaskState::Cleared => return Ok(None),
        None => vec![task],
        Some(vtask) if vtask.status == VtaskStatus::Succeeded && vtask.head.is_none_or(|head| head == task.id) => {
            state.store().vtask_members(vtask.id)?.into_iter().map(|id| state.task(id)).collect::<Stored<_>>()?
        }
        Some(_) => return Ok(None),
    };
    let own: BTreeSet<_> = tasks.iter().map(|task| task.id).collect();
    let mut unit = Vec::new();
    for task in tasks {
        if !has_ended_well(&task) || is_needed(state, &task)? || has_dependents(state, &task, [&own, gone])? {
            return Ok(None);
        }
        let attempts = state.store().attempts_kept(task.id)?;
        if attempts.last_recorded.unwrap_or(task.created) > cutoff {
            return Ok(None);
        }
        unit.push((task, attempts));
    }
    Ok(Some(unit))
}

fn has_ended_well(task: &Task) -> bool {
    match task.state {
        TaskState::Succeeded => true,
        // These may be listed as waiting for others.
        TaskState::Cancelled => task.extra.dismissed && task.lineage().is_none(),
        TaskState::Cleared => task.lineage().is_none(),
        _ => false,
    }
}

fn is_needed(state: &State, task: &Task) -> Stored<bool> {
    let module = state.module(task.module);
    let is_gathered = state.wired_stage(task.module).is_some_and(|stage| stage.is_joined || !stage.feeds.is_empty());
    let is_in_graph = is_gathered || module.live.spec.declared.has_barrier() || task.line().is_some();
    let is_evidence = module.health.iter().any(|(_, health)| health.streak.contains(&task.id));
    let is_open = |stream: u64| state.app(task.app).open_inputs.iter().any(|input| input.0 == stream);
    let counts_equal_lines = task.extra.streams.iter().any(|(stream, count)| *count > 1 && is_open(*stream));
    if is_in_graph || is_evidence || counts_equal_lines {
        return Ok(true);
    }
    // Its emitter may be retried, and must then find that it has made this task already.
    let emitter = task.extra.emitter.map(|(id, _)| state.task_if_any(id)).transpose()?.flatten();
    Ok(emitter.is_some_and(|it| !it.state.is_leased() && it.state.status().is_some() && !has_ended_well(&it)))
}

/// Apart from those that go with it.
fn has_dependents(state: &State, task: &Task, going: [&BTreeSet<TaskId>; 2]) -> Stored<bool> {
    if task.lineage().is_none() && !task.extra.has_dependents {
        return Ok(false);
    }
    for relation in [Relation::Children, Relation::Dependents] {
        let (list, most) = (TaskList(Node::Task(task.id), relation), going[0].len() + going[1].len() + 1);
        let listed = state.store().listed(task.app, list, TaskId(0), most)?;
        if listed.iter().any(|id| going.iter().all(|going| !going.contains(id))) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn unlist(state: &mut State, task: &Task) -> Stored<()> {
    let Some(lineage) = task.lineage() else { return Ok(()) };
    let parents = lineage.parents.iter().map(|parent| (parent, Relation::Children));
    parents.chain(lineage.after.iter().map(|other| (other, Relation::Dependents))).try_for_each(|(other, relation)| {
        state.store_mut().put_listed(task.app, TaskList(Node::Task(*other), relation), task.id, false)
    })
}
