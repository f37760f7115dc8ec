//! The deterministic state machine that decides what runs where.
//!
//! A batch is any number of [`Engine::apply`] and [`Engine::schedule`] calls and then one [`Engine::commit`], which
//! gives the batch's effects only once its writes are durable. After a store error the engine is spent: roll the
//! store back and [`Engine::load`] again.

mod control;
mod fleet;
mod place;
mod provision;
mod remote;
mod report;
mod schedule;
mod shared;
mod state;
mod store;
mod tasks;
mod vtasks;

pub use control::authorize;
pub use provision::{Departed, Errand, Finding, JOB_LABEL, Listed, Login, NODE_LABEL, Queue, Ticket};
pub use state::task::*;
pub use state::vtask::*;
pub use store::*;

use scalebox_model::*;
use scalebox_protocol::{Call, FromAgent, FromServer, Read, Refusal, RequestId, ServerView};
use state::entities::*;
use state::table::Table;
use state::timers::{Timer, Timers};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// Microseconds on a clock that never goes back.
pub type Micros = u64;
pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub monotonic: Micros,
    pub wall: WallTime,
}

/// One connection to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerId(pub u64);

#[derive(Clone, Debug)]
pub struct Config {
    pub host_timeout: Micros,
    /// The data root of a cluster that declares none.
    pub default_data_root: String,
    pub server: ServerView,
    /// Beyond this many, apps with nothing left to do are kept in the store alone.
    pub apps_kept_in_memory: usize,
}

#[derive(Clone, Debug)]
pub enum Input {
    /// From a client, with the role of its token.
    Call(PeerId, Role, Call),
    /// The server admits a `Hello` as `h0` only from its own machine.
    Agent(PeerId, FromAgent),
    Gone(PeerId),
    /// What came of an [`Effect::Deliver`] whose last task had the number `last`.
    Delivered {
        app: AppId,
        server: String,
        last: u64,
        answer: scalebox_protocol::Answer,
    },
    /// What came of an [`Effect::Errand`]. An error is in the tool's own words.
    ErrandDone(Ticket, Result<Finding, String>),
    /// The engine has no randomness of its own, so the server makes a token and the engine keeps its fingerprint.
    AddToken {
        role: Role,
        fingerprint: String,
    },
    /// End `h0`'s tasks, then give [`Effect::Exit`].
    Stop,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Send(PeerId, FromServer),
    Close(PeerId),
    /// Answer from the store. A task may read only its own app.
    Read {
        peer: PeerId,
        id: RequestId,
        read: Read,
        only_app: Option<AppId>,
    },
    ShipCode {
        peer: PeerId,
        runner: RunnerId,
        directory: String,
    },
    /// Close the connections that this token admitted.
    Revoked(TokenId),
    Deliver {
        app: AppId,
        server: String,
        token: String,
        delivery: scalebox_protocol::Delivery,
    },
    Errand(Ticket, Box<Errand>),
    Exit,
}

/// Why a request did not go through. A handler refuses before it changes anything.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Store(#[from] StoreError),
}

type Handled<T> = Result<T, Fault>;

pub struct Engine {
    store: Box<dyn Store>,
    pub config: Config,
    /// The engine's own clock. It goes on across restarts, so that stored deadlines hold.
    now: Micros,
    clock_offset: Micros,
    wall: WallTime,
    timers: Timers,

    meta: Table<(), Meta>,
    apps: Table<AppId, App, AppLive>,
    modules: Table<ModuleId, Module, ModuleLive>,
    /// How many tasks are ready in each lane that has any.
    lanes: Table<(ModuleId, Lane), u64>,
    slots: Table<SlotId, Slot, SlotLive>,
    hosts: Table<HostId, Host, HostLive>,
    clusters: Table<String, ClusterSpec>,
    cleanups: Table<CleanupId, PendingCleanup>,
    tokens: Table<TokenId, Token>,
    /// Other servers' tokens, by the names given to them here.
    remotes: Table<String, String>,
    links: Table<(AppId, String), remote::Link, remote::LinkLive>,
    /// By cluster and short name.
    kept_agents: Table<(String, String), provision::KeptAgent, provision::KeptAgentLive>,
    /// The Slurm jobs of each cluster that has had a backend.
    pools: Table<String, provision::Pool, provision::PoolLive>,
    /// Limits by project.
    quotas: Table<String, Resources>,

    directory: Directory,
    flight: tasks::Flight,
    agenda: schedule::Agenda,
    books: place::Books,
    /// The vtasks that the current input has touched. They are settled and written when it ends.
    touched_vtasks: BTreeMap<VtaskId, Vtask>,
    watchers: report::Watchers,
    followers: report::Followers,
    outbox: Outbox,
    stopping: bool,
}

/// Look-ups that are derived from the tables.
#[derive(Default)]
struct Directory {
    runners: BTreeMap<RunnerId, SlotId>,
    agents: BTreeMap<PeerId, HostId>,
    /// By cluster and short name.
    hosts: BTreeMap<(String, String), HostId>,
    inputs: BTreeMap<(AppId, InputId), PeerId>,
    apps_with_chores: BTreeSet<AppId>,
    /// The apps in memory, in the order in which they are looked at for shelving, and how many looks are due.
    arrivals: VecDeque<AppId>,
    looks_due: usize,
}

