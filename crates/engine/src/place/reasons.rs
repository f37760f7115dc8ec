//! Why a module has no room, in the books' own numbers.

use super::hosts::PINNED_CORES;
use super::slot_of;
use super::waiters::Waiter;
use crate::schedule::Seat;
use crate::state::timers::Timer;
use crate::{Engine, Lane, SECOND, Spot, Stored};
use scalebox_model::*;
use scalebox_placement::HOST_LABEL;
use std::collections::BTreeMap;

/// A reason, and the host that it is about.
type Reason = (Wait, Option<String>);

impl Engine {
    /// Hosts that an elastic module's tasks could go to, if its slots could ever fit there.
    fn unfit_hosts(&self, id: ModuleId, spot: &Spot) -> Vec<HostId> {
        let spec = &self.modules[&id].live.spec;
        let hosts = match spot {
            _ if !spec.slots.rules.is_empty() => Vec::new(),
            Spot::Host(name) => self.host_named(&spec.cluster, name).into_iter().collect(),
            _ => self.hosts.ids(),
        };
        let is_present = |host: &HostId| self.is_in(&spec.cluster, *host) && self.host_status(*host) == HostStatus::Up;
        hosts.into_iter().filter(|host| is_present(host) && !self.may_host(id, *host)).collect()
    }

    /// Why the module gets no further slot on these hosts, whose gates are open.
    pub(crate) fn room_reasons(
        &self,
        id: ModuleId,
        spot: &Spot,
        mut hosts: Vec<HostId>,
        waits_for_a_host: bool,
    ) -> Vec<Reason> {
        hosts.sort();
        hosts.dedup();
        let name = |host: &HostId| Some(self.hosts[host].name.clone());
        let is_held = |host: &mut HostId| self.books.waiters.get(&id).is_some_and(|waiter| waiter.holds_room_on(*host));
        let mut reasons: Vec<_> = hosts.extract_if(.., is_held).map(|host| (Wait::RoomHeld, name(&host))).collect();
        // Where it fits, the slots that it has or is starting are enough.
        let fitting = hosts.extract_if(.., |host| self.books.cell.fits(self.next_shape(id, *host), *host));
        reasons.extend(fitting.map(|host| (Wait::SlotsBusy, name(&host))));
        // Hosts where it could never fit explain nothing while it waits for one where it could.
        if !hosts.is_empty() || reasons.is_empty() && !waits_for_a_host {
            hosts.extend(self.unfit_hosts(id, spot));
            hosts.sort();
            hosts.dedup();
        }
        let no_fit = self.books.cell.explain_among(self.shape(id), hosts).filter(|all| !all.rejections.is_empty());
        reasons.extend(no_fit.map(|no_fit| (self.with_holders(id, no_fit), None)));
        reasons
    }

    /// Looks only at the few hosts that the reason names, so its cost does not grow with the cluster.
    pub(crate) fn with_holders(&self, id: ModuleId, mut no_fit: NoFit) -> Wait {
        for RejectedHosts { hosts, reason, .. } in &no_fit.rejections {
            let Rejection::Short(lacking) = reason else { continue };
            let hosts = hosts.iter().filter_map(|name| self.host_named(&self.modules[&id].live.spec.cluster, name));
            no_fit.holders.extend(hosts.flat_map(|host| self.holders_on(id, host, lacking)));
        }
        Wait::NoFit(no_fit)
    }

    /// The declared slots and replicas that have what the module lacks, unless it fits once all else has gone.
    fn holders_on(&self, id: ModuleId, host: HostId, lacking: &[Shortfall]) -> Vec<Holder> {
        let stays = |slot: &SlotId| !self.is_passing(*slot);
        let gone = self
            .books
            .cell
            .claims_on(host)
            .into_iter()
            .filter(|claim| !slot_of(*claim).is_some_and(|slot| stays(&slot)));
        if self.books.cell.fits_without(self.next_shape(id, host), host, gone) {
            return Vec::new();
        }
        let mut counts = BTreeMap::<ModuleId, usize>::new();
        for slot in self.claimants(host).filter(stays) {
            let Grant { resources, pinned_cores, .. } = self.grant(slot);
            let has = |name: &String| resources.contains_key(name) || name == PINNED_CORES && pinned_cores > 0;
            if lacking.iter().any(|shortfall| has(&shortfall.resource)) {
                *counts.entry(self.slots[&slot].module).or_default() += 1;
            }
        }
        let holder = |(module, slots)| Holder {
            host: self.hosts[&host].name.clone(),
            app_id: self.modules[&module].app,
            module: self.modules[&module].live.spec.name.clone(),
            slots,
            are_replicas: self.is_service(module),
        };
        counts.into_iter().map(holder).collect()
    }

