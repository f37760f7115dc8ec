//! What follows from slots' real use: evictions of best-effort work, and more memory after a kill.

use crate::ops::placement;
use crate::policy::services;
use crate::state::{Candidate, MILLISECOND, Membership, State, Stored, Task, requested};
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
    state.set_glimpse(host, whole);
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

/// After the task ran out of memory in this slot: what its next attempt asks for, if that is more. It grows as far as
/// its module's largest host and its quota allow.
pub(crate) fn grow_memory(state: &mut State, task: &Task, slot: SlotId) -> Stored<Option<Amount>> {
    let (id, spec) = (task.module, &state.module(task.module).live.spec);
    let had = requested(spec, &task.lane.request).get(MEMORY).copied();
    let (Some(factor), Some(had)) = (spec.needs.oom_growth, had) else { return Ok(None) };
    let takes_work = |host: &HostId| {
        let is_open = state.host(*host).membership != Membership::Lost && !state.host(*host).drained;
        is_open && state.suits(Candidate { module: id, host: *host, slot: None }, &task.lane.target)
    };
    let present = state.hosts_of(id).into_iter().filter(takes_work).chain([state.slot(slot).host]);
    let largest = present.filter_map(|host| state.host(host).live.capacity.get(MEMORY).copied()).max();
    let most = largest.into_iter().chain(state.quota_limit(id, MEMORY)).min().unwrap_or(had);
    let grown = Amount((had.0 as f64 * factor).ceil() as u64).min(most);
    if grown <= had {
        return Ok(None);
    }
    let text =
        format!("task {} of module {} ran out of its {had} mem_gb, and now asks for {grown}", task.id, spec.name);
    state.log(Some(task.app), "oom_growth", "warn", text).map(|()| Some(grown))
}
