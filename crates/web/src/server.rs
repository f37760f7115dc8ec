//! Calls to the server loop, on behalf of one HTTP request.

use crate::budget;
use crate::error::{Handled, Problem};
use axum::extract::FromRequestParts;
use axum::http::{StatusCode, request::Parts};
use scalebox_model::Role;
use scalebox_protocol::*;
use std::io;
use std::sync::Arc;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

/// The server drops every connection when it loads its state anew. A resend has the same id, so it is safe.
const MOST_SENDS: u32 = 3;

/// Every connection shows the request's token first, so the server gives it that token's rights and no more.
#[derive(Clone)]
pub(crate) struct Server {
    pub home: Arc<Home>,
    secret: Arc<str>,
    /// From the request's idempotency key.
    pub change_id: Option<RequestId>,
}

impl Server {
    pub fn new(home: Arc<Home>, secret: &str) -> Self {
        Self { home, secret: secret.into(), change_id: None }
    }

    pub async fn role(&self) -> Handled<Role> {
        self.exchange(None, Call::new(ask::CheckToken { secret: self.secret.to_string() })).await.map_err(|problem| {
            let is_denied = problem.status == StatusCode::FORBIDDEN;
            Problem { status: if is_denied { StatusCode::UNAUTHORIZED } else { problem.status }, ..problem }
        })
    }

    /// A change goes under the idempotency key, and a query or a read waits for its share of the budget.
    pub async fn ask<A: Ask>(&self, ask: A) -> Handled<A::Reply> {
        let request = ask.into_request();
        let (id, _share) = match request {
            Request::Query(_) | Request::Read(_) => (None, Some(budget::for_query().await)),
            _ => (self.change_id, None),
        };
        self.exchange(Some(&self.secret), Call { id: id.unwrap_or_else(RequestId::random), request }).await
    }

    /// Like [`Self::ask`], with no idempotency key and outside the budget.
    pub async fn call<A: Ask>(&self, ask: A) -> Handled<A::Reply> {
        self.exchange(Some(&self.secret), Call::new(ask)).await
    }

    /// A connection a call: it costs little, and one that is given up leaves nothing behind.
    async fn exchange<R: FromReply>(&self, secret: Option<&str>, call: Call) -> Handled<R> {
        let (message, mut sends) = (&ToServer::Call(call), 1);
        loop {
            match async { Connection::open(&self.home, secret)?.exchange(message).await }.await {
                Err(_) if sends < MOST_SENDS => sends += 1,
                exchanged => return reply_in(exchanged),
            }
        }
    }

    /// For calls that belong together.
    pub fn connect(&self) -> Handled<Connection> {
        Connection::open(&self.home, Some(&self.secret)).map_err(no_answer)
    }
}

fn no_answer(why: impl std::fmt::Display) -> Problem {
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, format!("the server does not answer: {why}"))
}

fn reply_in<R: FromReply>(exchanged: Result<FromServer, WireError>) -> Handled<R> {
    match exchanged.map_err(no_answer)? {
        FromServer::Answer(_, answer) => R::from_reply(answer?).map_err(Problem::internal),
        FromServer::Refused(why) => Err(Problem::new(StatusCode::UNAUTHORIZED, why)),
        other => Err(no_answer(format!("{other:?}"))),
    }
}

pub(crate) struct Connection(Channel<NonBlocking>);

impl Connection {
    fn open(home: &Home, secret: Option<&str>) -> Result<Self, WireError> {
        let stream = connect_unix(&home.server_socket())?;
        stream.set_nonblocking(true)?;
        let mut channel = Channel::new(NonBlocking { stream: UnixStream::from_std(stream)?, unsent: Vec::new() });
        if let Some(secret) = secret {
            channel.send(&ToServer::Token(secret.into()))?;
        }
        Ok(Self(channel))
    }

    pub async fn call<A: Ask>(&mut self, ask: A) -> Handled<A::Reply> {
        reply_in(self.exchange(&ToServer::Call(Call::new(ask))).await)
    }

    async fn exchange(&mut self, message: &ToServer) -> Result<FromServer, WireError> {
        self.0.send(message)?;
        let NonBlocking { stream, unsent } = self.0.stream_mut();
        stream.write_all(&std::mem::take(unsent)).await?;
        loop {
            self.0.stream().stream.readable().await?;
            match self.0.receive() {
                Err(WireError::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
                received => return received,
            }
        }
    }
}

/// What a blocking channel needs, with no waiting: it reads what has come, and keeps what is written for later.
struct NonBlocking {
    stream: UnixStream,
    unsent: Vec<u8>,
}

impl io::Read for NonBlocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.try_read(buffer)
    }
}

impl io::Write for NonBlocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::Write::write(&mut self.unsent, bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FromRequestParts<()> for Server {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &()) -> Handled<Self> {
        parts.extensions.get().cloned().ok_or_else(|| Problem::internal("this route is not guarded"))
    }
}
