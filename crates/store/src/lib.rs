//! The schema and queries that keep the engine's state.
//!
//! Queries are written once, against [`sql::Connection`]. One [`Writer`] serves the engine; any number of
//! [`Reader`]s answer lists beside it, and see only what has been committed.

mod backup;
mod identities;
mod leases;
mod log;
mod members;
mod memory;
mod migration;
mod postgres;
mod provenance;
mod reader;
mod records;
mod results;
mod rows;
mod schema;
mod sql;
mod sqlite;
mod summary;
mod task_list;
mod wal;
mod writer;

pub use memory::InMemory;
pub use postgres::{Election, Leadership, Observed, Postgres};
pub use reader::Reader;
pub use schema::FORMAT_VERSION;
pub use sqlite::SqliteFile;
pub use writer::Writer;

use scalebox_engine::Stored;

/// Where a store is.
#[derive(Clone)]
pub enum Location {
    Sqlite(SqliteFile),
    Postgres(Box<Postgres>),
}

impl Location {
    pub fn reader(&self) -> Stored<Reader> {
        match self {
            Self::Sqlite(file) => file.reader(),
            Self::Postgres(database) => database.reader(),
        }
    }
}

/// As `--store` takes it, with no password.
impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Sqlite(file) => file.path.display().fmt(f),
            Self::Postgres(database) => database.fmt(f),
        }
    }
}
