//! `--bar` and `--eta`: a bar on a terminal, and elsewhere a line now and then.

use crate::{output, progress};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use std::time::{Duration, Instant};

const LINE_PAUSE: Duration = Duration::from_secs(5);

pub struct Meter {
    bar: ProgressBar,
    last_line: Instant,
}

impl Meter {
    pub fn new(total: u64) -> Self {
        let style = ProgressStyle::with_template("{bar:24.green} {percent}% {pos}/{len}, {eta} left{msg}");
        let bar = progress::add_bar(ProgressBar::new(total).with_style(style.expect("a valid template")));
        bar.tick();
        Self { bar, last_line: Instant::now() }
    }

    pub fn show(&mut self, ended: u64, failed: u64) {
        let (bar, total) = (&self.bar, self.bar.length().unwrap_or(ended));
        let failed = if failed > 0 { format!(", {failed} failed") } else { String::new() };
        bar.set_position(ended);
        if !bar.is_hidden() {
            bar.set_message(failed);
        } else if ended == total || self.last_line.elapsed() >= LINE_PAUSE {
            output::note(format_args!(
                "{}% {ended}/{total}, {:#} left{failed}",
                ended * 100 / total,
                HumanDuration(bar.eta())
            ));
            self.last_line = Instant::now();
        }
    }
}
