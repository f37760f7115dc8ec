//! `cluster up` and `down`: declared hosts whose agents the server starts, restarts and removes.

use super::jobs::{SETTLING_TIME, with_log_tail};
use super::pools::LONGEST_PAUSE;
use super::review;
use crate::feasibility;
use crate::state::{
    CommandId, CommandSubject, HostKey, KeptAgent, KeptAgentLive, LoginStep, Micros, ProviderCommand, ProviderResult,
    SECOND, SshLogin, State, Stored, back_off,
};
use scalebox_model::*;
use scalebox_protocol::{Refusal, RefusalKind, ToAgent};
use std::collections::BTreeMap;

/// sshd, as on a jump host, starts to drop connections when ten are still logging in.
const LOGINS_AT_ONCE: usize = 10;
/// An agent whose connection has broken dials again within this time.
const REDIAL_TIME: Micros = SECOND;
const FIRST_PAUSE: Micros = 10 * SECOND;

pub(super) fn keep_agents(
    state: &mut State,
    cluster: &str,
    environment: BTreeMap<String, String>,
) -> Result<(), Refusal> {
    feasibility::check_listening(state)?;
    let spec = state.clusters()[&cluster.to_owned()].clone();
    let hosts: Vec<_> = spec.hosts.iter().filter(|host| host.name != HEAD_HOST).collect();
    if hosts.is_empty() {
        return Err(RefusalKind::Invalid.because(format!("cluster {cluster} declares no `hosts` to log in to")));
    }
    for host in hosts {
        let key = (cluster.to_owned(), host.name.clone());
        let set = state.host_named(cluster, &host.name).map_or(&host.parameters, |id| &state.host(id).parameters);
        let parameter = |name: &str| set.get(name).or(spec.parameters.get(name)).cloned();
        let earlier = state.kept_agents().get(&key).filter(|kept| kept.may_have_directory()).map(|kept| &kept.login);
        let directory = format!(".scalebox-{}.{cluster}-{:x}", host.name, state.wall().0);
        let login = SshLogin {
            cluster: cluster.into(),
            host: host.name.clone(),
            destination: host.address.clone().unwrap_or(host.name.clone()),
            user: parameter("uname"),
            port: parameter("port"),
            parent: earlier.map_or(parameter("agent_dir"), |login| login.parent.clone()),
            directory: earlier.map_or(directory, |login| login.directory.clone()),
            environment: environment.clone(),
        };
        if state.kept_agents().contains_key(&key) {
            state.kept_agents_mut().edit(&key).login = login;
        } else {
            let kept = KeptAgent { login, is_ending: false, was_reached: false, is_starting: false, problem: None };
            state.kept_agents_mut().insert(key.clone(), kept);
        }
        redirect_agent(state, &key, false);
    }
    Ok(())
}

pub(super) fn end_agents(state: &mut State, cluster: &str, environment: BTreeMap<String, String>) {
    for key in state.kept_agents().ids().into_iter().filter(|key| key.0 == cluster) {
        state.kept_agents_mut().edit(&key).login.environment = environment.clone();
        redirect_agent(state, &key, true);
    }
}

/// A host that is deleted must not be started again.
pub(crate) fn end_agent_of(state: &mut State, host: HostId) {
    let key = (state.host(host).cluster.clone(), state.host(host).name.clone());
    if state.kept_agents().contains_key(&key) {
        redirect_agent(state, &key, true);
    }
}

/// A person has asked, so no pause applies.
fn redirect_agent(state: &mut State, key: &HostKey, is_ending: bool) {
    let now = state.now();
    let kept = state.kept_agents_mut().edit(key);
    (kept.is_ending, kept.problem) = (is_ending, None);
    let live = state.kept_agents_mut().live(key);
    *live = KeptAgentLive { command: live.command.take(), due: Some(now), ..KeptAgentLive::default() };
}

pub(super) fn review_kept_agents(state: &mut State) {
    let mut logins = state.kept_agents().values().filter(|kept| kept.live.command.is_some()).count();
    for key in state.kept_agents().ids() {
        let kept = &state.kept_agents()[&key];
        if kept.live.command.is_some() || state.is_stopping() {
            continue;
        }
        if kept.is_ending && !kept.may_have_directory() {
            state.kept_agents_mut().remove(&key);
        } else if !kept.is_ending && state.host_that_is_up(&key).is_some() {
            note_agent_up(state, &key);
        } else if kept.is_ending || feasibility::check_listening(state).is_ok() {
            let due = login_due(state, &key);
            if due > state.now() {
                review::review_at(state, due);
            } else if logins < LOGINS_AT_ONCE {
                logins += 1;
                log_in(state, key);
            }
        }
    }
}

