//! What the runner can tell of a run's writes: how much, and what part of it needs no sync of a whole file system.

use crate::wire::{RunnerConfig, Writes};
use rustix::time::{ClockId, clock_gettime};
use scalebox_model::Text;
use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// With more than these, the whole file system is synced.
const MOST_DECLARED_FILES: usize = 64;
const MOST_SCRATCH_ENTRIES: usize = 256;
/// How often a resident script's processes are listed anew.
const LISTING_INTERVAL: Duration = Duration::from_millis(100);

/// As the kernel counts a file that was written once: in whole pages, and without its holes.
fn counted_bytes(file: &Metadata) -> u64 {
    file.len().min(file.blocks() * 512).next_multiple_of(rustix::param::page_size() as u64)
}

/// None for a path that exists only in the slot's container.
fn on_host(config: &RunnerConfig, path: &Path) -> Option<Text> {
    Some(Text(config.paths.to_host.on_host(path)?.into_os_string().into_vec()))
}

impl Writes {
    pub fn unknown(config: &RunnerConfig) -> Self {
        let mut writes = Self { has_other_changes: true, ..Self::default() };
        writes.add_start_dir(config);
        writes
    }

    /// Counts one of the files in `WORK_DIR` that the runner reads and deletes.
    pub fn add_work_file(&mut self, path: &Path) {
        self.bytes_known += path.symlink_metadata().map_or(0, |file| counted_bytes(&file));
        self.known_files += 1;
    }

    pub fn declare(&mut self, config: &RunnerConfig, named: &Path) {
        // A script may also name what it has sent elsewhere.
        let Ok(file) = named.symlink_metadata() else { return };
        let path = named.canonicalize().ok().and_then(|path| on_host(config, &path));
        match path {
            Some(path) if self.declared.contains(&path) => {}
            Some(path) if file.is_file() && self.declared.len() < MOST_DECLARED_FILES => {
                self.bytes_known += counted_bytes(&file);
                self.known_files += 1;
                self.declared.push(path);
            }
            path => {
                self.has_other_changes = true;
                self.used_paths.extend(path.filter(|_| self.used_paths.len() < MOST_DECLARED_FILES));
            }
        }
    }

    fn add_start_dir(&mut self, config: &RunnerConfig) {
        self.used_paths.extend(std::env::current_dir().ok().and_then(|path| on_host(config, &path)));
    }
}

/// The state of a task's files just before its process starts.
pub struct Baseline {
    /// By the clock that stamps files.
    time: (i64, i64),
    body: PathBuf,
    vtask_dir: Option<(PathBuf, HashMap<u64, u64>)>,
}

impl Baseline {
    pub fn take(body: &Text, vtask_dir: Option<PathBuf>) -> Self {
        let time = clock_gettime(ClockId::RealtimeCoarse);
        let vtask_dir = vtask_dir.and_then(|dir| file_sizes(&dir).map(|sizes| (dir, sizes)));
        Self { time: (time.tv_sec, time.tv_nsec), body: OsStr::from_bytes(&body.0).into(), vtask_dir }
    }

    /// `bytes` is what the kernel has counted for the task's processes.
    pub fn complete(self, config: &RunnerConfig, bytes: u64, writes: &mut Writes) {
        writes.bytes = bytes;
        writes.add_start_dir(config);
        if let Some((dir, before)) = self.vtask_dir.filter(|_| bytes > 0) {
            for (inode, size) in file_sizes(&dir).unwrap_or_default() {
                writes.scratch_bytes += size.saturating_sub(before.get(&inode).copied().unwrap_or(0));
                writes.known_files += u64::from(!before.contains_key(&inode));
            }
        }
        // A body often names the file that the task works on. A new link to it, or a new mode, shows only there.
        if let Ok(file) = self.body.metadata() {
            writes.has_other_changes |= (file.ctime(), file.ctime_nsec()) >= self.time;
            writes.used_paths.extend(self.body.canonicalize().ok().and_then(|path| on_host(config, &path)));
        }
    }
}

