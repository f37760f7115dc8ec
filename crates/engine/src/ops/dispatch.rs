//! Serving one module: its idle slots come first, then new slots, and only what is left is prefetched.

use super::{backfill, placement, sizes};
use crate::feasibility;
use crate::ops::fleet::{learning, scaling, shortages, slots};
use crate::ops::tasks::{outputs, recall};
use crate::ops::vtasks::permits;
use crate::policy::dispatch::Handover;
use crate::policy::turns::TIME_SLICE;
use crate::policy::{dispatch, failure_limit, quarantine};
use crate::state::{Effect, HoldNews, Holding, Holds, IdleRank, Phase, Rank, State, Stored, Timer};
use scalebox_model::*;
use scalebox_protocol::{FromServer, ToAgent};
use std::collections::BTreeSet;
use std::ops::Bound;

/// Where a module may now be able to start something.
#[derive(Default)]
pub(crate) struct WakeScope {
    pub anywhere: bool,
    pub hosts: BTreeSet<HostId>,
    pub slots: BTreeSet<SlotId>,
}

/// A single hold may wait for work of any length. So it is weighed against whatever room the module is woken for, and
/// against all hosts when its own has changed. Of many holds, each is for room that eviction is making.
pub(crate) fn widen_scope(state: &State, id: ModuleId, scope: &mut WakeScope) {
    if let Some(waiter) = state.waiters().get(id).filter(|waiter| waiter.holds.len() == 1 && !scope.anywhere) {
        scope.anywhere |= waiter.holds.keys().any(|host| !scope.hosts.insert(*host));
    }
}

/// What the scheduler and the module that it serves tell each other.
#[derive(Default)]
pub(crate) struct Turn {
    /// The rank of the next app that may want the same resources.
    pub rival: Option<Rank>,
    /// The module has stopped early for that app, and must be served again.
    pub gave_way: bool,
    /// Hosts on which it has more work, and found no room.
    pub denied: BTreeSet<HostId>,
    /// Room that was held for a module, and that it then left unused. It takes it from no one again in this pass, or two
    /// waiters could break each other's holds without end.
    pub declined: BTreeSet<(ModuleId, HostId)>,
    /// What the other waiters have heard of holds in this pass.
    pub told: BTreeSet<HoldNews>,
    /// Other modules' warm slots that it has not stopped, because they were about to take a task.
    pub spared: Vec<SlotId>,
    /// The room that it held when its turn began.
    pub held_before: Holds,
}

impl Turn {
    /// Whether the module must let another app take the next free resources.
    pub fn gives_way(&mut self, state: &State, id: ModuleId) -> bool {
        self.gave_way = self.gave_way || self.rival.is_some_and(|rival| rival.is_well_before(state.rank(id)));
        self.gave_way
    }
}

pub(crate) fn serve(state: &mut State, id: ModuleId, scope: &WakeScope, turn: &mut Turn) -> Stored<()> {
    permits::resume_vtasks(state, id)?;
    if let Some(time) = feasibility::next_opening(state, id) {
        state.set_timer_no_later_than(Timer::RuleOpens(id), time);
    }
    if feasibility::module_gate(state, id).is_err() {
        state.stop_waiting(id);
        return Ok(());
    }
    if state.module(id).live.asleep && state.has_ready(id) {
        state.set_asleep(id, false);
        slots::sync_slots(state, id)?;
    }
    learning::review_claim(state, id);
    if scope.anywhere && state.is_mixed(id) && !state.has_own_requests(id) {
        state.shape_module(id);
        slots::sync_slots(state, id)?;
    }
    if !state.is_mixed(id) {
        shortages::wake_dormant_slots(state, id)?;
    }
    turn.held_before = state.holds_of(id);
    let lifted = held_hosts_in(state, id, scope);
    state.lift_holds(id, &lifted);
    if !lifted.is_empty() {
        // The room is its own, whoever else is in line.
        turn.rival = None;
    }
    let (busy, searched) = if state.is_mixed(id) {
        scaling::watch_scale(state, id);
        sizes::serve(state, id, scope, &lifted, turn)?
    } else {
        let busy = serve_idle_slots(state, id, scope, turn)?;
        placement::find_room(state, id, scope, &lifted, turn)?;
        (Vec::from_iter(busy), None)
    };
    state.settle_holds(id, &turn.held_before, &mut turn.told);
    backfill::serve(state, id, scope, turn)?;
    busy.into_iter().try_for_each(|slot| prefetch(state, slot))?;
    if state.is_mixed(id) {
        searched.map_or(Ok(()), |hosts| sizes::finish(state, id, scope, &hosts, turn))?;
        sizes::recall_from_long_runs(state, id);
    }
    Ok(())
}

pub(super) fn prefetch(state: &mut State, id: SlotId) -> Stored<()> {
    dispatch::for_busy_slot(state, id)?.map_or(Ok(()), |handover| hand_over(state, id, handover))
}

