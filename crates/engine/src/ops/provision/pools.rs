//! A cluster's batch jobs as a whole: which command runs next, and the pause after a failure.

use super::review::REVIEW_DELAY;
use super::{exclusions, jobs, review, unlisted};
use crate::feasibility;
use crate::policy::{node_fit, nodes, successors};
use crate::state::{
    BatchQueue, CommandId, CommandSubject, Job, JobRequest, KnownJob, Micros, Pool, PoolStep, ProviderCommand,
    ProviderResult, SECOND, State, Stored, back_off,
};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind};

const FIRST_PAUSE: Micros = 5 * SECOND;
/// Jobs are listed often after a change, and less and less while nothing happens.
const LIST_PAUSES: (Micros, Micros) = (SECOND, 30 * SECOND);
const NODE_SIZES_LIFE: Micros = 600 * SECOND;
/// A submission that gave no id, or outlived its server, may still put a job in the queue for this long.
const STRAY_TIME: Micros = 120 * SECOND;
/// A shortage must last this long, since slots make room for each other all the time.
const SHORTAGE_TIME: Micros = SECOND / 2;
/// The most jobs that wait in the queue until one has shown that its agent can join.
const UNPROVEN_JOBS: usize = 4;
pub(super) const LONGEST_PAUSE: Micros = 600 * SECOND;

/// Call it when a cluster has been declared. That may have mended whatever failed, so any pause or
/// exclusion ends.
pub(crate) fn declare_pool(state: &mut State, cluster: &String) {
    let Some(spec) = state.clusters()[cluster].backend.clone() else { return };
    if !state.pools().contains_key(cluster) {
        let job_name = format!("scalebox-{cluster}-{:x}", state.wall().0);
        let pool = Pool { spec: spec.clone(), job_name, ..Pool::default() };
        state.pools_mut().insert(cluster.clone(), pool);
    }
    if state.pools()[cluster].spec != spec {
        jobs::release_jobs(state, cluster, |job| !job.has_joined);
    }
    let pool = state.pools_mut().edit(cluster);
    (pool.spec, pool.problem) = (spec, None);
    pool.exclusions.clear();
    let live = state.pools_mut().live(cluster);
    (live.sizes_listed, live.failures, live.paused_until) = (None, 0, 0);
    live.misfits.clear();
}

/// The ids of one batch system would name other jobs in another.
pub(crate) fn check_system_may_change(state: &State, spec: &ClusterSpec) -> Result<(), Refusal> {
    let in_use = state.pools().get(&spec.name).filter(|pool| !pool.jobs.is_empty()).map(|pool| pool.spec.system);
    match in_use.zip(spec.backend.as_ref()) {
        Some((old, new)) if old != new.system => Err(RefusalKind::Invalid.because(format!(
            "cluster {0} has jobs of type {old}, so its type cannot change: run `scalebox cluster release {0}` first",
            spec.name
        ))),
        _ => Ok(()),
    }
}

fn find_pool(state: &State, cluster: &str) -> Result<String, Refusal> {
    let missing = || RefusalKind::Invalid.because(format!("cluster {cluster} has no `backend` to get nodes from"));
    state.has_backend(cluster).then(|| cluster.into()).ok_or_else(missing)
}

pub(super) fn allocate(state: &mut State, cluster: &str, nodes: u32) -> Result<(), Refusal> {
    let cluster = &find_pool(state, cluster)?;
    feasibility::check_listening(state)?;
    let (names, pool) = (nodes::free_names(state, cluster), &state.pools()[cluster]);
    if nodes as usize > names.len() {
        let (most, held) = (pool.spec.max_nodes, pool.nodes_held());
        let message = format!("{nodes} more would pass max_nodes: cluster {cluster} has {held} of its {most}");
        return Err(RefusalKind::Invalid.because(message));
    }
    state.pools_mut().edit(cluster).problem = None;
    state.pools_mut().live(cluster).paused_until = 0;
    names
        .into_iter()
        .take(nodes as usize)
        .for_each(|host| jobs::add_job(state, cluster, Job { host, ..Job::default() }));
    Ok(())
}

pub(super) fn release(state: &mut State, cluster: &str, names: &[String]) -> Result<(), Refusal> {
    let cluster = &find_pool(state, cluster)?;
    let jobs = || state.pools()[cluster].jobs.values();
    if let Some(unknown) = names.iter().find(|name| !jobs().any(|job| job.is_called(name))) {
        return Err(RefusalKind::NotFound.because(format!("cluster {cluster} has no job or node `{unknown:.200}`")));
    }
    jobs::release_jobs(state, cluster, |job| names.is_empty() || names.iter().any(|name| job.is_called(name)));
    Ok(())
}

