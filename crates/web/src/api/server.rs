//! The server itself: its status, tokens and backups.

use super::{Page, Paging, done};
use crate::budget;
use crate::error::Handled;
use crate::server::{Connection, Server};
use axum::extract::{Path, Query as Params};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use scalebox_model::*;
use scalebox_protocol::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(get_status))
        .routes(routes!(list_tokens, create_token))
        .routes(routes!(revoke_token))
        .routes(routes!(back_up))
}

#[derive(Serialize, ToSchema)]
struct Status {
    #[serde(flatten)]
    status: StatusView,
    /// Of the token that asks.
    role: Role,
}

/// Show the server, its hosts and its tasks
#[utoipa::path(
    get, path = "/status", tag = "server",
    responses((status = OK, description = "The counts", body = Status))
)]
async fn get_status(server: Server, Extension(role): Extension<Role>) -> Handled<Json<Status>> {
    Ok(Json(Status { status: server.ask(ask::Status).await?, role }))
}

/// List tokens, without their secrets
#[utoipa::path(
    get, path = "/tokens", tag = "server", params(Paging),
    responses((status = OK, description = "In id order", body = Page<TokenView>))
)]
async fn list_tokens(server: Server, Params(paging): Params<Paging>) -> Handled<Json<Page<TokenView>>> {
    paging.page(server.ask(ask::Tokens).await?, |token| token.id.0)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TokenInput {
    role: Role,
}

#[derive(Serialize, ToSchema)]
struct NewToken {
    token: String,
}

/// Create a token
#[utoipa::path(
    post, path = "/tokens", tag = "server",
    responses((status = CREATED, description = "It is shown only this once", body = NewToken))
)]
async fn create_token(
    server: Server,
    Json(TokenInput { role }): Json<TokenInput>,
) -> Handled<(StatusCode, Json<NewToken>)> {
    Ok((StatusCode::CREATED, Json(NewToken { token: server.call(ask::CreateToken { role }).await? })))
}

action! {
    /// Revoke a token, and disconnect whoever uses it
    revoke_token: delete "/tokens/{token}" in "server", |token: TokenId| ask::RevokeToken(token)
}

/// Copy the whole state, while the server goes on
///
/// `scalebox server restore` takes the file. It holds secrets, which is why this is no `GET`.
#[utoipa::path(
    post, path = "/backup", tag = "server",
    responses((status = OK, description = "An SQLite database", content_type = "application/octet-stream"))
)]
async fn back_up(server: Server) -> Handled<impl IntoResponse> {
    let mut connection = server.connect()?;
    connection.call(ask::BackUp).await?;
    let pieces = budget::streamed((connection, 0), async |(mut connection, offset): (Connection, u64)| {
        let piece = connection.call(ask::Download { offset }).await?.0;
        let next = offset + piece.len() as u64;
        Ok((next > offset).then_some((piece, (connection, next))))
    });
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], pieces?))
}
