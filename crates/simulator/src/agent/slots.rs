//! A model agent's slots: hooks, gates on the host, and runs of the workloads' scripts.

use super::{Agent, Alarm, Surroundings};
use crate::checks::{Checked, check_host};
use crate::network::{Event, Network};
use crate::script::{Files, Flaw, Halt, ROUTER, Run, Way};
use crate::workloads::{NEEDS_GB, USES_GB, app_of};
use scalebox_engine::{MILLISECOND, Micros};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::VecDeque;

const HOOK_TIME: Micros = 20 * MILLISECOND;
const SYNC_TIME: Micros = 60 * MILLISECOND;

pub struct Slot {
    pub spec: Box<SlotSpec>,
    pub is_up: bool,
    is_stopping: bool,
    is_tearing_down: bool,
    /// Kept until the server can be told.
    pub end: Option<SlotEnd>,
    disk_is_full: bool,
    /// Each entry makes one run.
    pub waiting: VecDeque<Vec<Assignment>>,
    brake: FailureBrake,
    /// Only a resident script has several, and it works on the oldest.
    running: VecDeque<Running>,
    /// Successes that wait for the disk, oldest first.
    syncing: VecDeque<Report>,
    /// The attempts that ran when the runner died.
    orphans: Vec<AttemptId>,
    /// The server may have given it up for lost, and its claim with it.
    was_cut_off: bool,
    /// The member of a gang that has said that it is ready, and whether it has been let go.
    barrier: Option<(AttemptId, bool)>,
}

struct Running {
    tasks: Vec<Assignment>,
    started: Micros,
    flaw: Option<Flaw>,
    answers: Vec<Answer>,
    call: Option<Call>,
    /// Member 0's success, while `call` asks how the other members end.
    held_success: Option<Report>,
    used_vtask_dir: bool,
    /// Why the server has asked to stop it.
    stopped_for: Option<Cause>,
}

impl Slot {
    pub fn attempts(&self) -> impl Iterator<Item = (AttemptId, bool)> {
        let running = self.running.iter().flat_map(|run| &run.tasks).map(|task| task.attempt);
        let waiting = self.waiting.iter().flatten().map(|task| (task.attempt, false));
        let ended = self.syncing.iter().flat_map(attempts_of).chain(self.orphans.iter().copied());
        running.chain(ended).map(|attempt| (attempt, true)).chain(waiting)
    }

    pub fn has_business(&self) -> bool {
        self.end.is_some() || self.is_stopping || !self.waiting.is_empty()
    }

    /// A resident script takes further tasks, but for those that have been tried before.
    fn takes_next(&self) -> bool {
        let (most, is_first_try) = (self.spec.launch.resident.unwrap_or(1), |task: &Assignment| task.number == 1);
        let may_share = |run: &Running| is_first_try(&run.tasks[0]) && run.stopped_for.is_none();
        let has_room = |next: &Vec<Assignment>| {
            self.running.is_empty()
                || self.running.len() < most as usize && is_first_try(&next[0]) && self.running.iter().all(may_share)
        };
        self.is_up && !self.is_stopping && self.waiting.front().is_some_and(has_room)
    }

    /// The server does not wait for the end of a run that it does not know.
    fn is_at_work(&self) -> bool {
        self.spec.service.is_some() || self.running.iter().any(|run| run.stopped_for != Some(Cause::Lost))
    }

    pub fn is_over(&self) -> bool {
        self.end.is_some() && self.syncing.is_empty()
    }

    pub fn open_syncs(&self) -> impl Iterator<Item = FromAgent> {
        self.syncing.iter().map(syncing)
    }

    pub fn disconnect(&mut self) {
        self.waiting.clear();
        self.was_cut_off = true;
    }

    pub fn open_call(&self) -> Option<FromAgent> {
        let run = self.running.front()?;
        let (runner, attempt, used_vtask_dir) = (self.spec.runner, Some(run.tasks[0].attempt), run.used_vtask_dir);
        Some(FromAgent::Call { runner, attempt, call: run.call.clone()?, used_vtask_dir })
    }