pub(super) fn review_pool(state: &mut State, cluster: &String) -> Stored<()> {
    let is_open = !state.is_stopping() && state.has_backend(cluster) && feasibility::check_listening(state).is_ok();
    if !is_open {
        jobs::release_jobs(state, cluster, |_| true);
    }
    let waiting = if is_open { nodes::waiting_for_nodes(state, cluster)? } else { Vec::new() };
    unlisted::review_jobs(state, cluster)?;
    jobs::review_jobs(state, cluster, &waiting)?;
    let pool = &state.pools()[cluster];
    if !pool.jobs.is_empty() || !waiting.is_empty() || pool.may_have_strays {
        review::review_at(state, state.now() + if state.is_stopping() { REVIEW_DELAY } else { SECOND });
    }
    if state.pools()[cluster].live.command.is_none()
        && let Some((step, command)) = next_command(state, cluster, &waiting)
    {
        let command_id = review::send_command(state, CommandSubject::Pool(cluster.clone()), command);
        state.pools_mut().live(cluster).command = Some((command_id, step));
    }
    Ok(())
}

/// Giving nodes back comes first, and nothing is asked for while the queue cannot be seen.
fn next_command(
    state: &mut State,
    cluster: &String,
    waiting: &[(ModuleId, u64)],
) -> Option<(PoolStep, ProviderCommand)> {
    let (pool, queue) = (&state.pools()[cluster], queue_of(state, cluster));
    let live = &pool.live;
    if state.now() < live.outage.1 {
        return None;
    }
    if !live.unwanted.is_empty() {
        let unwanted = &mut state.pools_mut().live(cluster).unwanted;
        if queue.spec.system.runs_commands() {
            let id = unwanted.pop_first()?;
            return Some((PoolStep::CancelOne(id.clone()), ProviderCommand::Cancel { queue, jobs: vec![id] }));
        }
        let jobs = std::mem::take(unwanted).into_iter().collect();
        return Some((PoolStep::Cancel, ProviderCommand::Cancel { queue, jobs }));
    }
    if let Some((key, job, nodes)) = exclusions::outdated_job(state, cluster) {
        return Some((PoolStep::Exclude(key, nodes.clone()), ProviderCommand::Exclude { queue, job, nodes }));
    }
    let shortest = if state.is_stopping() { REVIEW_DELAY } else { LIST_PAUSES.0 };
    let pause = ((state.now() - live.changed) / 4).clamp(shortest, LIST_PAUSES.1);
    let is_due = live.outage.0 > 0 || live.listed.is_none_or(|listed| listed + pause <= state.now());
    if is_due && (!queue.jobs.is_empty() || pool.may_have_strays) {
        return Some((PoolStep::List, ProviderCommand::List(queue)));
    }
    if !waiting.is_empty() && live.sizes_listed.is_none_or(|sizes_listed| sizes_listed + NODE_SIZES_LIFE <= state.now())
    {
        return Some((PoolStep::NodeSizes, ProviderCommand::NodeSizes(queue)));
    }
    if state.now() < live.paused_until {
        return None;
    }
    grow_pool(state, cluster, waiting);
    let job = state.pools()[cluster].jobs.values().find(|job| job.id.is_none())?;
    let module = job.module.filter(|module| state.modules().contains_key(module));
    let asked_by = |module: ModuleId| {
        let request = &node_fit::next_size(state, module).unwrap_or(state.wanted_size(module)).request;
        // A job's memory is a limit, so a learned claim does not set it.
        (crate::state::requested(&state.module(module).live.spec, request), request.clone())
    };
    let (needs, of_tasks) = module.map(asked_by).unwrap_or_default();
    let request = JobRequest {
        host: job.host.clone(),
        needs,
        after: job.after().cloned(),
        excluded: exclusions::excluded_nodes(state, cluster),
    };
    let key = job.key();
    let job = jobs::edit_job(state, cluster, &key);
    (job.excluded, job.request) = (request.excluded.clone(), of_tasks);
    state.pools_mut().edit(cluster).may_have_strays = true;
    state.pools_mut().live(cluster).doubted = Some(state.now());
    Some((PoolStep::Submit(key), ProviderCommand::Submit { queue, job: request }))
}

fn queue_of(state: &State, cluster: &String) -> BatchQueue {
    let (pool, log_dir) = (&state.pools()[cluster], format!("{}/.scalebox-jobs", state.data_root(cluster)));
    let known = |job: &Job| KnownJob {
        receipt: job.receipt.clone(),
        has_agent: state.host_of_job(cluster, job).is_some_and(|host| state.host_status(host) == HostStatus::Up),
        is_forgotten: job.seen.forget_at.is_some_and(|time| time <= state.now()),
    };
    let jobs = pool.jobs.values().filter_map(|job| Some((job.id.clone()?, known(job)))).collect();
    BatchQueue { cluster: cluster.clone(), job_name: pool.job_name.clone(), log_dir, spec: pool.spec.clone(), jobs }
}

