//! The stream between an agent and one slot's runner. Both are the same binary.

use crate::any_path;
use crate::container::{Mount, PathMap};
use crate::processes::Mark;
use scalebox_model::{
    AppId, AttemptId, Cause, OsText, OutputPolicy, ProcessAttributes, Quoting, Run, Service, Text, Ulimits, Wait,
};
use scalebox_protocol::{Answer, Assignment, Call, LiveOutput, ModuleNames, OutputCursor, Report, RequestId, VtaskDir};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Tells a new runner where its slot's directory is.
pub const SLOT_DIR_VARIABLE: &str = "SCALEBOX_SLOT_DIR";
/// In the slot's directory: where the agent waits for the runner.
pub const AGENT_SOCKET: &str = "agent.sock";
/// In the slot's directory: where the runner takes calls from tasks.
pub const CALL_SOCKET: &str = "calls.sock";
pub const OUTPUT_CHUNK_BYTES: u64 = 256 << 10;

/// Where a runner leaves standard output that is too long for a report.
pub fn spool_file(slot_dir: &Path, attempt: AttemptId) -> PathBuf {
    slot_dir.join(format!("stdout-{attempt}"))
}

pub fn app_dir(apps_dir: &Path, app: AppId) -> PathBuf {
    apps_dir.join(app.to_string())
}

pub fn vtask_path(apps_dir: &Path, dir: VtaskDir) -> PathBuf {
    app_dir(apps_dir, dir.app).join(format!("{}-{}", dir.vtask, dir.restarts))
}

/// The reverse of [`vtask_path`]. An extension is ignored.
pub fn vtask_at(path: &Path) -> Option<VtaskDir> {
    let (vtask, restarts) = path.file_stem()?.to_str()?.split_once('-')?;
    let app = path.parent()?.file_name()?.to_str()?.parse().ok()?;
    Some(VtaskDir { app, vtask: vtask.parse().ok()?, restarts: restarts.parse().ok()? })
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToRunner {
    /// The first message for each slot.
    Configure(Box<RunnerConfig>),
    Run(Vec<Assignment>),
    StartMember(AttemptId, u16),
    Recall(Vec<AttemptId>),
    Stop(AttemptId, Cause),
    ShowOutput(RequestId, OutputCursor),
    /// Stops whichever task or service runs.
    StopRunning(Cause),
    End,
    /// Until then the server cannot have taken this host for lost, and given its tasks' outputs to others.
    InContactUntil(std::time::SystemTime),
    Answer(RequestId, Box<Answer>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromRunner {
    Up,
    HookOutput {
        hook: String,
        output: String,
    },
    CheckFailed(Wait),
    MemberReady(AttemptId, Option<u16>),
    /// Sent before the spawn, so that the agent knows what ran even if the task kills its runner.
    Started(AttemptId),
    LiveOutput(RequestId, Option<LiveOutput>),
    /// A report, with the run's writes if a script has run and succeeded.
    Finished(Box<Report>, Option<Writes>),
    Returned(Vec<AttemptId>),
    Call(Option<AttemptId>, Call),
    /// A service has ended by itself, and the slot follows.
    ServiceEnded(String),
    /// A shortage on the host has kept a program from starting, and the slot ends.
    Shortage(String),
    /// The last message, with the reason if the slot has failed.
    Ended(Option<String>),
    /// The slot has ended well and left no process. The runner waits for another slot's config, or the link's end.
    Vacant,
}

/// What a run has written, as far as its runner can tell. Paths are the host's, with no link in them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Writes {
    /// What the kernel has counted as bound for a disk.
    pub bytes: u64,
    /// The part of `bytes` that the run's declared files and the engine's files in `WORK_DIR` explain.
    pub bytes_known: u64,
    /// How much the run's `VTASK_DIR` has grown.
    pub scratch_bytes: u64,
    /// How many declared files, engine's files and files in `VTASK_DIR` the run has made.
    pub known_files: u64,
    /// The regular files that the run names as its output.
    pub declared: Vec<Text>,
    /// Something has changed that neither the counts nor `declared` cover.
    pub has_other_changes: bool,
    /// Paths that the run is known to have used, such as its start directory.
    pub used_paths: Vec<Text>,
    /// The renames that the runner has made for the run, which need not last.
    pub runners_renames: u32,
}

/// All that a runner needs to know. Paths are as the runner sees them.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunnerConfig {
    pub mark: Mark,
    pub isolation: Isolation,
    pub umask: u32,
    pub ulimits: Ulimits,
    pub process: Option<ProcessAttributes>,
    pub app: AppId,
    pub module_name: String,
    pub module_names: ModuleNames,
    pub has_sink: bool,
    pub run: Option<Run>,
    pub spliced: Vec<Quoting>,
    pub files: scalebox_model::DeclaredFiles,
    /// None in an app with no outputs.
    pub key: Option<crate::reuse::ModuleKey>,
    pub line: Option<scalebox_model::LineSyntax>,
    /// The slot's number on its host.
    pub seq: u32,
    /// The module's code. It must hold a run script, unless there is a `run` or a variable names one.
    pub code_dir: Option<PathBuf>,
    /// A script in `code_dir` that is no hook. With it, a module that has no run script must not forward.
    pub stray_script: Option<String>,
    /// Where hooks are looked up, in order.
    pub hook_dirs: Vec<PathBuf>,
    pub environment: Environment,
    pub paths: SlotPaths,
    pub task_timeout: Option<Duration>,
    pub grace: Duration,
    pub kills_background: bool,
    /// The agent has a time limit, so it is taken to run in a batch job.
    pub is_in_job: bool,
    /// What a failed attempt has made in `WORK_DIR` stays there.
    pub keeps_failed_files: bool,
    pub output: OutputPolicy,
    pub log: Option<String>,
    pub activate: Option<String>,
    pub batch_atomic: bool,
    /// For a resident script, how many tasks it may have unanswered.
    pub resident: Option<usize>,
    pub service: Option<Service>,
    pub resource_limits: ResourceLimits,
    /// Holds the tasks' `CHECKPOINT_DIR`s.
    pub checkpoints: Option<PathBuf>,
}

impl RunnerConfig {
    /// How long the task may run.
    pub fn timeout_of(&self, task: &Assignment) -> Option<Duration> {
        task.max_ms.map(Duration::from_millis).or(self.task_timeout).filter(|timeout| !timeout.is_zero())
    }
}

/// The limits that the runner applies to itself, and so to all that it starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResourceLimits {
    pub cgroups: Vec<PathBuf>,
    /// The runner ends up in a cgroup of its own with a memory limit, so a kill that is counted there is this slot's.
    pub has_memory_cgroup: bool,
    pub cores: Option<Vec<usize>>,
    pub best_effort: bool,
}

