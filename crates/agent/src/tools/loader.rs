//! The host's dynamic loader and libraries, copied so that the binary runs in any image.

use super::{BINARY_IN_CONTAINER, write_script};
use crate::container::inside;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Copies the loader and the libraries, and gives a `#!` line that runs `LOADER --library-path LIB BINARY` with no shell.
///
/// Such a line holds one argument. But its interpreter may be a script too, whose path the kernel puts after its own
/// argument. So that script's path is the library path: a list of `LIB` and a directory that does not exist.
pub fn copy_loader(dir: &Path) -> io::Result<String> {
    const LOADER_SCRIPT: &str = "lib:/.scalebox-loader";
    let tools = inside::TOOLS;
    // A static binary has no loader.
    let mut interpreter = format!("{tools}/{BINARY_IN_CONTAINER}");
    for library in loaded_libraries() {
        let name = library.path.file_name().unwrap_or_default();
        fs::copy(&library.path, dir.join("lib").join(name))?;
        if library.is_loader {
            write_script(&dir.join(LOADER_SCRIPT), &format!("#!{tools}/lib/{} --library-path\n", name.display()))?;
            interpreter = format!("{tools}/{LOADER_SCRIPT} {interpreter}");
        }
    }
    Ok(interpreter)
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
