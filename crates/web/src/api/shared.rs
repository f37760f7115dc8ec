//! Semaphores, variables, globals and queues. As on the command line, a name may be a regex that selects many.

use super::done;
use super::tasks::vtask_view;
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
        .routes(routes!(get_semaphore, set_semaphore, delete_semaphore))
        .routes(routes!(add_to_semaphore))
        .routes(routes!(get_semagroup, step_semagroup))
        .routes(routes!(list_variables))
        .routes(routes!(get_variable, set_variable, delete_variable))
        .routes(routes!(list_globals))
        .routes(routes!(get_global, set_global, delete_global))
        .routes(routes!(peek_queue, push_to_queue))
        .routes(routes!(pull_from_queue))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Owner {
    /// One of the app's vtasks, whose own names are meant.
    vtask: Option<u64>,
}

impl Owner {
    async fn scope(&self, server: &Server, app: AppId) -> Handled<Scope> {
        let Some(vtask) = self.vtask.map(VtaskId) else { return Ok(Scope::App(app)) };
        let is_apps = vtask_view(server, vtask).await?.app_id == app;
        is_apps
            .then_some(Scope::Vtask(vtask))
            .ok_or_else(|| Problem::not_found(format!("app {app} has no vtask {vtask}")))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Names {
    /// Only names that start with this, which may be a regex.
    #[serde(default)]
    pattern: String,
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

/// A map, whether `name` has selected one or many.
fn numbers(name: &str, reply: Reply) -> Values<i64> {
    match reply {
        Reply::Number(value) => Ok(Json([(name.into(), value)].into())),
        Reply::Numbers(values) => Ok(Json(values.into_iter().collect())),
        _ => Err(Problem::wrong_answer()),
    }
}

fn texts(name: &str, reply: Reply) -> Values<String> {
    match reply {
        Reply::Text(value) => Ok(Json([(name.into(), value)].into())),
        Reply::Texts(values) => Ok(Json(values.into_iter().collect())),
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
    Path(app): Path<AppId>,
    Params(owner): Params<Owner>,
    Params(Names { pattern }): Params<Names>,
) -> Values<i64> {
    let query = SharedQuery::Semaphores { scope: owner.scope(&server, app).await?, pattern };
    numbers("", server.query(Query::Shared(query)).await?)
}

/// Show a semaphore
#[utoipa::path(
    get, path = "/apps/{app}/semaphores/{name}", tag = "shared", params(Owner),
    responses((status = OK, description = "By name", body = BTreeMap<String, i64>))
)]
async fn get_semaphore(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Params(owner): Params<Owner>,
) -> Values<i64> {
    let query =
        SharedQuery::Semaphore { scope: owner.scope(&server, app).await?, name: name.clone(), auto_create: false };
    numbers(&name, server.query(Query::Shared(query)).await?)
}

/// Create a semaphore, or overwrite it
#[utoipa::path(
    put, path = "/apps/{app}/semaphores/{name}", tag = "shared", params(Owner),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn set_semaphore(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Params(owner): Params<Owner>,
    Json(input): Json<NumberValue>,
) -> Handled<StatusCode> {
    let (scope, conflict) = (owner.scope(&server, app).await?, Some(ConflictAction::Overwrite));
    let change = SharedChange::CreateSemaphores { scope, values: vec![(name, input.value)], conflict };
    done(&server, Change::Shared(change)).await
}

/// Add to a semaphore
#[utoipa::path(
    post, path = "/apps/{app}/semaphores/{name}/add", tag = "shared", params(Owner),
    responses((status = OK, description = "The new values, by name", body = BTreeMap<String, i64>))
)]
async fn add_to_semaphore(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Params(owner): Params<Owner>,
    Json(input): Json<NumberValue>,
) -> Values<i64> {
    let (scope, delta) = (owner.scope(&server, app).await?, input.value);
    let change = SharedChange::AddToSemaphore { scope, name: name.clone(), delta, auto_create: false };
    numbers(&name, server.change(Change::Shared(change)).await?)
}

