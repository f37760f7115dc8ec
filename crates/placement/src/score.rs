//! The policies: which of the hosts that fit is best.

use crate::host::{Kind, Room, gpu_offer};
use crate::mix::{History, Mix, Samples};
use crate::request::Need;
use crate::{GPU_AT, ONE};
use scalebox_model::words;
use std::cell::RefCell;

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
const BALANCE: f64 = 0.3;
/// What an empty host is worth beyond its resources, in mean requests: it can be switched off, or take anything.
const EMPTY_HOST: f64 = 0.05;
/// Enough to send ties to the fuller host.
const TIGHTNESS: f64 = 0.001;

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
    /// By resource, scaled so that the mean request costs 1.
    prices: Vec<f64>,
    /// By kind of host, once asked for.
    admitted: RefCell<Vec<Option<Samples>>>,
}

impl Scorer {
    pub fn new<'a>(policy: Policy, resources: usize, hosts: impl Iterator<Item = &'a Kind>, history: &History) -> Self {
        let (mut largest, mut supply) = (vec![0; resources], vec![0_i128; resources]);
        for kind in hosts {
            for (resource, capacity) in kind.capacity.iter().enumerate() {
                largest[resource] = largest[resource].max(*capacity);
                supply[resource] += i128::from(*capacity);
            }
        }
        let mix = Mix::new(history, resources);
        Self { policy, largest, prices: prices(&mix.mean, &supply), mix, admitted: RefCell::default() }
    }

    /// Whether its scales still hold with a host of this kind.
    pub fn covers(&self, kind: &Kind) -> bool {
        kind.capacity.iter().zip(&self.largest).all(|(capacity, largest)| capacity <= largest)
    }

    /// Scores a room that fits, and says how much is free on the devices to take. `worth` caches the room's own part.
    pub fn score(&self, need: &Need, kind: &Kind, room: &Room, worth: &mut Option<f64>) -> (Score, i64) {
        let mut left = room.free.clone();
        left[GPU_AT] = room.total_free(GPU_AT);
        need.amounts.iter().for_each(|&(resource, amount)| left[resource] -= amount);
        let share_of = |whole: &[i64]| {
            let shares = left.iter().zip(whole).filter(|(_, whole)| **whole > 0);
            let (sum, count) = shares
                .fold((0.0, 0.0), |(sum, count), (left, whole)| (sum + *left as f64 / *whole as f64, count + 1.0));
            sum / f64::max(count, 1.0)
        };
        let (cost, device) = match self.policy {
            Policy::BestFit => (share_of(&self.largest), device_choices(need, room).next()),
            Policy::Spread => (-share_of(&kind.capacity), device_choices(need, room).last()),
            Policy::Default => {
                let (loss, device) = self.loss(need, kind, room, &left, worth);
                (loss + TIGHTNESS * share_of(&self.largest), Some(device))
            }
        };
        let unmet = need.prefer.iter().filter(|choice| !kind.meets(choice)).count();
        (Score::new(unmet, cost), device.unwrap_or(ONE))
    }

    /// How much worth the room loses, with the best choice of device.
    fn loss(&self, need: &Need, kind: &Kind, room: &Room, left: &[i64], worth: &mut Option<f64>) -> (f64, i64) {
        let admitted = self.admitted(room.kind, kind);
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
            let (mut whole, mut shares) = (room.whole_devices, room.shares.clone());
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
        (before - best.0 - self.balanced(kind, left), best.1)
    }

    fn admitted(&self, number: usize, kind: &Kind) -> Samples {
        let mut admitted = self.admitted.borrow_mut();
        if admitted.len() <= number {
            admitted.resize(number + 1, None);
        }
        *admitted[number].get_or_insert_with(|| self.mix.admitted_by(kind))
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
                let of_share = |share: &i16| f64::from(*share) * users.and(gpu.satisfied_by((*share).into())).share();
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
        BALANCE * wanted.map(|at| free[at] as f64 / self.mix.mean[at]).reduce(f64::min).unwrap_or(0.0)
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

/// A resource is dear in so far as the mix will use it up before the others.
fn prices(mean: &[f64], supply: &[i128]) -> Vec<f64> {
    let pressure = |at: usize| if supply[at] > 0 { mean[at] / supply[at] as f64 } else { 0.0 };
    let highest = (0..mean.len()).map(pressure).fold(f64::MIN_POSITIVE, f64::max);
    let weights: Vec<f64> = (0..mean.len()).map(|at| (pressure(at) / highest).powi(8)).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().zip(mean).map(|(weight, mean)| if *weight > 0.0 { weight / total / mean } else { 0.0 }).collect()
}
