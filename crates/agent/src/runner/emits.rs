//! The follow-on tasks of one attempt, checked as they come.

use crate::wire::RunnerConfig;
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

    /// Adds all of the tasks, or none if one is refused.
    pub fn add_all(&mut self, config: &RunnerConfig, tasks: Vec<NewTask>) -> Result<(), String> {
        let (count, bytes) = (self.tasks.len(), self.bytes);
        tasks.into_iter().try_for_each(|task| self.add(config, task)).inspect_err(|_| {
            self.tasks.truncate(count);
            self.bytes = bytes;
        })
    }

    pub fn add_lines(&mut self, config: &RunnerConfig, input: impl BufRead) -> Result<(), String> {
        let is_module = |name: &str| config.module_names.contains(name);
        let mut lines = TaskLines::new(input, LineFormat::Parsed, is_module);
        while let Some(task) = lines.next() {
            let task = task.map_err(|error| error.to_string())?;
            self.add_written(config, task).map_err(|cause| format!("line {}: {cause}", lines.line()))?;
        }
        Ok(())
    }

    /// For a task that no `scalebox` command has seen, which would have applied `CONFLICT_ACTION`.
    pub fn add_written(&mut self, config: &RunnerConfig, mut task: NewTask) -> Result<(), String> {
        let variables = config.environment.platform.iter().chain(&config.environment.module);
        if let Some((_, action)) = variables.rev().find(|(name, _)| name == "CONFLICT_ACTION") {
            task.headers.entry("conflict_action".into()).or_insert_with(|| action.clone());
        }
        self.add(config, task)
    }

    fn add(&mut self, config: &RunnerConfig, task: NewTask) -> Result<(), String> {
        task.check()?;
        match &task.module {
            _ if task.app.is_some_and(|app| app != config.app) => {}
            _ if task.headers.contains_key(scalebox_protocol::REMOTE_CLUSTER) => {}
            Some(name) if !config.module_names.contains(name) => {
                return Err(format!(
                    "the app has no module `{name}`; it has {}",
                    config.module_names.to_vec().join(", ")
                ));
            }
            None if !config.has_sink => {
                return Err(format!("module `{}` has no sink: name a module, or set sink_modules", config.module_name));
            }
            _ => {}
        }
        // A task's size is that of its task line, with the punctuation of each header.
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
