//! Whether a node that the batch system has yet to give could run a module, and how many of its slots.

use super::nodes;
use crate::feasibility;
use crate::state::{Micros, SECOND, State};
use scalebox_model::*;
use scalebox_placement::HOST_LABEL;

/// What agents in jobs have without being told.
const KNOWN_RESOURCES: [&str; 3] = [CPU, MEMORY, GPU];
const KNOWN_LABELS: [&str; 3] = ["arch", "gpu_model", HOST_LABEL];
/// How long a module that did not fit its node asks for no other.
const MISFIT_TIME: Micros = 3_600 * SECOND;

/// Whether a new node could run the module and, for a head, the stages of its pod. If not, this says why.
pub(crate) fn node_gate(state: &State, id: ModuleId) -> Result<(), String> {
    module_gate(state, id)?;
    feasibility::stages_in_pod(state, id).try_for_each(|stage| {
        module_gate(state, stage).map_err(|why| format!("in later stage {}, {why}", state.module(stage).live.spec.name))
    })
}

fn module_gate(state: &State, id: ModuleId) -> Result<(), String> {
    let module = &state.module(id).live;
    let (cluster, needs, wanted) = (&module.spec.cluster, &module.spec.needs, &module.demand.resources);
    let pool = &state.pools()[cluster];
    let working = working_seconds(pool.spec.time_limit_seconds as f64);
    // A task that needs a job's whole time would find that the start has taken some of it.
    let usable = working - (working / 10.0).min(30.0);
    if let Some(longest) = module.spec.launch.task_max_seconds.filter(|longest| *longest > usable) {
        return Err(format!("task_max_seconds is {longest}, and time_limit leaves a job {usable:.0} s for tasks"));
    }
    if !nodes::job_names(state, cluster).any(|name| slots_under(state, id, &name) > 0) {
        return Err("jobs join as n1, n2 and so on, and the module's slots are for other hosts".into());
    }
    if sample_host(state, id).is_some() {
        return Ok(());
    }
    let system = pool.spec.system;
    if pool.live.misfits.get(&id).is_some_and(|since| state.now() < since + MISFIT_TIME) {
        return Err(format!("the module did not fit the last node that {} gave for it", system.title()));
    }
    let job_labels = [system.job_label(), system.node_label()];
    let is_known = |label: &String| KNOWN_LABELS.contains(&label.as_str()) || job_labels.contains(label);
    if let Some(label) = needs.require.keys().chain(&needs.spread).find(|label| !is_known(label)) {
        return Err(format!("no node has the label {label}"));
    }
    if let Some(resource) =
        wanted.keys().find(|name| !KNOWN_RESOURCES.contains(&name.as_str()) && !pool.spec.node.contains_key(*name))
    {
        return Err(format!("no node has the resource {resource}"));
    }
    if !pool.live.sizes.is_empty() && pool.live.sizes.iter().all(|size| copies(wanted, size) == 0) {
        let sizes: Vec<_> = pool.live.sizes.iter().map(amounts).collect();
        return Err(format!("a slot needs {}, and nodes have {}", amounts(wanted), sizes.join(" or ")));
    }
    Ok(())
}

/// A node, present or past, that the module fits.
fn sample_host(state: &State, module: ModuleId) -> Option<HostId> {
    let cluster = &state.module(module).live.spec.cluster;
    let mut hosts = state.pools()[cluster].names.iter().filter_map(|name| state.host_named(cluster, name));
    hosts.find(|host| state.may_host(module, *host))
}

/// The most slots that the module's own rules allow on a host of this name.
pub(super) fn slots_under(state: &State, id: ModuleId, name: &str) -> u64 {
    let module = state.module(id);
    let spec = &module.live.spec;
    if spec.needs.require.get(HOST_LABEL).is_some_and(|names| names.iter().all(|allowed| allowed != name)) {
        return 0;
    }
    let rules = spec.slots.rules.iter().zip(&module.live.patterns.hosts);
    let declared: u64 = rules.filter(|(_, it)| it.matches(name)).map(|(rule, _)| u64::from(rule.count)).sum();
    let later = state.app(module.app).live.spec.slot_group.get(&spec.name).map_or(0, |count| u64::from(*count));
    let per_host = spec.needs.spread.as_ref().map(|_| 1).or(spec.needs.max_per_host);
    let permits = spec.admission.vtask_size.filter(|_| spec.routing.mode == DistMode::HostBound);
    let by_rules = match declared {
        _ if spec.slots.rules.is_empty() => u64::MAX,
        0 => later,
        _ => declared,
    };
    by_rules.min(per_host.map_or(u64::MAX, u64::from)).min(permits.map_or(u64::MAX, |size| size.max(1) as u64))
}

/// How many of the module's slots a node holds. While nothing is known, one node is taken to be enough.
pub(super) fn slots_per_node(state: &State, id: ModuleId) -> u64 {
    let module = &state.module(id).live;
    let (cluster, wanted) = (&module.spec.cluster, &module.demand.resources);
    let by_size = match sample_host(state, id) {
        Some(host) => copies(wanted, &state.host(host).live.capacity),
        None => state.pools()[cluster].live.sizes.iter().map(|size| copies(wanted, size)).max().unwrap_or(u64::MAX),
    };
    let by_rules = nodes::job_names(state, cluster).map(|name| slots_under(state, id, &name)).find(|slots| *slots > 0);
    by_size.min(by_rules.unwrap_or(1)).max(1)
}

/// How many requests fit in a node. What is not known of the node limits nothing.
fn copies(request: &Resources, node: &Resources) -> u64 {
    request.iter().filter_map(|(name, amount)| node.get(name)?.0.checked_div(amount.0)).min().unwrap_or(u64::MAX)
}

fn amounts(resources: &Resources) -> String {
    resources.iter().map(|(name, amount)| format!("{name}={amount}")).collect::<Vec<_>>().join(" ")
}
