//! A gang runs whole or not at all: its members are handed out together, let go together, and succeed together.

use super::{Check, Checked, ensure};
use scalebox_model::*;
use scalebox_protocol::Assignment;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Gangs {
    /// By member 0: the gang's size, and its members as far as they have been handed out.
    members: BTreeMap<AttemptId, (usize, Vec<AttemptId>)>,
    leaders: BTreeMap<AttemptId, AttemptId>,
    /// The member 0 that each task has last had.
    latest: BTreeMap<TaskId, AttemptId>,
    ready: BTreeSet<AttemptId>,
}

impl Gangs {
    pub fn note_dispatched(&mut self, task: &Assignment) {
        let Some(member) = &task.gang else { return };
        if member.rank == 0 {
            self.latest.insert(task.task, task.attempt);
        }
        let leader = self.latest[&task.task];
        self.members.entry(leader).or_insert((member.size as usize, Vec::new())).1.push(task.attempt);
        self.leaders.insert(task.attempt, leader);
    }

    pub fn note_ready(&mut self, attempt: AttemptId) {
        self.ready.insert(attempt);
    }

    /// For the moment at which the server lets a member go.
    pub fn check_start(&self, attempt: AttemptId) -> Checked {
        let (size, members) = &self.members[&self.leaders[&attempt]];
        let ready = members.iter().filter(|member| self.ready.contains(member)).count();
        ensure!(ready == *size, Check::WholeGang, "member {attempt} starts while {ready} of {size} are ready");
        Ok(())
    }

    /// For an attempt whose success the server has recorded.
    pub fn check_success(&self, attempt: AttemptId, reported: &BTreeMap<AttemptId, Outcome>) -> Checked {
        for member in self.members.get(&attempt).into_iter().flat_map(|(_, members)| members) {
            let outcome = reported.get(member);
            let has_succeeded = outcome.is_some_and(|outcome| outcome.is_success());
            ensure!(
                has_succeeded,
                Check::WholeGang,
                "attempt {attempt} succeeds, and its member {member} has {outcome:?}"
            );
        }
        Ok(())
    }

    /// The attempt itself, and the other members if it leads a gang.
    pub fn members_of(&self, attempt: AttemptId) -> impl Iterator<Item = AttemptId> {
        let leader = self.leaders.get(&attempt).copied().unwrap_or(attempt);
        let others = self.members.get(&leader).into_iter().flat_map(|(_, members)| &members[1..]);
        others.copied().chain([leader])
    }

    pub fn is_further_member(&self, attempt: AttemptId) -> bool {
        self.leaders.get(&attempt).is_some_and(|leader| *leader != attempt)
    }
}
