//! A task: a body and headers, sent to one module.

use crate::{After, AppId, Fields, TaskRequest, check_fields, limits, words};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub type Headers = BTreeMap<String, String>;

/// Bytes that are usually text: a body (file names need not be UTF-8) or captured output. JSON shows them lossily.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, utoipa::ToSchema)]
#[schema(value_type = String)]
#[serde(transparent)]
pub struct Text(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Serialize for Text {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { serializer.serialize_bytes(&self.0) }
    }
}

impl std::fmt::Display for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.0))
    }
}

impl std::fmt::Debug for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        String::from_utf8_lossy(&self.0).fmt(f)
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

words! {
    /// What to do when a task or semaphore exists already.
    pub enum ConflictAction {
        Ignore = "IGNORE",
        Overwrite = "OVERWRITE",
    }
}

/// A task as a user or a script asks for it, before routing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NewTask {
    /// None: the emitter's default sink, or the app's entry module for a start task.
    pub module: Option<String>,
    /// None: the app that the request or the emitter belongs to.
    pub app: Option<AppId>,
    pub body: Text,
    /// Targets (`to_host`, `to_slot`, …) and `conflict_action` travel here, whichever flag or variable set them.
    pub headers: Headers,
    /// Its emitter's are added to these.
    pub fields: Fields,
    pub after: Option<Box<After>>,
}

impl NewTask {
    /// Refuses what could not reach a script as an argument, and a request that cannot be read.
    pub fn check(&self) -> Result<(), String> {
        let size = self.body.0.len();
        if size > limits::BODY_BYTES {
            return Err(format!("a body of {size} bytes is past the limit of {}", limits::BODY_BYTES));
        }
        if self.body.0.contains(&0) {
            return Err("a body cannot hold a NUL byte".into());
        }
        check_headers(&self.headers)?;
        check_fields(&self.fields)?;
        let request = TaskRequest::from_headers(&self.headers);
        request.map(drop).map_err(|cause| format!("task `{:.200}`: {cause}", self.body.to_string()))
    }
}

pub fn check_headers(headers: &Headers) -> Result<(), String> {
    let size = if headers.is_empty() { 0 } else { headers_json(headers).len() };
    if size > limits::HEADERS_BYTES {
        return Err(format!("headers of {size} bytes are past the limit of {}", limits::HEADERS_BYTES));
    }
    Ok(())
}

/// Headers as scripts get them: compact, with `/` and non-ASCII text unescaped.
pub fn headers_json(headers: &Headers) -> String {
    serde_json::to_string(headers).expect("a map of strings is valid JSON")
}

words! {
    /// A task's status as users see it.
    pub enum TaskStatus {
        Initial = "initial",
        /// It waits for other tasks.
        Blocked = "blocked",
        Ready = "ready",
        Queued = "queued",
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

words! {
    #[derive(Default)]
    pub enum VtaskStatus {
        Running = "running",
        /// It was restarted or retried, and has no permit yet.
        #[default]
        Waiting = "waiting",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}
