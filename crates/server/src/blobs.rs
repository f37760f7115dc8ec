//! The files of an app's blobs, for processes that cannot see the server's home.

use scalebox_model::{Text, limits};
use scalebox_protocol::{Answer, BlobRequest, RefusalKind, Reply, TRANSFER_BYTES, private_file};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub(crate) fn answer(dir: &Path, request: BlobRequest) -> Answer {
    serve(dir, request).map_err(|error| {
        let kind = if error.kind() == ErrorKind::NotFound { RefusalKind::NotFound } else { RefusalKind::Invalid };
        kind.because(format!("the server's {}: {error}", dir.display()))
    })
}

fn serve(dir: &Path, request: BlobRequest) -> io::Result<Reply> {
    match request {
        BlobRequest::MakeBlobDir(_) => fs::create_dir_all(dir)?,
        BlobRequest::WriteBlob { name, offset, bytes, .. } => write(dir, &path_of(dir, &name)?, offset, &bytes.0)?,
        BlobRequest::ReadBlob { name, offset, .. } => {
            let (mut file, mut bytes) = (File::open(path_of(dir, &name)?)?, Vec::with_capacity(TRANSFER_BYTES));
            file.seek(SeekFrom::Start(offset))?;
            file.take(TRANSFER_BYTES as u64).read_to_end(&mut bytes)?;
            return Ok(Reply::Bytes(Text(bytes)));
        }
        BlobRequest::DeleteBlob { name, .. } => fs::remove_file(path_of(dir, &name)?)?,
    }
    Ok(Reply::Done)
}

fn path_of(dir: &Path, name: &str) -> io::Result<PathBuf> {
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(io::Error::other("a blob's name has only letters and digits"));
    }
    Ok(dir.join(name))
}

fn write(dir: &Path, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
    if offset.saturating_add(bytes.len() as u64) > limits::BLOB_BYTES {
        return Err(io::Error::other(format!("a blob is past the limit of {} bytes", limits::BLOB_BYTES)));
    }
    // A standby that has taken over has a home of its own, with no such directory and none of the earlier pieces.
    fs::create_dir_all(dir)?;
    let file = private_file().open(path)?;
    if file.metadata()?.len() < offset {
        return Err(io::Error::new(ErrorKind::NotFound, "the start of the blob is missing"));
    }
    file.write_all_at(bytes, offset)?;
    if bytes.len() < TRANSFER_BYTES {
        file.sync_all()?;
        File::open(dir)?.sync_all()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use scalebox_model::AppId;

    #[test]
    fn a_blob_stays_in_its_directory_within_the_limit_and_has_no_gap() {
        let home = tempfile::tempdir().unwrap();
        let write = |name: &str, offset| {
            let request = BlobRequest::WriteBlob { app: AppId(1), name: name.into(), offset, bytes: "ab".into() };
            answer(&home.path().join("blobs"), request).map_err(|refusal| refusal.kind)
        };
        assert_eq!([write("a", 0), write("a", 2), write("a", 2)], [const { Ok(Reply::Done) }; 3]);
        assert_eq!(fs::read(home.path().join("blobs/a")).unwrap(), b"abab");
        assert_eq!(write("a", 9), Err(RefusalKind::NotFound));
        assert_eq!([write("../a", 0), write("a", limits::BLOB_BYTES)], [const { Err(RefusalKind::Invalid) }; 2]);
    }
}
