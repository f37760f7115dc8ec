//! One run of a script, from its spawn until all of its processes are gone.

use crate::processes::{Mark, descendants};
use rustix::process::{Pid, Signal, kill_process};
use scalebox_model::{Cause, Outcome};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

/// Lets the likes of `exec > >(tee log)` write their last bytes after the script has ended.
const LINGER: Duration = Duration::from_millis(100);
const KILL_AGAIN: Duration = Duration::from_millis(20);

/// What becomes of processes that `setup.sh` has started.
#[derive(Clone, Copy)]
pub enum Daemons {
    /// This is `setup.sh`, or a hook beside a resident script: all else stays.
    Leave,
    /// Those with this mark stay.
    Spare(Mark),
}

pub struct Process {
    pid: libc::pid_t,
    daemons: Daemons,
    grace: Duration,
    pub started: Instant,
    term_at: Option<(Instant, Cause)>,
    kill_at: Option<Instant>,
    /// Once set, this is the outcome, whatever the script exits with.
    stopped: Option<Cause>,
    exit: Option<Outcome>,
    pub duration: Duration,
    pub cpu_us: u64,
    pub peak_memory_kb: u64,
    /// A service's `ready` command while it runs, and then how it ended.
    pub probe: Option<libc::pid_t>,
    pub probe_passed: Option<bool>,
}

impl Process {
    pub fn new(pid: libc::pid_t, started: Instant, grace: Duration, daemons: Daemons) -> Self {
        Self {
            pid,
            daemons,
            grace,
            started,
            term_at: None,
            kill_at: None,
            stopped: None,
            exit: None,
            duration: Duration::ZERO,
            cpu_us: 0,
            peak_memory_kb: 0,
            probe: None,
            probe_passed: None,
        }
    }

    /// Sends TERM at that time and KILL after the grace, unless the script has ended or is being stopped by then.
    pub fn stop_at(&mut self, time: Instant, cause: Cause) {
        if self.exit.is_none() && self.stopped.is_none() && self.term_at.is_none_or(|(planned, _)| time < planned) {
            self.term_at = Some((time, cause));
        }
    }

    pub fn is_ending(&self) -> bool {
        self.exit.is_some() || self.stopped.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.kill_at.or(self.term_at.map(|(time, _)| time))
    }

    /// Call it once ended children are counted, or the deadline has come. It gives the outcome once no process is left.
    pub fn conclude(&mut self, has_children: bool, now: Instant) -> Option<Outcome> {
        if let Some(exit) = self.exit {
            let leaves_daemons = matches!(self.daemons, Daemons::Leave) && self.stopped.is_none();
            if !has_children || leaves_daemons || self.only_others_are_left() {
                return Some(self.stopped.map_or(exit, Outcome::of));
            }
            self.kill_at.get_or_insert(now + LINGER);
        }
        if let Some((_, cause)) = self.term_at.take_if(|(time, _)| *time <= now) {
            // With a grace it would go on growing.
            let grace = if cause == Cause::OutOfMemory { Duration::ZERO } else { self.grace };
            (self.stopped, self.kill_at) = (Some(cause), Some(now + grace));
            // A stopped process acts on TERM only once it goes on.
            self.signal_tree(&[Signal::TERM, Signal::CONT]);
        }
        if self.kill_at.is_some_and(|time| time <= now) {
            self.kill_at = Some(now + KILL_AGAIN);
            self.signal_tree(&[Signal::KILL]);
        }
        None
    }

    pub fn has_exited(&self) -> bool {
        self.exit.is_some()
    }

    pub fn count(&mut self, pid: libc::pid_t, status: libc::c_int, usage: &libc::rusage, now: Instant) {
        let microseconds = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
        self.cpu_us += microseconds(usage.ru_utime) + microseconds(usage.ru_stime);
        self.peak_memory_kb = self.peak_memory_kb.max(usage.ru_maxrss as u64);
        if self.probe.take_if(|probe| *probe == pid).is_some() {
            self.probe_passed = Some(status == 0);
        }
        if pid == self.pid && self.exit.is_none() {
            let signal = libc::WIFSIGNALED(status).then(|| Outcome::signal(libc::WTERMSIG(status)));
            self.exit = Some(signal.unwrap_or(Outcome::exit(libc::WEXITSTATUS(status))));
            (self.duration, self.term_at) = (now - self.started, None);
        }
    }

    fn is_spared(&self, pid: Pid) -> bool {
        matches!(self.daemons, Daemons::Spare(mark) if Mark::of_process(pid) == Some(mark))
    }

    /// Others are the slot's daemons, and processes that have become a user whom the runner cannot signal.
    fn only_others_are_left(&self) -> bool {
        let is_other = |&pid: &Pid| self.is_spared(pid) || is_out_of_reach(pid);
        let left = descendants();
        !left.is_empty() && left.iter().all(is_other)
    }

    fn signal_tree(&self, signals: &[Signal]) {
        for pid in descendants().into_iter().filter(|&pid| !self.is_spared(pid)) {
            for &signal in signals {
                let _ = kill_process(pid, signal);
            }
        }
    }
}

fn is_out_of_reach(pid: Pid) -> bool {
    rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::PERM)
}

/// Collects every child that has ended, and says whether any other is left.
pub fn reap(mut ended: impl FnMut(libc::pid_t, libc::c_int, &libc::rusage)) -> bool {
    loop {
        let (mut status, mut usage) = (0, MaybeUninit::zeroed());
        // SAFETY: both pointers are to memory of the right type.
        match unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, usage.as_mut_ptr()) } {
            0 => return true,
            -1 => return false,
            // SAFETY: `rusage` holds only integers, and it was zeroed.
            pid => ended(pid, status, unsafe { usage.assume_init_ref() }),
        }
    }
}

/// Kills all descendants, and waits until they are gone.
pub fn kill_everything() {
    while reap(|_, _, _| {}) {
        let left = descendants();
        if !left.is_empty() && left.iter().all(|&pid| is_out_of_reach(pid)) {
            return;
        }
        for pid in left {
            let _ = kill_process(pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}
