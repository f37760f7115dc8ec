//! Which file systems a success must wait for.
//!
//! Linux tells a user how much a process has written, but not where, and nothing of what it has renamed, linked or
//! deleted. So the runner's count is joined with the traces on the host. Other processes leave traces too, which
//! costs a needless sync and loses nothing.

use super::mounts::{Device, Kind, lacks_journal};
use super::traces::{Look, Traces};
use crate::wire::Writes;
use scalebox_model::{ModuleId, Text};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How long a result waits for a file system that its task shows no sign of having used.
const DISK_PATIENCE: Duration = Duration::from_secs(2);
/// Longer, since a cluster's file system shows no traces.
const CLUSTER_PATIENCE: Duration = Duration::from_secs(60);
/// A hard link or a change of mode may leave no trace at all. So each slot syncs at least this often as a precaution.
const PRECAUTION_INTERVAL: Duration = Duration::from_secs(1);
const PRECAUTION_PATIENCE: Duration = Duration::from_millis(200);
/// A precaution is not worth writing this much scratch to the disk.
const LARGE_SCRATCH_BYTES: u64 = 1 << 20;
/// An append to a page that waits for the disk already is not counted. So for this long after one task of a module
/// has written, the others are taken to have too.
const WRITER_TIME: Duration = Duration::from_secs(1);
/// With no journal, ext4 counts the bitmaps, inode and directory of a new file as written by its maker.
const UNJOURNALED_BYTES_PER_FILE: u64 = 32 << 10;

/// What is known of a run that has succeeded.
pub struct Run {
    pub module: ModuleId,
    /// The last look before it started.
    pub since: Look,
    pub writes: Writes,
    /// Another task had the same `VTASK_DIR` meanwhile, so what is new there may not be this one's.
    pub shared_scratch: bool,
    /// What its success deletes outside the host's scratch.
    pub removes_inputs: bool,
}

pub struct Need {
    pub device: Device,
    /// With the directories that lead to it. None is the whole file system.
    pub file: Option<Vec<PathBuf>>,
    /// None waits for as long as it takes.
    pub patience: Option<Duration>,
    pub is_precaution: bool,
}

pub struct Judge {
    /// Where `VTASK_DIR` and `WORK_DIR` are.
    scratch: Option<Device>,
    bytes_per_file: u64,
    writers: BTreeMap<ModuleId, Instant>,
}

fn path_of(text: &Text) -> &Path {
    OsStr::from_bytes(&text.0).as_ref()
}

impl Judge {
    pub fn new(traces: &Traces, scratch: &Path) -> Self {
        let scratch = traces.mounts.holding(scratch).map(|mount| mount.device);
        let bytes_per_file = if scratch.is_some_and(lacks_journal) { UNJOURNALED_BYTES_PER_FILE } else { 0 };
        Self { scratch, bytes_per_file, writers: BTreeMap::new() }
    }

    /// `last_sync` is when a result of the run's slot last waited for one.
    pub fn needs(&mut self, run: &Run, traces: &Traces, last_sync: Option<Instant>, now: Instant) -> Vec<Need> {
        let writes = &run.writes;
        let scratch_bytes = if run.shared_scratch { 0 } else { writes.scratch_bytes };
        let explained = writes.bytes_known + scratch_bytes + writes.known_files * self.bytes_per_file;
        let unexplained = writes.bytes.saturating_sub(explained);
        if unexplained > 0 {
            self.writers.retain(|_, last| now - *last < WRITER_TIME);
            self.writers.insert(run.module, now);
        } else if !writes.declared.is_empty() && !writes.has_other_changes && !run.removes_inputs {
            return writes.declared.iter().filter_map(|path| declared_file(path_of(path), traces)).collect();
        }
        let has_data =
            run.removes_inputs || self.writers.get(&run.module).is_some_and(|last| now - *last < WRITER_TIME);
        let is_explained = |device: &Device| scratch_bytes > 0 && Some(*device) == self.scratch;
        let has_written = has_data
            || writes.has_other_changes
            || traces.renamed > run.since
            || traces.disks.iter().any(|(device, disk)| disk.files_changed > run.since && !is_explained(device));
        let takes_precaution =
            last_sync.is_none_or(|last| now - last >= PRECAUTION_INTERVAL) && scratch_bytes < LARGE_SCRATCH_BYTES;

        let mut patience = BTreeMap::new();
        if has_written {
            let of_disks = traces.disks.iter();
            patience
                .extend(of_disks.map(|(device, disk)| (*device, (disk.changed <= run.since).then_some(DISK_PATIENCE))));
            let clusters = traces.mounts.all.iter().filter(|mount| mount.kind == Kind::Cluster && has_data);
            patience.extend(clusters.map(|mount| (mount.device, Some(CLUSTER_PATIENCE))));
        } else if takes_precaution {
            patience.extend(traces.disks.keys().map(|device| (*device, Some(PRECAUTION_PATIENCE))));
        }
        let used = writes.places.iter().chain(&writes.declared).filter_map(|path| traces.mounts.holding(path_of(path)));
        // Some cluster file systems have a cache of their own, whose writes the kernel does not count.
        let used = used.filter(|mount| mount.kind == Kind::Cluster || has_written && mount.kind != Kind::NeedsNoSync);
        patience.extend(used.map(|mount| (mount.device, None)));
        let need = |(device, patience)| Need { device, file: None, patience, is_precaution: !has_written };
        patience.into_iter().map(need).collect()
    }
}

