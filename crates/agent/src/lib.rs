//! Hosts, slots, processes, containers and local admission.

use scalebox_model::Resources;
use scalebox_protocol::{Home, JoinToken};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::ExitCode;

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
    /// Called when `h0`'s server has gone without a word.
    pub restart_server: Option<RestartServer>,
}

/// Runs the agent until it is told to stop.
pub fn run(options: Options) -> anyhow::Result<()> {
    anyhow::bail!("this build has no agent for {}", options.home.0.display())
}

/// Runs the hidden entry point that `args` name, if any. `args` is the whole command line, the program's name first.
pub fn run_internal(args: &[OsString]) -> Option<ExitCode> {
    (args.get(1)? == "goagent").then_some(ExitCode::FAILURE)
}
