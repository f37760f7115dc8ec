//! Each module's ready queues, as counts. The tasks themselves are in the store.

use super::{Candidate, Lane, Micros, State, StateChange, Table, Target, TaskState};
use scalebox_model::*;

/// The sort key of a task with no tag and no groups. Tagged tasks start with 0, and so go first.
pub(crate) const UNSORTED: &[u8] = &[1];

impl State {
    pub fn lanes(&self) -> &Table<(ModuleId, Lane), u64, Micros> {
        &self.catalog.lanes
    }

    pub fn ready_lanes(&self, module: ModuleId) -> impl Iterator<Item = (&Lane, u64)> {
        self.lanes_from(module, Target::Any)
    }

    fn lanes_from(&self, module: ModuleId, target: Target) -> impl Iterator<Item = (&Lane, u64)> {
        let lanes = self.catalog.lanes.range((module, Lane { target, admitted: false })..);
        lanes.take_while(move |((other, _), _)| *other == module).map(|((_, lane), count)| (lane, **count))
    }

    pub fn has_ready(&self, module: ModuleId) -> bool {
        self.module(module).count(TaskState::Ready) > 0
    }

    /// The lanes that hold tasks which may run in this candidate.
    pub fn lanes_for(&self, candidate: Candidate) -> Vec<(&Lane, u64)> {
        let slot = candidate.slot.map(|slot| self.slot(slot));
        let mut lanes: Vec<_> =
            self.ready_lanes(candidate.module).take_while(|(lane, _)| !lane.target.is_bound()).collect();
        let own_host = Target::Host(self.host(candidate.host).name.clone());
        let prefix = slot.and_then(|slot| slot.group_prefix.as_ref());
        if let Some(prefix) = prefix {
            let in_group =
                |(lane, _): &(&Lane, u64)| matches!(&lane.target, Target::Host(name) if name.starts_with(prefix));
            let group = self.lanes_from(candidate.module, Target::Host(prefix.clone())).take_while(in_group);
            lanes.extend(group.filter(|(lane, _)| lane.target != own_host));
        }
        for own in [Some(own_host), slot.map(|slot| Target::Slot(slot.index))].into_iter().flatten() {
            lanes.extend(self.lanes_from(candidate.module, own.clone()).take_while(|(lane, _)| lane.target == own));
        }
        lanes
    }

    pub(super) fn count_ready(&mut self, module: ModuleId, lane: &Lane, delta: i64) {
        let key = (module, lane.clone());
        match self.catalog.lanes.get(&key).map_or(0, |count| **count).strict_add_signed(delta) {
            0 => drop(self.catalog.lanes.remove(&key)),
            count if self.catalog.lanes.contains_key(&key) => *self.catalog.lanes.edit(&key) = count,
            count => {
                self.catalog.lanes.insert(key.clone(), count);
                *self.catalog.lanes.live(&key) = self.now;
                self.catalog.apps.live(&self.catalog.modules[&module].app).last_new_lane = self.now;
            }
        }
        if delta > 0 {
            self.note(StateChange::TasksReady(module, key.1.target));
        } else if self.allocations.waiters.holds(module) > 0 {
            self.note(StateChange::HolderNeedsLess(module));
        }
    }
}
