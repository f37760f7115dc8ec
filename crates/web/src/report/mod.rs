//! How an app is doing, worked out from the sums over its attempts.

mod html;
mod sections;

pub use sections::Section;

use scalebox_model::*;
use scalebox_protocol::*;
use serde::Serialize;
use std::collections::BTreeMap;
use utoipa::ToSchema;

/// The present rate is that of the last so many seconds, if enough attempts have ended in them to tell.
const RATE_SECONDS: i64 = 30;
const LEAST_FOR_A_RATE: u64 = 10;
/// An outlier ran this many times as long as its module's median, and longer by a time that matters.
const OUTLIER_FACTOR: f64 = 3.0;
const NOTABLE_SECONDS: f64 = 0.05;
/// A host is compared with the others once each side has this many attempts.
const LEAST_TO_COMPARE: u64 = 3;

#[derive(Serialize, ToSchema)]
pub struct AppReport {
    pub app_id: AppId,
    pub name: String,
    pub status: AppStatus,
    pub tasks: Counts,
    /// From the first start to the last end.
    pub seconds: f64,
    /// For the tasks that exist now: those that they will emit are not known yet.
    pub seconds_left: Option<f64>,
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
}

#[derive(Serialize, ToSchema)]
pub struct ModuleReport {
    pub name: String,
    pub router: bool,
    /// The modules whose tasks come here, as declared or as seen, past any router.
    pub sources: Vec<String>,
    pub tasks: Counts,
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
    pub module: String,
    #[serde(flatten)]
    pub figures: Figures,
    /// How it does much worse than the module's other hosts, if it does.
    pub concern: Option<String>,
}

#[derive(Serialize, ToSchema)]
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
    pub fn new(app: AppView, views: &[ModuleView], summary: &Summary, now: WallTime) -> Self {
        let hosts = summary.modules.values().flat_map(|module| module.hosts.values());
        let mut report = Self {
            app_id: app.id,
            name: app.name,
            status: app.status,
            tasks: app.tasks,
            seconds: period_seconds(&hosts.copied().sum()),
            seconds_left: None,
            bottleneck: None,
            bottleneck_reason: None,
            step_seconds: summary.step_us as f64 / 1e6,
            modules: Vec::new(),
            hosts: Vec::new(),
            outliers: Vec::new(),
            failures: Vec::new(),
        };
        let nothing = ModuleSummary::default();
        for view in views {
            let sums = summary.modules.get(&view.id).unwrap_or(&nothing);
            let mut module = ModuleReport::new(view, sums, report.seconds);
            module.sources = sources(view, views, sums);
            if app.status == AppStatus::Running && !view.paused {
                module.forecast(sums, now);
            }
            report.add_module(module, sums);
        }
        report.failures.sort_by_key(|group| std::cmp::Reverse(group.attempts));
        report.seconds_left = report.modules.iter().filter_map(|module| module.seconds_left).reduce(f64::max);
        (report.bottleneck, report.bottleneck_reason) = report.find_bottleneck().unzip();
        report
    }

    fn add_module(&mut self, module: ModuleReport, sums: &ModuleSummary) {
        let all: Totals = sums.hosts.values().copied().sum();
        self.hosts.extend(sums.hosts.iter().map(|(host, totals)| HostReport {
            host: host.clone(),
            module: module.name.clone(),
            figures: totals.into(),
            concern: concern(totals, &all),
        }));
        let median = module.median_run_seconds;
        let slowest = sums.slowest.iter().map(|slow| Outlier {
            module: module.name.clone(),
            task_id: slow.task,
            host: slow.host.clone(),
            seconds: seconds(slow.duration_us),
            times_median: ratio(seconds(slow.duration_us), median),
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
            hosts: group.hosts.iter().cloned().collect(),
        }));
        self.modules.push(module);
    }

    /// Work that is done and work that waits both count, so the answer holds during a run and after it.
    fn find_bottleneck(&self) -> Option<(String, String)> {
        let work_per_slot = |module: &ModuleReport| {
            let runs = module.figures.attempts + module.tasks.unfinished();
            ratio(runs as f64 * module.figures.mean_run_seconds, module.slots_used as f64)
        };
        let busy = self.modules.iter().filter(|module| work_per_slot(module) > 0.0);
        let module = busy.max_by(|a, b| work_per_slot(a).total_cmp(&work_per_slot(b)))?;
        let mut reason = format!(
            "{} ran tasks {} of the time; a task waited {} and ran {}, on average",
            sections::counted(module.slots_used, "slot"),
            sections::percent(module.busy),
            sections::duration(module.figures.mean_wait_seconds),
            sections::duration(module.figures.mean_run_seconds),
        );
        if module.tasks.ready > 0 {
            reason += &format!("; {} still waiting", sections::counted(module.tasks.ready, "task"));
        }
        Some((module.name.clone(), reason))
    }
}

