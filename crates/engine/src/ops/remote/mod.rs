//! Tasks between servers.

pub(crate) mod receive;
pub(crate) mod send;
