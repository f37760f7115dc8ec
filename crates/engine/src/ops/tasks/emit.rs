//! Adding tasks, all or none: plan every one against the tasks that exist, and only then write.

use super::routing::VTASK_ID;
use super::{identity, requests, routing};
use crate::ops::apps::subject;
use crate::ops::graph::descent;
use crate::ops::remote::send;
use crate::ops::remote::send::{OCCURRENCE, Outgoing};
use crate::ops::shared::journal;
use crate::ops::vtasks::{affinity, bind, lifecycle, recovery};
use crate::policy::quarantine;
use crate::state::{CallRecord, Handled, Lane, State, Stored, Target, Task, TaskExtra, TaskState, Trace};
use scalebox_model::*;
use scalebox_protocol::{Added, REMOTE_CLUSTER, Refusal, RefusalKind};
use std::collections::{BTreeMap, BTreeSet};
use xxhash_rust::xxh3::xxh3_64;

/// How many of a head's earlier vtasks are searched for the calls that their members recorded.
const EARLIER_VTASKS_KEPT: usize = 16;

/// Who adds tasks: a user (no slot and no task), a hook (a slot) or a task (both).
#[derive(Default)]
pub(crate) struct Source {
    pub slot: Option<SlotId>,
    pub task: Option<Task>,
    pub list: List,
}

/// The list that a request's tasks belong to, within which equal lines are counted.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum List {
    /// All that the source's attempt adds, or with no attempt the request alone.
    #[default]
    Own,
    /// A list from outside that comes in several requests, with its id.
    Stream(u64),
    /// Another server has counted them, and gives each one's occurrence in a header.
    Numbered,
}

#[derive(Default)]
pub(crate) struct TaskPlan {
    /// A task with id 0 is new. Any other replaces the stored task of that id.
    pub tasks: Vec<Task>,
    /// Where each hash first stands in `tasks`, and where it stands again, which is rare.
    pub first_of_hash: foldhash::HashMap<i64, usize>,
    more_of_hash: BTreeMap<i64, Vec<usize>>,
    /// A hash of each line that was counted, and how often its list has had each so far.
    pub lines: Vec<u64>,
    pub line_counts: foldhash::HashMap<u64, u32>,
    /// The stream's new counts of lines whose first task is stored already.
    pub stream_counts: BTreeMap<TaskId, u32>,
    /// Bound vtasks that a planned head has taken.
    claimed_vtasks: BTreeSet<VtaskId>,
    /// Targets that a module cannot honour, as `header value`.
    pub passed_over: BTreeSet<(ModuleId, String)>,
    pub outgoing: Vec<Outgoing>,
    /// Whether it is a piece of the staged list.
    pub is_staged: bool,
    /// Staged tasks whose place a planned task takes.
    pub superseded: Vec<TaskId>,
    pub added: Added,
}

impl TaskPlan {
    pub fn with_hash(&self, hash: i64) -> impl Iterator<Item = usize> {
        self.first_of_hash.get(&hash).into_iter().chain(self.more_of_hash.get(&hash).into_iter().flatten()).copied()
    }

    pub fn push_with_hash(&mut self, hash: i64, task: Task) {
        let index = self.tasks.len();
        if *self.first_of_hash.entry(hash).or_insert(index) != index {
            self.more_of_hash.entry(hash).or_default().push(index);
        }
        self.tasks.push(task);
    }

    /// Gives the tasks planned so far, and keeps what the further pieces of their list depend on.
    pub fn take_piece(&mut self) -> Self {
        let mut piece = std::mem::take(self);
        self.line_counts = std::mem::take(&mut piece.line_counts);
        self.claimed_vtasks = std::mem::take(&mut piece.claimed_vtasks);
        (self.is_staged, self.added) = (piece.is_staged, piece.added.clone());
        piece
    }
}

pub(crate) fn add_tasks(state: &mut State, app: AppId, source: &Source, tasks: Vec<NewTask>) -> Handled<Added> {
    add_traced_tasks(state, app, source, tasks).map(|(added, _)| added)
}

/// Also gives what an attempt must remember of the lines.
pub(crate) fn add_traced_tasks(
    state: &mut State,
    app: AppId,
    source: &Source,
    tasks: Vec<NewTask>,
) -> Handled<(Added, Trace)> {
    let mut plan = plan_tasks(state, app, source, tasks)?;
    let trace = Trace::Listed(std::mem::take(&mut plan.lines));
    Ok((apply_plan(state, source, plan)?, trace))
}

