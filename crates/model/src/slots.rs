//! Where a module's declared slots are.

use crate::{limits, words};
use serde::{Deserialize, Serialize};

/// The short name of the server's own host.
pub const HEAD_HOST: &str = "h0";

/// `PATTERN[:COUNT[:GROUP_PREFIX]]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotRule {
    /// `h0` means the head of the module's cluster.
    pub pattern: String,
    pub count: u32,
    pub group_prefix: Option<String>,
}

impl SlotRule {
    pub fn on_head() -> Self {
        Self { pattern: HEAD_HOST.into(), count: 1, group_prefix: None }
    }
}

/// Whether a name or pattern that a user typed is meant as a regex.
pub fn is_regex(text: &str) -> bool {
    text.contains(['*', '+', '?', '^', '$', '[', ']', '{', '}', '(', ')', '|'])
}

/// Matches short host names.
#[derive(Clone, Debug)]
pub enum HostPattern {
    /// Names that start with it. After a digit a separator must follow: `n` takes `n01`, and `n0` only `n0-1`.
    Plain(String),
    /// Searched unanchored.
    Regex(regex::bytes::Regex),
}

impl HostPattern {
    pub fn new(pattern: &str) -> Result<Self, String> {
        if is_regex(pattern) || pattern.contains(['\\', '.']) {
            limits::regex(pattern).map(Self::Regex)
        } else {
            Ok(Self::Plain(pattern.into()))
        }
    }

    pub fn matches(&self, host: &str) -> bool {
        const SEPARATORS: [char; 3] = ['-', '_', '.'];
        match self {
            Self::Plain(name) => host.strip_prefix(name.as_str()).is_some_and(|rest| {
                rest.is_empty() || rest.starts_with(SEPARATORS) || !name.ends_with(|c: char| c.is_ascii_digit())
            }),
            Self::Regex(regex) => regex.is_match(host.as_bytes()),
        }
    }
}

words! {
    pub enum SlotStatus {
        /// It starts when it is needed and its host is up.
        Ready = "READY",
        Starting = "STARTING",
        On = "ON",
        /// It has been turned off, its app has ended or its host is gone.
        Off = "OFF",
        Error = "ERROR",
    }
}
