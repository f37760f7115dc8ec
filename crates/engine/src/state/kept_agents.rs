//! Declared hosts whose agents the server keeps up over SSH.

use super::{CommandId, HostKey, Micros, SshLogin, State, Table};
use scalebox_model::*;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct KeptAgent {
    pub login: SshLogin,
    pub is_ending: bool,
    pub was_reached: bool,
    /// A log-in to start the agent has had no result. After a restart, none will come.
    #[serde(default)]
    pub is_starting: bool,
    pub problem: Option<String>,
}

impl KeptAgent {
    pub fn may_have_directory(&self) -> bool {
        self.was_reached || self.is_starting
    }
}

#[derive(Default)]
pub(crate) struct KeptAgentLive {
    pub command: Option<(CommandId, LoginStep)>,
    /// When to log in next. None while the agent is up.
    pub due: Option<Micros>,
    pub up_since: Option<Micros>,
    /// It was started, and has not joined since.
    pub is_awaited: bool,
    pub failures: u32,
    pub quick_deaths: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LoginStep {
    Start,
    Remove,
}

impl State {
    pub fn kept_agents(&self) -> &Table<HostKey, KeptAgent, KeptAgentLive> {
        &self.kept_agents
    }

    pub fn kept_agents_mut(&mut self) -> &mut Table<HostKey, KeptAgent, KeptAgentLive> {
        &mut self.kept_agents
    }

    pub fn host_that_is_up(&self, (cluster, name): &HostKey) -> Option<HostId> {
        self.host_named(cluster, name).filter(|host| self.host_status(*host) == HostStatus::Up)
    }
}
