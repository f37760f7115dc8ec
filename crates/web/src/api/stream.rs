//! A stream of events and of the apps' progress.

use super::apps::{app_view, apps_after};
use super::events::OfApp;
use crate::budget;
use crate::error::{Handled, Problem};
use crate::server::Server;
use axum::body::{Body, Bytes};
use axum::extract::Query as Params;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use futures_util::StreamExt;
use scalebox_model::AppId;
use scalebox_protocol::{AppView, ask};
use serde_json::json;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;
use utoipa_axum::{router::OpenApiRouter, routes};

/// A stream tells of a busy app this often, however many of its tasks end.
const PAUSE: Duration = Duration::from_millis(500);
/// With more apps than this, it looks less often.
const APPS_PER_PAUSE: usize = 2_000;
/// After news for which there was no room: it is long, and so it is dear to get again.
const CROWDED_PAUSE: Duration = Duration::from_secs(5);
/// After this many looks with no news a comment is sent, which keeps proxies from closing the stream.
const QUIET_LOOKS: u32 = 60;

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(stream))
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
    if let Some(app) = app {
        app_view(&server, app).await?;
    }
    let last_event = match headers.get("last-event-id") {
        Some(id) => id
            .to_str()
            .ok()
            .and_then(|id| id.parse().ok())
            .ok_or_else(|| Problem::invalid("Last-Event-ID: it must be an event's id"))?,
        None => server.ask(ask::LatestEvents { app, limit: 1 }).await?.first().map_or(0, |event| event.id),
    };
    // With an id from the start, a client that reconnects before any event has come misses none.
    let first = Bytes::from(format!("id: {last_event}\n\n"));
    let news =
        News { server, app, last_event, apps: BTreeMap::new(), looks: 0, pause: Duration::ZERO, has_ended: false };
    let rest = futures_util::stream::unfold(news, async |mut news| Some((news.next().await?, news)));
    let pieces = futures_util::stream::iter([first]).chain(rest).map(Ok::<_, std::convert::Infallible>);
    Ok(([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(pieces)))
}

/// It looks at events and at apps in turn, and holds neither while it waits. News for which the budget has no room
/// stays unsent, and a later look finds it again.
struct News {
    server: Server,
    app: Option<AppId>,
    last_event: u64,
    /// A digest of each, as it was last sent.
    apps: BTreeMap<AppId, u64>,
    looks: u64,
    pause: Duration,
    has_ended: bool,
}

fn deletion(app: AppId) -> String {
    format!("event: deleted\ndata: {}\n\n", json!({"id": app}))
}

fn digest(app: &AppView) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(serde_json::to_vec(app).expect("a view is JSON"))
}

impl News {
    async fn next(&mut self) -> Option<Bytes> {
        if self.has_ended {
            return None;
        }
        for _ in 0..QUIET_LOOKS {
            match self.look().await {
                Ok(piece) if piece.is_empty() => {}
                Ok(piece) => return Some(piece),
                Err(problem) => {
                    self.has_ended = true;
                    return self.app.filter(|_| problem.status == StatusCode::NOT_FOUND).map(deletion).map(Bytes::from);
                }
            }
        }
        Some(": quiet\n\n".into())
    }

    async fn look(&mut self) -> Handled<Bytes> {
        self.looks += 1;
        if self.looks.is_multiple_of(2) {
            return self.changed_apps().await;
        }
        tokio::time::sleep(std::mem::replace(&mut self.pause, PAUSE)).await;
        self.server.role().await?;
        self.new_events().await
    }

    fn piece_of(&mut self, messages: String) -> Option<Bytes> {
        budget::held(messages.into()).inspect_err(|_| self.pause = CROWDED_PAUSE).ok()
    }

    async fn new_events(&mut self) -> Handled<Bytes> {
        let read = ask::Events { app: self.app, task: None, after: self.last_event };
        let events = self.server.ask(read).await?;
        let messages = events.iter().map(|event| format!("event: event\nid: {}\ndata: {}\n\n", event.id, json!(event)));
        let Some(piece) = self.piece_of(messages.collect()) else { return Ok(Bytes::new()) };
        self.last_event = events.last().map_or(self.last_event, |event| event.id);
        Ok(piece)
    }

    async fn changed_apps(&mut self) -> Handled<Bytes> {
        let apps = match self.app {
            Some(app) => vec![app_view(&self.server, app).await?],
            None => apps_after(&self.server, AppId(0), usize::MAX).await?,
        };
        self.pause = self.pause.max(PAUSE * apps.len().div_ceil(APPS_PER_PAUSE) as u32);
        let digests: BTreeMap<_, _> = apps.iter().map(|app| (app.id, digest(app))).collect();
        let changed = apps.iter().filter(|app| self.apps.get(&app.id) != digests.get(&app.id));
        let deleted = self.apps.keys().filter(|app| !digests.contains_key(app)).copied().map(deletion);
        let messages = changed.map(|app| format!("event: app\ndata: {}\n\n", json!(app))).chain(deleted);
        let Some(piece) = self.piece_of(messages.collect()) else { return Ok(Bytes::new()) };
        self.apps = digests;
        Ok(piece)
    }
}
