//! The engine's clock, and pauses on it.

use scalebox_model::WallTime;

/// Microseconds on a clock that never goes back.
pub type Micros = u64;
pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub monotonic: Micros,
    pub wall: WallTime,
}

pub(crate) fn seconds(seconds: f64) -> Micros {
    (seconds.min(1e9) * SECOND as f64) as Micros
}

pub(crate) fn in_seconds(time: Micros) -> f64 {
    time as f64 / SECOND as f64
}

/// `first`, doubled `times` times, up to `most`.
pub(crate) fn back_off(first: Micros, times: u32, most: Micros) -> Micros {
    first.saturating_mul(1 << times.min(30)).min(most)
}
