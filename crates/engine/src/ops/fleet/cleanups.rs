//! Deletions that an agent must do after a commit. Each is stored, and sent until the agent confirms it.

use crate::state::{PendingCleanup, State, Stored, StoredCleanup};
use scalebox_model::*;
use scalebox_protocol::{Cleanup, Removal, ToAgent};

/// `removed-files.txt` of an attempt that has succeeded. A vtask keeps what a restart would need.
pub(crate) fn take_removals(state: &mut State, attempt: AttemptId, host: HostId, removals: Vec<Removal>) -> Stored<()> {
    let Some(mut task) = state.task_of(attempt).filter(|_| !removals.is_empty()).cloned() else { return Ok(()) };
    let (scratch, inputs): (Vec<_>, _) = removals.into_iter().partition(|removal| removal.in_scratch);
    let paths = |removals: Vec<Removal>| removals.into_iter().map(|removal| removal.path.0).collect::<Vec<_>>();
    if !scratch.is_empty() {
        clean(state, host, task.app, StoredCleanup::Paths(paths(scratch)));
    }
    match task.vtask {
        _ if inputs.is_empty() => {}
        None => clean(state, host, task.app, StoredCleanup::Paths(paths(inputs))),
        Some(vtask) => {
            state.vtask_mut(vtask)?.has_leftovers = true;
            task.extra.held_removals = Some((host, paths(inputs)));
            state.save_task(task)?;
        }
    }
    Ok(())
}

pub(crate) fn clean(state: &mut State, host: HostId, app: AppId, what: StoredCleanup) {
    if state.hosts().contains_key(&host) {
        let id = state.add_cleanup(PendingCleanup { host, app, what });
        send_cleanup(state, id);
    }
}

pub(super) fn send_cleanup(state: &mut State, id: CleanupId) {
    let cleanup = &state.cleanups()[&id];
    let what = match cleanup.what.clone() {
        StoredCleanup::Paths(paths) => Cleanup::Paths(paths.into_iter().map(Text).collect()),
        StoredCleanup::Other(what) => what,
    };
    state.tell(cleanup.host, ToAgent::Clean(id, what));
}
