//! Equal apps with long backlogs for the same CPUs, and perhaps one that comes later and needs a whole host's.

use super::{AppPlan, Workload};
use crate::network::Network;
use crate::script::{Run, Step};
use scalebox_engine::{MILLISECOND, Micros, SECOND};
use scalebox_model::*;

const MODULE: &str = "work";
const LATECOMER_TASKS: u64 = 3;

#[derive(Clone)]
pub struct Contest {
    /// The apps below this number are the equal ones.
    pub equals: usize,
    has_latecomer: bool,
    /// Each slot takes all of a host's devices, so a turn means stopping one slot and starting another.
    takes_devices: bool,
    pub task_time: Micros,
    /// How many of the equal apps' tasks can run at once.
    pub width: u64,
    most_cpus: u64,
}

impl Contest {
    pub fn new(net: &mut Network, cpus: &[u64]) -> Self {
        let (takes_devices, total) = (net.one_in(4), cpus.iter().sum());
        // Tasks that are short enough to be prefetched make a seed long, unless it has few CPUs.
        let task_ms = if takes_devices { 400 } else { [if total < 3 { 15 } else { 60 }, 100, 300][net.rng.usize(..3)] };
        Self {
            equals: net.rng.usize(2..5),
            has_latecomer: !takes_devices && net.one_in(3),
            takes_devices,
            task_time: task_ms * MILLISECOND,
            width: if takes_devices { cpus.len() as u64 } else { total },
            most_cpus: cpus.iter().copied().max().expect("there is a host"),
        }
    }

    pub fn apps(&self) -> usize {
        self.equals + usize::from(self.has_latecomer)
    }

    /// The running time, on each CPU, in which every equal app should have had several turns.
    pub fn window(&self) -> Micros {
        let turn = if self.takes_devices { SECOND + self.task_time } else { self.task_time.max(100 * MILLISECOND) };
        4 * turn * self.equals as u64
    }

    /// The running time, on each CPU, that others may have while an app waits and starts nothing.
    pub fn longest_wait(&self) -> Micros {
        self.window() + SECOND
    }

    /// An app with fewer unstarted tasks than this may be unable to use its share.
    pub fn backlog(&self) -> u64 {
        4 * self.width
    }

    pub fn generate(&self, number: usize, plan: &mut AppPlan) -> Box<dyn Workload> {
        let module = plan.add_plain_module(MODULE);
        let length = self.window() * 3 / 2 + if self.has_latecomer { self.longest_wait() } else { 0 };
        let mut tasks = length * self.width / self.task_time / self.equals as u64 + self.backlog();
        if number >= self.equals {
            (tasks, module.needs.resources) = (LATECOMER_TASKS, [(CPU.into(), Amount::whole(self.most_cpus))].into());
        } else if self.takes_devices {
            module.needs.resources = [(GPU.into(), Amount::whole(2))].into();
        }
        for body in (0..tasks).map(|item| format!("i{item}")) {
            plan.start(MODULE, &body, Headers::new());
            plan.expect(MODULE, &body);
        }
        plan.steady_run = Some(self.task_time);
        Box::new(self.clone())
    }
}

impl Workload for Contest {
    fn script(&self, _run: &mut Run) -> Step {
        Ok(())
    }
}
