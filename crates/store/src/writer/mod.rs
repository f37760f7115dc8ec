//! The engine's view of the store. A transaction begins with the batch's first write.

pub(crate) mod graph;
pub(crate) mod history;
mod outputs;
mod pending;
mod ready;
mod shared;
mod tasks;
#[cfg(test)]
mod tests;

use crate::identities::Identities;
use crate::leases::Leases;
use crate::sql::{Connection, Value, values};
use crate::summary::SaveDue;
use pending::Pending;
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::{Reply, RequestId, Summary};
use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};

const PUT_DOCUMENT: &str =
    "INSERT INTO documents VALUES (?1, ?2, ?3) ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value";
const DELETE_DOCUMENT: &str = "DELETE FROM documents WHERE kind = ?1 AND key = ?2";

pub struct Writer {
    database: Box<dyn Connection>,
    in_transaction: bool,
    /// Loaded when first needed, so that a restart does not wait for it.
    identities: RefCell<Option<Identities>>,
    leases: RefCell<Option<Leases>>,
    pending: RefCell<Pending>,
    summaries_due: BTreeMap<AppId, SaveDue>,
    /// The sums of the apps that saved theirs last, kept up to date so that their attempts need not be read again.
    summaries: BTreeMap<AppId, Summary>,
    /// The apps that have lost old tasks since their history was last trimmed.
    thinned: BTreeSet<AppId>,
    shrinks_after_commit: bool,
    /// No ready task of a lane sorts before these. The index keeps those in `leases`, and on PostgreSQL all that have left
    /// until a vacuum. A search that starts here need not pass them.
    fronts: RefCell<BTreeMap<(ModuleId, Lane), ready::Place>>,
}

impl Writer {
    pub(crate) fn new(database: Box<dyn Connection>) -> Self {
        Self {
            database,
            in_transaction: false,
            identities: RefCell::default(),
            leases: RefCell::default(),
            pending: RefCell::default(),
            fronts: RefCell::default(),
            summaries: BTreeMap::new(),
            summaries_due: BTreeMap::new(),
            thinned: BTreeSet::new(),
            // The last server may have been killed with an erased secret still in its log.
            shrinks_after_commit: true,
        }
    }

    pub(crate) fn identities(&self) -> Stored<RefMut<'_, Identities>> {
        loaded(&self.identities, || Identities::load(&*self.database))
    }

    fn leases(&self) -> Stored<RefMut<'_, Leases>> {
        loaded(&self.leases, || Leases::load(&*self.database))
    }

    /// For a query of `tasks`, to which writes may be pending.
    fn up_to_date_tasks(&self) -> Stored<&(dyn Connection + 'static)> {
        self.pending.borrow_mut().write_tasks(&*self.database)?;
        Ok(&*self.database)
    }

    /// The same for `attempts` too.
    fn up_to_date(&self) -> Stored<&(dyn Connection + 'static)> {
        self.pending.borrow_mut().write_attempts(&*self.database)?;
        self.up_to_date_tasks()
    }

    pub(crate) fn transaction(&mut self) -> Stored<&(dyn Connection + 'static)> {
        if !self.in_transaction {
            self.database.begin()?;
            self.in_transaction = true;
        }
        Ok(&*self.database)
    }

    fn write(&mut self, sql: &str, parameters: &[Value]) -> Stored<usize> {
        self.transaction()?;
        self.up_to_date()?.execute(sql, parameters)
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

fn loaded<T>(cell: &RefCell<Option<T>>, load: impl FnOnce() -> Stored<T>) -> Stored<RefMut<'_, T>> {
    let mut value = cell.borrow_mut();
    if value.is_none() {
        *value = Some(load()?);
    }
    Ok(RefMut::map(value, |value| value.as_mut().expect("it was just loaded")))
}

impl Store for Writer {
    fn has_writes(&self) -> bool {
        self.in_transaction
    }

    fn commit(&mut self) -> Stored<()> {
        if self.in_transaction {
            self.up_to_date()?;
            self.leases.get_mut().iter_mut().try_for_each(|leases| leases.save(&*self.database))?;
            self.database.commit()?;
            self.in_transaction = false;
        }
        self.shrinks_after_commit = self.shrinks_after_commit && !self.database.shrink_files();
        Ok(())
    }

    fn rollback(&mut self) {
        self.identities.take();
        self.leases.take();
        self.pending.take();
        self.summaries.clear();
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
            ("provenance", "app, slot, module, first_attempt", 1),
            ("modules", "id", 1),
        ];
        self.identities()?.forget_app(app);
        self.summaries_due.remove(&app);
        self.summaries.remove(&app);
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
