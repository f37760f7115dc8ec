//! Effects happen once: a task's immediate calls are recorded, and a later attempt that repeats one gets its answer.
//! The records stay until the app is deleted, so that a task which is overwritten does not count again either.

use super::digest::digest;
use super::values;
use super::values::is_counter_of;
use crate::state::{CallKey, CallRecord, Calls, Handled, Owner, State, Stored, Task, TaskState, Trace};
use scalebox_model::*;
use scalebox_protocol::{Change, Reply, SharedChange};
use std::collections::{BTreeMap, BTreeSet};

/// How many doubtful joins an app lists. Each is also an event.
const LISTED_DOUBTS: usize = 20;

/// What a change answered and did.
pub(crate) struct Effective {
    pub reply: Reply,
    pub trace: Trace,
    /// The vtask whose restart would undo it.
    pub vtask: Option<VtaskId>,
}

impl Effective {
    pub fn within(owner: Owner) -> Self {
        Self { vtask: Some(owner.vtask), ..Reply::Done.into() }
    }
}

impl From<Reply> for Effective {
    fn from(reply: Reply) -> Self {
        Self { reply, trace: Trace::Stays, vtask: None }
    }
}

/// Applies the change with `apply`, unless an earlier attempt has made the same call as many times.
pub(crate) fn once(
    state: &mut State,
    attempt: AttemptId,
    digest: [u8; 16],
    change: Change,
    apply: impl FnOnce(&mut State, Change) -> Handled<Effective>,
) -> Handled<Reply> {
    let task = state.task_of(attempt).expect("the caller's attempt is current");
    let (app, id, vtask, has_calls) = (task.app, task.id, task.vtask, task.extra.has_calls);
    let key = CallKey { digest, occurrence: *calls_of(state, attempt)?.occurrences.entry(digest).or_default() };
    let earlier = if has_calls { state.store().call(app, id, &key)? } else { None };
    let record = match earlier {
        Some(record) if !withdraw_if_outdated(state, &change, &record)? => CallRecord { attempt, ..record },
        _ => {
            let Effective { reply, trace, vtask: undone_with } = match change {
                Change::Shared(SharedChange::CreateSemaphores { scope, values, conflict })
                    if conflict != Some(ConflictAction::Overwrite) && has_created_before(state, attempt, &values) =>
                {
                    create_again(state, attempt, values::owner_of(state, scope)?, values, conflict)?
                }
                change => apply(state, change)?,
            };
            let inside_vtask = vtask.is_some() && undone_with == vtask;
            let last_semaphore = state.meta().last_ids.semaphore;
            CallRecord { inside_vtask, last_semaphore, ..CallRecord::new(attempt, reply, trace) }
        }
    };
    state.store_mut().put_call(app, id, &key, Some(&record))?;
    let calls = calls_of(state, attempt)?;
    calls.occurrences.insert(digest, key.occurrence + 1);
    calls.count_lines(&record.trace);
    if !has_calls {
        let mut task = state.task(id)?;
        task.extra.has_calls = true;
        state.save_task(task)?;
    }
    if let Some(vtask) = vtask.filter(|_| !has_calls) {
        state.vtask_mut(vtask)?.has_leftovers = true;
    }
    Ok(record.reply)
}

