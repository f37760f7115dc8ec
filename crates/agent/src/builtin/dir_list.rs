//! `dir-list`: one task for each entry under a directory.

use super::Task;
use super::location::{Location, Remote, relative_path};
use anyhow::{Context, anyhow, bail, ensure};
use scalebox_model::{Headers, NewTask, Text, limits};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const TASKS_PER_CALL: usize = 10_000;

pub fn run(task: &mut Task) -> anyhow::Result<()> {
    let url = task.option("prefix_url").unwrap_or(if task.body.0.starts_with(b"/") { "/" } else { "." }.into());
    let (prefix, directory) = (Location::parse(&url)?, relative_path(&task.body)?);
    let filter = task.option("regex_filter").map(|pattern| limits::regex(&pattern)).transpose();
    let filter = filter.map_err(|cause| anyhow!("regex_filter: {cause}"))?;
    let wants_directories = match task.option("entry_type").map(|kind| kind.to_ascii_lowercase()).as_deref() {
        None | Some("file" | "f") => false,
        Some("directory" | "dir" | "d") => true,
        Some(other) => bail!("entry_type is `{other}`, not file or directory"),
    };
    let mut entries = Vec::new();
    let mut add = |entry: &Path| {
        let body = directory.join(entry).into_os_string().into_encoded_bytes();
        entries.extend(filter.as_ref().is_none_or(|filter| filter.is_match(&body)).then_some(Text(body)));
        let most = limits::EMITS_PER_ATTEMPT;
        ensure!(entries.len() <= most, "the entries are past the limit of {most}; list the subdirectories one by one");
        Ok(())
    };
    let root = prefix.path.join(&directory);
    match &prefix.remote {
        None => list_local(&root, wants_directories, &mut add)?,
        Some(remote) => list_remote(remote, &root, wants_directories, &mut add)?,
    }
    entries.sort();
    let headers = Headers::from([("source_url".into(), url)]);
    let new_task = |body: &Text| NewTask { body: body.clone(), headers: headers.clone(), ..NewTask::default() };
    entries.chunks(TASKS_PER_CALL).try_for_each(|bodies| task.emit(bodies.iter().map(new_task).collect()))
}

/// A link counts as what it points to, but is not entered.
fn list_local(
    root: &Path,
    wants_directories: bool,
    add: &mut impl FnMut(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        let path = root.join(&directory);
        for entry in std::fs::read_dir(&path).with_context(|| format!("cannot list {}", path.display()))? {
            let entry = entry?;
            let (name, kind) = (directory.join(entry.file_name()), entry.file_type()?);
            let target = if kind.is_symlink() {
                entry.path().metadata().map_or(kind, |target| target.file_type())
            } else {
                kind
            };
            if if wants_directories { target.is_dir() } else { target.is_file() } {
                add(&name)?;
            }
            pending.extend(kind.is_dir().then_some(name));
        }
    }
    Ok(())
}

fn list_remote(
    remote: &Remote,
    root: &Path,
    wants_directories: bool,
    add: &mut impl FnMut(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let tests = ["-mindepth", "1", "-xtype", if wants_directories { "d" } else { "f" }, "-printf", "%P\\0"];
    let words = [&["find".as_ref(), "-H".as_ref(), root.as_os_str()], &tests.map(OsStr::new)[..]].concat();
    let listed = remote.run(&words).with_context(|| format!("cannot list {}", root.display()))?;
    let mut names = listed.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names.try_for_each(|name| add(OsStr::from_bytes(name).as_ref()))
}
