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
    pub fields: Fields,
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

/// The total in the first cut mark of a text. A task can print such a mark too, so this proves no cut.
pub fn marked_total(recorded: &[u8]) -> Option<u64> {
    let start = position_of(CUT_MARK[0], recorded)?;
    let digits = recorded[start + CUT_MARK[0].len()..].split(|byte| *byte == b' ').next()?;
    let total = str::from_utf8(digits).ok()?.parse().ok()?;
    recorded[start..].starts_with(cut_mark(total).as_bytes()).then_some(total)
}

/// What a follower that has read `offset` bytes of a stream has not seen of its record, and whether that has a gap.
pub fn unread_part(recorded: &[u8], cut_from: Option<u64>, offset: u64) -> (&[u8], bool) {
    let from = |at: u64| recorded.get(at as usize..).unwrap_or_default();
    let Some(total) = cut_from else { return (from(offset), false) };
    let mark = cut_mark(total);
    let Some(mark_start) = position_of(&mark, recorded) else { return (from(offset), true) };
    let tail_start = (mark_start + mark.len()) as u64;
    match offset.checked_sub(total.saturating_sub(recorded.len() as u64 - tail_start)) {
        Some(within_tail) => (from(tail_start + within_tail), false),
        None => (from(offset.min(mark_start as u64)), true),
    }
}

fn position_of(part: &str, text: &[u8]) -> Option<usize> {
    text.windows(part.len()).position(|window| window == part.as_bytes())
}

/// The standard outputs that a reader has met and that were cut.
#[derive(Default)]
pub struct CutOutputs {
    /// Its task, and its size before the cut.
    first: Option<(TaskId, u64)>,
    more: u64,
}

impl CutOutputs {
    pub fn count(&mut self, task: TaskId, cut_from: Option<u64>) {
        if let Some(total) = cut_from {
            self.more += u64::from(self.first.is_some());
            self.first.get_or_insert((task, total));
        }
    }

    pub fn describe(&self) -> Option<String> {
        let (task, total) = self.first?;
        let more = if self.more > 0 { format!(", as was that of {} more", self.more) } else { String::new() };
        Some(format!(
            "the standard output of task {task} was cut from {total} bytes{more}; the module's `output_text_size` \
             sets how much is kept"
        ))
    }
}

impl AttemptView {
    pub fn describe_cut(&self) -> Option<String> {
        CutOutputs { first: self.stdout_cut_from.map(|total| (self.task_id, total)), more: 0 }.describe()
    }

    /// For a view that leaves the chunks out, so that a long output is not taken for an empty one.
    pub fn point_to_long_stdout(&mut self) {
        if self.stdout_chunks > 0 {
            let command = format!("scalebox task logs {} --attempt {} --stdout", self.task_id, self.attempt);
            self.stdout = Text(format!("[... output too long to show here: `{command}` prints it ...]\n").into());
        }
    }
}

/// What a report needs of the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReportData {
    pub summary: Summary,
    /// The tasks that the summary names as failures or as slow, unless they have been deleted.
    pub examples: BTreeMap<TaskId, ExampleTask>,
    pub ran: Vec<WhatRan>,
}

/// Long values are cut.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ExampleTask {
    pub task_id: TaskId,
    pub body: String,
    #[schema(value_type = BTreeMap<String, String>)]
    pub fields: Fields,
    pub parent_task_id: Option<TaskId>,
}

/// One version of a module. `app update` makes another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WhatRan {
    pub module: String,
    /// As it was written, with its placeholders.
    pub command: Option<String>,
    pub directory: String,
    pub image: Option<String>,
    /// More than one if the image differed between hosts, or changed meanwhile.
    pub image_digests: Vec<String>,
    pub commit: Option<String>,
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
    /// By [`host_key`], so that machines which have shared a name are told apart.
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

/// A host's name holds no space.
pub fn host_key<'a>(host: &'a str, machine: Option<&str>) -> std::borrow::Cow<'a, str> {
    machine.map_or(host.into(), |machine| format!("{host} {machine}").into())
}

pub fn split_host_key(key: &str) -> (&str, Option<&str>) {
    key.split_once(' ').map_or((key, None), |(host, machine)| (host, Some(machine)))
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
        let unread = |recorded: &str, cut_from, offset| {
            let (text, has_gap) = unread_part(recorded.as_bytes(), cut_from, offset);
            format!("{}|{has_gap}", str::from_utf8(text).unwrap())
        };
        assert_eq!([0, 4, 9].map(|offset| unread("whole", None, offset)), ["whole|false", "e|false", "|false"]);
        let mark = cut_mark(100);
        let cut = format!("head{mark}tail");
        assert_eq!(marked_total(cut.as_bytes()), Some(100));
        assert_eq!(unread(&cut, None, 2), format!("ad{mark}tail|false"));
        assert_eq!(unread(&cut, Some(100), 2), format!("ad{mark}tail|true"));
        assert_eq!(unread(&cut, Some(100), 50), format!("{mark}tail|true"));
        assert_eq!([96, 98, 100].map(|offset| unread(&cut, Some(100), offset)), ["tail|false", "il|false", "|false"]);
    }
}
