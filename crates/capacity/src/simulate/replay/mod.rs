//! One run of a scenario through a cell, event by event.

mod gangs;
mod holds;
mod outcome;
mod queue;

use super::Scenario;
use super::ledger::Ledger;
use super::metrics::{FailureOutcome, Survival, Timeline, seconds};
use crate::{Destination, Item};
use holds::Holds;
use outcome::{HostsUsed, Record};
use queue::Queue;
use rustc_hash::FxHashMap;
use scalebox_model::HostId;
use scalebox_placement::{Cell, ClaimId, Placement, Policy, Request, Shape};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

/// After a change in use, a reservation is measured at these times, by the last of which it has settled.
const MEASURED_AFTER_MS: [u64; 9] = [0, 2_000, 5_000, 10_000, 20_000, 30_000, 60_000, 120_000, 300_000];

/// At equal times they happen in this order. `run` counts an item's starts, so that an old run's events do nothing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    End {
        item: usize,
        run: u32,
    },
    Measure {
        item: usize,
        run: u32,
        sample: usize,
        tick: usize,
    },
    /// Those that are on a host already come first.
    Arrive {
        is_new: bool,
        item: usize,
    },
    Schedule,
    Fail(usize),
}

pub(super) struct Replay<'a> {
    scenario: &'a Scenario,
    items: &'a [Item],
    cell: Cell,
    /// The workload's position of each host of the cell, by id, and the reverse.
    hosts: Vec<usize>,
    host_ids: Vec<Option<HostId>>,
    shapes: Vec<Shape>,
    shape_of: Vec<usize>,
    ledger: Ledger<'a>,
    events: BinaryHeap<Reverse<(u64, Event)>>,
    now: u64,
    queue: Queue,
    holds: Holds,
    records: Vec<Record>,
    hosts_used: HostsUsed,
    peak_allocated: Vec<i128>,
    failures: Vec<FailureOutcome>,
    timeline: Option<Timeline>,
    decisions: u64,
}

fn claim(item: usize) -> ClaimId {
    ClaimId(item as u64)
}

impl<'a> Replay<'a> {
    /// Uses only `hosts`, and prefers the earlier of equal ones.
    pub fn new(scenario: &'a Scenario, policy: Policy, hosts: Vec<usize>) -> Self {
        let (items, mut cell) = (&scenario.workload.items, Cell::new(policy));
        let (mut shapes, mut numbers) = (Vec::new(), FxHashMap::default());
        let shape_of = |(at, item): (usize, &Item)| {
            *numbers.entry(Arc::as_ptr(&item.request)).or_insert_with(|| {
                // A group that no rule counts would only make equal hosts look different.
                let group = item.request.group.clone().filter(|_| scenario.problem.rule(at).group.is_some());
                shapes.push(cell.shape(&Request { group, ..Request::clone(&item.request) }));
                shapes.len() - 1
            })
        };
        let shape_of = items.iter().enumerate().map(shape_of).collect();
        let mut host_ids = vec![None; scenario.workload.hosts.len()];
        for (id, host) in (0..).map(HostId).zip(&hosts) {
            cell.set_host(id, scenario.workload.hosts[*host].clone());
            host_ids[*host] = Some(id);
        }
        Self {
            scenario,
            items,
            cell,
            hosts,
            host_ids,
            shapes,
            shape_of,
            ledger: Ledger::new(scenario),
            events: BinaryHeap::new(),
            now: 0,
            queue: Queue::default(),
            holds: Holds::new(items),
            records: items.iter().map(Record::new).collect(),
            hosts_used: HostsUsed::default(),
            peak_allocated: vec![0; scenario.problem.width()],
            failures: Vec::new(),
            timeline: None,
            decisions: 0,
        }
    }

    /// Whether every request starts on arrival and is never evicted, if no host fails.
    pub fn holds_all(mut self) -> bool {
        self.play(false, |replay| replay.queue.has_failed_someone());
        !self.queue.has_failed_someone()
    }