/// Whether a call that an earlier run recorded must be applied again, because what it changed has been reset since:
/// that is how apps redo an item. What it added to semaphores that were not reset is then taken off again.
fn withdraw_if_outdated(state: &mut State, change: &Change, record: &CallRecord) -> Stored<bool> {
    let Change::Shared(change) = change else { return Ok(false) };
    match (change, &record.trace) {
        _ if !record.is_of_earlier_run => Ok(false),
        (SharedChange::CreateSemaphores { conflict: Some(ConflictAction::Overwrite), .. }, _) => Ok(true),
        (_, Trace::Created(owner, values)) => {
            let names: Vec<_> = values.iter().map(|(name, _)| name.as_str()).collect();
            Ok(state.store().semaphores_named(*owner, &names)?.len() < names.len())
        }
        (_, Trace::Deleted(owner, names)) => {
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            Ok(!state.store().semaphores_named(*owner, &names)?.is_empty())
        }
        (_, Trace::Added(owner, deltas)) => {
            let creates = matches!(
                change,
                SharedChange::AddToSemaphore { auto_create: true, .. }
                    | SharedChange::AddToSemaphores { auto_create: true, .. }
            );
            let mut standing = Vec::new();
            for (name, delta) in deltas {
                // The engine takes a new permit for each run that follows a success.
                let is_spent = record.has_succeeded && is_counter_of("vtask_size", name);
                let serial = state.store().semaphore_serial(*owner, name)?;
                if !is_spent && serial.map_or(!creates, |serial| serial <= record.last_semaphore) {
                    standing.push((name, delta));
                }
            }
            if standing.len() == deltas.len() {
                return Ok(false);
            }
            for (name, delta) in standing {
                state.add_if_exists(*owner, name, delta.wrapping_neg())?;
            }
            Ok(true)
        }
        _ => Ok(false),
    }
}

/// A semaphore that an earlier attempt created with another value moves by the difference, and is no clash.
fn create_again(
    state: &mut State,
    attempt: AttemptId,
    owner: Owner,
    mut values: Vec<(String, i64)>,
    conflict: Option<ConflictAction>,
) -> Handled<Effective> {
    let task = state.task_of(attempt).expect("the caller's attempt is current");
    let (app, id) = (task.app, task.id);
    let mut earlier = state.store().calls(app, id)?;
    earlier.retain(|(_, record)| {
        record.attempt != attempt && matches!(record.trace, Trace::Created(of, _) if of == owner)
    });
    let first: BTreeMap<_, _> =
        created(earlier.iter().map(|(_, record)| record)).map(|((_, name), value)| (name.to_owned(), value)).collect();
    let again: Vec<_> = values.extract_if(.., |(name, _)| first.contains_key(name)).collect();
    let mut effective = values::create_semaphores(state, owner, values, conflict)?;
    for (name, value) in &again {
        if state.add_if_exists(owner, name, value.saturating_sub(first[name]))?.is_none() {
            state.create_semaphore(owner, name, *value)?;
        }
    }
    // The old calls no longer stand for what is there, so a later attempt must not take them for done.
    let moved: BTreeSet<_> = again.iter().map(|(name, _)| name).collect();
    for (key, mut record) in earlier {
        let Trace::Created(_, names) = &mut record.trace else { continue };
        if names.extract_if(.., |(name, _)| moved.contains(name)).count() > 0 {
            state.store_mut().put_call(app, id, &key, None)?;
            let key = CallKey { digest: digest(&(key.digest, attempt)), ..key };
            state.store_mut().put_call(app, id, &key, Some(&record))?;
        }
    }
    if let Trace::Created(_, names) = &mut effective.trace {
        names.extend(again);
    }
    Ok(effective)
}

pub(crate) fn calls_of(state: &mut State, attempt: AttemptId) -> Stored<&mut Calls> {
    let mut calls = Calls::default();
    if let Some(task) =
        state.task_of(attempt).filter(|task| task.extra.has_calls && state.attempts()[&attempt].calls.is_none())
    {
        // The server may have restarted while the attempt ran.
        let (own, earlier): (Vec<_>, Vec<_>) =
            state.store().calls(task.app, task.id)?.into_iter().partition(|(_, record)| record.attempt == attempt);
        for (key, record) in own {
            calls.count_lines(&record.trace);
            let count = calls.occurrences.entry(key.digest).or_default();
            *count = (*count).max(key.occurrence + 1);
        }
        let names = created(earlier.iter().map(|(_, record)| record)).map(|((_, name), _)| name.to_owned());
        calls.created_before = names.collect();
    }
    Ok(state.calls_or(attempt, calls))
}

