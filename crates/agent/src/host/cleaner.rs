//! Deletes what the server says is no longer needed, in the order in which it says so.

use super::jobs::{JobResult, Jobs};
use crate::files::remove_all;
use crate::wire::{app_dir, vtask_path};
use scalebox_model::CleanupId;
use scalebox_protocol::Cleanup;
use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::mpsc;

struct Deletion {
    id: CleanupId,
    paths: Vec<PathBuf>,
}

pub struct Cleaner {
    worker: mpsc::Sender<Deletion>,
    apps_dir: PathBuf,
    known: HashSet<CleanupId>,
    /// Cleanups whose directories a task still uses.
    postponed: Vec<(CleanupId, Cleanup)>,
    /// A task that came after `begun` cleanups sees their freed space once `done` has reached that number.
    pub begun: u64,
    pub done: u64,
}

impl Cleaner {
    pub fn new(jobs: Jobs, apps_dir: PathBuf) -> std::io::Result<Self> {
        let (worker, deletions) = mpsc::channel::<Deletion>();
        std::thread::Builder::new().spawn(move || {
            for Deletion { id, paths } in deletions {
                for path in paths {
                    if let Err(error) = remove_all(&path) {
                        crate::log::warn(format_args!("cannot remove {}: {error}", path.display()));
                    }
                }
                jobs.deliver(JobResult::Cleaned(id));
            }
        })?;
        Ok(Self { worker, apps_dir, known: HashSet::new(), postponed: Vec::new(), begun: 0, done: 0 })
    }

    pub fn add(&mut self, id: CleanupId, cleanup: Cleanup) {
        if self.known.insert(id) {
            self.postponed.push((id, cleanup));
        }
    }

    pub fn begin_unused(&mut self, is_in_use: impl Fn(&Cleanup) -> bool) {
        for (id, cleanup) in self.postponed.extract_if(.., |(_, cleanup)| !is_in_use(cleanup)) {
            let paths = match cleanup {
                Cleanup::Paths(paths) => paths.into_iter().map(|path| OsString::from_vec(path.0).into()).collect(),
                Cleanup::VtaskDir(dir) => vec![vtask_path(&self.apps_dir, dir)],
                Cleanup::App(app) => vec![app_dir(&self.apps_dir, app)],
            };
            self.worker.send(Deletion { id, paths }).expect("the worker lives as long as the cleaner");
            self.begun += 1;
        }
    }

    pub fn cleaned(&mut self, id: CleanupId) {
        self.known.remove(&id);
        self.done += 1;
    }
}
