//! Container engines, their commands and their mounts, apart from any one slot.

mod engine;
mod engine_calls;
mod mounts;
mod template;

pub use engine::{ContainerEngine, Dialect, TEMPORARY_DIR_VARIABLES, podman_options};
pub use engine_calls::{EngineUnavailable, Image};
pub use mounts::{HostPath, Mount, PathMap, inside, is_nameable};
pub use template::{IMAGE, RUNNER, Substitutions, Template};

/// Tells `get_host_path` and the built-in modules that the host's paths are mapped.
pub const IN_CONTAINER_VARIABLE: &str = "SCALEBOX_IN_CONTAINER";
