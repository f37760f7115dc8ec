//! Lists and single records, as JSON lines or for people. Both forms come from the same serialised view.

use crate::output;
use anyhow::Result;
use scalebox_protocol::Selected;
use serde::Serialize;
use serde_json::Value;
use std::io::IsTerminal;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Plain(TableStyle),
    Json,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TableStyle {
    pub has_heading: bool,
    /// Long cells end in `…`.
    pub cuts_cells: bool,
}

impl Format {
    /// `columns` names the fields that a table shows.
    pub fn list<T: Serialize>(self, rows: &[T], columns: &[&str]) -> Result<()> {
        self.page(rows, columns, true)
    }

    /// Prints page after page until one is empty, so that memory does not grow with the list.
    pub fn list_pages<T: Serialize>(
        self,
        columns: &[&str],
        mut page_after: impl FnMut(Option<&T>) -> Result<Vec<T>>,
    ) -> Result<()> {
        let mut rows = page_after(None)?;
        self.page(&rows, columns, true)?;
        while let Some(last) = rows.last() {
            rows = page_after(Some(last))?;
            self.page(&rows, columns, false)?;
        }
        Ok(())
    }

    /// Semaphores and variables: a table for people, and for scripts the map that a regex gives. A script that asks for
    /// no heading wants the rows.
    pub fn named_values<T: Into<Value>>(self, values: Vec<(String, T)>) -> Result<()> {
        if matches!(self, Self::Plain(style) if style.has_heading) && !std::io::stdout().is_terminal() {
            return json_map(values);
        }
        let row = |(name, value): (String, T)| serde_json::json!({"name": name, "value": value.into()});
        self.list(&values.into_iter().map(row).collect::<Vec<_>>(), &["name", "value"])
    }

    pub fn show(self, record: &impl Serialize) -> Result<()> {
        if self == Self::Json {
            return output::json(record);
        }
        let mut text = String::new();
        describe(&serde_json::to_value(record)?, "", &mut text);
        output::write(text.as_bytes())
    }

    fn page<T: Serialize>(self, rows: &[T], columns: &[&str], first: bool) -> Result<()> {
        match self {
            Self::Json => {
                let mut lines = Vec::new();
                for row in rows {
                    serde_json::to_writer(&mut lines, row)?;
                    lines.push(b'\n');
                }
                output::write(&lines)
            }
            Self::Plain(style) => match first && style.has_heading {
                false if rows.is_empty() => Ok(()),
                has_heading => output::line(table(rows, columns, TableStyle { has_heading, ..style })?),
            },
        }
    }
}

/// One value as it is, and many as a JSON map.
pub fn selected<T: Into<Value> + std::fmt::Display>(selected: Selected<T>) -> Result<()> {
    match selected {
        Selected::One(value) => output::line(value),
        Selected::Many(values) => json_map(values),
    }
}

fn json_map<T: Into<Value>>(values: Vec<(String, T)>) -> Result<()> {
    output::json(&values.into_iter().collect::<Value>())
}

fn table<T: Serialize>(rows: &[T], columns: &[&str], style: TableStyle) -> Result<String> {
    let mut lines =
        Vec::from_iter(style.has_heading.then(|| columns.iter().map(|column| column.to_uppercase()).collect()));
    for row in rows {
        let row = serde_json::to_value(row)?;
        lines.push(columns.iter().map(|column| column_cell(column, &row)).collect());
    }
    Ok(align(lines, if style.cuts_cells { output::excerpt } else { output::on_one_line }))
}

pub fn text_table(lines: impl IntoIterator<Item = Vec<String>>) -> String {
    align(lines, output::excerpt)
}

fn align(lines: impl IntoIterator<Item = Vec<String>>, shown: fn(&str) -> String) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    for line in lines {
        table.add_row(line.iter().map(|text| shown(text)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// A count of 0 is left out, but a limit of 0 forbids.
fn column_cell(column: &str, row: &Value) -> String {
    match &row[column] {
        Value::Null if column == "size" => scalebox_web::size_text(row["size_bytes"].as_u64().unwrap_or(0)),
        Value::Object(limits) if column == "limits" => {
            cell(&limits.iter().map(|(name, limit)| (name, cell(limit))).collect())
        }
        value => cell(value),
    }
}

fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(","),
        Value::Object(fields) => {
            let shown = fields.iter().filter(|(_, value)| value.as_u64() != Some(0));
            shown.map(|(name, value)| format!("{name}={}", cell(value))).collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    };
    if text.is_empty() { "-".into() } else { text }
}

/// `name: value` lines, with what is nested or long indented below its name. Empty fields are left out.
fn describe(value: &Value, indent: &str, text: &mut String) {
    let deeper = format!("{indent}  ");
    match value {
        Value::Object(fields) => {
            for (name, value) in fields.iter().filter(|(_, value)| !is_empty(value)) {
                if fits_a_line(value) {
                    *text += &format!("{indent}{name}: {}\n", cell(value));
                } else {
                    *text += &format!("{indent}{name}:\n");
                    describe(value, &deeper, text);
                }
            }
        }
        Value::Array(items) => {
            for item in items {
                if fits_a_line(item) || item.is_array() {
                    *text += &format!("{indent}- {}\n", cell(item));
                } else {
                    *text += &format!("{indent}-\n");
                    describe(item, &deeper, text);
                }
            }
        }
        scalar => text.extend(cell(scalar).lines().map(|line| format!("{indent}{line}\n"))),
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

fn fits_a_line(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.contains('\n'),
        Value::Array(_) | Value::Object(_) => false,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_table_keeps_each_row_on_one_line() {
        let rows = [json!({"id": 1, "body": "a\nb", "tasks": {"ready": 0, "failed": 2}}), json!({"id": 20})];
        let expected = "ID  TASKS     BODY\n1   failed=2  a\\nb\n20  -         -";
        assert_eq!(
            table(&rows, &["id", "tasks", "body"], TableStyle { has_heading: true, cuts_cells: true }).unwrap(),
            expected
        );
    }

    #[test]
    fn a_record_nests_and_leaves_out_empty_fields() {
        let mut text = String::new();
        describe(&json!({"id": 1, "host": null, "runs": [{"stdout": "a\nb\n"}], "files": ["x"]}), "", &mut text);
        assert_eq!(text, "id: 1\nruns:\n  -\n    stdout:\n      a\n      b\nfiles:\n  - x\n");
    }
}
