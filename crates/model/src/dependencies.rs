//! Fields, and what makes one task wait for others: a module's declarations, `--after` and explicit graphs.

use crate::{TaskId, Text, limits, platform_variables};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Named values that pass on to the tasks that follow from a task. Unlike headers they steer nothing.
pub type Fields = BTreeMap<String, String>;

/// The variables that hold a task's declared paths.
const PATH_NAMES: [&str; 4] = ["input", "inputs", "output", "outputs"];
/// A shell or the loader would obey a table's value under one of these names, or put its own in its place.
const SYSTEM_NAMES: [&str; 17] = [
    "PATH",
    "HOME",
    "TMPDIR",
    "IFS",
    "ENV",
    "CDPATH",
    "PWD",
    "OLDPWD",
    "SHELLOPTS",
    "SHLVL",
    "UID",
    "EUID",
    "PPID",
    "GROUPS",
    "RANDOM",
    "SECONDS",
    "LINENO",
];
const SYSTEM_PREFIXES: [&str; 3] = ["BASH", "LD_", "SCALEBOX_"];

fn is_taken(name: &str) -> bool {
    PATH_NAMES.contains(&name)
        || name.starts_with(|first: char| first.is_ascii_uppercase())
            && (SYSTEM_NAMES.into_iter().chain(platform_variables()).any(|taken| taken == name)
                || SYSTEM_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
}

/// A field becomes a shell variable, so its name must be a free one.
pub fn check_field_name(name: &str) -> Result<(), String> {
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        Err(format!("`{name:.100}` cannot name a field: use letters, digits and `_`"))
    } else if name.starts_with(|first: char| first.is_ascii_digit()) {
        Err(format!("`{name:.100}` cannot name a field, since it starts with a digit"))
    } else if is_taken(name) {
        Err(format!("`{name}` cannot name a field, since scripts get a variable of that name"))
    } else {
        Ok(())
    }
}

pub fn check_fields(fields: &Fields) -> Result<(), String> {
    let size: usize = fields.iter().map(|(name, value)| name.len() + value.len()).sum();
    if size > limits::FIELDS_BYTES {
        return Err(format!("fields of {size} bytes are past the limit of {}", limits::FIELDS_BYTES));
    }
    fields.iter().try_for_each(|(name, value)| match value.contains('\0') {
        true => Err(format!("the field `{name:.100}` cannot hold a NUL byte")),
        false => check_field_name(name),
    })
}

/// A field never changes on the way, so a task with one value can add to no group with another.
pub fn merge_fields(mut fields: Fields, more: &Fields) -> Result<Fields, String> {
    for (name, value) in more {
        if fields.insert(name.clone(), value.clone()).is_some_and(|other| other != *value) {
            return Err(format!("the field `{name}` repeats: it is passed on already, with another value"));
        }
    }
    check_fields(&fields).map(|()| fields)
}

/// The variable by which a script names the tasks of a module that it follows or gathers.
pub fn module_variable(module: &str) -> String {
    module.replace(['-', '.'], "_")
}

/// Where a module's tasks come from, besides being added or emitted, and what they wait for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Declared {
    pub from: Vec<String>,
    pub gather: Option<Gather>,
    pub after: Vec<String>,
    /// `for_each` beside `from` or `gather`: each task of theirs is made once for each row. Without those two,
    /// `for_each` gives ordinary start tasks, and this is empty.
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gather {
    pub from: String,
    pub by: Vec<String>,
    pub per: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub body: String,
    pub fields: Fields,
}

impl Declared {
    /// The modules whose successes each give this one a task.
    pub fn parents(&self) -> &[String] {
        self.gather.as_ref().map_or(&self.from, |gather| gather.per.as_slice())
    }

    /// Whether each of its tasks gathers all of a module, and not a group.
    pub fn gathers_all(&self) -> bool {
        self.gather.as_ref().is_some_and(|gather| gather.by.is_empty() && gather.per.is_none())
    }

    /// Whether its tasks may have to wait for a group of others.
    pub fn has_barrier(&self) -> bool {
        self.gather.is_some() || !self.after.is_empty()
    }

    pub fn by(&self) -> &[String] {
        self.gather.as_ref().map_or(&[], |gather| &gather.by)
    }

    /// The body and fields of the group that a member with these fields belongs to. With no `by` it has neither.
    pub fn group_of(&self, member: &Fields) -> (Option<Text>, Fields) {
        let own = || self.by().iter().filter_map(|name| member.get_key_value(name));
        let values = own().map(|(_, value)| value.as_str()).collect::<Vec<_>>().join(",");
        let fields = own().map(|(name, value)| (name.clone(), value.clone())).collect();
        ((!self.by().is_empty()).then(|| values.as_str().into()), fields)
    }

    /// The tasks for one group, or for one set of parents, which has the first's body and the fields of all. Where
    /// that has no body, a task has its row's, else its module's name.
    pub fn tasks_for(&self, module: &str, body: Option<&Text>, fields: &Fields) -> Result<Vec<(Text, Fields)>, String> {
        let only_row = [Row { body: module.into(), fields: Fields::new() }];
        let task = |row: &Row| {
            Ok((body.cloned().unwrap_or_else(|| row.body.as_str().into()), merge_fields(fields.clone(), &row.fields)?))
        };
        if self.rows.is_empty() { &only_row } else { &self.rows[..] }.iter().map(task).collect()
    }
}

/// What a new task waits for, as its sender names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum After {
    /// `task add --after`.
    Tasks(Vec<TaskId>),
    Line(GraphLine),
}

impl After {
    /// None for an empty list.
    pub fn tasks(ids: Vec<TaskId>) -> Option<Box<Self>> {
        (!ids.is_empty()).then(|| Self::Tasks(ids).into())
    }
}

/// A task's place in an explicit graph. None of a graph's tasks starts until its last line has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GraphLine {
    /// A hash of the whole file.
    pub graph: u64,
    /// From 0.
    pub number: u32,
    pub is_last: bool,
    /// The numbers of the lines that it waits for, each once. The sender has checked that they make no cycle.
    pub after: Vec<u32>,
    /// The longest path that starts with it, in milliseconds.
    pub ahead_ms: u64,
}

/// Stands for a task's result in the keys of the tasks that depend on it.
pub type ResultHash = [u8; 16];

/// What a success hands on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Product {
    /// Its declared outputs, as a script names them.
    pub outputs: Vec<String>,
    /// Of those outputs, or with none of its key and standard output.
    pub hash: ResultHash,
}

/// A task that another follows or gathers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub task: TaskId,
    pub module: String,
    /// Members sort by this into the order of the table or list.
    pub order: Vec<u64>,
    pub body: Text,
    pub fields: Fields,
    /// None if its host reported none.
    pub product: Option<Product>,
    /// If so, `Read::Members` gives it.
    pub has_stdout: bool,
}

/// What an attempt is told of the tasks before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Upstream {
    /// The tasks that it follows or gathers, in order. None if there are too many to send, and `Read::Members` must.
    pub members: Option<Vec<Member>>,
    /// The wrapping sum, as little-endian numbers, of the products' hashes of all tasks that it comes after.
    pub after: ResultHash,
}
