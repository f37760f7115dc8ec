//! The settings that say where a module's slots may live, and how many there are.

use crate::module::{ModuleDraft, read_run};
use crate::reader::Reader;
use crate::report::{Severity, Span};
use crate::setting_values::{flag, number, whole};
use crate::yaml::{Entry, Node};
use scalebox_model::*;
use std::collections::BTreeMap;

const MOST_PRIORITY: i64 = 1_000_000_000;
const MOST_GROWTH: f64 = 1_000.0;
const LEAST_CHECK_SECONDS: f64 = 0.05;

fn named_entries(reader: &mut Reader, node: &Node) -> Vec<Entry> {
    let mut entries = reader.map(node);
    if entries.len() > limits::NAMES_PER_REQUEST {
        reader.error(node.at, format!("{} names are past the limit of {}", entries.len(), limits::NAMES_PER_REQUEST));
    }
    entries.retain(|entry| !entry.node.is_unset() && reader.check(entry.at, check_resource_name(&entry.key)).is_some());
    entries
}

pub(crate) fn resources(reader: &mut Reader, module: &mut ModuleDraft, node: &Node) {
    let Needs { resources, resource_fields, .. } = &mut module.spec.needs;
    for Entry { key, at, node } in named_entries(reader, node) {
        reader.check(at, check_resource(&key));
        if let Some(field) = node.as_text().and_then(|text| text.trim().strip_prefix('{')?.strip_suffix('}')) {
            reader.check(node.at, check_field_name(field));
            resource_fields.insert(key, field.into());
            continue;
        }
        let parse = |text: &str| parse_requested(&key, text).map_err(|cause| format!("bad `slot_req.{key}`: {cause}"));
        resources.extend(reader.parse(&node, parse).map(|amount| (key, amount)));
    }
}

pub(crate) fn label_choices(reader: &mut Reader, node: &Node) -> BTreeMap<String, Vec<String>> {
    let mut choices = BTreeMap::new();
    for Entry { key, at, node } in named_entries(reader, node) {
        let values: Vec<_> = reader.list(&node).iter().filter_map(|item| reader.string(item)).collect();
        if values.is_empty() {
            reader.error(at, format!("`{key}` names no value"));
        }
        choices.insert(key, values);
    }
    choices
}

/// A name that the app lacks may be another app's module, so only one that is close to its own is suspect.
pub(crate) fn avoided(reader: &mut Reader, node: &Node) -> Vec<String> {
    let names = reader.words(node);
    if names.len() > limits::NAMES_PER_REQUEST {
        reader.error(node.at, format!("{} names are past the limit of {}", names.len(), limits::NAMES_PER_REQUEST));
    }
    for (at, name) in &names {
        if near_miss(name, reader.module_names.iter().map(String::as_str)).is_some() {
            reader.check_module(Severity::Error, *at, name);
        }
    }
    names.into_iter().map(|(_, name)| name).collect()
}

pub(crate) fn priority(text: &str) -> Result<i64, String> {
    let size = whole(text.trim_start_matches('-'), 0, MOST_PRIORITY as u64)? as i64;
    Ok(if text.starts_with('-') { -size } else { size })
}

pub(crate) fn growth(text: &str) -> Result<f64, String> {
    let factor = number(text)?;
    let is_valid = factor > 1.0 && factor <= MOST_GROWTH;
    is_valid.then_some(factor).ok_or_else(|| format!("it must be above 1 and at most {MOST_GROWTH}, not {text}"))
}

/// A line that is only a program and its words is looked up like one, so that `./probe` is the one beside the app.
pub(crate) fn ready(reader: &mut Reader, module: &mut ModuleDraft, node: &Node) {
    let is_plain = |line: &str| line.chars().all(|c| c.is_alphanumeric() || " ./_-:=".contains(c));
    let mut run = match read_run(reader, node) {
        Some(Run::Shell(line)) if line.starts_with("./") && is_plain(&line) => {
            Some(Run::Argv(line.split_whitespace().map(String::from).collect()))
        }
        run => run,
    };
    if let Some(Run::Argv(words)) = &mut run
        && let Some(program) = words.first_mut().filter(|_| module.spec.launch.image.is_none())
    {
        reader.find_beside_app(program);
    }
    module.spec.service.get_or_insert_default().ready = run;
}

