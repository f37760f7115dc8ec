//! Serving a mixed module. A slot's size depends on its task, so each slot is started for one task and gets it at once.

use super::dispatch::{self, Turn, WakeScope, serve_slots_on_trial};
use super::{gangs, placement};
use crate::ops::fleet::slots;
use crate::ops::tasks::recall;
use crate::policy::dispatch::Handover;
use crate::policy::growth::Wants;
use crate::policy::{self, large_tasks, sizes};
use crate::state::{Candidate, Lane, Phase, Size, State, Stored, Timer};
use scalebox_model::*;
use std::collections::BTreeSet;
use std::rc::Rc;

/// The first task in the module's order that waiting would help.
struct First {
    lane: Lane,
    size: Rc<Size>,
}

/// `lifted` are the hosts on which the module has held room until this turn. Gives the slots that may want tasks ahead,
/// and the hosts on which it has looked for room, if it has.
pub(super) fn serve(
    state: &mut State,
    id: ModuleId,
    scope: &WakeScope,
    lifted: &[HostId],
    turn: &mut Turn,
) -> Stored<(Vec<SlotId>, Option<Vec<HostId>>)> {
    state.review_parked(id);
    let is_on = |slot: &SlotId| state.slots().get(slot).is_some_and(|slot| slot.phase == Phase::On);
    let named: Vec<_> = scope.slots.iter().copied().filter(is_on).collect();
    let keeps_order = !lifted.is_empty() || sizes::keeps_order(state, id);
    // Until the room is held again, a slot on trial would take what is the first task's.
    if lifted.is_empty() {
        serve_slots_on_trial(state, id, turn)?;
    }
    for &slot in &named {
        // A change of size costs a new runner, so a slot of quick tasks goes on with its own for a moment.
        if !keeps_order && state.now() < state.slot(slot).live.slice_ends {
            dispatch::serve_idle_slot(state, slot, turn)?;
        }
    }
    let waited_for = state.sizes(id).and_then(|sizes| sizes.first()).cloned();
    let mut first = find_first(state, id)?;
    let has_new_lane = |first: &Option<First>| first.as_ref().map(|it| &it.lane) != waited_for.as_ref().map(|it| &it.0);
    let has_only_gone_on = !scope.anywhere
        && scope.hosts.is_empty()
        && state.app(state.module(id).app).live.checking.is_empty()
        && scope.slots.iter().all(|slot| state.slots().get(slot).is_some_and(|slot| !slot.live.queue.is_empty()));
    if has_only_gone_on && lifted.is_empty() && !has_new_lane(&first) && state.waiters().get(id).is_some() {
        return Ok((named, None));
    }
    let mut hosts = match scope.anywhere || !lifted.is_empty() || has_new_lane(&first) {
        true => state.hosts().ids(),
        false => placement::hosts_in(state, scope),
    };
    let mut has_made_room = false;
    if keeps_order {
        while let Some(First { lane, size }) = &first
            && match size.is_gang() {
                true => start_gang(state, id, lane, size, turn)?,
                false => start_task(state, id, size, &hosts, turn)?,
            }
        {
            first = find_first(state, id)?;
            // The next one has not waited yet.
            if !sizes::keeps_order(state, id) {
                break;
            }
        }
        if has_new_lane(&first) {
            hosts = state.hosts().ids();
        }
        let is_same = state.sizes(id).and_then(|sizes| sizes.first()) == waited_for.as_ref();
        has_made_room = make_room(state, id, first.as_ref(), &hosts, if is_same { lifted } else { &[] }, turn)?;
    }
    if !lifted.is_empty() {
        serve_slots_on_trial(state, id, turn)?;
    }
    if !first.as_ref().map_or(Ok(false), |it| sizes::first_blocks_others(state, id, &it.lane, &it.size))? {
        fill_with_gangs(state, id, turn)?;
        fill(state, id, &sizes::hosts_to_fill(state, id, &hosts), turn)?;
    }
    if !has_made_room {
        first = find_first(state, id)?;
        if has_new_lane(&first) {
            hosts = state.hosts().ids();
        }
        make_room(state, id, first.as_ref(), &hosts, &[], turn)?;
    }
    if turn.gave_way && hosts.len() == state.hosts().len() {
        // Its next turn must look as far as this one.
        state.note_rule_opened(id);
    }
    Ok((named, Some(hosts)))
}

