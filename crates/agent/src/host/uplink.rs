//! The agent's side of its stream with the server.

use super::outbox::Urgency;
use super::{Agent, SERVER};
use crate::wire::ToRunner;
use anyhow::bail;
use scalebox_protocol::{FromAgent, FromServer, Link, ToAgent, ToServer, WireError};
use std::time::{Duration, Instant};

/// How long a server may take to answer `Hello`.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(30);
const LEADER_SILENCE: Duration = Duration::from_secs(5);

pub struct Connection {
    link: Link,
    heard: Instant,
    timeout: Duration,
    /// The interval between heartbeats and the time of the next, once the server has said `Welcome`.
    heartbeat: Option<(Duration, Instant)>,
}

impl Connection {
    pub fn is_welcomed(&self) -> bool {
        self.heartbeat.is_some()
    }

    /// With standbys, the agent must give up a frozen leader well before the next leader takes this host for lost.
    fn shorten_timeout(&mut self) {
        if let Some((interval, next)) = &mut self.heartbeat {
            *interval = (*interval).min(LEADER_SILENCE / 5);
            *next = (*next).min(Instant::now() + *interval);
            self.timeout = self.timeout.min(LEADER_SILENCE);
        }
    }
}

impl Agent {
    pub(super) fn send_hello(&mut self, mut link: Link) -> anyhow::Result<()> {
        self.deliver_synced();
        let mut hello = self.machine.hello();
        hello.time_left = self.lifetime.map(super::shutdown::Lifetime::time_left);
        hello.vtask_dirs = self.gates.vtask_dirs();
        for (&runner, slot) in &self.slots {
            hello.runners.push((runner, slot.is_up));
            hello.attempts.extend(slot.in_runner.iter().map(|(&attempt, state)| (attempt, state.has_started)));
            let syncing = self.syncer.waiting(runner).flat_map(super::syncer::Finished::attempts);
            hello.attempts.extend(syncing.map(|attempt| (attempt, true)));
        }
        hello.attempts.extend(self.outbox.unconfirmed().map(|attempt| (attempt, true)));
        link.register(&self.registry, SERVER)?;
        link.send(&ToServer::Agent(FromAgent::Hello(Box::new(hello))));
        self.outbox.open();
        self.connection = Some(Connection { link, heard: Instant::now(), timeout: WELCOME_TIMEOUT, heartbeat: None });
        Ok(())
    }

    /// A runner that is cut off for long must leave its outputs alone, since a retry may be making them.
    pub(super) fn tell_of_contact(&mut self, runner: scalebox_model::RunnerId) {
        let has_outputs =
            self.slots.get(&runner).is_some_and(|slot| slot.is_up && !slot.recipe.spec.launch.files.outputs.is_empty());
        if let Some(connection) = self.connection.as_ref().filter(|_| has_outputs) {
            let left = (connection.timeout / 2).saturating_sub(connection.heard.elapsed());
            self.tell_runner(runner, &ToRunner::InContactUntil(std::time::SystemTime::now() + left));
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connection.as_ref().is_some_and(Connection::is_welcomed)
    }

    pub(super) fn read_server(&mut self) -> anyhow::Result<()> {
        let now = Instant::now();
        while let Some(connection) = &mut self.connection {
            let message = match connection.link.receive() {
                Ok(Some(message)) => message,
                Ok(None) => break,
                Err(error) => return self.disconnect(error),
            };
            connection.heard = now;
            match message {
                FromServer::Refused(reason) => bail!("the server refuses this agent: {reason}"),
                FromServer::Agent(message) => self.on_server_message(message),
                FromServer::Answer(id, answer) => {
                    if let Some(runner) = self.outbox.answered(id) {
                        self.tell_runner(runner, &ToRunner::Answer(id, answer.into()));
                    }
                }
            }
        }
        Ok(())
    }

    fn on_server_message(&mut self, message: ToAgent) {
        match message {
            ToAgent::Welcome { heartbeat_ms, host_timeout_ms } => {
                self.welcomed(Duration::from_millis(heartbeat_ms), Duration::from_millis(host_timeout_ms));
            }
            ToAgent::Heartbeat => self
                .slots
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|runner| self.tell_of_contact(runner)),
            ToAgent::ReportUsage(on) => {
                self.sampler.reports = on;
                self.start_measuring();
            }
            ToAgent::OfferMemory(memory) => self.memory_guard.offer(memory),
            ToAgent::StartSlot(spec) => self.start_slot(*spec),
            ToAgent::StopSlot(runner) => self.stop_slot(runner),
            ToAgent::Run(runner, tasks) => self.accept_tasks(runner, tasks),
            ToAgent::StartMember(runner, attempt, port) => {
                self.tell_runner(runner, &ToRunner::StartMember(attempt, port))
            }
            ToAgent::Recall(runner, attempts) => self.recall(runner, attempts),
            ToAgent::Stop(attempt, cause) => self.stop_attempt(attempt, cause),
            ToAgent::ShowOutput(runner, id, cursor) => self.show_output(runner, id, cursor),
            ToAgent::Confirm(attempts) => attempts.into_iter().for_each(|attempt| self.outbox.confirm(attempt)),
            ToAgent::Clean(id, cleanup) => {
                self.cleaner.add(id, cleanup);
                self.begin_cleanups();
            }
            ToAgent::Space(dir, space) => {
                self.gates.set_space(dir, space);
                self.wake_held_slots();
            }
            ToAgent::Code(runner, part) => self.code.receive(runner, part),
            ToAgent::Servers(addresses) => {
                self.dialer.learn_servers(addresses);
                if let Some(connection) = self.connection.as_mut().filter(|_| self.dialer.has_standbys) {
                    connection.shorten_timeout();
                }
            }
            ToAgent::Shutdown => self.begin_shutdown(),
        }
    }

