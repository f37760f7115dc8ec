//! Admitting a peer, and passing each of its messages to the engine or to the part of the server that answers it.

use super::Server;
use crate::peers::Rights;
use scalebox_engine::{CommandId, Input, PeerId, ProviderCommand, Stored, authorize};
use scalebox_model::Role;
use scalebox_protocol::*;

impl Server {
    pub(super) fn on_message(&mut self, id: PeerId, message: ToServer) -> Stored<()> {
        let is_servers_secret = matches!(&message, ToServer::Token(secret) if self.is_servers_secret(secret));
        let Some(peer) = self.peers.get(id) else { return Ok(()) };
        if let Err(why) = peer.rights.check(&message) {
            self.peers.refuse(id, why.into());
            return Ok(());
        }
        let role = peer.rights.role();
        let call = match message {
            ToServer::Token(secret) => {
                match if is_servers_secret { Ok(Rights::Owner) } else { self.rights_of(&secret) } {
                    Ok(rights) => self.peers.get(id).expect("it has just spoken").admit(rights),
                    Err(why) => self.peers.refuse(id, why),
                }
                return Ok(());
            }
            ToServer::Agent(message) => {
                peer.is_agent = true;
                return self.apply(Input::Agent(id, message));
            }
            ToServer::Call(call) | ToServer::CallFor(_, call) => call,
        };
        self.on_call(id, role.expect("an unauthenticated call is refused"), call)
    }

    fn on_call(&mut self, peer: PeerId, role: Role, Call { id, request }: Call) -> Stored<()> {
        if let Err(refusal) = authorize(role, &request) {
            self.peers.send(peer, &FromServer::Answer(id, Err(refusal)));
            return Ok(());
        }
        match request {
            Request::StopServer => {
                self.begin_stop()?;
                self.batch.answers.push((peer, id, Ok(Reply::Done)));
            }
            Request::CreateToken { role } => {
                let answer = self.create_token(role)?.map(|token| Reply::Text(token.to_string()));
                self.batch.answers.push((peer, id, answer));
            }
            Request::CheckToken { secret } => {
                let answer = self.check_web_token(&secret);
                self.peers.send(peer, &FromServer::Answer(id, answer));
            }
            Request::OpenDashboard { port, role } => {
                let answer = self.open_dashboard(port, role);
                self.peers.send(peer, &FromServer::Answer(id, answer));
            }
            Request::Transfer(step) => self.on_transfer(peer, id, step),
            request => self.apply(Input::Call(peer, role, Call { id, request }))?,
        }
        Ok(())
    }

    /// Fingerprints are compared, so that timing tells nothing about a secret.
    pub(super) fn rights_of(&self, secret: &str) -> Result<Rights, String> {
        let shown = fingerprint(secret.as_bytes());
        match self.dashboard_tokens.iter().find(|(_, token)| fingerprint(token.as_bytes()) == shown) {
            Some((role, _)) => Ok(Rights::Token(None, *role)),
            None => self.engine.token(&shown).map(|(token, role)| Rights::Token(Some(token), role)),
        }
    }

    fn create_token(&mut self, role: Role) -> Stored<Result<JoinToken, Refusal>> {
        if let Some(why) = &self.engine.config().server.unwritable {
            return Ok(Err(RefusalKind::Unwritable.because(why)));
        }
        let token = match (&self.identity, role) {
            (Some(identity), _) => JoinToken {
                addresses: self.all_addresses(),
                fingerprint: identity.fingerprint.clone(),
                secret: random_secret(),
            },
            // Tokens of these roles also work for HTTP on loopback, which needs neither an address nor a certificate.
            (None, Role::Admin | Role::ReadOnly) => {
                JoinToken { addresses: Vec::new(), fingerprint: String::new(), secret: random_secret() }
            }
            (None, Role::Agent | Role::Remote) => {
                let advice = "stop it, and run `scalebox server start --listen ADDR:PORT`";
                let why = format!("the server does not listen on the network: {advice}");
                return Ok(Err(RefusalKind::Invalid.because(why)));
            }
        };
        self.apply(Input::AddToken { role, fingerprint: fingerprint(token.secret.as_bytes()) })?;
        Ok(Ok(token))
    }

    /// The agents that a server starts share one token. If that is revoked, later ones get another.
    pub(super) fn start_provider_command(&mut self, command_id: CommandId, command: ProviderCommand) -> Stored<()> {
        let is_good = |token: &JoinToken| self.engine.token(&fingerprint(token.secret.as_bytes())).is_ok();
        let starts_agent = matches!(command, ProviderCommand::StartAgent(_) | ProviderCommand::Submit { .. });
        if starts_agent
            && !self.providers.token.as_ref().is_some_and(is_good)
            && let Ok(token) = self.create_token(Role::Agent)?
        {
            self.providers.token = Some(token);
        }
        self.providers.start(command_id, command);
        Ok(())
    }
}
