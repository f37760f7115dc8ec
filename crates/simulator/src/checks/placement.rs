//! Capacity, devices, constraints, quota and evictions, added up afresh from what agents hold and what lists show.

use super::{Check, Checked, Snapshot, ensure};
use crate::agent::Agent;
use crate::workloads::{App, app_of};
use crate::world::World;
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeMap;

fn needs_of<'a>(apps: &'a [App], slot: &SlotSpec) -> &'a Needs {
    let modules = &app_of(apps, slot).plan.spec.modules;
    &modules.iter().find(|module| module.name == slot.module_name).expect("a module of its app").needs
}

/// `slots` are those on one host, each with whether it is using its CPU.
pub fn check_host(apps: &[App], host: &Hello, slots: &[(&SlotSpec, bool)]) -> Checked {
    let (name, mut claimed, mut by_device) = (&host.name, Resources::new(), BTreeMap::<_, u64>::new());
    for (slot, is_busy) in slots.iter().filter(|(slot, _)| !slot.grant.is_borrowed) {
        let (grant, needs) = (&slot.grant, needs_of(apps, slot));
        for (resource, amount) in &grant.resources {
            let is_borrowed = grant.best_effort && [CPU, MEMORY].contains(&resource.as_str());
            if !is_borrowed && (*is_busy || resource != CPU) {
                claimed.entry(resource.clone()).or_default().0 += amount.0;
            }
        }
        let gpu = grant.resources.get(GPU).copied().unwrap_or_default();
        ensure!(grant.devices.len() as u64 == gpu.rounded_up(), Check::Placed, "{gpu} gpu is {:?}", grant.devices);
        grant.devices.iter().for_each(|device| *by_device.entry(device).or_default() += gpu.min(Amount::ONE).0);

        let meets = |(label, values): (&String, &Vec<String>)| values.contains(&host.labels[label]);
        ensure!(needs.require.iter().all(meets), Check::Placed, "{name} lacks {:?}", needs.require);
        let others = || slots.iter().filter(|(other, _)| other.app == slot.app && other.runner != slot.runner);
        let twins = others().filter(|(other, _)| other.module == slot.module).count() as u32;
        let most = needs.max_per_host.into_iter().chain(needs.spread.as_ref().map(|_| 1)).min();
        ensure!(most.is_none_or(|most| twins < most), Check::Placed, "{name} has too many of {}", slot.module_name);
        let avoided = others().find(|(other, _)| needs.avoid.contains(&other.module_name));
        ensure!(avoided.is_none(), Check::Placed, "on {name}, {} meets what it avoids", slot.module_name);
    }
    for (resource, amount) in claimed {
        ensure!(amount <= host.resources[&resource], Check::Placed, "{name} has {amount} {resource} claimed");
    }
    for (device, share) in by_device {
        ensure!(host.devices.contains(device), Check::Placed, "{name} has no device {device}");
        ensure!(share <= Amount::ONE.0, Check::Placed, "device {device} of {name} is shared to {}", Amount(share));
    }
    Ok(())
}

impl World {
    /// What spans hosts: `spread` over zones, and quota.
    pub fn audit_placement(&mut self) -> Checked {
        if self.apps.iter().flat_map(|app| &app.plan.spec.modules).all(|module| module.needs == Needs::default()) {
            return Ok(());
        }
        let (hosts, slots) = (self.query(ask::Hosts)?, self.query(ask::Slots(None))?);
        let modules = self.query(ask::Modules(None))?;
        for module in modules.iter().filter(|module| module.needs.spread.as_deref() == Some("zone")) {
            let own = slots.iter().filter(|slot| (slot.app_id, &slot.module) == (module.app_id, &module.name));
            let zone =
                |slot: &SlotView| hosts.iter().find(|host| host.name == slot.host).map(|host| &host.labels["zone"]);
            let mut zones: Vec<_> = own.filter(|slot| !slot.resources.is_empty()).map(zone).collect();
            zones.sort();
            ensure!(zones.windows(2).all(|pair| pair[0] != pair[1]), Check::Placed, "{} is in {zones:?}", module.name);
        }
        let apps = self.query(ask::Apps(None))?;
        for quota in self.query(ask::Quotas)? {
            let is_member = |id| apps.iter().any(|app| app.id == id && app.project.as_ref() == Some(&quota.project));
            let busy = slots.iter().filter(|slot| is_member(slot.app_id) && slot.task.is_some());
            let used = Amount(busy.filter_map(|slot| slot.resources.get(CPU)).map(|cpu| cpu.0).sum());
            ensure!(used <= quota.used[CPU], Check::Placed, "{used} cpu are at work, and {quota:?}");
            ensure!(quota.used[CPU] <= quota.limits[CPU], Check::Placed, "a quota is overdrawn: {quota:?}");
        }
        Ok(())
    }

