//! Tasks, vtasks and the outbox.

use super::Writer;
use crate::rows::{differ_only_in_body, read_task, select_tasks, with_task_values};
use crate::sql::values;
use scalebox_engine::*;
use scalebox_model::*;
use std::sync::LazyLock;

const INTO_TASKS: &str = "INTO tasks (id, state, lane, sort_key, vtask, due, attempts, attempt, code, cause, host, \
                          extra, headers, app, module, created, identity, body) VALUES";
const SHARED_TASK_VALUES: &str = "?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16";
const TASKS_PER_INSERT: usize = 64;

static INSERT_ONE_TASK: LazyLock<String> =
    LazyLock::new(|| format!("INSERT {INTO_TASKS} (?1, {SHARED_TASK_VALUES}, ?17, ?18)"));

/// For tasks of one list or fan-out, which have consecutive ids and differ only in identity and body.
static INSERT_LIKE_TASKS: LazyLock<String> = LazyLock::new(|| {
    let rows: Vec<_> = (0..TASKS_PER_INSERT)
        .map(|row| format!("(?1 + {row}, {SHARED_TASK_VALUES}, ?{}, ?{})", 17 + 2 * row, 18 + 2 * row))
        .collect();
    format!("INSERT OR FAIL {INTO_TASKS} {}", rows.join(", "))
});

impl TaskStore for Writer {
    fn name_module(&mut self, module: ModuleId, app: AppId, name: &str) -> Stored<()> {
        self.write_row("INSERT INTO modules VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING", 0, values![module, app, name])
    }

    fn app_of_module(&self, module: ModuleId) -> Stored<Option<AppId>> {
        self.database.one("SELECT app FROM modules WHERE id = ?1", values![module], |mut row| row.take())
    }

    fn task(&self, id: TaskId) -> Stored<Option<Task>> {
        let task = self.up_to_date_tasks()?.one(select_tasks!("WHERE id = ?1"), values![id], read_task)?;
        let leases = self.leases()?;
        Ok(task.map(|task| leases.applied_to(task)))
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
        self.transaction()?;
        self.note_if_ready(task);
        self.leases()?.remove(task.id);
        self.pending.get_mut().update_task(&*self.database, task)
    }

    fn lease_task(&mut self, task: &Task) -> Stored<()> {
        // On PostgreSQL each range that a search passes would cost a round trip.
        let is_added = !self.transaction()?.gathers_rows() && self.leases()?.add(task);
        if is_added { Ok(()) } else { self.update_task(task) }
    }

    fn ready_tasks(&self, module: ModuleId, lane: &Lane, limit: usize) -> Stored<Vec<Task>> {
        self.first_ready(module, lane, limit)
    }

    fn tasks_in_state(&self, module: ModuleId, state: TaskState, limit: usize) -> Stored<Vec<Task>> {
        let leased = Vec::from_iter(self.leases()?.tasks_of(|its_module| its_module == module));
        let most = if state == TaskState::Ready { limit.saturating_add(leased.len()) } else { limit };
        let sql = select_tasks!("WHERE state <> 0 AND module = ?1 AND state = ?2 ORDER BY lane, sort_key, id");
        let mut tasks = self.up_to_date_tasks()?.first(most, sql, values![module, state], read_task)?;
        tasks.retain(|task| leased.binary_search(&task.id).is_err());
        if state == TaskState::Queued {
            for id in leased {
                tasks.extend(self.task(id)?);
            }
        }
        tasks.truncate(limit);
        Ok(tasks)
    }

    fn tasks_with_identity(&self, module: ModuleId, identity: i64) -> Stored<Vec<Task>> {
        let ids = self.identities()?.find(&*self.database, module, identity)?;
        ids.into_iter().filter_map(|id| self.task(id).transpose()).collect()
    }

    fn due_tasks(&self, now: Micros, limit: usize) -> Stored<Vec<Task>> {
        self.up_to_date_tasks()?.first(limit, select_tasks!("WHERE due <= ?1 ORDER BY due"), values![now], read_task)
    }

    fn first_due(&self) -> Stored<Option<Micros>> {
        self.up_to_date_tasks()?
            .one("SELECT due FROM tasks WHERE due IS NOT NULL ORDER BY due", &[], |mut row| row.take())
    }

    fn next_due(&self, module: ModuleId) -> Stored<Option<Micros>> {
        let sql = "SELECT due FROM tasks WHERE due IS NOT NULL AND module = ?1 ORDER BY due";
        self.up_to_date_tasks()?.one(sql, values![module], |mut row| row.take())
    }

    fn scan_tasks(&self, app: AppId, after: TaskId, limit: usize) -> Stored<Vec<(TaskId, ModuleId, TaskState)>> {
        let sql = "SELECT id, module, state FROM tasks WHERE app = ?1 AND id > ?2 ORDER BY id";
        let leases = self.leases()?;
        self.up_to_date_tasks()?.first(limit, sql, values![app, after], |mut row| {
            let (id, module, state) = (row.take()?, row.take()?, row.take()?);
            Ok((id, module, if leases.end_of_range(id).is_some() { TaskState::Queued } else { state }))
        })
    }

    fn staged_tasks(&self, first: TaskId, last: TaskId) -> Stored<Vec<Task>> {
        let sql = select_tasks!("WHERE id BETWEEN ?1 AND ?2 AND +state = 13 ORDER BY id");
        self.up_to_date_tasks()?.all(sql, values![first, last], read_task)
    }

    fn delete_staged_tasks(&mut self, first: TaskId, last: TaskId) -> Stored<()> {
        self.write("DELETE FROM tasks WHERE id BETWEEN ?1 AND ?2 AND +state = 13", values![first, last]).map(drop)
    }

    fn vtask_members(&self, vtask: VtaskId) -> Stored<Vec<TaskId>> {
        self.up_to_date_tasks()?
            .all("SELECT id FROM tasks WHERE vtask = ?1 ORDER BY id", values![vtask], |mut row| row.take())
    }

    fn vtask(&self, id: VtaskId) -> Stored<Option<Vtask>> {
        self.database.one("SELECT record FROM vtasks WHERE id = ?1", values![id], |mut row| row.take_json())
    }

    fn put_vtask(&mut self, vtask: &Vtask) -> Stored<()> {
        let sql = "INSERT INTO vtasks VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) \
                   DO UPDATE SET status = excluded.status, record = excluded.record";
        self.write_row(sql, 1, values![vtask.id, vtask.app, vtask.status, serde_json::to_string(vtask)?.as_str()])
    }

    fn vtasks_after(&self, app: AppId, status: VtaskStatus, after: VtaskId, limit: usize) -> Stored<Vec<Vtask>> {
        let sql = "SELECT record FROM vtasks WHERE app = ?1 AND status = ?2 AND id > ?3 ORDER BY id";
        self.database.first(limit, sql, values![app, status, after], |mut row| row.take_json())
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
}
