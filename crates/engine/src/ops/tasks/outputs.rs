//! Declared outputs: giving their paths to one attempt at a time, and recording what it has made of them.

use super::{lease, retry};
use crate::ops::graph::upstream::upstream_of;
use crate::state::{Handled, OutputHold, OutputRecord, State, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{Assignment, CacheCleared, Origin, OutputClaim, OutputFate};

/// How many of the records inside an output's path are looked at.
const MOST_INNER: usize = 16;
/// The records of earlier successes that one message may carry, give or take one.
pub(crate) const CLAIM_BYTES: usize = 32 << 20;

/// The paths of one module's tasks.
pub(crate) struct ModulePaths {
    templates: PathTemplates,
    /// A full path.
    dir: String,
    outputs_name_lists: bool,
    is_forced: bool,
}

/// Leases the task, and claims its paths if its module has any. None if it must wait for one of those.
pub(crate) fn lease_with(
    state: &mut State,
    paths: Option<&ModulePaths>,
    slot: SlotId,
    task: Task,
) -> Stored<Option<Assignment>> {
    match paths {
        Some(paths) => paths.lease(state, slot, task),
        None => lease::lease(state, slot, task).map(Some),
    }
}

impl ModulePaths {
    /// None for a module that declares no files.
    pub fn of(state: &State, id: ModuleId) -> Option<Self> {
        let (spec, app) = (&state.module(id).live.spec, &state.app(state.module(id).app).live.spec);
        let files = Some(&spec.launch.files).filter(|files| !files.inputs.is_empty() || !files.outputs.is_empty())?;
        let mut templates = PathTemplates::of(files);
        let is_list = |name: &str| files.followed.iter().any(|module| module_variable(module) == name);
        let output_names = || templates.outputs.iter().flat_map(PathTemplate::names);
        let outputs_name_lists = output_names().any(is_list)
            || templates.name_lists(files) && output_names().any(|name| ["input", "inputs"].contains(&name));
        if !outputs_name_lists {
            // The members have succeeded, so nobody is making their outputs.
            templates.inputs.retain(|input| !input.names().any(is_list));
        }
        let dir = full_path("", &app.submitter.working_dir.to_string_lossy());
        Some(Self { templates, dir, outputs_name_lists, is_forced: app.invocation.forced.contains(&spec.name) })
    }

    /// None if another attempt has one of the task's paths. The task then waits until that attempt has ended.
    fn lease(&self, state: &mut State, slot: SlotId, task: Task) -> Stored<Option<Assignment>> {
        let wanted = self.full_paths(state, &task)?;
        let mut paths = wanted.iter().flat_map(|paths| paths.outputs.iter().chain(&paths.inputs));
        if let Some(holder) = paths.find_map(|path| state.output_holds().holder(path)) {
            state.await_outputs(holder, (task.module, task.id), slot);
            return state.move_task(task, TaskState::Delayed, |task| task.due = None).map(|()| None);
        }
        let mut assignment = lease::lease(state, slot, task)?;
        if !self.templates.outputs.is_empty() {
            let claim = match wanted {
                Ok(paths) => self.claim(state, slot, &assignment, paths.outputs)?,
                Err(refusal) => refused(refusal),
            };
            (assignment.claim, assignment.is_forced) = (Some(claim.into()), assignment.is_forced || self.is_forced);
        }
        Ok(Some(assignment))
    }

    /// The inner error is why the task has none.
    fn full_paths(&self, state: &State, task: &Task) -> Stored<Result<TaskPaths, String>> {
        let upstream = if self.outputs_name_lists { upstream_of(state, task)? } else { None };
        let lists = match upstream.map(|upstream| upstream.members) {
            None => state.module(task.module).live.spec.launch.files.lists([]),
            Some(Some(members)) => state.module(task.module).live.spec.launch.files.lists(&members),
            Some(None) => {
                return Ok(Err("the task has too many members for its outputs to be named after them".into()));
            }
        };
        let paths = self.templates.expand(TaskValues { body: &task.body.0, fields: &task.extra.fields, lists: &lists });
        Ok(paths.map_err(|error| error.message).and_then(|mut paths| {
            paths.inputs.iter_mut().chain(&mut paths.outputs).for_each(|path| *path = full_path(&self.dir, path));
            let mut sorted = Vec::from_iter(&paths.outputs);
            sorted.sort();
            if let Some(pair) = sorted.windows(2).find(|pair| pair[1].starts_with(pair[0])) {
                return Err(format!("the output `{}` is declared twice, or lies in another", self.short(pair[1])));
            }
            match sorted.iter().find(|path| path.len() > limits::PATH_BYTES) {
                Some(path) => {
                    Err(format!("the output `{path:.100}…` is past the limit of {} bytes", limits::PATH_BYTES))
                }
                None => Ok(paths),
            }
        }))
    }

    fn short<'a>(&self, full: &'a str) -> &'a str {
        short_path(self.dir.trim_end_matches('/'), full)
    }

    /// Gives the attempt the task's outputs, with what is known of them.
    fn claim(
        &self,
        state: &mut State,
        slot: SlotId,
        assignment: &Assignment,
        paths: Vec<String>,
    ) -> Stored<OutputClaim> {
        let (app, task) = (state.app_of_slot(slot), assignment.task);
        let (claim, mut others) = known_of(state, &paths)?;
        let new = Vec::from_iter((0..paths.len()).filter(|number| claim.origins[*number] == Origin::Unknown));
        for above in new
            .iter()
            .flat_map(|number| full_ancestors(&paths[*number]).skip(1))
            .filter(|above| !self.dir.starts_with(above))
        {
            others.extend(state.store().outputs_at(above, 1)?.into_iter().filter(|record| record.path == above));
        }
        for record in others.iter().filter(|record| record.app == app && record.task != task) {
            let own = state.task_of(assignment.attempt).expect("it was just leased");
            if state.task_if_any(record.task)?.is_some_and(|other| is_rival(own, &other)) {
                let path = self.short(&record.path);
                return Ok(refused(format!("two tasks cannot share an output, and task {} has `{path}`", record.task)));
            }
        }
        let now = state.wall();
        paths.iter().try_for_each(|path| state.store_mut().hand_out_output(path, app, task, &self.dir, now))?;
        let hold = OutputHold { task, paths, new, has_inner: !claim.inner.is_empty(), waiters: Vec::new() };
        state.hold_outputs(slot, assignment.attempt, hold);
        Ok(OutputClaim { replaces_any: self.is_forced, ..claim })
    }
}

