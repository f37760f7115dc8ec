//! What people change about a host.

use super::{hosts, learning, slots};
use crate::ops::provision::ssh;
use crate::ops::tasks::recall;
use crate::ops::vtasks::evacuation;
use crate::ops::{quarantine, services};
use crate::state::{Effect, FailureDomain, HEAD, Handled, Membership, State, Stored};
use scalebox_model::*;
use scalebox_placement::HOST_LABEL;
use scalebox_protocol::{FromServer, HostChange, Refusal, RefusalKind};
use std::collections::BTreeMap;

pub(crate) fn change_host(state: &mut State, name: &str, change: HostChange) -> Handled<()> {
    let id = state.find_host(name)?;
    match change {
        HostChange::Drain | HostChange::DrainAndMove => {
            state.edit_host(id).drained = true;
            for slot in state.host(id).live.slots.clone() {
                recall::recall(state, slot, 0);
            }
            hosts::sync_slots_on(state, id)?;
            if change == HostChange::DrainAndMove {
                evacuation::move_all(state, id)?;
            }
        }
        HostChange::Undrain => {
            let was_drained = std::mem::take(&mut state.edit_host(id).drained);
            hosts::offer_host(state, id, was_drained)?;
        }
        HostChange::Set(parameters) => {
            check_amounts(&parameters)?;
            set_parameters(state, id, parameters)?;
        }
        HostChange::Delete if id == HEAD || is_at_work(state, id) => {
            let way_out = if id == HEAD { "it is the server's own" } else { "drain it and let its tasks end first" };
            return Err(RefusalKind::Invalid.because(format!("host {name} cannot be deleted: {way_out}")).into());
        }
        HostChange::Delete => delete_host(state, id)?,
    }
    Ok(())
}

fn set_parameters(state: &mut State, id: HostId, parameters: BTreeMap<String, String>) -> Stored<()> {
    let host = state.edit_host(id);
    host.parameters.extend(parameters);
    host.parameters.retain(|_, value| !value.is_empty());
    state.book_host(id);
    learning::tell_of_capacity(state, id);
    state.reshape_for_devices(id);
    stop_unwelcome_slots(state, id);
    hosts::offer_host(state, id, false)
}

fn is_at_work(state: &State, id: HostId) -> bool {
    state.host_status(id) == HostStatus::Up && !(state.host(id).drained && state.attempts_on(id).is_empty())
}

fn delete_host(state: &mut State, id: HostId) -> Stored<()> {
    if let Some(peer) = state.host(id).live.peer {
        state.emit(Effect::Send(peer, FromServer::Refused("its host has been deleted".into())));
    }
    if state.host(id).membership == Membership::Joined {
        hosts::lose_host(state, id, "it was deleted")?;
    }
    for slot in state.host(id).live.slots.clone() {
        slots::remove_slot(state, slot)?;
    }
    for module in state.modules().ids() {
        quarantine::clear_domain(state, module, FailureDomain::Host(id))?;
    }
    for cleanup in state.cleanups_of(id) {
        state.on_cleaned(id, cleanup);
    }
    ssh::end_agent_of(state, id);
    state.remove_host(id);
    Ok(())
}

/// After `host set`: a slot whose `require` the host no longer meets finishes its task, and a replica moves.
fn stop_unwelcome_slots(state: &mut State, host: HostId) {
    let labels = state.labels_of(host);
    let is_unmet = |(label, values): (&String, &Vec<String>)| {
        label != HOST_LABEL && labels.get(label).is_none_or(|value| !values.contains(value))
    };
    for slot in state.host(host).live.slots.clone() {
        let module = state.slot(slot).module;
        if state.module(module).live.spec.needs.require.iter().any(is_unmet) {
            if state.is_service(module) { services::outdate(state, slot) } else { slots::stop_slot(state, slot) }
        }
    }
}

pub(super) fn check_amounts(parameters: &BTreeMap<String, String>) -> Result<(), Refusal> {
    let checked = parameters.iter().try_for_each(|(name, value)| check_host_parameter(name, value));
    checked.map_err(|message| RefusalKind::Invalid.because(message))
}