    pub fn closed_gate(&self) -> Option<FromAgent> {
        let (free_bytes, reserved_bytes, needed_bytes, limit_bytes, holders) = (0, 0, 0, 1 << 30, Box::default());
        let wait = || Wait::FreeSpace {
            dir: "/scratch".into(),
            free_bytes,
            reserved_bytes,
            needed_bytes,
            limit_bytes,
            holders,
        };
        self.disk_is_full.then(|| FromAgent::Gate(self.spec.runner, Some(wait())))
    }

    pub fn dirs_in_use(&self) -> impl Iterator<Item = VtaskDir> {
        self.running.iter().filter_map(|run| run.tasks[0].vtask_dir)
    }
}

fn attempts_of(report: &Report) -> Vec<AttemptId> {
    [report.attempt].into_iter().chain(report.batch.iter().copied()).collect()
}

fn syncing(report: &Report) -> FromAgent {
    FromAgent::Syncing { attempts: attempts_of(report), duration_us: report.measured.duration_us }
}

/// The script turns to its oldest task.
fn begin_work(around: &mut Surroundings, agent: usize, slot: &mut Slot) {
    let (net, app) = (&mut *around.net, app_of(around.apps, &slot.spec));
    let Some(run) = slot.running.front_mut() else { return };
    let longest = app.script_time * if net.one_in(30) { 30 } else { 1 };
    let steady = app.plan.steady_run.map(|time| time - time / 8 + net.rng.u64(..time / 4));
    let time = steady.or_else(|| around.storm.long_run(net, agent)).unwrap_or_else(|| net.a_while(longest));
    run.started = net.now;
    net.after(time, Event::Agent(agent, Alarm::ScriptMoves(slot.spec.runner, run.tasks[0].attempt)));
}

/// What a task is measured to use, if its slot learns that and its module has a size.
fn memory_used(net: &mut Network, slot: &SlotSpec) -> Option<Amount> {
    let most: Amount = slot.grant.learning.and(slot.parameters.get(USES_GB))?.parse().ok()?;
    Some(Amount(net.rng.u64(..=most.0)))
}

fn shortage() -> SlotEnd {
    SlotEnd::Shortage("Resource temporarily unavailable".into())
}

impl Agent {
    /// Whether the attempt runs in a slot that the server cannot have given up for lost.
    pub fn runs_in_contact(&self, attempt: AttemptId) -> bool {
        let slots = self.process.slots.values().filter(|slot| self.is_connected() && !slot.was_cut_off);
        slots.flat_map(|slot| &slot.running).any(|run| run.tasks[0].attempt == attempt)
    }

    fn live_slot(&mut self, runner: RunnerId) -> Option<&mut Slot> {
        self.process.slots.get_mut(&runner).filter(|slot| slot.end.is_none())
    }

    pub(super) fn start_slot(&mut self, net: &mut Network, spec: Box<SlotSpec>) {
        if self.process.is_leaving || self.process.slots.contains_key(&spec.runner) {
            return;
        }
        net.within(HOOK_TIME, Event::Agent(self.number, Alarm::SetupEnds(spec.runner)));
        let (is_up, is_stopping, is_tearing_down, end, disk_is_full, waiting, running, orphans) = Default::default();
        let slot = Slot {
            spec,
            is_up,
            is_stopping,
            is_tearing_down,
            end,
            disk_is_full,
            waiting,
            brake: FailureBrake::default(),
            running,
            syncing: VecDeque::new(),
            orphans,
            was_cut_off: false,
            barrier: None,
        };
        self.process.slots.insert(slot.spec.runner, slot);
    }

    pub(super) fn end_setup(&mut self, around: &mut Surroundings, runner: RunnerId) {
        let Some(slot) = self.live_slot(runner).filter(|slot| !slot.is_stopping) else { return };
        if around.storm.fails_a_setup(around.net) {
            return self.end_slot(around.net, runner, SlotEnd::Failed("setup.sh exited 1".into()));
        }
        if around.storm.is_short(around.net) {
            return self.end_slot(around.net, runner, shortage());
        }
        slot.is_up = true;
        self.send(around.net, FromAgent::SlotUp(runner));
    }

