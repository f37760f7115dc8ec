//! What the store keeps of each module's past: its size, and the deletion of old tasks.

use super::{AttemptRecord, Owner, State, Stored, Task, TaskState};
use scalebox_model::*;
use serde::{Deserialize, Serialize};

/// What a row takes with its index entries, apart from its texts, as measured on SQLite.
pub const TASK_ROW_BYTES: u64 = 130;
pub const ATTEMPT_ROW_BYTES: u64 = 130;
const LINEAGE_BYTES: u64 = 150;

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct History {
    /// An estimate, which is kept up as rows come and go.
    pub bytes: u64,
    /// All that have ever been recorded.
    pub attempts: u64,
    pub last_recorded: WallTime,
    /// The succeeded and the dismissed tasks that `keep_days` has deleted. They stay in the module's counts.
    #[serde(skip_serializing_if = "super::is_default")]
    pub expired: (u64, u64),
}

impl History {
    pub fn expired_total(&self) -> u64 {
        self.expired.0 + self.expired.1
    }

    pub fn expired_in(&self, state: TaskState) -> u64 {
        match state {
            TaskState::Succeeded => self.expired.0,
            TaskState::Cancelled => self.expired.1,
            _ => 0,
        }
    }
}

/// What the store has of one task's attempts.
#[derive(Default)]
pub struct AttemptsKept {
    pub last_recorded: Option<WallTime>,
    /// Their places in the order in which all attempts ended.
    pub positions: Vec<u64>,
    pub with_chunks: Vec<AttemptId>,
    pub bytes: u64,
}

impl Task {
    /// It leaves out what changes as the task runs, so that its deletion takes away what its creation added.
    fn stored_bytes(&self) -> u64 {
        let texts = self.headers.iter().filter(|(name, _)| !name.starts_with("_vtask_")).chain(&self.extra.fields);
        let bytes = self.body.0.len() + texts.map(|(name, value)| name.len() + value.len() + 6).sum::<usize>();
        TASK_ROW_BYTES + bytes as u64 + self.lineage().map_or(0, |_| LINEAGE_BYTES)
    }
}

impl State {
    fn histories(&self, app: AppId) -> impl Iterator<Item = &History> {
        self.app(app).modules.iter().map(|module| &self.module(*module).history)
    }

    pub fn stored_bytes(&self, app: AppId) -> u64 {
        self.histories(app).map(|history| history.bytes).sum()
    }

    pub fn recorded_attempts(&self, app: AppId) -> u64 {
        self.histories(app).map(|history| history.attempts).sum()
    }

    pub fn expired_tasks(&self, app: AppId) -> u64 {
        self.histories(app).map(History::expired_total).sum()
    }

    pub fn last_active(&self, id: AppId) -> WallTime {
        let app = self.app(id);
        self.histories(id).map(|history| history.last_recorded).fold(app.created.max(app.status_set), WallTime::max)
    }

    /// For new tasks of one module.
    pub(super) fn count_bytes(&mut self, tasks: &[Task]) {
        self.catalog.modules.edit(&tasks[0].module).history.bytes += tasks.iter().map(Task::stored_bytes).sum::<u64>();
    }

    pub fn insert_attempt(&mut self, attempt: AttemptRecord) -> Stored<()> {
        let history = &mut self.catalog.modules.edit(&attempt.module).history;
        (history.attempts, history.last_recorded) = (history.attempts + 1, attempt.recorded);
        history.bytes += self.store.insert_attempt(attempt)?;
        Ok(())
    }

    pub fn put_output_chunk(&mut self, attempt: AttemptId, index: u32, bytes: &[u8]) -> Stored<()> {
        let Some(&Task { app, module, .. }) = self.task_of(attempt) else { return Ok(()) };
        self.catalog.modules.edit(&module).history.bytes += bytes.len() as u64;
        self.store.put_output_chunk(app, attempt, index, bytes)
    }

    /// For tasks and vtasks of one app that have ended, and that nothing needs any more.
    pub fn delete_old(&mut self, app: AppId, tasks: &[(Task, AttemptsKept)], vtasks: &[VtaskId]) -> Stored<()> {
        for (task, attempts) in tasks {
            let module = self.catalog.modules.edit(&task.module);
            module.history.bytes = module.history.bytes.saturating_sub(task.stored_bytes() + attempts.bytes);
            match task.state {
                TaskState::Succeeded => module.history.expired.0 += 1,
                TaskState::Cancelled => module.history.expired.1 += 1,
                unseen => module.counts[unseen as usize] -= 1,
            }
        }
        self.touch_app(app);
        vtasks.iter().try_for_each(|vtask| self.store.clear_shared(Owner { app, vtask: *vtask }))?;
        self.store.delete_old(app, tasks, vtasks)
    }

    /// Where the sweep for the app's old tasks goes on.
    pub fn set_swept(&mut self, app: AppId, last: TaskId) {
        self.catalog.apps.live(&app).swept = last;
    }

    /// The attempts that the slot holds, and those that it will get, run in this image.
    pub fn set_slot_image(&mut self, id: SlotId, image: SlotImage) -> Stored<()> {
        let slot = self.slot(id);
        if slot.image.as_ref() == Some(&image) {
            return Ok(());
        }
        let first = slot.live.attempts().min().unwrap_or(self.next_attempt());
        let (app, module, record) = (self.app_of_slot(id), slot.module, serde_json::to_string(&image)?);
        self.fleet.slots.edit(&id).image = Some(image);
        self.store.put_provenance(app, module, id, first, &record)
    }

    /// Call it before the app adopts the spec.
    pub fn record_provenance(&mut self, app: AppId, spec: &AppSpec) -> Stored<()> {
        let (old, first) = (self.app(app).live.spec.clone(), self.next_attempt());
        for (id, module) in self.app(app).modules.clone().into_iter().zip(&spec.modules) {
            let (before, now) = (&self.module(id).live.spec, Provenance::of(spec, module));
            if before.name.is_empty() || Provenance::of(&old, before) != now {
                self.store.put_provenance(app, id, SlotId(0), first, &serde_json::to_string(&now)?)?;
            }
        }
        Ok(())
    }

    fn next_attempt(&self) -> AttemptId {
        AttemptId(self.meta().last_ids.attempt + 1)
    }
}
