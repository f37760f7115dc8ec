//! Why work waits, from the gates that hold it.

use super::reason_groups::{REASONS_LISTED, ReasonGroups};
use super::{provision_views, room_reasons, size_reasons, stalls, watch};
use crate::feasibility;
use crate::ops::tasks::outputs;
use crate::policy::{nodes, pace};
use crate::state::{
    Candidate, Handled, Lane, Membership, Micros, Move, Owner, Phase, SECOND, State, Stored, Target, TaskState,
    VTASKS_NAMED, Vtask, in_seconds,
};
use scalebox_model::*;
use scalebox_protocol::{Explanation, Waiting};
use std::collections::{BTreeMap, BTreeSet};

/// How many semaphores of an owner are searched for the joins to name.
const JOINS_SEARCHED: usize = 2_000;
const JOINS_NAMED: usize = 3;
/// With no app named, `explain` ends after this many apps that wait, or once it has looked at this many pairs of a
/// module and a host.
const APPS_EXPLAINED: usize = 20;
const PAIRS_EXPLAINED: usize = 20_000;

/// Reasons with the hosts that they apply to, keyed by their text so that equal ones are given once.
type Reasons = BTreeMap<String, (Wait, BTreeSet<String>)>;

pub(super) fn explain(state: &State, apps: Vec<AppId>, only_module: Option<&str>) -> Handled<Explanation> {
    if let (&[app], Some(name)) = (&apps[..], only_module) {
        state.find_module(app, name)?;
    }
    let (mut explanation, is_single) = (Explanation::default(), apps.len() == 1);
    let (mut apps, mut explained, mut pairs) = (apps.into_iter().filter(|app| may_wait(state, *app)), 0, 0);
    while explained < APPS_EXPLAINED
        && pairs < PAIRS_EXPLAINED
        && let Some(app) = apps.next()
    {
        let mut waiting = waiting_in(state, app)?;
        explained += usize::from(!waiting.is_empty());
        pairs += state.app(app).modules.len() * state.hosts().len();
        if is_single {
            explanation.stuck_modules = stalls::stuck_modules(state, app, &waiting);
        }
        // An app whose tasks are blocked by a failure has failed, and no wait for it goes on.
        let is_stalled = !watch::is_settled(state, app) && stalls::is_stalled(state, app, &waiting)?;
        explanation.stalled.extend(is_stalled.then_some(app));
        waiting
            .retain(|entry| only_module.is_none() || entry.module.is_none() || entry.module.as_deref() == only_module);
        explanation.waiting.extend(waiting);
    }
    let (left_out, tasks) = apps.fold((0, 0), |(apps, tasks), app| (apps + 1, tasks + state.app(app).live.open_tasks));
    if left_out > 0 {
        let (apps, tasks) = (counted(left_out, "more app"), counted(tasks, "unfinished task"));
        explanation.note = Some(format!("and {apps} with {tasks}; `scalebox explain --app-id ID` explains one"));
    }
    Ok(explanation)
}

fn may_wait(state: &State, id: AppId) -> bool {
    let app = state.app(id);
    app.live.open_tasks > 0
        || app.modules.iter().any(|module| state.module(*module).count(TaskState::Blocked) > 0)
        || !app.open_inputs.is_empty()
        || !app.live.running_vtasks.idle.is_empty()
        || app.modules.iter().any(|module| state.is_service(*module))
        || outbox_reasons(state, id).next().is_some()
}

