//! Tasks with declared outputs. All apps of this kind want the same paths, so they wait for and reuse each other's.

use super::{AppPlan, Workload};
use crate::network::Network;
use crate::script::{Run, Step, Way};
use scalebox_model::{Cause, DistMode, Headers, Outcome};
use scalebox_protocol::OutputFate;

struct Files;

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    for (name, inputs, outputs) in
        [("make", vec![], vec!["made/{}", "log/{}"]), ("use", vec!["made/{}"], vec!["used/{}"])]
    {
        let files = &mut plan.add_module(net, name, DistMode::Default).launch.files;
        [files.inputs, files.outputs] = [inputs, outputs].map(|paths| paths.into_iter().map(Into::into).collect());
    }
    for item in (0..net.rng.usize(2..8)).map(|item| format!("i{item}")) {
        plan.start("make", &item, Headers::new());
        ["make", "use"].into_iter().for_each(|module| plan.expect(module, &item));
    }
    Box::new(Files)
}

impl Workload for Files {
    fn script(&self, run: &mut Run) -> Step {
        let claim = run.task.claim.as_ref().expect("a task with outputs has a claim");
        let record = format!("{} {}", run.slot.module_name, run.body()).as_str().into();
        run.needs(claim.refusal.is_none(), "the right to its outputs");
        run.needs(claim.last_success.as_ref().is_none_or(|last| *last == record), "its own record");
        (run.report.outcome, run.report.outputs) = match claim.last_success {
            Some(_) => (Outcome::of(Cause::Cached), OutputFate::Untouched),
            None => (Outcome::SUCCESS, OutputFate::Made(Some(record))),
        };
        if run.slot.module_name == "make" {
            run.send(Way::Deferred, "use", &run.body(), Headers::new())
        } else {
            Ok(())
        }
    }
}
