//! What has changed on the host's disks, as far as it shows from outside the tasks.

use super::mounts::{Device, Kind, MountTable};
use super::needs::SuccessfulRun;
use super::renames::Renames;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A task is measured against an observation that is at most this old, or it would be blamed for changes long before
/// it.
const RECENT: Duration = Duration::from_millis(20);

/// The serial number of one observation of the disks. A change bears the number of the observation that found it.
pub type Observation = u64;

#[derive(Default)]
pub struct Disk {
    points: Vec<PathBuf>,
    /// The inodes and blocks in use.
    usage: Option<(u64, u64)>,
    /// When a file was last made or deleted.
    pub files_changed: Observation,
    /// When a file was last made, deleted or resized.
    pub changed: Observation,
}

pub struct DiskActivity {
    pub mounts: MountTable,
    pub disks: BTreeMap<Device, Disk>,
    /// None where renames cannot be counted. Then every observation assumes that one has happened.
    renames: Option<Renames>,
    pub renamed: Observation,
    pub last_observation: Observation,
    observed_at: Instant,
}

impl DiskActivity {
    pub fn new(mounts: MountTable, renames: Option<Renames>) -> Self {
        let mut activity = Self {
            mounts,
            disks: BTreeMap::new(),
            renames,
            renamed: 0,
            last_observation: 0,
            observed_at: Instant::now(),
        };
        activity.list_disks();
        activity.observe();
        activity
    }

    fn list_disks(&mut self) {
        self.disks.values_mut().for_each(|disk| disk.points.clear());
        for mount in self.mounts.all.iter().filter(|mount| mount.kind == Kind::Disk) {
            if self.mounts.holding(&mount.point) == Some(mount) {
                self.disks.entry(mount.device).or_default().points.push(mount.point.clone());
            }
        }
        self.disks.retain(|_, disk| !disk.points.is_empty());
    }

    pub fn observe(&mut self) {
        self.observe_after([]);
    }

    /// For the moment after these runs. A runner's own renames are left out if they have all come since the last
    /// observation. Otherwise some may have been counted already, and leaving them out again could hide a task's.
    pub fn observe_after<'a>(&mut self, runs: impl IntoIterator<Item = &'a SuccessfulRun>) {
        let unobserved = runs.into_iter().filter(|run| run.since == self.last_observation);
        let harmless: u32 = unobserved.map(|run| run.writes.runners_renames).sum();
        (self.last_observation, self.observed_at) = (self.last_observation + 1, Instant::now());
        if self.mounts.refresh() {
            self.list_disks();
        }
        if self.renames.as_mut().is_none_or(|renames| renames.count().ok() != Some(harmless)) {
            self.renamed = self.last_observation;
        }
        for disk in self.disks.values_mut() {
            // By path, since an open directory would keep the disk from being unmounted.
            let Some(found) = disk.points.iter().find_map(|point| rustix::fs::statfs(point).ok()) else { continue };
            let blocks = found.f_blocks.wrapping_sub(found.f_bfree);
            // Btrfs counts no inodes.
            let inodes = if found.f_files == 0 { blocks } else { found.f_files.wrapping_sub(found.f_ffree) };
            let before = disk.usage.replace((inodes, blocks));
            if before != disk.usage {
                disk.changed = self.last_observation;
            }
            if before.is_none_or(|(before, _)| before != inodes) {
                disk.files_changed = self.last_observation;
            }
        }
    }

    pub fn recent_observation(&mut self) -> Observation {
        if self.observed_at.elapsed() > RECENT {
            self.observe();
        }
        self.last_observation
    }
}
