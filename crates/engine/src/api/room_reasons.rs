//! Why a module has no room, in the allocations' own numbers.

use super::provision_views;
use crate::feasibility;
use crate::policy::{autoscaling, declared_slots, preemption, services};
use crate::state::{Candidate, Lane, PINNED_CORES, State, Stored, Target, Timer, in_seconds, slot_of};
use scalebox_model::*;
use scalebox_placement::Shape;
use std::collections::BTreeMap;

/// A reason, and the host that it is about.
type Reason = (Wait, Option<String>);

/// Hosts that an elastic module's tasks could go to, if its slots could ever fit there.
fn unfit_hosts(state: &State, id: ModuleId, target: &Target) -> Vec<HostId> {
    let spec = &state.module(id).live.spec;
    let hosts = match target {
        _ if !spec.slots.rules.is_empty() => Vec::new(),
        Target::Host(name) => state.host_named(&spec.cluster, name).into_iter().collect(),
        _ => state.hosts().ids(),
    };
    let is_present = |host: &HostId| state.is_in(&spec.cluster, *host) && state.host_status(*host) == HostStatus::Up;
    hosts.into_iter().filter(|host| is_present(host) && !state.may_host(id, *host)).collect()
}

/// Why the module gets no further slot on these hosts, whose gates are open.
pub(super) fn room_reasons(
    state: &State,
    id: ModuleId,
    target: &Target,
    mut hosts: Vec<HostId>,
    waits_for_a_host: bool,
) -> Vec<Reason> {
    hosts.sort();
    hosts.dedup();
    let name = |host: &HostId| Some(state.host(*host).name.clone());
    let is_held = |host: &mut HostId| state.waiters().holds_on(id, *host) > 0;
    let held = feasibility::room_held(state, id);
    let mut reasons: Vec<_> = hosts.extract_if(.., is_held).map(|host| (held.clone(), name(&host))).collect();
    // Where it fits, the slots that it has or is starting are enough.
    let fitting = hosts.extract_if(.., |host| state.cell().fits(preemption::next_shape(state, id, *host), *host));
    reasons.extend(fitting.map(|host| (Wait::SlotsBusy, name(&host))));
    reasons.extend(held_for_others(state, &mut hosts, |host| preemption::next_shape(state, id, host)));
    // Hosts where it could never fit explain nothing while it waits for one where it could.
    if !hosts.is_empty() || reasons.is_empty() && !waits_for_a_host {
        hosts.extend(unfit_hosts(state, id, target));
        hosts.sort();
        hosts.dedup();
    }
    let no_fit = state.cell().explain_among(state.shape(id), hosts).filter(|all| !all.rejections.is_empty());
    reasons.extend(no_fit.map(|no_fit| (with_holders(state, id, no_fit), None)));
    reasons
}

/// Takes out the hosts on which only a hold is in the way, and says so of each.
pub(super) fn held_for_others<'a>(
    state: &State,
    hosts: &mut Vec<HostId>,
    shape: impl Fn(HostId) -> &'a Shape,
) -> Vec<Reason> {
    let is_held = |host: &mut HostId| {
        state.hold_claims_on(*host).next().is_some()
            && state.cell().fits_without(shape(*host), *host, state.hold_claims_on(*host))
    };
    // A gang's expected start takes a look at all of its hosts.
    let mut waits = BTreeMap::new();
    let reason = |host| {
        let wait =
            waits.entry(state.holders_of(host).next()).or_insert_with(|| feasibility::held_for_other(state, host));
        Some((wait.clone()?, Some(state.host(host).name.clone())))
    };
    hosts.extract_if(.., is_held).filter_map(reason).collect()
}

/// Looks only at the few hosts that the reason names, so its cost does not grow with the cluster.
pub(super) fn with_holders(state: &State, id: ModuleId, mut no_fit: NoFit) -> Wait {
    for RejectedHosts { hosts, reason, .. } in &no_fit.rejections {
        let Rejection::Short(lacking) = reason else { continue };
        let hosts = hosts.iter().filter_map(|name| state.host_named(&state.module(id).live.spec.cluster, name));
        no_fit.holders.extend(hosts.flat_map(|host| holders_on(state, id, host, lacking)));
    }
    Wait::NoFit(no_fit)
}

/// The declared slots and replicas that have what the module lacks, unless it fits once all else has gone.
fn holders_on(state: &State, id: ModuleId, host: HostId, lacking: &[Shortfall]) -> Vec<Holder> {
    let stays = |slot: &SlotId| !state.is_passing(*slot);
    let gone =
        state.cell().claims_on(host).into_iter().filter(|claim| !slot_of(*claim).is_some_and(|slot| stays(&slot)));
    if state.cell().fits_without(preemption::next_shape(state, id, host), host, gone) {
        return Vec::new();
    }
    let mut counts = BTreeMap::<ModuleId, usize>::new();
    for slot in state.claimants(host).filter(stays) {
        let Grant { resources, pinned_cores, .. } = state.grant(slot);
        let has = |name: &String| resources.contains_key(name) || name == PINNED_CORES && pinned_cores > 0;
        if lacking.iter().any(|shortfall| has(&shortfall.resource)) {
            *counts.entry(state.slot(slot).module).or_default() += 1;
        }
    }
    let holder = |(module, slots)| Holder {
        host: state.host(host).name.clone(),
        app_id: state.module(module).app,
        module: state.module(module).live.spec.name.clone(),
        slots,
        are_replicas: state.is_service(module),
    };
    counts.into_iter().map(holder).collect()
}

