//! May a task of this lane start in this candidate? One ordered list of rules answers, with "open" or a [`Wait`].
//! Dispatch, growth, provisioning and `explain` all ask it, so they cannot disagree.

mod backfill;
pub(crate) mod dependencies;
mod health;
mod host_health;
mod later_stages;
mod memory;
mod pace;
mod permits;
mod progress;
mod room;
mod standing;
mod time_left;

pub(crate) use backfill::*;
pub(crate) use health::*;
pub(crate) use host_health::*;
pub(crate) use later_stages::*;
pub(crate) use pace::*;
pub(crate) use permits::*;
pub(crate) use progress::*;
pub(crate) use room::*;
pub(crate) use standing::*;
pub(crate) use time_left::*;

use crate::state::{Candidate, Lane, Micros, State, Stored, Verdict};
use scalebox_model::*;

/// In the order in which `explain` gives them. `check.sh` comes late: while another gate is closed it is not asked
/// again, so its last answer says little.
const RULES: [(Stage, Rule); 15] = [
    (Stage::Standing, |state, candidate, _| Ok(standing::host_gate(state, candidate))),
    (Stage::Standing, |state, candidate, lane| Ok(time_left::time_gate(state, candidate, lane))),
    (Stage::Standing, |state, candidate, lane| Ok(standing::drain_gate(state, candidate, lane))),
    (Stage::Standing, |state, candidate, lane| Ok(standing::slot_gate(state, candidate, lane))),
    (Stage::Admission, |state, candidate, lane| Ok(later_stages_gate(state, candidate, lane))),
    (Stage::Admission, |state, candidate, _| Ok(progress::progress_gate(state, candidate))),
    (Stage::Admission, |state, candidate, lane| permits::permit_gate(state, candidate, lane)),
    (Stage::Admission, |state, candidate, lane| Ok(standing::check_script_gate(state, candidate, lane))),
    (Stage::Admission, |state, candidate, _| Ok(health::health_gate(state, candidate))),
    (Stage::Admission, |state, candidate, lane| Ok(health::elsewhere_gate(state, candidate, lane))),
    (Stage::Admission, |state, candidate, lane| Ok(pace::pace_gate(state, candidate, lane))),
    (Stage::Admission, |state, candidate, lane| Ok(memory::memory_gate(state, candidate, lane))),
    (Stage::Room, |state, candidate, _| Ok(room::slot_quota_gate(state, candidate))),
    (Stage::Room, |state, candidate, _| Ok(room::cpu_gate(state, candidate))),
    (Stage::Room, |state, candidate, _| Ok(room::hold_gate(state, candidate))),
];

pub(crate) type Gate = Result<(), Wait>;

/// What a rule is about. A caller may stop at an earlier stage, and never picks among the rules of one.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    /// The host and the slot are in working order.
    Standing,
    /// The module may start a task there.
    Admission,
    /// Quota and free resources allow it.
    Room,
}

type Rule = fn(&State, Candidate, &Lane) -> Stored<Gate>;

fn first_closed(state: &State, candidate: Candidate, lane: &Lane, last: Stage) -> Stored<Gate> {
    for (_, rule) in RULES.iter().take_while(|(stage, _)| *stage <= last) {
        if let closed @ Err(_) = rule(state, candidate, lane)? {
            return Ok(closed);
        }
    }
    Ok(Ok(()))
}

/// What holds all of a module's tasks, wherever they might run. It comes before the rules.
pub(crate) fn module_gate(state: &State, id: ModuleId) -> Gate {
    let module = state.module(id);
    let attempts = state.app(module.app).live.withdrawn_attempts.len() as u64;
    match state.app(module.app).status {
        _ if state.is_stopping() => Err(Wait::ServerStopping),
        AppStatus::Running if module.paused => Err(Wait::MaxFailures { failed: module.shown_counts().failed }),
        AppStatus::Running if state.app(module.app).vtask_scan.is_some() => Err(Wait::VtasksRecovering),
        AppStatus::Running if attempts > 0 || state.app(module.app).is_withdrawing => {
            Err(Wait::Withdrawing { attempts })
        }
        AppStatus::Running => Ok(()),
        status => Err(Wait::AppNotRunning(status)),
    }
}

