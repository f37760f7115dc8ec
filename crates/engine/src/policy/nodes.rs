//! How many nodes the waiting work could use, and which of the present ones it still needs.

use super::{node_fit, services};
use crate::feasibility::{self, HostHealth};
use crate::state::{Candidate, Job, Micros, SECOND, Slot, State, Stored, Target, TaskState};
use scalebox_model::*;
use std::collections::{BTreeMap, BTreeSet};

/// A backlog that the present slots will have done in this time gets no node.
const SHORT_BACKLOG: Micros = 5 * SECOND;

/// Jobs join as `n1`, `n2` and so on. A name serves again, so a later job takes over an earlier one's bound tasks.
pub(super) fn job_names(state: &State, cluster: &String) -> impl Iterator<Item = String> {
    let pool = &state.pools()[cluster];
    let is_ours = move |name: &String| pool.names.contains(name) || state.host_named(cluster, name).is_none();
    (1u64..).map(|number| format!("n{number}")).filter(is_ours).take(pool.spec.max_nodes as usize)
}

pub(crate) fn free_names(state: &State, cluster: &String) -> Vec<String> {
    let pool = &state.pools()[cluster];
    let room = (pool.spec.max_nodes as usize).saturating_sub(pool.nodes_held());
    job_names(state, cluster).filter(|name| !pool.jobs.contains_key(name)).take(room).collect()
}

/// The modules that a node could serve, and how many more slots each could use. The largest backlog is first.
pub(crate) fn waiting_for_nodes(state: &State, cluster: &String) -> Stored<Vec<(ModuleId, u64)>> {
    let mut waiting = Vec::new();
    for (id, _) in state.modules().iter().filter(|(_, module)| module.live.spec.cluster == *cluster) {
        let slots = slots_lacking(state, *id)?;
        waiting.extend((slots > 0 && node_fit::node_gate(state, *id).is_ok()).then_some((*id, slots)));
    }
    waiting.sort_by_key(|(_, slots)| std::cmp::Reverse(*slots));
    Ok(waiting)
}

/// Work that only the lack of a host holds back.
pub(crate) fn slots_lacking(state: &State, id: ModuleId) -> Stored<u64> {
    let module = state.module(id);
    let (spec, slots) = (&module.live.spec, &module.live.slots);
    if feasibility::module_gate(state, id).is_err()
        || feasibility::quota_gate(state, id, 1).is_err()
        || state.has_all_slots(id)
        || state.is_nested(module.app)
        // A wait queue runs one task at a time, and its tasks count for its head.
        || state.head_behind_wait_queue(id).is_some() && !slots.running.is_empty()
    {
        return Ok(0);
    }
    if state.is_service(id) {
        return Ok(services::replicas_lacking(state, id) as u64);
    }
    let queues = state.app(module.app).modules.iter().filter(|it| state.head_behind_wait_queue(**it) == Some(id));
    let mut fresh: u64 = queues.map(|queue| state.module(*queue).count(TaskState::Ready)).sum();
    let mut admitted = 0;
    for (lane, count) in state.ready_lanes(id) {
        if !lane.target.is_bound() || awaited_name(state, id, &lane.target).is_some() {
            *(if lane.admitted { &mut admitted } else { &mut fresh }) += count;
        }
    }
    if fresh + admitted == 0 || would_fare_no_better(state, id) {
        return Ok(0);
    }
    if spec.routing.mode == DistMode::Default
        && let Some(name) = state.permit_name(Candidate { module: id, host: HostId::default(), slot: None })
    {
        fresh = fresh.min(state.permits(id, &name)?.max(0) as u64);
    }
    let busy = busy_slots(state, id);
    let fits_present_hosts = state.sizes(id).is_none_or(|sizes| sizes.parked().is_empty());
    let is_short = |mean: Micros| fits_present_hosts && mean.saturating_mul(fresh + admitted) < busy * SHORT_BACKLOG;
    // A mixed module's slots have their tasks from the start.
    let lacking = (fresh + admitted).saturating_sub(if state.is_mixed(id) { 0 } else { slots.starting.len() as u64 });
    // A head stands for its whole vtask.
    let vtask = if state.role(id) == Some(VtaskRole::Head) { module.live.usual_span.allowance } else { 0 };
    Ok(if module.live.mean_run.is_some_and(|mean| is_short(mean.max(vtask))) { 0 } else { lacking })
}

