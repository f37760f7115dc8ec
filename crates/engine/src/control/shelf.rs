//! Apps with nothing left to do leave memory, and come back when a request names them. So memory, a restart and every
//! loop over apps follow the active work, however many apps there have been.
//!
//! A shelved app is two documents: its entities, and its line for lists. They stay when it comes back, and count only
//! while it is not in memory.

use super::subject::Subject;
use crate::state::entities::{App, Module, Slot};
use crate::{Engine, Stored};
use scalebox_model::*;
use scalebox_protocol::{AppView, Counts};
use serde::{Deserialize, Serialize};

const ENTITIES: &str = "shelved";
const VIEWS: &str = "shelved_view";
/// More than one, so that memory shrinks again after many apps were at work together.
const LOOKS_PER_ARRIVAL: usize = 4;

/// What `status` adds to the apps in memory.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Shelf {
    pub apps: u64,
    pub tasks: Counts,
    /// No app on the shelf is newer.
    newest: AppId,
}

impl Shelf {
    fn count(&mut self, tasks: Counts, by: fn(u64, u64) -> u64) {
        let Counts { succeeded, failed, cancelled, .. } = &mut self.tasks;
        (*succeeded, *failed) = (by(*succeeded, tasks.succeeded), by(*failed, tasks.failed));
        (*cancelled, self.apps) = (by(*cancelled, tasks.cancelled), by(self.apps, 1));
    }
}

#[derive(Serialize, Deserialize)]
struct Entities<A, M, S> {
    app: A,
    modules: Vec<(ModuleId, M)>,
    slots: Vec<(SlotId, S)>,
}

impl Engine {
    pub(crate) fn note_arrival(&mut self, app: AppId) {
        self.directory.arrivals.push_back(app);
        self.directory.looks_due += LOOKS_PER_ARRIVAL;
    }

    /// Call it only between passes, when no watcher waits for an app that has settled.
    pub(crate) fn shelve_idle_apps(&mut self) -> Stored<()> {
        for _ in 0..std::mem::take(&mut self.directory.looks_due).min(self.directory.arrivals.len()) {
            if self.directory.arrivals.len() <= self.config.apps_kept_in_memory {
                break;
            }
            match self.directory.arrivals.pop_front().filter(|app| self.apps.contains_key(app)) {
                Some(app) if self.is_dormant(app)? => self.shelve(app)?,
                busy => self.directory.arrivals.extend(busy),
            }
        }
        Ok(())
    }

    /// Whether nothing but a request can concern it.
    fn is_dormant(&self, id: AppId) -> Stored<bool> {
        let app = &self.apps[&id];
        let is_down = |module: &ModuleId| {
            let live = &self.modules[module].live;
            let stays_up = live.spec.service.is_some() || live.spec.launch.options.always_running;
            live.slots.running.is_empty() && (app.status.has_ended() || !stays_up)
        };
        let is_idle = app.live.open_tasks == 0 && app.chores.is_empty() && app.modules.iter().all(is_down);
        let is_linked = !app.open_inputs.is_empty() || !app.inflows.is_empty() || !self.link_views(id).is_empty();
        let has_files = !app.kept_vtasks.is_empty() || app.live.pending_cleanups.values().any(|count| *count > 0);
        if !is_idle || is_linked || has_files {
            return Ok(false);
        }
        // The loss of a host concerns these.
        let has_none = |status| self.store.vtasks_in_status(id, status, 1).map(|vtasks| vtasks.is_empty());
        Ok(self.module_with_role(id, VtaskRole::Head).is_none()
            || has_none(VtaskStatus::Running)? && has_none(VtaskStatus::Waiting)?)
    }

