//! The built-in `cron` runs inside a task, so it needs one to begin.

use scalebox_model::{AppSpec, Builtin, ModuleSpec, NewTask};

/// A task for each `cron` module that has its schedule in a variable or a file, and gets none of `start_tasks`.
pub fn schedule_tasks(app: &AppSpec, start_tasks: &[NewTask]) -> Vec<NewTask> {
    let is_started = |name| start_tasks.iter().any(|task| task.module.as_deref().or(app.entry_module()) == Some(name));
    let task_for = |module: &ModuleSpec| {
        let launch = &module.launch;
        let is_schedule = |name: &str| Builtin::SCHEDULE_OPTIONS.iter().any(|option| option.to_uppercase() == name);
        let has_schedule = launch.environments.iter().any(|(name, value)| is_schedule(name) && !value.is_empty());
        let has_file = launch.volumes.iter().any(|volume| volume.split(':').any(|path| path == Builtin::SCHEDULE_FILE));
        let task = NewTask { module: Some(module.name.clone()), body: "schedule".into(), ..NewTask::default() };
        (launch.is_builtin(Builtin::Cron) && (has_schedule || has_file)).then_some(task)
    };
    app.modules.iter().filter_map(|module| task_for(module).filter(|_| !is_started(&module.name))).collect()
}
