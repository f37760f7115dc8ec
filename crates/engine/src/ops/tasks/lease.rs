//! Handing a task to a slot, with all that its attempt takes.

use crate::ops::graph::upstream;
use crate::ops::vtasks::{lifecycle, permits};
use crate::state::{Candidate, Lease, Owner, State, Stored, Task};
use scalebox_model::*;
use scalebox_protocol::Assignment;

/// Moves the counters that a start moves, apart from a vtask's permit, and says which.
fn take_counters(state: &mut State, candidate: Candidate) -> Stored<Vec<(String, i64)>> {
    let mut taken = Vec::new();
    if let Some(name) = state.permit_name(candidate).filter(|_| state.role(candidate.module).is_none()) {
        permits::take_permit(state, candidate.module, &name)?;
        taken.push((name, -1));
    }
    let module = state.module(candidate.module);
    if let Some((count, _)) =
        module.live.progress.get(&candidate.host).filter(|_| !module.live.spec.admission.progress_by_script)
    {
        let name = state.progress_name(candidate.module, candidate.host);
        state.set_semaphore(Owner::app(module.app), &name, Some(count.saturating_add(1)))?;
        taken.push((name, 1));
    }
    Ok(taken)
}

pub(crate) fn lease(state: &mut State, slot: SlotId, task: Task) -> Stored<Assignment> {
    let candidate = state.candidate(slot);
    let attempt = state.next_id(|ids| &mut ids.attempt);
    let host = state.host(candidate.host).name.clone();
    let mut headers = task.headers.clone();
    let vtask = lifecycle::admit_to_vtask(state, candidate, &task, &mut headers)?;
    let taken = take_counters(state, candidate)?;
    let mut assignment = Assignment {
        attempt,
        task: task.id,
        number: task.attempts + 1,
        body: task.body.clone(),
        headers: headers.clone(),
        fields: task.extra.fields.clone(),
        upstream: upstream::upstream_of(state, &task)?,
        is_forced: task.extra.is_forced,
        vtask_dir: vtask,
        claim: None,
        failure_allowance: Default::default(),
        max_ms: task.lane.request.max_ms(),
        gang: None,
    };
    if state.module(candidate.module).live.spec.routing.mode == DistMode::HostBound && !headers.contains_key("to_host")
    {
        assignment.headers.insert("to_host".into(), host.clone());
    } else if task.extra.rebound.is_some() && !task.target().is_bound() {
        assignment.headers.entry("to_host".into()).and_modify(|named| named.clone_from(&host));
    }
    state.hold(attempt, slot, task.id);
    let dispatched = state.wall();
    let ends_by = state.time_limit(task.module, &task.lane.request).map(|limit| state.now() + limit);
    state.lease_task(task, |task| {
        let previous = task.attempt.replace(attempt).zip(task.host.replace(host));
        task.extra.lease =
            Some(Lease { slot, dispatched, previous, stopping: None, syncing: false, taken, ends_by, gang: None });
        task.vtask = vtask.map(|directory| directory.vtask);
        task.headers = headers;
    })?;
    Ok(assignment)
}
