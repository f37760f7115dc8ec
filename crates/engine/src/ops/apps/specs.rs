//! Creating and updating apps.

use super::{inputs, nesting, schedules, status, warnings};
use crate::ops::fleet::{hosts, idle_apps, learning, slot_faults, slots};
use crate::ops::graph::paths_ahead;
use crate::ops::tasks::emit::{List, Source};
use crate::ops::tasks::{emit, recall};
use crate::ops::vtasks::permits;
use crate::ops::{quotas, services};
use crate::state::{App, Fault, Handled, Membership, Module, PeerId, State, Stored, compile_patterns};
use scalebox_model::*;
use scalebox_protocol::{Added, InputState, Refusal, Reply};
use std::collections::{BTreeMap, BTreeSet};

/// The app file reader has checked more, with line numbers. This is what the engine's own invariants need.
fn check_spec(spec: &AppSpec) -> Result<(), Refusal> {
    let names: BTreeSet<_> = spec.modules.iter().map(|module| &module.name).collect();
    if names.is_empty() || names.len() != spec.modules.len() || names.len() > limits::MODULES_PER_APP {
        return Err(Refusal::invalid(format!(
            "an app needs 1 to {} modules, each with its own name",
            limits::MODULES_PER_APP
        )));
    }
    Wiring::of(spec).map_err(|error| Refusal::invalid(error.to_string()))?;
    for module in &spec.modules {
        compile_patterns(module).map_err(|error| Refusal::invalid(format!("module {}: {error}", module.name)))?;
        if module.slots.rules.iter().any(|rule| rule.count > limits::SLOTS_PER_RULE) {
            return Err(Refusal::invalid(format!(
                "module {}: a slot count is past the limit of {}",
                module.name,
                limits::SLOTS_PER_RULE
            )));
        }
    }
    Ok(())
}

pub(crate) fn create_app(
    state: &mut State,
    peer: PeerId,
    spec: AppSpec,
    tasks: Vec<NewTask>,
    input: Option<InputId>,
) -> Handled<Reply> {
    let (ids_before, effects_before) = (state.meta().last_ids.app, state.effect_count());
    let (id, warnings) = insert_app(state, spec)?;
    let list = input.map_or(List::Own, |input| List::Stream(input.0));
    let added = match emit::add_tasks(state, id, &Source { list, ..Source::default() }, tasks) {
        Err(Fault::Refused(refusal)) => {
            status::remove_app(state, id)?;
            // Its id is given again, so all of its few rows must go now. Free space that is left can wait.
            state.store_mut().purge_app(id, usize::MAX)?;
            state.edit_meta().last_ids.app = ids_before;
            state.retract_effects(effects_before);
            return Err(refusal.into());
        }
        added => added?,
    };
    let reply = start_app(state, id, added, warnings)?;
    if let Some(input) = input {
        inputs::set_input(state, peer, id, input, InputState::Open)?;
    }
    Ok(reply)
}

/// Start tasks are routed to slots, so those must exist first. None starts until the app leaves INITIAL.
pub(crate) fn insert_app(state: &mut State, spec: AppSpec) -> Handled<(AppId, Vec<String>)> {
    check_spec(&spec)?;
    quotas::check_quota(state, &spec)?;
    let id = state.next_id(|ids| &mut ids.app);
    let first_hosts =
        state.hosts().iter().filter(|(_, host)| host.membership != Membership::Declared).map(|(id, _)| *id).collect();
    state.insert_app(id, App { status: AppStatus::Initial, created: state.wall(), first_hosts, ..App::default() });
    Ok((id, install_spec(state, id, spec)?))
}

/// For a new app that has got its start tasks.
pub(crate) fn start_app(state: &mut State, id: AppId, added: Added, mut warnings: Vec<String>) -> Handled<Reply> {
    warnings.extend(schedules::start_schedules(state, id)?);
    // A person may have set its status while a long list was being added.
    if state.app(id).status == AppStatus::Initial {
        state.edit_app(id).status = state.app(id).live.spec.initial_status;
    }
    status::erase_variables_if_ended(state, id)?;
    state.note_arrival(id);
    status::sync_app(state, id)?;
    Ok(Reply::Created { app: id, added, warnings })
}

