//! The ordered stream between the server and one host's agent.
//!
//! A broken connection may lose any suffix of either direction. The agent mends that: its next [`Hello`] lists what
//! it holds, and after [`ToAgent::Welcome`] it resends every unconfirmed result and unanswered call. The server
//! resends what it still wants done. Both sides ignore a message about something that they no longer know.

use crate::{Call, LiveOutput, OutputCursor, RequestId};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromAgent {
    Hello(Box<Hello>),
    /// Sent at the interval that `Welcome` gives, and answered with the same.
    Heartbeat,
    /// Sent when a slot's container is launched, and again after each `Welcome`.
    SlotImage(RunnerId, SlotImage),
    /// `setup.sh` has passed, and the slot takes tasks.
    SlotUp(RunnerId),
    /// All of the slot's processes are gone. It follows the slot's last `Started`, `Finished` and `Returned`: any
    /// attempt that is still open is lost if it had started, and goes back to its queue if not.
    SlotEnded(RunnerId, SlotEnd),
    HookOutput {
        runner: RunnerId,
        hook: String,
        output: String,
    },
    /// A gate on the host has closed, and the slot's waiting attempts come back in `Returned`. For a disk gate the
    /// agent sends None once it has opened. After `check.sh`, the server offers a task again by itself.
    Gate(RunnerId, Option<Wait>),
    /// A gang's member has passed its slot's gates, and waits for `StartMember`. Member 0 names a free port.
    MemberReady(AttemptId, Option<u16>),
    /// May be left out when `Finished` follows at once.
    Started(AttemptId),
    /// A piece of standard output too long for its report. All pieces come before the report, and again on a resend.
    OutputChunk {
        attempt: AttemptId,
        index: u32,
        bytes: Text,
    },
    /// Answers `ShowOutput`, with None if the attempt does not run.
    LiveOutput(RequestId, Option<LiveOutput>),
    /// A run has succeeded and its processes are gone, so its slot may take the next task. Its `Finished` follows once
    /// what it wrote is on disk, perhaps after news of later tasks. Sent again after each `Welcome` until then.
    Syncing {
        attempts: Vec<AttemptId>,
        duration_us: u64,
    },
    /// All of the attempt's processes are gone. Kept until `Confirm`.
    Finished(Box<Report>),
    /// These never started and never will: after a recall, a closed gate, failures in their slot, or a stop.
    Returned(Vec<AttemptId>),
    /// From a task, or with no attempt from a hook. Answered by `FromServer::Answer`.
    Call {
        runner: RunnerId,
        attempt: Option<AttemptId>,
        call: Call,
        /// The call is a change, and the attempt has something in its `VTASK_DIR`.
        used_vtask_dir: bool,
    },
    Cleaned(CleanupId),
    /// Work waits for the space of these vtasks' files. Each is answered with `Clean`, or with `Space` if it stays.
    Evict(Vec<VtaskDir>),
    /// Answers [`VtaskSpace::Resuming`]: with None once the space is reserved again, and until then with the reason.
    Resumable(VtaskDir, Option<Wait>),
    /// What the whole host and each slot use. Sent every so often between `ReportUsage(true)` and `false`, and
    /// otherwise now and then while tasks run.
    Usage {
        host: Usage,
        slots: Vec<(RunnerId, Usage)>,
    },
    /// At other times: slots whose long tasks have taken more memory than was told before.
    Peaks(Vec<(RunnerId, Usage)>),
    /// Sent after `Welcome`, and when something has changed. Each slot that is listed learns its memory, and its
    /// running task has grown to this much.
    Memory {
        host: HostMemory,
        tasks: Vec<(RunnerId, Amount)>,
    },
    /// Asks for the slot's code directory, which this host lacks. Answered with `Code` messages.
    FetchCode(RunnerId),
    /// The agent is about to exit and all its slots have ended, so the server need not wait for the host timeout.
    Goodbye,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub name: String,
    pub cluster: String,
    pub address: String,
    pub pid: u32,
    /// Random, kept in the agent's directory. Another value under a known name is another machine, with no data.
    pub machine: u64,
    /// The kernel's boot id. After another boot, files that tasks wrote may be cut short or gone.
    pub kernel: String,
    /// Random, for this process. Before its first `Hello`, no process of an earlier agent is left.
    pub boot: u64,
    pub resources: Resources,
    pub labels: BTreeMap<String, String>,
    /// The ids of its GPUs. With none, they are numbered from 0.
    /// Those of `h0` past the count in `resources` are spare: the command that started the server could not see them.
    pub devices: Vec<String>,
    /// In the same order.
    pub device_names: Vec<DeviceNames>,
    pub locality: Locality,
    pub enforcement: Enforcement,
    pub time_left: Option<TimeLeft>,
    /// Slots that are starting (false) or up (true), and those whose `SlotEnded` follows `Welcome`.
    pub runners: Vec<(RunnerId, bool)>,
    /// Attempts that it holds: waiting (false), or running or finished but unconfirmed (true).
    pub attempts: Vec<(AttemptId, bool)>,
    /// The vtasks that have files or a reservation here. Each is answered with `Space` or `Clean`.
    pub vtask_dirs: Vec<VtaskDir>,
}

