//! The options that make a user's shell line stop at a failure.

/// A line that starts so gets no options.
const OPT_OUT: &str = "set +eu +o pipefail";

pub fn strict_options(is_bash: bool) -> &'static str {
    if is_bash { "set -euo pipefail" } else { "set -eu" }
}

pub fn opts_out_of_strictness(line: &str) -> bool {
    opt_out_at(line).is_some()
}

/// The text for `-c`.
///
/// The options are set in the text and not by arguments, since `BASH_ENV` and its like are seldom written for `-u`.
pub fn strict_line(line: &str, is_bash: bool) -> String {
    match opt_out_at(line) {
        // Many versions of `sh` exit at once on `set +o pipefail`.
        Some(at) if !is_bash => format!("{}set +eu{}", &line[..at], &line[at + OPT_OUT.len()..]),
        Some(_) => line.into(),
        None => format!("{}; {line}", strict_options(is_bash)),
    }
}

/// Blank lines and comments may come first.
fn opt_out_at(line: &str) -> Option<usize> {
    let is_idle = |text: &&str| text.trim().is_empty() || text.trim_start().starts_with('#');
    let rest = line[line.split_inclusive('\n').take_while(is_idle).map(str::len).sum()..].trim_start();
    rest.starts_with(OPT_OUT).then_some(line.len() - rest.len())
}
