//! File operations that agent and runner share.

use std::ffi::OsStr;
use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Removes a file or a whole directory, read-only parts too. It follows no link, and a missing path is fine.
pub fn remove_all(path: &Path) -> io::Result<()> {
    let remove = || if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    let mut result = remove();
    if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
        make_directories_writable(path);
        result = remove();
    }
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn make_directories_writable(root: &Path) {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        if fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.is_dir()) {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o700));
            pending.extend(entries(&path));
        }
    }
}

/// Adds to the end of a file, which it makes if it is missing. Concurrent writers do not mix their bytes.
pub fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = fs::File::options().create(true).append(true).open(path)?;
    // One write is whole on a local disk, and the lock serves NFS. A file system that has no locks must still work.
    let _ = file.lock();
    file.write_all(bytes)
}

/// The size of a file, or of all files under a directory.
pub fn total_bytes(root: &Path) -> io::Result<u64> {
    let mut bytes = 0;
    for_each_file(root, |file| bytes += file.len()).map(|()| bytes)
}

/// Visits a file, or all files under a directory. What cannot be read below the root is left out.
pub fn for_each_file(root: &Path, mut visit: impl FnMut(&Metadata)) -> io::Result<()> {
    let (metadata, mut pending) = (fs::metadata(root)?, Vec::new());
    if metadata.is_dir() {
        pending.push(root.to_owned())
    } else {
        visit(&metadata)
    }
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(metadata) if metadata.is_dir() => pending.push(entry.path()),
                Ok(metadata) => visit(&metadata),
                Err(_) => {}
            }
        }
    }
    Ok(())
}

/// The paths in a directory, or none if it cannot be read.
pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Makes a file, or all under a directory, outlast a power loss. The parent directory, which holds its name, is not
/// synced.
pub fn sync_tree(path: &Path) -> io::Result<()> {
    let kind = fs::symlink_metadata(path)?.file_type();
    if kind.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync_tree(&entry?.path()))?;
    }
    if kind.is_dir() || kind.is_file() { fs::File::open(path)?.sync_all() } else { Ok(()) }
}

pub fn is_executable(path: &Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok() && path.is_file()
}

/// Looks a program up as a shell does: a name with a slash is a path, and a file with no run bit is the last resort.
pub fn find_program(name: &OsStr, search_path: &OsStr) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let candidates = || std::env::split_paths(search_path).map(|directory| directory.join(name));
    candidates().find(|path| is_executable(path)).or_else(|| candidates().find(|path| path.is_file()))
}
