//! Clusters, hosts and slots.

pub(crate) mod cleanups;
pub(crate) mod clusters;
pub(crate) mod host_changes;
pub(crate) mod hosts;
pub(crate) mod idle_apps;
pub(crate) mod learning;
mod machines;
pub(crate) mod scaling;
pub(crate) mod shortages;
pub(crate) mod slot_faults;
pub(crate) mod slot_spec;
pub(crate) mod slots;
pub(crate) mod usage;