    pub(super) fn stop_slot(&mut self, net: &mut Network, runner: RunnerId) {
        self.give_back(net, runner, |_| true);
        self.live_slot(runner).into_iter().for_each(|slot| slot.is_stopping = true);
    }

    pub fn end_slot(&mut self, net: &mut Network, runner: RunnerId, end: SlotEnd) {
        let Some(slot) = self.live_slot(runner) else { return };
        net.note(format_args!("runner {runner} ends: {end:?}"));
        slot.orphans = slot.running.drain(..).flat_map(|run| run.tasks).map(|task| task.attempt).collect();
        (slot.end, slot.disk_is_full) = (Some(end), false);
    }

    pub(super) fn accept(&mut self, net: &mut Network, runner: RunnerId, tasks: Vec<Assignment>) {
        let Some(slot) = self.process.slots.get_mut(&runner) else { return };
        let stops = slot.brake.stops_on_receiving(&tasks);
        if slot.spec.launch.batch_atomic {
            slot.waiting.push_back(tasks);
        } else {
            slot.waiting.extend(tasks.into_iter().map(|task| vec![task]));
        }
        self.give_back(net, runner, |_| stops);
    }

    pub(super) fn give_back(&mut self, net: &mut Network, runner: RunnerId, wanted: impl Fn(AttemptId) -> bool) {
        let Some(slot) = self.process.slots.get_mut(&runner) else { return };
        let taken = slot.waiting.iter_mut().flat_map(|batch| batch.extract_if(.., |task| wanted(task.attempt)));
        let attempts: Vec<_> = taken.map(|task| task.attempt).collect();
        slot.waiting.retain(|batch| !batch.is_empty());
        if !attempts.is_empty() {
            net.count("attempts are given back");
            self.send(net, FromAgent::Returned(attempts));
        }
    }

    /// The script may still end by itself first.
    pub(super) fn stop_attempt(&mut self, net: &mut Network, attempt: AttemptId, cause: Cause) {
        let holds = |slot: &&mut Slot| slot.attempts().any(|(held, _)| held == attempt);
        let Some(slot) = self.process.slots.values_mut().find(holds) else { return };
        let runner = slot.spec.runner;
        match slot.running.iter_mut().find(|run| run.tasks.iter().any(|task| task.attempt == attempt)) {
            Some(run) if run.stopped_for.is_none() => {
                run.stopped_for = Some(cause);
                net.within(HOOK_TIME, Event::Agent(self.number, Alarm::ScriptDies(runner, run.tasks[0].attempt)));
            }
            _ => self.give_back(net, runner, |waiting| waiting == attempt),
        }
    }

    /// The other tasks of a resident script are interrupted with this one.
    pub(super) fn end_script(&mut self, around: &mut Surroundings, runner: RunnerId, attempt: AttemptId) {
        let has_it = |slot: &&mut Slot| slot.running.iter().any(|run| run.tasks[0].attempt == attempt);
        let Some(slot) = self.live_slot(runner).filter(has_it) else { return };
        let ends = slot.running.iter().map(|run| (run.tasks[0].attempt, run.stopped_for.unwrap_or(Cause::Interrupted)));
        for (attempt, cause) in ends.collect::<Vec<_>>() {
            self.finish(around, runner, Report::new(attempt, Outcome::of(cause)));
        }
    }

    pub(super) fn open_gate(&mut self, net: &mut Network, runner: RunnerId) {
        if self.live_slot(runner).is_some_and(|slot| std::mem::take(&mut slot.disk_is_full)) {
            self.send(net, FromAgent::Gate(runner, None));
        }
    }

