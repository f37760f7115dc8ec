//! `/api/v1`. A handler turns HTTP into one of the command line's requests, and its attribute describes it.

/// A route that makes one change to what its path names, perhaps by a JSON body. It answers with no content, or after
/// `counts` with how many tasks or slots it has touched.
macro_rules! action {
    (
        $(#[doc = $summary:literal])+ $name:ident: $method:ident $path:literal in $tag:literal,
        |$id:ident: $kind:ty $(, $input:ident: $body:ident)?| $change:expr
    ) => {
        $(#[doc = $summary])+
        #[utoipa::path($method, path = $path, tag = $tag, responses((status = NO_CONTENT, description = "Done")))]
        async fn $name(server: Server, Path($id): Path<$kind> $(, Json($input): Json<$body>)?) -> Handled<StatusCode> {
            done(&server, $change).await
        }
    };
    (
        $(#[doc = $summary:literal])+ $name:ident: $method:ident $path:literal in $tag:literal counts,
        |$id:ident: $kind:ty $(, $input:ident: $body:ident)?| $change:expr
    ) => {
        $(#[doc = $summary])+
        #[utoipa::path(
            $method, path = $path, tag = $tag, responses((status = OK, description = "How many", body = Touched))
        )]
        async fn $name(
            server: Server, Path($id): Path<$kind> $(, Json($input): Json<$body>)?
        ) -> Handled<Json<Touched>> {
            Ok(Json(Touched { count: reply!(server.change($change), Count) }))
        }
    };
}

mod apps;
mod cluster;
mod events;
mod query;
mod records;
mod remotes;
mod server;
mod shared;
mod tasks;

use crate::error::{Handled, Problem};
use crate::guard::IDEMPOTENCY_KEY;
use crate::server::Server;
use axum::http::{StatusCode, header};
use scalebox_model::limits;
use scalebox_protocol::Change;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, OpenApi, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

const DEFAULT_PAGE_ITEMS: u32 = 100;

/// Operations that are no `GET`, and store no answer.
const KEYLESS: [&str; 3] = ["back_up", "create_token", "validate"];

const REFUSALS: [(&str, &str); 10] = [
    ("400", "The path, query or body cannot be read"),
    ("401", "No token, or one that is unknown or revoked"),
    ("403", "The token's role does not allow this, or another site's page asks"),
    ("404", "What the request names does not exist"),
    ("409", "It clashes with what exists"),
    ("413", "The body is past the limit"),
    ("415", "The body is not declared as JSON"),
    ("422", "A field is missing or wrong, or the request makes no sense in the present state"),
    ("431", "The request's line and headers are past the limit"),
    ("503", "The server cannot write its state, is restarting or has too many clients"),
];

#[derive(OpenApi)]
#[openapi(
    info(title = "scalebox", description = "What the command line does, over HTTP."),
    components(schemas(Problem, scalebox_model::TaskStatus, scalebox_model::VtaskStatus, crate::ExportFormat))
)]
struct Description;

pub(crate) fn routes() -> axum::Router {
    let families = [
        apps::routes(),
        tasks::routes(),
        records::routes(),
        cluster::routes(),
        shared::routes(),
        events::routes(),
        remotes::routes(),
        server::routes(),
    ];
    let all = OpenApiRouter::with_openapi(Description::openapi())
        .nest("/api/v1", families.into_iter().fold(OpenApiRouter::new(), OpenApiRouter::merge))
        .routes(routes!(crate::metrics::metrics));
    let (router, description) = all.split_for_parts();
    let description = completed(json!(description));
    let text = axum::body::Bytes::from(description.to_string());
    let serve = async move || ([(header::CONTENT_TYPE, "application/json")], text);
    router
        .route_layer(axum::middleware::from_fn_with_state(std::sync::Arc::new(description), query::check))
        .route("/api/v1/openapi.json", axum::routing::get(serve))
}

/// Adds what the guard does for every operation.
fn completed(mut description: Value) -> Value {
    description["components"]["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer"}});
    description["security"] = json!([{"token": []}]);
    let problem = json!({"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
    let key = json!({
        "name": IDEMPOTENCY_KEY, "in": "header", "schema": {"type": "string"},
        "description": "A repeat of the same request with the same key gets the first answer and changes nothing."
    });
    for (path, operations) in description["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in operations.as_object_mut().into_iter().flatten() {
            for (status, meaning) in REFUSALS {
                operation["responses"][status] = json!({"description": meaning, "content": problem});
            }
            let mut parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
            parameters.extend(id_parameter(path, &parameters));
            let takes_key = method != "get" && !KEYLESS.iter().any(|name| operation["operationId"] == *name);
            parameters.extend(takes_key.then(|| key.clone()));
            operation["parameters"] = parameters.into();
        }
    }
    description
}

/// utoipa finds a path's parameters in its handler's signature, but for a lone one that has an id's type.
fn id_parameter(path: &str, found: &[Value]) -> Option<Value> {
    let name = path.split(['{', '}']).nth(1).filter(|name| found.iter().all(|parameter| parameter["name"] != *name))?;
    Some(json!({"name": name, "in": "path", "required": true, "schema": {"type": "integer", "minimum": 0}}))
}

async fn done(server: &Server, change: Change) -> Handled<StatusCode> {
    server.change(change).await.map(|_| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Paging {
    /// The `next` of the page before.
    after: Option<u64>,
    /// The most items on a page [default: 100]
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
}

/// A page may be short, or even empty, and still have a next one.
#[derive(Serialize, ToSchema)]
struct Page<T> {
    items: Vec<T>,
    /// The `after` of the next page. Null on the last.
    next: Option<u64>,
}

impl Paging {
    fn after<Id: From<u64>>(&self) -> Id {
        self.after.unwrap_or(0).into()
    }

    fn limit(&self) -> Handled<u32> {
        let limit = Some(self.limit.unwrap_or(DEFAULT_PAGE_ITEMS));
        let why = || Problem::invalid(format!("limit: it must be from 1 to {}", limits::HTTP_PAGE_ITEMS));
        limit.filter(|limit| (1..=limits::HTTP_PAGE_ITEMS).contains(limit)).ok_or_else(why)
    }

    /// From a list that is whole.
    fn page<T>(&self, mut items: Vec<T>, id: impl Fn(&T) -> u64) -> Handled<axum::Json<Page<T>>> {
        let limit = self.limit()? as usize;
        items.retain(|item| id(item) > self.after());
        items.sort_by_key(&id);
        let next = (items.len() > limit).then(|| id(&items[limit - 1]));
        items.truncate(limit);
        Ok(axum::Json(Page { items, next }))
    }

    /// From what the store has after `after`. It may have stopped early, so only an empty page is the last.
    fn stored_page<T>(&self, items: Vec<T>, id: impl Fn(&T) -> u64) -> Handled<axum::Json<Page<T>>> {
        let mut page = self.page(items, &id)?;
        page.next = page.items.last().map(id);
        Ok(page)
    }
}

/// How many tasks or slots a change has touched.
#[derive(Serialize, ToSchema)]
struct Touched {
    count: u64,
}
