//! A declared pipeline with every kind of dependency, and an explicit graph beside it.
//!
//! Items split into parts, each part is checked, and the checks are gathered per item and then by sample. Each item is
//! paired with its sample, a report gathers the pairs, and a last task comes after the report. Every run records which
//! results it has used, so the audit can tell a result that has gone stale.

use super::{AppPlan, Workload, any_way};
use crate::Focus;
use crate::checks::{Check, Checked, Snapshot, ensure};
use crate::network::Network;
use crate::script::{Run, Step, Way};
use scalebox_engine::Task;
use scalebox_model::*;

const STEP: &str = "step";

struct Pipeline {
    /// Each item's sample, and its number of parts.
    items: Vec<(String, usize)>,
    /// For each line of the explicit graph, those that it comes after.
    lines: Vec<Vec<usize>>,
    way: Way,
}

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    let gather = |from: &str, by: &[&str], per: Option<&str>| Declared {
        gather: Some(Gather {
            from: from.into(),
            by: by.iter().map(|field| (*field).into()).collect(),
            per: per.map(Into::into),
        }),
        ..Declared::default()
    };
    let from = |modules: &[&str]| Declared {
        from: modules.iter().map(|name| (*name).into()).collect(),
        ..Declared::default()
    };
    let declarations = [
        ("split", Declared::default(), Some(VtaskRole::Head)),
        ("part", Declared::default(), Some(VtaskRole::Core)),
        ("check", from(&["part"]), Some(VtaskRole::Core).filter(|_| net.rng.bool())),
        ("whole", gather("check", &[], Some("split")), None),
        ("merge", gather("whole", &["sample"], None), None),
        ("pair", from(&["whole", "merge"]), None),
        ("report", gather("pair", &[], None), None),
        ("last", Declared { after: vec!["report".into()], ..Declared::default() }, None),
        (STEP, Declared::default(), None),
    ];
    let (has_vtasks, is_routed) = (net.one_in(3), plan.spec.router.is_some());
    for (name, declared, role) in declarations {
        let module = plan.add_module(net, name, DistMode::Default);
        module.declared = declared;
        module.admission.vtask_role = role.filter(|_| has_vtasks);
        module.routing.sink_modules.extend((name == "split" && !is_routed).then(|| "part".into()));
        if has_vtasks && name == "split" {
            module.admission.vtask_size = Some(net.rng.i64(1..3));
        }
    }
    let items = (0..net.rng.usize(1..5)).map(|_| (format!("s{}", net.rng.u32(..2)), net.rng.usize(..4))).collect();
    let lines = (0..net.rng.usize(..7)).map(|line| (0..line).filter(|_| net.one_in(2)).collect()).collect();
    let pipeline = Pipeline { items, lines, way: any_way(net) };
    pipeline.expect(plan);
    plan.may_be_overwritten = pipeline.lines.is_empty() && net.favours(Focus::Overwrite, 3);
    plan.has_dependencies = true;
    Box::new(pipeline)
}

fn result_of(attempt: AttemptId) -> ResultHash {
    u128::from(attempt.0).pow(2).to_le_bytes()
}

fn sum(results: impl IntoIterator<Item = ResultHash>) -> String {
    results.into_iter().map(u128::from_le_bytes).sum::<u128>().to_string()
}

