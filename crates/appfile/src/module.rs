//! One module of an app file.

use crate::app::{AppDraft, read_cluster_name};
use crate::pipeline::{Stage, read_stage};
use crate::reader::{Fields, Reader, is_map};
use crate::report::{Severity, Span};
use crate::scripts::{HOOKS, check_run_script};
use crate::setting_table::{MODULE_SETTINGS, SLOTS};
use crate::settings::{self, OLD_START_TASK, Unknown};
use crate::volumes::{Cluster, add_volumes_of_command, read_volumes};
use crate::yaml::{Entry, Node, Value};
use crate::{idle_settings, left_out, placeholders, slot_rules};
use scalebox_model::*;
use std::collections::BTreeSet;
use std::path::Path;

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
    &["for_each"],
    &["from"],
    &["gather"],
    &["after"],
    &["inputs"],
    &["outputs"],
    &["log"],
    &["activate"],
];

/// A module while its settings are read.
#[derive(Default)]
pub(crate) struct ModuleDraft {
    pub spec: ModuleSpec,
    pub start_tasks: Vec<NewTask>,
    pub on_head: bool,
}

/// The entries of `modules`. A name such as `calc-[12]` stands for one module for each character in the brackets.
pub(crate) fn module_entries(reader: &mut Reader, node: &Node) -> Vec<Entry> {
    let (mut entries, mut names) = (Vec::new(), BTreeSet::new());
    for entry in reader.map(node) {
        let parts = entry.key.split_once('[').and_then(|(start, rest)| Some((start, rest.split_once(']')?)));
        let keys = match parts.filter(|(_, (characters, _))| !characters.is_empty()) {
            Some((start, (characters, end))) => {
                if characters.trim_matches('-').contains('-') {
                    let message = format!("`[{characters}]` is no range: each character, `-` too, makes one module");
                    reader.add(Severity::Warning, entry.at, message);
                }
                characters.chars().map(|character| format!("{start}{character}{end}")).collect()
            }
            None => vec![entry.key.clone()],
        };
        for key in keys {
            if !names.insert(key.clone()) {
                reader.error(entry.at, format!("the module `{key}` is repeated"));
            } else if entries.len() <= limits::MODULES_PER_APP || key == entry.key {
                entries.push(Entry { key, at: entry.at, node: entry.node.clone() });
            }
        }
    }
    entries
}