/// Until the agent stops whatever still runs, and how long that was when it started.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeLeft {
    pub seconds: f64,
    pub of_seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SlotEnd {
    /// As the server asked, or because the agent is stopping.
    Stopped,
    /// It could not start, or a hook failed. The slot goes to ERROR with this reason.
    Failed(String),
    /// Its host's disk is full, or its container engine is away. The slot is in ERROR, and tries again by itself.
    HostUnready(String),
    /// Its host is short of processes, memory or open files. That is no error: the slot rests, and starts again.
    Shortage(String),
    /// Its runner or container died after it was up. The slot starts again.
    Died(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub attempt: AttemptId,
    /// With `batch_atomic`, the other attempts that this run handled. They share its outcome.
    pub batch: Vec<AttemptId>,
    pub outcome: Outcome,
    /// A shortage on the host kept it from starting after `Started` was sent. It counts as returned.
    pub never_ran: bool,
    pub measured: Measured,
    /// In a slot that learns its memory: the most that the run has used, without the files that it mapped.
    pub memory_used: Amount,
    pub stdout_chunks: u32,
    /// Deferred `task add`s, then `sink-tasks.txt`. Empty unless it succeeded.
    pub emits: Vec<NewTask>,
    /// The module has no run script, or is a built-in that forwards: send the body on to the default sink, if any.
    pub forward: bool,
    /// `removed-files.txt`, as absolute paths on the host. Empty unless it succeeded.
    pub removals: Vec<Removal>,
    /// The attempt has left something in its `VTASK_DIR`, whatever its outcome.
    pub used_vtask_dir: bool,
    pub outputs: crate::OutputFate,
    /// What a success hands on to the tasks that depend on it.
    pub product: Option<Box<Product>>,
}

impl Report {
    pub fn new(attempt: AttemptId, outcome: Outcome) -> Self {
        Self {
            attempt,
            batch: Vec::new(),
            outcome,
            never_ran: false,
            measured: Measured::default(),
            memory_used: Amount(0),
            stdout_chunks: 0,
            emits: Vec::new(),
            forward: false,
            removals: Vec::new(),
            used_vtask_dir: false,
            outputs: Default::default(),
            product: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Removal {
    pub path: Text,
    /// Whether it lies in the host's scratch, so that a restart of the vtask would not need it.
    pub in_scratch: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    /// An agent that hears nothing for `host_timeout_ms` drops the connection and dials again.
    Welcome {
        heartbeat_ms: u64,
        host_timeout_ms: u64,
    },
    Heartbeat,
    StartSlot(Box<SlotSpec>),
    /// Return what waits, let a running task finish, run `teardown.sh`, and report `SlotEnded`.
    StopSlot(RunnerId),
    /// Run these in order, after what the slot already has. With `batch_atomic` they make one run.
    Run(RunnerId, Vec<Assignment>),
    /// Every member of the attempt's gang is ready, and member 0 has found this port free.
    StartMember(RunnerId, AttemptId, u16),
    /// Return those of these that have not started.
    Recall(RunnerId, Vec<AttemptId>),
    /// TERM, then KILL after the grace, and report with this cause. One that has not started is returned.
    Stop(AttemptId, Cause),
    /// Someone follows this attempt. Answered with `LiveOutput`.
    ShowOutput(RunnerId, RequestId, OutputCursor),
    /// Their results are durable, or were refused as stale: forget them.
    Confirm(Vec<AttemptId>),
    /// Delete, then answer `Cleaned`. Disk gates see the freed space before a later `Run` is admitted.
    Clean(CleanupId, Cleanup),
    /// Sent to each host that has the directory, except when its head's `Run` makes it `Reserved`.
    Space(VtaskDir, VtaskSpace),
    Code(RunnerId, CodePart),
    /// Off on each new connection.
    ReportUsage(bool),
    /// The host's `mem_gb`, which a `total.mem_gb` may have replaced.
    OfferMemory(Amount),
    /// To `h0` only: stop running tasks as interrupted, end all slots, say `Goodbye` and exit.
    Shutdown,
    /// Where the servers on this one's database listen. Any of them may become the leader.
    Servers(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cleanup {
    Paths(Vec<Text>),
    /// Waits until no attempt with that directory runs on the host.
    VtaskDir(VtaskDir),
    /// All that the host keeps for a deleted app.
    App(AppId),
    /// As `VtaskDir`, and what the vtask's built-in copies have put elsewhere in scratch goes too.
    AbandonedVtask(VtaskDir),
}

impl Cleanup {
    pub fn vtask_dir(&self) -> Option<VtaskDir> {
        match self {
            Self::VtaskDir(dir) | Self::AbandonedVtask(dir) => Some(*dir),
            Self::Paths(_) | Self::App(_) => None,
        }
    }
}

/// A vtask's claim on its hosts' disks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum VtaskSpace {
    /// It has its files and no more: its head has no `task_disk_gb`, or has yet to pass its gate.
    #[default]
    Unreserved,
    /// Its head's `task_disk_gb` is reserved where the head ran, less what the vtask has written.
    Reserved,
    /// It stopped at this time with no success. Its files stay until waiting work needs their space.
    Kept(WallTime),
    /// It has been retried and has its permit, and goes on once it has its reservation back.
    Resuming,
}

/// Names one `VTASK_DIR`. A restarted vtask gets a fresh one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VtaskDir {
    pub app: AppId,
    pub vtask: VtaskId,
    pub restarts: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CodePart {
    /// The next bytes of a tar archive of the directory.
    Bytes(Text),
    End,
    Failed(String),
}

/// The names of an app's modules, a line each. There may be thousands and every slot gets them, so they are one text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModuleNames(String);

impl ModuleNames {
    pub fn contains(&self, name: &str) -> bool {
        self.0.lines().any(|known| known == name)
    }

    pub fn to_vec(&self) -> Vec<String> {
        self.0.lines().map(Into::into).collect()
    }
}

impl<'a> FromIterator<&'a str> for ModuleNames {
    fn from_iter<I: IntoIterator<Item = &'a str>>(names: I) -> Self {
        Self(names.into_iter().flat_map(|name| [name, "\n"]).collect())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlotSpec {
    pub runner: RunnerId,
    pub slot: SlotId,
    /// Its number on its host.
    pub seq: u32,
    /// Its number within the module.
    pub index: u32,
    pub group_prefix: Option<String>,
    pub app: AppId,
    pub module: ModuleId,
    pub module_name: String,
    /// Its tasks start vtasks.
    pub is_head: bool,
    /// All of the app's, for reading task lines and checking deferred tasks.
    pub module_names: ModuleNames,
    pub sink_module: Option<String>,
    pub cluster: String,
    /// The address by which `to_ip` names the host. A cluster file may give another than the agent did.
    pub address: String,
    pub data_root: String,
    pub launch: Launch,
    /// The engine judges by it. Scripts are only told.
    pub task_min_seconds: Option<f64>,
    pub grant: Grant,
    pub service: Option<Service>,
    /// Where under the data root its tasks' `CHECKPOINT_DIR`s are. None for a slot that claims nothing.
    pub checkpoints: Option<String>,
    pub submitter: Submitter,
    pub is_submitters_machine: bool,
    /// Then a slot that is given no device sees none.
    pub app_asks_for_gpus: bool,
    /// Those globals that the launch's slot expressions name and that exist.
    pub globals: BTreeMap<String, String>,
    /// The host's parameters over the cluster's, then the module's settings: for `default_runtime` and `@p:NAME`.
    pub parameters: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub attempt: AttemptId,
    pub task: TaskId,
    /// `TASK_ATTEMPT`, from 1.
    pub number: u32,
    pub body: Text,
    pub headers: Headers,
    pub fields: Fields,
    /// Some for a task that follows, gathers or comes after others.
    pub upstream: Option<Box<Upstream>>,
    /// `task rerun` has named it, so it is not skipped.
    pub is_forced: bool,
    pub vtask_dir: Option<VtaskDir>,
    /// For a task that declares outputs.
    pub claim: Option<Box<crate::OutputClaim>>,
    pub failure_allowance: crate::FailureAllowance,
    /// The task's own `task_max_seconds` in milliseconds, which replaces its slot's. 0 is no limit.
    pub max_ms: Option<u64>,
    pub gang: Option<Box<crate::GangMember>>,
}
