//! How an app is doing, worked out from the sums over its attempts.

mod concerns;
mod forecast;
mod format;
mod html;
mod sections;

pub use format::size_text;
pub use sections::Section;

use scalebox_model::*;
use scalebox_protocol::*;
use serde::Serialize;
use std::collections::BTreeMap;
use utoipa::ToSchema;

/// An outlier ran this many times as long as its module's median, and longer by a time that matters.
const OUTLIER_FACTOR: f64 = 3.0;
const NOTABLE_SECONDS: f64 = 0.05;

#[derive(Serialize, ToSchema)]
pub struct AppReport {
    pub app_id: AppId,
    pub name: String,
    pub status: AppStatus,
    pub outcome: AppOutcome,
    pub tasks: Counts,
    /// The sum over its modules.
    pub tasks_to_come: u64,
    /// From the first start to the last end.
    pub seconds: f64,
    /// The longest of its modules'. Null until an attempt of the bottleneck has ended, and while a module is stuck.
    pub seconds_left: Option<f64>,
    /// Why nothing runs and nothing can be admitted, while that is so.
    pub stall: Vec<String>,
    /// The modules that have or will get work, and in which no task can start until someone helps.
    pub stuck_modules: Vec<String>,
    /// Null unless the app has had time in batch jobs.
    pub allocated_time: Option<AllocatedTime>,
    /// Attempts that have run far past their module's usual time. While there is one, the time left is not known.
    pub overdue: Vec<String>,
    /// The module with the most work for each of its slots.
    pub bottleneck: Option<String>,
    pub bottleneck_reason: Option<String>,
    /// The length of each step of the modules' `activity`.
    pub step_seconds: f64,
    pub modules: Vec<ModuleReport>,
    pub hosts: Vec<HostReport>,
    pub outliers: Vec<Outlier>,
    /// The largest group first.
    pub failures: Vec<Failures>,
    pub ran: Vec<WhatRan>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct ModuleReport {
    pub name: String,
    pub router: bool,
    /// The modules whose tasks come here, as declared or as seen, past any router.
    pub sources: Vec<String>,
    pub tasks: Counts,
    /// Those that earlier modules have yet to emit, if they go on as they have so far.
    pub tasks_to_come: u64,
    pub slots_on: u64,
    /// Slots that have run an attempt.
    pub slots_used: u64,
    /// The share of the app's time in which those slots ran tasks.
    pub busy: f64,
    pub present_per_second: Option<f64>,
    pub seconds_left: Option<f64>,
    pub median_run_seconds: f64,
    pub p95_run_seconds: f64,
    pub max_run_seconds: f64,
    #[serde(flatten)]
    pub figures: Figures,
    pub phases: Vec<Phase>,
    /// Attempts that succeeded and that failed, in each step of time.
    #[schema(value_type = Vec<Vec<u64>>)]
    pub activity: Vec<(u64, u64)>,
}

#[derive(Serialize, ToSchema)]
pub struct HostReport {
    pub host: String,
    /// The machine's own name, if it differs. Each machine that has had the host's name gets a row.
    pub machine: Option<String>,
    pub module: String,
    #[serde(flatten)]
    pub figures: Figures,
    /// How it does much worse than the module's other hosts, if it does.
    pub concern: Option<String>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Figures {
    pub attempts: u64,
    pub failed_attempts: u64,
    /// Attempts, from the first start to the last end. The byte rates are over the same time.
    pub per_second: f64,
    pub mean_wait_seconds: f64,
    pub mean_run_seconds: f64,
    pub cpu_seconds: f64,
    pub peak_memory_kb: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub input_bytes_per_second: f64,
    pub output_bytes_per_second: f64,
}

#[derive(Serialize, ToSchema)]
pub struct Phase {
    pub name: String,
    pub count: u64,
    pub mean_seconds: f64,
    /// Of the module's run time.
    pub share: f64,
}

#[derive(Serialize, ToSchema)]
pub struct Outlier {
    pub module: String,
    pub task_id: TaskId,
    pub host: String,
    pub seconds: f64,
    pub times_median: f64,
    /// Empty once `keep_days` has deleted the task.
    pub body: String,
    #[schema(value_type = BTreeMap<String, String>)]
    pub fields: Fields,
    pub parent_task_id: Option<TaskId>,
}

#[derive(Serialize, ToSchema)]
pub struct Failures {
    pub module: String,
    pub cause: Cause,
    pub code: i32,
    pub attempts: u64,
    /// Of the first: the reason, or its last line of standard error.
    pub message: String,
    /// The first few.
    pub task_ids: Vec<TaskId>,
    /// Those tasks.
    pub tasks: Vec<ExampleTask>,
    pub hosts: Vec<String>,
}

fn seconds(microseconds: u64) -> f64 {
    microseconds as f64 / 1e6
}

fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

fn period_seconds(totals: &Totals) -> f64 {
    totals.period.map_or(0.0, |(start, end)| end.0.saturating_sub(start.0) as f64 / 1e6)
}

impl AppReport {
    /// `explanation` is that of the app.
    pub fn new(app: AppView, views: &[ModuleView], data: ReportData, explanation: &Explanation, now: WallTime) -> Self {
        let ReportData { summary, examples, ran } = data;
        let nothing = ModuleSummary::default();
        let sums: Vec<_> = views.iter().map(|view| summary.modules.get(&view.id).unwrap_or(&nothing)).collect();
        let seconds = period_seconds(&sums.iter().flat_map(|sums| sums.hosts.values()).copied().sum());
        let mut modules: Vec<_> =
            views.iter().zip(&sums).map(|(view, sums)| ModuleReport::new(view, views, sums, seconds)).collect();
        if !app.status.has_ended() {
            forecast::expect_tasks(&mut modules, &sums);
        }
        let stall = stall(explanation);
        let gets_work = |module: &&ModuleReport| {
            let is_fed = |view: &ModuleView| view.sink.as_ref() == Some(&module.name) && view.tasks.unfinished() > 0;
            let has_sources = !module.sources.is_empty() && app.tasks.unfinished() > 0;
            module.tasks.unfinished() + module.tasks_to_come > 0 || has_sources || views.iter().any(is_fed)
        };
        let stuck = modules.iter().filter(|module| explanation.stuck_modules.contains(&module.name)).filter(gets_work);
        let stuck_modules: Vec<_> = stuck.filter(|_| !app.status.has_ended()).map(|it| it.name.clone()).collect();
        let overdue = explanation.waiting.iter().filter(|waiting| matches!(waiting.reason, Wait::Overdue { .. }));
        let overdue: Vec<_> = overdue.map(describe).collect();
        for ((module, sums), view) in modules.iter_mut().zip(&sums).zip(views) {
            if app.status == AppStatus::Running
                && !view.paused
                && stall.is_empty()
                && overdue.is_empty()
                && !stuck_modules.contains(&module.name)
            {
                module.forecast(sums, now);
            }
        }
        let (bottleneck, bottleneck_reason) = forecast::bottleneck(&modules).unzip();
        let is_unknown = modules.iter().any(|it| it.figures.attempts == 0 && Some(&it.name) == bottleneck.as_ref());
        let mut report = Self {
            app_id: app.id,
            name: app.name,
            status: app.status,
            outcome: app.outcome,
            tasks: app.tasks,
            tasks_to_come: modules.iter().map(|module| module.tasks_to_come).fold(0, u64::saturating_add),
            seconds,
            seconds_left: modules
                .iter()
                .filter_map(|module| module.seconds_left)
                .reduce(f64::max)
                .filter(|_| !is_unknown && stuck_modules.is_empty()),
            stuck_modules,
            stall,
            allocated_time: app.allocated_time,
            overdue,
            bottleneck,
            bottleneck_reason,
            step_seconds: summary.step_us as f64 / 1e6,
            modules: Vec::new(),
            hosts: Vec::new(),
            outliers: Vec::new(),
            failures: Vec::new(),
            ran,
        };
        modules.into_iter().zip(sums).for_each(|(module, sums)| report.add_module(module, sums, &examples));
        report.failures.sort_by_key(|group| std::cmp::Reverse(group.attempts));
        report
    }

