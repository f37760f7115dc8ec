//! First packings: one host at a time, filled as tightly as a short search can.

use crate::packing::Packing;
use crate::problem::{Problem, within};
use fastrand::Rng;

/// Items considered for one host.
const WINDOW: usize = 512;
/// Fit tests to spend on better fillings than the greedy ones, over all hosts.
const TESTS: usize = 30_000_000;
const TESTS_PER_HOST: usize = 200_000;
/// The search for a filling goes no deeper. The rest is added greedily.
const DEPTH: usize = 32;

/// Measures amounts on one scale, on which scarce resources weigh most and the largest host is at most 1.
pub(super) struct Scale {
    prices: Vec<f64>,
    pub items: Vec<f64>,
    pub hosts: Vec<f64>,
}

impl Scale {
    pub fn new(problem: &Problem) -> Self {
        let share = |amount: i64, at: usize| amount as f64 / problem.largest[at].max(1) as f64;
        let demand = |at| (0..problem.items()).map(|item| share(problem.size(item)[at], at)).sum::<f64>().powi(2);
        let demands: Vec<f64> = (0..problem.width()).map(demand).collect();
        let total: f64 = demands.iter().sum();
        let prices = demands.iter().enumerate().map(|(at, demand)| demand / total * share(1, at)).collect();
        let mut scale = Self { prices, items: Vec::new(), hosts: Vec::new() };
        scale.items = (0..problem.items()).map(|item| scale.of(problem.size(item))).collect();
        scale.hosts = (0..problem.hosts()).map(|host| scale.of(problem.capacity(host))).collect();
        scale
    }

    pub fn of(&self, amounts: &[i64]) -> f64 {
        amounts.iter().zip(&self.prices).map(|(amount, price)| *amount as f64 * price).sum()
    }
}

/// Adds the items that have no host: to the hosts in use, then to further ones, largest first. Some may be left over.
pub(super) fn fill(packing: &mut Packing, scale: &Scale, rng: &mut Rng, time_is_up: &dyn Fn() -> bool) {
    let problem = packing.problem;
    let mut waiting: Vec<usize> = (0..problem.items()).filter(|item| packing.host_of[*item].is_none()).collect();
    // The hardest are last.
    let hardness = |item: &usize| (problem.rule_of[*item] != 0, scale.items[*item]);
    waiting.sort_by(|a, b| hardness(a).partial_cmp(&hardness(b)).expect("sizes are numbers"));
    let (used, mut unused): (Vec<usize>, Vec<usize>) =
        (0..problem.hosts()).partition(|host| !packing.on[*host].is_empty());
    unused.reverse();
    unused.sort_by(|a, b| scale.hosts[*a].total_cmp(&scale.hosts[*b]));
    let tests_per_host = (3 * TESTS / waiting.len().max(1)).min(TESTS_PER_HOST);

    let mut used = used.into_iter();
    while let Some(&hardest) = waiting.last() {
        let host = used.next().or_else(|| {
            let host = unused.remove(unused.iter().rposition(|host| packing.fits(hardest, *host))?);
            packing.add(hardest, host);
            Some(host)
        });
        match host {
            Some(host) => {
                let tests = if time_is_up() { 0 } else { tests_per_host };
                fill_host(packing, scale, host, &mut waiting, tests, rng);
            }
            None => drop(waiting.pop()),
        }
    }
}

fn fill_host(
    packing: &mut Packing,
    scale: &Scale,
    host: usize,
    waiting: &mut Vec<usize>,
    mut tests: usize,
    rng: &mut Rng,
) {
    loop {
        let mut window: Vec<usize> = match waiting.len() {
            0..=WINDOW => (0..waiting.len()).collect(),
            all => (0..WINDOW).map(|at| if at < WINDOW / 8 { all - 1 - at } else { rng.usize(0..all) }).collect(),
        };
        window.sort_unstable();
        window.dedup();
        let mut candidates: Vec<usize> = window.iter().rev().map(|at| waiting[*at]).collect();
        candidates.retain(|item| packing.host_of[*item].is_none() && packing.fits(*item, host));
        let mut filling = Filling { scale, host, tests, chosen: Vec::new(), best: Vec::new(), least_free: f64::MAX };
        filling.search(packing, &candidates);
        filling.best.iter().for_each(|item| packing.add(*item, host));
        for at in window.into_iter().rev() {
            if packing.host_of[waiting[at]].is_some() {
                waiting.remove(at);
            }
        }
        if filling.best.is_empty() {
            return;
        }
        tests = filling.tests;
    }
}

struct Filling<'a> {
    scale: &'a Scale,
    host: usize,
    tests: usize,
    chosen: Vec<usize>,
    best: Vec<usize>,
    least_free: f64,
}

impl Filling<'_> {
    /// Every candidate fits by itself.
    fn search(&mut self, packing: &mut Packing, candidates: &[usize]) {
        if candidates.is_empty() || self.chosen.len() == DEPTH {
            let free = self.scale.of(packing.free(self.host));
            if free < self.least_free {
                (self.least_free, self.best) = (free, self.chosen.clone());
            }
            return;
        }
        for (at, item) in candidates.iter().enumerate() {
            packing.add(*item, self.host);
            self.chosen.push(*item);
            let (problem, free) = (packing.problem, packing.free(self.host));
            let fits = |other: &usize| within(problem.size(*other), free) && packing.allows(*other, self.host, &[]);
            let rest: Vec<usize> = candidates[at + 1..].iter().copied().filter(fits).collect();
            self.tests =
                self.tests.saturating_sub((candidates.len() - at + 8) * if problem.gpu.is_some() { 8 } else { 1 });
            self.search(packing, &rest);
            self.chosen.pop();
            packing.remove(*item);
            if self.tests == 0 || self.least_free == 0.0 {
                return;
            }
        }
    }
}
