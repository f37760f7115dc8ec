//! What a project's slots may claim in all.

use super::{State, StateChange, Table, add_to};
use scalebox_model::*;
use std::collections::BTreeMap;

#[derive(Default)]
pub(crate) struct Project {
    pub used: Resources,
    /// A module that has waited long, or holds room. Those that it goes before leave it enough of the quota.
    pub kept_for: Option<ModuleId>,
    /// For how many of its slots: those of one task, or as many as it holds room for.
    pub kept_slots: u64,
    /// Every module that holds room, and for how many slots. Work that it could evict leaves it the quota for those.
    pub holders: BTreeMap<ModuleId, u64>,
}

impl State {
    pub fn quotas(&self) -> &Table<String, Resources> {
        &self.allocations.quotas
    }

    pub fn projects(&self) -> &BTreeMap<String, Project> {
        &self.allocations.projects
    }

    pub fn project_of(&self, module: ModuleId) -> &str {
        self.app(self.module(module).app).live.spec.project_name()
    }

    pub fn quota_limit(&self, module: ModuleId, resource: &str) -> Option<Amount> {
        self.allocations.quotas.get(self.project_of(module))?.get(resource).copied()
    }

    /// The modules that use the quota of this module's project.
    pub fn busy_modules_of_project(&self, id: ModuleId) -> impl Iterator<Item = ModuleId> {
        self.allocations.busy.iter().copied().filter(move |other| self.project_of(*other) == self.project_of(id))
    }

    /// Those that count towards its quota even while they are idle.
    pub fn lasting_slots_of_project(&self, id: ModuleId) -> Vec<SlotId> {
        self.busy_modules_of_project(id)
            .flat_map(|other| &self.module(other).live.slots.running)
            .copied()
            .filter(|slot| !self.lends_cpu(*slot))
            .collect()
    }

    /// The slot has begun to use its claim (`sign` 1), or has stopped (-1).
    pub(super) fn charge_quota(&mut self, id: SlotId, sign: i64) {
        let slot = &self.fleet.slots[&id];
        let app = self.catalog.apps[&self.catalog.modules[&slot.module].app].live.spec.clone();
        let project = app.project_name();
        let account = match self.allocations.projects.get_mut(project) {
            Some(account) => account,
            None => self.allocations.projects.entry(project.into()).or_default(),
        };
        slot.claim.iter().for_each(|claim| add_to(&mut account.used, &claim.resources, sign));
        if self.allocations.quotas.contains_key(project) {
            let module = self.fleet.slots[&id].module;
            self.note(if sign < 0 { StateChange::QuotaFreed(project.into()) } else { StateChange::QuotaTaken(module) });
        }
    }

    pub fn move_to_project(&mut self, app: AppId, from: &str, to: &str) {
        self.catalog.apps[&app].modules.clone().into_iter().for_each(|module| self.stop_waiting(module));
        for (project, sign) in [(from, -1), (to, 1)] {
            add_to(
                &mut self.allocations.projects.entry(project.into()).or_default().used,
                &self.catalog.apps[&app].live.in_use,
                sign,
            );
        }
        self.note(StateChange::QuotaFreed(from.into()));
    }

    pub fn set_quota_limits(&mut self, project: &String, limits: Resources) {
        match limits.is_empty() {
            true => drop(self.allocations.quotas.remove(project)),
            false => self.allocations.quotas.insert(project.clone(), limits),
        }
        // A project with a quota has lines of its own.
        for module in Vec::from_iter(self.allocations.waiters.modules().filter(|id| self.project_of(*id) == project)) {
            self.stop_waiting(module);
            self.note(StateChange::Module(module));
        }
        self.touch_every_app();
    }

    /// Whether quota is kept for this module, so that those it goes before leave it enough.
    pub fn keep_quota_for(&mut self, id: ModuleId, keeps: bool) {
        let project = self.project_of(id);
        let account = self.allocations.projects.get(project);
        let (present, present_slots) = account.map_or((None, 0), |account| (account.kept_for, account.kept_slots));
        let kept_for = match present {
            _ if !keeps => present.filter(|other| *other != id),
            Some(other) if self.class(other) <= self.class(id) => present,
            _ => Some(id),
        };
        let kept_slots =
            kept_for.map_or(0, |module| self.allocations.waiters.holds(module).max(self.wanted_size(module).members));
        let held = Some(self.allocations.waiters.holds(id)).filter(|held| keeps && *held > 0);
        let was_held = account.and_then(|account| account.holders.get(&id)).copied();
        if (kept_for, kept_slots, held) != (present, present_slots, was_held) {
            let project = project.to_owned();
            let account = self.allocations.projects.entry(project.clone()).or_default();
            (account.kept_for, account.kept_slots) = (kept_for, kept_slots);
            account.holders.remove(&id);
            account.holders.extend(held.map(|held| (id, held)));
            self.note(StateChange::QuotaFreed(project));
        }
    }
}