impl Pipeline {
    fn expect(&self, plan: &mut AppPlan) {
        plan.start("last", "last", Headers::new());
        plan.expect("last", "last");
        for (item, (sample, parts)) in self.items.iter().enumerate() {
            let item = format!("i{item}");
            plan.start("split", &item, Headers::new());
            plan.starts.last_mut().expect("it was just added").fields.insert("sample".into(), sample.clone());
            plan.expect("split", &item);
            for part in (0..*parts).map(|part| format!("{item}.{part}")) {
                plan.expect("part", &part);
                plan.tasks.push(("check".into(), part));
            }
            plan.tasks.extend(["whole", "pair"].map(|module| (module.into(), item.clone())));
            if !plan.tasks.contains(&("merge".into(), sample.clone())) {
                plan.tasks.push(("merge".into(), sample.clone()));
            }
        }
        plan.tasks.push(("report".into(), "report".into()));
        // The file lists a task before those that it comes after.
        let json =
            |(line, after): (usize, &Vec<usize>)| format!(r#"{{"name":{line},"module":"{STEP}","after":{after:?}}}"#);
        let text = self.lines.iter().enumerate().rev().map(json).collect::<Vec<_>>().join("\n");
        plan.starts.extend(Graph::read(text.as_bytes(), Ok).expect("it has no cycle").into_tasks(|_| None));
        plan.tasks.extend((0..self.lines.len()).map(|line| (STEP.into(), line.to_string())));
    }

    /// The modules and bodies of a task's members, in order, once the first `arrived` items have been submitted.
    fn members(&self, module: &str, body: &str, arrived: usize) -> Vec<(&'static str, String)> {
        let items = || self.items.iter().take(arrived).enumerate().map(|(number, item)| (format!("i{number}"), item));
        let own = || items().find(|(item, _)| item == body).map(|(_, item)| item).into_iter();
        match module {
            "check" => vec![("part", body.into())],
            "whole" => own().flat_map(|(_, parts)| 0..*parts).map(|part| ("check", format!("{body}.{part}"))).collect(),
            "merge" => items().filter(|(_, (sample, _))| sample == body).map(|(item, _)| ("whole", item)).collect(),
            "pair" => own().flat_map(|(sample, _)| [("whole", body.into()), ("merge", sample.clone())]).collect(),
            "report" => items().map(|(item, _)| ("pair", item)).collect(),
            _ => Vec::new(),
        }
    }

    fn comes_after(&self, module: &str, body: &str) -> Vec<(&'static str, String)> {
        match module {
            "last" => vec![("report", "report".into())],
            STEP => self.lines[body.parse::<usize>().expect("a number")]
                .iter()
                .map(|line| (STEP, line.to_string()))
                .collect(),
            _ => Vec::new(),
        }
    }
}

impl Workload for Pipeline {
    fn script(&self, run: &mut Run) -> Step {
        let (module, body) = (run.slot.module_name.as_str(), run.body());
        let Upstream { members, after } = run.task.upstream.as_deref().cloned().unwrap_or_default();
        let members = members.unwrap_or_default();
        let named: Vec<_> = members.iter().map(|member| (member.module.as_str(), member.body.to_string())).collect();
        // Items are submitted in order, so only a group of the first few can be complete. A task that is its own group has all.
        let least = if ["merge", "report"].contains(&module) { 1 } else { self.items.len() };
        let is_whole = (least..=self.items.len()).any(|arrived| self.members(module, &body, arrived) == named);
        assert!(is_whole, "{module} runs `{body}` on {named:?}");
        let used = sum(members.iter().filter_map(|member| Some(member.product.as_ref()?.hash)).chain([after]));
        run.report.product = Some(Product { outputs: vec![used], hash: result_of(run.task.attempt) }.into());
        let parts = self.items.iter().enumerate().find(|(item, _)| module == "split" && body == format!("i{item}"));
        let parts = parts.map_or(0, |(_, (_, parts))| *parts);
        (0..parts).try_for_each(|part| run.send(self.way, "part", &format!("{body}.{part}"), Headers::new()))
    }

    fn audit_the_end(&self, snapshot: &Snapshot) -> Checked {
        let product = |task: &Task| task.lineage().and_then(|lineage| lineage.product.clone()).unwrap_or_default();
        let result = |(module, body): (&str, String)| {
            let task =
                snapshot.shown().find(|task| snapshot.spec_of(task).name == module && task.body.to_string() == body);
            result_of(task.and_then(|task| task.attempt).unwrap_or_default())
        };
        for task in snapshot.shown().filter(|task| !product(task).outputs.is_empty()) {
            let (module, body) = (&snapshot.spec_of(task).name, task.body.to_string());
            let sources =
                self.members(module, &body, self.items.len()).into_iter().chain(self.comes_after(module, &body));
            let is_fresh = product(task).outputs == [sum(sources.map(result))];
            ensure!(is_fresh, Check::Fresh, "{module} has last run `{body}` on results that are not the last");
        }
        Ok(())
    }
}
