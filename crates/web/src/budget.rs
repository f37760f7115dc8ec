//! What all connections together may hold in memory, however slowly their clients send and read.

use crate::error::{Handled, Problem};
use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::TryStreamExt;
use scalebox_model::limits;
use tokio::sync::{Semaphore, SemaphorePermit};

/// Every connection may hold a body or an answer of this size.
const SMALL_BYTES: usize = 64 << 10;
/// An answer that is held whole counts as a long one once for so many bytes.
const SHARE_BYTES: usize = 4 << 20;

static BODY_BYTES: Semaphore = Semaphore::const_new(2 * limits::HTTP_BODY_BYTES);
static QUERIES: Semaphore = Semaphore::const_new(8);
static LONG_ANSWERS: Semaphore = Semaphore::const_new(limits::HTTP_LONG_ANSWERS);

pub(crate) type Share = SemaphorePermit<'static>;

/// A long body waits for its turn, unread.
pub(crate) async fn for_body(bytes: usize) -> Option<Share> {
    if bytes > SMALL_BYTES { BODY_BYTES.acquire_many(bytes as u32).await.ok() } else { None }
}

/// The loop and its readers can answer faster than answers become JSON, so only a few questions are open at a time.
pub(crate) async fn for_query() -> Option<Share> {
    QUERIES.acquire().await.ok()
}

/// The very longest take half of all shares, so that they can still get their turn.
fn for_long_answer(bytes: usize) -> Handled<Share> {
    let shares = bytes.div_ceil(SHARE_BYTES).min(limits::HTTP_LONG_ANSWERS / 2);
    LONG_ANSWERS.try_acquire_many(shares as u32).map_err(|_| {
        let limit = limits::HTTP_LONG_ANSWERS;
        let why = format!("the limit of {limit} long answers on their way at once has been reached; ask again later");
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)
    })
}

struct LongAnswer(Bytes, #[expect(dead_code, reason = "it is only held")] Share);

impl AsRef<[u8]> for LongAnswer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Long bytes keep a share until the connection has written them.
pub(crate) fn held(bytes: Bytes) -> Handled<Bytes> {
    if bytes.len() <= SMALL_BYTES {
        return Ok(bytes);
    }
    let share = for_long_answer(bytes.len())?;
    Ok(Bytes::from_owner(LongAnswer(bytes, share)))
}

/// For an answer that may still be refused, since its request has changed nothing.
pub(crate) async fn counted(response: Response) -> Handled<Response> {
    if response.body().size_hint().lower() <= SMALL_BYTES as u64 {
        return Ok(response);
    }
    let (head, body) = response.into_parts();
    let bytes = to_bytes(body, usize::MAX).await.map_err(Problem::internal)?;
    Ok(Response::from_parts(head, held(bytes)?.into()))
}

/// A body that is made a piece at a time, no faster than its client reads. A failure breaks the connection, so that
/// a part is never taken for the whole.
pub(crate) fn streamed<State: Send + 'static, Next>(
    first: State,
    next_piece: impl FnMut(State) -> Next + Send + 'static,
) -> Handled<Body>
where
    Next: Future<Output = Handled<Option<(Vec<u8>, State)>>> + Send + 'static,
{
    let share = for_long_answer(SHARE_BYTES)?;
    Ok(Body::from_stream(futures_util::stream::try_unfold(first, next_piece).map_err(move |problem| {
        let _held_while_the_body_lives = &share;
        problem.error
    })))
}
