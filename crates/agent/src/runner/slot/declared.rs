//! A task of a declared pipeline on its way through a slot: its members, the choice to skip it, and its files.

use super::Slot;
use super::task::new_report;
use crate::reuse::{Keys, Made, Start, Success, TaskFacts, Verdict};
use crate::runner::emits::Emits;
use crate::runner::members::{Download, Members};
use crate::runner::{AgentLink, outputs, record};
use crate::wire::{FromRunner, RunnerConfig, Writes, spool_file};
use scalebox_model::*;
use scalebox_protocol::{Answer, Assignment, Call, OutputFate, Report, RequestId};
use std::collections::BTreeMap;
use std::time::SystemTime;
use xxhash_rust::xxh3::xxh3_128;

/// The server can record so many skipped tasks while the runner looks at the next ones.
const SKIPS_PER_FLUSH: usize = 128;

pub struct Declared {
    templates: PathTemplates,
    /// Whether the module has anything to prepare.
    is_used: bool,
    keys: Option<Keys>,
    download: Option<(AttemptId, RequestId, Download)>,
    /// The first waiting task, once it is known that it must run.
    next: Option<(AttemptId, Prepared)>,
    running: BTreeMap<AttemptId, Running>,
    /// Until then, the server cannot have taken this host for lost and given its outputs to another.
    pub in_contact_until: SystemTime,
    skips: usize,
}

/// What a task's script is given beyond its body, headers and fields.
#[derive(Default)]
pub struct Prepared {
    pub paths: TaskPaths,
    pub lists: Lists,
    /// None unless its module follows or gathers another.
    pub members: Option<Members>,
    upstream: [ResultHash; 2],
    start: Option<Start>,
}

struct Running {
    task: Assignment,
    paths: TaskPaths,
    upstream: [ResultHash; 2],
    start: Option<Start>,
    members: Vec<Product>,
    may_be_reused: bool,
}

fn facts<'a>(task: &'a Assignment, paths: &'a TaskPaths, upstream: [ResultHash; 2]) -> TaskFacts<'a> {
    TaskFacts { body: &task.body.0, fields: &task.fields, headers: &task.headers, paths, upstream }
}

/// In a gang, only member 0 does.
fn owns_outputs(task: &Assignment) -> bool {
    task.gang.as_ref().is_none_or(|member| member.rank == 0)
}

impl Declared {
    pub fn new(config: &RunnerConfig) -> Self {
        let files = &config.files;
        let keys = config.key.clone().filter(|_| !config.batch_atomic).map(Keys::new);
        Self {
            templates: PathTemplates::of(files),
            is_used: keys.is_some() || !files.inputs.is_empty() || !files.followed.is_empty(),
            keys,
            download: None,
            next: None,
            running: BTreeMap::new(),
            in_contact_until: SystemTime::UNIX_EPOCH,
            skips: 0,
        }
    }

    pub fn is_prepared(&self, attempt: AttemptId) -> bool {
        !self.is_used || self.next.as_ref().is_some_and(|(prepared, _)| *prepared == attempt)
    }

    pub fn look_afresh(&mut self) {
        self.keys.iter_mut().for_each(Keys::look_afresh);
    }

    pub fn note_loading(&mut self) {
        self.keys.iter_mut().for_each(Keys::note_loading);
    }

    /// What an immediate call does or reads is no part of any key. A resident script's call may serve any of its tasks.
    pub fn note_call(&mut self) {
        self.running.values_mut().for_each(|running| running.may_be_reused = false);
    }
}

impl Slot {
    /// Skips the first waiting task, fails it or readies it. Says false while its members are on their way.
    pub(super) fn prepare_next(&mut self, agent: &mut AgentLink) -> bool {
        let task = &self.waiting[0][0];
        if self.declared.download.as_ref().is_some_and(|(attempt, ..)| *attempt == task.attempt) {
            return false;
        }
        let sent = task.upstream.as_ref().map_or(Some(&[][..]), |upstream| upstream.members.as_deref());
        let lacks_output = sent.is_none_or(|members| members.iter().any(|member| member.has_stdout));
        // Most keys do without the members' standard output, so a skip need not wait for it.
        let has_key = self.config.files.key.as_ref().is_some_and(|key| !key.reads_members) && task.claim.is_some();
        if let Some(sent) = sent.filter(|_| has_key || !lacks_output) {
            let mut members = Members::default();
            let added = sent.iter().try_for_each(|member| members.add(&self.config, member, &Text::default()));
            if !self.prepare(agent, added.map(|()| members).map_err(|error| error.to_string())) || !lacks_output {
                return true;
            }
        }
        self.declared.next = None;
        self.ask_for_members(agent, Download::new(self.waiting[0][0].task));
        false
    }

