//! The built-in `cron` runs inside a task, so it needs one to begin.

use crate::ops::tasks::emit::Source;
use crate::ops::tasks::{by_hand, emit};
use crate::state::{Fault, State, Stored, TaskState};
use scalebox_model::*;
use scalebox_protocol::{TaskFilter, TaskSelection};

fn has_schedule(launch: &Launch) -> bool {
    let is_schedule = |name: &str| Builtin::SCHEDULE_OPTIONS.iter().any(|option| option.to_uppercase() == name);
    launch.environments.iter().any(|(name, value)| is_schedule(name) && !value.is_empty())
        || launch.volumes.iter().any(|volume| volume.split(':').any(|path| path == Builtin::SCHEDULE_FILE))
}

/// Gives a task to each `cron` module that has none, another try to one that has failed, and a warning
/// for each that will stay idle.
pub(super) fn start_schedules(state: &mut State, app: AppId) -> Stored<Vec<String>> {
    let (spec, mut warnings) = (state.app(app).live.spec.clone(), Vec::new());
    for (id, module) in state.app(app).modules.clone().into_iter().zip(&spec.modules) {
        let name = &module.name;
        if !module.launch.is_builtin(Builtin::Cron) {
            continue;
        }
        if state.module(id).count(TaskState::Failed) > 0 {
            let failed = TaskFilter { app, module: Some(name.clone()), ..TaskFilter::default() };
            if let Err(Fault::Store(error)) = by_hand::retry_tasks(state, TaskSelection::Matching(failed), None) {
                return Err(error);
            }
        }
        if state.module(id).counts.iter().any(|count| *count > 0) {
            continue;
        }
        if has_schedule(&module.launch) {
            let task = NewTask { module: Some(name.clone()), body: "schedule".into(), ..NewTask::default() };
            match emit::add_tasks(state, app, &Source::default(), vec![task]) {
                Err(Fault::Store(error)) => return Err(error),
                Err(Fault::Refused(refusal)) => warnings.push(format!("module {name} is idle: {refusal}")),
                Ok(_) => {}
            }
        } else {
            warnings.push(format!(
                "module {name} has no schedule, and is idle until a task brings one: set SCHEDULE in its \
                     environments, or mount a file at {}",
                Builtin::SCHEDULE_FILE
            ));
        }
    }
    Ok(warnings)
}
