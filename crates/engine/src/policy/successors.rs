//! When a job's successor is queued, so that work goes on with no wait in the queue between the two.

use super::{node_fit, nodes};
use crate::feasibility;
use crate::state::{Job, Micros, Predecessor, SECOND, State};
use scalebox_model::*;
use std::collections::BTreeSet;

/// A successor is queued this much earlier than the queue waits call for, and a quarter of them on top.
const LEAD_MARGIN: Micros = 5 * SECOND;

/// The successor that should be queued now, if one should.
pub(crate) fn next_successor(state: &State, cluster: &String) -> Option<Job> {
    let pool = &state.pools()[cluster];
    if pool.nodes_held() > pool.spec.max_nodes as usize {
        return None;
    }
    let succeeded: BTreeSet<_> = pool.jobs.values().filter_map(|job| Some(&job.predecessor.as_ref()?.id)).collect();
    let may_have_one = |job: &&Job| {
        let has_one = job.id.as_ref().is_some_and(|id| succeeded.contains(id));
        job.has_joined && !job.is_leaving && job.after().is_none() && !job.seen.successor_refused && !has_one
    };
    let mut successors = pool.jobs.values().filter(may_have_one).filter_map(|job| successor_of(state, cluster, job));
    successors.find(|job| job.after().is_none() || pool.spec.has_dependencies())
}

fn successor_of(state: &State, cluster: &String, job: &Job) -> Option<Job> {
    let (pool, host) = (&state.pools()[cluster], state.host_of_job(cluster, job)?);
    let lifetime = state.host(host).live.lifetime?;
    let module = work_to_hand_over(state, cluster, host)?;
    let (wait, closes) = (pool.longest_queue_wait(), feasibility::closing_time(state, module, host)?);
    if state.now() + wait + wait / 4 + LEAD_MARGIN < closes || node_fit::node_gate(state, module).is_err() {
        return None;
    }
    let successor = |host: String, may_overlap| {
        let predecessor = Some(Predecessor { id: job.id.clone()?, may_overlap });
        Some(Job { host, module: Some(module), predecessor, ..Job::default() })
    };
    if !state.is_service(module) {
        return successor(job.host.clone(), false);
    }
    // A replica is replaced with no gap only if both jobs run for a moment. One long wait in the queue must not make
    // each job give way as soon as it has started.
    if state.now() + lifetime.length * 3 / 4 < lifetime.end {
        return None;
    }
    let mut names = nodes::free_names(state, cluster).into_iter();
    let frees_a_name = |job: &Job| job.predecessor.as_ref().is_some_and(|it| it.may_overlap);
    match names.find(|name| node_fit::slots_under(state, module, name) > 0) {
        Some(name) => successor(name, true),
        None if state.now() < closes && pool.jobs.values().any(frees_a_name) => None,
        None => successor(job.host.clone(), false),
    }
}

/// A module that is at work on the host and may go on after it. A service comes first.
fn work_to_hand_over(state: &State, cluster: &str, host: HostId) -> Option<ModuleId> {
    let busy = state.host(host).live.slots.iter().filter(|slot| nodes::is_at_work(state, **slot));
    let modules = busy.map(|slot| state.slot(*slot).module);
    let goes_on = |id: &ModuleId| state.module(*id).live.spec.cluster == cluster && has_work_left(state, *id);
    modules.filter(goes_on).min_by_key(|id| (!state.is_service(*id), feasibility::closing_time(state, *id, host)))
}

/// A task that runs counts too: it may emit more, or be cut short.
fn has_work_left(state: &State, id: ModuleId) -> bool {
    feasibility::module_gate(state, id).is_ok()
        && (state.is_service(id) || state.app(state.module(id).app).live.open_tasks > 0)
}

/// Whether the job is a successor that has yet to start, and work remains that it was queued for.
pub(crate) fn is_expected(state: &State, cluster: &String, job: &Job) -> bool {
    let predecessor = state.pools()[cluster].predecessor_of(job).filter(|it| !it.is_leaving && !job.has_joined);
    predecessor.and_then(|it| state.host_of_job(cluster, it)).is_some_and(|host| {
        let is_open = |id| state.modules().contains_key(&id) && !nodes::is_closed(state, id, host);
        job.module.is_some_and(|id| is_open(id) && has_work_left(state, id))
            || work_to_hand_over(state, cluster, host).is_some()
    })
}
