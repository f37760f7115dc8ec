//! What is left of a partly used device is worth what the mix will fill it with.

use crate::ONE;
use crate::mix::{Ladder, Samples};

/// Shares are valued in steps of this much.
const STEP: i64 = ONE / 1000;
/// With no rivals, a gap that this part of the device requests would fit is as likely to be filled as not.
const EVEN_ODDS: f64 = 0.003;
/// The weight of the other gaps that wait for the same requests.
const RIVALRY: f64 = 0.2;

/// What is free on the partly used devices of a cell.
pub(crate) struct Gaps {
    rising: Vec<i64>,
    claims: usize,
}

impl Gaps {
    pub fn new(free_by_device: impl Iterator<Item = i64>, claims: usize) -> Self {
        let mut rising: Vec<i64> = free_by_device.filter(|free| (1..ONE).contains(free)).collect();
        rising.sort_unstable();
        Self { rising, claims }
    }

    /// How many would take this amount, for each claim in the cell.
    fn per_claim(&self, amount: i64) -> f64 {
        (self.rising.len() - self.rising.partition_point(|gap| *gap < amount)) as f64 / self.claims.max(1) as f64
    }
}

/// By step: the samples that fit a gap, and its expected fill divided by their part of the device requests.
pub(crate) struct ShareValues(Vec<(Samples, f64)>);

impl ShareValues {
    pub fn new(gpu: &Ladder, open: &Gaps) -> Self {
        let wanting = gpu.wanting.share();
        let odds = |amount, frequency| frequency / wanting / (EVEN_ODDS + RIVALRY * open.per_claim(amount));
        let sizes: Vec<(usize, f64)> = (gpu.frequencies().take_while(|(amount, _)| *amount < ONE))
            .map(|(amount, frequency)| (((amount + STEP - 1) / STEP) as usize, odds(amount, frequency)))
            .collect();
        let gaps = if sizes.is_empty() { 0 } else { (ONE / STEP) as usize };
        let mut fills = Vec::with_capacity(gaps);
        while fills.len() < gaps {
            fills.push(next_fill(&sizes, &fills));
        }
        let value = |(gap, fill): (i64, f64)| {
            let fitting = gpu.wanting.and(gpu.satisfied_by(gap * STEP));
            (fitting, if fill > 0.0 { fill * STEP as f64 * wanting / fitting.share() } else { 0.0 })
        };
        Self((0..).zip(fills).map(value).collect())
    }

    /// What a gap is worth on a host that `users` fit, on the scale where a whole device is `ONE * users.share()`.
    pub fn of(&self, gap: i16, users: Samples) -> f64 {
        let entry = self.0.get(gap as usize / STEP as usize).filter(|(_, value)| *value > 0.0);
        entry.map_or(0.0, |(fitting, value)| value * users.and(*fitting).share())
    }
}

/// The expected fill of the gap one step wider than those in `fills`, if it takes only the sizes that beat waiting on.
/// `sizes` are in steps, rising, each with the odds that such a request comes to this gap.
fn next_fill(sizes: &[(usize, f64)], fills: &[f64]) -> f64 {
    let gap = fills.len();
    let mut fill = fills.last().copied().unwrap_or(0.0);
    loop {
        let fitting = sizes.iter().take_while(|(size, _)| *size <= gap);
        let offers = fitting.map(|&(size, odds)| (size as f64 + fills[gap - size], odds));
        let (gain, odds) = (offers.filter(|(gain, _)| *gain > fill))
            .fold((0.0, 1.0), |(sum, all), (gain, odds)| (sum + gain * odds, all + odds));
        if gain / odds <= fill {
            return fill;
        }
        fill = gain / odds;
    }
}
