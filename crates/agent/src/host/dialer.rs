//! Reaching the server, and reaching it again.

use super::jobs::{Done, Jobs};
use crate::{Options, RestartServer};
use anyhow::bail;
use scalebox_protocol::{Home, JoinToken, Link, ToServer, connect_unix};
use std::io;
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_LOCAL_PAUSE: Duration = Duration::from_millis(50);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const RESTART_PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(30));

pub struct Dialer {
    home: Home,
    join: Option<JoinToken>,
    restart_server: Option<RestartServer>,
    jobs: Jobs,
    /// None while connected, or while a dial is under way.
    next_dial: Option<Instant>,
    /// None while a restart is under way.
    next_restart: Option<Instant>,
    pub away_since: Instant,
    has_complained: bool,
    /// The position in the token of the address in use.
    address: usize,
    /// The last address at which some other server answered. Only those after it are left to try.
    impostor: Option<usize>,
}

impl Dialer {
    pub fn new(options: &Options, jobs: Jobs) -> Self {
        let now = Instant::now();
        Self {
            home: options.home.clone(),
            join: options.join.clone(),
            restart_server: options.restart_server,
            jobs,
            next_dial: Some(now),
            next_restart: Some(now),
            away_since: now,
            has_complained: false,
            address: 0,
            impostor: None,
        }
    }

    pub fn is_local(&self) -> bool {
        self.join.is_none()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_dial
    }

    pub fn never_restart_server(&mut self) {
        self.restart_server = None;
    }

    /// Call it at the deadline. A remote server's answer comes later, for [`Dialer::dialled`].
    pub fn dial(&mut self) -> Option<Link> {
        self.next_dial = None;
        if let Some(token) = &self.join {
            let (addresses, first) = (token.addresses.clone(), self.impostor.map_or(0, |position| position + 1));
            self.jobs.start(move || Done::Dialled(connect(&addresses, first)));
            return None;
        }
        let stream = connect_unix(&self.home.server_socket());
        let stream = stream.and_then(|stream| stream.set_nonblocking(true).map(|()| stream));
        if stream.is_err() {
            self.restart_server_if_due();
            self.try_again();
        }
        stream.ok().map(|stream| Link::unix(mio::net::UnixStream::from_std(stream)))
    }

    /// Gives the link and this end's address.
    pub fn dialled(&mut self, result: io::Result<(TcpStream, usize)>) -> anyhow::Result<Option<(Link, IpAddr)>> {
        let token = self.join.as_ref().expect("only an agent that joins dials over TCP");
        match (result, self.impostor) {
            (Ok((stream, position)), _) => {
                self.address = position;
                let own_address = stream.local_addr()?.ip();
                stream.set_nonblocking(true)?;
                let mut link = Link::tls(mio::net::TcpStream::from_std(stream), token.client_session()?)?;
                link.send(&ToServer::Token(token.secret.clone()));
                Ok(Some((link, own_address)))
            }
            (Err(_), Some(position)) => bail!(
                "the server at {} is not the one that the join token names: its certificate has another fingerprint",
                token.addresses[position]
            ),
            (Err(error), None) => {
                self.complain(format_args!("cannot reach the server: {error}"));
                self.try_again();
                Ok(None)
            }
        }
    }

    pub fn met_other_server(&mut self) {
        self.impostor = Some(self.address);
    }

    pub fn welcomed(&mut self) {
        (self.has_complained, self.impostor) = (false, None);
        self.next_restart = self.next_restart.map(|_| Instant::now());
    }

    /// The pause grows with the time that the server has been away.
    pub fn try_again(&mut self) {
        let longest = if self.is_local() { LONGEST_LOCAL_PAUSE } else { LONGEST_PAUSE };
        self.next_dial = Some(Instant::now() + (self.away_since.elapsed() / 4).clamp(SHORTEST_PAUSE, longest));
    }

    /// Once for each time that the server is away.
    pub fn complain(&mut self, problem: std::fmt::Arguments) {
        if !std::mem::replace(&mut self.has_complained, true) {
            crate::warn(format_args!("{problem}; trying again"));
        }
    }

    fn restart_server_if_due(&mut self) {
        if let Some(restart) = self.restart_server
            && self.next_restart.take_if(|time| *time <= Instant::now()).is_some()
        {
            let home = self.home.clone();
            self.jobs.start(move || Done::ServerRestarted(restart(&home)));
        }
    }

    pub fn restarted(&mut self, result: anyhow::Result<()>) {
        if let Err(error) = result {
            crate::warn(format_args!("cannot restart the server: {error:#}"));
        }
        self.next_restart = Some(Instant::now() + self.away_since.elapsed().clamp(RESTART_PAUSES.0, RESTART_PAUSES.1));
    }
}

fn connect(addresses: &[String], first: usize) -> io::Result<(TcpStream, usize)> {
    let mut failures = Vec::new();
    for (position, address) in addresses.iter().enumerate().skip(first) {
        let tries =
            address.to_socket_addrs().map(|found| found.map(|to| TcpStream::connect_timeout(&to, CONNECT_TIMEOUT)));
        let mut last = io::Error::other("the name has no address");
        for result in tries.map_err(|error| last = error).into_iter().flatten() {
            match result {
                Ok(stream) => return Ok((stream, position)),
                Err(error) => last = error,
            }
        }
        failures.push(format!("{address}: {last}"));
    }
    Err(io::Error::other(failures.join(", ")))
}
