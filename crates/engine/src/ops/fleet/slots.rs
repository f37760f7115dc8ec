//! Which slots exist, and starting and stopping their runners.

use super::{shortages, slot_spec};
use crate::ops::provision::charges;
use crate::ops::tasks::results;
use crate::ops::vtasks::permits;
use crate::ops::{placement, quarantine};
use crate::policy::{autoscaling, declared_slots, idle_slots, turns};
use crate::state::{Candidate, FailureDomain, Phase, Slot, State, Stored, TaskState};
use scalebox_model::*;
use scalebox_protocol::ToAgent;

/// Makes the module's slots on the host those that it declares.
pub(crate) fn declare_slots_on(state: &mut State, module: ModuleId, host: HostId) -> Stored<()> {
    keep_slots_on(
        state,
        module,
        host,
        autoscaling::scaled_slots(state, module, host, declared_slots::declared_slots(state, module, host)),
    )
}

/// Gives the module one slot on the host for each of these group prefixes, and retires any other.
pub(super) fn keep_slots_on(
    state: &mut State,
    module: ModuleId,
    host: HostId,
    wanted: Vec<Option<String>>,
) -> Stored<()> {
    let mut wanted = wanted.into_iter();
    for id in state.module(module).live.slots.by_host.get(&host).cloned().unwrap_or_default() {
        let slot = state.slot(id);
        let retired = match slot.elastic {
            true => !state.is_elastic(module),
            false if wanted.as_slice().first() == Some(&slot.group_prefix) => wanted.next().is_none(),
            false => true,
        };
        if retired != slot.retired {
            state.edit_slot(id).retired = retired;
            sync_slot(state, id)?;
        }
    }
    for group_prefix in wanted {
        let slot = state.add_slot(module, host, false, group_prefix);
        permits::create_permits(state, state.candidate(slot))?;
        sync_slot(state, slot)?;
    }
    if state.is_elastic(module) && state.runs_on(module, host) {
        permits::create_permits(state, Candidate { module, host, slot: None })?;
    }
    Ok(())
}

/// Forgets the slot and what it holds, whose tasks must have been fenced. Its agent ends it unobserved.
pub(crate) fn remove_slot(state: &mut State, id: SlotId) -> Stored<()> {
    let Slot { module, host, runner, .. } = **state.slot(id);
    if let Some(runner) = runner {
        state.tell(host, ToAgent::StopSlot(runner));
    }
    quarantine::clear_domain(state, module, FailureDomain::Slot(id))?;
    state.forget_slot(id);
    Ok(())
}

pub(crate) fn sync_slots(state: &mut State, module: ModuleId) -> Stored<()> {
    state.slots_of(module).into_iter().try_for_each(|slot| sync_slot(state, slot))
}

/// Starts, stops or removes the slot, as the state of its app, module and host calls for.
pub(crate) fn sync_slot(state: &mut State, id: SlotId) -> Stored<()> {
    let slot = state.slot(id);
    let module = state.module(slot.module);
    let status = state.app(module.app).status;
    if slot.retired && slot.phase == Phase::Down {
        return remove_slot(state, id);
    }
    if slot.retired || slot.is_off || slot.error.is_some() || status.has_ended() {
        stop_slot(state, id);
        return Ok(());
    }
    if declared_slots::awaits_start(state, id) { placement::offer_start(state, id) } else { Ok(()) }
}

/// The slot must have its claim.
pub(crate) fn start_slot(state: &mut State, id: SlotId) -> Stored<()> {
    for idle in idle_slots::surplus_warm_slots(state, state.slot(id).host) {
        shortages::stop_until_needed(state, idle);
    }
    let runner = state.assign_runner(id);
    let spec = slot_spec::slot_spec(state, id, runner)?;
    state.tell(state.slot(id).host, ToAgent::StartSlot(Box::new(spec)));
    Ok(())
}

/// The running task may finish. A slot that is still wanted then starts afresh.
pub(crate) fn stop_slot(state: &mut State, id: SlotId) {
    let slot = state.slot(id);
    if let Some(runner) = slot.runner.filter(|_| slot.phase != Phase::Stopping) {
        // The end of a member's slot would be its gang's, so it is told once the gang has ended.
        if !state.is_in_gang(id) {
            state.tell(slot.host, ToAgent::StopSlot(runner));
        }
        state.set_phase(id, Phase::Stopping);
    }
}

pub(crate) fn on_slot_up(state: &mut State, id: SlotId) -> Stored<()> {
    if state.slot(id).phase == Phase::Starting {
        state.set_slot_up(id, turns::protection_of(state, id));
    }
    Ok(())
}

/// The slot's processes are gone: what had started is lost, and the rest goes back to its queue.
pub(super) fn put_slot_down(state: &mut State, id: SlotId, why: &str) -> Stored<()> {
    for attempt in state.slot(id).live.attempts().collect::<Vec<_>>() {
        match state.task_behind(attempt).map(|task| task.state) {
            Some(TaskState::Running) => results::on_lost(state, attempt, why)?,
            _ => results::on_returned(state, attempt)?,
        }
    }
    if state.slot(id).phase != Phase::Down {
        charges::charge_replica(state, id);
        state.set_phase(id, Phase::Down);
    }
    Ok(())
}