pub(super) fn explain_task(state: &State, id: TaskId) -> Handled<Explanation> {
    let task = state.find_task(id)?;
    let reasons = match (task.state, feasibility::module_gate(state, task.module)) {
        (TaskState::Delayed, _) if task.due.is_none() => {
            outputs::waits(state, task.module, Some(id)).flat_map(one).collect()
        }
        (TaskState::Delayed, _) => one(retry_delay(state, task.due)),
        (TaskState::Blocked, _) => {
            one(feasibility::dependencies::blocked_reason(state, &task)?.unwrap_or(Wait::Releasing))
        }
        (TaskState::Ready, Ok(())) => lane_reasons(state, task.module, &task.lane)?,
        (TaskState::Ready, Err(wait)) => one(wait),
        (TaskState::Queued, _) if let Some(leader) = task.attempt.and_then(|it| state.leader_of(it)) => {
            one(gathering(state, leader))
        }
        (TaskState::Running, _) if task.attempt.is_some_and(|attempt| state.is_syncing(attempt)) => one(Wait::Syncing),
        (TaskState::Running, _) => {
            let is_its = |slot: SlotId| state.slot(slot).live.queue.front() == task.attempt.as_ref();
            let own = pace::overdue_runs(state, task.module).find(|(slot, _)| is_its(*slot));
            own.map(|(slot, lasted)| one(pace::overdue_wait(state, slot, lasted))).unwrap_or_default()
        }
        (task_state, _) => state_reasons(state, task.module, task_state)?,
    };
    let mut waiting: Vec<_> = entries(state, task.module, 1, reasons).collect();
    name_holders(state, task.app, &mut waiting)?;
    let place = task.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    let note = task
        .state
        .status()
        .filter(|_| waiting.is_empty())
        .map(|status| format!("task {id} does not wait: it is {status}{place}"));
    Ok(Explanation { waiting, note, ..Explanation::default() })
}

pub(super) fn waiting_in(state: &State, id: AppId) -> Stored<Vec<Waiting>> {
    let app = state.app(id);
    let mut waiting = Vec::new();
    if let Some(why) = state.config().server.unwritable.clone().filter(|_| app.live.open_tasks > 0) {
        let reason = Wait::Unwritable { why };
        return Ok(vec![Waiting {
            app_id: id,
            module: None,
            alike: 0,
            tasks: app.live.open_tasks,
            hosts: Vec::new(),
            reason,
        }]);
    }
    for module in &app.modules {
        add_module_reasons(state, *module, &mut waiting)?;
    }
    name_holders(state, id, &mut waiting)?;
    waiting.extend(held_on_silent_hosts(state, id));
    waiting.extend(app.modules.iter().flat_map(|module| slow_syncs(state, *module)));
    waiting.extend(app.modules.iter().flat_map(|module| overdue_runs(state, *module)));
    waiting.extend(outbox_reasons(state, id));
    if state.config().server.listen.is_none() && app.live.open_tasks > 0 {
        let shut_out = state.hosts().iter().filter(|(host, _)| state.is_shut_out(**host));
        let hosts: Vec<_> = shut_out.map(|(_, host)| host.name.clone()).collect();
        if !hosts.is_empty() {
            waiting.push(Waiting { app_id: id, module: None, alike: 0, tasks: 0, hosts, reason: Wait::NotListening });
        }
    }
    if !app.open_inputs.is_empty() {
        let reason = Wait::InputOpen { streams: app.open_inputs.len() as u64 };
        waiting.push(Waiting { app_id: id, module: None, alike: 0, tasks: 0, hosts: Vec::new(), reason });
    }
    Ok(waiting)
}

/// Their results cannot arrive until the agent is back, or the host timeout moves them.
fn held_on_silent_hosts(state: &State, app: AppId) -> Vec<Waiting> {
    let silent =
        state.hosts().iter().filter(|(_, host)| host.live.peer.is_none() && host.membership == Membership::Joined);
    let slots = silent.flat_map(|(_, host)| &host.live.slots).map(|slot| state.slot(*slot));
    let mut held = BTreeMap::<_, ReasonGroups>::new();
    for slot in slots.filter(|slot| slot.live.has_attempts() && state.module(slot.module).app == app) {
        let wait = Wait::HostDown { host: state.host(slot.host).name.clone(), status: HostStatus::Away };
        let tasks = slot.live.attempts().count() as u64;
        held.entry(slot.module).or_default().add(state, entries(state, slot.module, tasks, one(wait)));
    }
    held.into_values().flat_map(ReasonGroups::into_entries).collect()
}

/// The runs that are far past the module's usual time, the longest first.
fn overdue_runs(state: &State, module: ModuleId) -> impl IntoIterator<Item = Waiting> {
    let (mut runs, mut groups) = (Vec::from_iter(pace::overdue_runs(state, module)), ReasonGroups::default());
    runs.sort_by_key(|(_, lasted)| std::cmp::Reverse(*lasted));
    for (slot, lasted) in runs {
        let host = state.host(state.slot(slot).host).name.clone();
        groups.add(state, entries(state, module, 1, gather([(pace::overdue_wait(state, slot, lasted), Some(host))])));
    }
    groups.into_entries()
}

