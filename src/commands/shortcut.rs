//! The few forms that scripts and Go routers call once per task, recognised without clap.
//!
//! Such a call costs little more than starting a process, and building even one branch of the parser touches more
//! memory than all the rest. Anything with another flag goes to the parser, which reads these forms alike.

use super::task_add::TaskAdd;
use super::{Command, CommandLine, Family, Scoped, semaphore, task, variable};
use crate::context::CommonOptions;
use std::ffi::OsString;

/// Takes the option from the front of the words, if it stands there.
fn take_option<'a>(words: &mut &[&'a str], name: &str) -> Option<&'a str> {
    let [first, value, rest @ ..] = words else { return None };
    if *first != name || value.starts_with('-') {
        return None;
    }
    *words = rest;
    Some(value)
}

impl CommandLine {
    pub fn from_shortcut(arguments: &[OsString]) -> Option<Self> {
        let words: Vec<&str> = arguments.iter().skip(1).map(|word| word.to_str()).collect::<Option<_>>()?;
        let (&[family, verb], mut rest) = words.split_first_chunk()?;
        let mut option = |name, is_allowed| if is_allowed { take_option(&mut rest, name) } else { None };
        let [module, headers] =
            ["--sink-module", "--headers"].map(|name| option(name, family == "task").map(Into::into));
        let app_id = option("--app-id", true).map(str::parse).transpose().ok()?;
        let vtask_id = option("--vtask-id", family != "task").map(str::parse).transpose().ok()?;
        let operands = match rest {
            ["--", operands @ ..] => operands,
            _ if rest.iter().any(|word| word.starts_with('-')) => return None,
            _ => rest,
        };
        let on_semaphore = |command| Command::Semaphore(Scoped { command, vtask_id });
        let selector = |name: &str| String::from(name).into();
        let command = match (family, verb, operands) {
            ("semaphore", "get", [name]) => on_semaphore(semaphore::Command::Get(selector(name))),
            ("semaphore", "increment", [name]) => on_semaphore(semaphore::Command::Increment(selector(name))),
            ("semaphore", "decrement", [name]) => on_semaphore(semaphore::Command::Decrement(selector(name))),
            ("semaphore", "increment-n", [name, n]) => {
                on_semaphore(semaphore::Command::IncrementN(semaphore::Add::one(selector(name), n.parse().ok()?)))
            }
            ("variable", "get", [name]) => {
                Command::Variable(Scoped { command: variable::Command::Get(selector(name)), vtask_id })
            }
            ("task", "add", [body]) => {
                Command::Task(Family { command: task::Command::Add(TaskAdd::one(module, headers, body.into()).into()) })
            }
            _ => return None,
        };
        let mut options = CommonOptions::default();
        options.app_id = app_id;
        Some(Self { command, options })
    }
}
