//! Lists and records for users, in pages of bounded size.

use crate::leases::Leases;
use crate::provenance::{Provenances, TaskFacts};
use crate::rows::{read_task, select_tasks};
use crate::sql::{Connection, Row, Value, values};
use scalebox_engine::{ReadableApps, Stored, Task, TaskExtra, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeMap;

/// Few enough to fit a frame even with the longest bodies and headers.
const TASKS_WITH_OUTPUT: usize = 500;
pub(crate) const PAGE_ROWS: usize = 5_000;
pub(crate) const PAGE_BYTES: usize = 4 << 20;

/// Of `attempts a`. With its standard output and standard error after them, they are what [`read_attempt`] takes.
pub(crate) const ATTEMPT_COLUMNS: &str = "a.details, a.started, a.duration_us, a.id, a.task, a.number, a.host, a.slot, \
                                          a.code, a.cause, a.dispatched, a.recorded, a.cpu_us, a.peak_memory_kb, \
                                          a.stdout_chunks";

pub struct Reader {
    pub(crate) database: Box<dyn Connection>,
}

impl Reader {
    pub(crate) fn new(database: Box<dyn Connection>) -> Self {
        Self { database }
    }

    /// A database may end a session that has been idle.
    pub fn is_connected(&self) -> bool {
        self.database.one("SELECT 1", &[], |_| Ok(())).is_ok()
    }

    /// With `only_app`, as for a task, anything of another app is refused.
    pub fn read(&self, read: Read, only_app: Option<ReadableApps>) -> Answer {
        let unreadable = |error| RefusalKind::Invalid.because(format!("the store cannot be read: {error}"));
        let (app, reply) = self
            .find(read, only_app.as_ref().map(|apps| apps.own))
            .map_err(unreadable)?
            .ok_or_else(|| RefusalKind::NotFound.because("it has been deleted"))?;
        match only_app {
            Some(ReadableApps { own, nested }) if !app.is_some_and(|app| app == own || nested.contains(&app)) => {
                Err(RefusalKind::Denied.because(format!("a task may read only its own app, {own}")))
            }
            _ => Ok(reply),
        }
    }

    fn find(&self, read: Read, own_app: Option<AppId>) -> Stored<Option<(Option<AppId>, Reply)>> {
        Ok(match read {
            Read::Tasks { filter, after, limit } => {
                Some((Some(filter.app), Reply::Tasks(self.tasks(&filter, after, limit)?)))
            }
            Read::TaskPage { filter, after, limit } => {
                Some((Some(filter.app), Reply::TaskPage(self.task_page(&filter, after, limit)?)))
            }
            Read::Attempts { app, after, limit, texts } => {
                Some((Some(app), Reply::Attempts(self.attempts(app, after, limit, texts)?)))
            }
            Read::Timeline { app, limit } => Some((Some(app), Reply::Spans(self.timeline(app, limit)?))),
            Read::Summary(app) => Some((Some(app), Reply::Summary(crate::summary::current(&*self.database, app)?))),
            Read::Report(app) => Some((Some(app), Reply::Report(self.report_data(app)?.into()))),
            Read::LatestEvents { app, limit } => {
                Some((app.or(own_app), Reply::Events(self.events(app.or(own_app), None, 0, "DESC", limit as usize)?)))
            }
            Read::Task(id) => {
                self.task(id)?.map(|(task, attempts)| (Some(task.app_id), Reply::Task(Box::new(task), attempts)))
            }
            Read::Members { task, after } => match self.stored_task(task)? {
                Some(task) => Some((Some(task.app), Reply::Members(self.members(&task, after)?))),
                None => None,
            },
            Read::Output { filter, settled } => Some((Some(filter.app), Reply::Output(self.output(filter, settled)?))),
            Read::Results { app, cursor } => Some((Some(app), Reply::Results(self.results(app, cursor)?))),
            Read::OutputChunk { attempt, index } => {
                let sql = "SELECT app, bytes FROM output_chunks WHERE attempt = ?1 AND number = ?2";
                self.database
                    .one(sql, values![attempt, index], |mut row| Ok((row.take()?, Reply::Bytes(row.take()?))))?
            }
            Read::Vtasks { app, status, after } => Some((Some(app), Reply::Vtasks(self.vtasks(app, status, after)?))),
            Read::Vtask(id) => {
                let vtask = self.database.one("SELECT record FROM vtasks WHERE id = ?1", values![id], read_vtask)?;
                vtask.map(|vtask| (Some(vtask.app_id), Reply::Vtasks(vec![vtask])))
            }
            Read::Events { app, task, after } => {
                Some((app.or(own_app), Reply::Events(self.events(app.or(own_app), task, after, "ASC", PAGE_ROWS)?)))
            }
            // Every app shares the queues.
            Read::Queues { prefix, after } => Some((own_app, Reply::Numbers(self.queues(&prefix, &after)?))),
        })
    }

    fn queues(&self, prefix: &str, after: &str) -> Stored<Vec<(String, i64)>> {
        let sql = "SELECT queue, COUNT(*) FROM queue_items WHERE queue BETWEEN ?1 AND ?2 AND queue > ?3 \
                   GROUP BY queue ORDER BY queue";
        let last = format!("{prefix}{}", char::MAX);
        self.database
            .first(PAGE_ROWS, sql, values![prefix, last.as_str(), after], |mut row| Ok((row.take()?, row.take()?)))
    }

    pub(crate) fn module_names(&self, app: AppId) -> Stored<BTreeMap<ModuleId, String>> {
        let names = self
            .database
            .all("SELECT id, name FROM modules WHERE app = ?1", values![app], |mut row| Ok((row.take()?, row.take()?)));
        names.map(BTreeMap::from_iter)
    }

    pub(crate) fn stored_task(&self, id: TaskId) -> Stored<Option<Task>> {
        self.database.one(select_tasks!("WHERE id = ?1"), values![id], read_task)
    }

    fn task(&self, id: TaskId) -> Stored<Option<(TaskView, Vec<AttemptView>)>> {
        let leases = Leases::load(&*self.database)?;
        let Some(task) = self.stored_task(id)?.map(|task| leases.applied_to(task)) else {
            return Ok(None);
        };
        let sql =
            &format!("SELECT {ATTEMPT_COLUMNS}, stdout, stderr FROM attempts a WHERE task = ?1 ORDER BY seq DESC");
        let (mut attempts, mut bytes) = (Vec::new(), 0);
        self.database.scan(sql, values![id], &mut |row| {
            let attempt = read_attempt(row)?;
            bytes += attempt.stdout.0.len() + attempt.stderr.0.len() + attempt.custom_text.len();
            attempts.push(attempt);
            Ok(bytes < limits::FRAME_BYTES / 2)
        })?;
        attempts.reverse();
        let mut provenances = Provenances::of(self, task.app)?;
        for attempt in &mut attempts {
            let Task { module, body, headers, extra, .. } = &task;
            provenances.complete(attempt, TaskFacts { module: *module, body, headers, extra })?;
        }
        let names = self.module_names(task.app)?;
        let parents = self.parents(&task)?;
        Ok(task_view(task, &names).map(|task| (TaskView { parents, ..task }, attempts)))
    }

    fn output(&self, filter: OutputFilter, settled: bool) -> Stored<OutputPage> {
        let OutputFilter { app, module, input_order, with_tasks, after } = filter;
        let names = if with_tasks || module.is_some() { self.module_names(app)? } else { BTreeMap::new() };
        let sql = if input_order {
            "SELECT t.id, t.module, t.state, t.extra, t.attempt, a.id, t.id, a.stdout, a.stdout_chunks, a.stderr, \
             a.details \
             FROM tasks t LEFT JOIN attempts a ON a.task = t.id AND a.id = t.attempt \
             WHERE t.app = ?1 AND t.id > ?2 ORDER BY t.id"
        } else {
            "SELECT a.seq, t.module, t.state, t.extra, t.attempt, a.id, t.id, a.stdout, a.stdout_chunks, a.stderr, \
             a.details \
             FROM attempts a CROSS JOIN tasks t WHERE t.id = a.task AND a.app = ?1 AND a.seq > ?2 ORDER BY a.seq"
        };
        let most_outputs = if with_tasks { TASKS_WITH_OUTPUT } else { PAGE_ROWS };
        let (mut page, mut bytes) = (OutputPage { outputs: Vec::new(), next: after }, 0);
        self.database.scan(sql, values![app, after], &mut |mut row| {
            let (position, its_module): (u64, ModuleId) = (row.take()?, row.take()?);
            if module.is_some() && module.as_ref() != names.get(&its_module) {
                page.next = position;
                return Ok(true);
            }
            let (state, extra): (TaskState, TaskExtra) = (row.take()?, row.take_json_or_default()?);
            let (last, attempt): (Option<AttemptId>, Option<AttemptId>) = (row.take()?, row.take()?);
            let may_run_again = state == TaskState::Doubted || extra.provisional;
            let is_undecided = if input_order {
                state.is_open() || state == TaskState::Staged || may_run_again
            } else {
                last == attempt && may_run_again
            };
            if is_undecided && !settled {
                return Ok(false);
            }
            page.next = position;
            if let Some(attempt) =
                attempt.filter(|_| last == attempt && matches!(state, TaskState::Succeeded | TaskState::Failed))
            {
                let (task_id, stdout, stdout_chunks, stderr) = (row.take()?, row.take()?, row.take()?, row.take()?);
                let Details { stdout_cut_from, result, .. } = row.take_json_or_default()?;
                let result = result.filter(|_| with_tasks);
                bytes += result.as_ref().map_or(0, String::len);
                let output =
                    TaskOutput { task: None, task_id, attempt, stdout, stdout_chunks, stderr, stdout_cut_from, result };
                let size = output.stdout.0.len() + output.stderr.0.len() + output.stdout_chunks as usize;
                bytes += size;
                page.outputs.extend((size > 0 || with_tasks).then_some(output));
            }
            Ok(page.outputs.len() < most_outputs && bytes < PAGE_BYTES)
        })?;
        for output in page.outputs.iter_mut().filter(|_| with_tasks) {
            let task = self.stored_task(output.task_id)?;
            output.task = task.and_then(|task| task_view(task, &names)).map(Box::new);
        }
        Ok(page)
    }

    fn vtasks(&self, app: AppId, status: Option<VtaskStatus>, after: VtaskId) -> Stored<Vec<VtaskView>> {
        let of_status = status.map(|status| format!("AND status = '{status}'")).unwrap_or_default();
        let sql = format!("SELECT record FROM vtasks WHERE app = ?1 {of_status} AND id > ?2 ORDER BY id");
        self.database.first(PAGE_ROWS, &sql, values![app, after], read_vtask)
    }

    fn events(
        &self,
        app: Option<AppId>,
        task: Option<TaskId>,
        after: u64,
        order: &str,
        limit: usize,
    ) -> Stored<Vec<EventView>> {
        let of_app = app.map(|app| format!("AND app = {app}")).unwrap_or_default();
        let of_task = task.map(|task| format!("AND task = {task}")).unwrap_or_default();
        let sql = format!(
            "SELECT id, time, app, task, slot, tag, level, code, text, json FROM events WHERE id > ?1 {of_app} {of_task} ORDER BY id {order}"
        );
        let (mut events, mut bytes) = (Vec::new(), 0);
        self.database.scan(&sql, &[Value::from(after)], &mut |mut row| {
            let event = EventView {
                id: row.take()?,
                time: ShownTime(row.take()?),
                app_id: row.take()?,
                task_id: row.take()?,
                slot_id: row.take()?,
                tag: row.take()?,
                level: row.take()?,
                code: row.take()?,
                text: row.take()?,
                json: row.take()?,
            };
            bytes += event.text.len() + event.json.as_ref().map_or(0, String::len);
            events.push(event);
            Ok(events.len() < PAGE_ROWS.min(limit) && bytes < PAGE_BYTES)
        })?;
        Ok(events)
    }
}

pub(crate) fn task_view(task: Task, module_names: &BTreeMap<ModuleId, String>) -> Option<TaskView> {
    let status = task.state.status()?;
    let outcome = task.outcome.filter(|_| !task.state.is_open());
    let code = match status {
        TaskStatus::Initial => -9,
        TaskStatus::Blocked => -4,
        TaskStatus::Ready => -1,
        TaskStatus::Queued => -2,
        TaskStatus::Running => -3,
        TaskStatus::Succeeded | TaskStatus::Failed | TaskStatus::Cancelled => {
            outcome.unwrap_or(Outcome::of(Cause::Cancelled)).code
        }
    };
    Some(TaskView {
        id: task.id,
        app_id: task.app,
        module: module_names.get(&task.module)?.clone(),
        status,
        code,
        cause: outcome.map(|outcome| outcome.cause),
        attempts: task.attempts,
        host: task.shown_host().map(Into::into),
        vtask_id: task.vtask,
        created: ShownTime(task.created),
        body: task.body,
        headers: task.headers,
        fields: task.extra.fields,
        parents: task.extra.emitter.map(|(emitter, _)| emitter).into_iter().collect(),
    })
}

pub(crate) fn read_attempt(mut row: Row) -> Stored<AttemptView> {
    let (details, started, duration_us): (Details, Option<WallTime>, i64) =
        (row.take_json_or_default()?, row.take()?, row.take()?);
    Ok(AttemptView {
        id: row.take()?,
        task_id: row.take()?,
        attempt: row.take()?,
        host: row.take()?,
        slot: row.take()?,
        code: row.take()?,
        cause: row.take()?,
        dispatched: ShownTime(row.take()?),
        recorded: ShownTime(row.take()?),
        cpu_seconds: row.take::<i64>()? as f64 / 1e6,
        peak_memory_kb: row.take()?,
        stdout_chunks: row.take()?,
        stdout: row.take::<Option<Text>>()?.unwrap_or_default(),
        stderr: row.take::<Option<Text>>()?.unwrap_or_default(),
        started: started.map(ShownTime),
        ended: started.map(|started| ShownTime(WallTime(started.0.saturating_add(duration_us)))),
        seconds: duration_us as f64 / 1e6,
        machine: details.machine,
        message: details.message,
        command: None,
        directory: None,
        image: None,
        image_digest: None,
        commit: None,
        parent_task_id: None,
        log: details.log,
        stdout_cut_from: details.stdout_cut_from,
        input_bytes: details.input_bytes,
        output_bytes: details.output_bytes,
        input_files: details.input_files,
        output_files: details.output_files,
        network: details.network,
        timestamps: details.timestamps.into_iter().map(|(time, label)| (ShownTime(time), label)).collect(),
        custom_text: details.custom_text,
        extra_attrs: details.extra_attrs,
        notes: details.notes,
    })
}

fn read_vtask(mut row: Row) -> Stored<VtaskView> {
    let vtask: Vtask = row.take_json()?;
    Ok(VtaskView {
        id: vtask.id,
        app_id: vtask.app,
        body: vtask.body.as_str().into(),
        status: vtask.status,
        head_task: vtask.head,
        host: vtask.host,
        hosts: vtask.hosts.into_values().collect(),
        semaphore: vtask.permit,
        open_tasks: vtask.open,
        restarts: vtask.restarts,
        reason: vtask.reason,
        created: ShownTime(vtask.created),
    })
}
