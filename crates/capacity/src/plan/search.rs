//! Local search: change the set of hosts in use, repair the packing, and keep the result unless it is worse.

use super::construct::{self, Scale};
use super::pool::Pool;
use super::solve::Objective;
use crate::packing::Packing;
use crate::problem::{ONE, Problem};
use fastrand::Rng;

/// Steps for the first repair. Each failure allows the next a little more.
const FIRST_PATIENCE: usize = 100;
/// Hosts drawn when one is to be closed or opened; the best of them is taken.
const DRAWS: usize = 8;
/// With more items than this, there may be no time to reach a tight packing from the present one.
const FRESH_START_ITEMS: usize = 1_000;

pub(super) struct Search<'a> {
    /// Between calls, the best so far. It lacks items only while no plan is known.
    pub packing: Packing<'a>,
    objective: Objective,
    scale: Scale,
    pool: Pool,
    unplaced: usize,
    patience: usize,
    /// By host, the items whose present host it is.
    residents: Vec<Vec<usize>>,
    rng: Rng,
    time_is_up: &'a dyn Fn() -> bool,
}

impl<'a> Search<'a> {
    pub fn new(problem: &'a Problem, objective: Objective, seed: u64, time_is_up: &'a dyn Fn() -> bool) -> Self {
        let (scale, mut rng) = (Scale::new(problem), Rng::with_seed(seed));
        let (mut packing, mut residents) = (Packing::new(problem), vec![Vec::new(); problem.hosts()]);
        for (item, home) in problem.home.iter().enumerate().filter_map(|(item, home)| Some((item, (*home)?))) {
            residents[home].push(item);
            if packing.fits(item, home) {
                packing.add(item, home);
            }
        }
        let unplaced = |packing: &Packing| packing.host_of.iter().filter(|host| host.is_none()).count();
        let any_stay = packing.hosts_used > 0;
        construct::fill(&mut packing, &scale, &mut rng, time_is_up);
        if any_stay && problem.items() > FRESH_START_ITEMS && !time_is_up() {
            let mut afresh = Packing::new(problem);
            construct::fill(&mut afresh, &scale, &mut rng, time_is_up);
            // Emptying hosts one by one moves far less, so a fresh start must be much better to be worth it.
            let cost =
                |packing: &Packing, percent: i128| (unplaced(packing), i128::from(objective.cost(packing)) * percent);
            if cost(&afresh, 105) < cost(&packing, 100) {
                packing = afresh;
            }
        }
        let pool = Pool::new(&scale, (objective.move_penalty as f64 / ONE as f64 * 10.0).min(3.0));
        let unplaced = unplaced(&packing);
        Self { packing, objective, scale, pool, unplaced, patience: FIRST_PATIENCE, residents, rng, time_is_up }
    }

    pub fn cost(&self) -> Option<i64> {
        (self.unplaced == 0).then(|| self.objective.cost(&self.packing))
    }

    pub fn adopt(&mut self, host_of: &[Option<usize>]) {
        self.packing.restore(host_of);
        self.unplaced = 0;
    }

    /// Works for about `steps`, or until the cost is `lower_bound`.
    pub fn improve(&mut self, steps: usize, lower_bound: i64) {
        let until = self.pool.steps.saturating_add(steps);
        while self.pool.steps < until && self.cost() != Some(lower_bound) && !(self.time_is_up)() {
            self.pool.steps += 1;
            match self.cost() {
                Some(cost) => self.attempt(cost),
                None => self.place_the_rest(steps),
            }
        }
    }

    fn place_the_rest(&mut self, steps: usize) {
        let problem = self.packing.problem;
        self.pool.items = (0..problem.items()).filter(|item| self.packing.host_of[*item].is_none()).collect();
        self.repair(&(0..problem.hosts()).collect::<Vec<_>>(), steps);
        self.unplaced = self.pool.items.len();
    }

    fn repair(&mut self, hosts: &[usize], steps: usize) -> bool {
        self.pool.drain(&mut self.packing, &self.scale, hosts, steps, &mut self.rng, self.time_is_up)
    }

    fn attempt(&mut self, cost: i64) {
        let (before, moves) = (self.packing.host_of.clone(), self.packing.moves);
        self.pool.items.clear();
        let (hosts, patience) = self.disturb();
        let tried = self.could_hold_all(&hosts);
        let repaired = tried && self.repair(&hosts, patience + self.pool.items.len());
        if repaired && self.objective.move_penalty > 0 {
            self.send_home();
        }
        if !repaired || (self.objective.cost(&self.packing), self.packing.moves) > (cost, moves) {
            self.packing.restore(&before);
        }
        if tried && !repaired && patience == self.patience {
            self.patience += self.patience / 2;
        }
        if self.objective.move_penalty > 0 {
            self.pool.forget_weights(&self.scale);
        }
    }

