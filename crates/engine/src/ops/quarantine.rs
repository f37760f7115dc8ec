//! How results move a failure domain from suspected to quarantined or cleared, and what becomes of its tasks.

use crate::feasibility;
use crate::ops::fleet::hosts;
use crate::ops::tasks::{recall, retry};
use crate::ops::vtasks::{moves, permits};
use crate::policy::quarantine;
use crate::policy::quarantine::Ruling;
use crate::state::{
    Candidate, FailureDomain, Health, Micros, SECOND, State, Stored, Task, TaskState, Verdict, back_off,
};
use scalebox_model::*;
use scalebox_protocol::FAILURES_IN_A_ROW;

const FIRST_PROBE_PAUSE: Micros = 2 * SECOND;
/// A whole vtask costs more than one task, so it probes a host more rarely.
const VTASK_PROBE_PAUSE: Micros = 30 * SECOND;
const LONGEST_PROBE_PAUSE: Micros = 600 * SECOND;

pub(crate) fn on_failure(state: &mut State, mut task: Task, slot: SlotId) -> Stored<()> {
    let (candidate, id) = (state.candidate(slot), task.id);
    let earlier = task.extra.failed_at.replace((candidate.host, slot));
    if std::mem::take(&mut task.extra.on_free_run) {
        // It fails in another domain too, so the fault is the task's.
        let accused = earlier.map(|(host, slot)| Candidate { module: candidate.module, host, slot: Some(slot) });
        retry::charge(state, task)?;
        return clear_domains(state, candidate.module, |domain, health| {
            health.streak.contains(&id)
                && accused.is_some_and(|accused| domain.holds(accused))
                && !domain.holds(candidate)
        });
    }
    let may_rerun = !state.module(candidate.module).live.spec.faults.never_rerun;
    if quarantine::is_probe(state, candidate, &task) {
        delay_probe(state, candidate);
        if may_rerun {
            task.extra.on_free_run = !task.target().is_bound();
            let target = retry::elsewhere(state, &task);
            return retry::requeue(state, task, target, None);
        }
    }
    let (domains, now) = (quarantine::compared_domains(state, candidate), state.now());
    for domain in &domains {
        state.edit_health(candidate.module, *domain, |health| {
            if !matches!(health.verdict, Verdict::Quarantined { .. }) && !health.streak.contains(&id) {
                let trials = health.streak.len().saturating_sub(FAILURES_IN_A_ROW) as u32;
                health.streak.push(id);
                health.next_trial = now + probe_pause(trials);
            }
        });
    }
    let excusable = may_rerun && !domains.is_empty() && !task.target().is_bound();
    if excusable && state.verdicts(candidate).any(|(_, health)| health.verdict == Verdict::Suspected) {
        return doubt(state, task);
    }
    let mut is_doubted = false;
    for domain in domains {
        is_doubted |= suspect_if_due(state, candidate.module, domain, id)?;
    }
    if is_doubted && excusable {
        return doubt(state, task);
    }
    task.extra.provisional =
        excusable && state.module(candidate.module).health.iter().any(|(_, health)| health.streak.contains(&id));
    retry::charge(state, task)
}

/// Pauses the domain if its streak is long enough, and takes back the failures before `latest`.
fn suspect_if_due(state: &mut State, module: ModuleId, domain: FailureDomain, latest: TaskId) -> Stored<bool> {
    let is_due = |health: &&Health| health.verdict == Verdict::None && health.streak.len() >= FAILURES_IN_A_ROW;
    let Some(streak) = state.health(module, domain).filter(is_due).map(|health| health.streak.clone()) else {
        return Ok(false);
    };
    let next_vtask = state.now() + VTASK_PROBE_PAUSE;
    state.edit_health(module, domain, |health| (health.verdict, health.next_vtask) = (Verdict::Suspected, next_vtask));
    for id in streak.into_iter().filter(|id| *id != latest) {
        let task = state.task(id)?;
        let failed_here =
            task.extra.failed_at.is_some_and(|(host, slot)| domain.holds(Candidate { module, host, slot: Some(slot) }));
        if task.state == TaskState::Failed && task.extra.provisional && failed_here {
            doubt(state, task)?;
        }
    }
    for slot in state.module(module).live.slots.running.clone() {
        if domain.holds(state.candidate(slot)) {
            recall::recall(state, slot, 0);
        }
    }
    Ok(true)
}

fn doubt(state: &mut State, task: Task) -> Stored<()> {
    permits::return_head_permit(state, &task)?;
    state.move_task(task, TaskState::Doubted, |task| task.extra.provisional = false)
}

pub(crate) fn note_success(state: &mut State, module: ModuleId, slot: SlotId) -> Stored<()> {
    let candidate = state.candidate(slot);
    for (domain, health) in state.module(module).health.clone() {
        match health.verdict {
            _ if domain.holds(candidate) => {}
            Verdict::Suspected => quarantine(state, module, domain)?,
            _ if !health.outdone => state.edit_health(module, domain, |health| health.outdone = true),
            _ => {}
        }
    }
    clear_domains(state, module, |domain, _| domain.holds(candidate))
}

