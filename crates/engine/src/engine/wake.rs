//! The one table that turns changes of the state into wake-ups.

use super::dirty::{DirtySet, Offer};
use crate::feasibility;
use crate::policy::sizes;
use crate::state::{LineKey, State, StateChange, Target, TaskState};
use scalebox_model::*;

/// A change may name what has gone since. The dirty set drops such modules when it ranks them.
pub(super) fn wake(dirty: &mut DirtySet, state: &State, change: StateChange) {
    match change {
        StateChange::App(app) => {
            dirty.apps.insert(app);
            modules_of(state, app).for_each(|module| dirty.wake_anywhere(module));
        }
        StateChange::AppActivity(app) => _ = dirty.apps.insert(app),
        StateChange::AppIdle(app) => {
            let slots = modules_of(state, app).flat_map(|module| &state.module(module).live.slots.running);
            slots.for_each(|slot| offer_lasting_claim(dirty, state, *slot));
        }
        StateChange::Module(module) => dirty.wake_anywhere(module),
        StateChange::ModuleOnHost(module, host) => dirty.wake_on_host(module, host),
        StateChange::Health(module) => {
            dirty.wake_anywhere(module);
            let stage = state.modules().get(&module).filter(|_| state.role(module).is_some());
            if let Some(head) = stage.and_then(|stage| state.module_with_role(stage.app, VtaskRole::Head)) {
                dirty.wake_anywhere(head);
            }
        }
        StateChange::ModuleOrdered(module) => _ = dirty.newly_ordered.insert(module),
        StateChange::TasksReady(module, target) | StateChange::Permits(module, target) => {
            wake_target(dirty, state, module, &target);
        }
        StateChange::HolderNeedsLess(module) => _ = dirty.module(module),
        StateChange::SlotUp(id) => {
            let Some(slot) = state.slots().get(&id) else { return };
            dirty.wake_slot(slot.module, id);
            // Tasks that were left for the slots that were starting may need further ones after all.
            let has_shared_tasks =
                state.ready_lanes(slot.module).next().is_some_and(|(lane, _)| !lane.target.is_bound());
            let module = state.module(slot.module);
            let starting = module.live.slots.starting.len() as u64;
            let was_needless =
                module.count(TaskState::Ready) > starting && state.lanes_for(state.candidate(id)).is_empty();
            if has_shared_tasks || was_needless || starting == 0 {
                wake_target(dirty, state, slot.module, &Target::Any);
            }
            if state.app(state.app_of_slot(id)).live.was_idle {
                offer_lasting_claim(dirty, state, id);
            }
        }
        StateChange::SlotStopping(id) => {
            let Some(slot) = state.slots().get(&id) else { return };
            dirty.wake_anywhere(slot.module);
            if state.claims_resources(id) {
                offer_claim(dirty, state, id);
            }
        }
        StateChange::SlotFree(id) => {
            let Some(slot) = state.slots().get(&id) else { return };
            dirty.wake_slot(slot.module, id);
            // A wait queue runs one task at a time, in any of its slots.
            if state.wait_queues().contains(&slot.module) {
                dirty.wake_anywhere(slot.module);
            }
            // A `rerun: never` slot can be evicted only between tasks.
            if state.module(slot.module).live.spec.faults.never_rerun && !state.must_not_evict(id) {
                offer_lasting_claim(dirty, state, id);
            }
        }
        StateChange::Host => dirty.has_host_change = true,
        StateChange::RoomFreed { host, by } => offer_room(dirty, state, host, by),
        StateChange::RoomTaken { by, .. } | StateChange::QuotaTaken(by) if !state.modules().contains_key(&by) => {}
        StateChange::RoomTaken { host, by } => {
            let outranked = state.holders_of(host).filter(|holder| state.class(by) < state.class(*holder));
            outranked.for_each(|holder| dirty.wake_on_host(holder, host));
            offer_to_lines(dirty, state, Some(host), None, |line| line.class < state.class(by));
        }
        StateChange::MemoryKept => {
            let learning = state.waiters().modules().filter(|id| state.module(*id).memory.expected.0 > 0);
            learning.for_each(|id| dirty.wake_anywhere(id));
        }
        StateChange::QuotaFreed(project) => offer_quota(dirty, state, &project),
        StateChange::QuotaTaken(by) => {
            let project = state.project_of(by);
            let may_evict = |line: &LineKey| line.project.as_deref() == Some(project) && line.class < state.class(by);
            offer_to_lines(dirty, state, None, None, may_evict);
            // Room is held in vain for a module that has lost the quota to use it.
            let holders = state.all_holders().filter(|holder| state.project_of(*holder) == project);
            let lacks_quota = |id: &ModuleId| feasibility::quota_gate(state, *id, state.waiters().holds(*id)).is_err();
            holders.filter(lacks_quota).for_each(|holder| dirty.wake_anywhere(holder));
        }
    }
}

