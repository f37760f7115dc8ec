//! Why the tasks of a mixed module wait.

use super::{provision_views, room_reasons};
use crate::feasibility;
use crate::policy::{gangs, large_tasks, sizes};
use crate::state::{Candidate, Lane, State, Stored};
use scalebox_model::*;
use std::collections::BTreeSet;

/// Of a module's lanes, this many that can run are explained, and as many that never could.
const LANES_EXPLAINED: usize = 5;

/// The lanes to explain, the first waiting task's first.
pub(super) fn lanes_to_explain(state: &State, id: ModuleId) -> Vec<&Lane> {
    let Some(sizes) = state.sizes(id) else { return Vec::new() };
    let first = sizes.first().map(|(lane, _)| lane).filter(|lane| state.count_in(id, lane) > 0);
    let others = sizes.lanes().filter(|lane| Some(*lane) != first);
    first.into_iter().chain(others).take(LANES_EXPLAINED).chain(sizes.parked().iter().take(LANES_EXPLAINED)).collect()
}

/// Each reason with the host that it is about. None is given if the lane's target names no place of the module.
pub(super) fn lane_reasons(
    state: &State,
    id: ModuleId,
    lane: &Lane,
    candidates: Vec<Candidate>,
) -> Stored<Vec<(Wait, Option<String>)>> {
    let sizes = state.sizes(id).expect("the module is mixed");
    let size = sizes.get(&lane.request).expect("a lane's request is indexed");
    let is_first = sizes.first().is_some_and(|(first, _)| first == lane);
    let (mut reasons, mut open) = (Vec::new(), Vec::new());
    let name = |host: HostId| Some(state.host(host).name.clone());
    // An idle slot of another size would only give way to a new one, so the rules for that one decide.
    let growing = BTreeSet::from_iter(candidates.iter().filter(|it| it.slot.is_none()).map(|it| it.host));
    let is_useless = |slot: SlotId| state.slot(slot).live.queue.is_empty() && !state.is_sized_for(slot, &lane.request);
    for candidate in candidates {
        match feasibility::gate_before_room(state, candidate, lane)? {
            Ok(()) if growing.contains(&candidate.host) && candidate.slot.is_some_and(is_useless) => {}
            Ok(()) => open.push(candidate.host),
            Err(wait) => reasons.push((wait, name(candidate.host))),
        }
    }
    open.sort();
    open.dedup();
    if let Err(wait) = feasibility::quota_gate_for(state, id, &size.resources, size.members) {
        reasons.extend(open.drain(..).map(|host| (wait.clone(), name(host))));
    }
    let is_held = |host: &mut HostId| is_first && state.waiters().holds_on(id, *host) > 0;
    let held = feasibility::room_held(state, id);
    reasons.extend(open.extract_if(.., is_held).map(|host| (held.clone(), name(host))));
    let most = if size.is_gang() { gangs::most_members(state, id, size) } else { 0 };
    if most > 0 && (most < size.members || !(open.is_empty() || is_first && state.waiters().holds(id) > 0)) {
        let members = size.members;
        reasons.push(match () {
            () if most < members => (Wait::GangTooLarge { members, most }, None),
            () if state.has_stragglers(id) => (Wait::GangEnding, None),
            () => (Wait::GangNoFit { members, room: gangs::room_now(state, id, lane, size)? }, None),
        });
    }
    open.retain(|_| most == 0);
    let fits = |host: &mut HostId| state.cell().fits(size.shape(), *host);
    for host in open.extract_if(.., fits) {
        let module = || state.module(id).live.spec.name.clone();
        reasons.push(match large_tasks::clears_until(state, id, host, size)? {
            Some(_) => (Wait::HeldForOther { module: module(), lent_seconds: None }, name(host)),
            None => (Wait::SlotsBusy, name(host)),
        });
    }
    reasons.extend(room_reasons::held_for_others(state, &mut open, |_| size.shape()));
    if reasons.is_empty() && open.is_empty() && state.is_elastic(id) && !lane.target.is_bound() {
        open.extend(sizes::present_hosts(state, id).filter(|host| state.host_status(*host) == HostStatus::Up));
        if state.has_all_slots(id) && !sizes::is_hopeless(state, id, size) {
            return Ok(vec![(Wait::SlotsBusy, None)]);
        }
    }
    // Hosts where it could never fit explain nothing while it waits for one where it could.
    let is_explained = !reasons.is_empty() && !sizes::is_hopeless(state, id, size);
    let no_fit = state.cell().explain_among(size.shape(), open);
    let no_fit = no_fit.filter(|no_fit| !(no_fit.rejections.is_empty() || no_fit.never && is_explained));
    reasons.extend(no_fit.map(|no_fit| {
        (if is_first { room_reasons::with_holders(state, id, no_fit) } else { Wait::NoFit(no_fit) }, None)
    }));
    reasons.extend(provision_views::pool_reason(state, id)?.map(|wait| (wait, None)));
    room_reasons::drop_departed_hosts(&mut reasons);
    Ok(reasons)
}
