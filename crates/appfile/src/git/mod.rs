//! Code from git, pinned to a commit and checked out once.

mod address;
mod repository;
pub(crate) mod work_tree;

pub use address::is_git_address;
pub(crate) use address::{GitAddress, hide_credentials};

use crate::Context;
use repository::Repository;
use std::collections::HashMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

const DRAFT_PREFIX: &str = ".fetch";

/// The cache holds `COMMIT/tree` and `COMMIT/git`. Each is built aside and renamed into place, so it is whole or absent.
pub(crate) struct Checkouts {
    cache: PathBuf,
    /// Within one app, a URL and a ref mean one commit, however the branch moves meanwhile.
    pinned: HashMap<(String, Option<String>), Result<String, String>>,
}

impl Checkouts {
    pub fn new(context: &Context) -> Self {
        Self { cache: context.git_cache.clone(), pinned: HashMap::new() }
    }

    /// The path that `address` names, and its commit. A URL that is a relative path starts at `base`.
    pub fn fetch(&mut self, address: &GitAddress, base: &Path) -> Result<(PathBuf, String), String> {
        let pinned = self.pinned.entry((address.url.clone(), address.reference.clone()));
        let commit = pinned.or_insert_with(|| check_out(&self.cache, address, base)).clone();
        let found = commit.and_then(|commit| Ok((self.find_subdir(&commit, &address.subdir)?, commit)));
        found.map_err(|cause| format!("cannot get {address}: {cause}"))
    }

    /// The commit, if the real path `path` lies in a checkout.
    pub fn commit_of(&self, path: &Path) -> Option<String> {
        let inside = path.strip_prefix(self.cache.canonicalize().ok()?).ok()?;
        inside.iter().next()?.to_str().map(String::from)
    }

    fn find_subdir(&self, commit: &str, subdir: &str) -> Result<PathBuf, String> {
        let checkout = self.cache.join(commit).canonicalize().map_err(|error| error.to_string())?;
        let tree = checkout.join("tree");
        match tree.join(subdir).canonicalize() {
            Ok(path) if path.starts_with(&tree) => Ok(path),
            Ok(_) => Err(format!("`{subdir}` is a link that leaves the repository")),
            Err(error) => {
                Repository(&checkout).run(&["cat-file", "-e", &format!("{commit}:{subdir}")])?;
                Err(error.to_string())
            }
        }
    }
}

fn check_out(cache: &Path, address: &GitAddress, base: &Path) -> Result<String, String> {
    if let Some(commit) = address.commit_prefix().filter(|commit| cache.join(commit).exists()) {
        return Ok(commit.into());
    }
    let in_cache = |error: io::Error| format!("{}: {error}", cache.display());
    let cache_dir = join_fetches(cache).map_err(in_cache)?;
    let draft = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempdir_in(cache).map_err(in_cache)?;
    let (repository, tree) = (Repository(draft.path()), draft.path().join("tree"));
    fs::create_dir(&tree).map_err(in_cache)?;
    let commit = repository.fetch(address, base)?;
    let checkout = cache.join(&commit);
    if !checkout.exists() {
        repository.fill_tree(address, &commit)?;
        settle(&tree).map_err(in_cache)?;
        // The rename fails if another process has put the same commit there meanwhile.
        fs::rename(draft.path(), &checkout)
            .or_else(|error| checkout.exists().then_some(()).ok_or(error))
            .map_err(in_cache)?;
        cache_dir.sync_all().map_err(in_cache)?;
    }
    Ok(commit)
}

/// Each fetch holds a shared lock on the cache. One that is alone first removes the drafts of those that were killed.
fn join_fetches(cache: &Path) -> io::Result<fs::File> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(cache)?;
    let directory = fs::File::open(cache)?;
    if directory.try_lock().is_ok() {
        let is_draft = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX);
        cache.read_dir()?.flatten().filter(is_draft).for_each(|draft| drop(fs::remove_dir_all(draft.path())));
    }
    // On a file system with no locks, nobody removes drafts.
    let _ = directory.lock_shared();
    Ok(directory)
}

/// Removes the submodules' `.git` files, which lead out of the tree, and makes the rest outlast a power loss.
fn settle(dir: &Path) -> io::Result<()> {
    for entry in dir.read_dir()? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => settle(&entry.path())?,
            _ if entry.file_name() == ".git" => fs::remove_file(entry.path())?,
            kind if kind.is_file() => fs::File::open(entry.path())?.sync_all()?,
            _ => {}
        }
    }
    fs::File::open(dir)?.sync_all()
}
