//! `server backup` and `server restore`.

use crate::client::Client;
use crate::output;
use anyhow::{Context, Result, ensure};
use scalebox_model::Text;
use scalebox_protocol::{TRANSFER_BYTES, ask};
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

/// SQLite keeps the latest commits there while a database is open, and after a crash.
fn log_of(database: &Path) -> PathBuf {
    let mut log = database.canonicalize().unwrap_or(database.into()).into_os_string();
    log.push("-wal");
    log.into()
}

/// The file gets its name only once it is whole and on the disk.
pub fn back_up(client: &mut Client, path: &Path) -> Result<()> {
    let unwritable = || format!("cannot write {}", path.display());
    ensure!(!path.exists() || path.is_file(), "{}: it is not a regular file", unwritable());
    let directory = std::path::absolute(path)?.with_file_name("");
    let mut draft = tempfile::NamedTempFile::new_in(&directory).with_context(unwritable)?;
    client.call(ask::BackUp)?;
    // Not sooner, since that call may have started a server on this very file.
    ensure!(!log_of(path).exists(), "{}: it is a database in use", unwritable());
    for offset in (0..).step_by(TRANSFER_BYTES) {
        let bytes = client.call(ask::Download { offset })?.0;
        draft.write_all(&bytes).with_context(unwritable)?;
        if bytes.len() < TRANSFER_BYTES {
            break;
        }
    }
    draft.as_file().sync_all().with_context(unwritable)?;
    draft.persist(path).with_context(unwritable)?;
    File::open(directory).and_then(|directory| directory.sync_all()).with_context(unwritable)
}

pub fn restore(client: &mut Client, path: &Path) -> Result<()> {
    let unreadable = || format!("cannot read {}", path.display());
    let file = File::open(path).with_context(unreadable)?;
    ensure!(
        !log_of(path).metadata().is_ok_and(|log| log.len() > 0),
        "{} lacks the changes in its -wal file: start a server on it, and run `scalebox server backup FILE`",
        path.display()
    );
    for offset in (0..).step_by(TRANSFER_BYTES) {
        let mut bytes = Vec::new();
        let count = (&file).take(TRANSFER_BYTES as u64).read_to_end(&mut bytes).with_context(unreadable)?;
        ensure!(
            offset > 0 || bytes.starts_with(SQLITE_MAGIC),
            "{} is not a backup: `scalebox server backup FILE` makes one",
            path.display()
        );
        client.call(ask::Upload { offset, bytes: Text(bytes) })?;
        if count < TRANSFER_BYTES {
            break;
        }
    }
    let restored = client.call(ask::Restore);
    let kept = restored.with_context(|| format!("cannot restore {}", path.display()))?;
    output::note(format_args!("the state that it replaced is kept as a backup in {kept}"));
    Ok(())
}
