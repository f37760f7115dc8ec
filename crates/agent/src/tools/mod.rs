//! What tasks find on their `PATH`: `scalebox`, `send-message` and `functions.sh`.

pub mod json;

use crate::files::remove_all;
use crate::launch::{Mount, RUNNER, inside};
use scalebox_model::Builtin;
use std::cell::Cell;
use std::ffi::{CStr, OsStr};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

const FUNCTIONS: &str = include_str!("functions.sh");
const SEND_MESSAGE: &str = include_str!("send-message.sh");
const OWN_BINARY: &str = "/proc/self/exe";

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
            write_script(&dir.join("send-message"), SEND_MESSAGE)?;
        }
        // This name costs no room, and stays good when the installed file is renamed or replaced.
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
        [binary_in_container(), vec![RUNNER.into()]].concat()
    }

    /// The binary with the host's loader and libraries, so that it runs whatever C library an image has.
    pub fn for_containers(&self) -> io::Result<[Mount; 2]> {
        let dir = self.dir.join("container");
        if !self.has_container_tools.get() {
            remove_all(&dir)?;
            write_script(&dir.join("share/functions.sh"), FUNCTIONS)?;
            write_script(&dir.join("bin/send-message"), SEND_MESSAGE)?;
            let start = format!("#!/bin/sh\nexec {} \"$@\"\n", binary_in_container().join(" "));
            write_script(&dir.join("bin/scalebox"), &start)?;
            fs::create_dir(dir.join("lib"))?;
            fs::write(dir.join("lib/scalebox"), "")?;
            for library in loaded_libraries() {
                fs::copy(&library.path, dir.join("lib").join(library.path.file_name().unwrap_or_default()))?;
            }
            self.has_container_tools.set(true);
        }
        self.mounts(dir, "lib/scalebox")
    }
}

fn binary_in_container() -> Vec<String> {
    let lib = format!("{}/lib", inside::TOOLS);
    let loader = loaded_libraries().into_iter().find(|library| library.is_loader);
    let loader = loader.map(|loader| format!("{lib}/{}", loader.path.file_name().unwrap_or_default().display()));
    let through_loader = loader.map(|loader| [loader, "--library-path".into(), lib.clone()]);
    through_loader.into_iter().flatten().chain([format!("{lib}/scalebox")]).collect()
}

fn write_script(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

struct Library {
    path: PathBuf,
    is_loader: bool,
}

fn loaded_libraries() -> Vec<Library> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, found: *mut libc::c_void) -> libc::c_int {
        // SAFETY: the loader passes a valid record with a C string, and `found` is the vector below.
        unsafe {
            let path = Path::new(OsStr::from_bytes(CStr::from_ptr((*info).dlpi_name).to_bytes()));
            // The program itself and the kernel's vDSO have no path.
            if path.is_absolute() {
                let is_loader = (*info).dlpi_addr == libc::getauxval(libc::AT_BASE);
                (*found.cast::<Vec<Library>>()).push(Library { path: path.into(), is_loader });
            }
        }
        0
    }
    let mut found = Vec::new();
    // SAFETY: `visit` uses the pointer only during this call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
