//! What a blocked task waits for. Its release and `explain` both ask here.

use crate::state::{
    GroupKey, InputKind, LineRecord, Node, Relation, State, Stored, Task, TaskList, TaskState, selected_fields,
};
use scalebox_model::*;

/// How many of the lines that a line waits for are searched for one to name.
const LINES_SEARCHED: usize = 1_000;

pub(crate) struct Hindrance {
    pub obstacle: Obstacle,
    /// What it waits for has been cancelled.
    pub is_cancelled: bool,
}

pub(crate) enum Obstacle {
    /// Lines of its graph.
    Lines,
    /// The task at this place in its `--after`.
    Task(usize),
    /// With the mask of the `by` fields that select the group.
    Group(GroupKey, Barrier, u64),
    /// It comes after this gather, which has no member.
    EmptyGather(ModuleId),
    Input(InputKind),
}

pub(crate) fn hindrance(state: &State, task: &Task) -> Stored<Option<Hindrance>> {
    let Some(lineage) = task.lineage() else { return Ok(None) };
    let found = |obstacle, is_cancelled| Ok(Some(Hindrance { obstacle, is_cancelled }));
    if let Some(line) = lineage.line.as_ref().filter(|line| line.unmet > 0) {
        return found(Obstacle::Lines, line.cancelled > 0);
    }
    for (place, id) in lineage.after.iter().enumerate().skip(lineage.after_met) {
        let other = state.task(*id)?.state;
        if other != TaskState::Succeeded {
            return found(Obstacle::Task(place), other == TaskState::Cancelled);
        }
    }
    let mut incomplete = None;
    for (key, barrier, mask) in groups_awaited(state, task) {
        let group = state.peek_group(task.app, key)?;
        if group.cancelled > 0 {
            return found(Obstacle::Group(key, barrier, mask), true);
        } else if !group.is_complete() {
            incomplete.get_or_insert(Obstacle::Group(key, barrier, mask));
        } else if barrier == Barrier::After && group.members == 0 {
            incomplete = incomplete.or(empty_gather_before(state, task.module).map(Obstacle::EmptyGather));
        }
    }
    let obstacle = incomplete.or(awaited_input(state, task.module).map(Obstacle::Input));
    obstacle.map_or(Ok(None), |obstacle| found(obstacle, false))
}

/// The task's own groups, and after them those with fewer fields.
fn groups_awaited<'a>(state: &'a State, task: &'a Task) -> impl Iterator<Item = (GroupKey, Barrier, u64)> + 'a {
    let module = state.module(task.module);
    let by = module.live.spec.declared.by();
    let wider = module.group_masks.iter().filter(move |mask| by.is_empty() || **mask != all_fields(by));
    let wider = wider
        .map(move |mask| (GroupKey::of_fields(task.module, by, *mask, &task.extra.fields), Barrier::Gather, *mask));
    own_groups(state, task).map(move |(key, barrier)| (key, barrier, all_fields(by))).chain(wider)
}

/// The groups whose members the task gathers or comes after.
pub(crate) fn own_groups(state: &State, task: &Task) -> impl Iterator<Item = (GroupKey, Barrier)> + use<> {
    let gathered = task.lineage().and_then(|lineage| lineage.group).map(|key| (key, Barrier::Gather));
    let has_after = !state.module(task.module).live.spec.declared.after.is_empty();
    gathered.into_iter().chain(has_after.then(|| (GroupKey::of_after(task.module), Barrier::After)))
}

/// A gather with no member does not run, so it has not finished well.
pub(crate) fn is_empty_gather(state: &State, id: ModuleId) -> bool {
    let module = state.module(id);
    module.live.spec.declared.gather.as_ref().is_some_and(|gather| gather.per.is_none())
        && module.shown_counts().total() == 0
}

fn empty_gather_before(state: &State, waiter: ModuleId) -> Option<ModuleId> {
    let name = &state.module(waiter).live.spec.name;
    let feeds_it = |feed: &Feed| feed.waiter == *name && feed.barrier == Barrier::After && feed.counts_blocked;
    let is_upstream = |id: ModuleId| state.wired_stage(id).is_some_and(|stage| stage.feeds.iter().any(feeds_it));
    state
        .app(state.module(waiter).app)
        .modules
        .iter()
        .copied()
        .find(|id| is_empty_gather(state, *id) && is_upstream(*id))
}

