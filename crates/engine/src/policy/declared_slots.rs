//! Which slots a module's `slots` rules call for.

use crate::state::{Phase, State, Timer};
use scalebox_model::*;

/// The group prefix of each slot that the module declares on the host.
pub(crate) fn declared_slots(state: &State, id: ModuleId, host: HostId) -> Vec<Option<String>> {
    let module = state.module(id);
    let (spec, app) = (&module.live.spec, state.app(module.app));
    let in_cluster = state.is_in(&spec.cluster, host);
    let matches = |(rule, pattern): &(&SlotRule, &HostPattern)| {
        rule.pattern == HEAD_HOST && host == state.head_of(&spec.cluster)
            || in_cluster && pattern.matches(&state.host(host).name)
    };
    let rules = spec.slots.rules.iter().zip(&module.live.patterns.hosts).filter(matches);
    let slots: Vec<_> = rules.flat_map(|(rule, _)| (0..rule.count).map(|_| rule.group_prefix.clone())).collect();
    match app.live.spec.slot_group.get(&spec.name) {
        Some(count) if slots.is_empty() && in_cluster && !app.first_hosts.contains(&host) => {
            vec![None; *count as usize]
        }
        _ => slots,
    }
}

/// Whether it is a declared slot that should be up, and is not.
pub(crate) fn awaits_start(state: &State, id: SlotId) -> bool {
    let slot = state.slot(id);
    let module = state.module(slot.module);
    let needed = state.app(module.app).status == AppStatus::Running
        && !slot.retired
        && !slot.is_off
        && slot.error.is_none()
        && !module.live.slots.dormant.contains(&id)
        // Until it has a task, nobody knows what it should claim.
        && !state.is_mixed(slot.module)
        && (!module.live.asleep || module.live.spec.launch.options.always_running);
    let possible = state.host_status(slot.host) == HostStatus::Up
        && !state.is_stopping()
        && !state.timers().is_set(Timer::SlotRested(id));
    slot.phase == Phase::Down && !slot.elastic && needed && possible
}
