//! One turn of the loop after another.

mod fellows;
mod messages;
mod start;
mod transfer;
mod upkeep;
mod web;

use crate::election::Term;
use crate::identity::Identity;
use crate::log;
use crate::peers::{Peers, Rights};
use crate::seat::{Doors, NETWORK, SIGNALS, Seat, UNIX};
use crate::workers::Workers;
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

/// How long a batch that nobody waits for may grow before it is committed.
const LINGER: Duration = Duration::from_millis(8);
/// How long one turn reads before it schedules and commits, so that a flood from one peer holds no other up.
const READING_TIME: Duration = Duration::from_millis(5);
const HELD_UP: Duration = Duration::from_millis(250);
const MESSAGES_PER_VISIT: usize = 256;

pub(crate) struct Server {
    home: Home,
    engine: Engine,
    seat: Seat,
    /// On PostgreSQL.
    term: Option<Term>,
    epoch: Instant,
    poll: Poll,
    doors: Doors,
    identity: Option<Identity>,
    /// Plain HTTP on loopback.
    dashboards: Vec<TcpListener>,
    /// They end with this process, because any user of the machine may then take over the port that gets them.
    dashboard_tokens: std::collections::BTreeMap<Role, String>,
    web: Option<scalebox_web::Web>,
    peers: Peers,
    workers: Workers,
    couriers: crate::couriers::Couriers,
    errands: crate::errands::Errands,
    batch: Batch,
    stop: Option<Stop>,
    /// Asked for in this turn.
    restore: Option<transfer::Restore>,
    idle_since: Option<Instant>,
    last_reading: Instant,
    /// Where the rotation of agents has come to.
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
    /// The server's own answers, which also wait for the commit.
    answers: Vec<(PeerId, RequestId, Answer)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Ending,
    Done,
}

fn clock(epoch: Instant) -> Now {
    Now { monotonic: epoch.elapsed().as_micros() as u64, wall: SystemTime::now().into() }
}