pub(crate) fn update_app(state: &mut State, id: AppId, mut spec: AppSpec) -> Handled<Reply> {
    nesting::check_not_nested(state, id, "updated")?;
    let old = state.app(id).live.spec.clone();
    let (mut warnings, may_get_tasks) = (Vec::new(), state.app(id).live.leased_tasks > 0);
    for (module, before) in state.app(id).modules.iter().zip(&old.modules) {
        let has_unfinished = state.module(*module).shown_counts().unfinished() > 0 || state.has_staged_tasks(*module);
        let has_tasks = has_unfinished || state.module(*module).counts.iter().any(|count| *count > 0);
        match spec.modules.iter().find(|after| after.name == before.name) {
            None if has_tasks => {
                warnings
                    .push(format!("module {} is no longer in the file, but it has tasks, so it stays", before.name));
                spec.modules.push(before.clone());
            }
            None if may_get_tasks && before.service.is_none() && !before.launch.is_builtin(Builtin::Cron) => {
                warnings.push(format!(
                    "module {} is no longer in the file, but running tasks may send to it, so it stays",
                    before.name
                ));
                spec.modules.push(before.clone());
            }
            Some(after) if has_tasks && after.admission.vtask_role != before.admission.vtask_role => {
                return Err(Refusal::invalid(format!(
                    "module {} has tasks, so its vtask_role cannot change",
                    before.name
                ))
                .into());
            }
            Some(after) if has_unfinished && after.service.is_some() => {
                let why = format!("module {} has unfinished tasks, so it cannot become a service", before.name);
                return Err(Refusal::invalid(why).into());
            }
            Some(after)
                if has_unfinished && (after.routing.mode, &after.cluster) != (before.routing.mode, &before.cluster) =>
            {
                return Err(Refusal::invalid(format!(
                    "module {} has unfinished tasks, so its task_dist_mode and cluster cannot change",
                    before.name
                ))
                .into());
            }
            Some(after)
                if has_unfinished
                    && (&after.routing.group_regex, &after.routing.group_index)
                        != (&before.routing.group_regex, &before.routing.group_index) =>
            {
                warnings
                    .push(format!("module {}: its new groups order only the tasks that come from now on", before.name));
            }
            _ => {}
        }
    }
    spec.succeed(&old);
    check_spec(&spec)?;
    check_wiring_stays(state, id, &spec)?;
    quotas::check_quota(state, &spec)?;
    if spec.project != old.project {
        state.move_to_project(id, old.project_name(), spec.project_name());
    }
    warnings.extend(install_spec(state, id, spec)?);
    status::erase_variables_if_ended(state, id)?;
    restart_changed_slots(state, id, &old)?;
    warnings.extend(schedules::start_schedules(state, id)?);
    status::sync_app(state, id)?;
    Ok(Reply::Created { app: id, added: Default::default(), warnings })
}

/// The tasks so far have been made and counted by the old declarations.
fn check_wiring_stays(state: &State, id: AppId, spec: &AppSpec) -> Result<(), Refusal> {
    let app = state.app(id);
    if app.modules.iter().all(|module| state.module(*module).counts.iter().all(|count| *count == 0)) {
        return Ok(());
    }
    let by_name = |spec: &AppSpec, wiring: &Wiring| -> BTreeMap<_, _> {
        let stages = spec.modules.iter().zip(&wiring.stages);
        let stages = stages.map(|(module, stage)| (module.name.clone(), (module.declared.clone(), stage.clone())));
        stages.filter(|(_, wired)| *wired != Default::default()).collect()
    };
    let (old, new) = (by_name(&app.live.spec, &app.live.wiring), by_name(spec, &Wiring::of(spec).unwrap_or_default()));
    match old.keys().chain(new.keys()).find(|name| old.get(*name) != new.get(*name)) {
        None => Ok(()),
        Some(name) => Err(Refusal::invalid(format!(
            "the app has tasks, so the way by which they pass module {name} cannot change; \
             run the file as a new app, which skips what is up to date"
        ))),
    }
}

