//! What other places can say about a place, and getting them a task to say it with.

use super::{Place, Verdict};
use crate::schedule::Seat;
use crate::{Engine, Spot, TaskState};
use scalebox_model::*;

impl Engine {
    /// The places of a slot that have another to be compared with.
    pub(super) fn compared_places(&self, seat: Seat) -> Vec<Place> {
        let module = &self.modules[&seat.module].live;
        if module.spec.faults.no_quarantine {
            return Vec::new();
        }
        let host =
            (self.hosts.len() > 1 && self.seats(seat.module).any(|other| other.host != seat.host)).then_some(seat.host);
        let is_a_place = |slot: &SlotId| !self.slots[slot].elastic || !self.devices_of(*slot).is_empty();
        let slot = seat.slot.filter(|slot| is_a_place(slot) && module.slots.by_index.len() > 1);
        host.map(Place::Host).into_iter().chain(slot.map(Place::Slot)).collect()
    }

    pub(super) fn seats_outside(&self, module: ModuleId, place: Place) -> impl Iterator<Item = Seat> {
        self.seats(module).filter(move |seat| !place.holds(*seat) && self.is_usable(*seat))
    }

    /// Whether some other place runs a task of the module, or is about to. A gate that holds it there is taken to open
    /// while other stages move, since they give back permits and disk space.
    pub(super) fn works_elsewhere(&self, id: ModuleId, place: Place) -> bool {
        let mut stages = self.apps[&self.modules[&id].app].modules.iter();
        let gates_may_open = stages.any(|stage| *stage != id && self.is_moving(*stage));
        let has_task =
            |seat| if gates_may_open { !self.lanes_for(seat).is_empty() } else { self.has_admissible_task(seat) };
        self.seats_outside(id, place).any(|seat| {
            seat.slot.is_some_and(|slot| self.slots[&slot].live.has_attempts())
                || self.module_gate(id).is_ok() && has_task(seat)
        })
    }

    fn is_moving(&self, id: ModuleId) -> bool {
        let counts = self.modules[&id].shown_counts();
        let may_start =
            |seat| self.has_admissible_task(seat) && !self.is_set_aside(seat) && self.has_room_in_sight(seat);
        counts.queued + counts.running > 0
            || self.has_ready(id) && self.module_gate(id).is_ok() && self.seats(id).any(may_start)
    }

    /// Also while another place is idle and earlier stages may still send it something.
    pub(super) fn may_hear_from_elsewhere(&self, id: ModuleId, place: Place) -> bool {
        let module = &self.modules[&id];
        let app = &self.apps[&module.app];
        let own = module.count(TaskState::Queued) + module.count(TaskState::Running);
        let more_may_come = app.live.leased_tasks > own || !app.open_inputs.is_empty();
        self.works_elsewhere(id, place)
            || more_may_come && !self.has_ready(id) && self.seats_outside(id, place).next().is_some()
    }

    /// An idle slot of each place that has failed a task or two while the module succeeded elsewhere. These are served
    /// first: under a light load they would get no more work, and their failures would stand untested.
    pub(crate) fn slots_on_trial(&self, id: ModuleId) -> Vec<SlotId> {
        let module = &self.modules[&id];
        if module.count(TaskState::Failed) == 0 || module.live.spec.faults.never_rerun || !self.has_ready(id) {
            return Vec::new();
        }
        let undecided = module.health.iter().filter(|(_, health)| health.verdict == Verdict::None && health.outdone);
        let last_failed = || module.live.slots.idle.iter().rev().take_while(|(last_failed, ..)| *last_failed);
        let idle_slot = |place: Place| last_failed().map(|(.., slot)| *slot).find(|slot| place.holds(self.seat(*slot)));
        undecided.filter_map(|(place, _)| idle_slot(*place)).collect()
    }

    /// Where a new task of an idle elastic module should go. Its one slot would take every task that comes alone, so
    /// a host that has just failed one would never be compared with another.
    pub(crate) fn spot_for_comparison(&self, id: ModuleId) -> Option<Spot> {
        let module = &self.modules[&id];
        let untested = module.health.iter().filter(|(_, health)| health.verdict == Verdict::None && !health.outdone);
        let (Place::Host(host), _) = untested.max_by_key(|(_, health)| health.streak.last())? else { return None };
        let is_idle =
            [TaskState::Ready, TaskState::Queued, TaskState::Running].map(|state| module.count(state)) == [0; 3];
        let may_gain = !module.live.spec.faults.never_rerun && self.role(id).is_none();
        (is_idle && may_gain && self.is_elastic(id) && self.has_other_host(id, *host))
            .then_some(Spot::AwayFromHost(*host))
    }
}
