//! A model agent: its connection, and what it keeps until the server has confirmed it.

mod disk;
mod slots;

pub use disk::VTASK_BYTES;

use crate::checks::{Check, Checked, Ledger, ensure};
use crate::faults::Storm;
use crate::network::{Dialler, Event, HOST_TIMEOUT, Network};
use crate::script::Files;
use crate::workloads::App;
use scalebox_engine::{Input, MILLISECOND, Micros, PeerId, SECOND};
use scalebox_model::*;
use scalebox_protocol::*;
use slots::Slot;
use std::collections::BTreeMap;

const REDIAL_PAUSE: Micros = 100 * MILLISECOND;

pub struct Surroundings<'a> {
    pub net: &'a mut Network,
    pub apps: &'a [App],
    pub ledger: &'a mut Ledger,
    pub storm: &'a mut Storm,
    pub shared_files: &'a mut Files,
    pub server_is_up: bool,
}

#[derive(Debug)]
pub enum Alarm {
    Boot,
    Dial,
    Beat(PeerId),
    SetupEnds(RunnerId),
    TeardownEnds(RunnerId),
    GateOpens(RunnerId),
    /// The script comes to its next call, or to its end.
    ScriptMoves(RunnerId, AttemptId),
    /// The script that has this attempt ends on a signal.
    ScriptDies(RunnerId, AttemptId),
    /// The slot's oldest success has its files on disk.
    SyncEnds(RunnerId),
}

struct Link {
    peer: PeerId,
    heard: Micros,
    /// What waits for the `Welcome`.
    held: Option<Vec<FromAgent>>,
}

/// What is gone when the agent is killed.
#[derive(Default)]
struct Process {
    boot: u64,
    link: Option<Link>,
    slots: BTreeMap<RunnerId, Slot>,
    results: BTreeMap<AttemptId, Report>,
    cleanups: Vec<(CleanupId, Cleanup)>,
    is_leaving: bool,
    reports_usage: bool,
    /// When it was last welcomed, or a run started or ended.
    last_worked: Micros,
}

/// Who starts the agent again when it has ended.
#[derive(Clone, PartialEq)]
pub enum Keeper {
    Operator,
    /// Over SSH.
    Server,
    /// Nobody: it is a job's, and stops its tasks at `ends`.
    Job {
        ends: Micros,
        length: Micros,
    },
}

pub struct Agent {
    number: usize,
    pub name: String,
    keeper: Keeper,
    /// What it says of its host, whatever it holds.
    pub introduction: Hello,
    machine: u64,
    kernel: u64,
    pub unreachable_until: Micros,
    pub vtask_dirs: BTreeMap<VtaskDir, Files>,
    pub disk: disk::Disk,
    is_alive: bool,
    process: Process,
}

impl Agent {
    pub fn new(net: &mut Network, number: usize, name: String, cpus: u64, keeper: Keeper) -> Self {
        let amounts = [(CPU, cpus), (MEMORY, 8), (GPU, 2), ("licence", 1)];
        let introduction = Hello {
            name: name.clone(),
            cluster: LOCAL_CLUSTER.into(),
            address: format!("10.0.0.{number}"),
            resources: amounts.into_iter().map(|(name, amount)| (name.into(), Amount::whole(amount))).collect(),
            labels: [("zone".into(), ["a", "b"][number % 2].into())].into(),
            devices: vec!["2".into(), "GPU-7".into()],
            ..Hello::default()
        };
        let (machine, kernel) = (net.rng.u64(1..), 0);
        let (unreachable_until, vtask_dirs, disk, is_alive, process) = Default::default();
        Self {
            number,
            name,
            keeper,
            introduction,
            machine,
            kernel,
            unreachable_until,
            vtask_dirs,
            disk,
            is_alive,
            process,
        }
    }

    pub fn is_in_job(&self) -> bool {
        matches!(self.keeper, Keeper::Job { .. })
    }

    pub fn has_left_for_good(&self) -> bool {
        !self.is_alive && self.is_in_job()
    }

    pub fn awaits_operator(&self) -> bool {
        !self.is_alive && self.keeper == Keeper::Operator
    }

    pub fn awaits_server(&self) -> bool {
        !self.is_alive && self.keeper == Keeper::Server
    }

    /// None unless it is connected and holds no task.
    pub fn idle_since(&self) -> Option<Micros> {
        (self.is_connected() && self.attempts().is_empty()).then_some(self.process.last_worked)
    }

    pub fn boot(&mut self, around: &mut Surroundings) {
        if !self.is_alive {
            (self.is_alive, self.process.boot) = (true, around.net.rng.u64(1..));
            self.dial(around);
        }
    }

    pub fn slot_of(&self, attempt: AttemptId) -> Option<&SlotSpec> {
        self.process
            .slots
            .values()
            .find(|slot| slot.attempts().any(|(held, _)| held == attempt))
            .map(|slot| &*slot.spec)
    }

    pub fn is_alive(&self) -> bool {
        self.is_alive
    }

    pub fn peer(&self) -> Option<PeerId> {
        self.process.link.as_ref().map(|link| link.peer)
    }

