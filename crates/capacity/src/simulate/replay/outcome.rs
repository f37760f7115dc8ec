//! Each request's history, and its sum over a run.

use super::Replay;
use crate::simulate::metrics::{Outcome, Rejected, Shares, Tally, Timeline, percentile, seconds};
use crate::{Destination, Item};
use rustc_hash::{FxHashMap, FxHashSet};
use scalebox_placement::Policy;
use std::collections::BTreeMap;
use std::time::Instant;

const EXPLAINED_REJECTIONS: usize = 5;

#[derive(Default)]
pub(super) struct Record {
    /// Where it runs or last ran; before that, where the file says it is.
    destination: Option<Destination>,
    runs: u32,
    running: bool,
    /// It has not started, or its last run was cut short.
    unserved: bool,
    /// When it arrived, or last started or stopped.
    pub since_ms: u64,
    waited_ms: u64,
    ran_ms: u64,
    lost_ms: u64,
    preemptions: usize,
    moves: usize,
    pub backfilled: usize,
}

impl Record {
    pub fn new(item: &Item) -> Self {
        Self {
            destination: item.host.map(|host| Destination { host, devices: Vec::new() }),
            unserved: true,
            ..Self::default()
        }
    }

    pub fn is_in_run(&self, run: u32) -> bool {
        self.running && self.runs == run
    }

    pub fn is_running(&self) -> bool {
        self.running
    }

    /// Returns the number of the run.
    pub fn start(&mut self, destination: Destination, now: u64) -> u32 {
        self.moves += usize::from(self.destination.as_ref().is_some_and(|last| last.host != destination.host));
        self.waited_ms += now - self.since_ms;
        (self.destination, self.running, self.unserved, self.since_ms) = (Some(destination), true, false, now);
        self.runs += 1;
        self.runs
    }

    pub fn stop(&mut self, now: u64) -> &Destination {
        self.ran_ms += now - self.since_ms;
        (self.running, self.since_ms) = (false, now);
        self.destination.as_ref().expect("a running request has a destination")
    }

    pub fn lose_run(&mut self, now: u64, preempted: bool) {
        self.lost_ms += now - self.since_ms;
        self.preemptions += usize::from(preempted);
        self.unserved = true;
    }
}

/// The most hosts in use at one time, in all and by each priority.
#[derive(Default)]
pub(super) struct HostsUsed {
    peak: usize,
    requests: FxHashMap<(i64, usize), isize>,
    /// By priority: now, and at most.
    hosts: FxHashMap<i64, (usize, usize)>,
}

impl HostsUsed {
    pub fn change(&mut self, priority: i64, host: usize, change: isize, all_in_use: usize) {
        self.peak = self.peak.max(all_in_use);
        let (requests, (now, peak)) =
            (self.requests.entry((priority, host)).or_default(), self.hosts.entry(priority).or_default());
        *now += usize::from(*requests == 0);
        *requests += change;
        *now -= usize::from(*requests == 0);
        *peak = (*now).max(*peak);
    }
}

