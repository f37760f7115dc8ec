//! Hosts whose agents end at a known time.

use super::Gate;
use crate::state::{Candidate, Lane, Lifetime, Micros, SECOND, State, seconds};
use scalebox_model::*;

/// A vtask that has started goes on to the last moment, because it would have to start again elsewhere.
pub(crate) fn time_gate(state: &State, candidate: Candidate, lane: &Lane) -> Gate {
    let host = state.host(candidate.host);
    let Some(lifetime) = host.live.lifetime else { return Ok(()) };
    let (left, longest) = (lifetime.end.saturating_sub(state.now()), longest_run(state, candidate.module));
    let seconds = left / SECOND;
    if let Some(longest) = longest.filter(|longest| *longest > left) {
        let needed = longest as f64 / SECOND as f64;
        return Err(Wait::TimeLeft { host: host.name.clone(), seconds, needed });
    }
    let drain = if lane.admitted { 0 } else { drain_time(state, candidate.module, lifetime) };
    if left <= drain { Err(Wait::HostEnding { host: host.name.clone(), seconds }) } else { Ok(()) }
}

/// The last stretch of a host's life, in which the module starts no new work there. Work of unknown length needs the
/// time that it usually takes, but a host in the first half of its life is as good as any that will come.
fn drain_time(state: &State, module: ModuleId, lifetime: Lifetime) -> Micros {
    if lifetime.is_replaced {
        Micros::MAX
    } else if longest_run(state, module).is_none() || state.role(module) == Some(VtaskRole::Head) {
        state.module(module).live.usual_span.allowance.min(lifetime.length / 2).max(lifetime.drain())
    } else {
        0
    }
}

/// From when the host takes no new work of the module, if its agent ends at a known time.
pub(crate) fn closing_time(state: &State, module: ModuleId, host: HostId) -> Option<Micros> {
    let lifetime = state.host(host).live.lifetime?;
    Some(lifetime.end.saturating_sub(drain_time(state, module, lifetime).max(longest_run(state, module).unwrap_or(0))))
}

fn longest_run(state: &State, module: ModuleId) -> Option<Micros> {
    state.module(module).live.spec.launch.task_max_seconds.map(seconds).filter(|longest| *longest > 0)
}

/// How many more tasks the slot may hold, if each takes as long as it is allowed to.
pub(crate) fn tasks_in_time(state: &State, id: SlotId) -> usize {
    let slot = state.slot(id);
    let limits = state.host(slot.host).live.lifetime.and_then(|life| Some((life, longest_run(state, slot.module)?)));
    match limits.filter(|_| !state.module(slot.module).live.spec.launch.batch_atomic) {
        Some((lifetime, longest)) => {
            ((lifetime.end.saturating_sub(state.now()) / longest) as usize).saturating_sub(slot.live.queue.len())
        }
        None => usize::MAX,
    }
}
