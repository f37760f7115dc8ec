//! The time of batch jobs' nodes that each module has had. Half of a node for a minute counts as half a minute.

use super::{Job, Micros, State};
use scalebox_model::*;
use serde::{Deserialize, Serialize};

/// Only the sum over an app's modules means something.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeTime {
    /// The time of the jobs that the module pays for, less what other apps have used of it, plus what it has used of
    /// theirs. A job's time is added only when its payer changes or its agent ends.
    pub allocated: i64,
    pub worked: Micros,
    /// The part of `worked` whose results did not count.
    pub redone: Micros,
}

impl State {
    pub fn edit_node_time(&mut self, module: ModuleId) -> &mut NodeTime {
        &mut self.catalog.modules.edit(&module).node_time
    }

    /// For how long the slot has been a replica, if it is one. A restart of the server begins the count again.
    pub fn replica_age(&self, id: SlotId) -> Option<Micros> {
        let slot = self.slot(id);
        (slot.runner.is_some() && self.is_service(slot.module)).then(|| self.now - slot.live.started)
    }

    /// The job in which the host's agent runs.
    pub fn job_on(&self, id: HostId) -> Option<&Job> {
        let host = self.host(id);
        let jobs = &self.pools.get(&host.cluster)?.jobs;
        let mut named = jobs.range(host.name.clone()..).map(|(_, job)| job).take_while(|job| job.host == host.name);
        named.find(|job| self.host_of_job(&host.cluster, job) == Some(id))
    }

    /// How much node time the slot uses in `time`, if it is in a batch job. That is its largest part of any of the
    /// node's resources. A slot that claims nothing counts as one CPU, or less if its app has more slots than CPUs.
    pub fn node_time_of(&self, id: SlotId, time: Micros) -> Option<Micros> {
        let (slot, host) = (self.slot(id), self.host(self.slot(id).host));
        self.job_on(slot.host)?;
        let part = |name: &str, amount: Amount| Some(amount.0 as f64 / host.live.capacity.get(name)?.0.max(1) as f64);
        let claimed = slot.claim.iter().flat_map(|claim| &claim.resources);
        let share = claimed.filter_map(|(name, amount)| part(name, *amount)).reduce(f64::max).unwrap_or_else(|| {
            let is_peer =
                |it: &&SlotId| self.slot(**it).runner.is_some() && self.app_of_slot(**it) == self.app_of_slot(id);
            part(CPU, Amount::ONE)
                .unwrap_or(1.0)
                .min(1.0 / host.live.slots.iter().filter(is_peer).count().max(1) as f64)
        });
        Some((time as f64 * share.min(1.0)) as Micros)
    }
}
