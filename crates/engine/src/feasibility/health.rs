//! The rules that keep tasks from where others have failed.

use super::Gate;
use crate::state::{Candidate, FailureDomain, Health, Lane, Micros, SECOND, State, Target, Verdict, in_seconds};
use scalebox_model::*;

/// How long tasks that have failed prefer another host or slot.
const ELSEWHERE_TIME: Micros = 2 * SECOND;

/// A domain under a verdict takes one task now and then, as a probe. One in quarantine also takes tasks once no
/// other domain has worked on them by the deadline.
pub(crate) fn health_gate(state: &State, candidate: Candidate) -> Gate {
    let module = &state.module(candidate.module).live;
    let is_busy = |domain: FailureDomain| {
        let mut slots = module.slots.running.iter();
        slots.any(|slot| domain.holds(state.candidate(*slot)) && state.slot(*slot).live.has_attempts())
    };
    let pauses = |(domain, health): &&(FailureDomain, Health)| {
        let may_probe = state.now() >= health.next_probe() && !module.spec.faults.never_rerun && !is_busy(*domain);
        !may_probe && (health.verdict == Verdict::Suspected || !health.is_overdue(state.now()))
    };
    state.verdicts(candidate).find(pauses).map_or(Ok(()), |entry| Err(describe(state, entry)))
}

/// Tasks that have failed somewhere keep away from there for a moment, and for as long as it is under a verdict.
pub(super) fn elsewhere_gate(state: &State, candidate: Candidate, lane: &Lane) -> Gate {
    // An elastic slot that has started afresh is a new one, though it has the record of the old.
    let is_new = |slot: SlotId| state.slot(slot).elastic && state.slot(slot).live.stats.tasks_done == 0;
    let domain = match lane.target {
        Target::AwayFromHost(host) if host == candidate.host => FailureDomain::Host(host),
        Target::AwayFromSlot(slot) if candidate.slot == Some(slot) && !is_new(slot) => FailureDomain::Slot(slot),
        _ => return Ok(()),
    };
    if let Some(entry) = state.verdicts(candidate).find(|(_, health)| !health.is_overdue(state.now())) {
        return Err(describe(state, entry));
    }
    match elsewhere_ends(state, candidate.module, lane).saturating_sub(state.now()) {
        0 => Ok(()),
        left => Err(Wait::Elsewhere { place: state.domain_name(domain), seconds: in_seconds(left) }),
    }
}

/// Whether there are tasks for the candidate, and all of them keep away from it.
pub(crate) fn is_shunned(state: &State, candidate: Candidate) -> bool {
    let lanes = state.lanes_for(candidate);
    !lanes.is_empty() && lanes.iter().all(|(lane, _)| elsewhere_gate(state, candidate, lane).is_err())
}

/// The time counts from the lane's first task, so that further failures do not keep that one waiting.
pub(super) fn elsewhere_ends(state: &State, module: ModuleId, lane: &Lane) -> Micros {
    state.lanes().get(&(module, lane.clone())).map_or(state.now(), |lane| lane.live) + ELSEWHERE_TIME
}

/// Why the candidate has been set aside, if it has.
pub(crate) fn verdict(state: &State, candidate: Candidate) -> Option<Wait> {
    state.verdicts(candidate).next().map(|entry| describe(state, entry))
}

fn describe(state: &State, (domain, health): &(FailureDomain, Health)) -> Wait {
    describe_until(state, *domain, health, health.next_probe().min(health.deadline.unwrap_or(Micros::MAX)))
}

pub(super) fn describe_until(state: &State, domain: FailureDomain, health: &Health, next_probe: Micros) -> Wait {
    let place = state.domain_name(domain);
    match health.verdict {
        Verdict::Quarantined { .. } => {
            Wait::Quarantined { place, seconds: in_seconds(next_probe.saturating_sub(state.now())) }
        }
        _ => Wait::Suspected { place, failures: health.streak.len() as u64 },
    }
}

/// Why the module's doubted tasks wait.
pub(crate) fn suspicion(state: &State, module: ModuleId) -> Option<Wait> {
    let mut health = state.module(module).health.iter();
    health.find(|(_, health)| health.verdict == Verdict::Suspected).map(|entry| describe(state, entry))
}
