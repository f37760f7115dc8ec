//! A store in memory whose disk can be made to fill, for the simulator: a rollback is its crash.

use crate::sql::{Connection, Row, Value};
use crate::{Reader, Writer, sqlite};
use scalebox_engine::{StoreError, Stored};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Its writers and readers share one connection, so they all see a batch that is not committed yet.
#[derive(Clone)]
pub struct InMemory(Arc<Mutex<Disk>>);

struct Disk {
    database: Box<dyn Connection>,
    statements_left: Option<u32>,
    reads_left: Option<u32>,
}

impl InMemory {
    pub fn new() -> Stored<Self> {
        Ok(Self(Arc::new(Mutex::new(Disk {
            database: sqlite::open_in_memory()?,
            statements_left: None,
            reads_left: None,
        }))))
    }

    pub fn writer(&self) -> Writer {
        Writer::new(Box::new(self.clone()))
    }

    pub fn reader(&self) -> Reader {
        Reader::new(Box::new(self.clone()))
    }

    /// Writes and commits fail once this many more have been made. None lifts the limit. Gives the one before.
    pub fn fill_after(&self, statements: Option<u32>) -> Option<u32> {
        std::mem::replace(&mut self.disk().statements_left, statements)
    }

    /// One read fails once this many more have been made. Gives the count before, which is None after that failure.
    pub fn fail_read_after(&self, reads: Option<u32>) -> Option<u32> {
        std::mem::replace(&mut self.disk().reads_left, reads)
    }

    /// Drops what is not committed, whichever writer wrote it.
    pub fn roll_back(&self) {
        let _no_transaction = self.disk().database.rollback();
    }

    /// Puts what `other` holds in the place of all that this one does, even if its disk is full.
    pub fn copy_from(&self, other: &Self) -> Stored<()> {
        self.roll_back();
        let (from, to) = (&other.disk().database, &self.disk().database);
        to.begin()?;
        crate::backup::copy(&**from, &**to)?;
        to.commit()
    }

    fn disk(&self) -> MutexGuard<'_, Disk> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Connection for InMemory {
    fn commit(&self) -> Stored<()> {
        self.execute("COMMIT", &[]).map(drop)
    }

    fn execute(&self, sql: &str, parameters: &[Value]) -> Stored<usize> {
        let mut disk = self.disk();
        if let Some(left) = disk.statements_left.as_mut().filter(|_| sql != "ROLLBACK") {
            *left = left.checked_sub(1).ok_or_else(|| StoreError("database or disk is full".into()))?;
        }
        disk.database.execute(sql, parameters)
    }

    fn scan(&self, sql: &str, parameters: &[Value], take: &mut dyn FnMut(Row) -> Stored<bool>) -> Stored<()> {
        let mut disk = self.disk();
        if let Some(left) = disk.reads_left.take() {
            disk.reads_left = Some(left.checked_sub(1).ok_or_else(|| StoreError("disk I/O error".into()))?);
        }
        disk.database.scan(sql, parameters, take)
    }
}