/// Results that have waited for their host's disks for more than a moment.
fn slow_syncs(state: &State, module: ModuleId) -> impl Iterator<Item = Waiting> {
    let slots = state.module(module).live.slots.running.iter().map(|slot| state.slot(*slot));
    let times = slots.flat_map(|slot| slot.live.syncing.values().map(|since| (*since, slot.host)));
    let slow = times.filter(|(since, _)| since + SECOND <= state.now());
    let waits: Vec<_> = slow.map(|(_, host)| (Wait::Syncing, Some(state.host(host).name.clone()))).collect();
    entries(state, module, waits.len() as u64, gather(waits))
}

fn add_module_reasons(state: &State, id: ModuleId, waiting: &mut Vec<Waiting>) -> Stored<()> {
    let module = state.module(id);
    let grouped = |tasks, reasons| {
        let mut groups = ReasonGroups::default();
        groups.add(state, entries(state, id, tasks, reasons));
        groups.into_entries()
    };
    if state.is_service(id) {
        waiting.extend(grouped(0, gather(room_reasons::replica_reasons(state, id)?)));
    }
    for task_state in [TaskState::Initial, TaskState::Delayed, TaskState::Doubted, TaskState::AwaitsPermit] {
        if module.count(task_state) > 0 {
            waiting.extend(grouped(module.count(task_state), state_reasons(state, id, task_state)?));
        }
    }
    waiting.extend(super::blocked::blocked_in(state, id)?);
    let ready = module.count(TaskState::Ready);
    if let Err(wait) = feasibility::module_gate(state, id) {
        waiting.extend(entries(state, id, ready, one(wait)).filter(|_| ready > 0));
        return Ok(());
    }
    let mut groups = ReasonGroups::default();
    match state.is_mixed(id) {
        true => add_sized_reasons(state, id, &mut groups)?,
        false => add_lane_reasons(state, id, &mut groups)?,
    }
    // A prefetched task waits too, for as long as the run before it takes.
    for slot in module.live.slots.prefetching.iter().map(|slot| state.slot(*slot)) {
        let ahead = slot.live.queue.iter().skip(1).filter_map(|attempt| state.task_of(*attempt));
        let count = ahead.filter(|task| task.state == TaskState::Queued).count() as u64;
        let reason = gather([(Wait::SlotsBusy, Some(state.host(slot.host).name.clone()))]);
        groups.add(state, entries(state, id, count, reason).filter(|_| count > 0));
    }
    for slot in
        state.app(module.app).live.checking.iter().map(|slot| state.slot(*slot)).filter(|slot| slot.module == id)
    {
        if let Some(wait) = slot.live.gate.clone().filter(|_| !slot.live.queue.is_empty()) {
            groups.add(state, entries(state, id, 1, gather([(wait, Some(state.host(slot.host).name.clone()))])));
        }
    }
    waiting.extend(groups.into_entries());
    Ok(())
}

/// A module may have as many requests as tasks. Beyond the first few, they are only counted.
fn add_sized_reasons(state: &State, id: ModuleId, groups: &mut ReasonGroups) -> Stored<()> {
    let mut tasks = state.module(id).count(TaskState::Ready);
    let mut requests = state.sizes(id).map_or(0, |sizes| sizes.lane_count()) as u64;
    for lane in size_reasons::lanes_to_explain(state, id) {
        let count = state.count_in(id, lane);
        groups.add(state, entries(state, id, count, lane_reasons(state, id, lane)?));
        (tasks, requests) = (tasks - count, requests - 1);
    }
    groups.add(state, entries(state, id, tasks, one(Wait::OtherRequests { requests })).filter(|_| tasks > 0));
    let mut gangs = BTreeSet::new();
    for slot in state.module(id).live.slots.starting.iter().map(|slot| state.slot(*slot)) {
        let host = Some(state.host(slot.host).name.clone());
        let (count, wait) = match slot.live.queue.front().and_then(|attempt| state.leader_of(*attempt)) {
            Some(leader) => (u64::from(gangs.insert(leader)), gathering(state, leader)),
            None => (slot.live.queue.len() as u64, Wait::SlotStarting),
        };
        groups.add(state, entries(state, id, count, gather([(wait, host)])).filter(|_| !slot.live.queue.is_empty()));
    }
    Ok(())
}

