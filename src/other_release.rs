//! A server that speaks another version of the protocol, as when the binary has been replaced while it runs.

use anyhow::{Context as _, Result};
use rustix::process::{Pid, Signal, kill_process};
use scalebox_protocol::{VERSION, WireError};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(25);

/// It holds the server's protocol version.
#[derive(Debug, thiserror::Error)]
#[error("the server is of another release: {}. {}", WireError::Version { theirs: *.0 }, advice(*.0))]
pub struct OtherRelease(pub u32);

fn advice(theirs: u32) -> &'static str {
    if theirs < VERSION {
        "Run `scalebox server stop` on its machine; its apps go on when a server of this release starts"
    } else {
        "Use the server's own scalebox, which is newer"
    }
}

/// Stops the server at the other end of a Unix socket, and returns once its process has ended. It takes no request of
/// ours, but TERM means the same to every release.
pub fn stop(socket: impl AsFd) -> Result<()> {
    let server = process_behind(socket).context("cannot tell which process the server is; send it TERM yourself")?;
    kill_process(server, Signal::TERM).context("cannot stop the server")?;
    while !has_ended(server) {
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

/// Also before its parent has collected it. Its files and locks are held until its last thread has gone.
fn has_ended(process: Pid) -> bool {
    let Ok(status) = std::fs::read_to_string(format!("/proc/{}/status", process.as_raw_nonzero())) else { return true };
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
}

/// The kernel gives 0 for a process in another PID namespace, which rustix's call cannot represent.
fn process_behind(socket: impl AsFd) -> io::Result<Pid> {
    let (mut peer, mut bytes) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    let (descriptor, value) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `value` has room for `bytes`.
    if unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &raw mut bytes) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Pid::from_raw(peer.pid).ok_or_else(|| io::Error::other("it runs in another PID namespace"))
}
