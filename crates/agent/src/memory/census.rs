//! Which processes belong to each slot, and how much memory they use. It is taken often and in a hurry, so it reads
//! again only what may have changed.

use crate::discovery::memory_field;
use crate::processes::{Status, all_processes};
use crate::sample::{own_share_bytes, read_process_file, written_bytes};
use rustix::process::Pid;
use scalebox_model::LEAST_LEARNED_MEMORY;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A process id may have gone to another process between two listings, though hardly within this time.
const PARENTS_KEPT_TIME: Duration = Duration::from_secs(5);
/// Pages may be counted twice as long as that adds no more than this part.
const ERROR_DIVISOR: u64 = 32;

#[derive(Clone, Copy, Default)]
pub struct Use {
    /// What the processes have written to, with shared pages counted once.
    pub bytes: u64,
    /// The most that one of them has in memory beyond that, such as the files that it maps.
    pub mapped_bytes: u64,
}

#[derive(Default)]
pub struct Census {
    parents: HashMap<Pid, i32>,
    parents_since: Option<Instant>,
    /// By runner: the plain sum over its processes when their shares were last read, and what those came to.
    shares: HashMap<Pid, (u64, Use)>,
}

impl Census {
    /// The descendants of each of these runners, parents first.
    pub fn families(&mut self, runners: impl Iterator<Item = Pid>) -> HashMap<Pid, Vec<Pid>> {
        if self.parents_since.is_none_or(|since| since.elapsed() > PARENTS_KEPT_TIME) {
            (self.parents, self.parents_since) = (HashMap::new(), Some(Instant::now()));
        }
        let known = std::mem::take(&mut self.parents);
        let present: std::collections::HashSet<_> = all_processes().collect();
        let mut children = HashMap::<i32, Vec<Pid>>::new();
        for &pid in &present {
            // An orphan has a new parent.
            let is_alive = |parent: &i32| Pid::from_raw(*parent).is_none_or(|parent| present.contains(&parent));
            let Some(parent) = known.get(&pid).copied().filter(is_alive).or_else(|| Some(Status::of(pid)?.parent))
            else {
                continue;
            };
            self.parents.insert(pid, parent);
            children.entry(parent).or_default().push(pid);
        }
        let families: HashMap<_, _> =
            runners.map(|runner| (runner, crate::processes::take_descendants(&mut children, runner))).collect();
        self.shares.retain(|runner, _| families.contains_key(runner));
        families
    }

    /// Reading how processes share their pages is slow, and is given up if `is_in_a_hurry` says so.
    pub fn measure(&mut self, runner: Pid, family: &[Pid], is_in_a_hurry: &dyn Fn() -> bool) -> Option<Use> {
        let (mut plain, mut largest_own, mut processes) = (Use::default(), 0, Vec::new());
        for (pid, status) in family.iter().filter_map(|pid| Some((*pid, read_process_file(*pid, "status")?))) {
            let (written, resident) = (written_bytes(&status), memory_field(&status, "VmRSS").unwrap_or(0));
            plain.bytes += written;
            plain.mapped_bytes = plain.mapped_bytes.max(resident.saturating_sub(written));
            largest_own = largest_own.max(memory_field(&status, "RssAnon").unwrap_or(0));
            processes.push((pid, written, resident));
        }
        let tolerance = plain.bytes / ERROR_DIVISOR;
        if plain.bytes < LEAST_LEARNED_MEMORY.as_bytes() || plain.bytes.saturating_sub(largest_own) <= tolerance {
            return Some(plain);
        }
        if let Some((_, exact)) = self.shares.get(&runner).filter(|(sum, _)| sum.abs_diff(plain.bytes) <= tolerance) {
            return Some(*exact);
        }
        let mut exact = Use::default();
        for (pid, written, resident) in processes {
            if is_in_a_hurry() {
                return None;
            }
            let share = own_share_bytes(pid).unwrap_or(written);
            exact.bytes += share;
            exact.mapped_bytes = exact.mapped_bytes.max(resident.saturating_sub(share));
        }
        self.shares.insert(runner, (plain.bytes, exact));
        Some(exact)
    }
}
