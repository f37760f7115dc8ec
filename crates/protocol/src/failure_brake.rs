//! When failures make a slot give back the tasks that it holds ahead. The slot decides by itself, because it could run
//! many of them before the server's recall arrives.

use crate::{Assignment, Report};
use scalebox_model::{AttemptId, Cause};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;

/// So many failures in a row put a host or slot under suspicion.
pub const FAILURES_IN_A_ROW: usize = 3;

/// What the server knew of a slot's failures when it sent a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FailureAllowance {
    /// The slot's oldest attempt whose result the server had not counted.
    pub since: AttemptId,
    /// How many attempts from that one on may fail without stopping the slot. None if the module has no `max_failures`.
    pub failures: Option<u64>,
}

#[derive(Clone, Default)]
pub struct FailureBrake {
    in_a_row: usize,
    allowed: Option<u64>,
    /// The failed attempts that count against `allowed`.
    failed: VecDeque<AttemptId>,
    /// The last attempt whose failure has stopped the slot.
    stopped_by: Option<AttemptId>,
}

impl FailureBrake {
    /// Takes the allowance of tasks that have just arrived, and says whether all that wait must go back. They must if
    /// the server sent them before it had heard of the failures that stop the slot.
    pub fn stops_on_receiving(&mut self, tasks: &[Assignment]) -> bool {
        let Some(allowance) = tasks.last().map(|task| task.failure_allowance) else { return false };
        self.allowed = allowance.failures;
        self.failed.retain(|failed| *failed >= allowance.since);
        self.stopped_by >= Some(allowance.since) || self.is_over_allowance()
    }

    /// Counts a result, and says whether the waiting tasks must go back. Only a script's own exit code is passed over:
    /// any other cause says that something is amiss with the slot, or that the server is stopping it.
    pub fn stops_after(&mut self, report: &Report) -> bool {
        if report.outcome.is_success() {
            self.in_a_row = 0;
            return false;
        }
        self.in_a_row += 1;
        self.failed.push_back(report.attempt);
        let stops =
            report.outcome.cause != Cause::Exit || self.in_a_row >= FAILURES_IN_A_ROW || self.is_over_allowance();
        if stops {
            self.stopped_by = Some(report.attempt);
        }
        stops
    }

    fn is_over_allowance(&self) -> bool {
        self.allowed.is_some_and(|allowed| self.failed.len() as u64 > allowed)
    }
}
