//! A task as the store keeps it.

use super::{Lineage, Micros, is_default};
use scalebox_model::*;
use serde::{Deserialize, Serialize};

/// The numbers are the stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TaskState {
    Succeeded = 0,
    Ready = 1,
    /// Handed to a slot, and not known to have started.
    Queued = 2,
    Running = 3,
    Failed = 4,
    Cancelled = 5,
    Initial = 6,
    /// It waits out a retry delay.
    Delayed = 7,
    /// It failed in a place that is under suspicion, so its failure is not final.
    Doubted = 8,
    /// Its vtask was retried and has no permit yet.
    AwaitsPermit = 9,
    /// A tail's follow-on task. It does not exist for users until its vtask succeeds.
    Held = 10,
    /// Its vtask was restarted, or its parent runs again. Only its id and its recorded calls matter, for when it is emitted again.
    Cleared = 11,
    /// It waits for other tasks.
    Blocked = 12,
    /// It belongs to a long list that is being added, and is in no count yet.
    Staged = 13,
}

impl TaskState {
    /// All that are counted.
    pub const ALL: [Self; 13] = {
        use TaskState::*;
        [
            Succeeded,
            Ready,
            Queued,
            Running,
            Failed,
            Cancelled,
            Initial,
            Delayed,
            Doubted,
            AwaitsPermit,
            Held,
            Cleared,
            Blocked,
        ]
    };

    /// None for a task that users do not see.
    pub fn status(self) -> Option<TaskStatus> {
        Some(match self {
            Self::Succeeded => TaskStatus::Succeeded,
            Self::Ready | Self::Delayed | Self::Doubted | Self::AwaitsPermit => TaskStatus::Ready,
            Self::Queued => TaskStatus::Queued,
            Self::Running => TaskStatus::Running,
            Self::Failed => TaskStatus::Failed,
            Self::Cancelled => TaskStatus::Cancelled,
            Self::Initial => TaskStatus::Initial,
            Self::Blocked => TaskStatus::Blocked,
            Self::Held | Self::Cleared | Self::Staged => return None,
        })
    }

    pub fn is_open(self) -> bool {
        !matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled | Self::Held | Self::Cleared | Self::Staged)
    }

    pub fn is_leased(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }

    pub fn is_unsuccessful(self) -> bool {
        matches!(self, Self::Failed | Self::Cancelled)
    }
}

/// Where a task may run. The kinds that any host may serve sort first.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Target {
    #[default]
    Any,
    /// Any other host, and this one only if there is no other.
    AwayFromHost(HostId),
    AwayFromSlot(SlotId),
    /// A short name, so that the task can wait for a host that has not joined.
    Host(String),
    /// A slot's number within its module.
    Slot(u32),
}

impl Target {
    pub fn is_bound(&self) -> bool {
        matches!(self, Self::Host(_) | Self::Slot(_))
    }
}

/// One ready queue of a module. Tasks that wait for different things never share one, so none hides another.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane {
    #[serde(rename = "spot")]
    pub target: Target,
    /// What its tasks ask for in place of their module's settings.
    #[serde(default, skip_serializing_if = "TaskRequest::is_default")]
    pub request: TaskRequest,
    /// Its tasks belong to vtasks that hold their permits, so they need no other and may run on a drained host.
    pub admitted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub id: TaskId,
    pub app: AppId,
    pub module: ModuleId,
    pub state: TaskState,
    pub lane: Lane,
    pub sort_key: Vec<u8>,
    /// A hash, which narrows the search for a task of the same identity. None where repeats are allowed.
    pub identity: Option<i64>,
    pub vtask: Option<VtaskId>,
    pub due: Option<Micros>,
    pub body: Text,
    pub headers: Headers,
    pub created: WallTime,
    /// How many times it has started.
    pub attempts: u32,
    /// The current attempt, else the last that ended.
    pub attempt: Option<AttemptId>,
    pub outcome: Option<Outcome>,
    /// The short name of the host of `attempt`.
    pub host: Option<String>,
    pub extra: TaskExtra,
}