fn is_busy(state: &State, id: SlotId) -> bool {
    let slot = state.slot(id);
    slot.live.has_attempts() || slot.runner.is_some() && state.is_service(slot.module)
}

/// Busy with more than asking `check.sh` again.
pub(super) fn is_at_work(state: &State, id: SlotId) -> bool {
    is_busy(state, id) && state.slot(id).live.gate.is_none()
}

fn busy_slots(state: &State, module: ModuleId) -> u64 {
    state.module(module).live.slots.running.iter().filter(|slot| is_busy(state, **slot)).count() as u64
}

/// Its own hooks hold it back, and would do so on a new node too. A slot that none of the ready tasks could use says
/// nothing about them.
fn would_fare_no_better(state: &State, id: ModuleId) -> bool {
    let is_relevant = |slot: &&SlotId| !state.has_ready(id) || !state.lanes_for(state.candidate(**slot)).is_empty();
    let slots = || state.module(id).live.slots.by_index.values().filter(is_relevant).map(|slot| state.slot(*slot));
    slots().any(|slot| matches!(slot.live.gate, Some(Wait::Check { .. })))
        || slots().any(|slot| slot.error.is_some() && state.host_status(slot.host) == HostStatus::Up)
            && busy_slots(state, id) == 0
}

/// The job name that tasks in this target are bound to, if no agent is at work under it.
pub(crate) fn awaited_name(state: &State, module: ModuleId, target: &Target) -> Option<String> {
    let live = &state.module(module).live;
    let name = match target {
        Target::Host(name) => name,
        Target::Slot(index) => &state.host(state.slot(*live.slots.by_index.get(index)?).host).name,
        _ => return None,
    };
    let is_served = state.host_named(&live.spec.cluster, name).is_some_and(|host| takes_work(state, module, host));
    let cluster = &live.spec.cluster;
    let is_ours = || state.pools()[cluster].jobs.contains_key(name) || job_names(state, cluster).any(|it| it == *name);
    (!is_served && is_ours()).then(|| name.clone())
}

fn takes_work(state: &State, module: ModuleId, host: HostId) -> bool {
    let health = feasibility::host_health(state, host, module);
    (health.can_be_waited_for() || matches!(health, HostHealth::Down(HostStatus::Declared) | HostHealth::Suspected(_)))
        && state.may_host(module, host)
}

/// Whether the job's node, now or once it has joined, can take some of the work that waits.
pub(crate) fn serves_any(state: &State, cluster: &str, job: &Job, waiting: &[(ModuleId, u64)]) -> bool {
    let host = state.host_of_job(cluster, job);
    let serves = |module: ModuleId| {
        let fits = |host| {
            node_fit::next_size(state, module).is_none_or(|size| state.cell().could_ever_fit_on(size.shape(), host))
        };
        has_work_for(state, module, &job.host) && host.is_none_or(|host| takes_work(state, module, host) && fits(host))
    };
    !job.is_leaving && waiting.iter().any(|(module, _)| serves(*module))
}

fn has_work_for(state: &State, module: ModuleId, name: &str) -> bool {
    let may_come = |target: &Target| match target {
        Target::Host(other) if other != name => false,
        _ => !target.is_bound() || awaited_name(state, module, target).as_deref() == Some(name),
    };
    node_fit::slots_under(state, module, name) > 0
        && (!state.has_ready(module) || state.ready_lanes(module).any(|(lane, _)| may_come(&lane.target)))
}

/// Whether tasks run on the host, or it may hold data for tasks that are still to run.
pub(crate) fn is_in_use(state: &State, host: HostId) -> bool {
    let slots = &state.host(host).live.slots;
    // `check.sh` can only ever say yes where it has a slot.
    let is_checking = |slot: &Slot, gate: &Option<Wait>| {
        matches!(gate, Some(Wait::Check { .. }))
            && state.has_ready(slot.module)
            && feasibility::module_gate(state, slot.module).is_ok()
    };
    if slots.iter().any(|id| is_busy(state, *id) || is_checking(state.slot(*id), &state.slot(*id).live.gate)) {
        return true;
    }
    holds_data(state, host)
}

