//! The runner's signals, as events.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

const RECORD_BYTES: usize = size_of::<libc::signalfd_siginfo>();
/// These signals are blocked, and read from a descriptor. One of each can be pending.
const TAKEN: [libc::c_int; 4] = [libc::SIGCHLD, libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

pub struct Signals(OwnedFd);

impl Signals {
    pub fn take() -> io::Result<Self> {
        let mut set = MaybeUninit::zeroed();
        // SAFETY: an all-zero signal set is empty, and the new descriptor has no other owner.
        unsafe {
            // If SIGCHLD were inherited as ignored, the kernel would reap children before their status is read.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            for signal in TAKEN {
                libc::sigaddset(set.as_mut_ptr(), signal);
            }
            libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), std::ptr::null_mut());
            match libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(OwnedFd::from_raw_fd(descriptor))),
            }
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Whether TERM is pending, or comes within this time. It stays pending.
    pub fn awaits_term(time: Duration) -> bool {
        let (deadline, mut pending) = (Instant::now() + time, MaybeUninit::zeroed());
        // SAFETY: the pointers are to a signal set, which the first call fills.
        while unsafe {
            libc::sigpending(pending.as_mut_ptr()) != 0 || libc::sigismember(pending.as_ptr(), libc::SIGTERM) != 1
        } {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(time / 100);
        }
        true
    }

    /// Clears what is pending, and gives a signal that asks the runner to end, if one came.
    pub fn read(&self) -> Option<i32> {
        let mut records = [0; RECORD_BYTES * TAKEN.len()];
        let length = rustix::io::read(&self.0, &mut records).unwrap_or(0);
        let numbers = records[..length].chunks(RECORD_BYTES).filter_map(|record| record.first_chunk());
        numbers.map(|number| i32::from_ne_bytes(*number)).find(|&number| number != libc::SIGCHLD)
    }
}
