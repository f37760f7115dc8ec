//! Which failures earn another run.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetryRule {
    /// None is `*`: every non-zero code that no other rule names.
    pub code: Option<i32>,
    pub retries: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetryRules(pub Vec<RetryRule>);

impl RetryRules {
    pub fn rule_for(&self, code: i32) -> Option<RetryRule> {
        let with_code = |wanted| self.0.iter().find(|rule| rule.code == wanted).copied();
        with_code(Some(code)).or_else(|| with_code(None))
    }
}

/// How many tasks may fail for good before their module pauses.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MaxFailures {
    Count(u64),
    /// Of all the module's tasks so far.
    Percent(f64),
}
