//! Runners whose slots have ended, kept for a moment for the slots that come next.
//!
//! Where many apps or modules take turns at the CPUs, each new slot replaces an idle one. A runner's process and
//! directory cost as much as several short tasks, so they pass from one slot to the next.

use super::jobs::Jobs;
use super::launcher::Launcher;
use crate::launch::Recipe;
use crate::slot_dir::SlotRecord;
use scalebox_model::{ProcessAttributes, Ulimits};
use std::collections::VecDeque;
use std::ffi::OsString;
use std::time::{Duration, Instant};

const KEPT_TIME: Duration = Duration::from_millis(200);

/// What a slot makes of its runner's process for good. A runner serves only slots that agree in all of it.
#[derive(PartialEq)]
pub struct Traits {
    ulimits: Ulimits,
    attributes: Option<ProcessAttributes>,
    time_zone: Option<OsString>,
    is_submitters_machine: bool,
}

impl Traits {
    /// None for a slot that needs a process and a directory of its own.
    pub fn of(recipe: &Recipe, record: &SlotRecord) -> Option<Self> {
        let (spec, launch) = (&recipe.spec, &recipe.spec.launch);
        let is_plain = launch.image.is_none() && launch.command.is_none() && record.has_only_its_directory();
        let is_unconfined = !spec.grant.best_effort && spec.grant.pinned_cores == 0;
        (is_plain && is_unconfined && launch.environments.iter().all(|(name, _)| name != "TZ")).then(|| Self {
            ulimits: spec.submitter.ulimits.clone(),
            attributes: recipe.process_attributes().cloned(),
            time_zone: spec.submitter.variable("TZ").map(Into::into),
            is_submitters_machine: spec.is_submitters_machine,
        })
    }
}

/// Oldest first, each with the time at which it ends.
#[derive(Default)]
pub struct Spares(VecDeque<(Instant, Traits, Launcher)>);

impl Spares {
    pub fn keep(&mut self, traits: Traits, launcher: Launcher) {
        self.0.push_back((Instant::now() + KEPT_TIME, traits, launcher));
    }

    pub fn take(&mut self, wanted: &Traits) -> Option<Launcher> {
        let index = self.0.iter_mut().position(|(_, traits, launcher)| traits == wanted && launcher.is_running())?;
        self.0.remove(index).map(|(.., launcher)| launcher)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.front().map(|(end, ..)| *end)
    }

    pub fn expire(&mut self, now: Instant, jobs: &Jobs) {
        while let Some((.., launcher)) = self.0.pop_front_if(|(end, ..)| *end <= now) {
            launcher.dismiss(jobs);
        }
    }
}
