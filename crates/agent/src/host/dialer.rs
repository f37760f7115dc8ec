//! Reaching the server, and reaching it again.

use super::jobs::{JobResult, Jobs};
use crate::options::{Options, RestartServer};
use anyhow::bail;
use scalebox_protocol::{DialError, Home, JoinToken, Link, TlsStream, ToServer, connect_unix, replace_file};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_LOCAL_PAUSE: Duration = Duration::from_millis(50);
const RESTART_PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(30));

pub struct Dialer {
    home: Home,
    join: Option<JoinToken>,
    /// Whether a server has ever welcomed this agent.
    has_joined: bool,
    restart_server: Option<RestartServer>,
    jobs: Jobs,
    /// None while connected, or while a dial is under way.
    next_dial: Option<Instant>,
    /// None while a restart is under way.
    next_restart: Option<Instant>,
    pub away_since: Instant,
    has_complained: bool,
    /// Whether the server has named others that may take its place.
    pub has_standbys: bool,
}

impl Dialer {
    pub fn new(options: &Options, jobs: Jobs) -> Self {
        let now = Instant::now();
        let mut dialer = Self {
            home: options.home.clone(),
            join: options.join.clone(),
            has_joined: false,
            restart_server: options.restart_server,
            jobs,
            next_dial: Some(now),
            next_restart: Some(now),
            away_since: now,
            has_complained: false,
            has_standbys: false,
        };
        dialer.load_servers();
        dialer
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

    /// Call it at the deadline. A remote server is dialled on a thread, whose result goes to [`Dialer::dialled`].
    pub fn dial(&mut self) -> Option<Link> {
        self.next_dial = None;
        let local = self.is_local().then(|| self.dial_home()).flatten();
        if local.is_some() {
            return local;
        }
        // `h0`'s agent dials the other servers only to learn whether one of them has taken over.
        match self.join.clone().or_else(|| self.home.leader_token()) {
            Some(token) => self.jobs.start(move || JobResult::Dialled(token.dial().map(Box::new))),
            None => {
                self.restart_server_if_due();
                self.try_again();
            }
        }
        None
    }

    fn dial_home(&self) -> Option<Link> {
        let stream = connect_unix(&self.home.server_socket()).ok()?;
        stream.set_nonblocking(true).ok()?;
        Some(Link::unix(mio::net::UnixStream::from_std(stream)))
    }

    /// Gives the link and this end's address.
    pub fn dialled(&mut self, result: Result<Box<TlsStream>, DialError>) -> anyhow::Result<Option<(Link, IpAddr)>> {
        match (result, &self.join) {
            (Ok(stream), Some(token)) => {
                let own_address = stream.sock.local_addr()?.ip();
                stream.sock.set_nonblocking(true)?;
                let mut link = Link::tls(mio::net::TcpStream::from_std(stream.sock), stream.conn)?;
                link.send(&ToServer::Token(token.secret.clone()));
                return Ok(Some((link, own_address)));
            }
            (Ok(_), None) if self.dial_home().is_none() => {
                bail!("another server has taken over, and its machine is h0 now")
            }
            // Some of several addresses, such as loopback, may lead elsewhere from here while the server is away.
            (Err(error @ DialError::OtherServer(_)), Some(token)) if !self.has_joined || token.addresses.len() == 1 => {
                bail!(error)
            }
            (Err(error), Some(_)) => self.complain(format_args!("cannot reach the server: {error}")),
            (_, None) => {}
        }
        self.try_again();
        Ok(None)
    }

    /// The addresses are kept in the home, so that the next agent there finds the leader when the token's servers have
    /// gone.
    pub fn learn_servers(&mut self, addresses: Vec<String>) {
        let Some(token) = &self.join else { return };
        let known = JoinToken { addresses, fingerprint: token.fingerprint.clone(), secret: String::new() };
        if let Err(error) = replace_file(&self.servers_file(), &known.to_string()) {
            crate::log::warn(format_args!("cannot keep the servers' addresses: {error}"));
        }
        self.add_servers(known.addresses);
    }

    fn load_servers(&mut self) {
        let known = std::fs::read_to_string(self.servers_file()).ok().and_then(|text| text.parse::<JoinToken>().ok());
        let is_ours = |known: &JoinToken| self.join.as_ref().is_some_and(|own| own.fingerprint == known.fingerprint);
        if let Some(known) = known.filter(is_ours) {
            self.add_servers(known.addresses);
        }
    }

    fn servers_file(&self) -> PathBuf {
        self.home.0.join("agent/servers")
    }

    /// The token's own addresses stay first, since they may be the only ones that work from here.
    fn add_servers(&mut self, mut addresses: Vec<String>) {
        if let Some(token) = &mut self.join {
            addresses.retain(|address| !token.addresses.contains(address));
            token.addresses.extend(addresses);
            self.has_standbys = true;
        }
    }

    pub fn welcomed(&mut self) {
        (self.has_joined, self.has_complained) = (true, false);
        self.next_restart = self.next_restart.map(|_| Instant::now());
    }

    /// The pause grows with the time that the server has been away.
    pub fn try_again(&mut self) {
        let longest = if self.is_local() { LONGEST_LOCAL_PAUSE } else { LONGEST_PAUSE };
        self.next_dial = Some(Instant::now() + (self.away_since.elapsed() / 4).clamp(SHORTEST_PAUSE, longest));
    }

    /// Logs only the first problem each time that the server is away.
    pub fn complain(&mut self, problem: std::fmt::Arguments) {
        if !std::mem::replace(&mut self.has_complained, true) {
            crate::log::warn(format_args!("{problem}; trying again"));
        }
    }

    fn restart_server_if_due(&mut self) {
        if let Some(restart) = self.restart_server
            && self.next_restart.take_if(|time| *time <= Instant::now()).is_some()
        {
            let home = self.home.clone();
            self.jobs.start(move || JobResult::ServerRestarted(restart(&home)));
        }
    }

    pub fn restarted(&mut self, result: anyhow::Result<()>) {
        if let Err(error) = result {
            crate::log::warn(format_args!("cannot restart the server: {error:#}"));
        }
        self.next_restart = Some(Instant::now() + self.away_since.elapsed().clamp(RESTART_PAUSES.0, RESTART_PAUSES.1));
    }
}