pub(super) fn plan_tasks(state: &State, app: AppId, source: &Source, tasks: Vec<NewTask>) -> Handled<TaskPlan> {
    let mut plan = TaskPlan { tasks: Vec::with_capacity(tasks.len()), ..TaskPlan::default() };
    for new in tasks {
        plan_task(state, &mut plan, new.app.unwrap_or(app), source, new)?;
    }
    Ok(plan)
}

pub(super) fn plan_task(
    state: &State,
    plan: &mut TaskPlan,
    app: AppId,
    source: &Source,
    mut new: NewTask,
) -> Handled<()> {
    new.check().map_err(|message| RefusalKind::Invalid.because(message))?;
    check_may_add(state, source, app)?;
    new.fields = descent::fields_of(state, source, app, new.fields)?;
    if let Some(server) = new.headers.remove(REMOTE_CLUSTER) {
        let outgoing = send::plan_outgoing(state, plan, app, source, server, new)?;
        plan.outgoing.extend(outgoing);
        return Ok(());
    }
    let NewTask { module, body, mut headers, fields, after, .. } = new;
    let module = routing::sink_of(state, app, source, module.as_deref())?;
    let conflict = headers.remove("conflict_action").filter(|action| !action.is_empty());
    let conflict = conflict.map(|action| action.parse()).transpose();
    let conflict = conflict.map_err(|error| RefusalKind::Invalid.because(format!("conflict_action: {error}")))?;
    let lineage = descent::lineage_of(state, source, module, &fields, after)?;
    let line = lineage.as_ref().and_then(|lineage| lineage.line.as_ref());
    if line.is_some() {
        check_is_one_task(&headers, conflict)?;
    }
    let occurrence = match source.list {
        _ if let Some(line) = line => Some(identity::occurrence(line.graph, line.number.into())),
        List::Numbered => headers.remove(OCCURRENCE).and_then(|number| number.parse().ok()),
        _ => source.task.as_ref().map(|task| task.extra.occurrence),
    };
    let given_headers = hash_given(&headers);
    match state.role(module) {
        Some(VtaskRole::Head) => bind::aim_at_named_permit(state, module, &mut headers),
        _ => routing::add_headers_of_named_vtask(state, app, source, &mut headers)?,
    }
    routing::add_origin(state, source, Some(module), &mut headers);
    check_headers(&headers)
        .map_err(|message| RefusalKind::Invalid.because(format!("with those passed on, {message}")))?;
    let request = requests::request_of(state, module, &body, &headers, &fields)?;
    for (target, headers) in routing::targets(state, plan, source, module, &mut headers)? {
        let extra = TaskExtra {
            target,
            given_headers,
            fields: fields.clone(),
            lineage: lineage.clone(),
            occurrence: occurrence.unwrap_or(0),
            emitter: source.task.as_ref().map(|task| (task.id, task.extra.overwrites)),
            pod: state.module(module).live.is_router.then(|| routing::pod_of(state, source)).flatten(),
            ..TaskExtra::default()
        };
        let mut task = draft(state, app, module, body.clone(), headers, extra);
        task.lane.request = request.clone();
        if state.role(module) == Some(VtaskRole::Head) {
            let passed_on = task.header(VTASK_ID).and_then(|id| id.parse().ok());
            routing::strip_vtask_headers(&mut task.headers);
            bind::claim_bound_vtask(state, &mut plan.claimed_vtasks, source, passed_on, &mut task)?;
        }
        if task.vtask.is_none() {
            lifecycle::choose_vtask(state, source, &mut task)?;
        }
        identity::plan_identity(state, plan, source, task, conflict)?;
    }
    Ok(())
}

/// The other lines of a graph count on each line being one new task.
fn check_is_one_task(headers: &Headers, conflict: Option<ConflictAction>) -> Result<(), Refusal> {
    let is_broadcast = ["host_broadcast", "slot_broadcast"].iter().any(|name| headers.contains_key(*name));
    if is_broadcast || conflict.is_some() {
        return Err(RefusalKind::Invalid.because("a task of a graph can have no broadcast and no conflict_action"));
    }
    Ok(())
}

/// A task that a `from` or `gather` gives its module.
pub(crate) struct Derived {
    pub body: Text,
    pub headers: Headers,
    pub extra: TaskExtra,
}

