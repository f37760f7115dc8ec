//! Semaphores, variables, queues and the record of calls.

use super::Writer;
use crate::sql::values;
use scalebox_engine::*;
use scalebox_model::*;
use std::collections::BTreeMap;
use std::sync::LazyLock;

const NAMES_PER_READ: usize = 64;
/// Sorts after every name that starts with the text that it is appended to, short of one that goes on with it.
const LAST_CHARACTER: char = char::MAX;

impl SharedStore for Writer {
    fn semaphore(&self, owner: Owner, name: &str) -> Stored<Option<i64>> {
        let sql = "SELECT value FROM semaphores WHERE app = ?1 AND vtask = ?2 AND name = ?3";
        self.database.one(sql, values![owner.app, owner.vtask, name], |mut row| row.take())
    }

    fn semaphores_named(&self, owner: Owner, names: &[&str]) -> Stored<BTreeMap<String, i64>> {
        static SQL: LazyLock<String> = LazyLock::new(|| {
            let names: Vec<_> = (3..).take(NAMES_PER_READ).map(|number| format!("?{number}")).collect();
            format!(
                "SELECT name, value FROM semaphores WHERE app = ?1 AND vtask = ?2 AND name IN ({})",
                names.join(",")
            )
        });
        let ((groups, rest), mut found) = (names.as_chunks::<NAMES_PER_READ>(), BTreeMap::new());
        for group in groups {
            let parameters = [values![owner.app, owner.vtask], &group.map(Into::into)[..]].concat();
            found.extend(self.database.all(&SQL, &parameters, |mut row| Ok((row.take()?, row.take::<i64>()?)))?);
        }
        for name in rest {
            found.extend(self.semaphore(owner, name)?.map(|value| (name.to_string(), value)));
        }
        Ok(found)
    }

    fn put_semaphore(&mut self, owner: Owner, name: &str, value: Option<i64>) -> Stored<()> {
        self.put(
            "INSERT INTO semaphores (app, vtask, name, value) VALUES (?1, ?2, ?3, ?4) \
             ON CONFLICT (app, vtask, name) DO UPDATE SET value = excluded.value",
            "DELETE FROM semaphores WHERE app = ?1 AND vtask = ?2 AND name = ?3",
            values![owner.app, owner.vtask, name],
            value.map(Into::into),
        )
    }

    fn create_semaphore(&mut self, owner: Owner, name: &str, value: i64, serial: u64) -> Stored<()> {
        let sql = "INSERT INTO semaphores VALUES (?1, ?2, ?3, ?4, ?5) \
                   ON CONFLICT (app, vtask, name) DO UPDATE SET value = excluded.value, serial = excluded.serial";
        self.write_row(sql, 3, values![owner.app, owner.vtask, name, value, serial])
    }

    fn semaphore_serial(&self, owner: Owner, name: &str) -> Stored<Option<u64>> {
        let sql = "SELECT serial FROM semaphores WHERE app = ?1 AND vtask = ?2 AND name = ?3";
        self.database.one(sql, values![owner.app, owner.vtask, name], |mut row| row.take())
    }

    fn first_semaphores(&self, owner: Owner, prefix: &str, limit: usize) -> Stored<Vec<(String, i64)>> {
        let sql =
            "SELECT name, value FROM semaphores WHERE app = ?1 AND vtask = ?2 AND name BETWEEN ?3 AND ?4 ORDER BY name";
        let last = format!("{prefix}{LAST_CHARACTER}");
        self.database.first(limit, sql, values![owner.app, owner.vtask, prefix, last.as_str()], |mut row| {
            Ok((row.take()?, row.take()?))
        })
    }

    fn variable(&self, owner: Owner, name: &str) -> Stored<Option<String>> {
        let sql = "SELECT value FROM variables WHERE app = ?1 AND vtask = ?2 AND name = ?3";
        self.database.one(sql, values![owner.app, owner.vtask, name], |mut row| row.take())
    }

