//! Writes that wait a moment so that they can share a statement, which costs SQLite more than a row does.

use crate::rows::{is_changed_alike, with_task_values};
use crate::sql::{Connection, Value, values};
use scalebox_engine::{AttemptRecord, Stored, Task};
use scalebox_model::{Measured, TaskId};
use std::sync::LazyLock;

const UPDATE_TASK: &str = "UPDATE tasks SET state = ?2, lane = ?3, sort_key = ?4, vtask = ?5, due = ?6, attempts = ?7, \
                           attempt = ?8, code = ?9, cause = ?10, host = ?11, extra = ?12, headers = ?13 WHERE id = ?1";
/// `OR FAIL` spares SQLite a journal for undoing the one statement. After an error the whole batch is undone anyway.
const UPDATE_TASKS: &str = "UPDATE OR FAIL tasks SET state = ?2, lane = ?3, sort_key = ?4, vtask = ?5, due = ?6, \
                            attempts = ?7, attempt = ?8 - ?1 + id, code = ?9, cause = ?10, host = ?11, extra = ?12, \
                            headers = ?13 WHERE id BETWEEN ?1 AND ?14";

const INTO_ATTEMPTS: &str = "INTO attempts (app, module, source, number, host, slot, code, cause, id, task, \
                             waiting_since, dispatched, started, recorded, duration_us, cpu_us, peak_memory_kb, \
                             stdout_chunks, details, stdout, stderr) VALUES";
const ATTEMPT_COLUMNS: usize = 21;
/// The first columns, which are the same for most of a slot's attempts.
const SHARED_COLUMNS: usize = 8;
const OWN_COLUMNS: usize = ATTEMPT_COLUMNS - SHARED_COLUMNS;
const ATTEMPTS_PER_INSERT: usize = 16;

static INSERT_ATTEMPT: LazyLock<String> = LazyLock::new(|| format!("INSERT {INTO_ATTEMPTS} {}", attempt_row(0)));
static INSERT_ATTEMPTS: LazyLock<String> = LazyLock::new(|| {
    format!("INSERT OR FAIL {INTO_ATTEMPTS} {}", Vec::from_iter((0..ATTEMPTS_PER_INSERT).map(attempt_row)).join(", "))
});

fn attempt_row(row: usize) -> String {
    let number = |column| if column > SHARED_COLUMNS { column + row * OWN_COLUMNS } else { column };
    format!("({})", Vec::from_iter((1..=ATTEMPT_COLUMNS).map(|column| format!("?{}", number(column)))).join(", "))
}

/// An attempt with its details as JSON.
type AttemptRow = (AttemptRecord, Option<String>);

#[derive(Default)]
pub(super) struct Pending {
    last_updated: TaskId,
    /// The tasks from this one to `last_updated` have changed alike.
    first_alike: Option<Task>,
    attempts: Vec<AttemptRow>,
}

impl Pending {
    pub fn update_task(&mut self, database: &dyn Connection, task: &Task) -> Stored<()> {
        let is_next = task.id.0 == self.last_updated.0 + 1 && !database.gathers_rows();
        if !(is_next && self.first_alike.as_ref().is_some_and(|first| is_changed_alike(first, task))) {
            self.write_tasks(database)?;
            if is_next {
                self.first_alike = Some(task.clone());
            } else {
                update_one(database, task)?;
            }
        }
        self.last_updated = task.id;
        Ok(())
    }

    pub fn write_tasks(&mut self, database: &dyn Connection) -> Stored<()> {
        match self.first_alike.take() {
            None => Ok(()),
            Some(only) if only.id == self.last_updated => update_one(database, &only),
            Some(first) => with_task_values(&first, |values| {
                database.execute(UPDATE_TASKS, &[&values[..13], values![self.last_updated]].concat()).map(drop)
            }),
        }
    }

    pub fn insert_attempt(&mut self, database: &dyn Connection, row: AttemptRow) -> Stored<()> {
        if self.attempts.first().is_some_and(|(first, _)| shared_values(first) != shared_values(&row.0)) {
            self.write_attempts(database)?;
        }
        self.attempts.push(row);
        if self.attempts.len() == ATTEMPTS_PER_INSERT || database.gathers_rows() {
            self.write_attempts(database)?;
        }
        Ok(())
    }

    pub fn write_attempts(&mut self, database: &dyn Connection) -> Stored<()> {
        let (sql, rows) = match self.attempts.len() {
            ATTEMPTS_PER_INSERT => (&INSERT_ATTEMPTS, ATTEMPTS_PER_INSERT),
            _ => (&INSERT_ATTEMPT, 1),
        };
        // On the stack, since a block of this size makes the allocator merge all its small free ones first.
        let mut values = [Value::Null; SHARED_COLUMNS + ATTEMPTS_PER_INSERT * OWN_COLUMNS];
        for alike in self.attempts.chunks(rows) {
            let (shared, own) = values.split_at_mut(SHARED_COLUMNS);
            shared.copy_from_slice(&shared_values(&alike[0].0));
            own.as_chunks_mut().0.iter_mut().zip(alike).for_each(|(values, row)| *values = own_values(row));
            database.write_row(sql, 0, &values[..SHARED_COLUMNS + rows * OWN_COLUMNS])?;
        }
        self.attempts.clear();
        Ok(())
    }
}

fn update_one(database: &dyn Connection, task: &Task) -> Stored<()> {
    with_task_values(task, |values| database.write_row(UPDATE_TASK, 1, &values[..13]))
}

fn shared_values(attempt: &AttemptRecord) -> [Value<'_>; SHARED_COLUMNS] {
    let AttemptRecord { app, module, ref source, number, ref host, slot, outcome, .. } = *attempt;
    *values![app, module, source.as_deref(), number, host.as_str(), slot, outcome.code, outcome.cause]
}

fn own_values((attempt, details): &AttemptRow) -> [Value<'_>; OWN_COLUMNS] {
    let AttemptRecord { id, task, waiting_since, dispatched, recorded, stdout_chunks, .. } = *attempt;
    let Measured { started, duration_us, cpu_us, peak_memory_kb, ref stdout, ref stderr, .. } = attempt.measured;
    *values![
        id,
        task,
        waiting_since,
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
    ]
}
