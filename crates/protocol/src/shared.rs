//! Calls on shared state: semaphores, variables, globals and queues.

use crate::ask::requests;
use crate::{Change, Query, Request, Selected};
use scalebox_model::{AppId, ConflictAction, VtaskId};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scope {
    /// Globals.
    Server,
    App(AppId),
    Vtask(VtaskId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extreme {
    Min,
    Max,
}

/// The name of one semaphore or variable, or a regex, which selects many.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Name {
    pub text: String,
    /// The user has said that it is a regex. Without that, only a missing name that looks like one is.
    pub is_regex: bool,
}

impl Name {
    /// Names that are made from file names often hold `+`, `?` or brackets, and hardly ever these marks.
    pub fn looks_like_regex(&self) -> bool {
        self.is_regex || self.text.starts_with('^') || self.text.contains(".*") || self.text.contains(".+")
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self { text: text.into(), is_regex: false }
    }
}

requests! {
    pub enum SharedChange in shared_changes, sent as |change| Request::Change(Change::Shared(change));

    /// All or nothing.
    CreateSemaphores { scope: Scope, values: Vec<(String, i64)>, conflict: Option<ConflictAction> } -> (),
    /// The reply is the new value.
    AddToSemaphore { scope: Scope, name: Name, delta: i64, auto_create: bool } -> Selected<i64>,
    /// All or nothing. Each name is one semaphore's. The reply has their new values.
    AddToSemaphores { scope: Scope, deltas: BTreeMap<String, i64>, auto_create: bool } -> Vec<(String, i64)>,
    DeleteSemaphore { scope: Scope, name: Name } -> (),
    /// Increments the smallest member or decrements the largest. The reply lists that one member.
    StepGroup { scope: Scope, pattern: String, member: Extreme } -> Vec<(String, i64)>,
    SetVariable { scope: Scope, name: String, value: String } -> (),
    DeleteVariable { scope: Scope, name: Name } -> (),
    Push { queue: String, value: String, priority: f64 } -> (),
    Pull { queue: String } -> String,
    Purge { queue: String } -> (),
}

requests! {
    pub enum SharedQuery in shared_queries, sent as |query| Request::Query(Query::Shared(query));

    /// With `auto_create`, a missing one reads as 0.
    Semaphore { scope: Scope, name: Name, auto_create: bool } -> Selected<i64>,
    /// Those that start with the pattern, which may be empty.
    Semaphores { scope: Scope, pattern: String } -> Vec<(String, i64)>,
    /// The reply lists that one member.
    GroupExtreme { scope: Scope, pattern: String, member: Extreme } -> Vec<(String, i64)>,
    /// The argument is `(PREFIX)REST`.
    GroupDistance { scope: Scope, argument: String, from: Extreme } -> i64,
    Variable { scope: Scope, name: Name } -> Selected<String>,
    /// Those that start with the pattern, which may be empty.
    Variables { scope: Scope, pattern: String } -> Vec<(String, String)>,
    /// At least one value, and up to `count`.
    Peek { queue: String, count: u32 } -> Vec<String>,
}

impl SharedChange {
    /// Queues belong to the server.
    pub fn scope(&self) -> Scope {
        match self {
            Self::CreateSemaphores { scope, .. }
            | Self::AddToSemaphore { scope, .. }
            | Self::AddToSemaphores { scope, .. }
            | Self::DeleteSemaphore { scope, .. }
            | Self::StepGroup { scope, .. }
            | Self::SetVariable { scope, .. }
            | Self::DeleteVariable { scope, .. } => *scope,
            Self::Push { .. } | Self::Pull { .. } | Self::Purge { .. } => Scope::Server,
        }
    }
}

impl SharedQuery {
    pub fn scope(&self) -> Scope {
        match self {
            Self::Semaphore { scope, .. }
            | Self::Semaphores { scope, .. }
            | Self::GroupExtreme { scope, .. }
            | Self::GroupDistance { scope, .. }
            | Self::Variable { scope, .. }
            | Self::Variables { scope, .. } => *scope,
            Self::Peek { .. } => Scope::Server,
        }
    }
}
