//! An app's attempts as a file, a page at a time, so that memory does not grow with the app.

use crate::exact::base64_unless_utf8;
use base64::prelude::{BASE64_STANDARD, Engine};
use scalebox_model::{AppId, AttemptId, SlotId, script_phases, words};
use scalebox_protocol::{AttemptRow, CutOutputs, ask};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

const PAGE_ATTEMPTS: u32 = 1_000;

#[rustfmt::skip]
const COLUMNS: [&str; 24] = [
    "task_id", "attempt", "module", "body", "host", "slot", "code", "cause", "message", "created", "dispatched",
    "started", "ended", "recorded", "seconds", "cpu_seconds", "peak_memory_kb", "input_bytes", "output_bytes",
    "timestamps", "input_files", "output_files", "extra_attrs", "notes",
];
const TEXT_COLUMNS: [&str; 4] = ["stdout", "stderr", "custom_text", "stdout_cut_from"];
const PROVENANCE_COLUMNS: [&str; 8] =
    ["fields", "command", "directory", "image", "image_digest", "commit", "parent_task_id", "log"];
const BODY_BASE64: &str = "body_base64";
const STDOUT_BASE64: &str = "stdout_base64";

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
    /// What is left to write of the last page.
    parts: VecDeque<Part>,
    /// The first bytes of a character, or of a base64 group, that goes on in the next chunk.
    unfinished: Vec<u8>,
    /// Whether the long standard output that is being written has bytes that are not UTF-8.
    is_binary: bool,
    pub cuts: CutOutputs,
}

enum Part {
    Text(Vec<u8>),
    /// A piece of a long standard output, which stands between quote marks.
    Chunk {
        attempt: AttemptId,
        index: u32,
        is_last: bool,
        as_base64: bool,
    },
    /// Where a long standard output is written again in base64, if it has turned out not to be UTF-8.
    ExactCopy {
        attempt: AttemptId,
        chunks: u32,
    },
}

fn chunk_parts(attempt: AttemptId, chunks: u32, as_base64: bool) -> impl DoubleEndedIterator<Item = Part> {
    (0..chunks).map(move |index| Part::Chunk { attempt, index, is_last: index + 1 == chunks, as_base64 })
}

pub enum ExportStep {
    Page(ask::Attempts),
    Chunk(ask::OutputChunk),
}

impl Export {
    /// With `texts`, the records have their standard output, standard error and custom text.
    pub fn new(app: AppId, format: ExportFormat, texts: bool) -> Self {
        let texts = texts && format != ExportFormat::Trace;
        let (hosts, slots, parts, unfinished, cuts) = Default::default();
        Self { app, format, texts, after: Some(0), hosts, slots, parts, unfinished, is_binary: false, cuts }
    }

    /// What to ask the server next. None once the export is complete.
    pub fn next_step(&self) -> Option<ExportStep> {
        Some(match self.parts.front() {
            Some(&Part::Chunk { attempt, index, .. }) => ExportStep::Chunk(ask::OutputChunk { attempt, index }),
            _ => ExportStep::Page(ask::Attempts {
                app: self.app,
                after: self.after?,
                limit: PAGE_ATTEMPTS,
                texts: self.texts,
            }),
        })
    }

    /// Takes the reply to an [`ExportStep::Page`], and gives the next piece of the export.
    pub fn take_page(&mut self, rows: &[AttemptRow]) -> Vec<u8> {
        self.add_page(rows);
        self.with_ready_text(Vec::new())
    }

    /// Takes the reply to an [`ExportStep::Chunk`], and gives the next piece of the export.
    pub fn take_chunk(&mut self, bytes: &[u8]) -> Vec<u8> {
        let Some(Part::Chunk { index, is_last, as_base64, .. }) = self.parts.pop_front() else {
            panic!("no chunk was asked for")
        };
        let text =
            if as_base64 { self.base64_chunk(bytes, is_last) } else { self.quoted_chunk(bytes, index == 0, is_last) };
        self.with_ready_text(text.into())
    }

    fn with_ready_text(&mut self, mut text: Vec<u8>) -> Vec<u8> {
        while let Some(part) = self.parts.pop_front() {
            match part {
                Part::Text(more) => text.extend(more),
                Part::ExactCopy { attempt, chunks } => self.start_exact_copy(attempt, chunks),
                Part::Chunk { .. } => {
                    self.parts.push_front(part);
                    break;
                }
            }
        }
        text
    }

    fn start_exact_copy(&mut self, attempt: AttemptId, chunks: u32) {
        if std::mem::take(&mut self.is_binary) {
            let key = if self.format == ExportFormat::Csv { String::new() } else { format!(",\"{STDOUT_BASE64}\":") };
            self.parts.push_front(Part::Text("\"".into()));
            chunk_parts(attempt, chunks, true).rev().for_each(|part| self.parts.push_front(part));
            self.parts.push_front(Part::Text((key + "\"").into()));
        }
    }