/// Finds the first task, and makes it the one that the module waits for.
fn find_first(state: &mut State, id: ModuleId) -> Stored<Option<First>> {
    let (mut after, mut found) = (None, None);
    while found.is_none()
        && let Some(place) = state.next_in_order(id, after.as_ref())?
    {
        let ((_, task), lane) = &place;
        let size = state.size_of(id, &lane.request);
        if sizes::is_worth_waiting_for(state, id, lane, &size)? {
            found = Some((*task, First { lane: lane.clone(), size }));
        } else if sizes::is_hopeless(state, id, &size) {
            state.park(id, &place);
        }
        after = Some(place);
    }
    state.set_first_waiting(id, found.as_ref().map(|(task, first)| (first.lane.clone(), *task)));
    Ok(found.map(|(_, first)| first))
}

/// Starts the gangs that fit among the first lanes, the largest first.
fn fill_with_gangs(state: &mut State, id: ModuleId, turn: &mut Turn) -> Stored<()> {
    for (lane, size) in sizes::waiting_gangs(state, id) {
        while state.count_in(id, &lane) > 0 && start_gang(state, id, &lane, &size, turn)? {}
    }
    Ok(())
}

fn start_gang(state: &mut State, id: ModuleId, lane: &Lane, size: &Size, turn: &mut Turn) -> Stored<bool> {
    Ok(!turn.gives_way(state, id) && gangs::start::start(state, id, lane, size)?)
}

/// Gives each host the largest tasks that fit, until none does.
fn fill(state: &mut State, id: ModuleId, hosts: &[HostId], turn: &mut Turn) -> Stored<()> {
    for &host in hosts {
        while let Some(size) = sizes::largest_to_start(state, id, host, &|_| true)? {
            if let Some(time) = large_tasks::clears_until(state, id, host, &size)? {
                state.set_timer_no_later_than(Timer::RuleOpens(id), time);
                break;
            }
            if !(start_task(state, id, &size, hosts, turn)? || start_task(state, id, &size, &[host], turn)?) {
                break;
            }
        }
        if turn.gave_way || !state.has_ready(id) {
            break;
        }
    }
    Ok(())
}

/// Starts one task of this size on the best of these hosts, and says whether it could.
fn start_task(state: &mut State, id: ModuleId, size: &Size, hosts: &[HostId], turn: &mut Turn) -> Stored<bool> {
    let Some(slot) = ready_slot(state, id, size, hosts, turn)? else { return Ok(false) };
    let has_task = hand_over(state, slot, policy::dispatch::for_idle_slot(state, slot)?)?;
    // A slot of quick tasks gets its work ahead at once, or further slots would be started for that work.
    dispatch::prefetch(state, slot).map(|()| has_task)
}

/// An idle slot for a task of this size on one of these hosts, or else a new one on the best of them.
pub(super) fn ready_slot(
    state: &mut State,
    id: ModuleId,
    size: &Size,
    hosts: &[HostId],
    turn: &mut Turn,
) -> Stored<Option<SlotId>> {
    if turn.gives_way(state, id) {
        return Ok(None);
    }
    if hosts.len() > placement::FEW_HOSTS
        && let Some(best) = state.best_host(size.shape())
        && let Some(slot) = ready_slot(state, id, size, &[best], turn)?
    {
        return Ok(Some(slot));
    }
    for &host in hosts {
        if let Some(slot) = sizes::warm_slot(state, id, host, size)? {
            state.set_slot_request(slot, &size.request);
            return Ok(Some(slot));
        }
    }
    let mut candidates = Vec::new();
    for &host in hosts {
        candidates.extend(sizes::cold_slot(state, id, host, size)?);
    }
    let best = state.best_host_for(size.shape(), candidates.iter().map(|candidate| candidate.host));
    let chosen = candidates.into_iter().find(|candidate| Some(candidate.host) == best);
    chosen.map_or(Ok(None), |candidate| start_slot(state, candidate, size))
}

