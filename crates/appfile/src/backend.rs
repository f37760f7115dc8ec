//! A cluster's `backend`.

use crate::reader::Reader;
use crate::report::Severity;
use crate::yaml::{Node, Value};
use scalebox_model::{BackendSpec, BatchSystem, limits, parse_slurm_time, sbatch_option};

const BACKEND_KEYS: &[&[&str]] = &[
    &["type"],
    &["partition"],
    &["account"],
    &["time_limit"],
    &["max_nodes"],
    &["sbatch_args"],
    &["idle_seconds"],
    &["scratch_dir"],
];

/// Options with which a job would not be one agent that the server can follow.
const REFUSED: &[(&[&str], &str)] = &[
    (&["--time", "-t"], "use `time_limit`, so that agents know it"),
    (&["--array", "-a", "--nodes", "-N"], "each job is one node, and `max_nodes` says how many there may be"),
    (&["--wrap", "--wait", "-W", "--test-only"], "the server submits its own script, and follows it"),
    (&["--quiet", "-Q"], "the server needs the job's id"),
    (&["--export-file"], "the agent's token travels in the job's environment; use --export"),
    (&["--clusters", "-M"], "set SLURM_CLUSTERS for the server, so that squeue and scancel use it too"),
];

pub(crate) fn read_backend(reader: &mut Reader, node: &Node) -> Option<BackendSpec> {
    if node.is_unset() {
        return None;
    }
    let (fields, usual) = (reader.fields(node, BACKEND_KEYS, |_| None), BackendSpec::default());
    match reader.text(fields.get("type")) {
        Some(kind) if kind.eq_ignore_ascii_case("slurm") => {}
        Some(kind) => reader.error(fields.get("type").at, format!("`{kind}` is not a backend: the only type is slurm")),
        None => reader.error(node.at, "a backend needs `type: slurm`"),
    }
    let time_limit_seconds = reader.parse(fields.get("time_limit"), time_limit).unwrap_or(usual.time_limit_seconds);
    // The usual wait for more work would be much of a short job.
    let usual_idle_seconds = usual.idle_seconds.min(time_limit_seconds as f64 / 20.0);
    Some(BackendSpec {
        system: BatchSystem::Slurm,
        partition: reader.string(fields.get("partition")),
        account: reader.string(fields.get("account")),
        time_limit_seconds,
        max_nodes: reader.parse(fields.get("max_nodes"), max_nodes).unwrap_or(usual.max_nodes),
        idle_seconds: reader.parse(fields.get("idle_seconds"), idle_seconds).unwrap_or(usual_idle_seconds),
        scratch_dir: reader.parse(fields.get("scratch_dir"), scratch_dir),
        sbatch_args: read_arguments(reader, fields.get("sbatch_args")),
    })
}

fn time_limit(text: &str) -> Result<u64, String> {
    let seconds = parse_slurm_time(text).filter(|seconds| *seconds > 0);
    seconds.ok_or_else(|| format!("`{text}` is not a time_limit: write minutes, HH:MM:SS, D-HH:MM:SS, or 90s, 30m, 4h"))
}

fn max_nodes(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=limits::BACKEND_NODES).contains(count));
    count
        .ok_or_else(|| format!("`{text}` is not a max_nodes: it is a whole number from 1 to {}", limits::BACKEND_NODES))
}

fn idle_seconds(text: &str) -> Result<f64, String> {
    let seconds = text.parse().ok().filter(|seconds: &f64| seconds.is_finite() && *seconds >= 0.0);
    seconds.ok_or_else(|| format!("`{text}` is not a number of seconds"))
}

/// The agent puts a directory under it on `PATH`, where a colon would split it.
fn scratch_dir(text: &str) -> Result<String, String> {
    match text.starts_with('/') && !text.contains([':', '\0']) {
        true => Ok(text.into()),
        false => Err(format!("`{text}` is not a scratch_dir: it is an absolute path on the nodes, with no colon")),
    }
}

/// A list has one argument an item. A text is split as a shell would, and nothing in it is expanded.
fn read_arguments(reader: &mut Reader, node: &Node) -> Vec<String> {
    let mut words = Vec::new();
    if matches!(node.value, Value::List(_)) {
        for item in reader.list(node) {
            words.extend(reader.string(&item).map(|word| (item.at, word)));
        }
    } else {
        let split = |text: &str| shlex::split(text).ok_or_else(|| "a quote in sbatch_args is not closed".into());
        words.extend(reader.parse(node, split).into_iter().flatten().map(|word| (node.at, word)));
    }
    for (position, (at, word)) in words.iter().enumerate() {
        let gives = |options: &[&str]| options.iter().any(|option| sbatch_option(word, option).is_some());
        if position == 0 && !word.starts_with('-') {
            reader.error(*at, format!("`{word}` is not an option of sbatch"));
        } else if let Some((_, why)) = REFUSED.iter().find(|(options, _)| gives(options)) {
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