fn gathering(state: &State, leader: AttemptId) -> Wait {
    Wait::GangGathering { ready: state.gang(leader).ready.len() as u64, members: state.gang(leader).size.into() }
}

/// Tasks can name any number of hosts and slots that do not exist. Beyond the first few, those lanes are only counted.
fn add_lane_reasons(state: &State, id: ModuleId, groups: &mut ReasonGroups) -> Stored<()> {
    let live = &state.module(id).live;
    let prefixes: Vec<_> =
        live.slots.groups.iter().filter_map(|slot| state.slot(*slot).group_prefix.as_ref()).collect();
    let mut missing_hosts = (Wait::UnknownHost { host: String::new() }, 0);
    let mut missing_slots = (Wait::NoSlot { target: String::new() }, 0);
    let mut previous = None;
    for (lane, count) in state.ready_lanes(id) {
        let is_new = previous.replace(&lane.target) != Some(&lane.target);
        let missing = match &lane.target {
            Target::Host(name) if prefixes.iter().any(|prefix| name.starts_with(*prefix)) => None,
            Target::Host(name) if state.host_named(&live.spec.cluster, name).is_none() => Some(&mut missing_hosts),
            Target::Slot(index) if !live.slots.by_index.contains_key(index) => Some(&mut missing_slots),
            _ => None,
        };
        if let Some((example, seen)) = missing {
            *seen += usize::from(is_new);
            if *seen > REASONS_LISTED + 1 {
                groups.add_alike(example, is_new.into(), count);
                continue;
            }
        }
        groups.add(state, entries(state, id, count, lane_reasons(state, id, lane)?));
    }
    Ok(())
}

fn entries(state: &State, module: ModuleId, tasks: u64, reasons: Reasons) -> impl Iterator<Item = Waiting> {
    let module = state.module(module);
    reasons.into_values().map(move |(reason, hosts)| Waiting {
        app_id: module.app,
        module: Some(module.live.spec.name.clone()),
        tasks,
        hosts: hosts.into_iter().collect(),
        alike: 0,
        reason,
    })
}

fn state_reasons(state: &State, module: ModuleId, task_state: TaskState) -> Stored<Reasons> {
    let mut waits = Vec::new();
    match task_state {
        TaskState::Initial => waits.push(Wait::Initial),
        TaskState::Delayed => {
            waits.extend(state.store().next_due(module)?.map(|due| retry_delay(state, Some(due))));
            waits.extend(outputs::waits(state, module, None).take(1));
        }
        TaskState::Doubted => waits.extend(feasibility::suspicion(state, module)),
        TaskState::AwaitsPermit => {
            for id in &state.app(state.module(module).app).live.running_vtasks.awaiting_space {
                let shortage = state.peek_vtask(*id)?.and_then(|vtask| vtask.space_shortage);
                waits.push(Wait::Reservation { vtask: *id, shortage });
            }
            for head in &state.app(state.module(module).app).modules {
                for semaphore in state.module(*head).live.resuming.keys().flatten() {
                    waits.push(Wait::NoPermit {
                        semaphore: semaphore.clone(),
                        value: state.permits(*head, semaphore)?,
                        holders: 0,
                    });
                }
            }
            // A move keeps members back in the same state.
            let moving = &state.app(state.module(module).app).live.running_vtasks.moving;
            if waits.is_empty() || !moving.is_empty() {
                waits.push(Wait::VtasksMoving);
            }
        }
        _ => {}
    }
    Ok(waits.into_iter().flat_map(one).collect())
}

fn retry_delay(state: &State, due: Option<Micros>) -> Wait {
    Wait::RetryDelay { seconds: in_seconds(due.unwrap_or(0).saturating_sub(state.now())) }
}

