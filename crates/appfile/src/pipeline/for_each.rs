//! `for_each`: the rows of a table, of matching files, of lists and ranges, and of their combinations.

use super::file_pattern;
use crate::reader::{Reader, is_map};
use crate::yaml::{Entry, Node, Value};
use regex::Regex;
use scalebox_model::{Fields, NewTask, Row, check_field_name, check_fields, limits, module_variable};
use scalebox_sheet::{Header, Sheet, field_name};
use std::path::Path;
use std::sync::Arc;
use std::sync::LazyLock;

pub(super) struct ForEach {
    pub names: Vec<String>,
    pub rows: Vec<(Row, Option<TableRow>)>,
    /// Each row's body is a file that a pattern has matched.
    pub has_file_bodies: bool,
}

/// Where in a table a task's fields come from.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct TableRow {
    table: Arc<(String, Vec<String>)>,
    line: usize,
}

impl TableRow {
    /// With the column of the first of these fields that the table has.
    pub fn describe<'a>(&self, mut fields: impl Iterator<Item = &'a str>) -> String {
        let (file, names) = &*self.table;
        let column = fields.find_map(|field| names.iter().position(|name| name == field));
        let column = column.map(|at| format!(", column {} ({})", at + 1, names[at])).unwrap_or_default();
        format!("{file}, row {}{column}", self.line)
    }
}

/// `expected` are the names that the app uses, by which a table's header is told from a title.
pub(super) fn read(reader: &mut Reader, node: &Node, module: &str, dir: &Path, expected: &[String]) -> Option<ForEach> {
    if !is_map(node) {
        let once = |text: &str| match text.eq_ignore_ascii_case("once") {
            true => Ok(vec![(Row { body: module.into(), fields: Fields::new() }, None)]),
            false => Err(format!("`for_each` takes `once`, or a map such as `{{table: {text}}}` or `{{seed: 1..5}}`")),
        };
        return reader.parse(node, once).map(|rows| ForEach { names: Vec::new(), rows, has_file_bodies: false });
    }
    let (mut entries, mut all) = (reader.map(node), None::<ForEach>);
    if entries.is_empty() {
        reader.error(node.at, "`for_each` is empty; for one task, write `for_each: once`");
    }
    let own_bodies = entries.iter().position(|entry| ["table", "files"].contains(&&*entry.key));
    for (number, Entry { key, at, node }) in entries.drain(..).enumerate() {
        let modules: Vec<_> = reader.module_names.iter().map(|name| module_variable(name)).collect();
        let check_name = |name: &str| match check_field_name(name) {
            _ if modules.iter().any(|module| module == name) => {
                Err(format!("`{name}` cannot name a field, since a module has that name"))
            }
            _ if all.iter().flat_map(|all| &all.names).any(|taken| taken == name) => {
                Err(format!("the field `{name}` is repeated"))
            }
            checked => checked,
        };
        let written = match key.as_str() {
            "table" | "files" => {
                reader.text(&node).map(|text| if text.starts_with("~/") { reader.path_text(text) } else { text.into() })
            }
            _ => None,
        };
        let part =
            match (key.as_str(), written) {
                ("table", Some(file)) => read_table(dir, &file, expected, check_name),
                ("files", Some(pattern)) => file_pattern::matches(dir, &pattern, check_name).map(|(names, rows)| {
                    ForEach { names, rows: rows.into_iter().map(|row| (row, None)).collect(), has_file_bodies: true }
                }),
                ("table" | "files", None) => Err(format!("`{key}` needs one path")),
                _ => check_name(&key).and_then(|()| read_values(&key, &node)),
            };
        let body = |earlier: &str, own: &str| match own_bodies {
            Some(first) if first == number => own.into(),
            Some(_) => earlier.into(),
            None => format!("{earlier},{own}"),
        };
        let combined = match all.take() {
            Some(all) => part.and_then(|part| combine(all, part, body, own_bodies == Some(number))),
            None => part,
        };
        all = Some(reader.check(at, combined)?);
    }
    all
}

fn too_many() -> String {
    format!("`for_each` is past the limit of {} tasks", limits::FOR_EACH_TASKS)
}

/// The later part changes fastest.
fn combine(
    first: ForEach,
    next: ForEach,
    body: impl Fn(&str, &str) -> String,
    takes_body: bool,
) -> Result<ForEach, String> {
    if first.rows.len().saturating_mul(next.rows.len()) > limits::FOR_EACH_TASKS {
        return Err(too_many());
    }
    let pairs = first.rows.iter().flat_map(|earlier| next.rows.iter().map(move |later| (earlier, later)));
    let rows = pairs.map(|((earlier, place), (later, later_place))| {
        let fields = earlier.fields.iter().chain(&later.fields).map(|(name, value)| (name.clone(), value.clone()));
        (
            Row { body: body(&earlier.body, &later.body), fields: fields.collect() },
            place.clone().or(later_place.clone()),
        )
    });
    let has_file_bodies = if takes_body { next.has_file_bodies } else { first.has_file_bodies };
    Ok(ForEach { rows: rows.collect(), names: [first.names, next.names].concat(), has_file_bodies })
}

