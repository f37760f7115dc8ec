//! What format 2 knows of each app's past, worked out from the rows of format 1: its size, its last activity, and
//! what its modules run.

use super::rewrite_documents;
use crate::sql::{Connection, values};
use crate::writer::history::{PUT_PROVENANCE, TEXT_BYTES};
use scalebox_engine::{ATTEMPT_ROW_BYTES, Stored, TASK_ROW_BYTES};
use scalebox_model::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;

type Database = dyn Connection + 'static;

/// Earlier attempts may have run before an update, so it is recorded only for those to come.
pub(super) fn record_provenance(database: &Database, app: AppId, spec: &Value) -> Stored<()> {
    let sql = "SELECT value FROM documents WHERE kind = 'meta'";
    let meta: Value = database.one(sql, &[], |mut row| row.take_json())?.unwrap_or_default();
    let first = meta["last_ids"]["attempt"].as_u64().unwrap_or(0) + 1;
    let sql = "SELECT name, id FROM modules WHERE app = ?1 ORDER BY id";
    let ids: Vec<(String, ModuleId)> = database.all(sql, values![app], |mut row| Ok((row.take()?, row.take()?)))?;
    let (ids, spec) = (BTreeMap::from_iter(ids), serde_json::from_value::<AppSpec>(spec.clone())?);
    for (id, module) in spec.modules.iter().filter_map(|module| Some((*ids.get(&module.name)?, module))) {
        let record = serde_json::to_string(&Provenance::of(&spec, module))?;
        database.execute(PUT_PROVENANCE, values![app, SlotId(0), id, first, record.as_str()])?;
    }
    Ok(())
}

#[derive(Clone, Copy, Default)]
struct History {
    bytes: u64,
    attempts: u64,
    last_recorded: i64,
}

/// By module, and summed up by app.
fn measure(database: &Database) -> Stored<[BTreeMap<String, History>; 2]> {
    let tasks = format!(
        "SELECT module, app, sum({TASK_ROW_BYTES} + length(body) + COALESCE(length(headers), 0)), 0, 0 FROM tasks \
         GROUP BY module, app"
    );
    let attempts = format!(
        "SELECT module, app, sum({ATTEMPT_ROW_BYTES} + {TEXT_BYTES}), count(*), max(recorded) FROM attempts \
         GROUP BY module, app"
    );
    let chunks = "SELECT a.module, a.app, sum(length(c.bytes)), 0, 0 FROM attempts a \
                  JOIN output_chunks c ON c.attempt = a.id WHERE a.stdout_chunks > 0 GROUP BY a.module, a.app";
    let mut histories = [BTreeMap::<String, History>::new(), BTreeMap::new()];
    for sql in [&tasks, &attempts, chunks] {
        database.scan(sql, &[], &mut |mut row| {
            let ids: [u64; 2] = [row.take()?, row.take()?];
            let (bytes, attempts, recorded): (u64, u64, i64) = (row.take()?, row.take()?, row.take()?);
            for (all, id) in histories.iter_mut().zip(ids) {
                let history = all.entry(id.to_string()).or_default();
                (history.bytes, history.attempts) = (history.bytes + bytes, history.attempts + attempts);
                history.last_recorded = history.last_recorded.max(recorded);
            }
            Ok(true)
        })?;
    }
    Ok(histories)
}

pub(super) fn add_histories(database: &Database) -> Stored<()> {
    let [modules, apps] = measure(database)?;
    let add = |id: &str, module: &mut Value| {
        let History { bytes, attempts, last_recorded } = modules.get(id).copied().unwrap_or_default();
        module["history"] = json!({"bytes": bytes, "attempts": attempts, "last_recorded": last_recorded});
        Ok(())
    };
    rewrite_documents(database, "module", add)?;
    rewrite_documents(database, "shelved", |_, app| {
        let mut modules = app["modules"].as_array_mut().into_iter().flatten();
        modules.try_for_each(|pair| add(&pair[0].to_string(), &mut pair[1]))
    })?;
    // An app in the archive has nothing left to do.
    rewrite_documents(database, "shelved_view", |id, view| {
        let history = apps.get(id).copied().unwrap_or_default();
        let has_failed = view["tasks"]["failed"] != 0 || view["problems"] != json!([]);
        view["outcome"] = json!(if has_failed { AppOutcome::Failed } else { AppOutcome::Succeeded });
        view["last_active"] = json!(history.last_recorded.max(view["created"].as_i64().unwrap_or(0)));
        view["size_bytes"] = json!(history.bytes);
        Ok(())
    })
}
