//! Starting a program as `vfork` and `exec` do, with everything prepared that is the same for each task.
//!
//! `posix_spawn` would not serve: before glibc 2.24 it copies the whole process, and does not report a failed `exec`.

use super::ulimits;
use libc::{c_char, c_int, c_void};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

const CHILD_STACK_BYTES: usize = 32 << 10;
/// The kernel's `sigaction`, whose first word is the handler. With all zeros it is the default action.
type SignalAction = [usize; 4];

/// The signals that the runner ignores, which `exec` would leave ignored.
static IGNORED_SIGNALS: LazyLock<Vec<c_int>> = LazyLock::new(|| {
    (1..=u64::BITS as c_int).filter(|signal| signal_handler(*signal, None) == libc::SIG_IGN).collect()
});

/// Sets the action if one is given, and gives the handler before that. glibc's own call refuses signals 32 and 33.
fn signal_handler(signal: c_int, new: Option<&SignalAction>) -> libc::sighandler_t {
    let (new, mut old) = (new.map_or(null(), std::ptr::from_ref), SignalAction::default());
    // SAFETY: each pointer is null or to memory of the kernel's type.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &raw mut old, size_of::<u64>()) };
    old[0]
}

fn c_string(bytes: impl Into<Vec<u8>>) -> io::Result<CString> {
    CString::new(bytes).map_err(|_| io::Error::other("an argument or variable holds a NUL byte"))
}

pub fn variable(name: &OsStr, value: &OsStr) -> io::Result<CString> {
    c_string([name.as_bytes(), b"=", value.as_bytes()].concat())
}

fn check(result: c_int) -> io::Result<c_int> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// With its `=`.
fn name_of(variable: &CString) -> &[u8] {
    variable.to_bytes().split_inclusive(|byte| *byte == b'=').next().unwrap_or_default()
}

fn pointers<'a>(strings: impl Iterator<Item = &'a CString>) -> Vec<*const c_char> {
    strings.map(|string| string.as_ptr()).chain([null()]).collect()
}

/// Starts programs in a process group of their own, with default signal handling and the given output.
pub struct Spawner {
    /// Each of the runner's descriptors, and the number under which the program gets it.
    descriptors: Vec<(RawFd, RawFd)>,
    environment: Vec<CString>,
}

impl Spawner {
    pub fn new(environment: &BTreeMap<OsString, OsString>, stdout: BorrowedFd, stderr: BorrowedFd) -> io::Result<Self> {
        let descriptors = vec![(stdout.as_raw_fd(), 1), (stderr.as_raw_fd(), 2)];
        let mut spawner = Self { descriptors, environment: Vec::new() };
        spawner.set_environment(environment).map(|()| spawner)
    }

    pub fn set_environment(&mut self, environment: &BTreeMap<OsString, OsString>) -> io::Result<()> {
        self.environment = environment.iter().map(|(name, value)| variable(name, value)).collect::<io::Result<_>>()?;
        Ok(())
    }

    /// The same environment, with these as descriptors 0 to 3.
    pub fn redirected(&self, descriptors: [BorrowedFd; 4]) -> Self {
        let descriptors = descriptors.iter().map(AsRawFd::as_raw_fd).zip(0..).collect();
        Self { descriptors, environment: self.environment.clone() }
    }

    pub fn has_variable(&self, name: &str) -> bool {
        self.environment.iter().any(|set| name_of(set).strip_suffix(b"=") == Some(name.as_bytes()))
    }

    /// `variables` replace those of the same names.
    pub fn spawn(&self, program: &OsStr, argv: &[&OsStr], variables: &[CString]) -> io::Result<libc::pid_t> {
        let argv = argv.iter().map(|word| c_string(word.as_bytes())).collect::<io::Result<Vec<_>>>()?;
        let names: Vec<_> = variables.iter().map(name_of).collect();
        let kept = self.environment.iter().filter(|set| !names.iter().any(|name| set.to_bytes().starts_with(name)));
        let mut child = Child {
            program: &c_string(program.as_bytes())?,
            argv: &pointers(argv.iter()),
            envp: &pointers(kept.chain(variables)),
            descriptors: &self.descriptors,
            ignored_signals: &IGNORED_SIGNALS,
            limits: &ulimits::FOR_SCRIPTS,
            error: None,
        };
        let mut stack = MaybeUninit::<[u128; CHILD_STACK_BYTES / size_of::<u128>()]>::uninit();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the stack grows down from its end. The runner has one thread, which sleeps until the child has left
        // this memory by `exec` or by its end, and it has no handler for any signal that others send.
        let pid = check(unsafe {
            libc::clone(Child::main, stack.as_mut_ptr().add(1).cast(), flags, (&raw mut child).cast())
        })?;
        let Some(error) = child.error else { return Ok(pid) };
        waitpid(Pid::from_raw(pid), WaitOptions::empty())?;
        Err(error)
    }
}

/// What a new process does before `exec`. It shares the runner's memory until then, so it only makes system calls.
struct Child<'a> {
    program: &'a CString,
    /// Both end with a null pointer.
    argv: &'a [*const c_char],
    envp: &'a [*const c_char],
    descriptors: &'a [(RawFd, RawFd)],
    ignored_signals: &'a [c_int],
    limits: &'a [(Resource, Rlimit)],
    error: Option<io::Error>,
}

impl Child<'_> {
    extern "C" fn main(this: *mut c_void) -> c_int {
        // SAFETY: `spawn` passes its own `Child`, and does not touch it meanwhile.
        let this = unsafe { &mut *this.cast::<Self>() };
        this.error = this.exec().err();
        libc::EXIT_FAILURE
    }

    /// It returns only if it has failed.
    fn exec(&self) -> io::Result<c_int> {
        for &signal in self.ignored_signals {
            signal_handler(signal, Some(&SignalAction::default()));
        }
        for &(resource, limit) in self.limits {
            setrlimit(resource, limit)?;
        }
        // SAFETY: an all-zero signal set is empty, and the strings of both lists outlive the call.
        unsafe {
            check(libc::setpgid(0, 0))?;
            for &(own, number) in self.descriptors {
                // `dup2` would leave such a descriptor to be closed by `exec`.
                check(if own == number { libc::fcntl(own, libc::F_SETFD, 0) } else { libc::dup2(own, number) })?;
            }
            check(libc::sigprocmask(libc::SIG_SETMASK, MaybeUninit::zeroed().as_ptr(), null_mut()))?;
            check(libc::execve(self.program.as_ptr(), self.argv.as_ptr(), self.envp.as_ptr()))
        }
    }
}
