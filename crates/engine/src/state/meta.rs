//! What belongs to the server as a whole: the ids given so far, stored answers and the archive's totals.

use super::{Micros, SECOND, StagedList, State, Stored};
use scalebox_model::*;
use scalebox_protocol::{Counts, Reply, RequestId};
use serde::{Deserialize, Serialize};

/// An answer is kept for one to two generations. Time in which the server is down does not count.
const ANSWER_GENERATION: Micros = 900 * SECOND;

/// What `status` adds to the apps in memory.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Archive {
    pub apps: u64,
    pub tasks: Counts,
    /// No app in the archive is newer, unless it is nested.
    pub newest: AppId,
}

impl Archive {
    pub fn count(&mut self, tasks: Counts, by: fn(u64, u64) -> u64) {
        let Counts { succeeded, failed, cancelled, blocked, cached, .. } = &mut self.tasks;
        (*blocked, *cached) = (by(*blocked, tasks.blocked), by(*cached, tasks.cached));
        (*succeeded, *failed) = (by(*succeeded, tasks.succeeded), by(*failed, tasks.failed));
        (*cancelled, self.apps) = (by(*cancelled, tasks.cancelled), by(self.apps, 1));
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Meta {
    pub last_ids: LastIds,
    /// The engine's clock and the wall clock when this was saved.
    pub clock: (Micros, WallTime),
    /// Answers are stored by generation, and all but the newest two are deleted.
    pub answer_generation: u64,
    pub has_old_answers: bool,
    /// Deleted apps whose rows are still being removed.
    pub purges: Vec<AppId>,
    pub staged_list: Option<StagedList>,
    #[serde(rename = "shelf")]
    pub archive: Archive,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LastIds {
    pub app: u64,
    pub module: u64,
    pub task: u64,
    pub attempt: u64,
    pub vtask: u64,
    pub host: u64,
    pub slot: u64,
    pub runner: u64,
    pub cleanup: u64,
    pub token: u64,
    pub queue_item: u64,
    pub semaphore: u64,
    /// For the order of tasks that are gathered.
    pub order: u64,
}

impl State {
    pub fn meta(&self) -> &Meta {
        &self.meta[&()]
    }

    pub fn next_id<T: From<u64>>(&mut self, counter: impl FnOnce(&mut LastIds) -> &mut u64) -> T {
        let last = counter(&mut self.meta.edit(&()).last_ids);
        *last += 1;
        T::from(*last)
    }

    pub fn edit_meta(&mut self) -> &mut Meta {
        self.meta.edit(&())
    }

    pub fn stored_answer(&self, id: RequestId) -> Stored<Option<Reply>> {
        self.store.answer(self.meta().answer_generation, id)
    }

    pub fn store_answer(&mut self, id: RequestId, reply: &Reply) -> Stored<()> {
        if self.now - self.answers_since > ANSWER_GENERATION.max(2 * self.config.host_timeout) {
            self.answers_since = self.now;
            let meta = self.meta.edit(&());
            (meta.answer_generation, meta.has_old_answers) = (meta.answer_generation + 1, true);
        }
        self.store.put_answer(self.meta[&()].answer_generation, id, reply)
    }
}
