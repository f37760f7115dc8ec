//! A cluster's `backend`: the batch system that gives it nodes.

use crate::{Resources, Subject, WordTemplate};
use serde::{Deserialize, Serialize};

crate::words! {
    /// Its word is the backend's `type`, and the tag of the events about its jobs.
    pub enum BatchSystem {
        Slurm = "slurm",
        GridEngine = "gridengine",
        Command = "command",
    }
}

impl BatchSystem {
    /// The name in messages.
    pub fn title(self) -> &'static str {
        match self {
            Self::Slurm => "Slurm",
            Self::GridEngine => "Grid Engine",
            Self::Command => "the batch system",
        }
    }

    /// Whether it is driven by the backend's [`BatchCommands`]. Those can neither list the queue nor exclude a node.
    pub fn runs_commands(self) -> bool {
        self != Self::Slurm
    }

    /// The label by which an agent says which job it runs in.
    pub fn job_label(self) -> String {
        format!("{self}_job")
    }

    /// The label that holds the batch system's own name for an agent's node.
    pub fn node_label(self) -> &'static str {
        match self {
            Self::Slurm => "slurm_node",
            Self::GridEngine => "gridengine_node",
            Self::Command => "command_node",
        }
    }
}

/// The user's own commands for a batch system, or a preset's. Each is a list of words with placeholders.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct BatchCommands {
    pub submit: Vec<String>,
    /// The words that take the place of `{after}` in `submit`, for a job that must start after another.
    pub after: Vec<String>,
    /// A regex whose first group is the id in what `submit` prints. Without it, the id is the last line.
    pub id_pattern: Option<String>,
    /// It succeeds while the job is in the queue. It may be empty.
    pub alive: Vec<String>,
    pub cancel: Vec<String>,
    /// What `alive` and `cancel` say, among other words, when they fail because the job is not in the queue.
    pub gone_text: Option<String>,
    /// What `alive` prints, on a line that gives the cause, of a job that will not start until a person acts.
    pub stuck_text: Option<String>,
    /// How long a job's agent may take to join.
    pub queue_timeout_seconds: u64,
}

impl BatchCommands {
    pub const AFTER: &str = "{after}";

    /// Any name in braces is a placeholder. Other braces, as in `{.status}`, `{ print }` and `${HOME}`, are text.
    pub fn template(word: &str) -> WordTemplate {
        let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-');
        WordTemplate::parse(word, |subject| matches!(subject, Subject::Name(name) if is_name(name)))
    }
}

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
    /// The options of ours that the site refuses.
    pub sbatch_omit: Vec<String>,
    /// What each job gets. It replaces what the batch system says of its nodes.
    #[schema(value_type = std::collections::BTreeMap<String, f64>)]
    pub node: Resources,
    /// Set where the system runs commands.
    pub commands: Option<BatchCommands>,
    /// How long a node with nothing to do is kept.
    pub idle_seconds: f64,
    /// Where on its node each job makes its directory. The default is the job's `TMPDIR`, else `/tmp`.
    pub scratch_dir: Option<String>,
}

impl BackendSpec {
    /// Whether a job can be queued to start once another has ended.
    pub fn has_dependencies(&self) -> bool {
        self.commands.as_ref().is_none_or(|commands| !commands.after.is_empty())
    }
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
            sbatch_omit: Vec::new(),
            node: Resources::new(),
            commands: None,
            idle_seconds: 20.0,
            scratch_dir: None,
        }
    }
}

/// How much of its time limit an agent gives to tasks. In the rest it stops them and says goodbye.
pub fn working_seconds(limit: f64) -> f64 {
    limit - (limit / 20.0).min(60.0)
}
