//! What each host has to offer, and the labels by which it is chosen.

use super::{HEAD, State, add_to};
use scalebox_model::*;
use std::collections::BTreeMap;

/// A resource of which a host has one for each whole CPU, and a pinned slot keeps its own even while it is idle.
pub(crate) const PINNED_CORES: &str = "cores to pin";
const TOTAL: &str = "total.";
const USED: &str = "used.";
const LABEL: &str = "label.";

/// A label that exactly the cluster's hosts have. `h0` may be in several.
pub(super) fn cluster_label(cluster: &str) -> String {
    format!("cluster {cluster}")
}

fn amounts_under(prefix: &str, parameters: &BTreeMap<String, String>) -> impl Iterator<Item = (String, Amount)> {
    parameters.iter().filter_map(move |(name, text)| Some((name.strip_prefix(prefix)?.into(), text.parse().ok()?)))
}

impl State {
    /// Call it when the host's resources, labels, parameters or clusters have changed.
    pub fn book_host(&mut self, id: HostId) {
        let host = &self.fleet.hosts[&id];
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
        let declaring = self.fleet.clusters.keys().filter(|cluster| id == HEAD && self.is_in(cluster, id));
        let mut labels = self.labels_of(id);
        labels.extend(declaring.chain([&host.cluster]).map(|cluster| (cluster_label(cluster), String::new())));
        let mut resources = capacity.clone();
        resources.insert(PINNED_CORES.into(), Amount::whole(cpus.0 / Amount::ONE.0));
        self.allocations.cell.set_host(id, scalebox_placement::Host { name: host.name.clone(), resources, labels });
        add_to(&mut self.allocations.total, &host.live.capacity, -1);
        add_to(&mut self.allocations.total, &capacity, 1);
        self.fleet.hosts.live(&id).capacity = capacity;
        self.open_host(id);
        // Shares are parts of all hosts' capacity.
        Vec::from_iter(self.allocations.waiters.apps()).into_iter().for_each(|app| self.update_standing(app));
        self.note_host_change();
    }

    /// Its agent's, under the `label.*` parameters.
    pub fn labels_of(&self, id: HostId) -> BTreeMap<String, String> {
        let host = self.host(id);
        let set =
            host.parameters.iter().filter_map(|(name, value)| Some((name.strip_prefix(LABEL)?.into(), value.clone())));
        host.labels.clone().into_iter().chain(set).collect()
    }

    /// No agent has told what it has yet.
    pub(super) fn is_unknown(&self, id: HostId) -> bool {
        self.host(id).agent_pid.is_none()
    }

    /// A drained host stays open, for the vtasks that may finish there. Its gate keeps the rest away.
    pub fn open_host(&mut self, id: HostId) {
        if self.fleet.hosts.contains_key(&id) {
            self.allocations.cell.set_open(id, self.host_status(id) == HostStatus::Up);
        }
    }

    /// Whether the host is in the module's cluster, and would take one of its slots if it were empty. Where its
    /// tasks differ in what they ask for, only its constraints count.
    pub fn may_host(&self, module: ModuleId, host: HostId) -> bool {
        match self.is_unknown(host) {
            true => self.is_in(&self.module(module).live.spec.cluster, host),
            false => {
                let shape = self.sizes(module).map_or(self.shape(module), |sizes| &sizes.rules);
                self.allocations.cell.could_ever_fit_on(shape, host)
            }
        }
    }

    /// The same for a task that is bound to the host. A learned claim shrinks to fit there, so it does not count.
    pub fn may_host_bound_task(&self, module: ModuleId, host: HostId) -> bool {
        self.may_host(module, host)
            || self
                .module(module)
                .live
                .demand
                .declared
                .as_ref()
                .is_some_and(|shape| self.cell().could_ever_fit_on(shape, host))
    }

    /// What its agent has measured, under what an outside monitor has set.
    pub fn used_on(&self, id: HostId) -> Resources {
        let host = self.host(id);
        let mut used = host.live.usage.map(|(usage, _)| usage.resources()).unwrap_or_default();
        used.extend(amounts_under(USED, &host.parameters));
        used
    }
}
