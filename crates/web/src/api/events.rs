//! Events: the stored ones, and a stream of them and of the apps' progress.

use super::{Page, Paging, done};
use crate::error::{Handled, Problem};
use crate::server::{Server, reply};
use axum::Json;
use axum::body::Body;
use axum::extract::Query as Params;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use futures_util::StreamExt;
use scalebox_model::*;
use scalebox_protocol::*;
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeMap;
use std::time::Duration;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

/// A stream tells of a busy app this often, however many of its tasks end.
const STREAM_PAUSE: Duration = Duration::from_millis(500);
/// After this many pauses with no news a comment is sent, which keeps proxies from closing the stream.
const QUIET_PAUSES: u32 = 30;

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(list_events, add_event)).routes(routes!(latest_events)).routes(routes!(stream))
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
    let read = Read::Events { app: filter.app.map(AppId), task: filter.task.map(TaskId), after: paging.after() };
    paging.stored_page(reply!(server.read(read), Events), |event| event.id)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfApp {
    app: Option<u64>,
}

/// The last 200 events
#[utoipa::path(
    get, path = "/events/latest", tag = "events", params(OfApp),
    responses((status = OK, description = "Newest first", body = Vec<EventView>))
)]
async fn latest_events(server: Server, Params(of): Params<OfApp>) -> Handled<Json<Vec<EventView>>> {
    Ok(Json(reply!(server.read(Read::LatestEvents { app: of.app.map(AppId), limit: 200 }), Events)))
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
    json: Option<serde_json::Value>,
}

/// Add an event
#[utoipa::path(post, path = "/events", tag = "events", responses((status = NO_CONTENT, description = "Done")))]
async fn add_event(server: Server, Json(input): Json<EventInput>) -> Handled<StatusCode> {
    let EventInput { app_id: app, task_id: task, slot_id: slot, tag, level, code, text, json } = input;
    let json = json.map(|value| value.to_string());
    done(&server, Change::AddEvent(NewEvent { app, task, slot, tag, level, code, text, json })).await
}

/// Server-sent events
///
/// `app` has an app as it is now: at the start, and whenever it has changed. `deleted` has the id of an app that is
/// gone. `event` has a stored event; with `Last-Event-ID` the stream goes on after that one.
#[utoipa::path(
    get, path = "/stream", tag = "events", params(OfApp, ("Last-Event-ID" = Option<u64>, Header)),
    responses((
        status = OK, description = "It ends when its token is revoked or its app deleted",
        content_type = "text/event-stream"
    ))
)]
async fn stream(server: Server, Params(of): Params<OfApp>, headers: HeaderMap) -> Handled<impl IntoResponse> {
    let app = of.app.map(AppId);
    let last_event = match headers.get("last-event-id") {
        Some(id) => id
            .to_str()
            .ok()
            .and_then(|id| id.parse().ok())
            .ok_or_else(|| Problem::invalid("Last-Event-ID: it must be an event's id"))?,
        None => reply!(server.read(Read::LatestEvents { app, limit: 1 }), Events).first().map_or(0, |event| event.id),
    };
    let mut news = News { server, app, last_event, apps: BTreeMap::new(), has_ended: false };
    // With an id from the start, a client that reconnects before any event has come misses none.
    let first = format!("id: {last_event}\n\n{}", news.gather().await?);
    let rest = futures_util::stream::unfold(news, async |mut news| Some((news.next().await?, news)));
    let pieces = futures_util::stream::iter([first]).chain(rest).map(Ok::<_, std::convert::Infallible>);
    Ok(([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(pieces)))
}

struct News {
    server: Server,
    app: Option<AppId>,
    last_event: u64,
    /// As they were last sent.
    apps: BTreeMap<AppId, AppView>,
    has_ended: bool,
}

fn deletion(app: AppId) -> String {
    format!("event: deleted\ndata: {}\n\n", json!({"id": app}))
}

impl News {
    async fn next(&mut self) -> Option<String> {
        for _ in 0..QUIET_PAUSES {
            if self.has_ended {
                return None;
            }
            tokio::time::sleep(STREAM_PAUSE).await;
            self.server.role().await.ok()?;
            match self.gather().await {
                Ok(text) if text.is_empty() => {}
                Ok(text) => return Some(text),
                Err(problem) => {
                    self.has_ended = true;
                    return self.app.filter(|_| problem.status == StatusCode::NOT_FOUND).map(deletion);
                }
            }
        }
        Some(": quiet\n\n".into())
    }

    async fn gather(&mut self) -> Handled<String> {
        let mut text = String::new();
        for event in
            reply!(self.server.read(Read::Events { app: self.app, task: None, after: self.last_event }), Events)
        {
            text += &format!("event: event\nid: {}\ndata: {}\n\n", event.id, json!(event));
            self.last_event = event.id;
        }
        let apps = reply!(self.server.query(Query::Apps(self.app)), Apps);
        let mut before = std::mem::take(&mut self.apps);
        for app in apps {
            if before.remove(&app.id).as_ref() != Some(&app) {
                text += &format!("event: app\ndata: {}\n\n", json!(app));
            }
            self.apps.insert(app.id, app);
        }
        text.extend(before.into_keys().map(deletion));
        Ok(text)
    }
}
