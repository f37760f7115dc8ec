//! A vtask as the store keeps it.

use scalebox_model::*;
use scalebox_protocol::{VtaskDir, VtaskSpace};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vtask {
    pub id: VtaskId,
    pub app: AppId,
    pub status: VtaskStatus,
    pub head_module: ModuleId,
    /// None between `vtask bind` and the head's emission.
    pub head: Option<TaskId>,
    /// The task that took its permit ahead of the head.
    pub binder: Option<TaskId>,
    /// The start of its head's body, for lists.
    pub body: String,
    pub created: WallTime,
    /// The semaphore of its permit. It holds the permit exactly while it is running.
    pub permit: Option<String>,
    /// Where its head runs.
    pub host: Option<String>,
    pub slot: Option<SlotId>,
    /// The hosts that may hold its data, with their short names.
    pub hosts: BTreeMap<HostId, String>,
    /// The hosts that have a `VTASK_DIR` of it.
    pub directories: BTreeSet<HostId>,
    /// As those hosts were last told.
    pub space: VtaskSpace,
    /// Where its head's `task_disk_gb` was reserved.
    pub reserved_on: Option<HostId>,
    /// Why that host cannot reserve it again, while the vtask is resuming.
    pub space_shortage: Option<String>,
    /// The short names of the hosts on which members have left files in `VTASK_DIR`, the earliest first.
    pub data_hosts: Vec<String>,
    /// The vtasks that its head had before it was overwritten, the latest first.
    pub replaces: Vec<VtaskId>,
    /// Counts the `VTASK_DIR`s that it has had.
    pub generation: u32,
    pub restarts: u32,
    /// Those that do not count towards its limit of lost hosts: moves, planned ends, and all before a `vtask retry`.
    #[serde(rename = "restarts_by_hand")]
    pub uncounted_restarts: u32,
    /// How often it has left a sick host, and how many allocations have ended under it, since the last `vtask retry`.
    pub evacuations: u32,
    pub planned_ends: u32,
    /// The failure that is being judged has spoken of a full disk.
    #[serde(skip)]
    pub found_disk_full: bool,
    /// A person has retried it.
    pub was_retried: bool,
    /// The host that it has left after failing there.
    pub failed_on: Option<HostId>,
    /// Hosts whose loss has restarted it already.
    pub outlived: BTreeSet<HostId>,
    /// Members by state. `members` counts all that exist.
    pub members: u64,
    pub open: u64,
    pub unsuccessful: u64,
    pub awaiting_permit: u64,
    /// These are among the open.
    #[serde(skip_serializing_if = "super::is_default")]
    pub blocked: u64,
    pub tails_succeeded: u64,
    /// Unsuccessful members that it had when it took its permit back. They do not fail it while others run.
    pub excused: u64,
    /// Its local data is gone, so only a restart from the head can finish it.
    pub data_lost: bool,
    /// A `rerun: never` member has started.
    pub unrepeatable: bool,
    /// A member has recorded calls, held removals or a held follow-on task, which its success must deal with.
    pub has_leftovers: bool,
    /// A lost host to which a new member is bound.
    pub stranded_on: Option<HostId>,
    /// What its members' successes have used of batch jobs' nodes. A restart makes that time redone.
    #[serde(skip_serializing_if = "super::is_default")]
    pub node_time: super::Micros,
    pub reason: Option<String>,
    pub moving: Option<Move>,
}

/// A restart from the head that waits for the vtask's attempts to end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Move {
    pub from: Option<HostId>,
    pub why: String,
    /// The members whose attempts have been told to stop.
    pub stopping: BTreeSet<TaskId>,
    /// The vtask's count when the move began.
    pub unsuccessful: u64,
}

impl Vtask {
    pub(crate) fn new(id: VtaskId, app: AppId, head_module: ModuleId, body: &Text, created: WallTime) -> Self {
        Self { id, app, head_module, body: format!("{:.200}", body.to_string()), created, ..Self::default() }
    }

    /// A cancelled vtask that has its head may be retried, and needs all its members then.
    pub(crate) fn takes_members(&self) -> bool {
        match self.status {
            VtaskStatus::Cancelled => self.head.is_some(),
            status => status != VtaskStatus::Succeeded,
        }
    }

    pub fn directory(&self) -> VtaskDir {
        VtaskDir { app: self.app, vtask: self.id, restarts: self.generation }
    }
}
