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
}

impl Checkpoints {
    pub fn new(parent: &Path, slot: Mark) -> Self {
        Self { parent: parent.into(), spare: parent.join(format!("spare-{slot}")) }
    }

    pub fn path(&self, task: TaskId) -> PathBuf {
        checkpoint_path(&self.parent, task)
    }

    pub fn open(&self, task: TaskId) -> Result<(), String> {
        let path = self.path(task);
        // The rename fails where an earlier attempt has left files. A slot that ends takes the parent away if it is
        // empty, and may do so between the steps of making both.
        let make = |_| fs::create_dir_all(&path);
        let made = fs::rename(&self.spare, &path).or_else(make).or_else(make);
        made.map_err(|error| format!("cannot make CHECKPOINT_DIR {}: {error}", path.display()))
    }

    /// The directory is kept only if the task has not succeeded and has written to it.
    pub fn close(&self, task: TaskId, has_succeeded: bool) {
        let path = self.path(task);
        if fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none()) {
            let _ = fs::rename(&path, &self.spare);
        } else if has_succeeded {
            let _ = crate::files::remove_all(&path);
        }
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        for dir in [&self.spare, &self.parent] {
            let _ = fs::remove_dir(dir);
        }
    }
}
