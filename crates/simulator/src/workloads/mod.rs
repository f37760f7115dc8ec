//! Generated apps. Each kind gives its modules, its scripts, the exact result that it expects, and checks of its own.

mod contest;
mod files;
mod gangs;
mod graph;
mod join;
mod modules;
mod nesting;
mod pipeline;
mod placement;
mod queue;
mod vtasks;

pub use contest::Contest;
pub use nesting::NESTED;
pub use placement::{NEEDS_GB, USES_GB};

use crate::Focus;
use crate::checks::{Checked, Snapshot};
use crate::network::Network;
use crate::script::{Files, ROUTER, Run, Step, Way, addressed};
use crate::site::{Site, Supply};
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

    /// What must hold once all is done, besides that the tasks are the expected ones.
    fn audit_the_end(&self, _snapshot: &Snapshot) -> Checked {
        Ok(())
    }
}

type Generator = fn(&mut Network, &mut AppPlan) -> Box<dyn Workload>;

/// Each with its weight.
const KINDS: [(&str, usize, Generator); 8] = [
    ("placement", 3, placement::generate),
    ("gangs", 1, gangs::generate),
    ("pipeline", 3, pipeline::generate),
    ("join", 1, join::generate),
    ("graph", 3, graph::generate),
    ("queue", 1, queue::generate),
    ("files", 1, files::generate),
    ("vtasks", 4, vtasks::generate),
];

/// An app, and what a run of it with no faults leaves.
pub struct AppPlan {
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
    /// Whether its tasks run again when one that they depend on does, or when a member comes late.
    pub has_dependencies: bool,
    /// Of its project. It is set before the app is submitted.
    pub cpu_quota: Option<Amount>,
    /// Whether its start tasks come through input streams.
    pub is_streamed: bool,
    /// The bodies that it sends to another server.
    pub remote_tasks: Vec<String>,
    /// About how long each of its scripts takes, if they are all alike.
    pub steady_run: Option<Micros>,
    /// Whether it shares its hosts with so many apps that it must keep no claims for good.
    is_crowded: bool,
}

impl AppPlan {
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

    pub fn is_linked(&self) -> bool {
        !self.remote_tasks.is_empty()
    }

    pub fn names_slots(&self) -> bool {
        self.spec.modules.iter().any(|module| module.routing.mode == DistMode::SlotBound)
    }
}

/// What the server has confirmed to an app's user.
#[derive(Clone, Default)]
pub struct Acknowledged {
    pub exists: bool,
    pub starts: usize,
    /// Whether an input stream has been opened.
    pub has_stream: bool,
    /// The answers to the user's increments.
    pub counts: Vec<i64>,
}

/// An app as its user knows it.
pub struct App {
    pub plan: AppPlan,
    pub workload: Box<dyn Workload>,
    pub script_time: Micros,
    /// The first spec, and each that an update has sent.
    pub versions: Vec<AppSpec>,
    pub id: Option<AppId>,
    pub acknowledged: Acknowledged,
    /// Whether its user has asked for that, with or without an answer yet.
    pub is_deleted: bool,
    pub is_overwritten: bool,
    pub was_cancelled_in_part: bool,
    pub retries_asked: u32,
    pub counts_asked: i64,
}

/// The shell that starts every app, and revives it.
pub fn submitter() -> Submitter {
    Submitter { environment: vec![("API_KEY".into(), "secret".into())], ..Submitter::default() }
}

