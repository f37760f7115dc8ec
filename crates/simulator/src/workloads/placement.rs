//! Stages that compete for memory, devices and a licence, with priorities, constraints, a quota and a service.
//! Every request fits every host beside the services, so all work must end.

use super::{AppPlan, Workload};
use crate::network::Network;
use crate::script::{Run, Step, Way, header};
use crate::site::pattern_of_others;
use scalebox_model::*;

/// The setting that tells a model agent how much memory a module's tasks really need.
pub const NEEDS_GB: &str = "needs_gb";
/// The same for a module that names no memory: the most that one of its tasks uses.
pub const USES_GB: &str = "uses_gb";

struct Stages {
    hosts: Vec<String>,
    modes: Vec<DistMode>,
    /// Whether each stage's tasks have requests of their own.
    mixed: Vec<bool>,
}

fn any<T: Copy>(net: &mut Network, choices: &[T]) -> T {
    choices[net.rng.usize(..choices.len())]
}

fn any_needs(net: &mut Network, stages: usize) -> Needs {
    let amounts = [
        (CPU, any(net, &[0.5, 1.0, 1.0])),
        (MEMORY, any(net, &[0.0, 1.0, 2.0, 3.0, 4.0])),
        (GPU, any(net, &[0.0, 0.0, 0.3, 0.6, 1.0, 2.0])),
        ("licence", any(net, &[0.0, 0.0, 1.0])),
    ];
    let zone = |net: &mut Network| [("zone".to_owned(), vec![any(net, &["a", "b"]).to_owned()])].into();
    Needs {
        resources: amounts.into_iter().map(|(name, amount)| (name.into(), Amount::from_f64(amount))).collect(),
        prefer: if net.one_in(4) { zone(net) } else { Default::default() },
        avoid: net.one_in(5).then(|| net.rng.usize(..stages).to_string()).into_iter().collect(),
        spread: net.one_in(5).then(|| any(net, &["host", "zone"]).into()),
        max_per_host: net.one_in(5).then(|| net.rng.u32(1..3)),
        priority: any(net, &[0, 0, 10, 20]),
        best_effort: net.one_in(5),
        ..Needs::default()
    }
}

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    let mut stages = Stages { hosts: plan.hosts.clone(), modes: Vec::new(), mixed: Vec::new() };
    // Declared slots keep their claims until their app is done, so a further stage could wait for ever.
    let is_declared = plan.spec.router.is_none() && !plan.is_crowded && net.one_in(4);
    let count = if is_declared { 1 } else { net.rng.usize(2..5) };
    for number in 0..count {
        let mode = if !is_declared && net.one_in(4) { DistMode::HostBound } else { DistMode::Default };
        let module = plan.add_module(net, &number.to_string(), mode);
        (module.needs, module.slots.rules) = (any_needs(net, count), Vec::new());
        if is_declared {
            let rule = |pattern: &str| SlotRule { pattern: pattern.into(), count: 2, group_prefix: None };
            module.slots.rules = vec![rule(HEAD_HOST), rule(pattern_of_others(&stages.hosts))];
        }
        let needs = &mut module.needs;
        needs.best_effort &= !module.faults.never_rerun;
        // The head is in zone a.
        if mode == DistMode::Default && net.one_in(4) {
            needs.require.insert("zone".into(), vec!["a".into()]);
        }
        if needs.resources[MEMORY] == Amount::ONE && !module.faults.never_rerun && net.rng.bool() {
            needs.oom_growth = Some(2.0);
            module.settings.insert(NEEDS_GB.into(), "3".into());
        } else if needs.spread.is_none() && net.one_in(6) {
            let (check_interval_seconds, scale_up_cooldown_seconds) = (0.05, 0.0);
            module.slots.autoscaling =
                Some(Autoscaling { check_interval_seconds, scale_up_cooldown_seconds, ..Autoscaling::default() });
        }
        if module.needs.resources[MEMORY].0 == 0 {
            module.needs.resources.remove(MEMORY);
            module.settings.insert(USES_GB.into(), "9".into());
        }
        stages.modes.push(mode);
        stages.mixed.push(net.one_in(3));
    }
    if !is_declared && !plan.is_crowded && net.rng.bool() {
        let module = plan.add_module(net, "service", DistMode::Default);
        module.slots.rules.clear();
        module.launch.resident = None;
        module.service = Some(Service { replicas: net.rng.u32(1..4), ready: None });
        module.needs.resources = [(CPU.into(), Amount(0)), (MEMORY.into(), Amount::ONE)].into();
        (module.needs.spread, module.needs.priority) = (Some("host".into()), any(net, &[0, 30]));
    }
    if net.one_in(3) {
        plan.spec.project = Some(format!("project{}", plan.spec.name));
        plan.cpu_quota = Some(Amount::whole(net.rng.u64(1..3)));
    }
    for item in 0..net.rng.usize(3..14) {
        let (first, body) = (net.rng.usize(..count).min(net.rng.usize(..count)), format!("i{item}"));
        plan.start(&first.to_string(), &body, stages.headers(first, &body));
        (first..count).for_each(|stage| plan.expect_counted(&stage.to_string(), &body));
    }
    Box::new(stages)
}

impl Stages {
    fn headers(&self, stage: usize, body: &str) -> Headers {
        let pick = stage + body.bytes().map(usize::from).sum::<usize>();
        let mut headers = match self.modes[stage] {
            DistMode::HostBound => header("to_host", &self.hosts[pick % self.hosts.len()]),
            _ => Headers::new(),
        };
        let own =
            [("slot_req.cpu", "0.25"), ("slot_req.mem_gb", "5"), ("slot_req.gpu", "0.5"), (MAX_SECONDS_HEADER, "2")];
        let chosen = own.iter().enumerate().filter(|(bit, _)| self.mixed[stage] && pick >> bit & 1 == 1);
        headers.extend(chosen.flat_map(|(_, (name, value))| header(name, value)));
        headers
    }
}

impl Workload for Stages {
    fn script(&self, run: &mut Run) -> Step {
        let next = run.slot.module_name.parse::<usize>().expect("a stage's number") + 1;
        run.count()?;
        if next < self.modes.len() {
            run.send(Way::Deferred, &next.to_string(), &run.body(), self.headers(next, &run.body()))?;
        }
        Ok(())
    }
}
