//! A SLOT-BOUND head's counters, `slot_vtask_size:MODULE:INDEX`, also answer to `group_vtask_size:MODULE:INDEX`.
//! Only the first name is stored.

use crate::state::{Owner, State, Stored};
use scalebox_model::*;

const STORED_KIND: &str = "slot_vtask_size";
pub(super) const SECOND_KIND: &str = "group_vtask_size";

/// The names of the owner's SLOT-BOUND heads. Only an app has any.
fn group_heads(state: &State, owner: Owner) -> impl Iterator<Item = &str> {
    let app = state.apps().get(&owner.app).filter(|_| owner == Owner::app(owner.app));
    let modules = app.into_iter().flat_map(|app| &app.live.spec.modules);
    modules
        .filter(|spec| spec.admission.vtask_role == Some(VtaskRole::Head) && spec.routing.mode == DistMode::SlotBound)
        .map(|spec| spec.name.as_str())
}

/// The name under which the semaphore is stored.
pub(crate) fn stored_name(state: &State, owner: Owner, name: &str) -> String {
    let rest = name.strip_prefix(':').unwrap_or(name).strip_prefix(SECOND_KIND);
    match rest.and_then(|rest| rest.strip_prefix(':')?.split_once(':')) {
        Some((module, _)) if group_heads(state, owner).any(|head| head == module) => {
            name.replacen(SECOND_KIND, STORED_KIND, 1)
        }
        _ => name.into(),
    }
}

/// Every such counter and twin, under its second name.
pub(super) fn counters(state: &State, owner: Owner) -> Stored<Vec<(String, i64)>> {
    let mut counters = Vec::new();
    for head in group_heads(state, owner) {
        for twin in ["", ":"] {
            let stored = state.store().semaphores(owner, &format!("{twin}{STORED_KIND}:{head}:"))?;
            counters
                .extend(stored.into_iter().map(|(name, value)| (name.replacen(STORED_KIND, SECOND_KIND, 1), value)));
        }
    }
    Ok(counters)
}
