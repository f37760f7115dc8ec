//! Hosts that join, go quiet, are lost and return.

use crate::state::entities::{HEAD, Host, Phase};
use crate::state::timers::Timer;
use crate::{Effect, Engine, MILLISECOND, PeerId, SECOND, Stored, TaskState};
use scalebox_model::*;
use scalebox_protocol::{FromServer, Hello, SlotEnd, ToAgent};
use std::collections::BTreeMap;

const HEARTBEATS_PER_TIMEOUT: u64 = 6;
/// How long a stopping server waits for `h0`, beyond its tasks' grace.
const STOP_PATIENCE: crate::Micros = 30 * SECOND;

impl Engine {
    pub(crate) fn host_status(&self, host: HostId) -> HostStatus {
        let host = &self.hosts[&host];
        if host.live.peer.is_some() { HostStatus::Up } else { host.status }
    }

    pub fn is_head_up(&self) -> bool {
        self.host_status(HEAD) == HostStatus::Up
    }

    /// Host timeouts begin afresh here, also when a server starts.
    pub(crate) fn index_host(&mut self, id: HostId) {
        let host = &self.hosts[&id];
        self.directory.hosts.insert((host.cluster.clone(), host.name.clone()), id);
        if host.status == HostStatus::Away {
            self.hosts.live(&id).last_heard = self.now;
            self.timers.set(Timer::HostSilent(id), self.now + self.config.host_timeout / 2);
        }
    }

    pub(super) fn add_host(&mut self, name: &str, cluster: &str) -> HostId {
        let id = self.next_id(|ids| &mut ids.host);
        self.hosts.insert(id, Host::declared(name, cluster));
        self.index_host(id);
        id
    }

    pub(super) fn on_hello(&mut self, peer: PeerId, hello: Hello) -> Stored<()> {
        let known = if hello.name == HEAD_HOST { Some(HEAD) } else { self.host_named(&hello.cluster, &hello.name) };
        if let Err(reason) = self.check_hello(known, &hello) {
            self.emit(Effect::Send(peer, FromServer::Refused(reason)));
            self.emit(Effect::Close(peer));
            return Ok(());
        }
        let id = known.unwrap_or_else(|| self.add_host(&hello.name, &hello.cluster));
        self.disconnect(id);
        let host = &self.hosts[&id];
        if host.status == HostStatus::Away && host.boot != hello.boot {
            if host.machine == 0 || host.machine == hello.machine && host.kernel == hello.kernel {
                self.lose_processes(id, "its agent was restarted")?;
            } else if host.machine == hello.machine {
                self.lose_host(id, "it has booted again")?;
            } else {
                self.lose_host(id, "another machine joined under its name")?;
            }
        }
        let is_back = self.hosts[&id].status != HostStatus::Away || self.hosts[&id].machine == 0;
        let declared_address = self.declared_host(id).and_then(|host| host.address.clone());
        let host = self.hosts.edit(&id);
        host.status = HostStatus::Away;
        (host.machine, host.kernel, host.boot) = (hello.machine, hello.kernel, hello.boot);
        (host.address, host.agent_pid) = (declared_address.or(Some(hello.address)), Some(hello.pid));
        (host.resources, host.labels) = (hello.resources, hello.labels);
        (host.devices, host.enforcement) = (hello.devices, hello.enforcement);
        (host.device_names, host.locality) = (hello.device_names, hello.locality);
        self.index_host(id);
        self.hosts.live(&id).peer = Some(peer);
        self.directory.agents.insert(peer, id);
        self.set_lifetime(id, hello.time_left);
        self.note_reached(id);
        self.tell(id, self.welcome());
        self.hosts.live(&id).offers_all_devices = false;
        self.book_host(id);
        self.reshape_for_devices(id);
        self.ask_for_usage(id);
        let runners = hello.runners.into_iter().collect();
        self.reconcile_attempts(id, hello.attempts.into_iter().collect(), &runners)?;
        self.reconcile_runners(id, runners)?;
        for cleanup in self.cleanups_of(id) {
            self.send_cleanup(cleanup);
        }
        if self.stopping && id == HEAD {
            self.timers.cancel(Timer::StopOverdue);
            self.on_stop();
        }
        if is_back && id != HEAD {
            self.log(None, "host", "info", format!("host {} has joined", hello.name))?;
        }
        self.offer_host(id, is_back)
    }

