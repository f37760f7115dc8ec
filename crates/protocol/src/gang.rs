//! What the members of a gang are told, and how one starts a command in another.

use crate::ask::requests;
use crate::{Request, RequestId};
use scalebox_model::*;
use serde::{Deserialize, Serialize};

/// One member's place in its gang. Its runner says when it is ready, and starts it only on the server's word.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GangMember {
    pub rank: u32,
    pub size: u32,
    /// Its place among the members on its host, and how many those are.
    pub local_rank: u32,
    pub local_size: u32,
    pub start: GangStart,
    /// The address of member 0's host.
    pub master: String,
    /// No member's host has an address other than loopback.
    pub is_on_loopback: bool,
    /// Those of all members on its host, in the order of their local ranks.
    pub devices: Vec<String>,
    /// The variables that show those devices. The member's agent fills them in.
    pub device_variables: Vec<(String, String)>,
    /// For member 0 under [`GangStart::First`]: the name by which a launcher reaches each member, in order of rank.
    pub names: Vec<String>,
}

/// A shell command that one member wants run in another's slot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemoteCommand {
    pub id: RequestId,
    pub line: Text,
}

requests! {
    /// Only a member of a gang may ask these. The server stores nothing of them, and each may be sent again.
    pub enum GangCall in gang_calls, sent as Request::Gang;

    /// Answered with the command's exit code, once it has ended.
    RunInMember { name: String, line: Text } -> i64,
    /// Answered once there is a command for the caller, or with None once member 0 has ended.
    NextCommand -> Option<RemoteCommand>,
    CommandEnded { id: RequestId, code: i64 } -> (),
    /// From member 0's runner, once its script has exited 0. Answered once all the others have ended, and refused if
    /// the gang has then not succeeded.
    AwaitOthers -> (),
}
