//! Semaphores and their groups.

use super::done;
use super::scoped::{Names, Owner, Reading, Scoped, Values, by_name};
use crate::error::Handled;
use crate::server::Server;
use axum::Json;
use axum::extract::Query as Params;
use axum::http::StatusCode;
use scalebox_model::*;
use scalebox_protocol::*;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_semaphores))
        .routes(routes!(get_semaphore, set_semaphore, delete_semaphore))
        .routes(routes!(add_to_semaphore))
        .routes(routes!(get_semagroup, step_semagroup))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NumberValue {
    value: i64,
}

/// List an app's semaphores
#[utoipa::path(
    get, path = "/apps/{app}/semaphores", tag = "shared", params(Owner, Names),
    responses((status = OK, description = "By name", body = BTreeMap<String, i64>))
)]
async fn list_semaphores(
    server: Server,
    Scoped { scope, .. }: Scoped,
    Params(Names { pattern }): Params<Names>,
) -> Values<i64> {
    Ok(Json(server.ask(ask::Semaphores { scope, pattern }).await?.into_iter().collect()))
}

/// Show a semaphore
#[utoipa::path(
    get, path = "/apps/{app}/semaphores/{name}", tag = "shared", params(Owner, Reading),
    responses((status = OK, description = "By name", body = BTreeMap<String, i64>))
)]
async fn get_semaphore(server: Server, Scoped { scope, name }: Scoped) -> Values<i64> {
    let query = ask::Semaphore { scope, name: name.clone(), auto_create: false };
    Ok(by_name(name.text, server.ask(query).await?))
}

/// Create a semaphore, or overwrite it
#[utoipa::path(
    put, path = "/apps/{app}/semaphores/{name}", tag = "shared", params(Owner),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn set_semaphore(
    server: Server,
    Scoped { scope, name }: Scoped,
    Json(input): Json<NumberValue>,
) -> Handled<StatusCode> {
    let (values, conflict) = (vec![(name.text, input.value)], Some(ConflictAction::Overwrite));
    done(&server, ask::CreateSemaphores { scope, values, conflict }).await
}

/// Add to a semaphore
#[utoipa::path(
    post, path = "/apps/{app}/semaphores/{name}/add", tag = "shared", params(Owner, Reading),
    responses((status = OK, description = "The new values, by name", body = BTreeMap<String, i64>))
)]
async fn add_to_semaphore(
    server: Server,
    Scoped { scope, name }: Scoped,
    Json(input): Json<NumberValue>,
) -> Values<i64> {
    let change = ask::AddToSemaphore { scope, name: name.clone(), delta: input.value, auto_create: false };
    Ok(by_name(name.text, server.ask(change).await?))
}

/// Delete a semaphore
#[utoipa::path(
    delete, path = "/apps/{app}/semaphores/{name}", tag = "shared", params(Owner, Reading),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn delete_semaphore(server: Server, Scoped { scope, name }: Scoped) -> Handled<StatusCode> {
    done(&server, ask::DeleteSemaphore { scope, name }).await
}

words! {
    pub enum GroupFigure {
        Min = "min",
        Max = "max",
        AboveMin = "diffmin",
        BelowMax = "diffmax",
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct GroupQuestion {
    /// For `diffmin` and `diffmax` the pattern is `(PREFIX)REST`.
    #[param(inline)]
    show: GroupFigure,
}

/// Show the smallest or largest semaphore of a group, or a member's distance from it
#[utoipa::path(
    get, path = "/apps/{app}/semagroups/{pattern}", tag = "shared", params(GroupQuestion),
    responses((status = OK, description = "The one member, or the pattern", body = BTreeMap<String, i64>))
)]
async fn get_semagroup(
    server: Server,
    Scoped { scope, name }: Scoped,
    Params(question): Params<GroupQuestion>,
) -> Values<i64> {
    let pattern = name.text.clone();
    let is_min = matches!(question.show, GroupFigure::Min | GroupFigure::AboveMin);
    let extreme = if is_min { Extreme::Min } else { Extreme::Max };
    let values = match question.show {
        GroupFigure::Min | GroupFigure::Max => {
            server.ask(ask::GroupExtreme { scope, pattern, member: extreme }).await?
        }
        GroupFigure::AboveMin | GroupFigure::BelowMax => {
            vec![(name.text, server.ask(ask::GroupDistance { scope, argument: pattern, from: extreme }).await?)]
        }
    };
    Ok(Json(values.into_iter().collect()))
}

words! {
    pub enum GroupStep {
        Increment = "increment",
        Decrement = "decrement",
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct GroupInput {
    step: GroupStep,
}

/// Increment the smallest semaphore of a group, or decrement the largest
#[utoipa::path(
    post, path = "/apps/{app}/semagroups/{pattern}", tag = "shared",
    responses((status = OK, description = "The member and its new value", body = BTreeMap<String, i64>))
)]
async fn step_semagroup(server: Server, Scoped { scope, name }: Scoped, Json(input): Json<GroupInput>) -> Values<i64> {
    let member = if input.step == GroupStep::Increment { Extreme::Min } else { Extreme::Max };
    let change = ask::StepGroup { scope, pattern: name.text, member };
    Ok(Json(server.ask(change).await?.into_iter().collect()))
}
