//! Attempts that hold several slots.
//!
//! Member 0's attempt is the task's. Each other member has an attempt with no task, whose id follows member 0's by its
//! rank. Every member keeps its slot, and its report stays unconfirmed, until the whole gang has ended. So a restart
//! loses nothing of what is kept here: agents send it again.

use super::{HeldAttempt, Input, State, Task};
use scalebox_model::*;
use scalebox_protocol::{RemoteCommand, Report, RequestId};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The stored part, in the task's lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GangLease {
    pub size: u32,
    /// The members after member 0, less those that have been lost or given back.
    pub others: Vec<(AttemptId, SlotId)>,
    /// What has made the engine stop the gang. It is the attempt's outcome.
    pub failure: Option<GangFailure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GangFailure {
    pub outcome: Outcome,
    pub message: String,
    /// The slot of the member that failed.
    pub slot: SlotId,
}

#[derive(Default)]
pub(crate) struct Gang {
    pub size: u32,
    pub ready: BTreeSet<AttemptId>,
    pub port: u16,
    /// The members after member 0 that have reported their end, with the end of what each has printed.
    pub ended: BTreeMap<AttemptId, Vec<u8>>,
    /// Member 0's script has exited 0, and its runner waits with this call to hear how the others end.
    pub awaited_by: Option<RequestId>,
    /// Member 0's, which waits for the others.
    pub report: Option<Box<Report>>,
    /// All have ended, and that report is being applied.
    pub is_released: bool,
    /// By the member that is to run them.
    pub commands: BTreeMap<AttemptId, Vec<GangCommand>>,
    /// The members that wait for a command, with their calls.
    pub listeners: BTreeMap<AttemptId, RequestId>,
}

pub(crate) struct GangCommand {
    pub command: RemoteCommand,
    pub caller: AttemptId,
    /// The call that it was the answer to. If that comes again, the answer was lost.
    pub given_to: Option<RequestId>,
    pub code: Option<i64>,
}

#[derive(Default)]
pub(super) struct Gangs {
    /// By member 0's attempt.
    running: BTreeMap<AttemptId, Gang>,
    /// Members that are still ending, though their gang's attempt is over.
    stragglers: BTreeSet<AttemptId>,
    /// Reports of member 0 that have waited for the others, and are due to be applied.
    released: Vec<Input>,
}

impl Task {
    pub(crate) fn gang(&self) -> Option<&GangLease> {
        self.extra.lease.as_ref()?.gang.as_deref()
    }
}

impl State {
    /// Member 0 of the gang that this attempt is a member of.
    pub fn leader_of(&self, attempt: AttemptId) -> Option<AttemptId> {
        let (leader, gang) = self.in_flight.gangs.running.range(..=attempt).next_back()?;
        (attempt.0 - leader.0 < gang.size.into() && self.attempts().contains_key(&attempt)).then_some(*leader)
    }

    /// The attempt's task, or for a member of a gang the gang's.
    pub fn task_behind(&self, attempt: AttemptId) -> Option<&Task> {
        self.task_of(self.leader_of(attempt).unwrap_or(attempt))
    }

    pub fn is_in_gang(&self, slot: SlotId) -> bool {
        self.slot(slot).live.queue.front().is_some_and(|attempt| self.leader_of(*attempt).is_some())
    }

    pub fn gang(&self, leader: AttemptId) -> &Gang {
        &self.in_flight.gangs.running[&leader]
    }

    /// No gate reads a gang's fields.
    pub fn gang_mut(&mut self, leader: AttemptId) -> &mut Gang {
        self.in_flight.gangs.running.get_mut(&leader).expect("the gang runs")
    }

    /// Makes the other members take up their slots.
    pub fn hold_gang(&mut self, leader: AttemptId, lease: &GangLease) {
        for &(attempt, slot) in &lease.others {
            self.in_flight.attempts.insert(attempt, HeldAttempt { slot, task: None, calls: None });
            self.fleet.slots.live(&slot).queue.push_back(attempt);
        }
        self.in_flight.gangs.running.insert(leader, Gang { size: lease.size, ..Gang::default() });
    }

    pub fn note_member_started(&mut self, attempt: AttemptId) {
        self.note_slot_start(self.attempts()[&attempt].slot);
    }

    /// Those of its members that have not ended go on as fenced attempts.
    pub fn forget_gang(&mut self, leader: AttemptId, lease: &GangLease) -> Gang {
        let gangs = &mut self.in_flight.gangs;
        let gang = gangs.running.remove(&leader).expect("the gang runs");
        gangs.stragglers.retain(|attempt| self.in_flight.attempts.contains_key(attempt));
        gangs.stragglers.extend(lease.others.iter().map(|(it, _)| *it).filter(|it| !gang.ended.contains_key(it)));
        gang
    }

    /// Whether a member of an earlier gang of the module still runs, on a host that can say when it has ended.
    pub fn has_stragglers(&self, module: ModuleId) -> bool {
        let slots = self.in_flight.gangs.stragglers.iter().filter_map(|attempt| self.attempts().get(attempt));
        slots
            .map(|held| self.slot(held.slot))
            .any(|it| it.module == module && self.host_status(it.host) == HostStatus::Up)
    }

    pub fn release_report(&mut self, input: Input) {
        self.in_flight.gangs.released.push(input);
    }

    pub fn take_released_report(&mut self) -> Option<Input> {
        self.in_flight.gangs.released.pop()
    }
}
