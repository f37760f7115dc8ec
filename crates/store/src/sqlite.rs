//! SQLite: opening a store, checking its format, and running the queries.

use crate::log::Log;
use crate::schema::{self, FORMAT_VERSION};
use crate::sql::{Columns, Connection, Row, Value};
use crate::{Reader, Writer};
use rusqlite::config::DbConfig;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{ErrorCode, OpenFlags, ToSql, ffi};
use scalebox_engine::{StoreError, Stored};
use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

const CACHED_STATEMENTS: usize = 128;
const FOREIGN: &str = "it holds no state of a scalebox server";
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct SqliteFile {
    pub path: PathBuf,
    /// On a network file system the log's index stays in this process's memory and no other process may open the
    /// file, because shared mappings are not coherent between clients.
    pub exclusive: bool,
}

fn failed(error: rusqlite::Error) -> StoreError {
    let advice = "stop the server, move the file and its -wal file aside, and restore a backup";
    StoreError(if is_damage(&error) { format!("it is damaged ({error}): {advice}") } else { error.to_string() })
}

fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

impl SqliteFile {
    pub fn writer(&self) -> Stored<Writer> {
        let connection = self.open(OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE)?;
        let version = format_of(&connection)?;
        if version == 0 {
            // It cannot be turned on later. With it, a deleted app's space goes back to the file system.
            connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL").map_err(failed)?;
        }
        let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 33554432;
                        PRAGMA wal_autocheckpoint = 2000; PRAGMA cache_size = -16384; PRAGMA temp_store = MEMORY;";
        connection.execute_batch(settings).map_err(failed)?;
        create_schema(&connection, version)?;
        // SQLite makes the log at the first read.
        format_of(&connection)?;
        let log = Log::open(&self.path).map_err(|error| StoreError(format!("its log cannot be opened: {error}")))?;
        Ok(Writer::new(upgraded(Sqlite::boxed(connection, Some(log)), version)?))
    }

    pub fn reader(&self) -> Stored<Reader> {
        // A read-only connection would not share the exclusive lock of its own process.
        let connection = self.open(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.execute_batch("PRAGMA query_only = ON").map_err(failed)?;
        Ok(Reader::new(Sqlite::boxed(connection, None)))
    }

    /// For a file that nothing else has open, with no log beside it.
    pub(crate) fn backup(&self) -> Stored<Box<dyn Connection>> {
        let connection = self.open(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        create_schema(&connection, format_of(&connection)?)?;
        Ok(Sqlite::boxed(connection, None))
    }

    pub(crate) fn checked_backup(&self) -> Stored<Box<dyn Connection>> {
        let connection = self.open(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let verdict = connection.pragma_query_value(None, "quick_check", |row| row.get::<_, String>(0));
        match verdict.unwrap_or_else(|error| error.to_string()) {
            verdict if verdict != "ok" => Err(StoreError(format!("it is damaged: {verdict}"))),
            _ => match format_of(&connection)? {
                0 => Err(StoreError(FOREIGN.into())),
                version => upgraded(Sqlite::boxed(connection, None), version),
            },
        }
    }

    fn open(&self, flags: OpenFlags) -> Stored<rusqlite::Connection> {
        let vfs = if self.exclusive { "unix-excl" } else { "unix" };
        let flags = flags | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        connect(|| rusqlite::Connection::open_with_flags_and_vfs(&self.path, flags, vfs))
    }
}

pub(crate) fn open_in_memory() -> Stored<Box<dyn Connection>> {
    let connection = connect(rusqlite::Connection::open_in_memory)?;
    create_schema(&connection, 0)?;
    Ok(Sqlite::boxed(connection, None))
}

fn connect(open: impl FnOnce() -> rusqlite::Result<rusqlite::Connection>) -> Stored<rusqlite::Connection> {
    static CONFIGURED: Once = Once::new();
    // Counting its memory makes SQLite take a lock for every allocation.
    // SAFETY: every connection is opened here, so no other thread is in SQLite yet. If one had been, this is refused.
    CONFIGURED.call_once(|| _ = unsafe { ffi::sqlite3_config(ffi::SQLITE_CONFIG_MEMSTATUS, 0) });
    let connection = open().map_err(failed)?;
    // Without stable plans, a statement is compiled again whenever a parameter could select a partial index.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).map_err(failed)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    Ok(connection)
}

/// 0 for an empty file. Another program's database is refused.
fn format_of(connection: &rusqlite::Connection) -> Stored<i64> {
    let sql = "SELECT (SELECT * FROM pragma_user_version), count(*) = 0 OR max(name = 'identities_sealed') \
               FROM sqlite_schema";
    match connection.query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?))).map_err(failed)? {
        (version, true) => schema::check_format(version),
        (_, false) => Err(StoreError(FOREIGN.into())),
    }
}

/// Makes the schema in an empty file.
fn create_schema(connection: &rusqlite::Connection, version: i64) -> Stored<()> {
    if version == 0 {
        let schema = schema::for_sqlite();
        connection
            .execute_batch(&format!("BEGIN; {schema} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"))
            .map_err(failed)?;
    }
    Ok(())
}

fn upgraded(database: Box<dyn Connection>, version: i64) -> Stored<Box<dyn Connection>> {
    if (1..FORMAT_VERSION).contains(&version) {
        database.begin()?;
        crate::migration::upgrade(&*database, version, str::to_owned, &schema::views_for_sqlite())?;
        database.execute(&format!("PRAGMA user_version = {FORMAT_VERSION}"), &[])?;
        database.commit()?;
    }
    Ok(database)
}

