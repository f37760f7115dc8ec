//! Measuring slots: for the server while it asks, for limits that no cgroup keeps, and to evict best-effort work before
//! the host runs out of memory. Otherwise long tasks are measured for their peak memory, and a busy host now and
//! then for the lists of hosts.

use super::Agent;
use super::jobs::JobResult;
use super::outbox::Urgency;
use super::slots::Slot;
use crate::processes::Mark;
use crate::sample::Sample;
use crate::wire::ToRunner;
use scalebox_model::{Amount, AttemptId, CPU, Cause, MEMORY, MEMORY_RESERVE, RunnerId, Usage};
use scalebox_protocol::FromAgent;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// CPU time comes in ticks, so it is averaged over this long.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A task that has run this long is measured for its peak: its exit tells only that of its largest process.
const LONG_TASK: Duration = Duration::from_millis(500);
/// The pause between two reports that the server has not asked for.
const GLANCE_INTERVAL: Duration = Duration::from_secs(5);
/// The pause between two samples for peaks is this many times what a sample costs.
const PEAK_PAUSE_FACTOR: u32 = 200;
/// A slot counts as past its CPU limit once it uses this many times the limit.
const CPU_TOLERANCE: f64 = 1.25;
const LOWEST_PRIORITY: i32 = 19;

#[derive(Default)]
pub struct Sampler {
    pub reports: bool,
    is_sampling: bool,
    next: Option<Instant>,
    /// The start of the present interval.
    base: Option<Sample>,
    /// The oldest attempt that ran at the last check, while only peaks are wanted.
    oldest_attempt: Option<AttemptId>,
    reported_peaks: BTreeMap<RunnerId, u64>,
    has_long_task: bool,
    /// The start of the interval of the next unasked report, and when that is due.
    glance: Option<(Sample, Instant)>,
}

impl Sampler {
    pub fn deadline(&self) -> Option<Instant> {
        self.next
    }

    fn is_glance_due(&self, now: Instant) -> bool {
        self.glance.as_ref().is_none_or(|(_, due)| *due <= now)
    }

    /// Call it when a task has started.
    pub fn watch_tasks(&mut self) {
        if self.next.is_none() && !self.is_sampling {
            self.next = Some(Instant::now() + LONG_TASK);
        }
    }
}

impl Agent {
    /// Call it when a slot has been launched, or the server has asked for reports.
    pub(super) fn start_measuring(&mut self) {
        if !self.sampler.is_sampling && self.sampler.base.is_none() && self.needs_intervals() {
            self.sampler.next = Some(Instant::now());
        }
    }

    fn needs_intervals(&self) -> bool {
        self.sampler.reports || self.slots.values().any(|slot| self.is_watched(slot))
    }

    /// Whether only measurement keeps the slot within its request.
    fn is_limited_by_sampling(&self, slot: &Slot) -> bool {
        let grant = &slot.recipe.spec.grant;
        (grant.memory_bytes().is_some() || grant.cpu_limit().is_some()) && !slot.recipe.is_limited(&self.machine)
    }

    fn is_watched(&self, slot: &Slot) -> bool {
        slot.recipe.spec.grant.best_effort || self.is_limited_by_sampling(slot)
    }

    fn launched(&self) -> impl Iterator<Item = (RunnerId, Mark, &Slot)> {
        self.slots.iter().filter_map(|(runner, slot)| Some((*runner, slot.mark?, slot)))
    }

    pub(super) fn measure_if_due(&mut self, now: Instant) {
        if self.sampler.next.take_if(|due| *due <= now).is_none() {
            return;
        }
        let limit = |(_, mark, slot): (_, Mark, &Slot)| Some((mark, slot.recipe.spec.grant.memory_bytes()?));
        let exact_above: Vec<_> = if self.needs_intervals() {
            self.launched().filter_map(limit).collect()
        } else {
            let oldest = self.slots.values().flat_map(Slot::started).min();
            self.sampler.base = None;
            self.sampler.has_long_task = std::mem::replace(&mut self.sampler.oldest_attempt, oldest) == oldest;
            if oldest.is_none() || !self.sampler.has_long_task && !self.sampler.is_glance_due(now) {
                self.sampler.next = oldest.map(|_| now + LONG_TASK);
                return;
            }
            self.launched().map(|(runner, mark, _)| (mark, self.reported_peak(runner))).collect()
        };
        let (agent, cores) = (self.machine.mark, self.cores.all());
        self.sampler.is_sampling = true;
        self.jobs.start(move || JobResult::Sampled(Box::new(Sample::take(agent, &cores, &exact_above))));
    }

    fn reported_peak(&self, runner: RunnerId) -> u64 {
        self.sampler.reported_peaks.get(&runner).copied().unwrap_or(0)
    }

    fn report_peaks(&mut self, sample: &Sample) {
        let used = self.launched().map(|(runner, mark, _)| (runner, sample.memory_of(mark)));
        let risen: Vec<_> = used.filter(|(runner, bytes)| *bytes > self.reported_peak(*runner)).collect();
        self.sampler.reported_peaks.retain(|runner, _| self.slots.contains_key(runner));
        if !risen.is_empty() && self.is_connected() {
            self.sampler.reported_peaks.extend(risen.iter().copied());
            let usage = |(runner, bytes)| (runner, Usage { mem_gb: Amount::from_bytes(bytes), ..Usage::default() });
            self.outbox.send(FromAgent::Peaks(risen.into_iter().map(usage).collect()), Urgency::Soon);
        }
    }

