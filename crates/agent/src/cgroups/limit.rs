//! The memory limit under which this process runs, and how much of it is left.

use super::OwnCgroup;
use std::fs;
use std::path::{Path, PathBuf};

/// Version 1 does not say which of the kernel's own memory it could give up. Beyond this part of the limit, that is
/// taken for caches of directories.
const KERNEL_MEMORY_DIVISOR: u64 = 50;

/// The lowest limit of this process's cgroup and those above it.
pub struct MemoryLimit {
    pub bytes: u64,
    dir: PathBuf,
    is_v2: bool,
}

pub fn memory_limit() -> Option<u64> {
    MemoryLimit::find().map(|limit| limit.bytes)
}

fn number_in(dir: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(dir.join(file)).ok()?.trim().parse().ok()
}

impl MemoryLimit {
    pub fn find() -> Option<Self> {
        let OwnCgroup { dir, mount_point, is_v2 } = OwnCgroup::find("memory")?;
        let file = if is_v2 { "memory.max" } else { "memory.limit_in_bytes" };
        let dirs = dir.ancestors().take_while(|dir| dir.starts_with(&mount_point));
        // Of equal limits, the outermost has the most under it.
        let (bytes, dir) = dirs.filter_map(|dir| Some((number_in(dir, file)?, dir))).min()?;
        Some(Self { bytes, dir: dir.into(), is_v2 })
    }

    /// Caches count as free, since the kernel drops them before it kills anything.
    pub fn free_bytes(&self) -> Option<u64> {
        let stat = fs::read_to_string(self.dir.join("memory.stat")).ok()?;
        let field = |name: &&str| {
            stat.lines().find_map(|line| line.strip_prefix(*name)?.strip_prefix(' ')?.parse::<u64>().ok())
        };
        let sum = |names: &[&str]| names.iter().filter_map(field).sum::<u64>();
        let (used, caches) = if self.is_v2 {
            (number_in(&self.dir, "memory.current")?, sum(&["active_file", "inactive_file", "slab_reclaimable"]))
        } else {
            let kernel = number_in(&self.dir, "memory.kmem.usage_in_bytes").unwrap_or(0);
            let directories = kernel.saturating_sub(self.bytes / KERNEL_MEMORY_DIVISOR);
            let files = sum(&["total_active_file", "total_inactive_file"]);
            (number_in(&self.dir, "memory.usage_in_bytes")?, files + directories)
        };
        Some(self.bytes.saturating_sub(used.saturating_sub(caches)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn caches_count_as_free_under_both_versions() {
        let dir = tempfile::tempdir().unwrap();
        let stat = "anon 1\nactive_file 10\ninactive_file 20\nslab_reclaimable 5\ntotal_active_file 100\n";
        let numbers =
            [("memory.current", "900"), ("memory.usage_in_bytes", "800"), ("memory.kmem.usage_in_bytes", "70")];
        for (name, text) in numbers.into_iter().chain([("memory.stat", stat)]) {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let free = |is_v2| MemoryLimit { bytes: 1_000, dir: dir.path().into(), is_v2 }.free_bytes();
        assert_eq!([free(true), free(false)], [Some(135), Some(350)]);
    }
}
