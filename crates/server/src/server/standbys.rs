//! What a leader does about the standbys on its database: following the election, and telling agents their addresses.

use super::Server;
use crate::election;
use scalebox_engine::{PeerId, Stored};
use scalebox_protocol::{FromServer, ToAgent, fingerprint};

impl Server {
    /// An error says why this server no longer leads.
    pub(super) fn follow_election(&mut self) -> Stored<()> {
        let Some(term) = &mut self.term else { return Ok(()) };
        if term.catch_up()? {
            election::publish(&self.home, &term.observed);
            self.peers.matching(|peer| peer.is_agent).into_iter().for_each(|agent| self.send_server_addresses(agent));
        }
        Ok(())
    }

    /// This server's addresses, and then the others'.
    pub(super) fn all_addresses(&self) -> Vec<String> {
        let own = self.identity.as_ref().map_or(&[][..], |identity| &identity.addresses);
        let mut addresses = Vec::new();
        for address in own.iter().chain(self.term.iter().flat_map(|term| &term.observed.addresses)) {
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        addresses
    }

    pub(super) fn send_server_addresses(&mut self, agent: PeerId) {
        let addresses = self.all_addresses();
        if self.identity.as_ref().is_some_and(|identity| identity.addresses != addresses) {
            self.peers.send(agent, &FromServer::Agent(ToAgent::Servers(addresses)));
        }
    }

    /// Whether this is the secret that the database's servers write to their homes. Hashes are compared, so that timing
    /// tells nothing.
    pub(super) fn is_servers_secret(&self, secret: &str) -> bool {
        let hash = |secret: &str| fingerprint(secret.as_bytes());
        self.term.as_ref().is_some_and(|term| hash(&term.observed.secret) == hash(secret))
    }
}
