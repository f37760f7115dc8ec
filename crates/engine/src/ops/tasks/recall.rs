//! Asking agents to give back tasks that have not started.

use crate::state::{State, TaskState};
use scalebox_model::*;
use scalebox_protocol::ToAgent;

pub(crate) fn recall_all(state: &mut State, module: ModuleId) {
    for slot in state.module(module).live.slots.running.clone() {
        recall(state, slot, 0);
    }
}

pub(crate) fn recall(state: &mut State, id: SlotId, keep: usize) {
    let slot = state.slot(id);
    let waits = |attempt: &&AttemptId| state.task_of(**attempt).is_some_and(|task| task.state == TaskState::Queued);
    let attempts: Vec<_> = slot.live.queue.iter().skip(keep).filter(waits).copied().collect();
    if let Some(runner) = slot.runner.filter(|_| !attempts.is_empty()) {
        state.tell(slot.host, ToAgent::Recall(runner, attempts));
        state.set_recalled(id);
    }
}
