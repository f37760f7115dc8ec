//! One batch job: from its submission, through its agent's life, until it has left the queue.

use super::{charges, exclusions, pools, review, unlisted};
use crate::ops::fleet::{hosts, slot_faults};
use crate::policy::{nodes, successors};
use crate::state::{
    EndedJob, Fault, Job, JobReceipt, JobState, Micros, QueuedJob, SECOND, Seen, State, Stored, seconds,
};
use scalebox_model::*;
use scalebox_protocol::ToAgent;
use std::collections::BTreeMap;

/// How long a released agent has to end its slots before its job is cancelled.
pub(super) const LEAVING_TIME: Micros = 15 * SECOND;
const CANCEL_AGAIN: Micros = 30 * SECOND;
/// The agent's clock and the batch system's are this far from the engine's at most.
pub(super) const CLOCK_SLACK: Micros = 3 * SECOND;
/// A job with no agent gets twice the time after each failure, this often at most: a site's prolog may be slow.
const MOST_DOUBLINGS: u32 = 3;
/// An agent that has been up for this long ends a streak of failures.
pub(super) const SETTLING_TIME: Micros = 30 * SECOND;
/// How many of the latest waits in the queue are remembered.
const QUEUE_WAITS_KEPT: usize = 8;
/// A successor that joins this soon after its predecessor's end has not waited for a node.
const PROMPT_START: Micros = 5 * SECOND;

/// For the part that is not saved.
pub(super) fn seen<'a>(state: &'a mut State, cluster: &String, name: &str) -> &'a mut Seen {
    &mut state.pools_mut().unsaved(cluster).jobs.get_mut(name).expect("a job of the pool").seen
}

pub(super) fn edit_job<'a>(state: &'a mut State, cluster: &String, name: &str) -> &'a mut Job {
    state.pools_mut().edit(cluster).jobs.get_mut(name).expect("a job of the pool")
}

pub(super) fn add_job(state: &mut State, cluster: &String, job: Job) {
    let pool = state.pools_mut().edit(cluster);
    pool.names.insert(job.host.clone());
    pool.jobs.insert(job.key(), job);
}

pub(super) fn release_jobs(state: &mut State, cluster: &String, is_chosen: impl Fn(&Job) -> bool) {
    let jobs = state.pools()[cluster].jobs.values().filter(|job| !job.is_leaving && is_chosen(job));
    for name in jobs.map(Job::key).collect::<Vec<_>>() {
        edit_job(state, cluster, &name).is_leaving = true;
    }
}

pub(super) fn on_submitted(
    state: &mut State,
    cluster: &String,
    name: &str,
    id: String,
    receipt: JobReceipt,
) -> Stored<()> {
    let now = state.now();
    let job = edit_job(state, cluster, name);
    (job.id, job.receipt, job.submitted) = (Some(id), receipt, Some(now));
    let role = job.predecessor.as_ref().map(|it| format!(", to take over from job {}", it.id)).unwrap_or_default();
    let text = format!("{}{role}", job.describe());
    pools::log(state, cluster, "info", text)
}

pub(super) fn review_jobs(state: &mut State, cluster: &String, waiting: &[(ModuleId, u64)]) -> Stored<()> {
    let names: Vec<_> = state.pools()[cluster].jobs.keys().cloned().collect();
    for name in &names {
        charges::review_account(state, cluster, name);
        if !state.pools()[cluster].jobs[name].is_leaving {
            review_job(state, cluster, name, waiting)?;
        }
    }
    for name in &names {
        if state.pools()[cluster].jobs[name].is_leaving {
            release_job(state, cluster, name);
        }
    }
    Ok(())
}

fn review_job(state: &mut State, cluster: &String, name: &str, waiting: &[(ModuleId, u64)]) -> Stored<()> {
    let job = &state.pools()[cluster].jobs[name];
    let host = state.host_of_job(cluster, job);
    if let Some(host) = host {
        if !job.has_joined {
            on_job_joined(state, cluster, name, host)?;
        }
        retire_predecessor(state, cluster, name, host);
        if exclusions::review_health(state, cluster, name, host)? {
            return Ok(());
        }
    }
    if is_hung(state, cluster, name, host) {
        let job = edit_job(state, cluster, name);
        job.is_leaving = true;
        let what = if job.has_joined { "is lost" } else { "has not joined; can the node reach the server?" };
        let problem = format!("{} is cancelled: it runs, but its agent {what}", job.name());
        pools::fail_pool(state, cluster, problem)?;
    } else if let Some(why) = why_unneeded(state, cluster, name, host, waiting) {
        let job = edit_job(state, cluster, name);
        job.is_leaving = true;
        let text = format!("{} {why}, and is released", job.name());
        pools::log(state, cluster, "info", text)?;
    }
    Ok(())
}

