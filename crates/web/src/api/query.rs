//! Refuses a query parameter that a route does not take. A mistyped filter must not select everything.

use crate::error::{Handled, Problem};
use axum::extract::{MatchedPath, Query, Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::Value;
use std::sync::Arc;

pub(super) async fn check(
    State(description): State<Arc<Value>>,
    path: MatchedPath,
    Query(given): Query<Vec<(String, String)>>,
    request: Request,
    next: Next,
) -> Handled<Response> {
    let method = if request.method() == Method::HEAD { "get".into() } else { request.method().as_str().to_lowercase() };
    let Some(parameters) = description["paths"][path.as_str()][method]["parameters"].as_array() else {
        return Ok(next.run(request).await);
    };
    let known = parameters.iter().filter(|parameter| parameter["in"] == "query");
    let known: Vec<_> = known.filter_map(|parameter| parameter["name"].as_str()).collect();
    if let Some((name, _)) = given.iter().find(|(name, _)| !known.contains(&name.as_str())) {
        let taken = if known.is_empty() { "none".into() } else { known.join(", ") };
        let why = format!("unknown query parameter `{name}`; this route takes {taken}");
        return Err(Problem::new(StatusCode::BAD_REQUEST, why));
    }
    Ok(next.run(request).await)
}
