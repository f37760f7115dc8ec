//! An app's attempts as a file, a page at a time, so that memory does not grow with the app.

use scalebox_model::{AppId, SlotId, script_phases, words};
use scalebox_protocol::{AttemptRow, Read};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

const PAGE_ATTEMPTS: u32 = 1_000;

#[rustfmt::skip]
const COLUMNS: [&str; 24] = [
    "task_id", "attempt", "module", "body", "host", "slot", "code", "cause", "message", "created", "dispatched",
    "started", "ended", "recorded", "seconds", "cpu_seconds", "peak_memory_kb", "input_bytes", "output_bytes",
    "timestamps", "input_files", "output_files", "extra_attrs", "notes",
];
const TEXT_COLUMNS: [&str; 3] = ["stdout", "stderr", "custom_text"];

words! {
    pub enum ExportFormat {
        Csv = "csv",
        JsonLines = "jsonl",
        /// Chrome's trace events, which Perfetto opens.
        Trace = "trace",
    }
}

/// Send [`Export::request`], write what [`Export::take`] makes of the answer, and go on until there is no request.
pub struct Export {
    app: AppId,
    format: ExportFormat,
    texts: bool,
    /// None once all is written.
    after: Option<u64>,
    /// In a trace a host is a process, with this number, and a slot is a thread.
    hosts: BTreeMap<String, usize>,
    slots: BTreeSet<SlotId>,
}

impl Export {
    /// With `texts`, the records have their standard output, standard error and custom text.
    pub fn new(app: AppId, format: ExportFormat, texts: bool) -> Self {
        let texts = texts && format != ExportFormat::Trace;
        Self { app, format, texts, after: Some(0), hosts: BTreeMap::new(), slots: BTreeSet::new() }
    }

    pub fn request(&self) -> Option<Read> {
        Some(Read::Attempts { app: self.app, after: self.after?, limit: PAGE_ATTEMPTS, texts: self.texts })
    }

    pub fn take(&mut self, rows: &[AttemptRow]) -> Vec<u8> {
        let is_first = std::mem::replace(&mut self.after, rows.last().map(|row| row.position)) == Some(0);
        match self.format {
            ExportFormat::Csv => self.csv(rows, is_first),
            ExportFormat::JsonLines => rows.iter().flat_map(|row| format!("{}\n", record(row)).into_bytes()).collect(),
            ExportFormat::Trace => self.trace(rows, is_first).into(),
        }
    }

    fn csv(&self, rows: &[AttemptRow], is_first: bool) -> Vec<u8> {
        let columns = [&COLUMNS[..], if self.texts { &TEXT_COLUMNS } else { &[] }].concat();
        let heading = is_first.then(|| columns.iter().map(|name| name.to_string()).collect());
        let cells = |record: Value| columns.iter().map(|name| cell(&record[name])).collect::<Vec<_>>();
        let mut writer = csv::Writer::from_writer(Vec::new());
        for line in heading.into_iter().chain(rows.iter().map(record).map(cells)) {
            writer.write_record(line).expect("lines of one length can be written to memory");
        }
        writer.into_inner().expect("memory takes all")
    }

    fn trace(&mut self, rows: &[AttemptRow], is_first: bool) -> String {
        let mut text = String::from(if is_first { "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[" } else { "" });
        for row in rows {
            let mut is_first_event = self.slots.is_empty();
            for event in self.events(row) {
                text += &format!("{}\n{event}", if std::mem::take(&mut is_first_event) { "" } else { "," });
            }
        }
        text + if rows.is_empty() { "\n]}\n" } else { "" }
    }

    fn events(&mut self, row: &AttemptRow) -> Vec<Value> {
        let attempt = &row.attempt;
        let (mut events, next, slot) = (Vec::new(), self.hosts.len() + 1, attempt.slot);
        let host = *self.hosts.entry(attempt.host.clone()).or_insert(next);
        let naming = |what: &str, name: &str| -> Value {
            json!({"ph": "M", "name": what, "pid": host, "tid": slot, "args": {"name": name}})
        };
        events.extend((host == next).then(|| naming("process_name", &attempt.host)));
        events.extend(self.slots.insert(slot).then(|| naming("thread_name", &format!("{} slot {slot}", row.module))));
        let slice = |name: &str, category: &str, start: i64, length: i64| -> Value {
            json!({"ph": "X", "name": name, "cat": category, "pid": host, "tid": slot, "ts": start, "dur": length})
        };
        let start = attempt.started.unwrap_or(attempt.dispatched).0;
        let end = attempt.ended.unwrap_or(attempt.recorded).0.max(start);
        let mut whole = slice(&row.module, if attempt.code == 0 { "task" } else { "failed" }, start.0, end.0 - start.0);
        whole["args"] = json!({
            "task_id": attempt.task_id, "attempt": attempt.attempt, "body": row.body,
            "code": attempt.code, "cause": attempt.cause,
        });
        events.push(whole);
        // Slices must nest, and a script may write any time.
        let mut times: Vec<_> =
            attempt.timestamps.iter().map(|(time, label)| (time.0.clamp(start, end), label.clone())).collect();
        times.sort_by_key(|(time, _)| *time);
        events.extend(script_phases(start, times).map(|(name, at, length)| slice(&name, "phase", at.0, length as i64)));
        events
    }
}

/// One attempt as one flat JSON object.
fn record(row: &AttemptRow) -> Value {
    let mut record = json!(row.attempt);
    (record["module"], record["body"], record["created"]) = (json!(row.module), json!(row.body), json!(row.created));
    let attributes = row.attempt.extra_attrs.as_deref().and_then(|text| serde_json::from_str(text).ok());
    record["extra_attrs"] = attributes.unwrap_or_default();
    if row.attempt.stdout_chunks > 0 {
        let (task, number) = (row.attempt.task_id, row.attempt.attempt);
        let advice = format!("`scalebox task logs {task} --attempt {number}` prints it");
        record["stdout"] = format!("[... output cut: it is too long for a record; {advice} ...]\n").into();
    }
    record
}

/// A spreadsheet would run text that starts like a formula, so such text gets an apostrophe in front.
fn cell(value: &Value) -> String {
    const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    match value {
        Value::Null => String::new(),
        Value::Array(items) if items.is_empty() => String::new(),
        Value::String(text) if text.starts_with(['\t', '\r']) || text.trim_start().starts_with(FORMULA_STARTS) => {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