    /// A call that named the attempt would count as its start, and the task may yet be called back.
    fn ask_for_members(&mut self, agent: &mut AgentLink, download: Download) {
        let call = Call { id: RequestId::random(), request: download.request() };
        self.declared.download = Some((self.waiting[0][0].attempt, call.id, download));
        agent.send(&FromRunner::Call(None, call));
    }

    /// Gives the answer back unless it is to the runner's own call.
    pub fn take_members(&mut self, agent: &mut AgentLink, id: RequestId, answer: Answer) -> Option<Answer> {
        let Some((attempt, _, mut download)) = self.declared.download.take_if(|(_, asked, _)| *asked == id) else {
            return Some(answer);
        };
        if self.waiting.front()?[0].attempt == attempt {
            let taken = answer.map_err(std::io::Error::other).and_then(|reply| download.take(&self.config, reply));
            match taken.map_err(|error| format!("cannot read the task's members: {error}")) {
                Ok(false) => self.ask_for_members(agent, download),
                taken => _ = self.prepare(agent, taken.map(|_| download.members)),
            }
        }
        None
    }

    /// Says whether the first waiting task is to run. If not, it has been reported.
    fn prepare(&mut self, agent: &mut AgentLink, members: Result<Members, String>) -> bool {
        let (attempt, started) = (self.waiting[0][0].attempt, SystemTime::now());
        let mut report = new_report(&[attempt], started, Outcome::of(Cause::Cached));
        match members.and_then(|members| self.judge(members, &mut report)) {
            Ok(Some(prepared)) => {
                self.declared.next = Some((attempt, prepared));
                return true;
            }
            Ok(None) => {
                self.waiting.pop_front();
                report.measured.duration_us = started.elapsed().map_or(0, |time| time.as_micros() as u64);
                self.report(agent, report, None);
                self.declared.skips += 1;
                if self.declared.skips.is_multiple_of(SKIPS_PER_FLUSH) {
                    // A broken link is noticed by the runner's loop.
                    let _ = agent.link.flush(&agent.registry);
                }
            }
            Err(message) => {
                self.waiting.pop_front();
                self.could_not_start(agent, &[attempt], message);
            }
        }
        false
    }

    /// None if the task is up to date, and the report then has its earlier result.
    fn judge(&mut self, mut members: Members, report: &mut Report) -> Result<Option<Prepared>, String> {
        let task = &self.waiting[0][0];
        let (lists, members_hash) = members.sort(&self.config);
        let values = TaskValues { body: &task.body.0, fields: &task.fields, lists: &lists };
        let paths = self.declared.templates.expand(values).map_err(|error| error.message)?;
        match task.claim.as_deref() {
            Some(scalebox_protocol::OutputClaim { refusal: Some(refusal), .. }) => return Err(refusal.clone()),
            claim if owns_outputs(task) && claim.map_or(0, |claim| claim.origins.len()) != paths.outputs.len() => {
                return Err("the module's outputs were changed as the task was handed out; `task retry` runs it".into());
            }
            _ => {}
        }
        self.start_dir.enter()?;
        let absence = self.start_dir.absence.as_ref();
        let missing = |input| format!("{input}{}", absence.map(|absence| format!(": {absence}")).unwrap_or_default());
        let upstream = [members_hash, task.upstream.as_ref().map(|upstream| upstream.after).unwrap_or_default()];
        let Some(keys) = self.declared.keys.as_mut().filter(|_| owns_outputs(task)) else {
            crate::reuse::check_inputs(&paths).map_err(missing)?;
            let members = (!self.config.files.followed.is_empty()).then_some(members);
            return Ok(Some(Prepared { paths, lists, members, upstream, start: None }));
        };
        let mut judge =
            |is_forced| keys.judge(facts(task, &paths, upstream), task.claim.as_deref(), is_forced).map_err(missing);
        let mut verdict = judge(task.is_forced)?;
        // The app may no longer have the modules that the earlier run sent tasks to.
        if matches!(&verdict, Verdict::Skip(success, _) if Emits::default().add_all(&self.config, success.emits.clone()).is_err())
        {
            verdict = judge(true)?;
        }
        match verdict {
            Verdict::Skip(success, has_better_stamps) => {
                report.outputs =
                    if has_better_stamps { OutputFate::Made(success.encode()) } else { OutputFate::Untouched };
                report.product = Some(success.product(&paths).into());
                success.replay(report);
                Ok(None)
            }
            Verdict::Run(_, start) => {
                let members = (!self.config.files.followed.is_empty()).then_some(members);
                Ok(Some(Prepared { paths, lists, members, upstream, start: Some(start) }))
            }
        }
    }

