//! Limits that are meant for one task at a time, and would end a runner that serves many.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::sync::LazyLock;

/// The per-task limits that are set, as scripts get them. The first use lifts them from the runner.
pub static FOR_SCRIPTS: LazyLock<Vec<(Resource, Rlimit)>> = LazyLock::new(|| {
    let limits = [Resource::Cpu, Resource::Fsize, Resource::As, Resource::Data].map(|kind| (kind, getrlimit(kind)));
    limits.into_iter().filter(|(_, limit)| limit.current != limit.maximum).collect()
});

pub fn lift() {
    for &(resource, limit) in &*FOR_SCRIPTS {
        let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
    }
}
