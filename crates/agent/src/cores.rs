//! Which cores pinned slots have, and which are left for the others.

use crate::processes::{Mark, marked_processes, threads};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::collections::BTreeMap;

pub struct Cores {
    /// The agent's own, by NUMA node.
    nodes: Vec<Vec<usize>>,
    /// For each of those, the lowest number among the threads of the same physical core.
    first_threads: BTreeMap<usize, usize>,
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

/// The list is in order, as in `3,67` or `2-3`.
fn first_thread_of(core: usize) -> Option<usize> {
    let list = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"));
    list.ok()?.trim().split([',', '-']).next()?.parse().ok()
}

impl Cores {
    pub fn find() -> Self {
        let (mut nodes, mut first_threads) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for core in sched_getaffinity(None).iter().flat_map(members) {
            nodes.entry(node_of(core)).or_default().push(core);
            first_threads.insert(core, first_thread_of(core).unwrap_or(core));
        }
        Self { nodes: nodes.into_values().collect(), first_threads, pinned: Vec::new() }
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
    /// of free ones, and then uses the least taken. A slot gets every thread of each physical core that it has one of.
    fn choose(&self, count: usize) -> Vec<usize> {
        let free_of = |node: &Vec<usize>| node.iter().copied().filter(|core| self.is_free(core)).collect::<Vec<_>>();
        let mut free: Vec<_> = self.nodes.iter().map(free_of).collect();
        free.sort_by_key(
            |node| if node.len() >= count { (false, node.len()) } else { (true, usize::MAX - node.len()) },
        );
        let mut taken: Vec<_> = self.all().into_iter().filter(|core| !self.is_free(core)).collect();
        taken.sort_by_cached_key(|core| self.pinned.iter().filter(|(_, cores)| cores.contains(core)).count());
        let (candidates, mut chosen) = ([free.concat(), taken].concat(), Vec::new());
        for core in &candidates {
            if chosen.len() < count && !chosen.contains(core) {
                chosen.extend(candidates.iter().filter(|other| self.first_threads[other] == self.first_threads[core]));
            }
        }
        chosen
    }

    /// The cores of a new slot that wants `count` of its own, or None where it has all of the agent's.
    /// They are among the `submitters` cores, if enough of those are free.
    pub fn admit(&mut self, slot: Mark, count: u32, submitters: Option<&[usize]>) -> Option<Vec<usize>> {
        if count == 0 && self.pinned.is_empty() {
            return None;
        }
        let is_allowed = |core: &usize| self.is_free(core) && submitters.is_none_or(|cores| cores.contains(core));
        let nodes = self.nodes.iter().map(|node| node.iter().copied().filter(is_allowed).collect());
        let allowed = Self { nodes: nodes.collect(), first_threads: self.first_threads.clone(), pinned: Vec::new() };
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
        let first_threads = (0..8).zip(0..8).collect();
        let cores = Cores { nodes: vec![vec![0, 1, 2, 3], vec![4, 5, 6, 7]], first_threads, pinned: taken };
        assert_eq!(cores.choose(2), [2, 3]);
        assert_eq!(cores.choose(3), [4, 5, 6]);
        assert_eq!(cores.choose(5), [4, 5, 6, 7, 2]);
        assert_eq!(cores.shared(), [2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn a_slot_gets_both_threads_of_a_core() {
        let first_threads = (0..6).map(|thread| (thread, thread % 3)).collect();
        let mut cores = Cores { nodes: vec![(0..6).collect()], first_threads, pinned: Vec::new() };
        assert_eq!([cores.choose(2), cores.choose(3)], [vec![0, 3], vec![0, 3, 1, 4]]);
        for expected in [[0, 3], [1, 4], [2, 5], [0, 3], [1, 4]] {
            assert_eq!(cores.choose(1), expected);
            cores.pinned.push((Mark::of_agent(1), expected.into()));
        }
    }
}
