//! A copy between two other hosts, which rsync cannot make in one run. It passes through `WORK_DIR`.

use super::location::Location;
use super::transfer::{FileTransfer, files_under, hidden_name, is_repeat};
use super::work_dir;
use crate::files::{remove_all, total_bytes};
use anyhow::ensure;
use std::os::unix::ffi::OsStrExt;

/// Gives the bytes that it has passed on.
pub fn relay(whole: &FileTransfer, keeps_source: bool) -> anyhow::Result<u64> {
    let stop = Location { remote: None, path: work_dir()?.join(hidden_name()) };
    std::fs::create_dir(&stop.path)?;
    let relayed = relay_through(&stop, whole, keeps_source);
    remove_all(&stop.path)?;
    relayed
}

fn relay_through(stop: &Location, whole: &FileTransfer, keeps_source: bool) -> anyhow::Result<u64> {
    let inward = FileTransfer { target: stop.clone(), ..whole.clone() };
    let outward = FileTransfer { source: stop.clone(), ..whole.clone() };
    let ((from, to), held) = (whole.paths(), inward.paths().1);
    let exists =
        |location: &Location, path| location.run(r#"[ ! -e "$0" ] || echo yes"#, &[path]).map(|yes| !yes.is_empty());
    if !keeps_source && is_repeat() && !exists(&whole.source, &from)? && exists(&whole.target, &to)? {
        return Ok(0);
    }
    inward.copy(None)?;
    // rsync skips other kinds of file, and still exits 0.
    ensure!(held.exists(), "{} is neither a file nor a directory", from.display());
    outward.copy(None)?;
    if !keeps_source {
        whole.secure_target()?;
        remove_source(&inward)?;
    }
    Ok(total_bytes(&held)?)
}

/// Removes exactly the files that have been passed on. rsync's own removal would also take those that came later.
fn remove_source(inward: &FileTransfer) -> anyhow::Result<()> {
    let (from, held) = inward.paths();
    if held.is_dir() {
        inward.refuse_directory_links()?;
    }
    let listed = inward.rsync(["--dry-run", "--existing", "--out-format=%i"])?;
    let has_changed = listed.split(|&byte| byte == b'\n').any(|line| line.starts_with(b">f"));
    ensure!(!has_changed, "{} changed while it was copied, and stays", from.display());
    let mut names = Vec::new();
    for path in files_under(&held)?.keys() {
        names.extend([path.strip_prefix(&inward.target.path)?.as_os_str().as_bytes(), b"\0"].concat());
    }
    let removed = inward.source.output(r#"cd "$0" && xargs -0 rm -f --"#, &[&inward.source.path], &names)?;
    inward.source.check(removed).map(drop)
}
