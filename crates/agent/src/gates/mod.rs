//! Admission by disk space, across all slots and vtasks of the host.

mod judge;
mod limits;
mod meter;
mod tree;
mod vtasks;

pub use judge::{Claimant, Verdict};
pub use limits::{DiskLimits, Limit, LimitKind};

use judge::{Demand, Gauge, Judge};
use meter::{DirMeter, Scan};
use scalebox_model::{RunnerId, Wait};
use scalebox_protocol::{Cleanup, FromAgent, VtaskDir, VtaskSpace};
use std::collections::{BTreeMap, HashMap};
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use vtasks::{Sizes, Vtasks};

/// Free space raises no event, so a closed gate is looked at this often.
const RECHECK: Duration = Duration::from_millis(500);
/// File events are gathered for this long: a busy writer raises one for each write.
const GATHER: Duration = Duration::from_millis(5);
/// How long a directory stays watched after its last slot, so that elastic slots do not each wait for a scan.
const METER_LIFE: Duration = Duration::from_secs(60);
/// Behind a closed gate, vtasks are measured for at most one part in this many of the time.
const MEASURING_SHARE: u32 = 10;

pub enum Measurement {
    Dir(Scan),
    Vtasks(Sizes),
}

impl Measurement {
    /// It becomes readable when files change.
    pub fn descriptor(&self) -> Option<RawFd> {
        if let Self::Dir(Scan { tree: Some(tree), .. }) = self { Some(tree.descriptor()) } else { None }
    }
}

type Job = Box<dyn FnOnce() -> Measurement + Send>;

#[derive(Default)]
struct Gate {
    limits: DiskLimits,
    /// That of the last task that asked.
    demand: Demand,
    /// What the slot's running task has reserved, unless its vtask holds the reservation.
    reserved_bytes: u64,
    /// Why the gate is closed, as the server was last told.
    closed: Option<Wait>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Asker {
    Slot(RunnerId),
    Vtask(VtaskDir),
}

/// A verdict that is awaited.
struct Question {
    asked: Instant,
    /// The vtasks' sizes must be from this time or later.
    sizes_since: Instant,
    /// Each limit's reading from before the vtasks were measured. A file that is deleted in between must not count as
    /// written and as gone at once.
    earlier: Vec<Option<u64>>,
}

pub struct Gates {
    gates: BTreeMap<RunnerId, Gate>,
    vtasks: Vtasks,
    meters: HashMap<PathBuf, DirMeter>,
    sizes: Option<Sizes>,
    is_measuring: bool,
    /// When a vtask last ended or changed its state.
    vtasks_changed: Instant,
    questions: BTreeMap<Asker, Question>,
    start_job: Box<dyn Fn(Job)>,
    review_at: Option<Instant>,
    prune_at: Option<Instant>,
    numbers_sent: Instant,
}

impl Gates {
    /// `start_job` runs a job elsewhere, and has its result brought to [`Gates::measured`].
    pub fn new(apps_dir: PathBuf, records_dir: PathBuf, start_job: impl Fn(Job) + 'static) -> Self {
        Self {
            gates: BTreeMap::new(),
            vtasks: Vtasks::load(apps_dir, records_dir),
            meters: HashMap::new(),
            sizes: None,
            is_measuring: false,
            vtasks_changed: Instant::now(),
            questions: BTreeMap::new(),
            start_job: Box::new(start_job),
            review_at: None,
            prune_at: None,
            numbers_sent: Instant::now(),
        }
    }

    pub fn add(&mut self, runner: RunnerId, limits: DiskLimits) {
        if !limits.limits.is_empty() {
            self.gates.insert(runner, Gate { limits, ..Gate::default() });
        }
    }

    pub fn guards(&self, runner: RunnerId) -> bool {
        self.gates.contains_key(&runner)
    }

    pub fn remove(&mut self, runner: RunnerId) {
        self.release(runner);
        if self.gates.remove(&runner).is_some() {
            self.prune_at = Some(Instant::now() + METER_LIFE);
        }
    }

