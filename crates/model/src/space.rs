//! What holds the disk space that a gate lacks.

use crate::{AppId, VtaskId};
use serde::{Deserialize, Serialize};
use std::fmt;

const VTASKS_NAMED: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SpaceHolders {
    pub unfinished: VtaskFiles,
    /// Those that keep their directories for a look.
    pub failed: VtaskFiles,
    /// Under a quota, what belongs to no vtask.
    pub other_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VtaskFiles {
    pub vtasks: u64,
    pub bytes: u64,
    /// The first few.
    pub named: Vec<(AppId, VtaskId)>,
}

impl VtaskFiles {
    pub fn add(&mut self, app: AppId, vtask: VtaskId, bytes: u64) {
        (self.vtasks, self.bytes) = (self.vtasks + 1, self.bytes.saturating_add(bytes));
        if self.named.len() < VTASKS_NAMED {
            self.named.push((app, vtask));
        }
    }

    /// As in `4, 5 of app 1, 9 of app 2`.
    fn names(&self) -> String {
        let of_app = |named: &[(AppId, VtaskId)]| {
            let ids = Vec::from_iter(named.iter().map(|(_, vtask)| vtask.to_string()));
            format!("{} of app {}", ids.join(", "), named[0].0)
        };
        let names = Vec::from_iter(self.named.chunk_by(|a, b| a.0 == b.0).map(of_app)).join(", ");
        match self.vtasks.saturating_sub(self.named.len() as u64) {
            0 => names,
            others => format!("{names}, and {others} more"),
        }
    }
}

/// Clauses that follow a gate's numbers. There are none where no vtask holds anything.
impl fmt::Display for SpaceHolders {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { unfinished, failed, other_bytes } = self;
        if unfinished.vtasks > 0 {
            write!(out, "; unfinished vtasks ({}) have written {} GiB", unfinished.names(), gib(unfinished.bytes))?;
        }
        if failed.vtasks > 0 {
            let (size, names) = (gib(failed.bytes), failed.names());
            write!(out, "; failed vtasks ({names}) have kept {size} GiB, which go once that makes room")?;
        }
        if unfinished.vtasks + failed.vtasks > 0 && gib(*other_bytes) > 0.0 {
            write!(out, "; other files take {} GiB", gib(*other_bytes))?;
        }
        Ok(())
    }
}

pub(crate) fn gib(bytes: u64) -> f64 {
    (bytes as f64 / f64::from(1 << 30) * 1e4).round() / 1e4
}
