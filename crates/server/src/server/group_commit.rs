//! When a batch is committed.
//!
//! Slots that need a commit before each task fall into taking turns: while one waits for its sync, the other's result
//! arrives and must wait for the next. So a batch waits for the slots that the last commit has set going, but for no
//! longer than that commit took. Within that time, one sync for all is quicker than two.

use std::time::{Duration, Instant};

/// How long a batch that nobody waits for may grow before it is committed. No batch is held for longer.
const LINGER: Duration = Duration::from_millis(8);
/// The loop's timeouts are whole milliseconds, so a quicker commit is not worth waiting for.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// Where tasks take longer than a sync, only one commit in this many waits in vain.
const MOST_COMMITS_SKIPPED: u32 = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    /// Nobody waits for the batch.
    None,
    /// Someone waits, and a slot that the last commit has set going may soon wait too.
    Gathering,
    Now,
}

#[derive(Default)]
pub(super) struct GroupCommit {
    /// Until then the present batch may wait for slots.
    gathers_until: Option<Instant>,
    has_waited: bool,
    /// How many commits do not wait after one that has waited in vain, and how many of those are left.
    back_off: u32,
    skips_left: u32,
}

impl GroupCommit {
    /// When the batch that began at `began` is due. Ask again whenever it has grown.
    pub fn due(&mut self, now: Instant, began: Instant, urgency: Urgency) -> Instant {
        match (urgency, self.gathers_until) {
            (Urgency::None, _) => began + LINGER,
            (Urgency::Gathering, Some(until)) if now < until => {
                self.has_waited = true;
                until
            }
            _ => now,
        }
    }

    /// Call it after each commit, with the batch's last urgency.
    pub fn note_commit(&mut self, started: Instant, ended: Instant, urgency: Urgency) {
        if !std::mem::take(&mut self.has_waited) {
            self.skips_left = self.skips_left.saturating_sub(1);
        } else if urgency == Urgency::Gathering {
            self.back_off = (self.back_off * 2).clamp(1, MOST_COMMITS_SKIPPED);
            self.skips_left = self.back_off;
        } else {
            self.back_off /= 2;
        }
        let took = ended - started;
        let is_worthwhile = self.skips_left == 0 && took >= SHORTEST_WAIT;
        self.gathers_until = is_worthwhile.then(|| ended + took.min(LINGER));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Slots that each need a commit before their next task. Gives the milliseconds that 1,000 tasks take.
    fn milliseconds(slots: u32, task_us: u64, sync_us: u64) -> u128 {
        let (task, sync, origin) = (Duration::from_micros(task_us), Duration::from_micros(sync_us), Instant::now());
        let (mut group, mut now, mut done) = (GroupCommit::default(), origin, 0);
        // When each slot's task ends, and whether the last commit has started it.
        let mut tasks = Vec::from_iter((0..slots).map(|slot| (origin + sync / 2 * slot, false)));
        while done < 1_000 {
            now = now.max(tasks.iter().map(|(end, _)| *end).min().unwrap());
            let is_expected = tasks.iter().any(|(end, is_new)| *is_new && *end > now);
            let urgency = if is_expected { Urgency::Gathering } else { Urgency::Now };
            let due = group.due(now, now, urgency);
            if due > now {
                now = tasks.iter().map(|(end, _)| *end).filter(|end| *end > now).fold(due, Instant::min);
                continue;
            }
            group.note_commit(now, now + sync, urgency);
            for (end, is_new) in &mut tasks {
                *is_new = *end <= now;
                if *is_new {
                    (*end, done) = (now + sync + task, done + 1);
                }
            }
            now += sync;
        }
        (now - origin).as_millis()
    }

    #[test]
    fn two_slots_of_short_tasks_share_each_sync() {
        // By turns they would take 5,000.
        assert!(milliseconds(2, 1_000, 5_000) < 3_020);
    }

    #[test]
    fn one_slot_never_waits() {
        assert_eq!(milliseconds(1, 1_000, 5_000), 5_999);
    }

    #[test]
    fn tasks_that_outlast_a_sync_lose_little_to_waits_in_vain() {
        for task_us in [5_500, 7_000, 12_000] {
            let least = u128::from(task_us + 5_000) / 2;
            assert!(milliseconds(2, task_us, 5_000) < least + least / 20, "{task_us} µs");
        }
    }

    #[test]
    fn a_batch_waits_no_longer_than_the_last_commit_took_or_than_it_may_linger() {
        for (took_us, wait_us) in [(200, 0), (5_000, 5_000), (300_000, 8_000)] {
            let (mut group, started) = (GroupCommit::default(), Instant::now());
            let now = started + Duration::from_micros(took_us);
            group.note_commit(started, now, Urgency::Now);
            assert_eq!(group.due(now, now, Urgency::Gathering) - now, Duration::from_micros(wait_us));
            assert_eq!(group.due(now, now, Urgency::Now), now);
        }
    }
}
