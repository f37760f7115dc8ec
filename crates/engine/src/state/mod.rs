//! All that the engine knows, and the only code that can touch its fields.
//!
//! Each mutator keeps the indexes true and records a [`StateChange`], so no caller has to remember whom to wake. A
//! record's saved part is a type of its own, and what a restart builds afresh is its `live` part.

mod allocations;
mod apps;
mod bulk_jobs;
mod candidates;
mod capacity;
mod changes;
mod claims;
mod cleanups;
mod clients;
mod clusters;
mod command_times;
mod devices;
mod gangs;
mod groups;
mod health;
mod history;
mod holds;
mod hosts;
mod id_map;
mod in_flight;
mod kept_agents;
mod lanes;
mod learned_memory;
mod lineage;
mod links;
mod load;
mod machines;
mod messages;
mod meta;
mod modules;
mod node_time;
mod outbox;
mod output_holds;
mod output_record;
mod pace;
mod pools;
mod progress;
mod provider;
mod quotas;
mod rank;
mod rests;
mod semaphores;
mod shapes;
mod sizes;
mod slots;
mod staged_list;
mod store;
mod table;
mod task;
mod time;
mod timers;
mod usage;
mod usual_span;
mod vtask;
mod vtask_counts;
mod vtasks;
mod waiters;

pub(crate) use allocations::*;
pub(crate) use apps::*;
pub(crate) use bulk_jobs::*;
pub(crate) use candidates::*;
pub(crate) use capacity::*;
pub(crate) use changes::*;
pub(crate) use claims::*;
pub(crate) use cleanups::*;
pub(crate) use clients::*;
pub use gangs::*;
pub(crate) use groups::*;
pub(crate) use health::*;
pub use history::*;
pub(crate) use holds::{HoldNews, Holds};
pub(crate) use hosts::*;
pub(crate) use in_flight::*;
pub(crate) use kept_agents::*;
pub(crate) use lanes::*;
pub(crate) use learned_memory::*;
pub use lineage::*;
pub(crate) use links::*;
pub(crate) use machines::*;
pub use messages::*;
pub(crate) use meta::*;
pub(crate) use modules::*;
pub(crate) use outbox::*;
pub(crate) use output_holds::*;
pub use output_record::*;
pub(crate) use pace::*;
pub(crate) use pools::*;
pub use provider::*;
pub(crate) use quotas::*;
pub(crate) use rank::*;
pub use rests::*;
pub(crate) use shapes::*;
pub(crate) use sizes::*;
pub(crate) use slots::*;
pub(crate) use staged_list::*;
pub use store::*;
pub(crate) use table::*;
pub use task::*;
pub use time::*;
pub(crate) use timers::*;
pub use vtask::*;
pub(crate) use vtask_counts::*;
pub(crate) use waiters::*;

use scalebox_model::*;
use scalebox_protocol::{RequestId, ServerView};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

#[derive(Clone, Debug)]
pub struct Config {
    pub host_timeout: Micros,
    /// The data root of a cluster that declares none.
    pub default_data_root: String,
    pub server: ServerView,
    /// Beyond this many, apps with nothing left to do are kept in the store alone.
    pub apps_kept_in_memory: usize,
}

/// About 40 ms of work. The command line sends lists in batches of this size.
const ROWS_PER_TURN: usize = 5_000;

pub(crate) struct State {
    store: Box<dyn Store>,
    config: Config,
    rows_per_turn: usize,
    /// The engine's own clock. It goes on across restarts, so that stored deadlines hold.
    now: Micros,
    clock_offset: Micros,
    wall: WallTime,
    timers: Timers,
    stopping: bool,

    meta: Table<(), Meta>,
    /// When the current generation of stored answers began.
    answers_since: Micros,
    catalog: Catalog,
    fleet: Fleet,
    in_flight: InFlight,
    output_holds: OutputHolds,
    allocations: Allocations,
    /// The vtasks that the current input has touched. They are settled and written when it ends.
    touched_vtasks: BTreeMap<VtaskId, (Vtask, Counted)>,
    groups: Groups,

    tokens: Table<TokenId, Token>,
    /// Other servers' tokens, by the names given to them here.
    remotes: Table<String, String>,
    links: Table<(AppId, String), Link, LinkLive>,
    kept_agents: Table<HostKey, KeptAgent, KeptAgentLive>,
    /// The batch jobs of each cluster that has had a backend.
    pools: Table<String, Pool, PoolLive>,
    watchers: Watchers,
    followers: Followers,

    outbox: Outbox,
    changes: Vec<StateChange>,
}

/// The apps in memory and their modules.
#[derive(Default)]
struct Catalog {
    apps: Table<AppId, App, AppLive>,
    modules: Table<ModuleId, Module, ModuleLive>,
    /// How many tasks are ready in each lane that has any, and since when it has had some.
    lanes: Table<(ModuleId, Lane), u64, Micros>,
    /// Modules that are gone. There may be very many lanes, so theirs go in pieces.
    gone_with_lanes: BTreeSet<ModuleId>,
    command_times: command_times::TimesByCommand,
    /// The client that holds each input stream open.
    inputs: BTreeMap<(AppId, InputId), PeerId>,
    /// The apps that each attempt has started.
    nested: BTreeSet<(AttemptId, AppId)>,
    apps_with_bulk_jobs: BTreeSet<AppId>,
    apps_with_vtask_scans: BTreeSet<AppId>,
    /// The requests that a bulk job will answer, each with its app and the peer that last sent it.
    owed_answers: BTreeMap<RequestId, (AppId, Option<PeerId>)>,
    /// The apps in the order in which they are looked at for archiving, and how many looks are due.
    arrivals: VecDeque<AppId>,
    looks_due: usize,
    /// Modules with a failure domain that is suspected or quarantined.
    suspicious: BTreeSet<ModuleId>,
    wait_queues: BTreeSet<ModuleId>,
    /// Modules that set `avoid`.
    avoiders: BTreeSet<ModuleId>,
    running_end_commands: usize,
}

/// Clusters, their hosts, and what is on those.
#[derive(Default)]
struct Fleet {
    clusters: Table<String, ClusterSpec>,
    hosts: Table<HostId, Host, HostLive>,
    slots: Table<SlotId, Slot, SlotLive>,
    cleanups: Table<CleanupId, PendingCleanup>,
    runners: BTreeMap<RunnerId, SlotId>,
    agents: BTreeMap<PeerId, HostId>,
    hosts_by_name: BTreeMap<HostKey, HostId>,
}

impl State {
    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    /// For rows that no count or index in memory depends on.
    pub fn store_mut(&mut self) -> &mut dyn Store {
        &mut *self.store
    }

    pub fn into_store(self) -> Box<dyn Store> {
        self.store
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// How many new rows one turn may write. Longer work is done in pieces, with other inputs in between.
    pub fn rows_per_turn(&self) -> usize {
        self.rows_per_turn
    }

    pub fn set_rows_per_turn(&mut self, rows: usize) {
        self.rows_per_turn = rows;
    }

    /// The size of a piece of longer work, which reads each row before it writes it and shares its turn.
    pub fn rows_per_piece(&self) -> usize {
        self.rows_per_turn.div_ceil(4)
    }

    /// While its store cannot be written, the engine answers queries and does nothing else. It must be loaded anew
    /// when the store has room again.
    pub fn is_read_only(&self) -> bool {
        self.config.server.unwritable.is_some()
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    pub fn begin_stopping(&mut self) {
        self.stopping = true;
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
