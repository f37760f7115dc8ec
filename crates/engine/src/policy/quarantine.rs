//! Quarantine: telling a bad host or slot from bad tasks, by comparing failure domains.
//!
//! A domain where three different tasks fail in a row is suspected. It pauses, and its failures are doubted. If the
//! module then succeeds elsewhere, the domain is quarantined and those tasks get a free run. A verdict waits for
//! work that is under way elsewhere, and with none only until a deadline.

use crate::feasibility;
use crate::state::{Candidate, FailureDomain, Health, Micros, Phase, SECOND, State, Target, Task, TaskState, Verdict};
use scalebox_model::*;

/// How long a verdict waits for other domains to begin on the module's tasks, as when other apps keep them busy.
const SUSPICION_PATIENCE: Micros = 2 * SECOND;
const QUARANTINE_PATIENCE: Micros = 5 * SECOND;

pub(crate) enum Ruling {
    SetDeadline(Option<Micros>),
    /// The module has succeeded elsewhere during the streak, and no further result is coming.
    Quarantine,
    /// No result elsewhere is coming, so one vtask that has failed here is moved to bring one.
    SendTrial,
    /// No result elsewhere will tell, so the failures stand.
    Clear,
}

pub(crate) fn ruling(state: &State, id: ModuleId, domain: FailureDomain, health: &Health) -> Option<Ruling> {
    let is_suspected = match health.verdict {
        Verdict::None => return None,
        verdict => verdict == Verdict::Suspected,
    };
    let others = || candidates_outside(state, id, domain);
    let (has_other, has_work) =
        (others().next().is_some(), state.has_ready(id) && feasibility::module_gate(state, id).is_ok());
    let is_stage = is_suspected && has_other && matches!(domain, FailureDomain::Host(_)) && state.role(id).is_some();
    // If other hosts fail the module too, the fault is hardly this one's.
    let is_only_one =
        || state.module(id).health.iter().filter(|(it, _)| matches!(it, FailureDomain::Host(_))).count() == 1;
    let may_send_trial = is_stage && !health.has_sent_trial && !health.outdone && is_only_one();
    let has_time = match is_suspected {
        true if (is_stage || !has_other) && awaits_host(state, id, domain) => true,
        // Its own ready tasks may all be bound to the host, while earlier stages make some for the others.
        true if is_stage && other_stages_run(state, id) => true,
        true => has_other && !may_send_trial && awaits_tasks(state, id),
        false => !has_work,
    };
    let deadline = if has_time || works_elsewhere(state, id, domain) {
        None
    } else if has_work && others().any(|other| !state.lanes_for(other).is_empty()) || is_stage && has_heads(state, id) {
        health.deadline.or(Some(state.now() + if is_suspected { SUSPICION_PATIENCE } else { QUARANTINE_PATIENCE }))
    } else {
        Some(health.deadline.map_or(state.now(), |deadline| deadline.min(state.now())))
    };
    match deadline {
        Some(deadline) if is_suspected && deadline <= state.now() => Some(match health.outdone && has_other {
            true => Ruling::Quarantine,
            false if may_send_trial => Ruling::SendTrial,
            false => Ruling::Clear,
        }),
        _ if deadline != health.deadline => Some(Ruling::SetDeadline(deadline)),
        _ => None,
    }
}

/// Whether another domain runs a task of the module or starts a slot for one, or has a task to take once the
/// app's other stages have given back the room, permits or disk space that they use.
fn works_elsewhere(state: &State, id: ModuleId, domain: FailureDomain) -> bool {
    let module = state.module(id);
    let is_at_work = |slot: &SlotId| {
        let live = &state.slot(*slot).live;
        let is_coming = state.slot(*slot).phase == Phase::Starting && state.has_ready(id);
        !domain.holds(state.candidate(*slot)) && (live.has_attempts() || is_coming)
    };
    module.live.slots.running.iter().any(is_at_work)
        || other_stages_run(state, id)
            && candidates_outside(state, id, domain).any(|candidate| !state.lanes_for(candidate).is_empty())
}

/// A schedule's task does not count, since it never ends.
fn other_stages_run(state: &State, id: ModuleId) -> bool {
    let others = state.app(state.module(id).app).modules.iter().filter(|stage| **stage != id);
    others.map(|stage| state.module(*stage)).any(|stage| {
        let is_coming = stage.count(TaskState::Ready) > 0 && !stage.live.slots.starting.is_empty();
        (stage.count(TaskState::Queued) + stage.count(TaskState::Running) > 0 || is_coming && state.role(id).is_some())
            && !stage.live.spec.launch.is_builtin(Builtin::Cron)
    })
}

