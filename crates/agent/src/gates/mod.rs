//! Admission by disk space, across all slots of the host.

mod meter;
mod tree;

pub use meter::Scan;

use meter::DirMeter;
use scalebox_model::{RunnerId, Wait};
use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Free space raises no event, so a closed gate is looked at this often.
const RECHECK: Duration = Duration::from_millis(500);
/// File events are gathered for this long: a busy writer raises one for each write.
const GATHER: Duration = Duration::from_millis(5);
/// How long a directory stays watched after its last slot, so that elastic slots do not each wait for a scan.
const METER_LIFE: Duration = Duration::from_secs(60);

/// Directories on the host, each with a number of bytes.
#[derive(Debug, Default)]
pub struct DiskLimits {
    pub quotas: Vec<(PathBuf, u64)>,
    pub kept_free: Vec<(PathBuf, u64)>,
    pub task_bytes: u64,
}

impl DiskLimits {
    fn dirs(&self) -> impl Iterator<Item = &Path> {
        self.quotas.iter().chain(&self.kept_free).map(|(dir, _)| dir.as_path())
    }

    fn may_write_under(&self, dir: &Path) -> bool {
        self.dirs().any(|own| own.starts_with(dir) || dir.starts_with(own))
    }
}

pub enum Verdict {
    Open,
    Closed(Wait),
    /// A scan is under way. Ask again when it has ended.
    Measuring,
}

#[derive(Default)]
struct Gate {
    limits: DiskLimits,
    needed_bytes: u64,
    /// The space that the slot's running task has reserved, and on which file systems.
    reserved_bytes: u64,
    devices: Vec<u64>,
    /// Why the gate is closed, as the server was last told.
    closed: Option<Wait>,
    /// Since when a verdict has been awaited.
    asked: Option<Instant>,
}

pub struct Gates {
    gates: BTreeMap<RunnerId, Gate>,
    meters: HashMap<PathBuf, DirMeter>,
    start_scan: Box<dyn Fn(PathBuf)>,
    review_at: Option<Instant>,
    prune_at: Option<Instant>,
    numbers_sent: Instant,
}

/// A directory that does not exist yet will be on its nearest ancestor's file system.
fn file_system(dir: &Path) -> Option<(u64, &Path)> {
    dir.ancestors().find_map(|path| Some((path.metadata().ok()?.dev(), path)))
}

impl Gates {
    /// `start_scan` runs [`Scan::run`] elsewhere, and has the result brought to [`Gates::scanned`].
    pub fn new(start_scan: impl Fn(PathBuf) + 'static) -> Self {
        let start_scan = Box::new(start_scan);
        Self {
            gates: BTreeMap::new(),
            meters: HashMap::new(),
            start_scan,
            review_at: None,
            prune_at: None,
            numbers_sent: Instant::now(),
        }
    }

