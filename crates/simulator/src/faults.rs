//! What goes wrong. Faults strike while something happens, until the seed's supply of them is used up.

use crate::Focus;
use crate::agent::Alarm;
use crate::checks::{Checked, TALLY};
use crate::network::{Event, HOST_TIMEOUT, Network};
use crate::script::Flaw;
use crate::site::{Site, Supply};
use crate::world::World;
use scalebox_engine::{Input, MILLISECOND, Micros, SECOND, TaskStore};
use scalebox_model::*;
use scalebox_protocol::*;

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Fault(Fault),
    User(Action),
    Backup,
    Restore,
    ServerStarts,
    DiskHasRoom,
}

/// Declares an enum with a list of its variants.
macro_rules! choices {
    ($name:ident: $($variant:ident),+ $(,)?) => {
        #[derive(Clone, Copy, Debug)]
        pub enum $name { $($variant),+ }

        impl $name {
            const ALL: &[Self] = &[$(Self::$variant),+];
        }
    };
}

choices! {
    Fault: ServerCrash, ServerStop, FullDisk, ClockJump, BrokenConnection, LateMessages, Partition, RunnerDeath,
    AgentDeath, AgentStop, HostDeath, HostReplaced,
}

choices! {
    Action: Pause, Resume, Interrupt, Suspend, Finish, CancelApp, Delete, Update, CancelTask, CancelModule,
    RetryTask, RetryFailed, Resubmit, Overwrite, Reorder, Drain, Undrain, DeleteHost, Recover, FailVtask, RetryVtask,
    DrainAndMove, RestartVtask, Count, ChangeCluster, TurnSlotOff, Rerun,
}

/// Longer than the checker lets a task wait beside an idle host.
const LONG_RUN: Micros = 14 * SECOND;
/// The longest of the runs that outlast several short jobs between them.
const RUN_IN_SHORT_JOB: Micros = SECOND;

#[derive(Default)]
pub struct Storm {
    /// Each seed has a few kinds only, so that rare ones meet each other often.
    kinds: Vec<Mishap>,
    mishaps_left: u32,
    events_per_mishap: u32,
    flaws_left: u32,
    runs_per_flaw: u32,
    /// A host, or the slots of one number on it, where every script fails at once.
    bad_place: Option<(usize, Option<u32>)>,
    /// The bad place fails only this module's scripts.
    bad_stage: Option<&'static str>,
    /// Tasks whose id divides by this fail wherever they run.
    bad_tasks: Option<u64>,
    setups_to_fail: u32,
    shortages_left: u32,
    long_runs_left: u32,
    /// A host, and how many more of its runs are slow or hang.
    slow_host: Option<(usize, u32)>,
}

impl Storm {
    pub fn new(net: &mut Network, site: &Site) -> Self {
        if site.contest.is_some() {
            return Self::even_handed(net);
        }
        if net.focus.is_some_and(Focus::is_unattended) {
            return Self::of_one_host(net, site);
        }
        let faults = Fault::ALL.iter().map(|fault| (Mishap::Fault(*fault), 4));
        let actions = Action::ALL.iter().map(|action| (Mishap::User(*action), if net.rng.bool() { 4 } else { 12 }));
        let all: Vec<_> = faults.chain(actions).collect();
        let bad_slot = net.one_in(3).then_some(0);
        let mut kinds: Vec<_> =
            all.into_iter().filter(|(_, chances)| net.one_in(*chances)).map(|(kind, _)| kind).collect();
        let mut stress = |kind| kinds.extend([kind].repeat(1 + kinds.len()));
        match net.focus {
            Some(Focus::Recovery) if net.rng.bool() => stress(Mishap::Fault(Fault::HostDeath)),
            Some(Focus::Recovery) => {
                stress(Mishap::Fault(Fault::AgentStop));
                stress(Mishap::User(if net.rng.bool() { Action::DrainAndMove } else { Action::RestartVtask }));
            }
            Some(Focus::Overwrite) => stress(Mishap::User(Action::Overwrite)),
            Some(Focus::Graphs) => stress(Mishap::User(Action::Rerun)),
            Some(Focus::Restore) => stress(Mishap::Backup),
            _ => {}
        }
        kinds.extend(net.one_in(8).then_some(Mishap::Backup));
        kinds.extend((site.supply != Supply::ByHand && net.rng.bool()).then_some(Mishap::User(Action::ChangeCluster)));
        // A run must fit in a job's time.
        let has_long_runs = site.supply != Supply::Slurm && net.favours(Focus::Waiting, 16);
        let scale = site.apps.div_ceil(4) as u32;
        Self {
            kinds,
            mishaps_left: net.rng.u32(..14) * scale.isqrt(),
            events_per_mishap: (8 << net.rng.u32(..4)) * scale,
            long_runs_left: if has_long_runs { net.rng.u32(1..4) } else { 0 },
            slow_host: None,
            flaws_left: net.rng.u32(..12) * scale,
            runs_per_flaw: 2 << net.rng.u32(..3),
            bad_place: (net.one_in(4) || matches!(net.focus, Some(Focus::Quarantine | Focus::Allocations)))
                .then(|| (net.rng.usize(..3), bad_slot)),
            bad_stage: None,
            bad_tasks: net.one_in(8).then(|| net.rng.u64(2..8)),
            setups_to_fail: if net.one_in(6) { net.rng.u32(1..4) } else { 0 },
            shortages_left: if net.one_in(4) { net.rng.u32(1..12) } else { 0 },
        }
    }