    fn play(&mut self, with_failures: bool, stop: impl Fn(&Self) -> bool) {
        let mut arrivals: Vec<(u64, Event)> = (self.items.iter().enumerate())
            .filter(|(_, item)| item.rank == 0)
            .map(|(at, item)| (item.arrive_ms.unwrap_or(0), Event::Arrive { is_new: item.host.is_none(), item: at }))
            .collect();
        arrivals.sort_unstable();
        let mut arrivals = arrivals.into_iter().peekable();
        if with_failures {
            let failures = self.scenario.failures.iter().enumerate();
            self.events.extend(failures.map(|(at, failure)| Reverse((failure.at_ms, Event::Fail(at)))));
        }
        while !stop(self) {
            let arrival = arrivals.next_if(|arrival| self.events.peek().is_none_or(|Reverse(next)| arrival < next));
            match arrival.or_else(|| self.events.pop().map(|Reverse(next)| next)) {
                Some((at, event)) => self.on_event(at, event),
                None if self.give_up_hold() => {}
                None => return,
            }
        }
    }

    fn on_event(&mut self, at: u64, event: Event) {
        if let Event::End { item, run } | Event::Measure { item, run, .. } = event
            && !self.records[item].is_in_run(run)
        {
            return;
        }
        if let Some(timeline) = &mut self.timeline {
            timeline.sample_until(if self.scenario.timed { at } else { self.decisions + 1 }, &self.ledger);
        }
        self.now = at;
        match event {
            Event::End { item, .. } => self.members(item).for_each(|member| self.stop(member)),
            Event::Measure { item, run, sample, tick } => self.measure(item, run, sample, tick),
            Event::Arrive { item, .. } => self.arrive(item),
            Event::Schedule => self.schedule(),
            Event::Fail(failure) => self.fail(failure),
        }
        self.ledger.check_gangs_are_whole();
    }

    fn members(&self, item: usize) -> std::ops::Range<usize> {
        self.scenario.workload.gang_of(item)
    }

    fn shape(&self, item: usize) -> &Shape {
        &self.shapes[self.shape_of[item]]
    }

    fn arrive(&mut self, item: usize) {
        self.records[item].since_ms = self.now;
        let present = self.items[item].host.and_then(|host| self.host_ids[host]);
        let shape = &self.shapes[self.shape_of[item]];
        match present.and_then(|host| self.cell.place_among(claim(item), shape, [host])) {
            Some(placement) => {
                self.decisions += 1;
                self.start(item, vec![placement]);
            }
            None => self.submit(item),
        }
    }

    /// `placements` are those of its members.
    fn start(&mut self, item: usize, placements: Vec<Placement>) {
        let hosts: Vec<_> = placements.iter().map(|placement| placement.host).collect();
        self.members(item).zip(placements).for_each(|(member, placement)| self.start_member(member, placement));
        if !self.scenario.timed && self.scenario.usage.contains_key(&item) {
            hosts.into_iter().for_each(|host| self.relieve_memory(host));
        }
    }

    fn start_member(&mut self, item: usize, placement: Placement) {
        let destination = Destination { host: self.hosts[placement.host.0 as usize], devices: placement.devices };
        self.ledger.add(item, &destination);
        self.hosts_used.change(self.items[item].request.priority, destination.host, 1, self.ledger.packing.hosts_used);
        self.peak_allocated.iter_mut().zip(&self.ledger.allocated).for_each(|(peak, now)| *peak = (*now).max(*peak));
        let run = self.records[item].start(destination, self.now);
        if let Some(run_ms) = self.items[item].run_ms.filter(|_| self.items[item].rank == 0) {
            self.events.push(Reverse((self.now + run_ms, Event::End { item, run })));
        }
        match self.scenario.usage.get(&item) {
            Some(samples) if self.scenario.timed => {
                self.events.push(Reverse((self.now + samples[0].0, Event::Measure { item, run, sample: 0, tick: 0 })));
            }
            Some(samples) => {
                // With no times, the reservation settles at once on the highest use.
                let mut peak = samples[0].1.clone();
                for (name, used) in samples.iter().flat_map(|(_, used)| used) {
                    peak.entry(name.clone()).and_modify(|most| *most = (*used).max(*most)).or_insert(*used);
                }
                self.cell.record_usage(claim(item), &peak, u64::MAX);
            }
            None => {}
        }
    }

