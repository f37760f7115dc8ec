//! Hashes that name files and processes.

use std::hash::{BuildHasher, Hash};

/// The hash is the same in every release, so that a new agent finds what an older one has left.
pub fn stable_hash(value: impl Hash) -> u64 {
    xxhash_rust::xxh3::Xxh3DefaultBuilder.hash_one(value)
}
