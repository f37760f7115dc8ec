//! Tasks that cross from one server to another.

use crate::ask::requests;
use crate::{
    Call, Change, Channel, DialError, FromReply, FromServer, JoinToken, Refusal, RefusalKind, Request, TlsStream,
    ToServer, WireError,
};
use scalebox_model::{AppId, NewTask};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The header that sends a task to another server.
pub const REMOTE_CLUSTER: &str = "remote_cluster";
/// Marks a body that came from a task line, whose first field may name a module that only the receiver knows.
pub const REMOTE_LINE: &str = "remote_line";

/// A link that was cut gives no error, only silence.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RemoteApp {
    Id(AppId),
    /// The newest app of that name when the first task arrives.
    Named(String),
}

requests! {
    pub enum RemoteChange in remote_changes, sent as |change| Request::Change(Change::Remote(change));

    /// Adds a server, or replaces its token.
    AddServer { name: String, token: String } -> (),
    /// Lets the app send tasks to an app of that server. `stream` is random.
    Link { app: AppId, server: String, to: RemoteApp, stream: u64 } -> (),
    /// For each task that was refused, its number and why. Tasks that arrived before are skipped.
    Deliver(Delivery) -> Vec<(String, String)>,
}

/// The receiver's answer to a [`Delivery`]: the number of each task that it has refused, and why.
pub type DeliveryAnswer = Result<Vec<(String, String)>, Refusal>;

/// The next tasks of a stream, which are numbered from 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub to: RemoteApp,
    pub stream: u64,
    /// Tells these tasks from others that had their numbers before the sender's state went back, as to a backup.
    pub round: u64,
    /// The input stream that all its tasks belong to. With none, the sender has counted their equal lines.
    pub list: Option<u64>,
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
pub struct RemoteClient(Channel<TlsStream>);

impl RemoteClient {
    /// Gives a client only once the server has taken the token.
    pub fn dial(token: &JoinToken) -> Result<Self, Refusal> {
        let unreachable = |error: String| RefusalKind::Unreachable.because(format!("cannot reach {error}"));
        let stream = token.dial().map_err(|error| match error {
            DialError::OtherServer(address) => {
                RefusalKind::Denied.because(format!("the server at {address} is not the one that made the token"))
            }
            DialError::Unreachable(why) => unreachable(why),
        })?;
        let (client, answer) =
            Self::greet(token, stream).map_err(|error| unreachable(format!("the server: {error}")))?;
        answer.map(|()| client)
    }

    fn greet(token: &JoinToken, stream: TlsStream) -> Result<(Self, Result<(), Refusal>), WireError> {
        stream.sock.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        stream.sock.set_write_timeout(Some(ANSWER_TIMEOUT))?;
        let mut client = Self(Channel::new(stream));
        client.0.send(&ToServer::Token(token.secret.clone()))?;
        let answer = client.call(crate::ask::Ping)?;
        Ok((client, answer))
    }

    pub fn call<A: crate::Ask>(&mut self, ask: A) -> Result<Result<A::Reply, Refusal>, WireError> {
        // A server that refuses us may close first, and what it said is still there to be read.
        let sent = self.0.send(&ToServer::Call(Call::new(ask)));
        match self.0.receive().or_else(|error| sent.and(Err(error)))? {
            FromServer::Answer(_, answer) => Ok(FromReply::from_answer(answer)),
            FromServer::Refused(reason) => Ok(Err(RefusalKind::Denied.because(reason))),
            FromServer::Agent(_) => Err(WireError::NotScalebox),
        }
    }
}
