//! `CHECKPOINT_DIR`: a task's own directory, which is there again for its next attempt.

use crate::processes::Mark;
use scalebox_model::TaskId;
use std::fs;
use std::path::{Path, PathBuf};

pub fn checkpoint_path(parent: &Path, task: TaskId) -> PathBuf {
    parent.join(task.to_string())
}

/// The place of an empty directory for the next task. Most tasks leave theirs empty, and renaming it costs a quarter of
/// making another.
pub struct Spare(PathBuf);

impl Drop for Spare {
    fn drop(&mut self) {
        self.0.ancestors().take(2).for_each(|dir| _ = fs::remove_dir(dir));
    }
}

pub struct Checkpoints {
    parent: PathBuf,
    spare: Spare,
    /// That of the runner's last slot, until a task has taken it.
    pub inherited: Option<Spare>,
    /// How often it has been renamed for the present task.
    renames: u32,
}

impl Checkpoints {
    pub fn new(parent: &Path, slot: Mark) -> Self {
        Self { parent: parent.into(), spare: Spare(parent.join(format!("spare-{slot}"))), inherited: None, renames: 0 }
    }

    pub fn into_spare(self) -> Spare {
        self.inherited.unwrap_or(self.spare)
    }

    pub fn path(&self, task: TaskId) -> PathBuf {
        checkpoint_path(&self.parent, task)
    }

    pub fn open(&mut self, task: TaskId) -> Result<(), String> {
        let path = self.path(task);
        // The rename fails where an earlier attempt has left files. A slot that ends takes the parent away if it is
        // empty, and may do so between the steps of making both.
        let make = |_| fs::create_dir_all(&path);
        let renamed = match self.inherited.take() {
            Some(spare) => fs::create_dir_all(&self.parent).and_then(|()| fs::rename(&spare.0, &path)),
            None => fs::rename(&self.spare.0, &path),
        };
        self.renames = renamed.is_ok().into();
        let made = renamed.or_else(make).or_else(make);
        made.map_err(|error| format!("cannot make CHECKPOINT_DIR {}: {error}", path.display()))
    }

    /// The directory is kept only if the task has not succeeded and has written to it. Says how many renames the
    /// task's directory has cost.
    pub fn close(&self, task: TaskId, has_succeeded: bool) -> u32 {
        let path = self.path(task);
        if fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none()) {
            return self.renames + u32::from(fs::rename(&path, &self.spare.0).is_ok());
        }
        if has_succeeded {
            let _ = crate::files::remove_all(&path);
        }
        self.renames
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runners_next_slot_takes_over_its_spare_and_nothing_is_left() {
        let root = tempfile::tempdir().unwrap();
        let [mut first, mut second] = ["a", "b"].map(|app| Checkpoints::new(&root.path().join(app), Mark::of_agent(1)));
        first.open(TaskId(1)).unwrap();
        first.close(TaskId(1), true);
        second.inherited = Some(first.into_spare());
        second.open(TaskId(2)).unwrap();
        assert!(root.path().join("b/2").is_dir() && !root.path().join("a").exists());
        assert_eq!(second.close(TaskId(2), true), 2, "it was renamed there and back");
        drop(second);
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}
