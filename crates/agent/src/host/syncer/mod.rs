//! Holds each success back until what its task wrote is on disk.
//!
//! Each file system is synced in rounds, one at a time and on a thread of its own. A result waits for the next round
//! to begin and end, and shares it with all that came meanwhile.

mod activity;
mod flush;
mod mounts;
mod needs;
mod renames;

pub use activity::Observation;
pub use mounts::Device;
pub use needs::SuccessfulRun;

use super::jobs::{JobResult, Jobs};
use crate::machine::Machine;
use activity::DiskActivity;
use flush::Flush;
use mounts::MountTable;
use needs::{SyncNeed, SyncPolicy};
use renames::Renames;
use scalebox_model::{AttemptId, Cause, Outcome, RunnerId};
use scalebox_protocol::Report;
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// While slots have other work, rounds begin this far apart, so that each serves many results.
const ROUND_INTERVAL: Duration = Duration::from_millis(20);

/// A report on its way to the server, with its long standard output.
pub struct Finished {
    pub report: Box<Report>,
    pub spool: Option<File>,
    /// The slot had no other task, so it idles until the server hears of this result.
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
struct SyncWait {
    device: Device,
    round: u64,
    gives_up: Option<Instant>,
    is_precaution: bool,
}

struct Waiting {
    finished: Finished,
    waits: Vec<SyncWait>,
}

/// A slot's successes leave in the order in which they came.
#[derive(Default)]
struct SlotQueue {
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
    /// The kernel reports a lost write only once, and the write may be that of any task that had started by then.
    last_error: Option<(Observation, String)>,
    is_failing: bool,
}

pub struct Syncer {
    jobs: Jobs,
    activity: DiskActivity,
    policy: SyncPolicy,
    rounds: BTreeMap<Device, Rounds>,
    queues: BTreeMap<RunnerId, SlotQueue>,
    /// No wait times out before this.
    next_expiry: Option<Instant>,
    /// The results that wait no longer, for [`Syncer::take_released`].
    released: Vec<(RunnerId, Finished)>,
}

impl Syncer {
    pub fn new(machine: &Machine, jobs: Jobs) -> std::io::Result<Self> {
        let in_memory = Path::new("/dev/shm").join(format!(".scalebox-renames-{}", machine.mark));
        let activity = DiskActivity::new(MountTable::read()?, Renames::watch(in_memory, &machine.own_dir("")).ok());
        let policy = SyncPolicy::new(&activity, &machine.scratch_dir());
        let (rounds, queues, next_expiry, released) = Default::default();
        Ok(Self { jobs, activity, policy, rounds, queues, next_expiry, released })
    }

    /// Notes what has changed on the disks. Call it between the end of `runs` and their [`Syncer::add`], and with
    /// none after changes that are no task's.
    pub fn observe<'a>(&mut self, runs: impl IntoIterator<Item = &'a SuccessfulRun>) {
        self.activity.observe_after(runs);
    }

    /// The observation against which a task that is about to start will be measured.
    pub fn recent_observation(&mut self) -> Observation {
        self.activity.recent_observation()
    }

    /// Queues a success behind the syncs that it needs, and behind its slot's earlier results. With no `run` it needs
    /// no sync. Gives the success back if it need not wait at all.
    pub fn add(&mut self, runner: RunnerId, mut finished: Finished, run: Option<&SuccessfulRun>) -> Option<Finished> {
        let (now, last_sync) = (Instant::now(), self.queues.get(&runner).and_then(|queue| queue.last_sync));
        let mut waits = Vec::new();
        for need in run.map(|run| self.policy.needs(run, &self.activity, last_sync, now)).unwrap_or_default() {
            let last_error = self.rounds.get(&need.device).and_then(|rounds| rounds.last_error.as_ref());
            let may_be_its_own =
                |(observation, _): &&(Observation, String)| run.is_some_and(|run| run.since < *observation);
            if let Some((_, error)) = last_error.filter(may_be_its_own).filter(|_| need.timeout.is_none()) {
                finished.fail_to_sync(error);
                return Some(finished);
            }
            waits.push(self.request_sync(need, finished.is_awaited, now));
        }
        let queue = self.queues.entry(runner).or_default();
        if !waits.is_empty() {
            queue.last_sync = Some(now);
        } else if queue.results.is_empty() {
            return Some(finished);
        }
        queue.results.push_back(Waiting { finished, waits });
        None
    }

