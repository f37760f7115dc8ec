//! Keeping a sync of SQLite's write-ahead log down to one write of data, with none of the file's metadata.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

const GROWTH_BYTES: usize = 512 << 10;
/// The log starts again from its beginning at about this size.
const USUAL_BYTES: u64 = 8 << 20;

/// Does what building SQLite with `HAVE_FDATASYNC` would, which `cargo install` gives no way to ask for. On Linux
/// `fdatasync` leaves out only what is not needed to read the data back, such as the time of the last change.
#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: libc::c_int) -> libc::c_int {
    // SAFETY: it takes any number.
    unsafe { libc::fdatasync(descriptor) }
}

pub(crate) struct Log {
    file: File,
    bytes: Cell<u64>,
}

impl Log {
    /// A server that was killed in mid-commit leaves frames that count as committed and may not be on the disk.
    pub fn open(store: &Path) -> io::Result<Self> {
        let mut path = store.canonicalize()?.into_os_string();
        path.push("-wal");
        let file = File::options().append(true).open(path)?;
        file.sync_data()?;
        Ok(Self { bytes: Cell::new(file.metadata()?.len()), file })
    }

    /// Once a commit has grown the file, adds zeros for the next ones to overwrite. SQLite takes them for the end of
    /// the log, as it does the frames of an earlier round. Call it only between transactions.
    pub fn make_room(&self) {
        let mut file = &self.file;
        if let Ok(bytes) = file.seek(SeekFrom::End(0))
            && bytes > self.bytes.replace(bytes)
            && bytes < USUAL_BYTES
            && file.write_all(&vec![0; GROWTH_BYTES]).is_ok()
        {
            self.bytes.set(bytes + GROWTH_BYTES as u64);
        }
    }
}