fn any_kind(net: &mut Network, site: &Site) -> (&'static str, Generator) {
    if net.focus == Some(Focus::Nesting) && !net.one_in(4) {
        return ("nesting", nesting::generate);
    }
    let suits = |name: &str| match net.focus {
        Some(Focus::Files) => name == "files",
        Some(Focus::Quarantine) => name == "placement",
        Some(Focus::Gangs) => name == "gangs",
        Some(Focus::Recovery | Focus::Sick | Focus::Slow | Focus::FullDisk) => name == "vtasks",
        Some(Focus::Graphs) => name == "graph",
        Some(Focus::Overwrite) => ["pipeline", "join", "graph"].contains(&name),
        Some(Focus::Links) => ["pipeline", "vtasks"].contains(&name),
        // Slurm cannot be asked for a node with a zone or a licence, and may give fewer nodes than a gang needs.
        _ => !["placement", "gangs"].contains(&name) || site.supply != Supply::Slurm,
    };
    let kinds = KINDS.iter().filter(|(name, ..)| suits(name));
    let weighted: Vec<_> = kinds.flat_map(|kind| std::iter::repeat_n(kind, kind.1)).collect();
    let (name, _, generator) = weighted[net.rng.usize(..weighted.len())];
    (name, *generator)
}

pub fn generate(net: &mut Network, number: usize, site: &Site) -> App {
    let mut plan = AppPlan {
        hosts: site.hosts.clone(),
        spec: AppSpec {
            name: number.to_string(),
            cluster: LOCAL_CLUSTER.into(),
            submitter: submitter(),
            on_end: (net.seed + number as u64).is_multiple_of(3).then(|| scalebox_model::Run::Shell("true".into())),
            ..AppSpec::default()
        },
        router_way: any_way(net),
        starts: Vec::new(),
        inputs: Files::new(),
        tasks: Vec::new(),
        semaphores: BTreeMap::new(),
        may_be_overwritten: false,
        has_dependencies: false,
        cpu_quota: None,
        is_streamed: site.contest.is_none() && net.favours(Focus::Streams, 6),
        remote_tasks: Vec::new(),
        steady_run: None,
        is_crowded: site.is_crowded(),
    };
    let (kind, workload) = match &site.contest {
        Some(contest) => ("contest", contest.generate(number, &mut plan)),
        None => {
            if net.one_in(4) {
                plan.spec.router = Some(ROUTER.into());
                plan.add_module(net, ROUTER, DistMode::Default).slots.rules = vec![SlotRule::on_head()];
            }
            let (kind, generator) = any_kind(net, site);
            (kind, generator(net, &mut plan))
        }
    };
    plan.remote_tasks.sort();
    plan.tasks.sort();
    net.count(format!("app: {kind}"));
    App {
        script_time: [1, 10, 60][net.rng.usize(..3)] * MILLISECOND,
        versions: vec![plan.spec.clone()],
        plan,
        workload,
        id: None,
        acknowledged: Acknowledged::default(),
        is_deleted: false,
        is_overwritten: false,
        was_cancelled_in_part: false,
        retries_asked: 0,
        counts_asked: 0,
    }
}

fn any_way(net: &mut Network) -> Way {
    if net.one_in(3) { Way::Direct } else { Way::Deferred }
}

fn any_mode(net: &mut Network) -> DistMode {
    DistMode::ALL[net.rng.usize(..DistMode::ALL.len())]
}

/// A slot may start before its user has heard the app's id, so the app's number travels in the slot's parameters.
pub fn number_of(slot: &SlotSpec) -> usize {
    slot.parameters["app"].parse().expect("a number")
}

pub fn app_of<'a>(apps: &'a [App], slot: &SlotSpec) -> &'a App {
    &apps[number_of(slot)]
}

impl App {
    /// Whether its user has cause to submit the list again.
    pub fn lacks_starts(&self, snapshot: &Snapshot) -> bool {
        self.acknowledged.starts < self.plan.starts.len() || snapshot.has_broken_input()
    }

    /// Whether there is nothing left for an operator to do, or to wait for.
    pub fn is_whole(&self, snapshot: &Snapshot) -> bool {
        let is_sending = snapshot.waiting.iter().any(|entry| matches!(entry.reason, Wait::Outbox { .. }));
        snapshot.has_ended() && !self.lacks_starts(snapshot) && !snapshot.has_open_input() && !is_sending
    }
}