    pub(super) fn serve_slot(&mut self, around: &mut Surroundings, runner: RunnerId) -> Checked {
        let is_connected = self.is_connected();
        let slot = self.process.slots.get_mut(&runner).expect("the caller has seen it");
        if let Some(end) = slot.end.clone() {
            if is_connected && slot.is_over() {
                self.process.slots.remove(&runner);
                self.send(around.net, FromAgent::SlotEnded(runner, end));
            }
        } else if slot.running.is_empty() && slot.is_stopping {
            if !std::mem::replace(&mut slot.is_tearing_down, true) {
                around.net.within(HOOK_TIME, Event::Agent(self.number, Alarm::TeardownEnds(runner)));
            }
        } else if slot.takes_next() && self.may_start(around, runner)? {
            self.start_run(around, runner)?;
            return if self.process.slots.contains_key(&runner) { self.serve_slot(around, runner) } else { Ok(()) };
        }
        Ok(())
    }

    /// A member of a gang passes its gates once, and then waits for the others.
    fn may_start(&mut self, around: &mut Surroundings, runner: RunnerId) -> Checked<bool> {
        let slot = &self.process.slots[&runner];
        let (attempt, rank) = (slot.waiting[0][0].attempt, slot.waiting[0][0].gang.as_ref().map(|member| member.rank));
        if let Some((_, is_open)) = slot.barrier.filter(|(ready, _)| *ready == attempt) {
            return Ok(is_open);
        }
        let passes = self.passes_gates(around, runner) && self.passes_quota(around.net, runner)?;
        let Some(rank) = rank.filter(|_| passes) else { return Ok(passes) };
        self.live_slot(runner).expect("the caller has seen it").barrier = Some((attempt, false));
        around.ledger.gangs.note_ready(attempt);
        self.send(around.net, FromAgent::MemberReady(attempt, (rank == 0).then_some(29_500)));
        Ok(false)
    }

    pub(super) fn start_member(&mut self, runner: RunnerId, attempt: AttemptId) {
        let barrier = self.live_slot(runner).and_then(|slot| slot.barrier.as_mut());
        barrier.into_iter().for_each(|(ready, is_open)| *is_open |= *ready == attempt);
    }

    fn passes_gates(&mut self, around: &mut Surroundings, runner: RunnerId) -> bool {
        let (number, net) = (self.number, &mut *around.net);
        let slot = self.live_slot(runner).expect("the caller has seen it");
        let is_gated = !slot.spec.launch.disk.free_space.is_empty();
        if is_gated && !slot.disk_is_full && net.one_in(6) {
            slot.disk_is_full = true;
            net.within(300 * MILLISECOND, Event::Agent(number, Alarm::GateOpens(runner)));
        }
        let refusal = || FromAgent::Gate(runner, Some(Wait::Check { code: 1, output: String::new() }));
        let Some(closed) = slot.closed_gate().or_else(|| (is_gated && net.one_in(5)).then(refusal)) else {
            return true;
        };
        net.count("a gate on the host closes");
        self.send(net, closed);
        self.give_back(net, runner, |_| true);
        false
    }

    fn start_run(&mut self, around: &mut Surroundings, runner: RunnerId) -> Checked {
        let slot = self.process.slots.get_mut(&runner).expect("the caller has seen it");
        let tasks = slot.waiting.pop_front().expect("the caller has seen it");
        let attempts: Vec<_> = tasks.iter().map(|task| task.attempt).collect();
        if slot.running.is_empty() && around.storm.is_short(around.net) {
            around.net.count("a shortage keeps a script from starting");
            attempts.iter().for_each(|attempt| self.send(around.net, FromAgent::Started(*attempt)));
            let report = Report::new(attempts[0], Outcome::of(Cause::CouldNotStart));
            let report = Report { never_ran: true, batch: attempts[1..].into(), ..report };
            self.send(around.net, FromAgent::Finished(Box::new(report.clone())));
            self.process.results.insert(report.attempt, report);
            self.end_slot(around.net, runner, shortage());
            return Ok(());
        }
        tasks.iter().try_for_each(|task| around.ledger.note_spawn(around.net, around.apps, &slot.spec, task))?;
        let flaw = around.storm.flaw(around.net, self.number, &slot.spec, &tasks[0]);
        let started = around.net.now;
        slot.running.push_back(Running {
            tasks,
            started,
            flaw,
            answers: Vec::new(),
            call: None,
            held_success: None,
            used_vtask_dir: false,
            stopped_for: None,
        });
        if slot.running.len() == 1 {
            begin_work(around, self.number, slot);
        } else {
            around.net.count("a resident script takes a further task");
        }
        self.process.last_worked = started;
        around.net.count("scripts run");
        attempts.into_iter().for_each(|attempt| self.send(around.net, FromAgent::Started(attempt)));
        self.report_usage(around.net);
        if let Some(used) = memory_used(around.net, &self.process.slots[&runner].spec) {
            around.net.count("a task's memory is learned");
            let total = self.introduction.resources[MEMORY];
            let host =
                HostMemory { total, room: Amount(around.net.rng.u64(total.0 / 2..=total.0)), has_other_tasks: false };
            self.send(around.net, FromAgent::Memory { host, tasks: vec![(runner, used)] });
        }
        self.check_claims(around)
    }

