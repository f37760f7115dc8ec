//! Attempts in flight and their tasks. Every change of a task's state goes through [`State::move_task`] or
//! [`State::lease_task`], which keep all counts true.

use super::id_map::IdMap;
use super::{BY_PATH_AHEAD, Before, Handled, State, StateChange, StoreError, Stored, Task, TaskState, Trace, UNSORTED};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;
use std::collections::{BTreeMap, BTreeSet, hash_map};

/// The attempts that agents hold.
#[derive(Default)]
pub(crate) struct InFlight {
    /// These two have no order, so whatever goes through one must sort it first.
    pub attempts: IdMap<AttemptId, HeldAttempt>,
    tasks: IdMap<TaskId, Box<Task>>,
    /// Starts are written when the batch commits, since a short task has ended by then.
    unsaved_starts: BTreeSet<TaskId>,
    pub(super) gangs: super::gangs::Gangs,
}

pub(crate) struct HeldAttempt {
    pub slot: SlotId,
    /// None for the further members of a gang, and once the attempt is fenced. It still takes up its slot until the agent says that it has ended.
    pub task: Option<TaskId>,
    /// Built when it is first needed.
    pub calls: Option<Box<Calls>>,
}

impl InFlight {
    pub fn task(&self, attempt: AttemptId) -> Option<&Task> {
        self.tasks.get(&self.attempts.get(&attempt)?.task?).map(Box::as_ref)
    }

    /// Like a start, it is written when the batch commits.
    pub(crate) fn mark_syncing(&mut self, attempt: AttemptId) {
        let Some(task) = self.attempts[&attempt].task.and_then(|id| self.tasks.get_mut(&id)) else { return };
        task.extra.lease.as_mut().expect("a leased task has a lease").syncing = true;
        self.unsaved_starts.insert(task.id);
    }
}

/// What an attempt needs of its task's records, so that no call has to read them all.
#[derive(Default)]
pub(crate) struct Calls {
    /// How often the attempt has made each recorded call.
    pub occurrences: BTreeMap<[u8; 16], u32>,
    /// The semaphores that earlier attempts have created.
    pub created_before: BTreeSet<String>,
    /// How often the attempt has added each task line directly.
    pub lines: foldhash::HashMap<u64, u32>,
}

impl Calls {
    pub fn count_lines(&mut self, trace: &Trace) {
        if let Trace::Listed(lines) = trace {
            lines.iter().for_each(|line| *self.lines.entry(*line).or_default() += 1);
        }
    }
}

impl State {
    pub fn attempts(&self) -> &IdMap<AttemptId, HeldAttempt> {
        &self.in_flight.attempts
    }

    pub fn task_of(&self, attempt: AttemptId) -> Option<&Task> {
        self.in_flight.task(attempt)
    }

    pub fn task(&self, id: TaskId) -> Stored<Task> {
        self.task_if_any(id)?.ok_or_else(|| StoreError(format!("task {id} is missing from the store")))
    }

    pub fn task_if_any(&self, id: TaskId) -> Stored<Option<Task>> {
        match self.in_flight.tasks.get(&id) {
            Some(task) => Ok(Some(Task::clone(task))),
            None => self.store.task(id),
        }
    }

    /// A task that a user has named.
    pub fn find_task(&self, id: TaskId) -> Handled<Task> {
        let visible = |task: &Task| task.state.status().is_some() && self.find_app(task.app).is_ok();
        Ok(self
            .task_if_any(id)?
            .filter(visible)
            .ok_or_else(|| RefusalKind::NotFound.because(format!("there is no task {id}")))?)
    }

    pub fn insert_tasks(&mut self, tasks: &[Task]) -> Stored<()> {
        let counted_alike = |a: &Task, b: &Task| {
            (a.module, a.state, &a.lane, a.vtask, &a.sort_key) == (b.module, b.state, &b.lane, b.vtask, &b.sort_key)
        };
        tasks.chunk_by(counted_alike).try_for_each(|alike| self.count_task(&alike[0], alike.len() as i64))?;
        tasks.chunk_by(|a, b| a.module == b.module).for_each(|tasks| self.count_bytes(tasks));
        tasks.iter().try_for_each(|task| self.note_move(task, &Before::NOTHING))?;
        self.store.insert_tasks(tasks)
    }

