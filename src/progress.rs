//! Live progress on standard error: a bar per module on a terminal, and now and then a plain line elsewhere.

use crate::output;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use scalebox_model::{Wait, counted};
use scalebox_protocol::{Counts, Progress, Waiting};
use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

const FIRST_PLAIN_LINE: Duration = Duration::from_secs(2);
/// The pause between plain lines doubles up to this, so that a long run leaves a short log.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Takes the bars off the screen while `print` runs.
pub fn suspend<T>(print: impl FnOnce() -> T) -> T {
    SCREEN.suspend(print)
}

pub fn add_bar(bar: ProgressBar) -> ProgressBar {
    SCREEN.add(bar.with_finish(ProgressFinish::AndClear))
}

pub struct Display {
    bars: BTreeMap<String, ProgressBar>,
    last_line: Instant,
    pause: Duration,
    stalls: Stalls,
}

/// The reasons of the stall that was reported last, without their changing numbers.
#[derive(Default)]
pub struct Stalls(Vec<(Option<String>, Discriminant<Wait>)>);

impl Stalls {
    /// A line for each reason of a stall, unless it has been reported.
    pub fn news(&mut self, progress: &Progress) -> Vec<String> {
        // An open input keeps no task from starting.
        let stall = || progress.stall.iter().filter(|waiting| !matches!(waiting.reason, Wait::InputOpen { .. }));
        let reasons = stall().map(|waiting| (waiting.module.clone(), discriminant(&waiting.reason)));
        let reported = std::mem::replace(&mut self.0, reasons.collect());
        if reported == self.0 { Vec::new() } else { stall().map(describe_waiting).collect() }
    }
}

impl Display {
    pub fn new() -> Self {
        Self { bars: BTreeMap::new(), last_line: Instant::now(), pause: FIRST_PLAIN_LINE, stalls: Stalls::default() }
    }

    pub fn update(&mut self, progress: &Progress) {
        if SCREEN.is_hidden() {
            self.print_line(progress);
        } else {
            self.draw_bars(progress);
        }
        for line in self.stalls.news(progress) {
            suspend(|| output::tell("stalled", line));
        }
    }

    fn print_line(&mut self, progress: &Progress) {
        if self.last_line.elapsed() >= self.pause {
            let modules = progress.modules.iter().filter(|module| module.visible);
            let modules = modules.map(|module| format!("{}: {}", module.name, describe_counts(&module.tasks)));
            output::note(modules.collect::<Vec<_>>().join("; "));
            (self.last_line, self.pause) = (Instant::now(), (self.pause * 2).min(LONGEST_PAUSE));
        }
    }

    fn draw_bars(&mut self, progress: &Progress) {
        let width = progress.modules.iter().map(|module| module.name.chars().count()).max().unwrap_or(0);
        for module in progress.modules.iter().filter(|module| module.visible) {
            let bar = self.bars.entry(module.name.clone()).or_insert_with(|| {
                let style = ProgressStyle::with_template("{prefix} {bar:24.green} {pos}/{len}  {wide_msg}");
                let bar = ProgressBar::new(0).with_style(style.expect("a valid template"));
                let prefix = format!("{:width$}", output::excerpt(&module.name));
                add_bar(bar.with_prefix(prefix))
            });
            bar.update(|state| {
                state.set_len(module.tasks.total());
                state.set_pos(module.tasks.total() - module.tasks.unfinished());
            });
            bar.set_message(describe_counts(&module.tasks));
            bar.force_draw();
        }
    }
}

pub fn describe_counts(counts: &Counts) -> String {
    let succeeded =
        if counts.cached > 0 { format!("succeeded ({} cached)", counts.cached) } else { "succeeded".into() };
    let parts = [
        (counts.succeeded, &*succeeded),
        (counts.failed, "failed"),
        (counts.cancelled, "cancelled"),
        (counts.running, "running"),
        (counts.initial + counts.ready + counts.queued, "waiting"),
        (counts.blocked, "blocked"),
    ];
    let parts: Vec<_> =
        parts.iter().filter(|(count, _)| *count > 0).map(|(count, word)| format!("{count} {word}")).collect();
    if parts.is_empty() { "no tasks".into() } else { parts.join(", ") }
}

pub fn describe_waiting(waiting: &Waiting) -> String {
    const NAMED_HOSTS: usize = 8;
    let mut text = format!("app {}", waiting.app_id);
    text.extend(waiting.module.iter().map(|module| format!(", module {module}")));
    if waiting.tasks > 0 {
        text += &format!(", {}", counted(waiting.tasks, "task"));
    }
    let (named, others) = waiting.hosts.split_at(waiting.hosts.len().min(NAMED_HOSTS));
    if !named.is_empty() {
        text += &format!(", on {}", named.join(" "));
    }
    if !others.is_empty() {
        text += &format!(" and {} more", others.len());
    }
    format!("{text}: {}", waiting.message())
}
