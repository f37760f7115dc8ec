//! Bounded waiting: while some scripts run for long, no task waits beside an idle host that could run it.

use super::{Check, Checked, Snapshot, ensure};
use crate::agent::Agent;
use crate::world::World;
use scalebox_engine::{Micros, SECOND, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeMap;

/// The engine may prefer another host for a few seconds after a failure, and pause a suspected one for a few more.
const LONGEST_WAIT: Micros = 10 * SECOND;
const LOOK_PAUSE: Micros = SECOND;

#[derive(Default)]
pub struct Waits {
    next_look: Micros,
    /// Since when a task, with so many attempts behind it, has waited beside an idle agent.
    since: BTreeMap<(TaskId, u32, usize), Micros>,
}

impl World {
    /// When nothing runs at all, `check_quiet` judges instead.
    pub fn check_waits(&mut self) -> Checked {
        let now = self.net.now;
        if now < self.waits.next_look || !self.server.is_at_rest() {
            return Ok(());
        }
        self.waits.next_look = now + LOOK_PAUSE;
        let before = std::mem::take(&mut self.waits.since);
        let is_idle = |number: &usize| self.agents[*number].idle_since().is_some_and(|since| since + LOOK_PAUSE < now);
        let idle: Vec<_> = (0..self.agents.len()).filter(is_idle).filter(|host| !self.storm.is_bad(*host)).collect();
        if idle.is_empty() || self.agents.iter().all(|agent| agent.attempts().is_empty()) {
            return Ok(());
        }
        self.net.count("a host is idle while another works");
        let (hosts, snapshots) = (self.query(ask::Hosts)?, self.snapshots()?);
        for number in idle {
            let agent = &self.agents[number];
            let is_open = |host: &HostView| {
                // Declared slots keep their claims while they are idle.
                let has_cpus = host.claimed.get(CPU).is_none_or(|claimed| claimed.0 == 0);
                host.name == agent.name && !host.drained && host.seconds_left.is_none() && has_cpus
            };
            for snapshot in snapshots.iter().filter(|_| hosts.iter().any(is_open)) {
                for task in snapshot.tasks.iter().filter(|task| could_run(snapshot, task, agent)) {
                    let key = (task.id, task.attempts, number);
                    let since = before.get(&key).copied().unwrap_or(now);
                    let (id, host, seconds) = (task.id, &agent.name, (now - since) / SECOND);
                    ensure!(
                        now - since < LONGEST_WAIT,
                        Check::BoundedWait,
                        "task {id} has waited for {seconds} s while {host} is idle: {snapshot}"
                    );
                    self.net.count("a task is seen waiting beside an idle host");
                    self.waits.since.insert(key, since);
                }
            }
        }
        Ok(())
    }
}

/// Errs towards no: a task of a module with a limit or a constraint is left out.
fn could_run(snapshot: &Snapshot, task: &Task, agent: &Agent) -> bool {
    let (view, spec) = &snapshot.modules[&task.module];
    let (needs, rules) = (&spec.needs, &spec.slots.rules);
    let is_waiting = matches!(task.state, TaskState::Ready | TaskState::Queued);
    let has_limit = spec.admission != Admission::default() || spec.launch.is_builtin(Builtin::WaitQueue);
    let is_unlimited = !has_limit && task.vtask.is_none() && !snapshot.has_quota;
    let is_unconstrained = needs.require.is_empty()
        && needs.avoid.is_empty()
        && needs.spread.is_none()
        && task.lane.request.gang().or(needs.gang).is_none_or(|members| members == 1);
    let has_slot_there = match rules.is_empty() {
        true => spec.slots.autoscaling.is_none(),
        false => {
            needs.resources.is_empty()
                && rules.iter().any(|rule| (rule.pattern == HEAD_HOST) == (agent.name == HEAD_HOST))
        }
    };
    let may_go_there = match task.header("to_host") {
        Some(host) => host == agent.name,
        None => spec.routing.mode == DistMode::Default && task.header("to_slot_index").is_none(),
    };
    let is_unhealthy = |entry: &Waiting| {
        let is_there = entry.hosts.is_empty() || entry.hosts.contains(&agent.name);
        let is_fault = matches!(
            entry.reason,
            Wait::Quarantined { .. }
                | Wait::SlotError { .. }
                | Wait::SlotOff { .. }
                | Wait::Shortage { .. }
                | Wait::Check { .. }
        );
        entry.module.as_ref() == Some(&spec.name) && is_there && is_fault
    };
    is_waiting
        && snapshot.status == AppStatus::Running
        && !view.paused
        && is_unlimited
        && is_unconstrained
        && has_slot_there
        && may_go_there
        && !snapshot.waiting.iter().any(is_unhealthy)
}
