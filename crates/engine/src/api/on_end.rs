//! Running an app's `on_end` once each time that it comes to rest.

use super::outcome;
use crate::ops::apps::{archive, status};
use crate::state::{EndCommand, Micros, Rest, SECOND, State, Stored, Timer};
use scalebox_model::*;

const TAG: &str = "on_end";
/// An app may look stalled for a moment, as while a host that it waits for is joining.
const SHORTEST_STALL: Micros = 2 * SECOND;
const MOST_COMMANDS: usize = 32;
/// With more apps than this, each is looked at less often.
const LOOKS_PER_SECOND: usize = 100;

/// Its tasks' moves set the timer. What else ends a wait or makes it hopeless is found by looking again.
pub(crate) fn review(state: &mut State, id: AppId) -> Stored<()> {
    let app = state.app(id);
    let Some(run) = app.live.spec.on_end.clone() else { return Ok(()) };
    if state.is_stopping() || app.status == AppStatus::Initial {
        return Ok(());
    }
    let (last, is_at_work) = (app.rest, !super::stalls::nothing_runs(state, id) && app.live.leased_tasks > 0);
    let awaits_input = app.live.open_tasks == 0 && !app.open_inputs.is_empty() && !app.status.has_ended();
    let is_empty = !app.status.has_ended() && !outcome::has_had_tasks(state, id);
    let has_service = app.modules.iter().any(|module| state.is_service(*module));
    let rest = Rest { outcome: outcome::outcome(state, id)?, attempts: state.recorded_attempts(id) };
    let lasted = state.now() - state.note_standing(id, rest);
    let must_wait = match rest.outcome {
        AppOutcome::Running if is_at_work || awaits_input => return Ok(()),
        AppOutcome::Running => true,
        // Its first tasks have yet to come.
        AppOutcome::Succeeded | AppOutcome::Stalled if is_empty && !has_service => return Ok(()),
        AppOutcome::Stalled if lasted < SHORTEST_STALL => true,
        _ => is_news(rest, last) && state.running_end_commands() >= MOST_COMMANDS,
    };
    if must_wait {
        let pause = state.apps().len().div_ceil(LOOKS_PER_SECOND) as Micros * SECOND;
        state.set_timer(Timer::Rest(id), state.now() + pause);
        return Ok(());
    }
    if is_news(rest, last) {
        let spec = &state.app(id).live.spec;
        let (app_name, submitter) = (spec.name.clone(), spec.submitter.clone());
        state.start_end_command(EndCommand { app: id, app_name, outcome: rest.outcome, run, submitter });
        state.log(Some(id), TAG, "info", format!("on_end starts with APP_OUTCOME={}", rest.outcome))?;
        state.set_rest(id, rest);
    }
    status::erase_variables_at_rest(state, id)
}

/// A person who dismisses the failures of an app at rest has not made it work again.
fn is_news(rest: Rest, last: Option<Rest>) -> bool {
    let is_dismissal = |last: Rest| (last.outcome, rest.outcome) == (AppOutcome::Failed, AppOutcome::Succeeded);
    last.is_none_or(|last| last.attempts != rest.attempts || last.outcome != rest.outcome && !is_dismissal(last))
}

pub(crate) fn on_result(state: &mut State, app: AppId, result: Result<(), String>) -> Stored<()> {
    state.note_end_command_done();
    if state.is_read_only() || !state.apps().contains_key(&app) && archive::archived_view(state, app)?.is_none() {
        return Ok(());
    }
    match result {
        Ok(()) => state.log(Some(app), TAG, "info", "on_end has succeeded".into()),
        Err(cause) => state.log(Some(app), TAG, "error", format!("on_end has failed: {cause}")),
    }
}
