//! What a slot does next: its hooks and tasks, one at a time.

mod calls;
mod declared;
mod gang;
mod hooks;
mod service;
mod serving;
mod shortage;
mod task;

pub use declared::Prepared;

use super::AgentLink;
use super::background::Background;
use super::gang::Barrier;
use super::output::Capped;
use super::pipes::{Pipes, READ_BYTES};
use super::process::{Daemons, Process, reap};
use super::programs::{Hook, Programs};
use super::readiness::Readiness;
use super::signals::Signals;
use super::start_dir::StartDir;
use super::task_log::TaskLog;
use super::work_dir::WorkDir;
use crate::cgroups::OomKills;
use crate::wire::{FromRunner, Isolation, RunnerConfig, Writes};
use scalebox_model::{AttemptId, Cause, Outcome, limits};
use scalebox_protocol::{Assignment, FailureBrake, LiveOutput, OutputCursor, Report, WireError};
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use task::TaskRun;

/// How much of a hook's output goes into a one-line reason.
const REASON_CHARS: usize = 500;
const OOM_CHECK_PAUSE: Duration = Duration::from_secs(1);
/// How long a batch system may take to signal all of a job's processes.
const JOB_END_SPREAD: Duration = Duration::from_secs(1);

enum Program {
    Hook(Hook, Capped),
    Task(Box<TaskRun>),
    /// A service's output, and its readiness probe until that has passed.
    Service(Capped, Option<Readiness>),
}

#[derive(PartialEq)]
enum Stage {
    New,
    Activating,
    Open,
    Ending,
    /// Holds the reason if the slot has failed.
    Ended(Option<String>),
}

pub struct Slot {
    config: RunnerConfig,
    pub programs: Programs,
    start_dir: StartDir,
    work_dir: WorkDir,
    pub pipes: Pipes,
    buffer: Vec<u8>,
    stage: Stage,
    /// The tasks that have not started. Each entry is one run: a task, or an atomic batch.
    waiting: VecDeque<Vec<Assignment>>,
    brake: FailureBrake,
    /// The waiting attempt for which `check.sh` runs or has passed.
    checked: Option<AttemptId>,
    last_check_output: String,
    barrier: Barrier,
    exited_leader: Option<gang::ExitedLeader>,
    running: Option<(Program, Process)>,
    serving: serving::Serving,
    pub declared: declared::Declared,
    oom_kills: Option<OomKills>,
    /// The last task's report has taken much memory.
    has_grown: bool,
    next_oom_check: Option<Instant>,
    /// Whether any program has started, so that there may be something to tear down.
    has_run_anything: bool,
    late_teardown: Option<shortage::LateTeardown>,
}

impl Slot {
    pub fn new(config: RunnerConfig) -> std::io::Result<Self> {
        let pipes = Pipes::new()?;
        let mut start_dir = StartDir::new(&config.paths);
        start_dir.enter().map_err(std::io::Error::other)?;
        Ok(Self {
            start_dir,
            programs: Programs::find(&config, &pipes)?,
            work_dir: WorkDir::open(&config.paths.work_dir)?,
            oom_kills: config
                .resource_limits
                .has_memory_cgroup
                .then(|| OomKills::watch(config.resource_limits.best_effort))
                .flatten(),
            next_oom_check: None,
            declared: declared::Declared::new(&config),
            config,
            pipes,
            buffer: vec![0; READ_BYTES],
            stage: Stage::New,
            waiting: VecDeque::new(),
            brake: FailureBrake::default(),
            checked: None,
            last_check_output: String::new(),
            barrier: Barrier::None,
            exited_leader: None,
            running: None,
            serving: Default::default(),
            has_grown: false,
            has_run_anything: false,
            late_teardown: None,
        })
    }

    pub fn deadline(&self) -> Option<Instant> {
        let resident = self.serving.script.as_ref().and_then(|script| script.deadline());
        let process = self.running.as_ref().and_then(|(program, process)| match program {
            Program::Service(_, Some(readiness)) => process.deadline().or(Some(readiness.deadline)),
            _ => process.deadline(),
        });
        let oom_check = self.next_oom_check.filter(|_| self.running.is_some());
        [process, oom_check, resident, self.teardown_due(), self.serving.updates_due].into_iter().flatten().min()
    }