    /// For a staged row that becomes this task.
    pub fn unstage_task(&mut self, task: Task) -> Stored<()> {
        self.count_bytes(std::slice::from_ref(&task));
        self.count_task(&task, 1)?;
        self.note_move(&task, &Before::NOTHING)?;
        self.save_task(task)
    }

    /// Gives the task a new state, and with `change` whatever else goes with it.
    pub fn move_task(&mut self, mut task: Task, state: TaskState, change: impl FnOnce(&mut Task)) -> Stored<()> {
        self.count_move(&mut task, state, change)?;
        self.save_task(task)
    }

    /// Moves a ready task to `Queued`. `change` gives it an attempt, a host and a lease. It may change more only if
    /// the task then has a vtask.
    pub fn lease_task(&mut self, mut task: Task, change: impl FnOnce(&mut Task)) -> Stored<()> {
        self.count_move(&mut task, TaskState::Queued, change)?;
        if task.vtask.is_some() {
            return self.save_task(task);
        }
        self.store.lease_task(&task)?;
        self.in_flight.tasks.insert(task.id, Box::new(task));
        Ok(())
    }

    fn count_move(&mut self, task: &mut Task, state: TaskState, change: impl FnOnce(&mut Task)) -> Stored<()> {
        let (before, has_dependents) = (Before::of(task), task.extra.has_dependents);
        self.count_task(task, -1)?;
        task.state = state;
        change(task);
        task.extra.has_dependents |= has_dependents;
        task.extra.dismissed &= state == TaskState::Cancelled || state.is_leased();
        self.count_task(task, 1)?;
        self.note_move(task, &before)
    }

    /// Writes a change that touches neither state, lane nor vtask.
    pub fn save_task(&mut self, task: Task) -> Stored<()> {
        self.store.update_task(&task)?;
        self.in_flight.unsaved_starts.remove(&task.id);
        if task.state.is_leased() {
            self.in_flight.tasks.insert(task.id, Box::new(task));
        } else {
            self.in_flight.tasks.remove(&task.id);
        }
        Ok(())
    }

    pub fn on_started(&mut self, attempt: AttemptId) -> Stored<()> {
        let Some(&HeldAttempt { slot, task: Some(id), .. }) = self.in_flight.attempts.get(&attempt) else {
            return Ok(());
        };
        let mut task = match self.in_flight.tasks.entry(id) {
            hash_map::Entry::Occupied(entry) if entry.get().state == TaskState::Queued => entry.remove(),
            _ => return Ok(()),
        };
        self.count_task(&task, -1)?;
        task.state = TaskState::Running;
        task.attempts += 1;
        self.count_task(&task, 1)?;
        self.note_member_start(&task, slot)?;
        self.note_slot_start(slot);
        self.in_flight.unsaved_starts.insert(task.id);
        self.in_flight.tasks.insert(task.id, task);
        Ok(())
    }

    pub(super) fn save_starts(&mut self) -> Stored<()> {
        std::mem::take(&mut self.in_flight.unsaved_starts)
            .iter()
            .try_for_each(|id| self.store.update_task(&self.in_flight.tasks[id]))
    }

    pub(super) fn restore_lease(&mut self, task: Task) {
        let (attempt, lease) = task.attempt.zip(task.extra.lease.as_ref()).expect("a leased task has a lease");
        self.hold(attempt, lease.slot, task.id);
        lease.gang.iter().for_each(|gang| self.hold_gang(attempt, gang));
        if lease.syncing {
            let slot = self.fleet.slots.live(&lease.slot);
            slot.syncing.extend(slot.queue.pop_back().map(|attempt| (attempt, self.now)));
        }
        self.in_flight.tasks.insert(task.id, Box::new(task));
    }

    pub fn hold(&mut self, attempt: AttemptId, slot: SlotId, task: TaskId) {
        self.in_flight.attempts.insert(attempt, HeldAttempt { slot, task: Some(task), calls: None });
        self.fleet.slots.live(&slot).queue.push_back(attempt);
    }

