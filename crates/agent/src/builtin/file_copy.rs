//! `file-copy`: copies or moves one path, and forwards it.

use super::location::{Location, is_in_scratch, is_in_slot_only, relative_path, vtask_dir};
use super::transfer::{FileTransfer, files_under, is_repeat, version};
use super::{Task, add_to_work_file, relay};
use crate::copies::Copies;
use crate::files::total_bytes;
use anyhow::{Context, bail, ensure};
use scalebox_model::{NewTask, parse_bool};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub fn run(task: &mut Task) -> anyhow::Result<()> {
    let (source, target) = (location(task, "source")?, location(task, "target")?);
    let keeps_source = match task.spelled_option(&["keep_source", "keep_source_file"]) {
        Some(text) => parse_bool(&text).with_context(|| format!("keep_source is `{text}`, not yes or no"))?,
        None => true,
    };
    let name = relative_path(&task.body)?;
    ensure!(name.parent().is_some(), "the body names no file");
    let transfer = FileTransfer { source, target, name, options: rsync_options(task)? };
    let sent_bytes = match transfer.source.remote.is_some() && transfer.target.remote.is_some() {
        true => relay::relay(&transfer, keeps_source)?,
        false => copy_directly(&transfer, keeps_source)?,
    };
    for (direction, location) in [("from", &transfer.source), ("to", &transfer.target)] {
        if let Some(remote) = &location.remote {
            add_to_work_file("network-files.txt", format!("{direction},{},{sent_bytes}\n", remote.host()).as_bytes())?;
        }
    }
    if std::env::var_os("SINK_MODULE").is_some_and(|sink| !sink.is_empty()) {
        task.emit(vec![NewTask { body: task.body.clone(), ..NewTask::default() }])?;
    }
    Ok(())
}

/// `side` is `source` or `target`.
fn location(task: &Task, side: &str) -> anyhow::Result<Location> {
    let url = task.option(&format!("{side}_url")).with_context(|| format!("{side}_url is not set"))?;
    Location::parse(&url, task.spelled_option(&[&format!("{side}_jump"), &format!("{side}_jump_servers")]))
}

fn rsync_options(task: &Task) -> anyhow::Result<Vec<String>> {
    let limit = task.spelled_option(&["bwlimit", "rsync_bwlimit"]);
    let mut options = Vec::from_iter(limit.map(|limit| format!("--bwlimit={limit}")));
    if let Some(text) = task.option("zstd_clevel") {
        let level: i32 = text.parse().with_context(|| format!("zstd_clevel is `{text}`, not a whole number"))?;
        options.extend(["--compress".into(), "--compress-choice=zstd".into(), format!("--compress-level={level}")]);
    }
    Ok(options)
}

/// At most one side is remote. Gives the bytes that went over the network.
fn copy_directly(transfer: &FileTransfer, keeps_source: bool) -> anyhow::Result<u64> {
    prepare(transfer)?;
    tie_to_vtask(transfer, keeps_source)?;
    if keeps_source { transfer.copy(None) } else { move_safely(transfer) }?;
    let mut sent_bytes = 0;
    for (location, list) in [(&transfer.source, "input-files.txt"), (&transfer.target, "output-files.txt")] {
        let path = location.path.join(&transfer.name);
        if location.remote.is_none() {
            // rsync skips other kinds of file, and still exits 0.
            ensure!(path.is_file() || path.is_dir(), "{} is neither a file nor a directory", path.display());
            add_lines(list, is_listable(&path).then_some(&path))?;
            sent_bytes = transfer.remote().map_or(Ok(0), |_| total_bytes(&path))?;
        }
    }
    Ok(sent_bytes)
}

fn is_listable(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b"\r\n".contains(byte))
}

fn add_lines<'a>(list: &str, paths: impl IntoIterator<Item = &'a PathBuf>) -> anyhow::Result<()> {
    let lines: Vec<_> = paths.into_iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\n"]).collect();
    add_to_work_file(list, &lines.concat())
}

fn prepare(transfer: &FileTransfer) -> anyhow::Result<()> {
    let ((from, to), target) = (transfer.paths(), &transfer.target.path);
    if transfer.target.remote.is_none() {
        std::fs::create_dir_all(target).with_context(|| format!("cannot make {}", target.display()))?;
        ensure!(!is_in_slot_only(target), "{} is not the host's, and would go with the slot", target.display());
    }
    if transfer.remote().is_none() {
        let original = from.canonicalize().with_context(|| format!("cannot read {}", from.display()))?;
        let is_inside = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(&original));
        ensure!(!is_inside(&to) && !is_inside(target), "{} would be copied onto itself", from.display());
    }
    Ok(())
}

/// A copy in the host's scratch goes when its vtask starts again, unless it would be the only one left.
fn tie_to_vtask(transfer: &FileTransfer, keeps_source: bool) -> anyhow::Result<()> {
    let Some(vtask_dir) = vtask_dir().filter(|_| transfer.target.remote.is_none()) else { return Ok(()) };
    let resolve = |location: &Location| location.path.canonicalize().map(|dir| dir.join(&transfer.name));
    let (vtask_dir_on_host, copy) = (vtask_dir.canonicalize()?, resolve(&transfer.target)?);
    let (copies, is_remote_move) = (Copies::of(&vtask_dir), !keeps_source && transfer.source.remote.is_some());
    if copy.starts_with(&vtask_dir_on_host) {
        let why = "a remote source cannot be moved into VTASK_DIR, which a restart empties; set keep_source";
        ensure!(!is_remote_move, why);
        return Ok(());
    }
    // A source outside scratch stays until the vtask has succeeded, and one of the vtask's own is made again.
    let comes_back = |source: PathBuf| {
        !is_in_scratch(&source) || copies.paths().chain([vtask_dir_on_host]).any(|own| source.starts_with(own))
    };
    if is_in_scratch(&copy) && !is_remote_move && (keeps_source || comes_back(resolve(&transfer.source)?)) {
        copies.add(&copy).with_context(|| format!("cannot note the copy beside {}", vtask_dir.display()))?;
    }
    Ok(())
}

/// The source goes only once the copy is another file, and on its disk. Its directories stay, for what arrives
/// in them meanwhile.
fn move_safely(transfer: &FileTransfer) -> anyhow::Result<()> {
    let (from, to) = transfer.paths();
    if transfer.source.remote.is_none() {
        let files = files_under(&from).with_context(|| format!("cannot read {}", from.display()))?;
        let can_list = files.keys().all(|path| is_listable(path));
        ensure!(can_list, "a name with a line break cannot be removed; set keep_source");
        transfer.copy(None)?;
        transfer.secure_target()?;
        if let Some((path, _)) = files.iter().find(|(path, seen)| version(path).ok().as_ref() != Some(seen)) {
            bail!("{} changed while it was copied, and stays", path.display());
        }
        // The removal waits until the task's success is durable too, so that a retry still finds the source.
        return add_lines("removed-files.txt", files.keys());
    }
    let if_gone = (to.exists() && is_repeat()).then_some("--ignore-missing-args");
    transfer.copy(if_gone)?;
    transfer.secure_target()?;
    if to.is_dir() {
        transfer.refuse_directory_links()?;
    }
    transfer.rsync(["--remove-source-files"].into_iter().chain(if_gone)).map(drop)
}
