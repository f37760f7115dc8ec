//! `cluster up` and `down`: declared hosts whose agents the server starts, restarts and removes.

use super::{Errand, Finding, LONGEST_PAUSE, Login, SETTLING_TIME, Subject, Ticket, with_last_words};
use crate::{Engine, Micros, SECOND, Stored, back_off};
use scalebox_model::*;
use scalebox_protocol::{KeptAgentView, Refusal, RefusalKind, ToAgent};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// sshd, as on a jump host, starts to drop connections when ten are still logging in.
const LOGINS_AT_ONCE: usize = 10;
/// An agent whose connection has broken dials again within this time.
const REDIAL_TIME: Micros = SECOND;
const FIRST_PAUSE: Micros = 10 * SECOND;

/// The cluster and the short name.
pub(super) type HostKey = (String, String);

#[derive(Serialize, Deserialize)]
pub(crate) struct KeptAgent {
    login: Login,
    is_ending: bool,
    /// Something of ours may be on the host.
    was_reached: bool,
    problem: Option<String>,
}

#[derive(Default)]
pub(crate) struct KeptAgentLive {
    errand: Option<(Ticket, Step)>,
    /// When to log in next. None while the agent is up.
    due: Option<Micros>,
    up_since: Option<Micros>,
    /// It was started, and has not joined since.
    is_awaited: bool,
    failures: u32,
    quick_deaths: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Start,
    Remove,
}

impl Engine {
    pub(super) fn keep_agents(&mut self, cluster: &str, environment: BTreeMap<String, String>) -> Result<(), Refusal> {
        self.check_listening()?;
        let spec = self.clusters[&cluster.to_owned()].clone();
        let hosts: Vec<_> = spec.hosts.iter().filter(|host| host.name != HEAD_HOST).collect();
        if hosts.is_empty() {
            return Err(RefusalKind::Invalid.because(format!("cluster {cluster} declares no `hosts` to log in to")));
        }
        for host in hosts {
            let key = (cluster.to_owned(), host.name.clone());
            let set = self.host_named(cluster, &host.name).map_or(&host.parameters, |id| &self.hosts[&id].parameters);
            let parameter = |name: &str| set.get(name).or(spec.parameters.get(name)).cloned();
            let earlier = self.kept_agents.get(&key).filter(|kept| kept.was_reached).map(|kept| &kept.login);
            let directory = format!(".scalebox-{}.{cluster}-{:x}", host.name, self.wall.0);
            let login = Login {
                cluster: cluster.into(),
                host: host.name.clone(),
                destination: host.address.clone().unwrap_or(host.name.clone()),
                user: parameter("uname"),
                port: parameter("port"),
                parent: earlier.map_or(parameter("agent_dir"), |login| login.parent.clone()),
                directory: earlier.map_or(directory, |login| login.directory.clone()),
                environment: environment.clone(),
            };
            if self.kept_agents.contains_key(&key) {
                self.kept_agents.edit(&key).login = login;
            } else {
                let kept = KeptAgent { login, is_ending: false, was_reached: false, problem: None };
                self.kept_agents.insert(key.clone(), kept);
            }
            self.redirect_agent(&key, false);
        }
        Ok(())
    }

    pub(super) fn end_agents(&mut self, cluster: &str, environment: BTreeMap<String, String>) {
        for key in self.kept_agents.ids().into_iter().filter(|key| key.0 == cluster) {
            self.kept_agents.edit(&key).login.environment = environment.clone();
            self.redirect_agent(&key, true);
        }
    }

    /// A host that is deleted must not be started again.
    pub(crate) fn end_agent_of(&mut self, host: HostId) {
        let key = (self.hosts[&host].cluster.clone(), self.hosts[&host].name.clone());
        if self.kept_agents.contains_key(&key) {
            self.redirect_agent(&key, true);
        }
    }

    /// A person has asked, so no pause applies.
    fn redirect_agent(&mut self, key: &HostKey, is_ending: bool) {
        let kept = self.kept_agents.edit(key);
        (kept.is_ending, kept.problem) = (is_ending, None);
        let live = self.kept_agents.live(key);
        *live = KeptAgentLive { errand: live.errand.take(), due: Some(self.now), ..KeptAgentLive::default() };
    }

    fn host_that_is_up(&self, (cluster, name): &HostKey) -> Option<HostId> {
        self.host_named(cluster, name).filter(|host| self.host_status(*host) == HostStatus::Up)
    }

    pub(super) fn review_kept_agents(&mut self) {
        let mut logins = self.kept_agents.values().filter(|kept| kept.live.errand.is_some()).count();
        for key in self.kept_agents.ids() {
            let kept = &self.kept_agents[&key];
            if kept.live.errand.is_some() || self.stopping {
                continue;
            }
            if kept.is_ending && !kept.was_reached {
                self.kept_agents.remove(&key);
            } else if !kept.is_ending && self.host_that_is_up(&key).is_some() {
                self.note_agent_up(&key);
            } else if kept.is_ending || self.check_listening().is_ok() {
                let due = self.login_due(&key);
                if due > self.now {
                    self.review_at(due);
                } else if logins < LOGINS_AT_ONCE {
                    logins += 1;
                    self.log_in(key);
                }
            }
        }
    }

