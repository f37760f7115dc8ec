//! The rule on measured memory. Claims know nothing of what work outside scalebox, or with no claim, really uses.

use super::Gate;
use crate::state::{Candidate, Lane, State, TaskState, memory_in};
use scalebox_model::*;

/// A task whose memory is learned starts only if it, and the others of its kind, have room to grow as far as they are
/// expected to. Slots that it outranks do not count, since they give way to it.
pub(super) fn memory_gate(state: &State, Candidate { module, host, slot }: Candidate, lane: &Lane) -> Gate {
    let (own, host) = (state.module(module), &state.host(host).live);
    let is_known_to_be_small = own.memory.expected.0 == 0 && own.count(TaskState::Succeeded) > 0;
    let Some(reading) = host.memory.as_ref().filter(|_| !is_known_to_be_small) else { return Ok(()) };
    if !state.learns_memory(module, &lane.request) {
        return Ok(());
    }
    let HostMemory { total, mut room, has_other_tasks } = reading.memory;
    let outranked = reading.declared.iter().filter(|(class, _)| state.class(module) < **class);
    room.0 += outranked.map(|(_, claims)| claims).sum::<u64>();
    let (mut expected, mut claimed) = (0, 0);
    for &other in host.busy_slots.iter().filter(|other| Some(**other) != slot) {
        let (its_module, claim) = (state.slot(other).module, state.claimed_memory(other).0);
        if claim > 0 && state.class(its_module) <= state.class(module) {
            claimed += claim;
            expected += if state.is_learning(other) { state.module(its_module).memory.expected.0 } else { 0 };
        }
    }
    let reserve = (total.0 as f64 * MEMORY_RESERVE) as u64;
    let needed = if own.memory.expected.0 > 0 { own.memory.expected.0 } else { reserve };
    let would_wait_in_vain = expected == 0 && !has_other_tasks;
    // Where the claims alone keep it out, it must get as far as holding room, or smaller tasks would starve it.
    let claim = || state.learned_claim(module, &lane.request).unwrap_or_default().0;
    let lacks_claim = || slot.is_none() && claimed + claim() > memory_in(&host.capacity).0;
    if expected + needed + reserve <= room.0 || would_wait_in_vain || lacks_claim() {
        return Ok(());
    }
    Err(Wait::MemoryShort { free: Amount(room.0.saturating_sub(expected)), total })
}
