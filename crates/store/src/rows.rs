//! Tasks to rows and back.

use crate::sql::{FromValue, Row, Value};
use scalebox_engine::{Lane, Stored, Target, Task, TaskState};
use scalebox_model::*;

/// A query for whole tasks, for [`read_task`].
macro_rules! select_tasks {
    ($rest:literal) => {
        concat!(
            "SELECT id, app, module, identity, created, state, lane, sort_key, vtask, due, attempts, attempt, code, \
             cause, host, extra, headers, body FROM tasks ",
            $rest
        )
    };
}
pub(crate) use select_tasks;

pub(crate) fn read_task(mut row: Row) -> Stored<Task> {
    Ok(Task {
        id: row.take()?,
        app: row.take()?,
        module: row.take()?,
        identity: row.take()?,
        created: row.take()?,
        state: row.take()?,
        lane: row.take()?,
        sort_key: row.take::<Text>()?.0,
        vtask: row.take()?,
        due: row.take()?,
        attempts: row.take()?,
        attempt: row.take()?,
        outcome: row.take::<Option<i32>>()?.zip(row.take()?).map(|(code, cause)| Outcome { cause, code }),
        host: row.take()?,
        extra: row.take_json_or_default()?,
        headers: row.take_json_or_default()?,
        body: row.take()?,
    })
}

/// Calls `write` with the id, then the columns that change, then those that do not.
pub(crate) fn with_task_values<T>(task: &Task, write: impl FnOnce(&[Value; 18]) -> Stored<T>) -> Stored<T> {
    let lane = lane_text(&task.lane);
    let extra = (task.extra != Default::default()).then(|| serde_json::to_string(&task.extra)).transpose()?;
    let headers = (!task.headers.is_empty()).then(|| headers_json(&task.headers));
    write(crate::sql::values![
        task.id,
        task.state,
        lane.as_str(),
        task.sort_key.as_slice(),
        task.vtask,
        task.due,
        task.attempts,
        task.attempt,
        task.outcome.map(|outcome| outcome.code),
        task.outcome.map(|outcome| outcome.cause),
        task.host.as_deref(),
        extra.as_deref(),
        headers.as_deref(),
        task.app,
        task.module,
        task.created,
        task.identity,
        task.body.0.as_slice(),
    ])
}

/// Whether `next` follows `task` and, but for its identity and body, is the same.
pub(crate) fn differ_only_in_body(task: &Task, next: &Task) -> bool {
    let Task {
        id,
        app,
        module,
        state,
        lane,
        sort_key,
        identity: _,
        vtask,
        due,
        body: _,
        headers,
        created,
        attempts,
        attempt,
        outcome,
        host,
        extra,
    } = next;
    (id.0, app, module, state, vtask, due)
        == (task.id.0 + 1, &task.app, &task.module, &task.state, &task.vtask, &task.due)
        && (lane, sort_key, headers, created) == (&task.lane, &task.sort_key, &task.headers, &task.created)
        && (attempts, attempt, outcome, host, extra)
            == (&task.attempts, &task.attempt, &task.outcome, &task.host, &task.extra)
}

/// Whether the columns that change are the same in both, but for attempts whose ids lie as far apart as the tasks'.
pub(crate) fn is_changed_alike(first: &Task, task: &Task) -> bool {
    let Task { id, state, lane, sort_key, vtask, due, headers, attempts, attempt, outcome, host, extra, .. } = task;
    *attempt == first.attempt.map(|attempt| AttemptId(attempt.0 + (id.0 - first.id.0)))
        && (state, vtask, due, attempts, outcome)
            == (&first.state, &first.vtask, &first.due, &first.attempts, &first.outcome)
        && (lane, sort_key, headers, host, extra)
            == (&first.lane, &first.sort_key, &first.headers, &first.host, &first.extra)
}

/// Short, since every waiting task has its lane in an index. It is never empty: an empty text has no valid address,
/// and comparing through one makes a vectorised `memcmp` very slow.
pub(crate) fn lane_text(lane: &Lane) -> String {
    let admitted = if lane.admitted { "+" } else { "" };
    let rest = match &lane.target {
        Target::Any => [admitted, "*"].concat(),
        Target::AwayFromHost(host) => format!("{admitted}H{host}"),
        Target::AwayFromSlot(slot) => format!("{admitted}S{slot}"),
        Target::Host(name) => format!("{admitted}h{name}"),
        Target::Slot(index) => format!("{admitted}s{index}"),
    };
    if lane.request.is_default() { rest } else { ["(", lane.request.as_str(), ")", &rest].concat() }
}

impl FromValue<'_> for Lane {
    fn from_value(value: Value) -> Option<Self> {
        let text = <&str>::from_value(value)?;
        let (request, text) = text.strip_prefix('(').map_or(Some(("", text)), |text| text.split_once(')'))?;
        let target = match text.strip_prefix('+').unwrap_or(text).split_at_checked(1) {
            Some(("*", "")) => Target::Any,
            Some(("H", host)) => Target::AwayFromHost(host.parse().ok()?),
            Some(("S", slot)) => Target::AwayFromSlot(slot.parse().ok()?),
            Some(("h", name)) => Target::Host(name.into()),
            Some(("s", index)) => Target::Slot(index.parse().ok()?),
            _ => return None,
        };
        Some(Self { target, request: request.parse().ok()?, admitted: text.starts_with('+') })
    }
}

impl From<TaskState> for Value<'_> {
    fn from(state: TaskState) -> Self {
        Self::Integer(state as i64)
    }
}

impl FromValue<'_> for TaskState {
    fn from_value(value: Value) -> Option<Self> {
        Self::ALL.into_iter().chain([Self::Staged]).nth(u32::from_value(value)? as usize)
    }
}
