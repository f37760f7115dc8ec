//! `--halt`, and the exit status.

use scalebox_model::{Cause, Outcome};

/// The status counts failed jobs up to 100, and this stands for more.
const MANY_FAILED: u64 = 101;

#[derive(Clone, Copy, PartialEq)]
pub enum Halt {
    Never,
    When(Stop, Counted, Threshold),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    /// Running jobs are killed.
    Now,
    /// Running jobs may end.
    Soon,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Counted {
    Failures,
    Successes,
    All,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Threshold {
    Count(u64),
    Percent(f64),
}

impl Halt {
    pub fn parse(text: &str) -> Result<Self, String> {
        let spelled_out = match text {
            "never" | "0" => return Ok(Self::Never),
            "1" => "soon,fail=1",
            "2" => "now,fail=1",
            "-1" => "soon,success=1",
            "-2" => "now,success=1",
            _ if text.ends_with('%') && !text.contains('=') => &format!("soon,fail={text}"),
            _ => text,
        };
        Self::read(spelled_out).ok_or_else(|| {
            "it must be never, or now or soon with fail, success or done and a count, as in now,fail=1 or soon,fail=20%"
                .into()
        })
    }

    fn read(text: &str) -> Option<Self> {
        let (stop, (counted, threshold)) = text.split_once(',').and_then(|(a, b)| Some((a, b.split_once('=')?)))?;
        let stop = match stop {
            "now" => Stop::Now,
            "soon" => Stop::Soon,
            _ => return None,
        };
        let counted = match counted {
            "fail" => Counted::Failures,
            "success" => Counted::Successes,
            "done" => Counted::All,
            _ => return None,
        };
        let threshold = match threshold.strip_suffix('%') {
            Some(percent) => Threshold::Percent(percent.parse().ok().filter(|it| *it > 0.0 && *it <= 100.0)?),
            None => Threshold::Count(threshold.parse().ok().filter(|it| *it > 0)?),
        };
        Some(Self::When(stop, counted, threshold))
    }

    pub fn needs_total(self) -> bool {
        matches!(self, Self::When(_, _, Threshold::Percent(_)))
    }
}

/// Counts the jobs that have ended.
pub struct Tally {
    halt: Halt,
    /// Known if the rule [needs it](Halt::needs_total).
    total: u64,
    pub ended: u64,
    pub failed: u64,
    /// The exit status is fixed at the halt, whatever the jobs that still run do.
    halted_with: Option<u8>,
}

impl Tally {
    pub fn new(halt: Halt, total: Option<u64>) -> Self {
        Self { halt, total: total.unwrap_or(0).max(1), ended: 0, failed: 0, halted_with: None }
    }

    /// Says how to stop, if this job is the one that halts the run.
    pub fn count(&mut self, outcome: Outcome) -> Option<Stop> {
        self.ended += 1;
        self.failed += u64::from(!outcome.is_success());
        let (Halt::When(stop, counted, threshold), None) = (self.halt, self.halted_with) else { return None };
        let count = match counted {
            Counted::Failures => self.failed,
            Counted::Successes => self.ended - self.failed,
            Counted::All => self.ended,
        };
        self.halted_with = Some(match threshold {
            Threshold::Count(least) if count < least => return None,
            Threshold::Percent(least) if (count as f64) * 100.0 < least * self.total as f64 => return None,
            _ if counted == Counted::Successes => 0,
            Threshold::Count(1) if outcome.cause == Cause::Timeout => u8::MAX,
            Threshold::Count(1) => outcome.code.try_into().unwrap_or(u8::MAX),
            _ => self.status(),
        });
        Some(stop)
    }

    pub fn has_halted(&self) -> bool {
        self.halted_with.is_some()
    }

    pub fn status(&self) -> u8 {
        let failed = if self.halt.needs_total() { (self.failed * 100).div_ceil(self.total) } else { self.failed };
        self.halted_with.unwrap_or(failed.min(MANY_FAILED) as u8)
    }
}