    fn stop(&mut self, item: usize) {
        let destination = self.records[item].stop(self.now);
        self.ledger.remove(item, destination);
        self.hosts_used.change(self.items[item].request.priority, destination.host, -1, 0);
        let freed = self.cell.release(claim(item));
        self.wake(freed.map(|placement| placement.host));
    }

    /// Stops these items before they have finished, and the rest of their gangs. Gives the requests, whose runs start
    /// again from nothing.
    fn interrupt(&mut self, items: impl Iterator<Item = usize>, preempted: bool) -> Vec<usize> {
        let mut requests: Vec<_> = items.map(|item| self.members(item).start).collect();
        requests.sort_unstable();
        requests.dedup();
        for &request in &requests {
            for member in self.members(request) {
                self.records[member].lose_run(self.now, preempted);
                self.stop(member);
            }
        }
        requests
    }

    fn measure(&mut self, item: usize, run: u32, sample: usize, tick: usize) {
        let samples = &self.scenario.usage[&item];
        let elapsed_ms = MEASURED_AFTER_MS[tick] - MEASURED_AFTER_MS[tick.saturating_sub(1)];
        self.cell.record_usage(claim(item), &samples[sample].1, elapsed_ms);
        let next_tick = MEASURED_AFTER_MS.get(tick + 1).map(|after| (samples[sample].0 + after, sample, tick + 1));
        let next_sample = samples.get(sample + 1).map(|(at_ms, _)| (*at_ms, sample + 1, 0));
        if let Some((at_ms, sample, tick)) = next_tick.into_iter().chain(next_sample).min() {
            self.events
                .push(Reverse((self.records[item].since_ms + at_ms, Event::Measure { item, run, sample, tick })));
        }
        let host = self.cell.placement(claim(item)).expect("a running request").host;
        self.relieve_memory(host);
        self.wake(Some(host));
    }

    fn relieve_memory(&mut self, host: HostId) {
        let victims = self.cell.relieve_memory(host);
        self.evict(&victims);
    }

    fn evict(&mut self, victims: &[ClaimId]) {
        let requests = self.interrupt(victims.iter().map(|victim| victim.0 as usize), true);
        requests.into_iter().for_each(|request| self.submit(request));
        self.queue.evicted |= !victims.is_empty();
    }

    fn fail(&mut self, failure: usize) {
        let failure = &self.scenario.failures[failure];
        let lost: Vec<HostId> = failure.hosts.iter().filter_map(|host| self.host_ids[*host].take()).collect();
        let (mut groups, mut displaced) = (BTreeMap::<String, Survival>::new(), Vec::new());
        for (item, host) in self.ledger.packing.host_of.iter().enumerate().filter_map(|(at, host)| Some((at, (*host)?)))
        {
            let survives = self.host_ids[host].is_some();
            displaced.extend((!survives).then_some(item));
            if let Some(group) = &self.items[item].request.group {
                let survival = groups.entry(group.name.clone()).or_default();
                survival.replicas += 1;
                survival.survived += usize::from(survives);
            }
        }
        let mut displaced = self.interrupt(displaced.into_iter(), false);
        if self.holds.is_on_any(&lost) {
            self.drop_hold();
        }
        for host in &lost {
            self.cell.remove_host(*host);
        }
        displaced.sort_by_key(|item| Reverse(self.items[*item].request.priority));
        displaced.iter().for_each(|item| self.submit(*item));
        let (target, at_s) = (failure.target.clone(), seconds(self.now));
        self.failures.push(FailureOutcome {
            target,
            at_s,
            hosts_lost: lost.len(),
            requests_displaced: displaced.len(),
            groups,
        });
    }
}
