//! The batch jobs of each cluster.

use super::{CommandId, JobState, Micros, QueuedJob, State, Table};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Job {
    pub host: String,
    /// None until the job has been submitted.
    pub id: Option<String>,
    /// The module that the job was asked for. None is a job asked for by hand, which is kept while it is idle.
    pub module: Option<ModuleId>,
    pub has_joined: bool,
    pub is_leaving: bool,
    #[serde(skip)]
    pub seen: Seen,
}

#[derive(Default)]
pub(crate) struct Seen {
    pub listed: Option<QueuedJob>,
    /// Since when the job has been running with no agent.
    pub silent_since: Option<Micros>,
    pub up_since: Option<Micros>,
    pub idle_since: Option<Micros>,
    pub told_to_leave: Option<Micros>,
    pub cancelled: Option<Micros>,
}

impl Job {
    pub fn is_called(&self, name: &str) -> bool {
        self.host == name || self.id.as_deref() == Some(name)
    }

    pub fn name(&self) -> String {
        self.id.as_ref().map_or(format!("the job for {}", self.host), |id| format!("job {id} ({})", self.host))
    }

    fn is_listed_as(&self, state: JobState) -> bool {
        self.seen.listed.as_ref().is_some_and(|listed| listed.state == state)
    }

    pub fn is_running(&self) -> bool {
        self.is_listed_as(JobState::Running)
    }

    /// Whether the job's agent is yet to join, or is frozen.
    pub fn is_awaited(&self) -> bool {
        !self.has_joined || self.is_listed_as(JobState::Suspended)
    }

    pub fn state(&self) -> String {
        match &self.seen.listed {
            _ if self.is_leaving => "leaving".into(),
            _ if !self.is_awaited() => "joined".into(),
            None => if self.id.is_some() { "submitted" } else { "wanted" }.into(),
            Some(listed) => listed.description.clone(),
        }
    }

    pub fn describe(&self) -> String {
        format!("{} is {}", self.name(), self.state())
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pool {
    /// This copy outlives the cluster's `backend`, for the jobs that are left.
    pub spec: BackendSpec,
    pub job_name: String,
    /// By the name under which the agent joins.
    pub jobs: BTreeMap<String, Job>,
    /// The host names that jobs have had. Any other host is someone else's.
    pub names: BTreeSet<String>,
    pub may_have_strays: bool,
    pub problem: Option<String>,
}

#[derive(Default)]
pub(crate) struct PoolLive {
    pub command: Option<(CommandId, PoolStep)>,
    /// The sizes of the batch system's nodes, and when they were asked for. It is empty if they are not known.
    pub sizes: Vec<Resources>,
    pub sizes_listed: Option<Micros>,
    pub listed: Option<Micros>,
    pub changed: Micros,
    pub doubted: Option<Micros>,
    /// The jobs to cancel next.
    pub unwanted: BTreeSet<String>,
    pub failures: u32,
    pub paused_until: Micros,
    /// Listing or cancelling jobs has failed this often in a row, and waits until this time.
    pub outage: (u32, Micros),
    /// Since when more nodes have been needed.
    pub short_since: Option<Micros>,
    /// Modules that did not fit the node that was asked for them, and when.
    pub misfits: BTreeMap<ModuleId, Micros>,
}

#[derive(Clone)]
pub(crate) enum PoolStep {
    NodeSizes,
    Submit(String),
    List,
    Cancel,
}

impl PoolLive {
    pub fn is_at_rest(&self) -> bool {
        self.command.is_none() && self.unwanted.is_empty()
    }

    pub fn is_submitting(&self, host: &str) -> bool {
        matches!(&self.command, Some((_, PoolStep::Submit(name))) if name == host)
    }
}

impl State {
    pub fn pools(&self) -> &Table<String, Pool, PoolLive> {
        &self.pools
    }

    pub fn pools_mut(&mut self) -> &mut Table<String, Pool, PoolLive> {
        &mut self.pools
    }

    /// The host as which this very job's agent has joined.
    pub fn host_of_job(&self, cluster: &str, job: &Job) -> Option<HostId> {
        let host = self.host_named(cluster, &job.host)?;
        let label = self.pools.get(cluster)?.spec.system.job_label();
        (self.host(host).labels.get(&label)? == job.id.as_ref()?).then_some(host)
    }
}