/// What no query selects by. It is stored as JSON, and is empty for most tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskExtra {
    /// The target as emitted, which is part of its identity.
    #[serde(skip_serializing_if = "is_default")]
    pub target: Target,
    /// Replaces `target` after a `set-header` or a restart of its vtask, or to keep it with its vtask's files.
    #[serde(skip_serializing_if = "is_default")]
    pub rebound: Option<Target>,
    /// The task that emitted it, and that task's `overwrites` at the time.
    #[serde(skip_serializing_if = "is_default")]
    pub emitter: Option<(TaskId, u32)>,
    /// A restore has taken it over from the state that it replaced, where its emitter may have had another id.
    #[serde(skip_serializing_if = "is_default")]
    pub is_adopted: bool,
    /// A hash of the headers that its emitter gave.
    #[serde(skip_serializing_if = "is_default")]
    pub given_headers: u64,
    /// Tells it from equal lines of the same list or attempt, and from what those emit. It is 0 for the first.
    #[serde(skip_serializing_if = "is_default")]
    pub occurrence: u64,
    /// On the first of equal lines: how many of them each of the latest streams has had.
    #[serde(skip_serializing_if = "is_default")]
    pub streams: Vec<(u64, u32)>,
    #[serde(skip_serializing_if = "is_default")]
    pub overwrites: u32,
    /// For a head: the vtasks that it had before it was overwritten, the latest first.
    #[serde(skip_serializing_if = "is_default")]
    pub earlier_vtasks: Vec<VtaskId>,
    /// It was overwritten while it ran, and runs anew with these headers when that attempt ends.
    #[serde(skip_serializing_if = "is_default")]
    pub anew: Option<Headers>,
    /// For a router's task: the `pod_id` and host of the task that sent it.
    #[serde(skip_serializing_if = "is_default")]
    pub pod: Option<(String, String)>,
    /// Retries spent, by the code of the rule.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: Vec<(Option<i32>, u32)>,
    #[serde(skip_serializing_if = "is_default")]
    pub losses: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub lease: Option<Lease>,
    #[serde(skip_serializing_if = "is_default")]
    pub has_calls: bool,
    /// It has failed, but would get a free run if its place were quarantined.
    #[serde(skip_serializing_if = "is_default")]
    pub provisional: bool,
    /// Where it last failed, while that failure may still be excused.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_at: Option<(HostId, SlotId)>,
    /// Its free run elsewhere has been granted.
    #[serde(skip_serializing_if = "is_default")]
    pub on_free_run: bool,
    /// It has called `vtask bind`, so the vtask in its headers is no part of its identity.
    #[serde(skip_serializing_if = "is_default")]
    pub has_bound: bool,
    /// `task cancel` has ended it or is stopping it, so the app can end well without it.
    #[serde(skip_serializing_if = "is_default")]
    pub dismissed: bool,
    /// Paths to delete once its vtask succeeds.
    #[serde(skip_serializing_if = "is_default")]
    pub held_removals: Option<(HostId, Vec<Vec<u8>>)>,
    #[serde(skip_serializing_if = "is_default")]
    pub staged: Option<Box<Staged>>,
    #[serde(skip_serializing_if = "is_default")]
    pub fields: Fields,
    #[serde(skip_serializing_if = "is_default")]
    pub lineage: Option<std::sync::Arc<Lineage>>,
    /// Some task's `--after` names it.
    #[serde(skip_serializing_if = "is_default")]
    pub has_dependents: bool,
    /// `task rerun` has named it.
    #[serde(skip_serializing_if = "is_default")]
    pub is_forced: bool,
    /// It has run under `rerun: never`, and what it depends on has run again since.
    #[serde(skip_serializing_if = "is_default")]
    pub must_not_repeat: bool,
}

/// What a staged task becomes once its list is accepted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Staged {
    #[serde(skip_serializing_if = "is_default")]
    pub is_held: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub vtask: Option<VtaskId>,
    /// The task that it overwrites.
    #[serde(skip_serializing_if = "is_default")]
    pub replaces: Option<TaskId>,
    /// The server to which it goes instead, and its module there.
    #[serde(skip_serializing_if = "is_default")]
    pub remote: Option<(String, Option<String>)>,
}

/// What an attempt holds, and must give back when it ends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lease {
    pub slot: SlotId,
    pub dispatched: WallTime,
    /// The attempt and host to show again if this one never starts.
    #[serde(skip_serializing_if = "is_default")]
    pub previous: Option<(AttemptId, String)>,
    /// The engine has signalled it, so this is its outcome.
    #[serde(skip_serializing_if = "is_default")]
    pub stopping: Option<Cause>,
    /// Its run has succeeded and left its slot, and the result waits for the host's disks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub syncing: bool,
    /// Semaphore changes that are undone unless it succeeds.
    #[serde(skip_serializing_if = "is_default")]
    pub taken: Vec<(String, i64)>,
    /// When its time limit runs out, if it starts at once.
    #[serde(skip_serializing_if = "is_default")]
    pub ends_by: Option<Micros>,
    #[serde(skip_serializing_if = "is_default")]
    pub gang: Option<Box<super::GangLease>>,
}

impl Task {
    pub fn target(&self) -> &Target {
        self.extra.rebound.as_ref().unwrap_or(&self.extra.target)
    }

    /// Where it runs or last ran, else the host that it is bound to.
    pub fn shown_host(&self) -> Option<&str> {
        self.host.as_deref().or(if let Target::Host(name) = self.target() { Some(name) } else { None })
    }

    /// The size of its body, headers and fields.
    pub(crate) fn text_bytes(&self) -> usize {
        self.body.0.len()
            + self.headers.iter().chain(&self.extra.fields).map(|(name, value)| name.len() + value.len()).sum::<usize>()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}
