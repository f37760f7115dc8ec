//! The settings that any module may have without changing its app's result.

use super::{App, AppPlan};
use crate::Focus;
use crate::network::Network;
use crate::script::ROUTER;
use crate::site::pattern_of_others;
use scalebox_model::*;

/// How many slots a SLOT-BOUND module has at least.
pub const NUMBERED_SLOTS: u32 = 2;

impl AppPlan {
    pub(super) fn add_plain_module(&mut self, name: &str) -> &mut ModuleSpec {
        let mut module = ModuleSpec { name: name.into(), cluster: LOCAL_CLUSTER.into(), ..ModuleSpec::default() };
        module.settings.insert("app".into(), self.spec.name.clone());
        self.spec.modules.push(module);
        self.spec.modules.last_mut().expect("it was just added")
    }

    pub(super) fn add_module(&mut self, net: &mut Network, name: &str, mode: DistMode) -> &mut ModuleSpec {
        let rules = slot_rules(net, mode, &self.hosts);
        let module = self.add_plain_module(name);
        module.routing.mode = mode;
        module.faults.never_rerun = net.one_in(10);
        module.tasks_start_initial = net.one_in(40);
        module.slots.rules = rules;
        if net.one_in(8) {
            module.launch.disk.free_space.push(SpaceLimit { dir: "/scratch".into(), gb: "1".into() });
        }
        module.launch.resident = net.favours(Focus::Residents, 8).then_some(1);
        tune(net, module);
        module
    }
}

/// Tasks may be bound to any host, so a HOST-BOUND module has slots on all.
fn slot_rules(net: &mut Network, mode: DistMode, hosts: &[String]) -> Vec<SlotRule> {
    let rule = |pattern: &str, count| SlotRule { pattern: pattern.into(), count, group_prefix: None };
    let (count, others) = (net.rng.u32(1..3), pattern_of_others(hosts));
    match (mode, net.rng.u32(..5)) {
        (DistMode::SlotBound, 0..3) => vec![rule(HEAD_HOST, NUMBERED_SLOTS)],
        (DistMode::SlotBound, _) => vec![rule(HEAD_HOST, NUMBERED_SLOTS), rule(others, 1)],
        (_, 0..2) => Vec::new(),
        (DistMode::Default, 2) if hosts.len() > 1 => vec![rule(others, count)],
        _ => vec![rule(HEAD_HOST, count), rule(others, count)],
    }
}

fn tune(net: &mut Network, module: &mut ModuleSpec) {
    let rules = ["", "91", "91:2,*:1", "*:3"][net.rng.usize(..4)];
    module.faults.retry_rules = rules.parse().expect("they are valid");
    module.faults.retry_delay_seconds = net.one_in(4).then_some(0.05);
    module.faults.max_failures =
        net.one_in(8).then(|| if net.rng.bool() { MaxFailures::Count(2) } else { MaxFailures::Percent(30.0) });
    module.faults.task_min_seconds = net.one_in(16).then_some(0.005);
    module.faults.no_quarantine = net.one_in(6);
    module.slots.batch_size = net.one_in(4).then(|| net.rng.u32(2..5));
    if module.launch.resident.is_some() {
        module.slots.batch_size = Some(net.rng.u32(1..7));
        module.launch.resident = module.slots.batch_size;
    }
    module.slots.max_tasks = net.one_in(12).then(|| net.rng.u64(1..4));
    module.slots.idle_seconds = net.one_in(4).then_some(0.02);
    module.slots.recoverable = net.one_in(4);
}

impl App {
    /// The app file after an edit.
    pub fn revise(&mut self, net: &mut Network) -> AppSpec {
        let mut spec = self.plan.spec.clone();
        spec.version = Some(self.versions.len().to_string());
        for module in &mut spec.modules {
            tune(net, module);
            // It fits in the shortest job. Model agents do not enforce it.
            module.launch.task_max_seconds = net.one_in(2).then_some(2.0);
            module.admission.vtask_size = module.admission.vtask_size.map(|size| size + net.rng.i64(0..2));
            // Declared slots keep their claims, and could leave no room for the other stages.
            // A member with no slot where its vtask's files are would not find them.
            // Nor would a task that names a slot or host find it, and a router's tasks name those of their next module.
            let may_move = match module.routing.mode {
                DistMode::Default => module.admission.vtask_role.is_none() && module.name != ROUTER,
                mode => mode == DistMode::HostBound,
            };
            if may_move && module.needs.resources.is_empty() && net.one_in(3) {
                module.slots.rules = slot_rules(net, module.routing.mode, &self.plan.hosts);
            }
        }
        self.versions.push(spec.clone());
        spec
    }
}
