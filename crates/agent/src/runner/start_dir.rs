//! The directory in which scripts start, and the empty one that stands in for it on a host that lacks it.

use super::phrases::{listed, quoted};
use crate::files::remove_all;
use crate::wire::SlotPaths;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

const STAND_IN: &str = "stand-in";

pub struct StartDir {
    path: PathBuf,
    /// An image may have a directory of the same path, whose files would go with the container.
    is_the_hosts: bool,
    stand_in: PathBuf,
    /// Why the stand-in is in use, if it is.
    pub absence: Option<String>,
}

impl StartDir {
    pub fn new(paths: &SlotPaths) -> Self {
        let path = paths.start_dir.clone();
        let is_the_hosts = path == paths.work_dir || paths.to_host.on_host(&path).is_some();
        Self { path, is_the_hosts, stand_in: paths.slot_dir.join(STAND_IN), absence: None }
    }

    /// Call it before each script: the directory may have appeared, gone or been replaced since the last.
    pub fn enter(&mut self) -> Result<(), String> {
        let entered =
            if self.is_the_hosts { std::env::set_current_dir(&self.path) } else { Err(ErrorKind::NotFound.into()) };
        self.absence = entered.err().map(|error| match error.kind() {
            ErrorKind::NotFound => format!("this host lacks the submitter's directory {}", self.path.display()),
            _ => format!("this host cannot enter the submitter's directory {}: {error}", self.path.display()),
        });
        if self.absence.is_none() {
            return Ok(());
        }
        let entered = fs::create_dir_all(&self.stand_in).and_then(|()| std::env::set_current_dir(&self.stand_in));
        entered.map_err(|error| format!("cannot enter {}: {error}", self.stand_in.display()))
    }

    /// The device and inode of the directory to which the path leads now.
    pub fn identity(&self) -> Option<(u64, u64)> {
        self.path.metadata().ok().map(|found| (found.dev(), found.ino()))
    }

    /// The message for a script that has left files in the stand-in.
    pub fn lost_files(&self) -> Option<String> {
        let absence = self.absence.as_ref()?;
        let entries = fs::read_dir(&self.stand_in).ok()?.flatten();
        let mut names: Vec<_> = entries.map(|entry| quoted(&entry.file_name().to_string_lossy())).collect();
        names.sort();
        let names = Some(listed(names.into_iter(), ", ")).filter(|names| !names.is_empty())?;
        Some(format!(
            "{absence}, so {names} went into a stand-in and would be lost: make that directory on this host, write to \
             an absolute path, or keep scratch files in $WORK_DIR"
        ))
    }

    /// Empties the stand-in. Gives the message for what was in it.
    pub fn clear(&self) -> Option<String> {
        let message = self.lost_files()?;
        fs::read_dir(&self.stand_in).into_iter().flatten().flatten().for_each(|entry| drop(remove_all(&entry.path())));
        Some(message)
    }
}
