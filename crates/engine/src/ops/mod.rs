//! Changes that span several parts of the state, such as leasing a task, ending an attempt or losing a host.

pub(crate) mod apps;
pub(crate) mod backfill;
pub(crate) mod dispatch;
pub(crate) mod fleet;
pub(crate) mod gangs;
pub(crate) mod graph;
pub(crate) mod pace;
pub(crate) mod placement;
pub(crate) mod provision;
pub(crate) mod quarantine;
pub(crate) mod quotas;
pub(crate) mod remote;
pub(crate) mod services;
pub(crate) mod shared;
pub(crate) mod sizes;
pub(crate) mod tasks;
pub(crate) mod vtasks;
