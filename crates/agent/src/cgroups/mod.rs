//! Control groups for slots. They are made beneath the agent's own, so no slot gets past the agent's limits.

mod limit;
mod oom;

pub use limit::{MemoryLimit, memory_limit};
pub use oom::{OomKills, memory_reason};

use scalebox_model::{Enforcement, Grant};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// `no` keeps an agent from making cgroups, at a site that does not want them.
const SWITCH: &str = "SCALEBOX_CGROUPS";
const PERIOD_US: u64 = 100_000;
/// The kernel's least quota.
const LEAST_QUOTA_US: u64 = 1_000;
const REMOVAL_TRIES: u32 = 50;

/// This process's cgroup for one controller.
struct OwnCgroup {
    dir: PathBuf,
    mount_point: PathBuf,
    is_v2: bool,
}

impl OwnCgroup {
    fn find(controller: &str) -> Option<Self> {
        let read = |name| fs::read_to_string(Path::new("/proc/self").join(name)).ok();
        Self::in_tables(&read("cgroup")?, &read("mountinfo")?, controller)
    }

    /// A controller that a v1 hierarchy has is not in the v2 one.
    fn in_tables(memberships: &str, mounts: &str, controller: &str) -> Option<Self> {
        let has_it = |list: &str| list.split(',').any(|name| name == controller);
        let lines = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (list, path) =
            lines().find(|(list, _)| has_it(list)).or_else(|| lines().find(|(list, _)| list.is_empty()))?;
        let is_v2 = list.is_empty();
        mounts.lines().find_map(|line| {
            let (mount, source) = line.split_once(" - ")?;
            let (mut mount, mut source) = (mount.split(' ').skip(3), source.split(' '));
            let (root, mount_point) = (mount.next()?, PathBuf::from(mount.next()?));
            let (kind, options) = (source.next()?, source.nth(1)?);
            let below = Path::new(path).strip_prefix(root).ok()?;
            let is_it = if is_v2 { kind == "cgroup2" } else { kind == "cgroup" && has_it(options) };
            is_it.then(|| Self { dir: mount_point.join(below), mount_point, is_v2 })
        })
    }

    fn is_writable(&self) -> bool {
        rustix::fs::access(&self.dir, rustix::fs::Access::WRITE_OK).is_ok()
    }
}

/// How an agent that started here would keep its slots within their requests.
pub fn find_enforcement() -> Enforcement {
    Cgroups::find().enforcement()
}

/// Where this agent may make cgroups.
pub enum Cgroups {
    V2(PathBuf),
    V1 { memory: PathBuf, cpu: PathBuf },
    None,
}

impl Cgroups {
    pub fn find() -> Self {
        let is_allowed = std::env::var(SWITCH).map_or(true, |value| scalebox_model::parse_bool(&value) != Some(false));
        let own = |controller| OwnCgroup::find(controller).filter(|own| is_allowed && own.is_writable());
        match (own("memory"), own("cpu")) {
            (Some(own), _) if own.is_v2 && share_controllers(&own.dir).is_ok() => Self::V2(own.dir),
            (Some(memory), Some(cpu)) if !memory.is_v2 && !cpu.is_v2 => Self::V1 { memory: memory.dir, cpu: cpu.dir },
            _ => Self::None,
        }
    }

    pub fn enforcement(&self) -> Enforcement {
        match self {
            Self::V2(_) => Enforcement::CgroupV2,
            Self::V1 { .. } => Enforcement::CgroupV1,
            Self::None => Enforcement::Measurement,
        }
    }

    /// The cgroups that a slot with this grant needs, not made yet.
    pub fn dirs(&self, name: &str, grant: &Grant) -> Vec<PathBuf> {
        // Without a limit, best-effort work still needs its count of kills and its low weight.
        let limits_memory = grant.memory_bytes().is_some() || grant.best_effort;
        let limits_cpu = grant.cpu_limit().is_some() || grant.best_effort;
        let parents = match self {
            Self::V2(parent) => vec![(limits_memory || limits_cpu).then_some(parent)],
            Self::V1 { memory, cpu } => vec![limits_memory.then_some(memory), limits_cpu.then_some(cpu)],
            Self::None => Vec::new(),
        };
        let mut dirs: Vec<_> = parents.into_iter().flatten().map(|parent| parent.join(name)).collect();
        dirs.dedup();
        dirs
    }

