//! Copies of code directories that this host lacks. One transfer serves all slots that wait for it.

use super::jobs::{JobResult, Jobs};
use crate::files::{remove_all, sync_tree};
use crate::hash::stable_hash;
use scalebox_model::{RunnerId, limits};
use scalebox_protocol::{CodePart, SlotSpec};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

const TEMPORARY_PREFIX: &str = "passing-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeKey {
    hash: u64,
    /// A commit's copy never changes, so it is kept. Any other copy lasts only while slots use it.
    is_commit: bool,
}

impl CodeKey {
    pub fn of(spec: &SlotSpec) -> Option<Self> {
        let code = spec.launch.code.as_ref()?;
        // An update of the app that restarts the slots brings fresh code too.
        let version = code.commit.clone().unwrap_or_else(|| format!("{} {:?}", spec.app, spec.launch));
        Some(Self { hash: stable_hash((version, &code.path)), is_commit: code.commit.is_some() })
    }
}

pub struct CodeCopy {
    pub path: PathBuf,
    is_temporary: bool,
}

impl Drop for CodeCopy {
    fn drop(&mut self) {
        if self.is_temporary {
            let path = std::mem::take(&mut self.path);
            // With no room for a thread, the copy is removed when the agent ends.
            let _ = std::thread::Builder::new().spawn(move || remove_all(&path));
        }
    }
}

enum CodeTransfer {
    /// The server sends the parts under the id of the runner that asked.
    Receiving(RunnerId, Option<File>),
    Unpacking,
}

pub struct CodeStore {
    dir: PathBuf,
    jobs: Jobs,
    in_use: HashMap<CodeKey, Weak<CodeCopy>>,
    transfers: HashMap<CodeKey, CodeTransfer>,
    serial: u64,
}

impl CodeStore {
    pub fn new(dir: PathBuf, jobs: Jobs) -> Self {
        let store = Self { dir, jobs, in_use: HashMap::new(), transfers: HashMap::new(), serial: 0 };
        store.remove_temporary();
        store
    }

    /// Removes the temporary copies. Call it only at the agent's start and end, when no slot uses them.
    pub fn remove_temporary(&self) {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX)) {
            let _ = remove_all(&entry.path());
        }
    }

    fn kept_path(&self, key: CodeKey) -> PathBuf {
        self.dir.join(format!("{:x}", key.hash))
    }

    fn temporary_path(&mut self) -> PathBuf {
        self.serial += 1;
        self.dir.join(format!("{TEMPORARY_PREFIX}{}", self.serial))
    }

    /// The directory itself if this host has it, else a copy that is here already.
    pub fn find(&self, key: CodeKey, original: &Path) -> Option<Rc<CodeCopy>> {
        // An empty directory is a mount point with nothing mounted.
        let has_files = |path: &PathBuf| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
        let lasting = [original.into(), self.kept_path(key)]
            .into_iter()
            .filter(has_files)
            .find_map(|path| path.canonicalize().ok());
        lasting.map(|path| Rc::new(CodeCopy { path, is_temporary: false })).or_else(|| self.in_use.get(&key)?.upgrade())
    }

    /// Notes that a slot waits for this code, and says whether the server has yet to be asked for it.
    pub fn want(&mut self, key: CodeKey, runner: RunnerId) -> bool {
        let is_new = !self.transfers.contains_key(&key);
        self.transfers.entry(key).or_insert(CodeTransfer::Receiving(runner, None));
        is_new
    }

    /// Forgets transfers that the server will not complete.
    pub fn abandon(&mut self, of_slot: impl Fn(RunnerId) -> bool) {
        self.transfers
            .retain(|_, transfer| !matches!(transfer, CodeTransfer::Receiving(runner, _) if of_slot(*runner)));
    }

    pub fn receive(&mut self, runner: RunnerId, part: CodePart) {
        let is_its = |(_, transfer): &(_, &CodeTransfer)| matches!(transfer, CodeTransfer::Receiving(asker, _) if *asker == runner);
        let Some((&key, _)) = self.transfers.iter().find(is_its) else { return };
        let Some(CodeTransfer::Receiving(_, archive)) = self.transfers.insert(key, CodeTransfer::Unpacking) else {
            return;
        };
        let archive = archive.map_or_else(|| self.new_archive(), Ok);
        let taken = archive.and_then(|mut archive| match part {
            CodePart::Bytes(bytes) => {
                archive.write_all(&bytes.0)?;
                // An archive is at most twice its files, unless they are tiny, so this is only a backstop.
                if archive.stream_position()? > 2 * limits::CODE_BYTES {
                    return Err(io::Error::other(format!("it is past the limit of {} bytes", limits::CODE_BYTES)));
                }
                self.transfers.insert(key, CodeTransfer::Receiving(runner, Some(archive)));
                Ok(())
            }
            CodePart::End => {
                let (temporary, kept) = (self.temporary_path(), key.is_commit.then(|| self.kept_path(key)));
                self.jobs.start(move || {
                    JobResult::Unpacked(key, unpack(archive, temporary, kept).map_err(|error| error.to_string()))
                });
                Ok(())
            }
            CodePart::Failed(reason) => Err(io::Error::other(reason)),
        });
        if let Err(error) = taken {
            self.jobs.deliver(JobResult::Unpacked(key, Err(error.to_string())));
        }
    }

    fn new_archive(&mut self) -> io::Result<File> {
        let path = self.temporary_path();
        fs::create_dir_all(&self.dir)?;
        let archive = File::create_new(&path)?;
        fs::remove_file(path).map(|()| archive)
    }

    pub fn unpacked(&mut self, key: CodeKey, copy: Result<CodeCopy, String>) -> Result<Rc<CodeCopy>, String> {
        self.transfers.remove(&key);
        let copy = Rc::new(copy?);
        self.in_use.retain(|_, copy| copy.strong_count() > 0);
        self.in_use.insert(key, Rc::downgrade(&copy));
        Ok(copy)
    }
}

fn unpack(mut archive: File, temporary: PathBuf, kept: Option<PathBuf>) -> io::Result<CodeCopy> {
    let copy = CodeCopy { path: temporary, is_temporary: true };
    archive.rewind()?;
    tar::Archive::new(io::BufReader::new(archive)).unpack(&copy.path)?;
    let Some(path) = kept else { return Ok(copy) };
    sync_tree(&copy.path)?;
    fs::rename(&copy.path, &path)?;
    Ok(CodeCopy { path, is_temporary: false })
}
