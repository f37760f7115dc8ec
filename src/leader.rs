//! Reaching the server that leads, from the home of any of the servers on one database.

use crate::other_release::OtherRelease;
use crate::output;
use anyhow::{Result, anyhow, bail};
use scalebox_protocol::*;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// After this long without an answer, a command looks whether another server leads.
pub const SILENCE: Duration = Duration::from_secs(2);
const LOCAL_ANSWER_TIME: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(100);
const QUIET_TIME: Duration = Duration::from_secs(3);

pub enum Stream {
    Unix(UnixStream),
    Tls(Box<TlsStream>),
}

impl Stream {
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        match self {
            Self::Unix(stream) => stream.set_read_timeout(timeout),
            Self::Tls(stream) => stream.sock.set_read_timeout(timeout),
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(stream) => stream.as_fd(),
            Self::Tls(stream) => stream.sock.as_fd(),
        }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Unix(stream) => stream.read(buffer),
            Self::Tls(stream) => stream.read(buffer),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Unix(stream) => stream.write(bytes),
            Self::Tls(stream) => stream.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Tells one server from another.
#[derive(Clone)]
pub struct Leader {
    home: Home,
    process: (u32, String),
}

impl Leader {
    /// Gives None when the home's servers no longer share a database.
    pub fn wait_for(home: &Home, timeout: Duration) -> Result<Option<(Channel<Stream>, Self)>> {
        let (started, mut has_noted) = (Instant::now(), false);
        while let Some(token) = home.leader_token() {
            match Self::find(home, &token) {
                Ok(found) => return Ok(Some(found)),
                Err(why) if why.is::<OtherRelease>() => return Err(why),
                Err(why) if started.elapsed() >= timeout => bail!("cannot reach the leading server: {why}"),
                Err(why) if started.elapsed() > QUIET_TIME && !std::mem::replace(&mut has_noted, true) => {
                    output::note(format_args!("waiting {} s for a server to lead: {why}", timeout.as_secs()));
                }
                Err(_) => std::thread::sleep(PAUSE),
            }
        }
        Ok(None)
    }

    pub fn is_replaced(&self) -> bool {
        let found = self.home.leader_token().and_then(|token| Self::find(&self.home, &token).ok());
        found.is_some_and(|(_, leader)| leader.process != self.process)
    }

    fn find(home: &Home, token: &JoinToken) -> Result<(Channel<Stream>, Self)> {
        let absent = |_| {
            let store = home.last_store().unwrap_or("URL".into());
            anyhow!("none runs here (`scalebox server start --store {store}` starts one)")
        };
        let local = connect_unix(&home.server_socket()).map_err(absent);
        let local = local.and_then(|stream| Self::ask(home, Channel::new(Stream::Unix(stream)), LOCAL_ANSWER_TIME));
        local.or_else(|here| {
            if here.is::<OtherRelease>() {
                return Err(here);
            }
            if token.addresses.is_empty() || token.fingerprint.is_empty() {
                bail!("{here}; a leader elsewhere can be reached only if it has --listen");
            }
            let stream = token.dial().map_err(|error| anyhow!("{here}; {error}"))?;
            let mut channel = Channel::new(Stream::Tls(Box::new(stream)));
            channel.send(&ToServer::Token(token.secret.clone()))?;
            Self::ask(home, channel, SILENCE)
        })
    }

    fn ask(home: &Home, mut channel: Channel<Stream>, time: Duration) -> Result<(Channel<Stream>, Self)> {
        let mut exchange = || {
            channel.stream().set_read_timeout(Some(time))?;
            channel.send(&ToServer::Call(Call::new(ask::Status)))?;
            channel.receive()
        };
        match exchange() {
            Ok(FromServer::Answer(_, Ok(reply))) => {
                let status = StatusView::from_reply(reply)?;
                Ok((channel, Self { home: home.clone(), process: (status.server.pid, status.server.home) }))
            }
            Ok(FromServer::Answer(_, Err(Refusal { message: why, .. })) | FromServer::Refused(why)) => bail!(why),
            Err(WireError::Version { theirs }) => Err(OtherRelease(theirs).into()),
            _ => bail!("the server gives no answer"),
        }
    }
}
