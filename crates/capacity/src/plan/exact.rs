//! Branch and bound: the item with the fewest choices first, on each host in use and on one new host of each kind.

use super::construct::Scale;
use super::solve::Objective;
use crate::packing::Packing;
use crate::problem::{Problem, number};
use rustc_hash::FxHashMap;

pub(super) struct Exact<'a> {
    packing: Packing<'a>,
    objective: Objective,
    /// The items with no host, largest first.
    waiting: Vec<usize>,
    used: Vec<usize>,
    /// Interchangeable hosts that are not in use.
    unused: Vec<Vec<usize>>,
    /// Equal for interchangeable items.
    twin: Vec<usize>,
    /// Twin numbers and hosts that an earlier branch has covered.
    covered: Vec<(usize, usize)>,
    best_cost: i64,
    /// The best packing that beat the cost given at the start.
    pub best: Option<Vec<Option<usize>>>,
    nodes_left: usize,
    lower_bound: i64,
    time_is_up: &'a dyn Fn() -> bool,
}

impl<'a> Exact<'a> {
    pub fn new(
        problem: &'a Problem,
        objective: Objective,
        cost: Option<i64>,
        time_is_up: &'a dyn Fn() -> bool,
    ) -> Self {
        let home = |item: usize| problem.home[item].filter(|_| objective.move_penalty > 0);
        let homes: Vec<usize> = (0..problem.items()).filter_map(home).collect();
        let (mut kinds, mut unused) = (FxHashMap::default(), Vec::<Vec<usize>>::new());
        for host in (0..problem.hosts()).rev() {
            let kind = number(&mut kinds, (problem.class[host], homes.contains(&host).then_some(host)));
            unused.resize(kinds.len(), Vec::new());
            unused[kind].push(host);
        }
        let scale = Scale::new(problem);
        unused.sort_by(|a, b| scale.hosts[b[0]].total_cmp(&scale.hosts[a[0]]));
        let mut waiting: Vec<usize> = (0..problem.items()).collect();
        waiting.sort_by(|a, b| scale.items[*b].total_cmp(&scale.items[*a]));
        let mut twins = FxHashMap::default();
        let twin = (0..problem.items())
            .map(|item| number(&mut twins, (problem.size(item), problem.rule_of[item], home(item))));
        Self {
            packing: Packing::new(problem),
            objective,
            waiting,
            used: Vec::new(),
            unused,
            twin: twin.collect(),
            covered: Vec::new(),
            best_cost: cost.unwrap_or(i64::MAX),
            best: None,
            nodes_left: 0,
            lower_bound: 0,
            time_is_up,
        }
    }

    /// Returns whether it has proved that nothing beats the best known.
    pub fn run(&mut self, nodes: usize, lower_bound: i64) -> bool {
        (self.nodes_left, self.lower_bound) = (nodes, lower_bound);
        self.branch();
        self.nodes_left > 0 && !self.packing.doubted.get()
    }

    fn branch(&mut self) {
        self.nodes_left = self.nodes_left.saturating_sub(1);
        if self.nodes_left.is_multiple_of(64) && (self.time_is_up)() {
            self.nodes_left = 0;
        }
        if self.nodes_left == 0 || self.best_cost <= self.lower_bound {
            return;
        }
        let Some((at, cost)) = self.survey().filter(|(_, cost)| *cost < self.best_cost) else { return };
        if self.waiting.is_empty() {
            (self.best_cost, self.best) = (cost, Some(self.packing.host_of.clone()));
            return;
        }
        let item = self.waiting.remove(at);
        let covered = self.covered.len();
        let mut hosts: Vec<usize> = self.used.iter().copied().filter(|host| self.may_go(item, *host)).collect();
        hosts.sort_by_key(|host| self.packing.is_move(item, *host));
        for host in hosts {
            self.try_on(item, host);
            self.covered.push((self.twin[item], host));
        }
        for kind in 0..self.unused.len() {
            let affordable = self.objective.of(self.used.len() + 1, self.packing.moves) < self.best_cost;
            if affordable && let Some(host) = self.unused[kind].pop_if(|host| self.packing.fits(item, *host)) {
                self.used.push(host);
                self.try_on(item, host);
                self.used.pop();
                self.unused[kind].push(host);
            }
        }
        self.covered.truncate(covered);
        self.waiting.insert(at, item);
    }

    fn try_on(&mut self, item: usize, host: usize) {
        self.packing.add(item, host);
        self.branch();
        self.packing.remove(item);
    }

    fn may_go(&self, item: usize, host: usize) -> bool {
        self.packing.fits(item, host) && !self.covered.contains(&(self.twin[item], host))
    }

    /// The position of the item to branch on, and a cost below which no completion can be. `None` at a dead end.
    fn survey(&self) -> Option<(usize, i64)> {
        let (packing, problem) = (&self.packing, self.packing.problem);
        let width = problem.width();
        // By host in use, the sum of the items that could join it; then of all items, and of those that can join none.
        let mut sums = vec![0; (self.used.len() + 2) * width];
        let mut add = |row: usize, item: usize| {
            sums[row * width..].iter_mut().zip(problem.size(item)).for_each(|(sum, size)| *sum += size);
        };
        let (mut fewest, mut moves, mut stranded) = ((usize::MAX, 0), packing.moves, 0);
        for (at, &item) in self.waiting.iter().enumerate() {
            let mut choices = 0;
            for (row, _) in self.used.iter().enumerate().filter(|(_, host)| self.may_go(item, **host)) {
                add(row, item);
                choices += 1;
            }
            add(self.used.len(), item);
            if choices == 0 {
                add(self.used.len() + 1, item);
                stranded = 1;
            }
            fewest = fewest.min((choices, at));
            moves += usize::from(
                self.objective.move_penalty > 0 && problem.home[item].is_some_and(|home| !packing.fits(item, home)),
            );
        }
        let further = |at: usize| {
            let sum = |row: usize| sums[row * width + at];
            let usable: i64 =
                self.used.iter().enumerate().map(|(row, host)| packing.free(*host)[at].min(sum(row))).sum();
            let rest = (sum(self.used.len()) - usable).max(sum(self.used.len() + 1));
            (rest as usize).div_ceil(problem.largest[at].max(1) as usize)
        };
        let hosts = self.used.len() + (0..width).map(further).fold(stranded, usize::max);
        (hosts <= problem.hosts()).then(|| (fewest.1, self.cheapest_completion(hosts, moves)))
    }

    /// Each further host saves at most the moves of the waiting items that are on it now.
    fn cheapest_completion(&self, hosts: usize, moves: usize) -> i64 {
        let packing = &self.packing;
        let idle_home = |item: &usize| {
            let home = packing.problem.home[*item].filter(|_| self.objective.move_penalty > 0)?;
            (packing.on[home].is_empty() && packing.fits(*item, home)).then_some(home)
        };
        let mut homes: Vec<usize> = self.waiting.iter().filter_map(idle_home).collect();
        homes.sort_unstable();
        let mut residents: Vec<usize> = homes.chunk_by(|a, b| a == b).map(<[usize]>::len).collect();
        residents.sort_unstable_by(|a, b| b.cmp(a));
        let keep_or_move = |count: &usize| self.objective.of(1, 0).min(self.objective.of(0, *count));
        residents
            .iter()
            .skip(hosts - self.used.len())
            .map(keep_or_move)
            .fold(self.objective.of(hosts, moves), i64::saturating_add)
    }
}
