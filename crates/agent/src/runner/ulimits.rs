//! Limits that are meant for one task at a time, and would end a runner that serves many.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::sync::LazyLock;

/// The per-task limits that are set, as scripts get them. The first use lifts them from the runner.
static FOR_SCRIPTS: LazyLock<Vec<(Resource, Rlimit)>> = LazyLock::new(|| {
    let limits = [Resource::Cpu, Resource::Fsize, Resource::As, Resource::Data].map(|kind| (kind, getrlimit(kind)));
    // SAFETY: it installs no handler. The signal comes if the runner is past the limit during a spawn.
    unsafe { libc::signal(libc::SIGXCPU, libc::SIG_IGN) };
    limits.into_iter().filter(|(_, limit)| limit.current != limit.maximum).collect()
});

pub fn lift() {
    for &(resource, limit) in &*FOR_SCRIPTS {
        let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
    }
}

/// `posix_spawn` can set no limit, so the runner has them for the moment of the call.
pub fn imposed_during<T>(spawn: impl FnOnce() -> T) -> T {
    for &(resource, limit) in &*FOR_SCRIPTS {
        let _ = setrlimit(resource, limit);
    }
    let spawned = spawn();
    lift();
    spawned
}
