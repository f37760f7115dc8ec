//! How many more slots a module has work for, and on which hosts.

use super::{dispatch, preemption, services};
use crate::feasibility;
use crate::state::{Candidate, State, Stored, Target, TaskState};
use scalebox_model::*;
use std::collections::BTreeMap;

/// How many more tasks could start on a host than have a slot starting for them.
#[derive(Clone, Copy, Default)]
struct Backlog {
    ready: u64,
    /// With tasks that busy slots could give back.
    with_prefetched: u64,
}

/// What a module lacks after it has taken all that fits.
#[derive(Default)]
pub(crate) struct Wants {
    /// How many more slots it has work for, which is as many as it may evict or hold room for.
    pub slots: u64,
    /// The most on each of the hosts that were looked at.
    pub on_hosts: Vec<(HostId, u64)>,
}

/// Whether the module should hear of room that comes free.
pub(crate) fn waits_for_room(state: &State, id: ModuleId) -> bool {
    let module = &state.module(id).live;
    if state.is_service(id) {
        services::replicas_lacking(state, id) > 0
    } else if state.is_elastic(id) {
        // A warm slot that gets its CPU back is quicker than one that is still starting.
        let has_warm_slot = state.has_ready(id) && !module.slots.idle.is_empty();
        lacks_slots(state, id) || has_warm_slot || !module.demand.unplaced.is_empty()
    } else {
        !module.demand.unplaced.is_empty() || module.spec.slots.autoscaling.is_some() && state.has_ready(id)
    }
}

pub(crate) fn wants(state: &State, id: ModuleId, hosts: &[HostId]) -> Stored<Wants> {
    let mut wants = Wants { slots: slots_wanted(state, id), on_hosts: Vec::new() };
    for host in hosts.iter().take(if wants.slots > 0 { usize::MAX } else { 0 }) {
        match wanted_on(state, id, *host)? {
            0 => {}
            count => wants.on_hosts.push((*host, count)),
        }
    }
    Ok(wants)
}

fn slots_wanted(state: &State, id: ModuleId) -> u64 {
    let module = state.module(id);
    match state.is_service(id) {
        true => services::replicas_lacking(state, id) as u64,
        false => module.count(TaskState::Ready).saturating_sub(module.live.slots.starting.len() as u64),
    }
}

pub(super) fn wanted_on(state: &State, id: ModuleId, host: HostId) -> Stored<u64> {
    if state.is_service(id) {
        return Ok(if state.runs_on(id, host) && services::takes_replica(state, id, host)? {
            slots_wanted(state, id)
        } else {
            0
        });
    }
    if state.is_elastic(id) {
        let may_grow = state.may_host(id, host) && !state.has_all_slots(id);
        return Ok(if may_grow { backlog(state, Candidate { module: id, host, slot: None })?.ready } else { 0 });
    }
    let (here, mut lanes) = (state.slots_on_host(id, host), BTreeMap::new());
    for candidate in here.iter().map(|slot| state.candidate(*slot)) {
        for (lane, count) in state.lanes_for(candidate) {
            if !lanes.contains_key(lane) && feasibility::gate_before_room(state, candidate, lane)?.is_ok() {
                lanes.insert(lane, count);
            }
        }
    }
    let starting = here.iter().filter(|slot| state.module(id).live.slots.starting.contains(slot)).count() as u64;
    let roomless = preemption::warm_slots(state, id, host) + unplaced_slots(state, id, &[host]).len() as u64;
    Ok(lanes.values().sum::<u64>().saturating_sub(starting).min(roomless))
}

/// Whether the waiter has work for the host, where only slots that will end by themselves are in its way.
pub(crate) fn contests(state: &State, id: ModuleId, host: HostId) -> Stored<bool> {
    Ok(is_crowded_out(state, id, host)?
        && preemption::fits_without(state, id, host, &preemption::passing_slots(state, id, host)))
}

/// Whether only a lack of room keeps the waiter from starting work on the host.
pub(crate) fn is_crowded_out(state: &State, id: ModuleId, host: HostId) -> Stored<bool> {
    Ok(slots_wanted(state, id) > 0
        && feasibility::quota_gate(state, id, 1).is_ok()
        && wanted_on(state, id, host)? > 0
        && !state.cell().fits(preemption::next_shape(state, id, host), host))
}

/// Whether no host takes another slot, so that one more task which may run anywhere changes nothing.
pub(crate) fn stays_saturated(state: &State, id: ModuleId) -> bool {
    let is_plain =
        state.is_elastic(id) && !state.is_service(id) && !state.counts_starts(id) && state.role(id).is_none();
    // If room is being made for all of its tasks, one more task is a reason to look again.
    is_plain
        && state.waiters().holds(id) < slots_wanted(state, id)
        && state.ready_lanes(id).all(|(lane, _)| lane.target == Target::Any)
}

