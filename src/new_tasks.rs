//! The options that shape new tasks, shared by `run`, `task add` and `vtask add-subtask`.

use crate::context::variable;
use crate::requests::RequestOptions;
use anyhow::{Result, anyhow, ensure};
use scalebox_model::{
    After, ConflictAction, Fields, Headers, LineFormat, NewTask, Text, check_fields, check_headers, merge_fields,
    parse_headers,
};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

const BYTES_PER_AWAITED: usize = 200;
/// `--header :`, which under GNU parallel says that the first line names the columns.
const HEADER_ROW: &str = ":";
const CONFLICT_HEADER: &str = "conflict_action";

#[derive(clap::Args, Default)]
pub struct TaskOptions {
    /// A header for every task; may be repeated
    #[arg(long, short = 'H', value_name = "NAME=VALUE", value_parser = header)]
    header: Vec<(String, String)>,
    /// Headers for every task, as a JSON object
    #[arg(long, value_name = "JSON")]
    headers: Vec<String>,
    /// A named value for every task, which passes on to the tasks that follow from it; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = key_value)]
    field: Vec<(String, String)>,
    /// The host that runs the tasks
    #[arg(long, value_name = "HOST")]
    to_host: Option<String>,
    /// The same, by the host's address
    #[arg(long, value_name = "IP")]
    to_ip: Option<String>,
    /// Read task lines from this file, not from standard input
    #[arg(long, value_name = "FILE")]
    pub task_file: Option<PathBuf>,
    /// Read tasks that wait for one another from this file of JSON lines, or with - from standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["task_file", "null", "conflict_action"])]
    pub graph: Option<PathBuf>,
    /// Bodies end with a NUL byte and are taken literally, as from `find -print0`
    #[arg(long, short = '0')]
    pub null: bool,
    /// IGNORE or OVERWRITE a task that exists already [default: $CONFLICT_ACTION]
    #[arg(long, value_name = "ACTION")]
    conflict_action: Option<ConflictAction>,
    #[command(flatten)]
    pub requests: RequestOptions,
}

/// What flags and variables give to every task. A task line's own module and headers are stronger.
#[derive(Clone, Default)]
pub struct Template {
    pub module: Option<String>,
    pub headers: Headers,
    pub fields: Fields,
    pub after: Option<Box<After>>,
}

impl TaskOptions {
    pub fn with_headers(json: Option<String>) -> Self {
        Self { headers: json.into_iter().collect(), ..Self::default() }
    }

    pub fn template(&self) -> Result<Template> {
        ensure!(
            self.header.iter().all(|(name, _)| !name.is_empty()),
            "`--header {HEADER_ROW}` is only for `run -- CMD`"
        );
        let mut headers = Headers::new();
        if let Some(action) = variable::<ConflictAction>("CONFLICT_ACTION")? {
            headers.insert(CONFLICT_HEADER.into(), action.to_string());
        }
        for json in self.headers.iter().filter(|json| !json.trim().is_empty()) {
            headers.extend(parse_headers(json).map_err(|error| anyhow!("--headers: {error}"))?);
        }
        headers.extend(self.header.iter().cloned());
        let action = self.conflict_action.map(|action| action.to_string());
        for (name, value) in [("to_host", &self.to_host), ("to_ip", &self.to_ip), (CONFLICT_HEADER, &action)] {
            headers.extend(value.clone().filter(|value| !value.is_empty()).map(|value| (name.into(), value)));
        }
        check_headers(&headers).map_err(anyhow::Error::msg)?;
        if headers.contains_key("repeatable") {
            crate::output::note("the header `repeatable` is left out: `--conflict-action OVERWRITE` runs a task again");
        }
        let mut fields = Fields::new();
        for (name, value) in &self.field {
            anyhow::ensure!(fields.insert(name.clone(), value.clone()).is_none(), "--field: the name `{name}` repeats");
        }
        check_fields(&fields).map_err(|why| anyhow!("--field: {why}"))?;
        if self.graph.is_some() {
            // Each line of a graph is a new task, whatever the environment says of others.
            headers.remove(CONFLICT_HEADER);
        }
        Ok(Template { headers, fields, ..Template::default() })
    }

    /// Takes `--header :` out, and says whether it was there.
    pub fn takes_header_row(&mut self) -> bool {
        self.header.extract_if(.., |(name, _)| name.is_empty()).count() > 0
    }

    pub fn names_a_host(&self) -> bool {
        self.to_host.is_some() || self.to_ip.is_some()
    }

    /// A body may be a negative number, so the parser hands `-0` over as one. This takes it back as the flag.
    pub fn claims(&mut self, word: &OsStr) -> bool {
        self.null |= word == "-0";
        word == "-0"
    }

    pub fn line_format(&self, literal: bool) -> LineFormat {
        match (self.null, literal) {
            (true, _) => LineFormat::NulSeparated,
            (false, true) => LineFormat::Literal,
            (false, false) => LineFormat::Parsed,
        }
    }
}

impl Template {
    /// A body from the command line is literal: it holds no module and no headers.
    pub fn task(&self, body: OsString) -> Result<NewTask> {
        self.apply(NewTask { body: Text(body.into_vec()), ..NewTask::default() }).map_err(anyhow::Error::msg)
    }

    pub fn apply(&self, mut task: NewTask) -> Result<NewTask, String> {
        task.module = task.module.or_else(|| self.module.clone());
        for (name, value) in &self.headers {
            task.headers.entry(name.clone()).or_insert_with(|| value.clone());
        }
        task.fields = merge_fields(task.fields, &self.fields)?;
        task.after = task.after.or_else(|| self.after.clone());
        task.check().map(|()| task)
    }

    /// What it adds to the size of each task.
    pub fn bytes(&self) -> usize {
        let awaited = if let Some(After::Tasks(ids)) = self.after.as_deref() { ids.len() } else { 0 };
        let text: usize = self.headers.iter().chain(&self.fields).map(|(name, value)| name.len() + value.len()).sum();
        // Each task that it waits for is a row to the server, and a batch may have only so many.
        text + awaited * BYTES_PER_AWAITED
    }
}

fn header(text: &str) -> Result<(String, String), String> {
    if text == HEADER_ROW { Ok(Default::default()) } else { key_value(text) }
}

pub fn key_value(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or_else(|| format!("`{text}` is not NAME=VALUE"))
}
