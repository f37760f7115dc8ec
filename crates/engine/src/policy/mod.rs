//! What should be done, and why. Each policy reads the state and changes nothing; `ops` carries its answer out.

pub(crate) mod autoscaling;
pub(crate) mod backfill;
pub(crate) mod declared_slots;
pub(crate) mod dispatch;
pub(crate) mod failure_limit;
pub(crate) mod gangs;
pub(crate) mod growth;
pub(crate) mod idle_slots;
pub(crate) mod large_tasks;
pub(crate) mod node_fit;
pub(crate) mod nodes;
pub(crate) mod pace;
pub(crate) mod preemption;
pub(crate) mod quarantine;
pub(crate) mod quota_preemption;
pub(crate) mod services;
pub(crate) mod sick_nodes;
pub(crate) mod sizes;
pub(crate) mod successors;
pub(crate) mod turns;
