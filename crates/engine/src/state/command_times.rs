//! How long a command's slots and tasks have lately taken, in whichever app. A module that has run nothing goes by it.

use super::{Micros, State};
use scalebox_model::*;
use std::collections::BTreeMap;

/// Past this many commands all are forgotten. That costs only time.
const MOST_COMMANDS: usize = 4_096;

#[derive(Clone, Copy, Default)]
pub(crate) struct CommandTimes {
    pub slot_start: Micros,
    pub mean_run: Option<Micros>,
}

/// By a hash of all that a slot is launched with.
pub(super) type TimesByCommand = BTreeMap<u64, CommandTimes>;

impl State {
    fn command_of(&self, id: ModuleId) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&postcard::to_stdvec(&self.module(id).live.spec.launch).expect("plain data"))
    }

    pub fn command_times(&self, id: ModuleId) -> CommandTimes {
        self.catalog.command_times.get(&self.command_of(id)).copied().unwrap_or_default()
    }

    /// For a slot that has just come up.
    pub(super) fn note_start_time(&mut self, id: SlotId) {
        let (command, took) = (self.command_of(self.slot(id).module), self.now - self.slot(id).live.started);
        let times = &mut self.catalog.command_times;
        if times.len() >= MOST_COMMANDS {
            times.clear();
        }
        times.entry(command).or_default().slot_start = took;
    }

    pub(super) fn share_mean_run(&mut self, id: ModuleId) {
        let (command, mean_run) = (self.command_of(id), self.module(id).live.mean_run);
        self.catalog.command_times.entry(command).and_modify(|times| times.mean_run = mean_run);
    }

    /// Until then the tasks that the module's slots hold ahead are no reason for a further slot.
    pub fn keep_tasks_ahead(&mut self, id: ModuleId, until: Micros) {
        self.catalog.modules.live(&id).slots.keep_tasks_until = until;
    }
}
