//! What a task lends to an app that it starts.

use crate::{AttemptId, GPU, Grant, OsText, RunnerId, TaskId};
use serde::{Deserialize, Serialize};

/// The engine sets it on a nested app, which runs on the attempt's host, claims nothing, and ends with the attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loan {
    pub task: TaskId,
    pub attempt: AttemptId,
}

/// How the command that started a nested app saw its container. The app's slots get containers like that one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerView {
    /// The lender's, whose `WORK_DIR` they see at the same path.
    pub runner: RunnerId,
    pub working_dir: OsText,
    pub environment: Vec<(OsText, OsText)>,
}

impl Grant {
    /// For a share that lists all of the lender's devices: the slot with this number takes its turn among them.
    pub fn for_slot(&self, seq: u32) -> Self {
        let each = self.resources.get(GPU).map_or(0, |gpus| gpus.rounded_up() as usize);
        let devices = self.devices.iter().cycle().skip(seq as usize * each).take(each).cloned().collect();
        Self { devices, ..self.clone() }
    }
}
