//! The state directory, where the processes of one installation find each other.

use rustix::fs::{Mode, OFlags};
use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

/// Set for tasks and hooks: the socket on which their runner takes calls in the server's place.
pub const SLOT_SOCKET_VARIABLE: &str = "SCALEBOX_SLOT_SOCKET";

#[derive(Clone, Debug)]
pub struct Home(pub PathBuf);

impl Home {
    /// `$SCALEBOX_HOME`, else `~/.scalebox`.
    pub fn from_env() -> io::Result<Self> {
        let chosen = std::env::var_os("SCALEBOX_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = chosen.or_else(|| Some(std::env::home_dir()?.join(".scalebox")));
        std::path::absolute(path.ok_or_else(|| io::Error::other("neither SCALEBOX_HOME nor HOME is set"))?).map(Self)
    }

    /// Makes the directory, for its owner alone. One like `/tmp` is not taken from the others.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        if self.0.read_dir()?.next().is_some() && Mode::from_raw_mode(self.0.metadata()?.mode()).contains(Mode::SVTX) {
            return Err(io::Error::other("all users share it, so set SCALEBOX_HOME to a directory inside it"));
        }
        std::fs::set_permissions(&self.0, Permissions::from_mode(0o700))
    }

    pub fn server_socket(&self) -> PathBuf {
        self.0.join("server.sock")
    }

    /// Exists from a deliberate `server stop` until the next server starts.
    pub fn stopped_marker(&self) -> PathBuf {
        self.0.join("stopped")
    }

    /// Exists while the last server to start was one in the foreground.
    pub fn foreground_marker(&self) -> PathBuf {
        self.0.join("foreground")
    }

    /// Names the last server's store, unless that was `state.db`.
    pub fn store_file(&self) -> PathBuf {
        self.0.join("store")
    }

    pub fn last_store(&self) -> Option<String> {
        std::fs::read_to_string(self.store_file()).ok()
    }

    /// Exists while the last server to start was one of those on a PostgreSQL database.
    pub fn leader_file(&self) -> PathBuf {
        self.0.join("leader.token")
    }

    /// Leads to whichever of those servers is the leader, with the rights of its owner.
    pub fn leader_token(&self) -> Option<crate::JoinToken> {
        std::fs::read_to_string(self.leader_file()).ok()?.parse().ok()
    }

    /// Where the background server and `h0`'s agent write their messages.
    pub fn open_log(&self) -> io::Result<File> {
        private_file().append(true).open(self.log())
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("server.log")
    }

    pub fn blob_dir(&self, id: scalebox_model::BlobDirId) -> PathBuf {
        self.0.join("blobs").join(id.to_string())
    }

    /// The data root of a cluster that declares none.
    pub fn default_data_root(&self) -> PathBuf {
        self.0.join("data")
    }
}

/// Options that create a file for its owner alone.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).write(true).mode(0o600);
    options
}

/// A reader finds the old text or the new. The error names the file.
pub fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    if std::fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    let draft = path.with_extension("new");
    let write = || {
        let mut file = private_file().truncate(true).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        std::fs::rename(&draft, path)?;
        File::open(path.with_file_name("."))?.sync_all()
    };
    write().map_err(|error| io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display())))
}

pub fn connect_unix(path: &Path) -> io::Result<UnixStream> {
    with_socket_name(path, |name| UnixStream::connect(name))
}

/// Replaces a socket that an earlier process left behind.
pub fn listen_unix(path: &Path) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(path);
    with_socket_name(path, |name| UnixListener::bind(name))
}

/// A socket's name holds 107 bytes, so a longer path is reached through a descriptor of its directory.
fn with_socket_name<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(directory), Some(name)) if path.as_os_str().len() > 107 => {
            let directory = rustix::fs::open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            open(&Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name))
        }
        _ => open(path),
    }
}
