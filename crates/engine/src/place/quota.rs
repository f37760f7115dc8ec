//! What a project's slots may claim in all.

use super::add_to;
use super::shapes::requested;
use crate::schedule::Gate;
use crate::{Engine, Handled};
use scalebox_model::*;
use scalebox_protocol::{QuotaView, Refusal, RefusalKind};
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Project {
    used: Resources,
    /// A module that has waited long, or holds room. Those that it goes before leave it enough of the quota.
    kept_for: Option<ModuleId>,
}

fn amount(amounts: &Resources, name: &str) -> u64 {
    amounts.get(name).map_or(0, |amount| amount.0)
}

impl Engine {
    pub(super) fn project_of(&self, module: ModuleId) -> &str {
        self.apps[&self.modules[&module].app].live.spec.project_name()
    }

    pub(crate) fn set_quota(&mut self, project: String, changes: BTreeMap<String, Option<Amount>>) -> Handled<()> {
        let invalid = |message: String| RefusalKind::Invalid.because(message);
        if project.is_empty() || project.len() > limits::NAME_BYTES {
            return Err(invalid(format!("a project's name has 1 to {} bytes", limits::NAME_BYTES)).into());
        }
        let present = self.quotas.get(&project).map(|limits| Resources::clone(limits));
        if changes.is_empty() && present.is_none() {
            return Err(RefusalKind::NotFound.because(format!("project {project} has no quota")).into());
        }
        let mut quota = present.filter(|_| !changes.is_empty()).unwrap_or_default();
        for (name, limit) in changes {
            limit
                .map_or_else(|| check_resource_name(&name), |_| self.check_limited_resource(&name))
                .map_err(invalid)?;
            quota.remove(&name);
            quota.extend(limit.map(|limit| (name, limit)));
        }
        match quota.len() {
            0 => drop(self.quotas.remove(&project)),
            1..=limits::NAMES_PER_REQUEST => self.quotas.insert(project.clone(), quota),
            _ => {
                return Err(invalid(format!("a quota is past the limit of {} names", limits::NAMES_PER_REQUEST)).into());
            }
        }
        self.watchers.epoch += 1;
        self.wake_project(&project);
        Ok(())
    }

    /// A quota on a mistyped name would limit nothing.
    fn check_limited_resource(&self, name: &str) -> Result<(), String> {
        check_resource(name)?;
        let offered = self.hosts.values().flat_map(|host| host.live.capacity.keys()).map(String::as_str);
        match near_miss(name, offered).filter(|_| meant_resource(name).is_none()) {
            Some(meant) => Err(format!("no host has the resource `{name}`; did you mean `{meant}`?")),
            None => Ok(()),
        }
    }

    /// Refuses an app with a module that could not have even one slot.
    pub(crate) fn check_quota(&self, spec: &AppSpec) -> Result<(), Refusal> {
        let project = spec.project_name();
        let Some(quota) = self.quotas.get(project) else { return Ok(()) };
        for module in &spec.modules {
            let request = requested(module);
            if let Some((name, limit)) = quota.iter().find(|(name, limit)| amount(&request, name) > limit.0) {
                return Err(RefusalKind::Invalid.because(format!(
                    "module {} asks for {} {name} a slot, which is above the quota of project {project}: {limit}",
                    module.name, request[name]
                )));
            }
        }
        Ok(())
    }

    pub(super) fn quota_limit(&self, module: ModuleId, resource: &str) -> Option<Amount> {
        self.quotas.get(self.project_of(module))?.get(resource).copied()
    }

    /// Whether the unused quota covers this many more busy slots of the module.
    pub(crate) fn quota_gate(&self, id: ModuleId, slots: u64) -> Gate {
        if self.quotas.is_empty() {
            return Ok(());
        }
        let project = self.project_of(id);
        let (Some(quota), state) = (self.quotas.get(project), self.books.projects.get(project)) else { return Ok(()) };
        let kept_for =
            state.and_then(|state| state.kept_for).filter(|other| *other != id && self.goes_before(*other, id));
        for (name, needed) in &self.modules[&id].live.demand.resources {
            let Some(&limit) = quota.get(name) else { continue };
            let used = Amount(state.map_or(0, |state| amount(&state.used, name)));
            let wanted = used.0.saturating_add(needed.0.saturating_mul(slots));
            if wanted > limit.0 {
                return Err(Wait::Quota {
                    project: project.into(),
                    resource: name.clone(),
                    needed: *needed,
                    used,
                    limit,
                });
            }
            if let Some(other) = kept_for.map(|other| &self.modules[&other].live)
                && wanted + amount(&other.demand.resources, name) > limit.0
            {
                return Err(Wait::QuotaKept { project: project.into(), module: other.spec.name.clone() });
            }
        }
        Ok(())
    }