    /// None until the slot has ended. Then it holds the reason if the slot has failed.
    pub fn end(&self) -> Option<Option<String>> {
        if let Stage::Ended(failure) = &self.stage { Some(failure.clone()) } else { None }
    }

    /// Whether the runner is still a small process that sees the host as it is.
    pub fn leaves_runner_as_new(&self) -> bool {
        matches!(self.config.isolation, Isolation::None)
            && self.config.environment.inherited.is_some()
            && !self.has_grown
    }

    pub fn enqueue(&mut self, agent: &mut AgentLink, tasks: Vec<Assignment>) {
        let stops = self.brake.stops_on_receiving(&tasks);
        self.declared.look_afresh();
        if self.config.batch_atomic {
            self.waiting.push_back(tasks);
        } else {
            self.waiting.extend(tasks.into_iter().map(|task| vec![task]));
        }
        if stops {
            self.give_back(agent, |_| true);
        }
    }

    pub fn give_back(&mut self, agent: &mut AgentLink, wanted: impl Fn(AttemptId) -> bool) {
        let taken = self.waiting.iter_mut().flat_map(|batch| batch.extract_if(.., |task| wanted(task.attempt)));
        let attempts: Vec<_> = taken.map(|task| task.attempt).collect();
        self.waiting.retain(|batch| !batch.is_empty());
        if !attempts.is_empty() {
            agent.send(&FromRunner::Returned(attempts));
        }
        if let Some((Program::Hook(Hook::Check, _), process)) = &mut self.running
            && self.waiting.is_empty()
        {
            // A check that hangs must not hold the slot once nothing waits for it.
            process.stop_at(Instant::now() + self.config.grace, Cause::Interrupted);
        }
    }

    pub fn stop(&mut self, agent: &mut AgentLink, attempt: AttemptId, cause: Cause) {
        self.stop_exited_leader(agent, attempt, cause);
        if self.stop_resident(attempt, cause) {
            return;
        }
        match &mut self.running {
            Some((Program::Task(task), process)) if task.attempts.contains(&attempt) => {
                process.stop_at(Instant::now(), cause);
            }
            _ => self.give_back(agent, |waiting| waiting == attempt),
        }
    }

    pub fn stop_running(&mut self, cause: Cause) {
        if let Some(script) = self.serving.script.as_mut().filter(|script| !script.asked.is_empty()) {
            script.stop(0, cause, None);
        }
        if let Some((Program::Task(_) | Program::Service(..), process)) = &mut self.running {
            process.stop_at(Instant::now(), cause);
        }
    }

    pub fn wind_down(&mut self, agent: &mut AgentLink) {
        self.give_back(agent, |_| true);
        if self.config.service.is_some() {
            self.stop_running(Cause::Interrupted);
        }
        if let Some((Program::Hook(Hook::Setup, _), process)) = &mut self.running {
            process.stop_at(Instant::now() + self.config.grace, Cause::Interrupted);
        }
        self.stage = match std::mem::replace(&mut self.stage, Stage::Ending) {
            Stage::New | Stage::Activating => Stage::Ended(None),
            Stage::Open => Stage::Ending,
            later => later,
        };
    }

    /// Says whether the pipe may hold more.
    pub fn read_output(&mut self) -> bool {
        if let Some(script) = &mut self.serving.script {
            let more_stdout = self.pipes.stdout.drain(&mut self.buffer, |bytes| script.push_stdout(bytes));
            if script.stdout.fails_task(&self.config) {
                script.stop(0, Cause::OutputLimit, None);
            }
            return self.pipes.stderr.drain(&mut self.buffer, |bytes| script.push_stderr(bytes)) || more_stdout;
        }
        let Some((Program::Task(task), process)) = &mut self.running else { return false };
        let more_stdout = self.pipes.stdout.drain(&mut self.buffer, |bytes| {
            task.log.iter_mut().for_each(|log| log.push(bytes));
            task.stdout.push(bytes);
        });
        let more_stderr = self.pipes.stderr.drain(&mut self.buffer, |bytes| {
            task.log.iter_mut().for_each(|log| log.push(bytes));
            task.stderr.push(bytes);
        });
        if task.stdout.fails_task(&self.config) || task.log.as_ref().is_some_and(TaskLog::has_failed) {
            process.stop_at(Instant::now(), Cause::OutputLimit);
        }
        more_stdout || more_stderr
    }

