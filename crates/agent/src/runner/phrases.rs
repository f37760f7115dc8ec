//! The pieces of which the runner's messages about a run are made.

use scalebox_model::{Cause, Outcome};

const MOST_QUOTED_CHARS: usize = 120;
const MOST_LISTED: usize = 5;

/// A command or a name, on one short line.
pub fn quoted(text: &str) -> String {
    let text = text.replace("\\\n", " ").lines().map(str::trim).collect::<Vec<_>>().join(" ");
    match text.trim().char_indices().nth(MOST_QUOTED_CHARS) {
        Some((end, _)) => format!("`{}…`", &text.trim()[..end]),
        None => format!("`{}`", text.trim()),
    }
}

pub fn listed(mut items: impl Iterator<Item = String>, separator: &str) -> String {
    let first = items.by_ref().take(MOST_LISTED).collect::<Vec<_>>().join(separator);
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

pub fn ending(outcome: Outcome) -> String {
    match outcome.cause {
        Cause::Signal => format!("was ended by signal {}", outcome.code - 128),
        _ => format!("exited with code {}", outcome.code),
    }
}
