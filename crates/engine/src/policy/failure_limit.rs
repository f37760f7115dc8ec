//! `max_failures`: how far a module is from its limit, and how much of that each slot may use.

use crate::state::{State, TaskState};
use scalebox_model::*;
use scalebox_protocol::FailureAllowance;

/// The tasks that have failed for good since the module was last resumed.
pub(crate) fn counted_failures(state: &State, id: ModuleId) -> u64 {
    let module = state.module(id);
    module.count(TaskState::Failed).saturating_sub(module.failures_forgiven)
}

/// After how many more the module pauses. None if it has no limit.
pub(crate) fn failures_left(state: &State, id: ModuleId) -> Option<u64> {
    let most = match state.module(id).live.spec.faults.max_failures? {
        MaxFailures::Count(most) => most,
        MaxFailures::Percent(share) => (share * expected_tasks(state, id) as f64 / 100.0).ceil() as u64,
    };
    Some(most.saturating_sub(counted_failures(state, id)))
}

/// The slots share only half of what is left, because each goes by its last allowance until it is given more tasks.
pub(crate) fn allowance(state: &State, id: SlotId) -> FailureAllowance {
    let slot = state.slot(id);
    let slots = state.module(slot.module).live.slots.running.len() as u64;
    FailureAllowance {
        since: *slot.live.queue.front().expect("the slot has just been given tasks"),
        failures: failures_left(state, slot.module).map(|left| left.saturating_sub(1) / 2 / slots),
    }
}

/// The module's tasks so far, and those on their way through earlier stages. Without those, the first failure
/// in a late stage would be all of its tasks.
fn expected_tasks(state: &State, module: ModuleId) -> u64 {
    let stages = &state.app(state.module(module).app).modules;
    let earlier = stages.iter().take_while(|other| **other != module);
    let coming: u64 = earlier.map(|other| state.module(*other).shown_counts().unfinished()).sum();
    state.module(module).shown_counts().total() + coming
}
