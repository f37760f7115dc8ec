//! Keeping a task blocked while something hinders it, and letting it go once nothing does.

use super::{paths_ahead, rerun};
use crate::feasibility::dependencies::{self, Hindrance, Obstacle};
use crate::ops::tasks::retry;
use crate::state::{GroupKey, Node, Relation, State, Stored, Task, TaskList, TaskState};
use scalebox_model::*;

/// For a task that has become ready, by whatever way. Says whether it is blocked, and so needs a review.
pub(super) fn hold_back(state: &mut State, id: TaskId) -> Stored<bool> {
    let task = state.task(id)?;
    match task.state {
        _ if !state.apps().contains_key(&task.app) => Ok(false),
        TaskState::Blocked => Ok(true),
        TaskState::Ready | TaskState::AwaitsPermit if task.is_waiting() => block(state, task).map(|()| true),
        TaskState::Ready | TaskState::AwaitsPermit if task.extra.must_not_repeat => {
            refuse_repeat(state, task).map(|()| false)
        }
        _ => Ok(false),
    }
}

fn block(state: &mut State, task: Task) -> Stored<()> {
    state.move_task(task, TaskState::Blocked, |task| task.lineage_mut().cancelled_with_upstream = false)
}

fn refuse_repeat(state: &mut State, task: Task) -> Stored<()> {
    let text = format!(
        "task {0} would repeat work under `rerun: never`, since what it depends on has run again or the state was \
         restored; `scalebox task retry {0}` runs it",
        task.id
    );
    state.log(Some(task.app), "rerun", "error", text)?;
    retry::conclude(state, task, TaskState::Failed, Outcome::of(Cause::Interrupted))
}

pub(super) fn review(state: &mut State, id: TaskId) -> Stored<()> {
    let mut task = state.task(id)?;
    let may_come_back =
        task.state == TaskState::Cancelled && task.lineage().is_some_and(|own| own.cancelled_with_upstream);
    if task.state != TaskState::Blocked && !may_come_back || state.app(task.app).status == AppStatus::Cancelled {
        return Ok(());
    }
    let Some(Hindrance { obstacle, is_cancelled }) = dependencies::hindrance(state, &task)? else {
        return release(state, task);
    };
    match obstacle {
        Obstacle::Lines => {}
        Obstacle::Task(place) => {
            task.lineage_mut().after_met = place;
            state.save_task(task.clone())?;
        }
        Obstacle::Group(key, ..) => watch_group(state, &task, key)?,
        Obstacle::EmptyGather(_) => watch_group(state, &task, GroupKey::of_after(task.module))?,
        Obstacle::Input(kind) => {
            if !state.app(task.app).awaited_inputs.contains(&kind) {
                state.edit_app(task.app).awaited_inputs.insert(kind);
            }
            state.store_mut().put_listed(task.app, TaskList(Node::Input(kind), Relation::Watchers), id, true)?;
        }
    }
    match (may_come_back, is_cancelled) {
        (true, false) => block(state, task),
        (false, true) => state.move_task(task, TaskState::Cancelled, |task| {
            task.outcome = Some(Outcome::of(Cause::Cancelled));
            task.lineage_mut().cancelled_with_upstream = true;
        }),
        _ => Ok(()),
    }
}

fn watch_group(state: &mut State, task: &Task, key: GroupKey) -> Stored<()> {
    state.group_mut(task.app, key)?.is_watched = true;
    state.store_mut().put_listed(task.app, TaskList(Node::Group(key), Relation::Watchers), task.id, true)
}

fn release(state: &mut State, task: Task) -> Stored<()> {
    let mut lineage = task.lineage().expect("a blocked task has a lineage").clone();
    let is_per = !lineage.parents.is_empty();
    for (key, barrier) in dependencies::own_groups(state, &task) {
        let group = state.group_mut(task.app, key)?;
        if barrier == Barrier::Gather && !is_per {
            let Some(first) = group.order.as_ref().filter(|_| group.members > 0) else {
                return rerun::withdraw(state, task);
            };
            lineage.order = first.iter().chain(lineage.order.last()).copied().collect();
        }
        lineage.past.extend(&group.past);
        group.has_released = true;
        state.store_mut().put_listed(task.app, TaskList(Node::Group(key), Relation::Dependents), task.id, true)?;
    }
    (lineage.is_waiting, lineage.cancelled_with_upstream) = (false, false);
    paths_ahead::note_ready_line(state, &task);
    let target = task.target().clone();
    retry::make_ready_with(state, task, target, |task| task.extra.lineage = Some(lineage.into()))
}

/// Counts a change of one of the lines that this one waits for. Says whether it needs a review.
pub(super) fn count_line(state: &mut State, id: TaskId, unmet: i64, cancelled: i64, hash: u128) -> Stored<bool> {
    let mut task = state.task(id)?;
    if task.state == TaskState::Cleared {
        return Ok(false);
    }
    let Some(line) = &mut task.lineage_mut().line else { return Ok(false) };
    (line.unmet, line.cancelled, line.hash) =
        (line.unmet + unmet, line.cancelled + cancelled, line.hash.wrapping_add(hash));
    let needs_review = line.unmet <= 0 || cancelled != 0;
    state.save_task(task.clone())?;
    if unmet > 0 {
        rerun::reset(state, task)?;
    }
    Ok(needs_review)
}
