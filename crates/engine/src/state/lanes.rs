//! Each module's ready queues, as counts. The tasks themselves are in the store.

use super::{Candidate, Lane, Micros, State, StateChange, Table, Target, Task, TaskState};
use scalebox_model::*;

/// The sort key of a task with no tag and no groups. Tagged tasks start with 0, and so go first.
pub(crate) const UNSORTED: &[u8] = &[1];
/// Starts the key of a task in an explicit graph. That order is no promise, so slots may still take such tasks ahead.
pub(crate) const BY_PATH_AHEAD: u8 = 2;

impl State {
    pub fn lanes(&self) -> &Table<(ModuleId, Lane), u64, Micros> {
        &self.catalog.lanes
    }

    pub fn ready_lanes(&self, module: ModuleId) -> impl Iterator<Item = (&Lane, u64)> {
        self.lanes_from(module, Target::Any)
    }

    /// The lanes of tasks that have failed somewhere, and would rather run elsewhere.
    pub fn leaving_lanes(&self, module: ModuleId) -> impl Iterator<Item = (&Lane, u64)> {
        self.lanes_from(module, Target::AwayFromHost(HostId(0))).take_while(|(lane, _)| !lane.target.is_bound())
    }

    fn lanes_from(&self, module: ModuleId, target: Target) -> impl Iterator<Item = (&Lane, u64)> {
        self.lanes_from_lane(module, Lane { target, ..Lane::default() })
    }

    fn lanes_from_lane(&self, module: ModuleId, first: Lane) -> impl Iterator<Item = (&Lane, u64)> {
        let lanes = self.catalog.lanes.range((module, first)..);
        lanes.take_while(move |((other, _), _)| *other == module).map(|((_, lane), count)| (lane, **count))
    }

    pub fn has_ready(&self, module: ModuleId) -> bool {
        self.module(module).count(TaskState::Ready) > 0
    }

    /// The lanes that hold tasks which may run in this candidate, as it is sized now.
    pub fn lanes_for(&self, candidate: Candidate) -> Vec<(&Lane, u64)> {
        self.lanes_asking(candidate, self.request_at(candidate))
    }

    /// The lanes, of any request, whose tasks are bound to the candidate.
    pub fn lanes_bound_to(&self, candidate: Candidate) -> impl Iterator<Item = &Lane> {
        let slot = candidate.slot.map(|slot| self.slot(slot));
        let own_host = Target::Host(self.host(candidate.host).name.clone());
        let group = slot.and_then(|slot| slot.group_prefix.clone()).map(Target::Host);
        let firsts = [Some(own_host), group, slot.map(|slot| Target::Slot(slot.index))].into_iter().flatten();
        let from = move |first| {
            let lanes = self.lanes_from(candidate.module, first).map(|(lane, _)| lane);
            lanes.take_while(move |lane| self.suits(candidate, &lane.target))
        };
        firsts.flat_map(from).collect::<std::collections::BTreeSet<_>>().into_iter()
    }

    /// The lanes of this request that hold tasks whose targets suit the candidate.
    pub fn lanes_asking(&self, candidate: Candidate, request: &TaskRequest) -> Vec<(&Lane, u64)> {
        let slot = candidate.slot.map(|slot| self.slot(slot));
        let of_target = |target: Target| {
            let first = Lane { target: target.clone(), request: request.clone(), admitted: false };
            let lanes = self.lanes_from_lane(candidate.module, first);
            lanes.take_while(move |(lane, _)| lane.target == target && lane.request == *request)
        };
        let mut lanes: Vec<_> = of_target(Target::Any).collect();
        lanes.extend(self.leaving_lanes(candidate.module).filter(|(lane, _)| lane.request == *request));
        let own_host = Target::Host(self.host(candidate.host).name.clone());
        let prefix = slot.and_then(|slot| slot.group_prefix.as_ref());
        if let Some(prefix) = prefix {
            let in_group =
                |(lane, _): &(&Lane, u64)| matches!(&lane.target, Target::Host(name) if name.starts_with(prefix));
            let group = self.lanes_from(candidate.module, Target::Host(prefix.clone())).take_while(in_group);
            lanes.extend(group.filter(|(lane, _)| lane.target != own_host && lane.request == *request));
        }
        for own in [Some(own_host), slot.map(|slot| Target::Slot(slot.index))].into_iter().flatten() {
            lanes.extend(of_target(own));
        }
        lanes
    }

    pub fn count_in(&self, module: ModuleId, lane: &Lane) -> u64 {
        self.catalog.lanes.get(&(module, lane.clone())).map_or(0, |count| **count)
    }

    /// Removes up to `most` lanes of a module that is gone.
    pub fn remove_orphaned_lanes(&mut self, most: usize) {
        let Some(&module) = self.catalog.gone_with_lanes.first() else { return };
        let lanes = Vec::from_iter(self.ready_lanes(module).take(most).map(|(lane, _)| lane.clone()));
        if lanes.len() < most {
            self.catalog.gone_with_lanes.remove(&module);
        }
        lanes.into_iter().for_each(|lane| _ = self.catalog.lanes.remove(&(module, lane)));
    }

    /// `task` is the first of those that have come or gone.
    pub(super) fn count_ready(&mut self, task: &Task, delta: i64) {
        let (module, key) = (task.module, (task.module, task.lane.clone()));
        let count = self.catalog.lanes.get(&key).map_or(0, |count| **count).strict_add_signed(delta);
        match count {
            0 => drop(self.catalog.lanes.remove(&key)),
            count if self.catalog.lanes.contains_key(&key) => *self.catalog.lanes.edit(&key) = count,
            count => {
                self.catalog.lanes.insert(key.clone(), count);
                *self.catalog.lanes.live(&key) = self.now;
                self.catalog.apps.live(&self.catalog.modules[&module].app).last_new_lane = self.now;
            }
        }
        self.count_sized(task, delta, count);
        if delta > 0 {
            self.note(StateChange::TasksReady(module, key.1.target));
        } else if self.allocations.waiters.holds(module) > 0 {
            self.note(StateChange::HolderNeedsLess(module));
        }
    }
}
