//! The engine's view of the store. A transaction begins with the batch's first write.

pub(crate) mod graph;
mod history;
mod outputs;
mod shared;
mod tasks;

use crate::identities::Identities;
use crate::sql::{Connection, Value, values};
use crate::summary::SaveDue;
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::{Reply, RequestId};
use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;

const PUT_DOCUMENT: &str =
    "INSERT INTO documents VALUES (?1, ?2, ?3) ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value";
const DELETE_DOCUMENT: &str = "DELETE FROM documents WHERE kind = ?1 AND key = ?2";

type Fronts = BTreeMap<Lane, (Vec<u8>, TaskId)>;

pub struct Writer {
    database: Box<dyn Connection>,
    in_transaction: bool,
    /// Loaded when first needed, so that a restart does not wait for it.
    identities: RefCell<Option<Identities>>,
    summaries_due: BTreeMap<AppId, SaveDue>,
    shrinks_after_commit: bool,
    /// No ready task of a lane sorts before these. PostgreSQL's index keeps those that have left until a vacuum, and
    /// a search that starts here need not pass them.
    fronts: RefCell<BTreeMap<ModuleId, Fronts>>,
}

impl Writer {
    pub(crate) fn new(database: Box<dyn Connection>) -> Self {
        Self {
            database,
            in_transaction: false,
            identities: RefCell::default(),
            fronts: RefCell::default(),
            summaries_due: BTreeMap::new(),
            // The last server may have been killed with an erased secret still in its log.
            shrinks_after_commit: true,
        }
    }

    pub(crate) fn identities(&self) -> Stored<RefMut<'_, Identities>> {
        let mut identities = self.identities.borrow_mut();
        if identities.is_none() {
            *identities = Some(Identities::load(&*self.database)?);
        }
        Ok(RefMut::map(identities, |identities| identities.as_mut().expect("it was just loaded")))
    }

    pub(crate) fn transaction(&mut self) -> Stored<&(dyn Connection + 'static)> {
        if !self.in_transaction {
            self.database.begin()?;
            self.in_transaction = true;
        }
        Ok(&*self.database)
    }

    fn write(&mut self, sql: &str, parameters: &[Value]) -> Stored<usize> {
        self.transaction()?.execute(sql, parameters)
    }

    fn write_row(&mut self, sql: &str, key_columns: usize, parameters: &[Value]) -> Stored<()> {
        self.transaction()?.write_row(sql, key_columns, parameters)
    }

    /// A spec holds its submitter's secrets, so the one that is replaced must stay in no free page and in no log.
    fn put_spec(&mut self, key: &str, spec: Option<&str>) -> Stored<()> {
        self.shrinks_after_commit |= self.document(SPECS, key)?.is_some();
        let database = self.transaction()?;
        let padded = spec.map(|spec| database.padded_for_shredding(spec));
        database.shredding(&mut || match padded.as_deref() {
            Some(spec) => database.write_row(PUT_DOCUMENT, 2, values![SPECS, key, spec]),
            None => database.write_row(DELETE_DOCUMENT, 2, values![SPECS, key]),
        })
    }

    /// Writes `value` after the `key` columns, or with None deletes the row.
    fn put(&mut self, upsert: &str, delete: &str, key: &[Value], value: Option<Value>) -> Stored<()> {
        match value {
            Some(value) => self.write_row(upsert, key.len(), &[key, &[value]].concat()),
            None => self.write_row(delete, key.len(), key),
        }
    }
}

impl Store for Writer {
    fn has_writes(&self) -> bool {
        self.in_transaction
    }

    fn commit(&mut self) -> Stored<()> {
        if self.in_transaction {
            self.database.commit()?;
            self.in_transaction = false;
        }
        self.shrinks_after_commit = self.shrinks_after_commit && !self.database.shrink_files();
        Ok(())
    }

    fn rollback(&mut self) {
        self.identities.take();
        self.fronts.take();
        if std::mem::take(&mut self.in_transaction) {
            // The error that brought us here may have ended the transaction already.
            let _ = self.database.rollback();
        }
    }

    fn documents(&self, kind: &str) -> Stored<Vec<(String, String)>> {
        self.database.all("SELECT key, value FROM documents WHERE kind = ?1", values![kind], |mut row| {
            Ok((row.take()?, row.take()?))
        })
    }

    fn document(&self, kind: &str, key: &str) -> Stored<Option<String>> {
        let sql = "SELECT value FROM documents WHERE kind = ?1 AND key = ?2";
        self.database.one(sql, values![kind, key], |mut row| row.take())
    }

    fn put_document(&mut self, kind: &str, key: &str, value: Option<&str>) -> Stored<()> {
        if kind == SPECS {
            return self.put_spec(key, value);
        }
        self.put(PUT_DOCUMENT, DELETE_DOCUMENT, values![kind, key], value.map(Into::into))
    }

    fn answer(&self, generation: u64, id: RequestId) -> Stored<Option<Reply>> {
        let sql = "SELECT reply FROM answers WHERE generation = ?1 AND id = ?2 \
                   UNION ALL SELECT reply FROM answers WHERE generation = ?1 - 1 AND id = ?2";
        self.database.one(sql, values![generation, &id.0[..]], |mut row| row.take_json())
    }

    fn put_answer(&mut self, generation: u64, id: RequestId, reply: &Reply) -> Stored<()> {
        let reply = serde_json::to_string(reply)?;
        self.write_row("INSERT INTO answers VALUES (?1, ?2, ?3)", 0, values![generation, &id.0[..], reply.as_str()])
    }

    fn forget_answers(&mut self, before_generation: u64, limit: usize) -> Stored<bool> {
        let sql = "DELETE FROM answers WHERE (generation, id) IN (SELECT generation, id FROM answers WHERE generation < ?1 LIMIT ?2)";
        Ok(self.write(sql, values![before_generation, limit as u64])? < limit)
    }

    fn purge_app(&mut self, app: AppId, limit: usize) -> Stored<bool> {
        // With each table's key, and how many ordinary rows one of its rows may weigh.
        const TABLES: &[(&str, &str, usize)] = &[
            ("tasks", "id", 1),
            ("attempts", "seq", 2),
            ("output_chunks", "attempt, number", 64),
            ("identity_runs", "module, run", 128),
            ("identity_buckets", "module, run, bucket", 2),
            ("graph_lists", "app, list, task", 1),
            ("graph_records", "app, node", 1),
            ("vtasks", "id", 1),
            ("semaphores", "app, vtask, name", 1),
            ("variables", "app, vtask, name", 2),
            ("calls", "app, task, digest, occurrence", 1),
            ("outbox", "app, server, number", 1),
            ("events", "id", 1),
            ("summaries", "app", 1),
            ("modules", "id", 1),
        ];
        self.identities()?.forget_app(app);
        self.summaries_due.remove(&app);
        self.fronts.take();
        for (table, key, weight) in TABLES {
            let limit = (limit / weight).max(1);
            let sql =
                format!("DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE app = ?1 LIMIT ?2)");
            if self.write(&sql, values![app, limit as u64])? == limit {
                return self.database.release_space().map(|_| false);
            }
        }
        let is_all = self.database.release_space()?;
        self.shrinks_after_commit |= is_all;
        Ok(is_all)
    }
}
