//! Tells what a failed attempt has made in `WORK_DIR` from what was there before, and removes it.
//!
//! A full list after every success would cost too much. A short one settles most cases exactly, and the files' birth
//! times settle the rest. What neither settles stays.

use crate::container::{HostPath, PathMap};
use crate::files::remove_all;
use crate::processes::{Mark, descendants, open_files};
use rustix::fs::{FileType, Mode, OFlags, RawDir};
use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

const MOST_ENTRIES: usize = 64;
const MOST_DIRECTORIES: usize = 4;
/// File times come from a clock that may be a whole tick of the kernel behind.
const CLOCK_LAG: Duration = Duration::from_millis(10);
const PROBE: &str = ".scalebox-clock";

/// What `WORK_DIR` held after the last run whose files stay.
pub struct Inventory {
    taken: SystemTime,
    entries: HashSet<PathBuf>,
    /// The directories of which all entries are listed. None where `WORK_DIR` was empty.
    complete: Option<Vec<PathBuf>>,
}

impl Inventory {
    pub fn empty() -> Self {
        Self { taken: SystemTime::now(), entries: HashSet::new(), complete: None }
    }

    pub fn take(root: &Path) -> Self {
        let (mut inventory, mut pending) = (Self::empty(), VecDeque::from([root.to_owned()]));
        let mut complete = Vec::new();
        while complete.len() < MOST_DIRECTORIES
            && let Some(directory) = pending.pop_front()
            && inventory.list(&directory, &mut pending) == Ok(true)
        {
            complete.push(directory);
        }
        Self { complete: Some(complete), ..inventory }
    }

    /// Adds a directory's entries, and says whether all of them fitted.
    fn list(&mut self, directory: &Path, subdirectories: &mut VecDeque<PathBuf>) -> rustix::io::Result<bool> {
        let opened = rustix::fs::open(directory, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(opened, &mut buffer);
        while self.entries.len() < MOST_ENTRIES {
            let Some(entry) = entries.next().transpose()? else { return Ok(true) };
            let name = entry.file_name().to_bytes();
            if name != b"." && name != b".." {
                let path = directory.join(OsStr::from_bytes(name));
                subdirectories.extend((entry.file_type() == FileType::Directory).then(|| path.clone()));
                self.entries.insert(path);
            }
        }
        Ok(false)
    }

    /// Removes what has been made since, by an attempt that began at `started`. Says whether there was anything.
    ///
    /// The slot's daemons, which carry `daemon_mark`, and a resident script live on and may have made files too.
    pub fn restore(&self, root: &Path, started: SystemTime, daemon_mark: Mark, mounts: &PathMap) -> bool {
        let others = descendants();
        let has_daemons = others.iter().any(|&pid| Mark::of_process(pid) == Some(daemon_mark));
        let in_use: Vec<_> = others.into_iter().flat_map(open_files).collect();
        let has_birth_times = has_birth_times(root);
        let is_new = |path: &Path, directory: &PathBuf, found: &Metadata| {
            let born = found.created().ok().filter(|_| has_birth_times);
            let is_unlisted = self.complete.as_ref().is_none_or(|complete| complete.contains(directory));
            let is_a_daemons = found.file_type().is_socket() || born.is_some_and(|born| born + CLOCK_LAG < started);
            let is_anothers = (has_daemons && is_a_daemons) || in_use.iter().any(|open| open.starts_with(path));
            !self.entries.contains(path) && (is_unlisted || born.is_some_and(|born| born > self.taken)) && !is_anothers
        };
        let device = root.metadata().map(|found| found.dev()).ok();
        let (mut pending, mut has_removed) = (vec![root.to_owned()], false);
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
                let (path, Ok(found)) = (entry.path(), entry.metadata()) else { continue };
                let is_mounted =
                    (found.is_dir() && Some(found.dev()) != device) || mounts.locate(&path) == HostPath::Protected;
                if is_mounted {
                    continue;
                }
                if is_new(&path, &directory, &found) {
                    has_removed |= remove_all(&path).is_ok();
                } else if found.is_dir() && !has_daemons {
                    pending.push(path);
                }
            }
        }
        has_removed
    }
}

/// Whether birth times here follow this host's clock. Some file systems keep none, and a file server's follow its own.
fn has_birth_times(root: &Path) -> bool {
    let (probe, before) = (root.join(PROBE), SystemTime::now());
    let born = fs::File::create_new(&probe).and_then(|file| file.metadata()?.created());
    let after = SystemTime::now();
    let _ = fs::remove_file(probe);
    born.is_ok_and(|born| (before - CLOCK_LAG..=after).contains(&born))
}
