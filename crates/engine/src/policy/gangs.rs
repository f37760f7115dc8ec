//! Where a gang's members go. A gang takes or holds the room of all of its members or of none, and holds it only on hosts
//! where no one else does, so no two gangs can wait for each other.

use super::growth::Wants;
use super::{preemption, sizes, turns};
use crate::feasibility;
use crate::state::{Candidate, Holding, Lane, Size, State, Stored, claim_of};
use scalebox_model::*;
use scalebox_placement::{ClaimId, Vacancy};
use std::collections::{BTreeMap, BTreeSet};

/// How many members each host takes.
pub(crate) type Plan = Vec<(HostId, u64)>;

/// None unless all members have room.
pub(super) fn plan(state: &State, size: &Size, vacancies: Vec<Vacancy>) -> Option<Plan> {
    let plan = state.cell().share_out(size.shape(), size.members, vacancies);
    (plan.iter().map(|(_, members)| members).sum::<u64>() == size.members).then_some(plan)
}

pub(super) fn most_slots_on(state: &State, id: ModuleId, host: HostId) -> u64 {
    match state.is_elastic(id) {
        true => limits::SLOTS_PER_RULE.into(),
        false => state.slots_on_host(id, host).iter().filter(|slot| !state.slot(**slot).retired).count() as u64,
    }
}

/// How many members the present hosts could hold if they were empty.
pub(crate) fn most_members(state: &State, id: ModuleId, size: &Size) -> u64 {
    let on_host = |host| state.cell().most_copies(size.shape(), [host]).min(most_slots_on(state, id, host));
    let in_all = state.cell().most_copies(size.shape(), sizes::present_hosts(state, id));
    in_all.min(sizes::present_hosts(state, id).map(on_host).sum())
}

/// The slots of one host that could be members now, given room.
struct Recruits {
    host: HostId,
    /// Idle ones of the gang's size.
    warm: Vec<SlotId>,
    /// Those that could be started. One that is no declared slot stands for any number.
    cold: Vec<Candidate>,
}

impl Recruits {
    fn on(state: &State, id: ModuleId, host: HostId, lane: &Lane) -> Stored<Self> {
        let twins = sizes::idle_slots(state, id, host).filter(|slot| state.is_sized_for(*slot, &lane.request));
        let mut recruits = Self { host, warm: Vec::new(), cold: Vec::new() };
        for slot in twins {
            recruits.warm.extend(sizes::admits(state, state.candidate(slot), lane)?.then_some(slot));
        }
        for candidate in sizes::unstarted(state, id, host) {
            recruits.cold.extend(sizes::admits(state, candidate, lane)?.then_some(candidate));
        }
        Ok(recruits)
    }

    fn on_all_hosts(state: &State, id: ModuleId, lane: &Lane, size: &Size) -> Stored<Vec<Self>> {
        let hosts = state.hosts().keys().filter(|host| state.cell().could_ever_fit_on(size.shape(), **host));
        let mut all = hosts.map(|host| Self::on(state, id, *host, lane)).collect::<Stored<Vec<_>>>()?;
        all.retain(|recruits| recruits.count() > 0);
        all.sort_by_key(|recruits| std::cmp::Reverse(recruits.warm.len()));
        Ok(all)
    }

    fn count(&self) -> u64 {
        match self.cold.last() {
            Some(Candidate { slot: None, .. }) => limits::SLOTS_PER_RULE.into(),
            _ => (self.warm.len() + self.cold.len()) as u64,
        }
    }

    /// How many members the host could take once these other claims have ended.
    fn room(&self, state: &State, size: &Size, gone: impl IntoIterator<Item = ClaimId>) -> u64 {
        let gone: BTreeSet<_> = self.warm.iter().copied().map(claim_of).chain(gone).collect();
        let copies = |shape| state.cell().copies_without(shape, self.host, gone.iter().copied());
        // Warm ones need only their CPUs, even where learned claims have outgrown the host.
        let warm = if self.warm.is_empty() { 0 } else { copies(size.cpu_shape()).min(self.warm.len() as u64) };
        copies(size.shape()).min(self.count()).max(warm)
    }

    fn vacancy(&self, state: &State, size: &Size) -> Vacancy {
        Vacancy { host: self.host, members: self.room(state, size, []), cost: 0 }
    }
}

/// For how many of the members there is room now.
pub(crate) fn room_now(state: &State, id: ModuleId, lane: &Lane, size: &Size) -> Stored<u64> {
    let vacancies = Recruits::on_all_hosts(state, id, lane, size)?.iter().map(|it| it.vacancy(state, size)).collect();
    Ok(state.cell().share_out(size.shape(), size.members, vacancies).iter().map(|(_, members)| members).sum())
}