    /// Reserves the space of that many tasks if the gate is open. The caller passes an eviction on to the server.
    pub fn admit(&mut self, runner: RunnerId, claimant: Claimant, tasks: usize) -> Verdict {
        let gate = self.gate(runner);
        gate.demand = Demand { claimant, bytes: gate.limits.task_bytes.saturating_mul(tasks as u64) };
        let (limits, demand) = (gate.limits.clone(), gate.demand);
        let verdict = self.evaluate(Asker::Slot(runner), &limits, demand, Instant::now());
        match (&verdict, claimant) {
            (Verdict::Open, Claimant::Head(dir)) if demand.bytes > 0 => self.vtasks.reserve(dir, limits),
            (Verdict::Open, _) => self.gate(runner).reserved_bytes = demand.bytes,
            (Verdict::Closed(reason), _) => {
                self.gate(runner).closed = Some(reason.clone());
                self.review_within(RECHECK);
            }
            (Verdict::Evict(victims), _) => self.await_eviction(victims),
            (Verdict::Pending, _) => {}
        }
        verdict
    }

    /// Frees the space that a slot's task had reserved, once that task has ended or been returned.
    pub fn release(&mut self, runner: RunnerId) {
        if let Some(gate) = self.gates.get_mut(&runner) {
            self.questions.remove(&Asker::Slot(runner));
            note_unseen(&mut self.meters, &gate.limits, std::mem::take(&mut gate.reserved_bytes));
        }
        self.space_may_be_free();
    }

    pub fn note_vtask(&mut self, dir: VtaskDir) {
        self.vtasks.all.entry(dir).or_default();
    }

    pub fn vtask_dirs(&self) -> Vec<VtaskDir> {
        self.vtasks.all.keys().copied().collect()
    }

    /// The files count as written by the vtask, wherever they are.
    pub fn declare_outputs(&mut self, dir: VtaskDir, files: impl Iterator<Item = PathBuf>) {
        self.vtasks.declare(dir, files);
    }

    pub fn set_space(&mut self, dir: VtaskDir, space: VtaskSpace) {
        let vtask = self.vtasks.all.entry(dir).or_default();
        (vtask.space, vtask.is_evicted, vtask.closed) = (space, false, None);
        self.vtask_changed(dir);
    }

    pub fn cleaned(&mut self, cleanup: &Cleanup) {
        if let Some(dir) = cleanup.vtask_dir() {
            self.vtask_changed(dir);
            self.vtasks.forget(dir);
        } else if let Cleanup::App(app) = cleanup {
            self.vtasks.forget_app(*app);
            self.questions.clear();
        }
        self.space_may_be_free();
    }

    pub fn files_changed(&mut self) {
        self.review_within(GATHER);
    }

    pub fn measured(&mut self, measurement: Measurement) {
        match measurement {
            Measurement::Dir(scan) => _ = self.meters.get_mut(&scan.dir).map(|meter| meter.scanned(scan)),
            Measurement::Vtasks(sizes) => (self.sizes, self.is_measuring) = (Some(sizes), false),
        }
        self.review_within(Duration::ZERO);
    }