pub(super) fn on_batch_result(
    state: &mut State,
    cluster: &String,
    command_id: &CommandId,
    result: Result<ProviderResult, String>,
) -> Stored<()> {
    let now = state.now();
    if !state.pools().contains_key(cluster) {
        return Ok(());
    }
    let live = state.pools_mut().live(cluster);
    let Some((_, step)) = live.command.take_if(|(sent, _)| sent == command_id) else { return Ok(()) };
    state.touch_every_app();
    let live = state.pools_mut().live(cluster);
    match (step, result) {
        (PoolStep::NodeSizes, Ok(ProviderResult::NodeSizes(sizes))) => {
            (live.sizes, live.sizes_listed) = (sizes, Some(now))
        }
        // If the backend's settings are wrong or the batch system is down, the submission's error says it best.
        (PoolStep::NodeSizes, _) => live.sizes_listed = Some(now),
        (PoolStep::Submit(key), Ok(ProviderResult::Submitted(id, receipt))) => {
            live.changed = now;
            jobs::on_submitted(state, cluster, &key, id, receipt)?;
        }
        (PoolStep::Submit(key), Err(words)) => on_refused(state, cluster, &key, words)?,
        (PoolStep::Exclude(key, nodes), result) => {
            exclusions::on_excluded(state, cluster, &key, result.ok().map(|_| nodes))
        }
        (PoolStep::CancelOne(id), result) => unlisted::on_cancelled(state, cluster, &id, result.err())?,
        (_, Ok(ProviderResult::Jobs { listed, gone })) => {
            (live.listed, live.outage) = (Some(now), (0, 0));
            if *live.doubted.get_or_insert(now) + STRAY_TIME < now && state.pools()[cluster].may_have_strays {
                state.pools_mut().edit(cluster).may_have_strays = false;
            }
            jobs::on_listed(state, cluster, listed, &gone)?;
        }
        (_, Ok(_)) => live.changed = now,
        (_, Err(words)) => {
            live.outage = (live.outage.0 + 1, now + back_off(SECOND, live.outage.0, 2 * LIST_PAUSES.1));
            report_problem(state, cluster, words)?;
        }
    }
    Ok(())
}

/// A site may allow no more jobs in the queue than `max_nodes`. Then a refused successor is no failure, and the next
/// job is asked for once its predecessor has ended.
fn on_refused(state: &mut State, cluster: &String, key: &str, words: String) -> Stored<()> {
    let pool = &state.pools()[cluster];
    if let Some(predecessor) = pool.predecessor_of(&pool.jobs[key]) {
        let (text, predecessor) =
            (format!("no job is queued to take over from {}: {words}", predecessor.name()), predecessor.key());
        jobs::seen(state, cluster, &predecessor).successor_refused = true;
        state.pools_mut().edit(cluster).jobs.remove(key);
        return log(state, cluster, "warn", text);
    }
    state.pools_mut().edit(cluster).jobs.retain(|_, job| job.id.is_some());
    fail_pool(state, cluster, words)?;
    // The exclusions may have left no node, so the pause lasts no longer than they do.
    if let Some(lapse) = state.pools()[cluster].excluded_at(state.now()).map(|(_, it)| it.until).min() {
        let live = state.pools_mut().live(cluster);
        live.paused_until = live.paused_until.min(lapse);
    }
    Ok(())
}

/// Jobs that fail together count once.
pub(super) fn fail_pool(state: &mut State, cluster: &String, problem: String) -> Stored<()> {
    let now = state.now();
    let live = state.pools_mut().live(cluster);
    if live.paused_until <= now {
        live.paused_until = now + back_off(FIRST_PAUSE, live.failures, LONGEST_PAUSE);
        live.failures += 1;
    }
    report_problem(state, cluster, problem)
}

pub(super) fn log(state: &mut State, cluster: &String, level: &str, text: String) -> Stored<()> {
    let system = state.pools()[cluster].spec.system;
    state.log(None, system.word(), level, format!("cluster {cluster}: {text}"))
}

pub(super) fn report_problem(state: &mut State, cluster: &String, problem: String) -> Stored<()> {
    if state.pools()[cluster].problem.as_ref() != Some(&problem) {
        log(state, cluster, "error", problem.clone())?;
        state.pools_mut().edit(cluster).problem = Some(problem);
        state.touch_every_app();
    }
    Ok(())
}

/// Adds at most one job, so that a refused submission stops the rest.
fn grow_pool(state: &mut State, cluster: &String, waiting: &[(ModuleId, u64)]) {
    let now = state.now();
    let (pool, next) = (&state.pools()[cluster], nodes::next_node(state, cluster, waiting));
    let is_proven = pool.names.iter().any(|name| state.host_named(cluster, name).is_some());
    let most_queued = match pool.problem {
        Some(_) => 1,
        None if is_proven => usize::MAX,
        None => UNPROVEN_JOBS,
    };
    let queued = || pool.jobs.values().filter(|job| !job.has_joined && !job.is_leaving);
    let are_submitted = queued().all(|job| job.id.is_some());
    let may_ask = are_submitted && queued().filter(|job| job.after().is_none()).count() < most_queued;
    let live = state.pools_mut().live(cluster);
    live.short_since = next.as_ref().map(|_| live.short_since.unwrap_or(now));
    let has_lasted = live.short_since.is_some_and(|since| since + SHORTAGE_TIME <= now);
    let job = match next.filter(|_| may_ask && has_lasted) {
        Some((module, host)) => Some(Job { host, module: Some(module), ..Job::default() }),
        None if are_submitted && state.has_backend(cluster) => successors::next_successor(state, cluster),
        None => None,
    };
    if let Some(job) = job {
        jobs::add_job(state, cluster, job);
    }
}
