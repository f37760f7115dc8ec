//! Each app's queue of actions on many tasks.

use super::{State, TaskState};
use scalebox_model::*;
use scalebox_protocol::TaskFilter;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Action {
    Retry,
    /// For `app cancel`.
    Cancel,
    /// For `task cancel`.
    Dismiss,
}

impl Action {
    pub fn applies_to(self, state: TaskState) -> bool {
        match self {
            Self::Retry => state.is_unsuccessful() || state == TaskState::Initial,
            Self::Cancel => state.is_open(),
            Self::Dismiss => state.is_open() || state == TaskState::Failed,
        }
    }
}

/// An action on every matching task that existed when it began.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BulkJob {
    pub action: Action,
    pub filter: TaskFilter,
    pub after: TaskId,
    pub last: TaskId,
}

impl BulkJob {
    pub fn new(action: Action, filter: TaskFilter) -> Self {
        Self { action, filter, after: TaskId(0), last: TaskId(0) }
    }

    pub fn takes(&self, state: TaskState) -> bool {
        match self.filter.status {
            Some(status) => self.action.applies_to(state) && state.status() == Some(status),
            // A failure is dismissed only when it is asked for by name.
            None => self.action.applies_to(state) && !(self.action == Action::Dismiss && state == TaskState::Failed),
        }
    }
}

impl State {
    pub fn has_bulk_jobs(&self) -> bool {
        let meta = &self.meta();
        !self.catalog.apps_with_bulk_jobs.is_empty() || !meta.purges.is_empty() || meta.has_old_answers
    }

    pub fn queue_bulk_job(&mut self, app: AppId, job: BulkJob) {
        self.catalog.apps.edit(&app).bulk_jobs.push_back(job);
        self.catalog.apps_with_bulk_jobs.insert(app);
    }

    /// The first job of the first app that has one.
    pub fn next_bulk_job(&self) -> Option<(AppId, BulkJob)> {
        let app = *self.catalog.apps_with_bulk_jobs.first()?;
        Some((app, self.app(app).bulk_jobs.front()?.clone()))
    }

    /// Replaces the app's first job with what is left of it.
    pub fn update_bulk_job(&mut self, app: AppId, rest: Option<BulkJob>) {
        let bulk_jobs = &mut self.catalog.apps.edit(&app).bulk_jobs;
        bulk_jobs.pop_front();
        rest.into_iter().for_each(|job| bulk_jobs.push_front(job));
        if bulk_jobs.is_empty() {
            self.catalog.apps_with_bulk_jobs.remove(&app);
        }
        self.touch_app(app);
    }
}
