//! Charging batch jobs' time to apps. Each app pays for its own work, and a job's idle time goes to the app that the
//! job was asked for, or once that has finished to the next one that works there.

use super::jobs::edit_job;
use crate::state::{Micros, State, Stored, Task};
use scalebox_model::*;

/// Opens the job's account while its agent is there, and settles it once that has gone.
pub(super) fn review_account(state: &mut State, cluster: &String, key: &str) {
    let job = &state.pools()[cluster].jobs[key];
    match (
        state.host_of_job(cluster, job).filter(|host| state.host_status(*host) != HostStatus::Lost),
        job.charged_until,
    ) {
        (Some(host), None) => {
            let lifetime = state.host(host).live.lifetime.filter(|_| !job.has_joined);
            let began = lifetime.map_or(state.now(), |lifetime| lifetime.end.saturating_sub(lifetime.length));
            edit_job(state, cluster, key).charged_until = Some(began);
        }
        (None, Some(_)) => settle_account(state, cluster, key),
        _ => {}
    }
}

pub(super) fn settle_account(state: &mut State, cluster: &String, key: &str) {
    let job = edit_job(state, cluster, key);
    if let Some((since, payer)) = job.charged_until.take().zip(job.payer()) {
        allocate(state, payer, state.now().saturating_sub(since) as i64);
    }
}

/// A payer may have been deleted or archived.
fn allocate(state: &mut State, module: ModuleId, time: i64) {
    if state.modules().contains_key(&module) {
        state.edit_node_time(module).allocated += time;
    }
}

/// Charges the slot's module for `time` of work, and gives the node time that this was.
fn charge_work(state: &mut State, slot: SlotId, time: Micros) -> Option<Micros> {
    let time = state.node_time_of(slot, time)?;
    let (module, host) = (state.slot(slot).module, state.slot(slot).host);
    state.edit_node_time(module).worked += time;
    let (job, cluster) = (state.job_on(host)?, state.host(host).cluster.clone());
    let Some(payer) = job.payer() else {
        let key = job.key();
        edit_job(state, &cluster, &key).payer = Some(module);
        return Some(time);
    };
    let payers_app = state.modules().get(&payer).map(|payer| payer.app);
    if payers_app != Some(state.module(module).app) {
        let (key, is_open) = (job.key(), job.charged_until.is_some());
        allocate(state, payer, -(time as i64));
        allocate(state, module, time as i64);
        if is_open && payers_app.is_none_or(|app| state.app(app).live.open_tasks == 0) {
            settle_account(state, &cluster, &key);
            let now = state.now();
            let job = edit_job(state, &cluster, &key);
            (job.payer, job.charged_until) = (Some(module), Some(now));
        }
    }
    Some(time)
}

pub(crate) fn charge_attempt(
    state: &mut State,
    task: &Task,
    slot: SlotId,
    time: Micros,
    succeeded: bool,
) -> Stored<()> {
    let Some(time) = charge_work(state, slot, time) else { return Ok(()) };
    match task.vtask {
        _ if !succeeded => state.edit_node_time(task.module).redone += time,
        Some(vtask) => state.vtask_mut(vtask)?.node_time += time,
        None => {}
    }
    Ok(())
}

/// Call it when a slot goes down. A replica has been at work for all of its life.
pub(crate) fn charge_replica(state: &mut State, id: SlotId) {
    if let Some(time) = state.replica_age(id) {
        charge_work(state, id, time);
    }
}

/// Call it when a vtask starts again from its head.
pub(crate) fn charge_restart(state: &mut State, id: VtaskId) -> Stored<()> {
    let vtask = state.vtask_mut(id)?;
    let (head, time) = (vtask.head_module, std::mem::take(&mut vtask.node_time));
    if time > 0 {
        state.edit_node_time(head).redone += time;
    }
    Ok(())
}