    /// None unless the cursor's attempt runs.
    pub fn output_since(&mut self, cursor: OutputCursor) -> Option<LiveOutput> {
        let OutputCursor { attempt, stdout, stderr } = cursor;
        let (stdout, stderr) = match (&mut self.running, &mut self.serving.script) {
            (Some((Program::Task(task), _)), _) if task.attempts.contains(&attempt) => {
                (task.stdout.since(stdout), task.stderr.since(stderr))
            }
            (_, Some(script)) if script.asked.front()?.attempt == attempt => {
                (script.stdout.since(stdout), script.stderr.since(stderr))
            }
            _ => return None,
        };
        Some(LiveOutput { attempt_id: attempt, stdout, stderr })
    }

    /// Says whether the pipe may hold more.
    pub fn read_hook_output(&mut self) -> bool {
        self.pipes.hooks.drain(&mut self.buffer, |bytes| {
            if let Some((Program::Hook(_, output) | Program::Service(output, _), _)) = &mut self.running {
                output.push(bytes);
            }
        })
    }

    /// Call it when a child has ended or the deadline has come.
    pub fn watch_processes(&mut self, agent: &mut AgentLink) {
        let now = Instant::now();
        let mut seems_terminated = false;
        let has_children = reap(|child| {
            let is_hook = self.running.as_ref().is_some_and(|(_, process)| process.is_script(child));
            let resident = self.serving.script.iter_mut().filter(|_| !is_hook).map(|script| &mut script.process);
            let processes = self.running.iter_mut().map(|(_, process)| process).chain(resident);
            for process in processes {
                seems_terminated |= process.seems_terminated(child);
                process.count(child, now);
            }
        });
        // A batch system ends a job with TERM to each of its processes, and a script may get it before the runner does.
        // The runner then ends too, so the attempt counts as lost and not as failed.
        if seems_terminated && self.config.is_in_job && Signals::awaits_term(JOB_END_SPREAD) {
            return;
        }
        self.watch_resident(agent, has_children, now);
        self.stop_if_out_of_memory(now);
        let Some((program, process)) = &mut self.running else { return };
        let Some(outcome) = process.conclude(has_children, now) else { return self.probe_service(agent) };
        if matches!(program, Program::Task(_)) {
            self.read_output()
        } else {
            self.read_hook_output()
        };
        let outcome = self.with_oom_kill(outcome);
        match self.running.take().expect("it was just seen") {
            (Program::Task(task), process) if task.leads_gang && outcome.is_success() => {
                self.await_others(agent, *task, process)
            }
            (Program::Task(task), process) => self.task_ended(agent, *task, &process, outcome),
            (Program::Service(output, _), _) => {
                self.service_ended(agent, outcome, String::from_utf8_lossy(&output.finish()).into());
            }
            (Program::Hook(hook, mut output), process) => {
                let lost = (outcome.is_success() && hook != Hook::Check).then(|| self.start_dir.clear()).flatten();
                let failure = lost.map(|message| (Outcome::of(Cause::MissingDirectory), message));
                let failure = failure.or(process.background_failure(outcome));
                failure.iter().for_each(|(_, message)| output.push(format!("scalebox: {message}\n").as_bytes()));
                let outcome = failure.map_or(outcome, |(outcome, _)| outcome);
                self.hook_ended(agent, hook, outcome, String::from_utf8_lossy(&output.finish()).into());
            }
        }
    }

