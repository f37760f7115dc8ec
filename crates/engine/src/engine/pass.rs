//! The scheduling pass: serving what is dirty in order of rank, until nothing is or the turn's share is done.

use super::dirty::{DirtyModule, DirtySet, Offer};
use super::wake;
use crate::feasibility;
use crate::ops::dispatch::{self, Turn};
use crate::ops::fleet::{idle_apps, usage};
use crate::ops::graph::paths_ahead;
use crate::ops::pace;
use crate::ops::provision::review;
use crate::ops::quarantine;
use crate::ops::tasks::recall;
use crate::ops::vtasks::lifecycle;
use crate::state::{HoldNews, Holding, Position, Rank, State, StateChange, Stored};
use scalebox_model::*;
use std::collections::{BTreeMap, BTreeSet};

/// What is left after this many goes on in the next turn, so that requests and results are heard in between.
const MODULES_PER_TURN: usize = 1_024;

#[derive(Default)]
pub(super) struct Scheduler {
    dirty: DirtySet,
    /// See [`Turn::declined`].
    declined: BTreeSet<(ModuleId, HostId)>,
    /// See [`Turn::told`].
    told: BTreeSet<HoldNews>,
    /// See [`Turn::spared`]: each with its waiter, and whether that has been asked again in this pass.
    spared: BTreeMap<(ModuleId, SlotId), bool>,
    buffer: Vec<StateChange>,
}

impl Scheduler {
    pub fn is_at_rest(&self) -> bool {
        self.dirty.is_empty()
    }

    /// Wakes whatever the changes since the last call concern.
    pub fn absorb(&mut self, state: &mut State) {
        state.swap_changes(&mut self.buffer);
        self.buffer.drain(..).for_each(|change| wake::wake(&mut self.dirty, state, change));
    }

    pub fn wake_all(&mut self, state: &State) {
        state.modules().keys().for_each(|module| self.dirty.wake_anywhere(*module));
    }

    pub fn review_activity(&mut self, state: &mut State) {
        self.absorb(state);
        for app in std::mem::take(&mut self.dirty.apps) {
            if state.apps().contains_key(&app) {
                idle_apps::note_activity(state, app);
            }
        }
    }

    pub fn run(&mut self, state: &mut State) -> Stored<()> {
        let mut budget = MODULES_PER_TURN;
        // Verdicts are judged only once all that could start has, since work under way elsewhere puts them off.
        while self.serve_dirty_modules(state, &mut budget)? {
            quarantine::review_verdicts(state)?;
            lifecycle::settle_vtasks(state)?;
            usage::switch_usage_reports(state);
            self.review_activity(state);
            self.absorb(state);
            self.review_spared(state);
            if self.is_at_rest() {
                self.declined.clear();
                self.told.clear();
                self.spared.clear();
                break;
            }
        }
        Ok(())
    }

    /// A slot that was spared for its next task may have lost that task or its CPU to another slot.
    fn review_spared(&mut self, state: &State) {
        for ((waiter, slot), is_asked) in &mut self.spared {
            if let Some(slot) = state.slots().get(slot).filter(|slot| slot.live.holding == Holding::Warm)
                && !std::mem::replace(is_asked, true)
            {
                self.dirty.wake_on_host(*waiter, slot.host);
            }
        }
    }

    /// Says whether the budget was enough.
    fn serve_dirty_modules(&mut self, state: &mut State, budget: &mut usize) -> Stored<bool> {
        loop {
            self.absorb(state);
            for module in std::mem::take(&mut self.dirty.newly_ordered) {
                if state.modules().contains_key(&module) {
                    recall::recall_all(state, module);
                }
            }
            if std::mem::take(&mut self.dirty.has_host_change) {
                wake::wake_for_hosts(&mut self.dirty, state);
                review::review_soon(state);
            }
            if *budget == 0 {
                return Ok(self.is_at_rest());
            }
            let Some((id, rank, module)) = self.dirty.pop(state) else { return Ok(true) };
            *budget -= 1;
            self.serve(state, id, rank, module)?;
        }
    }

