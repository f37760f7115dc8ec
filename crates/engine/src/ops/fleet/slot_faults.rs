//! Slots that fail, die, run suspiciously fast or are held by a gate on their host.

use super::{hosts, shortages, slots};
use crate::ops::vtasks::evacuation;
use crate::ops::{quarantine, services};
use crate::policy::dispatch;
use crate::state::{FailureDomain, Handled, MILLISECOND, Micros, SECOND, State, Stored, Timer, back_off, seconds};
use scalebox_model::*;
use scalebox_protocol::{RefusalKind, SlotEnd};

/// A slot that dies this often in a row, with no task started, goes to ERROR.
const MOST_FALSE_STARTS: u32 = 5;
const LONGEST_UNREADY_PAUSE: Micros = 10 * SECOND;
const FIRST_CHECK_PAUSE: Micros = 50 * MILLISECOND;
const LONGEST_CHECK_PAUSE: Micros = SECOND;
/// Keeps a busy app's stream of changes from running `check.sh` without pause.
const LEAST_CHECK_PAUSE: Micros = 20 * MILLISECOND;

pub(crate) fn on_slot_ended(state: &mut State, id: SlotId, end: SlotEnd) -> Stored<()> {
    let why = match &end {
        SlotEnd::Stopped => "its slot ended",
        SlotEnd::Failed(reason) | SlotEnd::HostUnready(reason) | SlotEnd::Shortage(reason) | SlotEnd::Died(reason) => {
            reason
        }
    };
    let started = state.slot(id).live.started;
    slots::put_slot_down(state, id, why)?;
    if let SlotEnd::Died(reason) = &end
        && state.is_service(state.slot(id).module)
    {
        return services::rest_replica(state, id, started, reason);
    }
    let false_starts = state.slot(id).live.stats.false_starts;
    state.slot_stats(id).false_starts += u32::from(!matches!(end, SlotEnd::Stopped | SlotEnd::Shortage(_)));
    match end {
        SlotEnd::Stopped => {}
        SlotEnd::Shortage(reason) => shortages::rest_after_shortage(state, id, reason),
        SlotEnd::Died(_) if false_starts == 0 => {}
        SlotEnd::Died(_) if false_starts + 1 < MOST_FALSE_STARTS => {
            state.set_timer(Timer::SlotRested(id), state.now() + back_off(50 * MILLISECOND, false_starts, 10 * SECOND));
        }
        SlotEnd::Died(reason) | SlotEnd::Failed(reason) => put_in_error(state, id, reason)?,
        SlotEnd::HostUnready(reason) => {
            put_in_error(state, id, reason)?;
            state.edit_slot(id).awaits_host = true;
            state.set_timer(
                Timer::SlotRested(id),
                state.now() + back_off(SECOND / 2, false_starts, LONGEST_UNREADY_PAUSE),
            );
        }
    }
    slots::sync_slot(state, id)
}

fn put_in_error(state: &mut State, id: SlotId, reason: String) -> Stored<()> {
    let slot = state.slot(id);
    let module = state.module(slot.module);
    let text = format!(
        "slot {id} of module {} on {} is in ERROR: {reason}{}",
        module.live.spec.name,
        state.host(slot.host).name,
        state.machine_note(slot.host)
    );
    let (app, pause) = (module.app, back_off(SECOND / 2, slot.live.stats.false_starts, 300 * SECOND));
    if state.recovers_by_itself(id) {
        state.set_timer(Timer::SlotRested(id), state.now() + pause);
    }
    let slot = state.edit_slot(id);
    (slot.error, slot.awaits_host) = (Some(reason), false);
    slots::stop_slot(state, id);
    evacuation::watch_slot(state, id);
    state.log(Some(app), "slot", "error", text)
}

pub(crate) fn on_slot_rested(state: &mut State, id: SlotId) -> Stored<()> {
    if !state.slots().contains_key(&id) {
        return Ok(());
    }
    let recovers = state.recovers_by_itself(id);
    state.edit_slot(id).error.take_if(|_| recovers);
    slots::sync_slot(state, id)
}

