//! Semaphores and their groups.

use super::done;
use super::scoped::{Names, Owner, Reading, Scoped, Values};
use crate::error::{Handled, Problem};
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

fn numbers(name: &str, reply: Reply) -> Values<i64> {
    match reply {
        Reply::Number(value) => Ok(Json([(name.into(), value)].into())),
        Reply::Numbers(values) => Ok(Json(values.into_iter().collect())),
        _ => Err(Problem::wrong_answer()),
    }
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
    numbers("", server.query(Query::Shared(SharedQuery::Semaphores { scope, pattern })).await?)
}

/// Show a semaphore
#[utoipa::path(
    get, path = "/apps/{app}/semaphores/{name}", tag = "shared", params(Owner, Reading),
    responses((status = OK, description = "By name", body = BTreeMap<String, i64>))
)]
async fn get_semaphore(server: Server, Scoped { scope, name }: Scoped) -> Values<i64> {
    let query = SharedQuery::Semaphore { scope, name: name.clone(), auto_create: false };
    numbers(&name.text, server.query(Query::Shared(query)).await?)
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
    done(&server, Change::Shared(SharedChange::CreateSemaphores { scope, values, conflict })).await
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
    let change = SharedChange::AddToSemaphore { scope, name: name.clone(), delta: input.value, auto_create: false };
    numbers(&name.text, server.change(Change::Shared(change)).await?)
}

/// Delete a semaphore
#[utoipa::path(
    delete, path = "/apps/{app}/semaphores/{name}", tag = "shared", params(Owner, Reading),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn delete_semaphore(server: Server, Scoped { scope, name }: Scoped) -> Handled<StatusCode> {
    done(&server, Change::Shared(SharedChange::DeleteSemaphore { scope, name })).await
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
    let query = match question.show {
        GroupFigure::Min => SharedQuery::GroupExtreme { scope, pattern, member: Extreme::Min },
        GroupFigure::Max => SharedQuery::GroupExtreme { scope, pattern, member: Extreme::Max },
        GroupFigure::AboveMin => SharedQuery::GroupDistance { scope, argument: pattern, from: Extreme::Min },
        GroupFigure::BelowMax => SharedQuery::GroupDistance { scope, argument: pattern, from: Extreme::Max },
    };
    numbers(&name.text, server.query(Query::Shared(query)).await?)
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
    let change = SharedChange::StepGroup { scope, pattern: name.text, member };
    numbers("", server.change(Change::Shared(change)).await?)
}