    fn put_variable(&mut self, owner: Owner, name: &str, value: Option<&str>) -> Stored<()> {
        self.put(
            "INSERT INTO variables VALUES (?1, ?2, ?3, ?4) \
             ON CONFLICT (app, vtask, name) DO UPDATE SET value = excluded.value",
            "DELETE FROM variables WHERE app = ?1 AND vtask = ?2 AND name = ?3",
            values![owner.app, owner.vtask, name],
            value.map(Into::into),
        )
    }

    fn variables(&self, owner: Owner, prefix: &str, take: &mut dyn FnMut(&str, &str) -> bool) -> Stored<()> {
        let sql =
            "SELECT name, value FROM variables WHERE app = ?1 AND vtask = ?2 AND name BETWEEN ?3 AND ?4 ORDER BY name";
        let last = format!("{prefix}{LAST_CHARACTER}");
        let range = values![owner.app, owner.vtask, prefix, last.as_str()];
        self.database.scan(sql, range, &mut |mut row| Ok(take(row.take()?, row.take()?)))
    }

    fn clear_shared(&mut self, owner: Owner) -> Stored<()> {
        self.write("DELETE FROM semaphores WHERE app = ?1 AND vtask = ?2", values![owner.app, owner.vtask])?;
        self.write("DELETE FROM variables WHERE app = ?1 AND vtask = ?2", values![owner.app, owner.vtask]).map(drop)
    }

    fn queue_front(&self, queue: &str, count: usize) -> Stored<Vec<QueueItem>> {
        let sql = "SELECT priority, seq, value FROM queue_items WHERE queue = ?1 ORDER BY priority DESC, seq";
        self.database.first(count, sql, values![queue], |mut row| {
            Ok(QueueItem { queue: queue.into(), priority: row.take()?, seq: row.take()?, value: row.take()? })
        })
    }

    fn purge_queue(&mut self, queue: &str) -> Stored<()> {
        self.write("DELETE FROM queue_items WHERE queue = ?1", values![queue]).map(drop)
    }

    fn push_item(&mut self, item: &QueueItem) -> Stored<()> {
        let values = values![item.seq, item.queue.as_str(), item.priority, item.value.as_str()];
        self.write_row("INSERT INTO queue_items VALUES (?1, ?2, ?3, ?4)", 1, values)
    }

    fn remove_item(&mut self, item: &QueueItem) -> Stored<()> {
        self.write_row("DELETE FROM queue_items WHERE seq = ?1", 1, values![item.seq])
    }

    fn call(&self, app: AppId, task: TaskId, key: &CallKey) -> Stored<Option<CallRecord>> {
        let sql = "SELECT record FROM calls WHERE app = ?1 AND task = ?2 AND digest = ?3 AND occurrence = ?4";
        self.database.one(sql, values![app, task, &key.digest[..], key.occurrence], |mut row| row.take_json())
    }

    fn calls(&self, app: AppId, task: TaskId) -> Stored<Vec<(CallKey, CallRecord)>> {
        let sql = "SELECT digest, occurrence, record FROM calls WHERE app = ?1 AND task = ?2";
        self.database.all(sql, values![app, task], |mut row| {
            let digest = row
                .take::<&[u8]>()?
                .try_into()
                .map_err(|_| StoreError("a call's digest has the wrong length".into()))?;
            Ok((CallKey { digest, occurrence: row.take()? }, row.take_json()?))
        })
    }

    fn put_call(&mut self, app: AppId, task: TaskId, key: &CallKey, record: Option<&CallRecord>) -> Stored<()> {
        self.put(
            "INSERT INTO calls VALUES (?1, ?2, ?3, ?4, ?5) \
             ON CONFLICT (app, task, digest, occurrence) DO UPDATE SET record = excluded.record",
            "DELETE FROM calls WHERE app = ?1 AND task = ?2 AND digest = ?3 AND occurrence = ?4",
            values![app, task, &key.digest[..], key.occurrence],
            record.map(serde_json::to_string).transpose()?.as_deref().map(Into::into),
        )
    }
}
