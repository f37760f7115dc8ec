//! Attempts, their output and events.

use super::Writer;
use crate::sql::values;
use crate::summary::{self, SaveDue};
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::{NewEvent, Summary};

/// How many apps' sums are kept in memory. Only a few can end tasks so fast that it matters.
const MOST_SUMMARIES_KEPT: usize = 8;

impl Writer {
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
    fn insert_attempt(&mut self, attempt: AttemptRecord) -> Stored<()> {
        let (app, Measured { stdout, stderr, details, .. }) = (attempt.app, &attempt.measured);
        let details = details.as_ref().map(serde_json::to_string).transpose()?;
        let output_bytes = if attempt.outcome.is_success() { 0 } else { stdout.0.len() + stderr.0.len() };
        let text_bytes = output_bytes + details.as_ref().map_or(0, String::len);
        if attempt.stdout_chunks > 0 {
            // Only the store knows how much output it has.
            self.summaries.remove(&app);
        } else if let Some(kept) = self.summaries.get_mut(&app) {
            summary::add_record(kept, &attempt);
        }
        self.transaction()?;
        self.pending.get_mut().insert_attempt(&*self.database, (attempt, details))?;
        if self.summaries_due.entry(app).or_default().count_attempt(text_bytes) {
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
}
