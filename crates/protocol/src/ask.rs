//! Each request as a type of its own, which names the type of its reply.
//!
//! The wire and the engine see the enums under [`Request`]. A client builds the struct that has the variant's name and
//! fields, so `ask::Apps(None)` travels as `Query::Apps(None)` and is answered with a `Vec<AppView>`.

pub use crate::blob::blob_requests::*;
pub use crate::gang::gang_calls::*;
pub use crate::remote::remote_changes::*;
pub use crate::request::{changes::*, queries::*, reads::*, server_requests::*, transfers::*};
pub use crate::shared::{shared_changes::*, shared_queries::*};

use crate::{FromReply, Request};

pub trait Ask {
    type Reply: FromReply;

    fn into_request(self) -> Request;
}

/// A change under `--each-attempt`.
pub struct EachAttempt<A>(pub A);

impl<A: Ask> Ask for EachAttempt<A> {
    type Reply = A::Reply;

    fn into_request(self) -> Request {
        match self.0.into_request() {
            Request::Change(change) => Request::ChangeEachAttempt(change),
            other => other,
        }
    }
}

/// Defines an enum of requests. Each variant that names its reply after `->` also gets a struct in `$module`, and
/// `$wrap` makes a [`Request`] of the enum. A variant with no `->` only holds another such enum.
macro_rules! requests {
    (
        $(#[$kind_doc:meta])* pub enum $kind:ident in $module:ident, sent as $wrap:expr;
        $(
            $(#[$doc:meta])* $name:ident
            $({ $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)? })? $(($only:ty))? $(-> $reply:ty)?,
        )*
    ) => {
        $(#[$kind_doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        pub enum $kind {
            $($(#[$doc])* $name $({ $($(#[$field_doc])* $field: $type),* })? $(($only))?,)*
        }

        pub(crate) mod $module {
            use super::*;

            const WRAP: fn($kind) -> crate::Request = $wrap;
            $(requests! { @struct [$($reply)?] $kind $(#[$doc])* $name $({ $($field: $type),* })? $(($only))? })*
        }
    };
    (@struct [] $($group:tt)*) => {};
    (@struct [$reply:ty] $kind:ident $(#[$doc:meta])* $name:ident) => {
        $(#[$doc])* pub struct $name;
        requests! { @ask $name -> $reply, |_ask| $kind::$name }
    };
    (@struct [$reply:ty] $kind:ident $(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* }) => {
        $(#[$doc])* pub struct $name { $(pub $field: $type),* }
        requests! { @ask $name -> $reply, |ask| $kind::$name { $($field: ask.$field),* } }
    };
    (@struct [$reply:ty] $kind:ident $(#[$doc:meta])* $name:ident ($only:ty)) => {
        $(#[$doc])* pub struct $name(pub $only);
        requests! { @ask $name -> $reply, |ask| $kind::$name(ask.0) }
    };
    (@ask $name:ident -> $reply:ty, |$ask:ident| $variant:expr) => {
        impl crate::Ask for $name {
            type Reply = $reply;

            fn into_request(self) -> crate::Request {
                let $ask = self;
                WRAP($variant)
            }
        }
    };
}
pub(crate) use requests;
