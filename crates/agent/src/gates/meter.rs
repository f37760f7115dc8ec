//! How much one directory under a quota holds.

use super::tree::Tree;
use crate::files::total_bytes;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Where the tree cannot be watched, a task waits for a fresh scan unless scans take longer than this.
const LONGEST_AWAITED_SCAN: Duration = Duration::from_secs(1);

pub struct Scan {
    pub dir: PathBuf,
    pub tree: Option<Tree>,
    bytes: u64,
    started: Instant,
    took: Duration,
}

impl Scan {
    pub fn run(dir: PathBuf) -> Self {
        let started = Instant::now();
        let mut tree = Tree::scan(&dir);
        let bytes = tree.as_mut().and_then(Tree::refresh).unwrap_or_else(|| {
            tree = None;
            total_bytes(&dir).unwrap_or(0)
        });
        Self { dir, tree, bytes, started, took: started.elapsed() }
    }
}

#[derive(Default)]
pub struct DirMeter {
    last: Option<Scan>,
    is_scanning: bool,
    /// Reservations of tasks that have ended since the last scan began, and since the running one began.
    unseen_bytes: (u64, u64),
}

impl DirMeter {
    /// The size at some time after `asked`, or with `may_be_stale` an estimate where scans are slow. With None the answer
    /// waits for a scan.
    pub fn usage(
        &mut self,
        dir: &Path,
        asked: Instant,
        may_be_stale: bool,
        start_scan: impl FnOnce(PathBuf),
    ) -> Option<u64> {
        if let Some(bytes) = self.follow_changes() {
            return Some(bytes);
        }
        if !dir.exists() {
            return Some(0);
        }
        let is_slow = |scan: &&Scan| may_be_stale && scan.took > LONGEST_AWAITED_SCAN;
        let is_fresh =
            |scan: &&Scan| scan.started >= asked || (is_slow(scan) && scan.started.elapsed() < 2 * scan.took);
        if self.last.as_ref().filter(is_fresh).is_none() && !self.is_scanning {
            (self.is_scanning, self.unseen_bytes.1) = (true, 0);
            start_scan(dir.into());
        }
        let usable = self.last.as_ref().filter(|scan| is_fresh(scan) || is_slow(scan))?;
        Some(usable.bytes.saturating_add(self.unseen_bytes.0))
    }

    /// The size, if the tree is watched.
    pub fn follow_changes(&mut self) -> Option<u64> {
        let bytes = self.last.as_mut()?.tree.as_mut()?.refresh();
        if bytes.is_none() {
            self.last = None;
        }
        bytes
    }

    pub fn task_ended(&mut self, reserved_bytes: u64) {
        let (last, running) = self.unseen_bytes;
        self.unseen_bytes = (last.saturating_add(reserved_bytes), running.saturating_add(reserved_bytes));
    }

    pub fn scanned(&mut self, scan: Scan) {
        (self.last, self.is_scanning, self.unseen_bytes.0) = (Some(scan), false, self.unseen_bytes.1);
    }
}
