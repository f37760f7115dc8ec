//! Tasks, vtasks and the outbox.

use super::Writer;
use crate::rows::{differ_only_in_body, lane_text, read_task, select_tasks, with_task_values};
use crate::sql::values;
use scalebox_engine::*;
use scalebox_model::*;
use std::sync::LazyLock;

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

impl Writer {
    fn note_if_ready(&mut self, task: &Task) {
        if task.state == TaskState::Ready
            && let Some(fronts) = self.fronts.get_mut().get_mut(&task.module)
            && fronts.get(&task.lane).is_some_and(|(sort_key, id)| (&task.sort_key, task.id) < (sort_key, *id))
        {
            fronts.remove(&task.lane);
        }
    }
}

impl TaskStore for Writer {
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

    fn tasks_in_state(&self, module: ModuleId, state: TaskState, limit: usize) -> Stored<Vec<Task>> {
        self.database.first(
            limit,
            select_tasks!("WHERE state <> 0 AND module = ?1 AND state = ?2 ORDER BY lane, sort_key, id"),
            values![module, state],
            read_task,
        )
    }

    fn tasks_with_identity(&self, module: ModuleId, identity: i64) -> Stored<Vec<Task>> {
        let ids = self.identities()?.find(&*self.database, module, identity)?;
        ids.into_iter().filter_map(|id| self.task(id).transpose()).collect()
    }

    fn due_tasks(&self, now: Micros, limit: usize) -> Stored<Vec<Task>> {
        self.database.first(limit, select_tasks!("WHERE due <= ?1 ORDER BY due"), values![now], read_task)
    }

    fn first_due(&self) -> Stored<Option<Micros>> {
        self.database.one("SELECT due FROM tasks WHERE due IS NOT NULL ORDER BY due", &[], |mut row| row.take())
    }

    fn next_due(&self, module: ModuleId) -> Stored<Option<Micros>> {
        let sql = "SELECT due FROM tasks WHERE due IS NOT NULL AND module = ?1 ORDER BY due";
        self.database.one(sql, values![module], |mut row| row.take())
    }

    fn scan_tasks(&self, app: AppId, after: TaskId, limit: usize) -> Stored<Vec<(TaskId, ModuleId, TaskState)>> {
        let sql = "SELECT id, module, state FROM tasks WHERE app = ?1 AND id > ?2 ORDER BY id";
        self.database.first(limit, sql, values![app, after], |mut row| Ok((row.take()?, row.take()?, row.take()?)))
    }

    fn staged_tasks(&self, first: TaskId, last: TaskId) -> Stored<Vec<Task>> {
        let sql = select_tasks!("WHERE id BETWEEN ?1 AND ?2 AND +state = 13 ORDER BY id");
        self.database.all(sql, values![first, last], read_task)
    }

    fn delete_staged_tasks(&mut self, first: TaskId, last: TaskId) -> Stored<()> {
        self.write("DELETE FROM tasks WHERE id BETWEEN ?1 AND ?2 AND +state = 13", values![first, last]).map(drop)
    }

    fn vtask_members(&self, vtask: VtaskId) -> Stored<Vec<TaskId>> {
        self.database.all("SELECT id FROM tasks WHERE vtask = ?1 ORDER BY id", values![vtask], |mut row| row.take())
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
