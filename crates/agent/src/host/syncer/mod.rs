//! Holds each success back until what its task wrote is on disk.
//!
//! Each file system is synced in rounds, one at a time and on a thread of its own. A result waits for the next round
//! to begin and end, and shares it with all that came meanwhile.

mod flush;
mod mounts;
mod needs;
mod renames;
mod traces;

pub use mounts::Device;
pub use needs::Run;
pub use traces::Look;

use super::jobs::{Done, Jobs};
use crate::machine::Machine;
use flush::Flush;
use mounts::Mounts;
use needs::{Judge, Need};
use renames::Renames;
use scalebox_model::{AttemptId, Cause, Outcome, RunnerId};
use scalebox_protocol::Report;
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use traces::Traces;

/// While slots have other work, rounds begin this far apart, so that each serves many results.
const ROUND_INTERVAL: Duration = Duration::from_millis(20);

/// A report on its way to the server, with its long standard output.
pub struct Finished {
    pub report: Box<Report>,
    pub spool: Option<File>,
    /// Its slot had nothing else to do.
    pub is_awaited: bool,
}

impl Finished {
    pub fn attempts(&self) -> impl Iterator<Item = AttemptId> {
        [self.report.attempt].into_iter().chain(self.report.batch.iter().copied())
    }

    fn fail(&mut self, cause: Cause, message: String) {
        let report = &mut self.report;
        (report.outcome, report.emits, report.removals) = (Outcome::of(cause), Vec::new(), Vec::new());
        report.measured.details_mut().message = Some(message);
    }

    fn fail_to_sync(&mut self, error: &str) {
        self.fail(Cause::SyncFailed, format!("what it wrote could not be put on disk: {error}"));
    }
}

/// One result's wait for one round.
struct Ticket {
    device: Device,
    round: u64,
    gives_up: Option<Instant>,
    is_precaution: bool,
}

struct Waiting {
    finished: Finished,
    tickets: Vec<Ticket>,
}

/// A slot's successes leave in the order in which they came.
#[derive(Default)]
struct Line {
    results: VecDeque<Waiting>,
    last_sync: Option<Instant>,
}

#[derive(Default)]
struct Rounds {
    begun: u64,
    last_begin: Option<Instant>,
    is_running: bool,
    /// The next round, and when it should begin.
    next: Option<(Flush, Instant)>,
    /// The kernel reports a lost write once. It may be that of any task that had started by then.
    last_error: Option<(Look, String)>,
    is_failing: bool,
}

pub struct Syncer {
    jobs: Jobs,
    traces: Traces,
    judge: Judge,
    rounds: BTreeMap<Device, Rounds>,
    lines: BTreeMap<RunnerId, Line>,
    /// No ticket gives up before this.
    next_expiry: Option<Instant>,
    /// The results that wait no longer, for [`Syncer::take_released`].
    released: Vec<(RunnerId, Finished)>,
}

impl Syncer {
    pub fn new(machine: &Machine, jobs: Jobs) -> std::io::Result<Self> {
        let in_memory = Path::new("/dev/shm").join(format!(".scalebox-renames-{}", machine.mark));
        let traces = Traces::new(Mounts::read()?, Renames::watch(in_memory, &machine.own_dir("")).ok());
        let judge = Judge::new(&traces, &machine.scratch_dir());
        let (rounds, lines, next_expiry, released) = Default::default();
        Ok(Self { jobs, traces, judge, rounds, lines, next_expiry, released })
    }

    /// Call it between the end of runs and their [`Syncer::add`], and after changes that are no task's.
    pub fn look(&mut self) {
        self.traces.look();
    }

    /// For a task that is about to start.
    pub fn fresh_look(&mut self) -> Look {
        self.traces.fresh_look()
    }

    /// With no `run`, it waits only for its turn. Gives it back if it need not wait at all.
    pub fn add(&mut self, runner: RunnerId, mut finished: Finished, run: Option<&Run>) -> Option<Finished> {
        let (now, last_sync) = (Instant::now(), self.lines.get(&runner).and_then(|line| line.last_sync));
        let mut tickets = Vec::new();
        for need in run.map(|run| self.judge.needs(run, &self.traces, last_sync, now)).unwrap_or_default() {
            let last_error = self.rounds.get(&need.device).and_then(|rounds| rounds.last_error.as_ref());
            let may_be_its_own = |(look, _): &&(Look, String)| run.is_some_and(|run| run.since < *look);
            if let Some((_, error)) = last_error.filter(may_be_its_own).filter(|_| need.patience.is_none()) {
                finished.fail_to_sync(error);
                return Some(finished);
            }
            tickets.push(self.book(need, finished.is_awaited, now));
        }
        let line = self.lines.entry(runner).or_default();
        if !tickets.is_empty() {
            line.last_sync = Some(now);
        } else if line.results.is_empty() {
            return Some(finished);
        }
        line.results.push_back(Waiting { finished, tickets });
        None
    }

