//! Which cores pinned slots have, and which are left for the others.

use crate::processes::{Mark, marked_processes, threads};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::collections::BTreeMap;

pub struct Cores {
    /// The agent's own, by NUMA node.
    nodes: Vec<Vec<usize>>,
    pinned: Vec<(Mark, Vec<usize>)>,
}

pub fn cpu_set(cores: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    set
}

pub fn members(set: &CpuSet) -> Vec<usize> {
    (0..CpuSet::MAX_CPU).filter(|core| set.is_set(*core)).collect()
}

fn node_of(core: usize) -> Option<u32> {
    let entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).ok()?;
    entries.flatten().find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

impl Cores {
    pub fn find() -> Self {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for core in sched_getaffinity(None).iter().flat_map(members) {
            nodes.entry(node_of(core)).or_default().push(core);
        }
        Self { nodes: nodes.into_values().collect(), pinned: Vec::new() }
    }

    pub fn all(&self) -> Vec<usize> {
        self.nodes.concat()
    }

    fn is_free(&self, core: &usize) -> bool {
        !self.pinned.iter().any(|(_, cores)| cores.contains(core))
    }

    /// Those of slots that are not pinned: the free ones, or with none, all.
    fn shared(&self) -> Vec<usize> {
        let free: Vec<_> = self.all().into_iter().filter(|core| self.is_free(core)).collect();
        if free.is_empty() { self.all() } else { free }
    }

    /// The fullest node that has enough, else the emptiest nodes. A host that claims more CPUs than it has runs out
    /// of free ones, and then uses taken ones.
    fn choose(&self, count: usize) -> Vec<usize> {
        let free_of = |node: &Vec<usize>| node.iter().copied().filter(|core| self.is_free(core)).collect::<Vec<_>>();
        let mut free: Vec<_> = self.nodes.iter().map(free_of).collect();
        free.sort_by_key(
            |node| if node.len() >= count { (false, node.len()) } else { (true, usize::MAX - node.len()) },
        );
        let taken = self.all().into_iter().filter(|core| !self.is_free(core));
        free.concat().into_iter().chain(taken).take(count).collect()
    }

    /// The cores of a new slot that wants `count` of its own, or None where it has all of the agent's.
    /// They are among the `submitters` cores, if enough of those are free.
    pub fn admit(&mut self, slot: Mark, count: u32, submitters: Option<&[usize]>) -> Option<Vec<usize>> {
        if count == 0 && self.pinned.is_empty() {
            return None;
        }
        let is_allowed = |core: &usize| self.is_free(core) && submitters.is_none_or(|cores| cores.contains(core));
        let nodes = self.nodes.iter().map(|node| node.iter().copied().filter(is_allowed).collect());
        let allowed = Self { nodes: nodes.collect(), pinned: Vec::new() };
        let among = if allowed.all().len() >= count.max(1) as usize { &allowed } else { &*self };
        if count == 0 {
            return Some(among.shared());
        }
        let cores = among.choose(count as usize);
        self.change(slot, |pinned| pinned.push((slot, cores.clone())));
        Some(cores)
    }

    pub fn release(&mut self, slot: Mark) {
        if self.pinned.iter().any(|(mark, _)| *mark == slot) {
            self.change(slot, |pinned| pinned.retain(|(mark, _)| *mark != slot));
        }
    }

    /// Moves the other slots' threads to the cores that are shared now, unless they have chosen their own.
    fn change(&mut self, slot: Mark, change: impl FnOnce(&mut Vec<(Mark, Vec<usize>)>)) {
        let before = cpu_set(&self.shared());
        change(&mut self.pinned);
        let after = cpu_set(&self.shared());
        let shares =
            |mark: Mark| mark.same_agent(slot) && !self.pinned.iter().any(|(pinned, _)| pinned.same_slot(mark));
        for (process, _) in marked_processes().filter(|(_, mark)| shares(*mark)) {
            for thread in threads(process) {
                if sched_getaffinity(Some(thread)) == Ok(before) {
                    // It may have ended since.
                    let _ = sched_setaffinity(Some(thread), &after);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_stays_within_one_node_where_it_fits() {
        let taken = vec![(Mark::of_agent(1), vec![0, 1])];
        let cores = Cores { nodes: vec![vec![0, 1, 2, 3], vec![4, 5, 6, 7]], pinned: taken };
        assert_eq!(cores.choose(2), [2, 3]);
        assert_eq!(cores.choose(3), [4, 5, 6]);
        assert_eq!(cores.choose(5), [4, 5, 6, 7, 2]);
        assert_eq!(cores.shared(), [2, 3, 4, 5, 6, 7]);
    }
}
