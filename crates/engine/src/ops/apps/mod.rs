//! Apps, from their creation to the archive.

pub(crate) mod archive;
pub(crate) mod bulk_jobs;
pub(crate) mod expiry;
pub(crate) mod inputs;
pub(crate) mod nesting;
pub(crate) mod restore;
pub(crate) mod schedules;
pub(crate) mod specs;
pub(crate) mod status;
pub(crate) mod subject;
mod unrepeatable;
pub(crate) mod warnings;
