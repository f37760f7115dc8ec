//! Telling a slow host from large inputs, and an attempt that hangs from one that is merely long.
//!
//! Inputs may differ a hundredfold, so no ratio to the usual time proves anything by itself. A host is slow only if its
//! runs, those under way included, lie beyond what its peers have needed for any input.

use crate::feasibility::{self, HostHealth};
use crate::state::{
    Candidate, Lane, MILLISECOND, Micros, RECENT_RUNS, SECOND, SlowHost, State, Stored, Target, TaskState, UsualRun,
    in_seconds,
};
use scalebox_model::*;
use std::collections::BTreeMap;

/// Nothing is concluded from fewer successes than this.
const LEAST_RUNS: u64 = 5;
/// A slow host takes this many times as long as usual, and longer by a time that matters.
const SLOW_FACTOR: u64 = 3;
const NOTABLE_TIME: Micros = 250 * MILLISECOND;
/// A single run makes a host that was well a slow one only if it lasts this many times as long as usual.
const HUNG_FACTOR: u64 = 200;
/// An attempt is overdue after this many usual times, twice the longest success, and the least time.
const OVERDUE_FACTOR: u64 = 10;
const LEAST_OVERDUE: Micros = 3 * SECOND;
/// How many of the tasks that wait for a slow host one review considers.
const TASKS_CONSIDERED: usize = 64;

/// What one host has shown of a module.
#[derive(Default)]
struct Evidence {
    /// The newest first: runs that have been under way for long, and then successes.
    runs: Vec<Micros>,
    /// Of its successes. None if it has had none.
    median: Option<Micros>,
    shortest: Option<Micros>,
    successes: u64,
    longest_success: Micros,
    /// How long each of its present runs has lasted, and how long since the host last finished one, if that is less.
    under_way: Vec<(Micros, Micros)>,
}

impl Evidence {
    fn longest(&self) -> Micros {
        self.under_way.iter().map(|(lasted, _)| *lasted).fold(self.longest_success, Micros::max)
    }
}

pub(crate) struct Assessment {
    pub usual: UsualRun,
    pub slow: BTreeMap<HostId, SlowHost>,
}

/// The value that this share of them does not exceed.
fn quantile(values: impl Iterator<Item = Micros>, quarters: usize) -> Option<Micros> {
    let mut values: Vec<_> = values.collect();
    let index = values.len().checked_sub(1)? * quarters / 4;
    Some(*values.select_nth_unstable(index).1)
}

fn gather_evidence(state: &State, id: ModuleId) -> BTreeMap<HostId, Evidence> {
    let (module, mut hosts) = (&state.module(id).live, BTreeMap::<HostId, Evidence>::new());
    let is_present = |host: &HostId, machine| state.hosts().get(host).is_some_and(|host| host.machine == machine);
    let runs_on = |host: &HostId| module.runs.get(host).filter(|runs| is_present(host, runs.machine));
    for (host, runs) in module.runs.keys().filter_map(|host| Some((*host, runs_on(host)?))) {
        let evidence = Evidence {
            runs: runs.recent.iter().copied().collect(),
            median: quantile(runs.recent.iter().copied(), 2),
            shortest: Some(runs.shortest),
            successes: runs.count,
            longest_success: runs.longest,
            under_way: Vec::new(),
        };
        hosts.insert(host, evidence);
    }
    for (host, lasted) in runs_under_way(state, id).map(|(slot, lasted)| (state.slot(slot).host, lasted)) {
        let since_success = runs_on(&host).map_or(lasted, |runs| state.now() - runs.last_end);
        hosts.entry(host).or_default().under_way.push((lasted, lasted.min(since_success)));
    }
    hosts
}

/// A host that is out of reach may have finished its runs long ago.
fn runs_under_way(state: &State, id: ModuleId) -> impl Iterator<Item = (SlotId, Micros)> {
    let slots = state.module(id).live.slots.running.iter().copied();
    let heard = slots.filter(|slot| state.host_status(state.slot(*slot).host) == HostStatus::Up);
    heard.filter_map(|slot| Some((slot, state.running_time(slot)?)))
}

