//! The commit of the user's own work tree, for the records of what ran.

use super::repository::WITHHELD_VARIABLES;
use scalebox_model::AppSpec;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

/// A huge tree on a slow file system must not hold up a run for long.
const TIMEOUT: Duration = Duration::from_secs(2);

/// For the app, which lies in `dir`, and for its code directories, unless they are pinned to a commit already.
pub(crate) fn add_commits(app: &mut AppSpec, dir: &Path) {
    let mut known = HashMap::<PathBuf, _>::new();
    let mut commit_of = |dir: &Path| {
        let root = dir.ancestors().find(|above| above.join(".git").exists())?;
        known.entry(root.into()).or_insert_with(|| head_of(root)).clone()
    };
    if app.commit.is_none() {
        app.work_tree_commit = commit_of(dir);
    }
    for module in &mut app.modules {
        let code = module.launch.code.as_ref().filter(|code| code.commit.is_none());
        module.work_tree_commit = code.and_then(|code| commit_of(code.path.as_ref()));
    }
}

/// It ends in `-dirty` if a tracked file differs from it.
fn head_of(root: &Path) -> Option<String> {
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]);
    for name in WITHHELD_VARIABLES.iter().chain(&["GIT_DIR", "GIT_WORK_TREE"]) {
        git.env_remove(name);
    }
    let status = scalebox_outside::run(git.current_dir(root), std::io::empty(), TIMEOUT).ok()?;
    let commit = status.lines().find_map(|line| line.strip_prefix("# branch.oid ")).filter(|id| *id != "(initial)")?;
    let is_dirty = status.lines().any(|line| !line.starts_with('#'));
    Some(format!("{commit}{}", if is_dirty { "-dirty" } else { "" }))
}
