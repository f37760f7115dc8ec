//! The size of a directory tree, kept exact by inotify at a cost that follows the changes, not the files.

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Entries of new directories that one refresh may read. More than that is a job for a new scan.
const REFRESH_ENTRIES: usize = 5_000;
const REFRESH_ROUNDS: usize = 3;
/// A long scan empties the kernel's queue of events this often.
const ENTRIES_BETWEEN_READS: usize = 1_024;

type Watch = i32;
type Entry = (Watch, OsString);

struct Directory {
    path: PathBuf,
    entry: Option<Entry>,
    /// Sizes by a keyed hash of the name, which keeps a million files in some 30 MB. Empty files are left out.
    files: HashMap<u64, u64>,
    subdirectories: HashMap<OsString, Watch>,
}

pub struct Tree {
    root: PathBuf,
    root_identity: (u64, u64),
    inotify: OwnedFd,
    directories: HashMap<Watch, Directory>,
    changed: HashSet<Entry>,
    hasher: RandomState,
    bytes: u64,
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().filter(Metadata::is_dir).map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Methods give None when the table can no longer be trusted.
impl Tree {
    /// None where events cannot keep up with the tree: on a shared file system, or past the kernel's limits.
    pub fn scan(root: &Path) -> Option<Self> {
        if scalebox_outside::is_on_network(root).ok()? {
            return None;
        }
        let mut tree = Self {
            root: root.into(),
            root_identity: identity(root)?,
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?,
            directories: HashMap::new(),
            changed: HashSet::new(),
            hasher: RandomState::new(),
            bytes: 0,
        };
        tree.add_directories(vec![(root.into(), None)], usize::MAX)?;
        tree.catch_up(usize::MAX).map(|()| tree)
    }

    pub fn descriptor(&self) -> RawFd {
        self.inotify.as_raw_fd()
    }

    /// The size, with every change that was made before this call.
    pub fn refresh(&mut self) -> Option<u64> {
        identity(&self.root).filter(|now| *now == self.root_identity)?;
        self.catch_up(REFRESH_ENTRIES).map(|()| self.bytes)
    }

    /// A file that is renamed during one round is seen in the next.
    fn catch_up(&mut self, most_entries: usize) -> Option<()> {
        for _ in 0..REFRESH_ROUNDS {
            self.read_events()?;
            let changed = std::mem::take(&mut self.changed);
            if changed.is_empty() {
                break;
            }
            changed.iter().for_each(|entry| self.forget(entry));
            let mut new_directories = Vec::new();
            for entry in changed {
                let path = self.directories.get(&entry.0).map(|directory| directory.path.join(&entry.1));
                if let Some(Ok(metadata)) = path.map(fs::symlink_metadata) {
                    new_directories.extend(self.note(entry, &metadata));
                }
            }
            self.add_directories(new_directories, most_entries)?;
        }
        Some(())
    }

    fn read_events(&mut self) -> Option<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let is_root = self.directories.get(&event.wd()).is_some_and(|directory| directory.entry.is_none());
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW)
                || (is_root && event.events().contains(ReadFlags::IGNORED))
            {
                return None;
            }
            self.changed.extend(event.file_name().map(|name| (event.wd(), OsStr::from_bytes(name.to_bytes()).into())));
        }
        Some(())
    }

    /// Counts a file. A directory is returned, for the caller to read.
    fn note(&mut self, entry: Entry, metadata: &Metadata) -> Option<(PathBuf, Option<Entry>)> {
        let directory = self.directories.get_mut(&entry.0)?;
        if metadata.is_dir() {
            return Some((directory.path.join(&entry.1), Some(entry)));
        }
        if metadata.len() > 0 {
            let earlier = directory.files.insert(self.hasher.hash_one(&entry.1), metadata.len());
            self.bytes = self.bytes.wrapping_add(metadata.len()).wrapping_sub(earlier.unwrap_or(0));
        }
        None
    }

    fn forget(&mut self, (watch, name): &Entry) {
        let Some(directory) = self.directories.get_mut(watch) else { return };
        self.bytes = self.bytes.wrapping_sub(directory.files.remove(&self.hasher.hash_one(name)).unwrap_or(0));
        let mut gone = Vec::from_iter(directory.subdirectories.remove(name));
        while let Some(watch) = gone.pop() {
            let Some(directory) = self.directories.remove(&watch) else { continue };
            let _ = inotify::remove_watch(&self.inotify, watch);
            self.bytes = directory.files.values().fold(self.bytes, |bytes, size| bytes.wrapping_sub(*size));
            gone.extend(directory.subdirectories.into_values());
        }
    }

    /// Each directory is watched before it is read, so that no change falls between the two.
    fn add_directories(&mut self, mut pending: Vec<(PathBuf, Option<Entry>)>, most_entries: usize) -> Option<()> {
        let changes = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MODIFY | WatchFlags::MOVE;
        let mut entries = 0;
        while let Some((path, entry)) = pending.pop() {
            if entry.as_ref().is_some_and(|(parent, _)| !self.directories.contains_key(parent)) {
                continue;
            }
            let watch =
                match inotify::add_watch(&self.inotify, &path, changes | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK)
                {
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if entry.is_some() => continue,
                    other => other.ok()?,
                };
            if let Some(known) = self.directories.get(&watch) {
                // The directory has just been moved here, and that event is not read yet.
                self.forget(&known.entry.clone()?);
                pending.push((path, entry));
                continue;
            }
            if let Some((parent, name)) = &entry {
                self.directories.get_mut(parent)?.subdirectories.insert(name.clone(), watch);
            }
            let listing = fs::read_dir(&path).into_iter().flatten().flatten();
            self.directories
                .insert(watch, Directory { path, entry, files: HashMap::new(), subdirectories: HashMap::new() });
            for found in listing {
                pending.extend(
                    found.metadata().ok().and_then(|metadata| self.note((watch, found.file_name()), &metadata)),
                );
                entries += 1;
                if entries % ENTRIES_BETWEEN_READS == 0 {
                    self.read_events().filter(|()| entries < most_entries)?;
                }
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::{remove_all, total_bytes};

    #[test]
    fn the_size_follows_any_sequence_of_changes() {
        let outer = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(7);
        let roots = ["watched", "outside"].map(|name| outer.path().join(name));
        roots.iter().for_each(|root| fs::create_dir(root).unwrap());
        let mut tree = Tree::scan(&roots[0]).unwrap();
        let mut largest = 0;
        for step in 0..3000 {
            let mut path = || {
                let root = roots[usize::from(random.u8(..4) == 0)].clone();
                (0..random.usize(1..4)).fold(root, |path, _| path.join(random.u8(..3).to_string()))
            };
            let (first, second) = (path(), path());
            // Many of these fail, as when a file stands where a directory is needed.
            let _ = match random.u8(..8) {
                0..2 => fs::create_dir_all(first),
                2..5 => fs::write(first, vec![0; random.usize(..500)]),
                5..7 => fs::rename(first, second),
                _ => remove_all(&first),
            };
            if random.u8(..4) == 0 {
                let expected = total_bytes(&roots[0]).unwrap();
                assert_eq!(tree.refresh(), Some(expected), "step {step}");
                largest = largest.max(expected);
            }
        }
        assert!(largest > 1000);
    }

    #[test]
    fn a_root_that_is_made_anew_needs_a_new_scan() {
        let root = tempfile::tempdir().unwrap();
        let mut tree = Tree::scan(root.path()).unwrap();
        fs::remove_dir(root.path()).unwrap();
        fs::create_dir(root.path()).unwrap();
        assert_eq!(tree.refresh(), None);
    }
}
