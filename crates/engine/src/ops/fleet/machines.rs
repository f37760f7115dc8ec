//! Health belongs to the machine. A name such as `n2` may serve one machine after another, and a machine may return
//! under another name.

use super::slot_faults;
use crate::ops::quarantine;
use crate::state::{FailureDomain, Membership, State, Stored, machine_key};
use scalebox_model::*;
use scalebox_protocol::Hello;

/// For a host that is about to be filled from this `Hello`. If that is another machine's, it starts with a clean record.
pub(super) fn leave_name(state: &mut State, host: HostId, hello: &Hello) -> Stored<()> {
    let key = machine_key(&hello.labels, hello.machine);
    let is_its_old_name = |other: &HostId| {
        *other != host && state.host(*other).membership == Membership::Lost && state.host(*other).machine_key() == key
    };
    let old_names = if state.suspicious().is_empty() { Vec::new() } else { state.hosts().ids() };
    for other in Vec::from_iter(old_names.into_iter().filter(is_its_old_name)) {
        put_quarantines_by(state, other);
    }
    if state.host(host).machine == 0 || state.host(host).machine_key() == key {
        return Ok(());
    }
    put_quarantines_by(state, host);
    for module in state.modules().ids() {
        quarantine::clear_domain(state, module, FailureDomain::Host(host))?;
    }
    state
        .host(host)
        .live
        .slots
        .clone()
        .into_iter()
        .try_for_each(|slot| slot_faults::recover_slot(state, slot).map(drop))
}

fn put_quarantines_by(state: &mut State, host: HostId) {
    for module in state.suspicious().clone() {
        state.put_quarantine_by(module, host);
    }
}

/// The host's machine gets back the quarantines that it had under any name.
pub(super) fn take_name(state: &mut State, host: HostId) {
    for module in state.modules().ids() {
        state.resume_quarantine(module, host);
    }
}