pub(crate) fn autoscaling(reader: &mut Reader, node: &Node) -> Option<Autoscaling> {
    const KEYS: [&str; 11] = [
        "enabled",
        "min_slots",
        "max_slots",
        "scale_up_threshold",
        "scale_down_threshold",
        "scale_up_step",
        "scale_down_step",
        "capacity_threshold",
        "scale_up_cooldown_seconds",
        "scale_down_cooldown_seconds",
        "check_interval_seconds",
    ];
    let (mut settings, mut enabled) = (Autoscaling::default(), None);
    if let Some(Ok(on)) = node.as_text().map(flag) {
        return on.then_some(settings);
    }
    let count = |text: &str, least| whole(text, least, limits::SLOTS_PER_RULE.into()).map(|count| count as u32);
    let part =
        |text: &str| number(text).and_then(|part| (part <= 1.0).then_some(part).ok_or(format!("{text} is above 1")));
    let entries = reader.map(node);
    // An empty `enabled: ${SCALING:-}` is off on purpose.
    let is_decided = entries.is_empty() || entries.iter().any(|entry| entry.key == "enabled");
    for Entry { key, at, node } in entries {
        if !KEYS.contains(&key.as_str()) {
            reader.unknown_name(at, "`autoscaling` setting", &key, &KEYS);
            continue;
        }
        let mut set = |text: &str| match key.as_str() {
            "enabled" => flag(text).map(|on| enabled = Some(on)),
            "min_slots" => count(text, 0).map(|count| settings.min_slots = count),
            "max_slots" => count(text, 1).map(|count| settings.max_slots = count),
            "scale_up_step" => count(text, 1).map(|count| settings.scale_up_step = count),
            "scale_down_step" => count(text, 1).map(|count| settings.scale_down_step = count),
            "scale_up_threshold" => part(text).map(|part| settings.scale_up_threshold = part),
            "scale_down_threshold" => part(text).map(|part| settings.scale_down_threshold = part),
            "capacity_threshold" => part(text).map(|part| settings.capacity_threshold = part),
            "scale_up_cooldown_seconds" => number(text).map(|time| settings.scale_up_cooldown_seconds = time),
            "scale_down_cooldown_seconds" => number(text).map(|time| settings.scale_down_cooldown_seconds = time),
            _ => number(text).map(|time| settings.check_interval_seconds = time.max(LEAST_CHECK_SECONDS)),
        };
        reader.parse(&node, |text| set(text.trim()).map_err(|cause| format!("bad `autoscaling.{key}`: {cause}")));
    }
    if !is_decided {
        reader.error(node.at, "these limits would not hold: add `autoscaling.enabled: yes`, or `no` to keep them off");
    }
    if settings.min_slots > settings.max_slots {
        reader
            .error(node.at, format!("`min_slots` {} is above `max_slots` {}", settings.min_slots, settings.max_slots));
    }
    (enabled == Some(true)).then_some(settings)
}

/// Refuses settings that cannot stand together. `place_of` finds a setting that was written.
pub(crate) fn check(reader: &mut Reader, spec: &ModuleSpec, place_of: impl Fn(&str) -> Option<Span>) {
    let (needs, launch, is_declared) = (&spec.needs, &spec.launch, !spec.slots.rules.is_empty());
    let asks_for = |name: &str| {
        needs.resources.get(name).is_some_and(|amount| amount.0 > 0) || needs.resource_fields.contains_key(name)
    };
    let has_no_cpu = needs.resources.get(CPU) == Some(&Amount(0));
    let is_unbounded = has_no_cpu
        && !needs.resources.keys().chain(needs.resource_fields.keys()).any(|name| asks_for(name))
        && needs.max_per_host.is_none();
    let has_program = launch.run.is_some() || launch.code.is_some() || launch.image.is_some();
    let is_service = place_of("replicas").is_some();
    let clashes = [
        ("ready", !is_service, "`ready` is for a service, which `replicas` makes"),
        (
            "initial_slot_status",
            spec.slots.start_off && !is_declared,
            "`initial_slot_status: OFF` needs `slots`: an elastic module has no slot that could be made READY",
        ),
        ("replicas", is_declared, "a service takes no `slots`; `require: {host: [NAME]}` names its hosts"),
        ("replicas", spec.slots.autoscaling.is_some(), "`replicas` and `autoscaling` both set the count"),
        ("replicas", launch.resident.is_some(), "`resident` is for tasks, and a service has none"),
        ("replicas", launch.is_builtin(Builtin::Cron), "`cron` runs as a task, and a service has none"),
        ("replicas", !has_program, "a service needs a `run`, a `code_path` or an image"),
        ("slot_req", is_service && !needs.resource_fields.is_empty(), "fields are a task's, and a service has none"),
        ("gang", is_service, "`gang` is for tasks, and a service has none"),
        ("gang", launch.resident.is_some(), "a gang's members start for each task, and a `resident` script does not"),
        ("oom_growth", is_service, "`oom_growth` is for tasks, and a service has none"),
        ("oom_growth", !asks_for(MEMORY), "`oom_growth` needs a `slot_req.mem_gb` to grow from"),
        (
            "best_effort",
            needs.best_effort && spec.faults.never_rerun,
            "`rerun: never` forbids evicting best-effort work",
        ),
        ("pin", needs.pin && has_no_cpu, "`pin` needs a `slot_req.cpu` above 0"),
        ("pin", needs.pin && needs.best_effort, "best-effort work borrows cores, so it cannot have its own"),
        (
            "slot_req",
            is_unbounded && !is_declared && !is_service && spec.slots.autoscaling.is_none(),
            "slots that claim nothing need a bound: give `slots` or `max_per_host`",
        ),
    ];
    for (name, _, message) in clashes.into_iter().filter(|(_, clashes, _)| *clashes) {
        place_of(name).into_iter().for_each(|at| reader.error(at, message));
    }
}
