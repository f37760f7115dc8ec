//! A cluster's `backend`: the batch system that gives it nodes.

use serde::{Deserialize, Serialize};

crate::words! {
    /// Its word is the backend's `type`, and the tag of the events about its jobs.
    pub enum BatchSystem {
        Slurm = "slurm",
    }
}

impl BatchSystem {
    /// The name in messages.
    pub fn title(self) -> &'static str {
        match self {
            Self::Slurm => "Slurm",
        }
    }

    /// The label by which an agent says which job it runs in.
    pub fn job_label(self) -> String {
        format!("{self}_job")
    }

    /// The label that holds the batch system's own name for an agent's node.
    pub fn node_label(self) -> String {
        format!("{self}_node")
    }
}

// The engine reads only the system and the limits. The other settings are for the system's provider in the server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
#[schema(as = SlurmSpec)]
pub struct BackendSpec {
    #[serde(rename = "type")]
    pub system: BatchSystem,
    pub partition: Option<String>,
    pub account: Option<String>,
    pub time_limit_seconds: u64,
    pub max_nodes: u32,
    pub sbatch_args: Vec<String>,
    /// How long a node with nothing to do is kept.
    pub idle_seconds: f64,
    /// Where on its node each job makes its directory. The default is the job's `TMPDIR`, else `/tmp`.
    pub scratch_dir: Option<String>,
}

impl Default for BackendSpec {
    fn default() -> Self {
        Self {
            system: BatchSystem::Slurm,
            partition: None,
            account: None,
            time_limit_seconds: 3_600,
            max_nodes: 1,
            sbatch_args: Vec::new(),
            idle_seconds: 20.0,
            scratch_dir: None,
        }
    }
}

/// How much of its time limit an agent gives to tasks. In the rest it stops them and says goodbye.
pub fn working_seconds(limit: f64) -> f64 {
    limit - (limit / 20.0).min(60.0)
}
