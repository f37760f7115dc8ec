//! A task's life. Every change of state goes through [`Engine::move_task`], which keeps all counts true.

mod cleanup;
mod emit;
mod identity;
mod results;
mod retry;
mod routing;

pub(crate) use emit::{List, Plan, Source, hash_given};
pub(crate) use identity::occurrence;
pub(crate) use routing::{FROM_MODULE, TARGET_HEADERS, VTASK_ID, VTASK_PERMIT};

use crate::{Engine, Handled, Lane, StoreError, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;
use std::collections::{BTreeMap, BTreeSet};

/// The attempts that agents hold.
#[derive(Default)]
pub(crate) struct Flight {
    pub attempts: BTreeMap<AttemptId, Holding>,
    tasks: BTreeMap<TaskId, Task>,
    /// Starts are written when the batch commits, since a short task has ended by then.
    unsaved_starts: BTreeSet<TaskId>,
}

pub(crate) struct Holding {
    pub slot: SlotId,
    /// None once the attempt is fenced. It still takes up its slot until the agent says that it has ended.
    pub task: Option<TaskId>,
    /// Built when it is first needed.
    pub calls: Option<crate::shared::Calls>,
}

impl Flight {
    pub fn task(&self, attempt: AttemptId) -> Option<&Task> {
        self.tasks.get(&self.attempts.get(&attempt)?.task?)
    }

    /// Like a start, it is written when the batch commits.
    fn mark_syncing(&mut self, attempt: AttemptId) {
        let Some(task) = self.attempts[&attempt].task.and_then(|id| self.tasks.get_mut(&id)) else { return };
        task.extra.lease.as_mut().expect("a leased task has a lease").syncing = true;
        self.unsaved_starts.insert(task.id);
    }
}

impl Engine {
    pub(crate) fn task(&self, id: TaskId) -> Stored<Task> {
        self.task_if_any(id)?.ok_or_else(|| StoreError(format!("task {id} is missing from the store")))
    }

    pub(crate) fn task_if_any(&self, id: TaskId) -> Stored<Option<Task>> {
        match self.flight.tasks.get(&id) {
            Some(task) => Ok(Some(task.clone())),
            None => self.store.task(id),
        }
    }

    /// A task that a user has named.
    pub(crate) fn find_task(&self, id: TaskId) -> Handled<Task> {
        let visible = |task: &Task| task.state.status().is_some() && self.find_app(task.app).is_ok();
        Ok(self
            .task_if_any(id)?
            .filter(visible)
            .ok_or_else(|| RefusalKind::NotFound.because(format!("there is no task {id}")))?)
    }

    pub(crate) fn insert_tasks(&mut self, tasks: &[Task]) -> Stored<()> {
        let counted_alike = |a: &Task, b: &Task| {
            (a.module, a.state, &a.lane, a.vtask, &a.sort_key) == (b.module, b.state, &b.lane, b.vtask, &b.sort_key)
        };
        tasks.chunk_by(counted_alike).try_for_each(|alike| self.count_task(&alike[0], alike.len() as i64))?;
        self.store.insert_tasks(tasks)
    }

    /// Gives the task a new state, and with `change` whatever else goes with it.
    pub(crate) fn move_task(&mut self, mut task: Task, state: TaskState, change: impl FnOnce(&mut Task)) -> Stored<()> {
        self.count_task(&task, -1)?;
        task.state = state;
        change(&mut task);
        task.extra.dismissed &= state == TaskState::Cancelled || state.is_leased();
        self.count_task(&task, 1)?;
        self.save_task(task)
    }

    /// Writes a change that touches neither state, lane nor vtask.
    pub(crate) fn save_task(&mut self, task: Task) -> Stored<()> {
        self.store.update_task(&task)?;
        self.flight.unsaved_starts.remove(&task.id);
        if task.state.is_leased() {
            self.flight.tasks.insert(task.id, task);
        } else {
            self.flight.tasks.remove(&task.id);
        }
        Ok(())
    }

    /// Puts the task in the ready queue of `spot`, or lets it wait for its vtask's permit.
    pub(crate) fn make_ready(&mut self, task: Task, spot: crate::Spot) -> Stored<()> {
        let (state, admitted) = self.waiting_state(&task)?;
        self.move_task(task, state, |task| {
            task.lane = Lane { spot, admitted };
            task.due = None;
            task.extra.provisional = false;
        })
    }

    pub(crate) fn on_started(&mut self, attempt: AttemptId) -> Stored<()> {
        let Some(mut task) = self.flight.task(attempt).filter(|task| task.state == TaskState::Queued).cloned() else {
            return Ok(());
        };
        let slot = self.flight.attempts[&attempt].slot;
        self.count_task(&task, -1)?;
        task.state = TaskState::Running;
        task.attempts += 1;
        self.count_task(&task, 1)?;
        self.note_member_start(&task, slot)?;
        self.note_slot_start(slot);
        self.flight.unsaved_starts.insert(task.id);
        self.flight.tasks.insert(task.id, task);
        Ok(())
    }

    pub(crate) fn save_starts(&mut self) -> Stored<()> {
        std::mem::take(&mut self.flight.unsaved_starts)
            .iter()
            .try_for_each(|id| self.store.update_task(&self.flight.tasks[id]))
    }

    pub(crate) fn restore_lease(&mut self, task: Task) {
        let (attempt, lease) = task.attempt.zip(task.extra.lease.as_ref()).expect("a leased task has a lease");
        self.hold(attempt, lease.slot, task.id);
        if lease.syncing {
            let slot = self.slots.live(&lease.slot);
            slot.syncing.extend(slot.queue.pop_back().map(|attempt| (attempt, self.now)));
        }
        self.flight.tasks.insert(task.id, task);
    }

    pub(crate) fn hold(&mut self, attempt: AttemptId, slot: SlotId, task: TaskId) {
        self.flight.attempts.insert(attempt, Holding { slot, task: Some(task), calls: None });
        self.slots.live(&slot).queue.push_back(attempt);
    }

    fn count_task(&mut self, task: &Task, delta: i64) -> Stored<()> {
        let add = |count: &mut u64| *count = count.checked_add_signed(delta).expect("a count stays above zero");
        let module = self.modules.edit(&task.module);
        add(&mut module.counts[task.state as usize]);
        if task.state == TaskState::Cancelled && task.extra.dismissed {
            add(&mut module.dismissed);
        }
        if !module.ordered && task.sort_key != routing::UNSORTED {
            module.ordered = true;
            self.recall_all(task.module);
        }
        let app = self.apps.live(&task.app);
        app.version += 1;
        if task.state.is_leased() {
            add(&mut app.leased_tasks);
        }
        if task.state.is_open() {
            add(&mut app.open_tasks);
            self.agenda.changed_apps.insert(task.app);
        }
        if task.state == TaskState::Ready {
            self.count_ready(task.module, &task.lane, delta);
        }
        self.count_member(task, delta)
    }

    fn count_ready(&mut self, module: ModuleId, lane: &Lane, delta: i64) {
        let key = (module, lane.clone());
        match self.lanes.get(&key).map_or(0, |count| **count).checked_add_signed(delta) {
            Some(0) => drop(self.lanes.remove(&key)),
            count => self.lanes.insert(key, count.expect("a lane's count stays above zero")),
        }
        if delta > 0 {
            self.wake_spot(module, &lane.spot);
        }
    }
}
