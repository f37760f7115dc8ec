//! Filter, score and preempt: plain functions over integers, with no tasks, I/O or clocks.
//!
//! A [`Cell`] holds hosts and the claims on them. A [`Request`] is compiled once into a [`Shape`], and any number of
//! claims are placed from that. The same calls in the same order give the same answers.

mod cell;
mod claims;
mod explain;
mod filter;
mod gang;
mod host;
mod index;
mod mix;
mod place;
mod preempt;
mod reclaim;
mod request;
mod score;
mod shares;
mod what_if;

pub use cell::Cell;
pub use claims::{ClaimId, Placement};
pub use gang::Vacancy;
pub use host::{Host, HostLoad, MAX_DEVICES};
pub use preempt::Eviction;
pub use request::{Group, LabelChoices, Request, Shape};
pub use scalebox_model::{CPU, GPU, MEMORY};
pub use score::Policy;

/// A label that every host has, with its name as the value.
pub const HOST_LABEL: &str = "host";

/// The numbers of CPU, memory and GPU. Others follow in the order in which they are first seen.
const CPU_AT: usize = 0;
const MEMORY_AT: usize = 1;
const GPU_AT: usize = 2;
const ONE: i64 = scalebox_model::Amount::ONE.0 as i64;

/// Ten-thousandths by resource number. Signed, since a host can be held or shrunk past what it has.
type Amounts = smallvec::SmallVec<[i64; 4]>;

fn to_amount(value: i64) -> scalebox_model::Amount {
    scalebox_model::Amount(value.max(0) as u64)
}
