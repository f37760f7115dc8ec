//! Running the store's queries. Writes wait here until a read or the commit needs them, and travel with it.

use super::gathered::Gathered;
use super::session::{Outcome, Session, Step};
use super::values;
use crate::sql::{Connection, Row, Value, values};
use scalebox_engine::Stored;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

const MOST_GATHERED_BYTES: usize = 4 << 20;
const ROWS_PER_LOOK_AT_STATISTICS: usize = 1_000;
/// A scan that may stop early fetches few rows at first, and then more while they are small.
const FIRST_FETCH_ROWS: usize = 16;
const MOST_FETCH_ROWS: usize = 4_096;
const FETCH_BYTES: usize = 2 << 20;

pub(super) struct Database {
    session: Session,
    /// None for a reader.
    epoch: Option<i64>,
    transaction: Cell<Transaction>,
    gathered: RefCell<Gathered>,
    /// By table, since its statistics were last looked at.
    rows_written: RefCell<BTreeMap<String, usize>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Transaction {
    None,
    /// The database hears of it with the first write.
    Unsent,
    Open,
}

impl Database {
    pub fn new(session: Session, epoch: Option<i64>) -> Self {
        Self {
            session,
            epoch,
            transaction: Cell::new(Transaction::None),
            gathered: RefCell::default(),
            rows_written: RefCell::default(),
        }
    }

    /// Sends all that waits and then `last`, in one round trip.
    fn send(&self, last: Option<Step>) -> Stored<Outcome> {
        let (gathered, epoch) = (self.gathered.take(), [Value::from(self.epoch)]);
        let columns: Vec<_> = gathered.groups.iter().map(|group| group.columns()).collect();
        let mut steps = Vec::new();
        if self.transaction.get() == Transaction::Unsent {
            steps.extend([self.session.step("BEGIN", &[])?, self.session.step("SELECT check_epoch(?1)", &epoch)?]);
            self.transaction.set(Transaction::Open);
        }
        for (group, columns) in gathered.groups.iter().zip(&columns) {
            let over_arrays = || Ok(group.over_arrays(&self.session.parameter_types(&group.sql)?));
            let statement = self.session.statement(&format!("many: {}", group.sql), over_arrays)?;
            steps.push(Step { statement, parameters: columns.iter().map(|column| column as _).collect() });
            let mut rows_written = self.rows_written.borrow_mut();
            let rows = rows_written.entry(group.table.clone()).or_default();
            *rows += columns[0].len();
            if *rows >= ROWS_PER_LOOK_AT_STATISTICS {
                *rows = 0;
                steps.push(Step {
                    parameters: vec![&group.table],
                    ..self.session.step("SELECT refresh_statistics(?1)", &[])?
                });
            }
        }
        self.session.run(steps.into_iter().chain(last).collect())
    }

    fn query(&self, sql: &str, parameters: &[Value]) -> Stored<Outcome> {
        let step = self.session.step(sql, parameters)?;
        let needs_writes = self.gathered.borrow().may_affect(sql);
        if needs_writes { self.send(Some(step)) } else { self.session.run(vec![step]) }
    }

    fn read_cursor(&self, take: &mut dyn FnMut(Row) -> Stored<bool>) -> Stored<()> {
        let mut wanted = FIRST_FETCH_ROWS;
        loop {
            let rows = self.session.query_unprepared(&format!("FETCH {wanted} FROM scan"))?;
            if !hand_over(&rows, take)? || rows.len() < wanted {
                return Ok(());
            }
            let bytes: usize = rows.iter().map(tokio_postgres::Row::raw_size_bytes).sum();
            wanted = (wanted * FETCH_BYTES / bytes.max(1)).clamp(1, MOST_FETCH_ROWS.min(wanted * 8));
        }
    }
}

/// Says whether more are wanted.
fn hand_over(rows: &[tokio_postgres::Row], take: &mut dyn FnMut(Row) -> Stored<bool>) -> Stored<bool> {
    for row in rows {
        if !values::read(row, &mut *take)? {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Connection for Database {
    fn execute(&self, sql: &str, parameters: &[Value]) -> Stored<usize> {
        Ok(self.send(Some(self.session.step(sql, parameters)?))?.changed)
    }

    fn write_row(&self, sql: &str, key_columns: usize, parameters: &[Value]) -> Stored<()> {
        self.gathered.borrow_mut().add(sql, key_columns, parameters);
        let is_full = self.gathered.borrow().bytes > MOST_GATHERED_BYTES;
        if is_full { self.send(None).map(drop) } else { Ok(()) }
    }

    fn gathers_rows(&self) -> bool {
        true
    }

    /// A reader's transaction sees one snapshot, as on SQLite.
    fn begin(&self) -> Stored<()> {
        self.transaction.set(if self.epoch.is_some() { Transaction::Unsent } else { Transaction::Open });
        self.epoch.map_or_else(|| self.session.run_script("BEGIN ISOLATION LEVEL REPEATABLE READ"), |_| Ok(()))
    }

    fn commit(&self) -> Stored<()> {
        self.execute("COMMIT", &[])?;
        self.transaction.set(Transaction::None);
        Ok(())
    }

    fn rollback(&self) -> Stored<()> {
        self.gathered.take();
        let is_open = self.transaction.replace(Transaction::None) == Transaction::Open;
        if is_open { self.session.run_script("ROLLBACK") } else { Ok(()) }
    }

    /// A rollback does not undo `setval`, so the numbering only ever moves on.
    fn resume_numbering(&self, table: &str, key: &str) -> Stored<()> {
        let sql = format!(
            "SELECT setval(numbers, GREATEST(nextval(numbers), (SELECT max({key}) FROM {table}))) \
             FROM pg_get_serial_sequence(?1, ?2) AS numbers"
        );
        self.execute(&sql, values![table, key]).map(drop)
    }

    fn fetch(
        &self,
        most: usize,
        sql: &str,
        parameters: &[Value],
        take: &mut dyn FnMut(Row) -> Stored<bool>,
    ) -> Stored<()> {
        let limit = [Value::from(most as u64)];
        let found = self.query(&format!("{sql} LIMIT ?{}", parameters.len() + 1), &[parameters, &limit].concat())?;
        hand_over(&found.rows, take).map(drop)
    }

    fn scan(&self, sql: &str, parameters: &[Value], take: &mut dyn FnMut(Row) -> Stored<bool>) -> Stored<()> {
        // A cursor lives in a transaction.
        let declare = self.session.step(&format!("DECLARE scan NO SCROLL CURSOR FOR {sql}"), parameters)?;
        if self.transaction.get() != Transaction::None {
            self.send(Some(declare))?;
            return self.read_cursor(take).and_then(|()| self.session.run_script("CLOSE scan"));
        }
        let declared = self.session.run(vec![self.session.step("BEGIN", &[])?, declare]);
        declared.and_then(|_| self.read_cursor(take)).and(self.session.run_script("ROLLBACK"))
    }
}