    /// An eviction must serve a module that outranks its victim, and that would fit the host with all such gone or
    /// lacks the quota that the victim uses.
    pub fn check_eviction(&self, attempt: AttemptId) -> Checked {
        let mut held = self.agents.iter().flat_map(|agent| agent.slot_of(attempt).map(|slot| (agent, slot)));
        let Some((agent, slot)) = held.next() else { return Ok(()) };
        ensure!(!slot.grant.is_borrowed, Check::Justified, "attempt {attempt} is evicted, and has no claim to free");
        let victim = needs_of(&self.apps, slot);
        // A gang ends with any of its members.
        let has_member = |agent: &&Agent| self.ledger.gangs.members_of(attempt).any(|it| agent.slot_of(it).is_some());
        let hosts = Vec::from_iter(self.agents.iter().filter(has_member).chain([agent]));
        let project = &app_of(&self.apps, slot).plan.spec.project;
        let could_gain = |app: &AppSpec, needs: &Needs| {
            let shares_quota = project.is_some() && app.project == *project;
            let suits = |host: &&Agent| {
                needs.require.iter().all(|(label, values)| values.contains(&host.introduction.labels[label]))
            };
            (!needs.best_effort, needs.priority) > (!victim.best_effort, victim.priority)
                && (shares_quota || hosts.iter().any(suits))
        };
        let mut specs = self.apps.iter().map(|app| &app.plan.spec);
        let is_justified =
            victim.best_effort || specs.any(|app| app.modules.iter().any(|module| could_gain(app, &module.needs)));
        ensure!(is_justified, Check::Justified, "attempt {attempt} of {} is evicted for nothing", slot.module_name);
        Ok(())
    }

    /// When all is quiet, a service has a replica on as many hosts as it can, unless one is waiting out a pause.
    pub fn check_replicas(&mut self, snapshot: &Snapshot) -> Checked {
        let pauses = |entry: &Waiting| matches!(entry.reason, Wait::Restarting { .. } | Wait::SlotError { .. });
        if snapshot.status != AppStatus::Running || snapshot.waiting.iter().any(pauses) {
            return Ok(());
        }
        for (view, spec) in snapshot.modules.values() {
            let Some(service) = &spec.service else { continue };
            let stays = self.server.engine.as_ref().is_some_and(|engine| engine.has_work());
            ensure!(stays, Check::Placed, "a server with a service would leave as idle");
            let hosts = self.query(ask::Hosts)?;
            // A slot that a user has turned off keeps its module off that host.
            let is_off = |entry: &&Waiting| {
                matches!(entry.reason, Wait::SlotOff { .. }) && entry.module.as_ref() == Some(&spec.name)
            };
            let closed = Vec::from_iter(snapshot.waiting.iter().filter(is_off).flat_map(|entry| &entry.hosts));
            let open = hosts.iter().filter(|host| host.status == HostStatus::Up && !host.drained);
            let open = open.filter(|host| !closed.contains(&&host.name)).count() as u64;
            let (up, wanted) = (view.slots_on, u64::from(service.replicas));
            ensure!(
                up >= wanted.min(open) && up <= wanted,
                Check::Placed,
                "{up} of {wanted} replicas are up: {snapshot}"
            );
        }
        Ok(())
    }
}
