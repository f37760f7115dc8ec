//! Many agents in one thread. Each has its own TLS connection and speaks the real protocol, but starts no process:
//! a slot is up at once, and a task succeeds at once.

use anyhow::{Context, Result, bail};
use mio::{Events, Poll, Token};
use scalebox_model::{AttemptId, Outcome, Resources, RunnerId};
use scalebox_protocol::*;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// Nothing listens on it.
const MASTER_PORT: u16 = 29_500;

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
    poll: Poll,
    events: Events,
    agents: Vec<Agent>,
    undialled: Vec<usize>,
    /// The interval and the next time.
    heartbeat: Option<(Duration, Instant)>,
    pub tally: Tally,
}

struct Agent {
    hello: Hello,
    link: Option<Link>,
    is_welcomed: bool,
    runners: BTreeSet<RunnerId>,
    unconfirmed: BTreeSet<AttemptId>,
}

impl Agent {
    fn send(&mut self, message: FromAgent) {
        self.link.iter_mut().for_each(|link| link.send(&ToServer::Agent(message.clone())));
    }

    fn finish(&mut self, attempt: AttemptId) {
        self.send(FromAgent::Finished(Box::new(Report::new(attempt, Outcome::SUCCESS))));
    }
}

impl Swarm {
    /// Returns once the server has welcomed every host.
    pub fn join(token: JoinToken, hosts: Hosts) -> Result<Self> {
        let agent = |number| {
            let hello = Hello {
                name: format!("{}{number}", hosts.prefix),
                cluster: hosts.cluster.clone(),
                address: "127.0.0.1".into(),
                pid: std::process::id(),
                machine: u64::from_le_bytes(random_bytes()),
                boot: u64::from_le_bytes(random_bytes()),
                resources: hosts.resources.clone(),
                ..Hello::default()
            };
            Agent { hello, link: None, is_welcomed: false, runners: BTreeSet::new(), unconfirmed: BTreeSet::new() }
        };
        let (agents, undialled) = ((0..hosts.count).map(agent).collect(), (0..hosts.count).collect());
        let (poll, events) = (Poll::new()?, Events::with_capacity(1024));
        let mut swarm = Self { token, poll, events, agents, undialled, heartbeat: None, tally: Tally::default() };
        while swarm.tally.joined < hosts.count {
            swarm.turn()?;
        }
        Ok(swarm)
    }

    /// False while the server is away. All hosts dial at once, as real ones do after a restart.
    fn dial(&mut self, host: usize) -> Result<bool> {
        let address = self.token.addresses.first().context("the token names no address")?;
        let stream = match std::net::TcpStream::connect(address) {
            Err(_) if self.heartbeat.is_some() => return Ok(false),
            stream => stream.with_context(|| format!("cannot reach {address}"))?,
        };
        stream.set_nonblocking(true)?;
        let agent = &mut self.agents[host];
        let link = agent.link.insert(Link::tls(mio::net::TcpStream::from_std(stream), self.token.client_session()?)?);
        link.register(self.poll.registry(), Token(host))?;
        link.send(&ToServer::Token(self.token.secret.clone()));
        let runners = agent.runners.iter().map(|runner| (*runner, true)).collect();
        let attempts = agent.unconfirmed.iter().map(|attempt| (*attempt, true)).collect();
        agent.send(FromAgent::Hello(Box::new(Hello { runners, attempts, ..agent.hello.clone() })));
        self.flush(host);
        Ok(true)
    }

    fn flush(&mut self, host: usize) {
        if self.agents[host].link.as_mut().is_some_and(|link| link.flush(self.poll.registry()).is_err()) {
            self.hang_up(host);
        }
    }

    fn hang_up(&mut self, host: usize) {
        self.agents[host].link = None;
        self.tally.joined -= usize::from(std::mem::take(&mut self.agents[host].is_welcomed));
        self.undialled.push(host);
    }

    /// Dials, waits for the server or the next heartbeat, and answers all that has come.
    pub fn turn(&mut self) -> Result<()> {
        for host in std::mem::take(&mut self.undialled) {
            if !self.undialled.is_empty() || !self.dial(host)? {
                self.undialled.push(host);
            }
        }
        let heartbeat = self.heartbeat.map(|(_, next)| next.saturating_duration_since(Instant::now()));
        match self.poll.poll(&mut self.events, if self.undialled.is_empty() { heartbeat } else { Some(REDIAL_PAUSE) }) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => return Ok(()),
            other => other?,
        }
        for host in self.events.iter().map(|event| event.token().0).collect::<Vec<_>>() {
            while let Some(received) = self.agents[host].link.as_mut().and_then(|link| link.receive().transpose()) {
                match received {
                    Ok(FromServer::Agent(message)) => self.obey(host, message),
                    Ok(other) => bail!("the server answered {other:?}"),
                    Err(_) => self.hang_up(host),
                }
            }
            self.flush(host);
        }
        if let Some((interval, next)) = self.heartbeat.as_mut().filter(|(_, next)| *next <= Instant::now()) {
            *next = Instant::now() + *interval;
            for host in 0..self.agents.len() {
                self.agents[host].send(FromAgent::Heartbeat);
                self.flush(host);
            }
        }
        Ok(())
    }

    fn obey(&mut self, host: usize, message: ToAgent) {
        let agent = &mut self.agents[host];
        match message {
            ToAgent::Welcome { heartbeat_ms, .. } => {
                let interval = Duration::from_millis(heartbeat_ms);
                self.heartbeat.get_or_insert((interval, Instant::now() + interval));
                self.tally.joined += 1;
                agent.is_welcomed = true;
                agent.unconfirmed.clone().into_iter().for_each(|attempt| agent.finish(attempt));
            }
            ToAgent::StartSlot(spec) => {
                self.tally.slots += 1;
                agent.runners.insert(spec.runner);
                agent.send(FromAgent::SlotUp(spec.runner));
            }
            ToAgent::StopSlot(runner) => {
                agent.runners.remove(&runner);
                agent.send(FromAgent::SlotEnded(runner, SlotEnd::Stopped));
            }
            ToAgent::Run(_, ref tasks) if let [Assignment { attempt, gang: Some(member), .. }] = &tasks[..] => {
                agent.send(FromAgent::MemberReady(*attempt, (member.rank == 0).then_some(MASTER_PORT)));
            }
            ToAgent::StartMember(_, attempt, _) => {
                self.tally.tasks += 1;
                agent.unconfirmed.insert(attempt);
                agent.finish(attempt);
            }
            ToAgent::Run(_, tasks) => {
                self.tally.tasks += tasks.len() as u64;
                for task in tasks {
                    agent.unconfirmed.insert(task.attempt);
                    agent.finish(task.attempt);
                }
            }
            ToAgent::Confirm(attempts) => attempts.iter().for_each(|attempt| _ = agent.unconfirmed.remove(attempt)),
            ToAgent::Clean(cleanup, _) => agent.send(FromAgent::Cleaned(cleanup)),
            // The rest is about tasks that have ended already, or needs no answer.
            _ => {}
        }
    }
}
