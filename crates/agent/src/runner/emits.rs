//! The follow-on tasks of one attempt, checked as they come.

use crate::wire::Plan;
use scalebox_model::{LineFormat, NewTask, TaskLines, limits};
use std::io::BufRead;

#[derive(Default)]
pub struct Emits {
    pub tasks: Vec<NewTask>,
    bytes: usize,
}

impl Emits {
    pub fn memory(&self) -> usize {
        self.bytes + self.tasks.len() * size_of::<NewTask>()
    }

    /// All or nothing.
    pub fn add_all(&mut self, plan: &Plan, tasks: Vec<NewTask>) -> Result<(), String> {
        let (count, bytes) = (self.tasks.len(), self.bytes);
        tasks.into_iter().try_for_each(|task| self.add(plan, task)).inspect_err(|_| {
            self.tasks.truncate(count);
            self.bytes = bytes;
        })
    }

    pub fn add_lines(&mut self, plan: &Plan, input: impl BufRead) -> Result<(), String> {
        let is_module = |name: &str| plan.module_names.iter().any(|module| module == name);
        let mut lines = TaskLines::new(input, LineFormat::Parsed, is_module);
        while let Some(task) = lines.next() {
            let task = task.map_err(|error| error.to_string())?;
            self.add_written(plan, task).map_err(|cause| format!("line {}: {cause}", lines.line()))?;
        }
        Ok(())
    }

    /// For a task that no `scalebox` command has seen, which would have applied `CONFLICT_ACTION`.
    pub fn add_written(&mut self, plan: &Plan, mut task: NewTask) -> Result<(), String> {
        let variables = plan.environment.platform.iter().chain(&plan.environment.module);
        if let Some((_, action)) = variables.rev().find(|(name, _)| name == "CONFLICT_ACTION") {
            task.headers.entry("conflict_action".into()).or_insert_with(|| action.clone());
        }
        self.add(plan, task)
    }

    fn add(&mut self, plan: &Plan, task: NewTask) -> Result<(), String> {
        task.check()?;
        match &task.module {
            _ if task.app.is_some_and(|app| app != plan.app) => {}
            _ if task.headers.contains_key(scalebox_protocol::REMOTE_CLUSTER) => {}
            Some(name) if !plan.module_names.contains(name) => {
                return Err(format!("the app has no module `{name}`; it has {}", plan.module_names.join(", ")));
            }
            None if !plan.has_sink => {
                return Err(format!("module `{}` has no sink: name a module, or set sink_modules", plan.module_name));
            }
            _ => {}
        }
        // As in a task line, with the punctuation of each header.
        let headers = task.headers.iter().map(|(name, value)| name.len() + value.len() + r#""":"","#.len());
        self.bytes += task.module.as_ref().map_or(0, String::len) + task.body.0.len() + headers.sum::<usize>();
        if self.tasks.len() == limits::EMITS_PER_ATTEMPT {
            return Err(format!("the follow-on tasks are past the limit of {}", limits::EMITS_PER_ATTEMPT));
        }
        if self.bytes > limits::EMIT_BYTES_PER_ATTEMPT {
            return Err(format!("the follow-on tasks are past the limit of {} bytes", limits::EMIT_BYTES_PER_ATTEMPT));
        }
        self.tasks.push(task);
        Ok(())
    }
}
