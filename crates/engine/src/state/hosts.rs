//! Hosts and their connections.

use super::{Entry, Micros, PeerId, SECOND, State, StateChange, Table, Timer, add_to, seconds};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

const LONGEST_DRAIN: Micros = 600 * SECOND;
/// `h0`, which every store has from its start.
pub(crate) const HEAD: HostId = HostId(1);

/// The cluster and the short name.
pub(crate) type HostKey = (String, String);

#[derive(Clone, Copy)]
pub(crate) struct Lifetime {
    /// When the agent stops whatever still runs.
    pub end: Micros,
    pub length: Micros,
    /// The host that takes its place is up, so it drains before its time.
    pub is_replaced: bool,
}

impl Lifetime {
    /// The last stretch, in which no work of unknown length starts.
    pub fn drain(self) -> Micros {
        (self.length / 10).min(LONGEST_DRAIN)
    }
}

/// What lasts of a host's status. Whether one that has joined is up or away is up to its connection.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Membership {
    Declared,
    #[serde(rename = "away")]
    Joined,
    Lost,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Host {
    pub name: String,
    pub cluster: String,
    #[serde(rename = "status")]
    pub membership: Membership,
    pub drained: bool,
    pub address: Option<String>,
    pub machine: u64,
    pub kernel: String,
    pub boot: u64,
    pub agent_pid: Option<u32>,
    pub resources: Resources,
    pub labels: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, String>,
    #[serde(default)]
    pub devices: Vec<String>,
    #[serde(default)]
    pub device_names: Vec<DeviceNames>,
    #[serde(default)]
    pub locality: Locality,
    #[serde(default)]
    pub enforcement: Enforcement,
    /// When its agent's time is up. A lost host has one only if that is how it ended.
    #[serde(default)]
    pub planned_end: Option<Micros>,
}

impl Host {
    pub fn declared(name: &str, cluster: &str) -> Self {
        Self {
            name: name.into(),
            cluster: cluster.into(),
            membership: Membership::Declared,
            drained: false,
            address: None,
            machine: 0,
            kernel: String::new(),
            boot: 0,
            agent_pid: None,
            resources: Resources::new(),
            labels: BTreeMap::new(),
            parameters: BTreeMap::new(),
            devices: Vec::new(),
            device_names: Vec::new(),
            locality: Locality::default(),
            enforcement: Enforcement::default(),
            planned_end: None,
        }
    }
}

#[derive(Default)]
pub(crate) struct HostLive {
    pub peer: Option<PeerId>,
    pub last_heard: Micros,
    /// When it was last found to have been silent for half its timeout.
    pub missed_since: Option<Micros>,
    pub lifetime: Option<Lifetime>,
    pub slots: BTreeSet<SlotId>,
    /// Those that are up with nothing to do, the longest idle first.
    pub idle_slots: BTreeSet<(Micros, SlotId)>,
    /// Those that have all of a claim on resources.
    pub busy_slots: BTreeSet<SlotId>,
    /// Its agent's resources under the `total.*` parameters.
    pub capacity: Resources,
    /// Its spare devices count too.
    pub offers_all_devices: bool,
    /// Its agent's last report of the whole host, and when that came.
    pub usage: Option<(Usage, Micros)>,
    /// The same for a report that was not asked for. It is only shown.
    pub glimpse: Option<(Usage, Micros)>,
    pub memory: Option<super::MemoryReading>,
}

impl State {
    pub fn host(&self, id: HostId) -> &Entry<Host, HostLive> {
        &self.fleet.hosts[&id]
    }

    pub fn hosts(&self) -> &Table<HostId, Host, HostLive> {
        &self.fleet.hosts
    }

    pub fn agents(&self) -> &BTreeMap<PeerId, HostId> {
        &self.fleet.agents
    }

    /// A host that a user has named.
    pub fn find_host(&self, name: &str) -> Result<HostId, Refusal> {
        let found: Vec<_> = match name.split_once('.') {
            Some((short, cluster)) => self.host_named(cluster, short).into_iter().collect(),
            None => self.fleet.hosts.iter().filter(|(_, host)| host.name == name).map(|(id, _)| *id).collect(),
        };
        match found[..] {
            [host] => Ok(host),
            [] => Err(RefusalKind::NotFound.because(format!("there is no host {name}"))),
            _ => Err(RefusalKind::Invalid.because(format!("several clusters have a host {name}: say {name}.CLUSTER"))),
        }
    }

    pub fn host_status(&self, host: HostId) -> HostStatus {
        let host = self.host(host);
        match host.membership {
            _ if host.live.peer.is_some() => HostStatus::Up,
            Membership::Declared => HostStatus::Declared,
            Membership::Joined => HostStatus::Away,
            Membership::Lost => HostStatus::Lost,
        }
    }

    pub fn is_head_up(&self) -> bool {
        self.host_status(HEAD) == HostStatus::Up
    }

