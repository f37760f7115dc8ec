//! Creating, updating, pausing, ending and deleting apps.

use super::chores::{Action, Chore};
use crate::state::entities::{App, Module, Patterns, StoredCleanup};
use crate::tasks::{List, Source};
use crate::{Engine, Fault, Handled, PeerId, Stored, TaskState};
use scalebox_model::*;
use scalebox_protocol::{Cleanup, InputState, Refusal, RefusalKind, Reply, TaskFilter};
use std::collections::BTreeSet;
use std::rc::Rc;

fn invalid(message: String) -> Refusal {
    RefusalKind::Invalid.because(message)
}

fn compile(spec: &ModuleSpec) -> Result<Patterns, String> {
    let gap = |(pattern, gap): &(String, i64)| Ok::<_, String>((limits::regex(pattern)?, *gap));
    Ok(Patterns {
        hosts: spec.slots.rules.iter().map(|rule| HostPattern::new(&rule.pattern)).collect::<Result<_, _>>()?,
        group: spec.routing.group_regex.as_deref().map(limits::regex).transpose()?,
        progress: spec.admission.progress_gaps.iter().map(gap).collect::<Result<_, _>>()?,
    })
}

/// The app file reader has checked more, with line numbers. This is what the engine's own invariants need.
fn check_spec(spec: &AppSpec) -> Result<(), Refusal> {
    let names: BTreeSet<_> = spec.modules.iter().map(|module| &module.name).collect();
    if names.is_empty() || names.len() != spec.modules.len() || names.len() > limits::MODULES_PER_APP {
        return Err(invalid(format!("an app needs 1 to {} modules, each with its own name", limits::MODULES_PER_APP)));
    }
    for module in &spec.modules {
        compile(module).map_err(|error| invalid(format!("module {}: {error}", module.name)))?;
        if module.slots.rules.iter().any(|rule| rule.count > limits::SLOTS_PER_RULE) {
            return Err(invalid(format!(
                "module {}: a slot count is past the limit of {}",
                module.name,
                limits::SLOTS_PER_RULE
            )));
        }
    }
    Ok(())
}

impl Engine {
    pub(super) fn create_app(
        &mut self,
        peer: PeerId,
        spec: AppSpec,
        tasks: Vec<NewTask>,
        input: Option<InputId>,
    ) -> Handled<Reply> {
        check_spec(&spec)?;
        self.check_quota(&spec)?;
        let (ids_before, effects_before) = (self.meta[&()].last_ids.app, self.outbox.effects.len());
        let id = self.next_id(|ids| &mut ids.app);
        let first_hosts =
            self.hosts.iter().filter(|(_, host)| host.status != HostStatus::Declared).map(|(id, _)| *id).collect();
        // Start tasks are routed to slots, so those must exist. None starts until the app leaves INITIAL.
        self.apps.insert(id, App { status: AppStatus::Initial, created: self.wall, first_hosts, ..App::default() });
        let status = spec.initial_status;
        let mut warnings = self.install_spec(id, spec)?;
        let list = input.map_or(List::Own, |input| List::Stream(input.0));
        let added = match self.add_tasks(id, &Source { list, ..Source::default() }, tasks) {
            Err(Fault::Refused(refusal)) => {
                self.remove_app(id)?;
                while !self.store.purge_app(id, usize::MAX)? {}
                self.meta.edit(&()).last_ids.app = ids_before;
                self.outbox.effects.truncate(effects_before);
                return Err(refusal.into());
            }
            added => added?,
        };
        warnings.extend(self.start_schedules(id)?);
        self.apps.edit(&id).status = status;
        self.erase_variables_if_ended(id)?;
        self.note_arrival(id);
        self.sync_app(id)?;
        if let Some(input) = input {
            self.set_input(peer, id, input, InputState::Open)?;
        }
        Ok(Reply::Created { app: id, added, warnings })
    }