    /// Moves some items to the pool. Returns the hosts that may take them, and how many steps that is worth.
    fn disturb(&mut self) -> (Vec<usize>, usize) {
        let problem = self.packing.problem;
        let (mut used, unused): (Vec<usize>, Vec<usize>) =
            (0..problem.hosts()).partition(|host| !self.packing.on[*host].is_empty());
        let counts_moves = self.objective.move_penalty > 0 && self.residents.iter().any(|items| !items.is_empty());
        if counts_moves && self.packing.moves > 0 && self.rng.bool() {
            let host = self.bring_home();
            if !used.contains(&host) {
                if self.rng.bool() {
                    self.close_one(&mut used);
                }
                used.push(host);
            }
            return (used, FIRST_PATIENCE);
        }
        self.close_one(&mut used);
        let hosts_differ = problem.class.iter().any(|class| *class > 0);
        if hosts_differ && !unused.is_empty() && self.rng.bool() {
            if self.rng.bool() {
                self.close_one(&mut used);
            }
            let draws = (0..self.rng.usize(1..=DRAWS)).map(|_| unused[self.rng.usize(0..unused.len())]);
            used.extend(draws.max_by(|a, b| self.scale.hosts[*a].total_cmp(&self.scale.hosts[*b])));
            return (used, FIRST_PATIENCE);
        }
        // Where the choice of host matters, many short tries beat one long one.
        let short = (hosts_differ || counts_moves) && self.rng.usize(0..self.patience) > FIRST_PATIENCE;
        (used, if short { FIRST_PATIENCE } else { self.patience })
    }

    fn close_one(&mut self, used: &mut Vec<usize>) {
        let burden = |at: &usize| {
            let (host, packing) = (used[*at], &self.packing);
            let staying = packing.on[host].iter().filter(|item| packing.problem.home[**item] == Some(host)).count();
            let load = self.scale.hosts[host] - self.scale.of(packing.free(host));
            (self.objective.of(0, staying) as f64 / ONE as f64 + load + self.scale.hosts[host]).to_bits()
        };
        let draws: Vec<usize> = (0..DRAWS.min(used.len())).map(|_| self.rng.usize(0..used.len())).collect();
        if let Some(at) = draws.into_iter().min_by_key(burden) {
            self.packing.on[used.swap_remove(at)].clone().into_iter().for_each(|item| self.unplace(item));
        }
    }

    /// Gives the present host of some moved item back to its residents, and returns that host.
    fn bring_home(&mut self) -> usize {
        let packing = &self.packing;
        let away = |item: &usize| packing.host_of[*item].is_some_and(|host| packing.is_move(*item, host));
        let moved: Vec<usize> = (0..packing.problem.items()).filter(away).collect();
        let first = moved[self.rng.usize(0..moved.len())];
        let host = packing.problem.home[first].expect("a moved item has a present host");
        self.packing.on[host].clone().into_iter().for_each(|item| self.unplace(item));
        let mut residents = self.residents[host].clone();
        self.rng.shuffle(&mut residents);
        for item in residents {
            self.unplace(item);
            if self.packing.fits(item, host) {
                self.packing.add(item, host);
            }
        }
        self.pool.items.retain(|item| self.packing.host_of[*item].is_none());
        host
    }

    fn unplace(&mut self, item: usize) {
        if self.packing.host_of[item].is_some() {
            self.packing.remove(item);
            self.pool.items.push(item);
        }
    }

    fn could_hold_all(&self, hosts: &[usize]) -> bool {
        let (problem, items) = (self.packing.problem, &self.pool.items);
        let enough = |at: usize| {
            let free: i128 = hosts.iter().map(|host| i128::from(self.packing.free(*host)[at])).sum();
            items.iter().map(|item| i128::from(problem.size(*item)[at])).sum::<i128>() <= free
        };
        (0..problem.width()).all(enough)
            && items.iter().all(|item| hosts.iter().any(|host| problem.admits(*item, *host)))
    }

    /// Undoes each move that the packing does not need, alone or by swapping with another moved item.
    pub fn send_home(&mut self) {
        let packing = &mut self.packing;
        for item in 0..packing.problem.items() {
            let (Some(home), Some(host)) = (packing.problem.home[item], packing.host_of[item]) else { continue };
            if home == host || (packing.on[home].is_empty() && packing.on[host].len() > 1) {
                continue;
            }
            packing.remove(item);
            let guests = packing.on[home].iter().copied().filter(|guest| packing.problem.home[*guest] != Some(home));
            let guests: Vec<usize> = guests.collect();
            let settled =
                packing.fits(item, home) || guests.into_iter().any(|guest| makes_way(packing, guest, item, host));
            packing.add(item, if settled { home } else { host });
        }
    }
}

/// Moves `guest` to `host` if it fits there and `item` then fits where it was.
fn makes_way(packing: &mut Packing, guest: usize, item: usize, host: usize) -> bool {
    let from = packing.host_of[guest].expect("a guest has a host");
    packing.remove(guest);
    if packing.fits(guest, host) {
        packing.add(guest, host);
        if packing.fits(item, from) {
            return true;
        }
        packing.remove(guest);
    }
    packing.add(guest, from);
    false
}
