//! The guard's thread. It looks at the free memory the more often the less is left, and at the slots now and then.

use super::brake::{Brake, signal};
use super::census::Census;
use super::victims::{self, Contender};
use super::{Reading, Shared, WatchedSlot, lock, reserve_of};
use crate::cgroups::MemoryLimit;
use crate::sample::{machine_memory, thread_time};
use rustix::process::{Pid, Signal};
use scalebox_model::{Amount, HostMemory, LEAST_LEARNED_MEMORY, RunnerId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// About the fastest that one CPU fills fresh memory, in bytes a second.
const FILL_RATE: f64 = 4e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// Between two censuses, while tasks run whose memory is learned and while none does.
const CENSUS_PAUSE: Duration = Duration::from_millis(200);
const IDLE_PAUSE: Duration = Duration::from_secs(2);
/// The pause is at least this many times what a census costs.
const CENSUS_PAUSE_FACTOR: u32 = 100;
/// Tasks are paused when they would fill the host within this time. While some are, one goes on at each step.
const BRAKING_TIME: Duration = Duration::from_millis(100);
const RELEASE_STEP: Duration = Duration::from_millis(3);
/// Tasks stay paused no longer than this while the victims use their grace.
const LONGEST_HALT: Duration = Duration::from_millis(200);
/// After a stop the rest are still growing, so the memory that it has freed is not offered for this long.
const SETTLING_TIME: Duration = Duration::from_millis(500);
/// The server hears of changes by this part.
const NEWS_DIVISOR: u64 = 100;
/// It must get a CPU while tasks keep all of them busy. Only a privileged agent is allowed that.
const NICENESS: i32 = -15;

/// What the kernel would give out before it killed something: of the machine, or under the agent's cgroup.
struct Gauge {
    total: u64,
    limit: Option<MemoryLimit>,
}

impl Gauge {
    fn find() -> Self {
        let (installed, _) = machine_memory();
        let limit = MemoryLimit::find().filter(|limit| limit.bytes < installed);
        Self { total: limit.as_ref().map_or(installed, |limit| limit.bytes), limit }
    }

    fn free(&self) -> u64 {
        machine_memory().1.min(self.limit.as_ref().and_then(MemoryLimit::free_bytes).unwrap_or(self.total))
    }
}

pub(super) struct Watch {
    shared: Arc<Mutex<Shared>>,
    deliver: Box<dyn Fn(Reading) + Send>,
    gauge: Gauge,
    census: Census,
    /// By runner, at the last listing.
    families: HashMap<Pid, Vec<Pid>>,
    brake: Brake,
    braked: Option<Instant>,
    /// When the gauge was last read, and what it said.
    last_look: (Instant, u64),
    /// The host's `mem_gb`, or what the kernel would give if that is less.
    total: u64,
    /// At the last census: what the slots had left of `total`, and what the gauge said.
    unused: u64,
    free_at_census: u64,
    next_census: Instant,
    /// A shortage that stopping tasks cannot help is looked into again only below this.
    helpless_above: Option<u64>,
    /// Victims lose their grace once the gauge has fallen below this.
    kill_below: u64,
    last_stop: Option<Instant>,
}

impl Watch {
    pub fn new(shared: Arc<Mutex<Shared>>, deliver: Box<dyn Fn(Reading) + Send>) -> Self {
        let gauge = Gauge::find();
        Self {
            shared,
            deliver,
            census: Census::default(),
            families: HashMap::new(),
            brake: Brake::default(),
            braked: None,
            last_look: (Instant::now(), 0),
            total: gauge.total,
            unused: gauge.total,
            free_at_census: 0,
            gauge,
            next_census: Instant::now(),
            helpless_above: None,
            kill_below: 0,
            last_stop: None,
        }
    }

    pub fn run(mut self) {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        let cpus = std::thread::available_parallelism().map_or(1, usize::from) as f64;
        let mut was_active = false;
        loop {
            let mut shared = lock(&self.shared);
            let has_tasks = shared.slots.values().any(|slot| slot.learning.is_some() && slot.task.is_some());
            let is_active = std::mem::take(&mut shared.has_news) || has_tasks || self.brake.is_on();
            let is_unreported = shared.reported.is_none();
            (shared.is_asleep, self.total) = (!is_active, shared.offered_bytes.min(self.gauge.total));
            drop(shared);
            if is_unreported || !std::mem::replace(&mut was_active, is_active) && is_active {
                self.next_census = self.next_census.min(Instant::now() + CENSUS_PAUSE / 4);
            }
            let free = self.look(is_active);
            let until_census = self.next_census.saturating_duration_since(Instant::now());
            let until_danger = Duration::from_secs_f64(free as f64 / 2.0 / (FILL_RATE * cpus));
            let pause = if is_active { until_census.min(until_danger) } else { until_census };
            let pause = if self.brake.is_on() { pause.min(RELEASE_STEP) } else { pause };
            std::thread::park_timeout(pause.max(SHORTEST_PAUSE));
        }
    }

    /// Gives what the gauge says.
    fn look(&mut self, is_active: bool) -> u64 {
        let (free, reserve) = (self.gauge.free(), reserve_of(self.total));
        if free < 2 * reserve {
            lock(&self.shared).last_shortage = Some(Instant::now());
        }
        if free < self.kill_below {
            self.kill_victims();
        }
        self.helpless_above.take_if(|_| free >= reserve);
        if is_active && free < self.helpless_above.unwrap_or(reserve) {
            self.relieve();
            self.brake.release_one();
            return self.gauge.free();
        }
        if is_active {
            self.steer(free);
        }
        // On a host that offers only a part of its machine, a fall of the gauge may be the slots' growth.
        let may_be_short = self.total < self.gauge.total
            && self.free_at_census.saturating_sub(free) > self.unused.saturating_sub(reserve).max(reserve);
        if Instant::now() >= self.next_census || is_active && may_be_short {
            let (slots, began) = (self.slots(), thread_time());
            self.list_processes(&slots);
            if self.take_census(&slots, is_active && free >= reserve) {
                let pause = if is_active { CENSUS_PAUSE } else { IDLE_PAUSE };
                self.next_census = Instant::now() + pause.max((thread_time() - began) * CENSUS_PAUSE_FACTOR);
                // A shortage of the machine's own memory is for `relieve`.
                self.report(self.unused < reserve || self.helpless_above.is_some());
            }
        }
        free
    }

    fn slots(&self) -> Vec<(RunnerId, WatchedSlot)> {
        lock(&self.shared).slots.iter().map(|(runner, slot)| (*runner, slot.clone())).collect()
    }

    fn list_processes(&mut self, slots: &[(RunnerId, WatchedSlot)]) {
        if !slots.is_empty() {
            self.families = self.census.families(slots.iter().map(|(_, slot)| slot.runner_pid));
        }
    }

    /// Call it once the processes of these slots are listed. Says whether it is whole. One that `yields` is given up when memory runs short meanwhile.
    fn take_census(&mut self, slots: &[(RunnerId, WatchedSlot)], yields: bool) -> bool {
        let is_in_a_hurry = || yields && self.gauge.free() < reserve_of(self.total);
        let mut used = 0;
        for (runner, WatchedSlot { runner_pid, task, .. }) in slots {
            let Some(found) = self.census.measure(*runner_pid, &self.families[runner_pid], &is_in_a_hurry) else {
                return false;
            };
            used += found.bytes;
            if let Some(slot) = lock(&self.shared).slots.get_mut(runner) {
                (slot.bytes, slot.peak_bytes) = (found.bytes, slot.peak_bytes.max(found.bytes));
                slot.mapped_bytes = slot.mapped_bytes.max(task.map(|_| found.mapped_bytes));
            }
        }
        (self.unused, self.free_at_census) = (self.total.saturating_sub(used), self.gauge.free());
        true
    }

    /// Tells what the last census has found, if that is news. Says whether it has named victims.
    fn report(&mut self, may_stop: bool) -> bool {
        let (mut shared, free) = (lock(&self.shared), self.unused.min(self.free_at_census));
        let mut victims = Vec::new();
        for runner in if may_stop { victims::choose(contenders(&shared), self.total, free) } else { Vec::new() } {
            let slot = shared.slots.get_mut(&runner).expect("it was just chosen");
            slot.victim = slot.task.map(|task| task.attempt);
            victims.extend(slot.victim.map(|attempt| (runner, attempt)));
        }
        let has_victims = !victims.is_empty();
        if has_victims {
            self.last_stop = Some(Instant::now());
            self.kill_below = self.free_at_census.min(reserve_of(self.total)) / 4 * 3;
        }
        let (mut room, mut in_other_tasks, mut tasks) = (0, 0, Vec::new());
        for (runner, slot) in &mut shared.slots {
            match slot.learning {
                Some(_) => room += if slot.is_ending() { 0 } else { slot.bytes },
                None => in_other_tasks += slot.task.map_or(0, |_| slot.bytes),
            }
            let known = (slot.reported_bytes + slot.reported_bytes / NEWS_DIVISOR).max(LEAST_LEARNED_MEMORY.as_bytes());
            if slot.learning.is_some() && slot.task.is_some() && slot.peak_bytes > known {
                slot.reported_bytes = slot.peak_bytes;
                tasks.push((*runner, Amount::from_bytes(slot.peak_bytes)));
            }
        }
        let is_settling = self.last_stop.is_some_and(|time| time.elapsed() < SETTLING_TIME);
        let host = HostMemory {
            total: Amount::from_bytes(self.total),
            room: Amount::from_bytes(room + if is_settling { 0 } else { free }),
            has_other_tasks: in_other_tasks > self.total / NEWS_DIVISOR,
        };
        let is_known = |old: HostMemory| {
            old.room.0.abs_diff(host.room.0) <= host.total.0 / NEWS_DIVISOR
                && HostMemory { room: host.room, ..old } == host
        };
        if has_victims || !tasks.is_empty() || !shared.reported.is_some_and(is_known) {
            shared.reported = Some(host);
            (self.deliver)(Reading { host, tasks, victims });
        }
        has_victims
    }

    /// Pauses the tasks that may be stopped. The processes of the last listing come first, since a new one takes time.
    fn pause_tasks(&mut self, slots: &[(RunnerId, WatchedSlot)]) {
        for is_fresh in [false, true] {
            if is_fresh {
                self.list_processes(slots);
            }
            for (_, slot) in slots.iter().filter(|(_, slot)| slot.may_be_stopped() && !slot.is_ending()) {
                if let Some((seniority, family)) = slot.seniority().zip(self.families.get(&slot.runner_pid)) {
                    self.brake.pause(seniority, slot, family);
                }
            }
        }
    }

    /// Pauses all but the oldest task when the host would be full in a moment. They go on one by one as growth slows.
    fn steer(&mut self, free: u64) {
        let (then, was_free) = std::mem::replace(&mut self.last_look, (Instant::now(), free));
        let rate = was_free.saturating_sub(free) as f64 / then.elapsed().as_secs_f64();
        if rate * BRAKING_TIME.as_secs_f64() <= free as f64 {
            self.brake.release_one();
        } else if self.braked.is_none_or(|time| time.elapsed() > 3 * RELEASE_STEP) {
            self.pause_tasks(&self.slots());
            self.brake.release_one();
            (self.last_look, self.braked) = ((Instant::now(), self.gauge.free()), Some(Instant::now()));
        }
    }

    /// For a shortage in which the kernel would soon kill something.
    fn relieve(&mut self) {
        let (slots, reserve) = (self.slots(), reserve_of(self.total));
        self.pause_tasks(&slots);
        self.take_census(&slots, false);
        let ends = self.report(true).then(|| Instant::now() + LONGEST_HALT);
        let has_victims = |watch: &Self| lock(&watch.shared).slots.values().any(WatchedSlot::is_ending);
        while ends.is_some_and(|end| Instant::now() < end) && has_victims(self) {
            match self.gauge.free() {
                free if free < self.kill_below => self.kill_victims(),
                _ => std::thread::sleep(SHORTEST_PAUSE),
            }
        }
        let free = self.gauge.free();
        (self.helpless_above, self.last_look) = ((free < reserve).then_some(free - free / 4), (Instant::now(), free));
    }

    /// For victims whose grace the host cannot afford.
    fn kill_victims(&mut self) {
        let slots = self.slots();
        for is_fresh in [false, true] {
            if is_fresh {
                self.list_processes(&slots);
            }
            for (_, slot) in slots.iter().filter(|(_, slot)| slot.is_ending()) {
                self.families.get(&slot.runner_pid).inspect(|family| drop(signal(slot, family, Signal::KILL)));
            }
        }
        self.kill_below = 0;
    }
}

fn contenders(shared: &Shared) -> Vec<Contender> {
    let contender = |(&runner, slot): (&RunnerId, &WatchedSlot)| {
        let (bytes, may_be_stopped, is_ending) = (slot.bytes, slot.may_be_stopped(), slot.is_ending());
        Some(Contender { runner, seniority: slot.seniority()?, bytes, may_be_stopped, is_ending })
    };
    shared.slots.iter().filter_map(contender).collect()
}
