//! The steps of a copy with rsync, which gives a file its final name only when it is whole.

use super::ToolFailed;
use super::location::{Location, Remote};
use crate::files::sync_tree;
use anyhow::{Context, ensure};
use scalebox_protocol::random_bytes;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::SystemTime;

/// One path under two locations.
#[derive(Clone)]
pub struct FileTransfer {
    pub source: Location,
    pub target: Location,
    pub name: PathBuf,
    /// For every run of rsync.
    pub options: Vec<String>,
}

/// A file's size and the time of its last write.
type Version = (u64, SystemTime);

pub fn version(path: &Path) -> io::Result<Version> {
    path.metadata().and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
}

/// The files and links at or under a path. rsync skips all other kinds.
pub fn files_under(root: &Path) -> io::Result<BTreeMap<PathBuf, Version>> {
    let (mut files, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let kind = path.symlink_metadata()?.file_type();
        if kind.is_dir() {
            path.read_dir()?.try_for_each(|entry| entry.map(|entry| pending.push(entry.path())))?;
        } else if kind.is_file() || kind.is_symlink() {
            files.insert(path.clone(), version(&path)?);
        }
    }
    Ok(files)
}

/// Whether an earlier attempt may have moved a remote source, and then been lost.
pub fn is_repeat() -> bool {
    std::env::var("TASK_ATTEMPT").is_ok_and(|number| number != "1")
}

/// A name that no file has.
pub fn hidden_name() -> String {
    format!(".scalebox-{:x}", u64::from_le_bytes(random_bytes()))
}

impl FileTransfer {
    pub fn paths(&self) -> (PathBuf, PathBuf) {
        (self.source.path.join(&self.name), self.target.path.join(&self.name))
    }

    pub fn remote(&self) -> Option<&Remote> {
        self.source.remote.as_ref().or(self.target.remote.as_ref())
    }

    pub fn copy(&self, option: Option<&str>) -> anyhow::Result<()> {
        Ok(io::stdout().write_all(&self.rsync(["--ignore-times"].into_iter().chain(option))?)?)
    }

    /// Makes sure that the copy is another file than the source, and on its disk.
    pub fn secure_target(&self) -> anyhow::Result<()> {
        self.check_distinct()?;
        self.sync_target().with_context(|| format!("cannot write {}", self.paths().1.display()))
    }

    fn sync_target(&self) -> anyhow::Result<()> {
        let (_, to) = self.paths();
        let parent = to.parent().unwrap_or(&to);
        match self.target.remote {
            None => Ok(sync_tree(&to).and_then(|()| std::fs::File::open(parent)?.sync_all())?),
            Some(_) => self.target.run(r#"find "$0" -exec sync "$1" {} +"#, &[&to, parent]).map(drop),
        }
    }

    /// Where two hosts share a file system, a marker beside one file shows beside the other.
    fn check_distinct(&self) -> anyhow::Result<()> {
        let (Some(_), (from, to)) = (self.remote(), self.paths()) else { return Ok(()) };
        let name = hidden_name();
        let mut sides = [(&self.target, to.with_file_name(&name)), (&self.source, from.with_file_name(&name))];
        sides.sort_by_key(|(location, _)| location.remote.is_some());
        let [(near, marker), (far, twin)] = sides;
        // The marker is a dangling link, which `dir-list` does not list.
        near.run(r#"ln -s nothing/at/all "$0""#, &[&marker])?;
        let seen = far.run(r#"if [ -L "$0" ]; then echo seen; fi"#, &[&twin]);
        near.run(r#"rm "$0""#, &[&marker])?;
        ensure!(seen?.is_empty(), "{} was copied onto itself, and stays: both hosts see one file", from.display());
        Ok(())
    }

    /// To move a directory would remove the files in any directory that a link in it names.
    pub fn refuse_directory_links(&self) -> anyhow::Result<()> {
        let link = self.source.run(r#"find "$0" -type l -xtype d -print -quit"#, &[&self.paths().0])?;
        let link = String::from_utf8_lossy(link.trim_ascii_end());
        ensure!(link.is_empty(), "{link} is a link to a directory, so the source stays; set keep_source");
        Ok(())
    }

    /// At most one side may be remote. Gives what rsync has printed.
    pub fn rsync<'a>(&self, options: impl IntoIterator<Item = &'a str>) -> anyhow::Result<Vec<u8>> {
        let mut command = Command::new("rsync");
        // A link is copied as the file it names. The directories above the name keep their own modes and links.
        command.args(["--recursive", "--copy-links", "--perms", "--times", "--no-implied-dirs"]);
        command.args(&self.options).args(options);
        // The name comes on standard input, where no character is special.
        command.args(["--protect-args", "--from0", "--files-from=-"]);
        command.args(self.remote().map(|remote| format!("--rsh={}", remote.ssh().join(" "))));
        // The other side would expand wildcards in its directory's name, so it starts there.
        for (location, is_target) in [(&self.source, false), (&self.target, true)] {
            if location.remote.is_some() {
                let dir = location.path.to_string_lossy();
                let dir = shlex::try_quote(&dir)?;
                let make = if is_target { format!("mkdir -p {dir} && ") } else { String::new() };
                command.arg(format!("--rsync-path={make}cd {dir} && rsync"));
            }
        }
        command.args([address(&self.source), address(&self.target)]);
        let mut rsync = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run rsync")?;
        // If rsync has ended already, its status says why. `./` keeps a name with a leading `#` from being a comment.
        let line = [b"./", self.name.as_os_str().as_bytes(), b"\0"].concat();
        let _ = rsync.stdin.take().expect("it is piped").write_all(&line);
        let Output { status, stdout, .. } = rsync.wait_with_output()?;
        if status.success() { Ok(stdout) } else { Err(ToolFailed("rsync", status).into()) }
    }
}

fn address(location: &Location) -> PathBuf {
    location.remote.as_ref().map_or_else(|| location.path.join(""), |Remote { login, .. }| format!("{login}:./").into())
}
