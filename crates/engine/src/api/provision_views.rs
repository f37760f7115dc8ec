//! What SSH and the batch system are doing for a cluster.

use crate::feasibility;
use crate::policy::{node_fit, nodes};
use crate::state::{Job, KeptAgent, Micros, SECOND, State, Stored, in_seconds};
use scalebox_model::*;
use scalebox_protocol::{AllocatedTime, ExcludedNodeView, JobView, KeptAgentView};

const EXCLUSIONS_NAMED: usize = 4;

/// What the batch system is doing for the module's waiting work.
pub(super) fn pool_reason(state: &State, id: ModuleId) -> Stored<Option<Wait>> {
    let cluster = &state.module(id).live.spec.cluster;
    if !state.has_backend(cluster) || nodes::slots_lacking(state, id)? == 0 {
        return Ok(None);
    }
    let pool = &state.pools()[cluster];
    let system = pool.spec.system;
    let no_node = |why| Wait::NoNode { system, cluster: cluster.clone(), why };
    if let Err(why) = feasibility::check_listening(state)
        .map_err(|refusal| refusal.message)
        .and_then(|()| node_fit::node_gate(state, id))
    {
        return Ok(Some(no_node(format!("no node is asked for: {why}"))));
    }
    let queued: Vec<_> = pool.jobs.values().filter(|job| job.is_awaited()).map(Job::describe).collect();
    let mut progress = match pool.live.paused_until.saturating_sub(state.now()) {
        _ if !queued.is_empty() => queued.join(", "),
        _ if nodes::free_names(state, cluster).is_empty() => {
            format!("it has all of its max_nodes, {}", pool.spec.max_nodes)
        }
        0 => "a node is asked for once the present ones are too few".into(),
        pause => format!("a node is asked for again in {} s", pause.div_ceil(SECOND)),
    };
    for node in excluded_node_views(state, cluster).iter().take(EXCLUSIONS_NAMED) {
        progress += &format!("; node {} is excluded for another {} s", node.node, node.seconds_left);
    }
    // After one failure the next job is expected to do better.
    let is_hopeful = pool.live.failures == 1 && pool.live.outage.0 == 0 && !pool.jobs.values().any(Job::is_stuck);
    let coming = |state| Wait::NodeComing { system, cluster: cluster.clone(), state };
    Ok(Some(match &pool.problem {
        Some(problem) if is_hopeful => coming(format!("{problem}; {progress}")),
        Some(problem) => no_node(format!("{problem}; {progress}")),
        None => coming(progress),
    }))
}

/// The first to be tried again comes first.
pub(super) fn excluded_node_views(state: &State, cluster: &str) -> Vec<ExcludedNodeView> {
    let excluded = state.pools().get(cluster).into_iter().flat_map(|pool| pool.excluded_at(state.now()));
    let mut views = Vec::from_iter(excluded.map(|(node, exclusion)| ExcludedNodeView {
        node: node.clone(),
        seconds_left: (exclusion.until - state.now()).div_ceil(SECOND),
        reason: exclusion.reason.clone(),
    }));
    views.sort_by_key(|view| view.seconds_left);
    views
}

pub(super) fn job_views(state: &State, cluster: &str) -> Vec<JobView> {
    let view = |job: &Job| JobView {
        id: job.id.clone(),
        host: job.host.clone(),
        node: job.node.clone(),
        state: job.state(),
        takes_over_from: job.predecessor.as_ref().map(|it| it.id.clone()),
        by_hand: job.module.is_none(),
        seconds_left: state.host_of_job(cluster, job).and_then(|host| state.seconds_left(host)),
    };
    state.pools().get(cluster).into_iter().flat_map(|pool| pool.jobs.values()).map(view).collect()
}

/// None if the app has had no time in batch jobs. What still runs counts as useful.
pub(super) fn allocated_time(state: &State, id: AppId) -> Option<AllocatedTime> {
    let modules = &state.app(id).modules;
    let (mut allocated, mut worked, mut redone) = (0, 0, 0);
    for time in modules.iter().map(|module| state.module(*module).node_time) {
        (allocated, worked, redone) = (allocated + time.allocated, worked + time.worked, redone + time.redone);
    }
    let jobs = state.pools().values().flat_map(|pool| pool.jobs.values());
    for job in jobs.filter(|job| job.payer().is_some_and(|payer| modules.contains(&payer))) {
        allocated += job.charged_until.map_or(0, |since| state.now().saturating_sub(since)) as i64;
    }
    let slots = modules.iter().flat_map(|module| &state.module(*module).live.slots.running);
    worked += slots.filter_map(|slot| state.node_time_of(*slot, time_at_work(state, *slot)?)).sum::<Micros>();
    // Slots that overcommit a node may add up to more than all of it.
    let allocated = worked.max(allocated.max(0) as Micros);
    (allocated > 0).then(|| AllocatedTime {
        node_seconds: in_seconds(allocated),
        useful_seconds: in_seconds(worked.saturating_sub(redone)),
        redone_seconds: in_seconds(redone),
        idle_seconds: in_seconds(allocated - worked),
    })
}

fn time_at_work(state: &State, id: SlotId) -> Option<Micros> {
    state.replica_age(id).or_else(|| {
        let lease = state.task_of(*state.slot(id).live.queue.front()?)?.extra.lease.as_ref()?;
        Some(state.wall().0.saturating_sub(lease.dispatched.0).max(0) as Micros)
    })
}

pub(super) fn pool_problem(state: &State, cluster: &str) -> Option<String> {
    state.pools().get(cluster)?.problem.clone()
}

/// Why a host that should be up is not.
pub(super) fn login_reason(state: &State, host: HostId) -> Option<Wait> {
    let host = state.host(host);
    let kept = state.kept_agents().get(&(host.cluster.clone(), host.name.clone())).filter(|kept| !kept.is_ending)?;
    Some(Wait::AgentStarting { host: host.name.clone(), problem: login_problem(state, kept) })
}

fn login_problem(state: &State, kept: &KeptAgent) -> Option<String> {
    let refusal = feasibility::check_listening(state).err().filter(|_| !kept.is_ending);
    refusal.map(|refusal| refusal.message).or(kept.problem.clone())
}

pub(super) fn kept_agent_views(state: &State, cluster: &str) -> Vec<KeptAgentView> {
    let kept = state.kept_agents().iter().filter(|(key, _)| key.0 == cluster);
    kept.map(|(key, kept)| KeptAgentView {
        host: key.1.clone(),
        up: state.host_that_is_up(key).is_some(),
        ending: kept.is_ending,
        problem: login_problem(state, kept),
    })
    .collect()
}