    pub(super) fn welcome(&self) -> ToAgent {
        let host_timeout_ms = self.config.host_timeout / MILLISECOND;
        ToAgent::Welcome { heartbeat_ms: host_timeout_ms / HEARTBEATS_PER_TIMEOUT, host_timeout_ms }
    }

    fn check_hello(&self, known: Option<HostId>, hello: &Hello) -> Result<(), String> {
        check_host_name(&hello.name).and(check_host_name(&hello.cluster))?;
        match known.map(|id| &self.hosts[&id]) {
            Some(host) if host.live.peer.is_some() && host.machine != hello.machine => Err(format!(
                "host {} is up already, at {} with process {}; give this agent another --name",
                host.name,
                host.address.as_deref().unwrap_or_default(),
                host.agent_pid.unwrap_or_default()
            )),
            _ => Ok(()),
        }
    }

    /// What the agent does not list never reached it, or was given back. What it lists in vain is stale.
    fn reconcile_attempts(
        &mut self,
        host: HostId,
        listed: BTreeMap<AttemptId, bool>,
        runners: &BTreeMap<RunnerId, bool>,
    ) -> Stored<()> {
        for attempt in self.attempts_on(host) {
            let slot = &self.slots[&self.flight.attempts[&attempt].slot];
            // With its slot gone, news of its start may have been lost with the connection.
            let must_not_repeat = self.modules[&slot.module].live.spec.faults.never_rerun
                && slot.runner.is_none_or(|runner| !runners.contains_key(&runner));
            match listed.get(&attempt) {
                None if must_not_repeat => self.on_lost(attempt, "its slot ended while the server was out of reach")?,
                None => self.on_returned(attempt)?,
                Some(true) => self.on_started(attempt)?,
                Some(false) => {}
            }
        }
        for attempt in listed.into_keys() {
            let task = self.flight.task(attempt).filter(|_| self.holds(host, attempt));
            if let Some(cause) = task.map_or(Some(Cause::Lost), |task| task.extra.lease.as_ref()?.stopping) {
                self.tell(host, ToAgent::Stop(attempt, cause));
            }
        }
        Ok(())
    }

