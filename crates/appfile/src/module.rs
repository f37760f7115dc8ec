//! One module of an app file.

use crate::app::{AppDraft, read_cluster_name};
use crate::reader::{Fields, Reader, is_map};
use crate::report::{Severity, Span};
use crate::scripts::{HOOKS, check_run_script};
use crate::setting_table::{MODULE_SETTINGS, SLOTS};
use crate::settings::{self, OLD_START_TASK, Unknown};
use crate::yaml::{Entry, Node, Value};
use crate::{idle_settings, placeholders};
use scalebox_model::*;

pub(crate) const MODULE_KEYS: &[&[&str]] = &[
    &["label"],
    &["base_image"],
    &["cluster"],
    &["command"],
    &["run"],
    &["arguments"],
    &["parameters"],
    &["environments"],
    &["volumes"],
    SLOTS,
    &["sink_modules"],
    &["sink_vmodules"],
];

/// A module while its settings are read.
#[derive(Default)]
pub(crate) struct ModuleDraft {
    pub spec: ModuleSpec,
    pub start_tasks: Vec<NewTask>,
    pub on_head: bool,
}

/// The module and its start tasks.
pub(crate) fn read_module(reader: &mut Reader, entry: &Entry, app: &AppDraft) -> (ModuleSpec, Vec<NewTask>) {
    reader.check(entry.at, check_module_name(&entry.key));
    let hint = |key: &str| settings::misplaced(MODULE_SETTINGS, key, "`arguments` or `parameters`");
    let fields = reader.fields(&entry.node, MODULE_KEYS, hint);
    let mut draft =
        ModuleDraft { spec: read_keys(reader, &entry.key, &fields, &app.spec.cluster), ..ModuleDraft::default() };
    draft.spec.needs.priority = app.priority;
    let written = settings::collect(reader, MODULE_SETTINGS, &[fields.get("arguments"), fields.get("parameters")]);
    written.apply(reader, &mut draft);
    let ModuleDraft { mut spec, mut start_tasks, on_head } = draft;

    if let Some(at) = written.place_of("resident").filter(|_| spec.launch.resident.is_some()) {
        spec.launch.resident = spec.slots.batch_size.or(Some(1));
        if spec.launch.batch_atomic {
            reader.error(at, "a resident script answers each task, so it cannot have `batch_atomic`");
        }
    }
    let prints_data = spec.launch.run.is_some() || spec.launch.resident.is_some();
    spec.launch.output.whole_stdout = prints_data && written.place_of("output_text_size").is_none();
    let code_at = written.place_of("code_path");
    if !app.env_file_names_run_script {
        check_run_script(reader, &mut spec.launch, code_at.unwrap_or(entry.at));
    }
    check_groups(reader, &mut spec.routing, written.place_of("group_index").unwrap_or(entry.at));
    let is_stock = spec.launch.image.as_deref().map(ImageKind::of) == Some(ImageKind::Stock);
    let only_forwards =
        code_at.is_none() && fields.get("run").is_unset() && (is_stock || fields.get("base_image").is_unset());
    report_unknown_settings(reader, &written.unknown, &spec.launch, only_forwards);

    if on_head && !spec.slots.rules.iter().any(|rule| rule.pattern == HEAD_HOST) {
        spec.slots.rules.push(SlotRule::on_head());
    }
    for task in &mut start_tasks {
        task.module.get_or_insert_with(|| spec.name.clone());
    }
    crate::needs::check(reader, &spec, |name| written.place_of(name));
    idle_settings::check_settings(reader, &spec, |name| written.place_of(name));
    idle_settings::check_volumes(reader, &spec.launch, fields.get("volumes").at);
    idle_settings::check_builtin_options(reader, &spec.launch, fields.get("environments").at);
    choose_mounts(&mut spec.launch);
    spec.settings = written.texts;
    (spec, start_tasks)
}

/// A setting that one of the module's `@p:NAME` expressions reads is its own, however it is spelled.
fn report_unknown_settings(reader: &mut Reader, unknown: &[Unknown], launch: &Launch, only_forwards: bool) {
    let limits = launch.disk.dir_quota.iter().chain(&launch.disk.free_space).flat_map(|limit| [&limit.dir, &limit.gb]);
    let values = launch.environments.iter().map(|(_, value)| value);
    let texts = launch.image.iter().chain(&launch.command).chain(values).chain(limits);
    let read: Vec<_> = texts.flat_map(|text| expression_parameters(text)).collect();
    for Unknown { name, at, severity, message } in unknown.iter().filter(|unknown| !read.contains(&unknown.name)) {
        if let Some(option) = idle_settings::builtin_options(launch).iter().find(|key| key.eq_ignore_ascii_case(name)) {
            reader.error(*at, format!("`{name}` is no setting: write `{option}=…` under `environments`"));
        } else if only_forwards && name != OLD_START_TASK {
            let why = "The module has no `run`, `code_path` or image of its own, so it would do no work.";
            reader.error(*at, format!("{message}\n{why}"));
        } else {
            reader.add(*severity, *at, message);
        }
    }
}

