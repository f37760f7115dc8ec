//! How many slots a host starts after it has run short of processes, memory or open files.
//!
//! Runners alone can use up a limit, so that no task starts however often all of them try. After a shortage the host
//! therefore starts far fewer, and allows more again bit by bit.

use std::time::{Duration, Instant};

/// Each slot should have room for its runner, its task and a child of that.
const PROCESSES_PER_SLOT: usize = 3;
/// Slots that run short within this time do so for the same reason.
const EPISODE: Duration = Duration::from_secs(1);

pub struct Ceiling {
    slots: usize,
    since: Instant,
    pub reason: String,
}

impl Ceiling {
    /// `launched` is how many slots have processes now.
    pub fn lower(ceiling: &mut Option<Self>, launched: usize, reason: &str) {
        if ceiling.as_ref().is_none_or(|ceiling| ceiling.since.elapsed() > EPISODE) {
            let slots = (launched / PROCESSES_PER_SLOT).max(1);
            *ceiling = Some(Self { slots, since: Instant::now(), reason: reason.into() });
        }
    }

    /// The ceiling rises by a tenth each second, and at least by one.
    pub fn slots(&self) -> usize {
        self.slots + self.slots.div_ceil(10) * self.since.elapsed().as_secs() as usize
    }
}
