//! One run of a script, from its spawn until all of its processes are gone.

use super::background::{Background, LINGER, Zombie};
use crate::processes::{Mark, descendants};
use rustix::process::{Pid, Signal, kill_process};
use scalebox_model::{Cause, Outcome};
use std::time::{Duration, Instant};

/// From TERM to KILL, for background processes that have already had their grace.
const LAST_GRACE: Duration = Duration::from_secs(1);
const KILL_AGAIN: Duration = Duration::from_millis(20);

/// What becomes of processes that `setup.sh` has started.
#[derive(Clone, Copy)]
pub enum Daemons {
    /// The run is `setup.sh`, or a hook beside a resident script, so every other process stays.
    Leave,
    /// Only processes with this mark stay.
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
    /// None where what the script leaves running is killed at once, and counts for nothing.
    pub background: Option<Background>,
    pub duration: Duration,
    pub cpu_us: u64,
    pub peak_memory_kb: u64,
    /// What the kernel has counted as bound for a disk.
    pub written_bytes: u64,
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
            background: None,
            duration: Duration::ZERO,
            cpu_us: 0,
            peak_memory_kb: 0,
            written_bytes: 0,
            probe: None,
            probe_passed: None,
        }
    }

    /// Sends TERM at that time and KILL after the grace, unless the run has ended or is being ended by then.
    pub fn stop_at(&mut self, time: Instant, cause: Cause) {
        if self.kill_at.is_none() && self.term_at.is_none_or(|(planned, _)| time < planned) {
            self.term_at = Some((time, cause));
        }
    }

    pub fn is_ending(&self) -> bool {
        self.exit.is_some() || self.stopped.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let next_check = self.background.as_ref().and_then(|background| background.next_check);
        self.kill_at.or(self.term_at.map(|(time, _)| time).into_iter().chain(next_check).min())
    }

    /// Call it once ended children are counted, or the deadline has come. It gives the outcome once no process is left.
    pub fn conclude(&mut self, has_children: bool, now: Instant) -> Option<Outcome> {
        if let Some(exit) = self.exit {
            let leaves_daemons = matches!(self.daemons, Daemons::Leave) && self.stopped.is_none();
            let Some(left) = (has_children && !leaves_daemons).then(|| self.own_processes()).flatten() else {
                if self.background.as_ref().is_some_and(|background| background.next_check.is_some()) {
                    self.duration = now - self.started;
                }
                return Some(self.stopped.map_or(exit, Outcome::of));
            };
            if self.kill_at.is_none() {
                self.await_or_end(&left, exit, now);
            }
        }
        if let Some((_, cause)) = self.term_at.take_if(|(time, _)| *time <= now) {
            // A run that is out of memory gets no grace, in which it would go on growing.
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

    /// A script that has failed has no work left that is worth waiting for.
    fn await_or_end(&mut self, left: &[Pid], exit: Outcome, now: Instant) {
        let script_ended = self.started + self.duration;
        let background = self.background.as_mut().filter(|_| exit.is_success());
        match background.map(|background| background.may_go_on(left, script_ended, now)) {
            Some(true) => {}
            Some(false) => {
                (self.term_at, self.kill_at) = (None, Some(now + self.grace.min(LAST_GRACE)));
                self.signal_tree(&[Signal::TERM, Signal::CONT]);
            }
            None => (self.term_at, self.kill_at) = (None, Some(now + LINGER)),
        }
    }

    /// The failure of a background process that a successful script had left. `outcome` is what [`Self::conclude`]
    /// gave.
    pub fn background_failure(&self, outcome: Outcome) -> Option<(Outcome, String)> {
        self.background.as_ref().filter(|_| outcome.is_success())?.failure.clone()
    }

    pub fn is_script(&self, child: &EndedChild) -> bool {
        self.pid == child.pid
    }

    /// Whether the child is the script, and has ended as after a TERM that the runner has not sent.
    pub fn seems_terminated(&self, child: &EndedChild) -> bool {
        self.is_script(child) && self.stopped.is_none() && child.outcome.code == Outcome::signal(libc::SIGTERM).code
    }

    pub fn has_exited(&self) -> bool {
        self.exit.is_some()
    }

    pub fn count(&mut self, child: &EndedChild, now: Instant) {
        let EndedChild { pid, outcome, usage, .. } = *child;
        let microseconds = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
        self.cpu_us += microseconds(usage.ru_utime) + microseconds(usage.ru_stime);
        self.written_bytes += usage.ru_oublock as u64 * 512;
        self.peak_memory_kb = self.peak_memory_kb.max(usage.ru_maxrss as u64);
        if self.probe.take_if(|probe| *probe == pid).is_some() {
            self.probe_passed = Some(outcome.is_success());
        }
        if pid == self.pid && self.exit.is_none() {
            (self.exit, self.duration) = (Some(outcome), now - self.started);
        } else if let (Some(background), Some(zombie), None) = (&mut self.background, &child.zombie, self.kill_at) {
            background.child_failed(outcome, zombie);
        }
    }

    fn is_spared(&self, pid: Pid) -> bool {
        matches!(self.daemons, Daemons::Spare(mark) if Mark::of_process(pid) == Some(mark))
    }

    /// None if all that is left are the slot's daemons, and processes of a user whom the runner cannot signal.
    fn own_processes(&self) -> Option<Vec<Pid>> {
        let left = descendants();
        let own: Vec<_> = left.iter().copied().filter(|&pid| !self.is_spared(pid) && !is_out_of_reach(pid)).collect();
        (left.is_empty() || !own.is_empty()).then_some(own)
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

pub struct EndedChild {
    pid: libc::pid_t,
    outcome: Outcome,
    usage: libc::rusage,
    /// Read only for a child that has failed.
    zombie: Option<Zombie>,
}

/// Collects every child that has ended, and says whether any other is left.
pub fn reap(mut ended: impl FnMut(&EndedChild)) -> bool {
    loop {
        // SAFETY: both types hold only integers and raw pointers, for which zero is valid.
        let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = unsafe { std::mem::zeroed() };
        // SAFETY: the pointer is to memory of the right type. The child stays in `/proc` until `wait4`.
        if unsafe { libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT) } == -1 {
            return false;
        }
        // SAFETY: `waitid` has set these fields, or left them zero.
        let (pid, status) = unsafe { (info.si_pid(), info.si_status()) };
        let Some(child) = Pid::from_raw(pid) else { return true };
        let outcome = if info.si_code == libc::CLD_EXITED { Outcome::exit(status) } else { Outcome::signal(status) };
        let zombie = if outcome.is_success() { None } else { Zombie::of(child) };
        // SAFETY: the status may be null, and the other pointer is to memory of the right type.
        unsafe { libc::wait4(pid, std::ptr::null_mut(), libc::WNOHANG, &mut usage) };
        ended(&EndedChild { pid, outcome, usage, zombie });
    }
}

/// Kills all descendants, and waits until they are gone.
pub fn kill_everything() {
    while reap(|_| {}) {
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
