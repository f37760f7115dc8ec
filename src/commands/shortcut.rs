//! The few forms that scripts and Go routers call once per task, recognised without clap.
//!
//! Such a call costs little more than starting a process, and building even one branch of the parser touches more
//! memory than all the rest. Anything with another flag goes to the parser, which reads these forms alike.

use super::task_add::TaskAdd;
use super::{Command, CommandLine, Family, Scoped, semaphore, task, variable, vtask};
use crate::context::CommonOptions;
use std::ffi::OsString;

/// Takes the option from the front of the words, if it stands there.
fn take_option<'a>(words: &mut &[&'a str], name: &str) -> Option<&'a str> {
    let (value, rest) = match *words {
        [first, value, rest @ ..] if *first == name && !value.starts_with('-') => (*value, rest),
        [first, rest @ ..] => (first.strip_prefix(name)?.strip_prefix('=')?, rest),
        [] => return None,
    };
    *words = rest;
    Some(value)
}

fn take_flag(words: &mut &[&str], name: &str) -> bool {
    words.first() == Some(&name) && words.split_off_first().is_some()
}

impl CommandLine {
    pub fn from_shortcut(arguments: &[OsString]) -> Option<Self> {
        let words: Vec<&str> = arguments.iter().skip(1).map(|word| word.to_str()).collect::<Option<_>>()?;
        let (&[family, verb], mut rest) = words.split_first_chunk()?;
        let adds_a_task = ["task", "vtask"].contains(&family);
        let direct = (adds_a_task && take_flag(&mut rest, "--direct")).then_some(true);
        let mut option = |name, is_allowed| if is_allowed { take_option(&mut rest, name) } else { None };
        let [module, headers] = ["--sink-module", "--headers"].map(|name| option(name, adds_a_task).map(Into::into));
        let app_id = option("--app-id", true).map(str::parse).transpose().ok()?;
        let vtask_id = option("--vtask-id", !["task", "global"].contains(&family)).map(str::parse).transpose().ok()?;
        let operands = match rest {
            ["--", operands @ ..] => operands,
            _ if rest.iter().any(|word| word.starts_with('-')) => return None,
            _ => rest,
        };
        let add = |body: &str| Box::new(TaskAdd::one(module, headers, direct, body.into()));
        let command = match (family, verb, operands) {
            ("semaphore", ..) => Command::Semaphore(Scoped { command: on_semaphore(verb, operands)?, vtask_id }),
            ("semagroup", _, [pattern]) => Command::Semagroup(Scoped { command: on_group(verb, pattern)?, vtask_id }),
            ("variable", ..) => Command::Variable(Scoped { command: on_variable(verb, operands)?, vtask_id }),
            ("global", ..) => Command::Global(Family { command: on_variable(verb, operands)? }),
            ("task", "add", [body]) => Command::Task(Family { command: task::Command::Add(add(body)) }),
            ("vtask", "add-subtask", [body]) => Command::Vtask(vtask::Vtask::add_subtask(add(body), vtask_id)),
            _ => return None,
        };
        let mut options = CommonOptions::default();
        options.app_id = app_id;
        Some(Self { command, options })
    }
}

fn selector(name: &str) -> semaphore::Selector {
    String::from(name).into()
}

fn on_semaphore(verb: &str, operands: &[&str]) -> Option<semaphore::Command> {
    use semaphore::{Add, Command, Create};
    Some(match (verb, operands) {
        ("create", [name, value]) => Command::Create(Create::one(name, value.parse().ok()?)),
        ("get", [name]) => Command::Get(selector(name)),
        ("increment", [name]) => Command::Increment(selector(name)),
        ("decrement", [name]) => Command::Decrement(selector(name)),
        ("increment-n", [name, n]) => Command::IncrementN(Add::one(selector(name), n.parse().ok()?)),
        _ => return None,
    })
}

fn on_group(verb: &str, pattern: &str) -> Option<semaphore::GroupCommand> {
    use semaphore::GroupCommand;
    let pattern = pattern.into();
    Some(match verb {
        "max" => GroupCommand::Max { pattern },
        "min" => GroupCommand::Min { pattern },
        "increment" => GroupCommand::Increment { pattern },
        "decrement" => GroupCommand::Decrement { pattern },
        _ => return None,
    })
}

fn on_variable(verb: &str, operands: &[&str]) -> Option<variable::Command> {
    Some(match (verb, operands) {
        ("get", &[name]) => variable::Command::Get(selector(name)),
        ("set", &[name, value]) => variable::Command::Set(variable::Set { name: name.into(), value: value.into() }),
        _ => return None,
    })
}