    pub fn make(&self, dirs: &[PathBuf], grant: &Grant) -> io::Result<()> {
        for dir in dirs {
            fs::create_dir_all(dir)?;
            // A v1 directory has only its own controller's files, and swap may not be accounted.
            for (file, value) in self.settings(grant).into_iter().filter(|(file, _)| dir.join(file).exists()) {
                match fs::write(dir.join(file), value) {
                    // v1 refuses a quota above the parent's, which then is the limit.
                    Err(error) if file == "cpu.cfs_quota_us" && error.kind() == io::ErrorKind::InvalidInput => {}
                    written => written?,
                }
            }
        }
        Ok(())
    }

    fn settings(&self, grant: &Grant) -> Vec<(&'static str, String)> {
        let memory = grant.memory_bytes().map(|bytes| bytes.to_string());
        let quota = grant.cpu_limit().map(|cpu| ((cpu.as_f64() * PERIOD_US as f64) as u64).max(LEAST_QUOTA_US));
        let least_weight = |weight: &str| grant.best_effort.then(|| weight.to_owned());
        let settings = match self {
            Self::V2(_) => vec![
                ("memory.swap.max", memory.as_ref().map(|_| "0".into())),
                ("memory.max", memory),
                ("cpu.max", quota.map(|quota| format!("{quota} {PERIOD_US}"))),
                ("cpu.weight", least_weight("1")),
            ],
            _ => vec![
                // Where swap is not accounted, the slot would swap past its limit instead of being killed.
                ("memory.swappiness", memory.as_ref().map(|_| "0".into())),
                ("memory.limit_in_bytes", memory.clone()),
                ("memory.memsw.limit_in_bytes", memory),
                ("cpu.cfs_quota_us", quota.map(|quota| quota.to_string())),
                ("cpu.shares", least_weight("2")),
            ],
        };
        settings.into_iter().filter_map(|(file, value)| Some((file, value?))).collect()
    }
}

/// A v2 cgroup other than the root passes controllers down only while it holds no process. So an agent that has one
/// to itself, as under systemd's `Delegate=yes`, moves into a leaf.
fn share_controllers(dir: &Path) -> io::Result<()> {
    let lists_both = |file| {
        let text = fs::read_to_string(dir.join(file)).unwrap_or_default();
        ["cpu", "memory"].iter().all(|wanted| text.split_whitespace().any(|name| name == *wanted))
    };
    if lists_both("cgroup.subtree_control") {
        return Ok(());
    }
    let is_alone = fs::read_to_string(dir.join("cgroup.procs"))?.trim() == std::process::id().to_string();
    if !is_alone || !lists_both("cgroup.controllers") {
        return Err(io::ErrorKind::ResourceBusy.into());
    }
    fs::create_dir_all(dir.join("agent"))?;
    join(&dir.join("agent"))?;
    fs::write(dir.join("cgroup.subtree_control"), "+cpu +memory")
}

pub fn join(dir: &Path) -> io::Result<()> {
    fs::write(dir.join("cgroup.procs"), std::process::id().to_string())
}

/// Killed processes take a moment to leave a cgroup, so the removal is tried several times.
pub fn remove(dir: &Path) {
    for _ in 0..REMOVAL_TRIES {
        match fs::remove_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => std::thread::sleep(Duration::from_millis(20)),
            _ => return,
        }
    }
    crate::log::warn(format_args!("cannot remove {}: it still holds a process", dir.display()));
}

#[cfg(test)]
mod tests {
    use super::*;
    use scalebox_model::{Amount, CPU, MEMORY};

    const MOUNTS: &str = "30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
                          31 25 0:27 /docker/ab /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n";

    #[test]
    fn a_controller_is_found_in_its_own_hierarchy_or_else_the_unified_one() {
        let find = |controller| {
            OwnCgroup::in_tables("3:cpu,cpuacct:/docker/ab/job\n0::/user.slice\n", MOUNTS, controller).unwrap()
        };
        assert_eq!((find("cpu").dir, find("cpu").is_v2), ("/sys/fs/cgroup/cpu,cpuacct/job".into(), false));
        assert_eq!((find("memory").dir, find("memory").is_v2), ("/sys/fs/cgroup/unified/user.slice".into(), true));
    }

    #[test]
    fn a_grant_becomes_the_files_of_version_two() {
        let resources = [(CPU.into(), Amount(5_000)), (MEMORY.into(), Amount::ONE)].into();
        let grant = Grant { resources, limits_cpu: true, best_effort: true, ..Grant::default() };
        let settings = Cgroups::V2(PathBuf::new()).settings(&grant);
        let settings: Vec<_> = settings.iter().map(|(file, value)| format!("{file}={value}")).collect();
        assert_eq!(settings, ["memory.swap.max=0", "memory.max=1073741824", "cpu.max=50000 100000", "cpu.weight=1"]);
    }
}
