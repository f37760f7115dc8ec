//! The policies: which of the hosts that fit is best.

use crate::host::{Kind, Room, gpu_offer};
use crate::mix::{History, Mix, Samples};
use crate::request::Need;
use crate::shares::{Gaps, ShareValues};
use crate::{Amounts, GPU_AT, ONE};
use scalebox_model::words;
use smallvec::SmallVec;

words! {
    #[derive(Default)]
    pub enum Policy {
        /// The host where the request costs least of what the learned mix could still use.
        #[default]
        Default = "default",
        /// The host with the least left.
        BestFit = "best-fit",
        /// The host with the largest share left.
        Spread = "spread",
    }
}

/// The weight of how many mean requests a room holds, beside that of how much of it single requests could use.
const BALANCE: f64 = 0.4;
/// What an empty host is worth beyond its resources, in mean requests: it can be switched off, or take anything.
const EMPTY_HOST: f64 = 0.05;
/// The weight of leaving a host to the requests whose labels allow them few others.
const CONTENTION: f64 = 0.4;
/// The weight of taking the fuller host, which keeps room for large requests on the others.
const TIGHTNESS: f64 = 0.05;

/// Lower is better: unmet preferences first, then the policy's cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Score(i64);

impl Score {
    fn new(unmet_preferences: usize, cost: f64) -> Self {
        const COST_LIMIT: i64 = 1 << 52;
        let cost = ((cost * 1e8) as i64).clamp(-COST_LIMIT, COST_LIMIT);
        Self(unmet_preferences.min(255) as i64 * 4 * COST_LIMIT + cost)
    }
}

/// A policy with what it knows in one epoch.
pub(crate) struct Scorer {
    policy: Policy,
    /// By resource, the most that one host has.
    largest: Vec<i64>,
    mix: Mix,
    share_values: ShareValues,
    /// By resource, scaled so that the mean request costs 1.
    prices: Vec<f64>,
    /// By resource, one over `largest` and one over the mean request, or 0.
    per_largest: Vec<f64>,
    per_mean: Vec<f64>,
    /// By kind of host: the samples whose labels it meets, and how much more than the average host it is in demand.
    kinds: Vec<(Samples, f64)>,
}

impl Scorer {
    /// `hosts` counts the hosts of each of `kinds`.
    pub fn new(
        policy: Policy,
        resources: usize,
        kinds: &[Kind],
        hosts: &[usize],
        history: &History,
        gaps: &Gaps,
    ) -> Self {
        let present = || kinds.iter().zip(hosts).filter(|(_, count)| **count > 0);
        let largest = |at: usize| present().map(|(kind, _)| kind.capacity[at]).max().unwrap_or(0);
        let largest: Vec<i64> = (0..resources).map(largest).collect();
        let supply = |at: usize| present().map(|(kind, count)| kind.capacity[at] as f64 * *count as f64).sum();
        let mix = Mix::new(history, resources);
        let prices = prices(&mix.mean, &(0..resources).map(supply).collect::<Vec<_>>());
        let worth = |(kind, count): (&Kind, &usize)| priced(&kind.capacity, &prices) * *count as f64;
        Self {
            policy,
            per_largest: largest.iter().map(|largest| inverse(*largest as f64)).collect(),
            per_mean: mix.mean.iter().copied().map(inverse).collect(),
            kinds: mix.demand_by_kind(kinds, &kinds.iter().zip(hosts).map(worth).collect::<Vec<_>>(), &prices),
            share_values: ShareValues::new(&mix.ladders[GPU_AT], gaps),
            largest,
            mix,
            prices,
        }
    }

    /// Whether it knows this kind of host, and its scales hold for it.
    pub fn covers(&self, number: usize, kind: &Kind) -> bool {
        number < self.kinds.len() && kind.capacity.iter().zip(&self.largest).all(|(has, largest)| has <= largest)
    }

    /// Scores a room that fits, and says how much is free on the devices to take. `worth` caches the room's own part.
    pub fn score(&self, need: &Need, kind: &Kind, room: &Room, worth: &mut Option<f64>) -> (Score, i64) {
        let mut left = Amounts::from_slice(&room.free);
        left[GPU_AT] = room.total_free(GPU_AT);
        need.amounts.iter().for_each(|&(resource, amount)| left[resource] -= amount);
        let (cost, device) = match self.policy {
            Policy::BestFit => (priced(&left, &self.per_largest), device_choices(need, room).next()),
            Policy::Spread => {
                let shares = left.iter().zip(&kind.capacity).filter(|(_, all)| **all > 0);
                let sum: f64 = shares.clone().map(|(left, all)| *left as f64 / *all as f64).sum();
                (-sum / shares.count().max(1) as f64, device_choices(need, room).last())
            }
            Policy::Default => {
                let (loss, device) = self.loss(need, kind, room, &left, worth);
                (loss + TIGHTNESS * priced(&left, &self.per_largest), Some(device))
            }
        };
        let unmet = need.prefer.iter().filter(|choice| !kind.meets(choice)).count();
        (Score::new(unmet, cost), device.unwrap_or(ONE))
    }

