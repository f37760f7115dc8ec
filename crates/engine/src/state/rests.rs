//! The times at which an app with an `on_end` has come to rest, and the commands that run for them.

use super::{Effect, Micros, State};
use scalebox_model::*;
use serde::{Deserialize, Serialize};

/// How an app stood when it came to rest. The count of its attempts tells one rest from the next.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rest {
    pub outcome: AppOutcome,
    pub attempts: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EndCommand {
    pub app: AppId,
    pub app_name: String,
    pub outcome: AppOutcome,
    pub run: Run,
    pub submitter: Submitter,
}

impl State {
    pub fn running_end_commands(&self) -> usize {
        self.catalog.running_end_commands
    }

    /// Since when the app has stood so, as far as it has been looked at.
    pub fn note_standing(&mut self, app: AppId, rest: Rest) -> Micros {
        let seen = &mut self.catalog.apps.live(&app).seen;
        seen.insert(seen.filter(|(before, _)| *before == rest).unwrap_or((rest, self.now))).1
    }

    pub fn set_rest(&mut self, app: AppId, rest: Rest) {
        self.catalog.apps.edit(&app).rest = Some(rest);
    }

    pub fn start_end_command(&mut self, command: EndCommand) {
        self.catalog.running_end_commands += 1;
        self.emit(Effect::RunEndCommand(Box::new(command)));
    }

    /// It may have been started before the engine was last loaded.
    pub fn note_end_command_done(&mut self) {
        self.catalog.running_end_commands = self.catalog.running_end_commands.saturating_sub(1);
    }
}
