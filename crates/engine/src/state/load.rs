//! Building the engine from its store, and writing a batch's changes back.

use super::entities::*;
use super::table::Table;
use super::timers::Timer;
use crate::{Config, Engine, Now, SPECS, Store, StoreError, Stored, TaskState};
use scalebox_model::*;

impl Engine {
    /// Reads only the active work, so it takes no longer after ten million tasks than after ten. It gives the store
    /// back if it fails.
    pub fn load(store: Box<dyn Store>, config: Config, now: Now) -> Result<Self, (Box<dyn Store>, StoreError)> {
        macro_rules! table {
            ($kind:literal) => {
                match Table::load(&*store, $kind) {
                    Ok(table) => table,
                    Err(error) => return Err((store, error)),
                }
            };
        }
        let mut engine = Self {
            meta: table!("meta"),
            apps: table!("app"),
            modules: table!("module"),
            lanes: table!("lane"),
            slots: table!("slot"),
            hosts: table!("host"),
            clusters: table!("cluster"),
            cleanups: table!("cleanup"),
            tokens: table!("token"),
            remotes: table!("remote"),
            links: table!("link"),
            quotas: table!("quota"),
            kept_agents: table!("kept_agent"),
            pools: table!("pool"),
            store,
            config,
            now: 0,
            clock_offset: 0,
            wall: now.wall,
            timers: Default::default(),
            directory: Default::default(),
            flight: Default::default(),
            agenda: Default::default(),
            books: Default::default(),
            touched_vtasks: Default::default(),
            watchers: Default::default(),
            followers: Default::default(),
            outbox: Default::default(),
            stopping: false,
        };
        match engine.rebuild(now) {
            Ok(()) => Ok(engine),
            Err(error) => Err((engine.store, error)),
        }
    }

    fn rebuild(&mut self, now: Now) -> Stored<()> {
        if self.meta.is_empty() {
            self.meta.insert((), Meta { clock: (0, now.wall), ..Meta::default() });
            let head = self.next_id(|ids| &mut ids.host);
            self.hosts.insert(head, Host { status: HostStatus::Away, ..Host::declared(HEAD_HOST, LOCAL_CLUSTER) });
        }
        let (saved_clock, saved_wall) = self.meta[&()].clock;
        let clock = saved_clock + now.wall.0.saturating_sub(saved_wall.0).max(0) as u64;
        self.clock_offset = clock.wrapping_sub(now.monotonic);
        self.set_clock(now);
        self.agenda.answers_since = self.now;

        for host in self.hosts.ids() {
            self.index_host(host);
            self.book_host(host);
        }
        for app in self.apps.ids() {
            self.load_spec(app)?;
        }
        for module in self.modules.ids() {
            self.shape_module(module);
        }
        for slot in self.slots.ids() {
            self.index_slot(slot);
        }
        for module in self.modules.ids() {
            self.rebuild_module(module)?;
        }
        for slot in self.slots.ids() {
            self.slots.live(&slot).queue.make_contiguous().sort();
            self.restore_claim(slot);
            self.file_slot(slot);
        }
        for cleanup in self.cleanups.ids() {
            self.count_cleanup(cleanup, 1);
        }
        for app in self.apps.ids() {
            self.rebuild_app(app);
        }
        self.timers.set(Timer::RetriesDue, self.now);
        self.timers.set(Timer::Deliver, self.now);
        self.review_soon();
        Ok(())
    }

    pub(crate) fn rebuild_module(&mut self, id: ModuleId) -> Stored<()> {
        let module = &self.modules[&id];
        let (app, counts) = (module.app, module.shown_counts());
        self.apps.live(&app).open_tasks += counts.unfinished();
        self.apps.live(&app).leased_tasks += counts.queued + counts.running;
        self.modules.live(&id).asleep = counts.unfinished() == 0;
        for state in [TaskState::Queued, TaskState::Running] {
            if self.modules[&id].count(state) > 0 {
                for task in self.store.tasks_in_state(id, state)? {
                    self.restore_lease(task);
                }
            }
        }
        self.rebuild_progress(id)?;
        self.rebuild_resuming(id)?;
        self.wake_module(id);
        self.watch_health(id);
        Ok(())
    }

    pub(crate) fn rebuild_app(&mut self, id: AppId) {
        // Versions must differ from those that a watcher saw before the restart.
        self.apps.live(&id).version = self.now;
        let app = &self.apps[&id];
        if !app.chores.is_empty() {
            self.directory.apps_with_chores.insert(id);
        }
        if !app.open_inputs.is_empty() {
            self.timers.set(Timer::InputsOrphaned, self.now + crate::control::INPUT_GRACE);
        }
        self.note_activity(id);
        self.note_arrival(id);
    }

    pub(crate) fn load_spec(&mut self, app: AppId) -> Stored<()> {
        let spec = self.store.document(SPECS, &app.to_string())?;
        let spec = spec.ok_or_else(|| StoreError(format!("the spec of app {app} is missing from the store")))?;
        self.adopt_spec(app, serde_json::from_str(&spec)?);
        Ok(())
    }

    pub(crate) fn put_spec(&mut self, app: AppId, spec: Option<&AppSpec>) -> Stored<()> {
        let value = spec.map(serde_json::to_string).transpose()?;
        self.store.put_document(SPECS, &app.to_string(), value.as_deref())
    }

    pub(crate) fn has_unsaved(&self) -> bool {
        self.meta.has_unsaved()
            || self.apps.has_unsaved()
            || self.modules.has_unsaved()
            || self.lanes.has_unsaved()
            || self.slots.has_unsaved()
            || self.hosts.has_unsaved()
            || self.clusters.has_unsaved()
            || self.cleanups.has_unsaved()
            || self.remotes.has_unsaved()
            || self.links.has_unsaved()
            || self.quotas.has_unsaved()
            || self.kept_agents.has_unsaved()
            || self.pools.has_unsaved()
            || self.tokens.has_unsaved()
    }

    pub(crate) fn save(&mut self) -> Stored<()> {
        self.save_starts()?;
        if self.meta.has_unsaved() {
            self.meta.edit(&()).clock = (self.now, self.wall);
        }
        let store = &mut *self.store;
        self.meta.save(store)?;
        self.apps.save(store)?;
        self.modules.save(store)?;
        self.lanes.save(store)?;
        self.slots.save(store)?;
        self.hosts.save(store)?;
        self.clusters.save(store)?;
        self.cleanups.save(store)?;
        self.remotes.save(store)?;
        self.links.save(store)?;
        self.quotas.save(store)?;
        self.kept_agents.save(store)?;
        self.pools.save(store)?;
        self.tokens.save(store)
    }
}
