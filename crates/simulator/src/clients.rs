//! Model clients. Each request has a connection of its own, and is sent again with the same id until it is answered.

use crate::checks::{Check, Checked, ensure};
use crate::network::{Dialler, Event, HOST_TIMEOUT};
use crate::world::World;
use scalebox_engine::{Input, MILLISECOND, Micros, PeerId};
use scalebox_model::{CPU, Role};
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
        let id = RequestId(self.net.rng.u128(..).to_le_bytes());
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
        let tasks = plan.starts[..self.net.rng.usize(..=plan.starts.len())].to_vec();
        self.ask(app, Change::CreateApp { spec: Box::new(plan.spec.clone()), tasks, input: None });
    }

    /// Submitting a list again is safe.
    pub fn add_all_starts(&mut self, number: usize) {
        let (id, tasks) = (self.apps[number].id, self.apps[number].plan.starts.clone());
        self.ask(number, Change::AddTasks { app: id.expect("it has been created"), tasks, direct: true });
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
            (Change::CreateApp { .. }, Err(refusal)) => return Err(Check::Answers.violated(refusal.message)),
            (Change::CreateApp { tasks, .. }, Ok(Reply::Created { app: id, added, .. })) => {
                ensure!(added.created == tasks.len() as u64, Check::Once, "a new app answered {added:?}");
                (self.apps[app].id, self.apps[app].starts_acknowledged) = (Some(id), tasks.len());
                self.add_all_starts(app);
            }
            (Change::SetQuota { .. }, Ok(_)) => self.create(app),
            (change, Ok(reply)) => self.ledger.note_acknowledged(&mut self.apps[app], change, &reply)?,
            // In full flight, much of what users ask comes too late.
            (_, Err(refusal)) => ensure!(refusal.kind != RefusalKind::Clash, Check::Once, "{refusal}"),
        }
        Ok(())
    }
}
