//! Keeping one large task running on each host, where a module's quick tasks differ in size.
//!
//! A task is large if it needs more than half of a host's CPUs, so no two run together. If the small tasks ran first,
//! the large ones would be left to the end, with nothing to fill the room beside them.

use super::sizes;
use super::turns::TIME_SLICE;
use crate::feasibility::amount;
use crate::state::{Lane, Micros, Size, State, Stored, claim_of};
use scalebox_model::*;

/// A task that has run this many times as long as usual is not waited for.
const PATIENCE_FACTOR: u64 = 3;
/// How many sizes are looked at to count the large tasks that wait.
const SIZES_COUNTED: usize = 64;

/// Until when the host starts no task of this size, so that it clears for a large one. None if it may start one now.
pub(crate) fn clears_until(state: &State, id: ModuleId, host: HostId, size: &Size) -> Stored<Option<Micros>> {
    // Slots of shorter tasks go on from one to the next, so the host would not clear.
    let mean = state.module(id).live.mean_run.filter(|mean| *mean >= TIME_SLICE);
    let Some(mean) = mean.filter(|_| sizes::is_quick(state, id) && !state.module(id).ordered) else { return Ok(None) };
    let live = &state.host(host).live;
    let cpus = amount(&live.capacity, CPU);
    let is_large = |resources: &Resources| 2 * amount(resources, CPU) > cpus;
    if is_large(&size.resources) || !has_one_for_each_host(state, id, cpus) {
        return Ok(None);
    }
    let own = || live.busy_slots.iter().copied().filter(|slot| state.slot(*slot).module == id);
    if own().any(|slot| state.slot(slot).claim.as_ref().is_some_and(|claim| is_large(&claim.resources))) {
        return Ok(None);
    }
    let began = own().map(|slot| &state.slot(slot).live).map(|slot| slot.run_began.max(slot.started)).min();
    let until = began.map(|began| began + PATIENCE_FACTOR * mean).filter(|until| *until > state.now());
    let gone = Vec::from_iter(own().map(claim_of));
    let is_allowed = |size: &Size| !size.is_gang() && is_large(&size.resources);
    let would_start = until.is_some() && sizes::largest_without(state, id, host, &gone, &is_allowed)?.is_some();
    Ok(if would_start { until } else { None })
}

/// Otherwise every host would clear for the few that there are.
fn has_one_for_each_host(state: &State, id: ModuleId, cpus: u64) -> bool {
    let sizes =
        state.sizes(id).expect("the module is mixed").within([Amount(u64::MAX), Amount(cpus), Amount(u64::MAX)]);
    let large = sizes.take(SIZES_COUNTED).take_while(|size| 2 * amount(&size.resources, CPU) > cpus);
    let tasks = large.map(|size| state.count_in(id, &Lane { request: size.request.clone(), ..Lane::default() }));
    tasks.sum::<u64>() >= state.hosts().len() as u64
}
