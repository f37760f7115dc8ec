//! One batch job: from its submission, through its agent's life, until it has left the queue.

use super::{pools, review};
use crate::ops::fleet::{hosts, slot_faults};
use crate::policy::nodes;
use crate::state::{EndedJob, Fault, Job, JobState, Micros, QueuedJob, SECOND, Seen, State, Stored, seconds};
use scalebox_model::*;
use scalebox_protocol::ToAgent;
use std::collections::BTreeMap;

/// How long a released agent has to end its slots before its job is cancelled.
const LEAVING_TIME: Micros = 15 * SECOND;
const CANCEL_AGAIN: Micros = 30 * SECOND;
/// The agent's clock and the batch system's are this far from the engine's at most.
const CLOCK_SLACK: Micros = 3 * SECOND;
/// A job with no agent gets twice the time after each failure, this often at most: a site's prolog may be slow.
const MOST_DOUBLINGS: u32 = 3;
/// An agent that has been up for this long ends a streak of failures.
pub(super) const SETTLING_TIME: Micros = 30 * SECOND;

/// For the part that is not saved.
fn seen<'a>(state: &'a mut State, cluster: &String, name: &str) -> &'a mut Seen {
    &mut state.pools_mut().unsaved(cluster).jobs.get_mut(name).expect("a job of the pool").seen
}

fn edit_job<'a>(state: &'a mut State, cluster: &String, name: &str) -> &'a mut Job {
    state.pools_mut().edit(cluster).jobs.get_mut(name).expect("a job of the pool")
}

pub(super) fn add_job(state: &mut State, cluster: &String, host: String, module: Option<ModuleId>) {
    let pool = state.pools_mut().edit(cluster);
    pool.names.insert(host.clone());
    pool.jobs.insert(host.clone(), Job { host, module, ..Job::default() });
}

pub(super) fn release_jobs(state: &mut State, cluster: &String, is_chosen: impl Fn(&Job) -> bool) {
    let jobs = state.pools()[cluster].jobs.values().filter(|job| !job.is_leaving && is_chosen(job));
    for name in jobs.map(|job| job.host.clone()).collect::<Vec<_>>() {
        edit_job(state, cluster, &name).is_leaving = true;
    }
}

pub(super) fn on_submitted(state: &mut State, cluster: &String, name: &str, id: String) -> Stored<()> {
    edit_job(state, cluster, name).id = Some(id);
    pools::log(state, cluster, "info", state.pools()[cluster].jobs[name].describe())
}

pub(super) fn review_jobs(state: &mut State, cluster: &String, waiting: &[(ModuleId, u64)]) -> Stored<()> {
    for name in state.pools()[cluster].jobs.keys().cloned().collect::<Vec<_>>() {
        let job = &state.pools()[cluster].jobs[&name];
        let host = state.host_of_job(cluster, job);
        if job.is_leaving {
            release_job(state, cluster, &name, host);
            continue;
        }
        if let Some(host) = host.filter(|_| !job.has_joined) {
            on_job_joined(state, cluster, &name, host)?;
        }
        if is_hung(state, cluster, &name, host) {
            let job = edit_job(state, cluster, &name);
            job.is_leaving = true;
            let what = if host.is_some() { "is lost" } else { "has not joined; can the node reach the server?" };
            let problem = format!("{} is cancelled: it runs, but its agent {what}", job.name());
            pools::fail_pool(state, cluster, problem)?;
        } else if has_idled(state, cluster, &name, host, waiting)? {
            let job = edit_job(state, cluster, &name);
            job.is_leaving = true;
            let text = format!("{} has nothing to do, and is released", job.name());
            pools::log(state, cluster, "info", text)?;
        }
    }
    Ok(())
}

/// The host's name has served other nodes, whose faults are not this one's.
fn on_job_joined(state: &mut State, cluster: &String, name: &str, host: HostId) -> Stored<()> {
    let job = edit_job(state, cluster, name);
    job.has_joined = true;
    let module = job.module.filter(|module| state.modules().contains_key(module));
    state.pools_mut().edit(cluster).problem = None;
    if let Some(module) = module.filter(|module| !state.may_host(*module, host)) {
        let now = state.now();
        state.pools_mut().live(cluster).misfits.insert(module, now);
    }
    match slot_faults::recover_slots(state, None, None, None, Some(&format!("{name}.{cluster}"))) {
        Err(Fault::Store(error)) => Err(error),
        _ => Ok(()),
    }
}

fn is_hung(state: &mut State, cluster: &String, name: &str, host: Option<HostId>) -> bool {
    let doublings = state.pools()[cluster].live.failures.min(MOST_DOUBLINGS);
    let (now, patience) = (state.now(), (2 * review::joining_time(state)) << doublings);
    let has_agent = host.is_some_and(|host| state.host_status(host) != HostStatus::Lost);
    let is_running = state.pools()[cluster].jobs[name].is_running();
    let seen = seen(state, cluster, name);
    if has_agent || !is_running {
        seen.silent_since = None;
        if has_agent && *seen.up_since.get_or_insert(now) + SETTLING_TIME < now {
            state.pools_mut().live(cluster).failures = 0;
        }
        return false;
    }
    let since = *seen.silent_since.get_or_insert(now);
    if since == now {
        state.pools_mut().live(cluster).changed = now;
    }
    since + if host.is_some() { LEAVING_TIME } else { patience } <= now
}

