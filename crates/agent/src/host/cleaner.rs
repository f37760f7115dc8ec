//! Deletes what the server says is no longer needed, in the order in which it says so.

use super::jobs::{JobResult, Jobs};
use crate::copies::Copies;
use crate::files::{entries, remove_all};
use crate::wire::{app_dir, vtask_path};
use scalebox_model::CleanupId;
use scalebox_protocol::{Cleanup, VtaskDir};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

pub struct Cleaner {
    worker: mpsc::Sender<(CleanupId, Cleanup)>,
    known: HashSet<CleanupId>,
    /// Cleanups whose directories a task still uses.
    postponed: Vec<(CleanupId, Cleanup)>,
    /// Directories of abandoned vtasks, until their copies are gone.
    abandoned: Vec<VtaskDir>,
    /// A task that came after `begun` cleanups sees their freed space once `done` has reached that number.
    pub begun: u64,
    pub done: u64,
    apps_dir: PathBuf,
}

impl Cleaner {
    pub fn new(jobs: Jobs, apps_dir: PathBuf) -> io::Result<Self> {
        let ((worker, cleanups), root) = (mpsc::channel(), apps_dir.clone());
        std::thread::Builder::new().spawn(move || {
            for (id, cleanup) in cleanups {
                clean(&root, &cleanup);
                jobs.deliver(JobResult::Cleaned(id, cleanup));
            }
        })?;
        let (known, postponed, abandoned, begun, done) = Default::default();
        Ok(Self { worker, known, postponed, abandoned, begun, done, apps_dir })
    }

    pub fn add(&mut self, id: CleanupId, cleanup: Cleanup) {
        if self.known.insert(id) {
            if let Cleanup::AbandonedVtask(dir) = cleanup
                && Copies::of(&vtask_path(&self.apps_dir, dir)).paths().next().is_some()
            {
                self.abandoned.push(dir);
            }
            self.postponed.push((id, cleanup));
        }
    }

    /// Whether the vtask's earlier run still has copies here, at paths that its next run would write.
    pub fn has_earlier_copies(&self, next: VtaskDir) -> bool {
        self.abandoned.iter().any(|dir| (dir.app, dir.vtask) == (next.app, next.vtask))
    }

    pub fn begin_unused(&mut self, is_in_use: impl Fn(&Cleanup) -> bool) {
        for unused in self.postponed.extract_if(.., |(_, cleanup)| !is_in_use(cleanup)) {
            self.worker.send(unused).expect("the worker lives as long as the cleaner");
            self.begun += 1;
        }
    }

    pub fn cleaned(&mut self, id: CleanupId, cleanup: &Cleanup) {
        self.known.remove(&id);
        self.abandoned.retain(|dir| Some(*dir) != cleanup.vtask_dir());
        self.done += 1;
    }
}

fn clean(apps_dir: &Path, cleanup: &Cleanup) {
    let remove = |path: &Path| warn_of(path, remove_all(path));
    let remove_vtask = |path: PathBuf, settle_copies: fn(&Copies) -> io::Result<()>| {
        warn_of(&path, settle_copies(&Copies::of(&path)));
        remove(&path);
    };
    match cleanup {
        Cleanup::Paths(paths) => paths.iter().for_each(|path| remove(OsStr::from_bytes(&path.0).as_ref())),
        Cleanup::VtaskDir(dir) => remove_vtask(vtask_path(apps_dir, *dir), Copies::disown),
        Cleanup::AbandonedVtask(dir) => remove_vtask(vtask_path(apps_dir, *dir), Copies::remove),
        Cleanup::App(app) => {
            entries(&app_dir(apps_dir, *app)).for_each(|path| remove_vtask(path, Copies::remove));
            remove(&app_dir(apps_dir, *app));
        }
    }
}

fn warn_of(path: &Path, removal: io::Result<()>) {
    if let Err(error) = removal {
        crate::log::warn(format_args!("cannot remove {}: {error}", path.display()));
    }
}