    /// How much worth the room loses, with the best choice of device.
    fn loss(&self, need: &Need, kind: &Kind, room: &Room, left: &[i64], worth: &mut Option<f64>) -> (f64, i64) {
        let (admitted, contention) = self.kinds[room.kind];
        let before = *worth.get_or_insert_with(|| {
            let mut free = room.free.clone();
            free[GPU_AT] = room.total_free(GPU_AT);
            let usable = self.usable(self.fitting(admitted, &free), &free, room.whole_devices, &room.shares);
            usable + self.balanced(kind, &free) + if room.empty { EMPTY_HOST } else { 0.0 }
        });
        let fitting = self.fitting(admitted, left);
        let (count, each) = need.devices();
        let mut best = (f64::MIN, ONE);
        for device in device_choices(need, room) {
            let (mut whole, mut shares) = (room.whole_devices, SmallVec::<[i16; 8]>::from_slice(&room.shares));
            match shares.iter_mut().find(|share| i64::from(**share) == device) {
                Some(share) => *share -= each as i16,
                None if count > 0 && each < ONE => {
                    whole -= 1;
                    shares.push((ONE - each) as i16);
                }
                None => whole -= count as i64,
            }
            let usable = self.usable(fitting, left, whole, &shares);
            if usable > best.0 + 1e-9 {
                best = (usable, device);
            }
        }
        let contended = CONTENTION * contention * need.price(&self.prices);
        (before - best.0 - self.balanced(kind, left) + contended, best.1)
    }

    /// The samples that `free` satisfies in everything but devices.
    fn fitting(&self, admitted: Samples, free: &[i64]) -> Samples {
        let plain = self.mix.ladders.iter().zip(free).enumerate().filter(|(resource, _)| *resource != GPU_AT);
        plain.fold(admitted, |fitting, (_, (ladder, free))| fitting.and(ladder.satisfied_by(*free)))
    }

    /// The price of what is free, each part weighted by the chance that the next request fits and could use it.
    fn usable(&self, fitting: Samples, free: &[i64], whole_devices: i64, shares: &[i16]) -> f64 {
        let gpu = &self.mix.ladders[GPU_AT];
        let fitting = fitting.and(gpu.satisfied_by(gpu_offer(whole_devices, shares)));
        let mut usable = 0.0;
        for (resource, ladder) in self.mix.ladders.iter().enumerate().filter(|(at, _)| self.prices[*at] > 0.0) {
            let users = fitting.and(ladder.wanting);
            let amount = if resource == GPU_AT {
                let of_share = |share: &i16| self.share_values.of(*share, users);
                (whole_devices * ONE) as f64 * users.share() + shares.iter().map(of_share).sum::<f64>()
            } else {
                free[resource] as f64 * users.share()
            };
            usable += self.prices[resource] * amount;
        }
        usable
    }

    /// How many mean requests fit before one of the host's resources runs out and strands the others.
    fn balanced(&self, kind: &Kind, free: &[i64]) -> f64 {
        let wanted = (0..free.len()).filter(|at| kind.capacity[*at] > 0 && self.mix.mean[*at] > 0.0);
        BALANCE * wanted.map(|at| free[at] as f64 * self.per_mean[at]).reduce(f64::min).unwrap_or(0.0)
    }
}

/// The distinct free amounts of the devices that a need could take, tightest first.
fn device_choices(need: &Need, room: &Room) -> impl Iterator<Item = i64> {
    let (count, each) = need.devices();
    let distinct = room.shares.chunk_by(|a, b| a == b).map(|equal| i64::from(equal[0]));
    distinct
        .filter(move |share| count > 0 && *share >= each)
        .chain((count == 0 || room.whole_devices > 0).then_some(ONE))
}

fn inverse(value: f64) -> f64 {
    if value > 0.0 { 1.0 / value } else { 0.0 }
}

fn priced(amounts: &[i64], prices: &[f64]) -> f64 {
    amounts.iter().zip(prices).map(|(amount, price)| *amount as f64 * price).sum()
}

/// A resource is dear in so far as the mix will use it up before the others. One that will last is free.
/// Devices cheapen more slowly: the odd gaps that careless sharing leaves use them up long before their sum would.
fn prices(mean: &[f64], supply: &[f64]) -> Vec<f64> {
    let pressure = |at: usize| mean[at] * inverse(supply[at]);
    let highest = (0..mean.len()).map(pressure).fold(f64::MIN_POSITIVE, f64::max);
    let weights: Vec<f64> = (0..mean.len())
        .map(|at| (pressure(at) / highest).powi(if at == GPU_AT { 1 } else { 16 }))
        .map(|weight| if weight < 0.05 { 0.0 } else { weight })
        .collect();
    let total: f64 = weights.iter().sum();
    weights.iter().zip(mean).map(|(weight, mean)| if *weight > 0.0 { weight / total / mean } else { 0.0 }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_keep_a_price_while_cpus_run_out_first_unless_they_abound() {
        let is_priced =
            |supply: [f64; 3]| prices(&[1.0; 3], &supply).iter().map(|price| *price > 0.0).collect::<Vec<_>>();
        assert_eq!(is_priced([100.0, 150.0, 150.0]), [true, false, true]);
        assert_eq!(is_priced([100.0, 150.0, 9_000.0]), [true, false, false]);
        assert_eq!(is_priced([150.0, 150.0, 100.0]), [false, false, true]);
    }
}
