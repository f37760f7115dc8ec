//! Jobs in a queue that cannot be listed. There a command that fails may mean a job that has ended or a batch system
//! that is down, so a job's agent and the clock decide when it has gone.

use super::jobs::{CLOCK_SLACK, LEAVING_TIME, edit_job, seen};
use super::pools;
use crate::state::{Job, JobState, Micros, PoolStep, SECOND, State, Stored};
use scalebox_model::*;
use scalebox_protocol::ToAgent;

/// How long `alive` or `cancel` may fail before the job is taken to have gone.
const OUTAGE_TIME: Micros = 300 * SECOND;
/// A job's script removes its files after its agent has ended, and a cancellation may kill it.
const CLEARING_TIME: Micros = 2 * SECOND;

pub(super) fn review_jobs(state: &mut State, cluster: &String) -> Stored<()> {
    let Some(commands) = state.pools()[cluster].spec.commands.clone() else { return Ok(()) };
    for key in state.pools()[cluster].jobs.keys().cloned().collect::<Vec<_>>() {
        note_signs(state, cluster, &key);
        let job = &state.pools()[cluster].jobs[&key];
        let Some(why) = why_given_up(job, &commands, state.now()).filter(|_| !job.is_leaving) else { continue };
        let is_on_time = job.ends.is_some_and(|end| end <= state.now() + CLOCK_SLACK);
        let problem = format!("{} is given up: {why}", job.name());
        edit_job(state, cluster, &key).is_leaving = true;
        if !is_on_time {
            pools::fail_pool(state, cluster, problem)?;
        }
    }
    dismiss_strays(state, cluster);
    Ok(())
}

fn note_signs(state: &mut State, cluster: &String, key: &str) {
    let (job, now) = (&state.pools()[cluster].jobs[key], state.now());
    let status = state.host_of_job(cluster, job).map(|host| state.host_status(host));
    let is_lost = status.map_or(job.has_joined, |status| status == HostStatus::Lost);
    let is_unconfirmed = status != Some(HostStatus::Up) && job.is_listed_as(JobState::Unconfirmed);
    let seen = seen(state, cluster, key);
    seen.lost_since = is_lost.then(|| seen.lost_since.unwrap_or(now));
    seen.unconfirmed_since = is_unconfirmed.then(|| seen.unconfirmed_since.unwrap_or(now));
    if seen.lost_since == Some(now) {
        state.pools_mut().live(cluster).changed = now;
    }
}

fn why_given_up(job: &Job, commands: &BatchCommands, now: Micros) -> Option<String> {
    let timeout = commands.queue_timeout_seconds;
    if job.seen.lost_since.is_some() {
        (!is_clearing_up(job, now)).then(|| "its agent is lost".into())
    } else if is_denied(job, commands, now) {
        Some(format!("for five minutes it has been {}", job.seen.listed.as_ref()?.description))
    } else if !job.has_joined && job.submitted? + timeout * SECOND <= now {
        Some(format!("its agent has not joined within the queue_timeout of {timeout} s"))
    } else {
        None
    }
}

/// With a `gone_text`, any other failure of `alive` is known to be an outage.
fn is_denied(job: &Job, commands: &BatchCommands, now: Micros) -> bool {
    commands.gone_text.is_none() && job.seen.unconfirmed_since.is_some_and(|since| since + OUTAGE_TIME <= now)
}

/// A job that seems to run on gets longer.
pub(super) fn is_clearing_up(job: &Job, now: Micros) -> bool {
    let time = if job.is_running() { LEAVING_TIME } else { CLEARING_TIME };
    job.seen.lost_since.is_some_and(|since| now < since + time)
}

/// The cancellation of a job that has ended fails too, and that is no problem.
pub(super) fn on_cancelled(state: &mut State, cluster: &String, id: &str, failure: Option<String>) -> Stored<()> {
    let (pool, now) = (&state.pools()[cluster], state.now());
    let Some(job) = pool.jobs.values().find(|job| job.id.as_deref() == Some(id)) else { return Ok(()) };
    let has_ended =
        job.seen.lost_since.is_some() || pool.spec.commands.as_ref().is_some_and(|it| is_denied(job, it, now));
    let problem = failure.filter(|_| !has_ended).map(|words| format!("{} cannot be cancelled: {words}", job.name()));
    let seen = seen(state, cluster, &job.key());
    seen.forget_at = if problem.is_some() { seen.forget_at.or(Some(now + OUTAGE_TIME)) } else { Some(now) };
    match problem {
        Some(problem) => pools::report_problem(state, cluster, problem),
        None => {
            state.pools_mut().live(cluster).listed = None;
            Ok(())
        }
    }
}

/// A job that is not on record, as after a crash during its submission, has no known id. It ends with its agent.
fn dismiss_strays(state: &mut State, cluster: &String) {
    let pool = &state.pools()[cluster];
    if matches!(pool.live.command, Some((_, PoolStep::Submit(_)))) {
        return;
    }
    let is_stray = |host: &HostId| {
        state.host_status(*host) == HostStatus::Up
            && state.host(*host).labels.contains_key(&pool.spec.system.job_label())
            && state.job_on(*host).is_none()
    };
    let hosts = state.hosts().iter().filter(|(_, host)| host.cluster == *cluster).map(|(id, _)| *id);
    for host in hosts.filter(is_stray).collect::<Vec<_>>() {
        state.tell(host, ToAgent::Shutdown);
    }
}
