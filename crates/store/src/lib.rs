//! The schema and queries that keep the engine's state.
//!
//! Queries are written once, against [`sql::Connection`]. One [`Writer`] serves the engine; any number of
//! [`Reader`]s answer lists beside it, and see only what has been committed.

mod identities;
mod log;
mod memory;
mod reader;
mod records;
mod rows;
mod sql;
mod sqlite;
mod summary;
mod writer;

pub use memory::InMemory;
pub use reader::Reader;
pub use sqlite::{FORMAT_VERSION, SqliteFile};
pub use writer::Writer;