/// A successor that runs beside its predecessor takes over at once, so that the two overlap as little as they can.
fn retire_predecessor(state: &mut State, cluster: &String, name: &str, host: HostId) {
    let pool = &state.pools()[cluster];
    let predecessor = pool.predecessor_of(&pool.jobs[name]).and_then(|job| state.host_of_job(cluster, job));
    if let Some(predecessor) = predecessor.filter(|_| state.host_status(host) == HostStatus::Up) {
        state.mark_replaced(predecessor);
    }
}

/// The host's name has served other nodes, whose faults are not this one's.
fn on_job_joined(state: &mut State, cluster: &String, name: &str, host: HostId) -> Stored<()> {
    let node = state.host(host).labels.get(state.pools()[cluster].spec.system.node_label()).cloned();
    let ends = state.host(host).live.lifetime.map(|lifetime| lifetime.end);
    let job = edit_job(state, cluster, name);
    (job.has_joined, job.node, job.ends) = (true, node, ends);
    let (module, request, follows) = (job.module, job.request.clone(), job.after().is_some());
    let module = module.filter(|module| state.modules().contains_key(module));
    note_queue_wait(state, cluster, name);
    state.pools_mut().edit(cluster).problem = None;
    if follows {
        // Its predecessor has ended, which no listing has shown yet.
        state.pools_mut().live(cluster).listed = None;
        state.edit_host(host).drained = false;
    }
    module.into_iter().for_each(|module| crate::ops::fleet::learning::review_claim(state, module));
    let fits = |module: ModuleId| {
        let size = state.sizes(module).and_then(|sizes| sizes.get(&request));
        state.may_host(module, host) && size.is_none_or(|size| state.cell().could_ever_fit_on(size.shape(), host))
    };
    if let Some(module) = module.filter(|module| !fits(*module)) {
        let now = state.now();
        state.pools_mut().live(cluster).misfits.insert(module, now);
    }
    match slot_faults::recover_slots(state, None, None, None, Some(&format!("{}.{cluster}", state.host(host).name))) {
        Err(Fault::Store(error)) => Err(error),
        _ => Ok(()),
    }
}

