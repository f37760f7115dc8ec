//! Tasks that cross from one server to another.

use crate::{Answer, Call, Channel, FromServer, JoinToken, RefusalKind, Request, RequestId, ToServer, WireError};
use scalebox_model::{AppId, NewTask};
use serde::{Deserialize, Serialize};
use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

/// The header that sends a task to another server.
pub const REMOTE_CLUSTER: &str = "remote_cluster";
/// Marks a body that came from a task line, whose first field may name a module that only the receiver knows.
pub const REMOTE_LINE: &str = "remote_line";

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// A link that was cut gives no error, only silence.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RemoteApp {
    Id(AppId),
    /// The newest app of that name when the first task arrives.
    Named(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RemoteChange {
    /// Adds a server, or replaces its token.
    AddServer { name: String, token: String },
    /// Lets the app send tasks to an app of that server. `stream` is random.
    Link { app: AppId, server: String, to: RemoteApp, stream: u64 },
    /// `Texts`: for each task that was refused, its number and why. Tasks that arrived before are skipped.
    Deliver(Delivery),
}

/// The next tasks of a stream, which are numbered from 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub to: RemoteApp,
    pub stream: u64,
    pub first: u64,
    pub tasks: Vec<NewTask>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct LinkView {
    pub cluster: String,
    pub app: String,
    pub delivered: u64,
    pub outbox: u64,
    pub refused: u64,
    /// Why the last delivery failed.
    pub error: Option<String>,
}

/// A blocking connection to another server.
pub struct RemoteClient(Channel<rustls::StreamOwned<rustls::ClientConnection, TcpStream>>);

impl RemoteClient {
    /// Tries the token's addresses in order, and gives a client only once the server has taken the token.
    pub fn dial(token: &JoinToken) -> Result<Self, crate::Refusal> {
        let mut failure = RefusalKind::Unreachable.because("the token holds no address");
        for address in &token.addresses {
            match Self::greet(token, address) {
                Ok((client, answer)) => return answer.map(|_| client),
                Err(error) if crate::is_other_server(&error) => {
                    failure = RefusalKind::Denied
                        .because(format!("the server at {address} is not the one that made the token"));
                }
                Err(_) if failure.kind == RefusalKind::Denied => {}
                Err(error) => failure = RefusalKind::Unreachable.because(format!("cannot reach {address}: {error}")),
            }
        }
        Err(failure)
    }

    fn greet(token: &JoinToken, address: &str) -> Result<(Self, Answer), WireError> {
        let address = address.to_socket_addrs()?.next().ok_or_else(|| io::Error::other("it has no address"))?;
        let stream = TcpStream::connect_timeout(&address, DIAL_TIMEOUT)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        stream.set_write_timeout(Some(ANSWER_TIMEOUT))?;
        let session = token.client_session().map_err(io::Error::other)?;
        let mut client = Self(Channel::new(rustls::StreamOwned::new(session, stream)));
        client.0.send(&ToServer::Token(token.secret.clone()))?;
        let answer = client.call(Request::Query(crate::Query::Ping))?;
        Ok((client, answer))
    }

    pub fn call(&mut self, request: Request) -> Result<Answer, WireError> {
        // A server that refuses us may close first, and what it said is still there to be read.
        let sent = self.0.send(&ToServer::Call(Call { id: RequestId::random(), request }));
        match self.0.receive().or_else(|error| sent.and(Err(error)))? {
            FromServer::Answer(_, answer) => Ok(answer),
            FromServer::Refused(reason) => Ok(Err(RefusalKind::Denied.because(reason))),
            FromServer::Agent(_) => Err(WireError::NotScalebox),
        }
    }
}
