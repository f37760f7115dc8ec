//! Hosts whose agents end at a known time.

use super::{Gate, later_stages};
use crate::state::{Candidate, Lane, Lifetime, Micros, SECOND, State, in_seconds};
use scalebox_model::*;

/// A vtask that has started goes on to the last moment, because it would have to start again elsewhere.
pub(crate) fn time_gate(state: &State, candidate: Candidate, lane: &Lane) -> Gate {
    let host = state.host(candidate.host);
    // A nested app has no other host, and its lender waits for it.
    let is_nested = || state.is_nested(state.module(candidate.module).app);
    let Some(lifetime) = host.live.lifetime.filter(|_| !is_nested()) else { return Ok(()) };
    let (left, longest) = (lifetime.end.saturating_sub(state.now()), state.time_limit(candidate.module, &lane.request));
    let seconds = left / SECOND;
    if let Some(longest) = longest.filter(|longest| *longest > left) {
        let needed = in_seconds(longest);
        return Err(Wait::TimeLeft { host: host.name.clone(), seconds, needed });
    }
    if !lane.admitted
        && let Some(needed) = time_for_vtask(state, candidate.module, candidate.host, lifetime).filter(|it| *it > left)
    {
        return Err(Wait::VtaskTimeLeft { host: host.name.clone(), seconds, needed: in_seconds(needed) });
    }
    let drain = if lane.admitted { 0 } else { drain_time(state, candidate.module, longest, lifetime) };
    if left <= drain { Err(Wait::HostEnding { host: host.name.clone(), seconds }) } else { Ok(()) }
}

/// For a head: the sum of `task_max_seconds` over the stages that could run on the host. Where that is over half of the
/// host's life and no host lasts longer, one in the first half of its life will do if each stage fits by itself.
fn time_for_vtask(state: &State, head: ModuleId, host: HostId, lifetime: Lifetime) -> Option<Micros> {
    let here = later_stages(state, head).filter(|stage| later_stages::can_run(state, *stage, host));
    let limits = here.filter_map(|stage| longest_run(state, stage));
    let (sum, longest) = limits.map(|it| (it, it)).reduce(|a, b| (a.0.saturating_add(b.0), a.1.max(b.1)))?;
    let sum = sum.saturating_add(longest_run(state, head).unwrap_or(0));
    let lasts = |other: &HostId| {
        state.host_status(*other) == HostStatus::Up
            && !state.host(*other).drained
            && state.host(*other).live.lifetime.is_none_or(|other| other.length / 2 >= sum)
            && later_stages::can_run(state, head, *other)
    };
    // A batch system would be asked for node after node that takes nothing.
    let has_pool = || state.pools().contains_key(&state.module(head).live.spec.cluster);
    let is_strict = sum <= lifetime.length / 2 || !has_pool() && state.hosts().keys().any(lasts);
    Some(if is_strict { sum } else { longest.max(lifetime.length / 2) })
}

/// The last stretch of a host's life, in which the module starts no new work there. Work of unknown length needs the
/// time that it usually takes, but a host in the first half of its life is as good as any that will come.
fn drain_time(state: &State, module: ModuleId, longest: Option<Micros>, lifetime: Lifetime) -> Micros {
    if lifetime.is_replaced {
        Micros::MAX
    } else if longest.is_none() || state.role(module) == Some(VtaskRole::Head) {
        state.module(module).live.usual_span.allowance.min(lifetime.length / 2).max(lifetime.drain())
    } else {
        0
    }
}

/// From when the host takes no new work of the module, if its agent ends at a known time.
pub(crate) fn closing_time(state: &State, module: ModuleId, host: HostId) -> Option<Micros> {
    let lifetime = state.host(host).live.lifetime?;
    let longest = state.time_limit(module, state.request_at(Candidate { module, host, slot: None }));
    let limit = longest.max(time_for_vtask(state, module, host, lifetime));
    Some(lifetime.end.saturating_sub(drain_time(state, module, longest, lifetime).max(limit.unwrap_or(0))))
}

fn longest_run(state: &State, module: ModuleId) -> Option<Micros> {
    state.time_limit(module, &TaskRequest::default())
}

/// How many more tasks the slot may hold, if each takes as long as it is allowed to.
pub(crate) fn tasks_in_time(state: &State, id: SlotId) -> usize {
    let slot = state.slot(id);
    let longest = || state.time_limit(slot.module, state.request_at(state.candidate(id)));
    let limits = state.host(slot.host).live.lifetime.and_then(|life| Some((life, longest()?)));
    let module = state.module(slot.module);
    match limits.filter(|_| !module.live.spec.launch.batch_atomic && !state.is_nested(module.app)) {
        Some((lifetime, longest)) => {
            ((lifetime.end.saturating_sub(state.now()) / longest) as usize).saturating_sub(slot.live.queue.len())
        }
        None => usize::MAX,
    }
}