    fn note_agent_up(&mut self, key: &HostKey) {
        if self.kept_agents[key].problem.is_some() {
            self.kept_agents.edit(key).problem = None;
        }
        let live = self.kept_agents.live(key);
        (live.due, live.is_awaited, live.failures) = (None, false, 0);
        live.up_since.get_or_insert(self.now);
    }

    fn login_due(&mut self, key: &HostKey) -> Micros {
        let live = self.kept_agents.live(key);
        if let Some(since) = live.up_since.take() {
            live.quick_deaths = if self.now - since < SETTLING_TIME { live.quick_deaths + 1 } else { 0 };
        }
        let pause = back_off(REDIAL_TIME, live.quick_deaths.saturating_sub(1), LONGEST_PAUSE);
        *live.due.get_or_insert(self.now + pause)
    }

    fn log_in(&mut self, key: HostKey) {
        let kept = &self.kept_agents[&key];
        let (step, errand) = match kept.is_ending {
            true => (Step::Remove, Errand::RemoveAgent(kept.login.clone())),
            false => (Step::Start, Errand::StartAgent(kept.login.clone())),
        };
        let ticket = self.send_errand(Subject::Agent(key.clone()), errand);
        self.kept_agents.live(&key).errand = Some((ticket, step));
    }

    /// An agent may join before its log-in has returned, or under the next server.
    pub(crate) fn note_reached(&mut self, host: HostId) {
        let key = (self.hosts[&host].cluster.clone(), self.hosts[&host].name.clone());
        if self.kept_agents.get(&key).is_some_and(|kept| !kept.was_reached) {
            self.kept_agents.edit(&key).was_reached = true;
        }
    }

    pub(super) fn on_login_done(
        &mut self,
        key: &HostKey,
        ticket: &Ticket,
        result: Result<Finding, String>,
    ) -> Stored<()> {
        if !self.kept_agents.contains_key(key) {
            return Ok(());
        }
        let Some((_, step)) = self.kept_agents.live(key).errand.take_if(|(sent, _)| sent == ticket) else {
            return Ok(());
        };
        self.kept_agents.edit(key).was_reached |= result.is_ok();
        if self.kept_agents[key].is_ending != (step == Step::Remove) {
            return Ok(());
        }
        match result {
            Ok(Finding::LastWords(words)) => {
                let is_again = std::mem::replace(&mut self.kept_agents.live(key).is_awaited, true);
                self.kept_agents.live(key).due = Some(self.now + self.joining_time());
                if is_again && self.host_that_is_up(key).is_none() {
                    self.fail_login(key, with_last_words("its agent was started, but has not joined".into(), &words))?;
                }
            }
            Ok(_) => drop(self.kept_agents.remove(key)),
            Err(words) => {
                if let Some(host) = self.host_that_is_up(key).filter(|_| step == Step::Remove) {
                    self.tell(host, ToAgent::Shutdown);
                }
                self.fail_login(key, words)?;
            }
        }
        Ok(())
    }

    fn fail_login(&mut self, key: &HostKey, problem: String) -> Stored<()> {
        let live = self.kept_agents.live(key);
        live.due = live.due.max(Some(self.now + back_off(FIRST_PAUSE, live.failures, LONGEST_PAUSE)));
        live.failures += 1;
        if self.kept_agents[key].problem.as_ref() != Some(&problem) {
            self.log(None, "ssh", "error", format!("host {}: {problem}", key.1))?;
            self.kept_agents.edit(key).problem = Some(problem);
            self.watchers.epoch += 1;
        }
        Ok(())
    }

    /// Why a host that should be up is not.
    pub(crate) fn login_reason(&self, host: HostId) -> Option<Wait> {
        let host = &self.hosts[&host];
        let kept = self.kept_agents.get(&(host.cluster.clone(), host.name.clone())).filter(|kept| !kept.is_ending)?;
        Some(Wait::AgentStarting { host: host.name.clone(), problem: self.login_problem(kept) })
    }

    fn login_problem(&self, kept: &KeptAgent) -> Option<String> {
        let refusal = self.check_listening().err().filter(|_| !kept.is_ending);
        refusal.map(|refusal| refusal.message).or(kept.problem.clone())
    }

    pub(crate) fn kept_agent_views(&self, cluster: &str) -> Vec<KeptAgentView> {
        let kept = self.kept_agents.iter().filter(|(key, _)| key.0 == cluster);
        kept.map(|(key, kept)| KeptAgentView {
            host: key.1.clone(),
            up: self.host_that_is_up(key).is_some(),
            ending: kept.is_ending,
            problem: self.login_problem(kept),
        })
        .collect()
    }
}
