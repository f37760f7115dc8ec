//! Hosts, slots, processes, containers and local admission.

mod attributes;
mod builtin;
mod cgroups;
mod cores;
mod discovery;
mod files;
mod gates;
mod host;
mod launch;
mod machine;
mod processes;
mod runner;
mod sample;
mod slot_dir;
mod tools;
mod wire;

pub use tools::command_line;

pub use attributes::{ULIMITS, own_attributes};

use scalebox_model::Resources;
use scalebox_protocol::{Home, JoinToken};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

/// Starts the background server of a home.
pub type RestartServer = fn(&Home) -> anyhow::Result<()>;

pub struct Options {
    pub home: Home,
    /// None: this is `h0`, on the home's own server.
    pub join: Option<JoinToken>,
    /// None: `h0`, or the machine's short name for an agent that joins.
    pub name: Option<String>,
    /// None: `local`.
    pub cluster: Option<String>,
    /// None: the address from which the server is reached.
    pub address: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// These replace what the agent discovers.
    pub resources: Resources,
    /// It ends its tasks and exits within this time.
    pub time_limit: Option<Duration>,
    /// A program started it, so it exits once it has no work and the server has been away for long.
    pub leaves_when_forgotten: bool,
    /// Called when `h0`'s server has gone without a word.
    pub restart_server: Option<RestartServer>,
}

/// Runs the agent until it is told to stop.
pub fn run(options: Options) -> anyhow::Result<()> {
    host::run(&options)
}

/// Runs the hidden entry point that `args` name, if any. `args` is the whole command line, the program's name first.
pub fn run_internal(args: &[OsString]) -> Option<ExitCode> {
    let result = match args.get(1)?.to_str()? {
        launch::RUNNER => runner::run(),
        builtin::ENTRY => builtin::run(&args[2..]),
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

/// The same in every release, so that a new agent knows what an older one has left.
fn stable_hash(value: impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(&xxhash_rust::xxh3::Xxh3DefaultBuilder, value)
}

/// A log that cannot be written, as on a full disk, must not end the agent.
fn warn(message: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "scalebox agent: {message}");
}

fn wait_for_events(poll: &mut mio::Poll, events: &mut mio::Events, timeout: Option<Duration>) -> io::Result<()> {
    poll.poll(events, timeout)
        .or_else(|error| if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) })
}