/// Changes of hosts come in bursts, so this runs once for all of a pass.
pub(super) fn wake_for_hosts(dirty: &mut DirtySet, state: &State) {
    for (&id, module) in state.modules().iter() {
        let keeps_slots = state.is_service(id) || module.live.spec.slots.autoscaling.is_some();
        let has_work = state.has_ready(id) || !module.live.slots.prefetching.is_empty();
        if has_work || keeps_slots || state.waiters().get(id).is_some() {
            dirty.wake_anywhere(id);
        }
    }
}

/// A wait queue's gate is its head's, so whatever has woken the head concerns the queue too.
pub(super) fn wake_wait_queues_of(dirty: &mut DirtySet, state: &State, head: ModuleId) {
    if !state.wait_queues().is_empty() && state.role(head) == Some(VtaskRole::Head) {
        let others = modules_of(state, state.module(head).app).filter(|queue| *queue != head);
        others.filter(|queue| state.wait_queues().contains(queue)).for_each(|queue| dirty.wake_anywhere(queue));
    }
}

fn modules_of(state: &State, app: AppId) -> impl Iterator<Item = ModuleId> {
    state.apps().get(&app).into_iter().flat_map(|app| app.modules.iter().copied())
}

fn wake_target(dirty: &mut DirtySet, state: &State, id: ModuleId, target: &Target) {
    let Some(module) = state.modules().get(&id).map(|module| &module.live) else { return };
    match target {
        Target::Any if state.waiters().is_saturated(id) => {}
        Target::Any | Target::AwayFromHost(_) | Target::AwayFromSlot(_) => dirty.wake_anywhere(id),
        // An idle slot on any host may have to stop for the task.
        _ if state.is_mixed(id) && sizes::is_capped_across_hosts(state, id) => dirty.wake_anywhere(id),
        Target::Host(name) => {
            let scope = &mut dirty.module(id).scope;
            scope.hosts.extend(state.host_named(&module.spec.cluster, name));
            scope.slots.extend(&module.slots.groups);
        }
        Target::Slot(index) => dirty.module(id).scope.slots.extend(module.slots.by_index.get(index)),
    }
}

/// For a slot that keeps its claim between tasks, when a waiter may now take that from it.
fn offer_lasting_claim(dirty: &mut DirtySet, state: &State, id: SlotId) {
    if state.claims_resources(id) && !state.lends_cpu(id) {
        offer_claim(dirty, state, id);
    }
}

fn offer_claim(dirty: &mut DirtySet, state: &State, id: SlotId) {
    let slot = state.slot(id);
    offer_room(dirty, state, slot.host, Some(slot.module));
    offer_quota(dirty, state, state.project_of(slot.module));
}

fn offer_room(dirty: &mut DirtySet, state: &State, host: HostId, by: Option<ModuleId>) {
    state.holders_of(host).filter(|holder| Some(*holder) != by).for_each(|holder| dirty.wake_on_host(holder, host));
    offer_to_lines(dirty, state, Some(host), by, |_| true);
    wake_wait_queues(dirty, state);
}

fn offer_quota(dirty: &mut DirtySet, state: &State, project: &str) {
    if state.quotas().contains_key(project) {
        offer_to_lines(dirty, state, None, None, |line| line.project.as_deref() == Some(project));
        wake_wait_queues(dirty, state);
    }
}

fn offer_to_lines(
    dirty: &mut DirtySet,
    state: &State,
    host: Option<HostId>,
    skip: Option<ModuleId>,
    select: impl Fn(&LineKey) -> bool,
) {
    for line in state.waiters().lines().keys().filter(|line| select(line)) {
        dirty.offer(Offer { line: line.clone(), host, after: None, skip });
    }
}

/// A wait queue binds only where its head has room in sight, and that head has no task to wait with yet.
fn wake_wait_queues(dirty: &mut DirtySet, state: &State) {
    let queues = state.wait_queues().iter().filter(|queue| state.has_ready(**queue));
    queues.for_each(|queue| dirty.wake_anywhere(*queue));
}
