//! vtasks: groups of tasks that share a permit and local data.

pub(crate) mod affinity;
pub(crate) mod bind;
pub(crate) mod evacuation;
pub(crate) mod lifecycle;
pub(crate) mod moves;
pub(crate) mod permits;
pub(crate) mod recovery;
pub(crate) mod scans;
pub(crate) mod space;