    fn glance(&mut self, sample: Sample) {
        if !self.sampler.is_glance_due(sample.at) {
            return;
        }
        // An interval that spans an idle time would say nothing of the tasks that run now.
        let base = self.sampler.glance.take().filter(|(_, due)| sample.at - *due < GLANCE_INTERVAL);
        base.iter().for_each(|(base, _)| self.close_interval(base, &sample));
        let pause = base.map_or(Duration::ZERO, |_| GLANCE_INTERVAL).max(sample.took * PEAK_PAUSE_FACTOR);
        let due = sample.at + pause;
        self.sampler.glance = Some((sample, due));
    }

    pub(super) fn sampled(&mut self, sample: Sample) {
        if !self.needs_intervals() {
            let pause = LONG_TASK.max(sample.took * PEAK_PAUSE_FACTOR);
            (self.sampler.is_sampling, self.sampler.next, self.sampler.base) =
                (false, Some(Instant::now() + pause), None);
            if self.sampler.has_long_task {
                self.report_peaks(&sample);
            }
            return self.glance(sample);
        }
        let is_watching = self.slots.values().any(|slot| self.is_watched(slot) && slot.is_busy());
        let is_idle = !self.slots.values().any(|slot| self.is_watched(slot));
        let pause = if is_idle { REPORT_INTERVAL } else { SAMPLE_INTERVAL };
        (self.sampler.is_sampling, self.sampler.next) = (false, Some(Instant::now() + pause));
        let stops = if is_watching { self.to_be_stopped(&sample) } else { Vec::new() };
        match self.sampler.base.take() {
            // The server hears of the usage before the stops, so that it does not place more work in the freed room.
            Some(base) if sample.at - base.at >= REPORT_INTERVAL || !stops.is_empty() => {
                self.close_interval(&base, &sample);
                self.sampler.base = Some(sample);
            }
            base => self.sampler.base = base.or(Some(sample)),
        }
        for (runner, cause) in stops {
            self.tell_runner(runner, &ToRunner::StopRunning(cause));
        }
    }

    fn to_be_stopped(&self, sample: &Sample) -> Vec<(RunnerId, Cause)> {
        let busy = || self.launched().filter(|(.., slot)| slot.is_busy());
        let is_over = |(_, mark, slot): &(RunnerId, Mark, &Slot)| {
            self.is_limited_by_sampling(slot)
                && slot.recipe.spec.grant.memory_bytes().is_some_and(|most| sample.memory_of(*mark) > most)
        };
        let mut stops: Vec<_> = busy().filter(is_over).map(|(runner, ..)| (runner, Cause::OutOfMemory)).collect();
        let offered = self.machine.offers(MEMORY).as_bytes();
        let in_slots: u64 = self.launched().map(|(_, mark, _)| sample.memory_of(mark)).sum();
        let free = offered.saturating_sub(in_slots).min(sample.available_bytes);
        if stops.is_empty() && (free as f64) < offered.min(sample.memory_bytes) as f64 * MEMORY_RESERVE {
            let best_effort = busy().filter(|(.., slot)| slot.recipe.spec.grant.best_effort);
            let largest = best_effort.max_by_key(|(_, mark, _)| sample.memory_of(*mark));
            stops.extend(largest.map(|(runner, ..)| (runner, Cause::Preempted)));
        }
        stops
    }

    fn close_interval(&mut self, base: &Sample, sample: &Sample) {
        let cpus = |before: Duration, after: Duration| {
            Amount::from_f64(after.saturating_sub(before).div_duration_f64((sample.at - base.at).max(SAMPLE_INTERVAL)))
        };
        let mut slots = Vec::new();
        for (runner, mark, slot) in self.launched() {
            let cpu = cpus(base.cpu_of(mark), sample.cpu_of(mark));
            let limit = slot.recipe.spec.grant.cpu_limit().filter(|_| self.is_limited_by_sampling(slot));
            if limit.is_some_and(|limit| cpu.as_f64() > limit.as_f64() * CPU_TOLERANCE) {
                lower_priority(sample, mark);
            }
            slots.push((runner, Usage { cpu, mem_gb: Amount::from_bytes(sample.memory_of(mark)) }));
        }
        // An agent that offers only a part of its machine reports only what its slots use.
        let in_slots = |of: fn(&Usage) -> Amount| Amount(slots.iter().map(|(_, usage)| of(usage).0).sum());
        let has_all_cores = self.machine.offers(CPU) >= Amount::whole(self.cores.all().len() as u64);
        let has_all_memory = self.machine.offers(MEMORY) >= Amount::from_bytes(sample.memory_bytes);
        let taken = Amount::from_bytes(sample.memory_bytes.saturating_sub(sample.available_bytes));
        let host = Usage {
            cpu: if has_all_cores { cpus(base.busy, sample.busy) } else { in_slots(|usage| usage.cpu) },
            mem_gb: if has_all_memory { taken } else { in_slots(|usage| usage.mem_gb) },
        };
        if self.sampler.reports && self.is_connected() {
            self.outbox.send(FromAgent::Usage { host, slots }, Urgency::Now);
        } else if self.is_connected() && self.slots.values().any(Slot::is_busy) {
            self.outbox.send(FromAgent::Usage { host, slots: Vec::new() }, Urgency::Soon);
        }
    }
}

/// Gives a slot's tasks the lowest CPU priority. The runner keeps its own, so the next task starts at the usual one.
fn lower_priority(sample: &Sample, slot: Mark) {
    let is_in_slot = |pid| sample.processes_of(slot).any(|process| Some(process.pid) == pid);
    for process in sample.processes_of(slot).filter(|process| is_in_slot(process.parent)) {
        // A thread may have ended since.
        crate::processes::threads(process.pid)
            .for_each(|thread| _ = rustix::process::setpriority_process(Some(thread), LOWEST_PRIORITY));
    }
}
