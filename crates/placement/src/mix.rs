//! The request mix, learned from what has been placed.

use crate::filter;
use crate::host::Kind;
use crate::request::Need;
use std::collections::VecDeque;
use std::sync::Arc;

/// The mix is that of this many latest requests.
const WINDOW: usize = 4096;
const WORDS: usize = 4;
pub(crate) const SAMPLES: usize = WORDS * 64;

#[derive(Default)]
pub(crate) struct History {
    pub latest: VecDeque<Arc<Need>>,
    recorded: usize,
    next_epoch: usize,
}

impl History {
    /// Returns whether an epoch ends. Epochs double in length, up to one that pays for scoring every host afresh.
    pub fn record(&mut self, need: &Arc<Need>, hosts: usize) -> bool {
        if self.latest.len() == WINDOW {
            self.latest.pop_front();
        }
        self.latest.push_back(need.clone());
        self.recorded += 1;
        let ends = self.recorded >= self.next_epoch;
        if ends {
            self.next_epoch = self.recorded + self.recorded.min(WINDOW.max(8 * hosts));
        }
        ends
    }
}

/// Some of the sampled requests, one bit each.
#[derive(Clone, Copy, Default)]
pub(crate) struct Samples([u64; WORDS]);

impl Samples {
    fn insert(&mut self, sample: usize) {
        self.0[sample / 64] |= 1 << (sample % 64);
    }

    pub fn and(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }

    /// Their share of the mix.
    pub fn share(self) -> f64 {
        f64::from(self.0.iter().map(|word| word.count_ones()).sum::<u32>()) / SAMPLES as f64
    }
}

/// For one resource, the samples that any free amount would satisfy.
pub(crate) struct Ladder {
    /// The distinct amounts above zero, rising.
    steps: Vec<i64>,
    /// One more than `steps`: those that ask for no more than nothing, than the first step, and so on.
    satisfied: Vec<Samples>,
    /// Those that ask for some.
    pub wanting: Samples,
}

impl Ladder {
    pub fn satisfied_by(&self, free: i64) -> Samples {
        self.satisfied[self.steps.partition_point(|step| *step <= free)]
    }

    /// Each amount that is asked for, rising, with its share of the mix.
    pub fn frequencies(&self) -> impl Iterator<Item = (i64, f64)> {
        self.steps.iter().copied().zip(self.satisfied.windows(2).map(|pair| pair[1].share() - pair[0].share()))
    }
}

/// An even sample of the history. Which samples a room could take is then a few look-ups and bitwise ands.
pub(crate) struct Mix {
    samples: Vec<Arc<Need>>,
    pub ladders: Vec<Ladder>,
    /// The mean request, by resource.
    pub mean: Vec<f64>,
}

impl Mix {
    pub fn new(history: &History, resources: usize) -> Self {
        let mut sorted: Vec<&Arc<Need>> = history.latest.iter().collect();
        sorted.sort_by_key(|need| (need.devices(), *need));
        let middle_of = |sample: usize| (2 * sample + 1) * sorted.len() / (2 * SAMPLES);
        let samples: Vec<_> = (0..SAMPLES).filter_map(|at| sorted.get(middle_of(at)).copied().cloned()).collect();
        let total = |resource| sorted.iter().map(|need| need.amount(resource) as f64).sum::<f64>();
        let mean = (0..resources).map(|resource| total(resource) / sorted.len().max(1) as f64).collect();
        let mut mix = Self { samples, ladders: Vec::new(), mean };
        mix.ladders = (0..resources).map(|resource| mix.ladder(resource)).collect();
        mix
    }

    fn ladder(&self, resource: usize) -> Ladder {
        let mut steps: Vec<i64> = self.samples.iter().map(|need| need.amount(resource)).collect();
        steps.push(0);
        steps.sort_unstable();
        steps.dedup();
        let satisfied = steps.iter().map(|step| self.select(|need| need.amount(resource) <= *step)).collect();
        Ladder { steps: steps.split_off(1), satisfied, wanting: self.select(|need| need.amount(resource) > 0) }
    }

    /// For each kind of host, the samples whose labels it meets, and the demand on it if each sample spread evenly
    /// over the `supply` that it may use: 0 where labels make no difference, more where they do.
    pub fn demand_by_kind(&self, kinds: &[Kind], supply: &[f64], prices: &[f64]) -> Vec<(Samples, f64)> {
        let mut by_kind = vec![(Samples::default(), 0.0); kinds.len()];
        let all_supply: f64 = supply.iter().sum();
        let all_demand: f64 = self.samples.iter().map(|need| need.price(prices)).sum();
        let mut first = 0;
        for alike in self.samples.chunk_by(|a, b| a.require == b.require && a.spread == b.spread) {
            let admitting = || (0..kinds.len()).filter(|at| filter::labels(&alike[0], &kinds[*at]).is_ok());
            let demand = alike.iter().map(|need| need.price(prices)).sum::<f64>() / all_demand;
            let pressure = demand * (all_supply / admitting().map(|at| supply[at]).sum::<f64>() - 1.0);
            for at in admitting() {
                (first..first + alike.len()).for_each(|sample| by_kind[at].0.insert(sample));
                by_kind[at].1 += if pressure.is_finite() { pressure } else { 0.0 };
            }
            first += alike.len();
        }
        by_kind
    }

    fn select(&self, keep: impl Fn(&Need) -> bool) -> Samples {
        let mut kept = Samples::default();
        (0..self.samples.len()).filter(|at| keep(&self.samples[*at])).for_each(|at| kept.insert(at));
        kept
    }
}