    fn book(&mut self, need: Need, is_awaited: bool, now: Instant) -> Ticket {
        let Need { device, file, patience, is_precaution } = need;
        let rounds = self.rounds.entry(device).or_default();
        let due = rounds.last_begin.filter(|_| !is_awaited).map_or(now, |last| last + ROUND_INTERVAL);
        let (flush, begin) = rounds.next.get_or_insert_with(|| (Flush::default(), due));
        *begin = due.min(*begin);
        flush.whole |= file.is_none();
        flush.paths.extend(file.into_iter().flatten());
        flush.is_required |= patience.is_none();
        // A file system that hangs uses up the patience once, and not again for each result.
        let waits_since = rounds.last_begin.filter(|_| rounds.is_running).unwrap_or(now);
        let gives_up = patience.map(|patience| waits_since + patience);
        self.next_expiry = self.next_expiry.into_iter().chain(gives_up).min();
        Ticket { device, round: rounds.begun + 1, gives_up, is_precaution }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let idle = self.rounds.values().filter(|rounds| !rounds.is_running);
        idle.filter_map(|rounds| Some(rounds.next.as_ref()?.1)).chain(self.next_expiry).min()
    }

    pub fn do_what_is_due(&mut self, now: Instant) {
        for (&device, rounds) in self.rounds.iter_mut().filter(|(_, rounds)| !rounds.is_running) {
            if let Some((flush, _)) = rounds.next.take_if(|(_, begin)| *begin <= now) {
                (rounds.begun, rounds.last_begin, rounds.is_running) = (rounds.begun + 1, Some(now), true);
                let flush = Flush { points: points_of(&self.traces.mounts, device).collect(), ..flush };
                self.jobs.start(move || Done::Synced(device, flush.run()));
            }
        }
        if self.next_expiry.is_some_and(|expiry| expiry <= now) {
            self.give_up_waits(now);
        }
    }

    fn give_up_waits(&mut self, now: Instant) {
        for Waiting { finished, tickets } in self.lines.values_mut().flat_map(|line| &mut line.results) {
            let expired = tickets.extract_if(.., |ticket| ticket.gives_up.is_some_and(|time| time <= now));
            for ticket in expired.filter(|ticket| !ticket.is_precaution) {
                let point = points_of(&self.traces.mounts, ticket.device).next().unwrap_or_default();
                let note = format!("{} is slow to sync and seems unused, so it was not waited for", point.display());
                finished.report.measured.details_mut().notes.push(note);
            }
        }
        self.release();
    }

    pub fn synced(&mut self, device: Device, result: Result<(), String>) {
        let rounds = self.rounds.get_mut(&device).expect("its round was begun");
        let was_failing = std::mem::replace(&mut rounds.is_failing, result.is_err());
        rounds.is_running = false;
        if let Err(error) = &result {
            self.traces.look();
            rounds.last_error = Some((self.traces.last_look, error.clone()));
        }
        // After an error, those that wait for the next round have no more hope than those of this one.
        let has_ended =
            |ticket: &mut Ticket| ticket.device == device && (ticket.round <= rounds.begun || result.is_err());
        for Waiting { finished, tickets } in self.lines.values_mut().flat_map(|line| &mut line.results) {
            for ticket in tickets.extract_if(.., has_ended) {
                // A disk that stays broken must not fail the tasks that show no sign of using it.
                let counts = ticket.gives_up.is_none() || !was_failing && !ticket.is_precaution;
                if let Some(error) = result.as_ref().err().filter(|_| counts) {
                    finished.fail_to_sync(error);
                }
            }
        }
        self.release();
    }

    /// Ends the wait of these results, which then do not count as successes.
    pub fn stop(&mut self, cause: Cause, wanted: impl Fn(AttemptId) -> bool) {
        let results = self.lines.values_mut().flat_map(|line| &mut line.results);
        for waiting in results.filter(|waiting| waiting.finished.attempts().any(&wanted)) {
            waiting.finished.fail(cause, "it was stopped before what it wrote was on disk".into());
            waiting.tickets.clear();
        }
        self.release();
    }

    fn release(&mut self) {
        for (&runner, line) in &mut self.lines {
            while let Some(waiting) = line.results.pop_front_if(|waiting| waiting.tickets.is_empty()) {
                self.released.push((runner, waiting.finished));
            }
        }
        let tickets = self.lines.values().flat_map(|line| &line.results).flat_map(|waiting| &waiting.tickets);
        self.next_expiry = tickets.filter_map(|ticket| ticket.gives_up).min();
    }

    pub fn take_released(&mut self) -> Vec<(RunnerId, Finished)> {
        std::mem::take(&mut self.released)
    }

    /// The slot's results that wait, oldest first.
    pub fn waiting(&self, runner: RunnerId) -> impl ExactSizeIterator<Item = &Finished> + DoubleEndedIterator {
        let results = self.lines.get(&runner).map(|line| line.results.iter());
        results.unwrap_or_default().map(|waiting| &waiting.finished)
    }

    pub fn is_done_with(&self, runner: RunnerId) -> bool {
        self.waiting(runner).len() == 0 && self.released.iter().all(|(other, _)| *other != runner)
    }

    pub fn forget_slot(&mut self, runner: RunnerId) {
        self.lines.remove(&runner);
    }
}

fn points_of(mounts: &Mounts, device: Device) -> impl Iterator<Item = PathBuf> {
    let is_its = move |mount: &&mounts::Mount| mount.device == device && mounts.holding(&mount.point) == Some(mount);
    mounts.all.iter().filter(is_its).map(|mount| mount.point.clone())
}
