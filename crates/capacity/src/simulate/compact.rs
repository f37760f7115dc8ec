//! Cell compaction: how few of the hosts would do.

use super::Scenario;
use super::replay::Replay;
use scalebox_placement::Policy;
use serde::Serialize;

const SEEDS: usize = 11;

/// Both are empty if even all the hosts do not hold the workload.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Compaction {
    /// The 90th percentile of `by_seed`.
    pub hosts: Option<usize>,
    /// Rising.
    pub by_seed: Vec<usize>,
}

pub(super) fn fewest_hosts(scenario: &Scenario, policy: Policy, seed: u64) -> Compaction {
    let holds = |hosts: &[usize]| Replay::new(scenario, policy, hosts.to_vec()).holds_all();
    let mut hosts: Vec<usize> = (0..scenario.workload.hosts.len()).collect();
    if !holds(&hosts) {
        return Compaction::default();
    }
    let counts = hosts.clone();
    let mut rng = fastrand::Rng::with_seed(seed);
    let fewest = |_| {
        rng.shuffle(&mut hosts);
        counts.partition_point(|count| !holds(&hosts[..*count]))
    };
    let mut by_seed: Vec<usize> = (0..SEEDS).map(fewest).collect();
    by_seed.sort_unstable();
    Compaction { hosts: super::metrics::percentile(&by_seed, 90), by_seed }
}
