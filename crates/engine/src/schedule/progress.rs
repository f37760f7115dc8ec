//! `node_progress_gap`: no host runs far ahead of the slowest in its group.

use super::Seat;
use super::gates::Gate;
use crate::{Engine, Owner, Stored};
use scalebox_model::*;

impl Engine {
    pub(super) fn progress_name(&self, module: ModuleId, host: HostId) -> String {
        format!("node_progress:{}:{}", self.modules[&module].live.spec.name, self.hosts[&host].name)
    }

    pub(super) fn progress_gate(&self, seat: Seat) -> Gate {
        let module = &self.modules[&seat.module].live;
        let Some((count, _)) = module.progress.get(&seat.host) else { return Ok(()) };
        for (rule, (_, gap)) in module.patterns.progress.iter().enumerate() {
            if let Some((least, slowest)) = self.slowest_peer(seat.module, seat.host, rule)
                && count.saturating_sub(least) >= *gap
            {
                let name = |host| self.hosts[host].name.clone();
                let ahead = count.saturating_sub(least);
                return Err(Wait::ProgressGap { host: name(&seat.host), slowest: name(&slowest), ahead, gap: *gap });
            }
        }
        Ok(())
    }

    /// The other host of the group with the lowest count. A lost, drained or set-aside host holds nobody back.
    fn slowest_peer(&self, module: ModuleId, host: HostId, rule: usize) -> Option<(i64, HostId)> {
        let progress = &self.modules[&module].live.progress;
        let group = progress.get(&host)?.1[rule].as_ref()?;
        let takes_work = |host: &HostId| {
            self.hosts[host].status == HostStatus::Away
                && !self.hosts[host].drained
                && !self.is_set_aside(Seat { module, host: *host, slot: None })
        };
        let peers =
            progress.iter().filter(|(other, (_, groups))| **other != host && groups[rule].as_ref() == Some(group));
        peers.filter(|(other, _)| takes_work(other)).map(|(other, (count, _))| (*count, *other)).min()
    }

    pub(crate) fn rebuild_progress(&mut self, id: ModuleId) -> Stored<()> {
        self.modules.live(&id).progress.clear();
        if self.modules[&id].live.patterns.progress.is_empty() {
            return Ok(());
        }
        self.hosts_of(id).into_iter().try_for_each(|host| self.track_progress(id, host))
    }

    fn track_progress(&mut self, id: ModuleId, host: HostId) -> Stored<()> {
        let module = &self.modules[&id];
        let name = self.hosts[&host].name.as_bytes();
        let group = |(regex, _): &(regex::bytes::Regex, i64)| regex.find(name).filter(|found| found.start() == 0);
        let groups = module.live.patterns.progress.iter().map(|rule| Some(group(rule)?.as_bytes().to_vec())).collect();
        let count = self.store.semaphore(Owner::app(module.app), &self.progress_name(id, host))?;
        self.modules.live(&id).progress.insert(host, (count.unwrap_or(0), groups));
        Ok(())
    }

    /// A host that joins, returns or is undrained starts at its group's minimum, so that it stops no one.
    pub(crate) fn join_progress(&mut self, id: ModuleId, host: HostId) -> Stored<()> {
        let rules = self.modules[&id].live.patterns.progress.len();
        if rules == 0 || !self.runs_on(id, host) {
            return Ok(());
        }
        self.track_progress(id, host)?;
        let own = self.modules[&id].live.progress[&host].0;
        let minimums = (0..rules).filter_map(|rule| self.slowest_peer(id, host, rule));
        let count = minimums.map(|(least, _)| least).min().unwrap_or(own).max(own);
        self.set_semaphore(Owner::app(self.modules[&id].app), &self.progress_name(id, host), Some(count))
    }

    pub(crate) fn on_progress_change(&mut self, id: ModuleId, host: &str, value: Option<i64>) {
        let host = self.host_named(&self.modules[&id].live.spec.cluster, host);
        if let Some((count, _)) = host.and_then(|host| self.modules.live(&id).progress.get_mut(&host)) {
            *count = value.unwrap_or(0);
            self.wake_module(id);
        }
    }
}
