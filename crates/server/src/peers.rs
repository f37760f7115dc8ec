//! The open connections, and what each may do.

use crate::large_messages::{Decoded, LARGE_BYTES, LargeMessages};
use mio::{Registry, Token};
use scalebox_engine::PeerId;
use scalebox_model::{HEAD_HOST, Role, TokenId, limits};
use scalebox_protocol::{FromAgent, FromServer, Link, Received, RefusalKind, ToServer, WireError};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// Until a peer has shown a token, it gets little time and memory.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(10);
const UNAUTHENTICATED_FRAME_BYTES: usize = 4 << 10;
const MOST_UNAUTHENTICATED: usize = 2_048;
/// A client that does not read its answers is not read either.
const MOST_UNSENT_BYTES: usize = 8 << 20;
const MOST_OPEN_CALLS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rights {
    /// The peer came through the Unix socket, which only the home's owner can reach.
    Owner,
    Unauthenticated,
    /// A dashboard's token has no id.
    Token(Option<TokenId>, Role),
}

impl Rights {
    /// Checks only the kind of message. The engine's `authorize` decides which requests a role may make.
    pub fn check(self, message: &ToServer) -> Result<(), &'static str> {
        match (self, message) {
            (Self::Owner, _) | (Self::Unauthenticated, ToServer::Token(_)) => Ok(()),
            (Self::Unauthenticated, _) => Err("a token must come first"),
            (_, ToServer::Agent(FromAgent::Hello(hello))) if hello.name == HEAD_HOST => {
                Err("h0 is the name of the server's own host; give this agent another --name")
            }
            (Self::Token(_, Role::Admin | Role::Agent), ToServer::Agent(_)) | (_, ToServer::Call(_)) => Ok(()),
            _ => Err("the token's role does not allow this"),
        }
    }

    /// None for an unauthenticated peer, whose calls [`Self::check`] refuses.
    pub fn role(self) -> Option<Role> {
        match self {
            Self::Owner => Some(Role::Admin),
            Self::Unauthenticated => None,
            Self::Token(_, role) => Some(role),
        }
    }
}

pub(crate) struct Peer {
    pub link: Link,
    pub rights: Rights,
    pub is_agent: bool,
    /// A backup on its way in or out.
    pub transfer: Option<std::sync::Arc<tempfile::NamedTempFile>>,
    open_calls: usize,
    /// While a large message is being decoded, nothing that follows it is read.
    is_decoding: bool,
    decoded: Option<Decoded>,
    /// The peer's first bytes have not yet shown whether it speaks our protocol or HTTP.
    may_be_http: bool,
}

impl Peer {
    pub fn admit(&mut self, rights: Rights) {
        self.rights = rights;
        let is_narrow = matches!(rights, Rights::Token(_, Role::ReadOnly | Role::Remote));
        self.link.limit_frames(if is_narrow { limits::NARROW_FRAME_BYTES } else { limits::FRAME_BYTES });
    }

    fn is_backed_up(&self) -> bool {
        !self.is_agent && (self.link.unsent_bytes() > MOST_UNSENT_BYTES || self.open_calls >= MOST_OPEN_CALLS)
    }
}

pub(crate) struct Peers {
    registry: Registry,
    /// A standby has none, since it holds nobody up.
    pub large_messages: Option<LargeMessages>,
    open: BTreeMap<PeerId, Peer>,
    last_id: u64,
    unauthenticated: VecDeque<(Instant, PeerId)>,
    /// Peers whose sockets may hold unread bytes.
    pub readable: BTreeSet<PeerId>,
    unflushed: BTreeSet<PeerId>,
    /// Peers that have closed, and of which the engine has not been told yet.
    pub gone: Vec<PeerId>,
    /// Connections that turned out to speak HTTP, and wait to be handed to the web crate.
    pub http_streams: Vec<mio::net::TcpStream>,
}

impl Peers {
    /// Tokens up to `reserved` belong to the caller.
    pub fn new(registry: Registry, reserved: Token, large_messages: Option<LargeMessages>) -> Self {
        let (open, unauthenticated, readable, unflushed, gone, http_streams) = Default::default();
        Self {
            registry,
            large_messages,
            open,
            last_id: reserved.0 as u64,
            unauthenticated,
            readable,
            unflushed,
            gone,
            http_streams,
        }
    }

    pub fn add(&mut self, mut link: Link, rights: Rights) -> std::io::Result<()> {
        self.last_id += 1;
        let id = PeerId(self.last_id);
        link.register(&self.registry, Token(id.0 as usize))?;
        if rights == Rights::Unauthenticated {
            link.limit_frames(UNAUTHENTICATED_FRAME_BYTES);
            self.unauthenticated.push_back((Instant::now() + TOKEN_TIMEOUT, id));
        }
        self.open.insert(
            id,
            Peer {
                link,
                rights,
                is_agent: false,
                transfer: None,
                open_calls: 0,
                is_decoding: false,
                decoded: None,
                may_be_http: rights == Rights::Unauthenticated,
            },
        );
        self.readable.insert(id);
        Ok(())
    }

    pub fn get(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.open.get_mut(&id)
    }

    pub fn is_agent(&self, id: PeerId) -> bool {
        self.open.get(&id).is_some_and(|peer| peer.is_agent)
    }