    fn add_module(&mut self, module: ModuleReport, sums: &ModuleSummary, examples: &BTreeMap<TaskId, ExampleTask>) {
        let peers = concerns::Peers::new(sums.hosts.values().copied());
        self.hosts.extend(sums.hosts.iter().map(|(key, totals)| HostReport {
            host: split_host_key(key).0.into(),
            machine: split_host_key(key).1.map(Into::into),
            module: module.name.clone(),
            figures: totals.into(),
            concern: peers.concern(totals),
        }));
        let median = module.median_run_seconds;
        let slowest = sums.slowest.iter().map(|slow| {
            let ExampleTask { body, fields, parent_task_id, .. } =
                examples.get(&slow.task).cloned().unwrap_or_default();
            Outlier {
                body,
                fields,
                parent_task_id,
                module: module.name.clone(),
                task_id: slow.task,
                host: slow.host.clone(),
                seconds: seconds(slow.duration_us),
                times_median: ratio(seconds(slow.duration_us), median),
            }
        });
        self.outliers
            .extend(slowest.filter(|slow| slow.seconds > (OUTLIER_FACTOR * median).max(median + NOTABLE_SECONDS)));
        self.failures.extend(sums.failures.iter().map(|group| Failures {
            module: module.name.clone(),
            cause: group.outcome.cause,
            code: group.outcome.code,
            attempts: group.count,
            message: group.words.clone().unwrap_or("(various other messages)".into()),
            task_ids: group.tasks.clone(),
            tasks: group.tasks.iter().filter_map(|task| examples.get(task).cloned()).collect(),
            hosts: group.hosts.iter().cloned().collect(),
        }));
        self.modules.push(module);
    }
}

impl ModuleReport {
    fn new(view: &ModuleView, all: &[ModuleView], sums: &ModuleSummary, app_seconds: f64) -> Self {
        let totals: Totals = sums.hosts.values().copied().sum();
        let longest = sums.slowest.first().map_or(0.0, |slow| seconds(slow.duration_us));
        let phase = |phase: &PhaseTotals| Phase {
            name: phase.name.clone(),
            count: phase.count,
            mean_seconds: ratio(seconds(phase.total_us), phase.count as f64),
            share: ratio(phase.total_us as f64, totals.ran_us as f64),
        };
        Self {
            name: view.name.clone(),
            router: view.router,
            sources: sources(view, all, sums),
            tasks: view.tasks,
            slots_on: view.slots_on,
            slots_used: sums.slots.len() as u64,
            busy: ratio(seconds(totals.ran_us), app_seconds * sums.slots.len() as f64).min(1.0),
            median_run_seconds: quantile(&sums.durations, 0.5).min(longest),
            p95_run_seconds: quantile(&sums.durations, 0.95).min(longest),
            max_run_seconds: longest,
            figures: (&totals).into(),
            phases: sums.phases.iter().map(phase).collect(),
            activity: sums.activity.clone(),
            ..Self::default()
        }
    }
}

impl From<&Totals> for Figures {
    fn from(totals: &Totals) -> Self {
        let (attempts, period) = (totals.attempts as f64, period_seconds(totals));
        Self {
            attempts: totals.attempts,
            failed_attempts: totals.failed,
            per_second: ratio(attempts, period),
            mean_wait_seconds: ratio(seconds(totals.waited_us), attempts),
            mean_run_seconds: ratio(seconds(totals.ran_us), attempts),
            cpu_seconds: seconds(totals.cpu_us),
            peak_memory_kb: totals.peak_memory_kb,
            input_bytes: totals.input_bytes,
            output_bytes: totals.output_bytes,
            input_bytes_per_second: ratio(totals.input_bytes as f64, period),
            output_bytes_per_second: ratio(totals.output_bytes as f64, period),
        }
    }
}

/// A router hears from every module, so lines to it would say nothing.
fn sources(module: &ModuleView, all: &[ModuleView], sums: &ModuleSummary) -> Vec<String> {
    let feeds = |other: &&ModuleView| {
        other.declared_sinks.contains(&module.name)
            || module.sources.iter().any(|source| source.module == other.name)
            || sums.sources.contains_key(&other.name)
    };
    all.iter().filter(feeds).filter(|_| !module.router).map(|other| other.name.clone()).collect()
}

fn stall(explanation: &Explanation) -> Vec<String> {
    explanation.waiting.iter().filter(|waiting| explanation.stalled.contains(&waiting.app_id)).map(describe).collect()
}

fn describe(waiting: &Waiting) -> String {
    let reason = waiting.message().replace('\n', " ");
    match &waiting.module {
        Some(module) => format!("{} of {module}: {reason}", counted(waiting.tasks, "task")),
        None => reason,
    }
}

fn quantile(durations: &BTreeMap<u16, u64>, share: f64) -> f64 {
    let (wanted, mut seen) = (durations.values().sum::<u64>() as f64 * share, 0);
    let class = durations.iter().find(|(_, count)| {
        seen += **count;
        seen as f64 >= wanted
    });
    class.map_or(0.0, |(class, _)| class_duration_us(*class) / 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_close() {
        let mut durations = BTreeMap::new();
        (1..=1_000).for_each(|ms| *durations.entry(duration_class(ms * 1_000)).or_default() += 1);
        for share in [0.5, 0.95] {
            assert!((quantile(&durations, share) / share - 1.0).abs() < 0.05);
        }
    }
}
