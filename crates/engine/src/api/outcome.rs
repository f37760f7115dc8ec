//! How an app's work stands, in one word.

use super::{explain, problems, stalls, watch};
use crate::state::{Phase, State, Stored, TaskState};
use scalebox_model::*;

pub(super) fn outcome(state: &State, id: AppId) -> Stored<AppOutcome> {
    let app = state.app(id);
    if !watch::is_settled(state, id) {
        let is_stalled = may_be_stalled(state, id) && stalls::is_stalled(state, id, &explain::waiting_in(state, id)?)?;
        return Ok(if is_stalled { AppOutcome::Stalled } else { AppOutcome::Running });
    }
    let has_failures = app.modules.iter().any(|module| state.module(*module).count(TaskState::Failed) > 0);
    if has_failures || !problems::problems(state, id)?.is_empty() {
        return Ok(AppOutcome::Failed);
    }
    if has_had_tasks(state, id) || app.status.has_ended() {
        return Ok(AppOutcome::Succeeded);
    }
    let services: Vec<_> = app.modules.iter().copied().filter(|module| state.is_service(*module)).collect();
    let is_served = |module: &ModuleId| {
        let mut slots = state.module(*module).live.slots.by_index.values();
        slots.any(|slot| state.slot(*slot).phase != Phase::Down || state.is_resting(*slot))
    };
    Ok(match app.status {
        AppStatus::Running if services.is_empty() => AppOutcome::Succeeded,
        AppStatus::Running if services.iter().any(is_served) => AppOutcome::Running,
        _ => AppOutcome::Stalled,
    })
}

/// Only for such an app does the outcome take a look at every host.
pub(super) fn may_be_stalled(state: &State, id: AppId) -> bool {
    stalls::nothing_runs(state, id) && !state.app(id).status.has_ended() && !watch::is_settled(state, id)
}

pub(super) fn has_had_tasks(state: &State, id: AppId) -> bool {
    state.app(id).modules.iter().any(|module| state.module(*module).shown_counts().total() > 0)
}
