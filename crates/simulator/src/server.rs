//! The server's loop around the real engine, with a crash possible between any two of its steps.

use crate::checks::{Check, Checked};
use crate::faults::Mishap;
use crate::network::{Event, HOST_TIMEOUT};
use crate::world::World;
use scalebox_engine::{Config, Effect, Engine, Input, MILLISECOND, Micros, Now, PeerId, Stored};
use scalebox_model::WallTime;
use scalebox_protocol::{Call, FromServer, Query, Reply, Request, RequestId, ServerView, ToAgent};
use scalebox_store::InMemory;

const LINGER: Micros = 8 * MILLISECOND;
const PROBE_PAUSE: Micros = 100 * MILLISECOND;
/// One commit in this many is followed by an audit of the whole store, and fewer where that holds more tasks.
const COMMITS_PER_AUDIT: u32 = 24;
const TASKS_IN_A_SMALL_SEED: u32 = 50;

pub struct Server {
    pub disk: InMemory,
    pub engine: Option<Engine>,
    /// The crash comes after this many more steps.
    pub steps_left: Option<u32>,
    pub wall_offset: i64,
    pub is_stopping: bool,
    /// Counts the processes that have ended, which take their threads and their commands' results with them.
    pub process: u32,
    /// So that lists of a few tasks, and jobs on a few rows, take several turns.
    pub has_tiny_pieces: bool,
    started: Micros,
    batch_began: Option<Micros>,
    next_turn: Option<Micros>,
}

pub fn config(unwritable: Option<String>) -> Config {
    let server = ServerView { unwritable, listen: Some("simulated".into()), ..ServerView::default() };
    Config { host_timeout: HOST_TIMEOUT, default_data_root: "/data".into(), server, apps_kept_in_memory: 0 }
}

impl Server {
    pub fn new(disk: InMemory) -> Self {
        Self {
            disk,
            engine: None,
            steps_left: None,
            wall_offset: 1_800_000_000_000_000,
            is_stopping: false,
            process: 0,
            has_tiny_pieces: false,
            started: 0,
            batch_began: None,
            next_turn: None,
        }
    }

    pub fn clock(&self, now: Micros) -> Now {
        Now { monotonic: now - self.started, wall: WallTime(self.wall_offset + now as i64) }
    }

    pub fn is_read_only(&self) -> bool {
        self.engine.as_ref().is_some_and(|engine| engine.config().server.unwritable.is_some())
    }

    /// Whether it is up, and the store shows only what is durable.
    pub fn is_at_rest(&self) -> bool {
        self.engine.as_ref().is_some_and(|engine| !engine.has_uncommitted()) && !self.is_read_only()
    }

    /// Whether it is at rest, and no part of a scheduling pass is left for the next turn.
    fn has_scheduled_all(&self, now: Micros) -> bool {
        let deadline = self.engine.as_ref().and_then(Engine::next_deadline);
        self.is_at_rest() && deadline.is_none_or(|deadline| deadline > self.clock(now).monotonic)
    }

    /// A batch of the checker's own, whose writes do not count towards a disk that fills.
    fn inspect(&mut self, now: Micros, act: impl FnOnce(&mut Engine, Now) -> Stored<()>) -> Checked<Vec<Effect>> {
        let now = self.clock(now);
        let engine = self.engine.as_mut().expect("only a server that is up is inspected");
        let statements_left = self.disk.fill_after(None);
        act(engine, now)?;
        let effects = if engine.has_uncommitted() { engine.commit()? } else { Vec::new() };
        self.disk.fill_after(statements_left);
        Ok(effects)
    }

    pub fn wake_all(&mut self, now: Micros) -> Checked<Vec<Effect>> {
        self.inspect(now, |engine, now| {
            engine.wake_all();
            engine.schedule(now)
        })
    }

    /// For the checker, between two batches. No scheduling pass follows, so asking wakes nothing.
    pub fn query(&mut self, now: Micros, query: Query) -> Checked<Reply> {
        let call = Call { id: RequestId([0; 16]), request: Request::Query(query) };
        let input = Input::Call(PeerId(u64::MAX), scalebox_model::Role::Admin, call);
        match self.inspect(now, |engine, now| engine.apply(now, input))?.pop() {
            Some(Effect::Send(_, FromServer::Answer(_, Ok(reply)))) => Ok(reply),
            other => Err(Check::Answers.violated(format!("a query gave {other:?}"))),
        }
    }
}

impl World {
    /// As a new process, or after a store error or its end in the same one.
    pub fn load_engine(&mut self, unwritable: Option<String>) -> Checked {
        self.load_unaudited(unwritable)?;
        if self.server.is_at_rest() { self.audit() } else { Ok(()) }
    }

    pub fn load_unaudited(&mut self, unwritable: Option<String>) -> Checked {
        self.net.note(format_args!("the engine is loaded, unwritable: {unwritable:?}"));
        let config = config(unwritable);
        self.server.started = self.net.now;
        let engine = Engine::load(Box::new(self.server.disk.writer()), config, self.server.clock(self.net.now));
        let engine = self.server.engine.insert(engine.map_err(|(_, error)| error)?);
        if self.server.has_tiny_pieces {
            engine.set_rows_per_turn(2);
        }
        self.plan_turn(self.net.now);
        Ok(())
    }

