//! What a simulation reports, and the measurements over time behind it.

use super::compact::Compaction;
use super::ledger::Ledger;
use crate::Destination;
use scalebox_placement::Policy;
use serde::Serialize;
use std::collections::BTreeMap;

/// When a timeline has this many points, every other one is dropped.
const MOST_POINTS: usize = 200;

/// Shares of all hosts' capacity, by resource.
pub type Shares = BTreeMap<String, f64>;

#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub policy: Policy,
    #[serde(flatten)]
    pub all: Tally,
    /// With times, the mean over the run; without, at the end.
    pub stranded: Shares,
    pub peak_allocation: Shares,
    /// Requests that started later than the time limits in their way had promised when room was held for them.
    pub holders_delayed: usize,
    pub decisions: u64,
    pub decisions_per_second: u64,
    pub priorities: BTreeMap<i64, Tally>,
    pub failures: Vec<FailureOutcome>,
    /// Why the first few kinds of rejected request did not fit.
    pub rejected: Vec<Rejected>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compact: Option<Compaction>,
    /// Where each request ran last, unless it was left waiting.
    #[serde(skip)]
    pub destinations: Vec<Option<Destination>>,
    #[serde(skip)]
    pub timeline: Vec<Point>,
}

/// The figures for all requests, or for those of one priority.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Tally {
    pub requests: usize,
    pub placed: usize,
    /// Requests that were still without a host at the end.
    pub rejections: usize,
    /// The most at one time.
    pub hosts_used: usize,
    /// With times, the mean over the run; without, at the end.
    pub allocation: Shares,
    pub wait_mean_s: f64,
    pub wait_median_s: f64,
    pub wait_p99_s: f64,
    pub wait_max_s: f64,
    /// Starts in room that was held for another request.
    pub backfilled: usize,
    pub preemptions: usize,
    /// Starts on another host than the one before.
    pub moves: usize,
    /// Running time thrown away by preemptions and failures.
    pub work_lost_s: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct FailureOutcome {
    pub target: String,
    pub at_s: f64,
    pub hosts_lost: usize,
    pub requests_displaced: usize,
    pub groups: BTreeMap<String, Survival>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Survival {
    /// Running just before the failure.
    pub replicas: usize,
    /// Of those, the ones on other hosts.
    pub survived: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rejected {
    pub name: String,
    pub reason: String,
}

#[derive(Clone, Debug)]
pub struct Point {
    /// Milliseconds or, with no times, requests tried.
    pub at: u64,
    pub allocation: Vec<f64>,
    pub stranded: Vec<f64>,
}

/// Evenly spaced samples of a run whose length is not known in advance.
pub(super) struct Timeline {
    pub points: Vec<Point>,
    start: u64,
    step: u64,
}

impl Timeline {
    pub fn new(start: u64, expected_end: u64) -> Self {
        Self { points: Vec::new(), start, step: (expected_end.saturating_sub(start) / (MOST_POINTS as u64 / 2)).max(1) }
    }

    /// Records that the cluster is as the ledger says until just before `end`.
    pub fn sample_until(&mut self, end: u64, ledger: &Ledger) {
        let mut measured = None;
        loop {
            let at = self.start + self.step * self.points.len() as u64;
            if at >= end {
                return;
            }
            let (allocation, stranded) =
                measured.get_or_insert_with(|| (ledger.allocation(), ledger.stranded())).clone();
            self.points.push(Point { at, allocation, stranded });
            if self.points.len() == MOST_POINTS {
                self.points = self.points.drain(..).step_by(2).collect();
                self.step *= 2;
            }
        }
    }

    pub fn mean_stranded(&self) -> Option<Vec<f64>> {
        let mean =
            |at: usize| self.points.iter().map(|point| point.stranded[at]).sum::<f64>() / self.points.len() as f64;
        Some((0..self.points.first()?.stranded.len()).map(mean).collect())
    }
}

/// The nearest-rank percentile of sorted values.
pub(super) fn percentile<T: Copy>(sorted: &[T], percent: usize) -> Option<T> {
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

pub(super) fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1e3
}
