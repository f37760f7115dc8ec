//! A model agent. It starts and stops slots and starts the tasks that it is given, but ends no task by itself.

use scalebox_engine::{Input, Micros, PeerId};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::{BTreeMap, VecDeque};

#[derive(Default)]
pub struct Host {
    /// What it says of its machine.
    pub identity: Hello,
    pub peer: Option<PeerId>,
    /// It still hears the server, but all that it sends is lost.
    pub is_silent: bool,
    /// A new slot stays in its set-up until the test brings it up.
    pub delays_slots: bool,
    pub is_told_to_end: bool,
    /// By module: what a slot answers when it is offered a task.
    pub closed_gates: BTreeMap<String, Wait>,
    pub slots: BTreeMap<RunnerId, Slot>,
    /// The module of each slot that it was ever told to start.
    pub slots_started: Vec<String>,
    /// Successes that wait for the disk, oldest first.
    pub syncing: Vec<Report>,
    pub unconfirmed: Vec<Report>,
    pub cleaned: Vec<Cleanup>,
    /// The directories of the vtasks that it has heard of, with what it was last told of each.
    pub vtask_dirs: BTreeMap<VtaskDir, Option<VtaskSpace>>,
    /// The test answers for the vtasks that are resuming.
    pub lacks_space: bool,
    pub outbox: Vec<Input>,
}

pub struct Slot {
    pub spec: Box<SlotSpec>,
    pub is_up: bool,
    is_stopping: bool,
    pub waiting: VecDeque<Assignment>,
    pub brake: FailureBrake,
    pub run: Option<Run>,
    /// The member of a gang that has said that it is ready, and whether it has been let go.
    barrier: Option<(AttemptId, bool)>,
}

pub struct Run {
    /// More than one under `batch_atomic`.
    pub tasks: Vec<Assignment>,
    pub started: Micros,
    pub stop_cause: Option<Cause>,
    pub used_vtask_dir: bool,
}

impl Run {
    /// The bodies of a batch are joined by `+`. A member of a gang has its rank after a `#`.
    pub fn body(&self) -> String {
        let rank = |task: &Assignment| task.gang.as_ref().map(|member| format!("#{}", member.rank)).unwrap_or_default();
        self.tasks.iter().map(|task| format!("{}{}", task.body, rank(task))).collect::<Vec<_>>().join("+")
    }

    fn attempts(&self) -> impl Iterator<Item = AttemptId> {
        self.tasks.iter().map(|task| task.attempt)
    }

    pub fn report(&self, outcome: Outcome, now: Micros) -> Report {
        Report {
            batch: self.attempts().skip(1).collect(),
            measured: Measured { duration_us: now - self.started, ..Measured::default() },
            used_vtask_dir: self.used_vtask_dir,
            ..Report::new(self.tasks[0].attempt, outcome)
        }
    }
}

fn attempts_of(report: &Report) -> Vec<AttemptId> {
    [report.attempt].into_iter().chain(report.batch.iter().copied()).collect()
}

pub fn syncing_message(report: &Report) -> FromAgent {
    FromAgent::Syncing { attempts: attempts_of(report), duration_us: report.measured.duration_us }
}

impl Host {
    pub fn send(&mut self, message: FromAgent) {
        if let Some(peer) = self.peer.filter(|_| !self.is_silent) {
            self.outbox.push(Input::Agent(peer, message));
        }
    }

    pub fn connect(&mut self, peer: PeerId) {
        self.disconnect();
        (self.peer, self.is_silent) = (Some(peer), false);
        let running = self.slots.values().flat_map(|slot| &slot.run).flat_map(Run::attempts);
        let ended = self.syncing.iter().chain(&self.unconfirmed).flat_map(attempts_of);
        let hello = Hello {
            runners: self.slots.iter().map(|(runner, slot)| (*runner, slot.is_up)).collect(),
            attempts: running.chain(ended).map(|attempt| (attempt, true)).collect(),
            vtask_dirs: self.vtask_dirs.keys().copied().collect(),
            ..self.identity.clone()
        };
        self.send(FromAgent::Hello(Box::new(hello)));
    }

    /// Running tasks go on, and those that wait in a slot are dropped.
    pub fn disconnect(&mut self) {
        self.peer = None;
        self.slots.values_mut().for_each(|slot| slot.waiting.clear());
    }

    pub fn end_processes(&mut self) {
        self.slots.clear();
        self.syncing.clear();
        self.unconfirmed.clear();
        self.vtask_dirs.values_mut().for_each(|space| *space = None);
        self.identity.boot += 1;
    }