/// None while too little is known.
pub(crate) fn assess(state: &State, id: ModuleId) -> Option<Assessment> {
    let mut hosts = gather_evidence(state, id);
    let median = quantile(hosts.values().filter_map(|host| host.median), 2)?;
    let long = (median * SLOW_FACTOR).max(median + NOTABLE_TIME);
    for host in hosts.values_mut() {
        let long_runs = host.under_way.iter().map(|(_, unbroken)| *unbroken).filter(|lasted| *lasted > long);
        host.runs.splice(..0, long_runs);
    }
    // A peer has finished at least one task in a usual time, so its long runs say what inputs can need.
    let is_peer = |host: &Evidence| host.shortest.is_some_and(|shortest| shortest <= long);
    let peers = || hosts.iter().filter(|(_, host)| is_peer(host));
    let successes: u64 = peers().map(|(_, host)| host.successes).sum();
    if successes < LEAST_RUNS {
        return None;
    }
    let mut longest: Vec<_> = peers().map(|(id, host)| (host.longest(), *id)).collect();
    longest.sort_unstable_by(|a, b| b.cmp(a));

    let slow_time = |id: HostId, host: &Evidence| {
        let beyond_peers = (2 * longest.iter().find(|(_, peer)| *peer != id)?.0).max(long);
        let worst = host.runs.iter().copied().max()?;
        let count_above = |bound: Micros| host.runs.iter().filter(|run| **run > bound).count();
        let is_always_long = || {
            let others = peers().filter(|(peer, _)| **peer != id).flat_map(|(_, peer)| peer.runs.iter().copied());
            quantile(others, 3).is_some_and(|upper_quartile| count_above(upper_quartile.max(long)) >= RECENT_RUNS)
        };
        let is_slow = count_above(beyond_peers) >= if is_peer(host) { 2 } else { 1 }
            || host.runs[0] > beyond_peers.max(HUNG_FACTOR * median)
            || count_above(long) >= RECENT_RUNS && is_always_long();
        let is_comparable = successes >= LEAST_RUNS + if is_peer(host) { host.successes } else { 0 };
        (is_slow && is_comparable).then_some(worst)
    };
    let mut slow: BTreeMap<_, _> = hosts.iter().filter_map(|(id, host)| Some((*id, slow_time(*id, host)?))).collect();
    let well = || peers().filter(|(id, _)| !slow.contains_key(id));
    let usual = UsualRun { median, longest: well().map(|(_, host)| host.longest_success).max().unwrap_or(median) };
    // Where most hosts look slow, the few that do not have had the small inputs.
    if slow.len() > well().count() || !compares_hosts(state, id) {
        slow.clear();
    }
    Some(Assessment { usual, slow: judge_slow_hosts(state, id, median, slow) })
}

/// An app with a `node_progress_gap` has asked for its hosts to keep in step, however slow one is.
fn compares_hosts(state: &State, id: ModuleId) -> bool {
    let module = state.module(id);
    let keeps_step = |stage: &ModuleSpec| !stage.admission.progress_gaps.is_empty();
    !module.live.spec.faults.no_quarantine && !state.app(module.app).live.spec.modules.iter().any(keeps_step)
}

/// Holds each host that would need longer for what it has, and one task more, than its peers for all that is left.
fn judge_slow_hosts(
    state: &State,
    id: ModuleId,
    usual: Micros,
    slow: BTreeMap<HostId, Micros>,
) -> BTreeMap<HostId, SlowHost> {
    let (module, app) = (state.module(id), state.app(state.module(id).app));
    let is_peer =
        |host: HostId| !slow.contains_key(&host) && feasibility::host_health(state, host, id) == HostHealth::Fit;
    let peer_slots =
        || module.live.slots.by_index.values().filter(|slot| is_peer(state.slot(**slot).host)).count() as u64;
    let peer_slots = if slow.is_empty() { 0 } else { peer_slots() };
    if peer_slots == 0 {
        return BTreeMap::new();
    }
    let stages = app.modules.iter().take(module.live.stage + 1);
    let left: u64 = stages.map(|stage| state.module(*stage).shown_counts().unfinished()).sum();
    let judge = |(host, here): (HostId, Micros)| {
        let (slots, waiting) = load_on(state, id, host);
        let is_held = here.saturating_mul(waiting / slots + 1) > usual.saturating_mul(left / peer_slots + 1);
        (host, SlowHost { module: id, machine: state.host(host).machine, here, usual, is_held })
    };
    slow.into_iter().map(judge).collect()
}

/// How many slots the module has on the host, and how many tasks wait for just that host.
fn load_on(state: &State, id: ModuleId, host: HostId) -> (u64, u64) {
    let lanes = state.lanes_for(Candidate { module: id, host, slot: None });
    let waiting = lanes.iter().filter(|(lane, _)| lane.target.is_bound()).map(|(_, count)| count).sum();
    (state.slots_on_host(id, host).len().max(1) as u64, waiting)
}

