//! A store of an earlier format on PostgreSQL.

use crate::database::Database;
use crate::support::*;
use rusqlite::types::ValueRef;

fn literal(value: ValueRef) -> String {
    match value {
        ValueRef::Null => "NULL".into(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => number.to_string(),
        ValueRef::Text(text) => format!("'{}'", str::from_utf8(text).unwrap().replace('\'', "''")),
        ValueRef::Blob(bytes) => format!("'\\x{}'", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
    }
}

/// Makes the tables and views of format 1, with the rows of a fixture.
fn load_format_1(database: &Database, name: &str) {
    let schema = std::fs::read_to_string(fixture("format-1-postgresql.sql")).unwrap();
    let (sandbox, mut script) = (Sandbox::new(), format!("SET ROLE scalebox; {schema}"));
    let source = rusqlite::Connection::open(sandbox.write("copy.db", std::fs::read(fixture(name)).unwrap())).unwrap();
    let mut tables = source.prepare("SELECT name FROM sqlite_schema WHERE type = 'table'").unwrap();
    for table in tables.query_map([], |row| row.get::<_, String>(0)).unwrap().map(Result::unwrap) {
        script += &format!("DELETE FROM {table};");
        let mut select = source.prepare(&format!("SELECT * FROM {table}")).unwrap();
        let (columns, mut rows) = (select.column_count(), select.query([]).unwrap());
        while let Some(row) = rows.next().unwrap() {
            let values: Vec<_> = (0..columns).map(|column| literal(row.get_ref_unwrap(column))).collect();
            script += &format!("INSERT INTO {table} VALUES ({});\n", values.join(", "));
        }
    }
    script += "SELECT setval(oid, 100000) FROM pg_class WHERE relkind = 'S'";
    database.sql(&script);
}

#[test]
fn apps_of_format_1_finish_and_users_keep_their_grants_and_views() {
    let database = Database::start();
    load_format_1(&database, OLD_DEFAULTS);
    database.sql(
        "CREATE ROLE analyst; GRANT SELECT ON scalebox.attempt_records TO analyst;
         CREATE VIEW merges AS SELECT stdout FROM scalebox.attempt_records WHERE module = 'merge'",
    );
    let fleet = Fleet::with_server_options(&database.store(), &[]);
    assert_old_defaults_hold(&fleet);
    assert_eq!(database.sql("SELECT * FROM merges"), "merged");
    assert_eq!(database.sql("SELECT has_table_privilege('analyst', 'scalebox.attempt_records', 'SELECT')"), "t");
    assert_eq!(database.sql("SELECT count(*) FROM scalebox.documents WHERE value LIKE '%s3cret%'"), "0");
}

#[test]
fn a_backup_of_format_1_is_restored() {
    let database = Database::start();
    let fleet = Fleet::with_server_options(&database.store(), &[]);
    fleet.scalebox("server restore").arg(fixture(OLD_DEFAULTS)).ok();
    assert_old_defaults_hold(&fleet);
}

#[test]
fn a_backup_of_format_2_is_restored_and_its_apps_finish() {
    let (dir, database) = (Format2Dir::take(), Database::start());
    let fleet = Fleet::with_server_options(&format!("--host-timeout 3 {}", database.store()), &[]);
    fleet.scalebox("server restore").arg(fixture(FORMAT_2)).ok();
    assert_format_2_finishes(&fleet, &dir);
}

#[test]
fn a_store_is_not_upgraded_under_a_server_that_still_uses_it() {
    let database = Database::start();
    let _earlier = Fleet::with_server_options(&database.store(), &[]);
    database.sql("UPDATE scalebox.format SET version = 1");
    let refusal = Sandbox::new().scalebox(format!("server start {}", database.store())).fails(1);
    assert_contains(&refusal, "in use by 1 server of an earlier release");
    assert_eq!(database.sql("SELECT version FROM scalebox.format"), "1");
}
