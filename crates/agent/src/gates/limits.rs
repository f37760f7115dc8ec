//! A slot's limits on disk space, and the arithmetic of each kind.

use crate::any_path;
use scalebox_model::{SpaceHolders, Wait};
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DiskLimits {
    pub limits: Vec<Limit>,
    pub task_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub kind: LimitKind,
    #[serde(with = "any_path")]
    pub dir: PathBuf,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LimitKind {
    Quota,
    KeptFree,
}

/// What a limit applies to.
pub enum Scope {
    /// The directory as it is named, and with its links followed.
    Tree(PathBuf, PathBuf),
    FileSystem(Option<u64>),
}

/// A directory that does not exist yet will be on its nearest ancestor's file system.
fn file_system(dir: &Path) -> Option<(u64, &Path)> {
    dir.ancestors().find_map(|path| Some((path.metadata().ok()?.dev(), path)))
}

impl DiskLimits {
    pub fn may_write_under(&self, dir: &Path) -> bool {
        self.limits.iter().any(|own| own.dir.starts_with(dir) || dir.starts_with(&own.dir))
    }

    /// Whether space that is reserved under these limits counts in that scope.
    pub fn reserves_in(&self, scope: &Scope) -> bool {
        match scope {
            Scope::Tree(named, _) => self.may_write_under(named),
            Scope::FileSystem(device) => {
                self.limits.iter().any(|own| file_system(&own.dir).map(|(own, _)| own) == *device)
            }
        }
    }
}

impl Limit {
    pub fn scope(&self) -> Scope {
        match self.kind {
            LimitKind::Quota => Scope::Tree(self.dir.clone(), self.dir.canonicalize().unwrap_or(self.dir.clone())),
            LimitKind::KeptFree => Scope::FileSystem(file_system(&self.dir).map(|(device, _)| device)),
        }
    }

    pub fn free_bytes(&self) -> u64 {
        let Some((_, existing)) = file_system(&self.dir) else { return u64::MAX };
        rustix::fs::statvfs(existing).map_or(0, |space| space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// Of two readings, the one that leaves less room. A reading is the bytes used under a quota, or else those free.
    pub fn fuller(&self, first: u64, second: u64) -> u64 {
        if self.kind == LimitKind::Quota { first.max(second) } else { first.min(second) }
    }

    /// How many bytes must come free before `needed` more fit.
    pub fn shortfall(&self, reading: u64, reserved: u64, needed: u64) -> u64 {
        match self.kind {
            // A task of unknown size needs at least a byte.
            LimitKind::Quota => {
                reading.saturating_add(reserved).saturating_add(needed.max(1)).saturating_sub(self.bytes)
            }
            LimitKind::KeptFree => {
                self.bytes.saturating_add(reserved).saturating_add(needed).saturating_add(1).saturating_sub(reading)
            }
        }
    }

    pub fn wait(&self, reading: u64, reserved_bytes: u64, needed_bytes: u64, mut holders: SpaceHolders) -> Wait {
        if self.kind == LimitKind::Quota {
            holders.other_bytes = reading.saturating_sub(holders.unfinished.bytes + holders.failed.bytes);
        }
        let (dir, limit_bytes, holders) = (self.dir.display().to_string(), self.bytes, Box::new(holders));
        match self.kind {
            LimitKind::Quota => {
                Wait::DirQuota { dir, used_bytes: reading, reserved_bytes, needed_bytes, limit_bytes, holders }
            }
            LimitKind::KeptFree => {
                Wait::FreeSpace { dir, free_bytes: reading, reserved_bytes, needed_bytes, limit_bytes, holders }
            }
        }
    }
}
