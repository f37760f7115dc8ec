//! Bringing a store of an earlier format up to this one, within the caller's transaction.

mod history;

use crate::sql::{Connection, values};
use scalebox_engine::{SPECS, StoreError, Stored};
use scalebox_model::{AppId, AppStatus, ImageKind};
use scalebox_protocol::marked_total;
use serde_json::{Value, json};

/// Turns off the options that a shell line has by default.
const NO_SHELL_OPTIONS: &str = "set +eu +o pipefail; ";

/// `translate` puts a table's definition into the database's words, and `views` replace the views with this format's.
pub(crate) fn upgrade(
    database: &(dyn Connection + 'static),
    from: i64,
    translate: fn(&str) -> String,
    views: &[String],
) -> Stored<()> {
    if from < 2 {
        crate::schema::tables_of_format_2(translate)
            .iter()
            .try_for_each(|table| database.execute(table, &[]).map(drop))?;
        database.execute("ALTER TABLE semaphores ADD COLUMN serial BIGINT NOT NULL DEFAULT 0", &[])?;
        rewrite_documents(database, SPECS, |id, app| {
            keep_defaults_of_format_1(app);
            if has_ended(database, id)? {
                erase_variables(app);
            }
            let id = id.parse().map_err(|_| StoreError(format!("a spec has the key `{id}`, which is no app's id")))?;
            history::record_provenance(database, id, app)?;
            record_cuts(database, id, app)
        })?;
        history::add_histories(database)?;
    }
    views.iter().try_for_each(|statement| database.execute(statement, &[]).map(drop))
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
        if kind != SPECS {
            database.execute(sql, values![kind, key.as_str(), value.to_string().as_str()])?;
            continue;
        }
        let json = database.padded_for_shredding(&value.to_string());
        database.shredding(&mut || database.execute(sql, values![kind, key.as_str(), json.as_str()]).map(drop))?;
    }
    Ok(())
}

/// An app's record is among those in memory or, failing that, in the archive, under the kind `shelved`.
fn has_ended(database: &(dyn Connection + 'static), id: &str) -> Stored<bool> {
    let sql = "SELECT value FROM documents WHERE kind IN ('app', 'shelved') AND key = ?1 ORDER BY kind";
    let record: Value = database.one(sql, values![id], |mut row| row.take_json())?.unwrap_or_default();
    let status = record.get("app").unwrap_or(&record)["status"].as_str();
    Ok(status.and_then(|word| word.parse().ok()).is_some_and(AppStatus::has_ended))
}

/// Format 1 has only the mark in the text to show that an attempt's standard output was cut.
fn record_cuts(database: &(dyn Connection + 'static), id: AppId, app: &Value) -> Stored<()> {
    let mut modules = app["modules"].as_array().into_iter().flatten();
    if modules.all(|module| module["launch"]["output"]["whole_stdout"] == true) {
        return Ok(());
    }
    let mut cuts = Vec::new();
    database.scan("SELECT seq, stdout FROM attempts WHERE app = ?1 ORDER BY seq", values![id], &mut |mut row| {
        let position: u64 = row.take()?;
        cuts.extend(marked_total(row.take()?).map(|total| (position, total)));
        Ok(true)
    })?;
    for (position, total) in cuts {
        let sql = "SELECT details FROM attempts WHERE seq = ?1";
        let details = database.one(sql, values![position], |mut row| row.take_json_or_default())?;
        let mut details: Value = details.unwrap_or_default();
        details["stdout_cut_from"] = json!(total);
        let sql = "UPDATE attempts SET details = ?2 WHERE seq = ?1";
        database.execute(sql, values![position, details.to_string().as_str()])?;
    }
    Ok(())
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
    for module in app.get_mut("modules").and_then(Value::as_array_mut).into_iter().flatten() {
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

#[cfg(test)]
mod tests {
    use super::*;
    use scalebox_model::{AppSpec, Launch, Run};

    fn migrated(mut app: Value) -> AppSpec {
        keep_defaults_of_format_1(&mut app);
        serde_json::from_value(app).unwrap()
    }

    fn migrated_launch(launch: Value) -> Launch {
        migrated(json!({"modules": [{"launch": launch}]})).modules.remove(0).launch
    }

    #[test]
    fn shell_lines_lose_the_new_options_and_keep_their_line_numbers() {
        let line = Some(Run::Shell("set +eu +o pipefail; a\nb".into()));
        let module =
            json!({"launch": {"run": {"Shell": "a\nb"}}, "service": {"replicas": 1, "ready": {"Shell": "a\nb"}}});
        let module = migrated(json!({"modules": [module]})).modules.remove(0);
        assert_eq!([&module.launch.run, &module.service.unwrap().ready], [&line; 2]);

        let list = migrated_launch(json!({"run": {"Argv": ["sh", "-c", "echo {}"]}}));
        assert_eq!(list.run, Some(Run::Argv(["sh", "-c", "echo {}"].map(String::from).into())));
        assert!(list.spliced.is_empty() && list.kills_background);
    }

    #[test]
    fn equal_lines_stay_one_task_only_where_they_were() {
        assert!(migrated(json!({"every_line_is_a_task": false})).merges_equal_lines);
        assert!(!migrated(json!({"every_line_is_a_task": true})).merges_equal_lines);
    }

    #[test]
    fn a_container_keeps_the_hosts_root_and_its_start_directory() {
        let launch = |image: Option<&str>, is_disabled: bool| {
            let options = json!({"disable_local_mapping": is_disabled});
            migrated_launch(json!({"image": image, "run": {"Shell": "a"}, "volumes": ["/a:/b"], "options": options}))
        };
        let container = launch(Some("debian"), false);
        assert_eq!(container.volumes, ["/:/local_data_root", "/a:/b"]);
        assert!(!container.mounts_working_dir);
        for other in [launch(Some("debian"), true), launch(Some("scalebox/agent"), false), launch(None, false)] {
            assert_eq!(other.volumes, ["/a:/b"]);
        }
    }

    #[test]
    fn empty_variables_stay_unset_and_the_platforms_still_win() {
        let environment = json!([["EMPTY", ""], ["CLUSTER", "mine"]]);
        let submitter = migrated(json!({"submitter": {"environment": environment}})).submitter;
        assert_eq!(submitter.environment, [("CLUSTER".into(), "mine".into())]);
        assert!(!submitter.overrides_platform);
    }

    #[test]
    fn an_ended_app_keeps_only_the_names_of_its_shell_values() {
        let mut app = json!({
            "submitter": {"environment": [["TOKEN", "s3cret"]]},
            "invocation": {"shell_values": {"KEY": "s3cret"}},
        });
        erase_variables(&mut app);
        assert!(!app.to_string().contains("s3cret"));
        let app: AppSpec = serde_json::from_value(app).unwrap();
        assert_eq!(Vec::from_iter(app.invocation.erased_values), ["KEY"]);
    }
}
