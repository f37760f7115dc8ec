//! Bringing a store of an earlier format up to this one, within the caller's transaction.

use crate::sql::{Connection, values};
use scalebox_engine::{SPECS, Stored};
use scalebox_model::{AppStatus, ImageKind};
use serde_json::{Value, json};

/// Turns off the options that a shell line has by default.
const NO_SHELL_OPTIONS: &str = "set +eu +o pipefail; ";

pub(crate) fn upgrade(database: &(dyn Connection + 'static), from: i64) -> Stored<()> {
    if from < 2 {
        database.execute("ALTER TABLE semaphores ADD COLUMN serial BIGINT NOT NULL DEFAULT 0", &[])?;
        rewrite_documents(database, SPECS, |id, app| {
            keep_defaults_of_format_1(app);
            if has_ended(database, id)? {
                erase_variables(app);
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn rewrite_documents(
    database: &(dyn Connection + 'static),
    kind: &str,
    rewrite: impl Fn(&str, &mut Value) -> Stored<()>,
) -> Stored<()> {
    let keys: Vec<String> =
        database.all("SELECT key FROM documents WHERE kind = ?1", values![kind], |mut row| row.take())?;
    for key in &keys {
        let sql = "SELECT value FROM documents WHERE kind = ?1 AND key = ?2";
        let mut value = database.one(sql, values![kind, key.as_str()], |mut row| row.take_json())?.unwrap_or_default();
        rewrite(key, &mut value)?;
        let sql = "UPDATE documents SET value = ?3 WHERE kind = ?1 AND key = ?2";
        let json = database.padded_for_shredding(&value.to_string());
        database.shredding(&mut || database.execute(sql, values![kind, key.as_str(), json.as_str()]).map(drop))?;
    }
    Ok(())
}

/// An app's record is among those in memory or, failing that, on the shelf.
fn has_ended(database: &(dyn Connection + 'static), id: &str) -> Stored<bool> {
    let sql = "SELECT value FROM documents WHERE kind IN ('app', 'shelved') AND key = ?1 ORDER BY kind LIMIT 1";
    let record: Value = database.one(sql, values![id], |mut row| row.take_json())?.unwrap_or_default();
    let status = record.get("app").unwrap_or(&record)["status"].as_str();
    Ok(status.and_then(|word| word.parse().ok()).is_some_and(AppStatus::has_ended))
}

fn erase_variables(app: &mut Value) {
    app["submitter"]["environment"] = json!([]);
    let values = std::mem::replace(&mut app["invocation"]["shell_values"], json!({}));
    app["invocation"]["erased_values"] = values.as_object().into_iter().flatten().map(|(name, _)| &**name).collect();
}

/// Writes the defaults that the app was started under into its spec, so that it finishes as it would have.
fn keep_defaults_of_format_1(app: &mut Value) {
    app["merges_equal_lines"] = json!(app["every_line_is_a_task"] != true);
    if let Some(Value::Array(variables)) = app.pointer_mut("/submitter/environment") {
        variables.retain(|variable| variable[1] != "");
    }
    for module in app["modules"].as_array_mut().into_iter().flatten() {
        module["launch"]["kills_background"] = json!(true);
        let has_image = module["launch"]["image"].as_str().map(ImageKind::of) == Some(ImageKind::Other);
        if has_image
            && module["launch"]["options"]["disable_local_mapping"] != true
            && let Some(volumes) = module["launch"]["volumes"].as_array_mut()
        {
            // Nothing is hidden beneath a module's own volume.
            volumes.insert(0, json!("/:/local_data_root"));
        }
        for line in ["/launch/run/Shell", "/service/ready/Shell"] {
            if let Some(Value::String(line)) = module.pointer_mut(line) {
                line.insert_str(0, NO_SHELL_OPTIONS);
            }
        }
    }
}