/// The vtasks that wait for a slow host, and would end sooner if they began again on peers that are running out of work.
pub(crate) fn items_to_move(state: &State, id: ModuleId) -> Stored<Vec<(VtaskId, HostId)>> {
    let (app, mut moves) = (state.module(id).app, Vec::new());
    let verdicts = || state.app(app).live.slow_hosts.iter().filter(|((_, module), _)| *module == id);
    let head = verdicts().next().and_then(|_| state.module_with_role(app, VtaskRole::Head));
    let Some(head) = head.filter(|head| feasibility::module_gate(state, id).is_ok() && !has_new_items(state, *head))
    else {
        return Ok(moves);
    };
    let is_hungry = |host: &HostId| {
        state.slowness(app, *host).all(|slow| slow.module != id)
            && feasibility::host_health(state, *host, head) == HostHealth::Fit
            && state.runs_on(head, *host)
            && load_on(state, id, *host).1 == 0
    };
    let room: u64 = state.hosts_of(id).into_iter().filter(is_hungry).map(|host| load_on(state, id, host).0).sum();
    for (&(host, _), slow) in verdicts() {
        let (slots, mut waiting) = load_on(state, id, host);
        let lane = Lane { target: Target::Host(state.host(host).name.clone()), admitted: true, ..Lane::default() };
        // The last in line gains most.
        for task in state.store().ready_tasks(id, &lane, TASKS_CONSIDERED)?.into_iter().rev() {
            let Some(vtask) = task.vtask.filter(|vtask| !moves.contains(&(*vtask, host))) else { continue };
            let (redone, own_waiting) = cost_of_moving(state, vtask, id)?;
            if moves.len() as u64 >= room || redone.saturating_add(slow.usual) >= slow.here * waiting.div_ceil(slots) {
                break;
            }
            waiting = waiting.saturating_sub(own_waiting);
            moves.push((vtask, host));
        }
    }
    Ok(moves)
}

/// Whether items that could begin anywhere wait at the head or in a queue before it.
fn has_new_items(state: &State, head: ModuleId) -> bool {
    let modules = state.app(state.module(head).app).modules.iter().copied();
    let mut entries = modules.filter(|id| *id == head || state.head_behind_wait_queue(*id) == Some(head));
    entries.any(|id| state.ready_lanes(id).next().is_some_and(|(lane, _)| !lane.target.is_bound()))
}

/// The usual time of all of the vtask's members so far, and how many of them wait in this module.
fn cost_of_moving(state: &State, vtask: VtaskId, module: ModuleId) -> Stored<(Micros, u64)> {
    let (mut time, mut waiting) = (0, 0);
    for member in state.store().vtask_members(vtask)? {
        let task = state.task(member)?;
        let of = state.module(task.module);
        time += of.usual_run.map(|usual| usual.median).or(of.live.mean_run).unwrap_or(0);
        waiting += u64::from(task.module == module && task.state == TaskState::Ready);
    }
    Ok((time, waiting))
}

/// The slots whose runs have gone far past the module's usual time, with how long each has lasted.
pub(crate) fn overdue_runs(state: &State, id: ModuleId) -> impl Iterator<Item = (SlotId, Micros)> {
    let limit = |usual: UsualRun| (usual.median * OVERDUE_FACTOR).max(2 * usual.longest).max(LEAST_OVERDUE);
    let limit = state.module(id).usual_run.map(limit);
    limit.into_iter().flat_map(move |limit| runs_under_way(state, id).filter(move |(_, lasted)| *lasted > limit))
}

pub(crate) fn overdue_wait(state: &State, id: SlotId, lasted: Micros) -> Wait {
    let slot = state.slot(id);
    let task = slot.live.queue.front().and_then(|attempt| state.attempts()[attempt].task);
    Wait::Overdue {
        task: task.expect("a run under way has its task"),
        host: state.host(slot.host).name.clone(),
        seconds: in_seconds(lasted),
        usual: in_seconds(state.module(slot.module).usual_run.map_or(0, |usual| usual.median)),
    }
}

/// How long until the module is assessed again. None if no run is under way, or none could be judged yet.
pub(crate) fn review_pause(state: &State, id: ModuleId) -> Option<Micros> {
    let module = state.module(id);
    let has_runs = module.count(TaskState::Running) + module.count(TaskState::Queued) > 0;
    let usual = module.usual_run.map(|usual| usual.median).or(module.live.mean_run).filter(|_| has_runs)?;
    // An assessment looks at every slot, so it is rarer where there are many.
    let least = NOTABLE_TIME.max(module.live.slots.running.len() as u64 * MILLISECOND / 10);
    Some((usual / 2).max(least))
}
