//! The settings of a Slurm backend.

use super::read_words;
use crate::reader::Reader;
use crate::report::Severity;
use crate::yaml::Node;
use scalebox_model::sbatch_option;

pub(super) const KEYS: &[&[&str]] = &[&["partition"], &["account"], &["sbatch_args"], &["sbatch_omit"]];
/// The options by which the server sizes a job.
const OMISSIBLE: [&str; 4] = ["--exclusive", "--mem", "--mincpus", "--gres"];

/// Options with which a job would not be one agent that the server can follow.
const REFUSED: &[(&[&str], &str)] = &[
    (&["--time", "-t"], "use `time_limit`, so that agents know it"),
    (&["--array", "-a", "--nodes", "-N"], "each job is one node, and `max_nodes` says how many there may be"),
    (&["--wrap", "--wait", "-W", "--test-only"], "the server submits its own script, and follows it"),
    (&["--quiet", "-Q"], "the server needs the job's id"),
    (&["--export-file"], "the agent's token travels in the job's environment; use --export"),
    (&["--clusters", "-M"], "set SLURM_CLUSTERS for the server, so that squeue and scancel use it too"),
];

pub(super) fn read_arguments(reader: &mut Reader, node: &Node) -> Vec<String> {
    let words = read_words(reader, "sbatch_args", node);
    for (position, (at, word)) in words.iter().enumerate() {
        let gives = |options: &[&str]| options.iter().any(|option| sbatch_option(word, option).is_some());
        if position == 0 && !word.starts_with('-') {
            reader.error(*at, format!("`{word}` is not an option of sbatch"));
        } else if let Some((_, why)) = REFUSED.iter().find(|(options, _)| gives(options)) {
            reader.error(*at, format!("`{word}` cannot be in sbatch_args: {why}"));
        } else if signals_the_shell(word, words.get(position + 1).map_or("", |(_, next)| next)) {
            let why = "`B:` would signal the job's own script, and an agent ends its tasks in time by itself";
            reader.error(*at, format!("`{word}` cannot be in sbatch_args: {why}"));
        } else if gives(&["--job-name", "-J"]) {
            reader.add(
                Severity::Warning,
                *at,
                format!("`{word}` has no effect: the server finds its jobs by their name"),
            );
        }
    }
    words.into_iter().map(|(_, word)| word).collect()
}

/// As in `--signal=B:USR1@60` or `--signal RB:TERM`.
fn signals_the_shell(word: &str, next: &str) -> bool {
    let value = sbatch_option(word, "--signal").map(|value| if value.is_empty() { next } else { value });
    value.and_then(|value| value.split_once(':')).is_some_and(|(flags, _)| flags.contains(['B', 'b']))
}

pub(super) fn read_omitted(reader: &mut Reader, node: &Node) -> Vec<String> {
    let words = read_words(reader, "sbatch_omit", node);
    for (at, word) in words.iter().filter(|(_, word)| !OMISSIBLE.contains(&word.as_str())) {
        reader.error(*at, format!("`{word}` cannot be in sbatch_omit, which takes {}", OMISSIBLE.join(", ")));
    }
    words.into_iter().map(|(_, word)| word).collect()
}
