//! The few forms that scripts call once per task, recognised without clap.
//!
//! Such a call costs little more than starting a process, and building even one branch of the parser touches more
//! memory than all the rest. Anything with another flag goes to the parser, which reads these forms alike.

use super::task_add::TaskAdd;
use super::{Command, CommandLine, Family, Scoped, semaphore, task, variable};
use std::ffi::OsString;

impl CommandLine {
    pub fn from_shortcut(arguments: &[OsString]) -> Option<Self> {
        let words: Vec<&str> = arguments.iter().skip(1).map(|word| word.to_str()).collect::<Option<_>>()?;
        let plain = |word: &str| (!word.starts_with('-')).then(|| word.to_owned());
        let on_semaphore = |command| Command::Semaphore(Scoped { command, vtask_id: None });
        let on_variable = |command| Command::Variable(Scoped { command, vtask_id: None });
        let add = |module, body: String| {
            Command::Task(Family { command: task::Command::Add(TaskAdd::one(module, body.into()).into()) })
        };
        let command = match words[..] {
            ["semaphore", "get", name] => on_semaphore(semaphore::Command::Get(plain(name)?.into())),
            ["semaphore", "increment", name] => on_semaphore(semaphore::Command::Increment(plain(name)?.into())),
            ["semaphore", "decrement", name] => on_semaphore(semaphore::Command::Decrement(plain(name)?.into())),
            ["variable", "get", name] => on_variable(variable::Command::Get(plain(name)?.into())),
            ["task", "add", body] => add(None, plain(body)?),
            ["task", "add", "--sink-module", module, body] => add(Some(plain(module)?), plain(body)?),
            _ => return None,
        };
        Some(Self { command, options: Default::default() })
    }
}
