//! Whether a planned task is new, a repeat that adds nothing, or a clash.
//!
//! A task is identified by its module, `from_module`, target, vtask, body and occurrence. The occurrence tells apart
//! the equal lines of one list or attempt, and passes on to all that they emit.

use super::emit::{List, Plan, Source};
use super::routing::{FROM_MODULE, VTASK_ID};
use crate::{Engine, Handled, Stored, Task, TaskState};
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

impl Engine {
    pub(super) fn plan_identity(
        &self,
        plan: &mut Plan,
        source: &Source,
        mut task: Task,
        conflict: Option<ConflictAction>,
    ) -> Handled<()> {
        let spec = &self.apps[&task.app].live.spec;
        let drops_repeats = conflict == Some(ConflictAction::Ignore);
        let is_counted = !drops_repeats && !spec.merges_equal_lines && source.list != List::Numbered;
        let inherited = task.extra.occurrence;
        if drops_repeats {
            task.extra.occurrence = 0;
        } else if is_counted {
            task.extra.occurrence = occurrence(inherited, 0);
        }
        let mut identity = self.identity_hash(&task);
        let mut stored = self.store.tasks_with_identity(task.module, identity)?;
        if spec.every_line_is_a_task && !drops_repeats {
            // Only the first of equal lines can be found again, which is all that IGNORE needs.
            if stored.is_empty() && !plan.first_of_hash.contains_key(&identity) {
                task.identity = Some(identity);
                plan.first_of_hash.insert(identity, plan.tasks.len());
            }
            plan.tasks.push(task);
            return Ok(());
        }
        if is_counted {
            let first = stored.iter().find(|old| self.same_identity(old, &task));
            let number = self.count_line(plan, source, identity as u64 ^ task.extra.given_headers, first);
            if let List::Stream(stream) = source.list {
                match first.map(|first| first.id) {
                    Some(first) => drop(plan.stream_counts.insert(first, number + 1)),
                    None if number == 0 => task.extra.streams = vec![(stream, 1)],
                    None => {
                        let first = self.planned_twin(plan, identity, &task).expect("its first line was planned");
                        plan.tasks[first].extra.streams = vec![(stream, number + 1)];
                    }
                }
            }
            if number > 0 {
                task.extra.occurrence = occurrence(inherited, number.into());
                identity = self.identity_hash(&task);
                stored = self.store.tasks_with_identity(task.module, identity)?;
            }
        }
        if task.vtask.is_none() && self.left_before_restart(source, || crate::vtasks::leaving_digest(&task))? {
            plan.added.skipped += 1;
            return Ok(());
        }
        task.identity = Some(identity);
        if let Some(first) = self.planned_twin(plan, identity, &task) {
            let first = &mut plan.tasks[first];
            match self.judge_clash(source, first, &task, conflict)? {
                Clash::Skip => {}
                Clash::Replace => {
                    task.extra.streams = std::mem::take(&mut first.extra.streams);
                    *first = Task { id: first.id, ..task };
                }
            }
            plan.added.skipped += 1;
            return Ok(());
        }
        let mut same = stored.iter().filter(|old| self.same_identity(old, &task));
        let revivable = |old: &&Task| {
            old.state == TaskState::Cleared
                && self.same_origin(old, &task)
                && plan.with_hash(identity).all(|index| plan.tasks[index].id != old.id)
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
        plan.push_with_hash(identity, task);
        Ok(())
    }

    /// Counts a line, and gives how many equal ones its list or attempt has had before. `first` is the stored task
    /// of the first of them, which keeps a stream's count between its requests so that no memory grows with a list.
    pub(crate) fn count_line(&self, plan: &mut Plan, source: &Source, line: u64, first: Option<&Task>) -> u32 {
        let in_earlier_requests = || match source.list {
            List::Stream(stream) => first?.extra.streams.iter().find(|(id, _)| *id == stream).map(|(_, count)| *count),
            _ => self.flight.attempts.get(&source.task.as_ref()?.attempt?)?.calls.as_ref()?.lines.get(&line).copied(),
        };
        plan.lines.push(line);
        let count = plan.line_counts.entry(line).or_insert_with(|| in_earlier_requests().unwrap_or(0));
        std::mem::replace(count, *count + 1)
    }

    pub(super) fn save_stream_count(&mut self, first: TaskId, stream: u64, count: u32) -> Stored<()> {
        let mut task = self.task(first)?;
        let streams = &mut task.extra.streams;
        streams.retain(|(other, _)| *other != stream);
        streams.truncate(STREAMS_COUNTED - 1);
        streams.insert(0, (stream, count));
        self.save_task(task)
    }

    /// An overwritten head starts a new vtask, whose tasks are new too. Each takes over the recorded calls of the task
    /// that stood in its place, so that it does not count again.
    pub(super) fn succeed_earlier_run(&mut self, task: &mut Task) -> Stored<()> {
        let vtask = self.identity_vtask(task).and_then(|id| id.parse().ok()).map(|id| self.peek_vtask(id));
        for earlier in vtask.transpose()?.flatten().map(|vtask| vtask.replaces).unwrap_or_default() {
            let mut twin = task.clone();
            twin.headers.insert(VTASK_ID.into(), earlier.to_string());
            let stored = self.store.tasks_with_identity(task.module, self.identity_hash(&twin))?;
            if let Some(old) = stored.iter().find(|old| self.same_origin(old, &twin)) {
                task.extra.overwrites = old.extra.overwrites + 1;
                return self.inherit_calls(old, task);
            }
        }
        Ok(())
    }

    fn planned_twin(&self, plan: &Plan, identity: i64, task: &Task) -> Option<usize> {
        plan.with_hash(identity).find(|index| self.same_identity(&plan.tasks[*index], task))
    }

    /// In a vtask the target is left out, so that a restart on another host finds the task's old id.
    fn identity_hash(&self, task: &Task) -> i64 {
        let vtask = self.identity_vtask(task);
        let target = vtask.is_none().then_some(&task.extra.target);
        let origin = postcard::to_stdvec(&(task.module, task.header(FROM_MODULE), vtask, target)).expect("plain data");
        xxh3_64_with_seed(&task.body.0, xxh3_64(&origin) ^ task.extra.occurrence) as i64
    }

    fn same_origin(&self, a: &Task, b: &Task) -> bool {
        (a.module, &a.body, a.extra.occurrence) == (b.module, &b.body, b.extra.occurrence)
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
}
