//! Declared outputs: what the server remembers of them, and what an attempt has done to them.
//!
//! The server only keeps the records. A host that can see the files makes and compares them.

use scalebox_model::{Text, WallTime};
use serde::{Deserialize, Serialize};

/// Comes with an attempt of a task that declares outputs. No other attempt has those paths until this one has ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputClaim {
    /// For each output, in order.
    pub origins: Vec<Origin>,
    /// The first few recorded outputs that lie inside these, as absolute paths.
    pub inner: Vec<String>,
    /// What the last success left for reuse, in the form in which its host gave it.
    pub last_success: Option<Text>,
    /// `run --force`: an output is replaced even if no task made it.
    pub replaces_any: bool,
    /// Why the task cannot have its outputs. It fails, and touches nothing.
    pub refusal: Option<String>,
}

impl OutputClaim {
    pub fn bytes(&self) -> usize {
        self.last_success.as_ref().map_or(0, |record| record.0.len())
            + self.inner.iter().map(String::len).sum::<usize>()
    }
}

/// Who made what is at an output's path, if anything is there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// No task that the server knows of.
    Unknown,
    /// An attempt that was handed out at this time and never reported, if the file is newer.
    TaskSince(WallTime),
    Task,
}

/// What has become of an attempt's declared outputs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum OutputFate {
    /// The attempt was lost, or its runner was killed.
    #[default]
    Unknown,
    /// The attempt was skipped or refused, or never started.
    Untouched,
    /// None of them is there, or what is there is no longer a task's to remove.
    Removed,
    /// What is there is a task's. A success that may be reused comes with its record.
    Made(Option<Text>),
}

/// How far a piece of `cache clear` has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CacheCleared {
    pub results: u64,
    /// Where the next piece starts, unless this was the last.
    pub next: Option<String>,
}
