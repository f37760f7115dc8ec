//! Whether a node that the batch system has yet to give could run a module, and how many of its slots.

use super::nodes;
use crate::feasibility;
use crate::state::{Lane, Micros, SECOND, Size, State, in_seconds};
use scalebox_model::*;
use scalebox_placement::HOST_LABEL;

/// What agents in jobs have without being told.
const KNOWN_RESOURCES: [&str; 3] = [CPU, MEMORY, GPU];
const KNOWN_LABELS: [&str; 3] = ["arch", "gpu_model", HOST_LABEL];
/// How long a module that did not fit its node asks for no other.
const MISFIT_TIME: Micros = 3_600 * SECOND;
/// The demand of further lanes of a mixed module is counted once these have been served.
const LANES_COUNTED: usize = 1_000;

/// Whether a new node could run the module and, for a head, the stages of its pod. If not, this says why.
pub(crate) fn node_gate(state: &State, id: ModuleId) -> Result<(), String> {
    module_gate(state, id)?;
    feasibility::stages_in_pod(state, id).try_for_each(|stage| {
        module_gate(state, stage).map_err(|why| format!("in later stage {}, {why}", state.module(stage).live.spec.name))
    })
}

/// For a mixed module, one request that a node could meet is enough.
fn module_gate(state: &State, id: ModuleId) -> Result<(), String> {
    match sizes_in_need(state, id).next() {
        Some(_) if next_size(state, id).is_some() => Ok(()),
        Some((_, size)) => size_gate(state, id, size),
        None => size_gate(state, id, state.wanted_size(id)),
    }
}

/// A mixed module's lanes with their sizes. Those that no present host could run come first.
fn sizes_in_need(state: &State, id: ModuleId) -> impl Iterator<Item = (&Lane, &Size)> {
    let lanes = state.sizes(id).into_iter().flat_map(|sizes| {
        sizes.parked().iter().chain(sizes.lanes()).filter_map(|lane| Some((lane, &**sizes.get(&lane.request)?)))
    });
    lanes.take(LANES_COUNTED)
}

/// The size that a mixed module's next node is asked for with.
pub(crate) fn next_size(state: &State, id: ModuleId) -> Option<&Size> {
    sizes_in_need(state, id).map(|(_, size)| size).find(|size| size_gate(state, id, size).is_ok())
}

/// How many nodes a mixed module's waiting tasks would fill, if no more than `most` of them may start.
pub(super) fn nodes_for_sizes(state: &State, id: ModuleId, mut most: u64) -> Option<f64> {
    state.sizes(id)?;
    let mut nodes = 0.0;
    for (lane, size) in sizes_in_need(state, id).filter(|(_, size)| size_gate(state, id, size).is_ok()) {
        let tasks = state.count_in(id, lane).min(most);
        most -= tasks;
        nodes += (tasks * size.members) as f64 / copies_per_node(state, id, size) as f64;
    }
    Some(nodes)
}

fn size_gate(state: &State, id: ModuleId, size: &Size) -> Result<(), String> {
    let module = &state.module(id).live;
    let (cluster, needs, wanted) = (&module.spec.cluster, &module.spec.needs, &size.resources);
    let pool = &state.pools()[cluster];
    let working = working_seconds(pool.spec.time_limit_seconds as f64);
    // A task that needs a job's whole time would find that the start has taken some of it.
    let usable = working - (working / 10.0).min(30.0);
    if let Some(longest) = state.time_limit(id, &size.request).map(in_seconds).filter(|longest| *longest > usable) {
        return Err(format!("task_max_seconds is {longest}, and time_limit leaves a job {usable:.0} s for tasks"));
    }
    if !nodes::job_names(state, cluster).any(|name| slots_under(state, id, &name) > 0) {
        return Err("jobs join as n1, n2 and so on, and the module's slots are for other hosts".into());
    }
    let nodes = size.members.div_ceil(copies_per_node(state, id, size));
    if nodes > pool.spec.max_nodes.into() {
        return Err(format!(
            "a gang of {} needs {nodes} nodes, and max_nodes is {}",
            size.members, pool.spec.max_nodes
        ));
    }
    if sample_host(state, id, size).is_some() {
        return Ok(());
    }
    let system = pool.spec.system;
    if pool.live.misfits.get(&id).is_some_and(|since| state.now() < since + MISFIT_TIME) {
        return Err(format!("the module did not fit the last node that {} gave for it", system.title()));
    }
    let job_labels = [system.job_label(), system.node_label().into()];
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

/// A node, present or past, that a slot of this size fits.
fn sample_host(state: &State, module: ModuleId, size: &Size) -> Option<HostId> {
    let cluster = &state.module(module).live.spec.cluster;
    let mut hosts = state.pools()[cluster].names.iter().filter_map(|name| state.host_named(cluster, name));
    hosts.find(|host| {
        state.may_host(module, *host)
            && (!state.is_mixed(module) || state.cell().could_ever_fit_on(size.shape(), *host))
    })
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
    copies_per_node(state, id, state.wanted_size(id))
}

fn copies_per_node(state: &State, id: ModuleId, size: &Size) -> u64 {
    let (cluster, wanted) = (&state.module(id).live.spec.cluster, &size.resources);
    let by_size = match sample_host(state, id, size) {
        Some(host) => copies(wanted, &state.host(host).live.capacity),
        None => state.pools()[cluster].live.sizes.iter().map(|size| copies(wanted, size)).max().unwrap_or(u64::MAX),
    };
    let by_rules = nodes::job_names(state, cluster).map(|name| slots_under(state, id, &name)).find(|slots| *slots > 0);
    by_size.min(by_rules.unwrap_or(1)).max(1)
}

/// How many requests fit in a node. What is not known of the node limits nothing.
pub(super) fn copies(request: &Resources, node: &Resources) -> u64 {
    request.iter().filter_map(|(name, amount)| node.get(name)?.0.checked_div(amount.0)).min().unwrap_or(u64::MAX)
}

fn amounts(resources: &Resources) -> String {
    resources.iter().map(|(name, amount)| format!("{name}={amount}")).collect::<Vec<_>>().join(" ")
}
