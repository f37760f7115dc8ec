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

static BODY_BYTES: Semaphore = Semaphore::const_new(2 * limits::HTTP_BODY_BYTES);
static LOOKS: Semaphore = Semaphore::const_new(8);
static LONG_ANSWERS: Semaphore = Semaphore::const_new(limits::HTTP_LONG_ANSWERS);

pub(crate) type Share = SemaphorePermit<'static>;

/// A long body waits for its turn, unread.
pub(crate) async fn for_body(bytes: usize) -> Option<Share> {
    if bytes > SMALL_BYTES { BODY_BYTES.acquire_many(bytes as u32).await.ok() } else { None }
}

/// The loop and its readers can answer faster than answers become JSON, so only a few questions are open at a time.
pub(crate) async fn for_look() -> Option<Share> {
    LOOKS.acquire().await.ok()
}

fn for_long_answer() -> Handled<Share> {
    LONG_ANSWERS.try_acquire().map_err(|_| {
        let limit = limits::HTTP_LONG_ANSWERS;
        let why = format!("the limit of {limit} long answers on their way at once has been reached; ask again later");
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)
    })
}

/// It keeps its share until the connection has written it.
struct LongAnswer(Bytes, #[expect(dead_code, reason = "it is only held")] Share);

impl AsRef<[u8]> for LongAnswer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// For an answer that may still be refused, since its request has changed nothing.
pub(crate) async fn counted(response: Response) -> Handled<Response> {
    if response.body().size_hint().lower() <= SMALL_BYTES as u64 {
        return Ok(response);
    }
    let (share, (head, body)) = (for_long_answer()?, response.into_parts());
    let bytes = to_bytes(body, usize::MAX).await.map_err(Problem::internal)?;
    Ok(Response::from_parts(head, Bytes::from_owner(LongAnswer(bytes, share)).into()))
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
    let share = for_long_answer()?;
    Ok(Body::from_stream(futures_util::stream::try_unfold(first, next_piece).map_err(move |problem| {
        let _held_while_the_body_lives = &share;
        problem.error
    })))
}
