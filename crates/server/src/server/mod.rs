//! The server's loop: read from peers, apply to the engine, commit, and carry out the effects.

mod group_commit;
mod messages;
mod standbys;
mod start;
mod transfer;
mod upkeep;
mod web;

use crate::election::Term;
use crate::instance::{Instance, Listeners, NETWORK, SIGNALS, UNIX};
use crate::large_messages::LargeMessages;
use crate::log;
use crate::peers::{Peers, Rights};
use crate::tls_identity::TlsIdentity;
use crate::workers::Workers;
use group_commit::{GroupCommit, Urgency};
use mio::net::TcpListener;
use mio::{Events, Poll, Token};
use scalebox_engine::{Effect, Engine, Input, Now, PeerId, Stored};
use scalebox_model::Role;
use scalebox_protocol::*;
use std::io::{self, Read as _};
use std::ops::ControlFlow;
use std::time::{Duration, Instant, SystemTime};

const WAKER: Token = Token(3);
const DASHBOARD: Token = Token(4);
const LAST_RESERVED: Token = DASHBOARD;

/// How long one turn reads before it schedules and commits, so that a flood from one peer holds no other up.
const READING_TIME: Duration = Duration::from_millis(5);
const STALL: Duration = Duration::from_millis(250);
/// While nobody waits for the batch, a peer is read in steps of this many messages.
const MESSAGES_PER_STEP: usize = 256;

pub(crate) struct Server {
    home: Home,
    engine: Engine,
    instance: Instance,
    /// Only servers on PostgreSQL hold elections.
    term: Option<Term>,
    clock_origin: Instant,
    poll: Poll,
    listeners: Listeners,
    identity: Option<TlsIdentity>,
    /// Plain HTTP on loopback.
    dashboards: Vec<TcpListener>,
    /// These tokens are not stored: once this process ends, any user of the machine may take the port to which browsers
    /// send them.
    dashboard_tokens: std::collections::BTreeMap<Role, String>,
    web: Option<scalebox_web::Web>,
    peers: Peers,
    workers: Workers,
    senders: crate::senders::Senders,
    providers: crate::providers::Providers,
    batch: Batch,
    group_commit: GroupCommit,
    stop: Option<Stop>,
    /// A restore that was asked for in this turn.
    restore: Option<transfer::Restore>,
    idle_since: Option<Instant>,
    last_reading: Instant,
    /// The agent that was read last. The next turn starts after it.
    last_agent: PeerId,
    last_renewal: Instant,
    /// Set while the store cannot be written.
    next_probe: Option<Instant>,
    /// Set after an accept failed, as when descriptors ran out.
    accept_again: Option<Instant>,
}

#[derive(Default)]
struct Batch {
    began: Option<Instant>,
    due: Option<Instant>,
    /// The server's own answers, which also wait for the commit.
    answers: Vec<(PeerId, RequestId, Answer)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Ending,
    Done,
}

fn clock(clock_origin: Instant) -> Now {
    Now { monotonic: clock_origin.elapsed().as_micros() as u64, wall: SystemTime::now().into() }
}

