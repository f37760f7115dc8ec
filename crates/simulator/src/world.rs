//! One seed's hosts, apps and users, and the loop that gives each event to its owner.

use crate::agent::{Agent, Alarm, Surroundings};
use crate::checks::{Check, Checked, Ledger, ensure};
use crate::clients::Ask;
use crate::faults::Storm;
use crate::network::{Dialler, Event, Network};
use crate::operator::Operator;
use crate::script::Files;
use crate::server::Server;
use crate::workloads::{self, App};
use crate::{Focus, Tally};
use scalebox_engine::MILLISECOND;
use scalebox_model::HEAD_HOST;

/// Many times what the longest seed needs.
const MOST_EVENTS: u64 = 200_000;

pub struct World {
    pub net: Network,
    pub server: Server,
    pub agents: Vec<Agent>,
    pub apps: Vec<App>,
    pub asks: Vec<Ask>,
    /// Files that every host sees.
    pub shared_files: Files,
    pub storm: Storm,
    pub operator: Operator,
    pub ledger: Ledger,
}

impl World {
    pub fn new(seed: u64, focus: Option<Focus>, trace: bool) -> Checked<Self> {
        let mut net = Network::new(seed, focus, trace);
        let others = (0..net.rng.usize(..4)).map(|number| format!("n-{number}"));
        let hosts: Vec<_> = [HEAD_HOST.to_owned()].into_iter().chain(others).collect();
        let app_count = 1 + usize::from(net.one_in(if focus == Some(Focus::Quarantine) { 2 } else { 5 }));
        let apps: Vec<_> = (0..app_count).map(|number| workloads::generate(&mut net, number, &hosts)).collect();
        Ok(Self {
            agents: hosts.into_iter().enumerate().map(|(number, name)| Agent::new(&mut net, number, name)).collect(),
            shared_files: apps.iter().flat_map(|app| app.plan.inputs.clone()).collect(),
            storm: Storm::new(&mut net),
            server: Server::new()?,
            asks: Vec::new(),
            operator: Operator::default(),
            ledger: Ledger::default(),
            apps,
            net,
        })
    }

    pub fn run(mut self) -> Checked<Tally> {
        self.load_engine(None)?;
        for agent in 0..self.agents.len() {
            self.net.within(60 * MILLISECOND, Event::Agent(agent, Alarm::Boot));
        }
        (0..self.apps.len()).for_each(|app| self.submit(app));
        self.net.after(0, Event::Look);
        let mut events = 0;
        while !self.operator.is_done {
            events += 1;
            ensure!(events < MOST_EVENTS, Check::WorkEnds, "it is still busy after {MOST_EVENTS} events");
            let event = self.net.next_event();
            self.handle(event)?;
        }
        self.check_the_end()?;
        Ok(self.net.tally)
    }

    fn handle(&mut self, event: Event) -> Checked {
        if !event.is_background() {
            self.maybe_strike();
            self.trace(&event);
        }
        match event {
            Event::ToServer(_, input) => self.serve(input),
            Event::FromServer(peer, message) => match self.net.dialler(peer) {
                Dialler::Agent(agent) => self.with_agent(agent, |agent, around| agent.hear(around, peer, message)),
                Dialler::Client(ask) => self.hear_answer(ask, peer, message),
            },
            Event::ServerTurn => self.turn(),
            Event::Agent(agent, alarm) => self.with_agent(agent, |agent, around| agent.wake(around, alarm)),
            Event::Ask(ask) => {
                self.dial(ask);
                Ok(())
            }
            Event::Mishap(mishap) => self.suffer(mishap),
            Event::Look => self.look(),
        }
    }

    fn trace(&self, event: &Event) {
        match event {
            _ if !self.net.trace => {}
            Event::ToServer(peer, _) | Event::FromServer(peer, _) => match self.net.dialler(*peer) {
                Dialler::Agent(agent) => self.net.note(format_args!("{:<4} {event:?}", self.agents[agent].name)),
                Dialler::Client(_) => self.net.note(format_args!("user {event:?}")),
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
