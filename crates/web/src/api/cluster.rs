//! The server, its hosts, clusters, slots and tokens.

use super::apps::AppInput;
use super::{Page, Paging, Touched, done, touched};
use crate::error::{Handled, Problem};
use crate::server::{Server, reply};
use axum::extract::{Path, Query as Params};
use axum::http::StatusCode;
use axum::{Extension, Json};
use scalebox_model::*;
use scalebox_protocol::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(get_status))
        .routes(routes!(list_hosts))
        .routes(routes!(set_host_parameters, delete_host))
        .routes(routes!(drain_host))
        .routes(routes!(undrain_host))
        .routes(routes!(recover_host))
        .routes(routes!(list_clusters, create_clusters))
        .routes(routes!(list_quotas))
        .routes(routes!(set_quota))
        .routes(routes!(list_slots))
        .routes(routes!(recover_slot))
        .routes(routes!(list_tokens, create_token))
        .routes(routes!(revoke_token))
}

#[derive(Serialize, ToSchema)]
struct Status {
    #[serde(flatten)]
    status: StatusView,
    /// Of the token that asks.
    role: Role,
}

/// Show the server, its hosts and its tasks
#[utoipa::path(
    get, path = "/status", tag = "server",
    responses((status = OK, description = "The counts", body = Status))
)]
async fn get_status(server: Server, Extension(role): Extension<Role>) -> Handled<Json<Status>> {
    Ok(Json(Status { status: reply!(server.query(Query::Status), Status), role }))
}

/// List hosts
///
/// Agents measure `used` only while someone asks, so the first answer may lack it.
#[utoipa::path(
    get, path = "/hosts", tag = "hosts", params(Paging),
    responses((status = OK, description = "In id order", body = Page<HostView>))
)]
async fn list_hosts(server: Server, Params(paging): Params<Paging>) -> Handled<Json<Page<HostView>>> {
    paging.page(reply!(server.query(Query::MeasuredHosts), Hosts), |host| host.id.0)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct HostInput {
    /// An empty value removes one.
    parameters: BTreeMap<String, String>,
}

/// Set a host's parameters
#[utoipa::path(patch, path = "/hosts/{host}", tag = "hosts", responses((status = NO_CONTENT, description = "Done")))]
async fn set_host_parameters(
    server: Server,
    Path(host): Path<String>,
    Json(input): Json<HostInput>,
) -> Handled<StatusCode> {
    done(&server, Change::Host { host, change: HostChange::Set(input.parameters) }).await
}

action! {
    /// Remove a host
    delete_host: delete "/hosts/{host}" in "hosts", |host: String| Change::Host { host, change: HostChange::Delete }
}
action! {
    /// Let a host's tasks and vtasks finish, and start no new ones there
    drain_host: post "/hosts/{host}/drain" in "hosts", |host: String| Change::Host { host, change: HostChange::Drain }
}
action! {
    /// Give a drained host work again
    undrain_host: post "/hosts/{host}/undrain" in "hosts",
    |host: String| Change::Host { host, change: HostChange::Undrain }
}

/// Put back a host's slots that are in ERROR or quarantine
#[utoipa::path(
    post, path = "/hosts/{host}/recover", tag = "hosts",
    responses((status = OK, description = "How many", body = Touched))
)]
async fn recover_host(server: Server, Path(host): Path<String>) -> Handled<Json<Touched>> {
    touched(&server, Change::RecoverSlots { app: None, module: None, slot: None, host: Some(host) }).await
}

/// List clusters
#[utoipa::path(
    get, path = "/clusters", tag = "hosts",
    responses((status = OK, description = "In name order", body = Vec<ClusterView>))
)]
async fn list_clusters(server: Server) -> Handled<Json<Vec<ClusterView>>> {
    Ok(Json(reply!(server.query(Query::Clusters), Clusters)))
}

/// To declare a cluster twice changes nothing, so the idempotency key is left for the request's main change.
pub(super) async fn declare(server: &Server, clusters: Vec<ClusterSpec>) -> Handled<()> {
    for cluster in clusters {
        server.call(Request::Change(Change::CreateCluster(cluster.into()))).await?;
    }
    Ok(())
}