    fn request_sync(&mut self, need: SyncNeed, is_awaited: bool, now: Instant) -> SyncWait {
        let SyncNeed { device, file, timeout, is_precaution } = need;
        let rounds = self.rounds.entry(device).or_default();
        let due = rounds.last_begin.filter(|_| !is_awaited).map_or(now, |last| last + ROUND_INTERVAL);
        let (flush, begin) = rounds.next.get_or_insert_with(|| (Flush::default(), due));
        *begin = due.min(*begin);
        flush.whole |= file.is_none();
        flush.paths.extend(file.into_iter().flatten());
        flush.is_required |= timeout.is_none();
        // The timeout counts from the start of a running round, so a file system that hangs costs it once and not for
        // each result.
        let waits_since = rounds.last_begin.filter(|_| rounds.is_running).unwrap_or(now);
        let gives_up = timeout.map(|timeout| waits_since + timeout);
        self.next_expiry = self.next_expiry.into_iter().chain(gives_up).min();
        SyncWait { device, round: rounds.begun + 1, gives_up, is_precaution }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let idle = self.rounds.values().filter(|rounds| !rounds.is_running);
        idle.filter_map(|rounds| Some(rounds.next.as_ref()?.1)).chain(self.next_expiry).min()
    }

    pub fn do_what_is_due(&mut self, now: Instant) {
        for (&device, rounds) in self.rounds.iter_mut().filter(|(_, rounds)| !rounds.is_running) {
            if let Some((flush, _)) = rounds.next.take_if(|(_, begin)| *begin <= now) {
                (rounds.begun, rounds.last_begin, rounds.is_running) = (rounds.begun + 1, Some(now), true);
                let flush = Flush { points: points_of(&self.activity.mounts, device).collect(), ..flush };
                self.jobs.start(move || JobResult::Synced(device, flush.run()));
            }
        }
        if self.next_expiry.is_some_and(|expiry| expiry <= now) {
            self.give_up_waits(now);
        }
    }

    fn give_up_waits(&mut self, now: Instant) {
        for Waiting { finished, waits } in self.queues.values_mut().flat_map(|queue| &mut queue.results) {
            let expired = waits.extract_if(.., |wait| wait.gives_up.is_some_and(|time| time <= now));
            for wait in expired.filter(|wait| !wait.is_precaution) {
                let point = points_of(&self.activity.mounts, wait.device).next().unwrap_or_default();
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
            self.activity.observe();
            rounds.last_error = Some((self.activity.last_observation, error.clone()));
        }
        // An error also fails the results that wait for the next round, since the lost write may be theirs.
        let has_ended = |wait: &mut SyncWait| wait.device == device && (wait.round <= rounds.begun || result.is_err());
        for Waiting { finished, waits } in self.queues.values_mut().flat_map(|queue| &mut queue.results) {
            for wait in waits.extract_if(.., has_ended) {
                // A disk that stays broken must not fail the tasks that show no sign of using it.
                let counts = wait.gives_up.is_none() || !was_failing && !wait.is_precaution;
                if let Some(error) = result.as_ref().err().filter(|_| counts) {
                    finished.fail_to_sync(error);
                }
            }
        }
        self.release();
    }

    /// Ends the wait of these results, which then do not count as successes.
    pub fn stop(&mut self, cause: Cause, wanted: impl Fn(AttemptId) -> bool) {
        let results = self.queues.values_mut().flat_map(|queue| &mut queue.results);
        for waiting in results.filter(|waiting| waiting.finished.attempts().any(&wanted)) {
            waiting.finished.fail(cause, "it was stopped before what it wrote was on disk".into());
            waiting.waits.clear();
        }
        self.release();
    }

    fn release(&mut self) {
        for (&runner, queue) in &mut self.queues {
            while let Some(waiting) = queue.results.pop_front_if(|waiting| waiting.waits.is_empty()) {
                self.released.push((runner, waiting.finished));
            }
        }
        let waits = self.queues.values().flat_map(|queue| &queue.results).flat_map(|waiting| &waiting.waits);
        self.next_expiry = waits.filter_map(|wait| wait.gives_up).min();
    }

    pub fn take_released(&mut self) -> Vec<(RunnerId, Finished)> {
        std::mem::take(&mut self.released)
    }

    /// The slot's results that wait, oldest first.
    pub fn waiting(&self, runner: RunnerId) -> impl ExactSizeIterator<Item = &Finished> + DoubleEndedIterator {
        let results = self.queues.get(&runner).map(|queue| queue.results.iter());
        results.unwrap_or_default().map(|waiting| &waiting.finished)
    }

    pub fn is_done_with(&self, runner: RunnerId) -> bool {
        self.waiting(runner).len() == 0 && self.released.iter().all(|(other, _)| *other != runner)
    }

    pub fn forget_slot(&mut self, runner: RunnerId) {
        self.queues.remove(&runner);
    }
}

fn points_of(mounts: &MountTable, device: Device) -> impl Iterator<Item = PathBuf> {
    let is_its =
        move |mount: &&mounts::MountEntry| mount.device == device && mounts.holding(&mount.point) == Some(mount);
    mounts.all.iter().filter(is_its).map(|mount| mount.point.clone())
}
