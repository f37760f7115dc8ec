//! For how long room that is held may be lent: until the time limits of the work in the holder's way have run out.

use crate::state::{Micros, State, claim_of, in_seconds};
use scalebox_model::*;

/// By when the slot's present task has ended. None if it has no time limit.
pub(crate) fn ends_by(state: &State, id: SlotId) -> Option<Micros> {
    state.task_behind(*state.slot(id).live.queue.front()?)?.extra.lease.as_ref()?.ends_by
}

/// When all the room that the module holds will be free. None unless all work in its way has time limits.
pub(crate) fn expected_start(state: &State, holder: ModuleId) -> Option<Micros> {
    let holds = &state.waiters().get(holder).filter(|waiter| !waiter.holds.is_empty())?.holds;
    let on_host = |(&host, &copies): (&HostId, &u64)| {
        let (mut gone, mut ending) = (Vec::from_iter(state.hold_claims_on(host)), Vec::new());
        for id in state.claimants(host) {
            // The hold keeps a slot that is idle, or still starting, from taking a task.
            if state.is_leaving(id) || state.is_passing(id) && state.slot(id).live.queue.is_empty() {
                gone.push(claim_of(id));
            } else if state.is_passing(id) {
                ending.extend(ends_by(state, id).map(|time| (time, claim_of(id))));
            }
        }
        state.cell().earliest_fit(state.shape(holder), host, copies, &gone, ending)
    };
    let mut starts = holds.iter().map(on_host);
    // A gang needs all of its room. Otherwise each hold is for a task of its own, and the first counts.
    match state.wanted_size(holder).is_gang() {
        true => starts.try_fold(0, |latest, start| Some(latest.max(start?))),
        false => starts.try_fold(Micros::MAX, |first, start| Some(first.min(start?))),
    }
}

/// Why a task cannot have room that is free on the host, where some is held.
pub(crate) fn held_for_other(state: &State, host: HostId) -> Option<Wait> {
    let holder = state.holders_of(host).next()?;
    let lent_seconds = expected_start(state, holder).map(|start| in_seconds(start.saturating_sub(state.now())));
    Some(Wait::HeldForOther { module: state.module(holder).live.spec.name.clone(), lent_seconds })
}

/// What a module that holds room waits for.
pub(crate) fn room_held(state: &State, holder: ModuleId) -> Wait {
    match expected_start(state, holder).filter(|start| *start > state.now()) {
        Some(start) => Wait::ExpectedStart { seconds: in_seconds(start - state.now()) },
        None => Wait::RoomHeld,
    }
}
