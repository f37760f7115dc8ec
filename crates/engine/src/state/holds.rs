//! Who waits for room, and the room that is held for them so that smaller requests cannot starve them.

use super::{Class, FIRST_HOLD, LineKey, Micros, Standing, State, StateChange, Waiter, slot_of};
use scalebox_model::*;
use scalebox_placement::{ClaimId, Shape};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// What one waiter holds at some moment.
#[derive(Default)]
pub(crate) struct Holds {
    pub slots: BTreeMap<HostId, u64>,
    since: Micros,
}

/// That a module holds room on a host for so many slots, and since when it waits.
pub(crate) type HoldNews = (ModuleId, HostId, u64, Micros);

impl State {
    /// Puts the module in its line, unless it stands there.
    pub fn start_waiting(&mut self, id: ModuleId) {
        if self.allocations.waiters.get(id).is_some() {
            return;
        }
        let (module, project) = (&self.catalog.modules[&id], self.project_of(id));
        let (app, stage, only) = (module.app, self.stage(id), self.is_mixed(id).then_some(id));
        let resources = if only.is_some() { Resources::new() } else { module.live.demand.resources.clone() };
        let project = self.allocations.quotas.contains_key(project).then(|| project.to_owned());
        let amounts = self.unconstrained_shape(id, resources.clone());
        let time_limit = self.time_limit(id, &TaskRequest::default());
        let line = Rc::new(LineKey { class: self.class(id), resources, project, time_limit, only });
        let (since, last_attempt) = (self.now, self.meta[&()].last_ids.attempt);
        let waiter = Waiter {
            since,
            last_attempt,
            holds: Default::default(),
            is_saturated: false,
            expected_start: None,
            line,
            app,
            stage,
        };
        let standing = self.standing(app);
        self.allocations.waiters.insert(id, waiter, standing, amounts);
    }

    /// A waiter moves to its new place in its line.
    pub fn set_path_ahead(&mut self, id: ModuleId, ahead_ms: Option<u64>) {
        if self.module(id).path_ahead_ms != ahead_ms {
            self.edit_module(id).path_ahead_ms = ahead_ms;
            let stage = self.stage(id);
            self.allocations.waiters.restage(id, stage);
        }
    }

    pub fn stop_waiting(&mut self, id: ModuleId) {
        let Some(waiter) = self.allocations.waiters.remove(id) else { return };
        for host in waiter.holds.into_keys() {
            self.forget_holds(host, |module, _| module == id);
            self.note(StateChange::RoomFreed { host, by: None });
        }
        self.keep_quota_for(id, false);
    }

    pub fn set_saturated(&mut self, id: ModuleId, is_saturated: bool) {
        if let Some(waiter) = self.allocations.waiters.get_mut(id) {
            waiter.is_saturated = is_saturated;
        }
    }

    pub(super) fn wait_afresh(&mut self, id: ModuleId) {
        if let Some(waiter) = self.allocations.waiters.get_mut(id) {
            (waiter.since, waiter.last_attempt) = (self.now, self.meta[&()].last_ids.attempt);
        }
    }

    pub(super) fn standing(&self, app: AppId) -> Standing {
        let app = &self.app(app).live;
        let share = |(name, amount): (&String, &Amount)| {
            Some(amount.0 as f64 / self.allocations.total.get(name)?.0.max(1) as f64)
        };
        ((app.in_use.iter().filter_map(share).fold(0.0, f64::max) * 1e9) as u64, app.last_served)
    }

    pub(super) fn update_standing(&mut self, app: AppId) {
        if self.allocations.waiters.has_app(app) {
            let standing = self.standing(app);
            self.allocations.waiters.set_standing(app, standing);
        }
    }

    /// The modules that hold room on the host.
    pub fn holders_of(&self, host: HostId) -> impl Iterator<Item = ModuleId> {
        self.allocations.holds.get(&host).into_iter().flatten().map(|(module, _)| *module)
    }

    /// The holds on the host that a module of this class may break.
    pub fn holds_below(&self, host: HostId, class: Class) -> Vec<ClaimId> {
        let holds = self.allocations.holds.get(&host).into_iter().flatten();
        holds.filter(|(module, _)| class < self.class(*module)).map(|(_, hold)| *hold).collect()
    }

    pub fn held_hosts(&self) -> impl Iterator<Item = HostId> {
        self.allocations.holds.keys().copied()
    }

    /// Calls `borrow` as if no room were held on these hosts. It must not make or end a hold.
    pub fn with_room_lent<T>(&mut self, hosts: &[HostId], borrow: impl FnOnce(&mut Self) -> T) -> T {
        let holds: Vec<_> = hosts.iter().flat_map(|host| self.hold_claims_on(*host)).collect();
        self.allocations.cell.suspend_holds(&holds);
        let result = borrow(self);
        self.allocations.cell.resume_holds(&holds);
        result
    }

    /// Room that is lent for longer than before is news to those that might borrow it.
    pub fn set_expected_start(&mut self, id: ModuleId, start: Option<Micros>) {
        let Some(waiter) = self.allocations.waiters.get_mut(id) else { return };
        if std::mem::replace(&mut waiter.expected_start, start) < start {
            for host in Vec::from_iter(waiter.holds.keys().copied()) {
                self.note(StateChange::RoomFreed { host, by: Some(id) });
            }
        }
    }

    /// The module of each hold on any host.
    pub fn all_holders(&self) -> impl Iterator<Item = ModuleId> {
        self.allocations.holds.values().flatten().map(|(module, _)| *module)
    }

