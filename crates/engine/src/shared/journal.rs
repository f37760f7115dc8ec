//! Effects happen once: a task's immediate calls are recorded, and a later attempt that repeats one gets its answer.

use crate::{CallKey, CallRecord, Engine, Handled, Owner, Stored, Task, TaskState, Trace};
use scalebox_model::*;
use scalebox_protocol::{Change, Reply, SharedChange};
use std::collections::{BTreeMap, BTreeSet};

/// How many doubtful joins an app lists. Each is also an event.
const LISTED_DOUBTS: usize = 20;

/// What an attempt needs of its task's records, so that no call has to read them all.
#[derive(Default)]
pub(crate) struct Calls {
    /// How often the attempt has made each recorded call.
    occurrences: BTreeMap<[u8; 16], u32>,
    /// The semaphores that earlier attempts have created.
    created_before: BTreeSet<String>,
}

/// What a change answered and did.
pub(crate) struct Effective {
    pub reply: Reply,
    pub trace: Trace,
    /// The vtask whose restart would undo it.
    pub vtask: Option<VtaskId>,
}

impl Effective {
    pub(super) fn within(owner: Owner) -> Self {
        Self { vtask: Some(owner.vtask), ..Reply::Done.into() }
    }
}

impl From<Reply> for Effective {
    fn from(reply: Reply) -> Self {
        Self { reply, trace: Trace::Stays, vtask: None }
    }
}

pub(crate) fn digest(value: &impl serde::Serialize) -> [u8; 16] {
    xxhash_rust::xxh3::xxh3_128(&postcard::to_stdvec(value).expect("plain data")).to_le_bytes()
}

impl Engine {
    /// Setting a variable is left out: repeating it is harmless, and a retry may need to set it again.
    pub(crate) fn is_recorded(change: &Change) -> bool {
        match change {
            Change::Shared(change) => {
                !matches!(change, SharedChange::SetVariable { .. } | SharedChange::DeleteVariable { .. })
            }
            change => matches!(change, Change::AddTasks { .. }),
        }
    }

    /// Applies the change with `apply`, unless an earlier attempt has made the same call as many times.
    pub(crate) fn once(
        &mut self,
        attempt: AttemptId,
        change: Change,
        apply: impl FnOnce(&mut Self, Change) -> Handled<Effective>,
    ) -> Handled<Reply> {
        let task = self.flight.task(attempt).expect("the caller's attempt is current");
        let (app, id, vtask, has_calls) = (task.app, task.id, task.vtask, task.extra.has_calls);
        let digest = digest(&change);
        let key = CallKey { digest, occurrence: *self.calls_of(attempt)?.occurrences.entry(digest).or_default() };
        let earlier = if has_calls { self.store.call(app, id, &key)? } else { None };
        let record = match earlier {
            Some(record) => CallRecord { attempt, ..record },
            None => {
                let Effective { reply, trace, vtask: undone_with } = match change {
                    Change::Shared(SharedChange::CreateSemaphores { scope, values, conflict })
                        if conflict != Some(ConflictAction::Overwrite) && self.has_created_before(attempt, &values) =>
                    {
                        self.create_again(attempt, self.owner_of(scope)?, values, conflict)?
                    }
                    change => apply(self, change)?,
                };
                CallRecord { attempt, reply, trace, inside_vtask: vtask.is_some() && undone_with == vtask }
            }
        };
        self.store.put_call(app, id, &key, Some(&record))?;
        self.calls_of(attempt)?.occurrences.insert(digest, key.occurrence + 1);
        if !has_calls {
            let mut task = self.task(id)?;
            task.extra.has_calls = true;
            self.save_task(task)?;
        }
        if let Some(vtask) = vtask.filter(|_| !has_calls) {
            self.vtask_mut(vtask)?.has_leftovers = true;
        }
        Ok(record.reply)
    }

    /// A semaphore that an earlier attempt created with another value moves by the difference, and is no clash.
    fn create_again(
        &mut self,
        attempt: AttemptId,
        owner: Owner,
        mut values: Vec<(String, i64)>,
        conflict: Option<ConflictAction>,
    ) -> Handled<Effective> {
        let task = self.flight.task(attempt).expect("the caller's attempt is current");
        let (app, id) = (task.app, task.id);
        let mut earlier = self.store.calls(app, id)?;
        earlier.retain(|(_, record)| {
            record.attempt != attempt && matches!(record.trace, Trace::Created(of, _) if of == owner)
        });
        let first: BTreeMap<_, _> = created(earlier.iter().map(|(_, record)| record))
            .map(|((_, name), value)| (name.to_owned(), value))
            .collect();
        let again: Vec<_> = values.extract_if(.., |(name, _)| first.contains_key(name)).collect();
        let mut effective = self.create_semaphores(owner, values, conflict)?;
        for (name, value) in &again {
            if self.add_if_exists(owner, name, value.saturating_sub(first[name]))?.is_none() {
                self.set_semaphore(owner, name, Some(*value))?;
            }
        }
        // The old calls no longer stand for what is there, so a later attempt must not take them for done.
        let moved: BTreeSet<_> = again.iter().map(|(name, _)| name).collect();
        for (key, mut record) in earlier {
            let Trace::Created(_, names) = &mut record.trace else { continue };
            if names.extract_if(.., |(name, _)| moved.contains(name)).count() > 0 {
                self.store.put_call(app, id, &key, None)?;
                let key = CallKey { digest: digest(&(key.digest, attempt)), ..key };
                self.store.put_call(app, id, &key, Some(&record))?;
            }
        }
        if let Trace::Created(_, names) = &mut effective.trace {
            names.extend(again);
        }
        Ok(effective)
    }

