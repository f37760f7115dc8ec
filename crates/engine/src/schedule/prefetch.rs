//! A little work ahead for each slot, so that none waits for the disk, and taking it back when another slot is idle.

use crate::state::entities::Phase;
use crate::{Engine, MILLISECOND, Micros, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::ToAgent;

/// How much work a slot holds beyond its running task. It covers the agent's and the server's lingering and a slow sync.
const WORK_AHEAD: Micros = 40 * MILLISECOND;
/// A slot with less work than this waits for the commit.
const WORK_RUNNING_OUT: Micros = 16 * MILLISECOND;
const MOST_TASKS_AHEAD: u64 = 1_024;
/// What a module's slots hold ahead between them. Of small tasks that is more than the server can end in a commit.
const MOST_BYTES_AHEAD: usize = 32 << 20;
/// What a held task takes of memory, beyond its body and headers.
const TASK_OVERHEAD_BYTES: usize = 1 << 10;
/// How many slots are compared when one is chosen to give tasks back.
const RECALL_SAMPLE: usize = 16;

impl Engine {
    pub(super) fn may_prefetch(&self, id: ModuleId) -> bool {
        !self.modules[&id].ordered && !self.checks_each_start(id)
    }

    /// Whether a gate must be checked at each start, or a start must be certain.
    pub(super) fn checks_each_start(&self, id: ModuleId) -> bool {
        let spec = &self.modules[&id].live.spec;
        self.counts_starts(id)
            || spec.faults.never_rerun
            || spec.faults.task_min_seconds.is_some()
            || spec.faults.max_tasks_per_minute.is_some()
            || spec.slots.max_tasks.is_some()
    }

    pub(super) fn prefetch(&mut self, id: SlotId) -> Stored<()> {
        let (slot, seat) = (&self.slots[&id], self.seat(id));
        let module = &self.modules[&seat.module];
        let held = slot.live.queue.len() as u64;
        let unsettled =
            slot.live.recalled || slot.live.last_failed || slot.live.gate.is_some() || self.is_set_aside(seat);
        if held == 0 || unsettled || slot.phase != Phase::On || module.live.spec.launch.batch_atomic {
            return Ok(());
        }
        let Some(mean) = module.live.mean_run.filter(|_| self.may_prefetch(seat.module) && !self.should_run_dry(id))
        else {
            return Ok(());
        };
        let ahead = (WORK_AHEAD / mean.max(1)).min(self.most_ahead(id));
        let depth = (1 + ahead).max(self.batch_size(seat.module) as u64);
        let share = module.count(TaskState::Ready).div_ceil(module.live.slots.running.len() as u64);
        let room = depth.saturating_sub(held).min(share);
        // Small top-ups cost as much as large ones.
        if room > 0 && held <= depth - depth / 4 {
            self.feed(id, room as usize, held * mean < WORK_RUNNING_OUT)?;
        }
        Ok(())
    }

    /// The slot's newest task stands for the size of those to come.
    fn most_ahead(&self, id: SlotId) -> u64 {
        let slot = &self.slots[&id];
        let newest = slot.live.queue.back().and_then(|attempt| self.flight.task(*attempt));
        let task_bytes = TASK_OVERHEAD_BYTES + newest.map_or(0, Task::text_bytes);
        let slots = self.modules[&slot.module].live.slots.running.len();
        ((MOST_BYTES_AHEAD / slots / task_bytes) as u64).clamp(1, MOST_TASKS_AHEAD)
    }

    /// Calls back tasks that this idle slot could run. They move only once their agent has returned them.
    pub(super) fn recall_for(&mut self, idle: SlotId) -> Stored<()> {
        let seat = self.seat(idle);
        let slots = &self.modules[&seat.module].live.slots;
        let neighbours = slots.by_host[&seat.host].iter().filter(|slot| slots.prefetching.contains(slot));
        let mut longest: Option<(usize, SlotId)> = None;
        for id in neighbours.take(RECALL_SAMPLE).chain(slots.prefetching.iter().take(RECALL_SAMPLE)) {
            let queue = &self.slots[id].live.queue;
            let mut waiting = queue.iter().skip(1).filter_map(|attempt| self.flight.task(*attempt));
            if let Some(task) = waiting.find(|task| self.suits(seat, &task.lane.spot))
                && self.gate(seat, &task.lane)?.is_ok()
            {
                longest = longest.max(Some((queue.len(), *id)));
            }
        }
        if let Some((_, slot)) = longest {
            self.recall(slot, 1);
        }
        Ok(())
    }

    pub(crate) fn recall_all(&mut self, module: ModuleId) {
        for slot in self.modules[&module].live.slots.running.clone() {
            self.recall(slot, 0);
        }
    }

    pub(crate) fn recall(&mut self, id: SlotId, keep: usize) {
        let slot = &self.slots[&id];
        let waits =
            |attempt: &&AttemptId| self.flight.task(**attempt).is_some_and(|task| task.state == TaskState::Queued);
        let attempts: Vec<_> = slot.live.queue.iter().skip(keep).filter(waits).copied().collect();
        if let Some(runner) = slot.runner.filter(|_| !attempts.is_empty()) {
            self.tell(slot.host, ToAgent::Recall(runner, attempts));
            self.slots.live(&id).recalled = true;
            self.file_slot(id);
        }
    }
}
