//! One id type per kind of thing. Ids count from 1 and are never used twice.

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$meta:meta])* $name:ident,)+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(utoipa::ToSchema)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }

        impl From<u64> for $name {
            fn from(id: u64) -> Self {
                Self(id)
            }
        }

        impl From<$name> for u64 {
            fn from(id: $name) -> Self {
                id.0
            }
        }
    )+};
}

ids! {
    AppId,
    ModuleId,
    TaskId,
    /// One hand-over of a task to a slot. It is the fencing token: only a task's newest one may act.
    AttemptId,
    VtaskId,
    HostId,
    SlotId,
    /// One life of a slot, from its start to its end. A restarted slot keeps its `SlotId` and gets a new one of these.
    RunnerId,
    /// A set of paths that an agent must delete.
    CleanupId,
    /// A stream of start tasks. Its client picks the number at random.
    InputId,
    TokenId,
    /// The directory of an app's blobs. Its client picks the number at random, so no other machine has that path.
    BlobDirId,
}
