//! All that the store and the queries show of one app, between two batches.

use super::{Check, Checked};
use crate::script::ROUTER;
use crate::world::World;
use scalebox_engine::{Owner, SharedStore, Task, TaskState, TaskStore, Vtask};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeMap;

pub struct Snapshot {
    /// The app's place in the world's list.
    pub number: usize,
    pub id: AppId,
    pub status: AppStatus,
    pub is_updated: bool,
    pub has_quota: bool,
    pub problems: Vec<String>,
    /// Each with its settings in force.
    pub modules: BTreeMap<ModuleId, (ModuleView, ModuleSpec)>,
    pub tasks: Vec<Task>,
    pub vtasks: Vec<Vtask>,
    pub semaphores: BTreeMap<String, i64>,
    pub waiting: Vec<Waiting>,
}

impl World {
    pub fn query<A: Ask>(&mut self, ask: A) -> Checked<A::Reply> {
        let Request::Query(query) = ask.into_request() else { panic!("only a query is answered at once") };
        let reply = self.server.query(self.net.now, query)?;
        FromReply::from_reply(reply).map_err(|wrong| Check::Answers.violated(wrong.to_string()))
    }

    /// Of the apps that exist and that nobody has asked to delete.
    pub fn snapshots(&mut self) -> Checked<Vec<Snapshot>> {
        let views = self.query(ask::Apps(None))?;
        let mut snapshots = Vec::new();
        for number in 0..self.apps.len() {
            let app = &self.apps[number];
            match views.iter().filter(|view| view.name == app.plan.spec.name).collect::<Vec<_>>()[..] {
                _ if app.is_deleted => {}
                [view] => snapshots.push(self.snapshot(number, view)?),
                [] if app.id.is_none() => {}
                [] => return Err(Check::Durable.violated(format!("app {:?} is gone", app.id))),
                _ => return Err(Check::Once.violated("one request has created two apps")),
            }
        }
        Ok(snapshots)
    }

    fn snapshot(&mut self, number: usize, app: &AppView) -> Checked<Snapshot> {
        let store = self.server.disk.writer();
        let (mut tasks, mut vtasks) = (Vec::new(), Vec::new());
        for (task, ..) in store.scan_tasks(app.id, TaskId(0), usize::MAX)? {
            tasks.extend(store.task(task)?);
        }
        for status in VtaskStatus::ALL {
            vtasks.extend(store.vtasks_in_status(app.id, *status, usize::MAX)?);
        }
        let views = self.query(ask::Modules(Some(app.id)))?;
        let explain = ask::Explain { app: Some(app.id), module: None, task: None };
        let waiting = self.query(explain)?.waiting;
        let versions = &self.apps[number].versions;
        let spec = versions.iter().find(|spec| spec.version == app.version).expect("a version that was sent");
        Ok(Snapshot {
            number,
            id: app.id,
            status: app.status,
            is_updated: versions.len() > 1,
            has_quota: app.project.is_some(),
            problems: app.problems.clone(),
            modules: views.into_iter().zip(spec.modules.clone()).map(|module| (module.0.id, module)).collect(),
            semaphores: store.semaphores(Owner::app(app.id), "")?.into_iter().collect(),
            tasks,
            vtasks,
            waiting,
        })
    }
}

impl Snapshot {
    /// Whether it has declared slots with claims, and work still to do. Others rightly wait for those while it is held up.
    pub fn keeps_room(&self) -> bool {
        let declares = |spec: &ModuleSpec| !spec.slots.rules.is_empty() && !spec.needs.resources.is_empty();
        self.modules.values().any(|(_, spec)| declares(spec))
            && (self.tasks.is_empty() || self.has_open_input() || self.tasks.iter().any(|task| task.state.is_open()))
    }

    pub fn has_open_input(&self) -> bool {
        self.waiting.iter().any(|entry| matches!(entry.reason, Wait::InputOpen { .. }))
    }

    pub fn has_broken_input(&self) -> bool {
        self.problems.iter().any(|problem| problem.contains("input stream broke"))
    }

    /// Whether some of its work waits for a host that the server gets for itself.
    pub fn awaits_host(&self) -> bool {
        let is_coming =
            |wait: &Wait| matches!(wait, Wait::NodeComing { .. } | Wait::NoNode { .. } | Wait::AgentStarting { .. });
        self.waiting.iter().any(|entry| is_coming(&entry.reason))
    }

    pub fn module(&self, name: &str) -> &ModuleSpec {
        self.modules.values().map(|(_, spec)| spec).find(|spec| spec.name == name).expect("a module of the app")
    }

    pub fn spec_of(&self, task: &Task) -> &ModuleSpec {
        &self.modules[&task.module].1
    }

    /// Its place in the app's order. A router's task comes just before the module that it is for.
    pub fn stage_of(&self, task: &Task) -> (Option<usize>, bool) {
        let (body, module) = (task.body.to_string(), &self.spec_of(task).name);
        let destination = body.split_once('>').map_or(module.as_str(), |(destination, _)| destination);
        (self.modules.values().position(|(_, spec)| spec.name == destination), module != ROUTER)
    }

    /// The tasks that users see.
    pub fn shown(&self) -> impl Iterator<Item = &Task> {
        self.tasks.iter().filter(|task| task.state.status().is_some())
    }

    pub fn vtask_of(&self, task: &Task) -> Option<&Vtask> {
        self.vtasks.iter().find(|vtask| Some(vtask.id) == task.vtask)
    }

    pub fn members(&self, vtask: VtaskId) -> impl Iterator<Item = &Task> {
        self.shown().filter(move |task| task.vtask == Some(vtask))
    }

    /// Whether every task has succeeded, and every vtask that came to have a head.
    pub fn has_ended(&self) -> bool {
        let is_over = |vtask: &Vtask| match vtask.head {
            Some(_) => vtask.status == VtaskStatus::Succeeded,
            None => vtask.status != VtaskStatus::Running,
        };
        self.shown().all(|task| task.state == TaskState::Succeeded) && self.vtasks.iter().all(is_over)
    }
}

impl std::fmt::Display for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "app {} {}", self.id, self.status)?;
        for Waiting { module, reason, hosts, .. } in &self.waiting {
            write!(f, "; {} {hosts:?} waits: {reason}", module.as_deref().unwrap_or("it"))?;
        }
        for task in self.tasks.iter().filter(|task| task.state != TaskState::Succeeded) {
            let Task { id, body, state, lane, vtask, .. } = task;
            write!(f, "; task {id} {} {body} {state:?} {lane:?} {vtask:?}", self.spec_of(task).name)?;
        }
        for Vtask { id, status, head, .. } in self.vtasks.iter().filter(|vtask| vtask.status != VtaskStatus::Succeeded)
        {
            write!(f, "; vtask {id} {status}, head {head:?}")?;
        }
        Ok(())
    }
}