    fn calls_of(&mut self, attempt: AttemptId) -> Stored<&mut Calls> {
        let mut calls = Calls::default();
        if let Some(task) = self
            .flight
            .task(attempt)
            .filter(|task| task.extra.has_calls && self.flight.attempts[&attempt].calls.is_none())
        {
            // The server may have restarted while the attempt ran.
            let (own, earlier): (Vec<_>, Vec<_>) =
                self.store.calls(task.app, task.id)?.into_iter().partition(|(_, record)| record.attempt == attempt);
            for (key, _) in own {
                let count = calls.occurrences.entry(key.digest).or_default();
                *count = (*count).max(key.occurrence + 1);
            }
            let names = created(earlier.iter().map(|(_, record)| record)).map(|((_, name), _)| name.to_owned());
            calls.created_before = names.collect();
        }
        Ok(self.flight.attempts.get_mut(&attempt).expect("the attempt is held").calls.get_or_insert(calls))
    }

    fn has_created_before(&self, attempt: AttemptId, values: &[(String, i64)]) -> bool {
        let calls = self.flight.attempts[&attempt].calls.as_ref();
        calls.is_some_and(|calls| values.iter().any(|(name, _)| calls.created_before.contains(name)))
    }

    /// Goes through the task's records when an attempt ends.
    pub(crate) fn settle_calls(&mut self, task: &mut Task, attempt: AttemptId, succeeded: bool) -> Stored<()> {
        if !task.extra.has_calls {
            return Ok(());
        }
        let (own, earlier): (Vec<_>, Vec<_>) =
            self.store.calls(task.app, task.id)?.into_iter().partition(|(_, record)| record.attempt == attempt);
        // A member's records outlive its success, for a restart of the vtask.
        let all_go = succeeded && task.vtask.is_none();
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
                Trace::Created(owner, names) => {
                    !names.is_empty() && names.iter().all(|(name, _)| has_passed(owner, name))
                }
                Trace::Deleted(owner, names) => !names.is_empty() && names.iter().all(|name| has_passed(owner, name)),
                _ => false,
            };
            if all_go || cancels_out {
                self.store.put_call(task.app, task.id, key, None)?;
            }
        }
        if succeeded {
            let unrepeated = earlier.into_iter().filter(|(_, record)| all_go || record.trace.can_be_taken_back());
            self.take_back(task, unrepeated.collect())?;
        }
        task.extra.has_calls = !all_go;
        Ok(())
    }

    /// For a member whose vtask has succeeded. What a cleared member did was not repeated after the restart.
    pub(crate) fn close_calls(&mut self, task: &Task) -> Stored<()> {
        let calls = self.store.calls(task.app, task.id)?;
        if task.state == TaskState::Cleared {
            return self.take_back(task, calls);
        }
        calls.iter().try_for_each(|(key, _)| self.store.put_call(task.app, task.id, key, None))
    }

    /// For a vtask that restarts. A semaphore of the app that its members have created, and that no one else has
    /// changed, counts their own work, which is gone. So it starts again too.
    pub(crate) fn reset_own_semaphores(&mut self, app: AppId, members: &[TaskId]) -> Stored<()> {
        let mut calls = Vec::new();
        for member in members {
            calls.extend(self.store.calls(app, *member)?.into_iter().map(|(key, record)| (*member, key, record)));
        }
        let records = || calls.iter().map(|(.., record)| record).filter(|record| !record.inside_vtask);
        let (sums, mut own) = (sum_deltas(records()), BTreeSet::new());
        for ((owner, name), first) in created(records()) {
            let Some(sum) = sums.get(&(owner, name)) else { continue };
            if self.store.semaphore(owner, name)? == Some(first.wrapping_add(*sum)) {
                own.insert((owner, name));
            }
        }
        for (member, key, record) in &calls {
            let Trace::Added(owner, deltas) = &record.trace else { continue };
            if deltas.iter().all(|(name, _)| own.contains(&(*owner, name.as_str()))) {
                self.store.put_call(app, *member, key, None)?;
                for (name, delta) in deltas {
                    self.add_if_exists(*owner, name, delta.wrapping_neg())?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn drop_calls(&mut self, task: &Task, select: impl Fn(&CallRecord) -> bool) -> Stored<()> {
        let calls = if task.extra.has_calls { self.store.calls(task.app, task.id)? } else { Vec::new() };
        calls
            .iter()
            .filter(|(_, record)| select(record))
            .try_for_each(|(key, _)| self.store.put_call(task.app, task.id, key, None))
    }

    fn take_back(&mut self, task: &Task, calls: Vec<(CallKey, CallRecord)>) -> Stored<()> {
        for (key, record) in &calls {
            self.store.put_call(task.app, task.id, key, None)?;
            if let Trace::Pulled(item) = &record.trace {
                self.store.push_item(item)?;
            }
        }
        for ((owner, name), sum) in
            sum_deltas(calls.iter().map(|(_, record)| record)).into_iter().filter(|(_, sum)| *sum != 0)
        {
            let Some((old, new)) = self.add_if_exists(owner, name, sum.wrapping_neg())? else { continue };
            if old.signum() != new.signum() {
                let text = format!(
                    "task {} succeeded without repeating an earlier attempt's change of semaphore `{name}`, which was taken \
                     back from {old} to {new}: a join may have been missed or fired early",
                    task.id
                );
                let doubts = &mut self.apps.edit(&task.app).doubtful_joins;
                doubts.extend((doubts.len() < LISTED_DOUBTS).then(|| text.clone()));
                self.log(Some(task.app), "join", "error", text)?;
            }
        }
        Ok(())
    }
}

impl Trace {
    fn can_be_taken_back(&self) -> bool {
        matches!(self, Self::Added(..) | Self::Pulled(_))
    }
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
