//! The little that the queries need of a database.

use scalebox_engine::{StoreError, Stored};
use scalebox_model::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(&'a str),
    Blob(&'a [u8]),
}

pub(crate) trait Connection: Send {
    /// Parameters are `?1`, `?2` and so on. Gives the number of rows changed.
    fn execute(&self, sql: &str, parameters: &[Value]) -> Stored<usize>;
    /// An `INSERT`, `UPDATE` or `DELETE` of one row, which may be gathered with others until a read or the commit
    /// needs it. Its first `key_columns` parameters name the row, alike in all such statements on the table; a row
    /// that none of them changes later needs no key. An upsert takes its new values from `excluded`.
    fn write_row(&self, sql: &str, _key_columns: usize, parameters: &[Value]) -> Stored<()> {
        self.execute(sql, parameters).map(drop)
    }

    fn gathers_rows(&self) -> bool {
        false
    }

    fn begin(&self) -> Stored<()> {
        self.execute("BEGIN", &[]).map(drop)
    }

    fn commit(&self) -> Stored<()>;

    fn rollback(&self) -> Stored<()> {
        self.execute("ROLLBACK", &[]).map(drop)
    }

    /// For a table whose `key` the database numbers, after rows were inserted with numbers of their own.
    fn resume_numbering(&self, _table: &str, _key: &str) -> Stored<()> {
        Ok(())
    }

    /// A scan that wants all rows up to `most`, so that they can be fetched in one piece. The query has no `LIMIT`.
    fn fetch(
        &self,
        _most: usize,
        sql: &str,
        parameters: &[Value],
        take: &mut dyn FnMut(Row) -> Stored<bool>,
    ) -> Stored<()> {
        self.scan(sql, parameters, take)
    }

    /// Calls `take` for each row, until it says false.
    fn scan(&self, sql: &str, parameters: &[Value], take: &mut dyn FnMut(Row) -> Stored<bool>) -> Stored<()>;

    /// For a database that does not do so by itself: within a transaction, gives some of the space of deleted rows
    /// back to the file system. Says whether that was all.
    fn release_space(&self) -> Stored<bool> {
        Ok(true)
    }

    /// Between transactions: lets the files shrink to what they hold, and empties the log.
    /// Says false if a reader is in the way.
    fn shrink_files(&self) -> bool {
        true
    }

    /// How many of a row's first bytes may stay behind in the files after it has been deleted with [`Self::shredding`].
    fn unshredded_bytes(&self) -> usize {
        0
    }

    /// Where the database can, what `write` replaces or deletes is overwritten with zeros.
    fn shredding(&self, write: &mut dyn FnMut() -> Stored<()>) -> Stored<()> {
        write()
    }
}

impl dyn Connection {
    /// JSON that starts with enough blanks for all the rest of it to be shredded later.
    pub fn padded_for_shredding(&self, json: &str) -> String {
        " ".repeat(self.unshredded_bytes()) + json
    }

    pub fn all<T>(&self, sql: &str, parameters: &[Value], read: impl Fn(Row) -> Stored<T>) -> Stored<Vec<T>> {
        self.first(usize::MAX, sql, parameters, read)
    }

    /// Stops reading at `most` rows, which suits a query whose index gives the order.
    pub fn first<T>(
        &self,
        most: usize,
        sql: &str,
        parameters: &[Value],
        read: impl Fn(Row) -> Stored<T>,
    ) -> Stored<Vec<T>> {
        let mut items = Vec::new();
        if most == 0 {
            return Ok(items);
        }
        self.fetch(most, sql, parameters, &mut |row| {
            items.push(read(row)?);
            Ok(items.len() < most)
        })?;
        Ok(items)
    }

    pub fn one<T>(&self, sql: &str, parameters: &[Value], read: impl Fn(Row) -> Stored<T>) -> Stored<Option<T>> {
        Ok(self.first(1, sql, parameters, read)?.pop())
    }
}

pub(crate) trait Columns {
    fn count(&self) -> usize;
    fn column(&self, index: usize) -> Stored<Value<'_>>;
}

/// Gives its columns in order.
pub(crate) struct Row<'a> {
    columns: &'a dyn Columns,
    next: usize,
}

impl<'a> Row<'a> {
    pub fn new(columns: &'a dyn Columns) -> Self {
        Self { columns, next: 0 }
    }

    pub fn take<T: FromValue<'a>>(&mut self) -> Stored<T> {
        self.next += 1;
        let value = self.columns.column(self.next - 1)?;
        T::from_value(value)
            .ok_or_else(|| StoreError(format!("column {} of a stored row has the wrong type", self.next)))
    }

    pub fn values(&self) -> Stored<Vec<Value<'a>>> {
        (0..self.columns.count()).map(|index| self.columns.column(index)).collect()
    }

    pub fn take_json<T: serde::de::DeserializeOwned>(&mut self) -> Stored<T> {
        Ok(serde_json::from_str(self.take()?)?)
    }

    /// NULL stands for the default.
    pub fn take_json_or_default<T: serde::de::DeserializeOwned + Default>(&mut self) -> Stored<T> {
        Ok(self.take::<Option<&str>>()?.map(serde_json::from_str).transpose()?.unwrap_or_default())
    }
}

pub(crate) trait FromValue<'a>: Sized {
    fn from_value(value: Value<'a>) -> Option<Self>;
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::sql::Value::from($value)),*] };
}
pub(crate) use values;

macro_rules! conversions {
    ($($type:ty as $variant:ident: $to:expr, $from:expr;)+) => {$(
        impl<'a> From<$type> for Value<'a> {
            fn from(value: $type) -> Self {
                Self::$variant($to(value))
            }
        }

        impl<'a> FromValue<'a> for $type {
            fn from_value(value: Value<'a>) -> Option<Self> {
                if let Value::$variant(value) = value { $from(value) } else { None }
            }
        }
    )+};
}

macro_rules! id_conversions {
    ($($id:ident),+) => { conversions! { $($id as Integer: |id: $id| id.0.min(i64::MAX as u64) as i64, |id| Some($id(id as u64));)+ } };
}

id_conversions!(AppId, ModuleId, TaskId, AttemptId, VtaskId, SlotId);

conversions! {
    i64 as Integer: i64::from, Some;
    i32 as Integer: i64::from, |value| i32::try_from(value).ok();
    u32 as Integer: i64::from, |value| u32::try_from(value).ok();
    u64 as Integer: |value: u64| value.min(i64::MAX as u64) as i64, |value| u64::try_from(value).ok();
    f64 as Real: f64::from, Some;
    &'a str as Text: std::convert::identity, Some;
    &'a [u8] as Blob: std::convert::identity, Some;
    WallTime as Integer: |time: WallTime| time.0, |time| Some(WallTime(time));
    Cause as Text: Cause::word, |word: &str| word.parse().ok();
    VtaskStatus as Text: VtaskStatus::word, |word: &str| word.parse().ok();
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Option<T> {
    fn from_value(value: Value<'a>) -> Option<Self> {
        if let Value::Null = value { Some(None) } else { T::from_value(value).map(Some) }
    }
}

impl FromValue<'_> for String {
    fn from_value(value: Value) -> Option<Self> {
        <&str>::from_value(value).map(Into::into)
    }
}

impl FromValue<'_> for Text {
    fn from_value(value: Value) -> Option<Self> {
        <&[u8]>::from_value(value).map(|bytes| Text(bytes.into()))
    }
}