    fn add_page(&mut self, rows: &[AttemptRow]) {
        let is_first = std::mem::replace(&mut self.after, rows.last().map(|row| row.position)) == Some(0);
        if self.format == ExportFormat::Trace {
            let trace = self.trace(rows, is_first);
            return self.parts.push_back(Part::Text(trace.into()));
        }
        let columns = match self.texts {
            true => [&COLUMNS[..], &TEXT_COLUMNS, &PROVENANCE_COLUMNS, &[BODY_BASE64, STDOUT_BASE64]].concat(),
            false => [&COLUMNS[..], &PROVENANCE_COLUMNS, &[BODY_BASE64]].concat(),
        };
        if is_first && self.format == ExportFormat::Csv {
            self.parts.push_back(Part::Text((columns.join(",") + "\n").into()));
        }
        for row in rows {
            let (attempt, chunks) = (row.attempt.id, if self.texts { row.attempt.stdout_chunks } else { 0 });
            self.cuts.count(row.attempt.task_id, row.attempt.stdout_cut_from.filter(|_| self.texts));
            let record = record(row);
            if chunks == 0 {
                let is_csv = self.format == ExportFormat::Csv;
                let line = if is_csv { csv_cells(&record, &columns) } else { record.to_string() };
                self.parts.push_back(Part::Text((line + "\n").into()));
                continue;
            }
            let (before, after, end) = match self.format {
                ExportFormat::Csv => {
                    let rest = csv_cells(&record, &columns[COLUMNS.len() + 1..]);
                    (csv_cells(&record, &COLUMNS) + ",\"", format!("\",{rest}"), "\n")
                }
                _ => (json_up_to_stdout(record), "\"".into(), "}\n"),
            };
            self.parts.push_back(Part::Text(before.into()));
            self.parts.extend(chunk_parts(attempt, chunks, false));
            self.parts.extend([Part::Text(after.into()), Part::ExactCopy { attempt, chunks }, Part::Text(end.into())]);
        }
    }

    fn base64_chunk(&mut self, bytes: &[u8], is_last: bool) -> String {
        let mut bytes = [&self.unfinished, bytes].concat();
        self.unfinished = bytes.split_off(bytes.len() - if is_last { 0 } else { bytes.len() % 3 });
        BASE64_STANDARD.encode(bytes)
    }

    fn quoted_chunk(&mut self, bytes: &[u8], is_first: bool, is_last: bool) -> String {
        let mut bytes = [&self.unfinished, bytes].concat();
        let unfinished = bytes.utf8_chunks().last().filter(|_| !is_last).map_or(0, |chunk| chunk.invalid().len());
        self.unfinished = bytes.split_off(bytes.len() - unfinished);
        self.is_binary |= str::from_utf8(&bytes).is_err();
        let text = String::from_utf8_lossy(&bytes);
        match self.format {
            ExportFormat::Csv if is_first => cell(&text.into()).replace('"', "\"\""),
            ExportFormat::Csv => text.replace('"', "\"\""),
            _ => {
                let string = Value::from(text).to_string();
                string[1..string.len() - 1].into()
            }
        }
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
    record["fields"] = json!(row.fields);
    let attributes = row.attempt.extra_attrs.as_deref().and_then(|text| serde_json::from_str(text).ok());
    record["extra_attrs"] = attributes.unwrap_or_default();
    for (name, text) in [(BODY_BASE64, &row.body), (STDOUT_BASE64, &row.attempt.stdout)] {
        if let Some(exact) = base64_unless_utf8(text) {
            record[name] = exact.into();
        }
    }
    record
}

/// The record with `stdout` as its last field, up to that field's opening quote mark.
fn json_up_to_stdout(mut record: Value) -> String {
    record.as_object_mut().map(|fields| fields.shift_remove("stdout"));
    let others = record.to_string();
    format!("{},\"stdout\":\"", &others[..others.len() - 1])
}

/// These columns of a record, with no line end.
fn csv_cells(record: &Value, columns: &[&str]) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let cells = columns.iter().map(|&name| match &record[name] {
        // It may start with `+`, but has no brackets or quote marks with which a formula could do anything.
        Value::String(exact) if [BODY_BASE64, STDOUT_BASE64].contains(&name) => exact.clone(),
        value => cell(value),
    });
    writer.write_record(cells).expect("memory takes all");
    let mut line = writer.into_inner().expect("memory takes all");
    line.pop();
    String::from_utf8(line).expect("the cells are text")
}

/// A spreadsheet would run text that starts like a formula, so such text gets an apostrophe in front.
fn cell(value: &Value) -> String {
    const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    match value {
        Value::Null => String::new(),
        Value::Array(items) if items.is_empty() => String::new(),
        Value::Object(entries) if entries.is_empty() => String::new(),
        Value::String(text) if text.starts_with(['\t', '\r']) || text.trim_start().starts_with(FORMULA_STARTS) => {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
