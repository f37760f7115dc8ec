//! A cluster's `backend`.

mod commands;
mod slurm;

use crate::reader::Reader;
use crate::report::{Span, did_you_mean};
use crate::yaml::{Entry, Node, Value};
use scalebox_model::{Amount, BackendSpec, BatchSystem, GPU, Resources, check_resource, limits, parse_slurm_time};

const COMMON_KEYS: &[&[&str]] =
    &[&["type"], &["time_limit"], &["max_nodes"], &["idle_seconds"], &["scratch_dir"], &["node"]];

pub(crate) fn read_backend(reader: &mut Reader, node: &Node) -> Option<BackendSpec> {
    if node.is_unset() {
        return None;
    }
    let system = read_system(reader, node)?;
    let own_keys = match system {
        BatchSystem::Slurm => slurm::KEYS,
        BatchSystem::GridEngine => &[commands::KEYS, commands::GRID_ENGINE_KEYS].concat(),
        BatchSystem::Command => commands::KEYS,
    };
    let (fields, usual) = (reader.fields(node, &[COMMON_KEYS, own_keys].concat(), |_| None), BackendSpec::default());
    let time_limit_seconds =
        reader.parse(fields.get("time_limit"), |text| time("time_limit", text)).unwrap_or(usual.time_limit_seconds);
    // The usual wait for more work would be much of a short job.
    let usual_idle_seconds = usual.idle_seconds.min(time_limit_seconds as f64 / 20.0);
    Some(BackendSpec {
        system,
        partition: reader.string(fields.get("partition")),
        account: reader.string(fields.get("account")),
        time_limit_seconds,
        max_nodes: reader.parse(fields.get("max_nodes"), max_nodes).unwrap_or(usual.max_nodes),
        idle_seconds: reader.parse(fields.get("idle_seconds"), idle_seconds).unwrap_or(usual_idle_seconds),
        scratch_dir: reader.parse(fields.get("scratch_dir"), scratch_dir),
        node: read_resources(reader, fields.get("node")),
        sbatch_args: slurm::read_arguments(reader, fields.get("sbatch_args")),
        sbatch_omit: slurm::read_omitted(reader, fields.get("sbatch_omit")),
        commands: system.runs_commands().then(|| commands::read_commands(reader, system, &fields, node.at)),
    })
}

/// It comes first, because it decides which other keys there are.
fn read_system(reader: &mut Reader, backend: &Node) -> Option<BatchSystem> {
    let words = || BatchSystem::ALL.iter().map(|system| system.word());
    let types = Vec::from_iter(words()).join(", ");
    let entry = reader.map(backend).into_iter().find(|entry| entry.key == "type" && !entry.node.is_unset());
    let Some(Entry { node, .. }) = entry else {
        reader.error(backend.at, format!("a backend needs a `type`, one of {types}"));
        return None;
    };
    reader.parse(&node, |kind| {
        let system = BatchSystem::ALL.iter().find(|system| kind.eq_ignore_ascii_case(system.word()));
        system
            .copied()
            .ok_or_else(|| format!("`{kind}` is not a backend: the types are {types}{}", did_you_mean(kind, words())))
    })
}

fn read_resources(reader: &mut Reader, node: &Node) -> Resources {
    let entries = reader.map(node);
    let read = |Entry { key, at, node }| {
        reader.check(at, check_resource(&key))?;
        let amount = reader.parse(&node, |text| match text.parse::<Amount>()? {
            amount if key == GPU && amount != Amount::whole(amount.rounded_up()) => {
                Err(format!("`{text}` is not a whole number of devices"))
            }
            amount => Ok(amount),
        })?;
        Some((key, amount))
    };
    entries.into_iter().filter_map(read).collect()
}

fn time(key: &str, text: &str) -> Result<u64, String> {
    let seconds = parse_slurm_time(text).filter(|seconds| *seconds > 0);
    seconds.ok_or_else(|| format!("`{text}` is not a {key}: write minutes, HH:MM:SS, D-HH:MM:SS, or 90s, 30m, 4h"))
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

/// A list has one word an item. A text is split as a shell would, and nothing in it is expanded.
fn read_words(reader: &mut Reader, key: &str, node: &Node) -> Vec<(Span, String)> {
    if matches!(node.value, Value::List(_)) {
        return reader.list(node).iter().filter_map(|item| Some((item.at, reader.string(item)?))).collect();
    }
    let split = |text: &str| shlex::split(text).ok_or_else(|| format!("a quote in {key} is not closed"));
    reader.parse(node, split).into_iter().flatten().map(|word| (node.at, word)).collect()
}
