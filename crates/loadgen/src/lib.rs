//! Many agents in one thread. Each has its own TLS connection and speaks the real protocol, but starts no process:
//! a slot is up at once, and a task succeeds at once.

use anyhow::{Context, Result, bail};
use mio::{Events, Poll, Token};
use scalebox_model::{Outcome, Resources};
use scalebox_protocol::*;
use std::time::{Duration, Instant};

/// A server admits only so many peers that have not shown a token yet.
const JOINING_AT_ONCE: usize = 32;

pub struct Hosts {
    pub count: usize,
    /// Their names are this and a number from 0.
    pub prefix: String,
    pub cluster: String,
    pub resources: Resources,
}

/// What the agents have been asked to do so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub joined: usize,
    pub slots: u64,
    pub tasks: u64,
}

pub struct Swarm {
    token: JoinToken,
    hosts: Hosts,
    poll: Poll,
    events: Events,
    links: Vec<Link>,
    /// The interval and the next time.
    heartbeat: Option<(Duration, Instant)>,
    pub tally: Tally,
}

impl Swarm {
    /// Returns once the server has welcomed every host.
    pub fn join(token: JoinToken, hosts: Hosts) -> Result<Self> {
        let (poll, events) = (Poll::new()?, Events::with_capacity(1024));
        let mut swarm =
            Self { token, hosts, poll, events, links: Vec::new(), heartbeat: None, tally: Tally::default() };
        while swarm.tally.joined < swarm.hosts.count {
            while swarm.links.len() < swarm.hosts.count.min(swarm.tally.joined + JOINING_AT_ONCE) {
                swarm.dial()?;
            }
            swarm.turn()?;
        }
        Ok(swarm)
    }

    fn dial(&mut self) -> Result<()> {
        let address = self.token.addresses.first().context("the token names no address")?;
        let stream = std::net::TcpStream::connect(address).with_context(|| format!("cannot reach {address}"))?;
        stream.set_nonblocking(true)?;
        let hello = Hello {
            name: format!("{}{}", self.hosts.prefix, self.links.len()),
            cluster: self.hosts.cluster.clone(),
            address: stream.local_addr()?.ip().to_string(),
            pid: std::process::id(),
            machine: u64::from_le_bytes(random_bytes()),
            boot: u64::from_le_bytes(random_bytes()),
            resources: self.hosts.resources.clone(),
            ..Hello::default()
        };
        let mut link = Link::tls(mio::net::TcpStream::from_std(stream), self.token.client_session()?)?;
        link.register(self.poll.registry(), Token(self.links.len()))?;
        link.send(&ToServer::Token(self.token.secret.clone()));
        link.send(&ToServer::Agent(FromAgent::Hello(Box::new(hello))));
        link.flush(self.poll.registry())?;
        self.links.push(link);
        Ok(())
    }

    /// Waits for the server or the next heartbeat, and answers all that has come. A broken connection is an error.
    pub fn turn(&mut self) -> Result<()> {
        let timeout = self.heartbeat.map(|(_, next)| next.saturating_duration_since(Instant::now()));
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => return Ok(()),
            other => other?,
        }
        for host in self.events.iter().map(|event| event.token().0).collect::<Vec<_>>() {
            while let Some(message) = self.links[host].receive()? {
                match message {
                    FromServer::Agent(message) => self.obey(host, message),
                    other => bail!("the server answered {other:?}"),
                }
            }
            self.links[host].flush(self.poll.registry())?;
        }
        if let Some((interval, next)) = self.heartbeat.as_mut().filter(|(_, next)| *next <= Instant::now()) {
            *next = Instant::now() + *interval;
            for link in &mut self.links {
                link.send(&ToServer::Agent(FromAgent::Heartbeat));
                link.flush(self.poll.registry())?;
            }
        }
        Ok(())
    }

    fn obey(&mut self, host: usize, message: ToAgent) {
        let mut send = |message| self.links[host].send(&ToServer::Agent(message));
        match message {
            ToAgent::Welcome { heartbeat_ms, .. } => {
                let interval = Duration::from_millis(heartbeat_ms);
                self.heartbeat.get_or_insert((interval, Instant::now() + interval));
                self.tally.joined += 1;
            }
            ToAgent::StartSlot(spec) => {
                self.tally.slots += 1;
                send(FromAgent::SlotUp(spec.runner));
            }
            ToAgent::StopSlot(runner) => send(FromAgent::SlotEnded(runner, SlotEnd::Stopped)),
            ToAgent::Run(_, tasks) => {
                self.tally.tasks += tasks.len() as u64;
                for task in tasks {
                    send(FromAgent::Finished(Box::new(Report::new(task.attempt, Outcome::SUCCESS))));
                }
            }
            ToAgent::Clean(cleanup, _) => send(FromAgent::Cleaned(cleanup)),
            // The rest is about tasks that have ended already, or needs no answer.
            _ => {}
        }
    }
}