fn held_hosts_in(state: &State, id: ModuleId, scope: &WakeScope) -> Vec<HostId> {
    let mut held = Vec::from_iter(state.waiters().get(id).into_iter().flat_map(|waiter| waiter.holds.keys().copied()));
    if !held.is_empty() && !scope.anywhere && !state.is_service(id) && !state.is_mixed(id) {
        let named = placement::hosts_in(state, scope);
        held.retain(|host| named.binary_search(host).is_ok());
    }
    held
}

/// Gives the slots that may now want tasks ahead.
fn serve_idle_slots(state: &mut State, id: ModuleId, scope: &WakeScope, turn: &mut Turn) -> Stored<BTreeSet<SlotId>> {
    let on_hosts = scope.hosts.iter().flat_map(|host| state.slots_on_host(id, *host));
    let mut named: BTreeSet<_> = scope.slots.iter().chain(on_hosts).copied().collect();
    named.retain(|slot| state.slots().get(slot).is_some_and(|slot| slot.phase == Phase::On));
    let is_idle = |rank: &IdleRank| state.module(id).live.slots.idle.contains(rank);
    let idle: BTreeSet<_> = named.iter().map(|slot| state.idle_rank(*slot)).filter(is_idle).collect();
    serve_slots_on_trial(state, id, turn)?;
    if scope.anywhere || idle.first().is_some_and(|(last_failed, ..)| *last_failed) {
        let mut after = Bound::Unbounded;
        while !turn.gave_way
            && (state.has_ready(id) || !state.module(id).live.slots.prefetching.is_empty())
            && let Some(&rank) = state.module(id).live.slots.idle.range((after, Bound::Unbounded)).next()
        {
            after = Bound::Excluded(rank);
            if serve_idle_slot(state, rank.2, turn)? {
                named.insert(rank.2);
            }
        }
    }
    let mut with_spare_cpu = BTreeSet::new();
    for (.., slot) in idle {
        if !serve_idle_slot(state, slot, turn)? && state.slot(slot).live.holding == Holding::Warm {
            with_spare_cpu.insert(state.slot(slot).host);
        }
    }
    // A slot that a gate holds leaves its CPU to its siblings.
    for host in with_spare_cpu.into_iter().filter(|host| !scope.anywhere && !scope.hosts.contains(host)) {
        for slot in state.slots_on_host(id, host).to_vec() {
            let may_start = state.has_ready(id) && !turn.gave_way && state.slot(slot).phase == Phase::On;
            if may_start && serve_idle_slot(state, slot, turn)? {
                named.insert(slot);
            }
        }
    }
    Ok(named)
}

pub(super) fn serve_slots_on_trial(state: &mut State, id: ModuleId, turn: &mut Turn) -> Stored<()> {
    quarantine::slots_on_trial(state, id).into_iter().try_for_each(|slot| serve_idle_slot(state, slot, turn).map(drop))
}

/// With no task for it, tasks that it could run are called back. They move once their agent has returned them.
pub(super) fn serve_idle_slot(state: &mut State, id: SlotId, turn: &mut Turn) -> Stored<bool> {
    let slot = state.slot(id);
    if !slot.live.queue.is_empty() || state.lends_cpu(id) && turn.gives_way(state, slot.module) {
        return Ok(false);
    }
    let handover = dispatch::for_idle_slot(state, id)?;
    if !handover.tasks.is_empty() {
        state.note_slot_waits(id);
        return hand_over(state, id, handover).map(|()| true);
    }
    if let Some(busy) = dispatch::slot_to_recall_for(state, id)? {
        recall::recall(state, busy, 1);
    }
    Ok(false)
}

pub(super) fn hand_over(state: &mut State, id: SlotId, Handover { tasks, is_awaited }: Handover) -> Stored<()> {
    let (candidate, mut assignments) = (state.candidate(id), Vec::with_capacity(tasks.len()));
    let counts_starts = state.counts_starts(candidate.module);
    let (paths, mut claim_bytes) = (outputs::ModulePaths::of(state, candidate.module), 0);
    for task in tasks {
        if counts_starts && !assignments.is_empty() && feasibility::gate(state, candidate, &task.lane)?.is_err() {
            break;
        }
        let assignment = outputs::lease_with(state, paths.as_ref(), id, task)?;
        claim_bytes +=
            assignment.iter().flat_map(|assignment| &assignment.claim).map(|claim| claim.bytes()).sum::<usize>();
        assignments.extend(assignment);
        if claim_bytes > outputs::CLAIM_BYTES {
            break;
        }
    }
    if assignments.is_empty() {
        return Ok(());
    }
    let allowance = failure_limit::allowance(state, id);
    assignments.iter_mut().for_each(|assignment| assignment.failure_allowance = allowance);
    state.note_served(id, TIME_SLICE);
    let peer = state.host(candidate.host).live.peer.expect("the rules admit only to hosts that are up");
    let runner = state.slot(id).runner.expect("a slot that is on has a runner");
    let effect = Effect::Send(peer, FromServer::Agent(ToAgent::Run(runner, assignments)));
    if is_awaited {
        state.emit(effect)
    } else {
        state.emit_unawaited(effect)
    }
    Ok(())
}
