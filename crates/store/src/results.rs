//! The results of an app's tasks, in the order in which they ended.

use crate::Reader;
use crate::reader::{PAGE_BYTES, PAGE_ROWS};
use crate::sql::values;
use scalebox_engine::{Stored, TaskState};
use scalebox_model::{AppId, AttemptId, Details, Outcome, Text};
use scalebox_protocol::{ResultCursor, ResultPage, TaskResult};

impl Reader {
    pub(crate) fn results(&self, app: AppId, cursor: ResultCursor) -> Stored<ResultPage> {
        let sql = "SELECT a.seq, t.state, t.attempt, a.id, t.id, a.cause, a.code, a.host, a.details, a.stderr \
                   FROM attempts a CROSS JOIN tasks t WHERE t.id = a.task AND a.app = ?1 AND a.seq > ?2 ORDER BY a.seq";
        let (mut page, mut bytes) = (ResultPage { results: Vec::new(), next: cursor }, 0);
        self.database.scan(sql, values![app, cursor.after], &mut |mut row| {
            page.next.after = row.take()?;
            let (state, last, attempt): (TaskState, Option<AttemptId>, AttemptId) =
                (row.take()?, row.take()?, row.take()?);
            if last != Some(attempt) || !matches!(state, TaskState::Succeeded | TaskState::Failed) {
                return Ok(true);
            }
            let (task, outcome, host) = (row.take()?, Outcome { cause: row.take()?, code: row.take()? }, row.take()?);
            let Details { result, message, .. } = row.take_json_or_default()?;
            let stderr = if result.is_some() { Text::default() } else { row.take()? };
            bytes += result.as_ref().map_or(stderr.0.len(), String::len);
            page.results.push(TaskResult { task, outcome, host, result, message, stderr });
            let has_room = page.results.len() < PAGE_ROWS && bytes < PAGE_BYTES;
            if !has_room {
                page.next.ended = None;
            }
            Ok(has_room)
        })?;
        Ok(page)
    }
}