fn lane_reasons(state: &State, module: ModuleId, lane: &Lane) -> Stored<Reasons> {
    let mut reasons = obstacles_of(state, module, lane)?;
    let seen = state.module(module).memory.expected;
    let learned = state.learned_claim(module, &lane.request).map(|claim| Wait::LearnedMemory { claim, seen });
    reasons.extend(learned.into_iter().flat_map(one));
    Ok(reasons)
}

fn obstacles_of(state: &State, module: ModuleId, lane: &Lane) -> Stored<Reasons> {
    if state.is_mixed(module) {
        let reasons = size_reasons::lane_reasons(state, module, lane, candidates_at(state, module, &lane.target))?;
        return Ok(if reasons.is_empty() {
            no_candidate_reasons(state, module, &lane.target)
        } else {
            gather(reasons)
        });
    }
    let (mut waits, mut roomless) = room_reasons::scaling_reasons(state, module, &lane.target);
    let needs_node = state.head_behind_wait_queue(module).unwrap_or(module);
    for candidate in candidates_at(state, module, &lane.target) {
        match feasibility::gate(state, candidate, lane)? {
            Err(down @ Wait::HostDown { .. }) if state.host_status(candidate.host) != HostStatus::Up => {
                waits.push((provision_views::login_reason(state, candidate.host).unwrap_or(down), candidate.host))
            }
            Err(Wait::NoCpu(_)) if state.is_elastic(module) || !feasibility::has_room_in_sight(state, candidate) => {
                roomless.push(candidate.host)
            }
            // A wait queue's gate tells of its head.
            Err(Wait::NoFit(no_fit)) => {
                waits.push((room_reasons::with_holders(state, needs_node, no_fit), candidate.host))
            }
            Ok(()) if feasibility::lacks_room(state, candidate) => roomless.push(candidate.host),
            gate => waits.push((gate.err().unwrap_or_else(|| open_candidate_reason(state, candidate)), candidate.host)),
        }
    }
    let is_in_service = |host: &HostId| !state.host(*host).drained && state.host_status(*host) != HostStatus::Lost;
    let has_host = waits.iter().any(|(_, host)| is_in_service(host));
    let of_room = room_reasons::room_reasons(state, module, &lane.target, roomless, has_host);
    let of_pool = match provision_views::pool_reason(state, needs_node)? {
        // A wait queue may lack a host itself.
        None if needs_node != module => provision_views::pool_reason(state, module)?,
        of_pool => of_pool,
    };
    let named = waits.into_iter().map(|(wait, host)| (wait, Some(state.host(host).name.clone())));
    let mut reasons: Vec<_> = named.chain(of_room).collect();
    if reasons.is_empty() {
        reasons.extend(no_candidate_reasons(state, module, &lane.target).into_values().map(|(wait, _)| (wait, None)));
    }
    let awaits_job = of_pool.is_some() && nodes::awaited_name(state, needs_node, &lane.target).is_some();
    reasons.extend(of_pool.map(|wait| (wait, None)));
    if !lane.target.is_bound() || awaits_job {
        room_reasons::drop_departed_hosts(&mut reasons);
    }
    Ok(gather(reasons))
}

/// Every gate is open there, so the task waits only for the slot.
fn open_candidate_reason(state: &State, candidate: Candidate) -> Wait {
    match candidate.slot.map(|slot| state.slot(slot).phase) {
        Some(Phase::On) | None => Wait::SlotsBusy,
        Some(_) => Wait::SlotStarting,
    }
}

fn candidates_at(state: &State, module: ModuleId, target: &Target) -> Vec<Candidate> {
    let live = &state.module(module).live;
    let mut candidates: Vec<_> = match target {
        Target::Host(name) => {
            let host = state.host_named(&live.spec.cluster, name).filter(|host| state.runs_on(module, *host));
            let slots =
                host.and_then(|host| live.slots.by_host.get(&host)).into_iter().flatten().chain(&live.slots.groups);
            let new_slot = host.filter(|_| state.is_elastic(module)).map(|host| Candidate { module, host, slot: None });
            slots.filter(|slot| !state.is_spare(**slot)).map(|slot| state.candidate(*slot)).chain(new_slot).collect()
        }
        Target::Slot(index) => live.slots.by_index.get(index).map(|slot| state.candidate(*slot)).into_iter().collect(),
        _ => state.candidates(module).collect(),
    };
    candidates.retain(|candidate| {
        state.suits(*candidate, target) && (candidate.slot.is_some() || !state.has_all_slots(module))
    });
    candidates
}