    /// Whether slots that will end by themselves are all that is in the way of one of the app's modules.
    pub(crate) fn expects_room(&self, app: AppId) -> bool {
        self.apps[&app].modules.iter().filter_map(|id| self.books.waiters.get(id)).any(Waiter::contests_any)
    }

    /// Why a service has fewer replicas up than it wants.
    pub(crate) fn replica_reasons(&self, id: ModuleId) -> Stored<Vec<Reason>> {
        let (replicas, wanted) = (self.replicas(id), self.wanted_replicas(id));
        let on_host = |wait, host: HostId| (wait, Some(self.hosts[&host].name.clone()));
        let has_probe = self.modules[&id].live.spec.service.as_ref().is_some_and(|service| service.ready.is_some());
        let starting = if has_probe { Wait::NotReady } else { Wait::SlotStarting };
        let mut reasons: Vec<_> =
            replicas.starting.iter().map(|slot| on_host(starting.clone(), self.slots[slot].host)).collect();
        reasons.extend(
            replicas.resting.iter().filter_map(|slot| Some(on_host(self.why_down(*slot)?, self.slots[slot].host))),
        );
        if replicas.count() >= wanted {
            return Ok(reasons);
        }
        if let Err(wait) = self.module_gate(id) {
            return Ok(vec![(wait, None)]);
        }
        let mut roomless = Vec::new();
        for seat in self.seats(id).filter(|seat| seat.slot.is_none()) {
            match self.gate(seat, &Lane::default())? {
                Ok(()) => roomless.push(seat.host),
                Err(wait) => reasons.push(on_host(wait, seat.host)),
            }
        }
        reasons.extend(self.room_reasons(id, &Spot::Any, roomless, false));
        reasons.extend(self.pool_reason(id)?.map(|wait| (wait, None)));
        if reasons.is_empty() {
            reasons.push((Wait::NoHost { cluster: self.modules[&id].live.spec.cluster.clone() }, None));
        }
        Ok(reasons)
    }

    /// For a declared slot with no room, and for a replica that waits out its pause.
    pub(crate) fn why_down(&self, id: SlotId) -> Option<Wait> {
        let seat @ Seat { module, .. } = self.seat(id);
        if let Some(due) = self.timers.deadline(Timer::SlotRested(id)).filter(|_| self.is_service(module)) {
            let seconds = due.saturating_sub(self.now) as f64 / SECOND as f64;
            return Some(Wait::Restarting { reason: self.slots[&id].live.last_end.clone(), seconds });
        }
        self.lacks_room(seat).then(|| self.why_no_room(seat))?
    }

    pub(crate) fn why_no_room(&self, Seat { module, host, .. }: Seat) -> Option<Wait> {
        let no_fit = || self.books.cell.explain_among(self.shape(module), [host]).map(Wait::NoFit);
        self.quota_gate(module, 1).err().or_else(no_fit)
    }

    /// Warnings for a module that has just been submitted.
    pub(crate) fn misfits(&self, id: ModuleId) -> Vec<String> {
        let module = &self.modules[&id].live;
        let (name, needs) = (&module.spec.name, &module.spec.needs);
        let is_candidate = |host: &HostId| match module.spec.slots.rules.is_empty() {
            true => self.is_in(&module.spec.cluster, *host),
            false => module.slots.by_host.contains_key(host),
        };
        let hosts: Vec<_> = self.hosts.keys().copied().filter(is_candidate).collect();
        let is_hopeless = !hosts.is_empty() && !hosts.iter().any(|host| self.may_host(id, *host));
        let no_fit = is_hopeless.then(|| self.books.cell.explain_among(self.shape(id), hosts)).flatten();
        let unknown = needs.avoid.iter().filter(|avoided| self.avoided(id, avoided).is_empty());
        let unknown =
            unknown.map(|avoided| format!("module {name}: it avoids `{avoided}`, but no app has such a module yet"));
        let is_set = |label: &str| {
            label == HOST_LABEL || self.hosts.keys().any(|host| self.labels_of(*host).contains_key(label))
        };
        let unset = needs.prefer.keys().filter(|label| !is_set(label));
        let unset =
            unset.map(|label| format!("module {name}: `prefer` names the label `{label}`, which no host has yet"));
        let no_fit = no_fit.map(|no_fit| format!("module {name} will wait for a host that fits: {no_fit}"));
        no_fit.into_iter().chain(unknown).chain(unset).collect()
    }
}
