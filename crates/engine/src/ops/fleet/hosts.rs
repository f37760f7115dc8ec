//! Hosts that join, go quiet, are lost and return.

use super::{cleanups, machines, slot_faults, slots, usage};
use crate::feasibility;
use crate::ops::gangs;
use crate::ops::provision::{review, ssh};
use crate::ops::tasks::{outputs, recall, results};
use crate::ops::vtasks::{evacuation, lifecycle, scans, space};
use crate::state::{
    Effect, HEAD, MILLISECOND, Membership, Micros, Owner, PeerId, Phase, SECOND, State, Stored, TaskState, Timer,
    in_seconds, seconds,
};
use scalebox_model::*;
use scalebox_protocol::{FromServer, Hello, SlotEnd, ToAgent};
use std::collections::BTreeMap;

const HEARTBEATS_PER_TIMEOUT: u64 = 6;
/// How long a stopping server waits for `h0`, beyond its tasks' grace.
const STOP_PATIENCE: Micros = 30 * SECOND;

pub(crate) fn on_hello(state: &mut State, peer: PeerId, hello: Hello) -> Stored<()> {
    let known = if hello.name == HEAD_HOST { Some(HEAD) } else { state.host_named(&hello.cluster, &hello.name) };
    if let Err(reason) = check_hello(state, known, &hello) {
        state.emit(Effect::Send(peer, FromServer::Refused(reason)));
        state.emit(Effect::Close(peer));
        return Ok(());
    }
    let id = known.unwrap_or_else(|| state.add_host(&hello.name, &hello.cluster));
    disconnect(state, id);
    let host = state.host(id);
    if host.membership == Membership::Joined && host.boot != hello.boot {
        if host.machine == 0 || host.machine == hello.machine && host.kernel == hello.kernel {
            lose_processes(state, id, "its agent was restarted")?;
        } else if host.machine == hello.machine {
            lose_host(state, id, "it has booted again")?;
        } else {
            lose_host(state, id, "another machine joined under its name")?;
        }
    }
    machines::leave_name(state, id, &hello)?;
    let is_back = state.host(id).membership != Membership::Joined || state.host(id).machine == 0;
    let declared_address = state.declared_host(id).and_then(|host| host.address.clone());
    let host = state.edit_host(id);
    host.membership = Membership::Joined;
    (host.machine, host.kernel, host.boot) = (hello.machine, hello.kernel, hello.boot);
    (host.address, host.agent_pid) = (declared_address.or(Some(hello.address)), Some(hello.pid));
    (host.resources, host.labels) = (hello.resources, hello.labels);
    (host.devices, host.enforcement) = (hello.devices, hello.enforcement);
    (host.device_names, host.locality) = (hello.device_names, hello.locality);
    state.connect(id, peer);
    machines::take_name(state, id);
    state.set_lifetime(id, hello.time_left);
    ssh::note_reached(state, id);
    state.tell(id, welcome(state));
    state.reshape_for_devices(id);
    usage::ask_for_usage(state, id);
    super::learning::tell_of_capacity(state, id);
    let runners = hello.runners.into_iter().collect();
    reconcile_attempts(state, id, hello.attempts.into_iter().collect(), &runners)?;
    reconcile_runners(state, id, runners)?;
    state.host(id).live.slots.clone().into_iter().for_each(|slot| evacuation::watch_slot(state, slot));
    for cleanup in state.cleanups_of(id) {
        cleanups::send_cleanup(state, cleanup);
    }
    space::reconcile_directories(state, id, hello.vtask_dirs)?;
    if state.is_stopping() && id == HEAD {
        state.cancel_timer(Timer::StopOverdue);
        on_stop(state);
    }
    if is_back && id != HEAD {
        state.log(None, "host", "info", format!("host {} has joined{}", hello.name, state.machine_note(id)))?;
    }
    offer_host(state, id, is_back)
}

pub(crate) fn welcome(state: &State) -> ToAgent {
    let host_timeout_ms = state.config().host_timeout / MILLISECOND;
    ToAgent::Welcome { heartbeat_ms: host_timeout_ms / HEARTBEATS_PER_TIMEOUT, host_timeout_ms }
}

fn check_hello(state: &State, known: Option<HostId>, hello: &Hello) -> Result<(), String> {
    check_host_name(&hello.name).and(check_host_name(&hello.cluster))?;
    match known.map(|id| state.host(id)) {
        Some(host) if host.live.peer.is_some() && host.machine != hello.machine => Err(format!(
            "host {} is up already, at {} with process {}; give this agent another --name",
            host.name,
            host.address.as_deref().unwrap_or_default(),
            host.agent_pid.unwrap_or_default()
        )),
        _ => Ok(()),
    }
}

