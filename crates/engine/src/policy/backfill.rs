//! Which tasks may borrow room that is held for another.

use crate::feasibility;
use crate::state::{Micros, Size, State};
use scalebox_model::*;
use std::collections::BTreeMap;

/// Whether the module has ready tasks that may have time limits.
pub(crate) fn may_borrow(state: &State, id: ModuleId) -> bool {
    state.has_ready(id) && (state.is_mixed(id) || state.time_limit(id, &TaskRequest::default()).is_some())
}

/// Each host whose held room is lent, and until when.
pub(crate) fn loans(state: &State, hosts: impl Iterator<Item = HostId>) -> Vec<(HostId, Micros)> {
    let mut starts = BTreeMap::new();
    let lent = hosts.filter_map(|host| {
        let holders = state.holders_of(host);
        let of_holders =
            holders.map(|holder| *starts.entry(holder).or_insert_with(|| feasibility::expected_start(state, holder)));
        Some((host, of_holders.min()??))
    });
    lent.filter(|(_, until)| *until > state.now()).collect()
}

/// By when a task of this size must start to have ended by `until`. None if it cannot, or if its slot would keep the room.
pub(crate) fn latest_start(state: &State, id: ModuleId, size: &Size, until: Micros) -> Option<Micros> {
    let gives_room_back = state.is_elastic(id) || !size.request.resources().is_empty();
    let limit = state.time_limit(id, &size.request).filter(|_| gives_room_back)?;
    until.checked_sub(limit).filter(|latest| *latest > state.now())
}
