//! The calls that put one file system's writes on its disk. They may take any time, so they run on a thread.

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use scalebox_outside::outwait_shortage;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// For more files and directories than this, one `syncfs` is quicker than an `fsync` of each.
const MOST_SINGLE_SYNCS: usize = 32;

#[derive(Default)]
pub struct Flush {
    pub whole: bool,
    /// The files to sync, and the directories that lead to them.
    pub paths: BTreeSet<PathBuf>,
    /// Where the file system is mounted.
    pub points: Vec<PathBuf>,
    /// Some task has written to this file system, as far as the agent can tell.
    pub is_required: bool,
}

fn open(path: &Path) -> io::Result<OwnedFd> {
    // Without NONBLOCK, a named pipe in the file's place would wait for a writer.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    outwait_shortage(|| Ok(rustix::fs::open(path, flags, Mode::empty())?))
}

impl Flush {
    pub fn run(self) -> Result<(), String> {
        if !self.whole && self.paths.len() <= MOST_SINGLE_SYNCS && self.sync_paths()? {
            return Ok(());
        }
        match self.points.iter().chain(&self.paths).find_map(|path| Some((path, open(path).ok()?))) {
            Some((path, handle)) => {
                rustix::fs::syncfs(handle).map_err(|error| format!("the file system at {}: {error}", path.display()))
            }
            // A user may be allowed to write below a mount point, and not to open it.
            None if self.is_required => {
                rustix::fs::sync();
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Says whether every path could be synced by itself. A later task may have moved one.
    fn sync_paths(&self) -> Result<bool, String> {
        for path in self.paths.iter().rev() {
            match open(path).map(rustix::fs::fsync) {
                Ok(Ok(())) => {}
                // Some file systems cannot sync a directory by itself.
                Err(_) | Ok(Err(Errno::INVAL | Errno::NOTSUP)) => return Ok(false),
                Ok(Err(error)) => return Err(format!("{}: {error}", path.display())),
            }
        }
        Ok(true)
    }
}
