//! What every request passes before any route sees it, and what every response leaves with.
//!
//! No cookie admits anyone, so a browser has no authority that another site's page could borrow.

use crate::budget::{self, Share};
use crate::dashboard;
use crate::error::{Handled, Problem};
use crate::server::Server;
use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header, request::Parts};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use scalebox_model::{Role, limits};
use scalebox_protocol::{Home, JoinToken, RequestId};
use std::sync::Arc;
use std::time::Duration;

pub(crate) const IDEMPOTENCY_KEY: &str = "Idempotency-Key";
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// Whoever is turned away keeps none of the connections.
const CLOSE: [(HeaderName, &str); 1] = [(header::CONNECTION, "close")];

/// A request with its body read, and what that body takes of the budget.
type Admitted = (Request, Option<Share>);

pub(crate) async fn guard(State(home): State<Arc<Home>>, request: Request, next: Next) -> Response {
    let is_page = request.uri().path() == "/" && request.method().is_safe();
    let mut response = match admit(home, request).await {
        Ok(request) => answer(request, next).await.into_response(),
        // The page holds no data. It asks for a token, or uses the one that the browser has kept.
        Err(problem) if is_page => (problem.status, CLOSE, dashboard::page().await).into_response(),
        Err(problem) => (CLOSE, problem).into_response(),
    };
    let challenge = (response.status() == StatusCode::UNAUTHORIZED).then_some((header::WWW_AUTHENTICATE, "Bearer"));
    let always = [
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
    ];
    let headers = always.into_iter().chain(challenge);
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn admit(home: Arc<Home>, request: Request) -> Handled<Admitted> {
    let (mut head, body) = request.into_parts();
    let mut server = Server::new(home, &secret(&head)?);
    let role = server.role().await?;
    check_role(role, &head)?;
    check_origin(&head)?;
    check_head_size(&head)?;
    let (body, share) = if head.method.is_safe() { Default::default() } else { read_body(body).await? };
    server.change_id = head.headers.get(IDEMPOTENCY_KEY).map(|key| change_id(key, &head, &body)).transpose()?;
    head.extensions.insert(server);
    head.extensions.insert(role);
    Ok((Request::from_parts(head, body.into()), share))
}

async fn answer((request, _share): Admitted, next: Next) -> Handled<Response> {
    let changes_nothing = request.method().is_safe();
    let response = as_json_if_refused(next.run(request).await).await;
    if changes_nothing { budget::counted(response).await } else { Ok(response) }
}

/// Only the page takes a token in its address, and its script removes it from there at once.
fn secret(head: &Parts) -> Handled<String> {
    let bearer = head.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    let in_address = head.uri.query().filter(|_| head.uri.path() == "/").and_then(|query| query.strip_prefix("token="));
    let token = bearer.or(in_address).ok_or_else(|| {
        let advice = "send `Authorization: Bearer TOKEN`; `scalebox token create --role read-only` prints a token";
        Problem::new(StatusCode::UNAUTHORIZED, advice)
    })?;
    Ok(token.parse().map_or_else(|_| token.into(), |whole: JoinToken| whole.secret))
}

/// The server decides what a role may do. This only spares it the body of a change that it would refuse.
fn check_role(role: Role, head: &Parts) -> Handled<()> {
    match role {
        Role::Admin => Ok(()),
        Role::ReadOnly if head.method.is_safe() => Ok(()),
        _ => Err(Problem::new(StatusCode::FORBIDDEN, format!("a token of role {role} does not allow this"))),
    }
}

fn check_origin(head: &Parts) -> Handled<()> {
    let text = |name| head.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    match text(header::ORIGIN) {
        Some(origin) if origin.split_once("://").map(|(_, host)| host) != text(header::HOST) => {
            Err(Problem::new(StatusCode::FORBIDDEN, "requests from other sites' pages are refused"))
        }
        _ => Ok(()),
    }
}

fn check_head_size(head: &Parts) -> Handled<()> {
    let line = format!("{} {} {:?}\r\n\r\n", head.method, head.uri, head.version).len();
    let fields = head.headers.iter().map(|(name, value)| name.as_str().len() + ": \r\n".len() + value.len());
    if line + fields.sum::<usize>() > limits::HTTP_HEAD_BYTES {
        let why = format!("the request's line and headers are past the limit of {} bytes", limits::HTTP_HEAD_BYTES);
        return Err(Problem::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, why));
    }
    Ok(())
}

async fn read_body(body: Body) -> Handled<(Bytes, Option<Share>)> {
    let too_large = || {
        let why = format!("the request's body is past the limit of {} bytes", limits::HTTP_BODY_BYTES);
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, why)
    };
    let most = body.size_hint().exact().map_or(limits::HTTP_BODY_BYTES, |declared| declared as usize);
    if most > limits::HTTP_BODY_BYTES {
        return Err(too_large());
    }
    let share = budget::for_body(most).await;
    let read = async {
        let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(piece) = pieces.next().await {
            let unreadable = |why| Problem::new(StatusCode::BAD_REQUEST, format!("the body cannot be read: {why}"));
            bytes.extend_from_slice(&piece.map_err(unreadable)?);
            if bytes.len() > most {
                return Err(too_large());
            }
        }
        Ok((bytes.into(), share))
    };
    let too_slow = |_| {
        let why = format!("the request's body did not come within {} s", BODY_TIMEOUT.as_secs());
        Problem::new(StatusCode::REQUEST_TIMEOUT, why)
    };
    tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(too_slow)?
}

/// The whole request goes into it, so a key that is used again for other work cannot swallow that work.
fn change_id(key: &HeaderValue, head: &Parts, body: &[u8]) -> Handled<RequestId> {
    if key.is_empty() {
        return Err(Problem::new(StatusCode::BAD_REQUEST, format!("{IDEMPOTENCY_KEY}: it is empty")));
    }
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    for part in [key.as_bytes(), head.method.as_str().as_bytes(), head.uri.to_string().as_bytes(), body] {
        hash.update(part);
        hash.update(b"\n");
    }
    Ok(RequestId(*hash.finish().as_ref().first_chunk().expect("SHA-256 is longer than an id")))
}

/// The framework's own refusals, of a bad path, query or body, are plain text.
async fn as_json_if_refused(response: Response) -> Response {
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if is_json || !response.status().is_client_error() {
        return response;
    }
    let (head, body) = response.into_parts();
    let text = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let error = if text.is_empty() { head.status.to_string() } else { String::from_utf8_lossy(&text).into() };
    Problem::new(head.status, error).into_response()
}
