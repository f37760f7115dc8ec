//! What is still ahead of an app: tasks that have yet to be emitted, rates, time left and the bottleneck.

use super::{ModuleReport, format, ratio};
use scalebox_model::{WallTime, counted};
use scalebox_protocol::{Counts, ModuleSummary};

/// The present rate is that of the last so many seconds, if enough attempts have ended in them to tell.
const RATE_SECONDS: f64 = 30.0;
const LEAST_FOR_A_RATE: u64 = 10;

fn ended(tasks: &Counts) -> f64 {
    (tasks.succeeded + tasks.failed) as f64
}

/// Supposes that a module's tasks go on emitting as many as they have so far. Only earlier modules count as sources, so
/// a loop adds nothing. The router hears from all, so it comes last.
pub(super) fn expect_tasks(modules: &mut [ModuleReport], sums: &[&ModuleSummary]) {
    let mut order: Vec<_> = (0..modules.len()).collect();
    order.sort_by_key(|at| modules[*at].router);
    for at in order {
        let (module, sources) = (&modules[at], &sums[at].sources);
        // Sources are known only for tasks that have been tried; the others are taken to be like them.
        let tasks_per_known =
            ratio(module.tasks.total() as f64, ended(&module.tasks).max(sources.values().sum::<u64>() as f64));
        let feeders = if module.router { &modules[..] } else { &modules[..at] };
        let still_to_emit = |source: &ModuleReport| {
            let emitted = *sources.get(&source.name)? as f64 * tasks_per_known;
            Some(ratio(emitted, ended(&source.tasks)) * source.tasks_left() as f64)
        };
        modules[at].tasks_to_come = feeders.iter().filter_map(still_to_emit).sum::<f64>().round() as u64;
    }
}

impl ModuleReport {
    fn tasks_left(&self) -> u64 {
        self.tasks.unfinished().saturating_add(self.tasks_to_come)
    }

    pub(super) fn forecast(&mut self, sums: &ModuleSummary, now: WallTime) {
        let (now, mean_run) = (now.0 as f64 / 1e6, self.figures.mean_run_seconds);
        let recent = || sums.recent.range((now - RATE_SECONDS) as i64..);
        let ended: u64 = recent().map(|(_, count)| count).sum();
        // Long tasks end in waves, and a window that holds one wave or none tells nothing.
        let rate = match recent().next() {
            Some((first, _)) if ended >= LEAST_FOR_A_RATE && mean_run < RATE_SECONDS / 3.0 => {
                ended as f64 / (now - (*first as f64 - mean_run).max(now - RATE_SECONDS)).max(1.0)
            }
            _ => ratio(self.tasks.running as f64, mean_run),
        };
        if rate > 0.0 && self.tasks_left() > 0 {
            (self.present_per_second, self.seconds_left) = (Some(rate), Some(self.tasks_left() as f64 / rate));
        }
    }
}

/// The module and why. Work that is done, waits or is to come all counts, so the answer holds during a run and after it,
/// and a first stage that is held back by a later one is not taken for the cause.
pub(super) fn bottleneck(modules: &[ModuleReport]) -> Option<(String, String)> {
    let open_modules = modules.iter().filter(|module| module.tasks.unfinished() > 0).count();
    let is_waited_for = |module: &&ModuleReport| {
        module.figures.attempts == 0 && module.tasks.running > 0 && (module.tasks.ready > 0 || open_modules == 1)
    };
    let work_per_slot = |module: &ModuleReport| {
        let runs = module.figures.attempts as f64 + module.tasks_left() as f64;
        ratio(runs * module.figures.mean_run_seconds, module.slots_used as f64)
    };
    let busy = modules.iter().filter(|module| work_per_slot(module) > 0.0);
    let busiest = busy.max_by(|a, b| work_per_slot(a).total_cmp(&work_per_slot(b)));
    let module = modules.iter().rfind(is_waited_for).or(busiest)?;
    let mut reason = match module.figures.attempts {
        0 => "first tasks still run".into(),
        _ => format!(
            "{} ran tasks {} of the time; a task waited {} and ran {}, on average",
            counted(module.slots_used, "slot"),
            format::percent(module.busy),
            format::duration(module.figures.mean_wait_seconds),
            format::duration(module.figures.mean_run_seconds),
        ),
    };
    if module.tasks.ready > 0 {
        reason += &format!("; {} still waiting", counted(module.tasks.ready, "task"));
    }
    Some((module.name.clone(), reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn module(name: &str, [succeeded, running, ready]: [u64; 3], mean_run_seconds: f64) -> ModuleReport {
        let tasks = Counts { succeeded, running, ready, ..Counts::default() };
        let figures = crate::report::Figures { attempts: succeeded, mean_run_seconds, ..Default::default() };
        ModuleReport { name: name.into(), tasks, figures, slots_used: succeeded.min(1), ..ModuleReport::default() }
    }

    fn fed_by(sources: &[(&str, u64)]) -> ModuleSummary {
        let sources = sources.iter().map(|(name, count)| (name.to_string(), *count)).collect();
        ModuleSummary { sources, ..ModuleSummary::default() }
    }

    #[test]
    fn tasks_to_come_follow_fan_outs_joins_and_the_router_but_no_loop() {
        let mut modules = [
            ModuleReport { router: true, ..module("router", [10, 0, 0], 1.0) },
            module("split", [10, 0, 90], 1.0),
            module("work", [20, 0, 20], 1.0),
            module("join", [5, 0, 0], 1.0),
        ];
        let sums = [fed_by(&[("split", 10)]), fed_by(&[("join", 5)]), fed_by(&[("split", 20)]), fed_by(&[("work", 5)])];
        expect_tasks(&mut modules, &sums.each_ref());
        assert_eq!(modules.map(|module| module.tasks_to_come), [90, 0, 360, 95]);
    }

    #[test]
    fn a_stage_whose_first_tasks_still_run_is_the_bottleneck() {
        let modules = [module("quick", [50, 0, 0], 0.1), module("slow", [0, 2, 48], 0.0)];
        assert_eq!(
            bottleneck(&modules).unwrap(),
            ("slow".into(), "first tasks still run; 48 tasks still waiting".into())
        );
    }

    #[test]
    fn a_wave_of_long_tasks_is_no_high_rate() {
        let mut waves = module("waves", [100, 100, 900], 600.0);
        waves.forecast(&ModuleSummary { recent: [(600, 100)].into(), ..Default::default() }, WallTime(601_000_000));
        assert_eq!(waves.seconds_left.unwrap().round(), 6_000.0);
    }
}
