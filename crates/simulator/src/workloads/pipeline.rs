//! Stages that fan out, with bound tasks, atomic batches, progress gaps, an order, and a plain `vtask_size` gate.

use super::modules::NUMBERED_SLOTS;
use super::{AppPlan, Workload, any_mode, any_way};
use crate::Focus;
use crate::checks::{Check, Checked, Snapshot, ensure};
use crate::network::Network;
use crate::script::{Run, Step, Way, header};
use scalebox_model::*;

const GATE: &str = "vtask_size:0";
const STRAY: &str = "stray";

struct Stage {
    mode: DistMode,
    way: Way,
    fan_out: usize,
    /// All that it emits are equal lines.
    repeats: bool,
    /// Calls are recorded against one task, so a script that handles a whole batch makes none.
    makes_calls: bool,
}

struct Pipeline {
    hosts: Vec<String>,
    /// A stage's module is named by its number.
    stages: Vec<Stage>,
    /// The first stage takes a permit at its start, and its script gives it back.
    is_gated: bool,
    is_sorted: bool,
    /// The last stage emits to another server.
    is_linked: bool,
}

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    let mut pipeline = Pipeline {
        hosts: plan.hosts.clone(),
        stages: Vec::new(),
        is_gated: false,
        is_sorted: net.one_in(8),
        is_linked: false,
    };
    let may_be_overwritten = net.favours(Focus::Overwrite, 4);
    for number in 0..net.rng.usize(1..4) {
        let mode = if net.rng.bool() { DistMode::Default } else { any_mode(net) };
        let makes_calls = !net.one_in(3);
        let module = plan.add_module(net, &number.to_string(), mode);
        module.launch.batch_atomic = !makes_calls && module.launch.resident.is_none() && net.one_in(3);
        if mode == DistMode::Default && net.one_in(5) {
            module.admission.progress_gaps.push((String::new(), net.rng.i64(1..4)));
        }
        if number == 0 && mode == DistMode::Default && makes_calls && !may_be_overwritten && net.one_in(3) {
            (module.admission.vtask_size, pipeline.is_gated) = (Some(net.rng.i64(1..4)), true);
        }
        let way = if makes_calls { any_way(net) } else { Way::Deferred };
        pipeline.stages.push(Stage { mode, way, fan_out: net.rng.usize(1..3), repeats: net.one_in(4), makes_calls });
    }
    let repeats_starts = net.one_in(if plan.is_streamed { 2 } else { 8 });
    // Which tasks share a batch is chance, so a batch that runs anew cannot find what its repeated lines have emitted.
    let has_batches = plan.spec.modules.iter().any(|module| module.launch.batch_atomic);
    let may_run_anew = !(has_batches && (repeats_starts || pipeline.stages.iter().any(|stage| stage.repeats)));
    plan.may_be_overwritten = may_be_overwritten && may_run_anew;
    pipeline.is_linked = net.favours(Focus::Links, 5) && may_run_anew;
    for item in 0..net.rng.usize(2..4 + 18 / pipeline.stages.len().pow(2)) {
        let body = format!("i{}", if repeats_starts { net.rng.usize(..=item / 2) } else { item });
        plan.start("0", &body, pipeline.headers(0, &body));
        pipeline.expect(plan, 0, &body);
    }
    plan.semaphores.insert(STRAY.into(), 0);
    Box::new(pipeline)
}

impl Stage {
    fn part(&self, body: &str, number: usize) -> String {
        format!("{body}.{}", if self.repeats { 0 } else { number })
    }
}

impl Pipeline {
    fn expect(&self, plan: &mut AppPlan, number: usize, body: &str) {
        let Some(stage) = self.stages.get(number) else {
            return plan.remote_tasks.extend(self.is_linked.then(|| body.into()));
        };
        match stage.makes_calls {
            true => plan.expect_counted(&number.to_string(), body),
            false => plan.expect(&number.to_string(), body),
        }
        (0..stage.fan_out).for_each(|part| self.expect(plan, number + 1, &stage.part(body, part)));
    }

    fn headers(&self, stage: usize, body: &str) -> Headers {
        let pick: usize = body.bytes().map(usize::from).sum();
        let mut headers = match self.stages[stage].mode {
            DistMode::Default => Headers::new(),
            DistMode::HostBound => header("to_host", &self.hosts[pick % self.hosts.len()]),
            DistMode::SlotBound => header("to_slot_index", pick as u32 % NUMBERED_SLOTS),
        };
        headers.extend(self.is_sorted.then(|| ("sort_tag".into(), (pick % 3).to_string())));
        headers.extend(pick.is_multiple_of(11).then(|| ("slot_last_task".into(), "yes".into())));
        headers
    }
}

impl Workload for Pipeline {
    fn script(&self, run: &mut Run) -> Step {
        let number: usize = run.slot.module_name.parse().expect("a stage's number");
        let (stage, body) = (&self.stages[number], run.body());
        let asked = self.headers(number, &body);
        run.needs(asked.get("to_host").is_none_or(|host| host == run.host), "its host");
        run.needs(asked.get("to_slot_index").is_none_or(|index| *index == run.slot.index.to_string()), "its slot");
        if stage.makes_calls {
            // The attempt that succeeds does not repeat this, so it is taken back.
            if run.flaw.is_some() {
                run.add(run.app(), STRAY, 1)?;
            }
            run.count()?;
        }
        for body in (0..stage.fan_out).map(|part| stage.part(&body, part)) {
            if number + 1 < self.stages.len() {
                run.send(stage.way, &(number + 1).to_string(), &body, self.headers(number + 1, &body))?;
            } else if self.is_linked {
                run.send_far(stage.way, &body)?;
            }
        }
        if number == 0 && self.is_gated {
            run.add(run.app(), GATE, 1)?;
        }
        Ok(())
    }

    fn audit(&self, snapshot: &Snapshot) -> Checked {
        let size = snapshot.module("0").admission.vtask_size.filter(|_| snapshot.has_ended());
        let left = snapshot.semaphores.get(GATE).copied();
        ensure!(size.is_none() || left.is_none() || left == size, Check::NoLeak, "{GATE} ends at {left:?} of {size:?}");
        Ok(())
    }
}