    pub(super) fn update_app(&mut self, id: AppId, mut spec: AppSpec) -> Handled<Reply> {
        let old = self.find_app(id)?.live.spec.clone();
        let (mut warnings, may_get_tasks) = (Vec::new(), self.apps[&id].live.leased_tasks > 0);
        for (module, before) in self.apps[&id].modules.iter().zip(&old.modules) {
            let counts = self.modules[module].shown_counts();
            let has_tasks = self.modules[module].counts.iter().any(|count| *count > 0);
            match spec.modules.iter().find(|after| after.name == before.name) {
                None if has_tasks => {
                    warnings.push(format!(
                        "module {} is no longer in the file, but it has tasks, so it stays",
                        before.name
                    ));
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
                    return Err(
                        invalid(format!("module {} has tasks, so its vtask_role cannot change", before.name)).into()
                    );
                }
                Some(after) if counts.unfinished() > 0 && after.service.is_some() => {
                    let why = format!("module {} has unfinished tasks, so it cannot become a service", before.name);
                    return Err(invalid(why).into());
                }
                Some(after)
                    if counts.unfinished() > 0
                        && (after.routing.mode, &after.cluster) != (before.routing.mode, &before.cluster) =>
                {
                    return Err(invalid(format!(
                        "module {} has unfinished tasks, so its task_dist_mode and cluster cannot change",
                        before.name
                    ))
                    .into());
                }
                Some(after)
                    if counts.unfinished() > 0
                        && (&after.routing.group_regex, &after.routing.group_index)
                            != (&before.routing.group_regex, &before.routing.group_index) =>
                {
                    warnings.push(format!(
                        "module {}: its new groups order only the tasks that come from now on",
                        before.name
                    ));
                }
                _ => {}
            }
        }
        spec.succeed(&old);
        check_spec(&spec)?;
        self.check_quota(&spec)?;
        if spec.project != old.project {
            self.move_to_project(id, old.project_name(), spec.project_name());
        }
        warnings.extend(self.install_spec(id, spec)?);
        self.erase_variables_if_ended(id)?;
        self.restart_changed_slots(id, &old)?;
        warnings.extend(self.start_schedules(id)?);
        self.sync_app(id)?;
        Ok(Reply::Created { app: id, added: Default::default(), warnings })
    }

    /// Makes the app's modules and slots those of `spec`, and names the slot patterns that match no host.
    fn install_spec(&mut self, app: AppId, spec: AppSpec) -> Stored<Vec<String>> {
        let mut known = self.apps[&app].live.modules.clone();
        let (mut modules, mut resized) = (Vec::new(), Vec::new());
        for module in &spec.modules {
            let id = known.remove(&module.name).unwrap_or_else(|| {
                let id = self.next_id(|ids| &mut ids.module);
                self.modules.insert(id, Module { app, ..Module::default() });
                id
            });
            resized.extend(
                self.modules[&id]
                    .live
                    .spec
                    .admission
                    .vtask_size
                    .zip(module.admission.vtask_size)
                    .map(|(old, new)| (id, new - old)),
            );
            if self.modules[&id].live.spec.needs.resources != module.needs.resources {
                self.modules.edit(&id).grown_memory = None;
            }
            self.store.name_module(id, app, &module.name)?;
            modules.push(id);
        }
        known.into_values().try_for_each(|module| self.remove_module(module))?;
        self.apps.edit(&app).modules.clone_from(&modules);
        self.put_spec(app, Some(&spec))?;
        self.adopt_spec(app, spec);
        self.shape_app(app);
        resized.into_iter().try_for_each(|(module, by)| self.resize_permits(module, by))?;
        modules.iter().try_for_each(|module| self.declare_slots(*module))?;
        self.set_idle_timers(app);
        let warnings = |module: &ModuleId| self.unmatched_patterns(*module).into_iter().chain(self.misfits(*module));
        Ok(modules.iter().flat_map(warnings).collect())
    }

