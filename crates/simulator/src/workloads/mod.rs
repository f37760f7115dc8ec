//! Generated apps. Each kind gives its modules, its scripts, the exact result that it expects, and checks of its own.

mod join;
mod modules;
mod pipeline;
mod placement;
mod queue;
mod vtasks;

pub use placement::NEEDS_GB;

use crate::Focus;
use crate::checks::{Checked, Snapshot};
use crate::network::Network;
use crate::script::{Files, ROUTER, Run, Step, Way, addressed};
use scalebox_engine::{MILLISECOND, Micros};
use scalebox_model::*;
use scalebox_protocol::SlotSpec;
use std::collections::BTreeMap;

pub trait Workload {
    /// The script of every module but the router. It must depend only on what `run` shows.
    fn script(&self, run: &mut Run) -> Step;

    /// What must hold after any commit, besides the guarantees.
    fn audit(&self, _snapshot: &Snapshot) -> Checked {
        Ok(())
    }
}

type Generator = fn(&mut Network, &mut Plan) -> Box<dyn Workload>;

/// Each with its weight.
const KINDS: [(&str, usize, Generator); 5] = [
    ("placement", 3, placement::generate),
    ("pipeline", 3, pipeline::generate),
    ("join", 1, join::generate),
    ("queue", 1, queue::generate),
    ("vtasks", 4, vtasks::generate),
];

/// An app, and what a run of it with no faults leaves.
pub struct Plan {
    pub hosts: Vec<String>,
    pub spec: AppSpec,
    pub router_way: Way,
    pub starts: Vec<NewTask>,
    /// Shared files that exist at the start and are removed by the end.
    pub inputs: Files,
    /// By module and body.
    pub tasks: Vec<(String, String)>,
    /// The value of semaphores at the end. One that does not exist reads as 0.
    pub semaphores: BTreeMap<String, i64>,
    /// Whether running a start task anew gives the same tasks.
    pub may_be_overwritten: bool,
    /// Of its project. It is set before the app is submitted.
    pub cpu_quota: Option<Amount>,
}

impl Plan {
    fn expect(&mut self, module: &str, body: &str) {
        let task = addressed(self.spec.router.is_some(), module, body, Headers::new());
        self.tasks.extend(self.spec.router.clone().map(|router| (router, task.body.to_string())));
        self.tasks.push((module.into(), body.into()));
    }

    /// For a task whose script calls `Run::count`.
    fn expect_counted(&mut self, module: &str, body: &str) {
        self.expect(module, body);
        *self.semaphores.entry(format!("ran:{module}")).or_default() += 1;
    }

    fn start(&mut self, module: &str, body: &str, headers: Headers) {
        self.starts.push(addressed(self.spec.router.is_some(), module, body, headers));
    }

    pub fn names_slots(&self) -> bool {
        self.spec.modules.iter().any(|module| module.routing.mode == DistMode::SlotBound)
    }
}

/// An app as its user knows it.
pub struct App {
    pub plan: Plan,
    pub workload: Box<dyn Workload>,
    pub script_time: Micros,
    /// The first spec, and each that an update has sent.
    pub versions: Vec<AppSpec>,
    pub id: Option<AppId>,
    pub starts_acknowledged: usize,
    /// Whether its user has asked for that, with or without an answer yet.
    pub is_deleted: bool,
    pub is_overwritten: bool,
    pub was_cancelled_in_part: bool,
    pub retries_asked: u32,
    pub counts_asked: i64,
    pub counts_answered: Vec<i64>,
}

/// The shell that starts every app, and revives it.
pub fn submitter() -> Submitter {
    Submitter { environment: vec![("API_KEY".into(), "secret".into())], ..Submitter::default() }
}

pub fn generate(net: &mut Network, number: usize, hosts: &[String]) -> App {
    let only = net.focus.map(|focus| if focus == Focus::Quarantine { "placement" } else { "vtasks" });
    let kinds = KINDS.iter().filter(|(name, ..)| only.is_none_or(|only| only == *name));
    let weighted: Vec<_> = kinds.flat_map(|kind| std::iter::repeat_n(kind, kind.1)).collect();
    let (kind, _, generator) = weighted[net.rng.usize(..weighted.len())];
    let mut plan = Plan {
        hosts: hosts.to_vec(),
        spec: AppSpec {
            name: number.to_string(),
            cluster: LOCAL_CLUSTER.into(),
            submitter: submitter(),
            ..AppSpec::default()
        },
        router_way: any_way(net),
        starts: Vec::new(),
        inputs: Files::new(),
        tasks: Vec::new(),
        semaphores: BTreeMap::new(),
        may_be_overwritten: false,
        cpu_quota: None,
    };
    if net.one_in(4) {
        plan.spec.router = Some(ROUTER.into());
        plan.add_module(net, ROUTER, DistMode::Default).slots.rules = vec![SlotRule::on_head()];
    }
    let workload = generator(net, &mut plan);
    plan.tasks.sort();
    net.count(format!("app: {kind}"));
    App {
        script_time: [1, 10, 60][net.rng.usize(..3)] * MILLISECOND,
        versions: vec![plan.spec.clone()],
        plan,
        workload,
        id: None,
        starts_acknowledged: 0,
        is_deleted: false,
        is_overwritten: false,
        was_cancelled_in_part: false,
        retries_asked: 0,
        counts_asked: 0,
        counts_answered: Vec::new(),
    }
}

fn any_way(net: &mut Network) -> Way {
    if net.one_in(3) { Way::Direct } else { Way::Deferred }
}

fn any_mode(net: &mut Network) -> DistMode {
    DistMode::ALL[net.rng.usize(..DistMode::ALL.len())]
}

/// A slot may start before its user has heard the app's id, so the app's number travels in the slot's parameters.
pub fn app_of<'a>(apps: &'a [App], slot: &SlotSpec) -> &'a App {
    &apps[slot.parameters["app"].parse::<usize>().expect("a number")]
}

impl App {
    /// Whether there is nothing left for an operator to do.
    pub fn is_whole(&self, snapshot: &Snapshot) -> bool {
        snapshot.has_ended() && self.starts_acknowledged == self.plan.starts.len()
    }
}
