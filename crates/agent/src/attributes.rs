//! What a child inherits besides its variables: limits, niceness, cores and groups.

use crate::cores::{cpu_set, members};
use rustix::fs::{Gid, Mode};
use rustix::process::{self, Resource, Rlimit};
use rustix::thread;
use scalebox_model::{Locality, ProcessAttributes, Submitter, Ulimits};

/// Each limit's name in `prlimit` and in `/proc/PID/limits`. The limit on file locks is left out: it holds a slot's mark.
pub const ULIMITS: [(Resource, &str, &str); 14] = [
    (Resource::As, "as", "Max address space"),
    (Resource::Core, "core", "Max core file size"),
    (Resource::Cpu, "cpu", "Max cpu time"),
    (Resource::Data, "data", "Max data size"),
    (Resource::Fsize, "fsize", "Max file size"),
    (Resource::Memlock, "memlock", "Max locked memory"),
    (Resource::Msgqueue, "msgqueue", "Max msgqueue size"),
    (Resource::Nice, "nice", "Max nice priority"),
    (Resource::Nofile, "nofile", "Max open files"),
    (Resource::Nproc, "nproc", "Max processes"),
    (Resource::Rss, "rss", "Max resident set"),
    (Resource::Rtprio, "rtprio", "Max realtime priority"),
    (Resource::Sigpending, "sigpending", "Max pending signals"),
    (Resource::Stack, "stack", "Max stack size"),
];

/// This process as a submitter, with no directory or variables yet. Call it while the process has one thread.
pub fn own_attributes() -> std::io::Result<Submitter> {
    let mut groups: Vec<_> = process::getgroups()?.into_iter().map(Gid::as_raw).collect();
    groups.sort_unstable();
    Ok(Submitter {
        umask: Some(own_umask()),
        ulimits: ULIMITS
            .iter()
            .map(|&(resource, name, _)| (name.into(), process::getrlimit(resource).current))
            .collect(),
        locality: Some(own_locality()),
        process: Some(ProcessAttributes {
            niceness: process::getpriority_process(None)?,
            cores: members(&thread::sched_getaffinity(None)?),
            group: process::getegid().as_raw(),
            groups,
        }),
        ..Submitter::default()
    })
}

/// The umask can only be read by setting it.
pub(crate) fn own_umask() -> u32 {
    let umask = process::umask(Mode::empty());
    process::umask(umask);
    umask.as_raw_mode()
}

pub(crate) fn own_locality() -> Locality {
    let node = rustix::system::uname().nodename().to_string_lossy().into();
    Locality { node, slurm_job: std::env::var("SLURM_JOB_ID").ok().filter(|id| !id.is_empty()) }
}

/// Sets each soft limit as near as the hard limit allows. It allocates nothing, so a forked child may call it.
pub(crate) fn set_ulimits(ulimits: &Ulimits) {
    for (resource, name, _) in ULIMITS {
        let Some(&current) = ulimits.get(name) else { continue };
        let maximum = process::getrlimit(resource).maximum;
        // Only a privileged process may raise its hard limit.
        let _ = process::setrlimit(resource, Rlimit { current, maximum })
            .or_else(|_| process::setrlimit(resource, Rlimit { current, maximum: current }))
            .or_else(|_| process::setrlimit(resource, Rlimit { current: maximum, maximum }));
    }
}

/// Prepares the calls that give a process of one thread these attributes, so that a forked child can make them.
/// The kernel refuses some to a process with no privileges, and `run` has told the submitter of those.
pub(crate) fn attribute_setter(attributes: &ProcessAttributes) -> impl Fn() + Send + Sync + use<> {
    let (niceness, cores, group) = (attributes.niceness, cpu_set(&attributes.cores), Gid::from_raw(attributes.group));
    let groups: Vec<_> = attributes.groups.iter().map(|&id| Gid::from_raw(id)).collect();
    move || {
        let _ = process::setpriority_process(None, niceness);
        let _ = thread::sched_setaffinity(None, &cores);
        let _ = thread::set_thread_groups(&groups);
        let _ = thread::set_thread_gid(group);
        // A change of group hides the process's own /proc entries from it.
        let _ = process::set_dumpable_behavior(process::DumpableBehavior::Dumpable);
    }
}
