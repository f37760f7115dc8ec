//! Placing a gang, holding room for one, and letting its members go once all are ready.

use crate::feasibility;
use crate::ops::dispatch::Turn;
use crate::ops::fleet::idle_apps;
use crate::ops::tasks::outputs;
use crate::ops::{placement, sizes};
use crate::policy::growth::Wants;
use crate::policy::turns::TIME_SLICE;
use crate::policy::{failure_limit, gangs, idle_slots, quota_preemption};
use crate::state::{GangLease, Lane, Size, State, Stored, TaskState};
use scalebox_model::*;
use scalebox_protocol::{Assignment, GangMember, ToAgent};
use std::collections::BTreeMap;

/// Gives the lane's first task all of its slots, and says whether there was room.
pub(crate) fn start(state: &mut State, id: ModuleId, lane: &Lane, size: &Size) -> Stored<bool> {
    let Some(members) = gangs::members_to_start(state, id, lane, size)? else { return Ok(false) };
    let mut slots = Vec::new();
    for member in members {
        let slot = match member.slot.filter(|slot| state.slot(*slot).claim.is_some()) {
            Some(warm) => warm,
            None => sizes::start_slot(state, member, size)?.expect("a member has room where it was planned"),
        };
        state.set_slot_request(slot, &size.request);
        slots.push(slot);
    }
    let task = state.store().ready_tasks(id, lane, 1)?.pop().expect("a lane that is counted has a task");
    let paths = outputs::ModulePaths::of(state, id);
    let first = outputs::lease_with(state, paths.as_ref(), slots[0], task)?;
    // It waits for a path that another attempt has, and the slots are free for the next task.
    let Some(mut first) = first else { return Ok(true) };
    let others = slots[1..].iter().map(|slot| (state.next_id(|ids| &mut ids.attempt), *slot)).collect();
    let gang = GangLease { size: slots.len() as u32, others, failure: None };
    state.hold_gang(first.attempt, &gang);
    let mut task = state.task(first.task)?;
    task.extra.lease.as_mut().expect("it was just leased").gang = Some(Box::new(gang));
    state.save_task(task)?;
    for (&slot, member) in slots.iter().zip(places(state, id, &slots)) {
        let attempt = AttemptId(first.attempt.0 + u64::from(member.rank));
        // Only member 0 gets these.
        let (vtask_dir, claim) = (first.vtask_dir.take(), first.claim.take());
        let (gang, failure_allowance) = (Some(Box::new(member)), failure_limit::allowance(state, slot));
        let assignment = Assignment { attempt, vtask_dir, claim, gang, failure_allowance, ..first.clone() };
        state.note_served(slot, TIME_SLICE);
        let runner = state.slot(slot).runner.expect("a member has a runner");
        state.tell(state.slot(slot).host, ToAgent::Run(runner, vec![assignment]));
    }
    Ok(true)
}

/// What each member is told of the gang. The members of one host are next to each other in `slots`.
fn places(state: &State, id: ModuleId, slots: &[SlotId]) -> Vec<GangMember> {
    let (start, host_of) = (state.module(id).live.spec.needs.gang_start, |slot: &SlotId| state.slot(*slot).host);
    let of_all = GangMember {
        size: slots.len() as u32,
        start,
        master: state.host(host_of(&slots[0])).address.clone().unwrap_or_default(),
        is_on_loopback: slots.iter().all(|slot| gangs::is_on_loopback(state, host_of(slot))),
        ..GangMember::default()
    };
    let mut members = Vec::new();
    for local in slots.chunk_by(|a, b| host_of(a) == host_of(b)) {
        let devices: Vec<_> = local.iter().flat_map(|slot| state.grant(*slot).devices).collect();
        for local_rank in 0..local.len() as u32 {
            let (rank, local_size, devices) = (members.len() as u32, local.len() as u32, devices.clone());
            members.push(GangMember { rank, local_rank, local_size, devices, ..of_all.clone() });
        }
    }
    if start == GangStart::First {
        members[0].names = names(state, slots);
    }
    members
}

