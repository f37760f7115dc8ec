//! A hash map for ids that the engine counts up, in which neighbouring ids are neighbours in memory too.
//!
//! Tasks are handed out and end in runs of consecutive ids. With an ordinary hash, each would miss the CPU's cache.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

pub(crate) type IdMap<K, V> = HashMap<K, V, BuildHasherDefault<IdHasher>>;

/// This many consecutive ids share a stretch of buckets.
const RUN_BITS: u32 = 4;
/// 2⁶⁴ divided by the golden ratio, whose multiples spread evenly.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Default)]
pub(crate) struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("an id is one u64")
    }

    fn write_u64(&mut self, id: u64) {
        self.0 = id;
    }

    /// The map takes the bucket from the low bits, and tells neighbours apart by the high ones.
    fn finish(&self) -> u64 {
        let bucket = ((self.0 >> RUN_BITS).wrapping_mul(SPREAD) >> 32 << RUN_BITS) | (self.0 % (1 << RUN_BITS));
        bucket | self.0.wrapping_mul(SPREAD) >> 48 << 48
    }
}
