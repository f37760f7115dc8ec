//! Tells whether a file or directory is as it was, with as little reading as is safe.

use rustix::fs::OFlags;
use scalebox_model::{ResultHash, limits};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_128};

/// A file that has changed this recently may change again with no sign in its times. Some file systems count in seconds.
const TOO_NEW_SECONDS: i64 = 2;
/// Reading a file of this size costs little more than opening it.
const SMALL_BYTES: u64 = 16 << 10;
const BUFFER_BYTES: usize = 256 << 10;
const MOST_REMEMBERED: usize = 4_096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of its inode, size and times. None if they cannot vouch for the content.
    stamp: Option<u64>,
    /// Of its bytes, or for a large file of its size and modification time.
    pub content: ResultHash,
    /// A file's modification time in nanoseconds. It shows that a task has written the same bytes again.
    pub modified: i64,
}

/// Which entries of a directory count.
pub type Filter<'a> = &'a dyn Fn(&Path) -> bool;

/// Takes fingerprints. It remembers recent ones, so that a file which many tasks use is read once.
#[derive(Default)]
pub struct Fingerprinter {
    contents: HashMap<u64, ResultHash>,
    buffer: Vec<u8>,
    /// Whether an earlier fingerprint was of no use for a file that was not small, and the new one will be.
    pub has_better_stamp: bool,
}

/// Opening makes NFS ask its server for the attributes. A named pipe must not make it wait.
fn open(path: &Path) -> io::Result<(File, Metadata)> {
    let file = File::options().read(true).custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32).open(path)?;
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

fn hash_of_numbers(numbers: &[i64]) -> u128 {
    let mut bytes = [0; 48];
    bytes.chunks_mut(8).zip(numbers).for_each(|(room, number)| room.copy_from_slice(&number.to_le_bytes()));
    xxh3_128(&bytes)
}

fn stamp_of(file: &Metadata) -> Option<u64> {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64);
    let numbers =
        [file.ino() as i64, file.len() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    (file.ctime() + TOO_NEW_SECONDS < now).then(|| hash_of_numbers(&numbers) as u64)
}

/// Visits what lies under a directory, in sorted order and through links. Only a regular file is opened.
fn walk(
    root: &Path,
    filter: Filter,
    mut visit: impl FnMut(&OsStr, Option<(File, Metadata)>) -> io::Result<()>,
) -> io::Result<()> {
    let identity = |found: &Metadata| (found.dev(), found.ino());
    let mut pending = vec![(root.to_owned(), vec![identity(&root.metadata()?)])];
    while let Some((dir, above)) = pending.pop() {
        let mut paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        for path in paths.into_iter().filter(|path| filter(path)) {
            let found = path.metadata().ok();
            let file = found.as_ref().is_some_and(Metadata::is_file).then(|| open(&path)).transpose()?;
            visit(path.strip_prefix(root).unwrap_or(&path).as_os_str(), file)?;
            // A link may lead back up.
            if let Some(inner) = found.filter(|found| found.is_dir() && !above.contains(&identity(found))) {
                pending.push((path, [&above[..], &[identity(&inner)]].concat()));
            }
        }
    }
    Ok(())
}

fn add_name(hasher: &mut Xxh3Default, name: &OsStr) {
    hasher.update(&xxh3_64(name.as_encoded_bytes()).to_le_bytes());
}

impl Fingerprinter {
    /// A pipe or a device has no fingerprint, and gives `Unsupported`.
    pub fn take(&mut self, path: &Path, earlier: Option<Fingerprint>) -> io::Result<Fingerprint> {
        self.take_filtered(path, earlier, &|_| true)
    }

    pub fn take_filtered(
        &mut self,
        path: &Path,
        earlier: Option<Fingerprint>,
        filter: Filter,
    ) -> io::Result<Fingerprint> {
        let (file, metadata) = open(path)?;
        let (stamp, bytes) = match metadata.file_type() {
            kind if kind.is_file() => (stamp_of(&metadata), metadata.len()),
            kind if kind.is_dir() => tree_stamp(path, filter)?,
            _ => return Err(ErrorKind::Unsupported.into()),
        };
        if let Some(same) = earlier.filter(|earlier| stamp.is_some() && earlier.stamp == stamp) {
            return Ok(same);
        }
        self.has_better_stamp |= stamp.is_some() && bytes > SMALL_BYTES;
        let content =
            if metadata.is_dir() { self.tree_content(path, stamp, filter)? } else { self.content(file, &metadata)? };
        let modified =
            if metadata.is_dir() { 0 } else { metadata.mtime().wrapping_mul(1_000_000_000) + metadata.mtime_nsec() };
        Ok(Fingerprint { stamp, content, modified })
    }

