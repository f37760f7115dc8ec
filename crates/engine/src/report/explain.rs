//! Why work waits, from the gates that hold it.

use crate::schedule::Seat;
use crate::state::entities::Phase;
use crate::{Engine, Handled, Lane, Owner, SECOND, Spot, Stored, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::{Explanation, Waiting};
use std::collections::{BTreeMap, BTreeSet};

/// How many running vtasks are read to say who holds the permits.
const VTASK_SAMPLE: usize = 10_000;
const JOINS_NAMED: usize = 3;

/// Reasons with the hosts that they apply to, keyed by their text so that equal ones are given once.
type Reasons = BTreeMap<String, (Wait, BTreeSet<String>)>;

impl Engine {
    pub(super) fn explain(&self, apps: Vec<AppId>, only_module: Option<&str>) -> Handled<Explanation> {
        if let (&[app], Some(name)) = (&apps[..], only_module) {
            self.find_module(app, name)?;
        }
        let mut explanation = Explanation::default();
        for app in apps {
            let mut waiting = self.waiting_in(app)?;
            explanation.stalled.extend(self.is_stalled(app, &waiting).then_some(app));
            waiting.retain(|entry| {
                only_module.is_none() || entry.module.is_none() || entry.module.as_deref() == only_module
            });
            explanation.waiting.extend(waiting);
        }
        Ok(explanation)
    }

    pub(super) fn explain_task(&self, id: TaskId) -> Handled<Explanation> {
        let task = self.find_task(id)?;
        let reasons = match (task.state, self.module_gate(task.module)) {
            (TaskState::Delayed, _) => one(self.retry_delay(task.due)),
            (TaskState::Ready, Ok(())) => self.lane_reasons(task.module, &task.lane)?,
            (TaskState::Ready, Err(wait)) => one(wait),
            (TaskState::Running, _) if task.attempt.is_some_and(|attempt| self.is_syncing(attempt)) => {
                one(Wait::Syncing)
            }
            (state, _) => self.state_reasons(task.module, state)?,
        };
        let mut waiting: Vec<_> = self.entries(task.module, 1, reasons).collect();
        self.name_holders(task.app, &mut waiting)?;
        let place = task.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let note = task
            .state
            .status()
            .filter(|_| waiting.is_empty())
            .map(|status| format!("task {id} does not wait: it is {status}{place}"));
        Ok(Explanation { stalled: Vec::new(), waiting, note })
    }

    /// Nothing runs, and nothing that waits will be admitted by itself. A task that `check.sh` is being asked about
    /// once more does not count as running.
    pub(super) fn is_stalled(&self, id: AppId, waiting: &[Waiting]) -> bool {
        let mut reasons = waiting.iter().filter(|entry| entry.tasks > 0).peekable();
        let passes =
            |wait: &Wait| wait.passes_by_itself() && (!matches!(wait, Wait::NoFit(_)) || self.expects_room(id));
        self.nothing_runs(id) && reasons.peek().is_some() && !reasons.any(|entry| passes(&entry.reason))
    }

    pub(super) fn nothing_runs(&self, id: AppId) -> bool {
        let app = &self.apps[&id];
        let being_checked: usize = app.live.checking.iter().map(|slot| self.slots[slot].live.queue.len()).sum();
        self.is_read_only() || app.live.leased_tasks <= being_checked as u64 && app.chores.is_empty()
    }

    pub(super) fn waiting_in(&self, id: AppId) -> Stored<Vec<Waiting>> {
        let app = &self.apps[&id];
        let mut waiting = Vec::new();
        if let Some(why) = self.config.server.unwritable.clone().filter(|_| app.live.open_tasks > 0) {
            let reason = Wait::Unwritable { why };
            return Ok(vec![Waiting {
                app_id: id,
                module: None,
                tasks: app.live.open_tasks,
                hosts: Vec::new(),
                reason,
            }]);
        }
        for module in &app.modules {
            self.add_module_reasons(*module, &mut waiting)?;
        }
        self.name_holders(id, &mut waiting)?;
        waiting.extend(self.held_on_silent_hosts(id));
        waiting.extend(app.modules.iter().flat_map(|module| self.slow_syncs(*module)));
        waiting.extend(self.outbox_reasons(id));
        if self.config.server.listen.is_none() && app.live.open_tasks > 0 {
            let shut_out = self.hosts.iter().filter(|(host, _)| self.is_shut_out(**host));
            let hosts: Vec<_> = shut_out.map(|(_, host)| host.name.clone()).collect();
            if !hosts.is_empty() {
                waiting.push(Waiting { app_id: id, module: None, tasks: 0, hosts, reason: Wait::NotListening });
            }
        }
        if !app.open_inputs.is_empty() {
            let reason = Wait::InputOpen { streams: app.open_inputs.len() as u64 };
            waiting.push(Waiting { app_id: id, module: None, tasks: 0, hosts: Vec::new(), reason });
        }
        Ok(waiting)
    }

    /// Their results cannot arrive until the agent is back, or the host timeout moves them.
    fn held_on_silent_hosts(&self, app: AppId) -> Vec<Waiting> {
        let silent = self.hosts.iter().filter(|(_, host)| host.live.peer.is_none() && host.status == HostStatus::Away);
        let slots = silent.flat_map(|(_, host)| &host.live.slots).map(|slot| &self.slots[slot]);
        let mut held = BTreeMap::<_, u64>::new();
        for slot in slots.filter(|slot| slot.live.has_attempts() && self.modules[&slot.module].app == app) {
            *held.entry((slot.module, &self.hosts[&slot.host].name)).or_default() +=
                slot.live.attempts().count() as u64;
        }
        let entry = |((module, host), tasks): ((ModuleId, &String), u64)| {
            self.entries(module, tasks, one(Wait::HostDown { host: host.clone(), status: HostStatus::Away }))
        };
        held.into_iter().flat_map(entry).collect()
    }

    /// Results that have waited for their host's disks for more than a moment.
    fn slow_syncs(&self, module: ModuleId) -> impl Iterator<Item = Waiting> {
        let slots = self.modules[&module].live.slots.running.iter().map(|slot| &self.slots[slot]);
        let times = slots.flat_map(|slot| slot.live.syncing.values().map(|since| (*since, slot.host)));
        let slow = times.filter(|(since, _)| since + SECOND <= self.now);
        let waits: Vec<_> = slow.map(|(_, host)| (Wait::Syncing, Some(self.hosts[&host].name.clone()))).collect();
        self.entries(module, waits.len() as u64, gather(waits))
    }

    fn add_module_reasons(&self, id: ModuleId, waiting: &mut Vec<Waiting>) -> Stored<()> {
        let module = &self.modules[&id];
        if self.is_service(id) {
            waiting.extend(self.entries(id, 0, gather(self.replica_reasons(id)?)));
        }
        for state in [TaskState::Initial, TaskState::Delayed, TaskState::Doubted, TaskState::AwaitsPermit] {
            if module.count(state) > 0 {
                waiting.extend(self.entries(id, module.count(state), self.state_reasons(id, state)?));
            }
        }
        let ready = module.count(TaskState::Ready);
        if let Err(wait) = self.module_gate(id) {
            waiting.extend(self.entries(id, ready, one(wait)).filter(|_| ready > 0));
            return Ok(());
        }
        let mut merged: BTreeMap<String, Waiting> = BTreeMap::new();
        let mut add = |count, reasons| {
            for entry in self.entries(id, count, reasons) {
                let first = merged.entry(entry.reason.to_string()).or_insert_with(|| Waiting {
                    tasks: 0,
                    hosts: Vec::new(),
                    ..entry.clone()
                });
                first.tasks += entry.tasks;
                first.hosts.extend(entry.hosts);
            }
        };
        for (lane, count) in self.ready_lanes(id) {
            add(count, self.lane_reasons(id, lane)?);
        }
        for slot in
            self.apps[&module.app].live.checking.iter().map(|slot| &self.slots[slot]).filter(|slot| slot.module == id)
        {
            if let Some(wait) = slot.live.gate.clone().filter(|_| !slot.live.queue.is_empty()) {
                add(1, Reasons::from([(wait.to_string(), (wait, [self.hosts[&slot.host].name.clone()].into()))]));
            }
        }
        for mut entry in merged.into_values() {
            entry.hosts.sort();
            entry.hosts.dedup();
            waiting.push(entry);
        }
        Ok(())
    }

    fn entries(&self, module: ModuleId, tasks: u64, reasons: Reasons) -> impl Iterator<Item = Waiting> {
        let module = &self.modules[&module];
        reasons.into_values().map(move |(reason, hosts)| Waiting {
            app_id: module.app,
            module: Some(module.live.spec.name.clone()),
            tasks,
            hosts: hosts.into_iter().collect(),
            reason,
        })
    }

    fn state_reasons(&self, module: ModuleId, state: TaskState) -> Stored<Reasons> {
        let mut waits = Vec::new();
        match state {
            TaskState::Initial => waits.push(Wait::Initial),
            TaskState::Delayed => waits.push(self.retry_delay(self.store.next_due(module)?)),
            TaskState::Doubted => waits.extend(self.suspicion(module)),
            TaskState::AwaitsPermit => {
                for head in &self.apps[&self.modules[&module].app].modules {
                    for semaphore in self.modules[head].live.resuming.keys().flatten() {
                        waits.push(Wait::NoPermit {
                            semaphore: semaphore.clone(),
                            value: self.permits(*head, semaphore)?,
                            holders: 0,
                        });
                    }
                }
            }
            _ => {}
        }
        Ok(waits.into_iter().flat_map(one).collect())
    }

    fn retry_delay(&self, due: Option<crate::Micros>) -> Wait {
        Wait::RetryDelay { seconds: due.unwrap_or(0).saturating_sub(self.now) as f64 / SECOND as f64 }
    }

    fn lane_reasons(&self, module: ModuleId, lane: &Lane) -> Stored<Reasons> {
        let (mut waits, mut roomless) = self.scaling_reasons(module, &lane.spot);
        let needs_node = self.head_behind_wait_queue(module).unwrap_or(module);
        for seat in self.seats_at(module, &lane.spot) {
            match self.gate(seat, lane)? {
                Err(down @ Wait::HostDown { .. }) if self.host_status(seat.host) != HostStatus::Up => {
                    waits.push((self.login_reason(seat.host).unwrap_or(down), seat.host))
                }
                Err(Wait::NoCpu(_)) if self.is_elastic(module) || !self.has_room_in_sight(seat) => {
                    roomless.push(seat.host)
                }
                // A wait queue's gate tells of its head.
                Err(Wait::NoFit(no_fit)) => waits.push((self.with_holders(needs_node, no_fit), seat.host)),
                Ok(()) if self.lacks_room(seat) => roomless.push(seat.host),
                gate => waits.push((gate.err().unwrap_or_else(|| self.open_seat_reason(seat)), seat.host)),
            }
        }
        let is_in_service = |host: &HostId| !self.hosts[host].drained && self.host_status(*host) != HostStatus::Lost;
        let has_host = waits.iter().any(|(_, host)| is_in_service(host));
        let of_room = self.room_reasons(module, &lane.spot, roomless, has_host);
        let named = waits.into_iter().map(|(wait, host)| (wait, Some(self.hosts[&host].name.clone())));
        let reasons = gather(named.chain(of_room));
        let mut reasons = if reasons.is_empty() { self.no_seat_reasons(module, &lane.spot) } else { reasons };
        reasons.extend(self.pool_reason(needs_node)?.into_iter().flat_map(one));
        Ok(reasons)
    }

    /// Every gate is open there, so the task waits only for the slot.
    fn open_seat_reason(&self, seat: Seat) -> Wait {
        match seat.slot.map(|slot| self.slots[&slot].phase) {
            Some(Phase::On) | None => Wait::SlotsBusy,
            Some(_) => Wait::SlotStarting,
        }
    }

    fn seats_at(&self, module: ModuleId, spot: &Spot) -> Vec<Seat> {
        let live = &self.modules[&module].live;
        let mut seats: Vec<_> = match spot {
            Spot::Host(name) => {
                let host = self.host_named(&live.spec.cluster, name).filter(|host| self.runs_on(module, *host));
                let slots =
                    host.and_then(|host| live.slots.by_host.get(&host)).into_iter().flatten().chain(&live.slots.groups);
                let new_slot = host.filter(|_| self.is_elastic(module)).map(|host| Seat { module, host, slot: None });
                slots.filter(|slot| !self.is_spare(**slot)).map(|slot| self.seat(*slot)).chain(new_slot).collect()
            }
            Spot::Slot(index) => live.slots.by_index.get(index).map(|slot| self.seat(*slot)).into_iter().collect(),
            _ => self.seats(module).collect(),
        };
        seats.retain(|seat| self.suits(*seat, spot) && (seat.slot.is_some() || !self.has_all_slots(module)));
        seats
    }

    fn no_seat_reasons(&self, module: ModuleId, spot: &Spot) -> Reasons {
        let spec = &self.modules[&module].live.spec;
        let cluster = spec.cluster.clone();
        let patterns = |are_zero: bool, separator: &str| {
            let rules = spec.slots.rules.iter().filter(|rule| (rule.count == 0) == are_zero);
            let patterns: Vec<_> = rules.map(|rule| format!("`{}`", rule.pattern)).collect();
            (!patterns.is_empty()).then(|| patterns.join(separator))
        };
        match spot {
            Spot::Host(name) if self.host_named(&cluster, name).is_none() => {
                one(Wait::UnknownHost { host: name.clone() })
            }
            Spot::Host(name) => one(Wait::NoSlot { target: format!("host {name}") }),
            Spot::Slot(index) => one(Wait::NoSlot { target: format!("slot number {index}") }),
            _ if spec.slots.rules.is_empty() => one(Wait::NoHost { cluster }),
            _ => {
                let zero = patterns(true, " and ").map(|patterns| Wait::ZeroSlots { patterns });
                let unmatched = patterns(false, " or ").map(|patterns| Wait::NoMatchingHost { cluster, patterns });
                zero.into_iter().chain(unmatched).flat_map(one).collect()
            }
        }
    }

    /// Follows the chain from a missing permit to the vtasks that hold it, and from those to the joins they wait at.
    fn name_holders(&self, app: AppId, waiting: &mut Vec<Waiting>) -> Stored<()> {
        if self.module_with_role(app, VtaskRole::Head).is_none() {
            return Ok(());
        }
        let running = self.store.vtasks_in_status(app, VtaskStatus::Running, VTASK_SAMPLE)?;
        let mut held: BTreeMap<&str, u64> = BTreeMap::new();
        for permit in running.iter().filter_map(|vtask| vtask.permit.as_deref()) {
            *held.entry(permit).or_default() += 1;
        }
        for entry in waiting.iter_mut() {
            if let Wait::NoPermit { semaphore, holders, .. } = &mut entry.reason {
                *holders = held.get(semaphore.as_str()).copied().unwrap_or(0);
            }
        }
        let idle: Vec<_> = running.iter().filter(|vtask| vtask.open == 0).collect();
        if let Some(tail) = self.module_with_role(app, VtaskRole::Tail).filter(|_| !idle.is_empty()) {
            let tail = self.modules[&tail].live.spec.name.clone();
            let reason =
                Wait::VtasksAwaitTail { vtasks: idle.len() as u64, tail, joins: self.open_joins(app, idle[0])? };
            waiting.push(Waiting { app_id: app, module: None, tasks: 0, hosts: Vec::new(), reason });
        }
        Ok(())
    }

    /// The engine cannot know what a script counts, so it names the counters that are nearest to zero.
    pub(super) fn open_joins(&self, app: AppId, vtask: &Vtask) -> Stored<String> {
        let mut counters = self.store.semaphores(Owner { app, vtask: vtask.id }, "")?;
        counters.extend(self.store.semaphores(Owner::app(app), "")?);
        counters
            .retain(|(name, value)| *value > 0 && !name.contains("vtask_size:") && !name.starts_with("node_progress:"));
        counters.sort_by_key(|(_, value)| *value);
        let named: Vec<_> =
            counters.iter().take(JOINS_NAMED).map(|(name, value)| format!("{name} is {value}")).collect();
        Ok(match named.is_empty() {
            true => String::new(),
            false => format!("; a join may need more items than vtask_size admits: semaphore {}", named.join(", ")),
        })
    }
}

fn one(wait: Wait) -> Reasons {
    Reasons::from([(wait.to_string(), (wait, BTreeSet::new()))])
}

fn gather(waits: impl IntoIterator<Item = (Wait, Option<String>)>) -> Reasons {
    let mut reasons = Reasons::new();
    for (wait, host) in waits {
        reasons.entry(wait.to_string()).or_insert_with(|| (wait, BTreeSet::new())).1.extend(host);
    }
    reasons
}
