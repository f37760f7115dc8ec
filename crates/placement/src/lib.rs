//! Filter, score and preempt: plain functions over integers, with no tasks, I/O or clocks.
//!
//! A [`Cell`] holds hosts and the claims on them. A [`Request`] is compiled once into a [`Shape`], and any number of
//! claims are placed from that. The same calls in the same order give the same answers.

mod cell;
mod claims;
mod explain;
mod filter;
mod host;
mod index;
mod mix;
mod place;
mod preempt;
mod reclaim;
mod request;
mod score;

pub use cell::Cell;
pub use claims::{ClaimId, Placement};
pub use host::{Host, HostLoad, MAX_DEVICES};
pub use preempt::Eviction;
pub use request::{Group, LabelChoices, Request, Shape};
pub use score::Policy;

/// The resource that an idle claim gives up, and whose shortage only slows best-effort work.
pub const CPU: &str = "cpu";
/// The resource whose shortage evicts best-effort work.
pub const MEMORY: &str = "mem_gb";
/// The resource that comes in devices: below 1 is a share of one, and more is rounded up to whole ones.
pub const GPU: &str = "gpu";
/// A label that every host has, with its name as the value.
pub const HOST_LABEL: &str = "host";

/// The numbers of the three resources above. Others follow in the order in which they are first seen.
const CPU_AT: usize = 0;
const MEMORY_AT: usize = 1;
const GPU_AT: usize = 2;
const ONE: i64 = scalebox_model::Amount::ONE.0 as i64;

/// Ten-thousandths by resource number. Signed, since a host can be held or shrunk past what it has.
type Amounts = smallvec::SmallVec<[i64; 4]>;

fn to_amount(value: i64) -> scalebox_model::Amount {
    scalebox_model::Amount(value.max(0) as u64)
}