/// Those that exist already are left as they are.
pub(crate) fn add_derived(
    state: &mut State,
    module: ModuleId,
    parent: Option<&Task>,
    tasks: impl Iterator<Item = Derived>,
) -> Handled<()> {
    let (app, mut plan) = (state.module(module).app, TaskPlan::default());
    let (from_parent, counted) =
        (Source { task: parent.cloned(), ..Source::default() }, Source { list: List::Numbered, ..Source::default() });
    for Derived { body, headers, mut extra } in tasks {
        extra.target = routing::choose_target(state, &from_parent, module, &headers)?;
        let request = requests::request_of(state, module, &body, &headers, &extra.fields)?;
        let mut task = draft(state, app, module, body, headers, extra);
        task.lane.request = request;
        if state.role(module) == Some(VtaskRole::Head) {
            routing::strip_vtask_headers(&mut task.headers);
        }
        lifecycle::choose_vtask(state, &from_parent, &mut task)?;
        identity::plan_identity(state, &mut plan, &counted, task, None)?;
    }
    Ok(apply_plan(state, &counted, plan).map(drop)?)
}

fn check_may_add(state: &State, source: &Source, app: AppId) -> Result<(), Refusal> {
    let own_app = source.slot.map(|slot| state.app_of_slot(slot));
    if let Some(own_app) = own_app {
        subject::check_same_project(state, own_app, app)?;
    }
    // A running task of a finished app ends normally, so its follow-on tasks are kept, though they do not start.
    match state.find_app(app)?.status {
        status if status.has_ended() && own_app.is_none() => Err(RefusalKind::Invalid.because(format!(
            "app {app} is {status} and takes no tasks; `scalebox app resume --app-id {app}` opens it again"
        ))),
        _ => Ok(()),
    }
}

pub(super) fn draft(
    state: &State,
    app: AppId,
    module: ModuleId,
    body: Text,
    headers: Headers,
    extra: TaskExtra,
) -> Task {
    let starts_initial = state.module(module).live.spec.tasks_start_initial;
    Task {
        id: TaskId(0),
        app,
        module,
        state: if starts_initial { TaskState::Initial } else { TaskState::Ready },
        lane: Lane::default(),
        sort_key: routing::sort_key(
            state,
            module,
            &body,
            &headers,
            extra.lineage.as_ref().and_then(|own| own.line.as_ref()),
        ),
        identity: None,
        vtask: None,
        due: None,
        body,
        headers,
        created: state.wall(),
        attempts: 0,
        attempt: None,
        outcome: None,
        host: None,
        extra,
    }
}

pub(super) fn apply_plan(state: &mut State, source: &Source, plan: TaskPlan) -> Stored<Added> {
    let TaskPlan { mut tasks, outgoing, added, stream_counts, passed_over, superseded, .. } = plan;
    superseded.into_iter().try_for_each(|id| state.store_mut().delete_staged_tasks(id, id))?;
    let last_old = TaskId(state.meta().last_ids.task);
    let mut last = last_old;
    for task in &mut tasks {
        if task.id.0 == 0 {
            last.0 += 1;
            task.id = last;
            identity::succeed_earlier_run(state, task)?;
        }
        prepare(state, source, task)?;
    }
    if let Some(task) = tasks.first_mut().filter(|task| task.lane.target == Target::Any)
        && let Some(target) = quarantine::target_for_comparison(state, task.module)
    {
        task.lane.target = target;
    }
    state.edit_meta().last_ids.task = last.0;
    let first = added.first.or(tasks.first().map(|task| task.id));
    let added = Added { created: (tasks.len() + outgoing.len()) as u64, first, ..added };
    send::post(state, source, outgoing)?;
    for mut task in tasks.extract_if(.., |task| task.id <= last_old) {
        match task.extra.staged.take() {
            Some(_) => state.unstage_task(task)?,
            None => replace_task(state, state.task(task.id)?, task)?,
        }
    }
    if let List::Stream(stream) = source.list {
        stream_counts
            .into_iter()
            .try_for_each(|(first, count)| identity::save_stream_count(state, first, stream, count))?;
    }
    passed_over.into_iter().try_for_each(|(module, target)| routing::note_passed_over(state, module, target))?;
    state.insert_tasks(&tasks)?;
    Ok(Added { warning: requests::misfit_warning(state, &tasks), ..added })
}

