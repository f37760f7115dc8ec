//! Creating more semaphores than one turn can, and still all or none. They are checked and stored in pieces under an
//! owner that no request can name, and move to their own once the list is accepted.

use super::group_names::stored_name;
use super::values;
use super::values::NAMES_TRACED;
use crate::state::{Handled, Owner, StagedList, State, Stored};
use scalebox_model::*;
use scalebox_protocol::Scope;
use std::collections::BTreeMap;

const STAGED: Owner = Owner { app: AppId(0), vtask: VtaskId(i64::MAX as u64) };

/// No other list may be staged.
pub(crate) fn begin(state: &mut State, scope: Scope) -> Handled<()> {
    let owner = values::owner_of(state, scope)?;
    state.edit_meta().staged_list = Some(StagedList {
        apps: [owner.app].into(),
        vtasks: [owner.vtask].into(),
        semaphores: Some((scope, owner)),
        ..StagedList::default()
    });
    Ok(())
}

/// `created` gathers the first of those that are new.
pub(crate) fn stage(
    state: &mut State,
    owner: Owner,
    piece: &[(String, i64)],
    conflict: Option<ConflictAction>,
    created: &mut BTreeMap<String, i64>,
) -> Handled<()> {
    let piece: Vec<_> = piece.iter().map(|(name, value)| (stored_name(state, owner, name), *value)).collect();
    let names: Vec<_> = piece.iter().map(|(name, _)| name.as_str()).collect();
    names.iter().try_for_each(|name| values::check_name(name))?;
    let mut existing = state.store().semaphores_named(owner, &names)?;
    existing.extend(state.store().semaphores_named(STAGED, &names)?);
    for (name, value) in values::wanted_semaphores(&existing, piece, conflict)? {
        state.store_mut().put_semaphore(STAGED, &name, Some(value))?;
        if created.contains_key(&name) || created.len() < NAMES_TRACED && !existing.contains_key(&name) {
            created.insert(name, value);
        }
    }
    Ok(())
}

/// Moves the next ones to `owner`, or with None drops them. Says whether they were the last.
pub(crate) fn do_piece(state: &mut State, owner: Option<Owner>) -> Stored<bool> {
    let limit = state.rows_per_piece();
    let piece = state.store().first_semaphores(STAGED, "", limit)?;
    for (name, _) in &piece {
        state.store_mut().put_semaphore(STAGED, name, None)?;
    }
    if let Some(owner) = owner.filter(|owner| *owner == Owner::SERVER || state.apps().contains_key(&owner.app)) {
        piece.iter().try_for_each(|(name, value)| state.create_semaphore(owner, name, *value))?;
    }
    Ok(piece.len() < limit)
}
