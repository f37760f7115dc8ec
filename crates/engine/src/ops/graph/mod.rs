//! Tasks that depend on others: making them, letting them go, and taking them back when what they depend on runs again.

pub(crate) mod descent;
mod followers;
pub(crate) mod paths_ahead;
mod release;
pub(crate) mod rerun;
pub(crate) mod upstream;

use crate::feasibility::dependencies;
use crate::state::{GraphEvent, Node, State, Step, Stored, Walk};
use scalebox_model::*;
use std::collections::{BTreeSet, VecDeque};

/// What has yet to be done about the events so far.
#[derive(Default)]
struct Pending {
    reviews: BTreeSet<TaskId>,
    walks: VecDeque<(AppId, Walk)>,
    /// The apps in which tasks are being taken back.
    undoing: BTreeSet<AppId>,
}

/// Follows up every event. A group is judged only when none is left, since a success may still owe it a member.
pub(crate) fn settle(state: &mut State) -> Stored<()> {
    let (mut pending, mut budget) = (Pending::default(), state.rows_per_piece());
    loop {
        if let Some(event) = state.next_graph_event() {
            on_event(state, event, &mut pending)?;
        } else if let Some(task) = pending.reviews.pop_first() {
            release::review(state, task)?;
        } else if let Some((app, walk)) = pending.walks.pop_front() {
            match budget {
                0 => state.put_off_walk(app, walk)?,
                _ => budget -= walk_on(state, app, walk, budget, &mut pending)?.max(1),
            }
        } else {
            break;
        }
    }
    for app in pending.undoing {
        if !state.app(app).walks.is_empty() && !state.app(app).is_withdrawing {
            state.edit_app(app).is_withdrawing = true;
        }
    }
    Ok(())
}

/// Does a piece of the walks that earlier turns have put off.
pub(crate) fn continue_walks(state: &mut State) -> Stored<()> {
    let Some(app) = state.resume_walks(state.rows_per_piece() as u64)? else { return Ok(()) };
    settle(state)?;
    if state.app(app).walks.is_empty() && state.app(app).is_withdrawing {
        state.edit_app(app).is_withdrawing = false;
    }
    Ok(())
}

/// An event's app may have been deleted since.
fn on_event(state: &mut State, event: GraphEvent, pending: &mut Pending) -> Stored<()> {
    match event {
        GraphEvent::Entered(task) => {
            if release::hold_back(state, task)? {
                pending.reviews.insert(task);
            }
        }
        GraphEvent::Succeeded(task) if state.apps().contains_key(&task.app) => followers::follow(state, *task)?,
        GraphEvent::Formed { waiter, fields, past } if state.modules().contains_key(&waiter) => {
            followers::gather(state, waiter, &fields, past)?;
        }
        GraphEvent::InputChanged(app) if state.apps().contains_key(&app) => {
            for kind in state.app(app).awaited_inputs.clone() {
                if !dependencies::may_bring_tasks(state, app, kind) {
                    state.edit_app(app).awaited_inputs.remove(&kind);
                    state.begin_walk(app, Walk::new(Node::Input(kind), Step::Wake));
                }
            }
        }
        GraphEvent::Walk(app, walk) if state.apps().contains_key(&app) => {
            pending.undoing.extend(walk.takes_back().then_some(app));
            pending.walks.push_back((app, walk));
        }
        GraphEvent::Succeeded(_) | GraphEvent::Formed { .. } | GraphEvent::InputChanged(_) | GraphEvent::Walk(..) => {}
    }
    Ok(())
}

/// Takes up to `most` steps, and says how many.
fn walk_on(state: &mut State, app: AppId, walk: Walk, most: usize, pending: &mut Pending) -> Stored<usize> {
    let tasks = state.store().listed(app, walk.list(), walk.after, most)?;
    if let Some(last) = tasks.get(most - 1) {
        pending.walks.push_back((app, Walk { after: *last, ..walk }));
    }
    let has_expired = !tasks.is_empty() && state.expired_tasks(app) > 0;
    // Last first: a slot whose running task is stopped would start the next before it heard of that one.
    for &id in tasks.iter().rev() {
        // A task that was overwritten stays in its old lists, even once `keep_days` has deleted it.
        if has_expired && state.task_if_any(id)?.is_none() {
            continue;
        }
        let needs_review = match walk.step {
            Step::Withdraw => rerun::withdraw_child(state, id, walk.node).map(|()| false)?,
            Step::Reset => rerun::reset(state, state.task(id)?).map(|()| true)?,
            Step::Review => true,
            Step::Wake => state.store_mut().put_listed(app, walk.list(), id, false).map(|()| true)?,
            Step::Count { unmet, cancelled, hash } => release::count_line(state, id, unmet, cancelled, hash)?,
        };
        pending.reviews.extend(needs_review.then_some(id));
    }
    Ok(tasks.len())
}
