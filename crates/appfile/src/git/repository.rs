//! The `git` commands that fetch a commit and write its files.

use super::GitAddress;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

/// A git hook that calls us has most of these set for its own repository.
pub(super) const WITHHELD_VARIABLES: [&str; 8] = [
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_QUARANTINE_PATH",
    "GIT_SHALLOW_FILE",
    "GIT_NAMESPACE",
    "GIT_LFS_SKIP_SMUDGE",
];
/// A commit gives the same files whatever the user's configuration says. An LFS file is fetched, or is an error.
const SETTINGS: [&str; 8] = [
    "core.autocrlf=false",
    "core.eol=lf",
    "core.symlinks=true",
    "submodule.recurse=false",
    "filter.lfs.process=git-lfs filter-process",
    "filter.lfs.required=true",
    "gc.auto=0",
    "maintenance.auto=false",
];
const WHOLE_HISTORY: [&str; 2] = ["refs/heads/*:refs/remotes/origin/*", "refs/tags/*:refs/tags/*"];

/// A directory that holds `git` and `tree`.
pub struct Repository<'a>(pub &'a Path);

impl Repository<'_> {
    /// Gives the commit. A URL that is a relative path starts at `base`.
    pub fn fetch(&self, address: &GitAddress, base: &Path) -> Result<String, String> {
        match self.fetch_with_hash(address, base, "sha1") {
            Err(words) if words.contains("mismatched algorithms") => {
                std::fs::remove_dir_all(self.0.join("git")).map_err(|error| error.to_string())?;
                self.fetch_with_hash(address, base, "sha256")
            }
            fetched => fetched,
        }
    }

    fn fetch_with_hash(&self, address: &GitAddress, base: &Path, hash: &str) -> Result<String, String> {
        output(self.git().args(["init", "--quiet", "--template="]).env("GIT_DEFAULT_HASH", hash))?;
        // Submodules and LFS find their servers by this remote.
        let is_relative = address.is_path() && !address.url.starts_with('~');
        let url = if is_relative { base.join(&address.url).into() } else { OsString::from(&address.url) };
        output(self.git().args(["config", "remote.origin.url"]).arg(url))?;
        let fetch = |options: &[&str], refspecs: &[&str]| {
            let mut git = self.git_for(address);
            output(git.args(["fetch", "--quiet", "--no-tags"]).args(options).args(["--", "origin"]).args(refspecs))
        };
        let reference = address.reference.as_deref().unwrap_or("HEAD");
        let revision = match fetch(&["--depth=1"], &[reference]) {
            Ok(_) => "FETCH_HEAD",
            // A plain web server cannot cut the history short.
            Err(words) if words.contains("shallow") && address.commit_prefix().is_none() => {
                fetch(&[], &[reference]).map(|_| "FETCH_HEAD")?
            }
            // No server hands out an abbreviated commit, and not all a whole one, so it is looked for in the history.
            Err(_) if address.commit_prefix().is_some() => fetch(&[], &WHOLE_HISTORY).map(|_| reference)?,
            Err(words) => return Err(words),
        };
        self.run(&["rev-list", "--max-count=1", &format!("{revision}^{{commit}}"), "--"])
    }

    /// With submodules and LFS files.
    pub fn fill_tree(&self, address: &GitAddress, commit: &str) -> Result<(), String> {
        output(self.git_for(address).args(["checkout", "--quiet", "--detach", commit, "--"]))?;
        if self.0.join("tree/.gitmodules").exists() {
            let mut git = self.git_for(address);
            // Git keeps a repository from afar from naming this machine's. A local one's relative URLs do just that.
            if address.is_path() || address.url.starts_with("file://") {
                git.args(["-c", "protocol.file.allow=always"]);
            }
            output(git.args(["submodule", "--quiet", "update", "--init", "--recursive"]))?;
        }
        Ok(())
    }

    pub fn run(&self, arguments: &[&str]) -> Result<String, String> {
        output(self.git().args(arguments))
    }

    fn git(&self) -> Command {
        let mut git = Command::new("git");
        for name in WITHHELD_VARIABLES {
            git.env_remove(name);
        }
        let (git_dir, tree) = (self.0.join("git"), self.0.join("tree"));
        // Its messages are read above, so they must be in English.
        git.env("GIT_DIR", &git_dir).env("GIT_WORK_TREE", &tree).env("LC_ALL", "C");
        git.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        // The user's hooks are for the user's own work.
        git.arg("-c").arg(format!("core.hooksPath={}/hooks", git_dir.display()));
        git.current_dir(tree).stdin(Stdio::null());
        git
    }

    /// Through a helper and the environment, a password stays out of argv and of any credential store.
    fn git_for(&self, address: &GitAddress) -> Command {
        let mut git = self.git();
        if let Some(login) = &address.login {
            let site = address.url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
            for helper in ["", r#"!printf 'url=%s\n' "$SCALEBOX_GIT_LOGIN"; :"#] {
                git.args(["-c", &format!("credential.{site}.helper={helper}")]);
            }
            git.env("SCALEBOX_GIT_LOGIN", login);
        }
        git
    }
}

/// Its output, or its own words for what went wrong.
fn output(git: &mut Command) -> Result<String, String> {
    let output = git.output().map_err(|error| format!("cannot run git: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