/// A `run` module works in the submitter's directory. Only a run.sh, as in the original's apps, needs the host's root.
fn choose_mounts(launch: &mut Launch) {
    if let Some(image) = launch.image.as_ref().filter(|_| launch.run.is_some()) {
        launch.mounts_working_dir = true;
        // The other images are the host's own files anyway.
        launch.options.disable_local_mapping |= ImageKind::of(image) == ImageKind::Other;
    }
}

/// A module's name starts task lines, and goes into semaphore names and paths.
fn check_module_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '.');
    if name.is_empty() || name.len() > 128 || name.starts_with(['.', '-']) || !name.chars().all(allowed) {
        return Err(format!("`{name}` is not a valid module name: use up to 128 letters, digits, `-`, `_` and `.`"));
    }
    Ok(())
}

fn read_keys(reader: &mut Reader, name: &str, fields: &Fields, app_cluster: &str) -> ModuleSpec {
    let mut launch = Launch {
        run: read_run(reader, fields.get("run")),
        image: read_image(reader, fields.get("base_image")),
        command: reader.parse(fields.get("command"), check_command),
        environments: read_environments(reader, fields.get("environments")),
        volumes: reader.list(fields.get("volumes")).iter().filter_map(|item| read_volume(reader, item)).collect(),
        ..Launch::default()
    };
    if let Some(run) = &launch.run {
        reader.check(fields.get("run").at, placeholders::check_run(run));
    }
    add_volumes_of_command(reader, &mut launch, fields.get("command").at);
    if let Some(Run::Argv(argv)) = &launch.run {
        launch.spliced = splices(argv);
    }
    if launch.image.is_none() {
        find_programs_beside_app(reader, &mut launch);
    }
    let mut sinks = |key, severity| {
        let names = reader.words(fields.get(key)).into_iter();
        names.inspect(|(at, name)| reader.check_module(severity, *at, name)).map(|(_, name)| name).collect()
    };
    let sink_modules = sinks("sink_modules", Severity::Error);
    let sink_vmodules = sinks("sink_vmodules", Severity::Warning);
    ModuleSpec {
        name: name.into(),
        label: reader.string(fields.get("label")),
        cluster: read_cluster_name(reader, fields.get("cluster")).unwrap_or(app_cluster.into()),
        launch,
        slots: Slots { rules: read_slot_rules(reader, fields.get(SLOTS[0])), ..Slots::default() },
        routing: Routing { sink_modules, sink_vmodules, ..Routing::default() },
        ..ModuleSpec::default()
    }
}

pub(crate) fn read_run(reader: &mut Reader, node: &Node) -> Option<Run> {
    let argv: Vec<String> = match &node.value {
        Value::List(items) => items.iter().filter_map(|item| read_word(reader, item)).collect(),
        _ => {
            // Only JSON counts as a list in a string here, since `[ -f "$1" ]` is a shell line.
            let line = reader.text(node)?;
            let Ok(argv) = serde_json::from_str(line) else { return Some(Run::Shell(line.into())) };
            argv
        }
    };
    if argv.first().is_none_or(String::is_empty) {
        reader.error(node.at, "`run` names no program");
    }
    Some(Run::Argv(argv))
}

fn read_word(reader: &mut Reader, item: &Node) -> Option<String> {
    match &item.value {
        Value::Map(entries) if entries.is_empty() => Some("{}".into()),
        Value::Text { text, .. } => Some(text.clone()),
        _ => reader.string(item),
    }
}

fn find_programs_beside_app(reader: &mut Reader, launch: &mut Launch) {
    let program = if let Some(Run::Argv(argv)) = &mut launch.run { argv.first_mut() } else { None };
    let hooks = launch.environments.iter_mut().filter(|(name, _)| HOOKS.iter().any(|(_, variable)| name == variable));
    for path in program.into_iter().chain(hooks.map(|(_, path)| path)) {
        reader.find_beside_app(path);
    }
}

fn read_image(reader: &mut Reader, node: &Node) -> Option<String> {
    let image = reader.text(node)?.trim();
    reader.check(node.at, check_expressions(image));
    if let Some(name) = image.strip_prefix("builtin:") {
        reader.check(node.at, name.parse::<Builtin>().map_err(|cause| format!("no such built-in module: {cause}")));
    }
    if image.starts_with('-') {
        reader.error(node.at, format!("`{image}` is not an image name"));
    }
    let is_file = image.ends_with(".sif") && !image.contains("://") && !image.starts_with("((");
    let is_sandbox =
        ["./", "../", "~/"].iter().any(|start| image.starts_with(start)) || reader.path(image).join("bin").is_dir();
    Some(if is_file || is_sandbox { reader.path_text(image) } else { image.into() })
}

