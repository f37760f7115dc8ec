//! Adding tasks, all or none: plan every one against the tasks that exist, and only then write.

use super::routing::{FROM_MODULE, VTASK_ID};
use crate::{Engine, Handled, Lane, Spot, Stored, Task, TaskExtra, TaskState, Trace};
use scalebox_model::*;
use scalebox_protocol::{Added, REMOTE_CLUSTER, Refusal, RefusalKind, Reply};
use std::collections::{BTreeMap, BTreeSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Who adds tasks: a user (neither field), a hook (a slot) or a task (both).
#[derive(Default)]
pub(crate) struct Source {
    pub slot: Option<SlotId>,
    pub task: Option<Task>,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// A task with id 0 is new. Any other replaces the stored task of that id.
    tasks: Vec<Task>,
    /// Where each hash first stands in `tasks`, and where it stands again, which is rare.
    first_of_hash: foldhash::HashMap<i64, usize>,
    more_of_hash: BTreeMap<i64, Vec<usize>>,
    /// Bound vtasks that a planned head has taken.
    claimed_vtasks: BTreeSet<VtaskId>,
    outgoing: Vec<crate::remote::Outgoing>,
    added: Added,
}

enum Clash {
    Skip,
    Replace,
}

impl Engine {
    pub(crate) fn add_tasks(&mut self, app: AppId, source: &Source, tasks: Vec<NewTask>) -> Handled<Added> {
        let plan = self.plan_tasks(app, source, tasks)?;
        Ok(self.apply_plan(source, plan)?)
    }

    pub(crate) fn plan_tasks(&self, app: AppId, source: &Source, tasks: Vec<NewTask>) -> Handled<Plan> {
        let mut plan = Plan { tasks: Vec::with_capacity(tasks.len()), ..Plan::default() };
        for new in tasks {
            self.plan_task(&mut plan, new.app.unwrap_or(app), source, new)?;
        }
        Ok(plan)
    }

    fn plan_task(&self, plan: &mut Plan, app: AppId, source: &Source, mut new: NewTask) -> Handled<()> {
        new.check().map_err(|message| RefusalKind::Invalid.because(message))?;
        self.check_may_add(source, app)?;
        if let Some(server) = new.headers.remove(REMOTE_CLUSTER) {
            plan.outgoing.extend(self.plan_outgoing(app, source, server, new)?);
            return Ok(());
        }
        let NewTask { module, body, mut headers, .. } = new;
        let module = self.sink_of(app, source, module.as_deref())?;
        let conflict = headers.remove("conflict_action").filter(|action| !action.is_empty());
        let conflict = conflict.map(|action| action.parse()).transpose();
        let conflict = conflict.map_err(|error| RefusalKind::Invalid.because(format!("conflict_action: {error}")))?;
        let given_headers = hash_given(&headers);
        self.add_origin(source, self.role(module).is_some(), &mut headers);
        check_headers(&headers)
            .map_err(|message| RefusalKind::Invalid.because(format!("with those passed on, {message}")))?;
        for (target, headers) in self.targets(source, module, &mut headers)? {
            let extra = TaskExtra {
                target,
                given_headers,
                emitter: source.task.as_ref().map(|task| (task.id, task.extra.overwrites)),
                pod: self.modules[&module].live.is_router.then(|| self.pod_of(source)).flatten(),
                ..TaskExtra::default()
            };
            let mut task = self.draft(app, module, body.clone(), headers, extra);
            if self.role(module) == Some(VtaskRole::Head) {
                let passed_on = task.header(VTASK_ID).and_then(|id| id.parse().ok());
                Self::strip_vtask_headers(&mut task.headers);
                self.claim_bound_vtask(&mut plan.claimed_vtasks, source, passed_on, &mut task)?;
            }
            if task.vtask.is_none() {
                self.choose_vtask(source, &mut task)?;
            }
            self.plan_identity(plan, source, task, conflict)?;
        }
        Ok(())
    }

    fn check_may_add(&self, source: &Source, app: AppId) -> Result<(), Refusal> {
        let own_app = source.slot.map(|slot| self.app_of_slot(slot));
        if let Some(own_app) = own_app {
            self.check_same_project(own_app, app)?;
        }
        // A running task of a finished app ends normally, so its follow-on tasks are kept, though they do not start.
        match self.find_app(app)?.status {
            status if status.has_ended() && own_app.is_none() => Err(RefusalKind::Invalid.because(format!(
                "app {app} is {status} and takes no tasks; `scalebox app resume --app-id {app}` opens it again"
            ))),
            _ => Ok(()),
        }
    }

    fn draft(&self, app: AppId, module: ModuleId, body: Text, headers: Headers, extra: TaskExtra) -> Task {
        let starts_initial = self.modules[&module].live.spec.tasks_start_initial;
        Task {
            id: TaskId(0),
            app,
            module,
            state: if starts_initial { TaskState::Initial } else { TaskState::Ready },
            lane: Lane::default(),
            sort_key: self.sort_key(module, &body, &headers),
            identity: None,
            vtask: None,
            due: None,
            body,
            headers,
            created: self.wall,
            attempts: 0,
            attempt: None,
            outcome: None,
            host: None,
            extra,
        }
    }

    fn plan_identity(
        &self,
        plan: &mut Plan,
        source: &Source,
        mut task: Task,
        conflict: Option<ConflictAction>,
    ) -> Handled<()> {
        if self.apps[&task.app].live.spec.every_line_is_a_task {
            plan.tasks.push(task);
            return Ok(());
        }
        if task.vtask.is_none() && self.left_before_restart(source, || crate::vtasks::leaving_digest(&task))? {
            plan.added.skipped += 1;
            return Ok(());
        }
        let identity = self.identity_hash(&task);
        task.identity = Some(identity);
        let more = plan.more_of_hash.get(&identity).into_iter().flatten();
        let planned: Vec<_> = plan.first_of_hash.get(&identity).into_iter().chain(more).copied().collect();
        if let Some(first) = planned.iter().copied().find(|index| self.same_identity(&plan.tasks[*index], &task)) {
            let first = &mut plan.tasks[first];
            match self.judge_clash(source, first, &task, conflict)? {
                Clash::Skip => {}
                Clash::Replace => *first = Task { id: first.id, ..task },
            }
            plan.added.skipped += 1;
            return Ok(());
        }
        let stored = self.store.tasks_with_identity(task.module, identity)?;
        let mut same = stored.iter().filter(|old| self.same_identity(old, &task));
        let revivable = |old: &&Task| {
            old.state == TaskState::Cleared
                && self.same_origin(old, &task)
                && planned.iter().all(|index| plan.tasks[*index].id != old.id)
        };
        if let Some(old) = same.find(|old| old.state != TaskState::Cleared) {
            if let Clash::Skip = self.judge_clash(source, old, &task, conflict)? {
                plan.added.skipped += 1;
                plan.added.first = plan.added.first.or(plan.tasks.is_empty().then_some(old.id));
                return Ok(());
            }
            task.id = old.id;
        } else if let Some(cleared) = stored.iter().find(revivable) {
            task.id = cleared.id;
        }
        match planned.is_empty() {
            true => plan.first_of_hash.extend([(identity, plan.tasks.len())]),
            false => plan.more_of_hash.entry(identity).or_default().push(plan.tasks.len()),
        }
        plan.tasks.push(task);
        Ok(())
    }

    /// In a vtask the target is left out, so that a restart on another host finds the task's old id.
    fn identity_hash(&self, task: &Task) -> i64 {
        let vtask = self.identity_vtask(task);
        let target = vtask.is_none().then_some(&task.extra.target);
        let origin = postcard::to_stdvec(&(task.module, task.header(FROM_MODULE), vtask, target)).expect("plain data");
        xxh3_64_with_seed(&task.body.0, xxh3_64(&origin)) as i64
    }

    fn same_origin(&self, a: &Task, b: &Task) -> bool {
        (a.module, &a.body) == (b.module, &b.body)
            && a.header(FROM_MODULE) == b.header(FROM_MODULE)
            && self.identity_vtask(a) == self.identity_vtask(b)
    }

    fn same_identity(&self, a: &Task, b: &Task) -> bool {
        a.extra.target == b.extra.target && self.same_origin(a, b)
    }

    fn judge_clash(
        &self,
        source: &Source,
        old: &Task,
        new: &Task,
        conflict: Option<ConflictAction>,
    ) -> Result<Clash, Refusal> {
        let same_emitter = old.extra.emitter == new.extra.emitter;
        let repeats = same_emitter && old.extra.given_headers == new.extra.given_headers;
        let emitter_runs_anew = !same_emitter && new.extra.emitter.is_some_and(|(_, overwrites)| overwrites > 0);
        match conflict {
            Some(ConflictAction::Overwrite) if !repeats || source.task.is_none() => Ok(Clash::Replace),
            Some(ConflictAction::Ignore) if old.extra.emitter.map(|e| e.0) != new.extra.emitter.map(|e| e.0) => {
                Ok(Clash::Skip)
            }
            _ if emitter_runs_anew => Ok(Clash::Replace),
            Some(_) => Ok(Clash::Skip),
            None if repeats => Ok(Clash::Skip),
            None => {
                let first = match (old.id.0, old.extra.emitter) {
                    (0, _) => "an earlier task of the same request".to_owned(),
                    (id, Some((emitter, _))) => format!("task {id}, emitted by task {emitter}"),
                    (id, None) => format!("task {id}, added from outside"),
                };
                let module = &self.modules[&new.module].live.spec.name;
                let headers = if same_emitter { ", with other headers" } else { "" };
                Err(RefusalKind::Clash.because(format!(
                    "module {module} already has `{:.200}` as {first}{headers}; conflict_action may say IGNORE or OVERWRITE",
                    new.body.to_string()
                )))
            }
        }
    }

    pub(crate) fn apply_plan(&mut self, source: &Source, plan: Plan) -> Stored<Added> {
        let Plan { mut tasks, outgoing, added, .. } = plan;
        let last_old = TaskId(self.meta[&()].last_ids.task);
        let mut last = last_old;
        for task in &mut tasks {
            if task.id.0 == 0 {
                last.0 += 1;
                task.id = last;
            }
            self.prepare(source, task)?;
        }
        if let Some(task) = tasks.first_mut().filter(|task| task.lane.spot == Spot::Any)
            && let Some(spot) = self.spot_for_comparison(task.module)
        {
            task.lane.spot = spot;
        }
        self.meta.edit(&()).last_ids.task = last.0;
        let first = added.first.or(tasks.first().map(|task| task.id));
        let added = Added { created: (tasks.len() + outgoing.len()) as u64, first, ..added };
        self.post(source, outgoing)?;
        for task in tasks.extract_if(.., |task| task.id <= last_old) {
            self.replace_task(self.task(task.id)?, task)?;
        }
        self.insert_tasks(&tasks).map(|()| added)
    }

    /// Does what has to wait until the task has its id and is sure to be added.
    fn prepare(&mut self, source: &Source, task: &mut Task) -> Stored<()> {
        if self.modules[&task.module].live.spec.task_id_in_headers {
            task.headers.insert("task_id".into(), task.id.to_string());
        }
        self.enrol(source, task)?;
        let (waiting, admitted) = self.waiting_state(task)?;
        task.lane = Lane { spot: task.spot().clone(), admitted };
        // A tail's follow-on task stays held: cancelled and then retried, it would run as a member of the vtask.
        if self.apps[&task.app].status == AppStatus::Cancelled && task.state != TaskState::Held {
            task.state = TaskState::Cancelled;
        } else if task.state == TaskState::Ready {
            task.state = waiting;
        }
        Ok(())
    }

    fn replace_task(&mut self, mut old: Task, mut new: Task) -> Stored<()> {
        if old.state.is_leased() {
            old.extra.anew = Some(new.headers);
            (old.extra.emitter, old.extra.given_headers) = (new.extra.emitter, new.extra.given_headers);
            return self.save_task(old);
        }
        if old.state == TaskState::Cleared {
            (new.extra.overwrites, new.extra.has_calls) = (old.extra.overwrites, old.extra.has_calls);
        } else {
            // What an unfinished task has counted must not count again. What it has added is added anew.
            let is_head = self.role(old.module) == Some(VtaskRole::Head);
            self.drop_calls(&old, |record| {
                let has_added = matches!(record.reply, Reply::Added(_)) || matches!(record.trace, Trace::LeftVtask(_));
                old.state == TaskState::Succeeded || has_added || is_head && record.inside_vtask
            })?;
            new.extra.has_calls = old.extra.has_calls;
            new.extra.overwrites = old.extra.overwrites + u32::from(old.attempts > 0);
            self.disown_head(&old)?;
        }
        (new.attempts, new.attempt, new.host, new.created) = (old.attempts, old.attempt, old.host.take(), old.created);
        self.move_task(old, new.state, |task| *task = new)
    }

    /// Starts the run that an OVERWRITE asked for while the task ran.
    pub(super) fn run_anew(&mut self, old: Task, mut headers: Headers) -> Stored<()> {
        let TaskExtra { target, emitter, given_headers, pod, .. } = old.extra.clone();
        let extra = TaskExtra { target, emitter, given_headers, pod, ..TaskExtra::default() };
        let is_head = self.role(old.module) == Some(VtaskRole::Head);
        if is_head {
            Self::strip_vtask_headers(&mut headers);
        }
        let mut new = self.draft(old.app, old.module, old.body.clone(), headers, extra);
        (new.id, new.identity, new.vtask) = (old.id, old.identity, old.vtask.filter(|_| !is_head));
        let admitted;
        (new.state, admitted) = self.waiting_state(&new)?;
        new.lane = Lane { spot: Spot::clone(new.spot()), admitted };
        self.replace_task(old, new)
    }
}

/// Headers that the engine sets are left out, since a script may pass them on as it got them.
fn hash_given(headers: &Headers) -> u64 {
    let given: Vec<_> =
        headers.iter().filter(|(name, _)| !["from_host", "from_ip", "last_from_ip"].contains(&name.as_str())).collect();
    if given.is_empty() { 0 } else { xxh3_64(&postcard::to_stdvec(&given).expect("plain data")) }
}