    pub fn matching(&self, select: impl Fn(&Peer) -> bool) -> Vec<PeerId> {
        self.open.iter().filter(|(_, peer)| select(peer)).map(|(id, _)| *id).collect()
    }

    /// Leaves the connections for the kernel to close at exit, so that a client sees its connection end only when the
    /// server has gone.
    pub fn leave_open(&mut self) {
        std::mem::forget(std::mem::take(&mut self.open));
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn on_event(&mut self, token: Token) {
        let id = PeerId(token.0 as u64);
        self.readable.insert(id);
        if self.open.get(&id).is_some_and(|peer| peer.link.awaits_room()) {
            self.unflushed.insert(id);
        }
    }

    /// Moves a peer that speaks HTTP to `http_streams`. Says whether the peer is known to speak our protocol.
    fn detect_protocol(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.open.get_mut(&id).filter(|peer| peer.may_be_http) else { return true };
        let is_ours = peer.link.offers_scalebox();
        if is_ours == Some(true) {
            peer.may_be_http = false;
            return true;
        }
        self.readable.remove(&id);
        if is_ours == Some(false) {
            self.http_streams.extend(self.open.remove(&id).and_then(|peer| peer.link.into_stream(&self.registry)));
        }
        false
    }

    /// Makes the peers readable whose large messages have been decoded.
    pub fn collect_decoded(&mut self) {
        while let Some((id, decoded)) = self.large_messages.as_mut().and_then(LargeMessages::next_decoded) {
            if let Some(peer) = self.open.get_mut(&id) {
                (peer.is_decoding, peer.decoded) = (false, Some(decoded));
                self.readable.insert(id);
            }
        }
    }

    pub fn receive(&mut self, id: PeerId) -> Option<ToServer> {
        if !self.detect_protocol(id) {
            return None;
        }
        let peer = self.open.get_mut(&id).filter(|peer| !peer.is_backed_up() && !peer.is_decoding);
        let Some(peer) = peer else {
            self.readable.remove(&id);
            return None;
        };
        // Reading a TLS handshake leaves bytes to send that no message caused.
        if peer.rights == Rights::Unauthenticated {
            self.unflushed.insert(id);
        }
        let received = match peer.decoded.take() {
            Some(decoded) => decoded.map(|message| Some(Received::Message(message))),
            None => peer.link.receive_up_to(LARGE_BYTES),
        };
        match received {
            Ok(Some(Received::Message(message))) => {
                peer.open_calls += usize::from(matches!(message, ToServer::Call(_)));
                return Some(message);
            }
            Ok(Some(Received::Large(frame))) => match &self.large_messages {
                Some(large_messages) => {
                    peer.is_decoding = true;
                    large_messages.decode(id, frame);
                }
                None => peer.decoded = Some(frame.decode()),
            },
            Ok(Some(Received::Part)) => {}
            Ok(None) => drop(self.readable.remove(&id)),
            Err(WireError::Closed | WireError::Io(_)) => self.close(id),
            Err(error) => self.refuse(id, error.to_string()),
        }
        None
    }

    pub fn send(&mut self, id: PeerId, message: &FromServer) {
        let Some(peer) = self.open.get_mut(&id) else { return };
        if peer.is_backed_up() {
            self.readable.insert(id);
        }
        if let FromServer::Answer(request, _) = message {
            peer.open_calls = peer.open_calls.saturating_sub(1);
            // An answer too long for a frame becomes a refusal, or an agent would dial again and ask again for ever.
            if let Err(error) = peer.link.send_within(message, limits::FRAME_BYTES) {
                let refusal = RefusalKind::Invalid.because(format!("the answer cannot be sent: {error}"));
                peer.link.send(&FromServer::Answer(*request, Err(refusal)));
            }
        } else {
            peer.link.send(message);
        }
        self.unflushed.insert(id);
    }

    pub fn flush(&mut self) {
        for id in std::mem::take(&mut self.unflushed) {
            let Some(peer) = self.open.get_mut(&id) else { continue };
            if peer.is_backed_up() {
                self.readable.insert(id);
            }
            // A peer that has hung up may have sent messages first, so it is read once more, and that read closes it.
            if peer.link.flush(&self.registry).is_err() && !self.readable.insert(id) && peer.is_backed_up() {
                self.close(id);
            }
        }
    }

    pub fn refuse(&mut self, id: PeerId, why: String) {
        crate::log(format!("refused a connection: {why}"));
        self.send(id, &FromServer::Refused(why));
        self.close(id);
    }

    pub fn close(&mut self, id: PeerId) {
        self.readable.remove(&id);
        if let Some(mut peer) = self.open.remove(&id) {
            let _it_may_have_hung_up = peer.link.flush(&self.registry);
            self.gone.push(id);
        }
    }

    /// Refuses peers that have shown no token in time, or the oldest of them when there are too many. Gives the next
    /// deadline.
    pub fn expire_unauthenticated(&mut self, now: Instant) -> Option<Instant> {
        while let Some((deadline, id)) = self.unauthenticated.front().copied() {
            if self.open.get(&id).is_some_and(|peer| peer.rights == Rights::Unauthenticated) {
                if deadline > now && self.unauthenticated.len() <= MOST_UNAUTHENTICATED {
                    return Some(deadline);
                }
                self.refuse(id, format!("no token came within {} s", TOKEN_TIMEOUT.as_secs()));
            }
            self.unauthenticated.pop_front();
        }
        None
    }
}