    /// Keeps quota for a module that deserves it, if what the project's lasting slots leave is enough for it.
    pub(super) fn keep_quota_for(&mut self, id: ModuleId, deserves: bool) {
        if self.quotas.is_empty() && self.books.projects.values().all(|project| project.kept_for.is_none()) {
            return;
        }
        let keeps = deserves && self.would_fit_quota(id);
        let project = self.project_of(id).to_owned();
        let present = self.books.projects.get(&project).and_then(|state| state.kept_for);
        let is_first = present.is_none_or(|other| self.class(id) < self.class(other));
        let state = self.books.projects.entry(project.clone()).or_default();
        if keeps {
            state.kept_for = if is_first { Some(id) } else { present };
        } else if state.kept_for.take_if(|kept| *kept == id).is_some() {
            self.wake_project(&project);
        }
    }

    pub(super) fn would_fit_quota(&self, id: ModuleId) -> bool {
        let mut lasting = self.modules[&id].live.demand.resources.clone();
        for slot in self.lasting_slots_of_project(id).iter().filter(|slot| !self.is_passing(**slot)) {
            self.slots[slot].claim.iter().for_each(|claim| add_to(&mut lasting, &claim.resources, 1));
        }
        lasting.iter().all(|(name, amount)| self.quota_limit(id, name).is_none_or(|limit| *amount <= limit))
    }

    /// Those that count towards its quota even while they are idle.
    pub(super) fn lasting_slots_of_project(&self, id: ModuleId) -> Vec<SlotId> {
        let members = self
            .modules
            .iter()
            .filter(|(other, module)| module.live.demand.busy > 0 && self.project_of(**other) == self.project_of(id));
        members
            .flat_map(|(_, module)| &module.live.slots.running)
            .copied()
            .filter(|slot| !self.lends_cpu(*slot))
            .collect()
    }

    /// The slot has begun to use its claim (`sign` 1), or has stopped (-1).
    pub(super) fn charge_quota(&mut self, id: SlotId, sign: i64) {
        let slot = &self.slots[&id];
        let app = self.apps[&self.modules[&slot.module].app].live.spec.clone();
        let project = app.project_name();
        let state = match self.books.projects.get_mut(project) {
            Some(state) => state,
            None => self.books.projects.entry(project.into()).or_default(),
        };
        slot.claim.iter().for_each(|claim| add_to(&mut state.used, &claim.resources, sign));
        if sign < 0 && self.quotas.contains_key(project) {
            self.wake_project(project);
        }
    }

    fn wake_project(&mut self, project: &str) {
        let waiters = self.books.waiters.keys().copied();
        let members: Vec<_> = waiters.filter(|id| self.project_of(*id) == project).collect();
        members.into_iter().for_each(|module| self.wake_module(module));
    }

    pub(crate) fn move_to_project(&mut self, app: AppId, from: &str, to: &str) {
        self.apps[&app].modules.clone().into_iter().for_each(|module| self.stop_waiting(module));
        for (project, sign) in [(from, -1), (to, 1)] {
            add_to(
                &mut self.books.projects.entry(project.into()).or_default().used,
                &self.apps[&app].live.in_use,
                sign,
            );
        }
        self.wake_project(from);
    }

    pub(crate) fn quota_views(&self) -> Vec<QuotaView> {
        let view = |(project, limits): (&String, &Resources)| {
            let used = |name: &String| self.books.projects.get(project).map_or(0, |state| amount(&state.used, name));
            let used = limits.keys().map(|name| (name.clone(), Amount(used(name)))).collect();
            QuotaView { project: project.clone(), limits: limits.clone(), used }
        };
        self.quotas.iter().map(|(project, limits)| view((project, limits))).collect()
    }
}
