//! A code directory as a tar archive, for a host that lacks it.

use scalebox_model::limits;
use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What an entry takes in the archive besides its content.
const HEADER_BYTES: u64 = 512;

/// Code that is too large is refused before any of it is sent.
pub fn pack(directory: &Path, output: impl Write) -> io::Result<()> {
    let mut bytes = 0;
    walk(directory, Path::new("."), &mut Vec::new(), &mut |_, metadata| {
        bytes += HEADER_BYTES + if metadata.is_file() { metadata.len() } else { 0 };
        match bytes > limits::CODE_BYTES {
            true => Err(io::Error::other(format!("the code is past the limit of {} bytes", limits::CODE_BYTES))),
            false => Ok(()),
        }
    })?;
    let mut archive = tar::Builder::new(output);
    walk(directory, Path::new("."), &mut Vec::new(), &mut |name, metadata| {
        archive.follow_symlinks(!metadata.is_symlink());
        archive.append_path_with_name(directory.join(name), name)
    })?;
    archive.into_inner()?.flush()
}

/// A link may lead out of the directory, to a library that modules share, so it is followed. One that leads nowhere, or
/// back to a directory `above`, stays a link. Sockets, pipes and devices are left out.
fn walk(
    root: &Path,
    name: &Path,
    above: &mut Vec<(u64, u64)>,
    visit: &mut dyn FnMut(&Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let path: PathBuf = root.join(name).components().collect();
    let named = |error: io::Error| io::Error::other(format!("{}: {error}", path.display()));
    let metadata = match fs::metadata(&path) {
        Ok(target) if !above.contains(&(target.dev(), target.ino())) => target,
        _ => fs::symlink_metadata(&path).map_err(named)?,
    };
    if metadata.is_dir() || metadata.is_file() || metadata.is_symlink() {
        visit(name, &metadata).map_err(named)?;
    }
    if metadata.is_dir() {
        above.push((metadata.dev(), metadata.ino()));
        for entry in fs::read_dir(&path).map_err(named)? {
            walk(root, &name.join(entry.map_err(named)?.file_name()), above, visit)?;
        }
        above.pop();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn links_are_followed_where_they_can_be_and_sockets_left_out() {
        let dir = tempfile::tempdir().unwrap();
        let [code, library, copy] = ["code", "library", "copy"].map(|name| dir.path().join(name));
        [&code, &library].into_iter().try_for_each(fs::create_dir).unwrap();
        fs::write(library.join("lib"), "text").unwrap();
        for (target, link) in [("../library", "out"), ("nothing", ".#lock"), (".", "loop")] {
            symlink(target, code.join(link)).unwrap();
        }
        std::os::unix::net::UnixListener::bind(code.join("socket")).unwrap();
        let mut archive = Vec::new();
        pack(&code, &mut archive).unwrap();
        fs::remove_dir_all(library).unwrap();
        tar::Archive::new(&archive[..]).unpack(&copy).unwrap();
        assert_eq!(fs::read_to_string(copy.join("loop/out/lib")).unwrap(), "text");
        assert!(copy.join(".#lock").is_symlink() && !copy.join("socket").exists());
    }

    #[test]
    fn too_much_code_is_refused_before_any_is_sent() {
        let (dir, mut archive) = (tempfile::tempdir().unwrap(), Vec::new());
        fs::File::create(dir.path().join("big")).unwrap().set_len(limits::CODE_BYTES).unwrap();
        let error = pack(dir.path(), &mut archive).unwrap_err().to_string();
        assert!(error.contains("big: the code is past the limit") && archive.is_empty(), "{error}");
    }
}