    pub fn obey(&mut self, message: ToAgent) {
        if let ToAgent::Run(_, tasks) = &message {
            tasks.iter().filter_map(|task| task.vtask_dir).for_each(|dir| _ = self.vtask_dirs.entry(dir).or_default());
        }
        match message {
            ToAgent::Welcome { .. } => {
                let results = self.unconfirmed.iter().map(|report| FromAgent::Finished(Box::new(report.clone())));
                let messages: Vec<_> = results.chain(self.syncing.iter().map(syncing_message)).collect();
                messages.into_iter().for_each(|message| self.send(message));
            }
            ToAgent::StartSlot(spec) => {
                self.slots_started.push(spec.module_name.clone());
                let (waiting, brake) = Default::default();
                let slot = Slot { spec, is_up: false, is_stopping: false, waiting, brake, run: None, barrier: None };
                self.slots.insert(slot.spec.runner, slot);
            }
            ToAgent::StopSlot(runner) => {
                self.give_back(|of, _| of == runner);
                self.slots.entry(runner).and_modify(|slot| slot.is_stopping = true);
            }
            ToAgent::Run(runner, tasks) => {
                let Some(slot) = self.slots.get_mut(&runner) else { return };
                let stops = slot.brake.stops_on_receiving(&tasks);
                slot.waiting.extend(tasks);
                self.give_back(|of, _| stops && of == runner);
            }
            ToAgent::StartMember(runner, attempt, _) => {
                self.slots.entry(runner).and_modify(|slot| slot.barrier = Some((attempt, true)));
            }
            ToAgent::Recall(_, attempts) => self.give_back(|_, attempt| attempts.contains(&attempt)),
            ToAgent::Stop(attempt, cause) => {
                self.give_back(|_, waiting| waiting == attempt);
                let mut runs = self.slots.values_mut().flat_map(|slot| &mut slot.run);
                if let Some(run) = runs.find(|run| run.attempts().any(|running| running == attempt)) {
                    run.stop_cause = Some(cause);
                }
            }
            ToAgent::Confirm(attempts) => self.unconfirmed.retain(|report| !attempts.contains(&report.attempt)),
            ToAgent::Space(dir, space) => {
                self.vtask_dirs.insert(dir, Some(space));
                if space == VtaskSpace::Resuming && !self.lacks_space {
                    self.send(FromAgent::Resumable(dir, None));
                }
            }
            ToAgent::Clean(id, cleanup) => {
                self.vtask_dirs.retain(|dir, _| cleanup.vtask_dir() != Some(*dir) && cleanup != Cleanup::App(dir.app));
                self.cleaned.push(cleanup);
                self.send(FromAgent::Cleaned(id));
            }
            // Unless the host is in a batch job, the test ends its tasks and says goodbye for it.
            ToAgent::Shutdown => self.is_told_to_end = true,
            ToAgent::Heartbeat | ToAgent::ReportUsage(_) | ToAgent::OfferMemory(_) => {}
            other => panic!("no scenario expects {other:?}"),
        }
    }

    pub fn give_back(&mut self, is_wanted: impl Fn(RunnerId, AttemptId) -> bool) {
        let mut returned = Vec::new();
        for (runner, slot) in &mut self.slots {
            returned.extend(slot.waiting.iter().map(|task| task.attempt).filter(|id| is_wanted(*runner, *id)));
            slot.waiting.retain(|task| !returned.contains(&task.attempt));
        }
        if !returned.is_empty() {
            self.send(FromAgent::Returned(returned));
        }
    }

    pub fn report(&mut self, report: Report) {
        self.send(FromAgent::Finished(Box::new(report.clone())));
        self.unconfirmed.push(report);
    }

    pub fn bring_up(&mut self, runner: RunnerId) {
        self.slots.get_mut(&runner).unwrap().is_up = true;
        self.send(FromAgent::SlotUp(runner));
    }

    pub fn end_slot(&mut self, runner: RunnerId, end: SlotEnd) {
        self.slots.remove(&runner);
        self.send(FromAgent::SlotEnded(runner, end));
    }

    /// Takes each free slot one step further, and gives the bodies of the runs that have started.
    pub fn proceed(&mut self, now: Micros) -> Vec<String> {
        let free: Vec<_> = self.slots.iter().filter(|(_, slot)| slot.run.is_none()).map(|(id, _)| *id).collect();
        let mut started = Vec::new();
        for runner in free {
            let slot = &self.slots[&runner];
            if slot.is_stopping {
                self.end_slot(runner, SlotEnd::Stopped);
                continue;
            }
            if !slot.is_up && !self.delays_slots {
                self.bring_up(runner);
            }
            if self.slots[&runner].is_up && !self.slots[&runner].waiting.is_empty() {
                started.extend(self.start_run(runner, now));
            }
        }
        started
    }

    fn start_run(&mut self, runner: RunnerId, now: Micros) -> Option<String> {
        let slot = self.slots.get_mut(&runner).unwrap();
        if let Some(wait) = self.closed_gates.get(&slot.spec.module_name).cloned() {
            self.send(FromAgent::Gate(runner, Some(wait)));
            self.give_back(|of, _| of == runner);
            return None;
        }
        let next = &slot.waiting[0];
        if let Some(member) = next.gang.as_ref().filter(|_| slot.barrier != Some((next.attempt, true))) {
            let (attempt, port) = (next.attempt, (member.rank == 0).then_some(29_500));
            if slot.barrier.replace((attempt, false)) != Some((attempt, false)) {
                self.send(FromAgent::MemberReady(attempt, port));
            }
            return None;
        }
        let count = if slot.spec.launch.batch_atomic { slot.waiting.len() } else { 1 };
        let tasks = slot.waiting.drain(..count).collect();
        let run = slot.run.insert(Run { tasks, started: now, stop_cause: None, used_vtask_dir: false });
        let (body, attempts) = (run.body(), run.attempts().collect::<Vec<_>>());
        attempts.into_iter().for_each(|attempt| self.send(FromAgent::Started(attempt)));
        Some(body)
    }
}
