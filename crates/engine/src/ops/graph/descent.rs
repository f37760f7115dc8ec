//! What a task that is added or emitted gets from its emitter, and what it is made to wait for.

use crate::ops::tasks::emit::Source;
use crate::state::{Handled, LineRecord, LineState, Lineage, Node, Relation, State, Stored, Task, TaskList, TaskState};
use scalebox_model::*;
use scalebox_protocol::Refusal;
use std::sync::Arc;
use xxhash_rust::xxh3::xxh3_64;

/// A script that emits to itself for ever must not make each task's order longer than the last.
const LONGEST_ORDER: usize = 32;

/// The new task's own fields, with its emitter's.
pub(crate) fn fields_of(state: &State, source: &Source, app: AppId, own: Fields) -> Result<Fields, Refusal> {
    let modules = &state.app(app).live.module_variables;
    if let Some(name) = own.keys().find(|name| modules.contains(*name)) {
        return Err(Refusal::invalid(format!("`{name}` cannot name a field, since it names a module")));
    }
    match source.task.as_ref().filter(|emitter| !emitter.extra.fields.is_empty()) {
        Some(emitter) => merge_fields(own, &emitter.extra.fields).map_err(Refusal::invalid),
        None => Ok(own),
    }
}

pub(crate) fn lineage_of(
    state: &State,
    source: &Source,
    sink: ModuleId,
    fields: &Fields,
    after: Option<Box<After>>,
) -> Handled<Option<Arc<Lineage>>> {
    let app = state.module(sink).app;
    let emitter = source.task.as_ref().filter(|emitter| emitter.app == app);
    let mut lineage = match state.wired_stage(sink) {
        None if after.is_none() => return Ok(None),
        None => Lineage::default(),
        Some(stage) => {
            let lineage = descended(state, sink, emitter.as_slice());
            check_wiring(state, source, sink, stage, fields, &lineage)?;
            lineage
        }
    };
    match after.map(|after| *after) {
        None => {}
        Some(After::Tasks(ids)) => wait_for_tasks(state, app, &mut lineage, ids)?,
        Some(After::Line(GraphLine { graph, number, is_last, after, ahead_ms })) => {
            // Each run of each emitter has a graph of its own.
            let emitter = source.task.as_ref().map(|emitter| (emitter.id, emitter.extra.overwrites));
            let graph = xxh3_64(&postcard::to_stdvec(&(graph, emitter)).expect("plain data"));
            let unmet = after.len().max(1) as i64;
            lineage.line = Some(LineState { graph, number, is_last, ahead_ms, after, unmet, ..LineState::default() });
            lineage.is_waiting = true;
        }
    }
    Ok(Some(lineage.into()))
}

/// For a new task of a wired module.
pub(super) fn descended(state: &State, module: ModuleId, parents: &[&Task]) -> Lineage {
    let mut lineage = Lineage { parents: parents.iter().map(|parent| parent.id).collect(), ..Lineage::default() };
    for parent in parents.iter().filter_map(|parent| parent.lineage()) {
        lineage.order.extend(&parent.order);
        lineage.ancestors.extend(&parent.ancestors);
        lineage.past.extend(&parent.past);
    }
    lineage.order.truncate(LONGEST_ORDER);
    if state.module(module).live.spec.declared.has_barrier() {
        lineage.past.insert(module);
        lineage.is_waiting = true;
    }
    lineage
}