/// The module, its start tasks, and what the checks of the whole pipeline need.
pub(crate) fn read_module(reader: &mut Reader, entry: &Entry, app: &AppDraft) -> (ModuleSpec, Vec<NewTask>, Stage) {
    reader.check(entry.at, check_module_name(&entry.key));
    let hint = |key: &str| settings::misplaced(MODULE_SETTINGS, key, "`arguments` or `parameters`");
    let fields = reader.fields(&entry.node, MODULE_KEYS, hint);
    let keys = settings::among_keys(&fields, &["log", "activate"]);
    let written =
        settings::collect(reader, MODULE_SETTINGS, &[fields.get("arguments"), fields.get("parameters"), &keys]);
    let image = choose_image(reader, entry, &fields, written.texts.get("code_path"), app);
    let mut draft = ModuleDraft { spec: read_keys(reader, &entry.key, &fields, image, app), ..ModuleDraft::default() };
    draft.spec.needs.priority = app.priority;
    if draft.spec.launch.image.is_none() {
        draft.spec.launch.activate.clone_from(&app.activate);
    }
    written.apply(reader, &mut draft);
    let ModuleDraft { mut spec, mut start_tasks, on_head } = draft;
    let needs_a_slot = app.spec.router.as_ref() == Some(&spec.name) || spec.routing.mode == DistMode::SlotBound;
    let rules = slot_rules::read_slot_rules(reader, fields.get(SLOTS[0]));
    spec.slots.rules = slot_rules::complete(rules, on_head, needs_a_slot && spec.service.is_none());

    if let Some(at) = written.place_of("resident").filter(|_| spec.launch.resident.is_some()) {
        spec.launch.resident = spec.slots.batch_size.or(Some(1));
        if spec.launch.batch_atomic {
            reader.error(at, "a resident script answers each task, so it cannot have `batch_atomic`");
        }
    }
    let prints_data = spec.launch.run.is_some() || spec.launch.resident.is_some();
    spec.launch.output.whole_stdout = prints_data && written.place_of("output_text_size").is_none();
    let code_at = written.place_of("code_path");
    match spec.launch.code.as_ref().filter(|code| !Path::new(&code.path).exists()) {
        Some(Code { path, .. }) if slot_rules::may_be_on_head(&spec.slots.rules) => reader.error(
            code_at.unwrap_or(entry.at),
            format!(
                "`code_path` {path}: No such file or directory. Only a module whose `slots` are all off the head may \
                 leave its code to its hosts"
            ),
        ),
        Some(Code { path, .. }) => {
            let message = format!("this machine lacks {path}, so each host of the module's slots must have it");
            reader.add(Severity::Note, code_at.unwrap_or(entry.at), message);
        }
        None if app.env_file_names_run_script => {}
        None => check_run_script(reader, &mut spec.launch, code_at.unwrap_or(entry.at)),
    }
    check_groups(reader, &mut spec.routing, written.place_of("group_index").unwrap_or(entry.at));
    let is_stock = spec.launch.image.as_deref().map(ImageKind::of) == Some(ImageKind::Stock);
    let only_forwards = code_at.is_none() && fields.get("run").is_unset() && (is_stock || spec.launch.image.is_none());
    report_unknown_settings(reader, &written.unknown, &spec.launch, only_forwards);

    for task in &mut start_tasks {
        task.module.get_or_insert_with(|| spec.name.clone());
    }
    crate::needs::check(reader, &spec, |name| written.place_of(name));
    idle_settings::check_settings(reader, &spec, |name| written.place_of(name));
    idle_settings::check_volumes(reader, &spec.launch, fields.get("volumes").at);
    idle_settings::check_builtin_options(reader, &spec.launch, fields.get("environments").at);
    left_out::check_locations(reader, &spec.launch, fields.get("environments").at);
    left_out::check_scripts(reader, &spec.launch, code_at.unwrap_or(entry.at));
    let mut stage = read_stage(reader, fields, &mut spec);
    stage.log_at = written.place_of("log");
    if let Some(at) = stage.log_at.filter(|_| spec.service.is_some() && spec.launch.log.is_some()) {
        reader.error(at, "`log` is for tasks, and a service has none: redirect its output in `run`");
    }
    choose_mounts(&mut spec.launch);
    spec.settings = written.texts;
    (spec, start_tasks, stage)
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

/// A module with `run` or declared files works in the submitter's directory. Only a run.sh, as in the original's apps,
/// needs the host's root.
fn choose_mounts(launch: &mut Launch) {
    launch.mounts_working_dir = launch.image.is_some()
        && !(launch.files.inputs.is_empty() && launch.files.outputs.is_empty() && launch.log.is_none());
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

/// A module with no `base_image` that is written as the original Scalebox's are gets the image that they get there.
fn choose_image(
    reader: &mut Reader,
    module: &Entry,
    fields: &Fields,
    code_path: Option<&String>,
    app: &AppDraft,
) -> Option<String> {
    let has_original_form =
        app.names_cluster && fields.get("run").is_unset() && code_path.is_none_or(|path| path.starts_with('/'));
    if !has_original_form || !fields.get("base_image").is_unset() {
        return read_image(reader, fields.get("base_image"));
    }
    let (name, stock) = (&module.key, ImageKind::STOCK_NAME);
    let message = format!(
        "module {name} has no `base_image` and gets the stock image, {stock}, as in the original Scalebox; \
         `base_image: none` asks for a plain process"
    );
    reader.add(Severity::Note, module.at, message);
    Some(stock.into())
}

fn read_keys(reader: &mut Reader, name: &str, fields: &Fields, image: Option<String>, app: &AppDraft) -> ModuleSpec {
    let cluster_name = read_cluster_name(reader, fields.get("cluster")).unwrap_or(app.spec.cluster.clone());
    let cluster = Cluster { name: &cluster_name, declared: &app.clusters };
    let mut launch = Launch {
        run: read_run(reader, fields.get("run")),
        image,
        command: reader.parse(fields.get("command"), check_command),
        environments: read_environments(reader, fields.get("environments")),
        volumes: read_volumes(reader, cluster, fields.get("volumes")),
        ..Launch::default()
    };
    let run = launch.run.as_ref().map(placeholders::with_whole_bodies);
    launch.files.takes_path_forms = run != launch.run;
    if let Some(run) = &run {
        reader.check(fields.get("run").at, placeholders::check_run(run));
    }
    add_volumes_of_command(reader, cluster, &mut launch, fields.get("command").at);
    if let Some(Run::Argv(argv)) = &run {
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
        cluster: cluster_name,
        launch,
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

/// YAML reads `{}` and `{name}` as maps.
pub(crate) fn read_word(reader: &mut Reader, item: &Node) -> Option<String> {
    match &item.value {
        Value::Map(entries) if entries.is_empty() => Some("{}".into()),
        Value::Map(entries) if entries.len() == 1 && entries[0].node.is_unset() => {
            Some(format!("{{{}}}", entries[0].key))
        }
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
    let image = Some(reader.text(node)?.trim()).filter(|image| !image.eq_ignore_ascii_case("none"))?;
    reader.check(node.at, check_expressions(image).and(left_out::check_image(image)));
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
