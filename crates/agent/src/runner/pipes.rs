//! The pipes that carry what scripts print.

use rustix::fs::{OFlags, fcntl_setfl};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

pub const READ_BYTES: usize = 64 << 10;
/// So many reads take as much as a pipe can be made to hold, and so all that is left once its writers are gone.
const READS_PER_TURN: usize = 16;

/// One pipe serves every task of the slot in turn, since no task leaves a process behind that could write to it.
pub struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        fcntl_setfl(&reader, OFlags::NONBLOCK)?;
        Ok(Self { reader, writer })
    }

    pub fn descriptor(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    pub fn writer(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }

    /// Some programs make their output non-blocking, which would break the next one's writes.
    pub fn reset(&self) {
        let _ = fcntl_setfl(&self.writer, OFlags::empty());
    }

    /// Says whether the pipe may hold more: a script that prints without end must not keep the runner from its other
    /// work.
    pub fn drain(&self, buffer: &mut [u8], mut take: impl FnMut(&[u8])) -> bool {
        (0..READS_PER_TURN).all(|_| (&self.reader).read(buffer).map(|length| take(&buffer[..length])).is_ok())
    }
}

pub struct Pipes {
    pub stdout: Pipe,
    pub stderr: Pipe,
    /// Both streams of hooks, and of the daemons that `setup.sh` leaves.
    pub hooks: Pipe,
}

impl Pipes {
    pub fn new() -> io::Result<Self> {
        Ok(Self { stdout: Pipe::new()?, stderr: Pipe::new()?, hooks: Pipe::new()? })
    }
}