    /// One host is unwell, beside faults that leave the other hosts in service.
    fn of_one_host(net: &mut Network, site: &Site) -> Self {
        let kinds = [Mishap::Fault(Fault::ServerCrash), Mishap::Fault(Fault::BrokenConnection)];
        let mild = Self {
            kinds: kinds.into_iter().filter(|_| net.one_in(3)).collect(),
            mishaps_left: net.rng.u32(..4),
            events_per_mishap: 8 << net.rng.u32(..6),
            runs_per_flaw: 1,
            ..Self::default()
        };
        let host = net.rng.usize(..site.hosts.len());
        match net.focus {
            Some(Focus::Slow) => Self { slow_host: Some((host, net.rng.u32(1..12))), ..mild },
            Some(Focus::FullDisk) => Self { bad_tasks: net.rng.bool().then(|| net.rng.u64(3..12)), ..mild },
            _ => Self { bad_place: Some((host, None)), bad_stage: net.rng.choice(["head", "core", "tail"]), ..mild },
        }
    }

    /// Only faults that are no reason for one app to get less than another.
    fn even_handed(net: &mut Network) -> Self {
        use Fault::*;
        let faults = [ServerCrash, ServerStop, FullDisk, ClockJump, BrokenConnection, AgentDeath];
        Self {
            kinds: faults.into_iter().filter(|_| net.one_in(3)).map(Mishap::Fault).collect(),
            mishaps_left: net.rng.u32(..5),
            events_per_mishap: 8 << net.rng.u32(..5),
            runs_per_flaw: 1,
            ..Self::default()
        }
    }

    /// Nothing more strikes.
    pub fn calm(&mut self) {
        self.kinds.clear();
    }

    pub fn is_bad(&self, host: usize) -> bool {
        self.bad_place.is_some_and(|(bad, _)| bad == host)
    }

    pub fn is_bad_task(&self, task: TaskId) -> bool {
        self.bad_tasks.is_some_and(|divisor| task.0.is_multiple_of(divisor))
    }

    pub fn long_run(&mut self, net: &mut Network, host: usize) -> Option<Micros> {
        if self.slow_host.as_mut().is_some_and(|(slow, runs_left)| spend(runs_left, *slow == host)) {
            return Some(if net.one_in(4) { LONG_RUN } else { net.rng.u64(SECOND..3 * SECOND) });
        }
        if net.focus == Some(Focus::Allocations) {
            return Some(net.rng.u64(1..RUN_IN_SHORT_JOB));
        }
        spend(&mut self.long_runs_left, net.one_in(4)).then_some(LONG_RUN)
    }

    /// Bad places and bad tasks work from now on.
    pub fn mend(&mut self) {
        (self.bad_place, self.bad_tasks) = (None, None);
    }

    pub fn fails_a_setup(&mut self, net: &mut Network) -> bool {
        spend(&mut self.setups_to_fail, net.one_in(4))
    }

    /// Whether the host has no room for one more process.
    pub fn is_short(&mut self, net: &mut Network) -> bool {
        spend(&mut self.shortages_left, net.one_in(5))
    }

    pub fn holds_up_a_hello(&mut self, net: &mut Network) -> bool {
        let has_late_messages = self.kinds.iter().any(|kind| matches!(kind, Mishap::Fault(Fault::LateMessages)));
        spend(&mut self.mishaps_left, has_late_messages && net.one_in(6))
    }

    pub fn flaw(&mut self, net: &mut Network, host: usize, slot: &SlotSpec, task: &Assignment) -> Option<Flaw> {
        let is_bad_place =
            self.bad_place.is_some_and(|(bad, seq)| bad == host && seq.is_none_or(|seq| seq == slot.seq));
        if is_bad_place && self.bad_stage.is_none_or(|stage| stage == slot.module_name) {
            return Some(Flaw { after_calls: 0, code: 127 });
        }
        (self.is_bad_task(task.task) || spend(&mut self.flaws_left, net.one_in(self.runs_per_flaw)))
            .then(|| Flaw { after_calls: net.rng.usize(..5), code: net.rng.i32(91..94) })
    }
}

