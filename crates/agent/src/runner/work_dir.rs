//! `WORK_DIR`: the files that a task may leave there for the engine, and which of its own outlast it.

use super::inventory::Inventory;
use crate::files::remove_all;
use crate::wire::RunnerConfig;
use rustix::fs::{Mode, OFlags, RawDir, SeekFrom};
use scalebox_model::{headers_json, words};
use scalebox_protocol::Assignment;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// With more of the script's own files than this, asking for each name is quicker than listing them all.
const MOST_LISTED: usize = 64;

words! {
    /// In the order in which they are read: the exit code must be known before follow-on tasks are taken.
    pub enum WorkFile {
        Timestamps = "timestamps.txt",
        InputFiles = "input-files.txt",
        OutputFiles = "output-files.txt",
        NetworkFiles = "network-files.txt",
        AuxOut = "auxout.txt",
        CustomOut = "custom-out.txt",
        ExecJson = "task-exec.json",
        ExecYaml = "task-exec.yaml",
        ExtraAttrs = "extra-attrs.yaml",
        SinkTasks = "sink-tasks.txt",
        RemovedFiles = "removed-files.txt",
        BatchTasks = "batch-tasks.txt",
        Gathered = "gathered.jsonl",
    }
}

pub struct WorkDir {
    path: PathBuf,
    directory: OwnedFd,
    inode: u64,
    /// Whether the last listing showed anything but the engine's files.
    has_own_files: bool,
    kept: Inventory,
}

impl WorkDir {
    pub fn open(path: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(path)?;
        let directory = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let inode = rustix::fs::fstat(&directory)?.st_ino;
        Ok(Self { path: path.into(), inode, directory, has_own_files: true, kept: Inventory::take(path) })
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
        self.has_own_files = true;
        WorkFile::ALL.iter().copied().filter(|&file| self.path_of(file).symlink_metadata().is_ok()).collect()
    }

    fn list(&mut self) -> io::Result<Option<Vec<WorkFile>>> {
        self.has_own_files = false;
        rustix::fs::seek(&self.directory, SeekFrom::Start(0))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut entries, mut files) = (RawDir::new(&self.directory, &mut buffer), Vec::new());
        for _ in 0..MOST_LISTED {
            let Some(entry) = entries.next().transpose()? else {
                files.sort();
                return Ok(Some(files));
            };
            let name = entry.file_name().to_bytes();
            match WorkFile::ALL.iter().find(|file| file.word().as_bytes() == name) {
                Some(&file) => files.push(file),
                None => self.has_own_files |= name != b"." && name != b"..",
            }
        }
        Ok(None)
    }

    /// A script may clean up with `rm -rf "$WORK_DIR"`.
    fn replace(&mut self) {
        if let Ok(reopened) = Self::open(&self.path) {
            *self = Self { kept: Inventory::empty(), ..reopened };
        }
    }

    /// Call it after a hook or a success, once the engine's files are cleared: what is there now stays.
    pub fn keep(&mut self) {
        self.kept = if self.has_own_files { Inventory::take(&self.path) } else { Inventory::empty() };
    }

    /// Removes what an attempt that did not succeed has made. Says whether there was anything.
    pub fn roll_back(&mut self, config: &RunnerConfig, started: SystemTime) -> bool {
        let has_removed = self.has_own_files
            && !config.keeps_failed_files
            && self.kept.restore(&self.path, started, config.mark.for_daemons(), &config.paths.to_host);
        self.keep();
        has_removed
    }

    /// Clears the engine's files after a run that has no record.
    pub fn clear(&mut self) {
        self.replace_if_moved();
        let left = self.present();
        self.remove(&left);
    }

    pub fn remove(&self, files: &[WorkFile]) {
        for &file in files {
            // A file left in a directory that the script has made read-only would count for the next task too.
            let _ = remove_all(&self.path_of(file)).or_else(|_| {
                rustix::fs::fchmod(&self.directory, Mode::RWXU)?;
                remove_all(&self.path_of(file))
            });
        }
    }

    pub fn write_members(&self, members: &super::members::Members) -> Result<(), String> {
        let file = WorkFile::Gathered;
        let written =
            std::fs::File::create(self.path_of(file)).and_then(|new| members.write_lines(&mut io::BufWriter::new(new)));
        written.map_err(|error| format!("cannot write {file}: {error}"))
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
