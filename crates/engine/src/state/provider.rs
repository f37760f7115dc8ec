//! What the engine asks of `ssh` and of Slurm's commands, and what it hears back.

use super::{HostKey, Micros};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The label by which an agent says which job it runs in.
pub const JOB_LABEL: &str = "slurm_job";
pub const NODE_LABEL: &str = "slurm_node";
/// Parts of the codes of the reasons for which a job stays pending until a person acts.
const LASTING_REASONS: [&str; 11] = [
    "Partition",
    "JobHeld",
    "Invalid",
    "NotAllowed",
    "PerJob",
    "PerNode",
    "QOSMin",
    "MaxMemPerLimit",
    "NeverSatisfied",
    "BadConstraints",
    "ReservationDeleted",
];

/// It comes back with the answer. An engine that was loaded since does not know it, and ignores that answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Ticket {
    pub(crate) subject: TicketSubject,
    pub(crate) sent: Micros,
}

/// Each has at most one errand under way.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum TicketSubject {
    Agent(HostKey),
    Pool(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Errand {
    /// `LastWords`, from the log of the agent that is or was there. An agent that still runs is left alone.
    StartAgent(Login),
    /// `Done`, once the agent has ended and its directory is gone.
    RemoveAgent(Login),
    /// `Nodes`.
    Survey(Queue),
    /// `Submitted`. The node should have room for `needs`.
    Submit { queue: Queue, host: String, needs: Resources },
    /// `Jobs`.
    List { queue: Queue, known: Vec<String> },
    /// `Done`.
    Cancel { jobs: Vec<String> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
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
pub struct Queue {
    pub cluster: String,
    /// All of the cluster's jobs have this name, and no others.
    pub job_name: String,
    pub log_dir: String,
    pub spec: SlurmSpec,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    Done,
    LastWords(String),
    /// Each size of node in the partition. A resource that is left out is not known.
    Nodes(Vec<Resources>),
    Submitted(String),
    /// By id: what is in the queue, and the known jobs that are not.
    Jobs {
        listed: BTreeMap<String, Listed>,
        gone: BTreeMap<String, Departed>,
    },
}

/// One line of `squeue`.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub state: String,
    pub reason: String,
    pub seconds_left: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Departed {
    /// None once Slurm has forgotten the job.
    pub state: Option<String>,
    /// The end of its log.
    pub last_words: String,
}

impl Listed {
    /// A reason is a code, which node names may follow, or a sentence, such as "launch failed requeued held".
    pub fn is_stuck(&self) -> bool {
        let code = self.reason.split([' ', ',']).next().unwrap_or_default();
        self.state == "PENDING"
            && (self.reason.ends_with(" held") || LASTING_REASONS.iter().any(|part| code.contains(part)))
    }
}