fn no_candidate_reasons(state: &State, module: ModuleId, target: &Target) -> Reasons {
    let spec = &state.module(module).live.spec;
    let cluster = spec.cluster.clone();
    let patterns = |are_zero: bool, separator: &str| {
        let rules = spec.slots.rules.iter().filter(|rule| (rule.count == 0) == are_zero);
        let patterns: Vec<_> = rules.map(|rule| format!("`{}`", rule.pattern)).collect();
        (!patterns.is_empty()).then(|| patterns.join(separator))
    };
    match target {
        Target::Host(name) if state.host_named(&cluster, name).is_none() => {
            one(Wait::UnknownHost { host: name.clone() })
        }
        Target::Host(name) => one(Wait::NoSlot { target: format!("host {name}") }),
        Target::Slot(index) => one(Wait::NoSlot { target: format!("slot number {index}") }),
        _ if spec.slots.rules.is_empty() => one(Wait::NoHost { cluster }),
        _ => {
            let zero = patterns(true, " and ").map(|patterns| Wait::ZeroSlots { patterns });
            let unmatched = patterns(false, " or ").map(|patterns| Wait::NoMatchingHost { cluster, patterns });
            zero.into_iter().chain(unmatched).flat_map(one).collect()
        }
    }
}

/// Follows the chain from a missing permit to the vtasks that hold it, and from those to the joins they wait at.
fn name_holders(state: &State, app: AppId, waiting: &mut Vec<Waiting>) -> Stored<()> {
    let running = &state.app(app).live.running_vtasks;
    for entry in waiting.iter_mut() {
        if let Wait::NoPermit { semaphore, holders, .. } = &mut entry.reason {
            *holders = running.by_permit.get(semaphore).copied().unwrap_or(0);
        }
    }
    for id in running.moving.iter().take(VTASKS_NAMED) {
        let Some(Vtask { moving: Some(Move { stopping, why, .. }), hosts, .. }) = state.peek_vtask(*id)? else {
            continue;
        };
        let reason = Wait::Moving { vtask: *id, attempts: stopping.len() as u64, why };
        let hosts = hosts.into_values().collect();
        waiting.push(Waiting { app_id: app, module: None, alike: 0, tasks: 0, hosts, reason });
    }
    if let Some((first, tail)) = running.idle.first().zip(state.module_with_role(app, VtaskRole::Tail)) {
        let tail = state.module(tail).live.spec.name.clone();
        let reason =
            Wait::VtasksAwaitTail { vtasks: running.idle.len() as u64, tail, joins: open_joins(state, app, *first)? };
        waiting.push(Waiting { app_id: app, module: None, alike: 0, tasks: 0, hosts: Vec::new(), reason });
    }
    Ok(())
}

/// The engine cannot know what a script counts, so it names the counters that are nearest to zero.
pub(super) fn open_joins(state: &State, app: AppId, vtask: VtaskId) -> Stored<String> {
    let mut counters = state.store().first_semaphores(Owner { app, vtask }, "", JOINS_SEARCHED)?;
    counters.extend(state.store().first_semaphores(Owner::app(app), "", JOINS_SEARCHED)?);
    counters.retain(|(name, value)| *value > 0 && !name.contains("vtask_size:") && !name.starts_with("node_progress:"));
    counters.sort_by_key(|(_, value)| *value);
    let named: Vec<_> = counters.iter().take(JOINS_NAMED).map(|(name, value)| format!("{name} is {value}")).collect();
    Ok(match named.is_empty() {
        true => String::new(),
        false => format!("; a join may need more items than vtask_size admits: semaphore {}", named.join(", ")),
    })
}

fn outbox_reasons(state: &State, app: AppId) -> impl Iterator<Item = Waiting> {
    state.link_views(app).into_iter().filter(|link| link.outbox > 0).map(move |link| Waiting {
        app_id: app,
        module: None,
        tasks: link.outbox,
        alike: 0,
        hosts: Vec::new(),
        reason: Wait::Outbox { cluster: link.cluster, error: link.error },
    })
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
