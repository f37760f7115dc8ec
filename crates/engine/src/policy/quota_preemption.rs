//! Within a project, a module that lacks quota takes it from work of lower priority.

use crate::feasibility::amount;
use crate::state::{Holding, State, add_to};
use scalebox_model::*;
use std::cmp::Reverse;

/// The quota that a module's project has left for it, and the slots that it may evict for more.
pub(crate) struct EvictableQuota {
    /// One for each limited resource that the module asks for.
    budgets: Vec<Budget>,
    /// The cheapest to evict first.
    candidates: Vec<SlotId>,
}

struct Budget {
    resource: String,
    per_slot: i128,
    /// What is unused once the slots that are leaving have gone. A lowered quota makes it negative.
    unused: i128,
}

impl Budget {
    fn claimed_by(&self, state: &State, slot: SlotId) -> i128 {
        state.slot(slot).claim.as_ref().map_or(0, |claim| amount(&claim.resources, &self.resource).into())
    }
}

/// None unless the module's project has a quota, and some of it is used by work that the module outranks.
pub(crate) fn evictable_quota(state: &State, id: ModuleId) -> Option<EvictableQuota> {
    let project = state.project_of(id);
    let (quota, account) = (state.quotas().get(project)?, state.projects().get(project)?);
    let lower = state.busy_modules_of_project(id).filter(|other| state.class(id) < state.class(*other));
    let mut candidates: Vec<_> = lower.flat_map(|other| &state.module(other).live.slots.running).copied().collect();
    candidates.retain(|slot| state.slot(*slot).live.holding == Holding::All);
    if candidates.is_empty() {
        return None;
    }
    let mut taken = promised_to_others(state, id);
    add_to(&mut taken, &account.used, 1);
    for leaving in candidates.extract_if(.., |slot| state.is_leaving(*slot)) {
        state.slot(leaving).claim.iter().for_each(|claim| add_to(&mut taken, &claim.resources, -1));
    }
    candidates.retain(|id| state.host_status(state.slot(*id).host) == HostStatus::Up && !state.must_not_evict(*id));
    // Of equals, the youngest attempt has least work to lose, and an idle slot has none.
    candidates.sort_by_cached_key(|id| {
        let slot = state.slot(*id);
        (Reverse(state.class(slot.module)), slot.live.queue.front().copied().map(Reverse))
    });
    let budgets = state.module(id).live.demand.resources.iter().filter_map(|(resource, needed)| {
        let unused = i128::from(quota.get(resource)?.0) - i128::from(amount(&taken, resource));
        Some(Budget { resource: resource.clone(), per_slot: needed.0.into(), unused })
    });
    Some(EvictableQuota { budgets: budgets.collect(), candidates })
}

/// The quota that the project's other waiters have made room for or are kept, unless the module outranks them.
fn promised_to_others(state: &State, id: ModuleId) -> Resources {
    let project = state.project_of(id);
    let kept_for = state.projects()[project].kept_for.filter(|other| state.waiters().holds(*other) == 0);
    let mut promised = Resources::new();
    for other in state.all_holders().chain(kept_for) {
        if other != id && state.project_of(other) == project && state.class(other) <= state.class(id) {
            add_to(&mut promised, &state.module(other).live.demand.resources, 1);
        }
    }
    promised
}

impl EvictableQuota {
    /// How many more slots the quota would cover with every candidate gone.
    pub fn most_slots(&self, state: &State) -> u64 {
        let slots = self.budgets.iter().map(|budget| {
            let freed: i128 = self.candidates.iter().map(|slot| budget.claimed_by(state, *slot)).sum();
            ((budget.unused + freed).max(0) / budget.per_slot) as u64
        });
        slots.min().unwrap_or(0)
    }

    /// The cheapest slots without which the quota covers `slots` more, each of them needed. Empty if no set does.
    pub fn victims(&self, state: &State, slots: u64) -> Vec<SlotId> {
        let mut lacking: Vec<_> = self.budgets.iter().map(|it| it.per_slot * i128::from(slots) - it.unused).collect();
        let count = |lacking: &mut [i128], slot: SlotId, sign: i128| {
            lacking.iter_mut().zip(&self.budgets).for_each(|(left, it)| *left -= sign * it.claimed_by(state, slot));
            lacking.iter().all(|left| *left <= 0)
        };
        if lacking.iter().all(|left| *left <= 0) {
            return Vec::new();
        }
        let Some(last) = self.candidates.iter().position(|slot| count(&mut lacking, *slot, 1)) else {
            return Vec::new();
        };
        let mut victims = Vec::new();
        for &slot in self.candidates[..=last].iter().rev() {
            if !count(&mut lacking, slot, -1) {
                count(&mut lacking, slot, 1);
                victims.push(slot);
            }
        }
        victims
    }
}
