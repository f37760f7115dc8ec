//! The lines that a resident script reads and writes.

use super::emits::Emits;
use super::slot::Prepared;
use crate::wire::{RunnerConfig, vtask_path};
use base64::prelude::{BASE64_STANDARD, Engine};
use scalebox_model::{Fields, Headers, NewTask, TaskId, Text, near_miss, parse_headers};
use scalebox_protocol::Assignment;
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::path::PathBuf;

/// How much of a bad answer its message shows.
const QUOTED_BYTES: usize = 200;
/// The fields of an answer whose absence would pass unnoticed.
const OPTIONAL_FIELDS: [&str; 4] = ["tasks", "stdout", "stdout_base64", "stderr"];

#[derive(Serialize)]
struct Question<'a> {
    id: TaskId,
    body: &'a str,
    headers: &'a Headers,
    /// What a script that is not resident would find in `TASK_ATTEMPT` and `VTASK_DIR`.
    #[serde(skip_serializing_if = "Option::is_none")]
    attempt: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vtask_dir: Option<PathBuf>,
    #[serde(skip_serializing_if = "Fields::is_empty")]
    fields: &'a Fields,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    inputs: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    outputs: &'a [String],
    /// The lines of `gathered.jsonl`.
    #[serde(skip_serializing_if = "Option::is_none")]
    gathered: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
pub struct ResidentAnswer<'a> {
    pub id: TaskId,
    pub code: u8,
    #[serde(borrow)]
    tasks: Option<Vec<FollowOn<'a>>>,
    pub stdout: Option<String>,
    /// Standard output that a JSON string cannot hold.
    #[serde(default, rename = "stdout_base64", deserialize_with = "from_base64")]
    pub stdout_bytes: Vec<u8>,
    pub stderr: Option<String>,
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    pub result: Option<&'a RawValue>,
}

fn even_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

/// Reads a line with which a script says that it loads code or data, or that it has done so.
pub fn read_loading(line: &[u8]) -> Option<bool> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Loading {
        loading: bool,
    }
    // Failing to parse every answer would be slow.
    let line = Some(line).filter(|line| line.starts_with(br#"{"loading""#))?;
    serde_json::from_slice(line).ok().map(|Loading { loading }| loading)
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(Option::<String>::deserialize(deserializer)?.unwrap_or_default()).map_err(Error::custom)
}

/// An answer may have fields of the script's own, but one that is nearly ours would lose tasks or output.
fn check_field_names(line: &[u8]) -> Result<(), String> {
    let fields: BTreeMap<&str, IgnoredAny> = serde_json::from_slice(line).unwrap_or_default();
    let mut own = fields.into_keys().filter(|name| !["id", "code"].contains(name));
    match own.find_map(|name| Some((name, near_miss(name, OPTIONAL_FIELDS)?))) {
        Some((name, meant)) => Err(format!("the resident script's answer has `{name}`; did you mean `{meant}`?")),
        None => Ok(()),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FollowOn<'a> {
    module: Option<String>,
    #[serde(borrow)]
    body: &'a RawValue,
    #[serde(borrow)]
    headers: Option<&'a RawValue>,
}

pub fn write_question(
    task: &Assignment,
    prepared: &Prepared,
    config: &RunnerConfig,
    line: &mut Vec<u8>,
) -> Result<(), String> {
    let body = str::from_utf8(&task.body.0)
        .map_err(|_| "the body is not UTF-8, which a resident script's JSON cannot hold")?;
    let vtask_dir = task.vtask_dir.map(|dir| vtask_path(&config.paths.apps_dir, dir));
    if let Some(path) = &vtask_dir {
        std::fs::create_dir_all(path).map_err(|error| format!("cannot make {}: {error}", path.display()))?;
    }
    let attempt = Some(task.number).filter(|number| *number > 1);
    let mut lines = Vec::new();
    prepared
        .members
        .iter()
        .try_for_each(|members| members.write_lines(&mut lines))
        .map_err(|error| error.to_string())?;
    let gathered =
        prepared.members.as_ref().map(|_| serde_json::Deserializer::from_slice(&lines).into_iter().flatten().collect());
    let (headers, fields, inputs, outputs) =
        (&task.headers, &task.fields, &prepared.paths.inputs, &prepared.paths.outputs);
    let question = serde_json::to_vec(&Question {
        id: task.task,
        body,
        headers,
        attempt,
        vtask_dir,
        fields,
        inputs,
        outputs,
        gathered,
    });
    line.extend(question.map_err(|error| error.to_string())?);
    line.push(b'\n');
    Ok(())
}

impl<'a> ResidentAnswer<'a> {
    /// The error says what is wrong with the line, for the record of the task whose answer was due.
    pub fn read(line: &'a [u8], due: TaskId) -> Result<Self, String> {
        match serde_json::from_slice::<Self>(line) {
            Ok(answer) if answer.id == due => check_field_names(line).map(|()| answer),
            Ok(answer) => Err(format!(
                "the resident script answered out of order: for task {}, when task {due} was due",
                answer.id
            )),
            Err(error) => Err(format!(
                "the resident script answered garbage, not {{\"id\":{due},\"code\":0}}: `{}` ({error})",
                String::from_utf8_lossy(&line[..line.len().min(QUOTED_BYTES)]).trim_end()
            )),
        }
    }

    pub fn add_tasks(&mut self, config: &RunnerConfig, emits: &mut Emits) -> Result<(), String> {
        for FollowOn { module, body, headers } in self.tasks.take().unwrap_or_default() {
            // A body that is no string, such as an object, keeps its JSON text.
            let body = serde_json::from_str::<String>(body.get()).unwrap_or_else(|_| body.get().into());
            let headers = headers.map_or(Ok(Headers::new()), |headers| parse_headers(headers.get()))?;
            let module = module.filter(|name| !name.is_empty());
            emits.add_written(config, NewTask { module, body: Text(body.into()), headers, ..NewTask::default() })?;
        }
        Ok(())
    }
}
