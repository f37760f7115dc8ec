//! A slot's directory, which also records what a later agent must clear away if this one dies.

use crate::container::{ContainerEngine, EngineUnavailable};
use crate::files::remove_all;
use crate::machine::Machine;
use crate::processes::{Mark, kill_marked};
use serde::{Deserialize, Serialize};
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const RECORD: &str = "slot.json";
const PRIVATE: u32 = 0o700;

#[derive(Clone, Serialize, Deserialize)]
pub struct SlotRecord {
    pub mark: Mark,
    pub engine: Option<ContainerEngine>,
    /// For the engine's temporary files.
    pub engine_dir: Option<PathBuf>,
    /// `tmpfs_workdir`.
    pub works_in_memory: bool,
    /// `reserved_on_exit`: where its `WORK_DIR` is kept.
    pub reserve_as: Option<PathBuf>,
    pub cgroups: Vec<PathBuf>,
}

impl SlotRecord {
    /// Whether removing the slot's directory leaves nothing of it.
    pub fn has_only_its_directory(&self) -> bool {
        self.engine.is_none() && !self.works_in_memory && self.reserve_as.is_none() && self.cgroups.is_empty()
    }
}

#[derive(Clone)]
pub struct SlotDir {
    pub path: PathBuf,
    pub record: SlotRecord,
}

impl SlotDir {
    pub fn create(machine: &Machine, name: &str, record: SlotRecord) -> io::Result<Self> {
        let dir = Self { path: machine.own_dir("slots").join(name), record };
        let make_private = |path: PathBuf| {
            let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
            DirBuilder::new().mode(PRIVATE).create(&path).map_err(named)
        };
        // The home is not made again if it has been removed.
        fs::create_dir(&dir.path)?;
        fs::write(dir.path.join(RECORD), serde_json::to_vec(&dir.record)?)
            .and_then(|()| dir.private_dirs().try_for_each(make_private))
            .inspect_err(|_| drop(fs::remove_dir_all(&dir.path)))?;
        Ok(dir)
    }

    fn private_dirs(&self) -> impl Iterator<Item = PathBuf> {
        self.record.engine_dir.clone().into_iter().chain([self.work_dir()])
    }

    pub fn mark(&self) -> Mark {
        self.record.mark
    }

    pub fn work_dir(&self) -> PathBuf {
        match self.record.works_in_memory {
            true => Path::new("/dev/shm").join(format!("scalebox-{}", self.mark())),
            false => self.path.join("work"),
        }
    }

    /// Whether another slot would find its `WORK_DIR` as it finds a new one.
    pub fn is_as_new(&self) -> bool {
        let work_dir = self.work_dir();
        work_dir.symlink_metadata().is_ok_and(|found| found.mode() == libc::S_IFDIR | PRIVATE)
            && fs::read_dir(work_dir).is_ok_and(|mut entries| entries.next().is_none())
    }

    /// Removes the slot's container and directories, which may take long. Call it once the slot's processes are gone.
    pub fn remove(self) -> Result<(), EngineUnavailable> {
        let SlotRecord { mark, engine, reserve_as, .. } = &self.record;
        let removed = engine.as_ref().map_or(Ok(()), |engine| engine.remove_container(*mark, reserve_as.is_some()));
        if let Some(kept) = reserve_as {
            let _ = kept.parent().map(fs::create_dir_all);
            let _ = remove_all(kept).and_then(|()| fs::rename(self.work_dir(), kept));
        }
        self.discard();
        removed
    }

    /// Removes only the cgroups and directories, which is enough for a slot that never started.
    pub fn discard(self) {
        self.record.cgroups.iter().for_each(|dir| crate::cgroups::remove(dir));
        for path in self.private_dirs().chain([self.path.clone()]) {
            if let Err(error) = remove_all(&path) {
                crate::log::warn(format_args!("cannot remove {}: {error}", path.display()));
            }
        }
    }
}

/// Ends every process and container of this home's slots, whichever agent started them.
pub fn clear_all_slots(machine: &Machine) {
    let slots = fs::read_dir(machine.own_dir("slots")).into_iter().flatten().flatten();
    let paths: Vec<_> = slots.map(|entry| entry.path()).collect();
    if !paths.is_empty() || machine.home_is_removed() {
        kill_marked(|mark| mark.same_agent(machine.mark));
    }
    let clear = |path: &Path| match fs::read(path.join(RECORD)).ok().and_then(|json| serde_json::from_slice(&json).ok())
    {
        Some(record) => drop(SlotDir { path: path.into(), record }.remove()),
        None => drop(remove_all(path)),
    };
    std::thread::scope(|scope| {
        for path in &paths {
            if std::thread::Builder::new().spawn_scoped(scope, || clear(path)).is_err() {
                clear(path);
            }
        }
    });
}