/// Declare the clusters of a cluster file
#[utoipa::path(post, path = "/clusters", tag = "hosts", responses((status = NO_CONTENT, description = "Done")))]
async fn create_clusters(server: Server, Json(input): Json<AppInput>) -> Handled<StatusCode> {
    let (file, _) = input.read(&server).await?;
    if file.clusters.is_empty() {
        return Err(Problem::invalid("the file has no `clusters` section"));
    }
    declare(&server, file.clusters).await.map(|()| StatusCode::NO_CONTENT)
}

/// List the quotas of projects
#[utoipa::path(
    get, path = "/quotas", tag = "hosts",
    responses((status = OK, description = "In name order", body = Vec<QuotaView>))
)]
async fn list_quotas(server: Server) -> Handled<Json<Vec<QuotaView>>> {
    Ok(Json(reply!(server.query(Query::Quotas), Quotas)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct QuotaInput {
    /// By resource. Null removes one limit, and an empty map all.
    limits: BTreeMap<String, Option<f64>>,
}

/// Change a project's quota
#[utoipa::path(put, path = "/quotas/{project}", tag = "hosts", responses((status = NO_CONTENT, description = "Done")))]
async fn set_quota(server: Server, Path(project): Path<String>, Json(input): Json<QuotaInput>) -> Handled<StatusCode> {
    let checked = |(name, units): (String, Option<f64>)| {
        let amount = check_resource_name(&name).and_then(|()| units.map(|units| units.to_string().parse()).transpose());
        Ok((name.clone(), amount.map_err(|why| Problem::invalid(format!("limits.{name}: {why}")))?))
    };
    let limits = input.limits.into_iter().map(checked).collect::<Handled<_>>()?;
    done(&server, Change::SetQuota { project, limits }).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct SlotFilter {
    app: Option<u64>,
    /// Only those with a `reason`: in ERROR, quarantined or held by a gate.
    troubled: Option<bool>,
}

/// List slots
#[utoipa::path(
    get, path = "/slots", tag = "hosts", params(SlotFilter, Paging),
    responses((status = OK, description = "In id order", body = Page<SlotView>))
)]
async fn list_slots(
    server: Server,
    Params(filter): Params<SlotFilter>,
    Params(paging): Params<Paging>,
) -> Handled<Json<Page<SlotView>>> {
    let mut slots = reply!(server.query(Query::Slots(filter.app.map(AppId))), Slots);
    slots.retain(|slot| filter.troubled != Some(true) || slot.reason.is_some());
    paging.page(slots, |slot| slot.id.0)
}

/// Put back a slot that is in ERROR or quarantine
#[utoipa::path(
    post, path = "/slots/{slot}/recover", tag = "hosts",
    responses((status = OK, description = "How many", body = Touched))
)]
async fn recover_slot(server: Server, Path(slot): Path<SlotId>) -> Handled<Json<Touched>> {
    touched(&server, Change::RecoverSlots { app: None, module: None, slot: Some(slot), host: None }).await
}

/// List tokens, without their secrets
#[utoipa::path(
    get, path = "/tokens", tag = "server", params(Paging),
    responses((status = OK, description = "In id order", body = Page<TokenView>))
)]
async fn list_tokens(server: Server, Params(paging): Params<Paging>) -> Handled<Json<Page<TokenView>>> {
    paging.page(reply!(server.query(Query::Tokens), Tokens), |token| token.id.0)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TokenInput {
    role: Role,
}

#[derive(Serialize, ToSchema)]
struct NewToken {
    token: String,
}

/// Create a token
#[utoipa::path(
    post, path = "/tokens", tag = "server",
    responses((status = CREATED, description = "It is shown only this once", body = NewToken))
)]
async fn create_token(
    server: Server,
    Json(TokenInput { role }): Json<TokenInput>,
) -> Handled<(StatusCode, Json<NewToken>)> {
    Ok((StatusCode::CREATED, Json(NewToken { token: reply!(server.call(Request::CreateToken { role }), Text) })))
}

action! {
    /// Revoke a token, and disconnect whoever uses it
    revoke_token: delete "/tokens/{token}" in "server", |token: TokenId| Change::RevokeToken(token)
}