    /// Starts whatever comes next, until something runs or nothing is left to do.
    pub fn proceed(&mut self, agent: &mut AgentLink) -> Result<(), WireError> {
        while self.running.is_none() && self.exited_leader.is_none() {
            self.follow_start_dir();
            match (&self.stage, self.waiting.front().map(|batch| batch[0].attempt)) {
                (Stage::Open, _) if self.config.service.is_some() => self.start_service(agent),
                // If the resident script cannot start, its first task reports why.
                (Stage::Open, None) if self.is_resident() && !self.serving.is_warmed => {
                    drop(self.start_resident(agent))
                }
                (Stage::Ended(_) | Stage::Activating, _) | (Stage::Open, None) => break,
                (Stage::Open, _) if !self.resident_has_room() => break,
                (Stage::Ending, _) if let Some(script) = &mut self.serving.script => {
                    if script.asked.is_empty() {
                        script.close_input(&self.config);
                    }
                    break;
                }
                (Stage::New, _) => {
                    if self.programs.has(Hook::Activate) || self.programs.has(Hook::Setup) || self.is_resident() {
                        self.declared.note_loading();
                    }
                    let hook = if self.programs.has(Hook::Activate) { Hook::Activate } else { Hook::Setup };
                    self.stage = if hook == Hook::Activate { Stage::Activating } else { Stage::Open };
                    self.config.mark.for_daemons().apply();
                    self.start_hook(agent, hook);
                    self.config.mark.apply();
                }
                (Stage::Ending, _) if self.teardown_due().is_some_and(|due| due > Instant::now()) => break,
                (Stage::Ending, _) => self.start_hook(agent, Hook::Teardown),
                (Stage::Open, Some(next)) if !self.declared.is_prepared(next) => {
                    if !self.prepare_next(agent) {
                        break;
                    }
                }
                (Stage::Open, next) if self.programs.has(Hook::Check) && self.checked != next => {
                    self.checked = next;
                    self.start_hook(agent, Hook::Check);
                }
                (Stage::Open, _) if self.is_resident() => self.ask_resident(agent),
                (Stage::Open, _) if self.awaits_gang() => {
                    self.announce_member(agent);
                    break;
                }
                (Stage::Open, _) => self.start_task(agent)?,
            }
        }
        self.feed_resident(agent)
    }

    fn supervise(&mut self, program: Program, pid: libc::pid_t, started: Instant) {
        let (daemons, timeout) = match program {
            Program::Hook(Hook::Activate | Hook::Setup, _) => (Daemons::Leave, None),
            Program::Hook(Hook::Check, _) if self.is_resident() => (Daemons::Leave, self.config.task_timeout),
            // `teardown.sh` always has a time limit: nothing else would end it, and its slot keeps its resources
            // meanwhile.
            Program::Hook(Hook::Teardown, _) => {
                let least = Duration::from_secs(limits::TEARDOWN_SECONDS);
                (Daemons::Spare(self.config.mark.for_daemons()), self.config.task_timeout.max(Some(least)))
            }
            Program::Task(ref task) => (Daemons::Spare(self.config.mark.for_daemons()), task.timeout),
            Program::Service(..) => (Daemons::Spare(self.config.mark.for_daemons()), None),
            _ => (Daemons::Spare(self.config.mark.for_daemons()), self.config.task_timeout),
        };
        let mut process = Process::new(pid, started, self.config.grace, daemons);
        if matches!(program, Program::Task(_) | Program::Hook(Hook::Teardown, _)) {
            process.background = Background::of(&self.config);
        }
        if let Some(timeout) = timeout {
            process.stop_at(started + timeout, Cause::Timeout);
        }
        self.next_oom_check = self.oom_kills.as_ref().map(|_| started + OOM_CHECK_PAUSE);
        (self.running, self.has_run_anything) = (Some((program, process)), true);
    }

    /// The kernel kills only one process, and the rest of the run might wait for that one for ever.
    fn stop_if_out_of_memory(&mut self, now: Instant) {
        let Some((_, process)) = &mut self.running else { return };
        let Some(due) = self.next_oom_check.as_mut().filter(|due| **due <= now) else { return };
        *due = now + OOM_CHECK_PAUSE;
        if let Some(cause) = self.oom_kills.as_ref().and_then(OomKills::peek) {
            process.stop_at(now, cause);
        }
    }

    /// The kernel may have killed any of the run's processes, and a script may exit 0 even so.
    fn with_oom_kill(&mut self, outcome: Outcome) -> Outcome {
        let cause = self.oom_kills.as_mut().and_then(OomKills::take);
        cause.filter(|_| matches!(outcome.cause, Cause::Exit | Cause::Signal)).map_or(outcome, Outcome::of)
    }

    fn report(&mut self, agent: &mut AgentLink, mut report: Report, mut writes: Option<Writes>) {
        self.complete(&mut report, &mut writes);
        let (has_failed, stops) = (!report.outcome.is_success(), self.brake.stops_after(&report));
        agent.send(&FromRunner::Finished(Box::new(report), writes.filter(|_| !has_failed)));
        if stops {
            self.give_back(agent, |_| true);
        }
    }
}

fn tail_of(output: &str) -> String {
    let skipped = output.trim().chars().count().saturating_sub(REASON_CHARS);
    output.trim().chars().skip(skipped).collect()
}
