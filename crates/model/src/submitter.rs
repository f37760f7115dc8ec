//! What tasks inherit from the command that started their app.

use crate::OsText;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsStr;

/// Soft resource limits, by the names that `prlimit` uses. None is unlimited.
pub type Ulimits = BTreeMap<String, Option<u64>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Submitter {
    /// Where tasks start, on hosts that have it.
    pub working_dir: OsText,
    /// What the shell exported. It may hold secrets, so no view shows it, and it is erased when the app ends.
    pub environment: Vec<(OsText, OsText)>,
    /// What env files define. It is weaker than `environment`, and is erased with it.
    pub file_variables: Vec<(OsText, OsText)>,
    /// The variables that containers get too: those that `scalebox.env` or an `-e` file defines.
    pub container_names: Vec<String>,
    /// `run -- CMD`: these variables win over the platform's.
    pub overrides_platform: bool,
    /// From env files. They replace the platform's.
    pub local_tmpdir: Option<String>,
    pub local_shmdir: Option<String>,
    /// None leaves each agent's own.
    pub umask: Option<u32>,
    /// A limit that is not listed stays the agent's.
    pub ulimits: Ulimits,
    /// None is wherever the server runs.
    pub locality: Option<Locality>,
    /// It holds only on the submitter's machine. None leaves the agent's.
    pub process: Option<ProcessAttributes>,
    /// Set where the command ran in a task's container. The other fields are then those of that task's app.
    pub container: Option<crate::ContainerView>,
}

/// The machine on which a process runs, and its batch job there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Locality {
    pub node: String,
    pub slurm_job: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessAttributes {
    pub niceness: i32,
    pub cores: Vec<usize>,
    pub group: u32,
    /// The supplementary groups, in order.
    pub groups: Vec<u32>,
}

impl Submitter {
    /// Weakest first.
    pub fn variables(&self) -> impl DoubleEndedIterator<Item = &(OsText, OsText)> {
        self.file_variables.iter().chain(&self.environment)
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables().rfind(|(known, _)| **known == *name).map(|(_, value)| &**value)
    }

    /// Whether the server's own host, whose agent runs at `head`, is the submitter's machine.
    /// A batch job counts as a machine of its own, with its own devices and temporary directory.
    pub fn is_at(&self, head: &Locality) -> bool {
        self.locality
            .as_ref()
            .is_none_or(|own| own.node == head.node && (head.slurm_job.is_none() || own.slurm_job == head.slurm_job))
    }

    /// Takes the variables and limits of the command that revives the app. Its files stay where and as they were.
    pub fn replace_shell(&mut self, reviver: Self) {
        let Self { environment, file_variables, ulimits, locality, process, .. } = reviver;
        *self = Self { environment, file_variables, ulimits, locality, process, ..std::mem::take(self) };
    }
}