/// A launcher starts one daemon for each name, so every member needs one of its own. That is its host's address where
/// this will do, and else a name that only the server resolves, which ends in the member's rank.
fn names(state: &State, slots: &[SlotId]) -> Vec<String> {
    let hosts = || slots.iter().map(|slot| state.slot(*slot).host);
    let mut users = BTreeMap::<_, usize>::new();
    hosts().for_each(|host| *users.entry(&state.host(host).address).or_default() += 1);
    let name = |(rank, host): (usize, HostId)| match &state.host(host).address {
        own @ Some(address) if users[own] == 1 && !gangs::is_on_loopback(state, host) => address.clone(),
        _ => format!("{}{rank}", super::commands::MEMBER_PREFIX),
    };
    hosts().enumerate().map(name).collect()
}

/// From here on the task counts as running, since any member may have started.
pub(crate) fn on_member_ready(state: &mut State, host: HostId, attempt: AttemptId, port: Option<u16>) -> Stored<()> {
    let Some(leader) = state.leader_of(attempt).filter(|_| state.holds_attempt(host, attempt)) else { return Ok(()) };
    let gang = state.gang_mut(leader);
    gang.ready.insert(attempt);
    gang.port = port.unwrap_or(gang.port);
    let (is_whole, port) = (gang.ready.len() == gang.size as usize, gang.port);
    let is_wanted = state.task_of(leader).is_some_and(|task| task.state == TaskState::Queued)
        && super::end::stop_cause(state, leader).is_none();
    if is_whole && is_wanted {
        state.on_started(leader)?;
        for member in state.gang(leader).ready.clone() {
            state.note_member_started(member);
            let slot = state.slot(state.attempts()[&member].slot);
            state.tell(slot.host, ToAgent::StartMember(slot.runner.expect("a member has a runner"), member, port));
        }
    }
    Ok(())
}

/// Holds room for all of the members, by eviction or until the work in their way has ended, or else for none.
pub(crate) fn make_room(
    state: &mut State,
    id: ModuleId,
    lane: &Lane,
    size: &Size,
    lifted: &[HostId],
    turn: &mut Turn,
) -> Stored<()> {
    state.start_waiting(id);
    let lacks_quota = feasibility::quota_gate(state, id, size.members).is_err();
    let in_the_way = match lacks_quota {
        true => state.lasting_slots_of_project(id),
        false => {
            state.hosts().keys().flat_map(|host| state.host(*host).live.idle_slots.iter().map(|it| it.1)).collect()
        }
    };
    idle_slots::lingering_among(state, &in_the_way).into_iter().for_each(|it| idle_apps::put_to_sleep(state, it));
    let within_quota = quota_preemption::evictable_quota(state, id).map_or(0, |quota| quota.most_slots(state));
    if (!lacks_quota || within_quota >= size.members)
        && state.cell().outranks_any(size.shape())
        && let Some(plan) = gangs::plan_by_eviction(state, id, lane, size, lifted, &mut turn.spared, &turn.declined)?
    {
        for &share in &plan {
            let wants = Wants { slots: state.waiters().holds(id) + share.1, on_hosts: vec![share] };
            placement::preempt(state, id, &wants, lifted, within_quota, turn)?;
        }
        let has_all = state.waiters().holds(id) >= size.members;
        // For a warm slot only its CPU was held, which would leave that slot free for the module's other tasks.
        state.drop_holds(id);
        if has_all {
            plan.into_iter().for_each(|share| hold_share(state, id, size, share));
        }
    }
    let held = if lifted.is_empty() { &BTreeMap::new() } else { &turn.held_before.slots };
    if !lacks_quota
        && state.waiters().holds(id) == 0
        && let Some(plan) = gangs::plan_by_waiting(state, id, lane, size, held)?
    {
        for (host, members) in plan {
            Vec::from_iter(state.holders_of(host)).into_iter().for_each(|other| state.release_holds(other, host));
            hold_share(state, id, size, (host, members));
        }
    }
    // Its plan and another waiter's could otherwise move each other back and forth.
    if state.waiters().holds(id) > 0 {
        let left = lifted.iter().filter(|host| state.waiters().holds_on(id, **host) == 0);
        turn.declined.extend(left.map(|host| (id, *host)));
    }
    placement::keep_quota(state, id, lacks_quota);
    Ok(())
}

fn hold_share(state: &mut State, id: ModuleId, size: &Size, (host, members): (HostId, u64)) {
    (0..members).for_each(|_| state.hold_room(id, host, size.shape()));
}
