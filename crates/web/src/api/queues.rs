//! The queues that all apps share.

use super::{TextValue, done};
use crate::error::Handled;
use crate::server::Server;
use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use scalebox_protocol::*;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(peek_queue, push_to_queue)).routes(routes!(pull_from_queue))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct QueueItem {
    value: String,
    #[serde(default)]
    priority: f64,
}

/// Show the value of highest priority in a queue
#[utoipa::path(
    get, path = "/queues/{queue}", tag = "shared",
    responses((status = OK, description = "It stays in the queue", body = TextValue))
)]
async fn peek_queue(server: Server, Path(queue): Path<String>) -> Handled<Json<TextValue>> {
    Ok(Json(TextValue { value: server.ask(ask::Peek { queue, count: 1 }).await?.concat() }))
}

action! {
    /// Push a value to a queue
    push_to_queue: post "/queues/{queue}" in "shared", |queue: String, item: QueueItem|
    ask::Push { queue, value: item.value, priority: item.priority }
}

/// Take the value of highest priority from a queue
#[utoipa::path(
    post, path = "/queues/{queue}/pull", tag = "shared",
    responses((status = OK, description = "It has left the queue", body = TextValue))
)]
async fn pull_from_queue(server: Server, Path(queue): Path<String>) -> Handled<Json<TextValue>> {
    Ok(Json(TextValue { value: server.ask(ask::Pull { queue }).await? }))
}