impl ModuleReport {
    fn new(view: &ModuleView, sums: &ModuleSummary, app_seconds: f64) -> Self {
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
            sources: Vec::new(),
            tasks: view.tasks,
            slots_on: view.slots_on,
            slots_used: sums.slots.len() as u64,
            busy: ratio(seconds(totals.ran_us), app_seconds * sums.slots.len() as f64).min(1.0),
            present_per_second: None,
            seconds_left: None,
            median_run_seconds: quantile(&sums.durations, 0.5).min(longest),
            p95_run_seconds: quantile(&sums.durations, 0.95).min(longest),
            max_run_seconds: longest,
            figures: (&totals).into(),
            phases: sums.phases.iter().map(phase).collect(),
            activity: sums.activity.clone(),
        }
    }

    fn forecast(&mut self, sums: &ModuleSummary, now: WallTime) {
        let now = now.0 as f64 / 1e6;
        let recent = || sums.recent.range(now as i64 - RATE_SECONDS..);
        let ended: u64 = recent().map(|(_, count)| count).sum();
        let rate = match recent().next() {
            Some((first, _)) if ended >= LEAST_FOR_A_RATE => ended as f64 / (now - *first as f64).max(1.0),
            _ => ratio(self.tasks.running as f64, self.figures.mean_run_seconds),
        };
        if rate > 0.0 && self.tasks.unfinished() > 0 {
            (self.present_per_second, self.seconds_left) = (Some(rate), Some(self.tasks.unfinished() as f64 / rate));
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
    let feeds =
        |other: &&ModuleView| other.declared_sinks.contains(&module.name) || sums.sources.contains_key(&other.name);
    all.iter().filter(feeds).filter(|_| !module.router).map(|other| other.name.clone()).collect()
}

fn quantile(durations: &BTreeMap<u16, u64>, share: f64) -> f64 {
    let (wanted, mut seen) = (durations.values().sum::<u64>() as f64 * share, 0);
    let class = durations.iter().find(|(_, count)| {
        seen += **count;
        seen as f64 >= wanted
    });
    class.map_or(0.0, |(class, _)| class_duration_us(*class) / 1e6)
}

fn concern(host: &Totals, all: &Totals) -> Option<String> {
    let (attempts, others) = (host.attempts as f64, (all.attempts - host.attempts) as f64);
    if attempts.min(others) < LEAST_TO_COMPARE as f64 {
        return None;
    }
    let (failing, failing_elsewhere) = (host.failed as f64 / attempts, (all.failed - host.failed) as f64 / others);
    let (mean, mean_elsewhere) = (seconds(host.ran_us) / attempts, seconds(all.ran_us - host.ran_us) / others);
    let mut concerns = Vec::new();
    if host.failed >= LEAST_TO_COMPARE && failing > (3.0 * failing_elsewhere).max(0.1) {
        let (here, elsewhere) = (sections::percent(failing), sections::percent(failing_elsewhere));
        concerns.push(format!("fails {here} of its attempts, against {elsewhere} elsewhere"));
    }
    if mean > (2.0 * mean_elsewhere).max(mean_elsewhere + NOTABLE_SECONDS) {
        let (here, elsewhere) = (sections::duration(mean), sections::duration(mean_elsewhere));
        concerns.push(format!("takes {here} a task, against {elsewhere} elsewhere"));
    }
    (!concerns.is_empty()).then(|| concerns.join(", and "))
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

    #[test]
    fn only_a_host_that_differs_from_the_others_is_a_concern() {
        let host = |failed, ran_seconds: u64| Totals {
            attempts: 10,
            failed,
            ran_us: ran_seconds * 1_000_000,
            ..Totals::default()
        };
        let against = |one: Totals, other: Totals| concern(&one, &(one + other));
        assert_eq!(against(host(9, 10), host(1, 10)).unwrap(), "fails 90% of its attempts, against 10% elsewhere");
        assert_eq!(against(host(0, 50), host(0, 10)).unwrap(), "takes 5.0 s a task, against 1.0 s elsewhere");
        assert_eq!(against(host(9, 12), host(8, 10)), None);
        assert_eq!(against(host(9, 12), Totals::default()), None);
    }
}
