//! Semaphores, variables and queues, and the record that makes calls happen once.

pub(crate) mod digest;
pub(crate) mod group_names;
pub(crate) mod journal;
pub(crate) mod select;
pub(crate) mod staged_semaphores;
pub(crate) mod values;
