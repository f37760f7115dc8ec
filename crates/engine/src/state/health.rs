//! What each module's results say of the hosts and slots that it runs on.

use super::{Candidate, Micros, State, StateChange, keep};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// A failure domain: what may be to blame when tasks fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FailureDomain {
    Host(HostId),
    Slot(SlotId),
}

impl FailureDomain {
    pub fn holds(self, candidate: Candidate) -> bool {
        self == Self::Host(candidate.host) || candidate.slot.is_some_and(|slot| self == Self::Slot(slot))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Health {
    /// The tasks that have failed here since the last success here.
    pub streak: Vec<TaskId>,
    /// How many of them had failed on another host before. They say nothing against this one.
    #[serde(default)]
    pub repeats: usize,
    /// A vtask of the streak has been moved, to see how it fares elsewhere.
    #[serde(default)]
    pub has_sent_trial: bool,
    /// The module has succeeded elsewhere during the streak.
    pub outdone: bool,
    pub verdict: Verdict,
    /// When a suspected domain may try one more task.
    #[serde(skip)]
    pub next_trial: Micros,
    /// When a host under a verdict may admit one more vtask.
    #[serde(default)]
    pub next_vtask: Micros,
    /// When the verdict stops waiting for a result from elsewhere. None while work is under way there.
    #[serde(skip)]
    pub deadline: Option<Micros>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    #[default]
    None,
    Suspected,
    Quarantined {
        probes: u32,
        next_probe: Micros,
    },
}

impl Health {
    pub fn next_probe(&self) -> Micros {
        if let Verdict::Quarantined { next_probe, .. } = self.verdict { next_probe } else { self.next_trial }
    }

    pub fn is_overdue(&self, now: Micros) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }
}

impl State {
    pub fn suspicious(&self) -> &BTreeSet<ModuleId> {
        &self.catalog.suspicious
    }

    /// The verdicts against the domains that hold this candidate.
    pub fn verdicts(&self, candidate: Candidate) -> impl Iterator<Item = &(FailureDomain, Health)> {
        let health = self.module(candidate.module).health.iter();
        health.filter(move |(domain, health)| health.verdict != Verdict::None && domain.holds(candidate))
    }

    /// Whether the candidate is under a verdict, and so nothing to count on, even while a probe may run there.
    pub fn is_set_aside(&self, candidate: Candidate) -> bool {
        self.verdicts(candidate).next().is_some()
    }

    pub fn health(&self, module: ModuleId, domain: FailureDomain) -> Option<&Health> {
        self.module(module).health.iter().find(|(known, _)| *known == domain).map(|(_, health)| health)
    }

    pub fn domain_name(&self, domain: FailureDomain) -> String {
        match domain {
            FailureDomain::Host(host) => format!("host {}", self.host(host).name),
            FailureDomain::Slot(slot) => format!("slot {slot} on {}", self.host(self.slot(slot).host).name),
        }
    }

    pub fn edit_health(&mut self, module: ModuleId, domain: FailureDomain, edit: impl FnOnce(&mut Health)) {
        let all = &mut self.catalog.modules.edit(&module).health;
        let index = all.iter().position(|(known, _)| *known == domain).unwrap_or_else(|| {
            all.push((domain, Health::default()));
            all.len() - 1
        });
        let health = &mut all[index].1;
        edit(health);
        if health.verdict != Verdict::None {
            self.note_verdicts(module);
        }
    }

    /// Forgets what is known of the selected domains, and gives it.
    pub fn take_health(
        &mut self,
        module: ModuleId,
        select: impl Fn(FailureDomain, &Health) -> bool,
    ) -> Vec<(FailureDomain, Health)> {
        if !self.catalog.modules[&module].health.iter().any(|(domain, health)| select(*domain, health)) {
            return Vec::new();
        }
        let all = &mut self.catalog.modules.edit(&module).health;
        let taken: Vec<_> = all.extract_if(.., |(domain, health)| select(*domain, health)).collect();
        if taken.iter().any(|(_, health)| health.verdict != Verdict::None) {
            self.note_verdicts(module);
        }
        taken
    }

    pub fn forget_health(&mut self, module: ModuleId) {
        self.take_health(module, |_, _| true);
    }

    pub(super) fn note_verdicts(&mut self, module: ModuleId) {
        let has_verdict =
            self.catalog.modules[&module].health.iter().any(|(_, health)| health.verdict != Verdict::None);
        keep(&mut self.catalog.suspicious, module, has_verdict);
        self.note(StateChange::Health(module));
    }
}
