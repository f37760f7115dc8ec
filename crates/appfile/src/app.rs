//! An app file, from its path to the checked app.

use crate::cluster::{declared_data_root, read_clusters};
use crate::git::{Checkouts, GitAddress, work_tree};
use crate::module::{module_entries, read_module};
use crate::pipeline::Plan;
use crate::reader::{Fields, Reader};
use crate::report::{Report, Severity, SourceFile, Span};
use crate::scripts::{RUN_VARIABLE, check_use_of_vtask_dir};
use crate::setting_table::{APP_SETTINGS, DATA_ROOT};
use crate::text_file::read_text;
use crate::variables::Variables;
use crate::yaml::{self, Entry, Node, Value};
use crate::{Context, pipeline, settings};
use scalebox_model::{AppSpec, ClusterSpec, DistMode, LOCAL_CLUSTER, NewTask, VtaskRole, check_host_name, limits};
use std::path::{Path, PathBuf};

pub const DEFAULT_APP_FILE: &str = "app.yaml";

pub(crate) const TOP_KEYS: &[&[&str]] = &[
    &["name"],
    &["label"],
    &["version"],
    &["cluster"],
    &["parameters"],
    &["modules"],
    &["clusters"],
    &["specs"],
    &["activate"],
    &["on_end"],
    &["keep_days"],
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AppSource {
    File(PathBuf),
    /// Its `app.yaml`, with `${PWD}` set to the directory.
    Dir(PathBuf),
    /// `git+URL[@REF][#SUBDIR]`.
    Git(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AppFile {
    /// None if the file only declares clusters.
    pub app: Option<AppSpec>,
    /// From `start_task` settings.
    pub start_tasks: Vec<NewTask>,
    /// The tasks that `for_each`, `from` and `gather` foretell.
    pub plan: Plan,
    pub clusters: Vec<ClusterSpec>,
}

/// An app while its settings are read.
#[derive(Default)]
pub(crate) struct AppDraft {
    pub spec: AppSpec,
    pub start_tasks: Vec<NewTask>,
    pub plan: Plan,
    /// Of the modules that name none.
    pub priority: i64,
    pub activate: Option<String>,
    /// An env file gives every module an `ACTION_RUN`.
    pub env_file_names_run_script: bool,
    /// The file has a top-level `cluster`, as those of the original Scalebox do.
    pub names_cluster: bool,
    /// Those that the file declares.
    pub clusters: Vec<ClusterSpec>,
}

/// Reads an app file or a cluster file.
pub fn read_app(source: &AppSource, context: &Context, report: &mut Report) -> Option<AppFile> {
    let mut checkouts = Checkouts::new(context);
    let found = locate(source, context, &mut checkouts).map_err(|message| report.error(None, message)).ok()?;
    let text = read_text(&found.file, &found.shown, limits::APP_FILE_BYTES);
    let text = text.map_err(|message| report.error(None, message)).ok()?;
    let dir = found.file.parent().unwrap_or(&context.working_dir).to_owned();
    let pwd = match (source, &context.earlier.file_and_pwd) {
        (AppSource::File(_), Some((file, pwd))) if *file == found.source => Path::new(&pwd.0),
        (AppSource::File(_), _) => &context.working_dir,
        _ => &dir,
    };
    let mut variables = Variables::load(context, &dir, pwd, report);
    variables.invocation.cluster = context.chosen_cluster().cloned();
    variables.invocation.file_and_pwd = Some((found.source.clone(), pwd.into()));
    let file = Some(SourceFile::quoted(&found.shown, &text));
    let mut reader = Reader { context, report, file, dir, checkouts, module_names: Vec::new() };
    let mut read = read_app_text(&mut reader, &text, &mut variables)?;
    if let Some(app) = &mut read.app {
        if app.name.is_empty() {
            app.name = found.default_name;
        }
        (app.source, app.commit) = (Some(found.source), found.commit);
        work_tree::add_commits(app, &reader.dir);
    }
    Some(read)
}

/// The same for a text that is in no file. Its paths are relative to the working directory.
pub fn read_app_from_text(text: &str, context: &Context, report: &mut Report) -> Option<AppFile> {
    if text.len() > limits::APP_FILE_BYTES {
        report.error(None, format!("an app of {} bytes is past the limit of {}", text.len(), limits::APP_FILE_BYTES));
        return None;
    }
    let text = &*String::from_utf8_lossy(scalebox_model::without_bom(text.as_bytes()));
    let dir = context.working_dir.clone();
    let mut variables = Variables::load(context, &dir, &dir, report);
    variables.invocation.cluster = context.chosen_cluster().cloned();
    let (file, checkouts) = (Some(SourceFile::quoted(DEFAULT_APP_FILE, text)), Checkouts::new(context));
    let mut reader = Reader { context, report, file, dir, checkouts, module_names: Vec::new() };
    let mut read = read_app_text(&mut reader, text, &mut variables)?;
    read.app.iter_mut().filter(|app| app.name.is_empty()).for_each(|app| app.name = "app".into());
    Some(read)
}

struct Located {
    file: PathBuf,
    /// The file's name in messages.
    shown: String,
    source: String,
    default_name: String,
    commit: Option<String>,
}

fn locate(source: &AppSource, context: &Context, checkouts: &mut Checkouts) -> Result<Located, String> {
    let typed = match source {
        AppSource::File(file) => file.clone(),
        AppSource::Dir(dir) => dir.join(DEFAULT_APP_FILE),
        AppSource::Git(address) => return locate_in_git(&address.parse()?, context, checkouts),
    };
    let shown = typed.strip_prefix(".").unwrap_or(&typed).to_string_lossy().into_owned();
    let path = context.working_dir.join(&typed);
    let dir = path.parent().unwrap_or(&path).canonicalize().map_err(|error| format!("cannot read {shown}: {error}"))?;
    let file = dir.join(path.file_name().unwrap_or_default());
    let source = file.to_string_lossy().into_owned();
    Ok(Located { file, shown, source, default_name: name_of_dir(&dir), commit: None })
}

fn locate_in_git(address: &GitAddress, context: &Context, checkouts: &mut Checkouts) -> Result<Located, String> {
    let (path, commit) = checkouts.fetch(address, &context.working_dir)?;
    let (mut file, mut shown) = (path, PathBuf::from(&address.subdir));
    if file.is_dir() {
        file.push(DEFAULT_APP_FILE);
        shown.push(DEFAULT_APP_FILE);
    }
    let shown = shown.to_string_lossy().into_owned();
    if !file.exists() {
        return Err(format!("{address} has no {shown}"));
    }
    Ok(Located { file, shown, source: address.to_string(), default_name: address.name(), commit: Some(commit) })
}

pub(crate) fn name_of_dir(dir: &Path) -> String {
    dir.file_name().map_or("app".into(), |name| name.to_string_lossy().into())
}

pub(crate) fn read_app_text(reader: &mut Reader, text: &str, variables: &mut Variables) -> Option<AppFile> {
    let mut root = yaml::parse(text).map_err(|(at, message)| reader.error(at, message)).ok()?;
    if let Some(jobs) = entry(&root, "jobs") {
        let message = "`jobs` is the format from before 2026. Today `jobs` is `modules`, `sink_jobs` is `sink_modules`, \
                       `message_router` is `main_router` and `start_message` is `start_task`";
        reader.error(jobs.at, message);
        return None;
    }
    let names_cluster = entry(&root, "cluster").is_some();
    if let (Some(cluster), Value::Map(entries)) = (reader.context.chosen_cluster(), &mut root.value) {
        entries.retain(|entry| entry.key != "cluster");
        let value = Value::Text { text: cluster.clone(), is_quoted: true };
        entries.push(Entry { key: "cluster".into(), at: Span::line(1), node: Node { at: Span::line(1), value } });
    }
    choose_data_root(reader, &root, variables);
    prepare(reader, variables, &mut root, Level::Top);
    let fields = reader.fields(&root, TOP_KEYS, |key| settings::misplaced(APP_SETTINGS, key, "`parameters`"));
    let mut file = AppFile { clusters: read_clusters(reader, fields.get("clusters")), ..AppFile::default() };
    let modules = module_entries(reader, fields.get("modules"));
    if modules.len() > limits::MODULES_PER_APP {
        let message = format!("{} modules are past the limit of {}", modules.len(), limits::MODULES_PER_APP);
        reader.error(modules[limits::MODULES_PER_APP].at, message);
    } else if !modules.is_empty() {
        let env_file_names_run_script = variables.is_in_a_file(RUN_VARIABLE);
        let clusters = file.clusters.clone();
        let app = AppDraft { env_file_names_run_script, names_cluster, clusters, ..AppDraft::default() };
        let AppDraft { spec, start_tasks, plan, .. } = read_modules(reader, &fields, &modules, app);
        let submitter = variables.submitter(reader.report);
        variables.invocation.working_dir = Some(pipeline::working_dir(reader).into());
        file.app = Some(AppSpec { submitter, invocation: variables.invocation.clone(), ..spec });
        (file.start_tasks, file.plan) = (start_tasks, plan);
        check_update_keeps_data_roots(reader, &file.clusters, fields.get("clusters").at);
    } else if file.clusters.is_empty() && reader.report.errors() == 0 {
        reader.error(entry(&root, "modules").map_or(Span::line(1), |modules| modules.at), "the app has no `modules`");
    }
    variables.report_faults(reader.report);
    reader.report.accept(file)
}

/// An update declares no cluster, so tasks would get a new `${CLUSTER_DATA_DIR}` beside the old data root.
fn check_update_keeps_data_roots(reader: &mut Reader, clusters: &[ClusterSpec], at: Span) {
    for cluster in clusters.iter().filter(|_| reader.context.earlier.file_and_pwd.is_some()) {
        let Some(declared) = cluster.parameters.get(DATA_ROOT[0]) else { continue };
        if reader.check(at, (reader.context.data_root)(&cluster.name)).is_some_and(|present| present != *declared) {
            let name = &cluster.name;
            reader.error(
                at,
                format!(
                    "an update cannot change the data root of cluster {name}: run `scalebox cluster create FILE` first"
                ),
            );
        }
    }
}

pub(crate) fn entry<'n>(node: &'n Node, key: &str) -> Option<&'n Entry> {
    let Value::Map(entries) = &node.value else { return None };
    entries.iter().find(|entry| entry.key == key)
}

/// `CLUSTER_DATA_DIR` depends on the file's own `cluster` and `clusters`, so those are looked at first.
fn choose_data_root(reader: &mut Reader, root: &Node, variables: &mut Variables) {
    let mut expanded = |node: &Node| variables.expand(node.as_text()?).ok().filter(|text| !text.is_empty());
    let cluster = entry(root, "cluster").and_then(|cluster| expanded(&cluster.node)).unwrap_or(LOCAL_CLUSTER.into());
    let data_root = declared_data_root(root, &cluster).and_then(expanded);
    variables.data_root = data_root.map(|root| reader.path_text(&root));
    variables.cluster = cluster;
}

/// Where in the file a map stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Top,
    Modules,
    Module,
    Settings,
    /// In a start task's body, where `comment` is data.
    Body,
    Other,
}