/// The slots, idle or yet to start, of a gang that can start now, in order of rank.
pub(crate) fn members_to_start(
    state: &State,
    id: ModuleId,
    lane: &Lane,
    size: &Size,
) -> Stored<Option<Vec<Candidate>>> {
    if state.has_stragglers(id) {
        return Ok(None);
    }
    let mut all = Recruits::on_all_hosts(state, id, lane, size)?;
    for recruits in &mut all {
        recruits.warm.retain(|slot| feasibility::hold_gate(state, state.candidate(*slot)).is_ok());
    }
    let Some(mut plan) = plan(state, size, all.iter().map(|it| it.vacancy(state, size)).collect()) else {
        return Ok(None);
    };
    // The others connect to member 0, so it needs an address that they can reach.
    plan.sort_by_key(|(host, _)| is_on_loopback(state, *host));
    all.sort_by_key(|recruits| recruits.host);
    let mut members = Vec::new();
    for (host, count) in plan {
        let Recruits { warm, cold, .. } = &all[all.partition_point(|recruits| recruits.host < host)];
        let further = cold.last().into_iter().cycle();
        let slots = warm.iter().map(|slot| state.candidate(*slot)).chain(cold.iter().chain(further).copied());
        members.extend(slots.take(count as usize));
    }
    let is_charged = |it: &&Candidate| it.slot.is_some_and(|slot| state.slot(slot).live.holding == Holding::All);
    let uncharged = size.members - members.iter().filter(is_charged).count() as u64;
    Ok(feasibility::quota_gate_for(state, id, &size.resources, uncharged).is_ok().then_some(members))
}

pub(crate) fn is_on_loopback(state: &State, host: HostId) -> bool {
    let address = state.host(host).address.as_deref().unwrap_or_default();
    address == "localhost" || address.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

/// Where all members would have room once idle slots, and as little lower work as may be, were evicted. Other modules'
/// idle slots that are left only because they are about to take a task are added to `left`.
pub(crate) fn plan_by_eviction(
    state: &State,
    id: ModuleId,
    lane: &Lane,
    size: &Size,
    lifted: &[HostId],
    left: &mut Vec<SlotId>,
    declined: &BTreeSet<(ModuleId, HostId)>,
) -> Stored<Option<Plan>> {
    let mut vacancies = Vec::new();
    for recruits in Recruits::on_all_hosts(state, id, lane, size)? {
        let host = recruits.host;
        if declined.contains(&(id, host)) || is_held_for_earlier_gang(state, id, host) {
            continue;
        }
        let spared = preemption::spared_from(state, id, &Wants { slots: 1, on_hosts: vec![(host, 1)] }, lifted)?;
        left.extend(preemption::about_to_work(state, id, &spared));
        let (mut leaving, mut idle, mut lower) = (Vec::new(), Vec::new(), state.holds_below(host, state.class(id)));
        for other in state.claimants(host) {
            let slot = state.slot(other);
            if state.is_leaving(other) {
                leaving.push(claim_of(other));
            } else if slot.live.holding == Holding::Warm && !spared.contains(&other) {
                idle.push(claim_of(other));
            } else if state.class(id) < state.class(slot.module) && !spared.contains(&other) {
                lower.push(claim_of(other));
            }
        }
        // Slots that are leaving cost least, so that a new plan evicts nothing beside the last one's victims.
        let by_harm = [leaving, idle, lower];
        let rooms = [0, 1, 2, 3].map(|kinds| recruits.room(state, size, by_harm[..kinds].concat()));
        vacancies.extend(by_cost(host, &rooms));
    }
    Ok(plan(state, size, vacancies))
}

/// `rooms` are how many members a host would take at each cost, from 0 on.
fn by_cost(host: HostId, rooms: &[u64]) -> impl Iterator<Item = Vacancy> {
    let more = |cost: usize| rooms[cost].saturating_sub(rooms[..cost].iter().copied().max().unwrap_or(0));
    (0..rooms.len()).map(move |cost| Vacancy { host, members: more(cost), cost: cost as u64 })
}

/// Among those that hold room, the higher class goes first, and then the longer wait.
fn holds_before(state: &State, holder: ModuleId, id: ModuleId) -> bool {
    let turn = |module| (state.class(module), state.waiters().get(module).map(|waiter| waiter.since), module);
    turn(holder) < turn(id)
}

/// Such a gang would end any hold that the module made there, and the two would take the host in turns for ever.
pub(crate) fn is_held_for_earlier_gang(state: &State, id: ModuleId, host: HostId) -> bool {
    state.holders_of(host).any(|holder| holds_before(state, holder, id) && state.wanted_size(holder).is_gang())
}

/// Where room should be held for all members until the work in their way has ended. Any other holder there has waited
/// for less time, and must give way. `held` is the room that the gang has held until now.
pub(crate) fn plan_by_waiting(
    state: &State,
    id: ModuleId,
    lane: &Lane,
    size: &Size,
    held: &BTreeMap<HostId, u64>,
) -> Stored<Option<Plan>> {
    let mut vacancies = Vec::new();
    for recruits in Recruits::on_all_hosts(state, id, lane, size)? {
        let host = recruits.host;
        if state.holders_of(host).any(|holder| holds_before(state, holder, id)) {
            continue;
        }
        let kept = held.get(&host).copied().unwrap_or(0);
        let mut yielding = Vec::from_iter(state.hold_claims_on(host));
        for slot in state.claimants(host).filter(|slot| state.is_passing(*slot)) {
            if kept > 0 || turns::must_yield(state, slot, id)? {
                yielding.push(claim_of(slot));
            }
        }
        let (free, later) = (recruits.room(state, size, []), recruits.room(state, size, yielding));
        // It stays where it has waited, since that is nearer to clearing.
        vacancies.extend(by_cost(host, &[free, later.min(kept), later]));
    }
    Ok(plan(state, size, vacancies))
}