    /// Each slot uses some part of its request.
    fn report_usage(&mut self, net: &mut Network) {
        if self.process.reports_usage {
            let mut part =
                |slot: &SlotSpec, name| Amount(net.rng.u64(..=slot.grant.resources.get(name).map_or(0, |all| all.0)));
            let slots = self
                .slots()
                .map(|slot| (slot.runner, Usage { cpu: part(slot, CPU), mem_gb: part(slot, MEMORY) }))
                .collect();
            self.send(net, FromAgent::Usage { host: Usage::default(), slots });
        }
    }

    /// The server does not wait for the end of slots that it has forgotten.
    fn check_claims(&self, around: &Surroundings) -> Checked {
        let is_forgotten =
            |slot: &Slot| slot.is_stopping && (slot.was_cut_off || app_of(around.apps, &slot.spec).is_deleted);
        let claiming = self.process.slots.values().filter(|slot| slot.end.is_none() && !is_forgotten(slot));
        let slots: Vec<_> = claiming.map(|slot| (&*slot.spec, slot.is_at_work())).collect();
        check_host(around.apps, &self.introduction, &slots)
    }

    pub(super) fn take_answer(&mut self, around: &mut Surroundings, id: RequestId, answer: Answer) {
        for (runner, slot) in &mut self.process.slots {
            let Some(run) = slot.running.front_mut() else { continue };
            if run.call.take_if(|call| call.id == id).is_some() {
                around.ledger.note_answer(run.tasks[0].attempt, &answer);
                if let Some(success) = run.held_success.take() {
                    let (runner, failure) = (*runner, Report::new(success.attempt, Outcome::of(Cause::Interrupted)));
                    return self.finish(around, runner, if answer.is_ok() { success } else { failure });
                }
                run.answers.push(answer);
                let next = Event::Agent(self.number, Alarm::ScriptMoves(*runner, run.tasks[0].attempt));
                return around.net.within(app_of(around.apps, &slot.spec).script_time, next);
            }
        }
    }

