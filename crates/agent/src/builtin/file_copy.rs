//! `file-copy`: copies one path with rsync, which gives a file its final name only when it is whole.

use super::location::{Location, Remote, is_in_scratch, is_in_slot_only, relative_path, vtask_dir};
use super::{Task, ToolFailed};
use crate::copies::Copies;
use crate::files::sync_tree;
use anyhow::{Context, bail, ensure};
use scalebox_model::{NewTask, parse_bool};
use scalebox_protocol::random_bytes;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

/// One path under two locations, of which at most one is remote.
struct FileTransfer {
    source: Location,
    target: Location,
    name: PathBuf,
}

pub fn run(task: &mut Task) -> anyhow::Result<()> {
    let location = |name| Location::parse(&task.option(name).with_context(|| format!("{name} is not set"))?);
    let (source, target) = (location("source_url")?, location("target_url")?);
    let keeps_source = match task.option("keep_source") {
        Some(text) => parse_bool(&text).with_context(|| format!("keep_source is `{text}`, not yes or no"))?,
        None => true,
    };
    let name = relative_path(&task.body)?;
    ensure!(name.parent().is_some(), "the body names no file");
    ensure!(
        source.remote.is_none() || target.remote.is_none(),
        "source_url and target_url are both remote, which rsync cannot do"
    );
    let transfer = FileTransfer { source, target, name };
    transfer.prepare()?;
    transfer.tie_to_vtask(keeps_source)?;
    if keeps_source {
        transfer.rsync(["--ignore-times"])?;
    } else {
        transfer.move_safely()?;
    }
    for (location, list) in [(&transfer.source, "input-files.txt"), (&transfer.target, "output-files.txt")] {
        let path = location.path.join(&transfer.name);
        if location.remote.is_none() {
            // rsync skips other kinds of file, and still exits 0.
            ensure!(path.is_file() || path.is_dir(), "{} is neither a file nor a directory", path.display());
            add_lines(list, is_listable(&path).then_some(&path))?;
        }
    }
    if std::env::var_os("SINK_MODULE").is_some_and(|sink| !sink.is_empty()) {
        task.emit(vec![NewTask { body: task.body.clone(), ..NewTask::default() }])?;
    }
    Ok(())
}

fn is_listable(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b"\r\n".contains(byte))
}

fn add_lines<'a>(list: &str, paths: impl IntoIterator<Item = &'a PathBuf>) -> anyhow::Result<()> {
    let list = Path::new(&std::env::var_os("WORK_DIR").context("WORK_DIR is not set")?).join(list);
    let lines: Vec<_> = paths.into_iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\n"]).collect();
    Ok(std::fs::File::options().create(true).append(true).open(list)?.write_all(&lines.concat())?)
}

/// A file's size and the time of its last write.
type Version = (u64, SystemTime);

fn version(path: &Path) -> io::Result<Version> {
    path.metadata().and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
}

