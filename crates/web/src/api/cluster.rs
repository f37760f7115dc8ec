//! Hosts, clusters, quotas and slots.

use super::apps::AppInput;
use super::{Page, Paging, Touched, done};
use crate::error::{Handled, Problem};
use crate::server::Server;
use axum::Json;
use axum::extract::{Path, Query as Params};
use axum::http::StatusCode;
use scalebox_model::*;
use scalebox_protocol::*;
use serde::Deserialize;
use std::collections::BTreeMap;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_hosts))
        .routes(routes!(set_host_parameters, delete_host))
        .routes(routes!(drain_host))
        .routes(routes!(undrain_host))
        .routes(routes!(recover_host))
        .routes(routes!(list_clusters, create_clusters))
        .routes(routes!(start_agents))
        .routes(routes!(end_agents))
        .routes(routes!(allocate_nodes))
        .routes(routes!(release_nodes))
        .routes(routes!(list_quotas))
        .routes(routes!(set_quota))
        .routes(routes!(list_slots))
        .routes(routes!(recover_slot))
}

/// List hosts
///
/// Agents measure `used` only while someone asks, so the first answer may lack it.
#[utoipa::path(
    get, path = "/hosts", tag = "hosts", params(Paging),
    responses((status = OK, description = "In id order", body = Page<HostView>))
)]
async fn list_hosts(server: Server, Params(paging): Params<Paging>) -> Handled<Json<Page<HostView>>> {
    let hosts = server.ask(ask::MeasuredHosts).await?;
    paging.page(hosts, |host| host.id.0)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct HostInput {
    /// An empty value removes one.
    parameters: BTreeMap<String, String>,
}

action! {
    /// Set a host's parameters
    set_host_parameters: patch "/hosts/{host}" in "hosts",
    |host: String, input: HostInput| ask::Host { host, change: HostChange::Set(input.parameters) }
}
action! {
    /// Remove a host
    delete_host: delete "/hosts/{host}" in "hosts", |host: String| ask::Host { host, change: HostChange::Delete }
}
action! {
    /// Give a drained host work again
    undrain_host: post "/hosts/{host}/undrain" in "hosts",
    |host: String| ask::Host { host, change: HostChange::Undrain }
}
action! {
    /// Put back a host's slots that are in ERROR or quarantine
    recover_host: post "/hosts/{host}/recover" in "hosts" counts,
    |host: String| ask::RecoverSlots { app: None, module: None, slot: None, host: Some(host) }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct DrainOptions {
    /// Restart its vtasks from their heads elsewhere.
    #[serde(default, rename = "move")]
    moves: bool,
}

/// Let a host's tasks and vtasks finish, and start no new ones there
#[utoipa::path(
    post, path = "/hosts/{host}/drain", tag = "hosts", params(DrainOptions),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn drain_host(
    server: Server,
    Path(host): Path<String>,
    Params(options): Params<DrainOptions>,
) -> Handled<StatusCode> {
    let change = if options.moves { HostChange::DrainAndMove } else { HostChange::Drain };
    done(&server, ask::Host { host, change }).await
}

/// List clusters
#[utoipa::path(
    get, path = "/clusters", tag = "hosts",
    responses((status = OK, description = "In name order", body = Vec<ClusterView>))
)]
async fn list_clusters(server: Server) -> Handled<Json<Vec<ClusterView>>> {
    Ok(Json(server.ask(ask::Clusters).await?))
}

/// To declare a cluster twice changes nothing, so the idempotency key is left for the request's main change.
pub(super) async fn declare(server: &Server, clusters: Vec<ClusterSpec>, only_if_idle: bool) -> Handled<Vec<String>> {
    if clusters.is_empty() {
        return Ok(Vec::new());
    }
    server.call(ask::CreateClusters { clusters, only_if_idle }).await
}

/// Declare the clusters of a cluster file
#[utoipa::path(post, path = "/clusters", tag = "hosts", responses((status = NO_CONTENT, description = "Done")))]
async fn create_clusters(server: Server, Json(input): Json<AppInput>) -> Handled<StatusCode> {
    let (file, _) = input.read(&server).await?;
    if file.clusters.is_empty() {
        return Err(Problem::invalid("the file has no `clusters` section"));
    }
    declare(&server, file.clusters, false).await.map(|_| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Allocation {
    nodes: u32,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Release {
    /// Jobs by their ids or their hosts' names. An empty list releases all.
    names: Vec<String>,
}

action! {
    /// Begin to start agents on the declared hosts, with the server's own SSH; `GET /clusters` shows how it goes
    start_agents: post "/clusters/{cluster}/up" in "hosts",
    |cluster: String| ask::Cluster { cluster, change: ClusterChange::Up { environment: BTreeMap::new() } }
}
action! {
    /// Begin to end the agents that `up` has started
    end_agents: post "/clusters/{cluster}/down" in "hosts",
    |cluster: String| ask::Cluster { cluster, change: ClusterChange::Down { environment: BTreeMap::new() } }
}
action! {
    /// Begin to ask the batch system for nodes, which are kept even while they are idle
    allocate_nodes: post "/clusters/{cluster}/allocate" in "hosts", |cluster: String, input: Allocation|
    ask::Cluster { cluster, change: ClusterChange::Allocate { nodes: input.nodes } }
}
action! {
    /// Begin to give nodes back to the batch system
    release_nodes: post "/clusters/{cluster}/release" in "hosts", |cluster: String, input: Release|
    ask::Cluster { cluster, change: ClusterChange::Release { names: input.names } }
}

/// List the quotas of projects
#[utoipa::path(
    get, path = "/quotas", tag = "hosts",
    responses((status = OK, description = "In name order", body = Vec<QuotaView>))
)]
async fn list_quotas(server: Server) -> Handled<Json<Vec<QuotaView>>> {
    Ok(Json(server.ask(ask::Quotas).await?))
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
    done(&server, ask::SetQuota { project, limits }).await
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
    let mut slots = server.ask(ask::Slots(filter.app.map(AppId))).await?;
    slots.retain(|slot| filter.troubled != Some(true) || slot.reason.is_some());
    paging.page(slots, |slot| slot.id.0)
}

action! {
    /// Put back a slot that is in ERROR or quarantine
    recover_slot: post "/slots/{slot}/recover" in "hosts" counts,
    |slot: SlotId| ask::RecoverSlots { app: None, module: None, slot: Some(slot), host: None }
}