/// Delete a semaphore
#[utoipa::path(
    delete, path = "/apps/{app}/semaphores/{name}", tag = "shared", params(Owner),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn delete_semaphore(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Params(owner): Params<Owner>,
) -> Handled<StatusCode> {
    done(&server, Change::Shared(SharedChange::DeleteSemaphore { scope: owner.scope(&server, app).await?, name })).await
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
    Path((app, name)): Path<(AppId, String)>,
    Params(question): Params<GroupQuestion>,
) -> Values<i64> {
    let (scope, pattern) = (Scope::App(app), name.clone());
    let query = match question.show {
        GroupFigure::Min => SharedQuery::GroupExtreme { scope, pattern, member: Extreme::Min },
        GroupFigure::Max => SharedQuery::GroupExtreme { scope, pattern, member: Extreme::Max },
        GroupFigure::AboveMin => SharedQuery::GroupDistance { scope, argument: pattern, from: Extreme::Min },
        GroupFigure::BelowMax => SharedQuery::GroupDistance { scope, argument: pattern, from: Extreme::Max },
    };
    numbers(&name, server.query(Query::Shared(query)).await?)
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
async fn step_semagroup(
    server: Server,
    Path((app, pattern)): Path<(AppId, String)>,
    Json(input): Json<GroupInput>,
) -> Values<i64> {
    let member = if input.step == GroupStep::Increment { Extreme::Min } else { Extreme::Max };
    let change = SharedChange::StepGroup { scope: Scope::App(app), pattern, member };
    numbers("", server.change(Change::Shared(change)).await?)
}

async fn variables(server: &Server, scope: Scope, Names { pattern }: Names) -> Values<String> {
    texts("", server.query(Query::Shared(SharedQuery::Variables { scope, pattern })).await?)
}

async fn variable(server: &Server, scope: Scope, name: String) -> Values<String> {
    texts(&name.clone(), server.query(Query::Shared(SharedQuery::Variable { scope, name })).await?)
}

/// List an app's variables
#[utoipa::path(
    get, path = "/apps/{app}/variables", tag = "shared", params(Owner, Names),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn list_variables(
    server: Server,
    Path(app): Path<AppId>,
    Params(owner): Params<Owner>,
    Params(names): Params<Names>,
) -> Values<String> {
    variables(&server, owner.scope(&server, app).await?, names).await
}

/// Show a variable
#[utoipa::path(
    get, path = "/apps/{app}/variables/{name}", tag = "shared", params(Owner),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn get_variable(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Params(owner): Params<Owner>,
) -> Values<String> {
    variable(&server, owner.scope(&server, app).await?, name).await
}

/// Set a variable
#[utoipa::path(
    put, path = "/apps/{app}/variables/{name}", tag = "shared", params(Owner),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn set_variable(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Params(owner): Params<Owner>,
    Json(TextValue { value }): Json<TextValue>,
) -> Handled<StatusCode> {
    let scope = owner.scope(&server, app).await?;
    done(&server, Change::Shared(SharedChange::SetVariable { scope, name, value })).await
}

/// Delete a variable
#[utoipa::path(
    delete, path = "/apps/{app}/variables/{name}", tag = "shared", params(Owner),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn delete_variable(
    server: Server,
    Path((app, name)): Path<(AppId, String)>,
    Params(owner): Params<Owner>,
) -> Handled<StatusCode> {
    done(&server, Change::Shared(SharedChange::DeleteVariable { scope: owner.scope(&server, app).await?, name })).await
}

/// List globals
#[utoipa::path(
    get, path = "/globals", tag = "shared", params(Names),
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn list_globals(server: Server, Params(names): Params<Names>) -> Values<String> {
    variables(&server, Scope::Server, names).await
}

/// Show a global
#[utoipa::path(
    get, path = "/globals/{name}", tag = "shared",
    responses((status = OK, description = "By name", body = BTreeMap<String, String>))
)]
async fn get_global(server: Server, Path(name): Path<String>) -> Values<String> {
    variable(&server, Scope::Server, name).await
}

action! {
    /// Set a global
    set_global: put "/globals/{name}" in "shared", |name: String, input: TextValue|
    Change::Shared(SharedChange::SetVariable { scope: Scope::Server, name, value: input.value })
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

action! {
    /// Push a value to a queue
    push_to_queue: post "/queues/{queue}" in "shared", |queue: String, item: QueueItem|
    Change::Shared(SharedChange::Push { queue, value: item.value, priority: item.priority })
}

/// Take the value of highest priority from a queue
#[utoipa::path(
    post, path = "/queues/{queue}/pull", tag = "shared",
    responses((status = OK, description = "It has left the queue", body = TextValue))
)]
async fn pull_from_queue(server: Server, Path(queue): Path<String>) -> Handled<Json<TextValue>> {
    Ok(Json(TextValue { value: reply!(server.change(Change::Shared(SharedChange::Pull { queue })), Text) }))
}
