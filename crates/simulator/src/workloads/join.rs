//! The usual join: split, let each part decrement a semaphore under a lock, and emit the merge task at zero.

use super::{AppPlan, Workload, any_way};
use crate::Focus;
use crate::network::Network;
use crate::script::{Run, Step, Way};
use scalebox_model::{DistMode, Headers};

const LOCK: &str = "lock";

struct Join {
    parts: usize,
    split_way: Way,
    merge_way: Way,
}

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    for name in ["split", "part", "merge"] {
        plan.add_module(net, name, DistMode::Default);
    }
    let join = Join { parts: net.rng.usize(2..5), split_way: any_way(net), merge_way: any_way(net) };
    for item in (0..net.rng.usize(1..4)).map(|item| format!("i{item}")) {
        plan.start("split", &item, Headers::new());
        plan.expect("split", &item);
        (0..join.parts).for_each(|part| plan.expect("part", &format!("{item}.{part}")));
        plan.expect_counted("merge", &item);
        plan.semaphores.insert(format!("join:{item}"), 0);
    }
    plan.may_be_overwritten = net.favours(Focus::Overwrite, 3);
    plan.semaphores.insert(LOCK.into(), 0);
    Box::new(join)
}

impl Workload for Join {
    fn script(&self, run: &mut Run) -> Step {
        let (app, body) = (run.app(), run.body());
        let item = body.split('.').next().unwrap_or_default();
        match run.slot.module_name.as_str() {
            "split" => {
                run.create(app, &format!("join:{item}"), self.parts)?;
                (0..self.parts)
                    .try_for_each(|part| run.send(self.split_way, "part", &format!("{item}.{part}"), Headers::new()))
            }
            "part" => {
                run.add(app, LOCK, -1)?;
                let left = run.add(app, &format!("join:{item}"), -1)?;
                run.add(app, LOCK, 1)?;
                if left == 0 { run.send(self.merge_way, "merge", item, Headers::new()) } else { Ok(()) }
            }
            _ => run.count(),
        }
    }
}
