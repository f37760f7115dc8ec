//! `CHECKPOINT_DIR`: a task's own directory, which is there again for its next attempt.

use scalebox_model::TaskId;
use std::fs;
use std::path::PathBuf;

pub struct Checkpoints(pub PathBuf);

impl Checkpoints {
    pub fn path(&self, task: TaskId) -> PathBuf {
        self.0.join(task.to_string())
    }

    pub fn open(&self, task: TaskId) -> Result<(), String> {
        let path = self.path(task);
        // A slot that ends takes the parent away if it is empty, and may do so between the two steps.
        let made = fs::create_dir_all(&path).or_else(|_| fs::create_dir_all(&path));
        made.map_err(|error| format!("cannot make CHECKPOINT_DIR {}: {error}", path.display()))
    }

    /// Only what an unfinished task has written stays.
    pub fn close(&self, task: TaskId, has_succeeded: bool) {
        let path = self.path(task);
        if fs::remove_dir(&path).is_err() && has_succeeded {
            let _ = crate::files::remove_all(&path);
        }
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