    fn count_task(&mut self, task: &Task, delta: i64) -> Stored<()> {
        let add = |count: &mut u64| *count = count.checked_add_signed(delta).expect("a count stays above zero");
        let module = self.catalog.modules.edit(&task.module);
        add(&mut module.counts[task.state as usize]);
        if task.state == TaskState::Cancelled && task.extra.dismissed {
            add(&mut module.dismissed);
        }
        if task.state == TaskState::Succeeded && task.outcome.is_some_and(|outcome| outcome.cause == Cause::Cached) {
            add(&mut module.cached);
        }
        // Until then, its tasks may have waited for memory that they turn out not to need.
        let is_first_success = task.state == TaskState::Succeeded && module.count(task.state) as i64 == delta;
        let wakes_module = is_first_success && module.count(TaskState::Ready) > 0;
        if !module.ordered && task.sort_key != UNSORTED && task.sort_key.first() != Some(&BY_PATH_AHEAD) {
            module.ordered = true;
            self.note(StateChange::ModuleOrdered(task.module));
        }
        if wakes_module {
            self.note(StateChange::Module(task.module));
        }
        let app = self.catalog.apps.live(&task.app);
        app.version += 1;
        if task.state.is_leased() {
            add(&mut app.leased_tasks);
        }
        if task.state.is_open() && task.state != TaskState::Blocked {
            add(&mut app.open_tasks);
            self.note(StateChange::AppActivity(task.app));
        }
        if task.state == TaskState::Ready {
            self.count_ready(task, delta);
        }
        self.count_member(task, delta)
    }

    /// Takes the task from its attempt, which keeps its place in its slot until its agent says that it has ended.
    pub fn detach_task(&mut self, attempt: AttemptId) -> SlotId {
        let holding = self.in_flight.attempts.get_mut(&attempt).expect("a leased task is held");
        holding.task = None;
        holding.slot
    }

    /// Frees the attempt's place in its slot, while its result waits for the host's disks.
    pub fn set_syncing(&mut self, attempt: AttemptId) {
        let slot = self.in_flight.attempts[&attempt].slot;
        self.leave_queue(slot, attempt);
        self.fleet.slots.live(&slot).syncing.insert(attempt, self.now);
        self.in_flight.mark_syncing(attempt);
    }

    /// What is known of the attempt's calls. `load` is used if nothing is yet.
    pub fn calls_or(&mut self, attempt: AttemptId, load: Calls) -> &mut Calls {
        self.in_flight.attempts.get_mut(&attempt).expect("the attempt is held").calls.get_or_insert_with(|| load.into())
    }

    /// Whether this host holds the attempt. Anything else that it says of an attempt is stale.
    pub fn holds_attempt(&self, host: HostId, attempt: AttemptId) -> bool {
        self.in_flight.attempts.get(&attempt).is_some_and(|holding| self.slot(holding.slot).host == host)
    }

    pub fn is_syncing(&self, attempt: AttemptId) -> bool {
        let holding = self.in_flight.attempts.get(&attempt);
        holding.is_some_and(|holding| self.slot(holding.slot).live.syncing.contains_key(&attempt))
    }

    /// Frees the attempt's place in its slot. Unless it was fenced, it gives up its task, which the caller must move on.
    pub fn vacate(&mut self, attempt: AttemptId) -> Stored<Option<Task>> {
        let Some(holding) = self.in_flight.attempts.remove(&attempt) else { return Ok(None) };
        if self.fleet.slots.live(&holding.slot).syncing.remove(&attempt).is_none() {
            self.leave_queue(holding.slot, attempt);
        } else {
            self.note(StateChange::SlotFree(holding.slot));
        }
        if holding.task.is_none() {
            self.note_fenced_end(holding.slot, attempt);
        }
        holding
            .task
            .map(|id| self.in_flight.tasks.remove(&id).map_or_else(|| self.task(id), |task| Ok(*task)))
            .transpose()
    }

    fn leave_queue(&mut self, slot: SlotId, attempt: AttemptId) {
        let queue = &mut self.fleet.slots.live(&slot).queue;
        queue.remove(queue.iter().position(|held| *held == attempt).expect("a held attempt is in its slot's queue"));
        let has_tasks_ahead = queue.len() > 1;
        if !(has_tasks_ahead && self.module(self.slot(slot).module).live.slots.prefetching.contains(&slot)) {
            self.file_slot(slot);
        }
        self.note(StateChange::SlotFree(slot));
    }
}
