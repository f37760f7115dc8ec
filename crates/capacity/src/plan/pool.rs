//! Puts a pool of items on a fixed set of hosts, by ejection chains.
//!
//! An item that fits nowhere ejects the lightest set that makes room for it, and grows heavier. So the items that are
//! hard to place come to stay, and the easy ones move around them until they drop into gaps.

use super::construct::Scale;
use crate::packing::Packing;
use crate::problem::within;
use fastrand::Rng;

/// Hosts on which one step looks for a set to eject.
const HOSTS_PER_STEP: usize = 256;
/// Sets tried on one host.
const SETS_PER_HOST: usize = 128;
/// What an item gains when it fits nowhere, as a share of the mean item.
const GROWTH: f64 = 0.1;
/// An item that has ejected others stays for this many steps.
const SETTLED_STEPS: std::ops::RangeInclusive<usize> = 2..=5;
/// The next item is one of this many that came last, so that a chain is followed through even in a large pool.
const RECENT_ITEMS: usize = 64;

pub(super) struct Pool {
    pub items: Vec<usize>,
    weights: Vec<f64>,
    /// The step before which an item is not ejected.
    settled_until: Vec<usize>,
    pub steps: usize,
    /// Added to the weight of an item on its present host, as a share of the mean item.
    home_bonus: f64,
    mean_size: f64,
}

/// The search for the lightest set whose ejection lets one item in.
struct Ejection {
    item: usize,
    /// What the item still lacks, for each size of `chosen`, one after the other.
    lacking: Vec<i64>,
    chosen: Vec<usize>,
    tries: usize,
    best: Vec<usize>,
    best_host: Option<usize>,
    best_weight: f64,
}

impl Pool {
    pub fn new(scale: &Scale, home_bonus: f64) -> Self {
        let count = scale.items.len();
        let mean_size = (scale.items.iter().sum::<f64>() / count.max(1) as f64).max(1e-9);
        let (weights, settled_until) = (scale.items.clone(), vec![0; count]);
        Self { items: Vec::new(), weights, settled_until, steps: 0, home_bonus, mean_size }
    }

    pub fn forget_weights(&mut self, scale: &Scale) {
        self.weights.copy_from_slice(&scale.items);
    }

    /// Works until the pool is empty, which it returns, or `steps` have passed.
    pub fn drain(
        &mut self,
        packing: &mut Packing,
        scale: &Scale,
        hosts: &[usize],
        steps: usize,
        rng: &mut Rng,
        time_is_up: &dyn Fn() -> bool,
    ) -> bool {
        for step in 0..steps {
            if self.items.is_empty() || hosts.is_empty() || (step % 32 == 31 && time_is_up()) {
                break;
            }
            self.steps += 1;
            let recent = self.items.len().saturating_sub(RECENT_ITEMS)..self.items.len();
            let item = self.items.swap_remove(rng.usize(recent));
            self.insert(packing, scale, item, hosts, rng);
        }
        self.items.is_empty()
    }

    fn insert(&mut self, packing: &mut Packing, scale: &Scale, item: usize, hosts: &[usize], rng: &mut Rng) {
        let (early, late) = hosts.split_at(rng.usize(0..hosts.len()));
        let hosts = late.iter().chain(early).copied();
        let fitting = hosts.clone().filter(|host| packing.fits(item, *host)).take(HOSTS_PER_STEP);
        let looseness = |host: &usize| (packing.is_move(item, *host), scale.of(packing.free(*host)).to_bits());
        if let Some(host) = fitting.min_by_key(looseness) {
            return packing.add(item, host);
        }
        self.weights[item] += GROWTH * self.mean_size * (0.5 + rng.f64());
        let mut ejection = Ejection::new(item);
        for host in hosts.filter(|host| packing.problem.admits(item, *host)).take(HOSTS_PER_STEP) {
            self.search_host(packing, host, &mut ejection);
        }
        let Some(host) = ejection.best_host else { return self.items.push(item) };
        for ejected in ejection.best {
            packing.remove(ejected);
            self.items.push(ejected);
        }
        packing.add(item, host);
        self.settled_until[item] = self.steps + rng.usize(SETTLED_STEPS);
    }

    fn weight(&self, packing: &Packing, item: usize) -> f64 {
        let at_home = self.home_bonus > 0.0 && packing.problem.home[item] == packing.host_of[item];
        self.weights[item] + if at_home { self.home_bonus * self.mean_size } else { 0.0 }
    }

    fn search_host(&self, packing: &Packing, host: usize, ejection: &mut Ejection) {
        let size = packing.problem.size(ejection.item);
        ejection.lacking.clear();
        ejection.lacking.extend(size.iter().zip(packing.free(host)).map(|(size, free)| size - free));
        ejection.chosen.clear();
        ejection.tries = SETS_PER_HOST;
        let mut weight = 0.0;
        if let Some(rival) =
            packing.spread_rival(ejection.item, host).filter(|rival| packing.host_of[*rival] != Some(host))
        {
            weight = self.weight(packing, rival);
            ejection.chosen.push(rival);
            if packing.free(host).iter().zip(size).all(|(free, size)| size <= free)
                && ejection.offer(packing, host, weight)
            {
                return;
            }
        }
        self.extend(packing, host, 0, weight, ejection);
    }

    /// Tries adding each of the host's items from position `from` on to the chosen set, which is not yet enough.
    fn extend(&self, packing: &Packing, host: usize, from: usize, weight: f64, ejection: &mut Ejection) {
        let (problem, items) = (packing.problem, &packing.on[host]);
        let level = ejection.lacking.len() - problem.width();
        for (at, &other) in items.iter().enumerate().skip(from) {
            let weight = weight + self.weight(packing, other);
            if weight >= ejection.best_weight || self.settled_until[other] > self.steps {
                continue;
            }
            ejection.chosen.push(other);
            let enough = within(&ejection.lacking[level..], problem.size(other));
            if !(enough && ejection.offer(packing, host, weight)) && ejection.tries > 0 && at + 1 < items.len() {
                ejection.tries -= 1;
                for (resource, size) in problem.size(other).iter().enumerate() {
                    ejection.lacking.push(ejection.lacking[level + resource] - size);
                }
                self.extend(packing, host, at + 1, weight, ejection);
                ejection.lacking.truncate(level + problem.width());
            }
            ejection.chosen.pop();
        }
    }
}

impl Ejection {
    fn new(item: usize) -> Self {
        let (lacking, chosen, best) = Default::default();
        Self { item, lacking, chosen, tries: 0, best, best_host: None, best_weight: f64::MAX }
    }

    /// Returns whether the chosen set, which frees enough, also satisfies the rules and the devices.
    fn offer(&mut self, packing: &Packing, host: usize, weight: f64) -> bool {
        let allowed = packing.allows(self.item, host, &self.chosen);
        if allowed && weight < self.best_weight {
            self.best.clone_from(&self.chosen);
            (self.best_host, self.best_weight) = (Some(host), weight);
        }
        allowed
    }
}
