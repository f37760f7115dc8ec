//! Network and mount namespaces that exist only for one test. They lie in a user namespace, so they need no root.

use crate::support::*;
use std::path::{Path, PathBuf};

pub struct Namespace<'a> {
    sandbox: &'a Sandbox,
    holder: Process,
}

impl<'a> Namespace<'a> {
    pub fn new(sandbox: &'a Sandbox) -> Self {
        Self::held_by(sandbox, sandbox.shell(&hold("--map-root-user")))
    }

    /// Further namespaces, which this one may wire to itself.
    pub fn nested(&self) -> Self {
        Self::held_by(self.sandbox, self.shell(&hold("")))
    }

    fn held_by(sandbox: &'a Sandbox, call: Call) -> Self {
        let mut holder = call.spawn();
        wait_until("new namespaces", || {
            assert!(holder.is_running(), "cannot make namespaces: {}", holder.stderr());
            !holder.stdout().is_empty()
        });
        Self { sandbox, holder }
    }

    pub fn pid(&self) -> u32 {
        self.holder.pid()
    }

    /// A bash command line inside. It starts in the working directory, unless a mount hides that.
    pub fn shell(&self, line: &str) -> Call {
        let enter = self.sandbox.program("nsenter").arg(format!("--target={}", self.pid()));
        let enter =
            ["--user", "--preserve-credentials", "--net", "--mount", "bash", "-c"].iter().fold(enter, Call::arg);
        enter.arg(format!("cd \"$0\" 2>/dev/null\n{line}")).arg(self.sandbox.dir())
    }

    /// Hides a directory behind an empty file system of this size.
    pub fn mount_tmpfs(&self, directory: &Path, size: &str) {
        let mount = self.shell(r#"mkdir -p "$1" && mount -t tmpfs -o "size=$2" tmpfs "$1""#);
        mount.arg(directory).arg(size).ok();
    }

    /// The way from outside to what is at `path` inside.
    pub fn path(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.pid(), path.display()).into()
    }
}

fn hold(options: &str) -> String {
    format!("exec unshare {options} --net --mount sh -c 'echo ready; exec cat'")
}
