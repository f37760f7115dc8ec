//! Tasks that have not started: asking agents for them, and getting them back.

use super::{outputs, results};
use crate::state::{State, Stored, TaskState};
use scalebox_model::*;
use scalebox_protocol::{OutputFate, ToAgent};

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

/// Giving tasks back costs nearly as much as running short ones. So a slot that does it after a failure gets only half
/// as many ahead, and earns the rest back by successes.
pub(crate) fn on_given_back(state: &mut State, host: HostId, attempts: Vec<AttemptId>) -> Stored<()> {
    let first = attempts.iter().find(|attempt| state.holds_attempt(host, **attempt));
    if let Some(slot) = first.map(|attempt| state.attempts()[attempt].slot)
        && state.slot(slot).live.last_failed
    {
        state.slot_stats(slot).most_ahead = Some(attempts.len() as u64 / 2);
    }
    for attempt in attempts {
        if state.holds_attempt(host, attempt) {
            results::on_returned(state, attempt)?;
        }
        outputs::release(state, host, attempt, OutputFate::Untouched)?;
    }
    Ok(())
}
