//! Streams of start tasks. An app is not done while one is open, and not whole if one broke.

use super::nesting;
use crate::state::{Handled, PeerId, State, Stored};
use scalebox_model::*;
use scalebox_protocol::InputState;

pub(crate) fn set_input(state: &mut State, peer: PeerId, id: AppId, input: InputId, change: InputState) -> Handled<()> {
    state.find_app(id)?;
    match change {
        InputState::Broken(why) => break_input(state, id, input, why)?,
        InputState::Open => {
            let app = state.edit_app(id);
            app.broken_inputs.remove(&input);
            app.open_inputs.insert(input);
            // A task calls through its agent, whose connection may break and come back while the task goes on.
            state.set_input_owner(id, input, Some(peer).filter(|_| !state.is_nested(id)));
        }
        // Submitting a list again is how a broken stream is made good.
        InputState::Closed => {
            let app = state.edit_app(id);
            if !app.inputs_beside_break.remove(&input) {
                app.broken_inputs.clear();
            }
            app.open_inputs.remove(&input);
            state.set_input_owner(id, input, None);
        }
    }
    Ok(())
}

fn break_input(state: &mut State, id: AppId, input: InputId, why: String) -> Stored<()> {
    state.set_input_owner(id, input, None);
    let is_attended = state.app(id).live.spec.attended;
    let app = state.edit_app(id);
    app.open_inputs.remove(&input);
    if is_attended && app.status.has_ended() {
        return Ok(());
    }
    app.broken_inputs.insert(input, why);
    app.inputs_beside_break = app.open_inputs.clone();
    if is_attended { nesting::end_app(state, id, AppStatus::Cancelled) } else { Ok(()) }
}

pub(crate) fn on_client_gone(state: &mut State, peer: PeerId) -> Stored<()> {
    state.forget_client(peer);
    let streams: Vec<_> =
        state.inputs().iter().filter(|(_, owner)| **owner == peer).map(|(stream, _)| *stream).collect();
    for (app, input) in streams {
        break_input(state, app, input, "its command ended before the end of its input".into())?;
    }
    Ok(())
}

pub(crate) fn break_orphaned_inputs(state: &mut State) -> Stored<()> {
    for app in state.apps().ids() {
        for input in state.app(app).open_inputs.clone() {
            if !state.inputs().contains_key(&(app, input)) && !state.is_nested(app) {
                break_input(state, app, input, "its command did not come back after the server restarted".into())?;
            }
        }
    }
    Ok(())
}