/// A host that has gone is named only if there is no other reason, since any host would do in its place.
pub(super) fn drop_departed_hosts(reasons: &mut Vec<Reason>) {
    let has_departed = |(wait, _): &Reason| matches!(wait, Wait::HostDown { status: HostStatus::Lost, .. });
    if !reasons.iter().all(has_departed) {
        reasons.retain(|reason| !has_departed(reason));
    }
}

/// Why a service has fewer replicas up than it wants.
pub(super) fn replica_reasons(state: &State, id: ModuleId) -> Stored<Vec<Reason>> {
    let (replicas, wanted) = (services::replicas(state, id), services::wanted_replicas(state, id));
    let on_host = |wait, host: HostId| (wait, Some(state.host(host).name.clone()));
    let has_probe = state.module(id).live.spec.service.as_ref().is_some_and(|service| service.ready.is_some());
    let starting = if has_probe { Wait::NotReady } else { Wait::SlotStarting };
    let mut reasons: Vec<_> =
        replicas.starting.iter().map(|slot| on_host(starting.clone(), state.slot(*slot).host)).collect();
    reasons.extend(
        replicas.resting.iter().filter_map(|slot| Some(on_host(why_down(state, *slot)?, state.slot(*slot).host))),
    );
    if replicas.count() >= wanted {
        return Ok(reasons);
    }
    if let Err(wait) = feasibility::module_gate(state, id) {
        return Ok(vec![(wait, None)]);
    }
    let mut roomless = Vec::new();
    for candidate in state.candidates(id).filter(|candidate| candidate.slot.is_none()) {
        match feasibility::gate(state, candidate, &Lane::default())? {
            Ok(()) => roomless.push(candidate.host),
            Err(wait) => reasons.push(on_host(wait, candidate.host)),
        }
    }
    reasons.extend(room_reasons(state, id, &Target::Any, roomless, false));
    for (wait, _) in &mut reasons {
        if let Wait::NoFit(no_fit) = wait {
            no_fit.never |= services::most_replicas(state, id) < wanted as u64;
        }
    }
    reasons.extend(provision_views::pool_reason(state, id)?.map(|wait| (wait, None)));
    drop_departed_hosts(&mut reasons);
    if reasons.is_empty() {
        reasons.push((Wait::NoHost { cluster: state.module(id).live.spec.cluster.clone() }, None));
    }
    Ok(reasons)
}

/// For a declared slot with no room, and for a replica that waits out its pause.
pub(super) fn why_down(state: &State, id: SlotId) -> Option<Wait> {
    let candidate @ Candidate { module, .. } = state.candidate(id);
    if let Some(due) = state.timers().deadline(Timer::SlotRested(id)).filter(|_| state.is_service(module)) {
        let seconds = in_seconds(due.saturating_sub(state.now()));
        return Some(Wait::Restarting { reason: state.slot(id).live.stats.last_end.clone(), seconds });
    }
    feasibility::lacks_room(state, candidate).then(|| feasibility::why_no_room(state, candidate))?
}

/// Of the hosts where an autoscaled module has no slot: why tasks wait there, and those that could hold none.
pub(super) fn scaling_reasons(state: &State, id: ModuleId, target: &Target) -> (Vec<(Wait, HostId)>, Vec<HostId>) {
    let (mut waits, mut unfit) = (Vec::new(), Vec::new());
    let Some(settings) = state.module(id).live.spec.slots.autoscaling else { return (waits, unfit) };
    let due = state.timers().deadline(Timer::Autoscale(id)).unwrap_or(0);
    let seconds = in_seconds(due.saturating_sub(state.now()));
    let is_empty = |host: &HostId| {
        autoscaling::scaled_count(state, id, *host) == 0
            && autoscaling::scaled_prefix(state, id, *host, &declared_slots::declared_slots(state, id, *host)).is_some()
            && state.suits(Candidate { module: id, host: *host, slot: None }, target)
    };
    for host in state.hosts().keys().copied().filter(is_empty) {
        let (name, status) = (state.host(host).name.clone(), state.host_status(host));
        if status != HostStatus::Up {
            waits.push((
                provision_views::login_reason(state, host).unwrap_or(Wait::HostDown { host: name, status }),
                host,
            ));
        } else if state.host(host).drained {
            waits.push((Wait::HostDrained { host: name }, host));
        } else if !state.may_host(id, host) {
            unfit.push(host);
        } else if autoscaling::would_scale(state, id, host, &settings) {
            waits.push((Wait::ScalingUp { seconds }, host));
        }
    }
    (waits, unfit)
}
