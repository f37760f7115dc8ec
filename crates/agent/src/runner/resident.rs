//! `resident: yes`: one script serves all of a slot's tasks, a JSON line each way.

use super::answer::{ResidentAnswer, read_loading, write_question};
use super::background::Background;
use super::checkpoints::checkpoint_path;
use super::emits::Emits;
use super::output::{Capped, Stdout};
use super::pipes::{Pipes, READ_BYTES};
use super::process::{Daemons, Process};
use super::programs::Programs;
use super::record;
use super::slot::Prepared;
use super::start_dir::StartDir;
use super::task_log::TaskLog;
use super::work_dir::{WorkDir, WorkFile};
use super::writes::ResidentMeter;
use crate::files::remove_all;
use crate::wire::{RunnerConfig, Writes};
use mio::unix::pipe::{Receiver, Sender};
use mio::{Interest, Registry, Token};
use scalebox_model::{AttemptId, Cause, Outcome, TaskId, Text, WallTime, limits};
use scalebox_protocol::{Assignment, Report, VtaskDir};
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

/// Checking for a checkpoint or a moved directory would slow down tasks quicker than this. What such a task leaves is
/// removed with its app.
const SHORTEST_CHECKPOINTED: Duration = Duration::from_millis(1);
const BATCHED_FILES: &str = "with task_batch_size, sink-tasks.txt and removed-files.txt belong to no one task: give \
    follow-on tasks in the answer";

/// A task that the script has been given and has not answered.
pub struct PendingTask {
    pub attempt: AttemptId,
    pub task: TaskId,
    vtask_dir: Option<VtaskDir>,
    /// A task that has been tried before is the script's only open task, so that a crash is blamed on the right one.
    is_alone: bool,
    timeout: Option<Duration>,
    pub emits: Emits,
    log: Option<TaskLog>,
    /// The cause and the message that the end of the script will give this task.
    blame: Option<(Cause, Option<String>)>,
}

pub struct Resident {
    pub process: Process,
    /// The script's input. None once it is closed, which tells the script that no more tasks will come.
    questions: Option<Sender>,
    answers: Receiver,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    pub asked: VecDeque<PendingTask>,
    /// Since when the oldest task has been the oldest.
    since: Instant,
    /// What the script has printed since its last answer.
    pub stdout: Stdout,
    pub stderr: Capped,
    /// With a `log`: what it has printed while it had no task, for the log of the next.
    unlogged: Option<Capped>,
    pub meter: ResidentMeter,
    has_answered: bool,
    is_stopped: bool,
    /// The script loads, which does not count towards a task's time.
    is_loading: bool,
}

impl Resident {
    pub fn start(
        config: &RunnerConfig,
        programs: &mut Programs,
        pipes: &Pipes,
        registry: &Registry,
        token: Token,
    ) -> Result<Self, String> {
        let open = || {
            let ((input, questions), (answers, output)) = (io::pipe()?, io::pipe()?);
            let mut questions = Sender::from(std::os::fd::OwnedFd::from(questions));
            let mut answers = Receiver::from(std::os::fd::OwnedFd::from(answers));
            questions.set_nonblocking(true)?;
            answers.set_nonblocking(true)?;
            registry.register(&mut questions, token, Interest::WRITABLE)?;
            registry.register(&mut answers, token, Interest::READABLE)?;
            io::Result::Ok((input, questions, answers, output))
        };
        let (input, questions, answers, output) =
            open().map_err(|error| format!("cannot make the script's pipes: {error}"))?;
        let pid = programs
            .start_resident(config, [input.as_fd(), pipes.stdout.writer(), pipes.stderr.writer(), output.as_fd()])?;
        let since = Instant::now();
        let mut process = Process::new(pid, since, config.grace, Daemons::Spare(config.mark.for_daemons()));
        process.background = Background::of(config);
        Ok(Self {
            process,
            questions: Some(questions),
            answers,
            unsent: Vec::new(),
            unread: Vec::new(),
            asked: VecDeque::new(),
            since,
            stdout: Stdout::new(config),
            stderr: Capped::new(&config.output),
            unlogged: config.log.as_ref().map(|_| Capped::new(&config.output)),
            meter: ResidentMeter::new(pid),
            has_answered: false,
            is_stopped: false,
            is_loading: false,
        })
    }

