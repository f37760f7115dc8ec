//! The simulator's own books. They check every placement that the cell makes, and measure the cluster.

use super::Scenario;
use crate::Destination;
use crate::packing::Packing;
use crate::problem::{ONE, within};
use rustc_hash::FxHashMap;
use scalebox_placement::{CPU, MEMORY};

/// Requests against which free resources are tested for being stranded.
const SAMPLED_REQUESTS: usize = 128;

pub(super) struct Ledger<'a> {
    scenario: &'a Scenario,
    pub packing: Packing<'a>,
    /// By host and device.
    device_free: Vec<Vec<i64>>,
    /// By resource, over all hosts.
    pub allocated: Vec<i128>,
    pub capacity: Vec<i128>,
    /// By member 0, how many members run of each gang that runs only in part.
    partial_gangs: FxHashMap<usize, i64>,
}

impl<'a> Ledger<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let problem = &scenario.problem;
        let hosts = || (0..problem.hosts()).map(|host| problem.capacity(host));
        Self {
            scenario,
            packing: Packing::new(problem),
            device_free: hosts().map(|capacity| vec![ONE; (problem.gpu_of(capacity) / ONE) as usize]).collect(),
            partial_gangs: FxHashMap::default(),
            allocated: vec![0; problem.width()],
            capacity: (0..problem.width()).map(|at| hosts().map(|capacity| i128::from(capacity[at])).sum()).collect(),
        }
    }

    /// Panics if the destination breaks a rule or overfills the host.
    pub fn add(&mut self, item: usize, destination: &Destination) {
        let (problem, items) = (&self.scenario.problem, &self.scenario.workload.items);
        let name = &items[item].name;
        assert!(self.packing.rules_allow(item, destination.host, &[]), "{name} breaks a constraint");
        self.packing.add(item, destination.host);
        self.count(item, destination, 1);
        for (at, free) in self.packing.free(destination.host).iter().enumerate().filter(|(_, free)| **free < 0) {
            let best_effort =
                self.packing.on[destination.host].iter().filter(|other| items[**other].request.best_effort);
            let lent: i64 = best_effort.map(|other| problem.size(*other)[at]).sum();
            let reclaimable = [CPU, MEMORY].contains(&problem.resources[at].as_str());
            assert!(reclaimable && free + lent >= 0, "{name} overfills its host");
        }
        let gpu = problem.gpu_of(problem.size(item));
        assert_eq!(destination.devices.len() as i64 * gpu.min(ONE), gpu, "{name} has the wrong number of devices");
        assert!(self.device_free[destination.host].iter().all(|free| *free >= 0), "{name} overfills a device");
    }

    pub fn remove(&mut self, item: usize, destination: &Destination) {
        self.packing.remove(item);
        self.count(item, destination, -1);
    }

    /// For the moment between two events.
    pub fn check_gangs_are_whole(&self) {
        if let Some(first) = self.partial_gangs.keys().next() {
            panic!("{} runs in part", self.scenario.workload.items[*first].name);
        }
    }

    fn count(&mut self, item: usize, destination: &Destination, sign: i64) {
        let gang = self.scenario.workload.gang_of(item);
        if gang.len() > 1 {
            let running = self.partial_gangs.remove(&gang.start).unwrap_or(0) + sign;
            self.partial_gangs.extend((running % gang.len() as i64 != 0).then_some((gang.start, running)));
        }
        let (problem, size) = (&self.scenario.problem, self.scenario.problem.size(item));
        self.allocated.iter_mut().zip(size).for_each(|(sum, size)| *sum += i128::from(sign * size));
        for device in &destination.devices {
            self.device_free[destination.host][*device as usize] -= sign * problem.gpu_of(size).min(ONE);
        }
    }

    /// By resource, amounts as shares of what all the hosts have.
    pub fn shares(&self, amounts: impl Iterator<Item = f64>) -> Vec<f64> {
        amounts.zip(&self.capacity).map(|(amount, capacity)| amount / (*capacity).max(1) as f64).collect()
    }

    pub fn allocation(&self) -> Vec<f64> {
        self.shares(self.allocated.iter().map(|amount| *amount as f64))
    }

    /// What is free on hosts in use, weighted by the chance that a request which wants it does not fit there.
    pub fn stranded(&self) -> Vec<f64> {
        let problem = &self.scenario.problem;
        let mut rng = fastrand::Rng::with_seed(0);
        let sample = rng.choose_multiple(0..problem.items(), SAMPLED_REQUESTS);
        let wanting = |at: usize| sample.iter().filter(|item| problem.size(**item)[at] > 0).count().max(1) as f64;
        let mut lost = vec![0.0; problem.width()];
        for host in (0..problem.hosts()).filter(|host| !self.packing.on[*host].is_empty()) {
            let (free, devices) = (self.packing.free(host), &self.device_free[host]);
            for size in sample.iter().map(|item| problem.size(*item)) {
                let gpu = problem.gpu_of(size);
                let usable = || devices.iter().filter(|free| **free >= gpu.min(ONE));
                let fits = within(size, free) && usable().count() as i64 * ONE >= gpu;
                for at in (0..size.len()).filter(|at| size[*at] > 0) {
                    lost[at] += match fits {
                        false => free[at].max(0),
                        true if problem.gpu == Some(at) => free[at] - usable().sum::<i64>(),
                        true => 0,
                    } as f64;
                }
            }
        }
        self.shares(lost.iter().enumerate().map(|(at, lost)| lost / wanting(at)))
    }
}