    pub(super) fn declare_slots(&mut self, module: ModuleId) -> Stored<()> {
        self.hosts.ids().into_iter().try_for_each(|host| self.declare_slots_on(module, host))?;
        self.seats(module).collect::<Vec<_>>().into_iter().try_for_each(|seat| self.create_permits(seat))?;
        self.rebuild_progress(module)?;
        let missing: Vec<_> = self.modules[&module]
            .live
            .progress
            .iter()
            .filter(|(_, (count, _))| *count == 0)
            .map(|(host, _)| *host)
            .collect();
        missing.into_iter().try_for_each(|host| self.join_progress(module, host))
    }

    pub(crate) fn adopt_spec(&mut self, app: AppId, spec: AppSpec) {
        let ids = self.apps[&app].modules.clone();
        for (stage, (id, module)) in ids.iter().zip(&spec.modules).enumerate() {
            let live = self.modules.live(id);
            live.patterns = compile(module).expect("a spec is checked before it is stored");
            (live.spec, live.stage) = (Rc::new(module.clone()), stage);
            live.is_router = spec.router.as_ref() == Some(&module.name);
        }
        let live = self.apps.live(&app);
        live.modules = spec.modules.iter().map(|module| module.name.clone()).zip(ids).collect();
        live.spec = Rc::new(spec);
    }

    fn unmatched_patterns(&self, id: ModuleId) -> Vec<String> {
        let module = &self.modules[&id].live;
        let (name, cluster) = (&module.spec.name, &module.spec.cluster);
        let hosts: Vec<_> =
            self.hosts.iter().filter(|(id, _)| self.is_in(cluster, **id)).map(|(_, host)| &host.name).collect();
        if self.has_backend(cluster) {
            return Vec::new();
        }
        if self.is_elastic(id) && hosts.is_empty() {
            return vec![format!("module {name}: cluster {cluster} has no host yet, so its tasks will wait for one")];
        }
        let rules = module.spec.slots.rules.iter().zip(&module.patterns.hosts);
        rules
            .filter(|(rule, pattern)| rule.pattern != HEAD_HOST && !hosts.iter().any(|host| pattern.matches(host)))
            .map(|(rule, _)| {
                format!("module {name}: the slot pattern `{}` matches no host of cluster {cluster} yet", rule.pattern)
            })
            .collect()
    }

    /// A slot starts afresh if what it was started with has changed. One in ERROR gets another try either way,
    /// since its script may have been mended in place.
    fn restart_changed_slots(&mut self, app: AppId, old: &AppSpec) -> Stored<()> {
        let new = self.apps[&app].live.spec.clone();
        let names = |spec: &AppSpec| spec.modules.iter().map(|module| module.name.clone()).collect::<Vec<_>>();
        let app_changed =
            names(old) != names(&new) || old.submitter != new.submitter || old.asks_for_gpus() != new.asks_for_gpus();
        for (id, after) in self.apps[&app].modules.clone().into_iter().zip(&new.modules) {
            let Some(before) = old.modules.iter().find(|before| before.name == after.name) else { continue };
            let changed =
                app_changed || before.launch != after.launch || old.default_sink(before) != new.default_sink(after);
            let ready = |module: &ModuleSpec| module.service.as_ref().map(|service| service.ready.clone());
            let changed = changed || before.needs != after.needs || ready(before) != ready(after);
            // Nothing tells whether the script that it has loaded is still the one on the disk.
            let changed = changed || after.launch.resident.is_some() && after.launch.code.is_none();
            self.recall_all(id);
            for slot in self.slots_of(id) {
                if changed && before.service.is_some() && after.service.is_some() {
                    self.outdate(slot);
                } else if changed {
                    self.stop_slot(slot);
                }
                if self.slots[&slot].error.is_some() {
                    self.recover_slot(slot)?;
                }
            }
            // A slot changes between tasks, and a schedule's task never ends by itself.
            if changed && before.launch.is_builtin(Builtin::Cron) {
                self.stop_tasks_of(app, Cause::Interrupted, |spec| spec.name == after.name)?;
            }
        }
        Ok(())
    }

