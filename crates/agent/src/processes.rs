//! Finding and ending the processes of a slot.

use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A number that all processes of a slot carry, so that they are found even when their runner and agent are dead.
///
/// It is their soft `RLIMIT_LOCKS`. Linux has not enforced that limit since 2.4, and unlike a variable, a process
/// group or a session, it survives `env -i` and `setsid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(u64);

impl Mark {
    const SLOT_BITS: u32 = 24;

    pub fn of_agent(identity: u64) -> Self {
        Self((identity >> 2 | 1 << 62) >> Self::SLOT_BITS << Self::SLOT_BITS)
    }

    pub fn for_slot(self, serial: u64) -> Self {
        Self(self.0 | ((serial << 1) % (1 << Self::SLOT_BITS)))
    }

    /// The mark of the daemons that `setup.sh` starts, which last as long as the slot.
    pub fn for_daemons(self) -> Self {
        Self(self.0 | 1)
    }

    pub fn same_agent(self, other: Self) -> bool {
        self.0 >> Self::SLOT_BITS == other.0 >> Self::SLOT_BITS
    }

    pub fn same_slot(self, other: Self) -> bool {
        self.for_daemons() == other.for_daemons()
    }

    /// Marks this process and those that it starts from now on.
    pub fn apply(self) {
        let limit = Rlimit { current: Some(self.0), ..process::getrlimit(Resource::Locks) };
        // A site may have lowered the hard limit. The runner still knows its descendants then.
        let _ = process::setrlimit(Resource::Locks, limit);
    }

    /// Reads `/proc`, since `prlimit` refuses processes that have changed their user.
    pub fn of_process(pid: Pid) -> Option<Self> {
        let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
        limits.split_once("Max file locks")?.1.split_whitespace().next()?.parse().ok().map(Self)
    }
}

impl std::fmt::Display for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

fn ids_in(dir: String) -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

pub fn all_processes() -> impl Iterator<Item = Pid> {
    ids_in("/proc".into())
}

pub fn threads(process: Pid) -> impl Iterator<Item = Pid> {
    ids_in(format!("/proc/{process}/task"))
}

pub fn marked_processes() -> impl Iterator<Item = (Pid, Mark)> {
    all_processes().filter_map(|pid| Some((pid, Mark::of_process(pid)?)))
}

pub struct Status {
    /// The start of the program's name, which even a zombie has.
    pub name: String,
    pub is_zombie: bool,
    pub parent: i32,
    pub session: i32,
}

impl Status {
    pub fn of(pid: Pid) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The program's name comes first, in brackets, and may hold any byte.
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let mut fields = fields.split_whitespace();
        Some(Self {
            name: name.into(),
            is_zombie: fields.next()? == "Z",
            parent: fields.next()?.parse().ok()?,
            session: fields.nth(1)?.parse().ok()?,
        })
    }
}

/// One bit for each signal.
#[derive(Default)]
pub struct SignalSets {
    pending: u64,
    caught: u64,
    ignored: u64,
}

impl SignalSets {
    pub fn of(pid: Pid) -> Option<Self> {
        let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let set = |name| u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(name))?.trim(), 16).ok();
        Some(Self { pending: set("SigPnd:")? | set("ShdPnd:")?, caught: set("SigCgt:")?, ignored: set("SigIgn:")? })
    }

    pub fn ignores(&self, signal: i32) -> bool {
        self.ignored >> (signal - 1) & 1 == 1
    }

    /// Whether the signal is pending, or has a handler that may be at work on it.
    pub fn may_have_got(&self, signal: i32) -> bool {
        (self.pending | self.caught) >> (signal - 1) & 1 == 1
    }
}

/// Empty for a process that is ending.
pub fn command_line(pid: Pid) -> Vec<String> {
    let words = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&words).split_terminator('\0').map(String::from).collect()
}

pub fn has_standard_output(pid: Pid) -> bool {
    std::fs::read_link(format!("/proc/{pid}/fd/1")).is_ok()
}

pub fn open_files(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.filter_map(|descriptor| descriptor.path().read_link().ok())
}

/// This process's descendants, parents first.
pub fn descendants() -> Vec<Pid> {
    descendants_of(process::getpid())
}

pub fn descendants_of(ancestor: Pid) -> Vec<Pid> {
    let mut children = HashMap::<i32, Vec<Pid>>::new();
    for (pid, status) in all_processes().filter_map(|pid| Some((pid, Status::of(pid)?))) {
        children.entry(status.parent).or_default().push(pid);
    }
    take_descendants(&mut children, ancestor)
}

/// `children` are those of each process. Parents come first.
pub fn take_descendants(children: &mut HashMap<i32, Vec<Pid>>, ancestor: Pid) -> Vec<Pid> {
    let mut found = children.remove(&ancestor.as_raw_pid()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    found
}

/// Kills every other process whose mark is `wanted`, and waits until they are dead.
pub fn kill_marked(wanted: impl Fn(Mark) -> bool) {
    const LONGEST_PAUSE: Duration = Duration::from_millis(500);
    let started = Instant::now();
    loop {
        let killed = all_processes()
            .filter(|&pid| Mark::of_process(pid).is_some_and(&wanted) && pid != process::getpid())
            .filter(|&pid| process::kill_process(pid, Signal::KILL).is_ok())
            .filter(|&pid| Status::of(pid).is_some_and(|status| !status.is_zombie));
        if killed.count() == 0 {
            return;
        }
        std::thread::sleep(started.elapsed().min(LONGEST_PAUSE));
    }
}
