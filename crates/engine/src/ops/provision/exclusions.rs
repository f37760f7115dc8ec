//! Giving sick nodes back, and keeping the pool's other jobs from them.

use super::jobs::{edit_job, seen};
use super::pools;
use crate::policy::sick_nodes::{self, LONGEST_EXCLUSION, Sickness};
use crate::state::{Exclusion, Job, SECOND, State, Stored};
use scalebox_model::*;
use std::collections::BTreeSet;

pub(super) fn excluded_nodes(state: &State, cluster: &String) -> BTreeSet<String> {
    state.pools()[cluster].excluded_at(state.now()).map(|(node, _)| node.clone()).collect()
}

/// Gives the job's node back once it has been sick for long enough. Says whether it is sick.
pub(super) fn review_health(state: &mut State, cluster: &String, key: &str, host: HostId) -> Stored<bool> {
    let (sickness, now) = (sick_nodes::sickness(state, host), state.now());
    let seen = seen(state, cluster, key);
    let since = seen.sick_since.take().unwrap_or(now);
    let Some(sickness) = sickness else { return Ok(false) };
    seen.sick_since = Some(since);
    if since + sickness.patience <= now {
        give_back(state, cluster, key, sickness)?;
    }
    Ok(true)
}

fn give_back(state: &mut State, cluster: &String, key: &str, sickness: Sickness) -> Stored<()> {
    let (Sickness { reason, is_proven, .. }, now) = (sickness, state.now());
    let can_exclude = !state.pools()[cluster].spec.system.runs_commands();
    let job = edit_job(state, cluster, key);
    job.is_leaving = true;
    let (mut text, node) = (format!("{} is given back", job.name()), job.node.clone());
    if let Some(node) = node.filter(|_| can_exclude) {
        let exclusions = &mut state.pools_mut().edit(cluster).exclusions;
        exclusions.retain(|_, exclusion| now < exclusion.until + LONGEST_EXCLUSION);
        let times = exclusions.get(&node).map_or(0, |exclusion| exclusion.times);
        let time = sick_nodes::exclusion_time(state, cluster, times, is_proven);
        text += &format!(", and its node {node} is excluded for {} s", time / SECOND);
        let exclusion = Exclusion { until: now + time, times: times + 1, reason: reason.clone() };
        state.pools_mut().edit(cluster).exclusions.insert(node, exclusion);
    }
    state.touch_every_app();
    // If the app is at fault, every node will fare alike. The pause keeps it from using up one after another, or
    // from getting the same node again at once.
    let text = format!("{text}: {reason}");
    if is_proven && can_exclude {
        pools::log(state, cluster, "warn", text)
    } else {
        pools::fail_pool(state, cluster, text)
    }
}

/// A node that has worked for a whole job starts afresh.
pub(super) fn forgive_node(state: &mut State, cluster: &String, job: &Job) {
    let (now, exclusions) = (state.now(), &mut state.pools_mut().edit(cluster).exclusions);
    exclusions.retain(|node, exclusion| job.node.as_ref() != Some(node) || now < exclusion.until);
}

/// A pending job that was given other exclusions than those that hold now: its key, its id, and the present ones.
pub(super) fn outdated_job(state: &State, cluster: &String) -> Option<(String, String, BTreeSet<String>)> {
    let nodes = excluded_nodes(state, cluster);
    let mut jobs = state.pools()[cluster].jobs.values();
    let job = jobs.find(|job| job.is_pending() && job.excluded != nodes && !job.seen.exclusion_refused)?;
    Some((job.key(), job.id.clone()?, nodes))
}

/// Whether the job's node is excluded, and a pending job would still get it if it were given back now.
pub(super) fn would_be_taken_again(state: &State, cluster: &String, job: &Job) -> bool {
    let pool = &state.pools()[cluster];
    let is_excluded = |node: &&String| pool.exclusions.get(*node).is_some_and(|it| it.until > state.now());
    job.node.as_ref().filter(is_excluded).is_some_and(|node| {
        let is_queued = |other: &&Job| other.is_pending() || pool.live.is_submitting(&other.key());
        pool.jobs.values().filter(is_queued).any(|other| !other.excluded.contains(node))
    })
}

/// A refusal may only mean that the job has started or that the batch system is down, so the next listing decides.
pub(super) fn on_excluded(state: &mut State, cluster: &String, key: &str, nodes: Option<BTreeSet<String>>) {
    match nodes {
        Some(nodes) => edit_job(state, cluster, key).excluded = nodes,
        None => {
            seen(state, cluster, key).exclusion_refused = true;
            state.pools_mut().live(cluster).listed = None;
        }
    }
}

/// Call it when the job has been listed.
pub(super) fn replace_unchangeable_job(state: &mut State, cluster: &String, key: &str) -> Stored<()> {
    let job = &state.pools()[cluster].jobs[key];
    if !job.seen.exclusion_refused || !job.is_pending() {
        return Ok(());
    }
    let text = format!("{} is cancelled, since the nodes that it excludes cannot be changed", job.name());
    edit_job(state, cluster, key).is_leaving = true;
    pools::log(state, cluster, "warn", text)
}