    /// The slot has a task that may not run twice.
    pub fn must_not_evict(&self, id: SlotId) -> bool {
        let slot = self.slot(id);
        self.module(slot.module).live.spec.faults.never_rerun && !slot.live.queue.is_empty()
    }

    pub fn holds_of(&self, id: ModuleId) -> Holds {
        let of_waiter = |waiter: &Waiter| Holds { slots: waiter.holds.clone(), since: waiter.since };
        self.waiters().get(id).filter(|waiter| !waiter.holds.is_empty()).map(of_waiter).unwrap_or_default()
    }

    /// Takes the module's holds off these hosts while it is served, so that it can use the room itself. Nobody else
    /// hears of the room until [`Self::settle_holds`].
    pub fn lift_holds(&mut self, id: ModuleId, hosts: &[HostId]) {
        hosts.iter().for_each(|host| drop(self.forget_holds(*host, |module, _| module == id)));
    }

    /// Takes back the holds that the module has made in this turn.
    pub fn drop_holds(&mut self, id: ModuleId) {
        let held = self.allocations.waiters.get(id).into_iter().flat_map(|waiter| waiter.holds.keys().copied());
        self.lift_holds(id, &Vec::from_iter(held));
    }

    /// Tells the other waiters how the module's turn has changed its holds, or its place among those that hold room.
    /// Each such piece of news is told once in a pass, or two waiters could answer each other's without end.
    pub fn settle_holds(&mut self, id: ModuleId, before: &Holds, told: &mut BTreeSet<HoldNews>) {
        for &host in before.slots.keys() {
            if self.allocations.waiters.holds_on(id, host) == 0 {
                self.wait_afresh(id);
                self.note_hold_ended(id, host);
            }
        }
        let after = self.holds_of(id);
        for (&host, slots) in &after.slots {
            let is_new = after.since != before.since || before.slots.get(&host) != Some(slots);
            if is_new && told.insert((id, host, *slots, after.since)) {
                self.note(StateChange::RoomFreed { host, by: Some(id) });
            }
        }
    }

    pub fn release_holds(&mut self, id: ModuleId, host: HostId) {
        self.forget_holds(host, |module, _| module == id);
        self.note_hold_ended(id, host);
    }

    /// The module may now make room on any other host.
    fn note_hold_ended(&mut self, id: ModuleId, host: HostId) {
        self.note(StateChange::Module(id));
        self.note(StateChange::RoomFreed { host, by: Some(id) });
    }

    /// Ends every hold on the host of each module that has a selected one there, and gives those modules.
    pub(super) fn forget_holds(
        &mut self,
        host: HostId,
        select: impl Fn(ModuleId, ClaimId) -> bool,
    ) -> BTreeSet<ModuleId> {
        let Some(holds) = self.allocations.holds.get_mut(&host) else { return BTreeSet::new() };
        let modules: BTreeSet<_> =
            holds.iter().filter(|(module, hold)| select(*module, *hold)).map(|(module, _)| *module).collect();
        for (module, hold) in holds.extract_if(.., |(module, _)| modules.contains(module)) {
            self.allocations.cell.release(hold);
            self.allocations.waiters.get_mut(module).map(|waiter| waiter.holds.remove(&host));
        }
        if holds.is_empty() {
            self.allocations.holds.remove(&host);
        }
        modules
    }

    /// Holds room for one slot of a waiter, which has it once the work in its way has ended.
    pub fn hold_room(&mut self, id: ModuleId, host: HostId, shape: &Shape) {
        self.allocations.cell.hold_on(ClaimId(FIRST_HOLD + self.allocations.holds_made), shape, host);
        self.note_hold(id, host);
    }

    /// Holds room for one slot of a waiter on the one of these hosts where that costs least, and gives the slots
    /// that must end for it.
    pub fn hold_room_by_eviction(
        &mut self,
        id: ModuleId,
        shape: &Shape,
        hosts: Vec<HostId>,
        spared: &BTreeSet<SlotId>,
    ) -> Option<Vec<SlotId>> {
        let is_spared = |claim| slot_of(claim).is_some_and(|slot| spared.contains(&slot));
        let hold = ClaimId(FIRST_HOLD + self.allocations.holds_made);
        let eviction = self.allocations.cell.preempt_sparing(hold, shape, hosts, &is_spared)?;
        for module in self.forget_holds(eviction.host, |_, hold| eviction.broken_holds.contains(&hold)) {
            self.note(StateChange::Module(module));
            // With no victim to end, nothing else would tell this module or any other that the room is there.
            self.note(StateChange::RoomFreed { host: eviction.host, by: None });
        }
        self.note_hold(id, eviction.host);
        Some(eviction.victims.into_iter().filter_map(slot_of).collect())
    }

    pub(super) fn note_room_taken(&mut self, by: ModuleId, host: HostId) {
        let is_outranked = self.waiters().lines().keys().next().is_some_and(|line| line.class < self.class(by));
        if is_outranked || self.allocations.holds.contains_key(&host) {
            self.note(StateChange::RoomTaken { host, by });
        }
    }

    fn note_hold(&mut self, id: ModuleId, host: HostId) {
        self.allocations.holds.entry(host).or_default().push((id, ClaimId(FIRST_HOLD + self.allocations.holds_made)));
        self.allocations.holds_made += 1;
        *self.allocations.waiters.get_mut(id).expect("only a waiter holds room").holds.entry(host).or_default() += 1;
    }
}