    fn serve(&mut self, state: &mut State, id: ModuleId, rank: Rank, module: DirtyModule) -> Stored<()> {
        let DirtyModule { mut scope, offers, .. } = module;
        dispatch::widen_scope(state, id, &mut scope);
        // Other apps in its line are not woken yet. They stand no better than it does now.
        let is_followed = |(offer, _): &(Offer, Position)| {
            state.waiters().lines().get(&offer.line).is_some_and(|line| line.modules_but(rank.app).next().is_some())
        };
        let rival = if offers.iter().any(is_followed) { Some(rank) } else { self.dirty.first_rank_but(rank.app) };
        let (declined, told) = (std::mem::take(&mut self.declined), std::mem::take(&mut self.told));
        let mut turn = Turn { rival, declined, told, ..Turn::default() };

        let before = progress(state, id);
        dispatch::serve(state, id, &scope, &mut turn)?;
        lifecycle::settle_vtasks(state)?;
        paths_ahead::review_lines(state, id)?;
        pace::watch_pace(state, id);
        review::review_soon(state);
        wake::wake_wait_queues_of(&mut self.dirty, state, id);

        let has_progressed = turn.gave_way || progress(state, id) > before;
        for (offer, position) in offers {
            if has_progressed {
                self.dirty.offer(offer);
            } else if is_used_up(state, &offer, id, &turn) {
                self.offer_cpu_to_warm_slots(state, &offer);
            } else {
                self.dirty.offer(Offer { after: Some(position), ..offer });
            }
        }
        if turn.gave_way {
            let again = &mut self.dirty.module(id).scope;
            again.anywhere |= scope.anywhere;
            again.hosts.extend(scope.hosts);
            again.slots.extend(scope.slots);
        }
        (self.declined, self.told) = (turn.declined, turn.told);
        turn.spared.into_iter().for_each(|slot| _ = self.spared.entry((id, slot)).or_default());
        Ok(())
    }

    /// No new slot of the line fits on the host, but a warm one needs only its CPU.
    fn offer_cpu_to_warm_slots(&mut self, state: &State, offer: &Offer) {
        if offer.line.resources.keys().all(|resource| resource == CPU) {
            return;
        }
        let hosts = offer.host.into_iter().filter_map(|host| state.hosts().get(&host));
        for &(_, id) in hosts.flat_map(|host| &host.live.idle_slots) {
            let slot = state.slot(id);
            if slot.live.holding == Holding::Warm
                && state.waiters().get(slot.module).is_some_and(|waiter| waiter.line == offer.line)
                && feasibility::room_gate(state, state.candidate(id)).is_ok()
            {
                self.dirty.wake_slot(slot.module, id);
            }
        }
    }
}

/// Grows when a task is handed out, a slot is started or the module holds more room.
fn progress(state: &State, id: ModuleId) -> (u64, u64) {
    let ids = &state.meta().last_ids;
    (ids.attempt + ids.runner, state.waiters().holds(id))
}

/// Whether the waiter got nothing for a reason that all behind it in its line share.
fn is_used_up(state: &mut State, offer: &Offer, id: ModuleId, turn: &Turn) -> bool {
    let Some(line) = state.waiters().lines().get(&offer.line) else { return true };
    let is_in_line = state.waiters().get(id).is_some_and(|waiter| waiter.line == offer.line);
    if is_in_line && matches!(feasibility::quota_gate(state, id, 1), Err(Wait::Quota { .. })) {
        return true;
    }
    match offer.host {
        Some(host) => turn.denied.contains(&host) && !state.cell().fits(&line.amounts, host),
        None => !turn.denied.is_empty() && state.best_host(&line.amounts.clone()).is_none(),
    }
}
