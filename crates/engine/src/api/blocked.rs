//! Why tasks are blocked, for `explain` and for the summary of an app that can go no further.

use super::reason_groups::ReasonGroups;
use crate::feasibility::dependencies;
use crate::state::{State, Stored, TaskState};
use scalebox_model::*;
use scalebox_protocol::Waiting;

/// How many of a module's blocked tasks are looked at. The rest are counted with the last of them.
const TASKS_EXPLAINED: usize = 20;

pub(super) fn blocked_in(state: &State, id: ModuleId) -> Stored<Vec<Waiting>> {
    let module = state.module(id);
    let (mut groups, mut left) = (ReasonGroups::default(), module.count(TaskState::Blocked));
    let tasks =
        if left > 0 { state.store().tasks_in_state(id, TaskState::Blocked, TASKS_EXPLAINED)? } else { Vec::new() };
    for (number, task) in (1..).zip(&tasks) {
        let tasks = if number == TASKS_EXPLAINED { left } else { 1 };
        left -= tasks;
        let reason = dependencies::blocked_reason(state, task)?.unwrap_or(Wait::Releasing);
        let name = Some(module.live.spec.name.clone());
        groups.add(state, [Waiting { app_id: module.app, module: name, tasks, hosts: Vec::new(), reason, alike: 0 }]);
    }
    Ok(groups.into_entries().collect())
}

/// While anything runs or may start, blocked tasks are no problem yet.
pub(super) fn graph_problems(state: &State, id: AppId) -> Stored<Vec<String>> {
    let app = state.app(id);
    let mut problems = app.unmade_tasks.clone();
    if app.live.open_tasks > 0 || !app.open_inputs.is_empty() || state.has_work_in_pieces(id) || app.status.has_ended()
    {
        return Ok(problems);
    }
    for (module, spec) in app.modules.iter().zip(&app.live.spec.modules) {
        for entry in blocked_in(state, *module)? {
            problems.push(format!(
                "module {} has {} blocked: {}",
                spec.name,
                counted(entry.tasks, "task"),
                entry.message()
            ));
        }
        if let Some(gather) = spec.declared.gather.as_ref().filter(|_| dependencies::is_empty_gather(state, *module)) {
            problems
                .push(format!("module {} has not run, since module {} has no task to gather", spec.name, gather.from));
        }
        if state.module(*module).shown_counts().total() == 0 && !app.has_graph && lacks_a_source(&app.live.spec, spec) {
            problems.push(format!(
                "module {} has not run, since nothing gave it a task: give it `for_each: once`, `from` or `gather`",
                spec.name
            ));
        }
    }
    Ok(problems)
}

/// Whether the module is plainly meant to run, though no other module leads to it. One that takes the start tasks and
/// names its outputs after them may have been given an empty list.
fn lacks_a_source(app: &AppSpec, module: &ModuleSpec) -> bool {
    let (declared, outputs) = (&module.declared, &module.launch.files.outputs);
    let is_fixed = |path: &String| PathTemplate::parse(path).template.placeholders().next().is_none();
    let takes_start_tasks = app.entry_module() == Some(&module.name);
    (!declared.after.is_empty() || outputs.iter().any(|path| !takes_start_tasks || is_fixed(path)))
        && declared.from.is_empty()
        && declared.gather.is_none()
        && !app.modules.iter().any(|other| app.declares_edge(other, &module.name))
}
