//! The records of declared outputs.

use super::Writer;
use crate::sql::values;
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::CacheCleared;

/// A full path ends in `/`, and `0` is the next character. So this sorts just after all that lies in the path.
fn end_of(path: &str) -> String {
    format!("{}0", path.strip_suffix('/').unwrap_or(path))
}

impl OutputStore for Writer {
    fn outputs_at(&self, path: &str, limit: usize) -> Stored<Vec<OutputRecord>> {
        let sql =
            "SELECT path, app, task, handed_out, success FROM outputs WHERE path >= ?1 AND path < ?2 ORDER BY path";
        self.database.first(limit, sql, values![path, end_of(path).as_str()], |mut row| {
            let (path, app, task, handed_out, success) =
                (row.take()?, row.take()?, row.take()?, row.take()?, row.take()?);
            Ok(OutputRecord { path, app, task, handed_out, success })
        })
    }

    fn hand_out_output(&mut self, path: &str, app: AppId, task: TaskId, dir: &str, now: WallTime) -> Stored<()> {
        let sql = "INSERT INTO outputs (path, app, task, dir, handed_out) VALUES (?1, ?2, ?3, ?4, ?5) \
                   ON CONFLICT (path) DO UPDATE SET app = excluded.app, task = excluded.task, dir = excluded.dir";
        self.write_row(sql, 1, values![path, app, task, dir, now])
    }

    fn set_output_made(&mut self, path: &str, success: Option<&[u8]>) -> Stored<()> {
        self.write_row("UPDATE outputs SET handed_out = NULL, success = ?2 WHERE path = ?1", 1, values![path, success])
    }

    fn delete_output(&mut self, path: &str) -> Stored<()> {
        self.write_row("DELETE FROM outputs WHERE path = ?1", 1, values![path])
    }

    fn delete_outputs_inside(&mut self, path: &str) -> Stored<()> {
        self.write("DELETE FROM outputs WHERE path > ?1 AND path < ?2", values![path, end_of(path).as_str()]).map(drop)
    }

    fn forget_successes(&mut self, dir: &str, after: &str, limit: usize) -> Stored<CacheCleared> {
        let sql = "SELECT path, dir, length(success) FROM outputs WHERE path > ?1 ORDER BY path";
        let mut rows: Vec<(String, String, Option<i64>)> =
            self.database.first(limit, sql, values![after], |mut row| Ok((row.take()?, row.take()?, row.take()?)))?;
        let next = rows.get(limit - 1).map(|(path, ..)| path.clone());
        rows.retain(|(path, from, success)| success.is_some() && (path.starts_with(dir) || from.starts_with(dir)));
        rows.iter().try_for_each(|(path, ..)| self.set_output_made(path, None))?;
        Ok(CacheCleared { results: rows.len() as u64, next })
    }
}
