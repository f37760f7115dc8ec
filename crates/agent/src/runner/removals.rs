//! The paths of one attempt's `removed-files.txt`, checked as they come.

use crate::container::HostPath;
use crate::files::remove_all;
use crate::wire::SlotPaths;
use anyhow::{bail, ensure};
use scalebox_model::{Text, limits};
use scalebox_protocol::Removal;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Removals {
    /// The paths to remove once the success is durable, as the host names them.
    pub after_commit: Vec<Removal>,
    bytes: usize,
}

impl Removals {
    pub fn memory(&self) -> usize {
        self.bytes + self.after_commit.len() * size_of::<Removal>()
    }

    pub fn add(&mut self, paths: &SlotPaths, named: &Path) -> Result<(), String> {
        self.try_add(paths, named).map_err(|cause| format!("{} is not removed: {cause}", named.display()))
    }

    fn try_add(&mut self, paths: &SlotPaths, named: &Path) -> anyhow::Result<()> {
        let (most, most_bytes) = (limits::REMOVALS_PER_ATTEMPT, limits::REMOVAL_BYTES_PER_ATTEMPT);
        let has_room = self.after_commit.len() < most && self.bytes < most_bytes;
        ensure!(has_room, "the list is past the limit of {most} paths or {most_bytes} bytes");
        let Some(path) = resolve(named)? else { return Ok(()) };
        match check_is_not_spared(paths, &path)? {
            Some(on_host) => {
                let in_scratch = paths.scratch.iter().any(|scratch| on_host.starts_with(scratch));
                self.bytes += on_host.as_os_str().len();
                self.after_commit.push(Removal { path: Text(on_host.into_os_string().into_vec()), in_scratch });
                Ok(())
            }
            // The slot's own files are removed at once: they would not outlive a crash, and its next task may use the
            // same names.
            None => Ok(remove_all(&path)?),
        }
    }
}

/// Gives the path as the host names it, unless it is one of the slot's own files.
pub fn check_is_not_spared(paths: &SlotPaths, path: &Path) -> anyhow::Result<Option<PathBuf>> {
    let is_needed =
        std::env::current_dir().is_ok_and(|start_dir| start_dir.starts_with(path)) || paths.slot_dir.starts_with(path);
    ensure!(!is_needed, "the slot needs it");
    match paths.to_host.locate(path) {
        HostPath::Protected => bail!("it is a mount point or read-only"),
        // A shared directory is never removed: `$CLUSTER_DATA_ROOT/$name` names one when the name is empty.
        HostPath::Shared(on_host) if !path.starts_with(&paths.work_dir) => {
            match paths.shared.iter().find(|shared| shared.starts_with(&on_host)) {
                Some(shared) => bail!("other tasks need {}", shared.display()),
                None => Ok(Some(on_host)),
            }
        }
        _ => Ok(None),
    }
}

/// Links are followed here, where they mean what the script meant. The last part may itself be a link.
fn resolve(named: &Path) -> anyhow::Result<Option<PathBuf>> {
    let absolute = std::path::absolute(named)?;
    let (Some(parent), Some(name)) = (absolute.parent(), named.file_name()) else { bail!("it names no file") };
    match parent.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        parent => Ok(Some(parent?.join(name))),
    }
}