impl Replay<'_> {
    pub fn outcome(mut self, policy: Policy) -> Outcome {
        let start = self.items.iter().map(|item| item.arrive_ms.unwrap_or(0)).min().unwrap_or(0);
        let ends = self.items.iter().map(|item| item.arrive_ms.unwrap_or(0) + item.run_ms.unwrap_or(0));
        let end = if self.scenario.timed { ends.max().unwrap_or(0) } else { self.items.len() as u64 };
        self.timeline = (self.scenario.timed || self.scenario.with_timeline).then(|| Timeline::new(start, end));
        let started = Instant::now();
        self.play(true, |_| false);
        let elapsed = started.elapsed().as_secs_f64().max(1e-6);

        let span_ms = Some(self.now.saturating_sub(start)).filter(|span| self.scenario.timed && *span > 0);
        let mut by_priority = BTreeMap::<i64, Vec<usize>>::new();
        for (at, item) in self.items.iter().enumerate() {
            by_priority.entry(item.request.priority).or_default().push(at);
        }
        let tally_of = |(priority, items): (i64, Vec<usize>)| {
            (priority, self.tally(&items, self.hosts_used.hosts.get(&priority).map_or(0, |hosts| hosts.1), span_ms))
        };
        let mean_stranded = span_ms.and(self.timeline.as_ref()).and_then(Timeline::mean_stranded);
        Outcome {
            policy,
            all: self.tally(&(0..self.items.len()).collect::<Vec<_>>(), self.hosts_used.peak, span_ms),
            stranded: self.named(mean_stranded.unwrap_or_else(|| self.ledger.stranded())),
            peak_allocation: self.named(self.ledger.shares(self.peak_allocated.iter().map(|peak| *peak as f64))),
            holders_delayed: self.holds.delayed,
            decisions: self.decisions,
            decisions_per_second: (self.decisions as f64 / elapsed) as u64,
            priorities: by_priority.into_iter().map(tally_of).collect(),
            rejected: self.rejected(),
            compact: None,
            timeline: self.timeline.map(|timeline| timeline.points).unwrap_or_default(),
            failures: self.failures,
            destinations: self
                .records
                .into_iter()
                .map(|record| record.destination.filter(|_| !record.unserved))
                .collect(),
        }
    }

    fn named(&self, shares: Vec<f64>) -> Shares {
        self.scenario
            .problem
            .resources
            .iter()
            .cloned()
            .zip(shares.iter().map(|share| (share * 1e6).round() / 1e6))
            .collect()
    }

    fn tally(&self, items: &[usize], hosts_used: usize, span_ms: Option<u64>) -> Tally {
        // A gang counts once, but for what it allocates.
        let records = || items.iter().filter(|item| self.items[**item].rank == 0).map(|item| &self.records[*item]);
        let presence = |record: &Record| match span_ms {
            Some(span) => {
                (record.ran_ms + if record.running { self.now - record.since_ms } else { 0 }) as f64 / span as f64
            }
            None => f64::from(record.running),
        };
        let problem = &self.scenario.problem;
        let allocated =
            |at: usize| items.iter().map(|item| problem.size(*item)[at] as f64 * presence(&self.records[*item])).sum();
        let mut waits: Vec<u64> = records().filter(|record| record.runs > 0).map(|record| record.waited_ms).collect();
        waits.sort_unstable();
        let rejections = records().filter(|record| record.unserved).count();
        Tally {
            requests: records().count(),
            placed: records().count() - rejections,
            rejections,
            hosts_used,
            allocation: self.named(self.ledger.shares((0..problem.width()).map(allocated))),
            wait_mean_s: seconds(
                waits.iter().map(|wait| u128::from(*wait)).sum::<u128>().div_ceil(waits.len().max(1) as u128) as u64,
            ),
            wait_max_s: waits.last().copied().map_or(0.0, seconds),
            backfilled: records().map(|record| record.backfilled).sum(),
            wait_median_s: percentile(&waits, 50).map_or(0.0, seconds),
            wait_p99_s: percentile(&waits, 99).map_or(0.0, seconds),
            preemptions: records().map(|record| record.preemptions).sum(),
            moves: records().map(|record| record.moves).sum(),
            work_lost_s: seconds(records().map(|record| record.lost_ms).sum()),
        }
    }

    fn rejected(&self) -> Vec<Rejected> {
        let mut seen = FxHashSet::default();
        let kinds =
            self.scenario.workload.rows().filter(|item| self.records[*item].unserved && seen.insert(self.kind(*item)));
        let explain = |item: usize| {
            let reason =
                self.why_gang_waits(item).or_else(|| Some(self.cell.explain(self.shape(item))?.to_string()))?;
            Some(Rejected { name: self.items[item].name.clone(), reason })
        };
        kinds.take(EXPLAINED_REJECTIONS).filter_map(explain).collect()
    }
}
