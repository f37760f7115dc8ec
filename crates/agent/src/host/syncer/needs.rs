//! Which file systems a success must wait for.
//!
//! Linux tells a user how much a process has written, but not where, and nothing of what it has renamed, linked or
//! deleted. So the runner's count is combined with the activity seen on the host's disks. Other processes' activity
//! shows too, which costs a needless sync and loses nothing.

use super::activity::{DiskActivity, Observation};
use super::mounts::{Device, Kind, lacks_journal};
use crate::wire::Writes;
use scalebox_model::{ModuleId, Text};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How long a result waits for a file system that its task shows no sign of having used.
const DISK_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer, since activity on a cluster's file system cannot be observed.
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(60);
/// A hard link or a change of mode may leave no trace at all. So each slot syncs at least this often as a precaution.
const PRECAUTION_INTERVAL: Duration = Duration::from_secs(1);
const PRECAUTION_TIMEOUT: Duration = Duration::from_millis(200);
/// A precaution is not worth writing this much scratch to the disk.
const LARGE_SCRATCH_BYTES: u64 = 1 << 20;
/// An append to a page that waits for the disk already is not counted. So for this long after one task of a module
/// has written, the others are taken to have too.
const WRITER_TIME: Duration = Duration::from_secs(1);
/// With no journal, ext4 counts the bitmaps, inode and directory of a new file as written by its maker.
const UNJOURNALED_BYTES_PER_FILE: u64 = 32 << 10;

/// What is known of a run that has succeeded.
pub struct SuccessfulRun {
    pub module: ModuleId,
    /// The last observation before the run started.
    pub since: Observation,
    pub writes: Writes,
    /// Another task had the same `VTASK_DIR` meanwhile, so what is new there may not be this one's.
    pub shared_scratch: bool,
    /// The run's success deletes files outside the host's scratch.
    pub removes_inputs: bool,
}

pub struct SyncNeed {
    pub device: Device,
    /// One file and the directories that lead to it. None is the whole file system.
    pub file: Option<Vec<PathBuf>>,
    /// None waits for as long as it takes.
    pub timeout: Option<Duration>,
    pub is_precaution: bool,
}

pub struct SyncPolicy {
    /// The file system that holds `VTASK_DIR` and `WORK_DIR`.
    scratch: Option<Device>,
    bytes_per_file: u64,
    writers: BTreeMap<ModuleId, Instant>,
}

fn path_of(text: &Text) -> &Path {
    OsStr::from_bytes(&text.0).as_ref()
}

impl SyncPolicy {
    pub fn new(activity: &DiskActivity, scratch: &Path) -> Self {
        let scratch = activity.mounts.holding(scratch).map(|mount| mount.device);
        let bytes_per_file = if scratch.is_some_and(lacks_journal) { UNJOURNALED_BYTES_PER_FILE } else { 0 };
        Self { scratch, bytes_per_file, writers: BTreeMap::new() }
    }

    /// `last_sync` is when a result of the run's slot last waited for a sync.
    pub fn needs(
        &mut self,
        run: &SuccessfulRun,
        activity: &DiskActivity,
        last_sync: Option<Instant>,
        now: Instant,
    ) -> Vec<SyncNeed> {
        let writes = &run.writes;
        let scratch_bytes = if run.shared_scratch { 0 } else { writes.scratch_bytes };
        let explained = writes.bytes_known + scratch_bytes + writes.known_files * self.bytes_per_file;
        let unexplained = writes.bytes.saturating_sub(explained);
        if unexplained > 0 {
            self.writers.retain(|_, last| now - *last < WRITER_TIME);
            self.writers.insert(run.module, now);
        } else if !writes.declared.is_empty() && !writes.has_other_changes && !run.removes_inputs {
            return writes.declared.iter().filter_map(|path| declared_file(path_of(path), activity)).collect();
        }
        let has_data =
            run.removes_inputs || self.writers.get(&run.module).is_some_and(|last| now - *last < WRITER_TIME);
        let is_explained = |device: &Device| scratch_bytes > 0 && Some(*device) == self.scratch;
        let has_written = has_data
            || writes.has_other_changes
            || activity.renamed > run.since
            || activity.disks.iter().any(|(device, disk)| disk.files_changed > run.since && !is_explained(device));
        let takes_precaution =
            last_sync.is_none_or(|last| now - last >= PRECAUTION_INTERVAL) && scratch_bytes < LARGE_SCRATCH_BYTES;

        let mut timeout = BTreeMap::new();
        if has_written {
            let of_disks = activity.disks.iter();
            timeout
                .extend(of_disks.map(|(device, disk)| (*device, (disk.changed <= run.since).then_some(DISK_TIMEOUT))));
            let clusters = activity.mounts.all.iter().filter(|mount| mount.kind == Kind::Cluster && has_data);
            timeout.extend(clusters.map(|mount| (mount.device, Some(CLUSTER_TIMEOUT))));
        } else if takes_precaution {
            timeout.extend(activity.disks.keys().map(|device| (*device, Some(PRECAUTION_TIMEOUT))));
        }
        let used =
            writes.used_paths.iter().chain(&writes.declared).filter_map(|path| activity.mounts.holding(path_of(path)));
        // Some cluster file systems have a cache of their own, whose writes the kernel does not count.
        let used = used.filter(|mount| mount.kind == Kind::Cluster || has_written && mount.kind != Kind::NeedsNoSync);
        timeout.extend(used.map(|mount| (mount.device, None)));
        let need = |(device, timeout)| SyncNeed { device, file: None, timeout, is_precaution: !has_written };
        timeout.into_iter().map(need).collect()
    }
}