impl Server {
    /// Gives the seat back if a server should start on it again: after a restore, or once the lead has been lost.
    pub fn serve(mut self) -> anyhow::Result<Option<Seat>> {
        let mut events = Events::with_capacity(1_024);
        while self.stop != Some(Stop::Done) {
            if let Err(error) = self.follow_election() {
                return Ok(self.step_down(error));
            }
            let failure = self.turn(&events).err();
            if let Some(restore) = self.restore.take().filter(|_| failure.is_none()) {
                self.restore(restore);
                return Ok(Some(self.seat));
            }
            if failure.is_some() || self.store_has_room_again() {
                match self.reload(failure)? {
                    ControlFlow::Continue(reloaded) => self = reloaded,
                    ControlFlow::Break(seat) => return Ok(seat),
                }
            }
            self.peers.flush();
            let is_shipping = self.workers.deliver(&mut self.peers);
            let upkeep = self.keep_up();
            self.peers.flush();
            let has_input = is_shipping
                || !self.peers.readable.is_empty()
                || !self.peers.gone.is_empty()
                || self.stop == Some(Stop::Done);
            let engine = self.engine.next_deadline().map(|deadline| self.epoch + Duration::from_micros(deadline));
            let deadline = [upkeep, engine, self.batch.began.map(|began| began + LINGER)].into_iter().flatten().min();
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
        self.leave();
        Ok(None)
    }

    fn turn(&mut self, events: &Events) -> Stored<()> {
        let mut is_signalled = false;
        for event in events {
            match event.token() {
                UNIX | NETWORK | DASHBOARD => self.accept(event.token()),
                SIGNALS => is_signalled = self.doors.signals.read(&mut [0; 64]).is_ok(),
                WAKER => {}
                peer => self.peers.on_event(peer),
            }
        }
        if is_signalled {
            self.begin_stop()?;
        }
        self.read_peers()?;
        while let Some(answer) = self.couriers.next_answer().or_else(|| self.errands.next_answer()) {
            self.apply(answer)?;
        }
        self.pass_on_browsers();
        while let Some(peer) = self.peers.gone.pop() {
            self.apply(Input::Gone(peer))?;
        }
        self.engine.schedule(clock(self.epoch))?;
        if !self.engine.has_uncommitted() && self.batch.answers.is_empty() {
            return Ok(());
        }
        let began = *self.batch.began.get_or_insert_with(Instant::now);
        if self.engine.is_awaited() || !self.batch.answers.is_empty() || began.elapsed() >= LINGER {
            self.commit()
        } else {
            Ok(())
        }
    }

    fn accept(&mut self, listener: Token) {
        loop {
            let accepted = match self.identity.as_ref().zip(self.doors.network.as_ref()) {
                Some((identity, network)) if listener == NETWORK => network.accept().and_then(|(stream, _)| {
                    let session = rustls::ServerConnection::new(identity.tls.clone()).map_err(io::Error::other)?;
                    self.peers.add(Link::tls(stream, session)?, Rights::Stranger)
                }),
                _ if listener == DASHBOARD => self.accept_dashboard(),
                _ => self.doors.unix.accept().and_then(|(stream, _)| self.peers.add(Link::unix(stream), Rights::Owner)),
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

    /// Clients are heard in every turn, and agents in rotation for as long as a turn may take, so that a busy cluster
    /// does not keep a command waiting. After a long pause all are heard before any timer is looked at, so that a
    /// server which was held up loses no host.
    fn read_peers(&mut self) -> Stored<()> {
        let was_held_up = std::mem::replace(&mut self.last_reading, Instant::now()).elapsed() > HELD_UP;
        let (mut agents, clients): (Vec<_>, Vec<_>) =
            self.peers.readable.iter().partition(|peer| self.peers.is_agent(**peer));
        let heard = agents.partition_point(|agent| *agent <= self.last_agent);
        agents.rotate_left(heard);
        clients.into_iter().try_for_each(|client| self.visit(client, Instant::now()))?;
        let began = Instant::now();
        for agent in agents {
            self.visit(agent, began)?;
            self.last_agent = agent;
            if began.elapsed() > READING_TIME && !was_held_up {
                break;
            }
        }
        Ok(())
    }

    fn visit(&mut self, peer: PeerId, began: Instant) -> Stored<()> {
        for _ in 0..MESSAGES_PER_VISIT {
            let Some(message) = self.peers.receive(peer) else { break };
            self.on_message(peer, message)?;
            if self.engine.is_awaited() && began.elapsed() > READING_TIME {
                break;
            }
        }
        Ok(())
    }

    fn apply(&mut self, input: Input) -> Stored<()> {
        self.engine.apply(clock(self.epoch), input)
    }

    fn begin_stop(&mut self) -> Stored<()> {
        self.stop = Some(Stop::Ending);
        self.seat.mark_stop();
        self.apply(Input::Stop)
    }

    fn commit(&mut self) -> Stored<()> {
        for effect in self.engine.commit()? {
            match effect {
                Effect::Send(peer, welcome @ FromServer::Agent(ToAgent::Welcome { .. })) => {
                    self.peers.send(peer, &welcome);
                    self.name_servers(peer);
                }
                Effect::Send(peer, message) => self.peers.send(peer, &message),
                Effect::Close(peer) => self.peers.close(peer),
                Effect::Read { peer, id, read, only_app } => self.workers.read((peer, id, read, only_app)),
                Effect::ShipCode { peer, runner, directory } => self.workers.ship_code(peer, runner, directory),
                Effect::Revoked(token) => {
                    for peer in
                        self.peers.matching(|peer| matches!(peer.rights, Rights::Token(used, _) if used == Some(token)))
                    {
                        self.peers.refuse(peer, format!("token {token} has been revoked"));
                    }
                }
                Effect::Deliver { app, server, token, delivery } => self.couriers.deliver(app, server, token, delivery),
                Effect::Errand(ticket, errand) => self.start_errand(ticket, *errand)?,
                Effect::Exit => self.stop = Some(Stop::Done),
            }
        }
        for (peer, id, answer) in std::mem::take(&mut self.batch).answers {
            self.peers.send(peer, &FromServer::Answer(id, answer));
        }
        Ok(())
    }

    /// The store is closed and the claim given up before any client sees its connection end, so that whoever waited
    /// for the stop can start the next server at once.
    fn leave(mut self) {
        self.peers.leave_open();
        self.into_seat().leave();
    }

    /// All else is closed by the time that this returns.
    fn into_seat(self) -> Seat {
        self.seat
    }

    fn step_down(self, why: impl std::fmt::Display) -> Option<Seat> {
        let is_stopping = self.stop.is_some();
        upkeep::step_down(self.into_seat(), is_stopping, why)
    }
}