fn refused(refusal: String) -> OutputClaim {
    OutputClaim { refusal: Some(refusal), ..OutputClaim::default() }
}

/// Whether the other task still counts, and is not the same one from before its head was run anew.
fn is_rival(own: &Task, other: &Task) -> bool {
    let is_earlier_run =
        (own.module, &own.body) == (other.module, &other.body) && own.extra.overwrites > other.extra.overwrites;
    other.state.status().is_some_and(|status| status != TaskStatus::Cancelled) && !is_earlier_run
}

/// The claim that the records give for these outputs, and those records.
fn known_of(state: &State, paths: &[String]) -> Stored<(OutputClaim, Vec<OutputRecord>)> {
    let (mut claim, mut all) = (OutputClaim::default(), Vec::new());
    for path in paths {
        let mut records = state.store().outputs_at(path, MOST_INNER)?;
        let own = records.first_mut().filter(|record| record.path == *path);
        claim.origins.push(own.as_deref().map_or(Origin::Unknown, OutputRecord::origin));
        claim.last_success =
            claim.last_success.or(own.filter(|_| *path == paths[0]).and_then(|own| own.success.take()));
        claim.inner.extend(
            records.iter().filter(|record| record.path != *path).map(|record| record.path.trim_end_matches('/').into()),
        );
        all.append(&mut records);
    }
    claim.last_success.take_if(|_| claim.origins.iter().any(|origin| *origin != Origin::Task));
    Ok((claim, all))
}

/// For `run --dry-run`: what the first of these tasks would be told, as many as fit one answer.
pub(crate) fn foretell_claims(state: &State, tasks: &[Vec<String>]) -> Stored<Vec<OutputClaim>> {
    let (mut claims, mut bytes) = (Vec::new(), 0);
    while let Some(paths) =
        tasks.get(claims.len()).filter(|_| bytes < CLAIM_BYTES && claims.len() < state.rows_per_piece())
    {
        let (claim, _) = known_of(state, paths)?;
        bytes += claim.bytes();
        claims.push(claim);
    }
    Ok(claims)
}

/// What the module's tasks, or that one of them, wait for.
pub(crate) fn waits(state: &State, module: ModuleId, task: Option<TaskId>) -> impl Iterator<Item = Wait> {
    let is_asked = move |(own, waiter): &(ModuleId, TaskId)| *own == module && task.is_none_or(|task| task == *waiter);
    let awaited = state.output_holds().all().filter(move |hold| hold.waiters.iter().any(is_asked));
    awaited.map(|hold| Wait::OutputHeld { task: hold.task, path: hold.paths[0].trim_end_matches('/').into() })
}

/// Call it when the attempt's processes are known to be gone. It does nothing for one that has no outputs.
pub(crate) fn release(state: &mut State, host: HostId, attempt: AttemptId, fate: OutputFate) -> Stored<()> {
    let Some(hold) = state.release_outputs(host, attempt) else { return Ok(()) };
    let store = state.store_mut();
    for (number, path) in hold.paths.iter().enumerate() {
        match &fate {
            OutputFate::Unknown => {}
            OutputFate::Untouched if !hold.new.contains(&number) => {}
            OutputFate::Untouched | OutputFate::Removed => store.delete_output(path)?,
            OutputFate::Made(success) => {
                store.set_output_made(path, success.as_ref().filter(|_| number == 0).map(|it| &it.0[..]))?
            }
        }
        if hold.has_inner && matches!(fate, OutputFate::Removed | OutputFate::Made(_)) {
            store.delete_outputs_inside(path)?;
        }
    }
    for (module, id) in hold.waiters {
        let waiter = if state.modules().contains_key(&module) { state.task_if_any(id)? } else { None };
        if let Some(task) = waiter.filter(|task| task.state == TaskState::Delayed && task.due.is_none()) {
            let target = task.lane.target.clone();
            retry::make_ready(state, task, target)?;
        }
    }
    Ok(())
}

/// For the attempts that have ended with no report.
pub(crate) fn release_on_host(
    state: &mut State,
    host: HostId,
    is_gone: impl Fn(RunnerId, AttemptId) -> bool,
) -> Stored<()> {
    let gone =
        Vec::from_iter(state.output_holds().on_host(host).filter(|(runner, attempt)| is_gone(*runner, *attempt)));
    gone.into_iter().try_for_each(|(_, attempt)| release(state, host, attempt, OutputFate::Unknown))
}

pub(crate) fn clear_cache(state: &mut State, dir: &str, after: &str) -> Handled<CacheCleared> {
    let limit = state.rows_per_piece();
    Ok(state.store_mut().forget_successes(&full_path("", dir), after, limit)?)
}
