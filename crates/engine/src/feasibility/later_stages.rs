//! A head answers for its whole vtask, so it starts only where the later stages can run too.

use super::{Gate, HostHealth, health};
use crate::state::{Candidate, FailureDomain, Lane, State, Target};
use scalebox_model::*;

/// The module, and if it is a head the other stages of its vtasks.
pub(crate) fn stages(state: &State, module: ModuleId) -> impl Iterator<Item = ModuleId> {
    std::iter::once(module).chain(later_stages(state, module))
}

pub(super) fn later_stages(state: &State, head: ModuleId) -> impl Iterator<Item = ModuleId> {
    let is_head = state.role(head) == Some(VtaskRole::Head);
    let modules = if is_head { &state.app(state.module(head).app).modules[..] } else { &[] };
    modules.iter().copied().filter(move |stage| *stage != head && state.role(*stage).is_some())
}

/// The later stages that share the head's `pod_id`, and so run on its host whatever else there is.
pub(crate) fn stages_in_pod(state: &State, head: ModuleId) -> impl Iterator<Item = ModuleId> {
    later_stages(state, head).filter(move |stage| {
        let (head, stage) = (&state.module(head).live.spec, &state.module(*stage).live.spec);
        head.routing.mode != DistMode::SlotBound
            && stage.routing.mode == DistMode::HostBound
            && stage.routing.pod_id.is_some()
            && (&stage.routing.pod_id, &stage.cluster) == (&head.routing.pod_id, &head.cluster)
    })
}

/// Whether the host has what the stage requests and requires, and would give it a slot.
pub(super) fn can_run(state: &State, stage: ModuleId, host: HostId) -> bool {
    let module = &state.module(stage).live;
    let is_named = || module.patterns.hosts.iter().any(|pattern| pattern.matches(&state.host(host).name));
    state.may_host_bound_task(stage, host)
        && (module.spec.slots.rules.is_empty() || state.runs_on(stage, host) || is_named())
}

/// A later stage that belongs on the head's host, and can never run on this one. Outside the head's pod, that is a
/// stage of a HOST-BOUND pipeline whose `slots` name no hosts, if any host can run both it and the head.
pub(super) fn misfit(state: &State, head: ModuleId, host: HostId) -> Option<ModuleId> {
    let mode = |module: ModuleId| state.module(module).live.spec.routing.mode;
    let follows_head = |stage: &ModuleId| {
        matches!((mode(head), mode(*stage)), (DistMode::HostBound, DistMode::Default) | (_, DistMode::HostBound))
            && mode(head) != DistMode::SlotBound
            && state.is_elastic(*stage)
    };
    let followers = || later_stages(state, head).filter(follows_head);
    let suits_all = |other: &HostId| {
        matches!(state.host_status(*other), HostStatus::Up | HostStatus::Away)
            && !state.host(*other).drained
            && can_run(state, head, *other)
            && stages_in_pod(state, head).chain(followers()).all(|stage| can_run(state, stage, *other))
    };
    let cannot_run = |stage: &ModuleId| !can_run(state, *stage, host);
    let outside_pod = || followers().find(cannot_run).filter(|_| state.hosts().keys().any(suits_all));
    stages_in_pod(state, head).find(cannot_run).or_else(outside_pod)
}

/// The hosts that a head in this candidate would count on: its own, and a member of its group that has let it down.
pub(crate) fn hosts_behind(state: &State, candidate: Candidate) -> impl Iterator<Item = HostId> {
    let member = candidate.slot.and_then(|slot| state.slot(slot).lost_member);
    std::iter::once(candidate.host).chain(member.filter(|host| state.hosts().contains_key(host)))
}

/// Whether a vtask can count on the candidate, though a gate or a broken connection may hold it back for now.
pub(crate) fn is_in_prospect(state: &State, candidate: Candidate) -> bool {
    match super::host_health(state, candidate.host, candidate.module) {
        HostHealth::Fit => super::has_room_in_sight(state, candidate),
        health => health.can_be_waited_for(),
    }
}

/// Whether a vtask that leaves the host, or the `group` that holds it, has somewhere to start again. A node that a
/// batch system has yet to give counts too.
pub(crate) fn has_way_out(state: &State, head: ModuleId, host: HostId, group: Option<SlotId>) -> bool {
    let is_other = |candidate: &Candidate| {
        hosts_behind(state, *candidate).all(|behind| behind != host) && (group.is_none() || candidate.slot != group)
    };
    state.pools().contains_key(&state.module(head).live.spec.cluster)
        || state.candidates(head).filter(is_other).any(|candidate| is_in_prospect(state, candidate))
}

/// A head that is bound to a host has been sent there on purpose, and is let in.
pub(super) fn later_stages_gate(state: &State, candidate: Candidate, lane: &Lane) -> Gate {
    let head = candidate.module;
    if lane.admitted || lane.target.is_bound() || state.role(head) != Some(VtaskRole::Head) {
        return Ok(());
    }
    let blame = |stage: ModuleId, reason: Wait| Wait::LaterStage {
        stage: state.module(stage).live.spec.name.clone(),
        reason: Box::new(reason),
    };
    if let Some(stage) = misfit(state, head, candidate.host) {
        let no_fit = || state.cell().explain_among(state.shape(stage), [candidate.host]).map(Wait::NoFit);
        let no_fit = if state.may_host_bound_task(stage, candidate.host) { None } else { no_fit() };
        let no_slot = || Wait::NoSlot { target: format!("host {}", state.host(candidate.host).name) };
        return Err(blame(stage, no_fit.unwrap_or_else(no_slot)));
    }
    for host in hosts_behind(state, candidate) {
        let wait = later_stages(state, head).find_map(|stage| Some(blame(stage, hold(state, stage, host, lane)?)));
        if let Some(wait) = wait.filter(|_| has_way_out(state, head, host, None)) {
            return Err(wait);
        }
    }
    Ok(())
}

/// Why the stage is sick on the host, unless it is time for a vtask to probe it. One that has just been moved is no
/// probe.
fn hold(state: &State, stage: ModuleId, host: HostId, lane: &Lane) -> Option<Wait> {
    if let HostHealth::Shut(slot) = super::sickness(state, host, stage, super::SHUT_PATIENCE)? {
        return super::standing_gate(state, state.candidate(slot)).err();
    }
    let domain = FailureDomain::Host(host);
    let health = state.health(stage, domain)?;
    let may_probe = lane.target == Target::Any && health.next_vtask <= state.now();
    (!may_probe).then(|| health::describe_until(state, domain, health, health.next_vtask))
}
