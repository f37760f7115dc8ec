//! Stored events.

use super::{Page, Paging, done};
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
    OpenApiRouter::new().routes(routes!(list_events, add_event)).routes(routes!(latest_events))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    app: Option<u64>,
    task: Option<u64>,
}

/// List events
#[utoipa::path(
    get, path = "/events", tag = "events", params(Filter, Paging),
    responses((status = OK, description = "Oldest first", body = Page<EventView>))
)]
async fn list_events(
    server: Server,
    Params(filter): Params<Filter>,
    Params(paging): Params<Paging>,
) -> Handled<Json<Page<EventView>>> {
    let read = ask::Events { app: filter.app.map(AppId), task: filter.task.map(TaskId), after: paging.after() };
    paging.stored_page(server.ask(read).await?, |event| event.id)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct OfApp {
    pub app: Option<u64>,
}

/// The last 200 events
#[utoipa::path(
    get, path = "/events/latest", tag = "events", params(OfApp),
    responses((status = OK, description = "Newest first", body = Vec<EventView>))
)]
async fn latest_events(server: Server, Params(of): Params<OfApp>) -> Handled<Json<Vec<EventView>>> {
    Ok(Json(server.ask(ask::LatestEvents { app: of.app.map(AppId), limit: 200 }).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct EventInput {
    app_id: Option<AppId>,
    task_id: Option<TaskId>,
    slot_id: Option<SlotId>,
    tag: String,
    level: String,
    code: Option<i64>,
    #[serde(default)]
    text: String,
    // Kept as text: as a tree it could take thirty times the memory.
    #[schema(value_type = Option<Value>)]
    json: Option<Box<serde_json::value::RawValue>>,
}

/// Add an event
#[utoipa::path(post, path = "/events", tag = "events", responses((status = NO_CONTENT, description = "Done")))]
async fn add_event(server: Server, Json(input): Json<EventInput>) -> Handled<StatusCode> {
    let EventInput { app_id: app, task_id: task, slot_id: slot, tag, level, code, text, json } = input;
    let json = json.map(|value| value.get().into());
    done(&server, ask::AddEvent(NewEvent { app, task, slot, tag, level, code, text, json })).await
}
