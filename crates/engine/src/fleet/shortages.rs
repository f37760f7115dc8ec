//! Hosts that are short of processes, memory or open files. Each runner takes some of these, so slots give way.

use crate::state::entities::Phase;
use crate::state::timers::Timer;
use crate::{Engine, MILLISECOND, Micros, SECOND, Stored, TaskState, back_off};
use scalebox_model::*;

const FIRST_REST: Micros = 100 * MILLISECOND;
const LONGEST_REST: Micros = 3 * SECOND;

impl Engine {
    /// The slot is down. It is offered nothing until it has rested.
    pub(super) fn rest_after_shortage(&mut self, id: SlotId, reason: String) {
        let slot = self.slots.live(&id);
        self.timers.set(Timer::SlotRested(id), self.now + back_off(FIRST_REST, slot.shortages, LONGEST_REST));
        (slot.shortages, slot.shortage) = (slot.shortages.saturating_add(1), Some(reason));
        self.make_dormant(id);
        self.stop_idle_slots(self.slots[&id].host);
    }

    /// Idle runners, of whichever app, may hold all the room that a task needs.
    pub(super) fn stop_idle_slots(&mut self, host: HostId) {
        for id in self.hosts[&host].live.slots.clone() {
            let slot = &self.slots[&id];
            if slot.phase == Phase::On && slot.live.queue.is_empty() && !self.must_stay_up(id) {
                self.make_dormant(id);
                self.stop_slot(id);
            }
        }
    }

    fn must_stay_up(&self, id: SlotId) -> bool {
        let module = self.slots[&id].module;
        self.is_service(module) || self.modules[&module].live.spec.launch.options.always_running
    }

    /// An elastic slot starts only for a task anyway.
    fn make_dormant(&mut self, id: SlotId) {
        if !self.slots[&id].elastic && !self.must_stay_up(id) {
            self.modules.live(&self.slots[&id].module).slots.dormant.insert(id);
        }
    }

    /// Starts dormant slots for the tasks that no other slot is starting for.
    pub(crate) fn wake_dormant_slots(&mut self, id: ModuleId) -> Stored<()> {
        let module = &self.modules[&id];
        let wanted = (module.count(TaskState::Ready) as usize).saturating_sub(module.live.slots.starting.len());
        let has_task = |slot: &SlotId| self.has_admissible_task(self.seat(*slot));
        for slot in module.live.slots.dormant.iter().copied().filter(has_task).take(wanted).collect::<Vec<_>>() {
            self.modules.live(&id).slots.dormant.remove(&slot);
            self.sync_slot(slot)?;
        }
        Ok(())
    }
}
