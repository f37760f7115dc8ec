//! The real engine and store, with model hosts and a clock that moves only when a test moves it.
//!
//! Each step returns once the engine and the hosts have nothing more to tell each other. Tests name a task by its body.
//! In a list of tasks, `core:x@n1` is the body `x` for module `core` with the target host `n1`, and both the module and
//! the host may be left out. `work@n1` names a slot of module `work` on host `n1`.

mod batch;
mod client;
mod fleet;
mod host;
mod requests;
mod runs;
mod views;

pub use client::{add_to, create_semaphore, tasks, tasks_with};
pub use fleet::full_disk;
pub use requests::asking;
pub use scalebox_engine::{MILLISECOND, SECOND};
pub use scalebox_model::*;
pub use scalebox_protocol::*;

use host::Host;
use scalebox_engine::{CommandId, Config, Effect, Engine, Input, Micros, Now, PeerId, ProviderCommand};
use scalebox_store::InMemory;
use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub const HOST_TIMEOUT: Micros = 12 * SECOND;
const HEARTBEAT: Micros = HOST_TIMEOUT / 6;
/// Turns at one instant, past which the engine and the hosts are taken to go round in a circle.
const MOST_TURNS: usize = 1_000;

pub struct Scenario {
    /// A task that a test ends has run at least this long. By default that is too long for prefetch.
    pub run_time: Micros,
    /// Each step takes only one turn, so that the next falls between two pieces of long work.
    pub is_stepping: bool,
    has_tiny_pieces: bool,
    /// It takes effect at the next restart.
    pub config: Config,
    /// What the engine wants delivered to other servers.
    pub deliveries: Vec<Delivery>,
    /// The commands that the engine wants run to get hosts, unless the model batch system has nodes and answers them.
    pub commands: Vec<(CommandId, ProviderCommand)>,
    /// The `APP_OUTCOME` of each `on_end` so far, as in `stalled succeeded`.
    pub ends: String,
    /// Whether the engine has told the server's process to end.
    pub has_exited: bool,
    pub batch: batch::Batch,
    pub store: InMemory,
    engine: Engine,
    now: Micros,
    server_started: Micros,
    hosts: BTreeMap<String, Host>,
    /// The connection of the client that makes the test's requests.
    client: PeerId,
    answers: BTreeMap<RequestId, Answer>,
    last_id: u64,
    /// The bodies of all runs, in the order in which they started.
    starts: Vec<String>,
    _watchdog: mpsc::Sender<()>,
}

impl Scenario {
    /// Each host is a name and its amounts and labels, as in `["h0 cpu=2", "n1 gpu=1 zone=a"]`. It has one CPU unless
    /// it says otherwise. The first must be `h0`.
    pub fn new(hosts: &[&str]) -> Self {
        let config = Config {
            host_timeout: HOST_TIMEOUT,
            default_data_root: "/data".into(),
            server: ServerView { listen: Some("scenario".into()), ..ServerView::default() },
            apps_kept_in_memory: 128,
        };
        let store = InMemory::new().unwrap();
        let mut scenario = Self {
            run_time: 200 * MILLISECOND,
            is_stepping: false,
            has_tiny_pieces: false,
            engine: load(&store, &config, 0),
            config,
            deliveries: Vec::new(),
            commands: Vec::new(),
            ends: String::new(),
            has_exited: false,
            batch: Default::default(),
            store,
            now: 0,
            server_started: 0,
            hosts: BTreeMap::new(),
            client: PeerId(0),
            answers: BTreeMap::new(),
            last_id: 0,
            starts: Vec::new(),
            _watchdog: watchdog(),
        };
        hosts.iter().for_each(|host| scenario.join(host));
        scenario
    }

    /// More than four new tasks are a long list, and long work goes one row at a time.
    pub fn with_tiny_pieces(hosts: &[&str]) -> Self {
        let mut scenario = Self::new(hosts);
        (scenario.has_tiny_pieces, scenario.run_time) = (true, 0);
        scenario.restart();
        scenario
    }

    pub fn take_turns(&mut self, turns: usize) {
        (0..turns).for_each(|_| self.settle());
    }

    pub fn stop_stepping(&mut self) {
        self.is_stepping = false;
        self.settle();
    }

    /// Moves the clock, stopping at each of the engine's deadlines and at each heartbeat.
    pub fn advance(&mut self, time: Micros) {
        let end = self.now + time;
        while self.now < end {
            let heartbeat = (self.now / HEARTBEAT + 1) * HEARTBEAT;
            self.now = self.deadline().unwrap_or(end).min(heartbeat).min(end);
            if self.now == heartbeat {
                self.hosts.values_mut().for_each(|host| host.send(FromAgent::Heartbeat));
            }
            self.settle();
        }
    }

