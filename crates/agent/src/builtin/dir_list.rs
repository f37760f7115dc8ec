//! `dir-list`: one task for each entry under a directory.

use super::Task;
use super::location::{Location, relative_path};
use anyhow::{Context, anyhow, bail, ensure};
use scalebox_model::{Headers, NewTask, Text, limits};
use std::ffi::OsStr;
use std::fmt::Display;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const TASKS_PER_CALL: usize = 10_000;

pub fn run(task: &mut Task) -> anyhow::Result<()> {
    let url = task.option("prefix_url").unwrap_or(if task.body.0.starts_with(b"/") { "/" } else { "." }.into());
    let (prefix, directory) = (Location::parse(&url, task.option("jump_servers"))?, relative_path(&task.body)?);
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
        Some(_) => list_remote(&prefix, &root, wants_directories, &mut add)?,
    }
    entries.sort();
    let headers = Headers::from([("source_url".into(), url)]);
    let new_task = |body: &Text| NewTask { body: body.clone(), headers: headers.clone(), ..NewTask::default() };
    entries.chunks(TASKS_PER_CALL).try_for_each(|bodies| task.emit(bodies.iter().map(new_task).collect()))
}

/// A link counts as what it points to. A directory that holds itself through a link is entered only once.
fn list_local(
    root: &Path,
    wants_directories: bool,
    add: &mut impl FnMut(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let cannot_list = |path: &Path| format!("cannot list {}", path.display());
    let identity =
        |path: &Path| path.metadata().map(|found| (found.dev(), found.ino())).with_context(|| cannot_list(path));
    let mut pending = vec![(PathBuf::new(), vec![identity(root)?])];
    while let Some((directory, ancestors)) = pending.pop() {
        let path = root.join(&directory);
        for entry in std::fs::read_dir(&path).with_context(|| cannot_list(&path))? {
            let entry = entry?;
            let (name, kind) = (directory.join(entry.file_name()), entry.file_type()?);
            let target = kind.is_symlink().then(|| entry.path().metadata().ok()).flatten();
            let kind = target.map_or(kind, |target| target.file_type());
            if kind.is_dir() {
                let own = identity(&entry.path())?;
                if ancestors.contains(&own) {
                    note_loop(entry.path().display());
                    continue;
                }
                pending.push((name.clone(), [&ancestors[..], &[own]].concat()));
            }
            if if wants_directories { kind.is_dir() } else { kind.is_file() } {
                add(&name)?;
            }
        }
    }
    Ok(())
}

fn note_loop(what: impl Display) {
    let _ = writeln!(std::io::stderr(), "dir-list: a loop of links is skipped: {what}");
}

fn list_remote(
    location: &Location,
    root: &Path,
    wants_directories: bool,
    add: &mut impl FnMut(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    const LOOPS: [&str; 2] = ["find: File system loop detected", "Too many levels of symbolic links"];
    let kind = if wants_directories { "d" } else { "f" };
    let script = r#"test -d "$0" || { echo no such directory >&2; exit 2; }
        LC_ALL=C exec find -L "$0" -mindepth 1 -type "$1" -printf '%P\0'"#;
    let output = location.output(script, &[root, kind.as_ref()], b"")?;
    // A loop makes find exit 1, though it has listed everything else.
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    let complaints: Vec<_> = said.lines().filter(|line| line.starts_with("find: ")).collect();
    let is_loop = |line: &&str| line.starts_with(LOOPS[0]) || line.ends_with(LOOPS[1]);
    let listed = if output.status.code() == Some(1) && !complaints.is_empty() && complaints.iter().all(is_loop) {
        complaints.into_iter().for_each(note_loop);
        output.stdout
    } else {
        location.check(output).with_context(|| format!("cannot list {}", root.display()))?
    };
    let mut names = listed.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names.try_for_each(|name| add(OsStr::from_bytes(name).as_ref()))
}
