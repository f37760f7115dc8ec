//! Bringing a store of an earlier format up to this one, within the caller's transaction.

use crate::sql::{Connection, values};
use scalebox_engine::Stored;
use serde_json::{Value, json};

/// Turns off the options that a shell line has by default.
const NO_SHELL_OPTIONS: &str = "set +eu +o pipefail; ";

pub(crate) fn upgrade(database: &(dyn Connection + 'static), from: i64) -> Stored<()> {
    if from < 2 {
        database.execute("ALTER TABLE semaphores ADD COLUMN serial BIGINT NOT NULL DEFAULT 0", &[])?;
        rewrite_documents(database, "spec", keep_defaults_of_format_1)?;
    }
    Ok(())
}

fn rewrite_documents(database: &(dyn Connection + 'static), kind: &str, rewrite: fn(&mut Value)) -> Stored<()> {
    let keys: Vec<String> =
        database.all("SELECT key FROM documents WHERE kind = ?1", values![kind], |mut row| row.take())?;
    for key in &keys {
        let sql = "SELECT value FROM documents WHERE kind = ?1 AND key = ?2";
        let mut value = database.one(sql, values![kind, key.as_str()], |mut row| row.take_json())?.unwrap_or_default();
        rewrite(&mut value);
        let sql = "UPDATE documents SET value = ?3 WHERE kind = ?1 AND key = ?2";
        database.execute(sql, values![kind, key.as_str(), value.to_string().as_str()])?;
    }
    Ok(())
}

/// Writes the defaults that the app was started under into its spec, so that it finishes as it would have.
fn keep_defaults_of_format_1(app: &mut Value) {
    app["merges_equal_lines"] = json!(app["every_line_is_a_task"] != true);
    for module in app["modules"].as_array_mut().into_iter().flatten() {
        module["launch"]["kills_background"] = json!(true);
        for line in ["/launch/run/Shell", "/service/ready/Shell"] {
            if let Some(Value::String(line)) = module.pointer_mut(line) {
                line.insert_str(0, NO_SHELL_OPTIONS);
            }
        }
    }
}
