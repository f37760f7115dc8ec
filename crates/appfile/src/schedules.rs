//! The built-in `cron` runs inside a task, so it needs one to begin.

use scalebox_model::{AppSpec, Builtin, ImageKind, ModuleSpec, NewTask};

/// A task for each `cron` module that has its schedule in a variable and gets none of `start_tasks`.
pub fn schedule_tasks(app: &AppSpec, start_tasks: &[NewTask]) -> Vec<NewTask> {
    let is_started = |name| start_tasks.iter().any(|task| task.module.as_deref().or(app.entry_module()) == Some(name));
    let task_for = |module: &ModuleSpec| {
        let launch = &module.launch;
        let is_cron = launch.image.as_deref().map(ImageKind::of) == Some(ImageKind::Builtin(Builtin::Cron));
        let is_schedule = |name: &str| Builtin::SCHEDULE_OPTIONS.iter().any(|option| option.to_uppercase() == name);
        let has_schedule = launch.environments.iter().any(|(name, value)| is_schedule(name) && !value.is_empty());
        let task = NewTask { module: Some(module.name.clone()), body: "schedule".into(), ..NewTask::default() };
        (is_cron && has_schedule).then_some(task)
    };
    app.modules.iter().filter_map(|module| task_for(module).filter(|_| !is_started(&module.name))).collect()
}
