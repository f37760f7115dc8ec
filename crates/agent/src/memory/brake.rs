//! Pausing tasks for a moment. Many that grow at once would fill the host before the guard's thread had a turn at a CPU.

use super::WatchedSlot;
use super::victims::Seniority;
use crate::processes::Mark;
use rustix::process::{Pid, Signal, kill_process};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Brake {
    paused: BTreeMap<Seniority, BTreeSet<i32>>,
}

impl Brake {
    pub fn is_on(&self) -> bool {
        !self.paused.is_empty()
    }

    pub fn pause(&mut self, seniority: Seniority, slot: &WatchedSlot, family: &[Pid]) {
        let paused = self.paused.entry(seniority).or_default();
        let running: Vec<_> = family.iter().copied().filter(|pid| !paused.contains(&pid.as_raw_pid())).collect();
        paused.extend(signal(slot, &running, Signal::STOP).into_iter().map(Pid::as_raw_pid));
    }

    /// Lets the oldest paused task go on.
    pub fn release_one(&mut self) {
        let processes = self.paused.pop_first().into_iter().flat_map(|(_, processes)| processes);
        processes.filter_map(Pid::from_raw).for_each(|pid| _ = kill_process(pid, Signal::CONT));
    }
}

/// Signals the processes of the slot's task, and gives those that it could. Daemons have another mark, and so has a
/// stranger that has got the id of a process that has ended.
pub(super) fn signal(slot: &WatchedSlot, family: &[Pid], signal: Signal) -> Vec<Pid> {
    let own = family.iter().copied().filter(|pid| Mark::of_process(*pid) == Some(slot.mark));
    own.filter(|pid| kill_process(*pid, signal).is_ok()).collect()
}