/// A node that is of no use to the work that waits makes room for another at once.
fn has_idled(
    state: &mut State,
    cluster: &String,
    name: &str,
    host: Option<HostId>,
    waiting: &[(ModuleId, u64)],
) -> Stored<bool> {
    let (pool, now) = (&state.pools()[cluster], state.now());
    let job = &pool.jobs[name];
    // A job whose agent has gone is not idle, but ending or hung.
    let is_needed = job.module.is_none()
        || host.is_some_and(|host| state.host_status(host) != HostStatus::Up)
        || nodes::serves_any(state, cluster, job, waiting)
        || host.is_some_and(|host| nodes::is_in_use(state, host));
    let is_in_the_way = !waiting.is_empty() && pool.jobs.len() >= pool.spec.max_nodes as usize;
    let patience = if is_in_the_way { SECOND } else { seconds(pool.spec.idle_seconds) };
    let seen = seen(state, cluster, name);
    seen.idle_since = (!is_needed).then(|| seen.idle_since.unwrap_or(now));
    Ok(seen.idle_since.is_some_and(|since| since + patience <= now))
}

/// An agent that is up ends by itself, so that its slots get their teardown. Its job ends with it.
fn release_job(state: &mut State, cluster: &String, name: &str, host: Option<HostId>) {
    let (pool, now) = (&state.pools()[cluster], state.now());
    let Some(id) = pool.jobs[name].id.clone() else {
        if !pool.live.is_submitting(name) {
            state.pools_mut().edit(cluster).jobs.remove(name);
        }
        return;
    };
    if let Some(host) = host.filter(|host| state.host_status(*host) == HostStatus::Up) {
        let since = *seen(state, cluster, name).told_to_leave.get_or_insert(now);
        if since == now {
            state.tell(host, ToAgent::Shutdown);
        }
        if now < since + LEAVING_TIME {
            return;
        }
    }
    let seen = seen(state, cluster, name);
    if seen.cancelled.is_none_or(|last| last + CANCEL_AGAIN <= now) {
        seen.cancelled = Some(now);
        state.pools_mut().live(cluster).unwanted.insert(id);
    }
}

pub(super) fn on_listed(
    state: &mut State,
    cluster: &String,
    mut listed: BTreeMap<String, QueuedJob>,
    gone: &BTreeMap<String, EndedJob>,
) -> Stored<()> {
    let jobs = state.pools()[cluster].jobs.values();
    for (name, id) in jobs.filter_map(|job| Some((job.host.clone(), job.id.clone()?))).collect::<Vec<_>>() {
        if let Some(queued) = listed.remove(&id) {
            on_job_listed(state, cluster, &name, queued)?;
        } else if let Some(ended) = gone.get(&id) {
            on_job_gone(state, cluster, &name, ended)?;
        }
    }
    for (id, _) in listed.into_iter().filter(|(_, queued)| queued.state != JobState::Ending) {
        let text = format!("job {id} was not on record, and is cancelled");
        pools::log(state, cluster, "warn", text)?;
        state.pools_mut().live(cluster).unwanted.insert(id);
    }
    Ok(())
}

fn on_job_listed(state: &mut State, cluster: &String, name: &str, queued: QueuedJob) -> Stored<()> {
    // The batch system may have granted less time than was asked for, or an operator may have cut it.
    let host = state.host_of_job(cluster, &state.pools()[cluster].jobs[name]);
    if let Some((host, left)) = host.zip(queued.seconds_left) {
        state.shorten_lifetime(host, state.now() + seconds(left as f64));
    }
    let earlier = seen(state, cluster, name).listed.replace(queued.clone());
    if queued.state == JobState::Stuck && earlier.is_none_or(|earlier| earlier.description != queued.description) {
        let job = state.pools()[cluster].jobs[name].describe();
        pools::report_problem(state, cluster, format!("{job}, and will not start by itself"))?;
    }
    Ok(())
}

fn on_job_gone(state: &mut State, cluster: &String, name: &str, ended: &EndedJob) -> Stored<()> {
    let EndedJob { state: last_state, log_tail } = ended;
    let job = state.pools_mut().edit(cluster).jobs.remove(name).expect("a job of the pool");
    let host = state.host_of_job(cluster, &job);
    if let Some(host) = host {
        state.edit_host(host).drained = false;
        match state.host_status(host) {
            HostStatus::Up => state.tell(host, ToAgent::Shutdown),
            HostStatus::Away => hosts::lose_host(state, host, "its job has ended")?,
            _ => {}
        }
    }
    let mut slots = host.iter().flat_map(|host| &state.host(*host).live.slots);
    if let Some(error) = slots.find_map(|slot| state.slot(*slot).error.clone()) {
        return pools::fail_pool(state, cluster, format!("{} has ended with a slot in ERROR: {error}", job.name()));
    }
    let lifetime = host.and_then(|host| state.host(host).live.lifetime);
    let is_on_time = lifetime.is_some_and(|lifetime| lifetime.end <= state.now() + CLOCK_SLACK);
    if is_on_time {
        state.pools_mut().live(cluster).failures = 0;
    }
    if is_on_time || job.is_leaving && (host.is_some() || log_tail.is_empty()) {
        return pools::log(state, cluster, "info", format!("{} has ended", job.name()));
    }
    let when = if host.is_some() { "before its time" } else { "before its agent joined" };
    let how = last_state.as_ref().map(|name| format!(", as {name}")).unwrap_or_default();
    let problem = with_log_tail(format!("{} has left the queue {when}{how}", job.name()), log_tail);
    if job.is_leaving {
        pools::report_problem(state, cluster, problem)
    } else {
        pools::fail_pool(state, cluster, problem)
    }
}

/// `text`, with what a program said last, if anything.
pub(super) fn with_log_tail(text: String, words: &str) -> String {
    if words.is_empty() { text } else { format!("{text}: {words}") }
}

pub(super) use with_log_tail as with_last_words;
