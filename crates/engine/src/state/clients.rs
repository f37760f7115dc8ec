//! Tokens, and what connected clients hold open or wait for.

use super::{Micros, PeerId, SECOND, State, Table};
use scalebox_model::*;
use scalebox_protocol::{RequestId, ResultCursor};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// How long after a server's start a client may take to open its stream again.
pub(super) const INPUT_GRACE: Micros = 10 * SECOND;

/// Questions that a host has yet to answer. A client has at most one for each app, and asks again if it stays
/// unanswered. The tasks of one host are one peer.
pub(crate) type Followers = BTreeMap<(PeerId, AppId), (RequestId, HostId)>;

#[derive(Default)]
pub(crate) struct Watchers {
    pub waiting: Vec<Watcher>,
    pub result_readers: Vec<ResultReader>,
    /// Grows with changes that may matter to any app, such as a lost host.
    pub epoch: u64,
}

pub(crate) struct Watcher {
    pub peer: PeerId,
    pub id: RequestId,
    pub app: AppId,
    pub seen: u64,
    pub not_before: Micros,
}

/// A read of results that waits for a task to end.
pub(crate) struct ResultReader {
    pub peer: PeerId,
    pub id: RequestId,
    pub app: AppId,
    pub cursor: ResultCursor,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Token {
    pub role: Role,
    pub fingerprint: String,
    pub created: WallTime,
    pub revoked: bool,
}

impl State {
    pub fn inputs(&self) -> &BTreeMap<(AppId, InputId), PeerId> {
        &self.catalog.inputs
    }

    pub fn tokens(&self) -> &Table<TokenId, Token> {
        &self.tokens
    }

    pub fn tokens_mut(&mut self) -> &mut Table<TokenId, Token> {
        &mut self.tokens
    }

    pub fn watchers(&self) -> &Watchers {
        &self.watchers
    }

    pub fn watchers_mut(&mut self) -> &mut Watchers {
        &mut self.watchers
    }

    pub fn followers_mut(&mut self) -> &mut Followers {
        &mut self.followers
    }

    pub fn set_input_owner(&mut self, app: AppId, input: InputId, owner: Option<PeerId>) {
        match owner {
            Some(peer) => self.catalog.inputs.insert((app, input), peer),
            None => self.catalog.inputs.remove(&(app, input)),
        };
    }

    pub fn forget_client(&mut self, peer: PeerId) {
        self.watchers.waiting.retain(|watcher| watcher.peer != peer);
        self.watchers.result_readers.retain(|reader| reader.peer != peer);
        self.followers.retain(|(follower, _), _| *follower != peer);
    }

    /// The stream that this client holds open for the app. That of a nested app belongs to no connection.
    pub fn input_of(&self, peer: PeerId, app: AppId) -> Option<InputId> {
        if let Some(nested) = self.apps().get(&app).filter(|_| self.is_nested(app)) {
            return nested.open_inputs.first().copied();
        }
        let mut streams = self.catalog.inputs.range((app, InputId(0))..=(app, InputId(u64::MAX)));
        streams.find(|(_, owner)| **owner == peer).map(|((_, input), _)| *input)
    }

    pub fn add_token(&mut self, role: Role, fingerprint: String) {
        let id = self.next_id(|ids| &mut ids.token);
        self.tokens.insert(id, Token { role, fingerprint, created: self.wall, revoked: false });
    }

    pub fn token(&self, fingerprint: &str) -> Result<(TokenId, Role), String> {
        match self.tokens.iter().find(|(_, token)| token.fingerprint == fingerprint) {
            Some((id, token)) if token.revoked => Err(format!("token {id} has been revoked")),
            Some((id, token)) => Ok((*id, token.role)),
            None => Err("the token is not one of this server's".into()),
        }
    }
}
