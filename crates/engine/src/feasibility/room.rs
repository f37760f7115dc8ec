//! The rules on quota and free resources.

use super::Gate;
use crate::state::{Candidate, Holding, Phase, State, add_to, claim_of, slot_of};
use scalebox_model::*;

/// Quota, for a candidate that would begin to use its claim.
pub(super) fn slot_quota_gate(state: &State, candidate: Candidate) -> Gate {
    let is_charged = candidate.slot.is_some_and(|slot| state.slot(slot).live.holding == Holding::All);
    if is_charged { Ok(()) } else { quota_gate(state, candidate.module, 1) }
}

/// A warm slot needs its CPU back.
pub(super) fn cpu_gate(state: &State, candidate: Candidate) -> Gate {
    let warm = candidate.slot.filter(|slot| state.slot(*slot).live.holding == Holding::Warm);
    warm.and_then(|slot| state.cell().cpu_shortfall(claim_of(slot))).map_or(Ok(()), |short| Err(Wait::NoCpu(short)))
}

pub(crate) fn room_gate(state: &State, candidate: Candidate) -> Gate {
    slot_quota_gate(state, candidate).and_then(|()| cpu_gate(state, candidate))
}

/// Whether the candidate has what a task needs, or gets it without the end of a service or a declared slot.
pub(crate) fn has_room_in_sight(state: &State, candidate @ Candidate { module, host, .. }: Candidate) -> bool {
    let is_new = lacks_room(state, candidate);
    if is_new && candidate.slot.is_none() && state.has_all_slots(module) {
        return false;
    }
    let comes_free = |id: SlotId| match state.slot(id).module {
        // Its own slots are never evicted for it, but they take turns at the CPUs.
        own if own == module => state.slot(id).phase == Phase::Stopping || !is_new && state.lends_cpu(id),
        other => state.is_passing(id) || state.class(module) < state.class(other),
    };
    let (cell, shape) = (&state.cell(), if is_new { state.shape(module) } else { state.cpu_shape(module) });
    let fits_later = || {
        let gone = cell.claims_on(host).into_iter().filter(|claim| slot_of(*claim).is_none_or(comes_free));
        cell.fits_without(shape, host, gone)
    };
    room_gate(state, candidate).is_ok() && (!is_new || cell.fits(shape, host))
        || fits_later() && (quota_gate(state, module, 1).is_ok() || would_fit_quota(state, module))
}

/// Whether the candidate needs a claim before it can take a task.
pub(crate) fn lacks_room(state: &State, candidate: Candidate) -> bool {
    candidate.slot.is_none_or(|slot| state.module(candidate.module).live.demand.unplaced.contains(&slot))
}

/// Whether the unused quota covers this many more busy slots of the module.
pub(crate) fn quota_gate(state: &State, id: ModuleId, slots: u64) -> Gate {
    if state.quotas().is_empty() {
        return Ok(());
    }
    let project = state.project_of(id);
    let (Some(quota), account) = (state.quotas().get(project), state.projects().get(project)) else { return Ok(()) };
    let kept_for =
        account.and_then(|account| account.kept_for).filter(|other| *other != id && state.goes_before(*other, id));
    let keepers = || {
        let holders = account.into_iter().flat_map(|account| &account.holders).map(|(other, held)| (*other, *held));
        let higher = holders.filter(|(other, _)| Some(*other) != kept_for && state.class(*other) < state.class(id));
        kept_for.zip(account.map(|account| account.kept_slots)).into_iter().chain(higher)
    };
    for (name, needed) in &state.module(id).live.demand.resources {
        let Some(&limit) = quota.get(name) else { continue };
        let used = Amount(account.map_or(0, |account| amount(&account.used, name)));
        let wanted = used.0.saturating_add(needed.0.saturating_mul(slots));
        if wanted > limit.0 {
            return Err(Wait::Quota { project: project.into(), resource: name.clone(), needed: *needed, used, limit });
        }
        let mut promised = wanted;
        for (other, kept_slots) in keepers() {
            let other = &state.module(other).live;
            promised += amount(&other.demand.resources, name) * kept_slots;
            if promised > limit.0 {
                return Err(Wait::QuotaKept { project: project.into(), module: other.spec.name.clone() });
            }
        }
    }
    Ok(())
}

pub(crate) fn would_fit_quota(state: &State, id: ModuleId) -> bool {
    let mut lasting = state.module(id).live.demand.resources.clone();
    for slot in state.lasting_slots_of_project(id).iter().filter(|slot| !state.is_passing(**slot)) {
        state.slot(*slot).claim.iter().for_each(|claim| add_to(&mut lasting, &claim.resources, 1));
    }
    lasting.iter().all(|(name, amount)| state.quota_limit(id, name).is_none_or(|limit| *amount <= limit))
}

pub(crate) fn why_no_room(state: &State, Candidate { module, host, .. }: Candidate) -> Option<Wait> {
    let no_fit = || state.cell().explain_among(state.shape(module), [host]).map(Wait::NoFit);
    quota_gate(state, module, 1).err().or_else(no_fit)
}

pub(crate) fn amount(amounts: &Resources, name: &str) -> u64 {
    amounts.get(name).map_or(0, |amount| amount.0)
}
