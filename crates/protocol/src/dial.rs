//! Finding the server among the addresses of a token.

use crate::{JoinToken, WireError, is_other_server};
use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::mpsc::channel;
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// With one address there is no other to try, so a busy server gets longer.
const LONE_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an address has to itself, before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub type TlsStream = rustls::StreamOwned<rustls::ClientConnection, TcpStream>;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("the server at {0} is not the one that the join token names: its certificate has another fingerprint")]
    OtherServer(String),
    #[error("{0}")]
    Unreachable(String),
}

impl JoinToken {
    /// Gives the first connection whose handshake ends. A standby hangs up and a frozen server stays silent, so that
    /// one is to the leader.
    pub fn dial(&self) -> Result<TlsStream, DialError> {
        let (sender, results) = channel();
        let (mut failures, mut other_server) = (Vec::new(), None);
        let mut judge = |(address, result): (String, Result<TlsStream, WireError>)| {
            let note = |error| match is_other_server(&error) {
                true => other_server = Some(address),
                false => failures.push(format!("{address}: {error}")),
            };
            result.map_err(note).ok()
        };
        for address in self.addresses.clone() {
            let (token, sender) = (self.clone(), sender.clone());
            let shake = move || sender.send((address.clone(), token.shake_hands(&address))).is_ok();
            if std::thread::Builder::new().spawn(shake.clone()).is_err() {
                // With no room for a thread, the addresses take turns.
                shake();
            }
            if let Some(stream) = results.recv_timeout(HEAD_START).ok().and_then(&mut judge) {
                return Ok(stream);
            }
        }
        drop(sender);
        results.into_iter().find_map(judge).ok_or_else(|| match other_server {
            Some(address) => DialError::OtherServer(address),
            None if failures.is_empty() => DialError::Unreachable("any server: the token holds no address".into()),
            None => DialError::Unreachable(failures.join(", ")),
        })
    }

    fn shake_hands(&self, address: &str) -> Result<TlsStream, WireError> {
        let mut connected = Err(io::Error::other("the name has no address"));
        for address in address.to_socket_addrs()? {
            connected = connected.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let (mut stream, mut session) = (connected?, self.client_session().map_err(io::Error::other)?);
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(if self.addresses.len() > 1 {
            CONNECT_TIMEOUT
        } else {
            LONE_HANDSHAKE_TIMEOUT
        }))?;
        while session.is_handshaking() {
            session.complete_io(&mut stream).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => io::Error::other("it gives no answer"),
                io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => io::Error::other("it hangs up"),
                _ => error,
            })?;
        }
        stream.set_read_timeout(None)?;
        Ok(TlsStream::new(session, stream))
    }
}
