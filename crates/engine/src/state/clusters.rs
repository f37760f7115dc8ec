//! Which hosts a cluster has.

use super::{HEAD, State, StateChange, Table};
use scalebox_model::*;

impl State {
    pub fn clusters(&self) -> &Table<String, ClusterSpec> {
        &self.fleet.clusters
    }

    pub fn is_in(&self, cluster: &str, host: HostId) -> bool {
        let declares_head =
            || self.cluster_spec(cluster).is_some_and(|spec| spec.hosts.iter().any(|host| host.name == HEAD_HOST));
        self.host(host).cluster == cluster || host == HEAD && declares_head()
    }

    pub fn cluster_spec(&self, name: &str) -> Option<&ClusterSpec> {
        self.fleet.clusters.values().map(|spec| &**spec).find(|spec| spec.name == name)
    }

    pub fn declared_host(&self, host: HostId) -> Option<&HostSpec> {
        let host = self.host(host);
        self.cluster_spec(&host.cluster)?.hosts.iter().find(|declared| declared.name == host.name)
    }

    pub fn head_of(&self, cluster: &str) -> HostId {
        let own = self.cluster_spec(cluster).and_then(ClusterSpec::own_head);
        own.and_then(|host| self.host_named(cluster, &host.name)).unwrap_or(HEAD)
    }

    pub fn host_named(&self, cluster: &str, name: &str) -> Option<HostId> {
        match name {
            HEAD_HOST => Some(self.head_of(cluster)),
            _ => self.fleet.hosts_by_name.get(&(cluster.to_owned(), name.to_owned())).copied(),
        }
    }

    /// The name under which a module of `cluster` knows `short` or `short.cluster`.
    pub fn short_name(&self, cluster: &str, name: &str) -> String {
        let short = match name.split_once('.') {
            Some((short, suffix)) if suffix == cluster || short == HEAD_HOST => short,
            _ => name,
        };
        self.host_named(cluster, short).map_or(short, |host| &self.host(host).name).to_owned()
    }

    pub fn data_root(&self, cluster: &str) -> String {
        let declared = self.cluster_spec(cluster).and_then(|spec| spec.parameters.get("data_root"));
        declared.unwrap_or(&self.config.default_data_root).clone()
    }

    pub fn has_backend(&self, cluster: &str) -> bool {
        self.cluster_spec(cluster).is_some_and(|spec| spec.backend.is_some())
    }

    pub fn put_cluster(&mut self, spec: ClusterSpec) {
        self.fleet.clusters.insert(spec.name.clone(), spec);
        self.note(StateChange::Host);
    }
}