    fn content(&mut self, mut file: File, metadata: &Metadata) -> io::Result<ResultHash> {
        let size = metadata.len();
        if size > limits::COMPARED_FILE_BYTES {
            return Ok(hash_of_numbers(&[size as i64, metadata.mtime(), metadata.mtime_nsec()]).to_le_bytes());
        }
        self.remembering(stamp_of(metadata).filter(|_| size > SMALL_BYTES), |this| {
            this.buffer.resize(BUFFER_BYTES, 0);
            let mut length = file.read(&mut this.buffer)?;
            if length as u64 == size && length < BUFFER_BYTES {
                return Ok(xxh3_128(&this.buffer[..length]).to_le_bytes());
            }
            let mut hasher = Xxh3Default::new();
            while length > 0 {
                hasher.update(&this.buffer[..length]);
                length = file.read(&mut this.buffer)?;
            }
            Ok(hasher.digest128().to_le_bytes())
        })
    }

    fn tree_content(&mut self, root: &Path, stamp: Option<u64>, filter: Filter) -> io::Result<ResultHash> {
        self.remembering(stamp, |this| {
            let mut hasher = Xxh3Default::new();
            hasher.update(b"directory\0");
            walk(root, filter, |name, file| {
                add_name(&mut hasher, name);
                hasher.update(
                    &file.map(|(file, metadata)| this.content(file, &metadata)).transpose()?.unwrap_or_default(),
                );
                Ok(())
            })?;
            Ok(hasher.digest128().to_le_bytes())
        })
    }

    fn remembering(
        &mut self,
        stamp: Option<u64>,
        read: impl FnOnce(&mut Self) -> io::Result<ResultHash>,
    ) -> io::Result<ResultHash> {
        if let Some(known) = stamp.and_then(|stamp| self.contents.get(&stamp)) {
            return Ok(*known);
        }
        let content = read(self)?;
        if self.contents.len() == MOST_REMEMBERED {
            self.contents.clear();
        }
        self.contents.extend(stamp.map(|stamp| (stamp, content)));
        Ok(content)
    }
}

/// The stamp of all the files under a directory, and their size.
fn tree_stamp(root: &Path, filter: Filter) -> io::Result<(Option<u64>, u64)> {
    let (mut hasher, mut is_trusted, mut bytes) = (Xxh3Default::new(), true, 0);
    walk(root, filter, |name, file| {
        let stamp = file.as_ref().map_or(Some(0), |(_, metadata)| stamp_of(metadata));
        add_name(&mut hasher, name);
        hasher.update(&stamp.unwrap_or(0).to_le_bytes());
        is_trusted &= stamp.is_some();
        bytes += file.map_or(0, |(_, metadata)| metadata.len());
        Ok(())
    })?;
    Ok((is_trusted.then(|| hasher.digest()), bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn content(path: &Path) -> ResultHash {
        Fingerprinter::default().take(path, None).unwrap().content
    }

    #[test]
    fn a_new_file_is_read_again_even_with_the_same_size_and_time() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a");
        for size in [3, BUFFER_BYTES + 1] {
            fs::write(&path, "a".repeat(size)).unwrap();
            let mut fingerprinter = Fingerprinter::default();
            let (first, time) =
                (fingerprinter.take(&path, None).unwrap(), path.metadata().unwrap().modified().unwrap());
            fs::write(&path, "a".repeat(size - 1) + "b").unwrap();
            File::open(&path).unwrap().set_modified(time).unwrap();
            assert_ne!(fingerprinter.take(&path, Some(first)).unwrap().content, first.content);
        }
    }

    #[test]
    fn only_a_large_file_goes_by_its_time() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a");
        for (size, is_same) in [(1_000, true), (limits::COMPARED_FILE_BYTES + 1, false)] {
            let file = File::create(&path).unwrap();
            file.set_len(size).unwrap();
            let before = content(&path);
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
            assert_eq!(content(&path) == before, is_same);
        }
    }

    #[test]
    fn a_directory_is_its_names_and_contents_through_links() {
        let (dir, outside) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let root = dir.path();
        fs::create_dir(root.join("inner")).unwrap();
        for (target, link) in [(outside.path(), "inner/link"), (root, "inner/up"), ("gone".as_ref(), "dangling")] {
            std::os::unix::fs::symlink(target, root.join(link)).unwrap();
        }
        let first = content(root);
        assert_eq!(content(root), first);
        fs::write(outside.path(), "x").unwrap();
        let second = content(root);
        fs::rename(root.join("inner/link"), root.join("inner/other")).unwrap();
        assert!(first != second && second != content(root));
    }
}
