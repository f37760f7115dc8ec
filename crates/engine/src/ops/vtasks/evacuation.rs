//! Which vtasks leave a host that is quarantined, stays shut or is drained with `--move`.

use super::{moves, scans};
use crate::feasibility::{self, SHUT_PATIENCE};
use crate::state::{Candidate, FailureDomain, State, Stored, Target, Task, TaskState, Timer, Vtask, VtaskScan};
use scalebox_model::*;
use std::collections::BTreeSet;

/// How many of the tasks that wait for a shut slot are looked at in one go.
const STRANDED_PER_LOOK: usize = 256;
/// The C library's words for `ENOSPC` and `EDQUOT`, and how much of the end of standard error may hold them.
const FULL_DISK: [&str; 2] = ["no space left on device", "disk quota exceeded"];
const LAST_WORDS_BYTES: usize = 4 << 10;

/// Whether the vtask would be moved if the host turned out to be sick.
fn may_leave(state: &State, vtask: &Vtask, host: HostId) -> bool {
    let is_group = state.module(vtask.head_module).live.spec.routing.mode == DistMode::SlotBound;
    vtask.evacuations < limits::EVACUATIONS_PER_VTASK
        && vtask.status != VtaskStatus::Cancelled
        && moves::obstacle(state, vtask).is_none()
        && feasibility::has_way_out(state, vtask.head_module, host, vtask.slot.filter(|_| is_group))
}

/// The vtask of a task that is bound to the host, and can get away from it only if the whole vtask moves.
pub(crate) fn way_out_for(state: &State, task: &Task, host: HostId) -> Stored<Option<Vtask>> {
    let Some(id) = task.vtask.filter(|_| task.target().is_bound() && state.role(task.module).is_some()) else {
        return Ok(None);
    };
    Ok(state.peek_vtask(id)?.filter(|vtask| may_leave(state, vtask, host)))
}

/// Notes a member's failure whose last words are of a full disk. That alone is evidence against its host, where a disk
/// that has room now and then would never fail three tasks in a row.
pub(crate) fn note_full_disk(state: &mut State, task: &Task, measured: &Measured) -> Stored<()> {
    let Some(id) = task.vtask.filter(|_| state.role(task.module).is_some()) else { return Ok(()) };
    let message = measured.details.as_ref().and_then(|details| details.message.as_deref()).unwrap_or_default();
    let last_words = &measured.stderr.0[measured.stderr.0.len().saturating_sub(LAST_WORDS_BYTES)..];
    let words = format!("{}{message}", String::from_utf8_lossy(last_words)).to_lowercase();
    state.vtask_mut(id)?.found_disk_full = FULL_DISK.iter().any(|error| words.contains(error));
    Ok(())
}

/// Sends the vtask of a task that has just found the disk full to another host. Gives the task back if it must bear
/// the failure itself.
pub(crate) fn leave_full_disk(state: &mut State, task: Task, host: HostId) -> Stored<Option<Task>> {
    let Some(id) = task.vtask else { return Ok(Some(task)) };
    let vtask = state.vtask_mut(id)?;
    let (is_full, vtask) = (std::mem::take(&mut vtask.found_disk_full), vtask.clone());
    let has_failed_elsewhere = vtask.failed_on.is_some_and(|earlier| earlier != host);
    if !is_full || has_failed_elsewhere || vtask.unsuccessful > 0 || !may_leave(state, &vtask, host) {
        return Ok(Some(task));
    }
    let why =
        format!("task {} found a disk full on host {}{}", task.id, state.host(host).name, state.machine_note(host));
    state.move_task(task, TaskState::AwaitsPermit, |_| {})?;
    begin(state, id, host, true, &why).map(|_| None)
}

/// Moves the vtask off a sick host if it is tied to it, and has not failed for a reason of its own.
pub(crate) fn evacuate(state: &mut State, id: VtaskId, host: HostId, why: &str) -> Stored<bool> {
    let vtask = state.vtask_mut(id)?.clone();
    if vtask.moving.is_some() || !may_leave(state, &vtask, host) {
        return Ok(vtask.moving.is_some());
    }
    let members = members(state, id)?;
    let failed_here = |task: &Task| task.extra.failed_at.is_some_and(|(failed_on, _)| failed_on == host);
    let is_excused = |task: &Task| task.state == TaskState::Failed && task.extra.provisional && failed_here(task);
    let has_own_fault = members.iter().any(|task| task.state.is_unsuccessful() && !is_excused(task));
    if has_own_fault || !is_tied_to(state, &vtask, &members, host) {
        return Ok(false);
    }
    begin(state, id, host, members.iter().any(failed_here), why)
}