    pub fn takes(&self, task: &Assignment, most: usize) -> bool {
        let has_room =
            self.asked.front().is_none_or(|oldest| !oldest.is_alone && task.number == 1 && self.asked.len() < most);
        has_room && !self.is_stopped && !self.process.has_exited()
    }

    /// Queues a task's line, which the next [`Self::send`] writes.
    pub fn ask(&mut self, task: &Assignment, prepared: &Prepared, config: &RunnerConfig) -> Result<(), String> {
        let mut log = TaskLog::of(config, task, prepared)?;
        if let Some((log, unlogged)) = log.as_mut().zip(self.unlogged.as_mut()).filter(|_| self.asked.is_empty()) {
            log.push(&std::mem::replace(unlogged, Capped::new(&config.output)).finish());
        }
        write_question(task, prepared, config, &mut self.unsent)?;
        self.meter.task_asked();
        if self.asked.is_empty() {
            self.since = Instant::now();
        }
        let timeout = config.timeout_of(task);
        let Assignment { attempt, task, number, vtask_dir, .. } = *task;
        self.asked.push_back(PendingTask {
            attempt,
            task,
            vtask_dir,
            is_alone: number > 1,
            timeout,
            emits: Emits::default(),
            log,
            blame: None,
        });
        Ok(())
    }

    pub fn push_stdout(&mut self, bytes: &[u8]) {
        self.log(bytes);
        self.stdout.push(bytes);
    }

    pub fn push_stderr(&mut self, bytes: &[u8]) {
        self.log(bytes);
        self.stderr.push(bytes);
    }

    fn log(&mut self, bytes: &[u8]) {
        match self.asked.front_mut() {
            Some(oldest) => oldest.log.iter_mut().for_each(|log| log.push(bytes)),
            None => self.unlogged.iter_mut().for_each(|unlogged| unlogged.push(bytes)),
        }
    }

