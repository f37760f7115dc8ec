//! `CHECKPOINT_DIR`: a task's own directory, which is there again for its next attempt.

use crate::processes::Mark;
use scalebox_model::TaskId;
use std::fs;
use std::path::{Path, PathBuf};

pub fn checkpoint_path(parent: &Path, task: TaskId) -> PathBuf {
    parent.join(task.to_string())
}

pub struct Checkpoints {
    parent: PathBuf,
    /// An empty directory for the next task. Most tasks leave theirs empty, and renaming it costs a quarter of making
    /// another.
    spare: PathBuf,
    /// How often it has been renamed for the present task.
    renames: u32,
}

impl Checkpoints {
    pub fn new(parent: &Path, slot: Mark) -> Self {
        Self { parent: parent.into(), spare: parent.join(format!("spare-{slot}")), renames: 0 }
    }

    pub fn path(&self, task: TaskId) -> PathBuf {
        checkpoint_path(&self.parent, task)
    }

    pub fn open(&mut self, task: TaskId) -> Result<(), String> {
        let path = self.path(task);
        // The rename fails where an earlier attempt has left files. A slot that ends takes the parent away if it is
        // empty, and may do so between the steps of making both.
        let make = |_| fs::create_dir_all(&path);
        let renamed = fs::rename(&self.spare, &path);
        self.renames = renamed.is_ok().into();
        let made = renamed.or_else(make).or_else(make);
        made.map_err(|error| format!("cannot make CHECKPOINT_DIR {}: {error}", path.display()))
    }

    /// The directory is kept only if the task has not succeeded and has written to it. Says how many renames the
    /// task's directory has cost.
    pub fn close(&self, task: TaskId, has_succeeded: bool) -> u32 {
        let path = self.path(task);
        if fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none()) {
            return self.renames + u32::from(fs::rename(&path, &self.spare).is_ok());
        }
        if has_succeeded {
            let _ = crate::files::remove_all(&path);
        }
        self.renames
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        for dir in [&self.spare, &self.parent] {
            let _ = fs::remove_dir(dir);
        }
    }
}
