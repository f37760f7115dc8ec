//! The files that a task may leave in `WORK_DIR` for the engine.

use crate::files::remove_all;
use rustix::fs::{Mode, OFlags, RawDir, SeekFrom};
use scalebox_model::{headers_json, words};
use scalebox_protocol::Assignment;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// With more of the script's own files than this, asking for each name is quicker than listing them all.
const MOST_LISTED: usize = 64;

words! {
    /// In the order in which they are read: the exit code must be known before follow-on tasks are taken.
    pub enum WorkFile {
        Timestamps = "timestamps.txt",
        InputFiles = "input-files.txt",
        OutputFiles = "output-files.txt",
        AuxOut = "auxout.txt",
        CustomOut = "custom-out.txt",
        ExecJson = "task-exec.json",
        ExecYaml = "task-exec.yaml",
        ExtraAttrs = "extra-attrs.yaml",
        SinkTasks = "sink-tasks.txt",
        RemovedFiles = "removed-files.txt",
        BatchTasks = "batch-tasks.txt",
    }
}

pub struct WorkDir {
    path: PathBuf,
    directory: OwnedFd,
    inode: u64,
    is_current_dir: bool,
}

impl WorkDir {
    pub fn open(path: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(path)?;
        let directory = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let is_current_dir = std::env::current_dir().is_ok_and(|current| current == path);
        Ok(Self { path: path.into(), inode: rustix::fs::fstat(&directory)?.st_ino, directory, is_current_dir })
    }

    pub fn path_of(&self, file: WorkFile) -> PathBuf {
        self.path.join(file.word())
    }

    /// A script may keep the directory as its result with `mv`.
    pub fn replace_if_moved(&mut self) {
        if !rustix::fs::stat(&self.path).is_ok_and(|found| found.st_ino == self.inode) {
            self.replace();
        }
    }

    /// The engine's files that are there, in reading order.
    pub fn present(&mut self) -> Vec<WorkFile> {
        match self.list() {
            Ok(Some(files)) => return files,
            Ok(None) => {}
            Err(_) => self.replace(),
        }
        WorkFile::ALL.iter().copied().filter(|&file| self.path_of(file).symlink_metadata().is_ok()).collect()
    }

    fn list(&self) -> io::Result<Option<Vec<WorkFile>>> {
        rustix::fs::seek(&self.directory, SeekFrom::Start(0))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut entries, mut files) = (RawDir::new(&self.directory, &mut buffer), Vec::new());
        for _ in 0..MOST_LISTED {
            let Some(entry) = entries.next().transpose()? else {
                files.sort();
                return Ok(Some(files));
            };
            files.extend(WorkFile::ALL.iter().find(|file| file.word().as_bytes() == entry.file_name().to_bytes()));
        }
        Ok(None)
    }

    /// A script may clean up with `rm -rf "$WORK_DIR"`.
    fn replace(&mut self) {
        if let Ok(reopened) = Self::open(&self.path) {
            *self = Self { is_current_dir: self.is_current_dir, ..reopened };
        }
        if self.is_current_dir || std::env::current_dir().is_err() {
            let _ = std::env::set_current_dir(&self.path);
        }
    }

    pub fn remove(&self, files: &[WorkFile]) {
        for &file in files {
            // Were it left in a directory that the script has made read-only, it would count for the next task too.
            let _ = remove_all(&self.path_of(file)).or_else(|_| {
                rustix::fs::fchmod(&self.directory, Mode::RWXU)?;
                remove_all(&self.path_of(file))
            });
        }
    }

    pub fn write_batch(&self, batch: &[Assignment]) -> Result<(), String> {
        let mut text = Vec::new();
        for task in batch {
            if task.body.0.contains(&b'\n') {
                return Err(format!("the body of task {} holds a line break, which batch-tasks.txt cannot", task.task));
            }
            text.extend(format!("{},", task.task).bytes().chain(task.body.0.iter().copied()));
            text.extend(format!(",{}\n", headers_json(&task.headers)).bytes());
        }
        let file = WorkFile::BatchTasks;
        std::fs::write(self.path_of(file), text).map_err(|error| format!("cannot write {file}: {error}"))
    }
}