/// The files and links at or under a path. rsync skips all other kinds.
fn files_under(root: &Path) -> io::Result<BTreeMap<PathBuf, Version>> {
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

impl FileTransfer {
    fn paths(&self) -> (PathBuf, PathBuf) {
        (self.source.path.join(&self.name), self.target.path.join(&self.name))
    }

    fn remote(&self) -> Option<&Remote> {
        self.source.remote.as_ref().or(self.target.remote.as_ref())
    }

    fn prepare(&self) -> anyhow::Result<()> {
        let ((from, to), target) = (self.paths(), &self.target.path);
        if self.target.remote.is_none() {
            std::fs::create_dir_all(target).with_context(|| format!("cannot make {}", target.display()))?;
            ensure!(!is_in_slot_only(target), "{} is not the host's, and would go with the slot", target.display());
        }
        if self.remote().is_none() {
            let original = from.canonicalize().with_context(|| format!("cannot read {}", from.display()))?;
            let is_inside = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(&original));
            ensure!(!is_inside(&to) && !is_inside(target), "{} would be copied onto itself", from.display());
        }
        Ok(())
    }

    /// A copy in the host's scratch goes when its vtask starts again, unless it would be the only one left.
    fn tie_to_vtask(&self, keeps_source: bool) -> anyhow::Result<()> {
        let Some(vtask_dir) = vtask_dir().filter(|_| self.target.remote.is_none()) else { return Ok(()) };
        let resolve = |location: &Location| location.path.canonicalize().map(|dir| dir.join(&self.name));
        let (vtask_dir_on_host, copy) = (vtask_dir.canonicalize()?, resolve(&self.target)?);
        let (copies, is_remote_move) = (Copies::of(&vtask_dir), !keeps_source && self.source.remote.is_some());
        if copy.starts_with(&vtask_dir_on_host) {
            let why = "a remote source cannot be moved into VTASK_DIR, which a restart empties; set keep_source";
            ensure!(!is_remote_move, why);
            return Ok(());
        }
        // A source outside scratch stays until the vtask has succeeded, and one of the vtask's own is made again.
        let comes_back = |source: PathBuf| {
            !is_in_scratch(&source) || copies.paths().chain([vtask_dir_on_host]).any(|own| source.starts_with(own))
        };
        if is_in_scratch(&copy) && !is_remote_move && (keeps_source || comes_back(resolve(&self.source)?)) {
            copies.add(&copy).with_context(|| format!("cannot note the copy beside {}", vtask_dir.display()))?;
        }
        Ok(())
    }

    /// The source goes only once the copy is another file, and on its disk. Its directories stay, for what arrives
    /// in them meanwhile.
    fn move_safely(&self) -> anyhow::Result<()> {
        let (from, to) = self.paths();
        let Some(remote) = &self.source.remote else {
            let files = files_under(&from).with_context(|| format!("cannot read {}", from.display()))?;
            let can_list = files.keys().all(|path| is_listable(path));
            ensure!(can_list, "a name with a line break cannot be removed; set keep_source");
            self.copy_durably(None)?;
            if let Some((path, _)) = files.iter().find(|(path, seen)| version(path).ok().as_ref() != Some(seen)) {
                bail!("{} changed while it was copied, and stays", path.display());
            }
            // The removal waits until the task's success is durable too, so that a retry still finds the source.
            return add_lines("removed-files.txt", files.keys());
        };
        // An earlier attempt may have moved the source, and then been lost.
        let may_be_gone = to.exists() && std::env::var("TASK_ATTEMPT").is_ok_and(|number| number != "1");
        let if_gone = may_be_gone.then_some("--ignore-missing-args");
        self.copy_durably(if_gone)?;
        if to.is_dir() {
            // rsync would remove the files in the directory that such a link names.
            let tests = ["-type", "l", "-xtype", "d", "-print", "-quit"].map(OsStr::new);
            let link = remote.run(&[&["find".as_ref(), from.as_os_str()], &tests[..]].concat())?;
            let link = String::from_utf8_lossy(link.trim_ascii_end());
            ensure!(link.is_empty(), "{link} is a link to a directory, so the source stays; set keep_source");
        }
        self.rsync(["--remove-source-files"].into_iter().chain(if_gone))
    }

    fn copy_durably(&self, option: Option<&str>) -> anyhow::Result<()> {
        self.rsync(["--ignore-times"].into_iter().chain(option))?;
        self.check_distinct()?;
        self.sync_target().with_context(|| format!("cannot write {}", self.paths().1.display()))
    }

    fn sync_target(&self) -> anyhow::Result<()> {
        let (_, to) = self.paths();
        let parent = to.parent().unwrap_or(&to);
        let Some(remote) = &self.target.remote else {
            return Ok(sync_tree(&to).and_then(|()| std::fs::File::open(parent)?.sync_all())?);
        };
        let script = ["sh", "-c", r#"find "$0" -exec sync "$1" {} +"#].map(OsStr::new);
        remote.run(&[&script[..], &[to.as_os_str(), parent.as_os_str()]].concat()).map(drop)
    }

    /// Checks that source and target are different files. Where two hosts share a file system, a marker beside the
    /// local file shows beside the remote one.
    fn check_distinct(&self) -> anyhow::Result<()> {
        let (Some(remote), (from, to)) = (self.remote(), self.paths()) else { return Ok(()) };
        let name = format!(".scalebox-{:x}", u64::from_le_bytes(random_bytes()));
        let (here, there) = if self.source.remote.is_none() { (&from, &to) } else { (&to, &from) };
        let (here, there) = (here.with_file_name(&name), there.with_file_name(&name));
        // The marker is a dangling link, which `dir-list` does not list.
        std::os::unix::fs::symlink("nothing/at/all", &here)
            .with_context(|| format!("cannot make {}", here.display()))?;
        let look = ["sh", "-c", r#"if [ -L "$0" ]; then echo seen; fi"#].map(OsStr::new);
        let seen = remote.run(&[&look[..], &[there.as_os_str()]].concat());
        std::fs::remove_file(here)?;
        ensure!(seen?.is_empty(), "{} was copied onto itself, and stays: both hosts see one file", from.display());
        Ok(())
    }

    fn rsync<'a>(&self, options: impl IntoIterator<Item = &'a str>) -> anyhow::Result<()> {
        let mut command = Command::new("rsync");
        // A link is copied as the file it names. The directories above the name keep their own modes and links.
        command.args(["--recursive", "--copy-links", "--perms", "--times", "--no-implied-dirs"]).args(options);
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
        let mut rsync = command.stdin(Stdio::piped()).spawn().context("cannot run rsync")?;
        // If rsync has ended already, its status says why. `./` keeps a name with a leading `#` from being a comment.
        let line = [b"./", self.name.as_os_str().as_bytes(), b"\0"].concat();
        let _ = rsync.stdin.take().expect("it is piped").write_all(&line);
        match rsync.wait()? {
            status if status.success() => Ok(()),
            status => Err(ToolFailed("rsync", status).into()),
        }
    }
}

fn address(location: &Location) -> PathBuf {
    location.remote.as_ref().map_or_else(|| location.path.join(""), |Remote { login, .. }| format!("{login}:./").into())
}
