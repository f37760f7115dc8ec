//! Tasks that hold a claim while they wait for an app of their own. Together they want more CPUs than there are, so a
//! nested app that waited for room would show as work that never ends.

use super::{AppPlan, Workload, submitter};
use crate::network::Network;
use crate::script::{Halt, Run, Step, addressed};
use scalebox_model::*;
use scalebox_protocol::{Change, Reply, Scope};

/// The name of each nested app, and of its module.
pub const NESTED: &str = "nested";
const PARTS: usize = 3;
/// A nested task may have failed for good, so its lender gives up after so many looks at the count.
const MOST_LOOKS: usize = 300;

struct Nesting {
    nested: AppSpec,
}

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    let lender = plan.add_module(net, "lender", DistMode::Default);
    (lender.launch.resident, lender.slots.rules, lender.faults.no_quarantine) = (None, Vec::new(), true);
    lender.needs.resources = [(CPU.into(), Amount::ONE)].into();
    let mut module = ModuleSpec { name: NESTED.into(), settings: lender.settings.clone(), ..ModuleSpec::default() };
    module.needs.resources = [(CPU.into(), Amount::from_f64([0.25, 1.0][net.rng.usize(..2)]))].into();
    module.faults.retry_rules = "*:3".parse().expect("it is valid");
    for item in (0..net.rng.usize(3..10)).map(|item| format!("i{item}")) {
        plan.start("lender", &item, Headers::new());
        plan.expect_counted("lender", &item);
    }
    let nested = AppSpec { name: NESTED.into(), modules: vec![module], submitter: submitter(), ..AppSpec::default() };
    Box::new(Nesting { nested })
}

impl Workload for Nesting {
    fn script(&self, run: &mut Run) -> Step {
        if run.slot.module_name == NESTED {
            return run.count();
        }
        let tasks = (0..PARTS).map(|part| addressed(false, NESTED, &part.to_string(), Headers::new())).collect();
        let app = match run.call(Change::CreateApp { spec: self.nested.clone().into(), tasks, input: None })? {
            Reply::Created { app, .. } => app,
            other => panic!("a new app was answered with {other:?}"),
        };
        for _ in 0..MOST_LOOKS {
            let done = run.add(Scope::App(app), &format!("ran:{NESTED}"), 0)? as usize;
            assert!(done <= PARTS, "{done} of {PARTS} nested tasks have counted");
            if done == PARTS {
                run.call(Change::SetAppStatus { app, status: AppStatus::Finished, result: None, reviver: None })?;
                return run.count();
            }
        }
        Err(Halt::Exits(1))
    }
}