    /// A script that has closed its input or ended is noticed by its exit or its silence.
    pub fn send(&mut self) {
        while let Some(questions) = self.questions.as_mut().filter(|_| !self.unsent.is_empty())
            && let Ok(written) = questions.write(&self.unsent)
        {
            self.unsent.drain(..written);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timeout().into_iter().chain(self.process.deadline()).min()
    }

    fn timeout(&self) -> Option<Instant> {
        let is_timed = !self.is_stopped && !self.is_loading && !self.process.has_exited();
        self.asked.front()?.timeout.filter(|_| is_timed).map(|timeout| self.since + timeout)
    }

    pub fn check_timeout(&mut self, now: Instant) {
        if self.timeout().is_some_and(|deadline| deadline <= now) {
            let hint = if self.unread.is_empty() { "" } else { "; what it wrote last lacks its newline" };
            let message = format!("the resident script gave no answer within task_max_seconds{hint}");
            self.stop(0, Cause::Timeout, Some(message));
        }
    }

    /// Ends the script on account of the task at `index`. Nothing that it answers from now on counts.
    pub fn stop(&mut self, index: usize, cause: Cause, message: Option<String>) {
        if let Some(asked) = self.asked.get_mut(index) {
            asked.blame.get_or_insert((cause, message));
        }
        self.is_stopped = true;
        self.process.stop_at(Instant::now(), cause);
    }

    /// Closes the script's input, and gives the script its grace to exit by itself.
    pub fn close_input(&mut self, config: &RunnerConfig) {
        if self.questions.take().is_some() {
            self.is_stopped = true;
            self.process.stop_at(Instant::now() + config.grace, Cause::Interrupted);
        }
    }

    /// Reads once. Gives the lines that are whole, and whether more may wait.
    pub fn read(&mut self, buffer: &mut [u8]) -> (Vec<u8>, bool) {
        let length = self.answers.read(buffer).unwrap_or(0);
        let Some(end) = buffer[..length].iter().rposition(|byte| *byte == b'\n').filter(|_| !self.is_stopped) else {
            self.unread.extend(buffer[..length].iter().filter(|_| !self.is_stopped));
            if self.unread.len() > limits::EMIT_BYTES_PER_ATTEMPT {
                self.unread = Vec::new();
                self.refuse(format!(
                    "the resident script's answer is past the limit of {} bytes",
                    limits::EMIT_BYTES_PER_ATTEMPT
                ));
            }
            return (Vec::new(), length == READ_BYTES);
        };
        let mut lines = std::mem::replace(&mut self.unread, buffer[end + 1..length].into());
        lines.extend(&buffer[..end]);
        (lines, length == READ_BYTES)
    }

    /// Call it once the script has ended. A last line with no newline counts only if it is a whole answer.
    pub fn read_last_line(
        &mut self,
        config: &RunnerConfig,
        work_dir: &mut WorkDir,
        start_dir: &StartDir,
        reports: &mut Vec<Report>,
    ) {
        let line = std::mem::take(&mut self.unread);
        if self.asked.front().is_some_and(|due| ResidentAnswer::read(&line, due.task).is_ok()) {
            self.take_answers(&line, config, work_dir, start_dir, reports);
        }
    }

    pub fn take_answers(
        &mut self,
        lines: &[u8],
        config: &RunnerConfig,
        work_dir: &mut WorkDir,
        start_dir: &StartDir,
        reports: &mut Vec<Report>,
    ) {
        let is_worth_checking =
            self.since.elapsed() >= SHORTEST_CHECKPOINTED || self.asked.front().is_some_and(|due| due.is_alone);
        if is_worth_checking {
            work_dir.replace_if_moved();
        }
        let is_batched = config.resident.is_some_and(|most| most > 1);
        let uses_files = is_batched
            && work_dir.present().iter().any(|file| matches!(file, WorkFile::SinkTasks | WorkFile::RemovedFiles));
        let checkpoints = config.checkpoints.as_ref().filter(|parent| is_worth_checking && parent.exists());
        let lost = start_dir.lost_files();
        for line in lines.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
            if let Some(is_loading) = read_loading(line) {
                if std::mem::replace(&mut self.is_loading, is_loading) && !is_loading {
                    self.since = Instant::now();
                }
                continue;
            }
            match self.asked.front().filter(|_| !self.is_stopped).map(|due| ResidentAnswer::read(line, due.task)) {
                Some(Ok(_)) if uses_files => self.refuse(BATCHED_FILES.into()),
                Some(Ok(answer)) => {
                    let task = answer.id;
                    let report = self.answered(answer, config, (!is_batched).then_some(work_dir), lost.as_deref());
                    if let Some(parent) = checkpoints.filter(|_| report.outcome.is_success()) {
                        let _ = remove_all(&checkpoint_path(parent, task));
                    }
                    reports.push(report);
                }
                Some(Err(message)) => self.refuse(message),
                // Nothing was due, so no task is at fault, but the script has lost its place.
                None => self.stop(usize::MAX, Cause::Interrupted, None),
            }
        }
        // The stand-in directory is cleared only once the script has ended, since the script may still write to those
        // files.
        if lost.is_some() {
            self.close_input(config);
        }
    }

    fn refuse(&mut self, message: String) {
        self.stop(0, Cause::BadAnswer, Some(message));
    }

    /// `lost` is the message for files in the stand-in directory.
    fn answered(
        &mut self,
        mut answer: ResidentAnswer,
        config: &RunnerConfig,
        work_dir: Option<&mut WorkDir>,
        lost: Option<&str>,
    ) -> Report {
        let is_first = !std::mem::replace(&mut self.has_answered, true);
        self.is_loading = false;
        let started = SystemTime::now() - self.since.elapsed();
        self.push_stdout(answer.stdout.take().unwrap_or_default().as_bytes());
        self.push_stdout(&answer.stdout_bytes);
        self.push_stderr(answer.stderr.take().unwrap_or_default().as_bytes());
        let PendingTask { attempt, mut emits, vtask_dir, log, .. } = self.asked.pop_front().expect("an answer was due");
        let mut report = self.report(attempt, Outcome::exit(answer.code.into()), config);
        log.into_iter().for_each(|log| log.finish(&mut report));
        if let Some(result) = answer.result {
            keep_result(result.get(), &mut report);
        }
        if answer.code == 0
            && let Err(message) = answer.add_tasks(config, &mut emits)
        {
            report.outcome = Outcome::of(Cause::BadFollowOn);
            report.measured.details_mut().message = Some(format!("the answer's tasks: {message}"));
        }
        if let Some(message) = lost {
            record::fail(&mut report, Outcome::of(Cause::MissingDirectory), message.into());
        }
        report.used_vtask_dir = record::has_files(config, vtask_dir);
        let mut writes = Writes::default();
        match work_dir {
            Some(work_dir) => {
                record::collect(config, work_dir, emits, &mut report, &mut writes);
                if report.outcome.is_success() {
                    work_dir.keep();
                } else if work_dir.roll_back(config, started) && is_first {
                    // What the script made as it started cannot be told from its first task's files.
                    self.close_input(config);
                }
            }
            None if report.outcome.is_success() => report.emits = emits.tasks,
            None => {}
        }
        self.meter.answered.push(writes);
        report
    }

