//! An app's attempts: one by one, summed up, and while they run.

use crate::{AttemptView, TaskView};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use utoipa::ToSchema;

/// The tasks that one bounded look at the store has found. There may be none, and yet more to look at.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskPage {
    pub tasks: Vec<TaskView>,
    /// The `after` of the next page, unless this is the last.
    pub next: Option<TaskId>,
}

/// An attempt with what it needs of its task to stand alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptRow {
    /// Its place in the order in which attempts ended.
    pub position: u64,
    pub module: String,
    pub body: Text,
    pub created: ShownTime,
    pub attempt: AttemptView,
}

/// When and where an attempt ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Span {
    pub task_id: TaskId,
    pub module: String,
    pub host: String,
    pub slot: SlotId,
    /// Microseconds since the Unix epoch.
    #[schema(value_type = i64)]
    pub started_us: WallTime,
    pub duration_us: u64,
    pub succeeded: bool,
}

/// What a running attempt has printed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LiveOutput {
    pub attempt_id: AttemptId,
    pub stdout: OutputPiece,
    pub stderr: OutputPiece,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct OutputPiece {
    pub text: Text,
    /// Bytes before `text` that were asked for and are no longer kept.
    pub skipped: u64,
    /// The offset to ask for next.
    pub next: u64,
}

/// How far a follower has read an attempt's two streams. Of any other attempt it has read nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputCursor {
    pub attempt: AttemptId,
    pub stdout: u64,
    pub stderr: u64,
}

impl OutputCursor {
    pub fn in_attempt(self, attempt: AttemptId) -> Self {
        if self.attempt == attempt { self } else { Self { attempt, stdout: 0, stderr: 0 } }
    }
}

const CUT_MARK: [&str; 2] = ["\n[... output cut: truncated from ", " bytes ...]\n"];

/// What stands in a record for the part of an output of `total` bytes that was cut out.
pub fn cut_mark(total: u64) -> String {
    format!("{}{total}{}", CUT_MARK[0], CUT_MARK[1])
}

/// What a follower that has read `offset` bytes of a stream has not seen of its record.
pub fn unread_part(recorded: &[u8], offset: u64) -> Vec<u8> {
    let from = |bytes: &[u8], at: u64| bytes.get(at as usize..).unwrap_or_default().to_vec();
    let Some((mark_start, total)) = find_cut(recorded) else { return from(recorded, offset) };
    let tail = &recorded[mark_start + cut_mark(total).len()..];
    match offset.checked_sub(total.saturating_sub(tail.len() as u64)) {
        Some(within_tail) => from(tail, within_tail),
        None => from(recorded, offset.min(mark_start as u64)),
    }
}

fn find_cut(recorded: &[u8]) -> Option<(usize, u64)> {
    let start = recorded.windows(CUT_MARK[0].len()).position(|window| window == CUT_MARK[0].as_bytes())?;
    let digits = recorded[start + CUT_MARK[0].len()..].split(|byte| *byte == b' ').next()?;
    let total = str::from_utf8(digits).ok()?.parse().ok()?;
    recorded[start..].starts_with(cut_mark(total).as_bytes()).then_some((start, total))
}

/// Sums over all of an app's attempts. Its size follows the app's modules, hosts and slots, and not its tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// The position of the last attempt that is counted.
    pub through: u64,
    /// When the first attempt was recorded, and the length of each step of `ModuleSummary::activity` from then.
    pub origin: WallTime,
    pub step_us: i64,
    pub modules: BTreeMap<ModuleId, ModuleSummary>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModuleSummary {
    pub hosts: BTreeMap<String, Totals>,
    pub slots: BTreeSet<SlotId>,
    /// First attempts, by the module that their task came from.
    pub sources: BTreeMap<String, u64>,
    /// Run times, by [`duration_class`].
    pub durations: BTreeMap<u16, u64>,
    /// In the order in which they were first seen.
    pub phases: Vec<PhaseTotals>,
    /// Slowest first.
    pub slowest: Vec<SlowAttempt>,
    pub failures: Vec<FailureGroup>,
    /// Attempts that succeeded and that did not, in each step of time.
    pub activity: Vec<(u64, u64)>,
    /// Attempts that ended in each of the last seconds in which any did.
    pub recent: BTreeMap<i64, u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub attempts: u64,
    pub failed: u64,
    pub waited_us: u64,
    pub ran_us: u64,
    pub cpu_us: u64,
    pub peak_memory_kb: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
    /// The standard output and standard error that the store keeps.
    pub kept_bytes: u64,
    /// From the first start to the last end.
    pub period: Option<(WallTime, WallTime)>,
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let periods = self.period.into_iter().chain(other.period);
        Self {
            attempts: self.attempts + other.attempts,
            failed: self.failed + other.failed,
            waited_us: self.waited_us.saturating_add(other.waited_us),
            ran_us: self.ran_us.saturating_add(other.ran_us),
            cpu_us: self.cpu_us.saturating_add(other.cpu_us),
            peak_memory_kb: self.peak_memory_kb.max(other.peak_memory_kb),
            input_bytes: self.input_bytes.saturating_add(other.input_bytes),
            output_bytes: self.output_bytes.saturating_add(other.output_bytes),
            kept_bytes: self.kept_bytes + other.kept_bytes,
            period: periods.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))),
        }
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(totals: I) -> Self {
        totals.fold(Self::default(), std::ops::Add::add)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PhaseTotals {
    pub name: String,
    pub count: u64,
    pub total_us: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowAttempt {
    pub task: TaskId,
    pub host: String,
    pub duration_us: u64,
}

/// Attempts with one cause and code, whose last words differ at most in numbers and paths.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailureGroup {
    pub outcome: Outcome,
    /// Those of the first. None for a group that takes in all others, once a module has too many.
    pub words: Option<String>,
    pub count: u64,
    /// The first few.
    pub tasks: Vec<TaskId>,
    pub hosts: BTreeSet<String>,
}

const CLASSES_PER_DOUBLING: f64 = 8.0;

/// Durations of one class are within 5% of [`class_duration_us`].
pub fn duration_class(duration_us: u64) -> u16 {
    ((duration_us.max(1) as f64).log2() * CLASSES_PER_DOUBLING).round() as u16
}

pub fn class_duration_us(class: u16) -> f64 {
    (f64::from(class) / CLASSES_PER_DOUBLING).exp2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_gets_only_what_it_has_not_read() {
        let unread = |recorded: &str, offset| String::from_utf8(unread_part(recorded.as_bytes(), offset)).unwrap();
        assert_eq!([0, 4, 9].map(|offset| unread("whole\n", offset)), ["whole\n", "e\n", ""]);
        let mark = cut_mark(100);
        let cut = format!("head{mark}tail");
        assert_eq!(unread(&cut, 2), format!("ad{mark}tail"));
        assert_eq!(unread(&cut, 50), format!("{mark}tail"));
        assert_eq!([96, 98, 100].map(|offset| unread(&cut, offset)), ["tail", "il", ""]);
    }
}