    pub fn is_connected(&self) -> bool {
        self.process.link.as_ref().is_some_and(|link| link.held.is_none())
    }

    pub fn slots(&self) -> impl Iterator<Item = &SlotSpec> {
        self.process.slots.values().map(|slot| &*slot.spec)
    }

    /// Each with whether it has started.
    pub fn attempts(&self) -> Vec<(AttemptId, bool)> {
        let results = self.process.results.values().flat_map(|report| report.batch.iter().chain([&report.attempt]));
        self.process.slots.values().flat_map(Slot::attempts).chain(results.map(|attempt| (*attempt, true))).collect()
    }

    pub fn kill(&mut self, net: &mut Network) {
        self.peer().into_iter().for_each(|peer| net.hang_up(peer));
        (self.is_alive, self.process) = (false, Process::default());
    }

    /// It loses power and what it had not synced, or another machine with an empty disk takes its name.
    pub fn replace(&mut self, net: &mut Network) {
        self.kill(net);
        let identity = net.rng.u64(1..);
        *(if identity.is_multiple_of(2) { &mut self.kernel } else { &mut self.machine }) = identity;
        self.vtask_dirs.clear();
        self.disk.forget(|_| true);
    }

    /// Stops its tasks as interrupted, ends its slots and says goodbye.
    pub fn leave(&mut self, net: &mut Network) {
        self.process.is_leaving = self.is_alive;
        for runner in self.process.slots.keys().copied().collect::<Vec<_>>() {
            self.stop_slot(net, runner);
        }
        self.attempts().into_iter().for_each(|(attempt, _)| self.stop_attempt(net, attempt, Cause::Interrupted));
    }

    pub fn wake(&mut self, around: &mut Surroundings, alarm: Alarm) -> Checked {
        match alarm {
            Alarm::Boot if self.keeper == Keeper::Operator => self.boot(around),
            Alarm::Boot => {}
            Alarm::Dial => self.dial(around),
            Alarm::Beat(peer) => {
                self.beat(around.net, peer);
                return Ok(());
            }
            Alarm::SetupEnds(runner) => self.end_setup(around, runner),
            Alarm::TeardownEnds(runner) => self.end_slot(around.net, runner, SlotEnd::Stopped),
            Alarm::SyncEnds(runner) => self.end_sync(around, runner),
            Alarm::GateOpens(runner) => self.open_gate(around.net, runner),
            Alarm::ScriptMoves(runner, attempt) => self.move_script(around, runner, attempt),
            Alarm::ScriptDies(runner, attempt) => self.end_script(around, runner, attempt),
        }
        self.proceed(around)
    }

    fn dial(&mut self, around: &mut Surroundings) {
        let net = &mut *around.net;
        if !self.is_alive || self.process.link.is_some() {
            return;
        }
        if !around.server_is_up || net.now < self.unreachable_until {
            return net.after(REDIAL_PAUSE, Event::Agent(self.number, Alarm::Dial));
        }
        let peer = net.connect(Dialler::Agent(self.number));
        let seconds = |time: Micros| time as f64 / SECOND as f64;
        let time_left = match self.keeper {
            Keeper::Job { ends, length, .. } => {
                Some(TimeLeft { seconds: seconds(ends.saturating_sub(net.now)), of_seconds: seconds(length) })
            }
            _ => None,
        };
        let hello = Hello {
            time_left,
            machine: self.machine,
            kernel: self.kernel.to_string(),
            boot: self.process.boot,
            runners: self.process.slots.iter().map(|(runner, slot)| (*runner, slot.is_up)).collect(),
            attempts: self.attempts(),
            vtask_dirs: self.list_vtask_dirs(),
            ..self.introduction.clone()
        };
        if around.storm.holds_up_a_hello(net) {
            net.stall(peer);
        }
        net.send_up(peer, Input::Agent(peer, FromAgent::Hello(Box::new(hello))));
        let results = self.process.results.values().map(|report| FromAgent::Finished(Box::new(report.clone())));
        let held = results.chain(self.process.slots.values().filter_map(Slot::open_call)).collect();
        self.process.link = Some(Link { peer, heard: net.now, held: Some(held) });
        net.after(HOST_TIMEOUT / 4, Event::Agent(self.number, Alarm::Beat(peer)));
    }

    fn beat(&mut self, net: &mut Network, peer: PeerId) {
        let Some(link) = self.process.link.as_ref().filter(|link| link.peer == peer) else { return };
        if link.heard + HOST_TIMEOUT <= net.now {
            return self.disconnect(net);
        }
        if self.is_connected() {
            self.send(net, FromAgent::Heartbeat);
        }
        net.after(HOST_TIMEOUT / 4, Event::Agent(self.number, Alarm::Beat(peer)));
    }

    /// A disconnected agent starts nothing new.
    fn disconnect(&mut self, net: &mut Network) {
        let pause = if self.is_connected() { net.a_while(REDIAL_PAUSE) } else { REDIAL_PAUSE };
        self.process.link.take().into_iter().for_each(|link| net.hang_up(link.peer));
        self.process.slots.values_mut().for_each(Slot::disconnect);
        self.process.reports_usage = false;
        net.after(pause, Event::Agent(self.number, Alarm::Dial));
    }