    fn shelve(&mut self, id: AppId) -> Stored<()> {
        let view = self.app_view(id)?;
        let mut line = serde_json::to_value(&view)?;
        line["created"] = serde_json::to_value(view.created.0)?;
        let modules = self.apps[&id].modules.clone();
        // It is about places that may be gone when the app is back.
        modules.iter().for_each(|module| self.modules.edit(module).health.clear());
        let entities = Entities {
            app: &*self.apps[&id],
            modules: modules.iter().map(|module| (*module, &*self.modules[module])).collect(),
            slots: modules.iter().flat_map(|id| self.slots_of(*id)).map(|slot| (slot, &*self.slots[&slot])).collect(),
        };
        let entities = serde_json::to_string(&entities)?;
        self.store.put_document(ENTITIES, &id.to_string(), Some(&entities))?;
        self.store.put_document(VIEWS, &id.to_string(), Some(&line.to_string()))?;
        let shelf = &mut self.meta.edit(&()).shelf;
        shelf.count(view.tasks, u64::strict_add);
        shelf.newest = shelf.newest.max(id);
        self.drop_entities(id)
    }

    /// Does nothing for an app that is in memory or does not exist.
    pub(crate) fn unshelve(&mut self, id: AppId) -> Stored<()> {
        if self.apps.contains_key(&id) {
            return Ok(());
        }
        let Some(entities) = self.store.document(ENTITIES, &id.to_string())? else { return Ok(()) };
        let Entities::<App, Module, Slot> { app, modules, slots } = serde_json::from_str(&entities)?;
        self.apps.insert(id, app);
        modules.into_iter().for_each(|(id, module)| self.modules.insert(id, module));
        self.load_spec(id)?;
        self.shape_app(id);
        for (id, slot) in slots {
            if self.hosts.contains_key(&slot.host) {
                self.slots.insert(id, slot);
                self.index_slot(id);
            }
        }
        for module in self.apps[&id].modules.clone() {
            self.rebuild_module(module)?;
            // Hosts may have joined meanwhile.
            if !self.apps[&id].status.has_ended() && !self.is_read_only() {
                self.declare_slots(module)?;
            }
        }
        self.rebuild_app(id);
        let tasks = self.app_view(id)?.tasks;
        self.meta.edit(&()).shelf.count(tasks, u64::strict_sub);
        Ok(())
    }

    pub(super) fn unshelve_subject(&mut self, subject: Subject) -> Stored<()> {
        if self.meta[&()].shelf.apps == 0 {
            return Ok(());
        }
        let app = match subject {
            Subject::App(app) => Some(app),
            Subject::Module(module) if !self.modules.contains_key(&module) => self.store.app_of_module(module)?,
            Subject::Module(_) | Subject::Slot(_) => None,
            Subject::Task(task) => self.task_if_any(task)?.map(|task| task.app),
            Subject::Vtask(vtask) => self.peek_vtask(vtask)?.map(|vtask| vtask.app),
            Subject::NewestApp => return self.unshelve_newest(),
            Subject::Inflow(_, stream) if self.apps.values().any(|app| app.inflows.contains_key(&stream)) => None,
            Subject::Inflow(name, _) => {
                let named = self.shelved_views()?.into_iter().filter(|app| app.name == name);
                named.max_by_key(|app| (!app.status.has_ended(), app.id)).map(|app| app.id)
            }
        };
        app.map_or(Ok(()), |app| self.unshelve(app))
    }

    pub(crate) fn unshelve_targets(&mut self, tasks: &[NewTask]) -> Stored<()> {
        tasks.iter().filter_map(|task| task.app).try_for_each(|app| self.unshelve(app))
    }

    /// Ids of deleted apps are passed only once.
    fn unshelve_newest(&mut self) -> Stored<()> {
        let mut newest = self.meta[&()].shelf.newest;
        while newest > self.apps.keys().next_back().copied().unwrap_or_default() {
            self.unshelve(newest)?;
            newest.0 -= 1;
            self.meta.edit(&()).shelf.newest = newest;
        }
        Ok(())
    }

    pub(crate) fn shelved_views(&self) -> Stored<Vec<AppView>> {
        let lines = self.store.documents(VIEWS)?.into_iter().map(|(_, line)| serde_json::from_str(&line));
        let mut views = lines.collect::<Result<Vec<AppView>, _>>()?;
        views.retain(|app| !self.apps.contains_key(&app.id));
        Ok(views)
    }

    pub(super) fn delete_from_shelf(&mut self, id: AppId) -> Stored<()> {
        [ENTITIES, VIEWS].into_iter().try_for_each(|kind| self.store.put_document(kind, &id.to_string(), None))
    }
}
