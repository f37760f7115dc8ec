//! `/api/v1`. A handler turns HTTP into one of the command line's requests, and its attribute describes it.

/// A route that makes one change to what its path names, perhaps by a JSON body. It answers with no content, or after
/// `counts` with how many tasks or slots it has touched.
macro_rules! action {
    (
        $(#[doc = $summary:literal])+ $name:ident: $method:ident $path:literal in $tag:literal,
        |$id:tt: $kind:ty $(, $input:ident: $body:ident)?| $change:expr
    ) => {
        $(#[doc = $summary])+
        #[utoipa::path($method, path = $path, tag = $tag, responses((status = NO_CONTENT, description = "Done")))]
        async fn $name(server: Server, Path($id): Path<$kind> $(, Json($input): Json<$body>)?) -> Handled<StatusCode> {
            done(&server, $change).await
        }
    };
    (
        $(#[doc = $summary:literal])+ $name:ident: $method:ident $path:literal in $tag:literal counts,
        |$id:tt: $kind:ty $(, $input:ident: $body:ident)?| $change:expr
    ) => {
        $(#[doc = $summary])+
        #[utoipa::path(
            $method, path = $path, tag = $tag, responses((status = OK, description = "How many", body = Touched))
        )]
        async fn $name(
            server: Server, Path($id): Path<$kind> $(, Json($input): Json<$body>)?
        ) -> Handled<Json<Touched>> {
            Ok(Json(Touched { count: server.ask($change).await? }))
        }
    };
}

pub(crate) mod apps;
mod cluster;
mod description;
mod events;
mod paging;
mod query;
mod queues;
mod records;
mod remotes;
mod scoped;
mod semaphores;
mod server;
mod stream;
mod tasks;
mod variables;

use crate::error::Handled;
use crate::server::Server;
use axum::http::{StatusCode, header};
use paging::{Page, Paging};
use scalebox_protocol::Ask;
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

pub(crate) fn routes() -> axum::Router {
    let families = [
        apps::routes(),
        tasks::routes(),
        records::routes(),
        cluster::routes(),
        semaphores::routes(),
        variables::routes(),
        queues::routes(),
        events::routes(),
        stream::routes(),
        remotes::routes(),
        server::routes(),
    ];
    let all = OpenApiRouter::with_openapi(description::Description::openapi())
        .nest("/api/v1", families.into_iter().fold(OpenApiRouter::new(), OpenApiRouter::merge))
        .routes(routes!(crate::metrics::metrics));
    let (router, description) = all.split_for_parts();
    let description = description::completed(serde_json::json!(description));
    let text = axum::body::Bytes::from(description.to_string());
    let serve = async move || ([(header::CONTENT_TYPE, "application/json")], text);
    router
        .route_layer(axum::middleware::from_fn_with_state(std::sync::Arc::new(description), query::check))
        .route("/api/v1/openapi.json", axum::routing::get(serve))
}

async fn done(server: &Server, change: impl Ask<Reply = ()>) -> Handled<StatusCode> {
    server.ask(change).await.map(|()| StatusCode::NO_CONTENT)
}

/// How many tasks or slots a change has touched.
#[derive(Serialize, ToSchema)]
struct Touched {
    count: u64,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TextValue {
    value: String,
}
