//! The declared slots of an app that has run out of tasks. They keep their claims only until those are wanted.

use crate::Engine;
use scalebox_model::*;

impl Engine {
    /// Whether its app has done all its work, so that its slots are up only in case more comes.
    pub(super) fn lingers(&self, id: ModuleId) -> bool {
        let module = &self.modules[&id];
        let (spec, app) = (&module.live.spec, &self.apps[&module.app]);
        let is_kept = spec.service.is_some() || spec.launch.options.always_running || spec.slots.idle_seconds.is_some();
        let has_worked = || app.modules.iter().any(|stage| self.modules[stage].shown_counts().total() > 0);
        app.live.open_tasks == 0 && app.open_inputs.is_empty() && !is_kept && has_worked()
    }

    /// Stops the lingering ones among these slots, which are in a waiter's way.
    pub(super) fn dismiss_lingering(&mut self, slots: &[SlotId]) {
        for slot in slots {
            let module = self.slots[slot].module;
            if !self.lends_cpu(*slot) && self.claims_resources(*slot) && self.lingers(module) {
                self.put_to_sleep(module);
            }
        }
    }

    /// While `check.sh` says no, its module asks for no room, but its warm slot needs its CPU to ask again.
    pub(super) fn dismiss_lingering_for_checks(&mut self, id: ModuleId) {
        let checking = self.apps[&self.modules[&id].app].live.checking.iter().map(|slot| self.seat(*slot));
        let roomless: Vec<_> = checking.filter(|seat| seat.module == id && self.room_gate(*seat).is_err()).collect();
        for seat in roomless {
            self.dismiss_lingering(&self.claimants(seat.host).collect::<Vec<_>>());
        }
    }

    /// The app has run out of work, which may leave its declared slots in a waiter's way for nothing.
    pub(crate) fn offer_lingering(&mut self, app: AppId) {
        let declares_claims = |id: &ModuleId| {
            let spec = &self.modules[id].live.spec;
            !spec.slots.rules.is_empty() && !self.modules[id].live.demand.resources.is_empty() && self.lingers(*id)
        };
        if self.apps[&app].modules.iter().any(declares_claims) {
            self.books.waiters.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.wake_module(id));
        }
    }
}
