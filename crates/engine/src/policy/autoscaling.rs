//! Autoscaling: a module's count of slots on each host, from the host's capacity and usage and from the backlog.

use super::declared_slots;
use crate::state::{Candidate, State, seconds};
use scalebox_model::*;
use scalebox_protocol::NewEvent;

/// One host, as the rules see it.
#[derive(Clone, Copy)]
struct Reading {
    pub slots: u32,
    pub capacity: u32,
    /// The largest used part of any resource that the module asks for, if one is known.
    pub usage: Option<f64>,
    pub tasks_wait: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
enum Rule {
    OverCapacity,
    OutOfBounds,
    Grow,
    Shrink,
}

/// A new count of slots on one host, as their group prefixes, and the event that gives the reason.
pub(crate) struct Scaling {
    pub slots: Vec<Option<String>>,
    pub event: NewEvent,
}

/// The first rule that changes the count, and the new count.
fn decide(settings: &Autoscaling, Reading { slots, capacity, usage, tasks_wait }: Reading) -> Option<(Rule, u32)> {
    let most = capacity.min(settings.max_slots);
    let least = settings.min_slots.min(most);
    let is_pressed = usage.is_some_and(|usage| usage > settings.scale_up_threshold)
        || f64::from(slots) < f64::from(capacity) * settings.capacity_threshold;
    let decision = if slots > capacity {
        (Rule::OverCapacity, capacity)
    } else if !(least..=most).contains(&slots) {
        (Rule::OutOfBounds, slots.clamp(least, most))
    } else if tasks_wait && (is_pressed || slots == 0) {
        (Rule::Grow, (slots + settings.scale_up_step).min(most))
    } else if !tasks_wait && usage.is_some_and(|usage| usage < settings.scale_down_threshold) {
        (Rule::Shrink, slots.saturating_sub(settings.scale_down_step).max(least))
    } else {
        return None;
    };
    (decision.1 != slots).then_some(decision)
}

/// An autoscaled module keeps the slots that it has on a host. On a new one it starts with those that it declares.
pub(crate) fn scaled_slots(
    state: &State,
    id: ModuleId,
    host: HostId,
    declared: Vec<Option<String>>,
) -> Vec<Option<String>> {
    let module = &state.module(id).live;
    let Some(settings) = module.spec.slots.autoscaling else { return declared };
    let Some(prefix) = scaled_prefix(state, id, host, &declared) else { return Vec::new() };
    let count = match scaled_count(state, id, host) {
        0 if module.scaled.contains_key(&host) => 0,
        0 if declared.is_empty() => settings.min_slots,
        0 => declared.len() as u32,
        count => count,
    };
    vec![prefix; count as usize]
}

/// The group prefix of the module's slots on the host, if it may have any there.
pub(crate) fn scaled_prefix(
    state: &State,
    id: ModuleId,
    host: HostId,
    declared: &[Option<String>],
) -> Option<Option<String>> {
    let spec = &state.module(id).live.spec;
    let has_slots = || scaled_count(state, id, host) > 0 && state.is_in(&spec.cluster, host);
    declared
        .first()
        .cloned()
        .or((spec.slots.rules.is_empty() && (state.may_host(id, host) || has_slots())).then_some(None))
}

pub(crate) fn scaled_count(state: &State, id: ModuleId, host: HostId) -> u32 {
    let counts = |slot: &&SlotId| !state.slot(**slot).retired && !state.slot(**slot).elastic;
    state.slots_on_host(id, host).iter().filter(counts).count() as u32
}

/// None if the module's count on the host stays as it is for now.
pub(crate) fn scaling_on(state: &State, id: ModuleId, host: HostId, settings: &Autoscaling) -> Option<Scaling> {
    if state.host_status(host) != HostStatus::Up || state.host(host).drained {
        return None;
    }
    let prefix = scaled_prefix(state, id, host, &declared_slots::declared_slots(state, id, host))?;
    let reading = reading(state, id, host);
    let (rule, count) = decide(settings, reading)?;
    let cooldown = match rule {
        Rule::Grow if reading.slots > 0 => settings.scale_up_cooldown_seconds,
        Rule::Shrink => settings.scale_down_cooldown_seconds,
        _ => 0.0,
    };
    if state.module(id).live.scaled.get(&host).is_some_and(|last| state.now() < last + seconds(cooldown)) {
        return None;
    }
    Some(Scaling { slots: vec![prefix; count as usize], event: scaling_event(state, id, host, reading, (rule, count)) })
}

/// Whether a rule would change the module's count on the host, once any cooldown is over.
pub(crate) fn would_scale(state: &State, id: ModuleId, host: HostId, settings: &Autoscaling) -> bool {
    decide(settings, reading(state, id, host)).is_some()
}

fn reading(state: &State, id: ModuleId, host: HostId) -> Reading {
    let (module, total, used) = (&state.module(id).live, &state.host(host).live.capacity, state.used_on(host));
    let one_cpu = Resources::from([(CPU.into(), Amount::ONE)]);
    let request = if module.demand.resources.is_empty() { &one_cpu } else { &module.demand.resources };
    let holds = |(name, amount): (&String, &Amount)| {
        let total = total.get(name).copied().unwrap_or_default();
        let is_share = name == GPU && *amount < Amount::ONE;
        if is_share { total.0 / Amount::ONE.0 * (Amount::ONE.0 / amount.0) } else { total.0 / amount.0 }
    };
    let capacity = request.iter().map(holds).chain(module.spec.needs.max_per_host.map(u64::from)).min();
    let part = |name: &String| Some(used.get(name)?.as_f64() / total.get(name).filter(|all| all.0 > 0)?.as_f64());
    let candidates = state.slots_on_host(id, host).iter().map(|slot| state.candidate(*slot));
    let mut candidates = candidates.chain([Candidate { module: id, host, slot: None }]);
    Reading {
        slots: scaled_count(state, id, host),
        capacity: capacity.unwrap_or(0).min(limits::SLOTS_PER_RULE.into()) as u32,
        usage: request.keys().filter_map(part).reduce(f64::max),
        tasks_wait: state.has_ready(id) && candidates.any(|candidate| !state.lanes_for(candidate).is_empty()),
    }
}

fn scaling_event(state: &State, id: ModuleId, host: HostId, reading: Reading, (rule, count): (Rule, u32)) -> NewEvent {
    let (module, host) = (state.module(id), &state.host(host).name);
    let (name, Reading { slots, capacity, usage, tasks_wait }) = (&module.live.spec.name, reading);
    let text = format!(
        "module {name} on {host} scales {} from {slots} to {count} slots: capacity {capacity}, usage {}, {}",
        if count > slots { "up" } else { "down" },
        usage.map_or("unknown".into(), |usage| format!("{:.0}%", usage * 100.0)),
        if tasks_wait { "tasks wait" } else { "no task waits" },
    );
    let json = serde_json::json!({
        "module": name, "host": host, "rule": rule, "from": slots, "to": count,
        "capacity": capacity, "usage": usage, "tasks_wait": tasks_wait,
    });
    let (tag, level) = ("autoscaling".into(), "info".into());
    NewEvent { app: Some(module.app), tag, level, text, json: Some(json.to_string()), ..NewEvent::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decided(slots: u32, capacity: u32, usage: f64, tasks_wait: bool) -> Option<(Rule, u32)> {
        decide(&Autoscaling::default(), Reading { slots, capacity, usage: Some(usage), tasks_wait })
    }

    #[test]
    fn each_rule_gives_its_count() {
        assert_eq!(decided(5, 1, 0.5, true), Some((Rule::OverCapacity, 1)));
        assert_eq!(decided(3, 10, 0.9, true), Some((Rule::Grow, 5)));
        assert_eq!(decided(8, 10, 0.2, false), Some((Rule::Shrink, 7)));
    }

    #[test]
    fn the_backlog_and_the_bounds_hold_a_count() {
        assert_eq!(decided(3, 10, 0.9, false), None);
        assert_eq!(decided(8, 10, 0.2, true), None);
        assert_eq!(decided(9, 40, 0.1, true), Some((Rule::Grow, 10)));
        assert_eq!(decided(1, 10, 0.0, false), None);
        assert_eq!(decided(0, 10, 0.0, false), Some((Rule::OutOfBounds, 1)));
    }
}
