//! The rules on whether a host and a slot are in working order.

use super::Gate;
use crate::state::{Candidate, Lane, Membership, State};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind};

pub(super) fn host_gate(state: &State, candidate: Candidate) -> Gate {
    match state.host_status(candidate.host) {
        HostStatus::Up => Ok(()),
        status => Err(Wait::HostDown { host: state.host(candidate.host).name.clone(), status }),
    }
}

/// A vtask that has started may finish on a drained host, if it cannot go elsewhere. In an app that uses
/// `skip_draining_host`, that setting alone decides.
pub(super) fn drain_gate(state: &State, candidate: Candidate, lane: &Lane) -> Gate {
    let host = state.host(candidate.host);
    let may_finish = || {
        let module = state.module(candidate.module);
        // Its lender has started, and cannot end without it.
        if state.is_nested(module.app) {
            return true;
        }
        if state.app(module.app).live.spec.modules.iter().any(|spec| spec.slots.skip_drained_hosts) {
            return !module.live.spec.slots.skip_drained_hosts;
        }
        lane.admitted && (lane.target.is_bound() || !super::has_other_host(state, candidate.module, candidate.host))
    };
    if host.drained && !may_finish() { Err(Wait::HostDrained { host: host.name.clone() }) } else { Ok(()) }
}

/// The candidate's slot. For a new slot, the module's others on the host: what holds them would hold it too.
fn judged_slots(state: &State, candidate: Candidate) -> impl Iterator<Item = SlotId> {
    let siblings = if candidate.slot.is_none() { state.slots_on_host(candidate.module, candidate.host) } else { &[] };
    candidate.slot.into_iter().chain(siblings.iter().copied())
}

pub(super) fn slot_gate(state: &State, candidate: Candidate, lane: &Lane) -> Gate {
    judged_slots(state, candidate).try_for_each(|id| {
        let slot = state.slot(id);
        if slot.is_off {
            return Err(Wait::SlotOff { slot: id });
        }
        if let Some(reason) = &slot.error {
            return Err(Wait::SlotError { reason: reason.clone() });
        }
        if let Some(reason) = slot.live.stats.shortage.as_ref().filter(|_| state.is_resting(id)) {
            return Err(Wait::Shortage { reason: reason.clone() });
        }
        let lost_member = slot.lost_member.and_then(|host| state.hosts().get(&host));
        match (lost_member, &slot.live.gate) {
            (Some(host), _) if !lane.admitted && host.membership == Membership::Lost => {
                Err(Wait::HostDown { host: host.name.clone(), status: HostStatus::Lost })
            }
            (_, None | Some(Wait::Check { .. })) => Ok(()),
            (_, Some(wait)) => Err(wait.clone()),
        }
    })
}

/// A slot whose `check.sh` has said no takes a task only to ask again. No new slot is started beside it, unless for a
/// gang, which cannot ask again without all of its members.
pub(super) fn check_script_gate(state: &State, candidate: Candidate, lane: &Lane) -> Gate {
    let may_ask = || candidate.slot.is_some() || state.members(candidate.module, &lane.request) > 1;
    judged_slots(state, candidate).map(|id| &state.slot(id).live).try_for_each(|slot| match &slot.gate {
        Some(wait @ Wait::Check { .. }) if !(slot.may_check && may_ask()) => Err(wait.clone()),
        _ => Ok(()),
    })
}

pub(crate) fn check_listening(state: &State) -> Result<(), Refusal> {
    let message = "the server does not listen on the network, so no agent could join it: \
            run `scalebox server stop`, and then `scalebox server start --listen 0.0.0.0:7070`";
    state.config().server.listen.as_ref().map(drop).ok_or_else(|| RefusalKind::Invalid.because(message))
}
