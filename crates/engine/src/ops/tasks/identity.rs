//! Whether a planned task is new, a repeat that adds nothing, or a clash.
//!
//! A task is identified by its module, `from_module`, target, vtask, body, fields and occurrence. The occurrence tells apart
//! the equal lines of one list or attempt, and passes on to all that they emit.

use super::emit::{List, Source, TaskPlan};
use super::routing;
use super::routing::{FROM_MODULE, VTASK_ID};
use crate::ops::shared::journal;
use crate::ops::vtasks::lifecycle;
use crate::ops::vtasks::lifecycle::leaving_digest;
use crate::state::{Handled, ListPhase, State, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// How many streams that send the same line at the same time are told apart.
const STREAMS_COUNTED: usize = 16;

enum Clash {
    Skip,
    Replace,
}

/// The occurrence of the line that comes after `number` equal ones, from an emitter whose own is `inherited`.
/// It is 0 where nothing on the way was a repeat. Otherwise even a first line is hashed, since the inherited value is
/// also the one that the emitter's first twin gives its own second line.
pub(crate) fn occurrence(inherited: u64, number: u64) -> u64 {
    if inherited == 0 && number == 0 { 0 } else { xxh3_64_with_seed(&number.to_le_bytes(), inherited) }
}

pub(super) fn plan_identity(
    state: &State,
    plan: &mut TaskPlan,
    source: &Source,
    mut task: Task,
    conflict: Option<ConflictAction>,
) -> Handled<()> {
    let spec = &state.app(task.app).live.spec;
    let drops_repeats = conflict == Some(ConflictAction::Ignore);
    let is_line = task.line().is_some();
    let is_counted = !drops_repeats && !is_line && !spec.merges_equal_lines && source.list != List::Numbered;
    let inherited = task.extra.occurrence;
    if drops_repeats {
        task.extra.occurrence = 0;
    } else if is_counted {
        task.extra.occurrence = occurrence(inherited, 0);
    }
    let mut identity = identity_hash(state, &task);
    let (mut stored, mut undecided) = look_up(state, plan, task.module, identity)?;
    if spec.every_line_is_a_task && !drops_repeats && !is_line {
        // Only the first of equal lines can be found again, which is all that IGNORE needs.
        if stored.is_empty() && !plan.first_of_hash.contains_key(&identity) {
            task.identity = Some(identity);
            plan.first_of_hash.insert(identity, plan.tasks.len());
        }
        plan.tasks.push(task);
        return Ok(());
    }
    if is_counted {
        let first = stored.iter().find(|old| same_identity(state, old, &task));
        let number = count_line(state, plan, source, identity as u64 ^ task.extra.given_headers, first);
        if let List::Stream(stream) = source.list {
            match first.map(|first| first.id) {
                Some(first) => drop(plan.stream_counts.insert(first, number + 1)),
                None if number == 0 => task.extra.streams = vec![(stream, 1)],
                None => {
                    let first = planned_twin(state, plan, identity, &task).expect("its first line was planned");
                    plan.tasks[first].extra.streams = vec![(stream, number + 1)];
                }
            }
        }
        if number > 0 {
            task.extra.occurrence = occurrence(inherited, number.into());
            identity = identity_hash(state, &task);
            (stored, undecided) = look_up(state, plan, task.module, identity)?;
        }
    }
    // A restart has withdrawn the children that are listed, so those must come again.
    let is_listed = task.lineage().is_some_and(|lineage| !lineage.parents.is_empty());
    if task.vtask.is_none() && !is_listed && lifecycle::left_before_restart(state, source, || leaving_digest(&task))? {
        plan.added.skipped += 1;
        return Ok(());
    }
    task.identity = Some(identity);
    if let Some(first) = planned_twin(state, plan, identity, &task) {
        let first = &mut plan.tasks[first];
        match judge_clash(state, source, first, &task, conflict)? {
            Clash::Skip => {}
            Clash::Replace => {
                task.extra.streams = std::mem::take(&mut first.extra.streams);
                *first = Task { id: first.id, ..task };
            }
        }
        plan.added.skipped += 1;
        return Ok(());
    }
    let mut same = stored.iter().filter(|old| same_identity(state, old, &task));
    let revivable = |old: &&Task| {
        old.state == TaskState::Cleared
            && same_origin(state, old, &task)
            && plan.with_hash(identity).all(|index| plan.tasks[index].id != old.id)
    };
    if let Some(old) = same.find(|old| old.state != TaskState::Cleared) {
        let replaces = old.extra.staged.as_ref().map(|staged| staged.replaces);
        if let Clash::Skip = judge_clash(state, source, old, &task, conflict)? {
            plan.added.skipped += 1;
            let id = replaces.flatten().unwrap_or(old.id);
            plan.added.first = plan.added.first.or(plan.tasks.is_empty().then_some(id));
            return Ok(());
        }
        plan.superseded.extend(replaces.map(|_| old.id));
        task.id = replaces.map_or(old.id, Option::unwrap_or_default);
    } else if let Some(cleared) = stored.iter().find(revivable) {
        task.id = cleared.id;
    }
    // That list may yet be rejected, so even a line that its task would make needless is added, in that task's place.
    if let Some(rival) = undecided.iter().find(|rival| same_identity(state, rival, &task)) {
        judge_clash(state, source, rival, &task, conflict)?;
        plan.superseded.push(rival.id);
    }
    plan.push_with_hash(identity, task);
    Ok(())
}

/// The tasks with this hash that exist for the plan, and those of another's list that is undecided. A staged task
/// comes before the one that it will overwrite.
fn look_up(state: &State, plan: &TaskPlan, module: ModuleId, identity: i64) -> Stored<(Vec<Task>, Vec<Task>)> {
    let mut stored = state.store().tasks_with_identity(module, identity)?;
    let Some(list) = state.staged_list() else { return Ok((stored, Vec::new())) };
    let mut staged: Vec<_> = stored.extract_if(.., |task| task.state == TaskState::Staged).collect();
    Ok(match list.phase {
        ListPhase::Rejected => (stored, Vec::new()),
        ListPhase::Undecided if !plan.is_staged => (stored, staged),
        ListPhase::Undecided | ListPhase::Accepted => {
            staged.append(&mut stored);
            (staged, Vec::new())
        }
    })
}

/// Counts a line, and gives how many equal ones its list or attempt has had before. `first` is the stored task
/// of the first of them, which keeps a stream's count between its requests so that no memory grows with a list.
pub(crate) fn count_line(state: &State, plan: &mut TaskPlan, source: &Source, line: u64, first: Option<&Task>) -> u32 {
    let in_earlier_requests = || match source.list {
        List::Stream(stream) => first?.extra.streams.iter().find(|(id, _)| *id == stream).map(|(_, count)| *count),
        _ => state.attempts().get(&source.task.as_ref()?.attempt?)?.calls.as_ref()?.lines.get(&line).copied(),
    };
    plan.lines.push(line);
    let count = plan.line_counts.entry(line).or_insert_with(|| in_earlier_requests().unwrap_or(0));
    std::mem::replace(count, *count + 1)
}

pub(super) fn save_stream_count(state: &mut State, first: TaskId, stream: u64, count: u32) -> Stored<()> {
    let mut task = state.task(first)?;
    let streams = &mut task.extra.streams;
    streams.retain(|(other, _)| *other != stream);
    streams.truncate(STREAMS_COUNTED - 1);
    streams.insert(0, (stream, count));
    state.save_task(task)
}

/// An overwritten head starts a new vtask, whose tasks are new too. Each takes over the recorded calls of the task
/// that stood in its place, so that it does not count again.
pub(super) fn succeed_earlier_run(state: &mut State, task: &mut Task) -> Stored<()> {
    let vtask = routing::identity_vtask(state, task).and_then(|id| id.parse().ok()).map(|id| state.peek_vtask(id));
    for earlier in vtask.transpose()?.flatten().map(|vtask| vtask.replaces).unwrap_or_default() {
        let mut twin = task.clone();
        twin.headers.insert(VTASK_ID.into(), earlier.to_string());
        let stored = state.store().tasks_with_identity(task.module, identity_hash(state, &twin))?;
        if let Some(old) = stored.iter().find(|old| same_origin(state, old, &twin)) {
            (task.extra.overwrites, task.extra.must_not_repeat) = (old.extra.overwrites + 1, old.extra.must_not_repeat);
            return journal::inherit_calls(state, old, task);
        }
    }
    Ok(())
}

fn planned_twin(state: &State, plan: &TaskPlan, identity: i64, task: &Task) -> Option<usize> {
    plan.with_hash(identity).find(|index| same_identity(state, &plan.tasks[*index], task))
}

/// In a vtask the target is left out, so that a restart on another host finds the task's old id.
fn identity_hash(state: &State, task: &Task) -> i64 {
    let vtask = routing::identity_vtask(state, task);
    let target = vtask.is_none().then_some(&task.extra.target);
    let origin = postcard::to_stdvec(&(task.module, task.header(FROM_MODULE), vtask, target)).expect("plain data");
    xxh3_64_with_seed(&task.body.0, xxh3_64(&origin) ^ task.extra.occurrence ^ hash_fields(&task.extra.fields)) as i64
}

/// With no fields it is 0, so that such tasks keep the hashes that stores of format 1 have for them.
pub(crate) fn hash_fields(fields: &Fields) -> u64 {
    if fields.is_empty() { 0 } else { xxh3_64(&postcard::to_stdvec(fields).expect("plain data")) }
}

fn same_origin(state: &State, a: &Task, b: &Task) -> bool {
    (a.module, &a.body, a.extra.occurrence) == (b.module, &b.body, b.extra.occurrence)
        && a.extra.fields == b.extra.fields
        && a.header(FROM_MODULE) == b.header(FROM_MODULE)
        && routing::identity_vtask(state, a) == routing::identity_vtask(state, b)
}

fn same_identity(state: &State, a: &Task, b: &Task) -> bool {
    a.extra.target == b.extra.target && same_origin(state, a, b)
}

fn awaited(task: &Task) -> &[TaskId] {
    task.lineage().map_or(&[], |lineage| &lineage.after)
}

fn judge_clash(
    state: &State,
    source: &Source,
    old: &Task,
    new: &Task,
    conflict: Option<ConflictAction>,
) -> Result<Clash, Refusal> {
    let same_emitter = old.extra.emitter == new.extra.emitter;
    let emitter_runs_anew = !same_emitter && new.extra.emitter.is_some_and(|(_, overwrites)| overwrites > 0);
    let may_repeat = same_emitter || old.extra.is_adopted && !emitter_runs_anew;
    let repeats = may_repeat && old.extra.given_headers == new.extra.given_headers && awaited(old) == awaited(new);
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
                _ if old.state == TaskState::Staged => "a task of a long list that is being added".to_owned(),
                (id, Some((emitter, _))) => format!("task {id}, emitted by task {emitter}"),
                (id, None) => format!("task {id}, added from outside"),
            };
            let module = &state.module(new.module).live.spec.name;
            let headers = if same_emitter { ", with other headers" } else { "" };
            Err(RefusalKind::Clash.because(format!(
                    "module {module} already has `{:.200}` as {first}{headers}; conflict_action may say IGNORE or OVERWRITE",
                    new.body.to_string()
                )))
        }
    }
}