    pub fn add(&mut self, runner: RunnerId, limits: DiskLimits) {
        if limits.dirs().next().is_some() {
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

    /// Reserves the space of that many tasks if the gate is open.
    pub fn admit(&mut self, runner: RunnerId, tasks: usize) -> Verdict {
        let gate = self.gate(runner);
        gate.needed_bytes = gate.limits.task_bytes.saturating_mul(tasks as u64);
        let verdict = self.evaluate(runner);
        let gate = self.gate(runner);
        match &verdict {
            Verdict::Open if gate.needed_bytes > 0 => {
                gate.reserved_bytes = gate.needed_bytes;
                gate.devices = gate.limits.dirs().filter_map(file_system).map(|(device, _)| device).collect();
            }
            Verdict::Closed(reason) => {
                gate.closed = Some(reason.clone());
                self.review_within(RECHECK);
            }
            _ => {}
        }
        verdict
    }

    /// Frees the space that a slot's task had reserved, once that task has ended or been returned.
    pub fn release(&mut self, runner: RunnerId) {
        if let Some(gate) = self.gates.get_mut(&runner) {
            gate.asked = None;
            let reserved_bytes = std::mem::take(&mut gate.reserved_bytes);
            let meters = self.meters.iter_mut().filter(|(dir, _)| gate.limits.may_write_under(dir));
            meters.for_each(|(_, meter)| meter.task_ended(reserved_bytes));
        }
        self.space_may_be_free();
    }

    pub fn space_may_be_free(&mut self) {
        if self.closed().next().is_some() {
            self.review_within(Duration::ZERO);
        }
    }

    pub fn files_changed(&mut self) {
        self.review_within(GATHER);
    }

    pub fn scanned(&mut self, scan: Scan) {
        if let Some(meter) = self.meters.get_mut(&scan.dir) {
            meter.scanned(scan);
        }
        self.space_may_be_free();
    }

    pub fn closed(&self) -> impl Iterator<Item = (RunnerId, &Wait)> {
        self.gates.iter().filter_map(|(&runner, gate)| Some((runner, gate.closed.as_ref()?)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.review_at.into_iter().chain(self.prune_at).min()
    }

    /// Call it at the deadline. Gives the gates that have opened, and now and then the closed ones with fresh numbers.
    pub fn review(&mut self) -> Vec<(RunnerId, Option<Wait>)> {
        self.review_at = None;
        if self.prune_at.take_if(|time| *time <= Instant::now()).is_some() {
            self.meters.retain(|dir, _| self.gates.values().any(|gate| gate.limits.dirs().any(|own| own == dir)));
        }
        for meter in self.meters.values_mut() {
            meter.follow_changes();
        }
        let sends_numbers = self.numbers_sent.elapsed() >= RECHECK;
        let mut news = Vec::new();
        for runner in self.closed().map(|(runner, _)| runner).collect::<Vec<_>>() {
            let closed = match self.evaluate(runner) {
                Verdict::Open => None,
                Verdict::Closed(reason) if sends_numbers => Some(reason),
                _ => self.gate(runner).closed.clone(),
            };
            if closed.is_some() {
                self.review_within(RECHECK);
            }
            if std::mem::replace(&mut self.gate(runner).closed, closed.clone()) != closed {
                self.numbers_sent = Instant::now();
                news.push((runner, closed));
            }
        }
        news
    }

    fn gate(&mut self, runner: RunnerId) -> &mut Gate {
        self.gates.get_mut(&runner).expect("only a guarded slot asks")
    }

    fn review_within(&mut self, delay: Duration) {
        self.review_at = self.review_at.into_iter().chain([Instant::now() + delay]).min();
    }

    fn evaluate(&mut self, runner: RunnerId) -> Verdict {
        let asked = *self.gate(runner).asked.get_or_insert_with(Instant::now);
        let verdict =
            self.check_quotas(runner, asked).or_else(|| self.check_free_space(runner)).unwrap_or(Verdict::Open);
        if !matches!(verdict, Verdict::Measuring) {
            self.gate(runner).asked = None;
        }
        verdict
    }

    fn check_quotas(&mut self, runner: RunnerId, asked: Instant) -> Option<Verdict> {
        let Gate { limits, needed_bytes, .. } = &self.gates[&runner];
        limits.quotas.iter().find_map(|&(ref dir, limit_bytes)| {
            let meter = self.meters.entry(dir.clone()).or_default();
            let Some(used_bytes) = meter.usage(dir, asked, &self.start_scan) else { return Some(Verdict::Measuring) };
            let reserved_bytes = reserved(&self.gates, |gate| gate.limits.may_write_under(dir));
            let (dir, needed_bytes) = (dir.display().to_string(), *needed_bytes);
            // A task of unknown size needs at least a byte.
            let fits = used_bytes.saturating_add(reserved_bytes).saturating_add(needed_bytes.max(1)) <= limit_bytes;
            (!fits).then_some(Verdict::Closed(Wait::DirQuota {
                dir,
                used_bytes,
                reserved_bytes,
                needed_bytes,
                limit_bytes,
            }))
        })
    }

    fn check_free_space(&self, runner: RunnerId) -> Option<Verdict> {
        let Gate { limits, needed_bytes, .. } = &self.gates[&runner];
        limits.kept_free.iter().find_map(|&(ref dir, limit_bytes)| {
            let (device, existing) = file_system(dir)?;
            let free_bytes =
                rustix::fs::statvfs(existing).map_or(0, |space| space.f_bavail.saturating_mul(space.f_frsize));
            let reserved_bytes = reserved(&self.gates, |gate| gate.devices.contains(&device));
            let (dir, needed_bytes) = (dir.display().to_string(), *needed_bytes);
            let fits = free_bytes.saturating_sub(reserved_bytes).saturating_sub(needed_bytes) > limit_bytes;
            (!fits).then_some(Verdict::Closed(Wait::FreeSpace {
                dir,
                free_bytes,
                reserved_bytes,
                needed_bytes,
                limit_bytes,
            }))
        })
    }
}

fn reserved(gates: &BTreeMap<RunnerId, Gate>, counts: impl Fn(&Gate) -> bool) -> u64 {
    let holders = gates.values().filter(|gate| gate.reserved_bytes > 0 && counts(gate));
    holders.fold(0, |sum, gate| sum.saturating_add(gate.reserved_bytes))
}
