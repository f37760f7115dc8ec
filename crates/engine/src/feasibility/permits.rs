//! The rule of `vtask_size`, and of the wait queues that take its permits ahead of a head.

use super::{Gate, room};
use crate::state::{Candidate, Lane, State, Stored};
use scalebox_model::*;

pub(super) fn permit_gate(state: &State, candidate: Candidate, lane: &Lane) -> Stored<Gate> {
    let module = state.module(candidate.module);
    if let Some(head) = state.head_behind_wait_queue(candidate.module).filter(|_| !lane.admitted) {
        let busy = module.shown_counts().queued + module.shown_counts().running > 0;
        return Ok(match freest_candidate(state, head)? {
            None => Err(why_no_candidate_binds(state, head)),
            Some(_) if busy => Err(Wait::SlotsBusy),
            Some(_) => Ok(()),
        });
    }
    let holds_one = lane.admitted && state.role(candidate.module) == Some(VtaskRole::Head);
    let Some(semaphore) = state.permit_name(candidate).filter(|_| !holds_one) else { return Ok(Ok(())) };
    let value = state.permits(candidate.module, &semaphore)?;
    Ok(if value > 0 { Ok(()) } else { Err(Wait::NoPermit { semaphore, value, holders: 0 }) })
}

/// Permits are to blame only if some candidate of the head is in working order.
fn why_no_candidate_binds(state: &State, head: ModuleId) -> Wait {
    let fault = |candidate| match super::standing_gate(state, candidate) {
        Ok(()) if !room::has_room_in_sight(state, candidate) => room::why_no_room(state, candidate),
        gate => gate.err(),
    };
    let faults: Option<Vec<_>> = state.candidates(head).map(fault).collect();
    let no_permit = || Wait::NoHeadPermit { head: state.module(head).live.spec.name.clone() };
    faults.into_iter().flatten().next().unwrap_or_else(no_permit)
}

/// The working candidate of the head that has most free permits.
pub(crate) fn freest_candidate(state: &State, head: ModuleId) -> Stored<Option<Candidate>> {
    let mut freest = (0, None);
    let admits = |candidate: &Candidate| {
        super::is_slot_usable(state, *candidate)
            && super::later_stages_gate(state, *candidate, &Lane::default()).is_ok()
    };
    for candidate in state.candidates(head).filter(admits) {
        let free = state.permit_name(candidate).map_or(Ok(i64::MAX), |name| state.permits(head, &name))?;
        if free > freest.0 {
            freest = (free, Some(candidate));
        }
    }
    Ok(freest.1)
}