#[derive(Default)]
struct Outbox {
    effects: Vec<Effect>,
    confirmed: BTreeMap<PeerId, Vec<AttemptId>>,
    awaited: bool,
}

impl Engine {
    pub fn apply(&mut self, now: Now, input: Input) -> Stored<()> {
        self.set_clock(now);
        match input {
            Input::Agent(peer, message) if self.is_read_only() => self.turn_agent_away(peer, &message),
            Input::Call(peer, role, call) => self.on_call(control::Caller::client(peer, role), call)?,
            Input::Agent(peer, message) => self.on_agent_message(peer, message)?,
            Input::Gone(peer) => {
                self.on_agent_gone(peer)?;
                self.on_client_gone(peer);
            }
            Input::AddToken { role, fingerprint } => self.add_token(role, fingerprint),
            Input::Delivered { .. } | Input::ErrandDone(..) if self.is_read_only() => {}
            Input::ErrandDone(ticket, result) => self.on_errand_done(ticket, result)?,
            Input::Delivered { app, server, last, answer } => self.on_delivered(app, server, last, answer)?,
            Input::Stop => {
                self.purge_before_stop()?;
                self.on_stop();
            }
        }
        self.settle_vtasks()
    }

    /// Acts on the deadlines that have passed, does a bounded piece of any long job, and hands out work.
    pub fn schedule(&mut self, now: Now) -> Stored<()> {
        self.set_clock(now);
        while let Some(timer) = self.timers.pop_due(self.now) {
            if !self.is_read_only() || timer == Timer::StopOverdue {
                self.on_timer(timer)?;
                self.settle_vtasks()?;
            }
        }
        if !self.is_read_only() {
            self.do_chores()?;
            self.dispatch()?;
        }
        self.answer_watchers()?;
        if self.is_read_only() { Ok(()) } else { self.shelve_idle_apps() }
    }

    /// Whether someone is kept waiting until this batch commits. If not, it may linger and grow.
    pub fn is_awaited(&self) -> bool {
        self.outbox.awaited
    }

    pub fn has_uncommitted(&self) -> bool {
        !self.outbox.effects.is_empty()
            || !self.outbox.confirmed.is_empty()
            || !self.is_read_only() && (self.store.has_writes() || self.has_unsaved())
    }

    pub fn commit(&mut self) -> Stored<Vec<Effect>> {
        if !self.is_read_only() {
            self.save()?;
            self.store.commit()?;
        }
        let Outbox { mut effects, confirmed, .. } = std::mem::take(&mut self.outbox);
        let confirm =
            |(peer, attempts)| Effect::Send(peer, FromServer::Agent(scalebox_protocol::ToAgent::Confirm(attempts)));
        effects.extend(confirmed.into_iter().map(confirm));
        Ok(effects)
    }

    /// When [`Engine::schedule`] is next due, on the caller's monotonic clock.
    pub fn next_deadline(&self) -> Option<Micros> {
        let deadline = if self.has_chores() && !self.is_read_only() { Some(self.now) } else { self.timers.next() };
        deadline.map(|deadline| deadline.wrapping_sub(self.clock_offset))
    }

    pub fn into_store(self) -> Box<dyn Store> {
        self.store
    }

    /// While its store cannot be written, the engine answers queries and does nothing else. It must be loaded anew
    /// when the store has room again.
    fn is_read_only(&self) -> bool {
        self.config.server.unwritable.is_some()
    }

    /// Whether the store takes writes again. It tries a sizeable one, so that the next batch is likely to fit.
    pub fn probe_store(&mut self) -> bool {
        let filler = "0".repeat(256 << 10);
        let mut write = |value| self.store.put_document("probe", "", value).and_then(|()| self.store.commit());
        let is_writable = write(Some(&filler)).and_then(|()| write(None)).is_ok();
        self.store.rollback();
        is_writable
    }

    fn set_clock(&mut self, now: Now) {
        self.now = now.monotonic.wrapping_add(self.clock_offset);
        self.wall = now.wall;
    }

    fn emit(&mut self, effect: Effect) {
        self.outbox.awaited = true;
        self.outbox.effects.push(effect);
    }

    /// A host that is not connected misses the message. What it still needs is sent again after its next `Hello`.
    fn tell(&mut self, host: HostId, message: scalebox_protocol::ToAgent) {
        if let Some(peer) = self.hosts[&host].live.peer {
            self.emit(Effect::Send(peer, FromServer::Agent(message)));
        }
    }

    fn next_id<T: From<u64>>(&mut self, counter: impl FnOnce(&mut LastIds) -> &mut u64) -> T {
        let last = counter(&mut self.meta.edit(&()).last_ids);
        *last += 1;
        T::from(*last)
    }
}

fn seconds(seconds: f64) -> Micros {
    (seconds.min(1e9) * SECOND as f64) as Micros
}

/// `first`, doubled `times` times, up to `most`.
fn back_off(first: Micros, times: u32, most: Micros) -> Micros {
    first.saturating_mul(1 << times.min(30)).min(most)
}
