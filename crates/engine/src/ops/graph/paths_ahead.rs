//! Which of an app's modules goes first: the one whose ready tasks have the longest path still ahead of them.

use crate::ops::shared::digest::digest;
use crate::state::{MILLISECOND, Micros, SECOND, State, Stored, Task, in_seconds};
use scalebox_model::*;

/// The kind of the documents that keep how long a command's tasks take, for later apps.
const EXPECTED_RUNS: &str = "expected_run";
/// How many of a module's ready queues are looked at for its first task.
const LANES_SEARCHED: usize = 8;

/// Equal for the modules of any apps that run the same command.
pub(crate) fn command_key(app: &AppSpec, module: &ModuleSpec) -> String {
    let code = module.launch.code.as_ref().map(|code| &code.path);
    u128::from_le_bytes(digest(&(&app.submitter.working_dir, &module.name, &module.launch.run, code))).to_string()
}

fn remembered_run(state: &State, app: &AppSpec, module: &ModuleSpec) -> Stored<Option<Micros>> {
    Ok(state.store().document(EXPECTED_RUNS, &command_key(app, module))?.and_then(|text| text.parse().ok()))
}

/// By module name, and under None for the module that takes start tasks.
pub(crate) fn usual_seconds(state: &State, app: &AppSpec) -> Stored<Vec<(Option<String>, f64)>> {
    let mut usual = Vec::new();
    for module in &app.modules {
        if let Some(seconds) = remembered_run(state, app, module)?.map(in_seconds) {
            usual.push((Some(module.name.clone()), seconds));
            usual.extend((app.entry_module() == Some(&module.name)).then_some((None, seconds)));
        }
    }
    Ok(usual)
}

/// For an app that has got a spec.
pub(crate) fn recall_runs(state: &mut State, app: AppId) -> Stored<()> {
    let spec = state.app(app).live.spec.clone();
    if !state.app(app).live.wiring.is_empty() {
        for (id, module) in state.app(app).modules.clone().into_iter().zip(&spec.modules) {
            state.edit_module(id).expected_run = remembered_run(state, &spec, module)?;
        }
        rank_stages(state, app);
    }
    Ok(())
}

/// For a task that has really run, and succeeded. Small changes are not worth a write.
pub(crate) fn note_run(state: &mut State, task: &Task) -> Stored<()> {
    let module = state.module(task.module);
    let Some(mean) = module.live.mean_run.filter(|_| task.lineage().is_some()) else { return Ok(()) };
    if module.expected_run.is_some_and(|old| old.abs_diff(mean) <= (old / 2).max(20 * MILLISECOND)) {
        return Ok(());
    }
    let key = command_key(&state.app(task.app).live.spec, &module.live.spec);
    state.store_mut().put_document(EXPECTED_RUNS, &key, Some(&mean.to_string()))?;
    state.edit_module(task.module).expected_run = Some(mean);
    rank_stages(state, task.app);
    Ok(())
}

/// Where scratch space is at stake, later stages go first instead, so that it drains.
fn drains_first(app: &AppSpec) -> bool {
    let has_gate = |disk: &DiskGates| !disk.dir_quota.is_empty() || !disk.free_space.is_empty();
    app.modules.iter().any(|module| module.admission.vtask_role.is_some() || has_gate(&module.launch.disk))
}

fn rank_stages(state: &mut State, app: AppId) {
    let (wiring, modules) = (state.app(app).live.wiring.clone(), state.app(app).modules.clone());
    if drains_first(&state.app(app).live.spec) {
        return modules.into_iter().for_each(|module| state.set_path_ahead(module, None));
    }
    let mut ahead = vec![0; modules.len()];
    for &number in wiring.order.iter().rev() {
        let own = state.module(modules[number]).expected_run.unwrap_or(SECOND) / MILLISECOND + 1;
        ahead[number] = own + wiring.successors[number].iter().map(|later| ahead[*later]).max().unwrap_or(0);
        state.set_path_ahead(modules[number], Some(ahead[number]));
    }
}

fn is_ranked_by_lines(state: &State, app: AppId) -> bool {
    let live = &state.app(app).live;
    live.modules.len() > 1 && live.wiring.is_empty() && !drains_first(&live.spec)
}

/// For a task of an explicit graph that is about to be ready.
pub(super) fn note_ready_line(state: &mut State, task: &Task) {
    let Some(line) = task.line() else { return };
    let is_first = !state.has_ready(task.module) || state.module(task.module).path_ahead_ms < Some(line.ahead_ms);
    if is_first && is_ranked_by_lines(state, task.app) {
        state.set_path_ahead(task.module, Some(line.ahead_ms));
    }
}

/// For a module that has been handed tasks, which leaves it with those that have less ahead.
pub(crate) fn review_lines(state: &mut State, id: ModuleId) -> Stored<()> {
    if state.module(id).path_ahead_ms.is_none() || !is_ranked_by_lines(state, state.module(id).app) {
        return Ok(());
    }
    let mut ahead = 0;
    for (lane, _) in state.ready_lanes(id).take(LANES_SEARCHED) {
        let first = state.store().ready_tasks(id, lane, 1)?;
        ahead = ahead.max(first.first().and_then(Task::line).map_or(0, |line| line.ahead_ms));
    }
    state.set_path_ahead(id, Some(ahead));
    Ok(())
}