/// An attempt that the agent does not list never reached it, or was given back. One that it lists and the engine
/// does not know is stale, so it is stopped.
fn reconcile_attempts(
    state: &mut State,
    host: HostId,
    listed: BTreeMap<AttemptId, bool>,
    runners: &BTreeMap<RunnerId, bool>,
) -> Stored<()> {
    for attempt in state.attempts_on(host) {
        // The end of a gang takes its other members with it.
        let Some(slot) = state.attempts().get(&attempt).map(|held| state.slot(held.slot)) else { continue };
        // With its slot gone, news of its start may have been lost with the connection.
        let must_not_repeat = state.module(slot.module).live.spec.faults.never_rerun
            && slot.runner.is_none_or(|runner| !runners.contains_key(&runner));
        match listed.get(&attempt) {
            None if must_not_repeat => {
                results::on_lost(state, attempt, "its slot ended while the server was out of reach")?
            }
            None => results::on_returned(state, attempt)?,
            Some(true) => state.on_started(attempt)?,
            Some(false) => {}
        }
    }
    outputs::release_on_host(state, host, |_, attempt| !listed.contains_key(&attempt))?;
    for attempt in listed.into_keys() {
        let is_known = state.holds_attempt(host, attempt) && state.task_behind(attempt).is_some();
        if let Some(cause) = if is_known { gangs::end::stop_cause(state, attempt) } else { Some(Cause::Lost) } {
            state.tell(host, ToAgent::Stop(attempt, cause));
        }
    }
    Ok(())
}

fn reconcile_runners(state: &mut State, host: HostId, listed: BTreeMap<RunnerId, bool>) -> Stored<()> {
    for (runner, _) in
        listed.iter().filter(|(runner, _)| state.slot_of_runner(host, **runner).is_none()).collect::<Vec<_>>()
    {
        state.tell(host, ToAgent::StopSlot(*runner));
    }
    for id in state.host(host).live.slots.clone() {
        let slot = state.slot(id);
        let Some(runner) = slot.runner else { continue };
        match (listed.get(&runner), slot.phase) {
            (None, _) => slot_faults::on_slot_ended(state, id, SlotEnd::Stopped)?,
            (Some(_), Phase::Stopping) if state.is_in_gang(id) => {}
            (Some(_), Phase::Stopping) => state.tell(host, ToAgent::StopSlot(runner)),
            (Some(true), Phase::Starting) => slots::on_slot_up(state, id)?,
            // A recall, or the news that a gate had opened, may have been lost.
            (Some(_), _) => {
                recall::recall(state, id, 0);
                slot_faults::on_gate(state, id, None)?;
            }
        }
    }
    Ok(())
}

/// Lets every app use a host that has joined, returned or changed. `is_new` if it has taken no work for a while.
pub(super) fn offer_host(state: &mut State, host: HostId, is_new: bool) -> Stored<()> {
    for module in state.modules().ids() {
        if state.app(state.module(module).app).status.has_ended() {
            continue;
        }
        slots::declare_slots_on(state, module, host)?;
        if is_new {
            join_progress(state, module, host)?;
        }
    }
    sync_slots_on(state, host)
}

pub(super) fn sync_slots_on(state: &mut State, host: HostId) -> Stored<()> {
    state.host(host).live.slots.clone().into_iter().try_for_each(|slot| slots::sync_slot(state, slot))
}

pub(crate) fn on_agent_gone(state: &mut State, peer: PeerId) -> Stored<()> {
    let Some(host) = state.host_of_peer(peer) else { return Ok(()) };
    state.drop_connection(host);
    if state.is_stopping() && host == HEAD {
        review::exit_after_jobs(state);
    }
    sync_slots_on(state, host)
}

fn disconnect(state: &mut State, host: HostId) {
    if let Some(peer) = state.drop_connection(host) {
        state.emit(Effect::Close(peer));
    }
}

pub(crate) fn on_goodbye(state: &mut State, peer: PeerId, host: HostId) -> Stored<()> {
    on_agent_gone(state, peer)?;
    state.emit(Effect::Close(peer));
    const WHY: &str = "its agent has stopped";
    lose_processes(state, host, WHY)?;
    lifecycle::settle_vtasks(state)?;
    // `h0` comes back with the server, and its disk with it. Another host has the host timeout to do the same.
    let holds_vtasks = || state.apps().values().any(|app| app.live.running_vtasks.by_host.contains_key(&host));
    if host == HEAD || state.may_come_back(host) && holds_vtasks() {
        return sync_slots_on(state, host);
    }
    lose_host(state, host, WHY)
}

