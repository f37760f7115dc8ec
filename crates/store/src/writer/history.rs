//! Attempts, their output and events, and the deletion of old ones.

use super::Writer;
use crate::sql::values;
use crate::summary::{self, SaveDue};
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::{NewEvent, Summary};

/// How many apps' sums are kept in memory. Only a few can end tasks so fast that it matters.
const MOST_SUMMARIES_KEPT: usize = 8;

pub(crate) const PUT_PROVENANCE: &str = "INSERT INTO provenance VALUES (?1, ?2, ?3, ?4, ?5) \
    ON CONFLICT (app, slot, module, first_attempt) DO UPDATE SET record = excluded.record";
/// Of a row of `attempts`, apart from its chunks.
pub(crate) const TEXT_BYTES: &str = "length(stdout) + length(stderr) + COALESCE(length(details), 0)";

impl Writer {
    /// SQLite gives a new row the number after the highest, and summaries and readers go by those numbers.
    fn reserve_positions(&mut self, last: u64) -> Stored<()> {
        self.write("DELETE FROM attempts WHERE app = 0 AND seq < ?1", values![last])?;
        if last > 0 && self.database.one("SELECT seq FROM attempts WHERE app = 0", &[], |_| Ok(()))?.is_none() {
            let sql = "INSERT INTO attempts (seq, id, app, module, task, number, host, slot, code, cause, waiting_since, \
                       dispatched, recorded, duration_us, cpu_us, peak_memory_kb, stdout_chunks, stdout, stderr) \
                       VALUES (?1, 0, 0, 0, 0, 0, '', 0, 0, ?2, 0, 0, 0, 0, 0, 0, 0, ?3, ?3)";
            self.write(sql, values![last, Cause::Exit, &b""[..]])?;
        }
        Ok(())
    }

    fn save_summary(&mut self, app: AppId) -> Stored<()> {
        let kept = self.summaries.remove(&app);
        let database = self.up_to_date()?;
        let summary = match kept {
            Some(kept) => {
                let sql = "SELECT seq FROM attempts WHERE app = ?1 ORDER BY seq DESC";
                Summary { through: database.one(sql, values![app], |mut row| row.take())?.unwrap_or_default(), ..kept }
            }
            None => summary::current(database, app)?,
        };
        let record = serde_json::to_string(&summary)?;
        if self.summaries.len() == MOST_SUMMARIES_KEPT {
            self.summaries.pop_first();
        }
        self.summaries.insert(app, summary);
        self.summaries_due.insert(app, SaveDue::after_saving(record.len()));
        let sql = "INSERT INTO summaries VALUES (?1, ?2) ON CONFLICT (app) DO UPDATE SET record = excluded.record";
        self.write_row(sql, 1, values![app, record.as_str()])
    }
}

impl HistoryStore for Writer {
    fn insert_attempt(&mut self, attempt: AttemptRecord) -> Stored<u64> {
        let (app, Measured { stdout, stderr, details, .. }) = (attempt.app, &attempt.measured);
        let details = details.as_ref().map(serde_json::to_string).transpose()?;
        let output_bytes = if attempt.outcome.is_success() { 0 } else { stdout.0.len() + stderr.0.len() };
        let detail_bytes = details.as_ref().map_or(0, String::len);
        let stored_bytes = ATTEMPT_ROW_BYTES + (stdout.0.len() + stderr.0.len() + detail_bytes) as u64;
        if attempt.stdout_chunks > 0 {
            // Only the store knows how much output it has.
            self.summaries.remove(&app);
        } else if let Some(kept) = self.summaries.get_mut(&app) {
            summary::add_record(kept, &attempt);
        }
        self.transaction()?;
        self.pending.get_mut().insert_attempt(&*self.database, (attempt, details))?;
        if self.summaries_due.entry(app).or_default().count_attempt(output_bytes + detail_bytes) {
            self.save_summary(app)?;
        }
        Ok(stored_bytes)
    }

    fn put_provenance(
        &mut self,
        app: AppId,
        module: ModuleId,
        slot: SlotId,
        first: AttemptId,
        record: &str,
    ) -> Stored<()> {
        self.write_row(PUT_PROVENANCE, 4, values![app, slot, module, first, record])
    }

    fn attempts_kept(&self, task: TaskId) -> Stored<AttemptsKept> {
        let sql = format!(
            "SELECT id, seq, recorded, {TEXT_BYTES}, \
             (SELECT sum(length(bytes)) FROM output_chunks WHERE attempt = attempts.id) \
             FROM attempts WHERE task = ?1 ORDER BY seq"
        );
        let mut kept = AttemptsKept::default();
        self.up_to_date()?.fetch(usize::MAX, &sql, values![task], &mut |mut row| {
            let id: AttemptId = row.take()?;
            kept.positions.push(row.take()?);
            kept.last_recorded = row.take()?;
            let (texts, chunks): (u64, Option<u64>) = (row.take()?, row.take()?);
            kept.with_chunks.extend(chunks.map(|_| id));
            kept.bytes += ATTEMPT_ROW_BYTES + texts + chunks.unwrap_or(0);
            Ok(true)
        })?;
        Ok(kept)
    }

    fn delete_old(&mut self, app: AppId, tasks: &[(Task, AttemptsKept)], vtasks: &[VtaskId]) -> Stored<()> {
        self.save_summary(app)?;
        let ids = || tasks.iter().map(|(task, _)| task.id);
        let positions = || tasks.iter().flat_map(|(_, attempts)| attempts.positions.iter().copied());
        ids().try_for_each(|id| self.write_row("DELETE FROM tasks WHERE id = ?1", 1, values![id]))?;
        positions().try_for_each(|seq| self.write_row("DELETE FROM attempts WHERE seq = ?1", 1, values![seq]))?;
        vtasks.iter().try_for_each(|vtask| self.write_row("DELETE FROM vtasks WHERE id = ?1", 1, values![*vtask]))?;
        for attempt in tasks.iter().flat_map(|(_, attempts)| &attempts.with_chunks) {
            self.write("DELETE FROM output_chunks WHERE attempt = ?1", values![*attempt])?;
        }
        let sql = "DELETE FROM calls WHERE app = ?1 AND task BETWEEN ?2 AND ?3 \
                   AND (SELECT id FROM tasks WHERE id = calls.task) IS NULL";
        self.write(sql, values![app, ids().min(), ids().max()])?;
        self.thinned.insert(app);
        self.reserve_positions(positions().max().unwrap_or(0))
    }

    fn trim_history(&mut self, app: AppId, time: WallTime, last: TaskId, limit: usize) -> Stored<bool> {
        let sql = "SELECT id, time FROM events WHERE app = ?1 ORDER BY id";
        let mut events: Vec<(u64, WallTime)> =
            self.database.first(limit + 1, sql, values![app], |mut row| Ok((row.take()?, row.take()?)))?;
        // The newest stays, so that SQLite gives no id twice.
        events.pop();
        events.retain(|(_, logged)| *logged <= time);
        events.iter().try_for_each(|(id, _)| self.write_row("DELETE FROM events WHERE id = ?1", 1, values![*id]))?;
        if self.thinned.contains(&app) {
            self.transaction()?;
            self.identities()?.compact(self.up_to_date_tasks()?, app, last)?;
            if !self.database.release_space()? {
                return Ok(false);
            }
            self.thinned.remove(&app);
            self.shrinks_after_commit = true;
        }
        Ok(events.len() < limit)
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
}
