//! The engine's view of the store. A transaction begins with the batch's first write.

use crate::identities::Identities;
use crate::rows::{differ_only_in_body, lane_text, read_task, select_tasks, with_task_values};
use crate::sql::{Connection, Value, values};
use crate::summary::{self, SaveDue};
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::{NewEvent, Reply, RequestId};
use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// Sorts after every name that starts with the text that it is appended to, short of one that goes on with it.
const LAST_CHARACTER: char = char::MAX;

const INSERT_TASK: &str = "INSERT INTO tasks (id, state, lane, sort_key, vtask, due, attempts, attempt, code, cause, host, \
                           extra, headers, app, module, created, identity, body) VALUES";
const SHARED_TASK_VALUES: &str = "?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16";
const TASKS_PER_INSERT: usize = 64;

static INSERT_ONE_TASK: LazyLock<String> =
    LazyLock::new(|| format!("{INSERT_TASK} (?1, {SHARED_TASK_VALUES}, ?17, ?18)"));

/// For tasks of one list or fan-out, which have consecutive ids and differ only in identity and body.
static INSERT_LIKE_TASKS: LazyLock<String> = LazyLock::new(|| {
    let rows: Vec<_> = (0..TASKS_PER_INSERT)
        .map(|row| format!("(?1 + {row}, {SHARED_TASK_VALUES}, ?{}, ?{})", 17 + 2 * row, 18 + 2 * row))
        .collect();
    format!("{INSERT_TASK} {}", rows.join(", "))
});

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
            shrinks_after_commit: false,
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

    fn note_if_ready(&mut self, task: &Task) {
        if task.state == TaskState::Ready
            && let Some(fronts) = self.fronts.get_mut().get_mut(&task.module)
            && fronts.get(&task.lane).is_some_and(|(sort_key, id)| (&task.sort_key, task.id) < (sort_key, *id))
        {
            fronts.remove(&task.lane);
        }
    }

    fn save_summary(&mut self, app: AppId) -> Stored<()> {
        let record = serde_json::to_string(&summary::current(&*self.database, app)?)?;
        self.summaries_due.insert(app, SaveDue::after_saving(record.len()));
        let sql = "INSERT INTO summaries VALUES (?1, ?2) ON CONFLICT (app) DO UPDATE SET record = excluded.record";
        self.write_row(sql, 1, values![app, record.as_str()])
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
        if std::mem::take(&mut self.shrinks_after_commit) {
            self.database.shrink_files();
        }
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
        self.put(
            "INSERT INTO documents VALUES (?1, ?2, ?3) ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value",
            "DELETE FROM documents WHERE kind = ?1 AND key = ?2",
            values![kind, key],
            value.map(Into::into),
        )
    }

    fn name_module(&mut self, module: ModuleId, app: AppId, name: &str) -> Stored<()> {
        self.write_row("INSERT INTO modules VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING", 0, values![module, app, name])
    }

    fn app_of_module(&self, module: ModuleId) -> Stored<Option<AppId>> {
        self.database.one("SELECT app FROM modules WHERE id = ?1", values![module], |mut row| row.take())
    }

    fn task(&self, id: TaskId) -> Stored<Option<Task>> {
        self.database.one(select_tasks!("WHERE id = ?1"), values![id], read_task)
    }

    fn insert_tasks(&mut self, tasks: &[Task]) -> Stored<()> {
        // Loading reads the newest tasks, so it must come before these are written.
        self.identities()?;
        for alike in tasks.chunk_by(differ_only_in_body) {
            self.note_if_ready(&alike[0]);
            let (groups, rest) =
                if self.database.gathers_rows() { (&[][..], alike) } else { alike.as_chunks::<TASKS_PER_INSERT>() };
            for group in groups {
                with_task_values(&group[0], |shared| {
                    let own = group.iter().flat_map(|task| [task.identity.into(), task.body.0.as_slice().into()]);
                    self.write(&INSERT_LIKE_TASKS, &shared[..16].iter().copied().chain(own).collect::<Vec<_>>())
                })?;
            }
            for task in rest {
                with_task_values(task, |values| self.write_row(&INSERT_ONE_TASK, 1, values))?;
            }
        }
        self.identities()?.add(&*self.database, tasks)
    }

    fn update_task(&mut self, task: &Task) -> Stored<()> {
        let sql = "UPDATE tasks SET state = ?2, lane = ?3, sort_key = ?4, vtask = ?5, due = ?6, attempts = ?7, \
                   attempt = ?8, code = ?9, cause = ?10, host = ?11, extra = ?12, headers = ?13 WHERE id = ?1";
        self.note_if_ready(task);
        with_task_values(task, |values| self.write_row(sql, 1, &values[..13]))
    }

    // `state <> 0` lets a query use the partial index.
    fn ready_tasks(&self, module: ModuleId, lane: &Lane, limit: usize) -> Stored<Vec<Task>> {
        let sql = select_tasks!(
            "WHERE state <> 0 AND module = ?1 AND state = 1 AND lane = ?2 \
             AND (sort_key, id) >= (?3, ?4) ORDER BY sort_key, id"
        );
        let mut fronts = self.fronts.borrow_mut();
        let front = fronts.entry(module).or_default().entry(lane.clone()).or_default();
        let lane = lane_text(lane);
        let tasks =
            self.database.first(limit, sql, values![module, lane.as_str(), front.0.as_slice(), front.1], read_task)?;
        if let Some(first) = tasks.first() {
            *front = (first.sort_key.clone(), first.id);
        }
        Ok(tasks)
    }

    fn tasks_in_state(&self, module: ModuleId, state: TaskState) -> Stored<Vec<Task>> {
        self.database.all(
            select_tasks!("WHERE state <> 0 AND module = ?1 AND state = ?2"),
            values![module, state],
            read_task,
        )
    }

    fn tasks_with_identity(&self, module: ModuleId, identity: i64) -> Stored<Vec<Task>> {
        let ids = self.identities()?.find(&*self.database, module, identity)?;
        ids.into_iter().filter_map(|id| self.task(id).transpose()).collect()
    }

    fn delayed_tasks(&self, limit: usize) -> Stored<Vec<Task>> {
        self.database.first(limit, select_tasks!("WHERE due IS NOT NULL ORDER BY due"), &[], read_task)
    }

    fn next_due(&self, module: ModuleId) -> Stored<Option<Micros>> {
        let sql = "SELECT due FROM tasks WHERE due IS NOT NULL AND module = ?1 ORDER BY due";
        self.database.one(sql, values![module], |mut row| row.take())
    }

    fn scan_tasks(&self, app: AppId, after: TaskId, limit: usize) -> Stored<Vec<(TaskId, ModuleId, TaskState)>> {
        let sql = "SELECT id, module, state FROM tasks WHERE app = ?1 AND id > ?2 ORDER BY id";
        self.database.first(limit, sql, values![app, after], |mut row| Ok((row.take()?, row.take()?, row.take()?)))
    }

    fn vtask_members(&self, vtask: VtaskId) -> Stored<Vec<TaskId>> {
        self.database.all("SELECT id FROM tasks WHERE vtask = ?1 ORDER BY id", values![vtask], |mut row| row.take())
    }

    fn insert_attempt(&mut self, attempt: &AttemptRecord) -> Stored<()> {
        let AttemptRecord { id, app, task, number, slot, outcome, dispatched, recorded, stdout_chunks, .. } = *attempt;
        let Measured { started, duration_us, cpu_us, peak_memory_kb, ref stdout, ref stderr, ref details } =
            attempt.measured;
        let details = details.as_ref().map(serde_json::to_string).transpose()?;
        let sql = "INSERT INTO attempts (id, app, task, number, host, slot, code, cause, dispatched, started, recorded, \
                   duration_us, cpu_us, peak_memory_kb, stdout_chunks, details, stdout, stderr, module, source, \
                   waiting_since) \
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, \
                   ?19, ?20, ?21)";
        let values = values![
            id,
            app,
            task,
            number,
            attempt.host.as_str(),
            slot,
            outcome.code,
            outcome.cause,
            dispatched,
            started,
            recorded,
            duration_us,
            cpu_us,
            peak_memory_kb,
            stdout_chunks,
            details.as_deref(),
            stdout.0.as_slice(),
            stderr.0.as_slice(),
            attempt.module,
            attempt.source.as_deref(),
            attempt.waiting_since,
        ];
        self.write_row(sql, 0, values)?;
        let output_bytes = if outcome.is_success() { 0 } else { stdout.0.len() + stderr.0.len() };
        if self.summaries_due.entry(app).or_default().count_attempt(output_bytes + details.map_or(0, |text| text.len()))
        {
            self.save_summary(app)?;
        }
        Ok(())
    }

    fn put_output_chunk(&mut self, app: AppId, attempt: AttemptId, index: u32, bytes: &[u8]) -> Stored<()> {
        let sql = "INSERT INTO output_chunks VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING";
        self.write_row(sql, 0, values![app, attempt, index, bytes])
    }

    fn insert_event(&mut self, time: WallTime, event: &NewEvent) -> Stored<()> {
        let NewEvent { app, task, slot, code, ref tag, ref level, ref text, ref json } = *event;
        let sql = "INSERT INTO events (time, app, task, slot, tag, level, code, text, json) \
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)";
        self.write_row(
            sql,
            0,
            values![time, app, task, slot, tag.as_str(), level.as_str(), code, text.as_str(), json.as_deref()],
        )
    }

    fn vtask(&self, id: VtaskId) -> Stored<Option<Vtask>> {
        self.database.one("SELECT record FROM vtasks WHERE id = ?1", values![id], |mut row| row.take_json())
    }

    fn put_vtask(&mut self, vtask: &Vtask) -> Stored<()> {
        let sql = "INSERT INTO vtasks VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) \
                   DO UPDATE SET status = excluded.status, record = excluded.record";
        self.write_row(sql, 1, values![vtask.id, vtask.app, vtask.status, serde_json::to_string(vtask)?.as_str()])
    }

    fn vtasks_in_status(&self, app: AppId, status: VtaskStatus, limit: usize) -> Stored<Vec<Vtask>> {
        let sql = "SELECT record FROM vtasks WHERE app = ?1 AND status = ?2 ORDER BY id";
        self.database.first(limit, sql, values![app, status], |mut row| row.take_json())
    }

    fn semaphore(&self, owner: Owner, name: &str) -> Stored<Option<i64>> {
        let sql = "SELECT value FROM semaphores WHERE app = ?1 AND vtask = ?2 AND name = ?3";
        self.database.one(sql, values![owner.app, owner.vtask, name], |mut row| row.take())
    }

    fn put_semaphore(&mut self, owner: Owner, name: &str, value: Option<i64>) -> Stored<()> {
        self.put(
            "INSERT INTO semaphores VALUES (?1, ?2, ?3, ?4) \
             ON CONFLICT (app, vtask, name) DO UPDATE SET value = excluded.value",
            "DELETE FROM semaphores WHERE app = ?1 AND vtask = ?2 AND name = ?3",
            values![owner.app, owner.vtask, name],
            value.map(Into::into),
        )
    }

    fn semaphores(&self, owner: Owner, prefix: &str) -> Stored<Vec<(String, i64)>> {
        let sql =
            "SELECT name, value FROM semaphores WHERE app = ?1 AND vtask = ?2 AND name BETWEEN ?3 AND ?4 ORDER BY name";
        let last = format!("{prefix}{LAST_CHARACTER}");
        self.database
            .all(sql, values![owner.app, owner.vtask, prefix, last.as_str()], |mut row| Ok((row.take()?, row.take()?)))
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

    fn queue_front(&self, queue: &str) -> Stored<Option<QueueItem>> {
        let sql = "SELECT priority, seq, value FROM queue_items WHERE queue = ?1 ORDER BY priority DESC, seq";
        self.database.one(sql, values![queue], |mut row| {
            Ok(QueueItem { queue: queue.into(), priority: row.take()?, seq: row.take()?, value: row.take()? })
        })
    }

    fn push_item(&mut self, item: &QueueItem) -> Stored<()> {
        let values = values![item.seq, item.queue.as_str(), item.priority, item.value.as_str()];
        self.write_row("INSERT INTO queue_items VALUES (?1, ?2, ?3, ?4)", 1, values)
    }

    fn remove_item(&mut self, item: &QueueItem) -> Stored<()> {
        self.write_row("DELETE FROM queue_items WHERE seq = ?1", 1, values![item.seq])
    }

    fn push_outgoing(&mut self, app: AppId, server: &str, number: u64, task: &[u8]) -> Stored<()> {
        self.write_row("INSERT INTO outbox VALUES (?1, ?2, ?3, ?4)", 0, values![app, server, number, task])
    }

    fn outgoing(&self, app: AppId, server: &str, limit: usize, bytes: usize) -> Stored<Vec<Vec<u8>>> {
        let (mut tasks, mut taken) = (Vec::new(), 0);
        let sql = "SELECT task FROM outbox WHERE app = ?1 AND server = ?2 ORDER BY number LIMIT ?3";
        self.database.scan(sql, values![app, server, limit as u64], &mut |mut row| {
            let task: Text = row.take()?;
            taken += task.0.len();
            tasks.push(task.0);
            Ok(taken < bytes)
        })?;
        Ok(tasks)
    }

    fn drop_outgoing(&mut self, app: AppId, server: &str, last: u64) -> Stored<()> {
        self.write("DELETE FROM outbox WHERE app = ?1 AND server = ?2 AND number <= ?3", values![app, server, last])
            .map(drop)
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
        self.shrinks_after_commit = self.database.release_space()?;
        Ok(self.shrinks_after_commit)
    }
}
