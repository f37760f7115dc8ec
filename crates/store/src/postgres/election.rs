//! Who leads, as the database knows it.
//!
//! The `leader` row names a server and an epoch, and every transaction that writes checks that epoch: this alone keeps
//! the state safe. The rest tells the others when to take over. A server's sessions hold an advisory lock on its id,
//! which shows at once that it has died, and it counts beats, which shows that it has frozen or been cut off.

use super::connection::Database;
use super::session::Session;
use super::{Postgres, values};
use crate::schema::{self, FORMAT_VERSION};
use crate::sql::Connection;
use crate::sql::{Row, Value, values};
use scalebox_engine::{StoreError, Stored};
use std::time::Duration;

/// The first half of the keys of our advisory locks. The second is a server's id, or 0 for making the schema.
const LOCKS: i32 = 0x5343_4258;
const TIMEOUT: Duration = Duration::from_secs(10);
/// Servers that have gone stay known, since they may come back.
const MOST_SERVERS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leadership {
    pub epoch: i64,
    pub server: i32,
}

#[derive(Clone, PartialEq)]
pub struct Observed {
    pub leader: Leadership,
    /// None if the leader has no session.
    pub leader_beats: Option<i64>,
    /// Where each server listens.
    pub addresses: Vec<String>,
    pub secret: String,
    /// Of the certificate, once a leader has listened.
    pub fingerprint: Option<String>,
}

/// One server's session for the election. After any error, join again.
pub struct Election {
    session: Session,
    server: i32,
}

pub(super) fn mark_session(session: &Session, server: i32) -> Stored<()> {
    session.run_script(&format!("SELECT pg_advisory_lock_shared({LOCKS}, {server})"))
}