fn read_table(
    dir: &Path,
    file: &str,
    expected: &[String],
    check_name: impl Fn(&str) -> Result<(), String>,
) -> Result<ForEach, String> {
    let text = |error| format!("{error:#}");
    let sheet = Sheet::read_as(&dir.join(file), file.into(), Header::Likely(expected)).map_err(text)?;
    sheet.check_cells_are_one_line().map_err(text)?;
    let table =
        Arc::new((file.to_owned(), sheet.columns.iter().map(|heading| field_name(heading)).collect::<Vec<_>>()));
    let columns = Vec::from_iter(table.1.iter().enumerate().filter(|(_, name)| !name.is_empty()));
    for &(at, name) in &columns {
        let checked = if table.1[..at].contains(name) {
            Err(format!("the field `{name}` is repeated"))
        } else {
            check_name(name)
        };
        checked.map_err(|cause| text(sheet.header_error(at, &cause)))?;
    }
    match sheet.rows.len() {
        0 => return Err(format!("{file} has no rows below its header")),
        count if count > limits::FOR_EACH_TASKS => return Err(too_many()),
        _ => {}
    }
    let rows = sheet.rows.iter().map(|row| {
        let fields = columns.iter().map(|&(at, name)| (name.clone(), row.get(at).into())).collect();
        let longest = || columns.iter().map(|(at, _)| *at).max_by_key(|at| row.get(*at).len()).unwrap_or_default();
        check_fields(&fields).map_err(|cause| text(sheet.error(row, longest(), cause)))?;
        let place = TableRow { table: table.clone(), line: row.line };
        Ok((Row { body: row.get(columns[0].0).into(), fields }, Some(place)))
    });
    let rows = rows.collect::<Result<_, String>>()?;
    Ok(ForEach { names: columns.into_iter().map(|(_, name)| name.clone()).collect(), rows, has_file_bodies: false })
}

fn read_values(name: &str, node: &Node) -> Result<ForEach, String> {
    let items = if let Value::List(items) = &node.value { &items[..] } else { std::slice::from_ref(node) };
    let mut rows = Vec::new();
    for item in items {
        let values = match &item.value {
            Value::Text { text, is_quoted } if !is_quoted || std::ptr::eq(item, node) => {
                range(text)?.unwrap_or(vec![text.clone()])
            }
            Value::Text { text, .. } => vec![text.clone()],
            _ => return Err(format!("`{name}` takes a list of values, such as `[a, b]`, or a range, such as `1..5`")),
        };
        for value in values {
            let task = NewTask {
                body: value.as_str().into(),
                fields: [(name.into(), value.clone())].into(),
                ..NewTask::default()
            };
            task.check()?;
            rows.push((Row { body: value, fields: task.fields }, None));
        }
        if rows.len() > limits::FOR_EACH_TASKS {
            return Err(too_many());
        }
    }
    match rows.is_empty() {
        true => Err(format!("the list of `{name}` is empty")),
        false => Ok(ForEach { names: vec![name.into()], rows, has_file_bodies: false }),
    }
}

/// `1..5`, `01..10` or `0..100..25`, as in a shell's braces. None for a text that is not meant as one.
fn range(text: &str) -> Result<Option<Vec<String>>, String> {
    static MEANT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^-?[0-9][0-9.]* *\.\.[-0-9. =]*$").expect("a valid regex"));
    if !MEANT.is_match(text) {
        return Ok(None);
    }
    let parts: Vec<_> = text.split("..").map(str::trim).collect();
    let numbers: Option<Vec<i64>> = parts.iter().map(|part| part.parse().ok()).collect();
    let (first, last, step) = match numbers.as_deref() {
        Some(&[first, last]) if first <= last => (first, last, 1),
        Some(&[first, last, step]) if first <= last && step > 0 => (first, last, step as usize),
        _ => {
            return Err(format!(
                "`{text}` is no range: write whole numbers, the smaller first, as in `1..5` or `0..100..25`"
            ));
        }
    };
    if last.abs_diff(first) / step as u64 >= limits::FOR_EACH_TASKS as u64 {
        return Err(too_many());
    }
    let width = if parts[0].len() > 1 && parts[0].starts_with('0') { parts[0].len() } else { 0 };
    Ok(Some((first..=last).step_by(step).map(|number| format!("{number:0width$}")).collect()))
}
