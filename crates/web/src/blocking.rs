//! Work that blocks, kept off the one thread that serves all connections.

use crate::error::Problem;
use axum::http::StatusCode;

/// Unlike `spawn_blocking`, it does not panic when the host has no room for a thread.
pub async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Problem> {
    let (sender, result) = tokio::sync::oneshot::channel();
    let no_room = |error| Problem::new(StatusCode::SERVICE_UNAVAILABLE, format!("cannot start a thread: {error}"));
    std::thread::Builder::new().spawn(move || drop(sender.send(work()))).map_err(no_room)?;
    result.await.map_err(Problem::internal)
}