    fn reconcile_runners(&mut self, host: HostId, listed: BTreeMap<RunnerId, bool>) -> Stored<()> {
        for (runner, _) in
            listed.iter().filter(|(runner, _)| self.slot_of_runner(host, **runner).is_none()).collect::<Vec<_>>()
        {
            self.tell(host, ToAgent::StopSlot(*runner));
        }
        for id in self.hosts[&host].live.slots.clone() {
            let slot = &self.slots[&id];
            let Some(runner) = slot.runner else { continue };
            match (listed.get(&runner), slot.phase) {
                (None, _) => self.on_slot_ended(id, SlotEnd::Stopped)?,
                (Some(_), Phase::Stopping) => self.tell(host, ToAgent::StopSlot(runner)),
                (Some(true), Phase::Starting) => self.on_slot_up(id)?,
                // A recall, or the news that a gate had opened, may have been lost.
                (Some(_), _) => {
                    self.recall(id, 0);
                    self.on_gate(id, None)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn attempts_on(&self, host: HostId) -> Vec<AttemptId> {
        self.hosts[&host].live.slots.iter().flat_map(|slot| self.slots[slot].live.attempts()).collect()
    }

    /// Lets every app use a host that has joined, returned or changed. `is_new` if it has taken no work for a while.
    pub(super) fn offer_host(&mut self, host: HostId, is_new: bool) -> Stored<()> {
        for module in self.modules.ids() {
            if self.apps[&self.modules[&module].app].status.has_ended() {
                continue;
            }
            self.declare_slots_on(module, host)?;
            if is_new {
                self.join_progress(module, host)?;
            }
            self.wake_on_host(module, host);
        }
        self.on_host_change(host)
    }

    /// A host's state decides its own slots, and for other hosts whether there is somewhere else to go.
    pub(super) fn on_host_change(&mut self, host: HostId) -> Stored<()> {
        self.watchers.epoch += 1;
        self.open_host(host);
        self.review_soon();
        for slot in self.hosts.get(&host).map(|host| host.live.slots.clone()).unwrap_or_default() {
            self.sync_slot(slot)?;
        }
        for module in self.modules.ids() {
            if self.modules[&module].shown_counts().ready > 0 || self.modules[&module].live.spec.service.is_some() {
                self.wake_module(module);
            }
        }
        Ok(())
    }

    pub(crate) fn on_agent_gone(&mut self, peer: PeerId) -> Stored<()> {
        let Some(host) = self.directory.agents.remove(&peer) else { return Ok(()) };
        self.hosts.live(&host).peer = None;
        if self.stopping && host == HEAD {
            self.exit_after_jobs();
        }
        self.on_host_change(host)
    }

    pub(super) fn disconnect(&mut self, host: HostId) {
        if let Some(peer) = self.hosts.live(&host).peer.take() {
            self.directory.agents.remove(&peer);
            self.emit(Effect::Close(peer));
        }
    }

    pub(super) fn on_goodbye(&mut self, peer: PeerId, host: HostId) -> Stored<()> {
        self.on_agent_gone(peer)?;
        self.emit(Effect::Close(peer));
        // `h0` comes back with the server, and its disk with it.
        if host == HEAD {
            self.lose_processes(host, "its agent has stopped")
        } else {
            self.lose_host(host, "its agent has stopped")
        }
    }

    /// The second half of the timeout counts from when the first is noticed. So a server that was itself held up, by a
    /// slow disk or a paused machine, gives its hosts time to be heard.
    pub(crate) fn on_host_silent(&mut self, id: HostId) -> Stored<()> {
        let Some(host) = self.hosts.get(&id).filter(|host| host.status == HostStatus::Away) else { return Ok(()) };
        let (half, heard) = (self.config.host_timeout / 2, host.live.last_heard);
        if heard + half > self.now {
            self.timers.set(Timer::HostSilent(id), heard + half);
            return Ok(());
        }
        if host.live.missed_since.is_none_or(|missed| missed <= heard) {
            self.hosts.live(&id).missed_since = Some(self.now);
            self.timers.set(Timer::HostSilent(id), self.now + half);
            return Ok(());
        }
        if self.is_shut_out(id) {
            return Ok(());
        }
        self.lose_host(id, &format!("it was silent for {} s", self.config.host_timeout as f64 / SECOND as f64))
    }

    /// Its silence says nothing, since it has no way to reach this server. So its tasks stay its own.
    pub(crate) fn is_shut_out(&self, id: HostId) -> bool {
        self.config.server.listen.is_none() && id != HEAD && self.hosts[&id].status == HostStatus::Away
    }

    pub(crate) fn lose_host(&mut self, id: HostId, why: &str) -> Stored<()> {
        self.disconnect(id);
        if self.stopping && id == HEAD {
            self.emit(Effect::Exit);
        }
        self.hosts.edit(&id).status = HostStatus::Lost;
        let text = format!("host {} is lost: {why}", self.hosts[&id].name);
        self.lose_processes(id, &text)?;
        self.settle_vtasks()?;
        self.recover_vtasks(id)?;
        self.log(None, "host", "warn", text)?;
        self.on_host_change(id)
    }

    /// No one can say what ran. The first task of each slot is taken to have started, so that a task which takes its
    /// host down at once is still counted, and one that must not repeat is not repeated.
    fn lose_processes(&mut self, host: HostId, why: &str) -> Stored<()> {
        for slot in self.hosts[&host].live.slots.clone() {
            let queue = &self.slots[&slot].live.queue;
            let started =
                |attempt: &AttemptId| self.flight.task(*attempt).is_some_and(|task| task.state == TaskState::Running);
            let is_one_run = self.modules[&self.slots[&slot].module].live.spec.launch.batch_atomic;
            let presumed = if is_one_run { queue.len() } else { usize::from(!queue.iter().any(started)) };
            for attempt in queue.iter().take(presumed).copied().collect::<Vec<_>>() {
                self.on_started(attempt)?;
            }
            self.put_slot_down(slot, why)?;
        }
        Ok(())
    }

    pub(crate) fn on_stop(&mut self) {
        self.stopping = true;
        self.review_soon();
        if !self.is_head_up() {
            // An agent that is redialling still has tasks to end, and gets here within moments.
            let has_slots = self.hosts[&HEAD].live.slots.iter().any(|slot| self.slots[slot].runner.is_some());
            self.timers
                .set_no_later_than(Timer::StopOverdue, self.now + if has_slots { 2 * SECOND } else { SECOND / 2 });
            return;
        }
        let graces = self.modules.values().filter_map(|module| module.live.spec.launch.grace_seconds);
        let grace = crate::seconds(graces.fold(0.0, f64::max));
        self.timers.set_no_later_than(Timer::StopOverdue, self.now + grace + STOP_PATIENCE);
        self.tell(HEAD, ToAgent::Shutdown);
    }
}