/// Drops remarks and replaces variables, inside scalars alone.
fn prepare(reader: &mut Reader, variables: &mut Variables, node: &mut Node, level: Level) {
    match &mut node.value {
        Value::Null | Value::Invalid => {}
        Value::Text { text, .. } => match expand(reader, variables, text, node.at) {
            Some(expanded) => *text = expanded,
            None => node.value = Value::Invalid,
        },
        Value::List(items) => items.retain_mut(|item| {
            prepare(reader, variables, item, if level == Level::Body { level } else { Level::Other });
            level == Level::Body || !matches!(&item.value, Value::Map(entries) if entries.is_empty())
        }),
        Value::Map(entries) => entries.retain_mut(|Entry { key, at, node }| {
            let is_module = level == Level::Modules && matches!(node.value, Value::Map(_));
            let inner = match (level, key.as_str()) {
                (Level::Body, _) => Level::Body,
                (_, "comment" | "memo") if !is_module => return false,
                (_, "vcluster") if !is_module => {
                    reader.add(Severity::Warning, *at, "`vcluster` is ignored");
                    return false;
                }
                (Level::Top, "specs") | (Level::Module, "run") => return true,
                (Level::Top | Level::Module | Level::Settings, "activate" | "on_end") => return true,
                (Level::Top | Level::Module, "arguments" | "parameters") => Level::Settings,
                (Level::Top, "modules") => Level::Modules,
                (Level::Modules, _) => Level::Module,
                (_, "start_task") => Level::Body,
                _ => Level::Other,
            };
            prepare(reader, variables, node, inner);
            expand(reader, variables, key, *at).map(|expanded| *key = expanded).is_some()
        }),
    }
}

