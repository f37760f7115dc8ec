//! Getting hosts: agents that are kept up over SSH, and batch jobs that follow the backlog.
//!
//! The engine decides, and the server runs its [`ProviderCommand`]s. One review compares what is wanted with what is
//! there, so a command whose result is lost is simply sent again.

use super::{pools, ssh};
use crate::policy::nodes;
use crate::state::{
    CommandId, CommandSubject, Effect, Handled, Job, MILLISECOND, Micros, ProviderCommand, ProviderResult, SECOND,
    State, Stored, Timer,
};
use scalebox_model::HostId;
use scalebox_protocol::{ClusterChange, RefusalKind};

/// Changes within this time share one review.
pub(super) const REVIEW_DELAY: Micros = 200 * MILLISECOND;
/// The same for a job near its end.
const SPENT_DELAY: Micros = 20 * MILLISECOND;
/// How long a stopping server waits for its jobs to leave the queue.
const STOP_PATIENCE: Micros = 25 * SECOND;

pub(crate) fn change_cluster(state: &mut State, cluster: &str, change: ClusterChange) -> Handled<()> {
    if state.cluster_spec(cluster).is_none() {
        let message = format!("no cluster `{cluster:.200}` is declared: run `scalebox cluster create FILE`");
        return Err(RefusalKind::NotFound.because(message).into());
    }
    match change {
        ClusterChange::Up { environment } => ssh::keep_agents(state, cluster, environment)?,
        ClusterChange::Down { environment } => ssh::end_agents(state, cluster, environment),
        ClusterChange::Allocate { nodes } => pools::allocate(state, cluster, nodes)?,
        ClusterChange::Release { names } => pools::release(state, cluster, &names)?,
    }
    review_at(state, state.now());
    Ok(())
}

/// Call it when work or hosts have changed.
pub(crate) fn review_soon(state: &mut State) {
    if !state.pools().is_empty() || !state.kept_agents().is_empty() {
        review_at(state, state.now() + REVIEW_DELAY);
    }
}

/// Call it when an attempt has ended. A job that takes no more work may now be given back, and every moment counts.
pub(crate) fn review_if_spent(state: &mut State, host: HostId) {
    let payer = state.job_on(host).and_then(Job::payer).filter(|module| state.modules().contains_key(module));
    if payer.is_some_and(|module| nodes::is_closed(state, module, host)) && state.attempts_on(host).is_empty() {
        review_at(state, state.now() + SPENT_DELAY);
    }
}

pub(super) fn review_at(state: &mut State, time: Micros) {
    state.set_timer_no_later_than(Timer::Provision, time);
}

pub(crate) fn review_provision(state: &mut State) -> Stored<()> {
    ssh::review_kept_agents(state);
    for cluster in state.pools().ids() {
        pools::review_pool(state, &cluster)?;
    }
    if state.timers().is_set(Timer::JobsOverdue) {
        exit_after_jobs(state);
    }
    Ok(())
}

pub(super) fn send_command(state: &mut State, subject: CommandSubject, command: ProviderCommand) -> CommandId {
    let command_id = CommandId { subject, sent: state.now() };
    state.emit(Effect::ProviderCommand(command_id.clone(), Box::new(command)));
    command_id
}

pub(crate) fn on_provider_result(
    state: &mut State,
    command_id: CommandId,
    result: Result<ProviderResult, String>,
) -> Stored<()> {
    review_at(state, state.now());
    match &command_id.subject {
        CommandSubject::Agent(key) => ssh::on_login_done(state, key, &command_id, result),
        CommandSubject::Pool(cluster) => pools::on_batch_result(state, cluster, &command_id, result),
    }
}

/// The last step of a stop. Jobs would hold their nodes for no one.
pub(crate) fn exit_after_jobs(state: &mut State) {
    if state.is_read_only() || state.pools().values().all(|pool| pool.jobs.is_empty() && pool.live.is_at_rest()) {
        state.emit(Effect::Exit);
    } else {
        state.set_timer_no_later_than(Timer::JobsOverdue, state.now() + STOP_PATIENCE);
        review_soon(state);
    }
}

/// How long an agent that has been started may take to join.
pub(super) fn joining_time(state: &State) -> Micros {
    state.config().host_timeout.max(15 * SECOND)
}