    /// The server stands still for this long, and then takes a turn before it has read any heartbeat.
    pub fn freeze_server(&mut self, time: Micros) {
        self.now += time;
        self.settle();
    }

    /// The server starts again from its store, and the hosts that were connected connect again.
    pub fn restart(&mut self) {
        self.replace_engine(load(&self.store, &self.config, self.now));
    }

    /// Goes back to the state of `backup`, a scenario that took this one's first steps and no others.
    pub fn restore(&mut self, backup: Scenario) {
        let mut restored = load(&backup.store, &self.config, self.now);
        restored.succeed(&self.engine).unwrap();
        self.store = backup.store;
        self.replace_engine(restored);
    }

    fn replace_engine(&mut self, engine: Engine) {
        (self.engine, self.server_started) = (engine, self.now);
        if self.has_tiny_pieces {
            self.engine.set_rows_per_turn(4);
        }
        self.client = PeerId(self.next_id());
        let connected = self.hosts.iter().filter(|(_, host)| host.peer.is_some());
        let connected: Vec<_> = connected.map(|(name, _)| name.clone()).collect();
        self.hosts.values_mut().for_each(Host::disconnect);
        self.settle();
        connected.iter().for_each(|host| self.reconnect(host));
    }

    pub fn input(&mut self, input: Input) {
        self.engine.apply(self.clock(), input).unwrap();
        self.settle();
    }

    fn settle(&mut self) {
        for _ in 0..MOST_TURNS {
            let now = self.clock();
            for input in self.run_batch() {
                self.engine.apply(now, input).unwrap();
            }
            for host in self.hosts.values_mut() {
                self.starts.extend(host.proceed(self.now));
                for input in std::mem::take(&mut host.outbox) {
                    self.engine.apply(now, input).unwrap();
                }
            }
            self.engine.schedule(now).unwrap();
            let effects = self.engine.commit().unwrap();
            if effects.is_empty() && self.deadline().is_none_or(|deadline| deadline > self.now) {
                return;
            }
            effects.into_iter().for_each(|effect| self.carry_out(effect));
            if self.is_stepping {
                return;
            }
        }
        panic!("the engine and the hosts never come to rest; the slots are now: {}", self.slots());
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Send(_, FromServer::Answer(id, answer)) => _ = self.answers.insert(id, answer),
            Effect::Send(peer, FromServer::Agent(message)) => {
                if let Some(host) = self.host_of(peer) {
                    host.obey(message);
                }
            }
            Effect::Send(peer, FromServer::Refused(_)) | Effect::Close(peer) => {
                if let Some(host) = self.host_of(peer) {
                    host.disconnect();
                }
            }
            Effect::Read { id, read, only_app, .. } => {
                self.answers.insert(id, self.store.reader().read(read, only_app));
            }
            Effect::Deliver { delivery, .. } => self.deliveries.push(delivery),
            Effect::ProviderCommand(id, command) if self.batch.has_nodes() => self.batch.obey(id, *command, self.now),
            Effect::ProviderCommand(id, command) => self.commands.push((id, *command)),
            Effect::RunEndCommand(command) => self.ends = format!("{} {}", self.ends, command.outcome).trim().into(),
            Effect::Exit => self.has_exited = true,
            other => panic!("no scenario expects {other:?}"),
        }
    }

    fn host_of(&mut self, peer: PeerId) -> Option<&mut Host> {
        self.hosts.values_mut().find(|host| host.peer == Some(peer))
    }

    fn clock(&self) -> Now {
        Now { monotonic: self.now - self.server_started, wall: wall_time(self.now) }
    }

    fn deadline(&self) -> Option<Micros> {
        self.engine.next_deadline().map(|deadline| deadline.wrapping_add(self.server_started))
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Wraps the request with an id of its own.
    pub fn new_call(&mut self, request: Request) -> Call {
        Call { id: RequestId(u128::from(self.next_id()).to_le_bytes()), request }
    }
}

fn wall_time(now: Micros) -> WallTime {
    WallTime(1_800_000_000_000_000 + now as i64)
}

fn load(store: &InMemory, config: &Config, now: Micros) -> Engine {
    let now = Now { monotonic: 0, wall: wall_time(now) };
    Engine::load(Box::new(store.writer()), config.clone(), now).map_err(|(_, error)| error).unwrap()
}

/// A scheduling pass that never ends cannot be interrupted, so this ends the whole test binary and names the test.
fn watchdog() -> mpsc::Sender<()> {
    let (sender, receiver) = mpsc::channel();
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::thread::spawn(move || {
        if receiver.recv_timeout(Duration::from_secs(120)) == Err(RecvTimeoutError::Timeout) {
            // `eprintln!` would be captured with the test's output, which is lost at the exit.
            _ = std::io::Write::write_all(&mut std::io::stderr(), format!("\n{test} hangs\n").as_bytes());
            std::process::exit(1);
        }
    });
    sender
}
