//! Hosts, slots, processes, containers and local admission.

mod any_path;
mod attributes;
mod builtin;
mod cgroups;
mod container;
mod copies;
mod cores;
mod discovery;
mod events;
mod files;
mod gates;
mod hash;
mod host;
mod launch;
mod log;
mod machine;
mod memory;
mod options;
mod processes;
mod reuse;
mod runner;
mod sample;
mod slot_dir;
mod tools;
mod wire;

pub use attributes::{ULIMITS, own_attributes};
pub use cgroups::{find_enforcement, memory_limit};
pub use discovery::visible_gpus;
pub use files::find_program;
pub use launch::foretell_key;
pub use options::{Options, RestartServer};
pub use reuse::{Keys, MemberHash, MembersHash, Reason, TaskFacts, Verdict, check_origins};
pub use tools::command_line;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

/// Runs the agent until it is told to stop.
pub fn run(options: Options) -> anyhow::Result<()> {
    host::run(&options)
}

/// Runs the hidden entry point that `args` name, if any. `args` is the whole command line, the program's name first.
pub fn run_internal(args: &[OsString]) -> Option<ExitCode> {
    let result = match args.get(1)?.to_str()? {
        container::RUNNER => runner::run(),
        builtin::ENTRY => builtin::run(&args[2..]),
        tools::paths::ENTRY => tools::paths::run(&args[2..]),
        tools::json::ENTRY => tools::json::run(&args[2..]),
        _ => return None,
    };
    Some(result.map_or_else(
        |error| {
            let _ = writeln!(io::stderr(), "{error:#}");
            let code = error.downcast_ref::<builtin::ToolFailed>().and_then(|failed| failed.1.code());
            code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8))
        },
        |()| ExitCode::SUCCESS,
    ))
}
