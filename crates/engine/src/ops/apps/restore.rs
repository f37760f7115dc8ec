//! What a state that comes back from a backup must not take at its word.

use super::unrepeatable;
use crate::ops::tasks::{results, staging};
use crate::ops::vtasks::{lifecycle, recovery};
use crate::state::{ListPhase, State, Stored};
use scalebox_model::*;
use std::collections::BTreeSet;

/// For a restored state. A token that `replaced` revoked stays so, and its ids are not given again: hosts may still
/// hold attempts, runners and directories under them, and other services may know a task by its id.
pub(crate) fn succeed(state: &mut State, replaced: &State) -> Stored<()> {
    let revoked: BTreeSet<_> =
        replaced.tokens().values().filter(|token| token.revoked).map(|token| &token.fingerprint).collect();
    for token in state.tokens().ids() {
        let token = state.tokens_mut().edit(&token);
        token.revoked |= revoked.contains(&token.fingerprint);
    }
    // A list that was undecided in the backup may have been accepted since, and its tasks have run.
    let rejected = state.staged_list().filter(|list| list.phase == ListPhase::Rejected);
    let last_task = rejected.map_or(TaskId(state.meta().last_ids.task), |list| list.after);
    while state.staged_list().is_some() {
        staging::do_piece(state)?;
    }
    let (ids, given) = (&mut state.edit_meta().last_ids, &replaced.meta().last_ids);
    for (last, given) in [
        (&mut ids.app, given.app),
        (&mut ids.task, given.task),
        (&mut ids.attempt, given.attempt),
        (&mut ids.vtask, given.vtask),
        (&mut ids.slot, given.slot),
        (&mut ids.runner, given.runner),
        (&mut ids.cleanup, given.cleanup),
    ] {
        *last = given.max(*last);
    }
    // A job that was submitted since may still join. Its name must not pass for that of a host added by hand.
    for (cluster, pool) in replaced.pools().iter() {
        if state.pools().contains_key(cluster) {
            state.pools_mut().edit(cluster).names.extend(pool.names.iter().cloned());
        }
    }
    unrepeatable::fail_unfinished(state)?;
    unrepeatable::guard_later_runs(state, replaced, last_task)?;
    lifecycle::settle_vtasks(state)?;
    recovery::recover_restored_vtasks(state)?;
    // An attempt may still run, but the calls that it has made since the backup are gone, so its success must not count.
    for attempt in BTreeSet::from_iter(state.attempts().keys().copied()) {
        results::interrupt(state, attempt, recovery::RESTORED)?;
    }
    lifecycle::settle_vtasks(state)
}
