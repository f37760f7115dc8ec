//! Slots that fail, die, run suspiciously fast or are held by a gate on their host.

use crate::schedule::Place;
use crate::state::timers::Timer;
use crate::{Engine, Handled, MILLISECOND, Micros, SECOND, Stored, back_off, seconds};
use scalebox_model::*;
use scalebox_protocol::{RefusalKind, SlotEnd};

/// A slot that dies this often in a row, with no task started, goes to ERROR.
const MOST_FALSE_STARTS: u32 = 5;
const LONGEST_UNREADY_PAUSE: Micros = 10 * SECOND;
const FIRST_CHECK_PAUSE: Micros = 50 * MILLISECOND;
const LONGEST_CHECK_PAUSE: Micros = SECOND;
/// Keeps a busy app's stream of changes from running `check.sh` without pause.
const LEAST_CHECK_PAUSE: Micros = 20 * MILLISECOND;

impl Engine {
    pub(super) fn on_slot_ended(&mut self, id: SlotId, end: SlotEnd) -> Stored<()> {
        let why = match &end {
            SlotEnd::Stopped => "its slot ended",
            SlotEnd::Failed(reason)
            | SlotEnd::HostUnready(reason)
            | SlotEnd::Shortage(reason)
            | SlotEnd::Died(reason) => reason,
        };
        let started = self.slots[&id].live.started;
        self.put_slot_down(id, why)?;
        if let SlotEnd::Died(reason) = &end
            && self.is_service(self.slots[&id].module)
        {
            return self.rest_replica(id, started, reason);
        }
        let false_starts = self.slots[&id].live.false_starts;
        self.slots.live(&id).false_starts += u32::from(!matches!(end, SlotEnd::Stopped | SlotEnd::Shortage(_)));
        match end {
            SlotEnd::Stopped => {}
            SlotEnd::Shortage(reason) => self.rest_after_shortage(id, reason),
            SlotEnd::Died(_) if false_starts == 0 => {}
            SlotEnd::Died(_) if false_starts + 1 < MOST_FALSE_STARTS => {
                self.timers
                    .set(Timer::SlotRested(id), self.now + back_off(50 * MILLISECOND, false_starts, 10 * SECOND));
            }
            SlotEnd::Died(reason) | SlotEnd::Failed(reason) => self.put_in_error(id, reason)?,
            SlotEnd::HostUnready(reason) => {
                self.put_in_error(id, reason)?;
                self.slots.edit(&id).awaits_host = true;
                self.timers
                    .set(Timer::SlotRested(id), self.now + back_off(SECOND / 2, false_starts, LONGEST_UNREADY_PAUSE));
            }
        }
        self.sync_slot(id)
    }

    fn put_in_error(&mut self, id: SlotId, reason: String) -> Stored<()> {
        let slot = &self.slots[&id];
        let module = &self.modules[&slot.module];
        if self.recovers_by_itself(id) {
            self.timers
                .set(Timer::SlotRested(id), self.now + back_off(SECOND / 2, slot.live.false_starts, 300 * SECOND));
        }
        let text = format!(
            "slot {id} of module {} on {} is in ERROR: {reason}",
            module.live.spec.name, self.hosts[&slot.host].name
        );
        let (app, module) = (module.app, slot.module);
        let slot = self.slots.edit(&id);
        (slot.error, slot.awaits_host) = (Some(reason), false);
        self.apps.live(&app).version += 1;
        self.stop_slot(id);
        self.wake_module(module);
        self.log(Some(app), "slot", "error", text)
    }

    pub(super) fn recovers_by_itself(&self, id: SlotId) -> bool {
        let slot = &self.slots[&id];
        slot.awaits_host || self.modules[&slot.module].live.spec.slots.recoverable || self.is_service(slot.module)
    }

    pub(crate) fn on_slot_rested(&mut self, id: SlotId) -> Stored<()> {
        let Some(slot) = self.slots.get(&id) else { return Ok(()) };
        let module = slot.module;
        if self.recovers_by_itself(id) {
            self.slots.edit(&id).error = None;
        }
        self.wake_module(module);
        self.sync_slot(id)
    }

    pub(crate) fn note_slot_start(&mut self, id: SlotId) {
        let slot = self.slots.live(&id);
        (slot.false_starts, slot.check_refusals) = (0, 0);
        if slot.gate.take_if(|wait| slot.may_check && matches!(wait, Wait::Check { .. })).is_some() {
            let (app, seat) = (self.app_of_slot(id), self.seat(id));
            self.apps.live(&app).checking.remove(&id);
            self.wake_on_host(seat.module, seat.host);
        }
    }