/// Carries out the policy's ruling on each verdict.
pub(crate) fn review_verdicts(state: &mut State) -> Stored<()> {
    for module in state.suspicious().clone() {
        for (domain, health) in state.module(module).health.clone() {
            match quarantine::ruling(state, module, domain, &health) {
                Some(Ruling::SetDeadline(deadline)) => {
                    state.edit_health(module, domain, |health| health.deadline = deadline);
                }
                Some(Ruling::Quarantine) => quarantine(state, module, domain)?,
                Some(Ruling::Clear) => clear_domains(state, module, |other, _| other == domain)?,
                None => {}
            }
        }
    }
    Ok(())
}

pub(crate) fn quarantine(state: &mut State, module: ModuleId, domain: FailureDomain) -> Stored<()> {
    let verdict = Verdict::Quarantined { probes: 0, next_probe: state.now() + probe_pause(0) };
    state.edit_health(module, domain, |health| (health.verdict, health.deadline) = (verdict, None));
    for id in state.health(module, domain).map(|health| health.streak.clone()).unwrap_or_default() {
        let mut task = state.task(id)?;
        if task.state == TaskState::Doubted {
            task.extra.on_free_run = true;
            let target = retry::elsewhere(state, &task);
            retry::requeue(state, task, target, None)?;
        }
    }
    let text =
        format!("{} is quarantined for module {}", state.domain_name(domain), state.module(module).live.spec.name);
    if let (FailureDomain::Host(host), Some(_)) = (domain, state.role(module)) {
        let app = state.module(module).app;
        for vtask in state.store().vtasks_in_status(app, VtaskStatus::Running, usize::MAX)? {
            if vtask.host.as_ref() == Some(&state.host(host).name)
                && feasibility::has_other_host(state, vtask.head_module, host)
            {
                moves::move_vtask(state, vtask.id, Some(host), &text)?;
            }
        }
    }
    state.log(Some(state.module(module).app), "quarantine", "warn", text)
}

/// A vtask that is admitted to a host under a verdict is its probe, and the next must wait.
pub(crate) fn note_admission(state: &mut State, Candidate { module, host, .. }: Candidate) {
    let (domain, now) = (FailureDomain::Host(host), state.now());
    for stage in Vec::from_iter(feasibility::stages(state, module)) {
        let probes = match state.health(stage, domain).map(|health| health.verdict) {
            Some(Verdict::Quarantined { probes, .. }) => probes,
            Some(Verdict::Suspected) => 0,
            _ => continue,
        };
        let pause = back_off(VTASK_PROBE_PAUSE, probes, LONGEST_PROBE_PAUSE);
        state.edit_health(stage, domain, |health| health.next_vtask = now + pause);
    }
}

fn delay_probe(state: &mut State, candidate: Candidate) {
    let now = state.now();
    for domain in Vec::from_iter(state.verdicts(candidate).map(|(domain, _)| *domain)) {
        state.edit_health(candidate.module, domain, |health| {
            if let Verdict::Quarantined { probes, next_probe } = &mut health.verdict {
                if *next_probe <= now {
                    *probes += 1;
                    *next_probe = now + probe_pause(*probes);
                }
                health.deadline.take_if(|deadline| *deadline <= now);
            }
        });
    }
}

/// Forgets these domains' streaks. Their failures become final, unless another domain's streak holds them too.
fn clear_domains(state: &mut State, module: ModuleId, select: impl Fn(FailureDomain, &Health) -> bool) -> Stored<()> {
    let cleared = state.take_health(module, select);
    for (domain, health) in &cleared {
        if let (FailureDomain::Host(host), Verdict::Quarantined { .. }) = (domain, health.verdict) {
            hosts::join_progress(state, module, *host)?;
        }
    }
    for id in cleared.into_iter().flat_map(|(_, health)| health.streak) {
        let holders = state.module(module).health.iter().filter(|(_, health)| health.streak.contains(&id));
        let verdicts: Vec<_> = holders.map(|(_, health)| health.verdict).collect();
        let mut task = state.task(id)?;
        if task.state == TaskState::Doubted && !verdicts.contains(&Verdict::Suspected) {
            retry::charge(state, task)?;
        } else if task.extra.provisional && !verdicts.contains(&Verdict::None) {
            task.extra.provisional = false;
            state.touch_app(task.app);
            state.save_task(task)?;
        }
    }
    Ok(())
}

/// For `slot recover`, and for domains that go away. Says whether the domain had been set aside.
pub(crate) fn clear_domain(state: &mut State, module: ModuleId, domain: FailureDomain) -> Stored<bool> {
    let was_set_aside = state.health(module, domain).is_some_and(|health| health.verdict != Verdict::None);
    clear_domains(state, module, |other, _| other == domain).map(|()| was_set_aside)
}

fn probe_pause(probes: u32) -> Micros {
    back_off(FIRST_PROBE_PAUSE, probes, LONGEST_PROBE_PAUSE)
}
