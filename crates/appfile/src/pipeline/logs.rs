//! The faults in the logs of the foretold tasks: a name that a task lacks, one file for two tasks, and a file
//! that some task reads or makes.

use super::Stage;
use super::plan::{Faults, Plan};
use crate::reader::Reader;
use scalebox_model::*;
use std::collections::HashMap;
use std::path::Path;

pub(super) fn check(reader: &mut Reader, app: &AppSpec, stages: &[Stage], plan: &Plan, dir: &Path) {
    if app.modules.iter().all(|module| module.launch.log.is_none()) {
        return;
    }
    let (dir, mut faults, mut owners) = (dir.to_string_lossy(), Faults::new(app, stages), HashMap::new());
    let mut declared = HashMap::new();
    for task in &plan.tasks {
        let paths = task.paths.inputs.iter().chain(&task.paths.outputs);
        declared.extend(paths.map(|path| (full_path(&dir, path), task)));
    }
    for (number, task) in plan.tasks.iter().enumerate() {
        let (Some(log), Some(at)) = (&app.modules[task.module].launch.log, stages[task.module].log_at) else {
            continue;
        };
        let lists = plan.lists(app, task);
        let values = TaskValues { body: task.body.as_bytes(), fields: &task.fields, lists: &lists };
        match log_path(log, number as u64, values, &task.paths, &dir) {
            Err(message) => faults.add(reader, at, format!("for {}: {message}", task.describe(app))),
            Ok(path) if let Some(other) = declared.get(&full_path(&dir, &path)) => {
                let (own, other) = (task.describe(app), other.describe(app));
                faults.add(reader, at, format!("the log of {own} would replace `{path}`, which {other} declares"));
            }
            Ok(_) if is_shared_log(log) => {}
            Ok(path) => {
                if let Some(other) = owners.insert(full_path(&dir, &path), task) {
                    let (first, second) = (other.describe(app), task.describe(app));
                    faults.add(reader, at, format!("{first} and {second} have the same log `{path}`"));
                }
            }
        }
    }
}