/// Does what has to wait until the task has its id and is sure to be added.
fn prepare(state: &mut State, source: &Source, task: &mut Task) -> Stored<()> {
    if state.module(task.module).live.spec.task_id_in_headers {
        task.headers.insert("task_id".into(), task.id.to_string());
    }
    affinity::keep_with_data(state, task)?;
    lifecycle::enrol(state, source, task)?;
    let (waiting, admitted) = lifecycle::waiting_state(state, task)?;
    (task.lane.target, task.lane.admitted) = (task.target().clone(), admitted);
    // A tail's follow-on task stays held: cancelled and then retried, it would run as a member of the vtask.
    if state.app(task.app).status == AppStatus::Cancelled && task.state != TaskState::Held {
        task.state = TaskState::Cancelled;
    } else if task.state == TaskState::Ready {
        task.state = waiting;
    }
    descent::link(state, task)
}

fn replace_task(state: &mut State, mut old: Task, mut new: Task) -> Stored<()> {
    if old.state.is_leased() {
        old.extra.anew = Some(new.headers);
        (old.extra.emitter, old.extra.given_headers) = (new.extra.emitter, new.extra.given_headers);
        return state.save_task(old);
    }
    if old.state == TaskState::Cleared {
        (new.extra.overwrites, new.extra.earlier_vtasks) = (old.extra.overwrites, old.extra.earlier_vtasks.clone());
        (new.extra.is_forced, new.extra.must_not_repeat) = (old.extra.is_forced, old.extra.must_not_repeat);
    } else {
        (new.extra.overwrites, new.extra.earlier_vtasks) = close_run(state, &old)?;
        if let Some(order) = old.lineage().map(|own| own.order.clone()).filter(|_| new.lineage().is_some()) {
            new.lineage_mut().order = order;
        }
    }
    new.extra.has_calls = old.extra.has_calls;
    new.extra.streams = std::mem::take(&mut old.extra.streams);
    (new.attempts, new.attempt, new.host, new.created) = (old.attempts, old.attempt, old.host.take(), old.created);
    state.move_task(old, new.state, |task| *task = new)
}

/// For a task that is to run anew: what it has counted must not count again, and what it has added is added anew.
/// Gives its next `overwrites` and `earlier_vtasks`.
pub(crate) fn close_run(state: &mut State, old: &Task) -> Stored<(u32, Vec<VtaskId>)> {
    let is_head = state.role(old.module) == Some(VtaskRole::Head);
    journal::revise_calls(state, old, |record| {
        let stays = !(record.has_added_tasks() || is_head && record.inside_vtask);
        stays.then_some(CallRecord { is_of_earlier_run: true, ..record })
    })?;
    recovery::disown_head(state, old)?;
    let earlier = old.vtask.filter(|_| is_head).into_iter().chain(old.extra.earlier_vtasks.iter().copied());
    Ok((old.extra.overwrites + u32::from(old.attempts > 0), earlier.take(EARLIER_VTASKS_KEPT).collect()))
}

/// Gives a task that is not running a fresh run with these headers.
pub(crate) fn run_anew(state: &mut State, old: Task, mut headers: Headers) -> Stored<()> {
    let TaskExtra {
        target, emitter, given_headers, occurrence, pod, fields, lineage, is_forced, must_not_repeat, ..
    } = old.extra.clone();
    let extra = TaskExtra {
        target,
        emitter,
        given_headers,
        occurrence,
        pod,
        fields,
        lineage,
        is_forced,
        must_not_repeat,
        ..TaskExtra::default()
    };
    let is_head = state.role(old.module) == Some(VtaskRole::Head);
    if is_head {
        routing::strip_vtask_headers(&mut headers);
    }
    let mut new = draft(state, old.app, old.module, old.body.clone(), headers, extra);
    (new.id, new.identity, new.vtask) = (old.id, old.identity, old.vtask.filter(|_| !is_head));
    affinity::keep_with_data(state, &mut new)?;
    let admitted;
    (new.state, admitted) = lifecycle::waiting_state(state, &new)?;
    // The request was checked when the task was overwritten.
    let request = state.read_request(new.module, &new.headers, &new.extra.fields).unwrap_or_default();
    new.lane = Lane { target: Target::clone(new.target()), request, admitted };
    replace_task(state, old, new)
}

/// Headers that the engine sets are left out, since a script may pass them on as it got them.
pub(crate) fn hash_given(headers: &Headers) -> u64 {
    let given: Vec<_> =
        headers.iter().filter(|(name, _)| !["from_host", "from_ip", "last_from_ip"].contains(&name.as_str())).collect();
    if given.is_empty() { 0 } else { xxh3_64(&postcard::to_stdvec(&given).expect("plain data")) }
}
