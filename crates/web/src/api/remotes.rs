//! Other servers, and the links over which apps send tasks to them.

use super::apps::app_view;
use super::done;
use crate::error::{Handled, Problem};
use crate::server::Server;
use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use scalebox_model::AppId;
use scalebox_protocol::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(add_remote)).routes(routes!(link_app))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct RemoteInput {
    /// From `scalebox token create --role remote` on the other server.
    token: String,
}

#[derive(Serialize, ToSchema)]
struct AddedRemote {
    /// Why the server gives no answer now. Tasks for it wait until it does.
    unreachable: Option<String>,
}

/// Add another server, or replace its token
#[utoipa::path(
    put, path = "/remotes/{cluster}", tag = "remotes",
    responses((status = OK, description = "It is added, even if it is down", body = AddedRemote))
)]
async fn add_remote(
    server: Server,
    Path(name): Path<String>,
    Json(input): Json<RemoteInput>,
) -> Handled<Json<AddedRemote>> {
    let bad_token = |why: &dyn std::fmt::Display| Problem::invalid(format!("token: {why}"));
    let token: JoinToken = input.token.trim().parse().map_err(|why| bad_token(&why))?;
    let change = ask::AddServer { name, token: token.to_string() };
    let dialled = crate::blocking::on_own_thread(move || RemoteClient::dial(&token).map(drop));
    let unreachable = match dialled.await? {
        Ok(()) => None,
        Err(refusal) if refusal.kind == RefusalKind::Unreachable => Some(refusal.message),
        Err(refusal) => return Err(bad_token(&refusal)),
    };
    server.ask(change).await.map(|_| Json(AddedRemote { unreachable }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct LinkInput {
    /// The id or name of the app there [default: this app's name]
    app: Option<String>,
}

/// Let an app send tasks to an app of another server
///
/// A task goes there if its `remote_cluster` header names the server. The app's `remotes` show the link.
#[utoipa::path(
    put, path = "/apps/{app}/remotes/{cluster}", tag = "remotes",
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn link_app(
    server: Server,
    Path((app, cluster)): Path<(AppId, String)>,
    Json(input): Json<LinkInput>,
) -> Handled<StatusCode> {
    let to = match input.app {
        Some(text) => text.parse().map_or(RemoteApp::Named(text), RemoteApp::Id),
        None => RemoteApp::Named(app_view(&server, app).await?.name),
    };
    let stream = u64::from_le_bytes(random_bytes());
    done(&server, ask::Link { app, server: cluster, to, stream }).await
}
