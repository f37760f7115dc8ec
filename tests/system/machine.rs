//! Ordinary users and container images for the tests.

use crate::support::*;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

const NOBODY: u32 = 65_534;
/// The least Debian system, which `.ci/run` makes.
pub const DEBIAN_TREE: &str = "/opt/scalebox-ci/debian";

/// Who runs scalebox. The tests themselves run as root.
#[derive(Clone, Copy, PartialEq)]
pub enum User {
    Root,
    Ordinary,
}

impl User {
    pub fn id(self) -> u32 {
        if self == Self::Root { 0 } else { NOBODY }
    }

    /// Hands the sandbox over, with a copy of the binary, since the build directory may be closed to others.
    pub fn scalebox(self, sandbox: &Sandbox, arguments: &str) -> Call {
        if self == Self::Root {
            return sandbox.scalebox(arguments);
        }
        let binary = sandbox.root().join("scalebox");
        sandbox.program("cp").arg("-n").arg(BINARY).arg(&binary).run();
        sandbox.program("chown").arg("-Rh").arg(NOBODY.to_string()).arg(sandbox.root()).run();
        let group = std::fs::metadata("/var/run/docker.sock").map_or(NOBODY, |socket| socket.gid());
        let call = arguments.split_whitespace().fold(sandbox.program(binary), Call::arg);
        call.configure(|command| _ = command.uid(NOBODY).gid(group))
    }
}

/// A root file system with busybox alone: no C library and no bash.
pub fn busybox_tree(sandbox: &Sandbox) -> PathBuf {
    let script = "mkdir -p tree/{bin,etc,tmp,proc,sys,dev,var/tmp} && cp /bin/busybox tree/bin && touch tree/etc/{passwd,group} &&
        chmod 1777 tree/tmp &&
        for name in $(busybox --list | grep -vx busybox); do ln -s busybox tree/bin/$name; done";
    sandbox.shell(script).ok();
    sandbox.path("tree")
}

/// Adds this machine's bash and C library, as an image made from Debian has them.
pub fn add_bash(sandbox: &Sandbox) {
    sandbox.shell("cp --parents -L /bin/bash $(ldd /bin/bash | grep -o '/[^ ]*') tree").ok();
}

/// It is removed when this is dropped.
pub struct Image<'a> {
    sandbox: &'a Sandbox,
    engine: String,
    pub name: String,
}

impl<'a> Image<'a> {
    /// From the sandbox's `tree`.
    pub fn import(sandbox: &'a Sandbox, engine: &str) -> Self {
        Self::import_tree(sandbox, engine, "tree")
    }

    /// Its entry point does not exist, as one that a slot must replace.
    pub fn import_tree(sandbox: &'a Sandbox, engine: &str, tree: &str) -> Self {
        let name = format!("localhost/{}:1", sandbox.root().file_name().unwrap().to_string_lossy().to_lowercase());
        let changes = r#"-c 'ENTRYPOINT ["/absent"]' -c 'ENV FROM_IMAGE=yes'"#;
        sandbox.shell(&format!("set -o pipefail; tar -C {tree} -c . | {engine} import {changes} - {name}")).ok();
        Self { sandbox, engine: engine.into(), name }
    }

    /// Running or not.
    pub fn containers(&self) -> usize {
        self.sandbox.shell(&format!("{} ps -qa --filter ancestor={}", self.engine, self.name)).ok().lines().count()
    }
}

impl Drop for Image<'_> {
    fn drop(&mut self) {
        if self.sandbox.has_server() {
            self.sandbox.scalebox("server stop").run();
        }
        let Self { engine, name, .. } = self;
        self.sandbox
            .shell(&format!("{engine} ps -qa --filter ancestor={name} | xargs -r {engine} rm -f; {engine} rmi {name}"))
            .run();
    }
}

/// A directory outside `/tmp`, which containers do not see at its own path.
pub fn far_dir() -> tempfile::TempDir {
    let dir = tempfile::tempdir_in("/var/tmp").unwrap();
    std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o777)).unwrap();
    dir
}
