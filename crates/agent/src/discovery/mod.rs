//! What this host has, within the cpuset, the memory limit and the visible devices that its agent was given.

mod gpus;

pub use gpus::Gpu;

use crate::cgroups;
use crate::options::Options;
use anyhow::{Context, anyhow, ensure};
use scalebox_model::{Amount, CPU, GPU, MEMORY, Resources, check_resource_name};
use std::collections::BTreeMap;

pub struct Discovered {
    pub resources: Resources,
    pub labels: BTreeMap<String, String>,
    /// GPUs past the count in `resources` are spare.
    pub gpus: Vec<Gpu>,
}

/// A line of `/proc/meminfo` or of a file like it, in bytes.
pub fn memory_field(text: &str, name: &str) -> Option<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// How many GPUs an agent that started here would offer, and their model.
pub fn visible_gpus() -> (usize, Option<String>) {
    let (visible, _) = gpus::find();
    (visible.len(), gpus::model(&visible))
}

/// What the options name is added, or replaces what is found.
pub fn discover(options: &Options) -> anyhow::Result<Discovered> {
    for name in options.resources.keys().chain(options.labels.keys()) {
        check_resource_name(name).map_err(|cause| anyhow!(cause))?;
    }
    ensure!(!options.labels.contains_key("host"), "the label `host` is always the host's name, which --name sets");
    // This count respects both the affinity mask and the cgroup's quota.
    let cpus = std::thread::available_parallelism().context("cannot count the CPUs")?;
    let installed = memory_field(&std::fs::read_to_string("/proc/meminfo")?, "MemTotal");
    let memory = installed.into_iter().chain(cgroups::memory_limit()).min().context("cannot measure the memory")?;
    let (mut gpus, others) = gpus::find();

    let mut resources =
        Resources::from([(CPU.into(), Amount::whole(cpus.get() as u64)), (MEMORY.into(), Amount::from_bytes(memory))]);
    resources.extend((!gpus.is_empty()).then(|| (GPU.into(), Amount::whole(gpus.len() as u64))));
    resources.extend(options.resources.clone());
    let offered = resources.get(GPU).copied().unwrap_or_default();
    ensure!(
        offered == Amount::whole(offered.rounded_up()),
        "--resource gpu={offered} is not a whole number of devices"
    );
    ensure!(
        gpus.is_empty() || offered <= Amount::whole(gpus.len() as u64),
        "--resource gpu={offered} is more than the {} devices that are visible",
        gpus.len()
    );
    // A server that some command has started also serves later commands, which may see other devices, so `h0` keeps
    // those as spares. In a Slurm job it has only the job's.
    if options.restart_server.is_some() && crate::attributes::own_locality().slurm_job.is_none() {
        gpus.extend(others);
    }
    let mut labels = BTreeMap::from([("arch".into(), rustix::system::uname().machine().to_string_lossy().into())]);
    labels.extend(gpus::model(&gpus).map(|model| ("gpu_model".into(), model)));
    labels.extend(options.labels.clone());
    Ok(Discovered { resources, labels, gpus })
}
