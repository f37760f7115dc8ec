//! Puts the runner, and so all that it starts, within its slot's limits.

use crate::cgroups;
use crate::cores::cpu_set;
use crate::wire::ResourceLimits;
use anyhow::Context;

const LOWEST_PRIORITY: i32 = 19;

pub fn enter(resource_limits: &ResourceLimits) -> anyhow::Result<()> {
    for dir in &resource_limits.cgroups {
        cgroups::join(dir).with_context(|| format!("cannot join the cgroup {}", dir.display()))?;
    }
    if let Some(cores) = &resource_limits.cores {
        // A launch command may have given it other cores, and then those hold.
        let _ = rustix::thread::sched_setaffinity(None, &cpu_set(cores));
    }
    if resource_limits.best_effort {
        rustix::process::setpriority_process(None, LOWEST_PRIORITY)?;
        // Where the kernel shares CPU by session, only the session's priority counts. Some kernels lack these files.
        let _ = std::fs::write("/proc/self/autogroup", LOWEST_PRIORITY.to_string());
        let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    }
    Ok(())
}