fn note_agent_up(state: &mut State, key: &HostKey) {
    let now = state.now();
    if state.kept_agents()[key].problem.is_some() {
        state.kept_agents_mut().edit(key).problem = None;
    }
    let live = state.kept_agents_mut().live(key);
    (live.due, live.is_awaited, live.failures) = (None, false, 0);
    live.up_since.get_or_insert(now);
}

fn login_due(state: &mut State, key: &HostKey) -> Micros {
    let now = state.now();
    let live = state.kept_agents_mut().live(key);
    if let Some(since) = live.up_since.take() {
        live.quick_deaths = if now - since < SETTLING_TIME { live.quick_deaths + 1 } else { 0 };
    }
    let pause = back_off(REDIAL_TIME, live.quick_deaths.saturating_sub(1), LONGEST_PAUSE);
    *live.due.get_or_insert(now + pause)
}

fn log_in(state: &mut State, key: HostKey) {
    let kept = state.kept_agents_mut().edit(&key);
    (kept.was_reached, kept.is_starting) = (kept.may_have_directory(), !kept.is_ending);
    let (step, command) = match kept.is_ending {
        true => (LoginStep::Remove, ProviderCommand::RemoveAgent(kept.login.clone())),
        false => (LoginStep::Start, ProviderCommand::StartAgent(kept.login.clone())),
    };
    let id = review::send_command(state, CommandSubject::Agent(key.clone()), command);
    state.kept_agents_mut().live(&key).command = Some((id, step));
}

/// An agent may join before its log-in has returned, or under the next server.
pub(crate) fn note_reached(state: &mut State, host: HostId) {
    let key = (state.host(host).cluster.clone(), state.host(host).name.clone());
    if state.kept_agents().get(&key).is_some_and(|kept| !kept.was_reached) {
        state.kept_agents_mut().edit(&key).was_reached = true;
    }
}

pub(super) fn on_login_done(
    state: &mut State,
    key: &HostKey,
    id: &CommandId,
    result: Result<ProviderResult, String>,
) -> Stored<()> {
    if !state.kept_agents().contains_key(key) {
        return Ok(());
    }
    let Some((_, step)) = state.kept_agents_mut().live(key).command.take_if(|(sent, _)| sent == id) else {
        return Ok(());
    };
    let kept = state.kept_agents_mut().edit(key);
    (kept.was_reached, kept.is_starting) = (kept.was_reached || result.is_ok(), false);
    if state.kept_agents()[key].is_ending != (step == LoginStep::Remove) {
        return Ok(());
    }
    match result {
        Ok(ProviderResult::LogTail(words)) => {
            let is_again = std::mem::replace(&mut state.kept_agents_mut().live(key).is_awaited, true);
            state.kept_agents_mut().live(key).due = Some(state.now() + review::joining_time(state));
            if is_again && state.host_that_is_up(key).is_none() {
                fail_login(state, key, with_log_tail("its agent was started, but has not joined".into(), &words))?;
            }
        }
        Ok(_) => drop(state.kept_agents_mut().remove(key)),
        Err(words) => {
            if let Some(host) = state.host_that_is_up(key).filter(|_| step == LoginStep::Remove) {
                state.tell(host, ToAgent::Shutdown);
            }
            fail_login(state, key, words)?;
        }
    }
    Ok(())
}

fn fail_login(state: &mut State, key: &HostKey, problem: String) -> Stored<()> {
    let now = state.now();
    let live = state.kept_agents_mut().live(key);
    live.due = live.due.max(Some(now + back_off(FIRST_PAUSE, live.failures, LONGEST_PAUSE)));
    live.failures += 1;
    if state.kept_agents()[key].problem.as_ref() != Some(&problem) {
        state.log(None, "ssh", "error", format!("host {}: {problem}", key.1))?;
        state.kept_agents_mut().edit(key).problem = Some(problem);
        state.touch_every_app();
    }
    Ok(())
}
