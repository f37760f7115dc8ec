//! Producers push values and consumers pull them. Each value must come out exactly once.

use super::{AppPlan, Workload, any_way};
use crate::network::Network;
use crate::script::{Run, Step, Way};
use scalebox_model::{DistMode, Headers};
use scalebox_protocol::{Change, Reply, SharedChange};

struct Queue {
    name: String,
    way: Way,
}

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    for name in ["push", "pull", "sink"] {
        plan.add_module(net, name, DistMode::Default);
    }
    for item in (0..net.rng.usize(2..8)).map(|item| format!("i{item}")) {
        plan.start("push", &item, Headers::new());
        ["push", "pull", "sink"].into_iter().for_each(|module| plan.expect(module, &item));
    }
    Box::new(Queue { name: format!("queue{}", plan.spec.name), way: any_way(net) })
}

impl Workload for Queue {
    fn script(&self, run: &mut Run) -> Step {
        let (queue, value) = (self.name.clone(), run.body());
        match run.slot.module_name.as_str() {
            "push" => {
                run.call(Change::Shared(SharedChange::Push { queue, value, priority: 0.0 }))?;
                run.send(self.way, "pull", &run.body(), Headers::new())
            }
            "pull" => match run.call(Change::Shared(SharedChange::Pull { queue }))? {
                Reply::Text(value) => run.send(self.way, "sink", &value, Headers::new()),
                other => panic!("a pull was answered with {other:?}"),
            },
            _ => Ok(()),
        }
    }
}