/// A gather can be trusted only if the engine knows every way by which tasks reach it.
fn check_wiring(
    state: &State,
    source: &Source,
    sink: ModuleId,
    stage: &Stage,
    fields: &Fields,
    lineage: &Lineage,
) -> Result<(), Refusal> {
    let (app, spec) = (&state.app(state.module(sink).app).live, &state.module(sink).live.spec);
    let name = &spec.name;
    if spec.declared.gather.is_some() {
        return Err(Refusal::invalid(format!("module {name} gets its tasks from its `gather`, and takes no others")));
    }
    let from = source.slot.map(|slot| state.module(state.slot(slot).module));
    if let Some((from, feed)) = from.filter(|from| from.app == state.module(sink).app).zip(stage.feeds.first())
        && !app.spec.declares_edge(&from.live.spec, name)
    {
        let from = &from.live.spec;
        let sinks =
            app.spec.default_sink(from).into_iter().chain(from.routing.sink_modules.iter().skip(1).map(|sink| &**sink));
        let sinks = sinks.chain([name.as_str()]).collect::<Vec<_>>().join(", ");
        return Err(Refusal::invalid(format!(
            "module {} waits for all tasks of {name}, and the app file does not say that {1} sends some there: \
             give {1} the line `sink_modules: [{sinks}]`",
            feed.waiter, from.name
        )));
    }
    let is_lacking = |(field, waiter): &(&String, &String)| {
        !fields.contains_key(*field) && !lineage.past.contains(&app.modules[*waiter])
    };
    match stage.needed_fields.iter().find(is_lacking) {
        Some((field, waiter)) => Err(Refusal::invalid(format!(
            "module {waiter} gathers by `{field}`, so a task of {name} needs that field: give it with `--field {field}=VALUE`"
        ))),
        None => Ok(()),
    }
}

fn wait_for_tasks(state: &State, app: AppId, lineage: &mut Lineage, mut ids: Vec<TaskId>) -> Handled<()> {
    ids.sort();
    ids.dedup();
    if ids.len() > limits::TASKS_AWAITED {
        let most = limits::TASKS_AWAITED;
        return Err(Refusal::invalid(format!(
            "`after` is past the limit of {most} tasks; a graph or a gather takes more"
        ))
        .into());
    }
    for id in &ids {
        let other = state.find_task(*id)?;
        if other.app != app {
            return Err(Refusal::invalid(format!(
                "task {id} is of app {}, and a task can wait only within its own",
                other.app
            ))
            .into());
        }
        lineage.past.extend(other.lineage().into_iter().flat_map(|other| &other.past));
    }
    (lineage.after, lineage.is_waiting) = (ids, true);
    Ok(())
}

/// Lists a task that has its id and is sure to be added under all that it depends on.
pub(crate) fn link(state: &mut State, task: &mut Task) -> Stored<()> {
    if task.lineage().is_none() {
        return Ok(());
    }
    let (app, id, module) = (task.app, task.id, task.module);
    if task.is_waiting() && matches!(task.state, TaskState::Ready | TaskState::AwaitsPermit) {
        task.state = TaskState::Blocked;
    }
    let lineage = task.lineage_mut();
    if let Some(stage) = state.wired_stage(module) {
        lineage.ancestors.extend(stage.is_ancestor.then_some((module, id)));
        lineage.order.push(state.next_id(|ids| &mut ids.order));
    }
    for parent in &lineage.parents {
        state.store_mut().put_listed(app, TaskList(Node::Task(*parent), Relation::Children), id, true)?;
    }
    for other in &lineage.after {
        let mut other = state.task(*other)?;
        state.store_mut().put_listed(app, TaskList(Node::Task(other.id), Relation::Dependents), id, true)?;
        if !std::mem::replace(&mut other.extra.has_dependents, true) {
            state.save_task(other)?;
        }
    }
    let Some(line) = &mut lineage.line else { return Ok(()) };
    if !state.app(app).has_graph {
        state.edit_app(app).has_graph = true;
    }
    let record = LineRecord { task: id, after: std::mem::take(&mut line.after) };
    let awaited = record.after.iter().map(|number| Node::Line(line.graph, *number));
    for node in awaited.chain(record.after.is_empty().then_some(Node::Graph(line.graph))) {
        state.store_mut().put_listed(app, TaskList(node, Relation::Dependents), id, true)?;
    }
    state.put_graph_record(app, Node::Line(line.graph, line.number), &record)
}
