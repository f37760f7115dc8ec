//! Gangs of several sizes among single tasks, in stages that compete. Each needs no more than the hosts have in all, so
//! two that waited for each other would show as work that never ends.

use super::{AppPlan, Workload};
use crate::network::Network;
use crate::script::{Run, Step, Way, header};
use scalebox_model::*;

struct Gangs {
    stages: usize,
    /// Members take a quarter of a CPU and 2 GiB, so any host holds three beside a service.
    most_members: usize,
}

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    let gangs = Gangs { stages: net.rng.usize(1..4), most_members: (3 * plan.hosts.len()).min(8) };
    for stage in 0..gangs.stages {
        let module = plan.add_module(net, &stage.to_string(), DistMode::Default);
        (module.launch.resident, module.slots.rules) = (None, Vec::new());
        module.needs = Needs {
            resources: [(CPU.into(), Amount::from_f64(0.25)), (MEMORY.into(), Amount::whole(2))].into(),
            gang: net.rng.bool().then_some(2),
            max_per_host: net.one_in(4).then_some(3),
            priority: [0, 0, 10][net.rng.usize(..3)],
            ..Needs::default()
        };
        if net.one_in(4) {
            module.needs.resources.remove(MEMORY);
            module.settings.insert(super::USES_GB.into(), "3".into());
        }
    }
    for item in 0..net.rng.usize(3..14) {
        let (first, body) = (net.rng.usize(..gangs.stages), format!("i{item}"));
        plan.start(&first.to_string(), &body, gangs.headers(first, &body));
        (first..gangs.stages).for_each(|stage| plan.expect_counted(&stage.to_string(), &body));
    }
    Box::new(gangs)
}

impl Gangs {
    fn headers(&self, stage: usize, body: &str) -> Headers {
        let pick = 7 * stage + body.bytes().map(usize::from).sum::<usize>();
        let members = [None, Some(1), Some(self.most_members), Some(1), Some(3)][pick % 5];
        let limit = [Some(3), Some(60), Some(600), None][pick % 4];
        let members = members.map(|members| header(GANG_HEADER, members));
        members.into_iter().chain(limit.map(|seconds| header(MAX_SECONDS_HEADER, seconds))).flatten().collect()
    }
}

impl Workload for Gangs {
    fn script(&self, run: &mut Run) -> Step {
        let next = run.slot.module_name.parse::<usize>().expect("a stage's number") + 1;
        run.count()?;
        if next < self.stages {
            run.send(Way::Deferred, &next.to_string(), &run.body(), self.headers(next, &run.body()))?;
        }
        Ok(())
    }
}