    fn sync_app(&mut self, app: AppId) -> Stored<()> {
        self.apps.live(&app).version += 1;
        self.agenda.changed_apps.insert(app);
        self.wake_app(app);
        self.apps[&app].modules.clone().into_iter().try_for_each(|module| self.sync_slots(module))
    }

    pub(super) fn set_app_status(
        &mut self,
        id: AppId,
        status: AppStatus,
        result: Option<String>,
        reviver: Option<Box<Submitter>>,
    ) -> Handled<()> {
        let had_ended = self.find_app(id)?.status.has_ended();
        if result.as_ref().is_some_and(|text| text.len() > limits::VALUE_BYTES) {
            return Err(invalid(format!("a result is past the limit of {} bytes", limits::VALUE_BYTES)).into());
        }
        let is_revived = had_ended && !status.has_ended();
        if is_revived && reviver.is_none() {
            return Err(invalid(format!("app {id} has just ended; give the command again to open it")).into());
        }
        let app = self.apps.edit(&id);
        (app.status, app.suspended) = (status, false);
        app.result = result.or(app.result.take());
        match reviver.filter(|_| is_revived) {
            Some(reviver) => {
                self.edit_spec(id, |spec| spec.submitter.replace_shell(*reviver))?;
                self.shape_app(id);
            }
            None => self.erase_variables_if_ended(id)?,
        }
        for module in self.apps[&id].modules.clone() {
            if is_revived {
                self.declare_slots(module)?;
            }
            if status != AppStatus::Running {
                self.recall_all(module);
            } else if self.modules[&module].paused {
                let module = self.modules.edit(&module);
                (module.paused, module.failures_forgiven) = (false, module.count(TaskState::Failed));
            }
        }
        let all = TaskFilter { app: id, ..TaskFilter::default() };
        if status == AppStatus::Cancelled {
            self.stop_tasks(id, Cause::Cancelled)?;
            self.cancel_vtasks(id)?;
            self.begin_chore(Chore::new(Action::Cancel, all))?;
        } else if status == AppStatus::Running {
            self.begin_chore(Chore::new(Action::Retry, TaskFilter { status: Some(TaskStatus::Initial), ..all }))?;
        } else {
            // A schedule never ends by itself. Its task waits for the app to run again.
            self.stop_tasks_of(id, Cause::Interrupted, |spec| spec.launch.is_builtin(Builtin::Cron))?;
        }
        Ok(self.sync_app(id)?)
    }

    fn erase_variables_if_ended(&mut self, id: AppId) -> Stored<()> {
        let app = &self.apps[&id];
        if app.status.has_ended() && app.live.spec.has_variables() {
            self.edit_spec(id, AppSpec::erase_variables)?;
        }
        Ok(())
    }

    /// For a change that leaves the modules as they are.
    fn edit_spec(&mut self, id: AppId, edit: impl FnOnce(&mut AppSpec)) -> Stored<()> {
        let mut spec = AppSpec::clone(&self.apps[&id].live.spec);
        edit(&mut spec);
        self.put_spec(id, Some(&spec))?;
        self.apps.live(&id).spec = Rc::new(spec);
        Ok(())
    }

