//! One seed's hosts, apps and users, and the loop that gives each event to its owner.

use crate::agent::{Agent, Alarm, Keeper, Surroundings};
use crate::backups::Backup;
use crate::checks::{Check, Checked, Ledger, Waits, ensure};
use crate::clients::Ask;
use crate::disks::Disks;
use crate::faults::Storm;
use crate::link::Receiver;
use crate::network::{Dialler, Event, Network};
use crate::operator::Operator;
use crate::provision::Provider;
use crate::script::Files;
use crate::server::Server;
use crate::site::{Site, Supply};
use crate::streams::Stream;
use crate::workloads::{self, App};
use crate::{Focus, Tally};
use scalebox_engine::MILLISECOND;
use scalebox_model::{AppId, AppOutcome};
use std::collections::BTreeMap;

/// For each app and host. It is many times what the longest seed needs.
const MOST_EVENTS: u64 = 200_000;

pub struct World {
    pub net: Network,
    pub site: Site,
    pub disks: Disks,
    pub server: Server,
    pub provider: Provider,
    pub receiver: Option<Receiver>,
    pub backup: Option<Backup>,
    pub agents: Vec<Agent>,
    pub apps: Vec<App>,
    pub asks: Vec<Ask>,
    pub streams: Vec<Stream>,
    /// Files that every host sees.
    pub shared_files: Files,
    pub storm: Storm,
    pub operator: Operator,
    pub ledger: Ledger,
    pub waits: Waits,
    /// The outcome, and the number of attempts, for which each app's `on_end` last ran.
    pub last_rests: BTreeMap<AppId, (AppOutcome, u64)>,
    events_left: u64,
}

impl World {
    pub fn new(seed: u64, focus: Option<Focus>, trace: bool, disks: Disks) -> Checked<Self> {
        let mut net = Network::new(seed, focus, trace);
        let site = Site::new(&mut net);
        let apps: Vec<_> = (0..site.apps).map(|number| workloads::generate(&mut net, number, &site)).collect();
        // Each job brings an agent of its own.
        let first_hosts = if site.supply == Supply::Slurm { 1 } else { site.hosts.len() };
        let agent = |number: usize| {
            let keeper = if number > 0 && site.supply == Supply::Ssh { Keeper::Server } else { Keeper::Operator };
            Agent::new(&mut net, number, site.hosts[number].clone(), site.cpus[number], keeper)
        };
        let mut server = Server::new(disks.wiped(&disks.server)?);
        server.has_tiny_pieces = seed.is_multiple_of(3);
        Ok(Self {
            agents: (0..first_hosts).map(agent).collect(),
            shared_files: apps.iter().flat_map(|app| app.plan.inputs.clone()).collect(),
            storm: Storm::new(&mut net, &site),
            server,
            provider: Provider::new(&mut net, &site),
            receiver: Receiver::new(&mut net, &disks, &apps)?,
            backup: None,
            asks: Vec::new(),
            streams: Vec::new(),
            operator: Operator::default(),
            ledger: Ledger::new(&site),
            waits: Waits::default(),
            last_rests: BTreeMap::new(),
            events_left: MOST_EVENTS * (site.apps + site.hosts.len()) as u64,
            apps,
            disks,
            site,
            net,
        })
    }

    pub fn run(mut self) -> Checked<Tally> {
        self.load_engine(None)?;
        for agent in 0..self.agents.len() {
            self.net.within(60 * MILLISECOND, Event::Agent(agent, Alarm::Boot));
        }
        let mut modules = self.apps.iter().flat_map(|app| &app.plan.spec.modules);
        let has_quota = modules.any(|module| !module.launch.disk.dir_quota.is_empty());
        if has_quota && (self.net.focus == Some(Focus::FullDisk) || self.net.rng.bool()) {
            let host = self.net.rng.usize(..self.agents.len());
            self.agents[host].disk.fills_at = Some(self.net.a_while(600 * MILLISECOND));
        }
        self.declare_cluster();
        // A sick host is told by comparing it with others, so those must have joined.
        let first_submit = if self.net.focus.is_some_and(Focus::is_unattended) { 200 * MILLISECOND } else { 0 };
        self.net.after(first_submit, Event::Submit(0));
        (1..self.apps.len()).for_each(|app| self.net.within(400 * MILLISECOND, Event::Submit(app)));
        self.net.after(0, Event::Look);
        while !self.operator.is_done {
            self.advance()?;
        }
        self.check_the_end()?;
        self.check_arrivals()?;
        self.give_hosts_back()?;
        if self.net.seed % 5 == 1 {
            self.keep_house()?;
        }
        Ok(self.net.tally)
    }

    /// Lets the next event happen.
    pub fn advance(&mut self) -> Checked {
        ensure!(self.events_left > 0, Check::WorkEnds, "it is still busy after {} ms", self.net.now / MILLISECOND);
        self.events_left -= 1;
        let event = self.net.next_event();
        if !event.is_background() {
            self.maybe_strike();
            self.trace(&event);
        }
        match event {
            Event::ToServer(_, input) => self.serve(input),
            Event::FromServer(peer, message) => match self.net.dialler(peer) {
                Dialler::Agent(agent) => self.with_agent(agent, |agent, around| agent.hear(around, peer, message)),
                Dialler::Client(ask) => self.hear_answer(ask, peer, message),
                Dialler::Stream(stream) => self.hear_on_stream(stream, peer, message),
            },
            Event::ServerTurn => self.turn(),
            Event::Agent(agent, alarm) => self.with_agent(agent, |agent, around| agent.wake(around, alarm)),
            Event::Ask(ask) => {
                self.dial(ask);
                Ok(())
            }
            Event::Submit(app) => {
                self.submit(app);
                Ok(())
            }
            Event::Stream(stream) => {
                self.move_stream(stream);
                Ok(())
            }
            Event::Link(step) => self.carry(step),
            Event::Provision(step) => self.provide(step),
            Event::Mishap(mishap) => self.suffer(mishap),
            Event::Look => self.look(),
        }
    }

    fn trace(&self, event: &Event) {
        match event {
            _ if !self.net.trace => {}
            Event::ToServer(peer, _) | Event::FromServer(peer, _) => match self.net.dialler(*peer) {
                Dialler::Agent(agent) => self.net.note(format_args!("{:<4} {event:?}", self.agents[agent].name)),
                _ => self.net.note(format_args!("user {event:?}")),
            },
            _ => self.net.note(format_args!("{event:?}")),
        }
    }

    pub fn with_agent<T>(&mut self, agent: usize, act: impl FnOnce(&mut Agent, &mut Surroundings) -> T) -> T {
        let mut around = Surroundings {
            net: &mut self.net,
            apps: &self.apps,
            ledger: &mut self.ledger,
            storm: &mut self.storm,
            shared_files: &mut self.shared_files,
            server_is_up: self.server.engine.is_some(),
        };
        act(&mut self.agents[agent], &mut around)
    }
}
