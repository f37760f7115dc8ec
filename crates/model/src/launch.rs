//! What an agent needs to start a module's slot and run its tasks.

use crate::{Quoting, words};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    pub run: Option<Run>,
    /// How each `{}` is quoted that `run` puts into a shell's `-c` text. A body that the shell would read there fails.
    pub spliced: Vec<Quoting>,
    /// Set for `run -- CMD` and `parallel`, whose `run` has GNU parallel's placeholders.
    pub line: Option<crate::LineSyntax>,
    pub code: Option<Code>,
    /// A script in the code directory that is no hook. With it, a slot that finds no run script fails.
    pub stray_script: Option<String>,
    /// `base_image`, which may hold slot expressions. None is a plain process.
    pub image: Option<String>,
    /// The launch template, which may hold slot expressions.
    pub command: Option<String>,
    /// In order; later wins. Values may hold slot expressions. An empty value removes the variable.
    pub environments: Vec<(String, String)>,
    pub volumes: Vec<String>,
    /// Its container has the submitter's directory, and starts scripts there and not in `WORK_DIR`.
    pub mounts_working_dir: bool,
    pub options: SlotOptions,
    pub task_max_seconds: Option<f64>,
    /// None is 5.
    pub grace_seconds: Option<f64>,
    /// `background: kill`: what a script leaves running is killed, and fails nothing.
    pub kills_background: bool,
    pub output: OutputPolicy,
    /// `batch_atomic`: one run handles all the tasks of one hand-over.
    pub batch_atomic: bool,
    /// `resident`: one script serves the slot's tasks, with up to this many unanswered.
    pub resident: Option<u32>,
    pub disk: DiskGates,
    pub files: crate::DeclaredFiles,
    /// `sync_outputs: no`: a success does not wait until what the task wrote is on disk.
    pub skips_sync: bool,
    /// Shell text that each slot sources once. Its scripts get the variables that this leaves.
    pub activate: Option<String>,
    /// The path, with placeholders, of a file that gets all that a task prints.
    pub log: Option<String>,
}

impl Launch {
    pub fn is_builtin(&self, builtin: Builtin) -> bool {
        self.image.as_deref().map(ImageKind::of) == Some(ImageKind::Builtin(builtin))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Run {
    /// A shell line, given the body and headers as `$1` and `$2`.
    Shell(String),
    /// `{}` in any word is the body.
    Argv(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code {
    /// An absolute directory on the head.
    pub path: String,
    /// Set when the directory is a checkout of this commit, so that hosts may cache their copy.
    pub commit: Option<String>,
    /// Changes with the directory's files, so that an update restarts the slots that hold the old ones.
    pub stamp: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlotOptions {
    pub tmpfs_workdir: bool,
    pub reserved_on_exit: bool,
    pub always_running: bool,
    pub disable_local_mapping: bool,
    pub disable_data_mapping: bool,
    pub disable_tmp_mapping: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutputPolicy {
    pub text_bytes: usize,
    pub keep: Keep,
    /// Standard output is data. It is never cut; past the limit the task fails.
    pub whole_stdout: bool,
}

impl Default for OutputPolicy {
    fn default() -> Self {
        Self { text_bytes: 65_535, keep: Keep::Both, whole_stdout: false }
    }
}

words! {
    /// `text_trunc_mode`: which part of too long a text is kept. Its words name the part that is cut.
    pub enum Keep {
        Head = "TAIL",
        Tail = "HEAD",
        Both = "MIDDLE",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiskGates {
    pub dir_quota: Vec<SpaceLimit>,
    pub free_space: Vec<SpaceLimit>,
    pub task_disk_gb: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpaceLimit {
    pub dir: String,
    /// GiB, as a number or a slot expression. 0 is off.
    pub gb: String,
}

words! {
    pub enum Builtin {
        DirList = "dir-list",
        FileCopy = "file-copy",
        Cron = "cron",
        WaitQueue = "wait-queue",
    }
}

impl Builtin {
    /// The headers, or in upper case the variables, that give `cron` its schedule.
    pub const SCHEDULE_OPTIONS: [&str; 3] = ["schedule", "cron", "cron_expression"];
    /// Where a volume gives `cron` its schedules, as `SCHEDULE[,MODULE]` lines.
    pub const SCHEDULE_FILE: &str = "/cron.txt";
}

/// What a `base_image` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageKind {
    /// Bash and the helpers, from the host's own tools.
    Stock,
    Builtin(Builtin),
    Other,
}

impl ImageKind {
    pub const STOCK_NAME: &str = "scalebox/agent";

    /// NAME, for `scalebox/NAME` and `scalebox.net/platform/NAME` with any registry and tag.
    pub fn platform_name(image: &str) -> Option<&str> {
        let (owner, last) = ["scalebox.net/platform/", "scalebox/"].iter().find_map(|path| image.rsplit_once(path))?;
        last.split([':', '@']).next().filter(|_| owner.is_empty() || owner.ends_with('/'))
    }

    pub fn of(image: &str) -> Self {
        if let Some(name) = image.strip_prefix("builtin:") {
            return name.parse().map_or(Self::Other, Self::Builtin);
        }
        match Self::platform_name(image) {
            Some("agent") => Self::Stock,
            name => name.and_then(|name| name.parse().ok()).map_or(Self::Other, Self::Builtin),
        }
    }
}
