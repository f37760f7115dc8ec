//! The commands that the engine gives the server's providers to get hosts, and their results. They are the same for
//! every batch system.

use super::{HostKey, Micros};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Comes back with a command's result. An engine that was loaded since does not know the id, and ignores that result.
#[derive(Clone, Debug, PartialEq)]
pub struct CommandId {
    pub(crate) subject: CommandSubject,
    pub(crate) sent: Micros,
}

/// Each subject has at most one command under way.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CommandSubject {
    Agent(HostKey),
    Pool(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProviderCommand {
    /// Gives `LogTail`, from the log of the agent that is or was there. An agent that still runs is left alone.
    StartAgent(SshLogin),
    /// Gives `Done`, once the agent has ended and its directory is gone.
    RemoveAgent(SshLogin),
    /// Gives `NodeSizes`.
    NodeSizes(BatchQueue),
    /// Gives `Submitted`, with the job's id.
    Submit { queue: BatchQueue, job: JobRequest },
    /// Gives `Done`, once the pending job is excluded from these nodes in place of those that it was before.
    Exclude { queue: BatchQueue, job: String, nodes: BTreeSet<String> },
    /// Gives `Jobs`.
    List(BatchQueue),
    /// Gives `Done`.
    Cancel { queue: BatchQueue, jobs: Vec<String> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SshLogin {
    pub cluster: String,
    pub host: String,
    pub destination: String,
    pub user: Option<String>,
    pub port: Option<String>,
    /// Where the agent's directory is made. None is the user's home.
    pub parent: Option<String>,
    /// The name of that directory, which no other server uses.
    pub directory: String,
    /// For `ssh`, from the command that asked.
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BatchQueue {
    pub cluster: String,
    /// All of the cluster's jobs have this name, and no others.
    pub job_name: String,
    pub log_dir: String,
    pub spec: BackendSpec,
    /// The jobs on record, by id.
    pub jobs: BTreeMap<String, KnownJob>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KnownJob {
    /// What its provider said when it was submitted.
    pub receipt: JobReceipt,
    /// Its agent is connected, so it runs whatever the batch system says.
    pub has_agent: bool,
    /// The engine has given it up, so it counts as gone.
    pub is_forgotten: bool,
}

/// What a provider needs of a job besides its id. The engine keeps it.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct JobReceipt {
    /// The value of its agent's job label, for a job that cannot know its own id.
    pub name: Option<String>,
    /// The batch system's own cluster that has taken the job, where there are several.
    pub cluster: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRequest {
    /// The name under which the job's agent joins.
    pub host: String,
    /// What the node must have room for.
    pub needs: Resources,
    /// The id of a job that must have ended, in any way, before this one starts.
    pub after: Option<String>,
    /// The nodes that the job must not get, by the batch system's names.
    pub excluded: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProviderResult {
    Done,
    LogTail(String),
    /// Each size of node that a job may get. A resource that is left out is not known.
    NodeSizes(Vec<Resources>),
    Submitted(String, JobReceipt),
    /// By id: what is in the queue, and the known jobs that are not.
    Jobs {
        listed: BTreeMap<String, QueuedJob>,
        gone: BTreeMap<String, EndedJob>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct QueuedJob {
    pub state: JobState,
    /// The state and its reason in the batch system's own words. It is only shown.
    pub description: String,
    /// Set for a job whose time is running, if the batch system tells.
    pub seconds_left: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    /// The job's script has not started.
    Pending,
    /// The job will not start until a person acts.
    Stuck,
    Running,
    /// The job's processes are frozen, and may go on later.
    Suspended,
    /// The job is on its way out of the queue.
    Ending,
    /// The batch system has not said whether it has the job.
    Unconfirmed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EndedJob {
    /// How the job ended, in the batch system's own word. None once that has forgotten the job.
    pub state: Option<String>,
    pub log_tail: String,
}
