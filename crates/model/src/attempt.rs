//! How one run of a task ended, and what it left for the record.

use crate::{Text, WallTime, words};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

words! {
    /// Why an attempt ended. It is kept beside the code, because a script may exit with any code.
    pub enum Cause {
        Exit = "exit",
        /// It did not run, since an earlier success with the same key is still up to date.
        Cached = "cached",
        Signal = "signal",
        Timeout = "timeout",
        CouldNotStart = "could_not_start",
        BadFollowOn = "bad_follow_on",
        /// A resident script answered garbage, out of order or not at all.
        BadAnswer = "bad_answer",
        /// It exited 0, but one of its declared outputs does not exist.
        MissingOutput = "missing_output",
        OutputLimit = "output_limit",
        /// A process that the script left running failed, or had to be killed.
        Background = "background",
        /// It left files in the stand-in for the submitter's directory.
        MissingDirectory = "missing_directory",
        /// It exited 0, but what it wrote could not be put on disk.
        SyncFailed = "sync_failed",
        OutOfMemory = "out_of_memory",
        Cancelled = "cancelled",
        /// Its host, agent or runner went away.
        Lost = "lost",
        /// Stopped through no fault of its own: Ctrl-C, `server stop`, or a restart of its vtask.
        Interrupted = "interrupted",
        Preempted = "preempted",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub cause: Cause,
    pub code: i32,
}

impl Outcome {
    pub const SUCCESS: Self = Self::exit(0);

    pub const fn exit(code: i32) -> Self {
        Self { cause: Cause::Exit, code }
    }

    pub const fn signal(number: i32) -> Self {
        Self { cause: Cause::Signal, code: 128 + number }
    }

    /// The outcome with the code that stands for `cause`.
    pub const fn of(cause: Cause) -> Self {
        let code = match cause {
            Cause::Exit
            | Cause::MissingOutput
            | Cause::BadAnswer
            | Cause::OutputLimit
            | Cause::MissingDirectory
            | Cause::SyncFailed => 1,
            Cause::Cached => 0,
            Cause::BadFollowOn => 112,
            Cause::Lost | Cause::Interrupted | Cause::Preempted => 123,
            Cause::Timeout => 124,
            Cause::CouldNotStart => 125,
            Cause::Signal | Cause::OutOfMemory | Cause::Background => 137,
            Cause::Cancelled => 143,
        };
        Self { cause, code }
    }

    pub fn is_success(self) -> bool {
        self == Self::SUCCESS || self.cause == Cause::Cached
    }
}

/// What the runner measured and collected. All of it is empty for a lost attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub started: Option<WallTime>,
    /// From the monotonic clock. The end time is `started` plus this.
    pub duration_us: u64,
    pub cpu_us: u64,
    pub peak_memory_kb: u64,
    /// Capped at `output_text_size` with the cut marked. Empty when it went to the server in chunks.
    pub stdout: Text,
    pub stderr: Text,
    /// None when the task wrote none of the record's files and the engine has nothing to add.
    pub details: Option<Box<Details>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// Why the attempt failed, where the code alone does not say.
    pub message: Option<String>,
    /// The machine's own name, where its host's name does not say it. The server sets it.
    pub machine: Option<String>,
    /// Bad lines in statistics files, and other remarks that fail nothing.
    pub notes: Vec<String>,
    /// How many bytes of standard output there were, if a part of it was cut out.
    pub stdout_cut_from: Option<u64>,
    pub timestamps: Vec<(WallTime, String)>,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub input_files: Vec<String>,
    pub output_files: Vec<String>,
    /// `network-files.txt`, summed for each host.
    pub network: BTreeMap<String, Traffic>,
    /// `auxout.txt`, `custom-out.txt` and `userText`.
    pub custom_text: String,
    /// `extra-attrs.yaml`, as the text of a JSON object.
    pub extra_attrs: Option<String>,
    /// The `result` of a resident script's answer, as JSON.
    pub result: Option<String>,
    /// The file that has all that the attempt printed.
    pub log: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

impl Measured {
    pub fn details_mut(&mut self) -> &mut Details {
        self.details.get_or_insert_default()
    }
}

/// The phases that a script's timestamps mark, each with its name, start and length in microseconds. A timestamp
/// ends the phase that began at the one before it, and gives it its label.
pub fn script_phases(
    started: WallTime,
    timestamps: impl IntoIterator<Item = (WallTime, String)>,
) -> impl Iterator<Item = (String, WallTime, u64)> {
    timestamps.into_iter().enumerate().scan(started, |previous, (index, (time, label))| {
        let start = std::mem::replace(previous, time);
        let name = if label.is_empty() { format!("timestamp {}", index + 1) } else { label };
        Some((name, start, time.0.saturating_sub(start.0).max(0) as u64))
    })
}
