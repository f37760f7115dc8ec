//! `posix_spawn` with everything prepared that is the same for each task.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

fn c_string(bytes: impl Into<Vec<u8>>) -> io::Result<CString> {
    CString::new(bytes).map_err(|_| io::Error::other("an argument or variable holds a NUL byte"))
}

pub fn variable(name: &OsStr, value: &OsStr) -> io::Result<CString> {
    c_string([name.as_bytes(), b"=", value.as_bytes()].concat())
}

fn check(code: libc::c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

fn pointers<'a>(strings: impl Iterator<Item = &'a CString>) -> Vec<*mut libc::c_char> {
    strings.map(|string| string.as_ptr().cast_mut()).chain([std::ptr::null_mut()]).collect()
}

/// Starts programs in a process group of their own, with default signal handling and the given output.
pub struct Spawner {
    attributes: Box<MaybeUninit<libc::posix_spawnattr_t>>,
    actions: Box<MaybeUninit<libc::posix_spawn_file_actions_t>>,
    environment: Vec<CString>,
}

impl Spawner {
    pub fn new(environment: &BTreeMap<OsString, OsString>, stdout: BorrowedFd, stderr: BorrowedFd) -> io::Result<Self> {
        let environment = environment.iter().map(|(name, value)| variable(name, value)).collect::<io::Result<_>>()?;
        Self::with(environment, &[(stdout, 1), (stderr, 2)])
    }

    /// The same environment, with these as descriptors 0 to 3.
    pub fn redirected(&self, descriptors: [BorrowedFd; 4]) -> io::Result<Self> {
        Self::with(self.environment.clone(), &descriptors.into_iter().zip(0..).collect::<Vec<_>>())
    }

    fn with(environment: Vec<CString>, descriptors: &[(BorrowedFd, libc::c_int)]) -> io::Result<Self> {
        let (mut attributes, mut actions) = (Box::new_uninit(), Box::new_uninit());
        let flags = libc::POSIX_SPAWN_SETPGROUP | libc::POSIX_SPAWN_SETSIGMASK | libc::POSIX_SPAWN_SETSIGDEF;
        let (no_signals, mut all_signals) = (MaybeUninit::zeroed(), MaybeUninit::<libc::sigset_t>::zeroed());
        // SAFETY: each object is initialised before use and never moves. A signal set is a plain bit mask.
        unsafe {
            // `sigfillset` leaves out glibc's own two signals, which the child would then ignore.
            all_signals.as_mut_ptr().write_bytes(0xff, 1);
            check(libc::posix_spawnattr_init(attributes.as_mut_ptr()))?;
            check(libc::posix_spawnattr_setflags(attributes.as_mut_ptr(), flags as libc::c_short))?;
            check(libc::posix_spawnattr_setsigmask(attributes.as_mut_ptr(), no_signals.as_ptr()))?;
            check(libc::posix_spawnattr_setsigdefault(attributes.as_mut_ptr(), all_signals.as_ptr()))?;
            check(libc::posix_spawn_file_actions_init(actions.as_mut_ptr()))?;
            for (descriptor, number) in descriptors {
                check(libc::posix_spawn_file_actions_adddup2(actions.as_mut_ptr(), descriptor.as_raw_fd(), *number))?;
            }
        }
        Ok(Self { attributes, actions, environment })
    }

    pub fn spawn(&self, program: &OsStr, argv: &[&OsStr], variables: &[CString]) -> io::Result<libc::pid_t> {
        let program = c_string(program.as_bytes())?;
        let argv = argv.iter().map(|word| c_string(word.as_bytes())).collect::<io::Result<Vec<_>>>()?;
        let (argv, envp) = (pointers(argv.iter()), pointers(self.environment.iter().chain(variables)));
        let (mut pid, actions, attributes) = (0, self.actions.as_ptr(), self.attributes.as_ptr());
        // SAFETY: both lists end with a null pointer, and their strings outlive the call.
        check(super::ulimits::imposed_during(|| unsafe {
            libc::posix_spawn(&mut pid, program.as_ptr(), actions, attributes, argv.as_ptr(), envp.as_ptr())
        }))?;
        Ok(pid)
    }
}

impl Drop for Spawner {
    fn drop(&mut self) {
        // SAFETY: both were initialised, and nothing uses them again.
        unsafe {
            libc::posix_spawn_file_actions_destroy(self.actions.as_mut_ptr());
            libc::posix_spawnattr_destroy(self.attributes.as_mut_ptr());
        }
    }
}
