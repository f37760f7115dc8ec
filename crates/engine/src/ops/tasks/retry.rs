//! What an attempt's outcome means for its task: done, another run, or failed for good.

use super::recall;
use crate::feasibility;
use crate::ops::fleet::usage;
use crate::ops::quarantine;
use crate::ops::vtasks::{lifecycle, permits, recovery};
use crate::policy::failure_limit;
use crate::state::{Micros, SECOND, State, Stored, Target, Task, TaskState, Timer, back_off, seconds};
use scalebox_model::*;

const LONGEST_RETRY_DELAY: Micros = 3_600 * SECOND;
const RETRIES_PER_BATCH: usize = 1_000;

pub(crate) fn judge(state: &mut State, mut task: Task, slot: SlotId, outcome: Outcome) -> Stored<()> {
    let never_rerun = state.module(task.module).live.spec.faults.never_rerun;
    match outcome.cause {
        _ if outcome.is_success() => {
            let module = task.module;
            (task.extra.failed_at, task.extra.on_free_run) = (None, false);
            conclude(state, task, TaskState::Succeeded, outcome)?;
            quarantine::note_success(state, module, slot)
        }
        Cause::Cancelled => conclude(state, task, TaskState::Cancelled, outcome),
        Cause::Lost | Cause::Interrupted | Cause::Preempted => {
            let host = state.slot(slot).host;
            // A vtask counts planned ends by itself.
            let cut_short = task.vtask.filter(|_| state.is_at_its_end(host));
            task.extra.losses += u32::from(outcome.cause == Cause::Lost && cut_short.is_none());
            if never_rerun || task.extra.losses >= limits::LOSSES_PER_TASK {
                return fail(state, task);
            }
            // One loss may be chance. A host that kills every runner must not use up all that a task has.
            let leaves = outcome.cause == Cause::Lost
                && task.extra.losses > 1
                && !task.lane.target.is_bound()
                && feasibility::has_other_host(state, task.module, host);
            let target = if leaves { Target::AwayFromHost(host) } else { task.lane.target.clone() };
            requeue(state, task, target, None)?;
            cut_short.map_or(Ok(()), |vtask| recovery::on_member_cut_short(state, vtask, host))
        }
        Cause::OutOfMemory if !never_rerun && let Some(grown) = usage::grow_memory(state, &task, slot)? => {
            task.lane.request = task.lane.request.with_resource(MEMORY, grown);
            let target = task.lane.target.clone();
            requeue(state, task, target, None)
        }
        _ => quarantine::on_failure(state, task, slot),
    }
}

/// Spends a retry on the task's last failure, or fails it for good.
pub(crate) fn charge(state: &mut State, mut task: Task) -> Stored<()> {
    let faults = &state.module(task.module).live.spec.faults;
    let rule = task.outcome.and_then(|outcome| faults.retry_rules.rule_for(outcome.code));
    let Some(rule) = rule else { return fail(state, task) };
    let retries = &mut task.extra.retries;
    let spent_in_all = retries.iter().map(|(_, spent)| spent).sum();
    match retries.iter_mut().find(|(code, _)| *code == rule.code) {
        Some((_, spent)) if *spent < rule.retries => *spent += 1,
        None if rule.retries > 0 => retries.push((rule.code, 1)),
        _ => return fail(state, task),
    }
    let delay = faults.retry_delay_seconds.map(seconds).filter(|first| *first > 0).map(|first| {
        let delay = back_off(first, spent_in_all, LONGEST_RETRY_DELAY.max(first));
        // Jitter only adds, so that the stated delay is a minimum.
        delay + fastrand::Rng::with_seed(task.id.0 ^ u64::from(spent_in_all) << 48).u64(..=delay / 4)
    });
    let target = elsewhere(state, &task);
    requeue(state, task, target, delay)
}

/// Where the task should run after a failure.
pub(crate) fn elsewhere(state: &State, task: &Task) -> Target {
    match task.extra.failed_at {
        Some((host, _)) if !task.target().is_bound() && feasibility::has_other_host(state, task.module, host) => {
            Target::AwayFromHost(host)
        }
        Some((_, slot)) if !task.target().is_bound() && task.extra.on_free_run && state.slots().contains_key(&slot) => {
            Target::AwayFromSlot(slot)
        }
        _ => task.target().clone(),
    }
}

pub(crate) fn requeue(state: &mut State, task: Task, target: Target, delay: Option<Micros>) -> Stored<()> {
    let target = permits::return_head_permit(state, &task)?.unwrap_or(target);
    if state.app(task.app).status == AppStatus::Cancelled {
        return conclude(state, task, TaskState::Cancelled, Outcome::of(Cause::Cancelled));
    }
    let Some(due) = delay.map(|delay| state.now() + delay) else { return make_ready(state, task, target) };
    state.set_timer_no_later_than(Timer::RetriesDue, due);
    // The clock is saved with the meta record, and `due` means nothing without it.
    state.edit_meta();
    state.move_task(task, TaskState::Delayed, |task| (task.due, task.lane.target) = (Some(due), target))
}

pub(crate) fn release_due_retries(state: &mut State) -> Stored<()> {
    for mut task in state.store().due_tasks(state.now(), RETRIES_PER_BATCH)? {
        if state.apps().contains_key(&task.app) {
            let target = task.lane.target.clone();
            make_ready(state, task, target)?;
        } else {
            // The rows of a deleted app are on their way out, and must not hide others that are due meanwhile.
            task.due = None;
            state.store_mut().update_task(&task)?;
        }
    }
    if let Some(due) = state.store().first_due()? {
        state.set_timer(Timer::RetriesDue, due.max(state.now() + 1));
    }
    Ok(())
}

pub(crate) fn conclude(state: &mut State, task: Task, task_state: TaskState, outcome: Outcome) -> Stored<()> {
    state.move_task(task, task_state, |task| (task.outcome, task.due) = (Some(outcome), None))
}

fn fail(state: &mut State, task: Task) -> Stored<()> {
    let id = task.module;
    state.move_task(task, TaskState::Failed, |_| {})?;
    let module = state.module(id);
    if failure_limit::failures_left(state, id) == Some(0) && !module.paused {
        let failed = failure_limit::counted_failures(state, id);
        let text = format!("module {} is paused: {failed} tasks have failed", module.live.spec.name);
        let app = module.app;
        state.edit_module(id).paused = true;
        recall::recall_all(state, id);
        state.log(Some(app), "max_failures", "error", text)?;
    }
    Ok(())
}

/// Puts the task in the ready queue of `target`, or lets it wait for its vtask's permit.
pub(super) fn make_ready(state: &mut State, task: Task, target: Target) -> Stored<()> {
    make_ready_with(state, task, target, |_| {})
}

pub(crate) fn make_ready_with(
    state: &mut State,
    task: Task,
    target: Target,
    change: impl FnOnce(&mut Task),
) -> Stored<()> {
    let (task_state, admitted) = lifecycle::waiting_state(state, &task)?;
    state.move_task(task, task_state, |task| {
        change(task);
        (task.lane.target, task.lane.admitted) = (target, admitted);
        task.due = None;
        task.extra.provisional = false;
    })
}
