//! Model clients. Each request has a connection of its own, and is sent again with the same id until it is answered.

use crate::checks::{Check, Checked, ensure};
use crate::link::RECEIVER;
use crate::network::{Dialler, Event, HOST_TIMEOUT};
use crate::world::World;
use scalebox_engine::{Input, MILLISECOND, Micros, PeerId};
use scalebox_model::{AppId, CPU, InputId, Role};
use scalebox_protocol::*;

const REDIAL_PAUSE: Micros = 100 * MILLISECOND;

pub struct Ask {
    /// The number of the app that it is about.
    app: usize,
    id: RequestId,
    change: Change,
    peer: Option<PeerId>,
    pub is_answered: bool,
}

impl World {
    pub fn ask(&mut self, app: usize, change: Change) {
        self.ledger.note_request(&mut self.apps[app], &change);
        let id = self.net.request_id();
        self.net.within(20 * MILLISECOND, Event::Ask(self.asks.len()));
        self.asks.push(Ask { app, id, change, peer: None, is_answered: false });
    }

    /// Creates the app with some of its start tasks. The rest follow when it exists.
    pub fn submit(&mut self, app: usize) {
        let plan = &self.apps[app].plan;
        match plan.cpu_quota.zip(plan.spec.project.clone()) {
            Some((cpu, project)) => {
                self.ask(app, Change::SetQuota { project, limits: [(CPU.into(), Some(cpu))].into() })
            }
            None => self.create(app),
        }
    }

    fn create(&mut self, app: usize) {
        let plan = &self.apps[app].plan;
        if plan.is_linked() {
            self.ask(app, Change::Remote(RemoteChange::AddServer { name: RECEIVER.into(), token: "token".into() }));
        } else if plan.is_streamed && self.net.rng.bool() {
            self.open_stream(app, true);
        } else {
            let creation = self.creation(app, None);
            self.ask(app, creation);
        }
    }

    /// No task may run before its app has its link.
    pub fn creation(&mut self, app: usize, input: Option<InputId>) -> Change {
        let plan = &self.apps[app].plan;
        let count = if plan.is_linked() { 0 } else { self.net.rng.usize(..=plan.starts.len()) };
        Change::CreateApp { spec: Box::new(plan.spec.clone()), tasks: plan.starts[..count].to_vec(), input }
    }

    pub fn note_created(&mut self, app: usize, starts: usize, answer: Answer) -> Checked<AppId> {
        let Ok(Reply::Created { app: id, added, .. }) = answer else {
            return Err(Check::Answers.violated(format!("a new app answered {answer:?}")));
        };
        ensure!(added.created == starts as u64, Check::Once, "a new app answered {added:?}");
        let acknowledged = &mut self.apps[app].acknowledged;
        (acknowledged.exists, acknowledged.starts) = (true, starts);
        Ok(id)
    }

    /// Submitting a list again is safe.
    pub fn add_all_starts(&mut self, number: usize, may_break: bool) {
        let app = &self.apps[number];
        if app.plan.is_streamed {
            return self.open_stream(number, may_break);
        }
        let (id, tasks) = (app.id.expect("it has been created"), app.plan.starts.clone());
        self.ask(number, Change::AddTasks { app: id, tasks, direct: true });
    }

    pub fn dial(&mut self, number: usize) {
        if self.server.engine.is_none() {
            return self.net.after(REDIAL_PAUSE, Event::Ask(number));
        }
        let (ask, peer) = (&mut self.asks[number], self.net.connect(Dialler::Client(number)));
        ask.peer = Some(peer);
        let call = Call { id: ask.id, request: Request::Change(ask.change.clone()) };
        self.net.send_up(peer, Input::Call(peer, Role::Admin, call));
        match self.net.rng.u32(..16) {
            0 => self.net.reset(peer),
            // It gives up on a connection whose request is still on its way.
            1 => self.net.within(HOST_TIMEOUT / 50, Event::FromServer(peer, None)),
            _ => {}
        }
    }

    pub fn hear_answer(&mut self, number: usize, peer: PeerId, message: Option<FromServer>) -> Checked {
        let ask = &mut self.asks[number];
        if ask.peer.take_if(|current| *current == peer).is_none() {
            return Ok(());
        }
        self.net.hang_up(peer);
        let answer = match message {
            None | Some(FromServer::Answer(_, Err(Refusal { kind: RefusalKind::Unwritable, .. }))) => {
                let pause = if message.is_some() { REDIAL_PAUSE } else { self.net.a_while(REDIAL_PAUSE) };
                self.net.after(pause, Event::Ask(number));
                return Ok(());
            }
            Some(FromServer::Answer(id, answer)) if id == ask.id => answer,
            other => return Err(Check::Answers.violated(format!("a client got {other:?}"))),
        };
        ask.is_answered = true;
        let app = ask.app;
        match (&ask.change, answer) {
            (Change::CreateApp { tasks, .. }, answer) => {
                let starts = tasks.len();
                let id = self.note_created(app, starts, answer)?;
                if self.apps[app].plan.is_linked() {
                    let (to, stream) = (RemoteApp::Named(app.to_string()), self.net.rng.u64(..));
                    self.ask(app, Change::Remote(RemoteChange::Link { app: id, server: RECEIVER.into(), to, stream }));
                } else {
                    self.apps[app].id = Some(id);
                    self.add_all_starts(app, true);
                }
            }
            (Change::Remote(_) | Change::CreateClusters { .. }, Err(refusal)) => {
                return Err(Check::Answers.violated(refusal.message));
            }
            (Change::Remote(RemoteChange::AddServer { .. }), Ok(_)) => {
                let creation = self.creation(app, None);
                self.ask(app, creation);
            }
            (Change::Remote(RemoteChange::Link { app: id, .. }), Ok(_)) => {
                self.apps[app].id = Some(*id);
                self.add_all_starts(app, true);
            }
            (Change::CreateClusters { .. }, Ok(_)) => self.note_cluster_declared(),
            (Change::SetQuota { .. }, Ok(_)) => self.create(app),
            (change, Ok(reply)) => self.ledger.note_acknowledged(&mut self.apps[app], change, &reply)?,
            // In full flight, much of what users ask comes too late.
            (_, Err(refusal)) => ensure!(refusal.kind != RefusalKind::Clash, Check::Once, "{refusal}"),
        }
        Ok(())
    }
}
