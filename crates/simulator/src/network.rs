//! Time, chance and connections. A connection keeps its order, and when it breaks it loses a suffix each way.

use crate::agent::Alarm;
use crate::faults::Mishap;
use crate::{Focus, Tally, link, provision};
use scalebox_engine::{Input, MILLISECOND, Micros, PeerId};
use scalebox_protocol::{FromAgent, FromServer, RequestId, ToAgent};
use std::borrow::Cow;
use std::collections::BTreeMap;

pub const HOST_TIMEOUT: Micros = 600 * MILLISECOND;

/// Who has dialled the server, by its place in the list of agents, requests or streams.
#[derive(Clone, Copy, Debug)]
pub enum Dialler {
    Agent(usize),
    Client(usize),
    Stream(usize),
}

#[derive(Debug)]
pub enum Event {
    ToServer(PeerId, Input),
    /// None is the end of the connection.
    FromServer(PeerId, Option<FromServer>),
    ServerTurn,
    Agent(usize, Alarm),
    /// The app of this number is submitted.
    Submit(usize),
    Ask(usize),
    Stream(usize),
    Link(link::Step),
    Provision(provision::Step),
    Mishap(Mishap),
    /// The operator looks whether all has gone quiet.
    Look,
}

impl Event {
    /// Whether it also happens in a system that has nothing to do.
    pub fn is_background(&self) -> bool {
        matches!(
            self,
            Self::ToServer(_, Input::Agent(_, FromAgent::Heartbeat))
                | Self::FromServer(_, Some(FromServer::Agent(ToAgent::Heartbeat)))
                | Self::ServerTurn
                | Self::Agent(_, Alarm::Beat(_))
                | Self::Look
        ) || matches!(self, Self::Provision(step) if step.is_background())
    }
}

struct Connection {
    dialler: Dialler,
    /// When the last message arrives, at the server and at the dialler.
    busy_until: [Micros; 2],
    /// Nothing arrives from these times on, apart from the news of the end.
    cut_at: [Micros; 2],
    server_has_closed: bool,
}

const UP: usize = 0;
const DOWN: usize = 1;

pub struct Network {
    pub seed: u64,
    pub now: Micros,
    pub rng: fastrand::Rng,
    pub focus: Option<Focus>,
    pub trace: bool,
    pub tally: Tally,
    /// When the last event happened that is not background.
    pub last_activity: Micros,
    activity_pending: usize,
    events: BTreeMap<(Micros, u64), Box<Event>>,
    events_planned: u64,
    connections: Vec<Connection>,
    slowest_delivery: Micros,
}