/// A successor that starts as soon as it may has waited for its predecessor, which says nothing of the queue.
fn note_queue_wait(state: &mut State, cluster: &String, name: &str) {
    let (now, pool) = (state.now(), state.pools_mut().edit(cluster));
    let job = &pool.jobs[name];
    let was_prompt = job.after().is_some() || job.unblocked.is_some_and(|time| now < time + PROMPT_START);
    if let Some(submitted) = job.submitted.filter(|_| !was_prompt) {
        pool.queue_waits.push_front(now.saturating_sub(submitted));
        pool.queue_waits.truncate(QUEUE_WAITS_KEPT);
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

/// Why the job should be released now, if it should. A node that is of no use to the work that waits makes room for
/// another at once.
fn why_unneeded(
    state: &mut State,
    cluster: &String,
    name: &str,
    host: Option<HostId>,
    waiting: &[(ModuleId, u64)],
) -> Option<&'static str> {
    let (pool, now) = (&state.pools()[cluster], state.now());
    let job = &pool.jobs[name];
    // A job whose agent has gone is not idle, but ending or hung.
    let is_needed = job.module.is_none()
        || host.is_some_and(|host| state.host_status(host) != HostStatus::Up)
        || host.is_none() && job.has_joined
        || nodes::serves_any(state, cluster, job, waiting)
        || successors::is_expected(state, cluster, job)
        || host.is_some_and(|host| nodes::is_in_use(state, host));
    let is_in_the_way = || !waiting.is_empty() && pool.nodes_held() >= pool.spec.max_nodes as usize;
    let is_spent = !is_needed && host.is_some_and(|host| nodes::is_spent(state, host, waiting));
    let (patience, why) = match host {
        _ if is_spent => (0, "has too little time left for more work"),
        None if job.predecessor.is_some() => (0, "is not needed after all"),
        _ if !is_needed && is_in_the_way() => (SECOND, "has nothing to do"),
        _ => (seconds(pool.spec.idle_seconds), "has nothing to do"),
    };
    let seen = seen(state, cluster, name);
    seen.is_spent = is_spent;
    seen.idle_since = (!is_needed).then(|| seen.idle_since.unwrap_or(now));
    match seen.idle_since.map(|since| since + patience) {
        Some(due) if due <= now => return Some(why),
        Some(due) => review::review_at(state, due),
        None => {}
    }
    None
}

/// An agent that is up ends by itself, so that its slots get their teardown. Its job ends with it.
fn release_job(state: &mut State, cluster: &String, name: &str) {
    let (pool, now) = (&state.pools()[cluster], state.now());
    let host = state.host_of_job(cluster, &pool.jobs[name]);
    if exclusions::would_be_taken_again(state, cluster, &pool.jobs[name])
        || unlisted::is_clearing_up(&pool.jobs[name], now)
    {
        return;
    }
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
            state.pools_mut().live(cluster).changed = now;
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
    for (name, id) in jobs.filter_map(|job| Some((job.key(), job.id.clone()?))).collect::<Vec<_>>() {
        if let Some(queued) = listed.remove(&id) {
            on_job_listed(state, cluster, &name, queued)?;
        } else if let Some(ended) = gone.get(&id) {
            on_job_gone(state, cluster, &name, ended)?;
        }
    }
    promote_successors(state, cluster, gone);
    for (id, _) in listed.into_iter().filter(|(_, queued)| queued.state != JobState::Ending) {
        let text = format!("job {id} was not on record, and is cancelled");
        pools::log(state, cluster, "warn", text)?;
        state.pools_mut().live(cluster).unwanted.insert(id);
    }
    Ok(())
}

/// The successors of the jobs that have gone are jobs like any other from now on.
fn promote_successors(state: &mut State, cluster: &String, gone: &BTreeMap<String, EndedJob>) {
    let is_orphan = |job: &&Job| job.predecessor.as_ref().is_some_and(|it| gone.contains_key(&it.id));
    for name in state.pools()[cluster].jobs.values().filter(is_orphan).map(Job::key).collect::<Vec<_>>() {
        let job = state.pools_mut().edit(cluster).jobs.remove(&name).expect("a job of the pool");
        let unblocked = job.after().map(|_| state.now());
        add_job(state, cluster, Job { predecessor: None, unblocked, ..job });
    }
}

fn on_job_listed(state: &mut State, cluster: &String, name: &str, queued: QueuedJob) -> Stored<()> {
    // The batch system may have granted less time than was asked for, or an operator may have cut it.
    let host = state.host_of_job(cluster, &state.pools()[cluster].jobs[name]);
    if let Some((host, left)) = host.zip(queued.seconds_left) {
        state.shorten_lifetime(host, state.now() + seconds(left as f64));
    }
    let earlier = seen(state, cluster, name).listed.replace(queued.clone());
    if queued.state == JobState::Stuck && earlier.is_none_or(|earlier| earlier.description != queued.description) {
        let job = &state.pools()[cluster].jobs[name];
        let until = if job.excluded.is_empty() { "by itself" } else { "as it is" };
        pools::report_problem(state, cluster, format!("{}, and will not start {until}", job.describe()))?;
    }
    exclusions::replace_unchangeable_job(state, cluster, name)
}

fn on_job_gone(state: &mut State, cluster: &String, name: &str, ended: &EndedJob) -> Stored<()> {
    let EndedJob { state: last_state, log_tail } = ended;
    let host = state.host_of_job(cluster, &state.pools()[cluster].jobs[name]);
    if let Some(host) = host {
        state.edit_host(host).drained = false;
        match state.host_status(host) {
            HostStatus::Up => state.tell(host, ToAgent::Shutdown),
            HostStatus::Away => hosts::lose_host(state, host, "its job has ended")?,
            _ => {}
        }
    }
    charges::settle_account(state, cluster, name);
    let job = state.pools_mut().edit(cluster).jobs.remove(name).expect("a job of the pool");
    let end = host.and_then(|host| state.host(host).live.lifetime).map(|lifetime| lifetime.end).or(job.ends);
    let is_on_time = end.is_some_and(|end| end <= state.now() + CLOCK_SLACK);
    let has_joined = job.has_joined || host.is_some();
    if job.seen.is_spent || is_on_time && job.seen.sick_since.is_none() {
        state.pools_mut().live(cluster).failures = 0;
        exclusions::forgive_node(state, cluster, &job);
    }
    if is_on_time || job.is_leaving && (has_joined || log_tail.is_empty()) {
        return pools::log(state, cluster, "info", format!("{} has ended", job.name()));
    }
    let when = if has_joined { "before its time" } else { "before its agent joined" };
    let how = last_state.as_ref().map(|name| format!(", as {name}")).unwrap_or_default();
    let mut problem = with_log_tail(format!("{} has left the queue {when}{how}", job.name()), log_tail);
    // Such a job reads its token there before it can write a log.
    if !has_joined && log_tail.is_empty() && state.pools()[cluster].spec.system.runs_commands() {
        problem += &format!(", with no log: it was deleted, or its node does not see {}", state.data_root(cluster));
    }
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
