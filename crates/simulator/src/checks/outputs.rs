//! An output has one attempt at a time, and what an attempt may have written is never taken for raw data.

use super::{Check, Checked, ensure};
use crate::world::World;
use scalebox_engine::Store;
use scalebox_model::*;
use scalebox_protocol::{Assignment, Origin, SlotSpec};
use std::collections::BTreeMap;

/// By module and body, which in the workloads give the paths: the last attempt that has started on them.
#[derive(Default)]
pub struct Writers(BTreeMap<(String, Text), AttemptId>);

impl Writers {
    pub fn note_spawn(&mut self, slot: &SlotSpec, task: &Assignment) {
        if task.claim.is_some() {
            self.0.insert((slot.module_name.clone(), task.body.clone()), task.attempt);
        }
    }
}

impl World {
    /// A restored state knows nothing of the attempts since its backup.
    pub(super) fn check_claim(&mut self, runner: RunnerId, task: &Assignment) -> Checked {
        let Some(claim) = task.claim.as_ref().filter(|_| !self.ledger.has_restored) else { return Ok(()) };
        let slot = self.agents.iter().flat_map(|agent| agent.slots()).find(|slot| slot.runner == runner);
        let writer = slot.and_then(|slot| self.ledger.writers.0.get(&(slot.module_name.clone(), task.body.clone())));
        let (Some(&writer), attempt) = (writer, task.attempt) else { return Ok(()) };
        // An agent notices a cut a little later than the server, if it was the last to hear something.
        let mut heard = self.agents.iter().filter(|agent| agent.peer().is_some_and(|peer| !self.net.is_cut(peer)));
        let is_at_work = heard.any(|agent| agent.runs_in_contact(writer));
        ensure!(!is_at_work, Check::Outputs, "attempt {attempt} gets the outputs that attempt {writer} is writing");
        let is_known = !claim.origins.contains(&Origin::Unknown);
        ensure!(is_known, Check::Outputs, "attempt {attempt} is not told that attempt {writer} has had its outputs");
        self.net.count(if claim.last_success.is_some() {
            "a success is offered for reuse"
        } else {
            "an output is made again"
        });
        Ok(())
    }

    pub(super) fn check_outputs_are_free(&self) -> Checked {
        let holds = self.server.disk.writer().documents("output_holds")?;
        ensure!(holds.is_empty(), Check::NoLeak, "outputs are still held: {holds:?}");
        Ok(())
    }
}
