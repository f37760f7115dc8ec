//! Which tasks go to a slot: the next for one that is idle, and a little work ahead so that none waits for the disk.

use super::turns;
use crate::feasibility;
use crate::state::{MILLISECOND, Micros, Phase, State, Stored, Task, TaskState};
use scalebox_model::*;

/// How much work a slot holds beyond its running task. It covers the agent's and the server's lingering and a slow sync.
const WORK_AHEAD: Micros = 40 * MILLISECOND;
/// A slot with less work than this waits for the commit.
const WORK_RUNNING_OUT: Micros = 16 * MILLISECOND;
const MOST_TASKS_AHEAD: u64 = 1_024;
/// What a module's slots hold ahead between them. Of small tasks that is more than the server can end in a commit.
const MOST_BYTES_AHEAD: usize = 32 << 20;
/// What a held task takes of memory, beyond its body and headers.
const TASK_OVERHEAD_BYTES: usize = 1 << 10;
/// How many slots are compared when one is chosen to give tasks back.
pub(super) const RECALL_SAMPLE: usize = 16;

/// Tasks for one slot, in order.
pub(crate) struct Handover {
    pub tasks: Vec<Task>,
    /// The slot runs out of work unless the batch commits at once.
    pub is_awaited: bool,
}

pub(crate) fn for_idle_slot(state: &State, id: SlotId) -> Stored<Handover> {
    Ok(Handover { tasks: up_to_last(state, next_tasks(state, id, batch_size(state, id))?), is_awaited: true })
}

/// Whether a new slot gets its tasks before it is up. Where modules take turns at the CPUs with a few short tasks each,
/// the round trips to ask for those would take longer than the work.
pub(crate) fn starts_with_tasks(state: &State, id: ModuleId) -> bool {
    let is_quick = || {
        let times = state.command_times(id);
        let mean = state.module(id).live.mean_run.or(times.mean_run);
        times.mean_run.is_some() && times.slot_start < WORK_AHEAD && mean.is_some_and(|mean| mean < WORK_RUNNING_OUT)
    };
    !state.is_service(id) && state.waiters().modules().any(|other| other != id) && may_prefetch(state, id) && is_quick()
}

/// Whether the task's slot ends after it, and starts afresh.
pub(crate) fn is_last_in_slot(state: &State, task: &Task) -> bool {
    task.header("slot_last_task").and_then(parse_bool) == Some(true)
        && !state.module(task.module).live.spec.launch.options.always_running
}

/// A slot would start the tasks behind its last one before it heard that it is to end.
fn up_to_last(state: &State, mut tasks: Vec<Task>) -> Vec<Task> {
    if let Some(last) = tasks.iter().position(|task| is_last_in_slot(state, task)) {
        tasks.truncate(last + 1);
    }
    tasks
}

/// None if the slot has enough, or may not have any.
pub(crate) fn for_busy_slot(state: &State, id: SlotId) -> Stored<Option<Handover>> {
    let (slot, candidate) = (state.slot(id), state.candidate(id));
    let module = state.module(candidate.module);
    let held = slot.live.queue.len() as u64;
    let unsettled = slot.live.recalled || slot.live.gate.is_some() || state.is_set_aside(candidate);
    if held == 0 || unsettled || slot.phase == Phase::Stopping || module.live.spec.launch.batch_atomic {
        return Ok(None);
    }
    let is_new = slot.phase == Phase::Starting && !state.is_mixed(candidate.module);
    let mean = module.live.mean_run.or_else(|| is_new.then(|| state.command_times(candidate.module).mean_run)?);
    let Some(mean) = mean.filter(|_| may_prefetch(state, candidate.module)) else { return Ok(None) };
    let ahead = (WORK_AHEAD / mean.max(1)).min(most_ahead(state, id));
    let depth = (1 + ahead).max(batch_size(state, id) as u64);
    let share = module.count(TaskState::Ready).div_ceil(module.live.slots.running.len() as u64);
    let room = depth.saturating_sub(held).min(share);
    // Small top-ups cost as much as large ones.
    if room == 0 || held > depth - depth / 4 || turns::must_stop_prefetching(state, id)? {
        return Ok(None);
    }
    let newest = slot.live.queue.back().and_then(|attempt| state.task_of(*attempt));
    if newest.is_some_and(|task| is_last_in_slot(state, task)) {
        return Ok(None);
    }
    let tasks = up_to_last(state, spread_retries(next_tasks(state, id, room as usize)?));
    Ok(Some(Handover { tasks, is_awaited: held * mean < WORK_RUNNING_OUT }))
}

/// Puts tasks that have failed before at even distances among the others. They are the oldest, so they would all come
/// first, fail in a row, and make a good slot look bad.
fn spread_retries(tasks: Vec<Task>) -> Vec<Task> {
    let has_failed = |task: &Task| task.extra.failed_at.is_some();
    let Some(gap) = tasks.len().checked_div(tasks.iter().filter(|task| has_failed(task)).count()) else { return tasks };
    let (retries, others): (Vec<_>, Vec<_>) = tasks.into_iter().partition(has_failed);
    let (mut spread, mut others) = (Vec::new(), others.into_iter());
    for retry in retries {
        spread.push(retry);
        spread.extend(others.by_ref().take(gap - 1));
    }
    spread.extend(others);
    spread
}

