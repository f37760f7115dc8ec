//! Whether anything on this machine has been renamed.
//!
//! A rename shows in no count of a process or a file system. But Linux gives every rename the next number of one
//! counter, which inotify reports as its cookie. So the agent renames a file of its own, and reads the number.

use crate::files::remove_all;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub struct Renames {
    dir: PathBuf,
    /// The two names between which the agent's own file is renamed. Its present name comes first.
    names: [PathBuf; 2],
    events: OwnedFd,
    last_cookie: u32,
}

impl Renames {
    /// Makes `dir`, which should be in memory. A trial rename in `elsewhere`, which nobody watches, shows whether this
    /// kernel counts such renames.
    pub fn watch(dir: PathBuf, elsewhere: &Path) -> io::Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        remove_all(&dir)?;
        DirBuilder::new().mode(0o700).create(&dir)?;
        let mut renames = Self { names: ["a", "b"].map(|name| dir.join(name)), dir, events, last_cookie: 0 };
        File::create(&renames.names[0])?;
        inotify::add_watch(&renames.events, &renames.dir, WatchFlags::MOVED_TO)?;
        renames.count()?;
        let [before, after] = ["unrenamed", "renamed"].map(|name| elsewhere.join(name));
        File::create(&before).and_then(|_| fs::rename(before, &after)).and_then(|()| fs::remove_file(after))?;
        if renames.count()? > 0 { Ok(renames) } else { Err(io::ErrorKind::Unsupported.into()) }
    }

    /// How many renames there have been since the last call.
    pub fn count(&mut self) -> io::Result<u32> {
        fs::rename(&self.names[0], &self.names[1])?;
        self.names.reverse();
        let mut buffer = [MaybeUninit::uninit(); 256];
        let cookie = inotify::Reader::new(&self.events, &mut buffer).next()?.cookie();
        Ok(cookie.wrapping_sub(std::mem::replace(&mut self.last_cookie, cookie)).wrapping_sub(1))
    }
}

impl Drop for Renames {
    fn drop(&mut self) {
        let _ = remove_all(&self.dir);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rename_anywhere_is_noticed() {
        let (own, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let mut renames = Renames::watch(own.path().join("watched"), own.path()).unwrap();
        fs::create_dir(other.path().join("old")).unwrap();
        renames.count().unwrap();
        fs::rename(other.path().join("old"), other.path().join("new")).unwrap();
        assert!(renames.count().unwrap() > 0);
    }
}