/// The size of each file by inode, leaving out those with a second name. None if there are too many to look at for each
/// task.
fn file_sizes(root: &Path) -> Option<HashMap<u64, u64>> {
    let (mut sizes, mut pending, mut seen) = (HashMap::new(), vec![root.to_owned()], 0);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            seen += 1;
            match entry.metadata() {
                _ if seen > MOST_SCRATCH_ENTRIES => return None,
                Ok(found) if found.is_dir() => pending.push(entry.path()),
                Ok(found) if found.nlink() == 1 => drop(sizes.insert(found.ino(), counted_bytes(&found))),
                _ => {}
            }
        }
    }
    Some(sizes)
}

/// Totals since a resident script started.
#[derive(Clone, Copy, Default)]
struct Totals {
    bytes: u64,
    bytes_known: u64,
    known_files: u64,
}

/// Counts the writes of a resident script, whose processes do not end with a task.
pub struct ResidentMeter {
    script: libc::pid_t,
    /// `/proc/PID/io` of the script and its descendants. Each includes the children that it has collected.
    counters: Vec<File>,
    listed: Option<Instant>,
    totals: Totals,
    /// For each task that has not been measured, the last totals from before it was asked.
    baselines: VecDeque<Totals>,
    /// What the `WORK_DIR` files of the answered tasks have declared.
    pub answered: Vec<Writes>,
}

impl ResidentMeter {
    pub fn new(script: libc::pid_t) -> Self {
        let (counters, listed, totals, baselines, answered) = Default::default();
        Self { script, counters, listed, totals, baselines, answered }
    }

    pub fn task_asked(&mut self) {
        self.baselines.push_back(self.totals);
    }

    /// The writes of the tasks answered since the last call. Each may have written anything since it was asked.
    pub fn measure(&mut self, config: &RunnerConfig) -> Vec<Writes> {
        let mut all = std::mem::take(&mut self.answered);
        // A slot's results leave in order, so only the first needs to name the start directory: the others wait behind
        // it.
        let Some(first) = all.first_mut() else { return all };
        first.add_start_dir(config);
        let bytes = self.read();
        self.totals.bytes = bytes.unwrap_or(self.totals.bytes);
        for writes in &all {
            self.totals.bytes_known += writes.bytes_known;
            self.totals.known_files += writes.known_files;
        }
        for writes in &mut all {
            let before = self.baselines.pop_front().expect("an answered task was asked");
            // The sum falls when a process leaves the script's tree, and then says only that something may have been
            // written.
            writes.bytes = self.totals.bytes.abs_diff(before.bytes);
            writes.bytes_known = self.totals.bytes_known - before.bytes_known;
            writes.known_files = self.totals.known_files - before.known_files;
            writes.has_other_changes |= bytes.is_none();
        }
        all
    }

    fn read(&mut self) -> Option<u64> {
        let is_fresh = self.listed.is_some_and(|time| time.elapsed() < LISTING_INTERVAL);
        is_fresh.then(|| self.sum()).flatten().or_else(|| {
            let open = |pid| File::open(format!("/proc/{pid}/io")).ok();
            self.counters = process_tree(self.script).into_iter().map(open).collect::<Option<_>>()?;
            self.listed = Some(Instant::now());
            self.sum()
        })
    }

    fn sum(&self) -> Option<u64> {
        let written = |counter: &File| {
            let mut text = [0; 512];
            let length = counter.read_at(&mut text, 0).ok()?;
            let mut lines = str::from_utf8(&text[..length]).ok()?.lines();
            lines.find_map(|line| line.strip_prefix("write_bytes: "))?.parse::<u64>().ok()
        };
        self.counters.iter().map(written).sum()
    }
}

/// The process and its descendants, found without a scan of all processes.
fn process_tree(root: libc::pid_t) -> Vec<libc::pid_t> {
    let (mut found, mut next) = (vec![root], 0);
    while let Some(parent) = found.get(next) {
        for thread in fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            found.extend(children.split_whitespace().filter_map(|pid| pid.parse::<libc::pid_t>().ok()));
        }
        next += 1;
    }
    found
}
