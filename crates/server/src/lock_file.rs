//! One server per state directory, also when several machines share it.

use scalebox_outside::is_on_network;
use scalebox_protocol::private_file;
use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// `flock` may not reach across a network file system (`nolock`, `localflock`). There the holder also rewrites the file
/// this often, and other machines respect it until it expires.
pub(crate) const RENEWAL: Duration = Duration::from_secs(15);
const EXPIRY: Duration = Duration::from_secs(90);

#[derive(Debug, thiserror::Error)]
#[error("another server uses this state: process {pid} on {machine}{}", if *.is_on_this_machine { HERE } else { ELSEWHERE })]
pub(crate) struct AlreadyLocked {
    pid: String,
    machine: String,
    pub is_on_this_machine: bool,
}

const HERE: &str = "; `scalebox server stop` ends it";
const ELSEWHERE: &str = "; run commands there, or set SCALEBOX_HOME to a directory of this machine's own";

pub(crate) struct LockFile {
    file: File,
    path: PathBuf,
    text: String,
    pub is_on_network: bool,
}

impl LockFile {
    pub fn acquire(path: PathBuf) -> anyhow::Result<Self> {
        let is_on_network = is_on_network(path.parent().unwrap_or(Path::new(".")))?;
        Self::acquire_as(path, &rustix::system::uname().nodename().to_string_lossy(), is_on_network)
    }

    fn acquire_as(path: PathBuf, this_machine: &str, is_on_network: bool) -> anyhow::Result<Self> {
        let mut file = private_file().read(true).open(&path)?;
        let is_locked = match file.try_lock() {
            Ok(()) => false,
            Err(TryLockError::WouldBlock) => true,
            Err(TryLockError::Error(error)) => {
                anyhow::bail!("cannot lock {}: {error}; set SCALEBOX_HOME to a local directory", path.display())
            }
        };
        let mut holder = String::new();
        file.read_to_string(&mut holder)?;
        let (pid, machine) = holder.trim().split_once(' ').unwrap_or(("?", this_machine));
        let is_fresh = SystemTime::now().duration_since(file.metadata()?.modified()?).unwrap_or_default() < EXPIRY;
        let is_on_this_machine = machine == this_machine;
        if is_locked || is_on_network && !is_on_this_machine && is_fresh {
            return Err(AlreadyLocked { pid: pid.into(), machine: machine.into(), is_on_this_machine }.into());
        }
        let lock = Self { file, path, text: format!("{} {this_machine}\n", std::process::id()), is_on_network };
        lock.write()?;
        lock.file.set_len(lock.text.len() as u64)?;
        Ok(lock)
    }

    fn write(&self) -> io::Result<()> {
        self.file.write_all_at(self.text.as_bytes(), 0)?;
        if self.is_on_network { self.file.sync_data() } else { Ok(()) }
    }

    /// False once the directory has been removed, or another machine has taken over the expired file.
    pub fn is_held(&self) -> bool {
        let same_file = || Ok::<_, io::Error>(std::fs::metadata(&self.path)?.ino() == self.file.metadata()?.ino());
        same_file().unwrap_or(false) && std::fs::read_to_string(&self.path).is_ok_and(|text| text == self.text)
    }

    pub fn renew(&self) {
        if let Err(error) = self.write() {
            crate::log(format!("cannot renew {}: {error}", self.path.display()));
        }
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        if self.is_held() {
            let _ = self.file.set_len(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left_by_another_machine(age: Duration) -> (tempfile::TempDir, PathBuf) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("server.lock");
        std::fs::write(&path, "4711 login1\n").unwrap();
        File::options().write(true).open(&path).unwrap().set_modified(SystemTime::now() - age).unwrap();
        (directory, path)
    }

    #[test]
    fn another_machines_lock_file_holds_where_flock_does_not_reach() {
        let (_directory, path) = left_by_another_machine(Duration::ZERO);
        let error = LockFile::acquire_as(path, "login2", true).err().unwrap().to_string();
        assert!(error.contains("process 4711 on login1"), "{error}");
    }

    #[test]
    fn an_expired_lock_file_and_one_on_a_local_disk_are_taken_over() {
        for (age, is_on_network) in [(2 * EXPIRY, true), (Duration::ZERO, false)] {
            let (_directory, path) = left_by_another_machine(age);
            assert!(LockFile::acquire_as(path, "login2", is_on_network).unwrap().is_held());
        }
    }

    #[test]
    fn a_holder_notices_that_it_was_replaced() {
        let (_directory, path) = left_by_another_machine(2 * EXPIRY);
        let lock = LockFile::acquire_as(path.clone(), "login2", true).unwrap();
        std::fs::write(&path, "4712 login3\n").unwrap();
        assert!(!lock.is_held());
    }
}
