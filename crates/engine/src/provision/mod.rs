//! Getting hosts: agents that are kept up over SSH, and Slurm jobs that follow the backlog.
//!
//! The engine decides and the server runs the tools, as [`Errand`]s. One review compares what is wanted with what is
//! there, so an errand whose answer is lost is simply sent again.

mod demand;
mod errand;
mod jobs;
mod node_fit;
mod pools;
mod ssh;
mod time_left;

pub use errand::*;
pub(crate) use pools::{Pool, PoolLive};
pub(crate) use ssh::{KeptAgent, KeptAgentLive};
pub(crate) use time_left::Lifetime;

use crate::state::timers::Timer;
use crate::{Effect, Engine, Handled, MILLISECOND, Micros, SECOND, Stored};
use scalebox_protocol::{ClusterChange, Refusal, RefusalKind};

/// Changes within this time share one review.
const REVIEW_DELAY: Micros = 200 * MILLISECOND;
const LONGEST_PAUSE: Micros = 600 * SECOND;
/// An agent that has been up for this long ends a streak of failures.
const SETTLING_TIME: Micros = 30 * SECOND;
/// How long a stopping server waits for its jobs to leave the queue.
const STOP_PATIENCE: Micros = 25 * SECOND;

impl Engine {
    pub(crate) fn change_cluster(&mut self, cluster: &str, change: ClusterChange) -> Handled<()> {
        if self.cluster_spec(cluster).is_none() {
            let message = format!("no cluster `{cluster:.200}` is declared: run `scalebox cluster create FILE`");
            return Err(RefusalKind::NotFound.because(message).into());
        }
        match change {
            ClusterChange::Up { environment } => self.keep_agents(cluster, environment)?,
            ClusterChange::Down { environment } => self.end_agents(cluster, environment),
            ClusterChange::Allocate { nodes } => self.allocate(cluster, nodes)?,
            ClusterChange::Release { names } => self.release(cluster, &names)?,
        }
        self.review_at(self.now);
        Ok(())
    }

    /// Call it when work or hosts have changed.
    pub(crate) fn review_soon(&mut self) {
        if !self.pools.is_empty() || !self.kept_agents.is_empty() {
            self.review_at(self.now + REVIEW_DELAY);
        }
    }

    fn review_at(&mut self, time: Micros) {
        self.timers.set_no_later_than(Timer::Provision, time);
    }

    pub(crate) fn review_provision(&mut self) -> Stored<()> {
        // Only what the present hosts cannot take counts as waiting.
        self.dispatch()?;
        self.review_kept_agents();
        for cluster in self.pools.ids() {
            self.review_pool(&cluster)?;
        }
        if self.timers.is_set(Timer::JobsOverdue) {
            self.exit_after_jobs();
        }
        Ok(())
    }

    fn send_errand(&mut self, subject: Subject, errand: Errand) -> Ticket {
        let ticket = Ticket { subject, sent: self.now };
        self.emit(Effect::Errand(ticket.clone(), Box::new(errand)));
        ticket
    }

    pub(crate) fn on_errand_done(&mut self, ticket: Ticket, result: Result<Finding, String>) -> Stored<()> {
        self.review_at(self.now);
        match &ticket.subject {
            Subject::Agent(key) => self.on_login_done(key, &ticket, result),
            Subject::Pool(cluster) => self.on_slurm_done(cluster, &ticket, result),
        }
    }

    /// The last step of a stop. Jobs would hold their nodes for no one.
    pub(crate) fn exit_after_jobs(&mut self) {
        if self.is_read_only() || self.pools.values().all(|pool| pool.jobs.is_empty() && pool.live.is_at_rest()) {
            self.emit(Effect::Exit);
        } else {
            self.timers.set_no_later_than(Timer::JobsOverdue, self.now + STOP_PATIENCE);
            self.review_soon();
        }
    }

    fn check_listening(&self) -> Result<(), Refusal> {
        let message = "the server does not listen on the network, so no agent could join it: \
            run `scalebox server stop`, and then `scalebox server start --listen 0.0.0.0:7070`";
        self.config.server.listen.as_ref().map(drop).ok_or_else(|| RefusalKind::Invalid.because(message))
    }

    /// How long an agent that has been started may take to join.
    fn joining_time(&self) -> Micros {
        self.config.host_timeout.max(15 * SECOND)
    }
}

/// `text`, with what a program said last, if anything.
fn with_last_words(text: String, words: &str) -> String {
    if words.is_empty() { text } else { format!("{text}: {words}") }
}
