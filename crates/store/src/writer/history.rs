//! Attempts, their output and events.

use super::Writer;
use crate::sql::values;
use crate::summary::{self, SaveDue};
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::NewEvent;

impl Writer {
    fn save_summary(&mut self, app: AppId) -> Stored<()> {
        let record = serde_json::to_string(&summary::current(&*self.database, app)?)?;
        self.summaries_due.insert(app, SaveDue::after_saving(record.len()));
        let sql = "INSERT INTO summaries VALUES (?1, ?2) ON CONFLICT (app) DO UPDATE SET record = excluded.record";
        self.write_row(sql, 1, values![app, record.as_str()])
    }
}

impl HistoryStore for Writer {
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
}
