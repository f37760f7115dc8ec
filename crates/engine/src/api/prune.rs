//! `app prune`: deleting the apps that have been at rest for long, a few at a time.

use super::{outcome, views};
use crate::ops::apps::{archive, status};
use crate::state::{State, Stored, Timer, seconds};
use scalebox_model::*;
use scalebox_protocol::{AppView, PruneRule, Pruned, PrunedApp};

/// Deleting an app takes about as long as writing this many rows.
const ROWS_PER_APP: usize = 25;

pub(super) fn prune(state: &mut State, rule: PruneRule, after: AppId) -> Stored<Pruned> {
    let cutoff = WallTime(state.wall().0.saturating_sub_unsigned(seconds(rule.older_than_seconds)));
    let is_due = |app: &AppView| {
        let has_ended = app.outcome == AppOutcome::Succeeded || rule.failed && app.outcome == AppOutcome::Failed;
        has_ended && app.last_active.0 <= cutoff
    };
    let (mut pruned, mut budget) = (Pruned::default(), state.rows_per_piece());
    for id in (after.0..state.meta().last_ids.app).map(|before| AppId(before + 1)) {
        if budget == 0 {
            pruned.next = Some(AppId(id.0 - 1));
            break;
        }
        budget -= 1;
        let view = match state.apps().contains_key(&id) {
            true if is_in_use(state, id) => None,
            true => Some(views::app_view(state, id)?),
            false => archive::archived_view(state, id)?,
        };
        let Some(AppView { name, outcome, size_bytes, .. }) = view.filter(is_due) else { continue };
        pruned.apps.push(PrunedApp { id, name, outcome, size_bytes });
        if !rule.dry_run {
            archive::unarchive(state, id)?;
            status::delete_app(state, id)?;
            budget = budget.saturating_sub(ROWS_PER_APP);
        }
    }
    Ok(pruned)
}

/// Whatever the outcome of its tasks, it serves others, waits for more or owes its `on_end`.
fn is_in_use(state: &State, id: AppId) -> bool {
    let app = state.app(id);
    let stays_up = |id: &ModuleId| state.is_service(*id) || state.module(*id).live.spec.launch.options.always_running;
    let goes_on = state.is_nested(id) || !app.open_inputs.is_empty() || app.modules.iter().any(stays_up);
    goes_on && !app.status.has_ended() || state.timers().is_set(Timer::Rest(id)) || outcome::may_be_stalled(state, id)
}
