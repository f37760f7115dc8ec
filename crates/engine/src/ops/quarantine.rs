//! How results move a failure domain from suspected to quarantined or cleared, and what becomes of its tasks.

use crate::feasibility;
use crate::ops::fleet::hosts;
use crate::ops::tasks::{recall, retry};
use crate::ops::vtasks::{evacuation, permits};
use crate::policy::quarantine;
use crate::policy::quarantine::Ruling;
use crate::state::{
    Candidate, FailureDomain, Health, Micros, SECOND, State, Stored, Target, Task, TaskState, Verdict, back_off,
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
    let (module, host) = (candidate.module, FailureDomain::Host(candidate.host));
    let movable = evacuation::way_out_for(state, &task, candidate.host)?.filter(|_| may_rerun);
    if let Some(vtask) = &movable
        && state.health(module, host).is_some_and(|health| matches!(health.verdict, Verdict::Quarantined { .. }))
    {
        delay_probe(state, candidate);
        let (app, why) = (task.app, quarantine_text(state, module, host));
        let target = task.target().clone();
        // One with another failure of its own does not move, and would probe for ever.
        if vtask.unsuccessful == 0 {
            retry::requeue(state, task, target, None)?
        } else {
            retry::charge(state, task)?
        }
        evacuation::evacuate(state, vtask.id, candidate.host, &why)?;
        return evacuation::evacuate_host(state, app, candidate.host, &why);
    }
    if quarantine::is_probe(state, candidate, &task) {
        delay_probe(state, candidate);
        if may_rerun {
            task.extra.on_free_run = !task.target().is_bound();
            let target = retry::elsewhere(state, &task);
            return retry::requeue(state, task, target, None);
        }
    }
    let accused = task.vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten().and_then(|vtask| vtask.failed_on);
    let accused = accused.map(FailureDomain::Host).filter(|accused| *accused != host);
    // Its vtask has moved and fails again, so the fault is the vtask's, unless this host fails others too.
    if accused.is_some() && state.health(module, host).is_none() {
        clear_domains(state, module, |domain, health| Some(domain) == accused && health.streak.contains(&id))?;
    }
    let (domains, now) = (quarantine::compared_domains(state, candidate), state.now());
    for domain in &domains {
        state.edit_health(candidate.module, *domain, |health| {
            if !matches!(health.verdict, Verdict::Quarantined { .. }) && !health.streak.contains(&id) {
                let trials = health.streak.len().saturating_sub(FAILURES_IN_A_ROW) as u32;
                health.streak.push(id);
                health.repeats += usize::from(accused.is_some());
                health.next_trial = now + probe_pause(trials);
            }
        });
    }
    let excusable = may_rerun && !domains.is_empty() && (!task.target().is_bound() || movable.is_some());
    let Some(mut task) =
        (if domains.contains(&host) { evacuation::leave_full_disk(state, task, candidate.host)? } else { Some(task) })
    else {
        return domains.into_iter().try_for_each(|domain| suspect_if_due(state, module, domain, id).map(drop));
    };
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
    let is_due =
        |health: &&Health| health.verdict == Verdict::None && health.streak.len() >= FAILURES_IN_A_ROW + health.repeats;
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
                Some(Ruling::SendTrial) => send_trial(state, module, domain, &health.streak)?,
                Some(Ruling::Clear) => clear_domains(state, module, |other, _| other == domain)?,
                None => {}
            }
        }
    }
    Ok(())
}

fn send_trial(state: &mut State, module: ModuleId, domain: FailureDomain, streak: &[TaskId]) -> Stored<()> {
    state.edit_health(module, domain, |health| (health.has_sent_trial, health.deadline) = (true, None));
    let FailureDomain::Host(host) = domain else { return Ok(()) };
    let (place, name) = (state.domain_name(domain), &state.module(module).live.spec.name);
    let why = format!("{place} is suspected for module {name}{}", state.machine_note(host));
    for id in streak {
        let task = state.task(*id)?;
        if let Some(vtask) = task.vtask.filter(|_| task.state == TaskState::Doubted && task.target().is_bound())
            && evacuation::evacuate(state, vtask, host, &why)?
        {
            break;
        }
    }
    Ok(())
}

pub(crate) fn quarantine(state: &mut State, module: ModuleId, domain: FailureDomain) -> Stored<()> {
    let verdict = Verdict::Quarantined { probes: 0, next_probe: state.now() + probe_pause(0) };
    let next_vtask = state.now() + VTASK_PROBE_PAUSE;
    state.edit_health(module, domain, |health| {
        (health.verdict, health.deadline, health.next_vtask) = (verdict, None, next_vtask);
    });
    let (app, text) = (state.module(module).app, quarantine_text(state, module, domain));
    state.log(Some(app), "quarantine", "warn", text.clone())?;
    if let (FailureDomain::Host(host), Some(_)) = (domain, state.role(module)) {
        evacuation::evacuate_host(state, app, host, &text)?;
    }
    for id in state.health(module, domain).map(|health| health.streak.clone()).unwrap_or_default() {
        let mut task = state.task(id)?;
        let vtask = task.vtask.map(|id| state.peek_vtask(id)).transpose()?.flatten();
        if task.state != TaskState::Doubted || vtask.is_some_and(|vtask| vtask.moving.is_some()) {
            continue;
        }
        match (domain, task.target()) {
            // Another slot of the host may take it.
            (FailureDomain::Slot(_), Target::Host(_)) => {}
            (_, target) if target.is_bound() => {
                retry::charge(state, task)?;
                continue;
            }
            _ => {}
        }
        task.extra.on_free_run = true;
        let target = retry::elsewhere(state, &task);
        retry::requeue(state, task, target, None)?;
    }
    Ok(())
}

fn quarantine_text(state: &State, module: ModuleId, domain: FailureDomain) -> String {
    let host = match domain {
        FailureDomain::Host(host) => host,
        FailureDomain::Slot(slot) => state.slot(slot).host,
    };
    let (place, name) = (state.domain_name(domain), &state.module(module).live.spec.name);
    format!("{place} is quarantined for module {name}{}", state.machine_note(host))
}

/// A vtask that is admitted to a host under a verdict is its probe, and the next must wait.
pub(crate) fn note_admission(state: &mut State, candidate: Candidate) {
    let (now, stages) = (state.now(), Vec::from_iter(feasibility::stages(state, candidate.module)));
    for host in Vec::from_iter(feasibility::hosts_behind(state, candidate)) {
        evacuation::watch_host(state, candidate.module, host);
        for &stage in &stages {
            let probes = match state.health(stage, FailureDomain::Host(host)).map(|health| health.verdict) {
                Some(Verdict::Quarantined { probes, .. }) => probes,
                Some(Verdict::Suspected) => 0,
                _ => continue,
            };
            let pause = back_off(VTASK_PROBE_PAUSE, probes, LONGEST_PROBE_PAUSE);
            state.edit_health(stage, FailureDomain::Host(host), |health| health.next_vtask = now + pause);
        }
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
