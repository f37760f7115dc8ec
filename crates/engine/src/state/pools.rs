//! The batch jobs of each cluster.

use super::{CommandId, JobReceipt, JobState, Micros, QueuedJob, State, Table};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Job {
    pub host: String,
    /// None until the job has been submitted.
    pub id: Option<String>,
    pub receipt: JobReceipt,
    /// The module that the job was asked for. None is a job asked for by hand, which is kept while it is idle.
    pub module: Option<ModuleId>,
    /// The request of that module's tasks that it was asked for.
    #[serde(skip_serializing_if = "TaskRequest::is_default")]
    pub request: TaskRequest,
    pub has_joined: bool,
    pub is_leaving: bool,
    /// The job whose work this one takes over, while that is in the queue.
    pub predecessor: Option<Predecessor>,
    /// The nodes that the batch system has been told to keep the job from.
    pub excluded: BTreeSet<String>,
    pub submitted: Option<Micros>,
    /// When the predecessor that the job had to wait for was seen to have gone.
    pub unblocked: Option<Micros>,
    /// The batch system's name for the job's node, and when its agent will end. Both are known once it has joined.
    pub node: Option<String>,
    pub ends: Option<Micros>,
    /// The module that is charged for the node's idle time, if that is no longer `module`.
    pub payer: Option<ModuleId>,
    /// How far the job's time has been charged, while its agent is there.
    pub charged_until: Option<Micros>,
    #[serde(skip)]
    pub seen: Seen,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Predecessor {
    pub id: String,
    /// The successor has a host name of its own, and may start at once. Otherwise it has the predecessor's, starts only
    /// after that has ended, and does not count towards `max_nodes` until then.
    pub may_overlap: bool,
}

/// A node that has been given back as sick.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Exclusion {
    pub until: Micros,
    /// How often in a row.
    pub times: u32,
    pub reason: String,
}

#[derive(Default)]
pub(crate) struct Seen {
    pub listed: Option<QueuedJob>,
    /// Since when the job has been running with no agent.
    pub silent_since: Option<Micros>,
    pub up_since: Option<Micros>,
    pub idle_since: Option<Micros>,
    pub sick_since: Option<Micros>,
    /// The job has been released because it was near its end.
    pub is_spent: bool,
    /// The batch system has refused the job's successor, or a change of its excluded nodes.
    pub successor_refused: bool,
    pub exclusion_refused: bool,
    pub told_to_leave: Option<Micros>,
    pub cancelled: Option<Micros>,
    /// These three are for a queue that cannot be listed. A job is taken to have gone from `forget_at` on.
    pub lost_since: Option<Micros>,
    pub unconfirmed_since: Option<Micros>,
    pub forget_at: Option<Micros>,
}

impl Job {
    /// The id of the job that must end before this one starts.
    pub fn after(&self) -> Option<&String> {
        self.predecessor.as_ref().filter(|it| !it.may_overlap).map(|it| &it.id)
    }

    /// Its key among the pool's jobs: its host's name, with a `+` while that name is its predecessor's.
    pub fn key(&self) -> String {
        if self.after().is_some() { format!("{}+", self.host) } else { self.host.clone() }
    }

    /// Whether the job is in the queue and has no node yet, as far as is known.
    pub fn is_pending(&self) -> bool {
        let is_waiting = |listed: &QueuedJob| matches!(listed.state, JobState::Pending | JobState::Stuck);
        self.id.is_some() && !self.has_joined && !self.is_leaving && self.seen.listed.as_ref().is_none_or(is_waiting)
    }

    pub fn payer(&self) -> Option<ModuleId> {
        self.payer.or(self.module)
    }

    pub fn is_stuck(&self) -> bool {
        self.is_listed_as(JobState::Stuck)
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.host == name || self.id.as_deref() == Some(name)
    }

    pub fn name(&self) -> String {
        self.id.as_ref().map_or(format!("the job for {}", self.host), |id| format!("job {id} ({})", self.host))
    }

    pub fn is_listed_as(&self, state: JobState) -> bool {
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

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Pool {
    /// This copy outlives the cluster's `backend`, for the jobs that are left.
    pub spec: BackendSpec,
    pub job_name: String,
    /// By [`Job::key`].
    pub jobs: BTreeMap<String, Job>,
    /// The host names that jobs have had. Any other host is someone else's.
    pub names: BTreeSet<String>,
    pub may_have_strays: bool,
    pub problem: Option<String>,
    /// By the batch system's name for the node. An entry outlasts its time, so that the next one is longer.
    pub exclusions: BTreeMap<String, Exclusion>,
    /// How long the latest jobs took from their submission until their agents joined.
    pub queue_waits: VecDeque<Micros>,
}

impl Pool {
    /// The jobs that count towards `max_nodes`.
    pub fn nodes_held(&self) -> usize {
        self.jobs.values().filter(|job| job.after().is_none()).count()
    }

    pub fn excluded_at(&self, now: Micros) -> impl Iterator<Item = (&String, &Exclusion)> {
        self.exclusions.iter().filter(move |(_, exclusion)| exclusion.until > now)
    }

    pub fn longest_queue_wait(&self) -> Micros {
        self.queue_waits.iter().copied().max().unwrap_or(0)
    }

    pub fn predecessor_of(&self, job: &Job) -> Option<&Job> {
        let Predecessor { id, may_overlap } = job.predecessor.as_ref()?;
        if *may_overlap { self.jobs.values().find(|it| it.id.as_ref() == Some(id)) } else { self.jobs.get(&job.host) }
    }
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
    /// These two name the job by its key.
    Submit(String),
    Exclude(String, BTreeSet<String>),
    List,
    Cancel,
    /// For a queue that cannot be listed, where each result is about one job. This is its id.
    CancelOne(String),
}

impl PoolLive {
    pub fn is_at_rest(&self) -> bool {
        self.command.is_none() && self.unwanted.is_empty()
    }

    pub fn is_submitting(&self, key: &str) -> bool {
        matches!(&self.command, Some((_, PoolStep::Submit(name))) if name == key)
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
        (self.host(host).labels.get(&label)? == job.receipt.name.as_ref().or(job.id.as_ref())?).then_some(host)
    }
}