/// The second half of the timeout counts from when the first is noticed. So a server that was itself held up, by a
/// slow disk or a paused machine, gives its hosts time to be heard.
pub(crate) fn on_host_silent(state: &mut State, id: HostId) -> Stored<()> {
    let Some(host) = state.hosts().get(&id).filter(|host| host.membership == Membership::Joined) else { return Ok(()) };
    let (half, heard) = (state.config().host_timeout / 2, host.live.last_heard);
    if heard + half > state.now() {
        state.set_timer(Timer::HostSilent(id), heard + half);
        return Ok(());
    }
    if host.live.missed_since.is_none_or(|missed| missed <= heard) {
        state.note_missed(id);
        state.set_timer(Timer::HostSilent(id), state.now() + half);
        return Ok(());
    }
    if state.is_shut_out(id) {
        return Ok(());
    }
    lose_host(state, id, &format!("it was silent for {} s", in_seconds(state.config().host_timeout)))
}

pub(crate) fn lose_host(state: &mut State, id: HostId, why: &str) -> Stored<()> {
    disconnect(state, id);
    if state.is_stopping() && id == HEAD {
        state.emit(Effect::Exit);
    }
    state.mark_lost(id);
    let text = format!("host {} is lost: {why}{}", state.host(id).name, state.machine_note(id));
    lose_processes(state, id, &text)?;
    lifecycle::settle_vtasks(state)?;
    scans::recover_vtasks(state, id)?;
    state.log(None, "host", "warn", text)?;
    sync_slots_on(state, id)
}

/// No one can say what ran. The first task of each slot is taken to have started, so that a task which takes its
/// host down at once is still counted, and one that must not repeat is not repeated.
fn lose_processes(state: &mut State, host: HostId, why: &str) -> Stored<()> {
    for slot in state.host(host).live.slots.clone() {
        let queue = &state.slot(slot).live.queue;
        let started =
            |attempt: &AttemptId| state.task_of(*attempt).is_some_and(|task| task.state == TaskState::Running);
        let is_one_run = state.module(state.slot(slot).module).live.spec.launch.batch_atomic;
        let presumed = match () {
            // A gang starts only on the engine's word.
            () if state.is_in_gang(slot) => 0,
            () if is_one_run => queue.len(),
            () => usize::from(!queue.iter().any(started)),
        };
        for attempt in queue.iter().take(presumed).copied().collect::<Vec<_>>() {
            state.on_started(attempt)?;
        }
        slots::put_slot_down(state, slot, why)?;
    }
    outputs::release_on_host(state, host, |_, _| true)
}

pub(crate) fn on_stop(state: &mut State) {
    state.begin_stopping();
    review::review_soon(state);
    if !state.is_head_up() {
        // An agent that is redialling still has tasks to end, and gets here within moments.
        let has_slots = state.host(HEAD).live.slots.iter().any(|slot| state.slot(*slot).runner.is_some());
        state
            .set_timer_no_later_than(Timer::StopOverdue, state.now() + if has_slots { 2 * SECOND } else { SECOND / 2 });
        return;
    }
    let graces = state.modules().values().filter_map(|module| module.live.spec.launch.grace_seconds);
    let grace = seconds(graces.fold(0.0, f64::max));
    state.set_timer_no_later_than(Timer::StopOverdue, state.now() + grace + STOP_PATIENCE);
    state.tell(HEAD, ToAgent::Shutdown);
}

/// A task that outlasts most of a host's life counts as lost, so that it does not use up allocations for ever.
pub(crate) fn is_lost_with_its_host(state: &State, host: HostId, outcome: Outcome, duration: Micros) -> bool {
    let lifetime = state.host(host).live.lifetime;
    outcome.cause == Cause::Interrupted && lifetime.is_some_and(|lifetime| duration > lifetime.length / 2)
}

/// A host that joins, returns or is undrained starts at its group's minimum, so that it stops no one.
pub(crate) fn join_progress(state: &mut State, id: ModuleId, host: HostId) -> Stored<()> {
    let rules = state.module(id).live.patterns.progress.len();
    if rules == 0 || !state.runs_on(id, host) {
        return Ok(());
    }
    state.track_progress(id, host)?;
    let own = state.module(id).live.progress[&host].0;
    let minimums = (0..rules).filter_map(|rule| feasibility::slowest_peer(state, id, host, rule));
    let count = minimums.map(|(least, _)| least).min().unwrap_or(own).max(own);
    state.set_semaphore(Owner::app(state.module(id).app), &state.progress_name(id, host), Some(count))
}