/// Finds the sessions of the server whose id is `server`.
fn sessions_of(server: &str) -> String {
    format!(
        "FROM pg_locks WHERE locktype = 'advisory' AND classid = {LOCKS} AND objid::bigint = {server} AND objsubid = 2 \
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )
}

impl Election {
    /// Makes the schema if the database has none. `server` is positive, and this process's alone.
    pub fn join(database: &Postgres, server: i32, addresses: &[String]) -> Stored<Self> {
        Session::check_own_sessions(database, TIMEOUT)?;
        let election = Self { session: Session::open(database, Some(TIMEOUT))?, server };
        election.prepare_schema(database)?;
        mark_session(&election.session, server)?;
        let (session, addresses) = (&election.session, addresses.join(","));
        let forget = format!(
            "DELETE FROM servers WHERE id NOT IN (?1, (SELECT server FROM leader)) AND NOT EXISTS (SELECT {}) \
             AND (addresses IN ('', ?2) OR id IN (SELECT id FROM servers ORDER BY seen DESC OFFSET {MOST_SERVERS}))",
            sessions_of("servers.id")
        );
        session.query(&forget, values![server, addresses.as_str()])?;
        let enter = "INSERT INTO servers VALUES (?1, ?2, 0, now()) ON CONFLICT DO NOTHING";
        session.query(enter, values![server, addresses.as_str()])?;
        session.run_script("SET lock_timeout = '1s'")?;
        Ok(election)
    }

    fn one<T>(&self, sql: &str, parameters: &[Value], read: impl FnOnce(Row) -> Stored<T>) -> Stored<T> {
        let rows = self.session.query(sql, parameters)?.rows;
        values::read(rows.first().ok_or_else(|| StoreError("a table of the election is empty".into()))?, read)
    }

    fn prepare_schema(&self, database: &Postgres) -> Stored<()> {
        self.session.run_script(&format!("SELECT pg_advisory_lock({LOCKS}, 0)"))?;
        let sql = "SELECT current_setting('server_encoding'), \
                   EXISTS (SELECT FROM pg_namespace WHERE nspname = 'scalebox'), \
                   EXISTS (SELECT FROM pg_tables WHERE schemaname = 'scalebox' AND tablename = 'format')";
        let (encoding, has_schema, has_tables): (String, i32, i32) =
            self.one(sql, &[], |mut row| Ok((row.take()?, row.take()?, row.take()?)))?;
        if has_tables == 1 {
            let version = self.one("SELECT version FROM scalebox.format", &[], |mut row| row.take())?;
            if schema::check_format(version)? < FORMAT_VERSION {
                self.upgrade(database, version)?;
            }
        } else if encoding == "UTF8" || encoding == "SQL_ASCII" {
            // `IF NOT EXISTS` would need the right to create one even where it exists.
            let create = if has_schema == 1 { "" } else { "CREATE SCHEMA scalebox;" };
            let (tables, secret) = (schema::for_postgres(), scalebox_protocol::random_secret());
            self.session.run_script(&format!(
                "{create} {tables} INSERT INTO format VALUES ({FORMAT_VERSION}); UPDATE leader SET secret = '{secret}'"
            ))?;
        } else {
            return Err(StoreError(format!("its encoding is {encoding}; make the database with `createdb -E UTF8`")));
        }
        self.session.run_script(&format!("SELECT pg_advisory_unlock({LOCKS}, 0)"))
    }

    /// A server of the earlier release would go on writing its own format, so none may be left.
    fn upgrade(&self, database: &Postgres, version: i64) -> Stored<()> {
        let sql = format!(
            "SELECT count(*), (SELECT epoch FROM leader) FROM servers WHERE EXISTS (SELECT {})",
            sessions_of("servers.id")
        );
        let (running, epoch): (u64, i64) = self.one(&sql, &[], |mut row| Ok((row.take()?, row.take()?)))?;
        if running > 0 {
            return Err(StoreError(format!(
                "it has format version {version}, and is in use by {} of an earlier release: stop every one, standbys \
                 too, and then start this one",
                scalebox_model::counted(running, "server")
            )));
        }
        let store = Database::new(Session::open(database, None)?, Some(epoch));
        store.begin()?;
        crate::migration::upgrade(&store, version, schema::in_postgres_types, &schema::views_for_postgres())?;
        store.execute("UPDATE format SET version = ?1", values![FORMAT_VERSION])?;
        store.commit()
    }

    /// Shows that this server is alive, and looks at the others. If that fails, so do the server's other sessions: they
    /// have no time limit of their own, and would wait for ever on a database that has frozen.
    pub fn beat(&self) -> Stored<Observed> {
        self.beat_and_look().inspect_err(|_| self.session.cut_all())
    }

    fn beat_and_look(&self) -> Stored<Observed> {
        let sql = format!(
            "WITH beat AS (UPDATE servers SET beats = beats + 1, seen = now() WHERE id = ?1) \
             SELECT epoch, server, (SELECT beats FROM servers WHERE id = server AND EXISTS (SELECT {})), \
             (SELECT string_agg(addresses, ',' ORDER BY id) FROM servers), secret, \
             (SELECT value FROM documents WHERE kind = 'identity' AND key = 'fingerprint'), \
             set_config('synchronous_commit', 'off', true) FROM leader",
            sessions_of("server")
        );
        self.one(&sql, values![self.server], |mut row| {
            let (leader, leader_beats) = (Leadership { epoch: row.take()?, server: row.take()? }, row.take()?);
            let addresses = row.take::<Option<&str>>()?.unwrap_or_default().split(',');
            let addresses = addresses.filter(|address| !address.is_empty()).map(Into::into).collect();
            Ok(Observed { leader, leader_beats, addresses, secret: row.take()?, fingerprint: row.take()? })
        })
    }

    /// None if another server was quicker. The old leader's sessions are ended first, because one that froze in a
    /// transaction holds the epoch, and again afterwards, so that it reads nothing of its successor's.
    pub fn take_over(&self, from: Leadership) -> Stored<Option<Leadership>> {
        let end_sessions = format!(
            "SELECT count(pg_terminate_backend(pid)) {} AND pid <> pg_backend_pid() \
             AND (SELECT epoch FROM leader) = ?2",
            sessions_of("?1")
        );
        self.session.query(&end_sessions, values![from.server, from.epoch])?;
        let sql = "UPDATE leader SET epoch = epoch + 1, server = ?1 WHERE epoch = ?2";
        if self.session.query(sql, values![self.server, from.epoch])?.changed == 0 {
            return Ok(None);
        }
        self.session.query(&end_sessions, values![from.server, from.epoch + 1])?;
        Ok(Some(Leadership { epoch: from.epoch + 1, server: self.server }))
    }
}
