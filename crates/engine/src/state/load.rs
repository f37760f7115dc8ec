//! Building the engine from its store, and writing a batch's changes back.

use super::{
    Allocations, Catalog, Config, Fleet, Host, INPUT_GRACE, ListPhase, Membership, Meta, Now, State, StateChange,
    Store, StoreError, Stored, Table, TaskState, Timer,
};
use scalebox_model::*;

impl State {
    /// Gives the store back if it fails.
    pub fn load(store: Box<dyn Store>, config: Config, now: Now) -> Result<Self, (Box<dyn Store>, StoreError)> {
        macro_rules! table {
            ($kind:literal) => {
                match Table::load(&*store, $kind) {
                    Ok(table) => table,
                    Err(error) => return Err((store, error)),
                }
            };
        }
        let mut state = Self {
            meta: table!("meta"),
            catalog: Catalog {
                apps: table!("app"),
                modules: table!("module"),
                lanes: table!("lane"),
                ..Catalog::default()
            },
            fleet: Fleet {
                clusters: table!("cluster"),
                hosts: table!("host"),
                slots: table!("slot"),
                cleanups: table!("cleanup"),
                ..Fleet::default()
            },
            allocations: Allocations { quotas: table!("quota"), ..Allocations::default() },
            tokens: table!("token"),
            remotes: table!("remote"),
            links: table!("link"),
            kept_agents: table!("kept_agent"),
            pools: table!("pool"),
            store,
            config,
            rows_per_turn: super::ROWS_PER_TURN,
            now: 0,
            clock_offset: 0,
            wall: now.wall,
            answers_since: 0,
            timers: Default::default(),
            in_flight: Default::default(),
            output_holds: Default::default(),
            touched_vtasks: Default::default(),
            groups: Default::default(),
            watchers: Default::default(),
            followers: Default::default(),
            outbox: Default::default(),
            changes: Vec::new(),
            stopping: false,
        };
        match state.rebuild(now) {
            Ok(()) => Ok(state),
            Err(error) => Err((state.store, error)),
        }
    }

    fn rebuild(&mut self, now: Now) -> Stored<()> {
        if self.meta.is_empty() {
            self.meta.insert((), Meta { clock: (0, now.wall), ..Meta::default() });
            let head = self.next_id(|ids| &mut ids.host);
            self.fleet
                .hosts
                .insert(head, Host { membership: Membership::Joined, ..Host::declared(HEAD_HOST, LOCAL_CLUSTER) });
        }
        let (saved_clock, saved_wall) = self.meta[&()].clock;
        let clock = saved_clock + now.wall.0.saturating_sub(saved_wall.0).max(0) as u64;
        self.clock_offset = clock.wrapping_sub(now.monotonic);
        self.set_clock(now);
        self.answers_since = self.now;
        if self.staged_list().is_some_and(|list| list.phase == ListPhase::Undecided) {
            self.edit_staged_list().phase = ListPhase::Rejected;
        }

        self.output_holds = super::OutputHolds::load(&*self.store)?;
        for host in self.fleet.hosts.ids() {
            self.index_host(host);
            self.book_host(host);
        }
        for app in self.catalog.apps.ids() {
            self.load_spec(app)?;
        }
        for module in self.catalog.modules.ids() {
            self.shape_module(module);
        }
        for slot in self.fleet.slots.ids() {
            self.index_slot(slot);
        }
        for module in self.catalog.modules.ids() {
            self.rebuild_module(module)?;
        }
        for id in self.fleet.slots.ids() {
            let slot = self.fleet.slots.live(&id);
            slot.queue.make_contiguous().sort();
            // A start that is under way counts from now, since the time that the server was down is not the slot's.
            (slot.started, slot.run_began) = (self.now, self.now);
            self.restore_claim(id);
            self.file_slot(id);
            let candidate = self.candidate(id);
            if !self.request_at(candidate).is_default() && !self.is_mixed(candidate.module) {
                self.shape_module(candidate.module);
            }
        }
        for lane in self.catalog.lanes.ids() {
            *self.catalog.lanes.live(&lane) = self.now;
            if !self.catalog.modules.contains_key(&lane.0) {
                self.catalog.gone_with_lanes.insert(lane.0);
            }
        }
        for cleanup in self.fleet.cleanups.ids() {
            self.count_cleanup(cleanup, 1);
        }
        for app in self.catalog.apps.ids() {
            self.rebuild_app(app)?;
        }
        self.timers.set(Timer::RetriesDue, self.now);
        self.timers.set(Timer::Deliver, self.now);
        Ok(())
    }

    pub fn rebuild_module(&mut self, id: ModuleId) -> Stored<()> {
        let module = &self.catalog.modules[&id];
        let (app, counts) = (module.app, module.shown_counts());
        self.catalog.apps.live(&app).open_tasks += counts.unfinished() - counts.blocked;
        self.catalog.apps.live(&app).leased_tasks += counts.queued + counts.running;
        self.catalog.modules.live(&id).asleep = counts.unfinished() == counts.blocked;
        for state in [TaskState::Queued, TaskState::Running] {
            if self.catalog.modules[&id].count(state) > 0 {
                for task in self.store.tasks_in_state(id, state, usize::MAX)? {
                    self.restore_lease(task);
                }
            }
        }
        self.rebuild_progress(id)?;
        self.note_verdicts(id);
        Ok(())
    }

    pub fn rebuild_app(&mut self, id: AppId) -> Stored<()> {
        // Versions must differ from those that a watcher saw before the restart.
        self.catalog.apps.live(&id).version = self.now;
        self.rebuild_bulk_jobs(id);
        if !self.app(id).open_inputs.is_empty() {
            self.timers.set(Timer::InputsOrphaned, self.now + INPUT_GRACE);
        }
        self.note(StateChange::AppActivity(id));
        self.note_arrival(id);
        self.rebuild_vtasks(id)
    }

    pub fn has_unsaved(&self) -> bool {
        self.meta.has_unsaved()
            || self.has_unsaved_groups()
            || self.catalog.apps.has_unsaved()
            || self.catalog.modules.has_unsaved()
            || self.catalog.lanes.has_unsaved()
            || self.fleet.slots.has_unsaved()
            || self.fleet.hosts.has_unsaved()
            || self.fleet.clusters.has_unsaved()
            || self.fleet.cleanups.has_unsaved()
            || self.remotes.has_unsaved()
            || self.links.has_unsaved()
            || self.allocations.quotas.has_unsaved()
            || self.kept_agents.has_unsaved()
            || self.pools.has_unsaved()
            || self.output_holds.has_unsaved()
            || self.tokens.has_unsaved()
    }

    pub fn save(&mut self) -> Stored<()> {
        self.save_starts()?;
        self.save_groups()?;
        if self.meta.has_unsaved() {
            self.meta.edit(&()).clock = (self.now, self.wall);
        }
        let store = &mut *self.store;
        self.meta.save(store)?;
        self.catalog.apps.save(store)?;
        self.catalog.modules.save(store)?;
        self.catalog.lanes.save(store)?;
        self.fleet.slots.save(store)?;
        self.fleet.hosts.save(store)?;
        self.fleet.clusters.save(store)?;
        self.fleet.cleanups.save(store)?;
        self.remotes.save(store)?;
        self.links.save(store)?;
        self.allocations.quotas.save(store)?;
        self.kept_agents.save(store)?;
        self.pools.save(store)?;
        self.output_holds.save(store)?;
        self.tokens.save(store)
    }
}
