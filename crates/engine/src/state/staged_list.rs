//! The one list of new tasks that is too long for a turn. Its tasks are stored in pieces as [`TaskState::Staged`], and
//! one write of its phase then decides for all of them whether they exist. A long list of semaphores goes the same way.

use super::{Owner, State, Stored, Task};
use scalebox_model::*;
use scalebox_protocol::{Refusal, Scope};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum ListPhase {
    /// Its lines are still being checked. The input that brought them is unanswered, so a restart rejects the list.
    #[default]
    Undecided,
    /// Its tasks exist, and are being put in their queues.
    Accepted,
    /// Its rows are being deleted.
    Rejected,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct StagedList {
    pub phase: ListPhase,
    /// The rows that are left have ids in this range, among those of other tasks.
    pub after: TaskId,
    pub last: TaskId,
    pub emitter: Option<TaskId>,
    /// The app that it starts, which goes if the list is rejected.
    pub new_app: Option<AppId>,
    /// What must neither end nor go away while rows are left.
    pub apps: BTreeSet<AppId>,
    pub modules: BTreeSet<ModuleId>,
    pub vtasks: BTreeSet<VtaskId>,
    /// For a list of semaphores: whose they are.
    pub semaphores: Option<(Scope, Owner)>,
    /// What the check of those semaphores has found, for the handler of their request: the first that are new.
    #[serde(skip)]
    pub checked: Option<Result<Vec<(String, i64)>, Refusal>>,
}

impl State {
    pub fn staged_list(&self) -> Option<&StagedList> {
        self.meta().staged_list.as_ref()
    }

    pub fn accepted_list(&self) -> Option<&StagedList> {
        self.staged_list().filter(|list| list.phase == ListPhase::Accepted)
    }

    pub fn has_staged_tasks(&self, module: ModuleId) -> bool {
        self.staged_list().is_some_and(|list| list.phase != ListPhase::Rejected && list.modules.contains(&module))
    }

    pub fn edit_staged_list(&mut self) -> &mut StagedList {
        self.edit_meta().staged_list.as_mut().expect("a list is staged")
    }

    pub fn insert_staged_tasks(&mut self, tasks: &[Task]) -> Stored<()> {
        let list = self.edit_staged_list();
        for task in tasks {
            list.last = task.id;
            list.apps.insert(task.app);
            list.modules.insert(task.module);
            list.vtasks.extend(task.extra.staged.as_ref().and_then(|staged| staged.vtask));
        }
        self.store.insert_tasks(tasks)
    }

    /// Its last row has gone.
    pub fn end_staged_list(&mut self) -> Stored<()> {
        let list = self.edit_meta().staged_list.take().expect("a list is staged");
        for app in list.apps {
            if self.apps().contains_key(&app) {
                self.edit_app(app);
            }
        }
        for id in list.vtasks {
            if self.peek_vtask(id)?.is_some_and(|vtask| self.apps().contains_key(&vtask.app)) {
                self.vtask_mut(id)?;
            }
        }
        Ok(())
    }
}