fn has_created_before(state: &State, attempt: AttemptId, values: &[(String, i64)]) -> bool {
    let calls = state.attempts()[&attempt].calls.as_ref();
    calls.is_some_and(|calls| values.iter().any(|(name, _)| calls.created_before.contains(name)))
}

/// Goes through the task's records when an attempt ends.
pub(crate) fn settle_calls(state: &mut State, task: &mut Task, attempt: AttemptId, succeeded: bool) -> Stored<()> {
    if !task.extra.has_calls {
        return Ok(());
    }
    let (own, earlier): (Vec<_>, Vec<_>) =
        state.store().calls(task.app, task.id)?.into_iter().partition(|(_, record)| record.attempt == attempt);
    // A member's adds outlive its success, for a restart of the vtask.
    let drops_adds = succeeded && task.vtask.is_none();
    let sums = sum_deltas(own.iter().map(|(_, record)| record));
    let made: BTreeMap<_, _> = created(own.iter().map(|(_, record)| record)).collect();
    let mut passing = BTreeSet::new();
    for (_, record) in &own {
        if let Trace::Deleted(owner, names) = &record.trace {
            passing.extend(names.iter().map(|name| (*owner, name.as_str())).filter(|name| made.contains_key(name)));
        }
    }
    for (key, record) in &own {
        let has_passed = |owner: &Owner, name: &str| passing.contains(&(*owner, name));
        let cancels_out = match &record.trace {
            Trace::Added(owner, deltas) => {
                deltas.iter().all(|(name, _)| sums[&(*owner, name.as_str())] == 0 || has_passed(owner, name))
            }
            Trace::Created(owner, names) => !names.is_empty() && names.iter().all(|(name, _)| has_passed(owner, name)),
            Trace::Deleted(owner, names) => !names.is_empty() && names.iter().all(|name| has_passed(owner, name)),
            _ => false,
        };
        if cancels_out || drops_adds && record.has_added_tasks() {
            state.store_mut().put_call(task.app, task.id, key, None)?;
        } else if succeeded && !record.has_succeeded {
            state.store_mut().put_call(
                task.app,
                task.id,
                key,
                Some(&CallRecord { has_succeeded: true, ..record.clone() }),
            )?;
        }
    }
    if succeeded {
        let goes = |record: &CallRecord| record.trace.can_be_taken_back() || drops_adds && record.has_added_tasks();
        take_back(state, task, earlier.into_iter().filter(|(_, record)| goes(record)).collect())?;
    }
    Ok(())
}

/// For a member whose vtask has succeeded. What a cleared member did was not repeated after the restart.
pub(crate) fn close_calls(state: &mut State, task: &Task) -> Stored<()> {
    let mut calls = state.store().calls(task.app, task.id)?;
    if task.state == TaskState::Cleared {
        return take_back(state, task, calls);
    }
    calls.retain(|(_, record)| record.has_added_tasks());
    calls.iter().try_for_each(|(key, _)| state.store_mut().put_call(task.app, task.id, key, None))
}

/// For a vtask that restarts. A semaphore of the app that its members have created, and that no one else has
/// changed, counts their own work, which is gone. So it starts again too.
pub(crate) fn reset_own_semaphores(state: &mut State, app: AppId, members: &[TaskId]) -> Stored<()> {
    let mut calls = Vec::new();
    for member in members {
        calls.extend(state.store().calls(app, *member)?.into_iter().map(|(key, record)| (*member, key, record)));
    }
    let records = || calls.iter().map(|(.., record)| record).filter(|record| !record.inside_vtask);
    let (sums, mut own) = (sum_deltas(records()), BTreeSet::new());
    for ((owner, name), first) in created(records()) {
        let Some(sum) = sums.get(&(owner, name)) else { continue };
        if state.store().semaphore(owner, name)? == Some(first.wrapping_add(*sum)) {
            own.insert((owner, name));
        }
    }
    for (member, key, record) in &calls {
        let Trace::Added(owner, deltas) = &record.trace else { continue };
        if deltas.iter().all(|(name, _)| own.contains(&(*owner, name.as_str()))) {
            state.store_mut().put_call(app, *member, key, None)?;
            for (name, delta) in deltas {
                state.add_if_exists(*owner, name, delta.wrapping_neg())?;
            }
        }
    }
    Ok(())
}

