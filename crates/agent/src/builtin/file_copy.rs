//! `file-copy`: copies one path with rsync, which gives a file its final name only when it is whole.

use super::Task;
use super::location::{Location, Remote, relative_path};
use anyhow::{Context, bail, ensure};
use scalebox_model::{NewTask, parse_bool};
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

pub fn run(task: &mut Task) -> anyhow::Result<()> {
    let location = |name| Location::parse(&task.option(name).with_context(|| format!("{name} is not set"))?);
    let (source, target) = (location("source_url")?, location("target_url")?);
    let keeps_source = match task.option("keep_source") {
        Some(text) => parse_bool(&text).with_context(|| format!("keep_source is `{text}`, not yes or no"))?,
        None => true,
    };
    let name = relative_path(&task.body)?;
    ensure!(name.parent().is_some(), "the body names no file");
    let (from, to) = (source.path.join(&name), target.path.join(&name));
    if source.remote == target.remote {
        ensure!(source.remote.is_none(), "source_url and target_url are both remote, which rsync cannot do");
        std::fs::create_dir_all(&target.path).with_context(|| format!("cannot make {}", target.path.display()))?;
        let original = from.canonicalize().with_context(|| format!("cannot read {}", from.display()))?;
        let is_inside = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(&original));
        ensure!(!is_inside(&to) && !is_inside(&target.path), "{} would be copied onto itself", from.display());
    }
    // A local source goes only once the task's success is durable, so that a retry still finds it.
    let removes_later = !keeps_source && source.remote.is_none();
    ensure!(!removes_later || is_listable(&from), "a name with a line break cannot be removed; set keep_source");
    rsync(&source, &target, &name, !keeps_source && !removes_later)?;
    for (location, path, list) in [(&source, &from, "input-files.txt"), (&target, &to, "output-files.txt")] {
        if location.remote.is_none() && is_listable(path) {
            add_line(list, path)?;
        }
    }
    if removes_later {
        add_line("removed-files.txt", &from)?;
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

fn rsync(source: &Location, target: &Location, name: &Path, removes_source: bool) -> anyhow::Result<()> {
    let mut command = Command::new("rsync");
    // The name comes on standard input, where no character is special. A link is copied as the file it names, and
    // a file of the same size and time is copied all the same.
    command.args(["--recursive", "--copy-links", "--perms", "--times", "--ignore-times", "--protect-args"]);
    command.args(["--from0", "--files-from=-"]).args(removes_source.then_some("--remove-source-files"));
    command.args(
        source.remote.as_ref().or(target.remote.as_ref()).map(|remote| format!("--rsh={}", remote.ssh().join(" "))),
    );
    if target.remote.is_some() {
        command.arg(format!("--rsync-path=mkdir -p {} && rsync", shlex::try_quote(&target.path.to_string_lossy())?));
    } else {
        std::fs::create_dir_all(&target.path).with_context(|| format!("cannot make {}", target.path.display()))?;
    }
    let mut rsync =
        command.args([address(source), address(target)]).stdin(Stdio::piped()).spawn().context("cannot run rsync")?;
    // If rsync has ended already, its status says why. `./` keeps a name with a leading `#` from being a comment.
    let _ = rsync.stdin.take().expect("it is piped").write_all(&[b"./", name.as_os_str().as_bytes(), b"\0"].concat());
    match rsync.wait()? {
        status if status.success() => Ok(()),
        status => bail!("rsync ended with {status}"),
    }
}

fn address(location: &Location) -> OsString {
    let mut address =
        OsString::from(location.remote.as_ref().map_or(String::new(), |Remote { login, .. }| format!("{login}:")));
    address.push(location.path.join(""));
    address
}
