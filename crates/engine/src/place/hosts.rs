//! Hosts as the books see them.

use super::add_to;
use crate::Engine;
use crate::state::entities::HEAD;
use scalebox_model::*;
use scalebox_placement::HOST_LABEL;
use scalebox_protocol::{Refusal, RefusalKind};
use std::collections::BTreeMap;

/// A resource of which a host has one for each whole CPU, and a pinned slot keeps its own even while it is idle.
pub(super) const PINNED_CORES: &str = "cores to pin";
const TOTAL: &str = "total.";
const USED: &str = "used.";
const LABEL: &str = "label.";

/// A label that exactly the cluster's hosts have. `h0` may be in several.
pub(super) fn cluster_label(cluster: &str) -> String {
    format!("cluster {cluster}")
}

pub(crate) fn check_amounts(parameters: &BTreeMap<String, String>) -> Result<(), Refusal> {
    let checked = parameters.iter().try_for_each(|(name, value)| check_host_parameter(name, value));
    checked.map_err(|message| RefusalKind::Invalid.because(message))
}

fn amounts_under(prefix: &str, parameters: &BTreeMap<String, String>) -> impl Iterator<Item = (String, Amount)> {
    parameters.iter().filter_map(move |(name, text)| Some((name.strip_prefix(prefix)?.into(), text.parse().ok()?)))
}

impl Engine {
    /// Call it when the host's resources, labels, parameters or clusters have changed.
    pub(crate) fn book_host(&mut self, id: HostId) {
        let host = &self.hosts[&id];
        if self.is_unknown(id) {
            return;
        }
        let mut capacity = host.resources.clone();
        capacity.extend(host.live.offers_all_devices.then(|| (GPU.into(), Amount::whole(host.devices.len() as u64))));
        capacity.extend(amounts_under(TOTAL, &host.parameters));
        let cpus = *capacity.entry(CPU.into()).or_insert(Amount::ONE);
        if let Some(gpus) = capacity.get_mut(GPU).filter(|_| !host.devices.is_empty()) {
            *gpus = Amount::whole(host.devices.len() as u64).min(*gpus);
        }
        let declaring = self.clusters.keys().filter(|cluster| id == HEAD && self.is_in(cluster, id));
        let mut labels = self.labels_of(id);
        labels.extend(declaring.chain([&host.cluster]).map(|cluster| (cluster_label(cluster), String::new())));
        let mut resources = capacity.clone();
        resources.insert(PINNED_CORES.into(), Amount::whole(cpus.0 / Amount::ONE.0));
        self.books.cell.set_host(id, scalebox_placement::Host { name: host.name.clone(), resources, labels });
        add_to(&mut self.books.total, &host.live.capacity, -1);
        add_to(&mut self.books.total, &capacity, 1);
        self.hosts.live(&id).capacity = capacity;
        self.open_host(id);
    }

    /// Its agent's, under the `label.*` parameters.
    pub(crate) fn labels_of(&self, id: HostId) -> BTreeMap<String, String> {
        let host = &self.hosts[&id];
        let set =
            host.parameters.iter().filter_map(|(name, value)| Some((name.strip_prefix(LABEL)?.into(), value.clone())));
        host.labels.clone().into_iter().chain(set).collect()
    }

    /// After `host set`: a slot whose `require` the host no longer meets finishes its task, and a replica moves.
    pub(crate) fn stop_unwelcome_slots(&mut self, host: HostId) {
        let labels = self.labels_of(host);
        let is_unmet = |(label, values): (&String, &Vec<String>)| {
            label != HOST_LABEL && labels.get(label).is_none_or(|value| !values.contains(value))
        };
        for slot in self.hosts[&host].live.slots.clone() {
            let module = self.slots[&slot].module;
            if self.modules[&module].live.spec.needs.require.iter().any(is_unmet) {
                if self.is_service(module) { self.outdate(slot) } else { self.stop_slot(slot) }
            }
        }
    }

    /// No agent has told what it has yet.
    fn is_unknown(&self, id: HostId) -> bool {
        self.hosts[&id].agent_pid.is_none()
    }

    /// A drained host stays open, for the vtasks that may finish there. Its gate keeps the rest away.
    pub(crate) fn open_host(&mut self, id: HostId) {
        if self.hosts.contains_key(&id) {
            self.books.cell.set_open(id, self.host_status(id) == HostStatus::Up);
        }
    }

    /// Its slots must be gone.
    pub(crate) fn forget_host(&mut self, id: HostId) {
        add_to(&mut self.books.total, &self.hosts[&id].live.capacity, -1);
        self.books.holds.remove(&id);
        self.books.waiters.values_mut().for_each(|waiter| waiter.forget_host(id));
        self.books.cell.remove_host(id);
    }

    /// Whether the host is in the module's cluster, and would take one of its slots if it were empty.
    pub(crate) fn may_host(&self, module: ModuleId, host: HostId) -> bool {
        match self.is_unknown(host) {
            true => self.is_in(&self.modules[&module].live.spec.cluster, host),
            false => self.books.cell.could_ever_fit_on(self.shape(module), host),
        }
    }

    /// What its agent has measured, under what an outside monitor has set.
    pub(crate) fn used_on(&self, id: HostId) -> Resources {
        let host = &self.hosts[&id];
        let mut used = host.live.usage.map(|(usage, _)| usage.resources()).unwrap_or_default();
        used.extend(amounts_under(USED, &host.parameters));
        used
    }
}
