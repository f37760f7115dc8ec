//! Getting hosts over SSH and from a batch system.

pub(crate) mod charges;
mod exclusions;
pub(crate) mod jobs;
pub(crate) mod pools;
pub(crate) mod review;
pub(crate) mod ssh;
mod unlisted;
