//! The parts of `openapi.json` that no one handler describes.

use crate::error::Problem;
use crate::guard::IDEMPOTENCY_KEY;
use serde_json::{Value, json};
use utoipa::OpenApi;

/// The path parameters that are numbers.
const IDS: [&str; 5] = ["app", "slot", "task", "token", "vtask"];

/// Operations that are no `GET`, and store no answer.
const KEYLESS: [&str; 3] = ["back_up", "create_token", "validate"];

const REFUSALS: [(&str, &str); 11] = [
    ("400", "The path, query or body cannot be read"),
    ("401", "No token, or one that is unknown or revoked"),
    ("403", "The token's role does not allow this, or another site's page asks"),
    ("404", "What the request names does not exist"),
    ("408", "The body did not come in time"),
    ("409", "It clashes with what exists"),
    ("413", "The body is past the limit"),
    ("415", "The body is not declared as JSON"),
    ("422", "A field is missing or wrong, or the request makes no sense in the present state"),
    ("431", "The request's line and headers are past the limit"),
    ("503", "The server cannot write its state, is restarting or has too many clients"),
];

#[derive(OpenApi)]
#[openapi(
    info(title = "scalebox", description = "What the command line does, over HTTP."),
    components(schemas(Problem, scalebox_model::TaskStatus, scalebox_model::VtaskStatus, crate::ExportFormat))
)]
pub(super) struct Description;

/// Adds each operation's path parameters, and what the guard does for all.
pub(super) fn completed(mut description: Value) -> Value {
    description["components"]["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer"}});
    description["security"] = json!([{"token": []}]);
    let problem = json!({"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
    let key = json!({
        "name": IDEMPOTENCY_KEY, "in": "header", "schema": {"type": "string", "minLength": 1},
        "description": "A repeat of the same request with the same key gets the first answer and changes nothing."
    });
    for (path, operations) in description["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in operations.as_object_mut().into_iter().flatten() {
            for (status, meaning) in REFUSALS {
                operation["responses"][status] = json!({"description": meaning, "content": problem});
            }
            let mut parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
            parameters.retain(|parameter| parameter["in"] != "path");
            parameters.extend(path.split(['{', '}']).skip(1).step_by(2).map(path_parameter));
            let takes_key = method != "get" && !KEYLESS.iter().any(|name| operation["operationId"] == *name);
            parameters.extend(takes_key.then(|| key.clone()));
            operation["parameters"] = parameters.into();
        }
    }
    description
}

fn path_parameter(name: &str) -> Value {
    let schema = if IDS.contains(&name) { json!({"type": "integer", "minimum": 0}) } else { json!({"type": "string"}) };
    json!({"name": name, "in": "path", "required": true, "schema": schema})
}