    /// Learns from one run: how long tasks take, and whether the slot looks broken.
    pub(crate) fn note_run(&mut self, id: SlotId, outcome: Outcome, duration: Micros, tasks: u64) -> Stored<()> {
        let (now, module) = (self.now, self.modules.live(&self.slots[&id].module));
        module.mean_run =
            Some(module.mean_run.map_or(duration, |mean| (mean * 7).saturating_add(duration) / 8).min(3_600 * SECOND));
        let spec = module.spec.clone();
        let failed = !outcome.is_success()
            && !matches!(outcome.cause, Cause::Cancelled | Cause::Interrupted | Cause::Preempted | Cause::Lost);
        let slot = self.slots.live(&id);
        (slot.recalled, slot.last_failed, slot.shortages) = (false, failed, 0);
        slot.tasks_done += tasks;
        let too_quick = spec.faults.task_min_seconds.filter(|least| failed && duration < seconds(*least));
        slot.quick_failures = if too_quick.is_some() { slot.quick_failures + 1 } else { 0 };
        if let Some(least) = too_quick.filter(|_| slot.quick_failures >= 2) {
            return self
                .put_in_error(id, format!("two tasks in a row failed in less than task_min_seconds, {least} s"));
        }
        if let Some(most) = spec.faults.max_tasks_per_minute {
            slot.recent_finishes.retain(|finished| finished + 60 * SECOND > now);
            slot.recent_finishes.push_back(now);
            if slot.recent_finishes.len() > most as usize {
                return self
                    .put_in_error(id, format!("it finished more than max_tasks_per_minutes, {most}, in a minute"));
            }
        }
        if spec.slots.max_tasks.is_some_and(|most| slot.tasks_done >= most) {
            self.stop_slot(id);
        }
        Ok(())
    }

    pub(super) fn on_gate(&mut self, id: SlotId, wait: Option<Wait>) -> Stored<()> {
        if let Some(Wait::Shortage { .. }) = wait {
            self.stop_idle_slots(self.slots[&id].host);
        }
        let (app, module) = (self.app_of_slot(id), self.slots[&id].module);
        let (app, slot) = (self.apps.live(&app), self.slots.live(&id));
        if let Some(Wait::Check { .. }) = wait {
            self.timers.set(
                Timer::CheckAgain(id),
                self.now + back_off(FIRST_CHECK_PAUSE, slot.check_refusals, LONGEST_CHECK_PAUSE),
            );
            slot.check_refusals += 1;
            app.checking.insert(id);
        } else {
            app.checking.remove(&id);
        }
        app.version += 1;
        (slot.gate, slot.may_check) = (wait, false);
        self.wake_module(module);
        Ok(())
    }

    pub(crate) fn on_check_again(&mut self, id: SlotId) {
        if self.slots.contains_key(&id) {
            self.slots.live(&id).may_check = true;
            self.wake_slot(id);
        }
    }

    /// The app's state has changed, so a `check.sh` that said no may say yes.
    pub(crate) fn recheck_soon(&mut self, app: AppId) {
        for slot in self.apps.get(&app).into_iter().flat_map(|app| &app.live.checking) {
            if !self.slots[slot].live.may_check {
                self.timers.set_no_later_than(Timer::CheckAgain(*slot), self.now + LEAST_CHECK_PAUSE);
            }
        }
    }

    pub(crate) fn recover_slots(
        &mut self,
        app: Option<AppId>,
        module: Option<&str>,
        slot: Option<SlotId>,
        host: Option<&str>,
    ) -> Handled<u64> {
        let host = host.map(|name| self.find_host(name)).transpose()?;
        if let Some(app) = app {
            self.find_app(app)?;
            module.map(|name| self.find_module(app, name)).transpose()?;
        }
        if let Some(slot) = slot.filter(|slot| !self.slots.contains_key(slot)) {
            return Err(RefusalKind::NotFound.because(format!("there is no slot {slot}")).into());
        }
        let mut recovered = 0;
        for id in self.slots.ids() {
            let seat = self.seat(id);
            let of = &self.modules[&seat.module];
            let in_module = app.is_none_or(|app| app == of.app) && module.is_none_or(|name| name == of.live.spec.name);
            if in_module && slot.is_none_or(|slot| slot == id) && host.is_none_or(|host| host == seat.host) {
                recovered += u64::from(self.recover_slot(id)?);
            }
        }
        Ok(recovered)
    }

    pub(crate) fn recover_slot(&mut self, id: SlotId) -> Stored<bool> {
        let seat = self.seat(id);
        let was_set_aside =
            self.clear_place(seat.module, Place::Slot(id))? | self.clear_place(seat.module, Place::Host(seat.host))?;
        let slot = self.slots.edit(&id);
        let was_out = slot.error.take().is_some() | slot.lost_member.take().is_some();
        self.slots.live(&id).false_starts = 0;
        self.timers.cancel(Timer::SlotRested(id));
        self.wake_module(seat.module);
        self.sync_slot(id).map(|()| was_out || was_set_aside)
    }
}
