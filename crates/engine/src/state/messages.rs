//! What the engine hears and says.

use super::{CommandId, ProviderCommand, ProviderResult, StoreError};
use scalebox_model::*;
use scalebox_protocol::{Call, FromAgent, FromServer, Read, Refusal, RequestId};

/// One connection to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerId(pub u64);

#[derive(Clone, Debug)]
pub enum Input {
    /// From a client, with the role of its token.
    Call(PeerId, Role, Call),
    /// The server admits a `Hello` as `h0` only from its own machine.
    Agent(PeerId, FromAgent),
    Gone(PeerId),
    /// What came of an [`Effect::Deliver`] whose last task had the number `last`.
    Delivered {
        app: AppId,
        server: String,
        last: u64,
        answer: scalebox_protocol::DeliveryAnswer,
    },
    /// What came of an [`Effect::ProviderCommand`]. An error is in the tool's own words.
    ProviderResult(CommandId, Result<ProviderResult, String>),
    /// What came of an [`Effect::RunEndCommand`].
    EndCommandResult(AppId, Result<(), String>),
    /// The engine has no randomness of its own, so the server makes a token and the engine keeps its fingerprint.
    AddToken {
        role: Role,
        fingerprint: String,
    },
    /// End `h0`'s tasks, then give [`Effect::Exit`].
    Stop,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Send(PeerId, FromServer),
    Close(PeerId),
    /// Answer from the store. A task may read only its own app.
    Read {
        peer: PeerId,
        id: RequestId,
        read: Read,
        only_app: Option<ReadableApps>,
        hides_commands: bool,
    },
    /// Answer from the files in that directory.
    Blob {
        peer: PeerId,
        id: RequestId,
        dir: BlobDirId,
        request: scalebox_protocol::BlobRequest,
    },
    ShipCode {
        peer: PeerId,
        runner: RunnerId,
        directory: String,
    },
    /// Close the connections that this token admitted.
    Revoked(TokenId),
    Deliver {
        app: AppId,
        server: String,
        token: String,
        delivery: scalebox_protocol::Delivery,
    },
    ProviderCommand(CommandId, Box<ProviderCommand>),
    RunEndCommand(Box<super::EndCommand>),
    Exit,
}

/// Why a request did not go through. A handler refuses before it changes anything.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub(crate) type Handled<T> = Result<T, Fault>;

/// What a task may read: its own app, and those that its attempt has started.
#[derive(Clone, Debug, PartialEq)]
pub struct ReadableApps {
    pub own: AppId,
    pub nested: Vec<AppId>,
}