/// Makes the app's modules and slots those of `spec`, and names the slot patterns that match no host.
fn install_spec(state: &mut State, app: AppId, spec: AppSpec) -> Stored<Vec<String>> {
    let mut known = state.app(app).live.modules.clone();
    let (mut modules, mut resized) = (Vec::new(), Vec::new());
    for module in &spec.modules {
        let id = known.remove(&module.name).unwrap_or_else(|| {
            let id = state.next_id(|ids| &mut ids.module);
            state.insert_module(id, Module { app, ..Module::default() });
            id
        });
        resized.extend(
            state
                .module(id)
                .live
                .spec
                .admission
                .vtask_size
                .zip(module.admission.vtask_size)
                .map(|(old, new)| (id, new - old)),
        );
        state.store_mut().name_module(id, app, &module.name)?;
        modules.push(id);
    }
    known.into_values().try_for_each(|module| status::remove_module(state, module))?;
    state.edit_app(app).modules.clone_from(&modules);
    state.put_spec(app, Some(&spec))?;
    state.record_provenance(app, &spec)?;
    state.adopt_spec(app, spec);
    learning::recall_memory(state, app)?;
    state.shape_app(app);
    paths_ahead::recall_runs(state, app)?;
    resized.into_iter().try_for_each(|(module, by)| permits::resize_permits(state, module, by))?;
    modules.iter().try_for_each(|module| declare_slots(state, *module))?;
    idle_apps::set_idle_timers(state, app);
    let warnings = |module: &ModuleId| {
        warnings::unmatched_patterns(state, *module).into_iter().chain(warnings::misfits(state, *module))
    };
    Ok(modules.iter().flat_map(warnings).collect())
}

pub(super) fn declare_slots(state: &mut State, module: ModuleId) -> Stored<()> {
    state.hosts().ids().into_iter().try_for_each(|host| slots::declare_slots_on(state, module, host))?;
    state
        .candidates(module)
        .collect::<Vec<_>>()
        .into_iter()
        .try_for_each(|candidate| permits::create_permits(state, candidate))?;
    state.rebuild_progress(module)?;
    let missing: Vec<_> = state
        .module(module)
        .live
        .progress
        .iter()
        .filter(|(_, (count, _))| *count == 0)
        .map(|(host, _)| *host)
        .collect();
    missing.into_iter().try_for_each(|host| hosts::join_progress(state, module, host))
}

/// A slot starts afresh if what it was started with has changed. One in ERROR gets another try either way,
/// since its script may have been mended in place.
fn restart_changed_slots(state: &mut State, app: AppId, old: &AppSpec) -> Stored<()> {
    let new = state.app(app).live.spec.clone();
    let names = |spec: &AppSpec| spec.modules.iter().map(|module| module.name.clone()).collect::<Vec<_>>();
    let app_changed =
        names(old) != names(&new) || old.submitter != new.submitter || old.asks_for_gpus() != new.asks_for_gpus();
    for (id, after) in state.app(app).modules.clone().into_iter().zip(&new.modules) {
        let Some(before) = old.modules.iter().find(|before| before.name == after.name) else { continue };
        let changed =
            app_changed || before.launch != after.launch || old.default_sink(before) != new.default_sink(after);
        let ready = |module: &ModuleSpec| module.service.as_ref().map(|service| service.ready.clone());
        let changed = changed || before.needs != after.needs || ready(before) != ready(after);
        // Nothing tells whether the script that a slot has loaded or sourced is still the one on the disk.
        let has_loaded = after.launch.resident.is_some() && after.launch.code.is_none();
        let changed = changed || has_loaded || after.launch.activate.is_some();
        recall::recall_all(state, id);
        for slot in state.slots_of(id) {
            if changed && before.service.is_some() && after.service.is_some() {
                services::outdate(state, slot);
            } else if changed {
                slots::stop_slot(state, slot);
            }
            if state.slot(slot).error.is_some() {
                slot_faults::recover_slot(state, slot)?;
            }
        }
        // A slot changes between tasks, and a schedule's task never ends by itself.
        if changed && before.launch.is_builtin(Builtin::Cron) {
            status::stop_tasks_of(state, app, Cause::Interrupted, |spec| spec.name == after.name)?;
        }
    }
    Ok(())
}
