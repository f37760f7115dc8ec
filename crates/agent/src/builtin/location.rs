//! Where a built-in module's files are: a path, one under `$VTASK_DIR`, or `user@host[:port]/path`.

use crate::container::{IN_CONTAINER_VARIABLE, inside};
use anyhow::{Context, ensure};
use scalebox_model::Text;
use scalebox_outside::{SSH_OPTIONS, output_tail};
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Output, Stdio};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    /// `[user@]host`.
    pub login: String,
    pub port: Option<u16>,
    /// The hosts on the way there, as `ssh -J` takes them.
    pub jumps: Option<String>,
}

impl Remote {
    /// `[user@]host[:port]`. No part of it can be taken for an option, or means anything to a shell.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let (login, port) = text.split_once(':').unwrap_or((text, ""));
        let is_name = login.chars().all(|c| c.is_ascii_alphanumeric() || "@._-".contains(c));
        let is_option = login.split('@').any(|part| part.is_empty() || part.starts_with('-'));
        ensure!(is_name && !is_option, "`{login}` is not [user@]host");
        let port = (!port.is_empty()).then(|| port.parse()).transpose();
        Ok(Self { login: login.into(), port: port.with_context(|| format!("the port in `{text}`"))?, jumps: None })
    }

    /// The host and the path of `[user@]host[:port][:]/path`. None for a path, whose first part has no `@` or `:`.
    pub fn split(url: &str) -> anyhow::Result<Option<(Self, &str)>> {
        let (authority, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        if !authority.contains(['@', ':']) {
            return Ok(None);
        }
        let complaint = || format!("`{url}` is neither a path nor user@host[:port]/path; a path may start with ./");
        let is_scheme = authority.ends_with(':') && path.starts_with("//");
        ensure!(!path.is_empty() && !is_scheme, complaint());
        let remote = Self::parse(authority.strip_suffix(':').unwrap_or(authority)).with_context(complaint)?;
        Ok(Some((remote, path)))
    }

    /// Goes through these hosts, which are `[user@]host[:port]` with commas between them.
    pub fn through(self, jumps: &str) -> anyhow::Result<Self> {
        let hops: Vec<_> = jumps.split(',').map(str::trim).filter(|hop| !hop.is_empty()).collect();
        hops.iter()
            .try_for_each(|hop| Self::parse(hop).map(drop))
            .with_context(|| format!("the jump hosts `{jumps}`"))?;
        Ok(Self { jumps: (!hops.is_empty()).then(|| hops.join(",")), ..self })
    }

    pub fn host(&self) -> &str {
        self.login.rsplit('@').next().unwrap_or(&self.login)
    }

    /// The `ssh` command's words before the login.
    pub fn ssh(&self) -> Vec<String> {
        let mut words = Vec::from_iter(["ssh"].into_iter().chain(SSH_OPTIONS).map(String::from));
        words.extend(self.jumps.iter().flat_map(|jumps| ["-J".into(), jumps.clone()]));
        words.extend(self.port.map(|port| format!("-p{port}")));
        words
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub remote: Option<Remote>,
    pub path: PathBuf,
}

impl Location {
    /// `jumps` count only for a remote location.
    pub fn parse(url: &str, jumps: Option<String>) -> anyhow::Result<Self> {
        let (first, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        if matches!(first, "$VTASK_DIR" | "${VTASK_DIR}") {
            let dir = vtask_dir().with_context(|| format!("`{url}` needs a vtask: give the module a `vtask_role`"))?;
            return Ok(Self { remote: None, path: dir.join(relative_path(&path.into())?) });
        }
        ensure!(!url.starts_with("rsync://"), "`rsync://` locations are left out: write user@host[:port]/path");
        Ok(match Remote::split(url)? {
            Some((remote, path)) => {
                Self { remote: Some(remote.through(&jumps.unwrap_or_default())?), path: path.into() }
            }
            None => Self { remote: None, path: local_path(url.as_ref()) },
        })
    }

    /// Runs a shell script on the location's host, with `arguments` from `$0` on.
    pub fn output(&self, script: &str, arguments: &[&Path], input: &[u8]) -> anyhow::Result<Output> {
        let words = [b"sh", &b"-c"[..], script.as_bytes()].into_iter();
        let words = words.chain(arguments.iter().map(|word| word.as_os_str().as_bytes()));
        // What comes before the NUL is from the user's shell files.
        let line = [b"printf '\\0' && ".into(), shlex::bytes::try_join(words)?].concat();
        let start = match &self.remote {
            Some(remote) => [remote.ssh(), vec![remote.login.clone()]].concat(),
            None => vec!["sh".into(), "-c".into()],
        };
        let mut command = Command::new(&start[0]);
        command.args(&start[1..]).arg(OsStr::from_bytes(&line));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {}", start[0]))?;
        let mut stdin = child.stdin.take().expect("it is piped");
        let mut output = std::thread::scope(|scope| {
            // If the script ends early, its status says why.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output()
        })?;
        output.stdout = output.stdout.splitn(2, |&byte| byte == 0).nth(1).unwrap_or_default().into();
        Ok(output)
    }

    /// What a script that has succeeded has printed.
    pub fn check(&self, output: Output) -> anyhow::Result<Vec<u8>> {
        let host = self.remote.as_ref().map_or("this host", |remote| &remote.login);
        ensure!(output.status.success(), "on {host}: {}", output_tail(&output.stderr));
        Ok(output.stdout)
    }

    pub fn run(&self, script: &str, arguments: &[&Path]) -> anyhow::Result<Vec<u8>> {
        self.check(self.output(script, arguments, b"")?)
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
        let parse = |url| Location::parse(url, None);
        let remote = |login| Location { remote: Some(Remote::parse(login).unwrap()), path: "/a b".into() };
        for (url, login) in [
            ("me@n1:2222/a b", "me@n1:2222"),
            ("me@n1:2222:/a b", "me@n1:2222"),
            ("me@n1:/a b", "me@n1"),
            ("n1:22/a b", "n1:22"),
        ] {
            assert_eq!(parse(url).unwrap(), remote(login));
        }
        assert_eq!(parse("/data/me@n1").unwrap().remote, None);
        for bad in ["-v@n1/a", "me@n1:port/a", "me@n1", "me@n 1/a", "ftp://n1/a", "rsync://n1/a"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn jump_hosts_are_checked_as_logins_are() {
        let through = |jumps| Remote::parse("n1").unwrap().through(jumps);
        assert_eq!(through("a@j1:22, j2").unwrap().jumps.as_deref(), Some("a@j1:22,j2"));
        assert!(through("j1,-oProxyCommand=x").is_err() && through("j1;x").is_err());
    }
}