    /// Clears the way for a task that is about to start.
    pub(super) fn begin(&mut self, task: &Assignment) -> Result<Prepared, String> {
        let Some((_, mut prepared)) = self.declared.next.take() else { return Ok(Prepared::default()) };
        if !owns_outputs(task) {
            return Ok(prepared);
        }
        let slot = &self.config.paths;
        let existing = task.claim.as_ref().map(|claim| outputs::check(slot, &prepared.paths, claim)).transpose()?;
        let are_lasting = outputs::make_way(slot, &prepared.paths.outputs, &existing.unwrap_or_default());
        let task = Assignment { claim: None, upstream: None, ..task.clone() };
        let (paths, upstream, start) = (prepared.paths.clone(), prepared.upstream, prepared.start.take());
        let members =
            prepared.members.as_mut().map(|members| std::mem::take(&mut members.products)).unwrap_or_default();
        let may_be_reused = are_lasting == Ok(true);
        self.declared.running.insert(task.attempt, Running { task, paths, upstream, start, members, may_be_reused });
        are_lasting.map(|_| prepared)
    }

    /// Fails a success that lacks an output, and says what has become of the outputs.
    pub(super) fn complete(&mut self, report: &mut Report, writes: &mut Option<Writes>) {
        let Some(Running { task, paths, upstream, start, members, may_be_reused }) =
            self.declared.running.remove(&report.attempt)
        else {
            if report.outputs == OutputFate::Unknown {
                report.outputs = OutputFate::Untouched;
            }
            return;
        };
        let consumed = start.as_ref().and_then(|start| start.consumed(&paths));
        if let Some((keys, start)) = self.declared.keys.as_mut().zip(start).filter(|_| report.outcome.is_success()) {
            let spooled = || std::fs::read(spool_file(&self.config.paths.slot_dir, report.attempt)).ok();
            let stdout = if report.stdout_chunks == 0 { Some(report.measured.stdout.0.clone()) } else { spooled() };
            let printed =
                stdout.as_ref().map_or_else(scalebox_protocol::random_bytes, |text| xxh3_128(text).to_le_bytes());
            match keys.finish(facts(&task, &paths, upstream), start, consumed.clone(), &members, printed) {
                Ok(Made { product, success }) => {
                    // A skip would neither fill the vtask's directory nor remove what this run removes.
                    let is_whole = may_be_reused && !report.used_vtask_dir && report.removals.is_empty();
                    let record = |(success, stdout): (Success, _)| success.with_result(report, Text(stdout)).encode();
                    report.outputs = OutputFate::Made(success.filter(|_| is_whole).zip(stdout).and_then(record));
                    report.product = Some(product.into());
                    if let Some(writes) = writes {
                        paths.outputs.iter().for_each(|output| writes.declare(&self.config, output.as_ref()));
                    }
                }
                Err(missing) => {
                    record::fail(report, Outcome::of(Cause::MissingOutput), missing.to_string());
                    (report.emits, report.removals) = Default::default();
                }
            }
        }
        self.declared.look_afresh();
        if report.outcome.is_success() || paths.outputs.is_empty() {
            return;
        }
        if let Some(input) = consumed {
            let note = format!("`{input}` is gone, so the outputs are kept: they may hold the only copy");
            report.measured.details_mut().notes.push(note);
            report.outputs = OutputFate::Removed;
        } else if report.outcome.cause != Cause::Lost && SystemTime::now() < self.declared.in_contact_until {
            report.outputs = outputs::remove_files(&paths.outputs);
        } else {
            let note = "its host was out of the server's reach, so its outputs are left to the next attempt";
            report.measured.details_mut().notes.push(note.into());
        }
    }
}
