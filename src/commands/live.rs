//! The running cluster in the form that `plan` and `simulate` read.

use crate::context::Context;
use crate::output;
use anyhow::Result;
use scalebox_capacity::{Item, Workload, export};
use scalebox_model::{CPU, HostStatus, ModuleId, Resources};
use scalebox_placement::{Group, HOST_LABEL, Host, Request};
use scalebox_protocol::{HostView, ModuleView, SlotView, ask};
use std::collections::BTreeMap;
use std::sync::Arc;

/// With several clusters, this label keeps each slot in its own.
const CLUSTER_LABEL: &str = "cluster";

struct Cluster {
    /// Those that take new work.
    hosts: Vec<HostView>,
    has_several: bool,
    modules: BTreeMap<ModuleId, ModuleView>,
}

impl Cluster {
    fn read(context: &mut Context) -> Result<Self> {
        let mut hosts = context.client.call(ask::Hosts)?;
        hosts.retain(|host| host.status == HostStatus::Up && !host.drained);
        let modules = context.client.call(ask::Modules(None))?;
        Ok(Self {
            has_several: hosts.iter().any(|host| host.cluster != hosts[0].cluster),
            hosts,
            modules: modules.into_iter().map(|module| (module.id, module)).collect(),
        })
    }

    fn host(&self, host: &HostView) -> Host {
        let (mut name, mut labels) = (host.name.clone(), host.labels.clone());
        if self.has_several {
            name = format!("{name}.{}", host.cluster);
            labels.insert(CLUSTER_LABEL.into(), host.cluster.clone());
        }
        Host { name, resources: host.resources.clone(), labels }
    }

    /// The slots that claim something now.
    fn workload(&self, slots: &[SlotView]) -> Workload {
        let hosts: Vec<_> = self.hosts.iter().map(|host| self.host(host)).collect();
        let positions: BTreeMap<_, _> = self.hosts.iter().enumerate().map(|(at, host)| (host.id, at)).collect();
        let mut requests = BTreeMap::new();
        let mut item = |slot: &SlotView| {
            let (module, host) = (self.modules.get(&slot.module_id)?, positions.get(&slot.host_id).copied());
            // A declared slot cannot move, so it goes with its host.
            let bound_to = if slot.elastic { None } else { Some(&hosts[host?]) };
            let key = (module.id, claimed(slot), bound_to.map(|host| &host.name));
            let request = requests.entry(key).or_insert_with(|| Arc::new(self.request(module, slot, bound_to))).clone();
            Some(Item { name: format!("{}.{}", group(module).name, slot.id), request, host, ..Item::default() })
        };
        let items = slots.iter().filter(|slot| !claimed(slot).is_empty()).filter_map(&mut item).collect();
        Workload { hosts, items }
    }

    fn request(&self, module: &ModuleView, slot: &SlotView, bound_to: Option<&Host>) -> Request {
        let (needs, mut require) = (&module.needs, module.needs.require.clone());
        if let Some(names) = require.get_mut(HOST_LABEL).filter(|_| self.has_several) {
            names.iter_mut().for_each(|name| *name = format!("{name}.{}", module.cluster));
        }
        match bound_to {
            Some(host) => drop(require.insert(HOST_LABEL.into(), vec![host.name.clone()])),
            None => {
                let is_known = self.has_several && self.hosts.iter().any(|host| host.cluster == module.cluster);
                require.extend(is_known.then(|| (CLUSTER_LABEL.into(), vec![module.cluster.clone()])));
            }
        }
        let avoided = |name: &String| {
            let named: Vec<_> = self.modules.values().filter(|other| other.name == *name).collect();
            let own = named.iter().find(|other| other.app_id == module.app_id).copied();
            own.map_or(named, |own| vec![own]).into_iter().map(group)
        };
        Request {
            only_devices: None,
            resources: claimed(slot),
            require,
            prefer: needs.prefer.clone(),
            group: Some(group(module)),
            avoid: needs.avoid.iter().flat_map(avoided).collect(),
            spread: needs.spread.clone(),
            max_per_host: needs.max_per_host,
            priority: needs.priority,
            best_effort: needs.best_effort,
        }
    }
}

/// A warm slot has given its CPU back.
fn claimed(slot: &SlotView) -> Resources {
    let mut resources = slot.resources.clone();
    resources.retain(|name, _| !(slot.warm && name == CPU));
    resources
}

fn group(module: &ModuleView) -> Group {
    Group { id: module.id.0, name: format!("{}.{}", module.app_id, module.name) }
}

pub fn workload(context: &mut Context) -> Result<Workload> {
    let slots = context.client.call(ask::Slots(None))?;
    Ok(Cluster::read(context)?.workload(&slots))
}

pub fn print_hosts(only_cluster: Option<&str>, context: &mut Context) -> Result<()> {
    let (cluster, mut csv) = (Cluster::read(context)?, Vec::new());
    let hosts = cluster.hosts.iter().filter(|host| only_cluster.is_none_or(|name| host.cluster == name));
    export::write_hosts(&hosts.map(|host| cluster.host(host)).collect::<Vec<_>>(), &mut csv)?;
    output::write(&csv)
}

pub fn print_slots(slots: &[SlotView], context: &mut Context) -> Result<()> {
    let mut csv = Vec::new();
    export::write_requests(&Cluster::read(context)?.workload(slots), &mut csv)?;
    output::write(&csv)
}
