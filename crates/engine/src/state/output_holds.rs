//! Which attempt has which output paths. An attempt keeps them until its host says that it has ended, or is lost,
//! even if its task has been taken from it or its app has been deleted.

use super::{State, StateChange, Store, Stored, Table, is_default};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Bound;

#[derive(Default)]
pub(crate) struct OutputHolds {
    /// One record for each runner, so that a commit writes few however many tasks it hands out.
    by_runner: Table<RunnerId, RunnerHolds>,
    runners: BTreeMap<AttemptId, RunnerId>,
    holders: BTreeMap<String, AttemptId>,
}

#[derive(Serialize, Deserialize)]
struct RunnerHolds {
    host: HostId,
    holds: BTreeMap<AttemptId, OutputHold>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct OutputHold {
    pub task: TaskId,
    /// Full paths, in the order of the task's outputs.
    pub paths: Vec<String>,
    /// Which of them had no record before this attempt.
    #[serde(skip_serializing_if = "is_default")]
    pub new: Vec<usize>,
    /// Some have the records of other outputs inside them.
    #[serde(skip_serializing_if = "is_default")]
    pub has_inner: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub waiters: Vec<(ModuleId, TaskId)>,
}

impl OutputHolds {
    pub(super) fn load(store: &dyn Store) -> Stored<Self> {
        let mut all = Self { by_runner: Table::load(store, "output_holds")?, ..Self::default() };
        for (runner, of_runner) in all.by_runner.iter() {
            for (attempt, hold) in &of_runner.holds {
                all.runners.insert(*attempt, *runner);
                all.holders.extend(hold.paths.iter().map(|path| (path.clone(), *attempt)));
            }
        }
        Ok(all)
    }

    pub(super) fn save(&mut self, store: &mut dyn Store) -> Stored<()> {
        self.by_runner.save(store)
    }

    pub(super) fn has_unsaved(&self) -> bool {
        self.by_runner.has_unsaved()
    }

    /// The attempt that has this path, a directory above it, or something in it.
    pub fn holder(&self, full: &str) -> Option<AttemptId> {
        // Held paths never lie in one another, so only the two neighbours can be related.
        let before = self.holders.range::<str, _>((Bound::Unbounded, Bound::Included(full))).next_back();
        let after = || self.holders.range::<str, _>((Bound::Excluded(full), Bound::Unbounded)).next();
        let related = before
            .filter(|(path, _)| full.starts_with(*path))
            .or_else(|| after().filter(|(path, _)| path.starts_with(full)));
        related.map(|(_, attempt)| *attempt)
    }

    pub fn on_host(&self, host: HostId) -> impl Iterator<Item = (RunnerId, AttemptId)> {
        let on_host = self.by_runner.iter().filter(move |(_, of_runner)| of_runner.host == host);
        on_host.flat_map(|(runner, of_runner)| of_runner.holds.keys().map(|attempt| (*runner, *attempt)))
    }

    pub fn all(&self) -> impl Iterator<Item = &OutputHold> {
        self.by_runner.values().flat_map(|of_runner| of_runner.holds.values())
    }
}

impl State {
    pub fn output_holds(&self) -> &OutputHolds {
        &self.output_holds
    }

    pub fn hold_outputs(&mut self, slot: SlotId, attempt: AttemptId, hold: OutputHold) {
        let (host, runner) =
            (self.slot(slot).host, self.slot(slot).runner.expect("a slot that takes tasks has a runner"));
        let all = &mut self.output_holds;
        if !all.by_runner.contains_key(&runner) {
            all.by_runner.insert(runner, RunnerHolds { host, holds: BTreeMap::new() });
        }
        all.runners.insert(attempt, runner);
        all.holders.extend(hold.paths.iter().map(|path| (path.clone(), attempt)));
        all.by_runner.edit(&runner).holds.insert(attempt, hold);
    }

    /// The slot that would have had the task may take another.
    pub fn await_outputs(&mut self, holder: AttemptId, waiter: (ModuleId, TaskId), slot: SlotId) {
        let all = &mut self.output_holds;
        let hold = all.by_runner.edit(&all.runners[&holder]).holds.get_mut(&holder).expect("the index is true");
        hold.waiters.push(waiter);
        self.note(StateChange::SlotFree(slot));
    }

    /// None unless the attempt has outputs on this host.
    pub fn release_outputs(&mut self, host: HostId, attempt: AttemptId) -> Option<OutputHold> {
        let all = &mut self.output_holds;
        let runner = *all.runners.get(&attempt).filter(|runner| all.by_runner[runner].host == host)?;
        all.runners.remove(&attempt);
        let hold = all.by_runner.edit(&runner).holds.remove(&attempt)?;
        if all.by_runner[&runner].holds.is_empty() {
            all.by_runner.remove(&runner);
        }
        hold.paths.iter().for_each(|path| _ = all.holders.remove(path));
        Some(hold)
    }
}
