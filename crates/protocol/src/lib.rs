//! Versioned messages between the command line, server, agent and runner.
//!
//! Every connection starts with the same frozen preamble in each direction, and goes on with postcard frames. Any
//! change to a message's shape needs a new [`VERSION`].

mod agent;
pub mod ask;
mod blob;
mod dial;
mod failure_brake;
mod frame;
mod gang;
mod home;
mod link;
mod outputs;
mod prune;
mod record;
mod remote;
mod reply;
mod request;
mod results;
mod shared;
mod tls;
mod token;
mod view;

pub use agent::*;
pub use ask::Ask;
pub use blob::*;
pub use dial::*;
pub use failure_brake::*;
pub use frame::*;
pub use gang::{GangCall, GangMember, RemoteCommand};
pub use home::*;
pub use link::*;
pub use outputs::*;
pub use prune::*;
pub use record::*;
pub use remote::*;
pub use reply::*;
pub use request::*;
pub use results::*;
pub use shared::*;
pub use tls::*;
pub use token::*;
pub use view::*;

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 2;

/// What a server, or a runner that stands in for it inside a task, reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToServer {
    /// The first frame over TLS. The Unix socket needs none: only its owner reaches it.
    Token(String),
    Call(Call),
    Agent(FromAgent),
    /// To a runner only: a call with `--task-id`, which tells the tasks of a resident script apart.
    CallFor(scalebox_model::TaskId, Call),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromServer {
    /// The peer is not admitted. The connection closes after this.
    Refused(String),
    Answer(RequestId, Answer),
    Agent(ToAgent),
}
