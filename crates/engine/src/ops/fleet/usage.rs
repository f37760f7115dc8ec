//! What follows from slots' real use: evictions of best-effort work, and more memory after a kill.

use super::slots;
use crate::ops::placement;
use crate::policy::services;
use crate::state::{MILLISECOND, Membership, State, Stored};
use scalebox_model::*;
use scalebox_protocol::ToAgent;

/// Agents measure only while a service, best-effort work, autoscaling or an onlooker needs it.
pub(crate) fn switch_usage_reports(state: &mut State) {
    let needs_them = |id: &ModuleId| {
        let module = state.module(*id);
        services::wanted_replicas(state, *id) > 0
            || !state.is_service(*id) && !module.live.asleep && !state.app(module.app).status.has_ended()
    };
    let wanted = state.now() < state.usage_watched_until() || state.measured().iter().any(needs_them);
    if state.set_reports_usage(wanted) {
        state.hosts().ids().into_iter().for_each(|host| state.tell(host, ToAgent::ReportUsage(wanted)));
    }
}

pub(super) fn ask_for_usage(state: &mut State, host: HostId) {
    if state.reports_usage() {
        state.tell(host, ToAgent::ReportUsage(true));
    }
}

pub(crate) fn on_usage(state: &mut State, host: HostId, whole: Usage, slots: Vec<(RunnerId, Usage)>) -> Stored<()> {
    if !state.reports_usage() {
        return Ok(());
    }
    let victims = state.record_usage(host, whole, slots);
    let why = "evicted: it is best-effort, and other work needs the memory";
    victims.into_iter().try_for_each(|victim| placement::evict(state, victim, why))
}

pub(crate) fn on_peaks(state: &mut State, host: HostId, slots: Vec<(RunnerId, Usage)>) {
    for (runner, usage) in slots {
        if let Some(slot) = state.slot_of_runner(host, runner) {
            state.raise_peak(state.slot(slot).module, usage);
        }
    }
}

pub(crate) fn note_peak(state: &mut State, slot: SlotId, measured: &Measured) {
    let cpu = Amount(measured.cpu_us.saturating_mul(Amount::ONE.0) / measured.duration_us.max(MILLISECOND));
    let mem_gb = Amount::from_bytes(measured.peak_memory_kb.saturating_mul(1024));
    state.raise_peak(state.slot(slot).module, Usage { cpu, mem_gb });
}

/// After a task in this slot ran out of memory: says whether its next attempt will have more. The module's
/// request grows as far as its largest host and its quota allow.
pub(crate) fn grow_memory(state: &mut State, slot: SlotId) -> Stored<bool> {
    let memory_of = |state: &State, slot: &SlotId| state.slot(*slot).claim.as_ref()?.resources.get(MEMORY).copied();
    let id = state.slot(slot).module;
    let module = state.module(id);
    let (Some(factor), Some(had)) = (module.live.spec.needs.oom_growth, memory_of(state, &slot)) else {
        return Ok(false);
    };
    if module.live.demand.resources.get(MEMORY).is_some_and(|present| *present > had) {
        return Ok(true);
    }
    let takes_work = |host: &HostId| state.host(*host).membership != Membership::Lost && !state.host(*host).drained;
    let present = state.hosts_of(id).into_iter().filter(takes_work).chain([state.slot(slot).host]);
    let largest = present.filter_map(|host| state.host(host).live.capacity.get(MEMORY).copied()).max();
    let most = largest.into_iter().chain(state.quota_limit(id, MEMORY)).min().unwrap_or(had);
    let grown = Amount((had.0 as f64 * factor).ceil() as u64).min(most);
    if grown <= had {
        return Ok(false);
    }
    let text = format!("module {} ran out of its {had} mem_gb, and now asks for {grown}", module.live.spec.name);
    state.log(Some(module.app), "oom_growth", "warn", text)?;
    state.edit_module(id).grown_memory = Some(grown);
    state.shape_module(id);
    state.module(id).live.slots.running.clone().into_iter().for_each(|slot| slots::stop_slot(state, slot));
    Ok(true)
}
