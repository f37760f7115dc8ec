//! A task's life, from its emission to its last attempt.

pub(crate) mod by_hand;
pub(crate) mod emit;
pub(crate) mod identity;
pub(crate) mod lease;
pub(crate) mod outputs;
pub(crate) mod recall;
mod requests;
pub(crate) mod results;
pub(crate) mod retry;
pub(crate) mod routing;
pub(crate) mod staging;
