//! Requests and agents' messages: who may ask, answering each once, and the views that answers are made of.

pub(crate) mod access;
pub(crate) mod agents;
mod blocked;
pub(crate) mod calls;
pub(crate) mod explain;
pub(crate) mod follow;
pub(crate) mod long_lists;
pub(crate) mod many_semaphores;
pub(crate) mod on_end;
mod outcome;
pub(crate) mod problems;
pub(crate) mod provision_views;
mod prune;
pub(crate) mod reason_groups;
mod room_reasons;
pub(crate) mod size_reasons;
mod stalls;
pub(crate) mod views;
pub(crate) mod watch;
