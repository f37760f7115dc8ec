//! What a model script can see and do. It is a plain function, run again from its top after each answer.

use crate::link::{RECEIVER, RECEIVING_MODULE};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeSet;

pub const ROUTER: &str = "router";
pub type Files = BTreeSet<String>;

pub enum Halt {
    Calls(Box<Change>),
    Exits(i32),
}

pub type Step<T = ()> = Result<T, Halt>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Deferred,
    Direct,
}

/// A failure that is planned for one attempt.
#[derive(Clone, Copy, Debug)]
pub struct Flaw {
    pub after_calls: usize,
    pub code: i32,
}

pub struct Run<'a> {
    pub slot: &'a SlotSpec,
    pub host: &'a str,
    pub task: &'a Assignment,
    pub is_routed: bool,
    pub answers: &'a [Answer],
    pub calls_made: usize,
    pub flaw: Option<Flaw>,
    pub vtask_dir: &'a mut Files,
    pub shared_files: &'a Files,
    pub report: &'a mut Report,
    /// Why this run cannot have done its work, whatever it reports. Its success must not count.
    pub in_vain: &'a mut Option<String>,
}

/// A task for `module`, which in an app with a router goes there first.
pub fn addressed(is_routed: bool, module: &str, body: &str, headers: Headers) -> NewTask {
    let (module, body) = if is_routed { (ROUTER, format!("{module}>{body}")) } else { (module, body.into()) };
    NewTask { module: Some(module.into()), body: body.as_str().into(), headers, ..NewTask::default() }
}

pub fn header(name: &str, value: impl ToString) -> Headers {
    [(name.to_owned(), value.to_string())].into()
}

impl Run<'_> {
    pub fn body(&self) -> String {
        self.task.body.to_string()
    }

    pub fn app(&self) -> Scope {
        Scope::App(self.slot.app)
    }

    pub fn call(&mut self, change: Change) -> Step<Reply> {
        if let Some(flaw) = self.flaw.filter(|flaw| flaw.after_calls == self.calls_made) {
            return Err(Halt::Exits(flaw.code));
        }
        self.calls_made += 1;
        match self.answers.get(self.calls_made - 1) {
            Some(answer) => answer.clone().map_err(|_| Halt::Exits(1)),
            None => Err(Halt::Calls(Box::new(change))),
        }
    }

    pub fn create(&mut self, scope: Scope, name: &str, value: usize) -> Step {
        let values = vec![(name.into(), value as i64)];
        self.call(Change::Shared(SharedChange::CreateSemaphores { scope, values, conflict: None })).map(drop)
    }

    /// Gives the new value.
    pub fn add(&mut self, scope: Scope, name: &str, delta: i64) -> Step<i64> {
        let change = SharedChange::AddToSemaphore { scope, name: name.into(), delta, auto_create: true };
        match self.call(Change::Shared(change))? {
            Reply::Number(value) => Ok(value),
            other => panic!("a semaphore change was answered with {other:?}"),
        }
    }

    /// Counts this task, in the semaphore that `AppPlan::expect_counted` expects.
    pub fn count(&mut self) -> Step {
        self.add(self.app(), &format!("ran:{}", self.slot.module_name), 1).map(drop)
    }

    pub fn send(&mut self, way: Way, module: &str, body: &str, headers: Headers) -> Step {
        self.emit(way, addressed(self.is_routed, module, body, headers))
    }

    /// For an app with a link. `AppPlan::remote_tasks` expects it.
    pub fn send_far(&mut self, way: Way, body: &str) -> Step {
        self.emit(way, addressed(false, RECEIVING_MODULE, body, header(REMOTE_CLUSTER, RECEIVER)))
    }

    fn emit(&mut self, way: Way, task: NewTask) -> Step {
        match way {
            Way::Deferred => self.report.emits.push(task),
            Way::Direct => drop(self.call(Change::AddTasks { app: self.slot.app, tasks: vec![task], direct: true })?),
        }
        Ok(())
    }

    /// The script of every router.
    pub fn route(&mut self, way: Way) -> Step {
        let body = self.body();
        let (module, body) = body.split_once('>').expect("a router's body names a module");
        let mut headers = self.task.headers.clone();
        headers.retain(|name, _| name.starts_with("to_") || is_request_header(name));
        self.emit(way, addressed(false, module, body, headers))
    }

    pub fn needs(&mut self, is_there: bool, what: &str) {
        if !is_there {
            *self.in_vain = Some(format!("{what} was missing"));
        }
    }
}