/// Learns from one run: how long tasks take, whether the slot looks broken, and whether it is to start afresh.
pub(crate) fn note_run(
    state: &mut State,
    id: SlotId,
    outcome: Outcome,
    duration: Micros,
    attempts: &[AttemptId],
) -> Stored<()> {
    let mut tasks = attempts.iter().filter_map(|attempt| state.task_of(*attempt));
    if tasks.any(|task| dispatch::is_last_in_slot(state, task)) {
        slots::stop_slot(state, id);
    }
    let (now, spec) = (state.now(), state.module(state.slot(id).module).live.spec.clone());
    let failed = !outcome.is_success()
        && !matches!(outcome.cause, Cause::Cancelled | Cause::Interrupted | Cause::Preempted | Cause::Lost);
    state.record_run(id, failed, duration);
    // A skip sizes the prefetch, and says nothing of how long the module's work takes or whether the slot can do it.
    if outcome.cause == Cause::Cached {
        return Ok(());
    }
    let module = state.slot(id).module;
    if !failed && state.role(module) != Some(VtaskRole::Head) {
        state.note_span(module, duration);
    }
    if outcome.is_success() {
        state.record_pace(id, duration);
    }
    let slot = state.slot_stats(id);
    (slot.tasks_done, slot.shortages) = (slot.tasks_done + attempts.len() as u64, 0);
    let too_quick = spec.faults.task_min_seconds.filter(|least| failed && duration < seconds(*least));
    slot.quick_failures = if too_quick.is_some() { slot.quick_failures + 1 } else { 0 };
    if let Some(least) = too_quick.filter(|_| slot.quick_failures >= 2) {
        return put_in_error(state, id, format!("two tasks in a row failed in less than task_min_seconds, {least} s"));
    }
    if let Some(most) = spec.faults.max_tasks_per_minute {
        slot.recent_finishes.retain(|finished| finished + 60 * SECOND > now);
        slot.recent_finishes.push_back(now);
        if slot.recent_finishes.len() > most as usize {
            return put_in_error(
                state,
                id,
                format!("it finished more than max_tasks_per_minutes, {most}, in a minute"),
            );
        }
    }
    if spec.slots.max_tasks.is_some_and(|most| slot.tasks_done >= most) {
        slots::stop_slot(state, id);
    }
    Ok(())
}

pub(crate) fn on_gate(state: &mut State, id: SlotId, wait: Option<Wait>) -> Stored<()> {
    if let Some(Wait::Shortage { .. }) = wait {
        shortages::stop_idle_slots(state, state.slot(id).host);
    }
    if let Some(Wait::Check { .. }) = wait {
        let pause = back_off(FIRST_CHECK_PAUSE, state.slot(id).live.stats.check_refusals, LONGEST_CHECK_PAUSE);
        state.set_timer(Timer::CheckAgain(id), state.now() + pause);
        state.slot_stats(id).check_refusals += 1;
    }
    state.set_gate(id, wait);
    evacuation::watch_slot(state, id);
    Ok(())
}

/// The app's state has changed, so a `check.sh` that said no may say yes.
pub(crate) fn recheck_soon(state: &mut State, app: AppId) {
    for slot in state.apps().get(&app).map(|app| app.live.checking.clone()).unwrap_or_default() {
        if !state.slot(slot).live.may_check {
            state.set_timer_no_later_than(Timer::CheckAgain(slot), state.now() + LEAST_CHECK_PAUSE);
        }
    }
}

pub(crate) fn recover_slots(
    state: &mut State,
    app: Option<AppId>,
    module: Option<&str>,
    slot: Option<SlotId>,
    host: Option<&str>,
) -> Handled<u64> {
    let host = host.map(|name| state.find_host(name)).transpose()?;
    if let Some(app) = app {
        state.find_app(app)?;
        module.map(|name| state.find_module(app, name)).transpose()?;
    }
    if let Some(slot) = slot.filter(|slot| !state.slots().contains_key(slot)) {
        return Err(RefusalKind::NotFound.because(format!("there is no slot {slot}")).into());
    }
    let mut recovered = 0;
    for id in state.slots().ids() {
        let candidate = state.candidate(id);
        let of = state.module(candidate.module);
        let in_module = app.is_none_or(|app| app == of.app) && module.is_none_or(|name| name == of.live.spec.name);
        if in_module && slot.is_none_or(|slot| slot == id) && host.is_none_or(|host| host == candidate.host) {
            recovered += u64::from(recover_slot(state, id)?);
        }
    }
    Ok(recovered)
}

/// `slot set-status`.
pub(crate) fn switch_slot(state: &mut State, id: SlotId, is_off: bool) -> Handled<()> {
    let slot = state.slots().get(&id).ok_or_else(|| RefusalKind::NotFound.because(format!("there is no slot {id}")))?;
    let (module, host) = (slot.module, slot.host);
    let was_host_off = state.are_slots_off(module, host);
    state.edit_slot(id).is_off = is_off;
    if is_off {
        return Ok(slots::sync_slot(state, id)?);
    }
    if was_host_off {
        hosts::join_progress(state, module, host)?;
    }
    Ok(recover_slot(state, id).map(drop)?)
}

pub(crate) fn recover_slot(state: &mut State, id: SlotId) -> Stored<bool> {
    let candidate = state.candidate(id);
    let was_set_aside = quarantine::clear_domain(state, candidate.module, FailureDomain::Slot(id))?
        | quarantine::clear_domain(state, candidate.module, FailureDomain::Host(candidate.host))?;
    let slot = state.edit_slot(id);
    let was_out = slot.error.take().is_some() | slot.lost_member.take().is_some();
    state.slot_stats(id).false_starts = 0;
    state.cancel_timer(Timer::SlotRested(id));
    slots::sync_slot(state, id).map(|()| was_out || was_set_aside)
}
