//! Streams of start tasks. An app is not done while one is open, and not whole if one broke.

use crate::{Engine, Handled, PeerId, SECOND};
use scalebox_model::*;
use scalebox_protocol::{Change, InputState, Reply};

/// How long after a server's start a client may take to open its stream again.
pub(crate) const INPUT_GRACE: crate::Micros = 10 * SECOND;

impl Engine {
    pub(super) fn set_input(&mut self, peer: PeerId, id: AppId, input: InputId, state: InputState) -> Handled<()> {
        self.find_app(id)?;
        self.apps.live(&id).version += 1;
        match state {
            InputState::Broken(why) => self.break_input(id, input, why),
            InputState::Open => {
                let app = self.apps.edit(&id);
                app.broken_inputs.remove(&input);
                app.open_inputs.insert(input);
                self.directory.inputs.insert((id, input), peer);
            }
            // Submitting a list again is how a broken stream is made good.
            InputState::Closed => {
                let app = self.apps.edit(&id);
                if !app.inputs_beside_break.remove(&input) {
                    app.broken_inputs.clear();
                }
                app.open_inputs.remove(&input);
                self.directory.inputs.remove(&(id, input));
            }
        }
        Ok(())
    }

    /// The stream that this client holds open for the app.
    pub(super) fn input_of(&self, peer: PeerId, app: AppId) -> Option<InputId> {
        let mut streams = self.directory.inputs.range((app, InputId(0))..=(app, InputId(u64::MAX)));
        streams.find(|(_, owner)| **owner == peer).map(|((_, input), _)| *input)
    }

    /// A resent request changes nothing, but the stream that it opened now belongs to the new connection.
    pub(super) fn reattach_input(&mut self, peer: PeerId, change: &Change, reply: &Reply) {
        if let (Change::CreateApp { input: Some(input), .. }, Reply::Created { app, .. })
        | (Change::SetInput { app, input, state: InputState::Open }, _) = (change, reply)
        {
            let _deleted_since = self.set_input(peer, *app, *input, InputState::Open);
        }
    }

    fn break_input(&mut self, id: AppId, input: InputId, why: String) {
        self.directory.inputs.remove(&(id, input));
        self.apps.live(&id).version += 1;
        let app = self.apps.edit(&id);
        app.open_inputs.remove(&input);
        app.broken_inputs.insert(input, why);
        app.inputs_beside_break = app.open_inputs.clone();
    }

    pub(crate) fn on_client_gone(&mut self, peer: PeerId) {
        self.watchers.forget(peer);
        self.followers.forget(peer);
        let streams: Vec<_> =
            self.directory.inputs.iter().filter(|(_, owner)| **owner == peer).map(|(stream, _)| *stream).collect();
        for (app, input) in streams {
            self.break_input(app, input, "its command ended before the end of its input".into());
        }
    }

    pub(crate) fn break_orphaned_inputs(&mut self) {
        for app in self.apps.ids() {
            for input in self.apps[&app].open_inputs.clone() {
                if !self.directory.inputs.contains_key(&(app, input)) {
                    self.break_input(app, input, "its command did not come back after the server restarted".into());
                }
            }
        }
    }
}
