//! How an agent is asked to run.

use scalebox_model::Resources;
use scalebox_protocol::{Home, JoinToken};
use std::collections::BTreeMap;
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
    /// The agent ends its tasks and exits within this time.
    pub time_limit: Option<Duration>,
    /// Set for an agent that a program has started: it exits once it has no work and the server has been away for long.
    pub leaves_when_forgotten: bool,
    /// Called when `h0`'s server has gone without stopping its agent.
    pub restart_server: Option<RestartServer>,
}
