//! Which handler takes each message of an agent.

use super::calls::Caller;
use super::{calls, follow};
use crate::ops::fleet::{hosts, learning, slot_faults, slots, usage};
use crate::ops::gangs;
use crate::ops::tasks::{outputs, recall, results};
use crate::ops::vtasks::{affinity, space};
use crate::state::{Effect, PeerId, State, Stored};
use scalebox_model::*;
use scalebox_protocol::{CodePart, FromAgent, FromServer, ToAgent};

pub(crate) fn on_agent_message(state: &mut State, peer: PeerId, message: FromAgent) -> Stored<()> {
    match (state.host_of_peer(peer), message) {
        (None, FromAgent::Hello(hello)) => hosts::on_hello(state, peer, *hello),
        (None, _) => Ok(()),
        (Some(host), message) => on_host_message(state, peer, host, message),
    }
}

fn on_host_message(state: &mut State, peer: PeerId, host: HostId, message: FromAgent) -> Stored<()> {
    state.note_heard(host);
    match message {
        FromAgent::Hello(_) => {}
        FromAgent::Heartbeat => state.emit_unawaited(Effect::Send(peer, FromServer::Agent(ToAgent::Heartbeat))),
        FromAgent::SlotImage(runner, image) => {
            with_slot(state, host, runner, |state, slot| state.set_slot_image(slot, image))?
        }
        FromAgent::SlotUp(runner) => with_slot(state, host, runner, slots::on_slot_up)?,
        FromAgent::SlotEnded(runner, end) => {
            with_slot(state, host, runner, |state, slot| slot_faults::on_slot_ended(state, slot, end))?;
            outputs::release_on_host(state, host, |of, _| of == runner)?;
        }
        FromAgent::HookOutput { runner, hook, output } => with_slot(state, host, runner, |state, slot| {
            state.set_hook_output(slot, hook, output);
            Ok(())
        })?,
        FromAgent::Gate(runner, wait) => {
            with_slot(state, host, runner, |state, slot| slot_faults::on_gate(state, slot, wait))?
        }
        FromAgent::MemberReady(attempt, port) => gangs::start::on_member_ready(state, host, attempt, port)?,
        FromAgent::Started(attempt) if state.holds_attempt(host, attempt) => state.on_started(attempt)?,
        FromAgent::Started(_) => {}
        FromAgent::OutputChunk { attempt, index, bytes } if state.holds_attempt(host, attempt) => {
            state.put_output_chunk(attempt, index, &bytes.0)?;
        }
        FromAgent::OutputChunk { .. } => {}
        FromAgent::LiveOutput(id, output) => follow::on_live_output(state, host, id, output),
        FromAgent::Syncing { attempts, duration_us } => results::on_syncing(state, host, attempts, duration_us)?,
        FromAgent::Finished(report) => results::on_finished(state, host, *report)?,
        FromAgent::Returned(attempts) => recall::on_given_back(state, host, attempts)?,
        FromAgent::Call { runner, attempt, call, used_vtask_dir } => {
            if let Some(attempt) = attempt.filter(|attempt| used_vtask_dir && state.holds_attempt(host, *attempt)) {
                affinity::note_vtask_files_at_call(state, attempt)?;
            }
            let slot = state.slot_of_runner(host, runner);
            slot.into_iter().for_each(|slot| state.note_slot_waits(slot));
            calls::on_call(state, Caller::on_host(peer, slot, attempt), call)?;
        }
        FromAgent::Cleaned(cleanup) => state.on_cleaned(host, cleanup),
        FromAgent::Evict(dirs) => dirs.into_iter().try_for_each(|dir| space::on_evict(state, host, dir))?,
        FromAgent::Resumable(dir, shortage) => space::on_resumable(state, host, dir, shortage)?,
        FromAgent::Usage { host: whole, slots } => usage::on_usage(state, host, whole, slots)?,
        FromAgent::Peaks(slots) => usage::on_peaks(state, host, slots),
        FromAgent::Memory { host: memory, tasks } => learning::on_memory(state, host, memory, tasks)?,
        FromAgent::FetchCode(runner) => on_fetch_code(state, peer, host, runner),
        FromAgent::Goodbye => hosts::on_goodbye(state, peer, host)?,
    }
    Ok(())
}

/// An agent that is turned away keeps its results and dials again.
pub(crate) fn turn_agent_away(state: &mut State, peer: PeerId, message: &FromAgent) {
    match message {
        FromAgent::Hello(hello) if state.is_stopping() && hello.name == HEAD_HOST => {
            for message in [hosts::welcome(state), ToAgent::Shutdown] {
                state.emit(Effect::Send(peer, FromServer::Agent(message)));
            }
        }
        FromAgent::Hello(_) | FromAgent::Goodbye => state.emit(Effect::Close(peer)),
        _ => {}
    }
}

fn with_slot(
    state: &mut State,
    host: HostId,
    runner: RunnerId,
    act: impl FnOnce(&mut State, SlotId) -> Stored<()>,
) -> Stored<()> {
    state.slot_of_runner(host, runner).map_or(Ok(()), |slot| act(state, slot))
}

fn on_fetch_code(state: &mut State, peer: PeerId, host: HostId, runner: RunnerId) {
    let module = state.slot_of_runner(host, runner).map(|slot| state.module(state.slot(slot).module));
    // Otherwise a task could have any directory of the head sent to its host. In a container, the code is its own.
    let is_named_by_a_task = |app| state.is_nested(app) && state.app(app).live.spec.submitter.container.is_none();
    let module = module.filter(|module| !is_named_by_a_task(module.app));
    match module.and_then(|module| module.live.spec.launch.code.as_ref()) {
        Some(code) => state.emit(Effect::ShipCode { peer, runner, directory: code.path.clone() }),
        None => state.tell(
            host,
            ToAgent::Code(runner, CodePart::Failed("the slot has ended, or a task has started its app".into())),
        ),
    }
}