/// Whether another domain is out of reach for a moment, as just after the server has started.
fn awaits_host(state: &State, id: ModuleId, domain: FailureDomain) -> bool {
    let mut hosts = state.candidates(id).filter(|other| !domain.holds(*other)).map(|other| other.host);
    hosts.any(|host| state.host_status(host) == HostStatus::Away && !state.is_shut_out(host))
}

fn has_heads(state: &State, stage: ModuleId) -> bool {
    state.module_with_role(state.module(stage).app, VtaskRole::Head).is_some_and(|head| state.has_ready(head))
}

/// Whether the module has no task to compare domains with, and may still be sent one.
fn awaits_tasks(state: &State, id: ModuleId) -> bool {
    !state.has_ready(id) && (other_stages_run(state, id) || !state.app(state.module(id).app).open_inputs.is_empty())
}

/// The domains of a slot that have another to be compared with.
pub(crate) fn compared_domains(state: &State, candidate: Candidate) -> Vec<FailureDomain> {
    let module = &state.module(candidate.module).live;
    if module.spec.faults.no_quarantine {
        return Vec::new();
    }
    let has_other_host =
        state.hosts().len() > 1 && state.candidates(candidate.module).any(|other| other.host != candidate.host);
    let is_domain = |slot: &SlotId| !state.slot(*slot).elastic || !state.devices_of(*slot).is_empty();
    let slot = candidate.slot.filter(|slot| is_domain(slot) && module.slots.by_index.len() > 1);
    has_other_host
        .then_some(FailureDomain::Host(candidate.host))
        .into_iter()
        .chain(slot.map(FailureDomain::Slot))
        .collect()
}

fn candidates_outside(state: &State, module: ModuleId, domain: FailureDomain) -> impl Iterator<Item = Candidate> {
    // A whole vtask is at stake, so a host that is held back for a moment is waited for.
    let is_patient = matches!(domain, FailureDomain::Host(_)) && state.role(module).is_some();
    let will_do = if is_patient { feasibility::is_in_prospect } else { feasibility::is_usable };
    state.candidates(module).filter(move |candidate| !domain.holds(*candidate) && will_do(state, *candidate))
}

/// Whether the task ran in a quarantined domain at no cost. One that is bound there has to pay once nothing runs
/// elsewhere, or it would never end.
pub(crate) fn is_probe(state: &State, candidate: Candidate, task: &Task) -> bool {
    state.verdicts(candidate).filter(|(_, health)| health.verdict != Verdict::Suspected).any(|(domain, _)| {
        match task.target().is_bound() {
            true => works_elsewhere(state, candidate.module, *domain),
            false => candidates_outside(state, candidate.module, *domain).next().is_some(),
        }
    })
}

/// An idle slot of each domain that has failed a task or two while the module succeeded elsewhere. These are served
/// first: under a light load they would get no more work, and their failures would stand untested.
pub(crate) fn slots_on_trial(state: &State, id: ModuleId) -> Vec<SlotId> {
    let module = state.module(id);
    if module.count(TaskState::Failed) == 0 || module.live.spec.faults.never_rerun || !state.has_ready(id) {
        return Vec::new();
    }
    let undecided = module.health.iter().filter(|(_, health)| health.verdict == Verdict::None && health.outdone);
    let last_failed = || module.live.slots.idle.iter().rev().take_while(|(last_failed, ..)| *last_failed);
    let idle_slot =
        |domain: FailureDomain| last_failed().map(|(.., slot)| *slot).find(|slot| domain.holds(state.candidate(*slot)));
    undecided.filter_map(|(domain, _)| idle_slot(*domain)).collect()
}

/// Where a new task of an idle elastic module should go. Its one slot would take every task that comes alone, so
/// a host that has just failed one would never be compared with another.
pub(crate) fn target_for_comparison(state: &State, id: ModuleId) -> Option<Target> {
    let module = state.module(id);
    let untested = module.health.iter().filter(|(_, health)| health.verdict == Verdict::None && !health.outdone);
    let (FailureDomain::Host(host), _) = untested.max_by_key(|(_, health)| health.streak.last())? else { return None };
    let is_idle =
        [TaskState::Ready, TaskState::Queued, TaskState::Running].map(|task_state| module.count(task_state)) == [0; 3];
    let may_gain = !module.live.spec.faults.never_rerun && state.role(id).is_none();
    (is_idle && may_gain && state.is_elastic(id) && feasibility::has_other_host(state, id, *host))
        .then_some(Target::AwayFromHost(*host))
}
