//! Jobs over any number of rows, done a piece per batch so that they hold nothing else up. They survive a restart.

use crate::{Engine, Handled, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::TaskFilter;
use serde::{Deserialize, Serialize};

const ROWS_PER_PIECE: usize = 4_000;
/// A few seconds' work.
const PIECES_AT_A_STOP: usize = 250;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Action {
    Retry,
    /// For `app cancel`.
    Cancel,
    /// For `task cancel`.
    Dismiss,
}

impl Action {
    pub(super) fn applies_to(self, state: TaskState) -> bool {
        match self {
            Self::Retry => state.is_unsuccessful() || state == TaskState::Initial,
            Self::Cancel => state.is_open(),
            Self::Dismiss => state.is_open() || state == TaskState::Failed,
        }
    }
}

/// An action on every matching task that existed when it began.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Chore {
    action: Action,
    filter: TaskFilter,
    after: TaskId,
    last: TaskId,
}

impl Chore {
    pub(super) fn new(action: Action, filter: TaskFilter) -> Self {
        Self { action, filter, after: TaskId(0), last: TaskId(0) }
    }

    fn takes(&self, state: TaskState) -> bool {
        match self.filter.status {
            Some(status) => self.action.applies_to(state) && state.status() == Some(status),
            // A failure is dismissed only when it is asked for by name.
            None => self.action.applies_to(state) && !(self.action == Action::Dismiss && state == TaskState::Failed),
        }
    }
}

impl Engine {
    /// Does the first piece at once, and says how many tasks the whole will touch.
    pub(super) fn begin_chore(&mut self, mut chore: Chore) -> Handled<u64> {
        let app = chore.filter.app;
        let modules = match &chore.filter.module {
            Some(name) => vec![self.find_module(app, name)?],
            None => self.find_app(app)?.modules.clone(),
        };
        let states = || TaskState::ALL.into_iter().filter(|state| chore.takes(*state));
        let candidates =
            modules.iter().flat_map(|module| states().map(|state| self.modules[module].count(state))).sum();
        if candidates == 0 {
            return Ok(0);
        }
        chore.last = TaskId(self.meta[&()].last_ids.task);
        let mut touched = self.do_piece(&mut chore)?;
        // The counts do not tell hosts or vtasks apart, so those selections are finished here.
        while chore.after < chore.last && (chore.filter.host.is_some() || chore.filter.vtask.is_some()) {
            touched += self.do_piece(&mut chore)?;
        }
        if chore.after >= chore.last {
            return Ok(touched);
        }
        self.apps.edit(&app).chores.push_back(chore);
        self.directory.apps_with_chores.insert(app);
        Ok(candidates)
    }

    fn do_piece(&mut self, chore: &mut Chore) -> Stored<u64> {
        let rows = self.store.scan_tasks(chore.filter.app, chore.after, ROWS_PER_PIECE)?;
        chore.after = rows.get(ROWS_PER_PIECE - 1).map_or(chore.last, |(id, ..)| *id);
        let only_module = chore.filter.module.as_ref().map(|name| self.find_module(chore.filter.app, name).ok());
        let mut touched = 0;
        // Last first: a slot whose running task is stopped would start the next before it heard of that one.
        for (id, module, state) in rows.into_iter().rev() {
            if id > chore.last
                || only_module.is_some_and(|only| only != Some(module))
                || !state.is_leased() && !chore.takes(state)
            {
                continue;
            }
            let task = self.task(id)?;
            if chore.takes(task.state) && is_at(&task, &chore.filter) {
                touched += 1;
                match chore.action {
                    Action::Retry if self.apps[&task.app].status == AppStatus::Cancelled => {}
                    Action::Retry => self.retry_task(task)?,
                    Action::Cancel => self.cancel_task(task)?,
                    Action::Dismiss => self.dismiss_task(task)?,
                }
            }
        }
        self.settle_vtasks().map(|()| touched)
    }

    pub(crate) fn has_chores(&self) -> bool {
        let meta = &self.meta[&()];
        !self.directory.apps_with_chores.is_empty() || !meta.purges.is_empty() || meta.has_old_answers
    }

    fn purge_piece(&mut self, app: AppId) -> Stored<()> {
        if self.store.purge_app(app, ROWS_PER_PIECE)? {
            self.meta.edit(&()).purges.remove(0);
        }
        Ok(())
    }

    /// Whoever deletes an app and then stops the server expects the space back, and the next start may be far off.
    pub(crate) fn purge_before_stop(&mut self) -> Stored<()> {
        for _ in 0..PIECES_AT_A_STOP {
            let Some(app) = self.meta[&()].purges.first().copied().filter(|_| !self.is_read_only()) else { break };
            self.purge_piece(app)?;
        }
        Ok(())
    }

    pub(crate) fn do_chores(&mut self) -> Stored<()> {
        if let Some(app) = self.directory.apps_with_chores.pop_first() {
            if let Some(mut chore) = self.apps.edit(&app).chores.pop_front() {
                self.do_piece(&mut chore)?;
                if chore.after < chore.last {
                    self.apps.edit(&app).chores.push_front(chore);
                }
                self.directory.apps_with_chores.insert(app);
            }
            self.apps.live(&app).version += 1;
        } else if let Some(app) = self.meta[&()].purges.first().copied() {
            self.purge_piece(app)?;
        } else if self.meta[&()].has_old_answers
            && self.store.forget_answers(self.meta[&()].answer_generation - 1, ROWS_PER_PIECE)?
        {
            self.meta.edit(&()).has_old_answers = false;
        }
        Ok(())
    }
}

fn is_at(task: &Task, filter: &TaskFilter) -> bool {
    filter.vtask.is_none_or(|vtask| task.vtask == Some(vtask))
        && filter.host.as_deref().is_none_or(|host| task.shown_host() == Some(host))
}