impl Server {
    /// Gives the instance back if a new server should start on it: after a restore, or once the lead has been lost.
    pub fn serve(mut self) -> anyhow::Result<Option<Instance>> {
        let mut events = Events::with_capacity(1_024);
        while self.stop != Some(Stop::Done) {
            if let Err(error) = self.follow_election() {
                return Ok(self.step_down(error));
            }
            let failure = self.turn(&events).err();
            if let Some(restore) = self.restore.take().filter(|_| failure.is_none()) {
                self.restore(restore);
                return Ok(Some(self.instance));
            }
            if failure.is_some() || self.store_has_room_again() {
                match self.reload(failure)? {
                    ControlFlow::Continue(reloaded) => self = reloaded,
                    ControlFlow::Break(instance) => return Ok(instance),
                }
            }
            self.peers.flush();
            let is_shipping = self.workers.send_results(&mut self.peers);
            let upkeep = self.do_upkeep();
            self.peers.flush();
            let has_input = is_shipping
                || !self.peers.readable.is_empty()
                || !self.peers.gone.is_empty()
                || self.stop == Some(Stop::Done);
            let engine =
                self.engine.next_deadline().map(|deadline| self.clock_origin + Duration::from_micros(deadline));
            let deadline = [upkeep, engine, self.batch.due].into_iter().flatten().min();
            let timeout = if has_input {
                Some(Duration::ZERO)
            } else {
                deadline.map(|at| at.saturating_duration_since(Instant::now()))
            };
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error.into()),
                _ => {}
            }
        }
        self.shut_down();
        Ok(None)
    }

    fn turn(&mut self, events: &Events) -> Stored<()> {
        let mut is_signalled = false;
        for event in events {
            match event.token() {
                UNIX | NETWORK | DASHBOARD => self.accept(event.token()),
                SIGNALS => is_signalled = self.listeners.signals.read(&mut [0; 64]).is_ok(),
                WAKER => {}
                peer => self.peers.on_event(peer),
            }
        }
        if is_signalled {
            self.begin_stop()?;
        }
        self.peers.collect_decoded();
        self.read_peers()?;
        while let Some(answer) = self.senders.next_answer().or_else(|| self.providers.next_result()) {
            self.apply(answer)?;
        }
        self.pass_on_http_streams();
        while let Some(peer) = self.peers.gone.pop() {
            self.apply(Input::Gone(peer))?;
        }
        self.engine.schedule(clock(self.clock_origin))?;
        if !self.engine.holds_inputs() {
            self.peers.large_messages.iter_mut().for_each(LargeMessages::release_memory);
        }
        if !self.engine.has_uncommitted() && self.batch.answers.is_empty() {
            return Ok(());
        }
        let urgency = match self.engine.is_awaited() || !self.batch.answers.is_empty() {
            false => Urgency::None,
            true if self.engine.expects_slots() => Urgency::Gathering,
            true => Urgency::Now,
        };
        let now = Instant::now();
        let due = self.group_commit.due(now, *self.batch.began.get_or_insert(now), urgency);
        self.batch.due = Some(due);
        if due <= now {
            self.commit()?;
            self.group_commit.note_commit(now, Instant::now(), urgency);
        }
        Ok(())
    }

    fn accept(&mut self, listener: Token) {
        loop {
            let accepted = match self.identity.as_ref().zip(self.listeners.network.as_ref()) {
                Some((identity, network)) if listener == NETWORK => network.accept().and_then(|(stream, _)| {
                    let session = rustls::ServerConnection::new(identity.tls.clone()).map_err(io::Error::other)?;
                    self.peers.add(Link::tls(stream, session)?, Rights::Unauthenticated)
                }),
                _ if listener == DASHBOARD => self.accept_dashboard(),
                _ => self
                    .listeners
                    .unix
                    .accept()
                    .and_then(|(stream, _)| self.peers.add(Link::unix(stream), Rights::Owner)),
            };
            match accepted {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    log(format!("cannot take a connection: {error}"));
                    self.accept_again = Some(Instant::now() + Duration::from_millis(200));
                    return;
                }
            }
        }
    }

    /// Clients are read in every turn, and agents in rotation for as long as a turn may take, so that a busy cluster
    /// does not keep a command waiting. After a stall every agent is read before any timer fires, so that the stall
    /// loses no host.
    fn read_peers(&mut self) -> Stored<()> {
        let was_stalled = std::mem::replace(&mut self.last_reading, Instant::now()).elapsed() > STALL;
        let (mut agents, clients): (Vec<_>, Vec<_>) =
            self.peers.readable.iter().partition(|peer| self.peers.is_agent(**peer));
        let heard = agents.partition_point(|agent| *agent <= self.last_agent);
        agents.rotate_left(heard);
        clients.into_iter().try_for_each(|client| self.read_peer(client, Instant::now()))?;
        let began = Instant::now();
        for agent in agents {
            self.read_peer(agent, began)?;
            self.last_agent = agent;
            if began.elapsed() > READING_TIME && !was_stalled {
                break;
            }
        }
        Ok(())
    }

    fn read_peer(&mut self, peer: PeerId, began: Instant) -> Stored<()> {
        for count in 1_usize.. {
            let Some(message) = self.peers.receive(peer) else { break };
            self.on_message(peer, message)?;
            if (self.engine.is_awaited() || count.is_multiple_of(MESSAGES_PER_STEP)) && began.elapsed() > READING_TIME {
                break;
            }
        }
        Ok(())
    }

    fn apply(&mut self, input: Input) -> Stored<()> {
        self.engine.apply(clock(self.clock_origin), input)
    }

    fn begin_stop(&mut self) -> Stored<()> {
        self.stop = Some(Stop::Ending);
        self.instance.mark_stop();
        self.apply(Input::Stop)
    }

    fn commit(&mut self) -> Stored<()> {
        for effect in self.engine.commit()? {
            match effect {
                Effect::Send(peer, welcome @ FromServer::Agent(ToAgent::Welcome { .. })) => {
                    self.peers.send(peer, &welcome);
                    self.send_server_addresses(peer);
                }
                Effect::Send(peer, message) => self.peers.send(peer, &message),
                Effect::Close(peer) => self.peers.close(peer),
                Effect::Read { peer, id, read, only_app, hides_commands } => {
                    self.workers.read((peer, id, read, only_app, hides_commands))
                }
                Effect::Blob { peer, id, dir, request } => {
                    self.workers.blob(peer, id, self.home.blob_dir(dir), request)
                }
                Effect::ShipCode { peer, runner, directory } => self.workers.ship_code(peer, runner, directory),
                Effect::Revoked(token) => {
                    for peer in
                        self.peers.matching(|peer| matches!(peer.rights, Rights::Token(used, _) if used == Some(token)))
                    {
                        self.peers.refuse(peer, format!("token {token} has been revoked"));
                    }
                }
                Effect::Deliver { app, server, token, delivery } => self.senders.deliver(app, server, token, delivery),
                Effect::ProviderCommand(command_id, command) => self.start_provider_command(command_id, *command)?,
                Effect::RunEndCommand(command) => {
                    let (app, home) = (command.app, self.home.clone());
                    let run = move || crate::on_end::run(*command, &home).map_err(|error| format!("{error:#}"));
                    self.providers.on_own_thread(move || Input::EndCommandResult(app, run()));
                }
                Effect::Exit => self.stop = Some(Stop::Done),
            }
        }
        for (peer, id, answer) in std::mem::take(&mut self.batch).answers {
            self.peers.send(peer, &FromServer::Answer(id, answer));
        }
        Ok(())
    }

    /// The store is closed and the locks released before any client sees its connection end, so that whoever waited for
    /// the stop can start the next server at once.
    fn shut_down(mut self) {
        self.peers.leave_open();
        self.into_instance().shut_down();
    }

    /// Drops the engine, the store and every other part of the server.
    fn into_instance(self) -> Instance {
        self.instance
    }

    fn step_down(self, why: impl std::fmt::Display) -> Option<Instance> {
        let is_stopping = self.stop.is_some();
        upkeep::step_down(self.into_instance(), is_stopping, why)
    }
}