fn spend(supply: &mut u32, wanted: bool) -> bool {
    let spends = wanted && *supply > 0;
    *supply -= u32::from(spends);
    spends
}

impl World {
    pub fn maybe_strike(&mut self) {
        let storm = &mut self.storm;
        if !storm.kinds.is_empty() && spend(&mut storm.mishaps_left, self.net.one_in(storm.events_per_mishap)) {
            let mishap = storm.kinds[self.net.rng.usize(..storm.kinds.len())];
            self.provider.setbacks += 1;
            self.net.within(30 * MILLISECOND, Event::Mishap(mishap));
        }
    }

    pub fn suffer(&mut self, mishap: Mishap) -> Checked {
        match mishap {
            Mishap::Fault(fault) => {
                self.net.count(format!("fault: {fault:?}"));
                self.strike(fault)
            }
            Mishap::User(action) => self.act(action),
            Mishap::Backup => self.back_up(),
            Mishap::Restore => self.restore(),
            Mishap::ServerStarts => self.load_engine(None),
            Mishap::DiskHasRoom => {
                self.server.disk.fill_after(None);
                Ok(())
            }
        }
    }

    fn strike(&mut self, fault: Fault) -> Checked {
        let present: Vec<_> = (0..self.agents.len()).filter(|agent| !self.agents[*agent].has_left_for_good()).collect();
        let number = self.net.rng.choice(present).expect("the head stays");
        let net = &mut self.net;
        let agent = &mut self.agents[number];
        net.note(format_args!("{fault:?}, on {} if on a host", agent.name));
        let comeback = Event::Agent(number, Alarm::Boot);
        match (fault, agent.peer()) {
            (Fault::ServerCrash, _) => self.server.steps_left = Some(net.rng.u32(..12)),
            (Fault::ServerStop, _) => {
                self.server.is_stopping = self.server.engine.is_some();
                return self.serve(Input::Stop);
            }
            (Fault::FullDisk, _) => {
                self.server.disk.fill_after(Some(net.rng.u32(..30)));
                net.within(4 * HOST_TIMEOUT, Event::Mishap(Mishap::DiskHasRoom));
            }
            (Fault::ClockJump, _) => self.server.wall_offset += net.rng.i64(-3_600..=3_600) * SECOND as i64,
            (Fault::BrokenConnection, Some(peer)) => net.reset(peer),
            (Fault::LateMessages, Some(peer)) => net.stall(peer),
            (Fault::Partition, Some(peer)) => {
                net.cut(peer);
                agent.unreachable_until = net.now + net.rng.u64(..3 * HOST_TIMEOUT);
                net.after(2 * HOST_TIMEOUT, Event::Agent(number, Alarm::Dial));
            }
            (Fault::BrokenConnection | Fault::LateMessages | Fault::Partition, None) => {}
            (Fault::RunnerDeath, _) => {
                let runners: Vec<_> = agent.slots().map(|slot| slot.runner).collect();
                if let Some(runner) = net.rng.choice(runners) {
                    agent.end_slot(net, runner, SlotEnd::Died("the slot's runner died".into()));
                }
            }
            (Fault::AgentDeath, _) => {
                agent.kill(net);
                net.within(2 * HOST_TIMEOUT, comeback);
            }
            (Fault::AgentStop, _) => agent.leave(net),
            (Fault::HostDeath | Fault::HostReplaced, peer) => {
                peer.into_iter().for_each(|peer| net.cut(peer));
                if matches!(fault, Fault::HostDeath) {
                    // It stays away until the operator has seen the rest do all that they can.
                    agent.kill(net);
                } else {
                    agent.replace(net);
                    net.within(3 * HOST_TIMEOUT, comeback);
                }
            }
        }
        self.with_agent(number, |agent, around| agent.proceed(around))
    }

    fn act(&mut self, action: Action) -> Checked {
        let number = self.net.rng.usize(..self.apps.len());
        let Some(app) = self.apps[number].id.filter(|_| !self.apps[number].is_deleted) else { return Ok(()) };
        if matches!(action, Action::Resubmit) && self.apps[number].plan.is_streamed {
            self.open_stream(number, true);
        } else if let Some(change) = self.change_for(action, number, app)? {
            self.net.count(format!("user: {action:?}"));
            self.ask(number, change);
        }
        Ok(())
    }

