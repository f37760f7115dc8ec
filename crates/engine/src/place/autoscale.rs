//! Autoscaling: a module's count of slots on each host, from the host's capacity and usage and from the backlog.

use crate::schedule::Seat;
use crate::state::timers::Timer;
use crate::{Engine, SECOND, Spot, Stored, seconds};
use scalebox_model::*;
use scalebox_protocol::NewEvent;

/// One host, as the rules see it.
#[derive(Clone, Copy)]
struct Reading {
    slots: u32,
    capacity: u32,
    /// The largest used part of any resource that the module asks for, if one is known.
    usage: Option<f64>,
    tasks_wait: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
enum Rule {
    OverCapacity,
    OutOfBounds,
    Grow,
    Shrink,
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

impl Engine {
    /// An autoscaled module keeps the slots that it has on a host. On a new one it starts with those that it declares.
    pub(crate) fn scaled_slots(
        &self,
        id: ModuleId,
        host: HostId,
        declared: Vec<Option<String>>,
    ) -> Vec<Option<String>> {
        let module = &self.modules[&id].live;
        let Some(settings) = module.spec.slots.autoscaling else { return declared };
        let Some(prefix) = self.scaled_prefix(id, host, &declared) else { return Vec::new() };
        let count = match self.scaled_count(id, host) {
            0 if module.scaled.contains_key(&host) => 0,
            0 if declared.is_empty() => settings.min_slots,
            0 => declared.len() as u32,
            count => count,
        };
        vec![prefix; count as usize]
    }

    /// The group prefix of the module's slots on the host, if it may have any there.
    fn scaled_prefix(&self, id: ModuleId, host: HostId, declared: &[Option<String>]) -> Option<Option<String>> {
        let spec = &self.modules[&id].live.spec;
        let has_slots = || self.scaled_count(id, host) > 0 && self.is_in(&spec.cluster, host);
        declared
            .first()
            .cloned()
            .or((spec.slots.rules.is_empty() && (self.may_host(id, host) || has_slots())).then_some(None))
    }

    fn scaled_count(&self, id: ModuleId, host: HostId) -> u32 {
        let counts = |slot: &&SlotId| !self.slots[slot].retired && !self.slots[slot].elastic;
        self.slots_on_host(id, host).iter().filter(counts).count() as u32
    }

    pub(super) fn watch_scale(&mut self, id: ModuleId) {
        let module = &self.modules[&id].live;
        if let Some(settings) = module.spec.slots.autoscaling.filter(|_| !module.asleep) {
            self.timers.set_no_later_than(Timer::Autoscale(id), self.now + seconds(settings.check_interval_seconds));
        }
    }

    pub(crate) fn autoscale(&mut self, id: ModuleId) -> Stored<()> {
        let settings = self.modules.get(&id).and_then(|module| module.live.spec.slots.autoscaling);
        let Some(settings) = settings.filter(|_| self.module_gate(id).is_ok()) else { return Ok(()) };
        for host in self.hosts.ids() {
            if self.host_status(host) == HostStatus::Up
                && !self.hosts[&host].drained
                && let Some(prefix) = self.scaled_prefix(id, host, &self.declared_slots(id, host))
                && let Some(count) = self.scale_on(id, host, &settings)?
            {
                self.keep_slots_on(id, host, vec![prefix; count as usize])?;
            }
        }
        self.watch_scale(id);
        Ok(())
    }

    /// Of the hosts where an autoscaled module has no slot: why tasks wait there, and those that could hold none.
    pub(crate) fn scaling_reasons(&self, id: ModuleId, spot: &Spot) -> (Vec<(Wait, HostId)>, Vec<HostId>) {
        let (mut waits, mut unfit) = (Vec::new(), Vec::new());
        let Some(settings) = self.modules[&id].live.spec.slots.autoscaling else { return (waits, unfit) };
        let due = self.timers.deadline(Timer::Autoscale(id)).unwrap_or(0);
        let seconds = due.saturating_sub(self.now) as f64 / SECOND as f64;
        let is_empty = |host: &HostId| {
            self.scaled_count(id, *host) == 0
                && self.scaled_prefix(id, *host, &self.declared_slots(id, *host)).is_some()
                && self.suits(Seat { module: id, host: *host, slot: None }, spot)
        };
        for host in self.hosts.keys().copied().filter(is_empty) {
            let (name, status) = (self.hosts[&host].name.clone(), self.host_status(host));
            if status != HostStatus::Up {
                waits.push((self.login_reason(host).unwrap_or(Wait::HostDown { host: name, status }), host));
            } else if self.hosts[&host].drained {
                waits.push((Wait::HostDrained { host: name }, host));
            } else if !self.may_host(id, host) {
                unfit.push(host);
            } else if decide(&settings, self.reading(id, host)).is_some() {
                waits.push((Wait::ScalingUp { seconds }, host));
            }
        }
        (waits, unfit)
    }

    /// The new count, if it changes now.
    fn scale_on(&mut self, id: ModuleId, host: HostId, settings: &Autoscaling) -> Stored<Option<u32>> {
        let (now, reading) = (self.now, self.reading(id, host));
        let Some((rule, count)) = decide(settings, reading) else { return Ok(None) };
        let cooldown = match rule {
            Rule::Grow if reading.slots > 0 => settings.scale_up_cooldown_seconds,
            Rule::Shrink => settings.scale_down_cooldown_seconds,
            _ => 0.0,
        };
        if self.modules[&id].live.scaled.get(&host).is_some_and(|last| now < last + seconds(cooldown)) {
            return Ok(None);
        }
        self.modules.live(&id).scaled.insert(host, now);
        // New slots that find no room change no phase, and yet the app's watchers must hear of the stall.
        self.apps.live(&self.modules[&id].app).version += 1;
        self.store.insert_event(self.wall, &self.scaling_event(id, host, reading, (rule, count)))?;
        Ok(Some(count))
    }

    fn reading(&self, id: ModuleId, host: HostId) -> Reading {
        let (module, total, used) = (&self.modules[&id].live, &self.hosts[&host].live.capacity, self.used_on(host));
        let one_cpu = Resources::from([(CPU.into(), Amount::ONE)]);
        let request = if module.demand.resources.is_empty() { &one_cpu } else { &module.demand.resources };
        let holds = |(name, amount): (&String, &Amount)| {
            let total = total.get(name).copied().unwrap_or_default();
            let is_share = name == GPU && *amount < Amount::ONE;
            if is_share { total.0 / Amount::ONE.0 * (Amount::ONE.0 / amount.0) } else { total.0 / amount.0 }
        };
        let capacity = request.iter().map(holds).chain(module.spec.needs.max_per_host.map(u64::from)).min();
        let part = |name: &String| Some(used.get(name)?.as_f64() / total.get(name).filter(|all| all.0 > 0)?.as_f64());
        let seats = self.slots_on_host(id, host).iter().map(|slot| self.seat(*slot));
        let mut seats = seats.chain([Seat { module: id, host, slot: None }]);
        Reading {
            slots: self.scaled_count(id, host),
            capacity: capacity.unwrap_or(0).min(limits::SLOTS_PER_RULE.into()) as u32,
            usage: request.keys().filter_map(part).reduce(f64::max),
            tasks_wait: self.has_ready(id) && seats.any(|seat| !self.lanes_for(seat).is_empty()),
        }
    }

    fn scaling_event(&self, id: ModuleId, host: HostId, reading: Reading, (rule, count): (Rule, u32)) -> NewEvent {
        let (module, host) = (&self.modules[&id], &self.hosts[&host].name);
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
