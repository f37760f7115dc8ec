//! What tasks find on their `PATH`: `scalebox`, `send-message` and `functions.sh`.

pub mod json;
mod loader;
pub mod paths;

use crate::container::{Mount, RUNNER, inside};
use crate::files::remove_all;
use scalebox_model::Builtin;
use std::cell::Cell;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

const FUNCTIONS: &str = include_str!("functions.sh");
const SEND_MESSAGE: &str = "send-message";
const OWN_BINARY: &str = "/proc/self/exe";
/// The binary's path under [`inside::TOOLS`]. It is started only through the scripts in `bin`.
const BINARY_IN_CONTAINER: &str = "lib/scalebox";

/// The binary's arguments as `scalebox` reads them, under whichever of the tools' names it was started.
pub fn command_line(mut arguments: Vec<OsString>) -> Result<Vec<OsString>, &'static str> {
    let is_interpreter =
        |name: &OsString| Path::new(name).strip_prefix(inside::TOOLS) == Ok(BINARY_IN_CONTAINER.as_ref());
    if arguments.first().is_some_and(is_interpreter) {
        arguments.remove(0);
    }
    if arguments.first().and_then(|name| Path::new(name).file_name()) != Some(SEND_MESSAGE.as_ref()) {
        return Ok(arguments);
    }
    let mut words = ["scalebox", "task", "add", "--direct"].map(OsString::from).to_vec();
    match &arguments[1..] {
        [body] => words.extend(["--".into(), body.clone()]),
        [module, body] => words.extend(["--sink-module".into(), module.clone(), "--".into(), body.clone()]),
        _ => return Err("usage: send-message [MODULE] BODY"),
    }
    Ok(words)
}

pub struct Tools {
    dir: PathBuf,
    has_container_tools: Cell<bool>,
}

impl Tools {
    pub fn install(dir: PathBuf) -> io::Result<Self> {
        remove_all(&dir)?;
        let tools = Self { dir, has_container_tools: Cell::new(false) };
        for dir in [tools.for_host(), tools.dir.join("stock")] {
            write_script(&dir.join("functions.sh"), FUNCTIONS)?;
            symlink("scalebox", dir.join(SEND_MESSAGE))?;
        }
        // A link to the agent's entry in `/proc` costs no room, and stays good when the installed file is renamed or
        // replaced.
        symlink(fs::canonicalize("/proc/self")?.join("exe"), tools.for_host().join("scalebox"))?;
        fs::write(tools.dir.join("stock/scalebox"), "")?;
        for &builtin in Builtin::ALL {
            let script = format!("#!/bin/sh\nexec scalebox {} {builtin} \"$@\"\n", crate::builtin::ENTRY);
            write_script(&tools.builtin_dir(builtin).join("run.sh"), &script)?;
        }
        Ok(tools)
    }

    pub fn for_host(&self) -> PathBuf {
        self.dir.join("host")
    }

    pub fn functions(&self) -> PathBuf {
        self.for_host().join("functions.sh")
    }

    /// A file with the running binary: the installed one, or a copy once that has been replaced.
    fn binary_file(&self) -> io::Result<PathBuf> {
        let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
        let installed = std::env::current_exe()?;
        if identity(&installed) == identity(OWN_BINARY.as_ref()) {
            return Ok(installed);
        }
        let (copy, partial) = (self.dir.join("scalebox"), self.dir.join("partial"));
        if !copy.exists() {
            fs::copy(OWN_BINARY, &partial).and_then(|_| fs::rename(partial, &copy))?;
        }
        Ok(copy)
    }

    /// The agent's entry in `/proc` is closed to other namespaces, so the binary is mounted over an empty file.
    fn mounts(&self, dir: PathBuf, binary: &str) -> io::Result<[Mount; 2]> {
        let binary = Mount::read_only(self.binary_file()?, Path::new(inside::TOOLS).join(binary));
        Ok([Mount::read_only(dir, inside::TOOLS), binary])
    }

    pub fn for_stock_image(&self) -> io::Result<[Mount; 2]> {
        self.mounts(self.dir.join("stock"), "scalebox")
    }

    pub fn builtin_dir(&self, builtin: Builtin) -> PathBuf {
        self.dir.join(builtin.word())
    }

    pub fn runner_on_host(&self) -> Vec<String> {
        vec![self.for_host().join("scalebox").to_string_lossy().into(), RUNNER.into()]
    }

    pub fn runner_in_container(&self) -> Vec<String> {
        vec![format!("{}/bin/scalebox", inside::TOOLS), RUNNER.into()]
    }

    /// The binary with the host's loader and libraries, so that it runs whatever C library an image has.
    pub fn for_containers(&self) -> io::Result<[Mount; 2]> {
        let dir = self.dir.join("container");
        if !self.has_container_tools.get() {
            remove_all(&dir)?;
            write_script(&dir.join("share/functions.sh"), FUNCTIONS)?;
            fs::create_dir(dir.join("lib"))?;
            fs::write(dir.join(BINARY_IN_CONTAINER), "")?;
            let interpreter = loader::copy_loader(&dir)?;
            for name in ["scalebox", SEND_MESSAGE] {
                write_script(&dir.join("bin").join(name), &format!("#!{interpreter}\n"))?;
            }
            self.has_container_tools.set(true);
        }
        self.mounts(dir, BINARY_IN_CONTAINER)
    }
}

fn write_script(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}
