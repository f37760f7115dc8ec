//! Apps with nothing left to do leave memory, and come back when a request names them. So memory, a restart and every
//! loop over apps follow the active work, however many apps there have been.
//!
//! A archived app is two documents: its entities, and its line for lists. They stay when it comes back, and count only
//! while it is not in memory.

use super::subject::Subject;
use super::{expiry, specs, status};
use crate::state::{App, Module, Slot, State, Stored, Timer};
use scalebox_model::*;
use scalebox_protocol::AppView;
use serde::{Deserialize, Serialize};

const ENTITIES: &str = "shelved";
const VIEWS: &str = "shelved_view";

#[derive(Serialize, Deserialize)]
struct Entities<A, M, S> {
    app: A,
    modules: Vec<(ModuleId, M)>,
    slots: Vec<(SlotId, S)>,
}

/// Whether nothing but a request can concern it.
pub(crate) fn is_dormant(state: &State, id: AppId) -> Stored<bool> {
    let app = state.app(id);
    let is_down = |module: &ModuleId| {
        let live = &state.module(*module).live;
        let stays_up = live.spec.service.is_some() || live.spec.launch.options.always_running;
        live.slots.running.is_empty() && (app.status.has_ended() || !stays_up)
    };
    let is_idle = app.live.open_tasks == 0 && !state.has_work_in_pieces(id) && app.modules.iter().all(is_down);
    let is_linked = !app.open_inputs.is_empty() || !app.inflows.is_empty() || !state.link_views(id).is_empty();
    let has_files = !app.kept_vtasks.is_empty() || app.live.pending_cleanups.values().any(|count| *count > 0);
    let ends_with_an_attempt = state.is_nested(id) && !app.status.has_ended();
    let has_upkeep = state.timers().is_set(Timer::Rest(id)) || expiry::has_records_to_expire(state, id);
    if !is_idle || is_linked || has_files || ends_with_an_attempt || has_upkeep {
        return Ok(false);
    }
    // The loss of a host concerns these.
    let has_none = |status| state.store().vtasks_in_status(id, status, 1).map(|vtasks| vtasks.is_empty());
    Ok(state.module_with_role(id, VtaskRole::Head).is_none()
        || has_none(VtaskStatus::Running)? && has_none(VtaskStatus::Waiting)?)
}

pub(crate) fn archive(state: &mut State, view: AppView) -> Stored<()> {
    let id = view.id;
    let mut line = serde_json::to_value(&view)?;
    (line["created"], line["last_active"]) = (view.created.0.0.into(), view.last_active.0.0.into());
    let modules = state.app(id).modules.clone();
    // It is about places that may be gone when the app is back.
    modules.iter().for_each(|module| state.forget_health(*module));
    let entities = Entities {
        app: &**state.app(id),
        modules: modules.iter().map(|module| (*module, &**state.module(*module))).collect(),
        slots: modules.iter().flat_map(|id| state.slots_of(*id)).map(|slot| (slot, &**state.slot(slot))).collect(),
    };
    let entities = serde_json::to_string(&entities)?;
    state.store_mut().put_document(ENTITIES, &id.to_string(), Some(&entities))?;
    state.store_mut().put_document(VIEWS, &id.to_string(), Some(&line.to_string()))?;
    let is_nested = state.is_nested(id);
    let archive = &mut state.edit_meta().archive;
    archive.count(view.tasks, u64::strict_add);
    if !is_nested {
        archive.newest = archive.newest.max(id);
    }
    status::drop_entities(state, id)
}

/// Does nothing for an app that is in memory or does not exist.
pub(crate) fn unarchive(state: &mut State, id: AppId) -> Stored<()> {
    if state.apps().contains_key(&id) {
        return Ok(());
    }
    let Some(entities) = state.store().document(ENTITIES, &id.to_string())? else { return Ok(()) };
    let Entities::<App, Module, Slot> { app, modules, slots } = serde_json::from_str(&entities)?;
    state.insert_app(id, app);
    modules.into_iter().for_each(|(id, module)| state.insert_module(id, module));
    state.load_spec(id)?;
    state.shape_app(id);
    for (id, slot) in slots {
        if state.hosts().contains_key(&slot.host) {
            state.insert_slot(id, slot);
        }
    }
    for module in state.app(id).modules.clone() {
        state.rebuild_module(module)?;
        // Hosts may have joined meanwhile.
        if !state.app(id).status.has_ended() && !state.is_read_only() {
            specs::declare_slots(state, module)?;
        }
    }
    state.rebuild_app(id)?;
    let tasks = state.app(id).modules.iter().map(|module| state.module(*module).shown_counts()).sum();
    state.edit_meta().archive.count(tasks, u64::strict_sub);
    Ok(())
}

pub(crate) fn unarchive_subject(state: &mut State, subject: Subject) -> Stored<()> {
    if state.meta().archive.apps == 0 {
        return Ok(());
    }
    let app = match subject {
        Subject::App(app) => Some(app),
        Subject::Module(module) if !state.modules().contains_key(&module) => state.store().app_of_module(module)?,
        Subject::Module(_) | Subject::Slot(_) => None,
        Subject::Task(task) => state.task_if_any(task)?.map(|task| task.app),
        Subject::Vtask(vtask) => state.peek_vtask(vtask)?.map(|vtask| vtask.app),
        Subject::NewestApp => return unarchive_newest(state),
        Subject::Inflow(_, stream) if state.apps().values().any(|app| app.inflows.contains_key(&stream)) => None,
        Subject::Inflow(name, _) => {
            let named = archived_views(state)?.into_iter().filter(|app| app.name == name);
            named.max_by_key(|app| (!app.status.has_ended(), app.id)).map(|app| app.id)
        }
    };
    app.map_or(Ok(()), |app| unarchive(state, app))
}

pub(crate) fn unarchive_targets(state: &mut State, tasks: &[NewTask]) -> Stored<()> {
    tasks.iter().filter_map(|task| task.app).try_for_each(|app| unarchive(state, app))
}

/// Ids of deleted apps are passed only once.
fn unarchive_newest(state: &mut State) -> Stored<()> {
    let mut newest = state.meta().archive.newest;
    while newest > state.newest_app().unwrap_or_default() {
        unarchive(state, newest)?;
        newest.0 -= 1;
        state.edit_meta().archive.newest = newest;
    }
    Ok(())
}

/// For an app that is not in memory. None if it has been deleted.
pub(crate) fn archived_view(state: &State, id: AppId) -> Stored<Option<AppView>> {
    Ok(state.store().document(VIEWS, &id.to_string())?.map(|line| serde_json::from_str(&line)).transpose()?)
}

pub(super) fn archived_views(state: &State) -> Stored<Vec<AppView>> {
    let lines = state.store().documents(VIEWS)?.into_iter().map(|(_, line)| serde_json::from_str(&line));
    let mut views = lines.collect::<Result<Vec<AppView>, _>>()?;
    views.retain(|app| !state.apps().contains_key(&app.id));
    Ok(views)
}

pub(super) fn delete_from_archive(state: &mut State, id: AppId) -> Stored<()> {
    [ENTITIES, VIEWS].into_iter().try_for_each(|kind| state.store_mut().put_document(kind, &id.to_string(), None))
}