    pub(super) fn move_script(&mut self, around: &mut Surroundings, runner: RunnerId, attempt: AttemptId) {
        let Some(Slot { spec, running, .. }) = self.process.slots.get_mut(&runner) else { return };
        let has_company = running.len() > 1;
        let Some(running) = running.front_mut().filter(|run| run.tasks[0].attempt == attempt) else { return };
        if spec.parameters.get(NEEDS_GB).is_some_and(|gb| gb.parse().ok() > spec.grant.resources.get(MEMORY).copied()) {
            return self.finish(around, runner, Report::new(attempt, Outcome::of(Cause::OutOfMemory)));
        }
        let used = memory_used(around.net, spec);
        if used.is_some() && spec.grant.learning.is_some_and(|it| it.may_be_stopped) && around.net.one_in(12) {
            return self.finish(around, runner, Report::new(attempt, Outcome::of(Cause::Preempted)));
        }
        let (app, mut report) = (app_of(around.apps, spec), Report::new(attempt, Outcome::SUCCESS));
        report.memory_used = used.unwrap_or_default();
        let (mut no_dir, mut in_vain) = (Files::new(), None);
        let ended = running.tasks.iter().try_for_each(|task| {
            let mut run = Run {
                slot: spec,
                host: &self.name,
                task,
                is_routed: app.plan.spec.router.is_some(),
                answers: &running.answers,
                calls_made: 0,
                flaw: running.flaw,
                vtask_dir: task.vtask_dir.map_or(&mut no_dir, |dir| self.vtask_dirs.entry(dir).or_default()),
                shared_files: around.shared_files,
                report: &mut report,
                in_vain: &mut in_vain,
            };
            if task.gang.as_ref().is_some_and(|member| member.rank > 0) {
                // What a further member emits must count for nothing.
                return run.send(Way::Deferred, &spec.module_name, "of a further member", Headers::new());
            }
            if spec.module_name == ROUTER { run.route(app.plan.router_way) } else { app.workload.script(&mut run) }
        });
        let used_vtask_dir = running.tasks[0].vtask_dir.is_some_and(|dir| !self.vtask_dirs[&dir].is_empty());
        (running.used_vtask_dir, report.used_vtask_dir) = (used_vtask_dir, used_vtask_dir);
        around.ledger.in_vain.extend(in_vain.map(|why| (attempt, why)));
        match ended.and(running.flaw.map_or(Ok(()), |flaw| Err(Halt::Exits(flaw.code)))) {
            Ok(()) if running.tasks[0].gang.as_ref().is_some_and(|member| member.rank == 0) => {
                let call = Call { id: around.net.request_id(), request: Request::Gang(GangCall::AwaitOthers) };
                (running.call, running.held_success) = (Some(call.clone()), Some(report));
                self.send(around.net, FromAgent::Call { runner, attempt: Some(attempt), call, used_vtask_dir });
            }
            Ok(()) => self.finish(around, runner, report),
            // A resident script that dies with several tasks unanswered blames none of them.
            Err(Halt::Exits(_)) if has_company && around.net.one_in(3) => self.end_script(around, runner, attempt),
            Err(Halt::Exits(code)) => self.finish(around, runner, Report::new(attempt, Outcome::exit(code))),
            Err(Halt::Calls(change)) => {
                let id = around.net.request_id();
                let call = running.call.insert(Call { id, request: Request::Change(*change) }).clone();
                self.send(around.net, FromAgent::Call { runner, attempt: Some(attempt), call, used_vtask_dir });
            }
        }
    }

    pub(super) fn finish(&mut self, around: &mut Surroundings, runner: RunnerId, mut report: Report) {
        let number = self.number;
        self.process.last_worked = around.net.now;
        let Some(slot) = self.live_slot(runner) else { return };
        let Some(run) = slot.running.pop_front_if(|run| run.tasks[0].attempt == report.attempt) else { return };
        begin_work(around, number, slot);
        report.batch = run.tasks[1..].iter().map(|task| task.attempt).collect();
        report.measured.duration_us = around.net.now - run.started;
        let stops = slot.brake.stops_after(&report);
        if report.outcome.is_success() && (!slot.syncing.is_empty() || around.net.one_in(3)) {
            let news = syncing(&report);
            slot.syncing.push_back(report);
            around.net.count("a success waits for the disk");
            around.net.within(SYNC_TIME, Event::Agent(self.number, Alarm::SyncEnds(runner)));
            return self.send(around.net, news);
        }
        self.deliver(around, report);
        self.give_back(around.net, runner, |_| stops);
    }

    pub(super) fn end_sync(&mut self, around: &mut Surroundings, runner: RunnerId) {
        if let Some(report) = self.process.slots.get_mut(&runner).and_then(|slot| slot.syncing.pop_front()) {
            self.deliver(around, report);
        }
    }

    fn deliver(&mut self, around: &mut Surroundings, report: Report) {
        around.ledger.note_report(&report);
        self.send(around.net, FromAgent::Finished(Box::new(report.clone())));
        self.process.results.insert(report.attempt, report);
    }
}
