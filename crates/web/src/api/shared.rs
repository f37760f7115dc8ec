//! Semaphores, variables, globals and queues. As on the command line, a name may be a regex that selects many.

use super::done;
use crate::error::{Handled, Problem};
use crate::server::{Server, reply};
use axum::Json;
use axum::extract::{Path, Query as Params};
use axum::http::StatusCode;
use scalebox_model::*;
use scalebox_protocol::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

type Values<T> = Handled<Json<BTreeMap<String, T>>>;

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_semaphores))
        .routes(routes!(set_semaphore, delete_semaphore))
        .routes(routes!(add_to_semaphore))
        .routes(routes!(list_variables))
        .routes(routes!(set_variable, delete_variable))
        .routes(routes!(list_globals))
        .routes(routes!(set_global, delete_global))
        .routes(routes!(peek_queue, push_to_queue))
        .routes(routes!(pull_from_queue))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Names {
    /// Only names that start with this, which may be a regex.
    pattern: Option<String>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TextValue {
    pub value: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NumberValue {
    value: i64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct QueueItem {
    value: String,
    #[serde(default)]
    priority: f64,
}

/// List an app's semaphores
#[utoipa::path(
    get, path = "/apps/{app}/semaphores", tag = "shared", params(Names),
    responses((status = OK, description = "By name", body = BTreeMap<String, i64>))
)]
async fn list_semaphores(server: Server, Path(app): Path<AppId>, Params(names): Params<Names>) -> Values<i64> {
    let query = SharedQuery::Semaphores { scope: Scope::App(app), pattern: names.pattern.unwrap_or_default() };
    Ok(Json(reply!(server.query(Query::Shared(query)), Numbers).into_iter().collect()))
}

/// Create a semaphore, or overwrite it
#[utoipa::path(
    put, path = "/apps/{app}/semaphores/{name}", tag = "shared",
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn set_semaphore(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Json(input): Json<NumberValue>,
) -> Handled<StatusCode> {
    let (values, conflict) = (vec![(name, input.value)], Some(ConflictAction::Overwrite));
    done(&server, Change::Shared(SharedChange::CreateSemaphores { scope: Scope::App(app), values, conflict })).await
}

/// Add to a semaphore
#[utoipa::path(
    post, path = "/apps/{app}/semaphores/{name}/add", tag = "shared",
    responses((status = OK, description = "The new values, by name", body = BTreeMap<String, i64>))
)]
async fn add_to_semaphore(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Json(input): Json<NumberValue>,
) -> Values<i64> {
    let (scope, delta) = (Scope::App(app), input.value);
    let change = SharedChange::AddToSemaphore { scope, name: name.clone(), delta, auto_create: false };
    match server.change(Change::Shared(change)).await? {
        Reply::Number(value) => Ok(Json([(name, value)].into())),
        Reply::Numbers(values) => Ok(Json(values.into_iter().collect())),
        _ => Err(Problem::internal("the server gave an answer of the wrong kind")),
    }
}

/// Delete a semaphore
#[utoipa::path(
    delete, path = "/apps/{app}/semaphores/{name}", tag = "shared",
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn delete_semaphore(server: Server, Path((app, name)): Path<(AppId, String)>) -> Handled<StatusCode> {
    done(&server, Change::Shared(SharedChange::DeleteSemaphore { scope: Scope::App(app), name })).await
}

async fn variables(server: &Server, scope: Scope, names: Names) -> Values<String> {
    let query = SharedQuery::Variables { scope, pattern: names.pattern.unwrap_or_default() };
    Ok(Json(reply!(server.query(Query::Shared(query)), Texts).into_iter().collect()))
}

/// List an app's variables
#[utoipa::path(
    get, path = "/apps/{app}/variables", tag = "shared", params(Names),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn list_variables(server: Server, Path(app): Path<AppId>, Params(names): Params<Names>) -> Values<String> {
    variables(&server, Scope::App(app), names).await
}

/// Set a variable
#[utoipa::path(
    put, path = "/apps/{app}/variables/{name}", tag = "shared",
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn set_variable(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Json(TextValue { value }): Json<TextValue>,
) -> Handled<StatusCode> {
    done(&server, Change::Shared(SharedChange::SetVariable { scope: Scope::App(app), name, value })).await
}

/// Delete a variable
#[utoipa::path(
    delete, path = "/apps/{app}/variables/{name}", tag = "shared",
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn delete_variable(server: Server, Path((app, name)): Path<(AppId, String)>) -> Handled<StatusCode> {
    done(&server, Change::Shared(SharedChange::DeleteVariable { scope: Scope::App(app), name })).await
}

/// List globals
#[utoipa::path(
    get, path = "/globals", tag = "shared", params(Names),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn list_globals(server: Server, Params(names): Params<Names>) -> Values<String> {
    variables(&server, Scope::Server, names).await
}

/// Set a global
#[utoipa::path(put, path = "/globals/{name}", tag = "shared", responses((status = NO_CONTENT, description = "Done")))]
async fn set_global(
    server: Server,
    Path(name): Path<String>,
    Json(TextValue { value }): Json<TextValue>,
) -> Handled<StatusCode> {
    done(&server, Change::Shared(SharedChange::SetVariable { scope: Scope::Server, name, value })).await
}

action! {
    /// Delete a global
    delete_global: delete "/globals/{name}" in "shared",
    |name: String| Change::Shared(SharedChange::DeleteVariable { scope: Scope::Server, name })
}

/// Show the value of highest priority in a queue
#[utoipa::path(
    get, path = "/queues/{queue}", tag = "shared",
    responses((status = OK, description = "It stays in the queue", body = TextValue))
)]
async fn peek_queue(server: Server, Path(queue): Path<String>) -> Handled<Json<TextValue>> {
    Ok(Json(TextValue { value: reply!(server.query(Query::Shared(SharedQuery::Peek { queue })), Text) }))
}

/// Push a value to a queue
#[utoipa::path(post, path = "/queues/{queue}", tag = "shared", responses((status = NO_CONTENT, description = "Done")))]
async fn push_to_queue(
    server: Server,
    Path(queue): Path<String>,
    Json(QueueItem { value, priority }): Json<QueueItem>,
) -> Handled<StatusCode> {
    done(&server, Change::Shared(SharedChange::Push { queue, value, priority })).await
}

/// Take the value of highest priority from a queue
#[utoipa::path(
    post, path = "/queues/{queue}/pull", tag = "shared",
    responses((status = OK, description = "It has left the queue", body = TextValue))
)]
async fn pull_from_queue(server: Server, Path(queue): Path<String>) -> Handled<Json<TextValue>> {
    Ok(Json(TextValue { value: reply!(server.change(Change::Shared(SharedChange::Pull { queue })), Text) }))
}