fn declared_file(path: &Path, activity: &DiskActivity) -> Option<SyncNeed> {
    let mount = activity.mounts.holding(path).filter(|mount| mount.kind != Kind::NeedsNoSync)?;
    // The task may have made any of the directories.
    let paths = path.ancestors().take_while(|path| path.starts_with(&mount.point)).map(Into::into).collect();
    Some(SyncNeed { device: mount.device, file: Some(paths), timeout: None, is_precaution: false })
}

#[cfg(test)]
mod tests {
    use super::super::mounts::{MountEntry, MountTable};
    use super::*;

    const ROOT: Device = (8, 0);
    const DATA: Device = (8, 16);
    const LUSTRE: Device = (0, 50);
    const SINCE: Observation = 10;

    /// A host on which nothing has changed since the run began.
    fn host() -> DiskActivity {
        let mut activity = DiskActivity::new(MountTable::read().unwrap(), None);
        let mounts = [
            ("/", ROOT, Kind::Disk),
            ("/data", DATA, Kind::Disk),
            ("/lustre", LUSTRE, Kind::Cluster),
            ("/dev/shm", (0, 51), Kind::NeedsNoSync),
            ("/nfs", (0, 52), Kind::Other),
        ];
        activity.mounts.all =
            mounts.map(|(point, device, kind)| MountEntry { point: point.into(), device, kind }).into();
        activity.disks = [ROOT, DATA].map(|device| (device, Default::default())).into();
        activity
    }

    fn run(writes: Writes) -> SuccessfulRun {
        let writes = Writes { used_paths: vec!["/home/ada".into()], ..writes };
        SuccessfulRun { module: ModuleId(1), since: SINCE, writes, shared_scratch: false, removes_inputs: false }
    }

    fn policy() -> SyncPolicy {
        SyncPolicy { scratch: Some(ROOT), bytes_per_file: 0, writers: BTreeMap::new() }
    }

    /// In a slot that has just synced.
    fn waits(policy: &mut SyncPolicy, run: &SuccessfulRun, activity: &DiskActivity) -> Vec<(Device, Option<Duration>)> {
        let now = Instant::now();
        policy.needs(run, activity, Some(now), now).iter().map(|need| (need.device, need.timeout)).collect()
    }

    #[test]
    fn a_run_that_wrote_nothing_or_only_scratch_waits_for_nothing() {
        let mut activity = host();
        assert_eq!(waits(&mut policy(), &run(Writes::default()), &activity), []);
        assert_eq!(
            waits(&mut policy(), &run(Writes { bytes: 4096, bytes_known: 4096, ..Writes::default() }), &activity),
            []
        );
        activity.disks.get_mut(&ROOT).unwrap().files_changed = SINCE + 1;
        let scratch = || run(Writes { bytes: 1 << 30, scratch_bytes: 1 << 30, ..Writes::default() });
        assert!(policy().needs(&scratch(), &activity, None, Instant::now()).is_empty());
        assert!(
            waits(&mut policy(), &SuccessfulRun { shared_scratch: true, ..scratch() }, &activity)
                .contains(&(ROOT, None))
        );
    }

    #[test]
    fn only_file_systems_that_seem_used_are_waited_for_without_limit() {
        let (mut activity, writer) = (host(), run(Writes { bytes: 4096, ..Writes::default() }));
        let expected = [(LUSTRE, Some(CLUSTER_TIMEOUT)), (ROOT, None), (DATA, Some(DISK_TIMEOUT))];
        assert_eq!(waits(&mut policy(), &writer, &activity), expected);
        activity.disks.get_mut(&DATA).unwrap().changed = SINCE + 1;
        assert!(waits(&mut policy(), &writer, &activity).contains(&(DATA, None)));
    }

    #[test]
    fn a_rename_or_a_writing_sibling_makes_a_run_wait() {
        let (mut activity, mut of_writers, idle) = (host(), policy(), run(Writes::default()));
        waits(&mut of_writers, &run(Writes { bytes: 4096, ..Writes::default() }), &activity);
        assert!(waits(&mut of_writers, &idle, &activity).contains(&(ROOT, None)));
        activity.renamed = SINCE + 1;
        assert!(waits(&mut policy(), &idle, &activity).contains(&(ROOT, None)));
    }

    #[test]
    fn declared_files_are_synced_alone_unless_more_was_written() {
        let declared = || vec!["/data/a/out".into(), "/dev/shm/passing".into()];
        let wrote = |bytes| run(Writes { bytes, bytes_known: 4096, declared: declared(), ..Writes::default() });
        let needs = policy().needs(&wrote(4096), &host(), None, Instant::now());
        let files: Vec<_> = needs.into_iter().map(|need| need.file).collect();
        assert_eq!(files, [Some(["/data/a/out", "/data/a", "/data"].map(PathBuf::from).into())]);
        assert!(policy().needs(&wrote(8192), &host(), None, Instant::now()).iter().all(|need| need.file.is_none()));
    }
}