fn begin(state: &mut State, id: VtaskId, host: HostId, has_failed_there: bool, why: &str) -> Stored<bool> {
    let vtask = state.vtask_mut(id)?;
    vtask.evacuations += 1;
    if has_failed_there {
        vtask.failed_on = Some(host);
    }
    moves::move_vtask(state, id, Some(host), why)
}

fn members(state: &State, id: VtaskId) -> Stored<Vec<Task>> {
    state.store().vtask_members(id)?.into_iter().map(|member| state.task(member)).collect()
}

/// A vtask whose members are free to run anywhere loses nothing with the host, and goes on.
fn is_tied_to(state: &State, vtask: &Vtask, members: &[Task], host: HostId) -> bool {
    let name = &state.host(host).name;
    let has_its_permit = state.module(vtask.head_module).live.spec.routing.mode == DistMode::HostBound
        && vtask.status == VtaskStatus::Running
        && vtask.host.as_ref() == Some(name);
    let is_bound_here = |task: &Task| match task.target() {
        // A group's slot takes tasks that are bound to any host of the group.
        Target::Host(bound) => bound == name || task.host.as_ref() == Some(name),
        Target::Slot(index) => {
            let slot = state.module(task.module).live.slots.by_index.get(index);
            slot.is_some_and(|slot| state.slot(*slot).host == host)
        }
        _ => false,
    };
    has_its_permit
        || vtask.data_hosts.contains(name)
        || members.iter().any(|task| task.state.status().is_some() && is_bound_here(task))
}

/// After a quarantine: the vtasks that have failed on the host since its last success, and then the app's others there.
pub(crate) fn evacuate_host(state: &mut State, app: AppId, host: HostId, why: &str) -> Stored<()> {
    let mut vtasks = BTreeSet::new();
    let stages = state.app(app).modules.iter().filter_map(|stage| state.health(*stage, FailureDomain::Host(host)));
    for task in stages.flat_map(|health| &health.streak) {
        vtasks.extend(state.task(*task)?.vtask);
    }
    scans::plan_scan(state, app, host, |scan| _ = scan.sick_hosts.insert(host, why.into()));
    vtasks.into_iter().try_for_each(|id| evacuate(state, id, host, why).map(drop))
}

/// `host drain --move`.
pub(crate) fn move_all(state: &mut State, host: HostId) -> Stored<()> {
    for app in state.apps().ids() {
        scans::plan_scan(state, app, host, |scan| _ = scan.drained_hosts.insert(host));
    }
    // A vtask does not list the host until its head's start is heard of.
    let tasks = state.attempts_on(host).into_iter().filter_map(|attempt| state.task_of(attempt));
    let heads = tasks.filter(|task| state.role(task.module) == Some(VtaskRole::Head));
    for id in Vec::from_iter(heads.filter_map(|head| head.vtask)) {
        let vtask = state.vtask_mut(id)?.clone();
        if !vtask.hosts.contains_key(&host) {
            leave_drained_host(state, &vtask, host)?;
        }
    }
    Ok(())
}

/// Says whether the scan concerns the vtask.
pub(super) fn visit(state: &mut State, scan: &VtaskScan, vtask: &Vtask) -> Stored<bool> {
    let mut is_concerned = false;
    for &host in vtask.hosts.keys().filter(|_| matches!(vtask.status, VtaskStatus::Running | VtaskStatus::Waiting)) {
        match scan.sick_hosts.get(&host) {
            _ if !state.hosts().contains_key(&host) => continue,
            _ if scan.drained_hosts.contains(&host) => leave_drained_host(state, vtask, host)?,
            Some(why) => _ = evacuate(state, vtask.id, host, why)?,
            None => continue,
        }
        is_concerned = true;
    }
    Ok(is_concerned)
}

