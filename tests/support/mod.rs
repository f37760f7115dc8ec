//! The harness of the end-to-end tests: the real binary, in a home and a working directory of its own.
//!
//! ```text
//! let sandbox = Sandbox::new();
//! sandbox.app("modules: {greet: {run: 'echo hello $1'}}");
//! let app = sandbox.scalebox("run --wait").stdin("world\n").app_id();
//! assert_eq!(sandbox.tasks(app)[0]["status"], "succeeded");
//! ```

mod apps;
mod command;
mod fixtures;
mod fleet;
mod process;
mod sandbox;

pub use apps::*;
pub use command::*;
pub use fixtures::*;
pub use fleet::*;
pub use process::*;
pub use sandbox::*;

use std::time::{Duration, Instant};

/// Long enough for a loaded machine. Only a failing test ever waits it out.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Asks again and again until there is an answer. `what` completes "timed out waiting for".
#[track_caller]
pub fn wait_for<T>(what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, &mut ask).unwrap_or_else(|| panic!("timed out waiting for {what}"))
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

fn within<T>(patience: Duration, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        let answer = ask();
        if answer.is_some() || started.elapsed() > patience {
            return answer;
        }
        std::thread::sleep((started.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is missing from:\n{text}");
}

/// The lines of a text, sorted, for output whose order is not promised.
pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// One text field of every row, as in `column(&sandbox.tasks(app), "body")`.
#[track_caller]
pub fn column<'a>(rows: &'a [serde_json::Value], field: &str) -> Vec<&'a str> {
    rows.iter().map(|row| row[field].as_str().unwrap_or_else(|| panic!("no text `{field}` in {row}"))).collect()
}