    /// The report of the oldest task, which gets what was printed while it was the oldest.
    fn report(&mut self, attempt: AttemptId, outcome: Outcome, config: &RunnerConfig) -> Report {
        let now = Instant::now();
        let duration = now - std::mem::replace(&mut self.since, now);
        let mut report = Report::new(attempt, outcome);
        let measured = &mut report.measured;
        (measured.started, measured.duration_us) =
            (Some(WallTime::from(SystemTime::now() - duration)), duration.as_micros() as u64);
        measured.stderr = Text(std::mem::replace(&mut self.stderr, Capped::new(&config.output)).finish());
        std::mem::replace(&mut self.stdout, Stdout::new(config)).finish(config, &mut report);
        report
    }

    /// The reports of the tasks that the script left unanswered. At most one of them is blamed for the script's end.
    pub fn ended(
        mut self,
        exit: Outcome,
        programs: &mut Programs,
        config: &RunnerConfig,
        work_dir: &mut WorkDir,
    ) -> Vec<Report> {
        let stderr = std::mem::replace(&mut self.stderr, Capped::new(&config.output)).finish();
        let failure = programs.shell_failure(exit, &stderr).map(|(_, message)| message);
        self.stderr.push(&stderr);
        work_dir.clear();
        // With batches, the files may be those of tasks that have succeeded.
        if self.asked.is_empty() || config.resident.is_some_and(|most| most > 1) {
            work_dir.keep();
        } else {
            work_dir.roll_back(config, SystemTime::now() - self.since.elapsed());
        }
        // A script may exit on purpose after some tasks. If this task is what makes it exit, that happens again when it
        // is the next script's first.
        let has_retired = exit.is_success() && self.has_answered;
        let is_at_fault = self.asked.len() == 1 && !self.is_stopped && !has_retired;
        let mut reports = Vec::new();
        for PendingTask { attempt, blame, vtask_dir, log, .. } in std::mem::take(&mut self.asked) {
            let (outcome, message) = match blame {
                Some((cause, message)) => (Outcome::of(cause), message),
                None if is_at_fault => {
                    let outcome = if exit.is_success() { Outcome::of(Cause::BadAnswer) } else { exit };
                    let mut message = format!("the resident script ended with code {} and never answered", exit.code);
                    message.extend(failure.iter().map(|failure| format!(": {failure}")));
                    (outcome, Some(message))
                }
                None => (
                    Outcome::of(Cause::Interrupted),
                    Some("the resident script ended, perhaps for another task".into()),
                ),
            };
            let mut report = self.report(attempt, outcome, config);
            log.into_iter().for_each(|log| log.finish(&mut report));
            let details = report.measured.details_mut();
            details.message = details.message.take().or(message);
            report.used_vtask_dir = record::has_files(config, vtask_dir);
            reports.push(report);
        }
        reports
    }
}

fn keep_result(json: &str, report: &mut Report) {
    if json.len() > limits::RESULT_BYTES {
        let message = format!("a result of {} bytes is past the limit of {}", json.len(), limits::RESULT_BYTES);
        record::fail(report, Outcome::of(Cause::OutputLimit), message);
    } else if json != "null" || !report.measured.stdout.0.is_empty() || report.stdout_chunks > 0 {
        // A null is worth its room in the store only where output could be taken for the result.
        report.measured.details_mut().result = Some(json.into());
    }
}