    /// Host timeouts begin afresh here, also when a server starts.
    pub(super) fn index_host(&mut self, id: HostId) {
        let host = &self.fleet.hosts[&id];
        self.fleet.hosts_by_name.insert((host.cluster.clone(), host.name.clone()), id);
        if host.membership == Membership::Joined {
            self.fleet.hosts.live(&id).last_heard = self.now;
            self.timers.set(Timer::HostSilent(id), self.now + self.config.host_timeout / 2);
        }
    }

    /// A host that its cluster declares gets the declared parameters, also when it returns after `host delete`.
    pub fn add_host(&mut self, name: &str, cluster: &str) -> HostId {
        let id = self.next_id(|ids| &mut ids.host);
        self.fleet.hosts.insert(id, Host::declared(name, cluster));
        self.fleet.hosts.edit(&id).parameters =
            self.declared_host(id).map(|host| host.parameters.clone()).unwrap_or_default();
        self.index_host(id);
        id
    }

    pub fn attempts_on(&self, host: HostId) -> Vec<AttemptId> {
        self.host(host).live.slots.iter().flat_map(|slot| self.slot(*slot).live.attempts()).collect()
    }

    /// Its silence says nothing, since it has no way to reach this server. So its tasks stay its own.
    pub fn is_shut_out(&self, id: HostId) -> bool {
        self.config.server.listen.is_none() && id != HEAD && self.host(id).membership == Membership::Joined
    }

    pub fn set_lifetime(&mut self, host: HostId, time: Option<scalebox_protocol::TimeLeft>) {
        self.fleet.hosts.live(&host).lifetime = time.map(|time| Lifetime {
            end: self.now + seconds(time.seconds),
            length: seconds(time.of_seconds),
            is_replaced: false,
        });
        self.save_planned_end(host);
    }

    fn save_planned_end(&mut self, id: HostId) {
        let end = self.host(id).live.lifetime.map(|lifetime| lifetime.end);
        if self.host(id).planned_end != end {
            self.fleet.hosts.edit(&id).planned_end = end;
            // The clock is saved with the meta record, and that time means nothing without it.
            self.meta.edit(&());
        }
    }

    pub fn seconds_left(&self, host: HostId) -> Option<u64> {
        self.host(host).live.lifetime.map(|lifetime| lifetime.end.saturating_sub(self.now) / SECOND)
    }

    pub fn edit_host(&mut self, id: HostId) -> &mut Host {
        self.note_host_change();
        self.fleet.hosts.edit(&id)
    }

    pub(super) fn note_host_change(&mut self) {
        self.touch_every_app();
        self.note(StateChange::Host);
    }

    /// For a host whose record has just been filled from its agent's `Hello`.
    pub fn connect(&mut self, id: HostId, peer: PeerId) {
        self.index_host(id);
        let host = self.fleet.hosts.live(&id);
        (host.peer, host.offers_all_devices, host.usage) = (Some(peer), false, None);
        self.fleet.agents.insert(peer, id);
        self.book_host(id);
    }

    /// Gives the connection that the host had.
    pub fn drop_connection(&mut self, id: HostId) -> Option<PeerId> {
        let peer = self.fleet.hosts.live(&id).peer.take()?;
        self.fleet.agents.remove(&peer);
        self.open_host(id);
        self.note_host_change();
        Some(peer)
    }

    pub fn host_of_peer(&self, peer: PeerId) -> Option<HostId> {
        self.fleet.agents.get(&peer).copied()
    }

    pub fn note_heard(&mut self, id: HostId) {
        self.fleet.hosts.live(&id).last_heard = self.now;
    }

    pub fn note_missed(&mut self, id: HostId) {
        self.fleet.hosts.live(&id).missed_since = Some(self.now);
    }

    pub fn shorten_lifetime(&mut self, id: HostId, end: Micros) {
        if let Some(lifetime) = &mut self.fleet.hosts.live(&id).lifetime {
            lifetime.end = lifetime.end.min(end);
            self.save_planned_end(id);
        }
    }

    pub fn mark_replaced(&mut self, id: HostId) {
        if let Some(lifetime) = self.fleet.hosts.live(&id).lifetime.as_mut().filter(|it| !it.is_replaced) {
            lifetime.is_replaced = true;
            self.note_host_change();
        }
    }

    /// Its slots must be gone.
    pub fn remove_host(&mut self, id: HostId) {
        for module in self.catalog.modules.ids() {
            self.catalog.modules.live(&module).progress.remove(&id);
            self.forget_pace(module, id);
        }
        add_to(&mut self.allocations.total, &self.fleet.hosts[&id].live.capacity, -1);
        self.forget_holds(id, |_, _| true);
        self.allocations.cell.remove_host(id);
        self.fleet.hosts.remove(&id);
        self.fleet.hosts_by_name.retain(|_, host| *host != id);
        self.note_host_change();
    }
}