    fn send(&mut self, net: &mut Network, message: FromAgent) {
        match &mut self.process.link {
            Some(Link { held: Some(held), .. }) => held.push(message),
            Some(Link { peer, .. }) => {
                if matches!(message, FromAgent::Finished(_) | FromAgent::Call { .. }) && net.one_in(40) {
                    net.send_up(*peer, Input::Agent(*peer, message.clone()));
                }
                net.send_up(*peer, Input::Agent(*peer, message));
            }
            None => {}
        }
    }

    pub fn hear(&mut self, around: &mut Surroundings, peer: PeerId, message: Option<FromServer>) -> Checked {
        let Some(link) = self.process.link.as_mut().filter(|link| link.peer == peer) else { return Ok(()) };
        link.heard = around.net.now;
        match message {
            Some(FromServer::Agent(ToAgent::Heartbeat)) => return Ok(()),
            Some(FromServer::Refused(_)) if self.keeper != Keeper::Operator => self.kill(around.net),
            // A refused agent exits, and is started again.
            None | Some(FromServer::Refused(_)) => self.disconnect(around.net),
            Some(FromServer::Answer(id, answer)) => self.take_answer(around, id, answer),
            Some(FromServer::Agent(message)) => self.obey(around.net, message)?,
        }
        self.proceed(around)
    }

    fn obey(&mut self, net: &mut Network, message: ToAgent) -> Checked {
        match message {
            ToAgent::Welcome { .. } => {
                self.process.last_worked = net.now;
                let held = self.process.link.as_mut().and_then(|link| link.held.take());
                let gates: Vec<_> = self.process.slots.values().filter_map(Slot::closed_gate).collect();
                let syncs: Vec<_> = self.process.slots.values().flat_map(Slot::open_syncs).collect();
                held.into_iter().flatten().chain(gates).chain(syncs).for_each(|message| self.send(net, message));
            }
            ToAgent::Heartbeat | ToAgent::OfferMemory(_) => {}
            ToAgent::Space(dir, space) => self.disk.set_space(dir, space),
            ToAgent::ReportUsage(on) => self.process.reports_usage = on,
            ToAgent::StartSlot(spec) => self.start_slot(net, spec),
            ToAgent::StopSlot(runner) => self.stop_slot(net, runner),
            ToAgent::Run(runner, tasks) => self.accept(net, runner, tasks),
            ToAgent::StartMember(runner, attempt, _) => self.start_member(runner, attempt),
            ToAgent::Recall(runner, attempts) => self.give_back(net, runner, |attempt| attempts.contains(&attempt)),
            ToAgent::Stop(attempt, cause) => self.stop_attempt(net, attempt, cause),
            ToAgent::Confirm(attempts) => self.process.results.retain(|attempt, _| !attempts.contains(attempt)),
            ToAgent::Clean(id, cleanup) => self.process.cleanups.push((id, cleanup)),
            ToAgent::Shutdown => {
                let may_be_told = self.name == HEAD_HOST || self.keeper != Keeper::Operator;
                ensure!(may_be_told, Check::Answers, "{} was told to shut down", self.name);
                self.leave(net);
            }
            other => return Err(Check::Answers.violated(format!("the agent did not ask for {other:?}"))),
        }
        Ok(())
    }

    /// Does whatever has become possible.
    pub fn proceed(&mut self, around: &mut Surroundings) -> Checked {
        self.clean(around);
        self.review_disk(around.net);
        let restless = self.process.slots.values().filter(|slot| slot.has_business()).map(|slot| slot.spec.runner);
        for runner in restless.collect::<Vec<_>>() {
            self.serve_slot(around, runner)?;
        }
        if self.process.is_leaving && self.process.slots.values().all(Slot::is_over) {
            self.send(around.net, FromAgent::Goodbye);
            self.kill(around.net);
            around.net.within(3 * HOST_TIMEOUT, Event::Agent(self.number, Alarm::Boot));
        }
        Ok(())
    }

    fn clean(&mut self, around: &mut Surroundings) {
        for (id, cleanup) in std::mem::take(&mut self.process.cleanups) {
            let covers = |dir: &VtaskDir| match &cleanup {
                Cleanup::VtaskDir(named) | Cleanup::AbandonedVtask(named) => dir == named,
                Cleanup::App(app) => dir.app == *app,
                Cleanup::Paths(_) => false,
            };
            if self.process.slots.values().flat_map(Slot::dirs_in_use).any(|dir| covers(&dir)) {
                self.process.cleanups.push((id, cleanup));
                continue;
            }
            self.vtask_dirs.retain(|dir, _| !covers(dir));
            self.disk.forget(covers);
            if let Cleanup::Paths(paths) = &cleanup {
                around.shared_files.retain(|file| !paths.contains(&file.as_str().into()));
            }
            self.send(around.net, FromAgent::Cleaned(id));
        }
    }
}
