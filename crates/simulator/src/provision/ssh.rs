//! Model log-ins, which start and remove the agents of declared hosts.

use crate::agent::Agent;
use crate::checks::Checked;
use crate::world::World;
use std::collections::BTreeSet;

const REFUSAL: &str = "Permission denied (publickey)";

#[derive(Default)]
pub struct Ssh {
    /// The agents' directories that the server must remove, by host and name.
    pub directories: BTreeSet<(String, String)>,
    /// Those from before a restore, which the server may no longer know.
    forgotten: BTreeSet<(String, String)>,
}

impl Ssh {
    pub fn forget_directories(&mut self) {
        self.forgotten.append(&mut self.directories);
    }
}

impl World {
    fn agent_named(&self, host: &str) -> usize {
        self.agents.iter().position(|agent| agent.name == host).expect("the server logs in to declared hosts only")
    }

    /// Gives the end of the agent's log. An agent that runs is left alone.
    pub(super) fn start_agent(
        &mut self,
        host: &str,
        directory: String,
        is_of_replaced_state: bool,
    ) -> Checked<Result<String, String>> {
        if self.provider.has_trouble(&mut self.net, 8, "a log-in is refused") {
            return Ok(Err(REFUSAL.into()));
        }
        let Ssh { directories, forgotten } = &mut self.provider.ssh;
        if is_of_replaced_state { forgotten } else { directories }.insert((host.into(), directory));
        if self.provider.has_trouble(&mut self.net, 12, "an agent dies at its start") {
            return Ok(Ok("Killed".into()));
        }
        self.net.count("an agent is started over SSH");
        self.with_agent(self.agent_named(host), Agent::boot);
        Ok(Ok(String::new()))
    }

    pub(super) fn remove_agent(&mut self, host: &str, directory: &str) -> Checked<Result<(), String>> {
        if self.provider.has_trouble(&mut self.net, 8, "a log-in is refused") {
            return Ok(Err(REFUSAL.into()));
        }
        let (ssh, key) = (&mut self.provider.ssh, (host.into(), directory.into()));
        if ssh.directories.remove(&key) | ssh.forgotten.remove(&key) {
            let number = self.agent_named(host);
            self.net.count("an agent is removed over SSH");
            self.dismiss_agent(number)?;
            self.agents[number].replace(&mut self.net);
        }
        Ok(Ok(()))
    }
}
