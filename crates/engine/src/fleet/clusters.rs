//! Which hosts a cluster has, and what people change about them.

use crate::schedule::Place;
use crate::state::entities::HEAD;
use crate::{Effect, Engine, Handled, Stored};
use scalebox_model::*;
use scalebox_protocol::{FromServer, HostChange, Refusal, RefusalKind};
use std::collections::BTreeMap;

impl Engine {
    pub(crate) fn is_in(&self, cluster: &str, host: HostId) -> bool {
        let declares_head =
            || self.cluster_spec(cluster).is_some_and(|spec| spec.hosts.iter().any(|host| host.name == HEAD_HOST));
        self.hosts[&host].cluster == cluster || host == HEAD && declares_head()
    }

    pub(crate) fn cluster_spec(&self, name: &str) -> Option<&ClusterSpec> {
        self.clusters.values().map(|spec| &**spec).find(|spec| spec.name == name)
    }

    pub(super) fn declared_host(&self, host: HostId) -> Option<&HostSpec> {
        let host = &self.hosts[&host];
        self.cluster_spec(&host.cluster)?.hosts.iter().find(|declared| declared.name == host.name)
    }

    pub(crate) fn head_of(&self, cluster: &str) -> HostId {
        let own = self.cluster_spec(cluster).and_then(ClusterSpec::own_head);
        own.and_then(|host| self.host_named(cluster, &host.name)).unwrap_or(HEAD)
    }

    pub(crate) fn host_named(&self, cluster: &str, name: &str) -> Option<HostId> {
        match name {
            HEAD_HOST => Some(self.head_of(cluster)),
            _ => self.directory.hosts.get(&(cluster.to_owned(), name.to_owned())).copied(),
        }
    }

    /// The name under which a module of `cluster` knows `short` or `short.cluster`.
    pub(crate) fn short_name(&self, cluster: &str, name: &str) -> String {
        let short = match name.split_once('.') {
            Some((short, suffix)) if suffix == cluster || short == HEAD_HOST => short,
            _ => name,
        };
        self.host_named(cluster, short).map_or(short, |host| &self.hosts[&host].name).to_owned()
    }

    /// The hosts on which the module has slots, or for an elastic module may have them.
    pub(crate) fn hosts_of(&self, module: ModuleId) -> Vec<HostId> {
        self.hosts.keys().copied().filter(|host| self.runs_on(module, *host)).collect()
    }

    pub(crate) fn runs_on(&self, id: ModuleId, host: HostId) -> bool {
        let module = &self.modules[&id].live;
        module.slots.by_host.contains_key(&host) || self.is_elastic(id) && self.may_host(id, host)
    }

    pub(crate) fn data_root(&self, cluster: &str) -> String {
        let declared = self.cluster_spec(cluster).and_then(|spec| spec.parameters.get("data_root"));
        declared.unwrap_or(&self.config.default_data_root).clone()
    }

    /// A host that a user has named.
    pub(crate) fn find_host(&self, name: &str) -> Result<HostId, Refusal> {
        let found: Vec<_> = match name.split_once('.') {
            Some((short, cluster)) => self.host_named(cluster, short).into_iter().collect(),
            None => self.hosts.iter().filter(|(_, host)| host.name == name).map(|(id, _)| *id).collect(),
        };
        match found[..] {
            [host] => Ok(host),
            [] => Err(RefusalKind::NotFound.because(format!("there is no host {name}"))),
            _ => Err(RefusalKind::Invalid.because(format!("several clusters have a host {name}: say {name}.CLUSTER"))),
        }
    }

    pub(crate) fn change_host(&mut self, name: &str, change: HostChange) -> Handled<()> {
        let id = self.find_host(name)?;
        match change {
            HostChange::Drain => {
                self.hosts.edit(&id).drained = true;
                for slot in self.hosts[&id].live.slots.clone() {
                    self.recall(slot, 0);
                }
                self.on_host_change(id)?;
            }
            HostChange::Undrain => {
                let was_drained = std::mem::take(&mut self.hosts.edit(&id).drained);
                self.offer_host(id, was_drained)?;
            }
            HostChange::Set(parameters) => {
                crate::place::check_amounts(&parameters)?;
                self.set_parameters(id, parameters)?;
            }
            HostChange::Delete if id == HEAD || self.is_at_work(id) => {
                let way_out =
                    if id == HEAD { "it is the server's own" } else { "drain it and let its tasks end first" };
                return Err(RefusalKind::Invalid.because(format!("host {name} cannot be deleted: {way_out}")).into());
            }
            HostChange::Delete => self.delete_host(id)?,
        }
        Ok(())
    }

    fn set_parameters(&mut self, id: HostId, parameters: BTreeMap<String, String>) -> Stored<()> {
        let host = self.hosts.edit(&id);
        host.parameters.extend(parameters);
        host.parameters.retain(|_, value| !value.is_empty());
        self.book_host(id);
        self.reshape_for_devices(id);
        self.stop_unwelcome_slots(id);
        self.offer_host(id, false)
    }

    fn is_at_work(&self, id: HostId) -> bool {
        self.host_status(id) == HostStatus::Up && !(self.hosts[&id].drained && self.attempts_on(id).is_empty())
    }

    fn delete_host(&mut self, id: HostId) -> Stored<()> {
        if let Some(peer) = self.hosts[&id].live.peer {
            self.emit(Effect::Send(peer, FromServer::Refused("its host has been deleted".into())));
        }
        if self.hosts[&id].status == HostStatus::Away {
            self.lose_host(id, "it was deleted")?;
        }
        for slot in self.hosts[&id].live.slots.clone() {
            self.remove_slot(slot)?;
        }
        for module in self.modules.ids() {
            self.clear_place(module, Place::Host(id))?;
            self.modules.live(&module).progress.remove(&id);
        }
        for cleanup in self.cleanups_of(id) {
            self.on_cleaned(id, cleanup);
        }
        self.end_agent_of(id);
        self.forget_host(id);
        self.hosts.remove(&id);
        self.directory.hosts.retain(|_, host| *host != id);
        self.on_host_change(id)
    }
}
