//! The machine behind a host's name, and how it came to leave.

use super::{FailureDomain, HEAD, Host, Membership, Micros, SECOND, State, Verdict};
use scalebox_model::*;
use std::collections::BTreeMap;

/// An agent's clock and the server's may differ by this much on when its time is up.
const END_SLACK: Micros = 3 * SECOND;
/// How many absent machines a module remembers as quarantined. The oldest go first.
const MOST_ABSENT: usize = 256;

/// The node's name in its batch system, for an agent in one of the server's jobs.
fn batch_node(labels: &BTreeMap<String, String>) -> Option<&String> {
    BatchSystem::ALL.iter().find_map(|system| labels.get(system.node_label()))
}

/// What tells machines apart. Each batch job has a new agent directory, so there it is the node's name.
pub(crate) fn machine_key(labels: &BTreeMap<String, String>, machine: u64) -> String {
    batch_node(labels).cloned().unwrap_or_else(|| format!("{machine:x}"))
}

impl Host {
    pub fn machine_key(&self) -> String {
        machine_key(&self.labels, self.machine)
    }
}

impl State {
    /// The machine's own name, where the host's does not say it. `h0` is always the server's machine.
    pub fn machine_name(&self, id: HostId) -> Option<&str> {
        let host = Some(self.host(id)).filter(|_| id != HEAD)?;
        let node = batch_node(&host.labels).unwrap_or(&host.locality.node);
        let is_news = !node.is_empty() && node.split('.').next() != Some(&host.name);
        is_news.then_some(node)
    }

    /// The same, for the end of an event's text.
    pub fn machine_note(&self, id: HostId) -> String {
        self.machine_name(id).map(|name| format!(" (machine {name})")).unwrap_or_default()
    }

    /// Whether an agent that has stopped may start again with its files.
    pub fn may_come_back(&self, id: HostId) -> bool {
        let host = self.host(id);
        let is_taken_down =
            self.kept_agents().get(&(host.cluster.clone(), host.name.clone())).is_some_and(|it| it.is_ending);
        !(host.drained || is_taken_down || batch_node(&host.labels).is_some() || self.is_at_its_end(id))
    }

    pub fn is_at_its_end(&self, id: HostId) -> bool {
        self.host(id).planned_end.is_some_and(|end| end <= self.now + END_SLACK)
    }

    pub fn mark_lost(&mut self, id: HostId) {
        // A host that fell silent long before its end has died, however late that is noticed.
        let host = self.host(id);
        let was_heard_near_end = |end: Micros| end <= host.live.last_heard + self.config.host_timeout;
        let as_planned = self.is_at_its_end(id) && host.planned_end.is_some_and(was_heard_near_end);
        let host = self.edit_host(id);
        host.membership = Membership::Lost;
        host.planned_end.take_if(|_| !as_planned);
    }

    /// For a lost host.
    pub fn has_ended_as_planned(&self, id: HostId) -> bool {
        self.host(id).planned_end.is_some()
    }

    /// Keeps the module's quarantine of the host under its machine's key.
    pub fn put_quarantine_by(&mut self, module: ModuleId, host: HostId) {
        let taken = self.take_health(module, |domain, health| {
            domain == FailureDomain::Host(host) && matches!(health.verdict, Verdict::Quarantined { .. })
        });
        for (_, health) in taken {
            let key = self.host(host).machine_key();
            let absent = &mut self.catalog.modules.edit(&module).absent_machines;
            absent.drain(..(absent.len() + 1).saturating_sub(MOST_ABSENT));
            absent.push((key, health));
        }
    }

    pub fn resume_quarantine(&mut self, module: ModuleId, host: HostId) {
        let is_here = |(key, _): &(String, _)| *key == self.host(host).machine_key();
        if let Some(index) = self.module(module).absent_machines.iter().position(is_here) {
            let (_, kept) = self.catalog.modules.edit(&module).absent_machines.remove(index);
            self.edit_health(module, FailureDomain::Host(host), |health| *health = kept);
        }
    }
}