/// The way by which tasks that are in no count yet may still join one of the module's groups.
fn awaited_input(state: &State, id: ModuleId) -> Option<InputKind> {
    let module = state.module(id);
    let declared = &module.live.spec.declared;
    let is_per = declared.gather.as_ref().is_some_and(|gather| gather.per.is_some()) && declared.after.is_empty();
    let kinds = (!is_per).then_some(InputKind::Stream).into_iter().chain([InputKind::LongList]);
    kinds.filter(|_| declared.has_barrier()).find(|kind| may_bring_tasks(state, module.app, *kind))
}

/// A stream that broke has brought only a part of its list.
pub(crate) fn may_bring_tasks(state: &State, app: AppId, kind: InputKind) -> bool {
    match kind {
        InputKind::Stream => !state.app(app).open_inputs.is_empty() || !state.app(app).broken_inputs.is_empty(),
        InputKind::LongList => state.staged_list().is_some_and(|list| list.apps.contains(&app)),
    }
}

/// None if it is about to be let go.
pub(crate) fn blocked_reason(state: &State, task: &Task) -> Stored<Option<Wait>> {
    let Some(Hindrance { obstacle, .. }) = hindrance(state, task)? else { return Ok(None) };
    let name = |module: ModuleId| state.module(module).live.spec.name.clone();
    Ok(Some(match obstacle {
        Obstacle::Lines => line_reason(state, task)?,
        Obstacle::Task(place) => {
            let after = &task.lineage().expect("it waits for tasks").after;
            awaited_task(state, &state.task(after[place])?, 0)
        }
        Obstacle::Group(key, barrier, mask) => group_reason(state, task, key, barrier, mask)?,
        Obstacle::EmptyGather(module) => Wait::EmptyGather { module: name(module) },
        Obstacle::Input(_) => Wait::MoreInput { is_broken: !state.app(task.app).broken_inputs.is_empty() },
    }))
}

fn awaited_task(state: &State, task: &Task, others: u64) -> Wait {
    Wait::Upstream {
        task: task.id,
        module: state.module(task.module).live.spec.name.clone(),
        body: format!("{:.60}", task.body.to_string()),
        status: task.state.status(),
        others,
    }
}

fn line_reason(state: &State, task: &Task) -> Stored<Wait> {
    let line = task.line().expect("it waits for lines");
    let record = |number| state.graph_record::<LineRecord>(task.app, Node::Line(line.graph, number));
    let mut awaited: Option<Task> = None;
    for number in record(line.number)?.into_iter().flat_map(|own| own.after).rev().take(LINES_SEARCHED) {
        let Some(other) = record(number)? else { return Ok(Wait::RestOfGraph) };
        let other = state.task(other.task)?;
        if other.state.is_unsuccessful() || other.state != TaskState::Succeeded && awaited.is_none() {
            awaited = Some(other);
        }
    }
    Ok(match awaited {
        Some(other) => awaited_task(state, &other, line.unmet as u64 - 1),
        None if record(line.number)?.is_some_and(|own| own.after.is_empty()) => Wait::RestOfGraph,
        None => Wait::Group { tasks: line.unmet as u64, of: "its graph".into() },
    })
}

fn group_reason(state: &State, task: &Task, key: GroupKey, barrier: Barrier, mask: u64) -> Stored<Wait> {
    let group = state.peek_group(task.app, key)?;
    let unfinished = group.open + group.failed + group.cancelled;
    let failures = state.store().listed(task.app, TaskList(Node::Group(key), Relation::Failures), TaskId(0), 1)?;
    if let Some(failed) = failures.first() {
        return Ok(awaited_task(state, &state.task(*failed)?, unfinished - 1));
    }
    let declared = &state.module(task.module).live.spec.declared;
    let of = match declared.gather.as_ref().filter(|_| barrier == Barrier::Gather) {
        None => format!("{} or before it", declared.after.join(", ")),
        Some(Gather { from, by, .. }) => {
            let values =
                selected_fields(by, mask, &task.extra.fields).map(|(name, value)| format!(" {name}={value:.60}"));
            let (values, per) = (values.collect::<String>(), task.lineage().and_then(|own| own.parents.first()));
            let within = match per {
                Some(ancestor) => format!(", under task {ancestor}"),
                None if values.is_empty() => values,
                None => format!(", with{values}"),
            };
            format!("{from} or before it{within}")
        }
    };
    Ok(Wait::Group { tasks: unfinished, of })
}
