//! Model commands that send an app's start tasks through an input stream, a few lines at a time.
//!
//! As the real command does, each opens its stream again on every new connection, and then resends its last request.

use crate::checks::{Check, Checked, ensure};
use crate::network::{Dialler, Event};
use crate::world::World;
use scalebox_engine::{Input, MILLISECOND, Micros, PeerId};
use scalebox_model::{InputId, Role};
use scalebox_protocol::*;

const REDIAL_PAUSE: Micros = 25 * MILLISECOND;
/// How long a stream may be held open between two batches.
const LONGEST_HOLD: Micros = 300 * MILLISECOND;

pub struct Stream {
    /// The number of its app.
    app: usize,
    input: InputId,
    lines_sent: usize,
    /// Whether its command may end before its input does.
    may_break: bool,
    /// The change that has no answer yet.
    pending: Option<(RequestId, Change)>,
    peer: Option<PeerId>,
    awaits_answer: bool,
    is_over: bool,
}

impl Stream {
    fn is_creating(&self) -> bool {
        matches!(self.pending, Some((_, Change::CreateApp { .. })))
    }
}

impl World {
    /// Sends the app's whole list. If the app does not exist yet, the first request creates it.
    pub fn open_stream(&mut self, app: usize, may_break: bool) {
        let input = InputId(self.net.rng.u64(1..));
        let pending = self.apps[app].id.is_none().then(|| (self.net.request_id(), self.creation(app, Some(input))));
        self.net.count("an input stream opens");
        self.net.within(REDIAL_PAUSE, Event::Stream(self.streams.len()));
        let (lines_sent, peer, awaits_answer, is_over) = Default::default();
        self.streams.push(Stream { app, input, lines_sent, may_break, pending, peer, awaits_answer, is_over });
    }

    /// A restore takes back lines that the commands have sent, so their users end them.
    pub fn end_streams(&mut self) {
        self.streams.iter_mut().filter(|stream| !stream.is_creating()).for_each(|stream| stream.is_over = true);
    }

    fn end_stream(&mut self, number: usize) {
        let stream = &mut self.streams[number];
        stream.is_over = true;
        stream.peer.take().into_iter().for_each(|peer| self.net.hang_up(peer));
    }

    pub fn move_stream(&mut self, number: usize) {
        let stream = &mut self.streams[number];
        if stream.is_over {
            return;
        }
        if stream.peer.is_none() {
            if self.server.engine.is_none() {
                return self.net.after(REDIAL_PAUSE, Event::Stream(number));
            }
            stream.peer = Some(self.net.connect(Dialler::Stream(number)));
            if matches!(stream.pending, None | Some((_, Change::AddTasks { .. }))) {
                let (id, open) = (self.net.request_id(), self.set_input(number, InputState::Open));
                return self.send_on_stream(number, id, open);
            }
        }
        if stream.pending.is_none() {
            let Some(change) = self.next_on_stream(number) else { return self.end_stream(number) };
            self.streams[number].pending = Some((self.net.request_id(), change));
        }
        let (id, change) = self.streams[number].pending.clone().expect("it was just set");
        self.send_on_stream(number, id, change);
    }

    fn set_input(&self, number: usize, state: InputState) -> Change {
        let stream = &self.streams[number];
        Change::SetInput { app: self.apps[stream.app].id.expect("it has been created"), input: stream.input, state }
    }

    /// None if the command is killed.
    fn next_on_stream(&mut self, number: usize) -> Option<Change> {
        let stream = &self.streams[number];
        if stream.may_break && self.net.one_in(8) {
            self.net.count("an input stream breaks");
            return self.net.rng.bool().then(|| self.set_input(number, InputState::Broken("a bad line".into())));
        }
        let app = &self.apps[stream.app];
        let rest = &app.plan.starts[stream.lines_sent..];
        if rest.is_empty() {
            return Some(self.set_input(number, InputState::Closed));
        }
        let tasks = rest[..self.net.rng.usize(1..=rest.len().min(5))].to_vec();
        Some(Change::AddTasks { app: app.id.expect("it has been created"), tasks, direct: true })
    }

    fn send_on_stream(&mut self, number: usize, id: RequestId, change: Change) {
        let stream = &mut self.streams[number];
        let peer = stream.peer.expect("it has connected");
        stream.awaits_answer = true;
        self.net.send_up(peer, Input::Call(peer, Role::Admin, Call { id, request: Request::Change(change) }));
        if self.net.one_in(16) {
            self.net.reset(peer);
        }
    }

    pub fn hear_on_stream(&mut self, number: usize, peer: PeerId, message: Option<FromServer>) -> Checked {
        let stream = &mut self.streams[number];
        if stream.is_over || stream.peer != Some(peer) {
            return Ok(());
        }
        let was_awaited = std::mem::take(&mut stream.awaits_answer);
        let (id, answer) = match message {
            Some(FromServer::Answer(id, answer)) if was_awaited => (id, answer),
            Some(other) => return Err(Check::Answers.violated(format!("a client got {other:?}"))),
            None => {
                stream.peer = None;
                if was_awaited {
                    self.net.after(REDIAL_PAUSE, Event::Stream(number));
                }
                return Ok(());
            }
        };
        let app = stream.app;
        let is_unwritable = matches!(&answer, Err(Refusal { kind: RefusalKind::Unwritable, .. }));
        if is_unwritable && stream.is_creating() {
            self.net.after(4 * REDIAL_PAUSE, Event::Stream(number));
            return Ok(());
        }
        match (stream.pending.take_if(|(pending, _)| *pending == id).map(|(_, change)| change), answer) {
            (Some(Change::CreateApp { tasks, .. }), answer) => {
                stream.lines_sent = tasks.len();
                let id = self.note_created(app, tasks.len(), answer)?;
                (self.apps[app].id, self.apps[app].acknowledged.has_stream) = (Some(id), true);
            }
            (None, Ok(_)) => self.apps[app].acknowledged.has_stream = true,
            (Some(Change::AddTasks { tasks, .. }), Ok(_)) => {
                stream.lines_sent += tasks.len();
                let starts = &mut self.apps[app].acknowledged.starts;
                *starts = stream.lines_sent.max(*starts);
            }
            (_, answer) => {
                let has_clashed = matches!(&answer, Err(Refusal { kind: RefusalKind::Clash, .. }));
                ensure!(!has_clashed, Check::Once, "a stream got {answer:?}");
                self.end_stream(number);
                return Ok(());
            }
        }
        self.net.within(LONGEST_HOLD, Event::Stream(number));
        Ok(())
    }
}
