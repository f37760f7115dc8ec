//! A non-blocking connection for an event loop, over a Unix socket or TLS.

use crate::WireError;
use crate::frame::{Decoder, Received, encode, preamble};
use mio::net::{TcpStream, UnixStream};
use mio::{Interest, Registry, Token};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, Read, Write};

const KEPT_BUFFER_BYTES: usize = 256 << 10;
const GREETING_BYTES: usize = 8 << 10;

enum Transport {
    Unix(UnixStream),
    Tls(TcpStream, Box<rustls::Connection>),
}

/// Events are edge-triggered: after one, call [`Link::receive`] until it gives None, and [`Link::flush`].
pub struct Link {
    transport: Transport,
    decoder: Decoder,
    unsent: Vec<u8>,
    sent: usize,
    registration: Option<(Token, Interest)>,
}

impl Link {
    pub fn unix(stream: UnixStream) -> Self {
        Self::over(Transport::Unix(stream))
    }

    pub fn tls(stream: TcpStream, session: impl Into<rustls::Connection>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self::over(Transport::Tls(stream, Box::new(session.into()))))
    }

    fn over(transport: Transport) -> Self {
        Self { transport, decoder: Decoder::new(), unsent: preamble(), sent: 0, registration: None }
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        match self.registration.replace((token, Interest::READABLE)) {
            Some(_) => registry.reregister(self.transport.source(), token, Interest::READABLE),
            None => registry.register(self.transport.source(), token, Interest::READABLE),
        }
    }

    /// Whether the other side's TLS greeting offers our protocol, or None while it is incomplete. It reads nothing.
    pub fn offers_scalebox(&self) -> Option<bool> {
        let Transport::Tls(stream, _) = &self.transport else { return Some(true) };
        let mut buffer = [0; GREETING_BYTES];
        let mut greeting = match stream.peek(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            Ok(length @ 1..GREETING_BYTES) => &buffer[..length],
            Ok(GREETING_BYTES) => return Some(false),
            // It has hung up, as the next read finds out.
            _ => return Some(true),
        };
        let mut acceptor = rustls::server::Acceptor::default();
        while acceptor.read_tls(&mut greeting).is_ok_and(|count| count > 0) {}
        let Ok(accepted) = acceptor.accept() else { return Some(false) };
        Some(accepted?.client_hello().alpn().into_iter().flatten().any(|offer| offer == crate::APPLICATION_PROTOCOL))
    }

    /// Gives up a network connection from which nothing has been read.
    pub fn into_stream(self, registry: &Registry) -> Option<TcpStream> {
        let Transport::Tls(mut stream, _) = self.transport else { return None };
        registry.deregister(&mut stream).ok().map(|()| stream)
    }

    pub fn limit_frames(&mut self, bytes: usize) {
        self.decoder.limit = bytes;
    }

    /// Queues a message for the next [`Link::flush`].
    pub fn send(&mut self, message: &impl Serialize) {
        encode(message, &mut self.unsent);
    }

    /// Queues nothing if the message takes more than `limit` bytes.
    pub fn send_within(&mut self, message: &impl Serialize, limit: usize) -> Result<(), WireError> {
        let start = self.unsent.len();
        self.send(message);
        let bytes = self.unsent.len() - start;
        if bytes <= limit {
            return Ok(());
        }
        self.unsent.truncate(start);
        self.unsent.shrink_to(KEPT_BUFFER_BYTES);
        Err(WireError::TooLarge { bytes, limit })
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len() - self.sent
    }

    /// Whether the last [`Link::flush`] left bytes that the socket would not take.
    pub fn awaits_room(&self) -> bool {
        self.registration.is_some_and(|(_, interest)| interest.is_writable())
    }

    /// Writes what the socket takes. It asks for a writable event only while bytes are left, because each such
    /// event wakes the loop.
    pub fn flush(&mut self, registry: &Registry) -> Result<(), WireError> {
        let interest = match self.write_unsent() {
            Ok(()) => Interest::READABLE,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Interest::READABLE | Interest::WRITABLE,
            Err(error) => return Err(error.into()),
        };
        if self.sent > self.unsent.len() / 2 {
            self.unsent.drain(..self.sent);
            self.unsent.shrink_to(KEPT_BUFFER_BYTES);
            self.sent = 0;
        }
        if let Some((token, registered)) = &mut self.registration
            && *registered != interest
        {
            *registered = interest;
            registry.reregister(self.transport.source(), *token, interest)?;
        }
        Ok(())
    }

    fn write_unsent(&mut self) -> io::Result<()> {
        loop {
            let rest = &self.unsent[self.sent..];
            let count = match &mut self.transport {
                Transport::Unix(_) if rest.is_empty() => 0,
                Transport::Unix(stream) => stream.write(rest)?,
                Transport::Tls(stream, session) => {
                    while session.wants_write() {
                        session.write_tls(stream)?;
                    }
                    session.writer().write(rest)?
                }
            };
            if count == 0 {
                return Ok(());
            }
            self.sent += count;
        }
    }

    /// The next message, or None when the socket holds no whole one.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, WireError> {
        loop {
            if let Some(message) = self.decoder.next()? {
                return Ok(Some(message));
            }
            match self.decoder.fill(&mut self.transport) {
                Err(WireError::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                other => other?,
            }
        }
    }

    /// Like [`Link::receive`], but it reads and decodes no more than about `bytes` at a time.
    pub fn receive_up_to<T: DeserializeOwned>(&mut self, bytes: usize) -> Result<Option<Received<T>>, WireError> {
        let most_held = self.decoder.held_bytes() + bytes;
        loop {
            if let Some(received) = self.decoder.next_up_to(bytes)? {
                return Ok(Some(received));
            }
            if self.decoder.held_bytes() > most_held {
                return Ok(Some(Received::Part));
            }
            match self.decoder.fill(&mut self.transport) {
                Err(WireError::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                other => other?,
            }
        }
    }
}

impl Transport {
    fn source(&mut self) -> &mut dyn mio::event::Source {
        match self {
            Self::Unix(stream) => stream,
            Self::Tls(stream, _) => stream,
        }
    }
}

impl Read for Transport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (stream, session) = match self {
            Self::Unix(stream) => return stream.read(buffer),
            Self::Tls(stream, session) => (stream, session),
        };
        loop {
            match session.reader().read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // Frames carry their own length, so a missing close_notify hides nothing.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(0),
                other => return other,
            }
            session.read_tls(stream)?;
            session.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_past_its_limit_is_not_sent_and_spoils_no_other() {
        let (near, far) = UnixStream::pair().unwrap();
        let (mut near, mut far) = (Link::unix(near), Link::unix(far));
        near.send(&"before");
        assert!(matches!(near.send_within(&"x".repeat(100), 100), Err(WireError::TooLarge { limit: 100, .. })));
        near.send_within(&"after", 100).unwrap();
        near.flush(mio::Poll::new().unwrap().registry()).unwrap();
        assert_eq!(std::iter::from_fn(|| far.receive::<String>().unwrap()).collect::<Vec<_>>(), ["before", "after"]);
    }
}