/// Up to `most` tasks, the first in the module's order among those that the rules admit to the slot. No slot takes a
/// gang by itself.
fn next_tasks(state: &State, id: SlotId, most: usize) -> Stored<Vec<Task>> {
    let (candidate, mut most) = (state.candidate(id), most.min(feasibility::tasks_in_time(state, id)));
    let mut tasks = Vec::new();
    if state.members(candidate.module, state.request_at(candidate)) > 1 {
        return Ok(tasks);
    }
    for (lane, _) in state.lanes_for(candidate) {
        if feasibility::gate(state, candidate, lane)?.is_ok() {
            let mut of_lane = state.store().ready_tasks(candidate.module, lane, most)?;
            if tasks.is_empty() { tasks = of_lane } else { tasks.append(&mut of_lane) }
        }
    }
    tasks.sort_by(|a, b| (&a.sort_key, a.id).cmp(&(&b.sort_key, b.id)));
    if state.module(candidate.module).live.spec.launch.batch_atomic {
        // One run has one VTASK_DIR, and its follow-on tasks join one vtask.
        // Nor may it mix what a gather keeps apart.
        let origin =
            |task: &Task| (task.vtask, task.lineage().map(|own| (own.parents.clone(), task.extra.fields.clone())));
        let first = tasks.first().map(origin);
        tasks.retain(|task| Some(origin(task)) == first);
        if state.role(candidate.module) == Some(VtaskRole::Head) {
            most = most.min(1);
        }
    }
    let mut bytes = 0;
    let fits = |task: &&Task| {
        let before = bytes;
        bytes += task.text_bytes();
        before <= limits::FRAME_BYTES / 4
    };
    tasks.truncate(tasks.iter().take(most).take_while(fits).count());
    Ok(tasks)
}

/// The slot with most tasks ahead that this idle one could run.
pub(crate) fn slot_to_recall_for(state: &State, idle: SlotId) -> Stored<Option<SlotId>> {
    let candidate = state.candidate(idle);
    let (slots, request) = (&state.module(candidate.module).live.slots, state.request_at(candidate));
    let neighbours = slots.by_host[&candidate.host].iter().filter(|slot| slots.prefetching.contains(slot));
    let mut longest: Option<(usize, SlotId)> = None;
    for id in neighbours.take(RECALL_SAMPLE).chain(slots.prefetching.iter().take(RECALL_SAMPLE)) {
        let queue = &state.slot(*id).live.queue;
        let mut waiting = queue.iter().skip(1).filter_map(|attempt| state.task_of(*attempt));
        if let Some(task) =
            waiting.find(|task| task.lane.request == *request && state.suits(candidate, &task.lane.target))
            && feasibility::gate(state, candidate, &task.lane)?.is_ok()
        {
            longest = longest.max(Some((queue.len(), *id)));
        }
    }
    Ok(longest.map(|(_, slot)| slot))
}

fn may_prefetch(state: &State, id: ModuleId) -> bool {
    !state.module(id).ordered && !checks_each_start(state, id)
}

/// Whether a gate must be checked at each start, or a start must be certain.
fn checks_each_start(state: &State, id: ModuleId) -> bool {
    let spec = &state.module(id).live.spec;
    state.counts_starts(id)
        || spec.faults.never_rerun
        || spec.faults.task_min_seconds.is_some()
        || spec.faults.max_tasks_per_minute.is_some()
        || spec.slots.max_tasks.is_some()
}

/// The slot's newest task stands for the size of those to come.
fn most_ahead(state: &State, id: SlotId) -> u64 {
    let slot = state.slot(id);
    let newest = slot.live.queue.back().and_then(|attempt| state.task_of(*attempt));
    let task_bytes = TASK_OVERHEAD_BYTES + newest.map_or(0, Task::text_bytes);
    let slots = state.module(slot.module).live.slots.running.len();
    let most = ((MOST_BYTES_AHEAD / slots / task_bytes) as u64).clamp(1, MOST_TASKS_AHEAD);
    most.min(slot.live.stats.most_ahead.unwrap_or(u64::MAX))
}

/// Asking for batches accepts that the order is checked once per batch.
fn batch_size(state: &State, id: SlotId) -> usize {
    let slot = state.slot(id);
    let spec = &state.module(slot.module).live.spec;
    let asked = spec.slots.batch_size.unwrap_or(1).max(1) as usize;
    if spec.launch.batch_atomic {
        asked
    } else if checks_each_start(state, slot.module) {
        1
    } else {
        slot.live.stats.most_ahead.map_or(asked, |ahead| asked.min(1 + ahead as usize))
    }
}
