//! Calls to the server loop, on behalf of one HTTP request.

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

/// Takes the value out of the one kind of reply that a request has.
macro_rules! reply {
    ($call:expr, $variant:ident) => {
        $crate::server::reply!($call, scalebox_protocol::Reply::$variant(value) => value)
    };
    ($call:expr, $pattern:pat => $value:expr) => {
        match $call.await? {
            $pattern => $value,
            _ => return Err($crate::error::Problem::internal("the server gave an answer of the wrong kind")),
        }
    };
}
pub(crate) use reply;

/// It has the owner's rights, so only the guard makes one, and hands it on once the token is checked.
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
        let asked = async { Ok(reply!(self.call(Request::CheckToken { secret: self.secret.to_string() }), Text)) };
        let role: Handled<String> = asked.await;
        let role = role.map_err(|problem| match problem.status {
            StatusCode::FORBIDDEN => Problem { status: StatusCode::UNAUTHORIZED, ..problem },
            _ => problem,
        });
        role?.parse().map_err(Problem::internal)
    }

    pub async fn change(&self, change: Change) -> Handled<Reply> {
        self.send(Call { id: self.change_id.unwrap_or_else(RequestId::random), request: Request::Change(change) }).await
    }

    pub async fn query(&self, query: Query) -> Handled<Reply> {
        self.call(Request::Query(query)).await
    }

    pub async fn read(&self, read: Read) -> Handled<Reply> {
        self.call(Request::Read(read)).await
    }

    pub async fn call(&self, request: Request) -> Handled<Reply> {
        self.send(Call { id: RequestId::random(), request }).await
    }

    async fn send(&self, call: Call) -> Handled<Reply> {
        let (message, mut sends) = (ToServer::Call(call), 1);
        let why = loop {
            match self.exchange(&message).await {
                Ok(FromServer::Answer(_, answer)) => return Ok(answer?),
                Ok(other) => break format!("{other:?}"),
                Err(error) if sends == MOST_SENDS => break error.to_string(),
                Err(_) => sends += 1,
            }
        };
        Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, format!("the server does not answer: {why}")))
    }

    /// A connection a call: it costs little, and one that is given up leaves nothing behind.
    async fn exchange(&self, message: &ToServer) -> Result<FromServer, WireError> {
        let stream = connect_unix(&self.home.server_socket())?;
        stream.set_nonblocking(true)?;
        let mut stream = UnixStream::from_std(stream)?;
        let mut sent = Channel::new(io::Cursor::new(Vec::new()));
        sent.send(message)?;
        stream.write_all(sent.stream().get_ref()).await?;
        let mut channel = Channel::new(Unwaiting(&stream));
        loop {
            stream.readable().await?;
            match channel.receive() {
                Err(WireError::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
                received => return received,
            }
        }
    }
}

struct Unwaiting<'a>(&'a UnixStream);

impl io::Read for Unwaiting<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.try_read(buffer)
    }
}

impl io::Write for Unwaiting<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FromRequestParts<()> for Server {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &()) -> Handled<Self> {
        parts.extensions.remove().ok_or_else(|| Problem::internal("this route is not guarded"))
    }
}