/// Rewrites each of the task's records, or deletes it where `revise` gives None.
pub(crate) fn revise_calls(
    state: &mut State,
    task: &Task,
    revise: impl Fn(CallRecord) -> Option<CallRecord>,
) -> Stored<()> {
    let calls = if task.extra.has_calls { state.store().calls(task.app, task.id)? } else { Vec::new() };
    calls
        .into_iter()
        .try_for_each(|(key, record)| state.store_mut().put_call(task.app, task.id, &key, revise(record).as_ref()))
}

/// Gives `heir` what `old` has recorded outside its vtask, as the calls of an earlier run.
pub(crate) fn inherit_calls(state: &mut State, old: &Task, heir: &mut Task) -> Stored<()> {
    for (key, record) in state.store().calls(old.app, old.id)? {
        if !record.inside_vtask && !record.has_added_tasks() {
            heir.extra.has_calls = true;
            state.store_mut().put_call(
                heir.app,
                heir.id,
                &key,
                Some(&CallRecord { is_of_earlier_run: true, ..record }),
            )?;
        }
    }
    Ok(())
}

/// Undoes and forgets those of these calls that no success has made.
fn take_back(state: &mut State, task: &Task, mut calls: Vec<(CallKey, CallRecord)>) -> Stored<()> {
    calls.retain(|(_, record)| !record.has_succeeded);
    for (_, record) in calls.iter_mut().filter(|(_, record)| record.is_of_earlier_run) {
        // A semaphore that was created anew has none of the change in it.
        let Trace::Added(owner, deltas) = &mut record.trace else { continue };
        for (name, delta) in deltas {
            if state.store().semaphore_serial(*owner, name)? > Some(record.last_semaphore) {
                *delta = 0;
            }
        }
    }
    for (key, record) in &calls {
        state.store_mut().put_call(task.app, task.id, key, None)?;
        if let Trace::Pulled(item) = &record.trace {
            state.store_mut().push_item(item)?;
        }
    }
    for ((owner, name), sum) in
        sum_deltas(calls.iter().map(|(_, record)| record)).into_iter().filter(|(_, sum)| *sum != 0)
    {
        let Some((old, new)) = state.add_if_exists(owner, name, sum.wrapping_neg())? else { continue };
        if old.signum() != new.signum() {
            let text = format!(
                "task {} succeeded without repeating an earlier attempt's change of semaphore `{name}`, which was taken \
                     back from {old} to {new}: a join may have been missed or fired early",
                task.id
            );
            let doubts = &mut state.edit_app(task.app).doubtful_joins;
            doubts.extend((doubts.len() < LISTED_DOUBTS).then(|| text.clone()));
            state.log(Some(task.app), "join", "error", text)?;
        }
    }
    Ok(())
}

fn sum_deltas<'a>(records: impl Iterator<Item = &'a CallRecord>) -> BTreeMap<(Owner, &'a str), i64> {
    let mut sums = BTreeMap::new();
    for record in records {
        if let Trace::Added(owner, deltas) = &record.trace {
            for (name, delta) in deltas {
                let sum: &mut i64 = sums.entry((*owner, name.as_str())).or_default();
                *sum = sum.wrapping_add(*delta);
            }
        }
    }
    sums
}

fn created<'a>(records: impl Iterator<Item = &'a CallRecord>) -> impl Iterator<Item = ((Owner, &'a str), i64)> {
    let lists = records.filter_map(|record| match &record.trace {
        Trace::Created(owner, names) => Some((*owner, names)),
        _ => None,
    });
    lists.flat_map(|(owner, names)| names.iter().map(move |(name, value)| ((owner, name.as_str()), *value)))
}
