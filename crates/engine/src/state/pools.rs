//! The batch jobs of each cluster.

use super::{JOB_LABEL, Listed, Micros, State, Table, Ticket};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Job {
    pub host: String,
    /// None until `sbatch` has answered.
    pub id: Option<String>,
    /// What it was asked for. None is by hand: such a job is kept while it is idle.
    pub module: Option<ModuleId>,
    pub has_joined: bool,
    pub is_leaving: bool,
    #[serde(skip)]
    pub seen: Seen,
}

#[derive(Default)]
pub(crate) struct Seen {
    pub listed: Option<Listed>,
    /// Since when it has been running with no agent.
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

    /// Slurm calls a job running while the node's prolog keeps it from starting.
    pub fn is_running(&self) -> bool {
        self.seen.listed.as_ref().is_some_and(|listed| listed.state == "RUNNING" && listed.reason != "Prolog")
    }

    /// Its agent is yet to join, or Slurm has frozen it.
    pub fn is_awaited(&self) -> bool {
        let is_frozen = |listed: &Listed| listed.state == "SUSPENDED" || listed.state == "STOPPED";
        !self.has_joined || self.seen.listed.as_ref().is_some_and(is_frozen)
    }

    pub fn state(&self) -> String {
        match &self.seen.listed {
            _ if self.is_leaving => "leaving".into(),
            _ if !self.is_awaited() => "joined".into(),
            None => if self.id.is_some() { "submitted" } else { "wanted" }.into(),
            Some(listed) if listed.reason == "None" => listed.state.to_lowercase(),
            Some(listed) => format!("{} ({})", listed.state.to_lowercase(), listed.reason),
        }
    }

    pub fn describe(&self) -> String {
        format!("{} is {}", self.name(), self.state())
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pool {
    /// It outlives the cluster's `backend`, for the jobs that are left.
    pub spec: SlurmSpec,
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
    pub errand: Option<(Ticket, PoolStep)>,
    /// What `sinfo` said, and when. It is empty if that was of no use.
    pub sizes: Vec<Resources>,
    pub surveyed: Option<Micros>,
    pub listed: Option<Micros>,
    pub changed: Micros,
    pub doubted: Option<Micros>,
    /// Jobs for the next `scancel`.
    pub unwanted: BTreeSet<String>,
    pub failures: u32,
    pub paused_until: Micros,
    /// `squeue` or `scancel` has failed this often in a row, and waits until this time.
    pub outage: (u32, Micros),
    /// Since when more nodes have been needed.
    pub short_since: Option<Micros>,
    /// Modules that did not fit the node that was asked for them, and when.
    pub misfits: BTreeMap<ModuleId, Micros>,
}

#[derive(Clone)]
pub(crate) enum PoolStep {
    Survey,
    Submit(String),
    List,
    Cancel,
}

impl PoolLive {
    pub fn is_at_rest(&self) -> bool {
        self.errand.is_none() && self.unwanted.is_empty()
    }

    pub fn is_submitting(&self, host: &str) -> bool {
        matches!(&self.errand, Some((_, PoolStep::Submit(name))) if name == host)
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
        (self.host(host).labels.get(JOB_LABEL)? == job.id.as_ref()?).then_some(host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reason_that_will_not_pass_makes_a_job_stuck() {
        let is_stuck = |reason: &&str| {
            Listed { state: "PENDING".into(), reason: reason.to_string(), seconds_left: None }.is_stuck()
        };
        let lasting = [
            "PartitionTimeLimit",
            "JobHeldAdmin",
            "launch failed requeued held",
            "AssocMaxWallDurationPerJobLimit",
            "QOSMaxGRESPerNode",
            "QOSMinGRES",
            "MaxMemPerLimit",
        ];
        let passing = [
            "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
            "ReqNodeNotAvail, UnavailableNodes:Partition1-[1-4]",
            "QOSMaxJobsPerUserLimit",
            "Priority",
        ];
        assert_eq!(lasting.into_iter().chain(passing).filter(is_stuck).collect::<Vec<_>>(), lasting);
    }
}
