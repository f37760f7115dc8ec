//! Variables, and the server's own, which are the globals.

use super::scoped::{Names, Owner, Reading, Scoped, Values, by_name};
use super::{TextValue, done};
use crate::error::Handled;
use crate::server::Server;
use axum::Json;
use axum::extract::{Path, Query as Params};
use axum::http::StatusCode;
use scalebox_protocol::*;
use utoipa_axum::{router::OpenApiRouter, routes};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_variables))
        .routes(routes!(get_variable, set_variable, delete_variable))
        .routes(routes!(list_globals))
        .routes(routes!(get_global, set_global, delete_global))
}

/// List an app's variables
#[utoipa::path(
    get, path = "/apps/{app}/variables", tag = "shared", params(Owner, Names),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn list_variables(
    server: Server,
    Scoped { scope, .. }: Scoped,
    Params(Names { pattern }): Params<Names>,
) -> Values<String> {
    Ok(Json(server.ask(ask::Variables { scope, pattern }).await?.into_iter().collect()))
}

/// Show a variable
#[utoipa::path(
    get, path = "/apps/{app}/variables/{name}", tag = "shared", params(Owner, Reading),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn get_variable(server: Server, Scoped { scope, name }: Scoped) -> Values<String> {
    Ok(by_name(name.text.clone(), server.ask(ask::Variable { scope, name }).await?))
}

/// Set a variable
#[utoipa::path(
    put, path = "/apps/{app}/variables/{name}", tag = "shared", params(Owner),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn set_variable(
    server: Server,
    Scoped { scope, name }: Scoped,
    Json(input): Json<TextValue>,
) -> Handled<StatusCode> {
    done(&server, ask::SetVariable { scope, name: name.text, value: input.value }).await
}

/// Delete a variable
#[utoipa::path(
    delete, path = "/apps/{app}/variables/{name}", tag = "shared", params(Owner, Reading),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn delete_variable(server: Server, Scoped { scope, name }: Scoped) -> Handled<StatusCode> {
    done(&server, ask::DeleteVariable { scope, name }).await
}

/// List globals
#[utoipa::path(
    get, path = "/globals", tag = "shared", params(Names),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn list_globals(server: Server, scoped: Scoped, names: Params<Names>) -> Values<String> {
    list_variables(server, scoped, names).await
}

/// Show a global
#[utoipa::path(
    get, path = "/globals/{name}", tag = "shared", params(Reading),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn get_global(server: Server, scoped: Scoped) -> Values<String> {
    get_variable(server, scoped).await
}

action! {
    /// Set a global
    set_global: put "/globals/{name}" in "shared", |name: String, input: TextValue|
    ask::SetVariable { scope: Scope::Server, name, value: input.value }
}

/// Delete a global
#[utoipa::path(
    delete, path = "/globals/{name}", tag = "shared", params(Reading),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn delete_global(server: Server, scoped: Scoped) -> Handled<StatusCode> {
    delete_variable(server, scoped).await
}
