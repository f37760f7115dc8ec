//! The tasks that the engine makes: one for each success that a module follows, and one for each group that it gathers.

use super::descent;
use crate::ops::tasks::emit::{self, Derived};
use crate::ops::tasks::routing::FROM_MODULE;
use crate::state::{Fault, GroupKey, Lineage, Node, Relation, State, Stored, Task, TaskExtra, TaskList, TaskState};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;
use std::collections::BTreeSet;
use std::sync::Arc;
use xxhash_rust::xxh3::xxh3_64;

/// How many of the tasks that could not be made are named in an app's problems.
const REFUSALS_KEPT: usize = 10;

pub(super) fn follow(state: &mut State, task: Task) -> Stored<()> {
    let Some(stage) = state.wired_stage(task.module).cloned() else { return Ok(()) };
    if stage.is_joined {
        offer_for_joins(state, &task)?;
    }
    for name in &stage.followers {
        let module = state.app(task.app).live.modules[name];
        for (parents, fields) in combinations(state, module, &task)? {
            let parents: Vec<_> = parents.iter().collect();
            let first = parents[0];
            let mut lineage = descent::descended(state, module, &parents);
            let is_per = state.module(module).live.spec.declared.gather.is_some();
            lineage.group = is_per.then(|| GroupKey::of_ancestor(module, first.id));
            let passed_on = first.headers.iter().filter(|(name, _)| name.starts_with('_'));
            let mut headers: Headers = passed_on.map(|(name, value)| (name.clone(), value.clone())).collect();
            headers.insert(FROM_MODULE.into(), state.module(first.module).live.spec.name.clone());
            add_for_each_row(state, module, Some(first), Some(&first.body), headers, fields, lineage)?;
        }
    }
    Ok(())
}

/// A group's task exists from its first member on, so that users can see what it waits for.
pub(super) fn gather(state: &mut State, module: ModuleId, of_member: &Fields, past: BTreeSet<ModuleId>) -> Stored<()> {
    let spec = state.module(module).live.spec.clone();
    let (by, (body, fields)) = (spec.declared.by(), spec.declared.group_of(of_member));
    let mut lineage = descent::descended(state, module, &[]);
    lineage.past.extend(past);
    lineage.group = Some(GroupKey::of_fields(module, by, all_fields(by), &fields));
    let headers = spec.declared.gather.iter().map(|gather| (FROM_MODULE.into(), gather.from.clone())).collect();
    add_for_each_row(state, module, None, body.as_ref(), headers, fields, lineage)
}

/// A task that exists already is not added again.
fn add_for_each_row(
    state: &mut State,
    module: ModuleId,
    parent: Option<&Task>,
    body: Option<&Text>,
    headers: Headers,
    fields: Fields,
    lineage: Lineage,
) -> Stored<()> {
    let (spec, lineage) = (state.module(module).live.spec.clone(), Arc::new(Lineage { is_derived: true, ..lineage }));
    let of_row = |(number, (body, fields))| {
        // Equal parents, and equal rows, each have a task of their own.
        let occurrence = xxh3_64(&postcard::to_stdvec(&(&lineage.parents, number)).expect("plain data"));
        let extra = TaskExtra { occurrence, fields, lineage: Some(lineage.clone()), ..TaskExtra::default() };
        Derived { body, headers: headers.clone(), extra }
    };
    let rows =
        spec.declared.tasks_for(&spec.name, body, &fields).map_err(|why| RefusalKind::Invalid.because(why).into());
    match rows.and_then(|rows| emit::add_derived(state, module, parent, rows.into_iter().enumerate().map(of_row))) {
        Ok(()) => Ok(()),
        Err(Fault::Store(error)) => Err(error),
        Err(Fault::Refused(refusal)) => {
            let (app, cause) = (state.module(module).app, parent.map(|task| format!(" for task {}", task.id)));
            let text = format!("module {} got no task{}: {refusal}", spec.name, cause.unwrap_or_default());
            if state.app(app).unmade_tasks.len() < REFUSALS_KEPT {
                state.edit_app(app).unmade_tasks.push(text.clone());
            }
            state.log(Some(app), "routing", "error", text)
        }
    }
}

/// The module's successes that have this field's value, or with none all of them.
fn successes_with(module: ModuleId, field: Option<(&String, &String)>) -> TaskList {
    TaskList(Node::Group(GroupKey::of(&(module, "join", field))), Relation::Members)
}

/// Which fields two modules share shows only once both have tasks, so a success is listed under each of its own.
fn offer_for_joins(state: &mut State, task: &Task) -> Stored<()> {
    let fields = &task.extra.fields;
    let known = state.module(task.module).common_fields.as_ref();
    if known.is_none_or(|names| names.iter().any(|name| !fields.contains_key(name))) {
        let common = fields.keys().filter(|name| known.is_none_or(|names| names.contains(*name))).cloned().collect();
        state.edit_module(task.module).common_fields = Some(common);
    }
    let mut lists = fields.iter().map(Some).chain([None]).map(|field| successes_with(task.module, field));
    lists.try_for_each(|list| state.store_mut().put_listed(task.app, list, task.id, true))
}

/// The sets of successes, one of each module that `follower` follows and `task` among them, that agree on the fields
/// they share. Each comes with all its fields.
fn combinations(state: &State, follower: ModuleId, task: &Task) -> Stored<Vec<(Vec<Task>, Fields)>> {
    let mut combinations = vec![(Vec::new(), task.extra.fields.clone())];
    for name in state.module(follower).live.spec.declared.parents() {
        let module = state.app(task.app).live.modules[name];
        let mut longer = Vec::new();
        for (parents, fields) in combinations {
            let partners = if module == task.module { vec![task.clone()] } else { partners(state, module, &fields)? };
            for partner in partners {
                let fields =
                    fields.iter().chain(&partner.extra.fields).map(|(name, value)| (name.clone(), value.clone()));
                let fields = fields.collect();
                longer.push((parents.iter().cloned().chain([partner]).collect(), fields));
            }
        }
        combinations = longer;
    }
    Ok(combinations)
}

/// Searches the shortest of the lists that must hold every partner.
fn partners(state: &State, module: ModuleId, fields: &Fields) -> Stored<Vec<Task>> {
    let Some(common) = &state.module(module).common_fields else { return Ok(Vec::new()) };
    let shared = fields.iter().filter(|(name, _)| common.contains(*name));
    let lists: Vec<_> = shared.map(Some).chain([None]).map(|field| successes_with(module, field)).collect();
    let agrees =
        |task: &Task| task.extra.fields.iter().all(|(name, value)| fields.get(name).is_none_or(|own| own == value));
    let mut limit = 8;
    loop {
        for list in &lists {
            let ids = state.store().listed(state.module(module).app, *list, TaskId(0), limit)?;
            if ids.len() < limit {
                let mut tasks = ids.into_iter().map(|id| state.task(id)).collect::<Stored<Vec<_>>>()?;
                tasks.retain(|task| task.state == TaskState::Succeeded && agrees(task));
                return Ok(tasks);
            }
        }
        limit *= 4;
    }
}
