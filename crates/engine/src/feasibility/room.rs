//! The rules on quota and free resources.

use super::Gate;
use crate::state::{Candidate, Holding, Phase, State, add_to, claim_of, slot_of};
use scalebox_model::*;

/// Quota, for a candidate that would begin to use its claim.
pub(super) fn slot_quota_gate(state: &State, candidate: Candidate) -> Gate {
    match candidate.slot.map(|slot| state.slot(slot)) {
        Some(slot) if slot.live.holding == Holding::All => Ok(()),
        Some(slot) if let Some(claim) = &slot.claim => quota_gate_for(state, candidate.module, &claim.resources, 1),
        _ => quota_gate(state, candidate.module, 1),
    }
}

/// A warm slot needs its CPU back.
pub(super) fn cpu_gate(state: &State, candidate: Candidate) -> Gate {
    let warm = candidate.slot.filter(|slot| state.slot(*slot).live.holding == Holding::Warm);
    warm.and_then(|slot| state.cell().cpu_shortfall(claim_of(slot))).map_or(Ok(()), |short| Err(Wait::NoCpu(short)))
}

/// A warm slot keeps its memory and devices. If it went on with them, room that is held there would never clear.
pub(crate) fn hold_gate(state: &State, candidate: Candidate) -> Gate {
    let is_in_the_way = |slot: SlotId| {
        state.slot(slot).live.holding == Holding::Warm
            && state.holders_of(candidate.host).next().is_some()
            && state.cell().is_overbooked(claim_of(slot))
    };
    let wait =
        candidate.slot.filter(|slot| is_in_the_way(*slot)).and_then(|_| super::held_for_other(state, candidate.host));
    wait.map_or(Ok(()), Err)
}

pub(crate) fn room_gate(state: &State, candidate: Candidate) -> Gate {
    slot_quota_gate(state, candidate)?;
    cpu_gate(state, candidate)?;
    hold_gate(state, candidate)
}

/// Whether the candidate has what a task needs, or gets it without the end of a service or a declared slot.
pub(crate) fn has_room_in_sight(state: &State, candidate @ Candidate { module, host, .. }: Candidate) -> bool {
    let is_new = lacks_room(state, candidate);
    if is_new && candidate.slot.is_none() && state.has_all_slots(module) {
        return false;
    }
    let comes_free = |id: SlotId| match state.slot(id).module {
        // Its own slots take turns at the CPUs, and make way only for another size.
        own if own == module => {
            state.slot(id).phase == Phase::Stopping || state.is_mixed(own) || !is_new && state.lends_cpu(id)
        }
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
    quota_gate_for(state, id, &state.module(id).live.demand.resources, slots)
}

/// The same for slots with these claims.
pub(crate) fn quota_gate_for(state: &State, id: ModuleId, claim: &Resources, slots: u64) -> Gate {
    if state.quotas().is_empty() {
        return Ok(());
    }
    let project = state.project_of(id);
    let (Some(quota), account) = (state.quotas().get(project), state.projects().get(project)) else { return Ok(()) };
    // A mixed module keeps quota for its first waiting task from its other tasks too.
    let goes_first = |other: &ModuleId| match *other == id {
        true => {
            let first = state.wanted_size(id);
            state.is_mixed(id) && (*claim != first.resources || first.is_gang() && slots == 1)
        }
        false => state.goes_before(*other, id),
    };
    let kept_for = account.and_then(|account| account.kept_for).filter(goes_first);
    let keepers = || {
        let holders = account.into_iter().flat_map(|account| &account.holders).map(|(other, held)| (*other, *held));
        let higher = holders.filter(|(other, _)| Some(*other) != kept_for && state.class(*other) < state.class(id));
        kept_for.zip(account.map(|account| account.kept_slots)).into_iter().chain(higher)
    };
    for (name, needed) in claim {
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
    let (mut lasting, size) = (Resources::new(), state.wanted_size(id));
    add_to(&mut lasting, &size.resources, size.members as i64);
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
