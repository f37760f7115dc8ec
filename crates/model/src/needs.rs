//! What a module asks of the hosts, and what one of its slots is given.

use crate::{Amount, Resources, Run, near_miss, words};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The resource that an idle elastic slot gives up, and whose shortage only slows best-effort work.
pub const CPU: &str = "cpu";
/// The resource whose shortage evicts best-effort work.
pub const MEMORY: &str = "mem_gb";
/// The resource that comes in devices: below 1 is a share of one, and more is rounded up to whole ones.
pub const GPU: &str = "gpu";
/// They tell numerical libraries how many threads to start.
pub const THREAD_VARIABLES: [&str; 3] = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"];
/// Work is stopped once less than this part of a host's memory is free.
pub const MEMORY_RESERVE: f64 = 0.05;
/// 16 MiB. Tasks that use less get no claim for it.
pub const LEAST_LEARNED_MEMORY: Amount = Amount(156);
/// The project of an app that names none.
pub const DEFAULT_PROJECT: &str = "default";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    /// `slot_req`, as written.
    pub resources: Resources,
    /// For each further resource of `slot_req`, the field that gives each task's amount.
    pub resource_fields: BTreeMap<String, String>,
    /// For each label, the values of which a host needs one.
    pub require: BTreeMap<String, Vec<String>>,
    pub prefer: BTreeMap<String, Vec<String>>,
    /// Modules of the same app or, where it has none of that name, of any other.
    pub avoid: Vec<String>,
    pub spread: Option<String>,
    pub max_per_host: Option<u32>,
    /// The module's own, else the app's.
    pub priority: i64,
    pub best_effort: bool,
    pub pin: bool,
    pub oom_growth: Option<f64>,
    /// How many slots each task gets at once.
    pub gang: Option<u32>,
    pub gang_start: GangStart,
    /// Its tasks claim no memory that they have not asked for, and go on when their host runs short of it.
    pub ignores_memory_pressure: bool,
}

words! {
    /// Which members of a gang run the script.
    #[derive(Default)]
    pub enum GangStart {
        #[default]
        All = "all",
        /// The others run what its launcher, such as `mpirun`, starts there.
        First = "first",
    }
}

/// A module whose run script is started once for each replica, and takes no tasks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub replicas: u32,
    pub ready: Option<Run>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Autoscaling {
    pub min_slots: u32,
    pub max_slots: u32,
    pub scale_up_threshold: f64,
    pub scale_down_threshold: f64,
    pub scale_up_step: u32,
    pub scale_down_step: u32,
    pub capacity_threshold: f64,
    pub scale_up_cooldown_seconds: f64,
    pub scale_down_cooldown_seconds: f64,
    pub check_interval_seconds: f64,
}

impl Default for Autoscaling {
    fn default() -> Self {
        Self {
            min_slots: 1,
            max_slots: 10,
            scale_up_threshold: 0.8,
            scale_down_threshold: 0.3,
            scale_up_step: 2,
            scale_down_step: 1,
            capacity_threshold: 0.8,
            scale_up_cooldown_seconds: 5.0,
            scale_down_cooldown_seconds: 30.0,
            check_interval_seconds: 1.0,
        }
    }
}

/// What one life of a slot has of its host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    pub resources: Resources,
    /// The ids by which the host's drivers know its devices.
    pub devices: Vec<String>,
    /// The module has named its `cpu`, so that is a limit. The one CPU of a module that names none is not.
    pub limits_cpu: bool,
    /// How many cores it has for itself.
    pub pinned_cores: u32,
    pub best_effort: bool,
    /// It is a part of what another slot holds, whose task has started the app.
    pub is_borrowed: bool,
    /// Set if nobody has declared its memory, so that its use is measured instead.
    pub learning: Option<Learning>,
}

/// How a slot whose memory is learned fares when its host runs short.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Learning {
    pub priority: i64,
    pub may_be_stopped: bool,
}

/// A host's memory, as its agent measures it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostMemory {
    /// Its `mem_gb`, or what the machine has if that is less.
    pub total: Amount,
    /// What the slots whose memory is learned can have in all: what they use, and what is free.
    pub room: Amount,
    /// Other tasks use a fair part of the rest, which comes free when they end.
    pub has_other_tasks: bool,
}

impl Grant {
    pub fn cpu_limit(&self) -> Option<Amount> {
        self.resources.get(CPU).copied().filter(|_| self.limits_cpu)
    }

    /// The default of each of [`THREAD_VARIABLES`].
    pub fn threads(&self) -> Option<String> {
        self.resources.get(CPU).map(|cpu| (cpu.as_f64() as u64).max(1).to_string())
    }

    /// How much it has of each of its devices.
    pub fn device_share(&self) -> Amount {
        self.resources.get(GPU).map_or(Amount(0), |gpu| Amount::ONE.min(*gpu))
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        self.resources.get(MEMORY).map(|gb| gb.as_bytes())
    }
}

/// What a slot uses, as its agent measures it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu: Amount,
    pub mem_gb: Amount,
}

impl Usage {
    pub fn max(self, other: Self) -> Self {
        Self { cpu: self.cpu.max(other.cpu), mem_gb: self.mem_gb.max(other.mem_gb) }
    }

    pub fn resources(self) -> Resources {
        [(CPU.into(), self.cpu), (MEMORY.into(), self.mem_gb)].into()
    }
}

words! {
    /// How a host keeps plain processes within their requests. A container's engine keeps those of containers.
    #[derive(Default)]
    pub enum Enforcement {
        CgroupV2 = "cgroup v2",
        CgroupV1 = "cgroup v1",
        #[default]
        Measurement = "measurement",
    }
}

/// Resource and label names go into `NAME=VALUE` words and CSV headings.
pub fn check_resource_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '.' | '/');
    if name.is_empty() || name.len() > 128 || !name.chars().all(allowed) {
        return Err(format!("`{name:.200}` is not a valid name: use up to 128 letters, digits, `-`, `_`, `.` and `/`"));
    }
    Ok(())
}

/// The resource that hosts find themselves which `name` is, or is a slip for.
pub fn meant_resource(name: &str) -> Option<&'static str> {
    match name.to_lowercase().as_str() {
        CPU | "ncpus" | "vcpus" => Some(CPU),
        GPU | "ngpus" | "vgpus" => Some(GPU),
        MEMORY | "mem" | "memory" | "memory_gb" => Some(MEMORY),
        name => near_miss(name, [CPU, MEMORY, GPU]),
    }
}

/// Any name may be a resource of the user's own, but for a slip for one that hosts find themselves.
pub fn check_resource(name: &str) -> Result<(), String> {
    check_resource_name(name)?;
    match meant_resource(name).filter(|meant| *meant != name) {
        Some(meant) => Err(format!("unknown resource `{name}`; did you mean `{meant}`?")),
        None => Ok(()),
    }
}
