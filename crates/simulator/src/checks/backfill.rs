//! Backfill delays no holder: a task that starts on a host where room is held does not put off the expected start.

use super::{Check, Checked, ensure};
use crate::network::Dialler;
use crate::world::World;
use scalebox_engine::{Effect, MILLISECOND, Micros, SECOND, Task, TaskState, TaskStore};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeMap;

/// What `explain` said after the last commit, for each task that had room held for it and an expected start.
pub type Promises = BTreeMap<TaskId, Promise>;

pub struct Promise {
    start: Micros,
    hosts: Vec<String>,
    module: ModuleId,
    sort_key: Vec<u8>,
    priority: i64,
}

impl World {
    /// For the moment after a commit that has ended its scheduling pass, with the effects of that commit.
    pub fn check_backfill(&mut self, effects: &[Effect]) -> Checked {
        let modules = self.query(ask::Modules(None))?;
        let now = self.promises(&modules)?;
        let (before, store) = (std::mem::replace(&mut self.ledger.promises, now), self.server.disk.writer());
        let apps = self.query(ask::Apps(None))?;
        let learned = Vec::from_iter(apps.iter().flat_map(|app| &app.requests).filter_map(|it| it.learned_mem_gb));
        // Claims that grow put off a start with no task's doing.
        if std::mem::replace(&mut self.ledger.learned_claims, learned) != self.ledger.learned_claims {
            return Ok(());
        }
        let mut starts = Vec::new();
        for effect in effects {
            if let Effect::Send(peer, FromServer::Agent(ToAgent::Run(_, tasks))) = effect
                && let Dialler::Agent(agent) = self.net.dialler(*peer)
                && let Some(task) = store.task(tasks[0].task)?
                && let Some(module) = modules.iter().find(|module| module.id == task.module)
            {
                starts.push((&self.agents[agent].name, module, task));
            }
        }
        for (holder, after) in &self.ledger.promises {
            let Some(before) = before.get(holder).filter(|before| before.hosts == after.hosts) else { continue };
            let there = || starts.iter().filter(|(host, ..)| after.hosts.contains(host));
            let is_gang = |task: &Task| task.extra.lease.as_ref().is_some_and(|lease| lease.gang.is_some());
            // The retry of an earlier task of its module goes first too.
            let goes_first = |module: &ModuleView, task: &Task| {
                let is_earlier = module.id == after.module && (&task.sort_key, task.id) < (&after.sort_key, *holder);
                // A gang that has waited for longer takes over the hosts that later waiters hold.
                let is_earlier_gang = is_gang(task) && module.id != after.module && task.id < *holder;
                module.needs.priority > after.priority || is_earlier || is_earlier_gang
            };
            if let Some((host, _, Task { id: task, .. })) = there().next()
                && !there().any(|(_, module, task)| goes_first(module, task))
            {
                self.net.count("a task starts where room is held");
                let delay = after.start.saturating_sub(before.start.max(self.net.now));
                ensure!(
                    delay < MILLISECOND,
                    Check::Backfill,
                    "task {task} on {host} delays task {holder} by {delay} µs"
                );
            }
        }
        Ok(())
    }

    fn promises(&mut self, modules: &[ModuleView]) -> Checked<Promises> {
        let (mut promises, store) = (Promises::new(), self.server.disk.writer());
        let is_promise = |entry: &Waiting| matches!(entry.reason, Wait::ExpectedStart { .. });
        for entry in self.query(ask::Explain { app: None, module: None, task: None })?.waiting {
            let is_its =
                |module: &&ModuleView| module.app_id == entry.app_id && entry.module.as_ref() == Some(&module.name);
            let Some(module) = modules.iter().find(is_its).filter(|_| is_promise(&entry)) else { continue };
            let mut ready = store.tasks_in_state(module.id, TaskState::Ready, usize::MAX)?;
            ready.sort_by(|a, b| (&a.sort_key, a.id).cmp(&(&b.sort_key, b.id)));
            // All tasks of its queue are told the same, and the room is for the first.
            for task in ready {
                let of_task = self.query(ask::Explain { app: None, module: None, task: Some(task.id) })?.waiting;
                if let Some(Waiting { reason: Wait::ExpectedStart { seconds }, hosts, .. }) =
                    of_task.into_iter().find(is_promise)
                {
                    let start = self.net.now + (seconds * SECOND as f64) as Micros;
                    promises.insert(
                        task.id,
                        Promise {
                            start,
                            hosts,
                            module: module.id,
                            sort_key: task.sort_key,
                            priority: module.needs.priority,
                        },
                    );
                    break;
                }
            }
        }
        Ok(promises)
    }
}