    fn drop_engine(&mut self) {
        self.server.engine.take().into_iter().for_each(|engine| engine.into_store().rollback());
        (self.server.batch_began, self.server.is_stopping) = (None, false);
        self.net.close_all();
        self.provider.note_engine_gone();
        self.ledger.promises.clear();
    }

    pub fn drop_process(&mut self, how: &'static str) {
        self.net.note(format_args!("{how}"));
        self.net.count(how);
        self.drop_engine();
        self.server.process += 1;
    }

    fn end_process(&mut self, how: &'static str) {
        self.drop_process(how);
        self.net.within(3 * HOST_TIMEOUT, Event::Mishap(Mishap::ServerStarts));
    }

    fn crashes_now(&mut self) -> bool {
        let crashes = self.server.steps_left == Some(0);
        self.server.steps_left = self.server.steps_left.and_then(|steps| steps.checked_sub(1));
        if crashes {
            self.end_process("the server crashes");
        }
        crashes
    }

    /// None if the server is down, or the step has ended its engine.
    fn step<T>(&mut self, step: impl FnOnce(&mut Engine, Now) -> Stored<T>) -> Checked<Option<T>> {
        if self.server.engine.is_none() || self.crashes_now() {
            return Ok(None);
        }
        let (now, was_read_only) = (self.server.clock(self.net.now), self.server.is_read_only());
        match step(self.server.engine.as_mut().expect("it was just seen"), now) {
            Ok(result) => Ok(Some(result)),
            Err(error) if error.0.contains("disk is full") && !was_read_only => {
                self.net.count("a write fails");
                self.drop_engine();
                self.load_engine(Some(error.0)).map(|()| None)
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn serve(&mut self, input: Input) -> Checked {
        if self.step(|engine, now| engine.apply(now, input))?.is_some() {
            let reading_time = self.net.a_while(MILLISECOND);
            self.plan_turn(self.net.now + reading_time);
        }
        Ok(())
    }

    fn plan_turn(&mut self, at: Micros) {
        let at = at.max(self.net.now);
        if self.server.next_turn.is_none_or(|planned| at < planned) {
            self.server.next_turn = Some(at);
            self.net.after(at - self.net.now, Event::ServerTurn);
        }
    }

    pub fn turn(&mut self) -> Checked {
        if self.server.next_turn.take_if(|planned| *planned <= self.net.now).is_none() {
            return Ok(());
        }
        if self.server.is_read_only() && self.step(|engine, _| Ok(engine.probe_store()))? == Some(true) {
            self.drop_engine();
            return self.load_engine(None);
        }
        let schedule = |engine: &mut Engine, now| {
            engine.schedule(now).map(|()| engine.has_uncommitted().then(|| engine.is_awaited()))
        };
        if let Some(is_awaited) = self.step(schedule)?.flatten()
            && (is_awaited || *self.server.batch_began.get_or_insert(self.net.now) + LINGER <= self.net.now)
        {
            self.commit()?;
        }
        let Some(engine) = &self.server.engine else { return Ok(()) };
        let timer = engine.next_deadline().map(|deadline| (self.server.started + deadline).max(self.net.now + 1));
        let probe = self.server.is_read_only().then_some(self.net.now + PROBE_PAUSE);
        if let Some(at) =
            [timer, probe, self.server.batch_began.map(|began| began + LINGER)].into_iter().flatten().min()
        {
            self.plan_turn(at);
        }
        Ok(())
    }

    fn commit(&mut self) -> Checked {
        let Some(mut effects) = self.step(|engine, _| engine.commit())? else { return Ok(()) };
        self.server.batch_began = None;
        // The checker's pass may hold room sooner than the engine would by itself, so some seeds go without it.
        if !self.net.seed.is_multiple_of(4) && self.server.has_scheduled_all(self.net.now) {
            effects.extend(self.check_wakeups()?);
        }
        match self.net.focus == Some(crate::Focus::Gangs) && self.server.has_scheduled_all(self.net.now) {
            true => self.check_backfill(&effects)?,
            false => self.ledger.promises.clear(),
        }
        let is_heartbeat = |effect: &Effect| matches!(effect, Effect::Send(_, FromServer::Agent(ToAgent::Heartbeat)));
        let is_idle = self.net.last_activity + HOST_TIMEOUT < self.net.now
            || effects.iter().all(is_heartbeat) && !effects.is_empty();
        let mut results = Vec::new();
        for effect in effects {
            if self.crashes_now() {
                return Ok(());
            }
            match effect {
                Effect::Send(peer, message) => {
                    self.witness(&message)?;
                    self.net.send_down(peer, message);
                }
                Effect::Close(peer) => self.net.close(peer),
                Effect::Exit => {
                    self.end_process("the server stops");
                    return Ok(());
                }
                Effect::Deliver { app, delivery, .. } => self.send_delivery(app, delivery),
                Effect::RunEndCommand(command) => results.push(self.run_end_command(&command)?),
                other => self.start_command(other)?,
            }
        }
        results.into_iter().try_for_each(|result| self.serve(result))?;
        let size = 1 + self.apps.iter().map(|app| app.plan.tasks.len() as u32).sum::<u32>() / TASKS_IN_A_SMALL_SEED;
        if !is_idle && self.net.one_in(COMMITS_PER_AUDIT * size) && self.server.is_at_rest() {
            self.audit()
        } else {
            Ok(())
        }
    }
}
