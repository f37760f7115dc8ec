//! A JSON Schema of app files, for editors. `scalebox validate` checks more, and has the last word.

use crate::app::TOP_KEYS;
use crate::cluster::{CLUSTER_KEYS, HOST_KEYS};
use crate::module::MODULE_KEYS;
use crate::setting_table::{APP_SETTINGS, MODULE_SETTINGS, NEEDLESS};
use crate::settings::{Kind, Setting};
use serde_json::{Map, Value, json};

/// Any value may be quoted, or be `${NAME}`.
const VARIABLE: &str = r"\$\{|^\s*$";

pub fn json_schema() -> Value {
    let named = |values: Value| json!({"type": ["object", "null", "string"], "additionalProperties": values});
    let module_settings = json!({"$ref": "#/definitions/module_settings"});
    let gather = ("gather", structure(crate::pipeline::GATHER_KEYS, []));
    let module =
        structure(MODULE_KEYS, [("arguments", module_settings.clone()), ("parameters", module_settings), gather]);
    let cluster = structure(CLUSTER_KEYS, [("hosts", named(structure(HOST_KEYS, [])))]);
    let mut schema = json!({"$schema": "http://json-schema.org/draft-07/schema#", "title": "scalebox app file"});
    let app = structure(
        TOP_KEYS,
        [("parameters", settings(APP_SETTINGS)), ("modules", named(module)), ("clusters", named(cluster))],
    );
    for (name, value) in app.as_object().into_iter().flatten() {
        schema[name] = value.clone();
    }
    schema["type"] = json!("object");
    schema["definitions"] = json!({"module_settings": settings(MODULE_SETTINGS)});
    schema
}

/// A map with only these keys.
fn structure<const N: usize>(keys: &[&[&str]], described: [(&str, Value); N]) -> Value {
    let names = keys.iter().copied().flatten().chain(&["comment", "memo", "vcluster"]);
    let mut properties: Map<_, _> = names.map(|name| (name.to_string(), json!({}))).collect();
    properties.extend(described.map(|(name, schema)| (name.to_owned(), schema)));
    json!({"type": ["object", "null", "string"], "properties": properties, "additionalProperties": false})
}

/// Apps carry settings of their own, so any other is allowed.
fn settings<T>(table: &[Setting<T>]) -> Value {
    let known =
        table.iter().flat_map(|setting| setting.names.iter().map(move |name| (name.to_string(), values(setting))));
    let needless = NEEDLESS.iter().map(|name| (name.to_string(), json!({"description": "Accepted, and needless."})));
    json!({"type": ["object", "null", "string"], "properties": known.chain(needless).collect::<Map<_, _>>()})
}

fn values<T>(setting: &Setting<T>) -> Value {
    let or_text = |kind: &str, pattern: &str| json!({"type": [kind, "string", "null"], "pattern": format!("{pattern}|{VARIABLE}")});
    let mut schema = match setting.kind {
        Kind::Flag(_) => or_text("boolean", "^([Yy][Ee][Ss]|[Nn][Oo]|[Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee])$"),
        Kind::Whole(..) => or_text("integer", r"^\s*\+?[0-9]+\s*$"),
        Kind::Number(_) => or_text("number", r"^\s*[0-9.eE+-]+\s*$"),
        Kind::Text(_) => json!({"type": ["string", "number", "boolean", "null"]}),
        Kind::Custom(_) => json!({}),
    };
    match setting.kind {
        Kind::Whole(least, most, _) => (schema["minimum"], schema["maximum"]) = (json!(least), json!(most)),
        Kind::Number(_) => schema["minimum"] = json!(0),
        _ => {}
    }
    schema["description"] = json!(setting.doc);
    schema
}