/// One that only runs a task there goes too, since that may be about to leave files.
fn leave_drained_host(state: &mut State, vtask: &Vtask, host: HostId) -> Stored<()> {
    let (id, name, members) = (vtask.id, state.host(host).name.clone(), members(state, vtask.id)?);
    let runs_here = members.iter().any(|task| task.state.is_leased() && task.host.as_ref() == Some(&name));
    if !runs_here && !is_tied_to(state, vtask, &members, host) {
        return Ok(());
    }
    let why = format!("host {name} was drained with --move{}", state.machine_note(host));
    match moves::obstacle(state, vtask) {
        None => moves::move_vtask(state, id, Some(host), &why).map(drop),
        Some(cause) => state.log(Some(vtask.app), "vtask", "warn", format!("vtask {id} stays on {name}: {cause}")),
    }
}

/// The vtasks that wait for this slot in vain, and have somewhere else to go.
pub(crate) fn stranded_at(state: &State, slot: SlotId) -> Stored<BTreeSet<VtaskId>> {
    let candidate @ Candidate { module, host, .. } = state.candidate(slot);
    let mut stranded = BTreeSet::new();
    if feasibility::shut_slot(state, host, module, 0).is_none() {
        return Ok(stranded);
    }
    for lane in state.lanes_bound_to(candidate) {
        for task in state.store().ready_tasks(module, lane, STRANDED_PER_LOOK)? {
            // A head that names its host has lost nothing there yet, and stays where it was sent.
            if state.role(module) == Some(VtaskRole::Head) && task.extra.target.is_bound() {
                continue;
            }
            stranded.extend(way_out_for(state, &task, host)?.filter(|it| it.unsuccessful == 0).map(|it| it.id));
        }
    }
    Ok(stranded)
}

/// While other tasks of the app run on the host, they may yet free the space that a gate asks for.
pub(crate) fn on_slot_shut(state: &mut State, id: SlotId) -> Stored<()> {
    let Some(slot) = state.slots().get(&id) else { return Ok(()) };
    let (stage, host, app) = (slot.module, slot.host, state.app_of_slot(id));
    let disk_gate = slot.live.shut_since.and(slot.live.gate.clone());
    let Some(wait) = slot.error.clone().map(|reason| Wait::SlotError { reason }).or(disk_gate) else {
        return Ok(());
    };
    let is_at_work = |other: &SlotId| state.app_of_slot(*other) == app && state.slot(*other).live.has_attempts();
    let may_open = slot.error.is_none() && state.host(host).live.slots.iter().any(is_at_work);
    if !may_open && feasibility::shut_slot(state, host, stage, SHUT_PATIENCE).is_some() {
        let (name, stage) = (&state.host(host).name, &state.module(stage).live.spec.name);
        let why = format!("host {name} stays shut for module {stage}{}: {wait}", state.machine_note(host));
        let mut vtasks = stranded_at(state, id)?;
        // Their failures may be what has put the slot in ERROR.
        for task in state.health(state.slot(id).module, FailureDomain::Host(host)).iter().flat_map(|it| &it.streak) {
            vtasks.extend(state.task(*task)?.vtask);
        }
        vtasks.into_iter().try_for_each(|vtask| evacuate(state, vtask, host, &why).map(drop))?;
    }
    // The gate may have opened and closed again since the timer was set.
    let due = state.slot(id).live.shut_since.map(|since| since + SHUT_PATIENCE).filter(|due| *due > state.now());
    if let Some(due) = due.or((state.app(app).live.open_tasks > 0).then(|| state.now() + SHUT_PATIENCE)) {
        state.set_timer(Timer::SlotShut(id), due);
    }
    state.note_slot_stays_shut(id);
    Ok(())
}

/// For a slot that has gone to ERROR, or whose disk gate has closed. One that cannot open by itself gets no patience.
pub(crate) fn watch_slot(state: &mut State, id: SlotId) {
    let slot = state.slot(id);
    let due = match slot.error {
        Some(_) => Some(state.now() + if state.recovers_by_itself(id) { SHUT_PATIENCE } else { 0 }),
        None => slot.live.shut_since.map(|since| since + SHUT_PATIENCE),
    };
    if let Some(due) = due.filter(|_| state.role(slot.module).is_some()) {
        state.set_timer_no_later_than(Timer::SlotShut(id), due);
    }
}

/// The same for each slot on the host, when vtasks may come that were not there at the last look.
pub(crate) fn watch_host(state: &mut State, head: ModuleId, host: HostId) {
    let slots = feasibility::stages(state, head).flat_map(|stage| state.slots_on_host(stage, host).first());
    for slot in Vec::from_iter(slots.copied().filter(|slot| !state.timers().is_set(Timer::SlotShut(*slot)))) {
        watch_slot(state, slot);
    }
}
