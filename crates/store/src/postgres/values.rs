//! Values to PostgreSQL's types and back.
//!
//! Its text cannot hold a NUL, so NUL is stored as the characters 1 1, and the character 1 as 1 2. That keeps order.

use crate::sql::{Columns, Row, Value};
use bytes::BytesMut;
use scalebox_engine::{StoreError, Stored};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

type Failure = Box<dyn std::error::Error + Sync + Send>;

/// A value that may own its bytes.
pub(super) enum Cell<'a> {
    Plain(Value<'a>),
    Text(String),
    Blob(Vec<u8>),
}

impl Cell<'_> {
    pub fn owning(value: &Value) -> Self {
        match *value {
            Value::Null => Self::Plain(Value::Null),
            Value::Integer(number) => Self::Plain(Value::Integer(number)),
            Value::Real(number) => Self::Plain(Value::Real(number)),
            Value::Text(text) => Self::Text(text.into()),
            Value::Blob(bytes) => Self::Blob(bytes.into()),
        }
    }

    pub fn value(&self) -> Value<'_> {
        match self {
            Self::Plain(value) => *value,
            Self::Text(text) => Value::Text(text),
            Self::Blob(bytes) => Value::Blob(bytes),
        }
    }
}

impl ToSql for Value<'_> {
    fn to_sql(&self, wanted: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        match *self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) if *wanted == Type::INT4 => i32::try_from(number)?.to_sql(wanted, out),
            Self::Integer(number) => number.to_sql_checked(wanted, out),
            Self::Real(number) => number.to_sql_checked(wanted, out),
            Self::Text(text) if text.bytes().any(|byte| byte <= 1) => {
                text.replace('\x01', "\x01\x02").replace('\0', "\x01\x01").to_sql_checked(wanted, out)
            }
            Self::Text(text) => text.to_sql_checked(wanted, out),
            Self::Blob(bytes) => bytes.to_sql_checked(wanted, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<'a> FromSql<'a> for Cell<'a> {
    fn from_sql(kind: &Type, raw: &'a [u8]) -> Result<Self, Failure> {
        Ok(Self::Plain(match *kind {
            Type::INT8 => i64::from_sql(kind, raw)?.into(),
            Type::INT4 => i32::from_sql(kind, raw)?.into(),
            Type::BOOL => i32::from(bool::from_sql(kind, raw)?).into(),
            Type::FLOAT8 => f64::from_sql(kind, raw)?.into(),
            Type::BYTEA => raw.into(),
            Type::TEXT if raw.contains(&1) => {
                return Ok(Self::Text(str::from_utf8(raw)?.replace("\x01\x01", "\0").replace("\x01\x02", "\x01")));
            }
            Type::TEXT => str::from_utf8(raw)?.into(),
            _ => return Err(format!("no query should give a {kind}").into()),
        }))
    }

    fn from_sql_null(_: &Type) -> Result<Self, Failure> {
        Ok(Self::Plain(Value::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl Columns for Vec<Cell<'_>> {
    fn count(&self) -> usize {
        self.len()
    }

    fn column(&self, index: usize) -> Stored<Value<'_>> {
        self.get(index).map(Cell::value).ok_or_else(|| StoreError(format!("a row has no column {index}")))
    }
}

pub(super) fn read<T>(row: &tokio_postgres::Row, take: impl FnOnce(Row) -> Stored<T>) -> Stored<T> {
    let cells: Result<Vec<Cell>, _> = (0..row.len()).map(|index| row.try_get(index)).collect();
    take(Row::new(&cells.map_err(super::session::failed)?))
}
