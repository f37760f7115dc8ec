//! Where a built-in module's files are: a path, one under `$VTASK_DIR`, or `user@host[:port]/path`.

use crate::container::{IN_CONTAINER_VARIABLE, inside};
use anyhow::{Context, ensure};
use scalebox_model::Text;
use scalebox_outside::{SSH_OPTIONS, output_tail};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

#[derive(Debug, PartialEq, Eq)]
pub struct Remote {
    /// `user@host`.
    pub login: String,
    pub port: Option<u16>,
}

impl Remote {
    /// The `ssh` command's words before the login.
    pub fn ssh(&self) -> Vec<String> {
        ["ssh"]
            .into_iter()
            .chain(SSH_OPTIONS)
            .map(String::from)
            .chain(self.port.map(|port| format!("-p{port}")))
            .collect()
    }

    /// Runs a command on the remote host, with each word quoted, and gives what it prints.
    pub fn run(&self, words: &[&OsStr]) -> anyhow::Result<Vec<u8>> {
        // What comes before the NUL is from the user's shell files.
        let line =
            [b"printf '\\0' && ".into(), shlex::bytes::try_join(words.iter().map(|word| word.as_bytes()))?].concat();
        let ssh = self.ssh();
        let output = Command::new(&ssh[0]).args(&ssh[1..]).arg(&self.login).arg(OsStr::from_bytes(&line)).output();
        let output = output.context("cannot run ssh")?;
        ensure!(output.status.success(), "on {}: {}", self.login, output_tail(&output.stderr));
        Ok(output.stdout.splitn(2, |&byte| byte == 0).nth(1).unwrap_or_default().into())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Location {
    pub remote: Option<Remote>,
    pub path: PathBuf,
}

impl Location {
    pub fn parse(url: &str) -> anyhow::Result<Self> {
        let (authority, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        if matches!(authority, "$VTASK_DIR" | "${VTASK_DIR}") {
            let dir = vtask_dir().with_context(|| format!("`{url}` needs a vtask: give the module a `vtask_role`"))?;
            return Ok(Self { remote: None, path: dir.join(relative_path(&path.into())?) });
        }
        let complaint = || format!("`{url}` is neither a path nor user@host[:port]/path");
        if !authority.contains('@') {
            // Otherwise `host:/path` and `rsync://host/path` would name directories under the data root.
            ensure!(!authority.contains(':'), "{}; a path with a colon starts with ./", complaint());
            return Ok(Self { remote: None, path: local_path(url.as_ref()) });
        }
        let (login, port) = authority.split_once(':').unwrap_or((authority, ""));
        let is_name = login.chars().all(|c| c.is_ascii_alphanumeric() || "@._-".contains(c));
        let is_option = login.split('@').any(|part| part.is_empty() || part.starts_with('-'));
        ensure!(is_name && !is_option && !path.is_empty(), complaint());
        let port =
            (!port.is_empty()).then(|| port.parse()).transpose().with_context(|| format!("the port in `{url}`"))?;
        Ok(Self { remote: Some(Remote { login: login.into(), port }), path: path.into() })
    }
}

pub fn vtask_dir() -> Option<PathBuf> {
    std::env::var_os("VTASK_DIR").map(PathBuf::from)
}

/// Whether a path, which has no links in it, lies in one of the host's scratch directories.
pub fn is_in_scratch(path: &Path) -> bool {
    // `VTASK_DIR` is `apps/APP/VTASK` under the host's own.
    let own = vtask_dir().and_then(|dir| dir.ancestors().nth(3).map(PathBuf::from));
    let named = ["LOCAL_TMPDIR", "LOCAL_SHMDIR"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    named.chain(own).filter_map(|dir| dir.canonicalize().ok()).any(|dir| path.starts_with(dir))
}

/// A path of the host, or one as a container would name it, as this process reaches it.
fn local_path(path: &Path) -> PathBuf {
    if std::env::var_os(IN_CONTAINER_VARIABLE).is_some() {
        // The stock image shows every other path of the host where the host has it.
        let is_covered = [inside::WORK_DIR, "/app"].iter().any(|dir| path.starts_with(dir));
        return match path.strip_prefix("/") {
            Ok(rest) if is_covered => Path::new(inside::HOST_ROOT).join(rest),
            _ => Path::new(inside::DATA_ROOT).join(path),
        };
    }
    match path.strip_prefix(inside::HOST_ROOT) {
        Ok(rest) => Path::new("/").join(rest),
        Err(_) => {
            let data_root = PathBuf::from(std::env::var_os("CLUSTER_DATA_ROOT").unwrap_or_default());
            data_root.join(path.strip_prefix(inside::DATA_ROOT).unwrap_or(path))
        }
    }
}

/// The stock image's root is in memory, and so is a new directory right under it.
pub fn is_in_slot_only(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    std::env::var_os(IN_CONTAINER_VARIABLE).is_some() && device(path) == device("/".as_ref())
}

/// A body as a path that stays under the directory it is joined to.
pub fn relative_path(body: &Text) -> anyhow::Result<PathBuf> {
    let parts = Path::new(OsStr::from_bytes(&body.0)).components();
    ensure!(parts.clone().all(|part| part != Component::ParentDir), "`{body}` leads out of its directory");
    Ok(parts.filter(|part| matches!(part, Component::Normal(_))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_location_has_a_login_and_may_have_a_port() {
        let remote = |port| Location { remote: Some(Remote { login: "me@n1".into(), port }), path: "/a b".into() };
        assert_eq!(Location::parse("me@n1:2222/a b").unwrap(), remote(Some(2222)));
        assert_eq!(Location::parse("me@n1:/a b").unwrap(), remote(None));
        assert_eq!(Location::parse("/data/me@n1").unwrap().remote, None);
        for bad in ["-v@n1/a", "me@n1:port/a", "me@n1", "me@n 1/a", "n1:/a", "rsync://n1/a"] {
            assert!(Location::parse(bad).is_err(), "{bad}");
        }
    }
}
