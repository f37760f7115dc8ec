//! Declared pipelines: `for_each`, `from`, `gather`, `after`, `inputs` and `outputs`, and the tasks that they foretell.

mod conflicts;
mod file_pattern;
mod for_each;
mod key_sources;
mod logs;
mod mounts;
mod names;
mod order;
mod plan;

pub use plan::{Plan, PlannedTask};

use crate::app::AppDraft;
use crate::module::read_word;
use crate::reader::{Fields, Reader, is_map};
use crate::report::{Severity, Span};
use crate::yaml::{Node, Value};
use for_each::ForEach;
use order::Order;
use scalebox_model::{Gather, ModuleSpec, PathRole, Row, Wiring, limits};
use std::path::PathBuf;

const KEYS: [&str; 6] = ["for_each", "from", "gather", "after", "inputs", "outputs"];
pub(crate) const GATHER_KEYS: &[&[&str]] = &[&["from"], &["by"], &["per"]];

/// What the checks need of one module beyond its spec.
pub(crate) struct Stage {
    keys: Fields,
    for_each: Option<ForEach>,
    inputs_at: Vec<Span>,
    outputs_at: Vec<Span>,
    pub log_at: Option<Span>,
}

impl Stage {
    fn at(&self, key: &str) -> Span {
        self.keys.get(key).at
    }

    fn path_at(&self, role: PathRole, index: usize) -> Span {
        if role == PathRole::Input { self.inputs_at[index] } else { self.outputs_at[index] }
    }

    fn first_key(&self) -> Option<&'static str> {
        KEYS.into_iter().find(|key| !self.keys.get(key).is_unset())
    }

    fn own_fields(&self) -> impl Iterator<Item = &String> {
        self.for_each.iter().flat_map(|for_each| &for_each.names)
    }
}

/// Where the app's tasks run, and so where its tables and paths start.
pub(crate) fn working_dir(reader: &Reader) -> PathBuf {
    reader.context.earlier.working_dir.as_ref().map_or(reader.context.working_dir.clone(), |dir| dir.0.clone().into())
}

/// Reads all of a module's keys but `for_each`, whose table is read once the whole app is known.
pub(crate) fn read_stage(reader: &mut Reader, keys: Fields, spec: &mut ModuleSpec) -> Stage {
    spec.declared.from = module_names(reader, keys.get("from"));
    spec.declared.after = module_names(reader, keys.get("after"));
    spec.declared.gather = read_gather(reader, keys.get("gather"));
    let (inputs_at, outputs_at, files) = (Vec::new(), Vec::new(), &mut spec.launch.files);
    let mut stage = Stage { keys, for_each: None, inputs_at, outputs_at, log_at: None };
    (stage.inputs_at, files.inputs) = read_paths(reader, stage.keys.get("inputs"));
    (stage.outputs_at, files.outputs) = read_paths(reader, stage.keys.get("outputs"));
    files.followed =
        spec.declared.gather.as_ref().map_or(spec.declared.from.clone(), |gather| vec![gather.from.clone()]);
    match stage.first_key() {
        Some(key) if spec.launch.batch_atomic => reader
            .error(stage.at(key), format!("`{key}` is about single tasks, so the module cannot have `batch_atomic`")),
        Some(key) if spec.service.is_some() => {
            reader.error(stage.at(key), format!("a service takes no tasks, so it cannot have `{key}`"));
        }
        _ => {}
    }
    stage
}

fn module_names(reader: &mut Reader, node: &Node) -> Vec<String> {
    let names = reader.words(node).into_iter();
    names.inspect(|(at, name)| reader.check_module(Severity::Error, *at, name)).map(|(_, name)| name).collect()
}

fn read_gather(reader: &mut Reader, node: &Node) -> Option<Gather> {
    if !is_map(node) {
        let written = reader.text(node)?;
        reader.error(node.at, format!("`gather` takes a map: write `gather: {{from: {written}}}`"));
        return None;
    }
    let keys = reader.fields(node, GATHER_KEYS, |_| None);
    let by = reader.words(keys.get("by")).into_iter().map(|(_, name)| name).collect();
    let [mut from, mut per] = ["from", "per"].map(|key| module_names(reader, keys.get(key)));
    if from.len() != 1 || per.len() > 1 {
        reader.error(node.at, "`gather` needs `from` with one module, and `per` takes one too");
    }
    Some(Gather { from: from.pop()?, by, per: per.pop() })
}

fn read_paths(reader: &mut Reader, node: &Node) -> (Vec<Span>, Vec<String>) {
    let items = if let Value::List(items) = &node.value { &items[..] } else { std::slice::from_ref(node) };
    if items.len() > limits::DECLARED_PATHS {
        reader.error(node.at, format!("{} paths are past the limit of {}", items.len(), limits::DECLARED_PATHS));
        return Default::default();
    }
    let mut read = |item: &Node| {
        let path = read_word(reader, item)?;
        Some((item.at, if path.starts_with("~/") { reader.path_text(&path) } else { path }))
    };
    items.iter().filter(|item| !item.is_unset()).filter_map(&mut read).unzip()
}

/// Checks the app as a whole, completes its modules, and works out the tasks that can be known before any has run.
pub(crate) fn complete(reader: &mut Reader, app: &mut AppDraft, mut stages: Vec<Stage>) {
    if stages.iter().all(|stage| stage.first_key().is_none()) {
        return;
    }
    let (dir, expected) = (working_dir(reader), names::used_by(&app.spec));
    for (stage, spec) in stages.iter_mut().zip(&mut app.spec.modules) {
        stage.for_each = for_each::read(reader, stage.keys.get("for_each"), &spec.name, &dir, &expected);
        let is_derived = !spec.declared.from.is_empty() || spec.declared.gather.is_some();
        match stage.for_each.as_ref().filter(|_| is_derived).map(|for_each| &for_each.rows) {
            Some(rows) if rows.len() > limits::MULTIPLYING_ROWS => reader.error(
                stage.at("for_each"),
                format!(
                    "beside `from` or `gather`, {} rows are past the limit of {}",
                    rows.len(),
                    limits::MULTIPLYING_ROWS
                ),
            ),
            Some(rows) => spec.declared.rows = rows.iter().map(|(row, _)| Row::clone(row)).collect(),
            None => {}
        }
    }
    // Each later check would only repeat what an earlier one has said.
    if reader.report.errors() > 0 {
        return;
    }
    let number_of = |name: &str| app.spec.modules.iter().position(|module| module.name == name);
    let wiring = match Wiring::of(&app.spec) {
        Ok(wiring) => wiring,
        Err(error) => {
            return reader
                .error(stages[number_of(&error.module).expect("it names its own")].at(error.key), error.message);
        }
    };
    let order = Order::of(app, &stages, &wiring);
    names::check(reader, &app.spec, &stages, &order);
    if reader.report.errors() > 0 {
        return;
    }
    let plan = Plan::of(reader, &app.spec, &mut stages, &order);
    conflicts::check(reader, &app.spec, &stages, &order, &plan, &dir);
    logs::check(reader, &app.spec, &stages, &plan, &dir);
    mounts::add(&mut app.spec, &plan, &dir);
    key_sources::add(&mut app.spec, &dir);
    app.plan = plan;
}
