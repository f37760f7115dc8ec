//! What SSH and the batch system are doing for a cluster.

use crate::feasibility;
use crate::policy::{node_fit, nodes};
use crate::state::{Job, KeptAgent, SECOND, State, Stored};
use scalebox_model::*;
use scalebox_protocol::{JobView, KeptAgentView};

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
    let progress = match pool.live.paused_until.saturating_sub(state.now()) {
        _ if !queued.is_empty() => queued.join(", "),
        _ if nodes::free_names(state, cluster).is_empty() => {
            format!("it has all of its max_nodes, {}", pool.spec.max_nodes)
        }
        0 => "a node is asked for once the present ones are too few".into(),
        pause => format!("a node is asked for again in {} s", pause.div_ceil(SECOND)),
    };
    Ok(Some(match &pool.problem {
        Some(problem) => no_node(format!("{problem}; {progress}")),
        None => Wait::NodeComing { system, cluster: cluster.clone(), state: progress },
    }))
}

pub(super) fn job_views(state: &State, cluster: &str) -> Vec<JobView> {
    let view = |job: &Job| JobView {
        id: job.id.clone(),
        host: job.host.clone(),
        state: job.state(),
        by_hand: job.module.is_none(),
        seconds_left: state.host_of_job(cluster, job).and_then(|host| state.seconds_left(host)),
    };
    state.pools().get(cluster).into_iter().flat_map(|pool| pool.jobs.values()).map(view).collect()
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