impl Network {
    pub fn new(seed: u64, focus: Option<Focus>, trace: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let slowest_delivery = [50, 1_000, 10_000][rng.usize(..3)];
        let (now, last_activity, activity_pending, events_planned) = Default::default();
        let (tally, events, connections) = Default::default();
        Self {
            seed,
            now,
            rng,
            focus,
            trace,
            tally,
            last_activity,
            activity_pending,
            events,
            events_planned,
            connections,
            slowest_delivery,
        }
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    /// Whether to have something that one seed in `chances` has, and each one with this focus.
    pub fn favours(&mut self, focus: Focus, chances: u32) -> bool {
        self.focus == Some(focus) || self.one_in(chances)
    }

    pub fn request_id(&mut self) -> RequestId {
        RequestId(self.rng.u128(..).to_le_bytes())
    }

    /// Up to `most`, and as likely to be tiny as large.
    pub fn a_while(&mut self, most: Micros) -> Micros {
        self.rng.u64(..=most) >> self.rng.u32(..6)
    }

    pub fn count(&mut self, what: impl Into<Cow<'static, str>>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    pub fn note(&self, what: std::fmt::Arguments) {
        if self.trace {
            println!("{:>10.3} ms  {what}", self.now as f64 / MILLISECOND as f64);
        }
    }

    pub fn after(&mut self, delay: Micros, event: Event) {
        self.events_planned += 1;
        self.activity_pending += usize::from(!event.is_background());
        self.events.insert((self.now + delay, self.events_planned), Box::new(event));
    }

    pub fn within(&mut self, most: Micros, event: Event) {
        let delay = self.a_while(most);
        self.after(delay, event);
    }

    pub fn is_quiet(&self) -> bool {
        self.activity_pending == 0
    }

    pub fn next_event(&mut self) -> Event {
        loop {
            let ((time, _), event) = self.events.pop_first().expect("the operator always plans another look");
            self.now = time;
            if !event.is_background() {
                (self.activity_pending, self.last_activity) = (self.activity_pending - 1, time);
            }
            let is_lost = match &*event {
                Event::ToServer(peer, input) => {
                    let connection = &self.connections[peer.0 as usize];
                    connection.server_has_closed || time >= connection.cut_at[UP] && !matches!(input, Input::Gone(_))
                }
                Event::FromServer(peer, Some(_)) => time >= self.connections[peer.0 as usize].cut_at[DOWN],
                _ => false,
            };
            if !is_lost {
                return *event;
            }
        }
    }

    pub fn connect(&mut self, dialler: Dialler) -> PeerId {
        let cut_at = [Micros::MAX; 2];
        self.connections.push(Connection { dialler, busy_until: [0; 2], cut_at, server_has_closed: false });
        PeerId(self.connections.len() as u64 - 1)
    }

    pub fn dialler(&self, peer: PeerId) -> Dialler {
        self.connections[peer.0 as usize].dialler
    }

    fn carry(&mut self, peer: PeerId, direction: usize, event: Event) {
        let arrival = self.now + self.a_while(self.slowest_delivery);
        let busy_until = &mut self.connections[peer.0 as usize].busy_until[direction];
        *busy_until = arrival.max(*busy_until);
        let delay = *busy_until - self.now;
        self.after(delay, event);
    }

    pub fn send_up(&mut self, peer: PeerId, input: Input) {
        self.carry(peer, UP, Event::ToServer(peer, input));
    }

    pub fn send_down(&mut self, peer: PeerId, message: FromServer) {
        if !self.connections[peer.0 as usize].server_has_closed {
            self.carry(peer, DOWN, Event::FromServer(peer, Some(message)));
        }
    }

    /// The server hears of it, unless the connection has been cut.
    pub fn hang_up(&mut self, peer: PeerId) {
        if self.connections[peer.0 as usize].cut_at[UP] == Micros::MAX {
            self.send_up(peer, Input::Gone(peer));
        }
    }

    /// What the server has sent may still arrive, and it reads nothing more.
    pub fn close(&mut self, peer: PeerId) {
        let connection = &mut self.connections[peer.0 as usize];
        if !std::mem::replace(&mut connection.server_has_closed, true) && connection.cut_at[DOWN] == Micros::MAX {
            self.carry(peer, DOWN, Event::FromServer(peer, None));
        }
    }

    /// As when the server's process ends.
    pub fn close_all(&mut self) {
        for index in 0..self.connections.len() {
            let peer = PeerId(index as u64);
            if !self.connections[index].server_has_closed && self.one_in(2) {
                self.reset(peer);
            }
            self.close(peer);
        }
    }

    /// Nothing more arrives either way, but for the news of each connection's end.
    pub fn lose_all_in_flight(&mut self) {
        for index in 0..self.connections.len() {
            let (peer, connection) = (PeerId(index as u64), &mut self.connections[index]);
            if std::mem::replace(&mut connection.cut_at, [self.now; 2])[DOWN] == Micros::MAX {
                self.carry(peer, DOWN, Event::FromServer(peer, None));
            }
        }
    }

    pub fn is_cut(&self, peer: PeerId) -> bool {
        self.connections[peer.0 as usize].cut_at[UP] <= self.now
    }

    /// Neither side is told.
    pub fn cut(&mut self, peer: PeerId) {
        for direction in [UP, DOWN] {
            let at = self.now + self.a_while(self.slowest_delivery);
            let cut_at = &mut self.connections[peer.0 as usize].cut_at[direction];
            *cut_at = at.min(*cut_at);
        }
    }

    /// The dialler is told soon, and the server perhaps only after the dialler is back.
    pub fn reset(&mut self, peer: PeerId) {
        self.cut(peer);
        self.carry(peer, DOWN, Event::FromServer(peer, None));
        let delay = self.slowest_delivery + self.a_while(50 * MILLISECOND);
        self.after(delay, Event::ToServer(peer, Input::Gone(peer)));
    }

    /// Holds up what is sent next in one direction.
    pub fn stall(&mut self, peer: PeerId) {
        let (direction, until) = (self.rng.usize(..2), self.now + self.a_while(2 * HOST_TIMEOUT));
        let busy_until = &mut self.connections[peer.0 as usize].busy_until[direction];
        *busy_until = until.max(*busy_until);
    }
}
