//! The guard of the host's memory. It measures the tasks whose memory nobody has declared, and has the youngest stopped
//! before the kernel would kill one.
//!
//! Tasks can fill what is left within milliseconds, so it has a thread of its own. This file is what the agent's loop
//! and that thread share.

mod brake;
mod census;
mod victims;
mod watch;

use crate::processes::Mark;
use rustix::process::Pid;
use scalebox_model::{Amount, AttemptId, Grant, HostMemory, Learning, MEMORY_RESERVE, RunnerId};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, Thread};
use std::time::{Duration, Instant};

/// The peak that a task's exit tells includes its program and libraries, which seldom take more than this.
const MOST_PROGRAM_BYTES: u64 = 48 << 20;
/// How long after a shortage a kill by the kernel is put down to it.
const SHORTAGE_ECHO: Duration = Duration::from_secs(2);

/// What the guard has found, and what it wants done.
pub struct Reading {
    pub host: HostMemory,
    /// Running tasks that have grown.
    pub tasks: Vec<(RunnerId, Amount)>,
    pub victims: Vec<(RunnerId, AttemptId)>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct RunningTask {
    pub attempt: AttemptId,
    /// Member 0's attempt for a member of a gang, and else its own.
    pub leader: AttemptId,
}

#[derive(Clone)]
struct WatchedSlot {
    runner_pid: Pid,
    mark: Mark,
    learning: Option<Learning>,
    is_best_effort: bool,
    task: Option<RunningTask>,
    /// The attempt that the guard has last had stopped.
    victim: Option<AttemptId>,
    /// At the last census, the most since its task began, and how much of that the server knows.
    bytes: u64,
    peak_bytes: u64,
    reported_bytes: u64,
    /// None until a task of it has been measured.
    mapped_bytes: Option<u64>,
}

impl WatchedSlot {
    /// None unless a task runs whose memory is learned.
    fn seniority(&self) -> Option<victims::Seniority> {
        Some((self.is_best_effort, std::cmp::Reverse(self.learning?.priority), self.task?.leader))
    }

    fn may_be_stopped(&self) -> bool {
        self.learning.is_some_and(|learning| learning.may_be_stopped)
    }

    fn is_ending(&self) -> bool {
        self.task.is_some_and(|task| Some(task.attempt) == self.victim)
    }
}

#[derive(Default)]
struct Shared {
    offered_bytes: u64,
    slots: BTreeMap<RunnerId, WatchedSlot>,
    /// What the server was last told.
    reported: Option<HostMemory>,
    /// A task whose memory is learned has started since the thread last looked.
    has_news: bool,
    /// The thread must be woken for such news.
    is_asleep: bool,
    /// When little memory was last left.
    last_shortage: Option<Instant>,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

fn reserve_of(total_bytes: u64) -> u64 {
    (total_bytes as f64 * MEMORY_RESERVE) as u64
}

/// How many processes the kernel has killed for memory, anywhere on the machine.
fn kernel_kills() -> u64 {
    let counts = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

pub struct MemoryGuard {
    shared: Arc<Mutex<Shared>>,
    thread: Thread,
    /// The kernel's kills that are accounted for.
    kills_seen: u64,
}

impl MemoryGuard {
    pub fn start(offered: Amount, deliver: impl Fn(Reading) + Send + 'static) -> std::io::Result<Self> {
        let shared = Arc::new(Mutex::new(Shared { offered_bytes: offered.as_bytes(), ..Shared::default() }));
        let watch = watch::Watch::new(shared.clone(), Box::new(deliver));
        let thread = Builder::new().name("memory".into()).spawn(|| watch.run())?.thread().clone();
        Ok(Self { shared, thread, kills_seen: kernel_kills() })
    }

    /// The server says this after each `Welcome`, so it is told all afresh.
    pub fn offer(&self, memory: Amount) {
        let mut shared = lock(&self.shared);
        (shared.offered_bytes, shared.reported) = (memory.as_bytes(), None);
        shared.slots.values_mut().for_each(|slot| slot.reported_bytes = 0);
        self.thread.unpark();
    }

    pub fn add_slot(&self, runner: RunnerId, runner_pid: Pid, mark: Mark, grant: &Grant) {
        let slot = WatchedSlot {
            runner_pid,
            mark,
            learning: grant.learning,
            is_best_effort: grant.best_effort,
            task: None,
            victim: None,
            bytes: 0,
            peak_bytes: 0,
            reported_bytes: 0,
            mapped_bytes: None,
        };
        lock(&self.shared).slots.insert(runner, slot);
    }

    pub fn remove_slot(&self, runner: RunnerId) {
        lock(&self.shared).slots.remove(&runner);
    }

    pub fn set_task(&self, runner: RunnerId, task: Option<RunningTask>) {
        let mut shared = lock(&self.shared);
        let Some(slot) = shared.slots.get_mut(&runner) else { return };
        slot.task = task;
        if task.is_some() && slot.learning.is_some() {
            shared.has_news = true;
            if std::mem::take(&mut shared.is_asleep) {
                self.thread.unpark();
            }
        }
    }

    /// The most that the run which has just ended has used. `largest_process_bytes` is the peak that its exit has told,
    /// which misses no spike, but counts mapped files too. A resident script keeps its memory for its next task.
    pub fn take_peak(&self, runner: RunnerId, largest_process_bytes: u64, is_resident: bool) -> Amount {
        let mut shared = lock(&self.shared);
        let Some(slot) = shared.slots.get_mut(&runner) else { return Amount(0) };
        let at_exit = match slot.mapped_bytes.unwrap_or(0) {
            mapped if mapped > MOST_PROGRAM_BYTES || largest_process_bytes <= MOST_PROGRAM_BYTES => 0,
            mapped => largest_process_bytes - mapped,
        };
        let peak = std::mem::replace(&mut slot.peak_bytes, if is_resident { slot.bytes } else { 0 });
        slot.reported_bytes = slot.peak_bytes;
        Amount::from_bytes(peak.max(at_exit))
    }

    pub fn has_stopped(&self, runner: RunnerId, attempt: AttemptId) -> bool {
        lock(&self.shared).slots.get(&runner).is_some_and(|slot| slot.victim == Some(attempt))
    }

    /// For a task that has ended by a KILL: whether the kernel has been quicker than the guard, in a shortage that
    /// other tasks have had a part in. Each of the kernel's kills excuses one task.
    pub fn excuses_kill(&mut self, runner: RunnerId) -> bool {
        let shared = lock(&self.shared);
        let Some(own) = shared.slots.get(&runner).filter(|own| own.may_be_stopped()) else {
            return false;
        };
        let is_rival = |other: &WatchedSlot| {
            other.learning.is_some()
                && other.task.is_some_and(|task| own.task.is_none_or(|it| it.leader != task.leader))
        };
        let was_short = shared.last_shortage.is_some_and(|time| time.elapsed() < SHORTAGE_ECHO);
        let is_excused = was_short && shared.slots.values().any(is_rival) && kernel_kills() > self.kills_seen;
        self.kills_seen += u64::from(is_excused);
        is_excused
    }
}
