//! Adding a list that is too long for one turn, and still all or none of it.
//!
//! Its lines are planned in pieces and stored as staged rows, which users do not see. The transaction that records the
//! result or answers the request accepts the list, and further pieces put its tasks in their queues. Other adds go on
//! meanwhile, and meet its rows by their identities.

use super::emit::{Source, TaskPlan};
use super::{emit, identity, routing};
use crate::ops::apps::{archive, status};
use crate::ops::remote::send::Outgoing;
use crate::ops::shared::staged_semaphores;
use crate::state::{Handled, ListPhase, Staged, StagedList, State, Stored, Task, TaskExtra, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::Added;

/// A line of this many bytes costs about as much as a further row.
const BYTES_PER_ROW: usize = 1 << 10;

/// The part of an undecided list that is in memory.
pub(crate) struct Staging {
    app: AppId,
    source: Source,
    lines: std::vec::IntoIter<NewTask>,
    plan: TaskPlan,
}

/// About how many rows the line will take, at most.
fn rows_of(state: &State, line: &NewTask) -> usize {
    let is_broadcast = ["host_broadcast", "slot_broadcast"].iter().any(|name| line.headers.contains_key(*name));
    let copies = if is_broadcast { state.slots().len().max(state.hosts().len()) } else { 1 };
    let awaited = match line.after.as_deref() {
        Some(After::Tasks(tasks)) => tasks.len(),
        Some(After::Line(line)) => line.after.len(),
        None => 0,
    };
    copies * (1 + awaited + line.body.0.len() / BYTES_PER_ROW)
}

pub(crate) fn is_long(state: &State, lines: &[NewTask]) -> bool {
    let most = state.rows_per_turn();
    lines.len() > most || lines.iter().map(|line| rows_of(state, line)).sum::<usize>() > most
}

impl Staging {
    /// No other list may be staged.
    pub fn begin(state: &mut State, app: AppId, source: Source, lines: Vec<NewTask>) -> Self {
        let (last, emitter) = (TaskId(state.meta().last_ids.task), source.task.as_ref());
        state.edit_meta().staged_list = Some(StagedList {
            after: last,
            last,
            emitter: emitter.map(|task| task.id),
            apps: [app].into(),
            vtasks: emitter.and_then(|task| task.vtask).into_iter().collect(),
            ..StagedList::default()
        });
        let mut plan = TaskPlan::default();
        plan.is_staged = true;
        // Growing it later would move all of its entries in one turn.
        plan.line_counts.reserve(lines.len());
        Self { app, source, lines: lines.into_iter(), plan }
    }

    /// Gives what the list adds, once this was its last piece.
    pub fn do_piece(&mut self, state: &mut State) -> Handled<Option<Added>> {
        let mut budget = state.rows_per_piece();
        while budget > 0
            && let Some(line) = self.lines.next()
        {
            budget = budget.saturating_sub(rows_of(state, &line));
            archive::unarchive_targets(state, std::slice::from_ref(&line))?;
            emit::plan_task(state, &mut self.plan, line.app.unwrap_or(self.app), &self.source, line)?;
        }
        let piece = self.plan.take_piece();
        stage(state, piece, &mut self.plan.added)?;
        Ok((self.lines.len() == 0).then(|| self.plan.added.clone()))
    }
}

fn stage(state: &mut State, plan: TaskPlan, added: &mut Added) -> Stored<()> {
    let TaskPlan { mut tasks, outgoing, superseded, passed_over, .. } = plan;
    for task in &mut tasks {
        let replaces = Some(task.id).filter(|id| id.0 != 0);
        let staged =
            Staged { is_held: task.state == TaskState::Held, vtask: task.vtask.take(), replaces, remote: None };
        task.extra.staged = Some(staged.into());
    }
    for Outgoing { link: (app, server), task } in outgoing {
        let staged = Staged { remote: Some((server, task.module)), ..Staged::default() };
        let extra = TaskExtra { staged: Some(staged.into()), fields: task.fields, ..TaskExtra::default() };
        tasks.push(emit::draft(state, app, state.app(app).modules[0], task.body, task.headers, extra));
    }
    for task in &mut tasks {
        let replaces = task.id;
        (task.id, task.state) = (state.next_id(|ids| &mut ids.task), TaskState::Staged);
        added.first = added.first.or(task.identity.map(|_| if replaces.0 == 0 { task.id } else { replaces }));
    }
    added.created += (tasks.len() - superseded.len()) as u64;
    added.skipped += superseded.len() as u64;
    superseded.into_iter().try_for_each(|id| state.store_mut().delete_staged_tasks(id, id))?;
    passed_over.into_iter().try_for_each(|(module, target)| routing::note_passed_over(state, module, target))?;
    state.insert_staged_tasks(&tasks)
}

/// Call it in the transaction that records the result or answers the request.
pub(crate) fn decide(state: &mut State, is_accepted: bool) -> Stored<()> {
    state.edit_staged_list().phase = if is_accepted { ListPhase::Accepted } else { ListPhase::Rejected };
    // Its first tasks follow the result at once, so that the app's slots never see it idle.
    do_piece(state)
}

/// For what is about to go through all members of the vtask, some of which may still be staged.
pub(crate) fn release_all_for(state: &mut State, vtask: VtaskId) -> Stored<()> {
    while state.accepted_list().is_some_and(|list| list.vtasks.contains(&vtask)) {
        do_piece(state)?;
    }
    Ok(())
}

/// Releases or deletes the next rows of a list that has been decided.
pub(crate) fn do_piece(state: &mut State) -> Stored<()> {
    let Some(&StagedList { phase, after, last, emitter, new_app, semaphores, .. }) = state.staged_list() else {
        return Ok(());
    };
    if let Some((_, owner)) = semaphores {
        let is_last = staged_semaphores::do_piece(state, Some(owner).filter(|_| phase == ListPhase::Accepted))?;
        return if is_last { state.end_staged_list() } else { Ok(()) };
    }
    if let Some(app) = new_app.filter(|app| phase == ListPhase::Rejected && state.apps().contains_key(app)) {
        status::delete_app(state, app)?;
    }
    let (first, end) = (TaskId(after.0 + 1), last.min(TaskId(after.0 + state.rows_per_piece() as u64)));
    let mut leaves_rows = true;
    if phase == ListPhase::Accepted {
        let source =
            Source { task: emitter.map(|id| state.task_if_any(id)).transpose()?.flatten(), ..Source::default() };
        let (rows, mut plan) = (state.store().staged_tasks(first, end)?, TaskPlan::default());
        let count = rows.len();
        rows.into_iter().try_for_each(|row| plan_release(state, &mut plan, row))?;
        leaves_rows = plan.tasks.iter().filter(|task| task.extra.staged.is_some()).count() < count;
        // The emitter's app may have been deleted, and its vtask with it.
        let is_there = source.task.as_ref().is_some_and(|task| state.apps().contains_key(&task.app));
        emit::apply_plan(state, &if is_there { source } else { Source::default() }, plan)?;
    }
    if leaves_rows {
        state.store_mut().delete_staged_tasks(first, end)?;
    }
    state.edit_staged_list().after = end;
    if end == last { state.end_staged_list() } else { Ok(()) }
}

fn plan_release(state: &mut State, plan: &mut TaskPlan, mut task: Task) -> Stored<()> {
    let Some(module) = state.modules().get(&task.module) else { return Ok(()) };
    let Staged { is_held, vtask, replaces, remote } = std::mem::take(&mut **task.extra.staged.get_or_insert_default());
    if let Some((server, module)) = remote {
        let line =
            NewTask { module, body: task.body, headers: task.headers, fields: task.extra.fields, ..NewTask::default() };
        plan.outgoing.push(Outgoing { link: (task.app, server), task: line });
        return Ok(());
    }
    task.state = if module.live.spec.tasks_start_initial { TaskState::Initial } else { TaskState::Ready };
    if let Some(vtask) = vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten() {
        join_vtask(state, &mut task, &vtask, is_held);
    }
    match replaces {
        Some(old) => (task.id, task.extra.staged) = (old, None),
        None => identity::succeed_earlier_run(state, &mut task)?,
    }
    plan.tasks.push(task);
    Ok(())
}

/// The vtask may have ended, or got another head, while the list was undecided. The task is then an ordinary one.
fn join_vtask(state: &State, task: &mut Task, vtask: &Vtask, is_held: bool) {
    let is_head = state.role(task.module) == Some(VtaskRole::Head) && !is_held;
    if !vtask.takes_members() || is_head && vtask.head.is_some() {
        task.extra.rebound = None;
        routing::strip_vtask_headers(&mut task.headers);
        return;
    }
    task.vtask = Some(vtask.id);
    if is_held {
        task.state = TaskState::Held;
    }
}
