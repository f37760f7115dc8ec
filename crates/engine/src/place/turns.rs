//! When a slot must leave its room to a waiter that cannot evict it.

use super::claims::Holding;
use crate::schedule::Seat;
use crate::{Engine, Micros, SECOND};
use scalebox_model::*;

/// A slot that has work is not stopped for an equal until it has been up this long. Otherwise two stages that cannot
/// be up at once would restart for every task.
const SHORTEST_TURN: Micros = SECOND;
/// A slot that is slow to start, as one that loads a model, gets a turn this many times as long as that took.
const TURN_PER_START: u64 = 3;

impl Engine {
    /// A waiter holds room only against work that has overtaken it. While a task from before is in its way, a hold
    /// would leave the host idle for nothing, perhaps for hours.
    pub(super) fn must_yield(&self, id: SlotId, waiter: ModuleId) -> bool {
        let slot = &self.slots[&id];
        let has_overtaken = |attempt: &AttemptId| attempt.0 > self.books.waiters[&waiter].last_attempt;
        match slot.live.queue.front() {
            None => slot.live.holding == Holding::Warm && !self.keeps_turn(id, waiter),
            Some(attempt) => {
                has_overtaken(attempt) && self.turn_is_over(id, waiter) && self.goes_before(waiter, slot.module)
            }
        }
    }

    /// Call it when the slot is up.
    pub(crate) fn begin_turn(&mut self, id: SlotId) {
        let slot = self.slots.live(&id);
        slot.turn_ends = self.now + SHORTEST_TURN.max((self.now - slot.started) * TURN_PER_START);
    }

    fn turn_is_over(&self, id: SlotId, waiter: ModuleId) -> bool {
        let slot = &self.slots[&id];
        self.now >= slot.live.turn_ends || self.class(waiter) < self.class(slot.module)
    }

    /// Whether a warm slot is about to take a task, and may.
    pub(super) fn keeps_turn(&self, id: SlotId, waiter: ModuleId) -> bool {
        let seat @ Seat { module, .. } = self.seat(id);
        let has_work = self.has_ready(module)
            && self.module_gate(module).is_ok()
            && self.room_gate(seat).is_ok()
            && self.health_gate(seat).is_ok()
            && self.has_admissible_task(seat);
        has_work && !(self.turn_is_over(id, waiter) && self.rank(waiter) < self.rank(module))
    }
}