    pub(crate) fn check_not_cancelled(&self, app: AppId) -> Result<(), Refusal> {
        match self.find_app(app)?.status {
            AppStatus::Cancelled => {
                Err(invalid(format!("app {app} is cancelled; `scalebox app resume --app-id {app}` opens it again")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn interrupt_app(&mut self, id: AppId) -> Handled<()> {
        if !self.find_app(id)?.status.has_ended() {
            self.set_app_status(id, AppStatus::Paused, None, None)?;
        }
        Ok(self.stop_tasks(id, Cause::Interrupted)?)
    }

    /// Unlike `app resume`, going on releases no initial task, forgives no failure and ends nobody else's pause.
    pub(super) fn suspend_app(&mut self, id: AppId, suspended: bool) -> Handled<()> {
        let app = self.find_app(id)?;
        if suspended && app.status == AppStatus::Running {
            self.set_app_status(id, AppStatus::Paused, None, None)?;
            self.apps.edit(&id).suspended = true;
        } else if !suspended && app.suspended {
            let app = self.apps.edit(&id);
            (app.status, app.suspended) = (AppStatus::Running, false);
            self.sync_app(id)?;
        }
        Ok(())
    }

    fn attempts_of(&self, app: AppId) -> Vec<AttemptId> {
        let slots = self.apps[&app].modules.iter().flat_map(|module| &self.modules[module].live.slots.running);
        // Last first: a slot whose running task is stopped would start the next before it heard of that one.
        let of_slot = |slot| self.slots[slot].live.queue.iter().rev().chain(self.slots[slot].live.syncing.keys());
        slots.flat_map(of_slot).copied().collect()
    }

    fn stop_tasks(&mut self, app: AppId, cause: Cause) -> Stored<()> {
        self.stop_tasks_of(app, cause, |_| true)
    }

    fn stop_tasks_of(&mut self, app: AppId, cause: Cause, select: impl Fn(&ModuleSpec) -> bool) -> Stored<()> {
        // A run that has succeeded can still be cancelled, but there is nothing left of it to interrupt.
        let may_stop = |attempt: &AttemptId| cause == Cause::Cancelled || !self.is_syncing(*attempt);
        let tasks = self.attempts_of(app).into_iter().filter(may_stop).filter_map(|attempt| self.flight.task(attempt));
        let tasks: Vec<_> = tasks.filter(|task| select(&self.modules[&task.module].live.spec)).cloned().collect();
        tasks.into_iter().try_for_each(|task| self.stop_task(task, cause))
    }

    /// The app is gone at once. Its rows go bit by bit, so that a huge one holds nobody up.
    pub(super) fn delete_app(&mut self, id: AppId) -> Handled<()> {
        let modules = self.find_app(id)?.modules.clone();
        self.apps.edit(&id).status = AppStatus::Cancelled;
        let hosts: BTreeSet<_> =
            modules.iter().flat_map(|module| self.modules[module].live.slots.by_host.keys()).copied().collect();
        for attempt in self.attempts_of(id) {
            if let Some(mut task) = self.flight.task(attempt).cloned() {
                self.fence(&mut task, "its app was deleted")?;
                self.conclude(task, TaskState::Cancelled, Outcome::of(Cause::Cancelled))?;
            }
        }
        let checkpoints = self.checkpoint_paths(id);
        self.remove_app(id)?;
        for host in hosts {
            if !checkpoints.is_empty() {
                self.clean(host, id, StoredCleanup::Paths(checkpoints.clone()));
            }
            self.clean(host, id, StoredCleanup::Other(Cleanup::App(id)));
        }
        self.meta.edit(&()).purges.push(id);
        Ok(())
    }

    fn remove_app(&mut self, id: AppId) -> Stored<()> {
        self.drop_entities(id)?;
        self.delete_from_shelf(id)?;
        self.put_spec(id, None)
    }

    pub(super) fn drop_entities(&mut self, id: AppId) -> Stored<()> {
        let modules = self.apps[&id].modules.clone();
        modules.iter().for_each(|module| self.modules.edit(module).health.clear());
        modules.into_iter().try_for_each(|module| self.remove_module(module))?;
        self.touched_vtasks.retain(|_, vtask| vtask.app != id);
        self.directory.inputs.retain(|(app, _), _| *app != id);
        self.directory.apps_with_chores.remove(&id);
        self.remove_links(id);
        self.apps.remove(&id);
        Ok(())
    }

    fn remove_module(&mut self, id: ModuleId) -> Stored<()> {
        self.slots_of(id).into_iter().try_for_each(|slot| self.remove_slot(slot))?;
        for lane in self.ready_lanes(id).map(|(lane, _)| lane.clone()).collect::<Vec<_>>() {
            self.lanes.remove(&(id, lane));
        }
        self.forget_module(id);
        self.modules.remove(&id);
        Ok(())
    }
}