    pub fn closed(&self) -> impl Iterator<Item = (RunnerId, &Wait)> {
        self.gates.iter().filter_map(|(&runner, gate)| Some((runner, gate.closed.as_ref()?)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.review_at.into_iter().chain(self.prune_at).min()
    }

    /// Call it at the deadline. Tells of the gates that have opened and the vtasks that may resume, and now and then of
    /// the others with fresh numbers.
    pub fn review(&mut self) -> Vec<FromAgent> {
        self.review_at = None;
        if self.prune_at.take_if(|time| *time <= Instant::now()).is_some() {
            let limits = || self.gates.values().flat_map(|gate| &gate.limits.limits);
            self.meters.retain(|dir, _| limits().any(|own| own.dir == *dir));
        }
        for meter in self.meters.values_mut() {
            meter.follow_changes();
        }
        let sends_numbers = self.numbers_sent.elapsed() >= RECHECK;
        let resuming = self.vtasks.all.iter().filter(|(_, vtask)| vtask.space == VtaskSpace::Resuming);
        let resuming = Vec::from_iter(resuming.map(|(&dir, _)| dir));
        let mut news = Vec::from_iter(resuming.into_iter().filter_map(|dir| self.review_vtask(dir, sends_numbers)));
        for runner in self.closed().map(|(runner, _)| runner).collect::<Vec<_>>() {
            news.extend(self.review_gate(runner, sends_numbers));
        }
        if !news.is_empty() {
            self.numbers_sent = Instant::now();
        }
        news
    }

    fn review_gate(&mut self, runner: RunnerId, sends_numbers: bool) -> Option<FromAgent> {
        let Gate { limits, demand, .. } = &self.gates[&runner];
        let closed = match self.evaluate(Asker::Slot(runner), &limits.clone(), *demand, self.recent_sizes_since()) {
            // Only a task that comes to the open gate shows that work still waits, and may evict.
            Verdict::Open | Verdict::Evict(_) => None,
            Verdict::Closed(reason) if sends_numbers => Some(reason),
            _ => self.gate(runner).closed.clone(),
        };
        if closed.is_some() {
            self.review_within(RECHECK);
        }
        let is_news = std::mem::replace(&mut self.gate(runner).closed, closed.clone()) != closed;
        is_news.then_some(FromAgent::Gate(runner, closed))
    }

    fn review_vtask(&mut self, dir: VtaskDir, sends_numbers: bool) -> Option<FromAgent> {
        let vtask = self.vtasks.all.get(&dir).filter(|vtask| !vtask.is_evicted)?;
        let limits = vtask.reservation.clone().unwrap_or_default();
        let demand = Demand { claimant: Claimant::Resuming(dir), bytes: limits.task_bytes };
        let verdict = self.evaluate(Asker::Vtask(dir), &limits, demand, self.recent_sizes_since());
        self.review_within(RECHECK);
        let vtask = self.vtasks.all.get_mut(&dir)?;
        match verdict {
            Verdict::Open => {
                vtask.space = VtaskSpace::Reserved;
                Some(FromAgent::Resumable(dir, None))
            }
            Verdict::Closed(reason) if vtask.closed.as_ref().is_none_or(|told| sends_numbers && *told != reason) => {
                vtask.closed = Some(reason.clone());
                Some(FromAgent::Resumable(dir, Some(reason)))
            }
            Verdict::Evict(victims) => {
                self.await_eviction(&victims);
                Some(FromAgent::Evict(victims))
            }
            Verdict::Closed(_) | Verdict::Pending => None,
        }
    }

    fn gate(&mut self, runner: RunnerId) -> &mut Gate {
        self.gates.get_mut(&runner).expect("only a guarded slot asks")
    }

    fn review_within(&mut self, delay: Duration) {
        self.review_at = self.review_at.into_iter().chain([Instant::now() + delay]).min();
    }

    fn space_may_be_free(&mut self) {
        if self.closed().next().is_some() {
            self.review_within(Duration::ZERO);
        }
    }

    fn await_eviction(&mut self, victims: &[VtaskDir]) {
        victims.iter().for_each(|dir| self.vtasks.all.entry(*dir).or_default().is_evicted = true);
    }

    fn vtask_changed(&mut self, dir: VtaskDir) {
        if let Some(limits) = self.vtasks.all.get(&dir).and_then(|vtask| vtask.reservation.as_ref()) {
            note_unseen(&mut self.meters, limits, limits.task_bytes);
        }
        self.questions.values_mut().for_each(|question| question.earlier.clear());
        self.questions.remove(&Asker::Vtask(dir));
        self.vtasks_changed = Instant::now();
        self.review_within(Duration::ZERO);
    }

    /// How old the sizes may be for a review. Nothing starts on its verdict alone, so it need not measure at each write.
    fn recent_sizes_since(&self) -> Instant {
        let is_recent =
            |sizes: &&Sizes| sizes.ended.elapsed() < RECHECK.max((sizes.ended - sizes.started) * MEASURING_SHARE);
        self.sizes.as_ref().filter(is_recent).map_or_else(Instant::now, |_| self.vtasks_changed)
    }

    fn evaluate(&mut self, asker: Asker, limits: &DiskLimits, demand: Demand, sizes_since: Instant) -> Verdict {
        let new = || Question { asked: Instant::now(), sizes_since, earlier: Vec::new() };
        let mut question = self.questions.remove(&asker).unwrap_or_else(new);
        let verdict = self.answer(&mut question, limits, demand).unwrap_or(Verdict::Pending);
        if verdict == Verdict::Pending {
            self.questions.insert(asker, question);
        }
        verdict
    }

    /// None until a measurement has ended. The vtasks are measured only if their whole reservations leave no room.
    fn answer(&mut self, question: &mut Question, limits: &DiskLimits, demand: Demand) -> Option<Verdict> {
        let mut gauges = self.gauges(limits, question.asked, true)?;
        if gauges.iter().all(|gauge| Judge { vtasks: &self.vtasks, sizes: None, demand }.fits(gauge)) {
            return Some(Verdict::Open);
        }
        if !self.vtasks.affect_verdicts() {
            self.measure_vtasks(self.recent_sizes_since());
        } else {
            if question.earlier.is_empty() {
                question.sizes_since = question.sizes_since.max(self.vtasks_changed);
                question.earlier = limits.limits.iter().map(|limit| self.instant_reading(limit)).collect();
            }
            let measured = self.measure_vtasks(question.sizes_since)?;
            gauges = self.gauges(limits, measured.max(question.asked), false)?;
            for (gauge, earlier) in gauges.iter_mut().zip(&question.earlier) {
                gauge.reading = gauge.limit.fuller(gauge.reading, earlier.unwrap_or(gauge.reading));
            }
        }
        Some(Judge { vtasks: &self.vtasks, sizes: self.sizes.as_ref(), demand }.verdict(&gauges))
    }

    /// When a measurement that began after `since` has ended. With none, it starts one.
    fn measure_vtasks(&mut self, since: Instant) -> Option<Instant> {
        let ended = self.sizes.as_ref().filter(|sizes| sizes.started >= since).map(|sizes| sizes.ended);
        if ended.is_none() && !self.is_measuring && !self.vtasks.all.is_empty() {
            let measure = self.vtasks.measurement();
            (self.start_job)(Box::new(|| Measurement::Vtasks(measure())));
            self.is_measuring = true;
        }
        ended
    }

    /// None where it would take a scan.
    fn instant_reading(&mut self, limit: &Limit) -> Option<u64> {
        match limit.kind {
            LimitKind::Quota => self.meters.get_mut(&limit.dir)?.follow_changes(),
            LimitKind::KeptFree => Some(limit.free_bytes()),
        }
    }

    fn gauges<'a>(&mut self, limits: &'a DiskLimits, since: Instant, may_be_stale: bool) -> Option<Vec<Gauge<'a>>> {
        let start_scan = |dir| (self.start_job)(Box::new(|| Measurement::Dir(Scan::run(dir))));
        let gauge = |limit: &'a Limit| {
            let reading = match limit.kind {
                LimitKind::Quota => self.meters.entry(limit.dir.clone()).or_default().usage(
                    &limit.dir,
                    since,
                    may_be_stale,
                    start_scan,
                )?,
                LimitKind::KeptFree => limit.free_bytes(),
            };
            let scope = limit.scope();
            let running = self.gates.values().filter(|gate| gate.reserved_bytes > 0 && gate.limits.reserves_in(&scope));
            let task_bytes = running.map(|gate| gate.reserved_bytes).fold(0, u64::saturating_add);
            Some(Gauge { limit, scope, reading, task_bytes })
        };
        limits.limits.iter().map(gauge).collect()
    }
}

/// A reservation has ended, and the last scans may not show what was written under it.
fn note_unseen(meters: &mut HashMap<PathBuf, DirMeter>, limits: &DiskLimits, bytes: u64) {
    meters.iter_mut().filter(|(dir, _)| limits.may_write_under(dir)).for_each(|(_, meter)| meter.task_ended(bytes));
}