struct Sqlite {
    connection: rusqlite::Connection,
    log: Option<Log>,
    /// Once damage has shown, nothing more is committed: it could spread, and what is acknowledged might not last.
    damage: OnceCell<String>,
}

impl Sqlite {
    fn boxed(connection: rusqlite::Connection, log: Option<Log>) -> Box<dyn Connection> {
        Box::new(Self { connection, log, damage: OnceCell::new() })
    }

    fn failed(&self, error: rusqlite::Error) -> StoreError {
        if is_damage(&error) { StoreError(self.damage.get_or_init(|| failed(error).0).clone()) } else { failed(error) }
    }
}

/// SQLite empties the log when the last connection closes, and a reader's thread may still hold one as the process ends.
impl Drop for Sqlite {
    fn drop(&mut self) {
        if self.log.is_some() && self.damage.get().is_none() {
            self.shrink_files();
        }
    }
}

impl Connection for Sqlite {
    fn commit(&self) -> Stored<()> {
        if let Some(damage) = self.damage.get() {
            return Err(StoreError(damage.clone()));
        }
        self.execute("COMMIT", &[])?;
        self.log.iter().for_each(Log::make_room);
        Ok(())
    }

    fn execute(&self, sql: &str, parameters: &[Value]) -> Stored<usize> {
        self.connection
            .prepare_cached(sql)
            .and_then(|mut statement| statement.execute(rusqlite::params_from_iter(parameters)))
            .map_err(|error| self.failed(error))
    }

    fn scan(&self, sql: &str, parameters: &[Value], take: &mut dyn FnMut(Row) -> Stored<bool>) -> Stored<()> {
        let failed = |error| self.failed(error);
        let mut statement = self.connection.prepare_cached(sql).map_err(failed)?;
        let mut rows = statement.query(rusqlite::params_from_iter(parameters)).map_err(failed)?;
        while let Some(row) = rows.next().map_err(failed)?
            && take(Row::new(row))?
        {}
        Ok(())
    }

    fn release_space(&self) -> Stored<bool> {
        let free_pages = || self.connection.pragma_query_value(None, "freelist_count", |row| row.get::<_, i64>(0));
        let before = free_pages().map_err(failed)?;
        self.scan("PRAGMA incremental_vacuum(2048)", &[], &mut |_| Ok(true))?;
        Ok([0, before].contains(&free_pages().map_err(failed)?))
    }

    fn shrink_files(&self) -> bool {
        // It must not wait for readers.
        let _ = self.connection.busy_timeout(Duration::ZERO);
        let is_blocked = self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0));
        let _ = self.connection.busy_timeout(BUSY_TIMEOUT);
        is_blocked != Ok(true)
    }

    /// This much of a row lies in a b-tree page of 4 KiB, and leaves copies when pages are balanced. The rest is in
    /// overflow pages of its own.
    fn unshredded_bytes(&self) -> usize {
        1024
    }

    fn shredding(&self, write: &mut dyn FnMut() -> Stored<()>) -> Stored<()> {
        // Were it always on, deleting an app would write all its pages again.
        let set = |is_on: bool| self.connection.pragma_update(None, "secure_delete", is_on).map_err(failed);
        set(true)?;
        write().and(set(false))
    }
}

impl ToSql for Value<'_> {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        match *self {
            Self::Null => parameter.assign_null(),
            Self::Integer(value) => parameter.assign_int(value),
            Self::Real(value) => parameter.assign_real(value),
            Self::Text(value) => parameter.assign_transient_text(value),
            Self::Blob(value) => parameter.assign_transient_blob(value),
        }
    }
}

impl Columns for rusqlite::Row<'_> {
    fn count(&self) -> usize {
        self.as_ref().column_count()
    }

    fn column(&self, index: usize) -> Stored<Value<'_>> {
        Ok(match self.get_ref(index).map_err(failed)? {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(value) => Value::Integer(value),
            ValueRef::Real(value) => Value::Real(value),
            ValueRef::Text(value) => Value::Text(str::from_utf8(value).map_err(|error| StoreError(error.to_string()))?),
            ValueRef::Blob(value) => Value::Blob(value),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use scalebox_engine::Store;

    #[test]
    fn only_committed_writes_outlive_the_connection() {
        for exclusive in [false, true] {
            let directory = tempfile::tempdir().unwrap();
            let file = SqliteFile { path: directory.path().join("state.db"), exclusive };
            let mut store = file.writer().unwrap();
            store.put_document("kind", "kept", Some("1")).unwrap();
            store.commit().unwrap();
            store.put_document("kind", "lost", Some("2")).unwrap();
            assert_eq!(store.documents("kind").unwrap().len(), 2);
            let events = scalebox_protocol::Read::Events { app: None, task: None, after: 0 };
            assert_eq!(file.reader().unwrap().read(events, None), Ok(scalebox_protocol::Reply::Events(Vec::new())));
            drop(store);
            assert_eq!(file.writer().unwrap().documents("kind").unwrap(), [("kept".into(), "1".into())]);
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_left_untouched() {
        let directory = tempfile::tempdir().unwrap();
        let file = SqliteFile { path: directory.path().join("state.db"), exclusive: false };
        drop(file.writer().unwrap());
        rusqlite::Connection::open(&file.path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let before = std::fs::read(&file.path).unwrap();
        let error = file.writer().err().unwrap().to_string();
        assert!(error.contains("version 99") && error.contains(&format!("up to {FORMAT_VERSION}")), "{error}");
        assert_eq!(std::fs::read(&file.path).unwrap(), before);
    }
}