pub(super) fn start_slot(
    state: &mut State,
    Candidate { module, host, slot }: Candidate,
    size: &Size,
) -> Stored<Option<SlotId>> {
    let slot = slot.map_or_else(|| placement::spare_slot(state, module, host), Ok)?;
    if !state.book_claim_of(slot, size.resources.clone(), size.request.clone()) {
        return Ok(None);
    }
    state.set_dormant(slot, false);
    slots::start_slot(state, slot).map(|()| Some(slot))
}

/// Says whether there was a task to give.
pub(super) fn hand_over(state: &mut State, slot: SlotId, handover: Handover) -> Stored<bool> {
    if handover.tasks.is_empty() {
        return Ok(false);
    }
    state.note_slot_waits(slot);
    dispatch::hand_over(state, slot, handover).map(|()| true)
}

/// Evicts or holds room for the first task. Says whether room is held.
fn make_room(
    state: &mut State,
    id: ModuleId,
    first: Option<&First>,
    hosts: &[HostId],
    lifted: &[HostId],
    turn: &mut Turn,
) -> Stored<bool> {
    let Some(First { lane, size }) = first.filter(|_| !turn.gave_way) else {
        state.keep_quota_for(id, false);
        return Ok(false);
    };
    if size.is_gang() {
        gangs::start::make_room(state, id, lane, size, lifted, turn)?;
        return Ok(state.waiters().holds(id) > 0);
    }
    let mut wants = Wants { slots: state.count_in(id, lane), on_hosts: Vec::new() };
    for &host in hosts {
        if state.cell().could_ever_fit_on(size.shape(), host) && sizes::lacks_only_room(state, id, host, lane)? {
            wants.on_hosts.push((host, wants.slots));
        }
    }
    placement::wait_for_room(state, id, wants, lifted, turn)?;
    Ok(state.waiters().holds(id) > 0)
}

/// Stops the idle slots that are in the way, and makes the module hear of room while it has tasks.
pub(super) fn finish(
    state: &mut State,
    id: ModuleId,
    scope: &WakeScope,
    hosts: &[HostId],
    turn: &mut Turn,
) -> Stored<()> {
    if !state.has_ready(id) {
        state.stop_waiting(id);
        return Ok(());
    }
    // A slot whose `check.sh` has said no may have lost its task to another host.
    let checking = state.app(state.module(id).app).live.checking.iter().map(|slot| state.slot(*slot).host);
    let others: BTreeSet<_> = checking.filter(|host| !hosts.contains(host)).collect();
    for &host in hosts.iter().chain(&others).take(if turn.gave_way { 0 } else { usize::MAX }) {
        sizes::slots_to_dismiss(state, id, host, &mut turn.spared)?
            .into_iter()
            .for_each(|slot| slots::stop_slot(state, slot));
    }
    state.start_waiting(id);
    let has_seen_all = !turn.gave_way && (scope.anywhere || state.waiters().is_saturated(id));
    let is_plain = state.sizes(id).is_some_and(|sizes| !sizes.has_special_lanes()) && !state.counts_starts(id);
    state.set_saturated(id, has_seen_all && is_plain && state.role(id).is_none() && state.waiters().holds(id) == 0);
    Ok(())
}

/// No idle slot of another size could take over a task that waits behind a long run, so such tasks come back by time.
pub(super) fn recall_from_long_runs(state: &mut State, id: ModuleId) {
    let (late, next) = sizes::slots_to_recall(state, id);
    late.into_iter().for_each(|slot| recall::recall(state, slot, 1));
    if let Some(time) = next {
        state.set_timer_no_later_than(Timer::RuleOpens(id), time);
    }
}
