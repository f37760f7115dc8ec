//! Gathering a batch's writes of single rows into a few statements over arrays.

use super::values::Cell;
use crate::sql::Value;
use std::collections::HashMap;
use tokio_postgres::types::Type;

/// Writes to one row keep their order. Writes to different rows need none.
#[derive(Default)]
pub(super) struct Gathered {
    pub groups: Vec<Group>,
    /// By table and key: the group, and the place in it, of a row's last write.
    last_writes: HashMap<Vec<u8>, (usize, usize), foldhash::fast::RandomState>,
    pub bytes: usize,
}

/// The runs of one statement, each on another row.
pub(super) struct Group {
    pub sql: String,
    pub table: String,
    rows: Vec<Vec<Cell<'static>>>,
}

impl Gathered {
    pub fn add(&mut self, sql: &str, key_columns: usize, parameters: &[Value]) {
        let table = table_of(sql);
        let row = parameters.iter().map(Cell::owning).collect();
        self.bytes += parameters.iter().map(|value| size_of::<Cell>() + with_bytes(value, <[u8]>::len)).sum::<usize>();
        let key = (key_columns > 0).then(|| key_of(table, &parameters[..key_columns]));
        let last_write = key.as_ref().and_then(|key| self.last_writes.get(key)).copied();
        let group = match (self.groups.iter().rposition(|group| group.sql == sql), last_write) {
            (Some(group), Some((last, place))) if group == last => return self.groups[group].rows[place] = row,
            (Some(group), _) if last_write.is_none_or(|(last, _)| last < group) => group,
            _ => {
                self.groups.push(Group { sql: sql.into(), table: table.into(), rows: Vec::new() });
                self.groups.len() - 1
            }
        };
        self.last_writes.extend(key.map(|key| (key, (group, self.groups[group].rows.len()))));
        self.groups[group].rows.push(row);
    }

    pub fn may_affect(&self, query: &str) -> bool {
        self.groups.iter().any(|group| query.contains(&group.table))
    }
}

impl Group {
    /// An array for each parameter.
    pub fn columns(&self) -> Vec<Vec<Value<'_>>> {
        (0..self.rows[0].len()).map(|index| self.rows.iter().map(|row| row[index].value()).collect()).collect()
    }

    /// The statement over arrays of parameters of these types.
    pub fn over_arrays(&self, types: &[Type]) -> String {
        let (table, sql) = (&self.table, self.sql.replace('?', "given.p"));
        let (arrays, names): (Vec<_>, Vec<_>) =
            (1..).zip(types).map(|(number, kind)| (format!("${number}::{kind}[]"), format!("p{number}"))).unzip();
        let given = format!("unnest({}) AS given({})", arrays.join(", "), names.join(", "));
        if let Some((insert, rest)) = sql.split_once(" VALUES (") {
            let (values, on_conflict) = rest.split_once(')').expect("the values end");
            return format!("{insert} SELECT {values} FROM {given}{on_conflict}");
        }
        let (change, condition) = sql.split_once(" WHERE ").expect("it names its row");
        let from = if change.starts_with("UPDATE") { "FROM" } else { "USING" };
        // In a plain join, a planner that takes the table for empty would go through all of it.
        format!(
            "{change} {from} {given}, LATERAL (SELECT ctid AS place FROM {table} WHERE {condition} LIMIT 1) AS found \
             WHERE {table}.ctid = found.place"
        )
    }
}

fn table_of(sql: &str) -> &str {
    sql.split(' ').nth(if sql.starts_with("UPDATE") { 1 } else { 2 }).expect("it names its table")
}

fn with_bytes<T>(value: &Value, take: impl FnOnce(&[u8]) -> T) -> T {
    match *value {
        Value::Null => take(&[]),
        Value::Integer(number) => take(&number.to_le_bytes()),
        Value::Real(number) => take(&number.to_le_bytes()),
        Value::Text(text) => take(text.as_bytes()),
        Value::Blob(bytes) => take(bytes),
    }
}

fn key_of(table: &str, columns: &[Value]) -> Vec<u8> {
    let mut key = Vec::with_capacity(64);
    for value in [Value::Text(table)].iter().chain(columns) {
        with_bytes(value, |bytes| key.extend((bytes.len() as u32).to_le_bytes().iter().chain(bytes)));
    }
    key
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::values;

    #[test]
    fn writes_share_statements_unless_that_would_reorder_those_of_a_row() {
        let (put, delete) = ("INSERT INTO t VALUES (?1, ?2)", "DELETE FROM t WHERE id = ?1");
        let mut gathered = Gathered::default();
        gathered.add(put, 1, values![1, "a"]);
        gathered.add(put, 1, values![1, "b"]);
        gathered.add(delete, 1, values![2]);
        gathered.add(put, 1, values![3, "c"]);
        gathered.add(delete, 1, values![3]);
        gathered.add(put, 1, values![2, "d"]);
        let groups: Vec<_> = gathered.groups.iter().map(|group| format!("{:?}", group.columns())).collect();
        let expected = [
            r#"[[Integer(1), Integer(3)], [Text("b"), Text("c")]]"#,
            "[[Integer(2), Integer(3)]]",
            r#"[[Integer(2)], [Text("d")]]"#,
        ];
        assert_eq!(groups, expected);
    }
}