/// Whether the host may hold data for tasks that are still to run.
pub(super) fn holds_data(state: &State, host: HostId) -> bool {
    let apps: BTreeSet<_> = state.host(host).live.slots.iter().map(|slot| state.app_of_slot(*slot)).collect();
    for id in apps.into_iter().filter(|app| state.app(*app).status == AppStatus::Running) {
        let app = state.app(id);
        let head = state.module_with_role(id, VtaskRole::Head);
        let is_node_local = app.live.spec.modules.iter().any(|module| module.routing.mode != DistMode::Default);
        // A host that starts no vtasks gets work only from those that it has.
        let is_open = |head| feasibility::host_health(state, host, head).can_be_waited_for();
        let may_get_work =
            !state.host(host).drained && head.is_none_or(|head| !state.runs_on(head, host) || is_open(head));
        if is_node_local && app.live.open_tasks > 0 && may_get_work && expects_bound_work(state, id, host) {
            return true;
        }
        if app.live.running_vtasks.by_host.contains_key(&host) {
            return true;
        }
    }
    false
}

pub(crate) fn is_closed(state: &State, module: ModuleId, host: HostId) -> bool {
    feasibility::closing_time(state, module, host).is_some_and(|time| time <= state.now())
}

/// Whether the host is too near its end for work that it has done or that waits.
pub(crate) fn is_spent(state: &State, host: HostId, waiting: &[(ModuleId, u64)]) -> bool {
    let own = state.host(host).live.slots.iter().map(|slot| state.slot(*slot).module);
    own.chain(waiting.iter().map(|(id, _)| *id)).any(|id| is_closed(state, id, host))
        || state.host(host).live.lifetime.is_some_and(|lifetime| lifetime.is_replaced)
}

/// What runs or waits for a retry may still send tasks here, and some may be here already.
fn expects_bound_work(state: &State, app: AppId, host: HostId) -> bool {
    let has_task_here = |module: ModuleId| {
        takes_work(state, module, host) && state.lanes_bound_to(Candidate { module, host, slot: None }).next().is_some()
    };
    let is_coming = |id: &ModuleId| state.module(*id).count(TaskState::Delayed) > 0 || has_task_here(*id);
    state.app(app).live.leased_tasks > 0 || state.app(app).modules.iter().any(is_coming)
}

/// How many nodes the waiting work and what these jobs run would fill. Counting both is what keeps a chain of
/// steps on one node.
fn nodes_filled(state: &State, cluster: &str, serving: &[&Job], waiting: &[(ModuleId, u64)]) -> f64 {
    let mut shares = BTreeMap::new();
    let mut share =
        |id: ModuleId| *shares.entry(id).or_insert_with(|| 1.0 / node_fit::slots_per_node(state, id) as f64);
    let mut load = 0.0;
    for &(id, slots) in waiting {
        load += node_fit::nodes_for_sizes(state, id, slots).unwrap_or_else(|| slots as f64 * share(id));
    }
    for host in serving.iter().filter_map(|job| state.host_of_job(cluster, job)) {
        let busy = state.host(host).live.slots.iter().filter(|slot| is_busy(state, **slot));
        let own = busy.map(|slot| state.slot(*slot)).filter(|it| state.module(it.module).live.spec.cluster == cluster);
        let shares = own.map(|slot| match slot.claim.as_ref().filter(|_| state.is_mixed(slot.module)) {
            Some(claim) => 1.0 / node_fit::copies(&claim.resources, &state.host(host).live.capacity).max(1) as f64,
            None => share(slot.module),
        });
        load += shares.sum::<f64>().min(1.0);
    }
    load
}

/// The module that needs one more node most, and a name for that node.
pub(crate) fn next_node(state: &State, cluster: &String, waiting: &[(ModuleId, u64)]) -> Option<(ModuleId, String)> {
    let names = Some(free_names(state, cluster)).filter(|names| !names.is_empty() && !waiting.is_empty())?;
    let (pool, serves) = (&state.pools()[cluster], |job: &Job| serves_any(state, cluster, job, waiting));
    // A job and its successor are one node.
    let serving: Vec<_> =
        pool.jobs.values().filter(|job| serves(job) && !pool.predecessor_of(job).is_some_and(serves)).collect();
    // Sums of fractions are not exact.
    let is_short = nodes_filled(state, cluster, &serving, waiting) > serving.len() as f64 + 1e-6;
    let is_unserved = |id: &ModuleId| !serving.iter().any(|job| serves_any(state, cluster, job, &[(*id, 1)]));
    let named = |id: ModuleId| Some((id, names.iter().find(|name| has_work_for(state, id, name))?.clone()));
    let modules = || waiting.iter().map(|(id, _)| *id);
    modules().filter(is_unserved).chain(modules().filter(|_| is_short)).find_map(named)
}