/// The declared slots on these hosts that wait for room, in the order in which they get it. One that could take no
/// task is left out, since it would only push out a slot that can.
pub(crate) fn unplaced_slots(state: &State, id: ModuleId, hosts: &[HostId]) -> Vec<SlotId> {
    let unplaced = &state.module(id).live.demand.unplaced;
    let on_hosts = hosts.iter().flat_map(|host| state.slots_on_host(id, *host)).copied();
    let mut slots: Vec<_> = on_hosts
        .filter(|slot| unplaced.contains(slot) && feasibility::health_gate(state, state.candidate(*slot)).is_ok())
        .collect();
    // Under a quota, each host gets its first slot before any gets a second.
    slots.sort_by_key(|slot| state.slot(*slot).seq);
    slots
}

/// Those of these hosts on which a new elastic slot fits and would have a task.
pub(crate) fn hosts_to_grow_on(state: &State, id: ModuleId, hosts: &[HostId]) -> Stored<Vec<HostId>> {
    let mut needy = Vec::new();
    for host in hosts.iter().filter(|host| state.cell().fits(state.shape(id), **host)) {
        if needs_slot(state, id, *host)? {
            needy.push(*host);
        }
    }
    Ok(needy)
}

/// Whether it has tasks for which no slot may be starting, and is allowed another slot.
pub(crate) fn lacks_slots(state: &State, id: ModuleId) -> bool {
    let module = state.module(id);
    let (slots, ready) = (&module.live.slots, module.count(TaskState::Ready));
    let has_special_lane = || state.ready_lanes(id).any(|(lane, _)| lane.target != Target::Any);
    let prefetching = if state.now() < slots.keep_tasks_until { 0 } else { slots.prefetching.len() };
    !state.has_all_slots(id) && (ready as usize + prefetching > slots.starting.len() || has_special_lane())
}

pub(crate) fn needs_slot(state: &State, module: ModuleId, host: HostId) -> Stored<bool> {
    let (slots, here) = (&state.module(module).live.slots, state.slots_on_host(module, host));
    let is_idle = |slot: &SlotId| {
        slots.idle.contains(&state.idle_rank(*slot)) && feasibility::health_gate(state, state.candidate(*slot)).is_ok()
    };
    let is_crowded = here.len() >= limits::SLOTS_PER_RULE as usize && !here.iter().any(|slot| state.is_spare(*slot));
    Ok(!is_crowded
        && !here.iter().any(is_idle)
        && backlog(state, Candidate { module, host, slot: None })?.with_prefetched > 0)
}

fn backlog(state: &State, candidate: Candidate) -> Stored<Backlog> {
    let (slots, here) =
        (&state.module(candidate.module).live.slots, state.slots_on_host(candidate.module, candidate.host));
    if here.iter().any(|slot| state.is_resting(*slot)) {
        return Ok(Backlog::default());
    }
    let (mut shared, mut bound, mut prefetched) = (0, 0, 0);
    for (lane, count) in state.lanes_for(candidate) {
        if feasibility::gate_before_room(state, candidate, lane)?.is_ok() {
            *(if lane.target.is_bound() { &mut bound } else { &mut shared }) += count;
        }
    }
    let starting = slots.starting.len() as u64;
    // Tasks that are bound to the host are in the slots here.
    let neighbours = here.iter().filter(|slot| slots.prefetching.contains(slot));
    let others = slots.prefetching.iter().filter(|slot| state.slot(**slot).host != candidate.host);
    for slot in neighbours.chain(others.take(starting as usize + dispatch::RECALL_SAMPLE)) {
        if shared + prefetched > starting || state.now() < slots.keep_tasks_until {
            break;
        }
        let last = state.slot(*slot).live.queue.back().and_then(|attempt| state.task_of(*attempt));
        if let Some(task) =
            last.filter(|task| task.state == TaskState::Queued && state.suits(candidate, &task.lane.target))
        {
            prefetched += u64::from(feasibility::gate_before_room(state, candidate, &task.lane)?.is_ok());
        }
    }
    let starting_here = here.iter().filter(|slot| slots.starting.contains(slot)).count() as u64;
    let permits = match state.permit_name(candidate) {
        Some(name) => state.permits(candidate.module, &name)?.max(1) as u64,
        None => u64::MAX,
    };
    let unmet = |shared: u64| {
        let anywhere = if shared > 0 { (shared + bound).saturating_sub(starting) } else { 0 };
        anywhere.max(bound.saturating_sub(starting_here)).min(permits.saturating_sub(starting_here))
    };
    Ok(Backlog { ready: unmet(shared), with_prefetched: unmet(shared + prefetched) })
}
