//! Which tasks are stopped when their host runs short of memory.

use super::reserve_of;
use scalebox_model::{AttemptId, LEAST_LEARNED_MEMORY, RunnerId};
use std::cmp::Reverse;

/// Best-effort or not, the priority, and the attempt, which for a gang is member 0's. The lowest is stopped last.
pub type Seniority = (bool, Reverse<i64>, AttemptId);

/// Less than this part of the memory is not worth stopping work for.
const WORTHWHILE_DIVISOR: u64 = 100;

/// A running task whose memory is learned.
pub struct Contender {
    pub runner: RunnerId,
    pub seniority: Seniority,
    pub bytes: u64,
    pub may_be_stopped: bool,
    /// It has been stopped, and has yet to end.
    pub is_ending: bool,
}

/// The youngest tasks whose end frees twice the reserve, so that the rest have room to grow.
pub fn choose(mut tasks: Vec<Contender>, total: u64, free: u64) -> Vec<RunnerId> {
    let reserve = reserve_of(total);
    let mut free = free + tasks.iter().filter(|task| task.is_ending).map(|task| task.bytes).sum::<u64>();
    if free >= reserve {
        return Vec::new();
    }
    tasks.retain(|task| !task.is_ending);
    tasks.sort_by_key(|task| task.seniority);
    // Beside an older task that uses next to nothing, a large one would be stopped again and again.
    let oldest_large = tasks.iter().find(|task| task.bytes >= LEAST_LEARNED_MEMORY.as_bytes());
    let spared = [tasks.first(), oldest_large].map(|task| task.map(|task| task.seniority));
    let worthwhile = total / WORTHWHILE_DIVISOR;
    let least = worthwhile.min(LEAST_LEARNED_MEMORY.as_bytes());
    tasks.retain(|task| task.may_be_stopped && task.bytes >= least && !spared.contains(&Some(task.seniority)));
    if tasks.iter().map(|task| task.bytes).sum::<u64>() < worthwhile {
        return Vec::new();
    }
    let is_needed = |task: &&Contender| {
        let is_short = free < 2 * reserve;
        free += task.bytes;
        is_short
    };
    tasks.iter().rev().take_while(is_needed).map(|task| task.runner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Each task is its attempt and its MiB, on a host with 1,000 of which 40 are free. Runners count from 0.
    fn stopped(tasks: &[(u64, u64)], edit: impl FnOnce(&mut [Contender])) -> Vec<u64> {
        let contender = |(runner, &(attempt, size)): (u64, &(u64, u64))| Contender {
            runner: RunnerId(runner),
            seniority: (false, Reverse(0), AttemptId(attempt)),
            bytes: size * MIB,
            may_be_stopped: true,
            is_ending: false,
        };
        let mut tasks: Vec<_> = (0..).zip(tasks).map(contender).collect();
        edit(&mut tasks);
        choose(tasks, 1_000 * MIB, 40 * MIB).into_iter().map(|runner| runner.0).collect()
    }

    #[test]
    fn the_youngest_go_and_no_more_than_must() {
        let tasks = [(1, 500), (2, 400), (3, 30), (4, 30), (5, 1)];
        assert_eq!(stopped(&tasks, |_| {}), [3, 2]);
        assert_eq!(stopped(&tasks, |tasks| tasks[3].may_be_stopped = false), [2, 1]);
        assert_eq!(stopped(&tasks, |tasks| tasks[3].is_ending = true), [0; 0]);
        assert_eq!(stopped(&tasks[..2], |tasks| tasks[1].seniority.1 = Reverse(9)), [0]);
    }

    #[test]
    fn the_oldest_that_uses_memory_goes_on_with_its_whole_gang() {
        assert_eq!(stopped(&[(1, 960)], |_| {}), [0; 0]);
        assert_eq!(stopped(&[(1, 2), (2, 958)], |_| {}), [0; 0]);
        assert_eq!(stopped(&[(1, 470), (1, 470), (3, 20)], |_| {}), [2]);
    }
}