/// What the runner must do before it looks at any path.
#[derive(Debug, Serialize, Deserialize)]
pub enum Isolation {
    None,
    /// Enter a mount namespace of its own, with these mounts over the host's files.
    Namespace(Vec<Mount>),
    /// The runner was started as the container's root: add the helpers, then become the agent's user, with these
    /// groups.
    Container {
        user: String,
        groups: Vec<u32>,
    },
}

/// The layers of the scripts' variables, weakest first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Environment {
    pub defaults: Vec<(String, String)>,
    /// None is the runner's own, which an image or a launch command has given it.
    pub inherited: Option<Vec<(OsText, OsText)>>,
    pub platform: Vec<(String, String)>,
    /// The platform's names whose values are the submitter's.
    pub overridden: Vec<String>,
    /// `environments`, which also win over the variables of each task. An empty value removes a variable.
    pub module: Vec<(String, String)>,
    pub first_on_path: PathBuf,
    pub last_on_path: Vec<PathBuf>,
}

impl Environment {
    pub fn is_overridden(&self, name: &str) -> bool {
        self.overridden.iter().any(|overridden| overridden == name)
    }

    /// As the layers give it, apart from the runner's own.
    pub fn time_zone(&self) -> Option<&std::ffi::OsStr> {
        let of_module = self.module.iter().rfind(|(name, _)| name == "TZ").map(|(_, zone)| zone.as_ref());
        of_module.or_else(|| self.inherited.iter().flatten().find(|(name, _)| **name == *"TZ").map(|(_, zone)| &**zone))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SlotPaths {
    pub slot_dir: PathBuf,
    pub work_dir: PathBuf,
    #[serde(with = "any_path")]
    pub start_dir: PathBuf,
    /// Holds each app's `VTASK_DIR`s.
    pub apps_dir: PathBuf,
    /// The host's scratch directories, as the host names them.
    pub scratch: Vec<PathBuf>,
    /// Directories on the host that no task may have removed, nor any above them.
    #[serde(with = "any_path::list")]
    pub shared: Vec<PathBuf>,
    pub to_host: PathMap,
}
