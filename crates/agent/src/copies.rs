//! What a vtask's built-in copies have put in the host's scratch, outside `VTASK_DIR`.
//!
//! The list is a directory of links beside `VTASK_DIR`. It outlasts the agent, and needs no lock.

use crate::files::{entries, remove_all};
use crate::hash::stable_hash;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const EXTENSION: &str = "copies";
/// rsync writes `NAME` as `.NAME.` and this many random characters, and leaves that behind if it is killed.
const TEMPORARY_SUFFIX_BYTES: usize = 6;

pub struct Copies {
    list: PathBuf,
}

fn link_name(copy: &Path) -> String {
    format!("{:x}", stable_hash(copy.as_os_str().as_bytes()))
}

impl Copies {
    pub fn of(vtask_dir: &Path) -> Self {
        Self { list: vtask_dir.with_extension(EXTENSION) }
    }

    /// The lists of the host's other vtasks, in every app.
    fn others(&self) -> impl Iterator<Item = Self> {
        let lists = self.list.ancestors().nth(2).into_iter().flat_map(entries).flat_map(|app| entries(&app));
        lists
            .filter(|list| list.extension() == Some(EXTENSION.as_ref()) && *list != self.list)
            .map(|list| Self { list })
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> + use<> {
        entries(&self.list).filter_map(|link| fs::read_link(link).ok())
    }

    /// Call it before copying. A path that exists, and is no other vtask's copy, is someone else's and is left out.
    pub fn add(&self, copy: &Path) -> io::Result<()> {
        let name = link_name(copy);
        if copy.symlink_metadata().is_ok() && !self.others().any(|other| other.list.join(&name).is_symlink()) {
            return Ok(());
        }
        fs::create_dir_all(&self.list)?;
        match std::os::unix::fs::symlink(copy, self.list.join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Removes the copies that no other vtask lists too.
    pub fn remove(&self) -> io::Result<()> {
        let mut copies = Vec::from_iter(self.paths());
        if !copies.is_empty() {
            let shared: Vec<_> = self.others().flat_map(|other| other.paths()).collect();
            copies.retain(|copy| !shared.iter().any(|other| other.starts_with(copy) || copy.starts_with(other)));
        }
        for copy in copies {
            let unfinished = if copy.exists() { Vec::new() } else { temporary_files_of(&copy) };
            unfinished.iter().chain([&copy]).try_for_each(|path| remove_all(path))?;
        }
        remove_all(&self.list)
    }

    /// Leaves the copies for good, since the tasks after the vtask may need them.
    pub fn disown(&self) -> io::Result<()> {
        for name in self.paths().filter(|copy| copy.exists()).map(|copy| link_name(&copy)) {
            self.others().try_for_each(|other| remove_all(&other.list.join(&name)))?;
        }
        remove_all(&self.list)
    }
}

fn temporary_files_of(copy: &Path) -> Vec<PathBuf> {
    let start = [b".", copy.file_name().unwrap_or_default().as_bytes(), b"."].concat();
    let is_temporary = |path: &PathBuf| {
        let suffix = path.file_name().and_then(|name| name.as_bytes().strip_prefix(&start[..]));
        suffix.is_some_and(|suffix| suffix.len() == TEMPORARY_SUFFIX_BYTES) && path.is_file()
    };
    copy.parent().into_iter().flat_map(entries).filter(is_temporary).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_vtasks(scratch: &Path) -> [Copies; 2] {
        ["apps/1/1-0", "apps/2/2-0"].map(|dir| Copies::of(&scratch.join(dir)))
    }

    fn copy(copies: &Copies, path: PathBuf) -> PathBuf {
        copies.add(&path).and_then(|()| fs::write(&path, "data")).map(|()| path).unwrap()
    }

    #[test]
    fn a_shared_copy_goes_with_its_last_vtask_and_a_foreign_file_stays() {
        let scratch = tempfile::tempdir().unwrap();
        let ([first, second], path) = (two_vtasks(scratch.path()), |name| scratch.path().join(name));
        fs::write(path("foreign"), "").unwrap();
        let [own, shared, foreign] = ["own", "shared", "foreign"].map(|name| copy(&first, path(name)));
        copy(&second, path("shared"));
        first.remove().unwrap();
        assert_eq!([&own, &shared, &foreign].map(|path| path.exists()), [false, true, true]);
        second.remove().unwrap();
        assert!(!shared.exists());
    }

    #[test]
    fn what_a_successful_vtask_leaves_is_no_other_vtasks_to_remove() {
        let scratch = tempfile::tempdir().unwrap();
        let [failed, succeeded] = two_vtasks(scratch.path());
        let [shared, _] = [&failed, &succeeded].map(|copies| copy(copies, scratch.path().join("shared")));
        succeeded.disown().and_then(|()| failed.remove()).unwrap();
        assert!(shared.exists());
    }

    #[test]
    fn a_copy_that_was_killed_leaves_no_temporary_file() {
        let scratch = tempfile::tempdir().unwrap();
        let [copies, _] = two_vtasks(scratch.path());
        let [target, temporary, other] = ["raw", ".raw.Ab3xYz", ".raw.notes"].map(|name| scratch.path().join(name));
        copies.add(&target).unwrap();
        [&temporary, &other].iter().for_each(|path| fs::write(path, "").unwrap());
        copies.remove().unwrap();
        assert_eq!((temporary.exists(), other.exists()), (false, true));
    }
}
