//! Each host's `node_progress` count, as a copy of its semaphore.

use super::{Owner, State, StateChange, Stored};
use scalebox_model::*;

impl State {
    pub fn progress_name(&self, module: ModuleId, host: HostId) -> String {
        format!("node_progress:{}:{}", self.module(module).live.spec.name, self.host(host).name)
    }

    pub fn rebuild_progress(&mut self, id: ModuleId) -> Stored<()> {
        self.catalog.modules.live(&id).progress.clear();
        if self.catalog.modules[&id].live.patterns.progress.is_empty() {
            return Ok(());
        }
        self.hosts_of(id).into_iter().try_for_each(|host| self.track_progress(id, host))
    }

    pub fn track_progress(&mut self, id: ModuleId, host: HostId) -> Stored<()> {
        let module = &self.catalog.modules[&id];
        let name = self.fleet.hosts[&host].name.as_bytes();
        let group = |(regex, _): &(regex::bytes::Regex, i64)| regex.find(name).filter(|found| found.start() == 0);
        let groups = module.live.patterns.progress.iter().map(|rule| Some(group(rule)?.as_bytes().to_vec())).collect();
        let count = self.store.semaphore(Owner::app(module.app), &self.progress_name(id, host))?;
        self.catalog.modules.live(&id).progress.insert(host, (count.unwrap_or(0), groups));
        Ok(())
    }

    pub(super) fn on_progress_change(&mut self, id: ModuleId, host: &str, value: Option<i64>) {
        let host = self.host_named(&self.catalog.modules[&id].live.spec.cluster, host);
        if let Some((count, _)) = host.and_then(|host| self.catalog.modules.live(&id).progress.get_mut(&host)) {
            *count = value.unwrap_or(0);
            self.note(StateChange::Module(id));
        }
    }
}