    /// None where the app has nothing that the action could apply to.
    fn change_for(&mut self, action: Action, number: usize, app: AppId) -> Checked<Option<Change>> {
        let (store, net, plan) = (self.server.disk.writer(), &mut self.net, &self.apps[number].plan);
        // The checks of a gather take the order of its members from the list of start tasks.
        let could_jump_the_list = plan.has_dependencies && self.apps[number].acknowledged.starts < plan.starts.len();
        let tasks = store.scan_tasks(app, TaskId(0), usize::MAX)?;
        let open = net.rng.choice(tasks.iter().filter(|(.., state)| state.is_open()).collect::<Vec<_>>());
        let failed = net.rng.choice(tasks.iter().filter(|(.., state)| state.is_unsuccessful()).collect::<Vec<_>>());
        let mut vtask = |status| store.vtasks_in_status(app, status, usize::MAX).map(|all| net.rng.choice(all));
        let (running, ended) = (vtask(VtaskStatus::Running)?, vtask(VtaskStatus::Failed)?);
        let status = |status| {
            Some(Change::SetAppStatus {
                app,
                status,
                result: None,
                reviver: Some(crate::workloads::submitter().into()),
            })
        };
        let name = self.agents[net.rng.usize(..self.agents.len())].name.clone();
        let host = |change| Some(Change::Host { host: name, change });
        let module = net.rng.choice(&plan.spec.modules).map(|module| module.name.clone());
        Ok(match action {
            Action::Pause => status(AppStatus::Paused),
            Action::Resume => status(AppStatus::Running),
            Action::Finish => status(AppStatus::Finished),
            Action::CancelApp => status(AppStatus::Cancelled),
            Action::Interrupt => Some(Change::InterruptApp { app }),
            Action::Suspend => Some(Change::SuspendApp { app, suspended: net.rng.bool() }),
            Action::Delete => net.one_in(3).then_some(Change::DeleteApp { app }),
            Action::Update => Some(Change::UpdateApp { app, spec: Box::new(self.apps[number].revise(net)) }),
            Action::CancelTask if net.one_in(3) => {
                open.map(|(task, ..)| Change::WithdrawTasks { app, tasks: vec![*task] })
            }
            Action::CancelTask => open.map(|(task, ..)| Change::CancelTasks(TaskSelection::One(*task))),
            Action::CancelModule => {
                Some(Change::CancelTasks(TaskSelection::Matching(TaskFilter { app, module, ..TaskFilter::default() })))
            }
            Action::Rerun if !plan.has_dependencies => None,
            Action::Rerun if net.one_in(3) => module.map(|module| Change::RerunTasks(Rerun::Module(app, module))),
            Action::Rerun => net.rng.choice(&tasks).map(|(task, ..)| Change::RerunTasks(Rerun::Tasks(vec![*task]))),
            Action::RetryTask => failed.map(|(task, ..)| Change::RetryTasks(TaskSelection::One(*task))),
            Action::RetryFailed => {
                Some(Change::RetryTasks(TaskSelection::Matching(TaskFilter { app, ..TaskFilter::default() })))
            }
            Action::Resubmit | Action::Overwrite if !plan.may_be_overwritten || could_jump_the_list => {
                Some(Change::AddTasks { app, tasks: plan.starts.clone(), direct: true })
            }
            Action::Resubmit | Action::Overwrite => net.rng.choice(&plan.starts).map(|task| {
                let mut task = task.clone();
                task.headers.insert("conflict_action".into(), ConflictAction::Overwrite.to_string());
                Change::AddTasks { app, tasks: vec![task], direct: true }
            }),
            Action::Reorder => {
                open.map(|(task, ..)| Change::SetHeader { task: *task, name: "sort_tag".into(), value: module })
            }
            Action::Drain => host(HostChange::Drain),
            Action::DrainAndMove => host(HostChange::DrainAndMove),
            Action::RestartVtask => running.or(ended).map(|vtask| Change::RestartVtask(vtask.id)),
            Action::Undrain => host(HostChange::Undrain),
            // The slots of a host that joins anew have other numbers.
            Action::DeleteHost if self.apps.iter().any(|app| app.plan.names_slots()) => None,
            Action::DeleteHost => host(HostChange::Delete),
            Action::Recover => Some(Change::RecoverSlots { app: Some(app), module: None, slot: None, host: None }),
            Action::TurnSlotOff => {
                // The app may have been deleted, or the server may be down.
                let slots = self.server.is_at_rest().then(|| self.query(ask::Slots(Some(app))).ok()).flatten();
                self.net
                    .rng
                    .choice(slots.unwrap_or_default())
                    .map(|slot| Change::SwitchSlot { slot: slot.id, is_off: true })
            }
            Action::FailVtask => running.map(|vtask| Change::FailVtask(vtask.id)),
            Action::RetryVtask => ended.map(|vtask| Change::RetryVtask(vtask.id)),
            Action::ChangeCluster => self.any_cluster_change(),
            Action::Count => {
                let (scope, name) = (Scope::App(app), Name::from(TALLY));
                Some(Change::Shared(SharedChange::AddToSemaphore { scope, name, delta: 1, auto_create: true }))
            }
        })
    }
}