fn expand(reader: &mut Reader, variables: &mut Variables, text: &str, at: Span) -> Option<String> {
    let expanded =
        if text.contains('\0') { Err(vec!["a value cannot hold a NUL".into()]) } else { variables.expand(text) };
    expanded.map_err(|errors| errors.iter().for_each(|message| reader.error(at, message))).ok()
}

pub(crate) fn read_cluster_name(reader: &mut Reader, node: &Node) -> Option<String> {
    reader.parse(node, |name| check_host_name(name).map(|()| name.to_owned()))
}

fn read_modules(reader: &mut Reader, fields: &Fields, modules: &[Entry], mut app: AppDraft) -> AppDraft {
    reader.module_names = modules.iter().map(|module| module.key.clone()).collect();
    app.spec = AppSpec {
        name: reader.string(fields.get("name")).unwrap_or_default(),
        label: reader.string(fields.get("label")),
        version: reader.string(fields.get("version")),
        cluster: read_cluster_name(reader, fields.get("cluster")).unwrap_or(LOCAL_CLUSTER.into()),
        ..AppSpec::default()
    };
    let keys = settings::among_keys(fields, &["activate", "on_end", "keep_days"]);
    let written = settings::collect(reader, APP_SETTINGS, &[fields.get("parameters"), &keys]);
    written.apply(reader, &mut app);
    for unknown in written.unknown {
        reader.add(unknown.severity, unknown.at, unknown.message);
    }
    let mut stages = Vec::new();
    for entry in modules {
        let (module, start_tasks, stage) = read_module(reader, entry, &app);
        stages.push(stage);
        let is_router = app.spec.router.as_ref() == Some(&module.name);
        if module.service.is_some() && (is_router || module.routing.mode == DistMode::SlotBound) {
            reader.error(entry.at, "a service takes no tasks, so it cannot be the router or SLOT-BOUND");
        }
        app.spec.modules.push(module);
        app.start_tasks.extend(start_tasks);
    }
    let roles = || app.spec.modules.iter().map(|module| module.admission.vtask_role);
    if let Some(member) = roles().position(|role| role.is_some())
        && !roles().any(|role| role == Some(VtaskRole::Head))
    {
        reader.error(modules[member].at, "`vtask_role` does nothing while no module is the `head`");
    }
    for (module, entry) in app.spec.modules.iter().zip(modules) {
        reader.check(entry.at, check_use_of_vtask_dir(module, &app.spec.modules));
    }
    if let Some(cluster) = &reader.context.cluster
        && app.spec.modules.iter().all(|module| module.cluster != *cluster)
    {
        reader.error(
            modules[0].at,
            format!("--cluster {cluster} would change nothing: every module names its own `cluster`"),
        );
    }
    pipeline::complete(reader, &mut app, stages);
    app
}