pub(crate) fn gate(state: &State, candidate: Candidate, lane: &Lane) -> Stored<Gate> {
    first_closed(state, candidate, lane, Stage::Room)
}

/// All rules but quota and free resources.
pub(crate) fn gate_before_room(state: &State, candidate: Candidate, lane: &Lane) -> Stored<Gate> {
    first_closed(state, candidate, lane, Stage::Admission)
}

/// Whether some ready task could start here, given room.
pub(crate) fn has_admissible_task(state: &State, candidate: Candidate) -> Stored<bool> {
    admits_request(state, candidate, state.request_at(candidate))
}

/// Whether some ready task with this request could start here, given room and a slot of its size.
pub(crate) fn admits_request(state: &State, candidate: Candidate, request: &TaskRequest) -> Stored<bool> {
    for (lane, _) in state.lanes_asking(candidate, request) {
        if gate_before_room(state, candidate, lane)?.is_ok() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Why the candidate is nothing to count on for new work, if it is not.
pub(crate) fn standing_gate(state: &State, candidate: Candidate) -> Gate {
    let standing = first_closed(state, candidate, &Lane::default(), Stage::Standing);
    standing
        .expect("the rules of this stage do not read the store")
        .and_then(|()| standing::check_script_gate(state, candidate, &Lane::default()))
}

/// Whether the candidate is, or is about to be, in working order.
pub(crate) fn is_usable(state: &State, candidate: Candidate) -> bool {
    host_health(state, candidate.host, candidate.module) == HostHealth::Fit && is_slot_usable(state, candidate)
}

/// The same, whatever other stages say of its host.
fn is_slot_usable(state: &State, candidate: Candidate) -> bool {
    standing_gate(state, candidate).is_ok()
        && !state.is_set_aside(candidate)
        && room::has_room_in_sight(state, candidate)
}

/// Whether a task that wants to leave `host` has somewhere to go.
pub(crate) fn has_other_host(state: &State, module: ModuleId, host: HostId) -> bool {
    state.hosts().len() > 1
        && state.candidates(module).any(|candidate| candidate.host != host && is_usable(state, candidate))
}

/// When a rule that is closed for the module opens by the passing of time alone.
pub(crate) fn next_opening(state: &State, id: ModuleId) -> Option<Micros> {
    let verdicts = state.module(id).health.iter().filter(|(_, health)| health.verdict != Verdict::None);
    let of_verdicts = verdicts.flat_map(|(_, health)| health.deadline.into_iter().chain([health.next_probe()]));
    let of_lanes = state.leaving_lanes(id).map(|(lane, _)| health::elsewhere_ends(state, id, lane));
    let head = state.head_behind_wait_queue(id).unwrap_or(id);
    let of_stages = later_stages(state, head).flat_map(|stage| &state.module(stage).health);
    let of_stages = of_stages.map(|(_, health)| health.next_vtask);
    // A host that takes no more work stops holding its group back.
    let of_progress = state.module(id).live.progress.keys().filter_map(|host| closing_time(state, id, *host));
    let held =
        state.app(state.module(id).app).live.slow_hosts.values().filter(|slow| slow.is_held && state.has_ready(id));
    let of_slow_hosts = held.map(|slow| pace::hold_ends(state, slow));
    let times = of_verdicts.chain(of_lanes).chain(of_slow_hosts).chain(of_stages).chain(of_progress);
    let slots = &state.module(id).live.slots;
    let of_prefetch = slots.prefetching.first().map(|_| slots.keep_tasks_until);
    times.chain(of_prefetch).filter(|time| *time > state.now()).min()
}