fn declared_file(path: &Path, traces: &Traces) -> Option<Need> {
    let mount = traces.mounts.holding(path).filter(|mount| mount.kind != Kind::NeedsNoSync)?;
    // The task may have made any of the directories.
    let paths = path.ancestors().take_while(|path| path.starts_with(&mount.point)).map(Into::into).collect();
    Some(Need { device: mount.device, file: Some(paths), patience: None, is_precaution: false })
}

#[cfg(test)]
mod tests {
    use super::super::mounts::{Mount, Mounts};
    use super::*;

    const ROOT: Device = (8, 0);
    const DATA: Device = (8, 16);
    const LUSTRE: Device = (0, 50);
    const SINCE: Look = 10;

    /// A host on which nothing has changed since the run began.
    fn host() -> Traces {
        let mut traces = Traces::new(Mounts::read().unwrap(), None);
        let mounts = [
            ("/", ROOT, Kind::Disk),
            ("/data", DATA, Kind::Disk),
            ("/lustre", LUSTRE, Kind::Cluster),
            ("/dev/shm", (0, 51), Kind::NeedsNoSync),
            ("/nfs", (0, 52), Kind::Other),
        ];
        traces.mounts.all = mounts.map(|(point, device, kind)| Mount { point: point.into(), device, kind }).into();
        traces.disks = [ROOT, DATA].map(|device| (device, Default::default())).into();
        traces
    }

    fn run(writes: Writes) -> Run {
        let writes = Writes { places: vec!["/home/ada".into()], ..writes };
        Run { module: ModuleId(1), since: SINCE, writes, shared_scratch: false, removes_inputs: false }
    }

    fn judge() -> Judge {
        Judge { scratch: Some(ROOT), bytes_per_file: 0, writers: BTreeMap::new() }
    }

    /// In a slot that has just synced.
    fn waits(judge: &mut Judge, run: &Run, traces: &Traces) -> Vec<(Device, Option<Duration>)> {
        let now = Instant::now();
        judge.needs(run, traces, Some(now), now).iter().map(|need| (need.device, need.patience)).collect()
    }

    #[test]
    fn a_run_that_wrote_nothing_or_only_scratch_waits_for_nothing() {
        let mut traces = host();
        assert_eq!(waits(&mut judge(), &run(Writes::default()), &traces), []);
        assert_eq!(
            waits(&mut judge(), &run(Writes { bytes: 4096, bytes_known: 4096, ..Writes::default() }), &traces),
            []
        );
        traces.disks.get_mut(&ROOT).unwrap().files_changed = SINCE + 1;
        let scratch = || run(Writes { bytes: 1 << 30, scratch_bytes: 1 << 30, ..Writes::default() });
        assert!(judge().needs(&scratch(), &traces, None, Instant::now()).is_empty());
        assert!(waits(&mut judge(), &Run { shared_scratch: true, ..scratch() }, &traces).contains(&(ROOT, None)));
    }

    #[test]
    fn only_file_systems_that_seem_used_are_waited_for_without_limit() {
        let (mut traces, writer) = (host(), run(Writes { bytes: 4096, ..Writes::default() }));
        let expected = [(LUSTRE, Some(CLUSTER_PATIENCE)), (ROOT, None), (DATA, Some(DISK_PATIENCE))];
        assert_eq!(waits(&mut judge(), &writer, &traces), expected);
        traces.disks.get_mut(&DATA).unwrap().changed = SINCE + 1;
        assert!(waits(&mut judge(), &writer, &traces).contains(&(DATA, None)));
    }

    #[test]
    fn a_rename_or_a_writing_sibling_makes_a_run_wait() {
        let (mut traces, mut of_writers, idle) = (host(), judge(), run(Writes::default()));
        waits(&mut of_writers, &run(Writes { bytes: 4096, ..Writes::default() }), &traces);
        assert!(waits(&mut of_writers, &idle, &traces).contains(&(ROOT, None)));
        traces.renamed = SINCE + 1;
        assert!(waits(&mut judge(), &idle, &traces).contains(&(ROOT, None)));
    }

    #[test]
    fn declared_files_are_synced_alone_unless_more_was_written() {
        let declared = || vec!["/data/a/out".into(), "/dev/shm/passing".into()];
        let wrote = |bytes| run(Writes { bytes, bytes_known: 4096, declared: declared(), ..Writes::default() });
        let needs = judge().needs(&wrote(4096), &host(), None, Instant::now());
        let files: Vec<_> = needs.into_iter().map(|need| need.file).collect();
        assert_eq!(files, [Some(["/data/a/out", "/data/a", "/data"].map(PathBuf::from).into())]);
        assert!(judge().needs(&wrote(8192), &host(), None, Instant::now()).iter().all(|need| need.file.is_none()));
    }
}