    fn welcomed(&mut self, interval: Duration, timeout: Duration) {
        if let Some(connection) = &mut self.connection {
            (connection.heartbeat, connection.timeout) = (Some((interval, Instant::now() + interval)), timeout);
        }
        self.dialer.welcomed();
        self.announce_syncing();
        for (runner, reason) in self.gates.closed() {
            self.outbox.send(FromAgent::Gate(runner, Some(reason.clone())), Urgency::Now);
        }
        for runner in self.slots.keys().copied().collect::<Vec<_>>() {
            self.announce_image(runner);
            self.report_end(runner);
            self.prepare(runner);
        }
    }

    fn disconnect(&mut self, error: WireError) -> anyhow::Result<()> {
        match error {
            WireError::Version { .. } => bail!("cannot join the server: {error}; run the same release on both"),
            WireError::NotScalebox => bail!("cannot join the server: {error}"),
            _ => {}
        }
        if self.connection.take().is_some_and(|connection| connection.is_welcomed()) {
            self.dialer.away_since = Instant::now();
        }
        if self.shutdown.is_none() {
            self.dialer.complain(format_args!("lost the server: {error}"));
        }
        self.dialer.try_again();
        self.outbox.close();
        self.sampler.reports = false;
        self.code.abandon(|_| true);
        for runner in self.slots.keys().copied().collect::<Vec<_>>() {
            let waiting = self.slots[&runner].waiting().collect();
            self.recall(runner, waiting);
        }
        Ok(())
    }

    pub(super) fn uplink_deadline(&self) -> Option<Instant> {
        let Some(connection) = &self.connection else { return self.dialer.deadline() };
        let heartbeat = connection.heartbeat.map(|(_, next)| next);
        let outbox = self.outbox.due().filter(|_| connection.is_welcomed() && !connection.link.awaits_room());
        [Some(connection.heard + connection.timeout), heartbeat, outbox].into_iter().flatten().min()
    }

    /// Dials, sends a heartbeat and writes queued messages, as each is due.
    pub(super) fn serve_uplink(&mut self, now: Instant) -> anyhow::Result<()> {
        if self.dialer.deadline().is_some_and(|time| time <= now) {
            self.check_still_needed()?;
            self.dialer.dial().map_or(Ok(()), |link| self.send_hello(link))?;
        }
        if self.connection.as_ref().is_some_and(|connection| connection.heard + connection.timeout <= now) {
            // After this process was stopped or starved, the answer may be waiting unread.
            self.read_server()?;
        }
        let Some(connection) = &mut self.connection else { return Ok(()) };
        if connection.heard + connection.timeout <= now {
            return self.disconnect(std::io::Error::other("it has been silent for too long").into());
        }
        if let Some((interval, next)) = connection.heartbeat.as_mut().filter(|(_, next)| *next <= now) {
            *next = now + *interval;
            connection.link.send(&ToServer::Agent(FromAgent::Heartbeat));
            self.check_still_needed()?;
        }
        let Some(connection) = &mut self.connection else { return Ok(()) };
        if connection.is_welcomed() && self.outbox.due().is_some_and(|due| due <= Instant::now()) {
            self.outbox.fill(&mut connection.link)?;
        }
        if let Err(error) = connection.link.flush(&self.registry) {
            // A refusal may have come just before the server closed the connection.
            self.read_server()?;
            if self.connection.is_some() {
                self.disconnect(error)?;
            }
        }
        Ok(())
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.outbox.is_empty() || self.connection.as_ref().is_some_and(|connection| connection.link.unsent_bytes() > 0)
    }
}
