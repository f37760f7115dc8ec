//! What has changed on the host's disks, as far as it shows from outside the tasks.

use super::mounts::{Device, Kind, Mounts};
use super::renames::Renames;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A task is measured against a look that is at most this old, or it would pay for changes long before it.
const FRESH: Duration = Duration::from_millis(20);

/// Counts the looks at the host. A change bears the number of the look that found it.
pub type Look = u64;

#[derive(Default)]
pub struct Disk {
    points: Vec<PathBuf>,
    /// The inodes and blocks in use.
    usage: Option<(u64, u64)>,
    /// When a file was last made or deleted.
    pub files_changed: Look,
    /// That, or when a file last grew or shrank.
    pub changed: Look,
}

pub struct Traces {
    pub mounts: Mounts,
    pub disks: BTreeMap<Device, Disk>,
    /// Without it, every look takes something to have been renamed.
    renames: Option<Renames>,
    pub renamed: Look,
    pub last_look: Look,
    looked_at: Instant,
}

impl Traces {
    pub fn new(mounts: Mounts, renames: Option<Renames>) -> Self {
        let mut traces =
            Self { mounts, disks: BTreeMap::new(), renames, renamed: 0, last_look: 0, looked_at: Instant::now() };
        traces.list_disks();
        traces.look();
        traces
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

    pub fn look(&mut self) {
        (self.last_look, self.looked_at) = (self.last_look + 1, Instant::now());
        if self.mounts.refresh() {
            self.list_disks();
        }
        if self.renames.as_mut().is_none_or(|renames| renames.have_happened().unwrap_or(true)) {
            self.renamed = self.last_look;
        }
        for disk in self.disks.values_mut() {
            // By path, since an open directory would keep the disk from being unmounted.
            let Some(found) = disk.points.iter().find_map(|point| rustix::fs::statfs(point).ok()) else { continue };
            let blocks = found.f_blocks.wrapping_sub(found.f_bfree);
            // Btrfs counts no inodes.
            let inodes = if found.f_files == 0 { blocks } else { found.f_files.wrapping_sub(found.f_ffree) };
            let before = disk.usage.replace((inodes, blocks));
            if before != disk.usage {
                disk.changed = self.last_look;
            }
            if before.is_none_or(|(before, _)| before != inodes) {
                disk.files_changed = self.last_look;
            }
        }
    }

    pub fn fresh_look(&mut self) -> Look {
        if self.looked_at.elapsed() > FRESH {
            self.look();
        }
        self.last_look
    }
}