fn check_command(template: &str) -> Result<String, String> {
    const PLACEHOLDERS: [&str; 3] = ["ENVS", "VOLUMES", "IMAGE"];
    check_expressions(template)?;
    shlex::split(template).ok_or("`command` has a quote that is not closed")?;
    let names = template.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0));
    let is_placeholder = |name: &&str| name.chars().all(|c| c.is_ascii_alphabetic());
    match names.filter(is_placeholder).find(|name| !PLACEHOLDERS.contains(name)) {
        Some(name) => Err(format!("`{{{{{name}}}}}` is not one of {{{{ENVS}}}}, {{{{VOLUMES}}}} and {{{{IMAGE}}}}")),
        None => Ok(template.trim().into()),
    }
}

fn read_environments(reader: &mut Reader, node: &Node) -> Vec<(String, String)> {
    let mut written = Vec::new();
    for item in reader.list(node) {
        if is_map(&item) {
            for Entry { key, at, node } in reader.map(&item) {
                written.push((at, key, reader.string(&node).unwrap_or_default()));
            }
        } else {
            let split =
                |text: &str| text.split_once('=').map(|(name, value)| (item.at, name.trim().into(), value.into()));
            written
                .extend(reader.parse(&item, |text| split(text).ok_or_else(|| format!("`{text}` is not NAME=VALUE"))));
        }
    }
    for (at, name, value) in &written {
        if name.contains('=') {
            reader.error(*at, "YAML reads `: ` as a map; put this NAME=VALUE in quotes");
        } else if name.is_empty() || name.contains(|c: char| c.is_whitespace() || c == '[') {
            reader.error(*at, format!("`{name}` is not a valid name for a variable"));
        } else if value.len() > limits::BODY_BYTES {
            reader.error(*at, format!("the value of `{name}` is past the limit of {} bytes", limits::BODY_BYTES));
        } else {
            reader.check(*at, check_expressions(value));
        }
    }
    written.into_iter().map(|(_, name, value)| (name, value)).collect()
}

fn read_volume(reader: &mut Reader, node: &Node) -> Option<String> {
    let volume = reader.text(node)?.trim();
    check_volume(reader, volume, node.at)
}

/// `SOURCE:TARGET[:OPTIONS]`. A source that is one word, and not beside the app, is the engine's named volume.
fn check_volume(reader: &mut Reader, volume: &str, at: Span) -> Option<String> {
    let (source, rest) = volume.split_at(volume.find(':').unwrap_or(volume.len()));
    if source.is_empty() || !(rest.starts_with(":/") || rest.is_empty() && source.starts_with('/')) {
        reader.error(at, format!("`{volume}` is not a volume, SOURCE:/TARGET[:OPTIONS]"));
        return None;
    }
    let is_path = source.contains('/') || reader.path(source).exists();
    Some(if is_path { reader.path_text(source) + rest } else { volume.into() })
}

/// The stock image and the built-ins run no engine's command, so what it would mount must be among the volumes.
fn add_volumes_of_command(reader: &mut Reader, launch: &mut Launch, at: Span) {
    let needs_no_engine = launch.image.as_deref().is_some_and(|image| ImageKind::of(image) != ImageKind::Other);
    let Some(command) = launch.command.as_ref().filter(|_| needs_no_engine) else { return };
    let words = shlex::split(command).unwrap_or_default();
    let Some(image_at) = words.iter().position(|word| word.contains("{{IMAGE}}")) else { return };
    for (word, next) in words[..image_at].iter().zip(&words[1..]) {
        let (option, value) = word.split_once('=').unwrap_or((word, next));
        let is_volume = ["-v", "--volume", "-B", "--bind"].contains(&option);
        if option == "--mount" || is_volume && (has_expressions(value) || value.contains(",/")) {
            reader
                .error(at, format!("this image needs no engine, so `{option} {value}` is not mounted: use `volumes`"));
        } else if is_volume {
            launch.volumes.extend(check_volume(reader, value, at));
        }
    }
}

fn read_slot_rules(reader: &mut Reader, node: &Node) -> Vec<SlotRule> {
    let mut rules = Vec::new();
    for item in reader.list(node) {
        if is_map(&item) {
            // `h0: 4`, which YAML reads as a map.
            for Entry { key, at, node } in reader.map(&item) {
                let rule = format!("{key}:{}", reader.text(&node).unwrap_or_default());
                rules.extend(reader.check(at, rule.parse::<SlotRule>()));
            }
        } else {
            rules.extend(reader.parse(&item, |rule| rule.parse().map_err(|cause| format!("`{rule}`: {cause}"))));
        }
    }
    rules
}

fn check_groups(reader: &mut Reader, routing: &mut Routing, at: Span) {
    let Some(Ok(regex)) = routing.group_regex.as_deref().map(limits::regex) else { return };
    let groups = regex.captures_len() - 1;
    if groups == 0 && routing.group_index.is_empty() {
        routing.group_index.push(0);
    }
    if let Some(index) = routing.group_index.iter().find(|index| **index > groups) {
        reader.error(at, format!("`group_index` names group {index}, but `group_regex` has {groups}"));
    }
}
