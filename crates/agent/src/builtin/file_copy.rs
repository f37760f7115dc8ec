//! `file-copy`: copies one path with rsync, which gives a file its final name only when it is whole.

use super::Task;
use super::location::{Location, Remote, relative_path};
use crate::files::sync_tree;
use anyhow::{Context, bail, ensure};
use scalebox_model::{NewTask, parse_bool};
use scalebox_protocol::random_bytes;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// One path under two locations, of which at most one is remote.
struct Transfer {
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
    let transfer = Transfer { source, target, name };
    transfer.prepare()?;
    if keeps_source {
        transfer.rsync(&["--ignore-times"])?;
    } else {
        transfer.move_safely()?;
    }
    for (location, list) in [(&transfer.source, "input-files.txt"), (&transfer.target, "output-files.txt")] {
        let path = location.path.join(&transfer.name);
        if location.remote.is_none() && is_listable(&path) {
            add_line(list, &path)?;
        }
    }
    if std::env::var_os("SINK_MODULE").is_some() {
        task.emit(vec![NewTask { body: task.body.clone(), ..NewTask::default() }])?;
    }
    Ok(())
}

fn is_listable(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b"\r\n".contains(byte))
}

fn add_line(list: &str, path: &Path) -> anyhow::Result<()> {
    let list = Path::new(&std::env::var_os("WORK_DIR").context("WORK_DIR is not set")?).join(list);
    let mut file = std::fs::File::options().create(true).append(true).open(list)?;
    Ok(file.write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?)
}

impl Transfer {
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
        }
        if self.remote().is_none() {
            let original = from.canonicalize().with_context(|| format!("cannot read {}", from.display()))?;
            let is_inside = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(&original));
            ensure!(!is_inside(&to) && !is_inside(target), "{} would be copied onto itself", from.display());
        }
        Ok(())
    }

    /// The source goes only once the copy is another file, and on its disk.
    fn move_safely(&self) -> anyhow::Result<()> {
        let (from, to) = self.paths();
        let is_local = self.source.remote.is_none();
        ensure!(!is_local || is_listable(&from), "a name with a line break cannot be removed; set keep_source");
        // An earlier attempt may have moved a remote source, and then been lost.
        let may_be_gone = !is_local && to.exists() && std::env::var("TASK_ATTEMPT").is_ok_and(|number| number != "1");
        let if_gone = may_be_gone.then_some("--ignore-missing-args");
        self.rsync(&["--ignore-times"].into_iter().chain(if_gone).collect::<Vec<_>>())?;
        self.check_apart()?;
        self.sync_target().with_context(|| format!("cannot write {}", to.display()))?;
        // A local source waits for the task's success to be durable too, so that a retry still finds it.
        if is_local {
            add_line("removed-files.txt", &from)
        } else {
            self.rsync(&["--remove-source-files"].into_iter().chain(if_gone).collect::<Vec<_>>())
        }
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

    /// Two hosts may share a file system. Then a mark beside the local file shows beside the remote one.
    fn check_apart(&self) -> anyhow::Result<()> {
        let (Some(remote), (from, to)) = (self.remote(), self.paths()) else { return Ok(()) };
        let name = format!(".scalebox-{:x}", u64::from_le_bytes(random_bytes()));
        let (here, there) = if self.source.remote.is_none() { (&from, &to) } else { (&to, &from) };
        let (here, there) = (here.with_file_name(&name), there.with_file_name(&name));
        // A link to nothing is no entry for `dir-list`.
        std::os::unix::fs::symlink("nothing/at/all", &here)
            .with_context(|| format!("cannot make {}", here.display()))?;
        let look = ["sh", "-c", r#"if [ -L "$0" ]; then echo seen; fi"#].map(OsStr::new);
        let seen = remote.run(&[&look[..], &[there.as_os_str()]].concat());
        std::fs::remove_file(here)?;
        ensure!(seen?.is_empty(), "{} was copied onto itself, and stays: both hosts see one file", from.display());
        Ok(())
    }

    fn rsync(&self, options: &[&str]) -> anyhow::Result<()> {
        let mut command = Command::new("rsync");
        // A link is copied as the file it names. The directories above the name keep their own modes and links.
        command.args(["--recursive", "--copy-links", "--perms", "--times", "--no-implied-dirs"]).args(options);
        // The name comes on standard input, where no character is special.
        command.args(["--protect-args", "--from0", "--files-from=-"]);
        command.args(self.remote().map(|remote| format!("--rsh={}", remote.ssh().join(" "))));
        if self.target.remote.is_some() {
            let target = self.target.path.to_string_lossy();
            command.arg(format!("--rsync-path=mkdir -p {} && rsync", shlex::try_quote(&target)?));
        }
        command.args([address(&self.source), address(&self.target)]);
        let mut rsync = command.stdin(Stdio::piped()).spawn().context("cannot run rsync")?;
        // If rsync has ended already, its status says why. `./` keeps a name with a leading `#` from being a comment.
        let line = [b"./", self.name.as_os_str().as_bytes(), b"\0"].concat();
        let _ = rsync.stdin.take().expect("it is piped").write_all(&line);
        match rsync.wait()? {
            status if status.success() => Ok(()),
            status => bail!("rsync ended with {status}"),
        }
    }
}

fn address(location: &Location) -> OsString {
    let mut address =
        OsString::from(location.remote.as_ref().map_or(String::new(), |Remote { login, .. }| format!("{login}:")));
    address.push(location.path.join(""));
    address
}
