//! Runs the bounds, the local search and the exact search until they meet or time is up.

use super::bound;
use super::exact::Exact;
use super::search::Search;
use super::subsets::{Subsets, Verdict};
use crate::packing::Packing;
use crate::problem::{ONE, Problem};
use crate::{Destination, Workload, cell_of};
use scalebox_model::{Amount, HostId};
use scalebox_placement::{ClaimId, Placement, Policy};

/// The exact search is not tried on more items than this.
const EXACT_ITEMS: usize = 150;
/// Up to this many items it gets as much time as the local search, and above that a small share.
const SMALL_ITEMS: usize = 45;
/// The turns of the two searches double in length up to this.
const MOST_STEPS: usize = 1 << 30;

#[derive(Clone, Debug)]
pub struct Plan {
    /// By item; all `None` after a failure.
    pub destinations: Vec<Option<Destination>>,
    pub hosts_used: usize,
    pub moves: usize,
    /// Hosts used, plus the penalty for each move.
    pub cost: Amount,
    /// No plan costs less.
    pub lower_bound: Amount,
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub proved: bool,
    pub requirement: String,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verdict =
            if self.proved { "proved impossible" } else { "none found in time (a longer --time-limit may help)" };
        write!(f, "no plan, {verdict}: {}", self.requirement)
    }
}

impl Plan {
    pub fn is_optimal(&self) -> bool {
        self.failure.is_none() && self.cost == self.lower_bound
    }
}

/// Costs are in ten-thousandths of a host.
#[derive(Clone, Copy)]
pub(super) struct Objective {
    pub move_penalty: i64,
}

impl Objective {
    pub fn of(self, hosts: usize, moves: usize) -> i64 {
        (hosts as i64 * ONE).saturating_add(self.move_penalty.saturating_mul(moves as i64))
    }

    pub fn cost(self, packing: &Packing) -> i64 {
        self.of(packing.hosts_used, packing.moves)
    }
}

/// Minimises hosts used plus `move_penalty` for each move. It stops soon after `time_is_up` first says so.
pub fn solve(workload: &Workload, move_penalty: Amount, seed: u64, time_is_up: &dyn Fn() -> bool) -> Plan {
    let problem = Problem::new(workload);
    let objective = Objective { move_penalty: move_penalty.0 as i64 };
    let mut lower_bound = bound::least_cost(&problem, objective);
    let failed = |proved, requirement, lower_bound: i64| Plan {
        destinations: vec![None; problem.items()],
        hosts_used: 0,
        moves: 0,
        cost: Amount(0),
        lower_bound: Amount(lower_bound as u64),
        failure: Some(Failure { proved, requirement }),
    };
    if let Some(requirement) = bound::plain_impossibility(&problem, workload) {
        return failed(true, requirement, lower_bound);
    }

    let mut search = Search::new(&problem, objective, seed, time_is_up);
    let mut subsets = Subsets::new(&problem, objective.move_penalty > 0, time_is_up);
    let mut steps = 200;
    while search.cost().is_none_or(|cost| cost > lower_bound) && !time_is_up() {
        search.improve(steps, lower_bound);
        if problem.items() <= EXACT_ITEMS && search.cost() != Some(lower_bound) {
            let nodes = if problem.items() <= SMALL_ITEMS { steps } else { steps / 100 };
            let complete = match &mut subsets {
                Some(subsets) => shrink_exactly(&mut search, subsets, nodes.saturating_mul(8)),
                None => {
                    let mut exact = Exact::new(&problem, objective, search.cost(), time_is_up);
                    let complete = exact.run(nodes, lower_bound);
                    exact.best.into_iter().for_each(|host_of| search.adopt(&host_of));
                    complete
                }
            };
            match search.cost() {
                Some(cost) if complete => lower_bound = cost,
                None if complete => return failed(true, left_over(&search.packing, workload), lower_bound),
                _ => {}
            }
        }
        steps = (2 * steps).min(MOST_STEPS);
    }
    let Some(cost) = search.cost() else { return failed(false, left_over(&search.packing, workload), lower_bound) };
    search.send_home();
    Plan {
        destinations: destinations(&search.packing),
        hosts_used: search.packing.hosts_used,
        moves: search.packing.moves,
        cost: Amount(search.cost().unwrap_or(cost) as u64),
        lower_bound: Amount(lower_bound as u64),
        failure: None,
    }
}

/// Takes away one host at a time. Returns whether it has proved that one fewer will not do.
fn shrink_exactly(search: &mut Search, subsets: &mut Subsets, nodes: usize) -> bool {
    loop {
        let (problem, used) = (search.packing.problem, search.packing.hosts_used);
        match subsets.pack_into(search.cost().map_or(problem.hosts(), |_| used - 1), nodes) {
            Verdict::Packed(host_of) => search.adopt(&host_of),
            Verdict::Impossible => return true,
            Verdict::Unknown => return false,
        }
    }
}

fn destinations(packing: &Packing) -> Vec<Option<Destination>> {
    let mut destinations: Vec<_> =
        packing.host_of.iter().map(|host| host.map(|host| Destination { host, devices: Vec::new() })).collect();
    for host in 0..packing.problem.hosts() {
        for (item, devices) in packing.devices(host) {
            destinations[item] = Some(Destination { host, devices });
        }
    }
    destinations
}

/// Says what stops a request that a partial packing leaves out.
fn left_over(packing: &Packing, workload: &Workload) -> String {
    let mut cell = cell_of(&workload.hosts, Policy::BestFit);
    let destinations = destinations(packing);
    for ((id, item), destination) in (0..).zip(&workload.items).zip(&destinations) {
        if let Some(Destination { host, devices }) = destination.clone() {
            let shape = cell.shape(&item.request);
            cell.restore(ClaimId(id), &shape, Placement { host: HostId(host as u64), devices });
        }
    }
    let unplaced = || {
        workload.items.iter().zip(&destinations).filter(|(_, destination)| destination.is_none()).map(|(item, _)| item)
    };
    let reason = unplaced().find_map(|item| {
        let shape = cell.shape(&item.request);
        Some(format!("; for {}, {}", item.name, cell.explain(&shape)?))
    });
    let (placed, all) = (destinations.len() - unplaced().count(), destinations.len());
    format!(
        "the requests do not all fit together, and the last try placed {placed} of {all}{}",
        reason.unwrap_or_default()
    )
}
