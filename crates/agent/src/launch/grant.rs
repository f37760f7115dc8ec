//! How what a slot was granted reaches its processes: variables, limits and checkpoints.

use super::{Recipe, Runtime};
use crate::cgroups::Cgroups;
use crate::container::{Dialect, Image};
use crate::machine::Machine;
use crate::processes::Mark;
use crate::wire::{ResourceLimits, app_dir};
use scalebox_model::THREAD_VARIABLES;
use std::path::{Path, PathBuf};

/// Docker refuses a memory limit below this.
const LEAST_CONTAINER_BYTES: u64 = 6 << 20;
const LEAST_CONTAINER_CPU: f64 = 0.01;

impl Recipe {
    /// Under Docker, the slot's processes are children of the engine's daemon and not of the agent, so only the engine
    /// can limit them.
    fn is_limited_by_engine(&self) -> bool {
        self.image().is_some_and(|(engine, _)| engine.dialect == Dialect::Docker)
    }

    pub fn needs_controllers(&self) -> bool {
        let grant = &self.spec.grant;
        self.is_limited_by_engine()
            && (grant.memory_bytes().is_some() || grant.cpu_limit().is_some() || grant.best_effort)
    }

    /// Whether the kernel is sure to keep the slot within its request. A container's engine may lack the cgroups.
    pub fn is_limited(&self, machine: &Machine) -> bool {
        self.image().is_none() && !matches!(machine.cgroups, Cgroups::None)
    }

    pub(super) fn cgroup_dirs(&self, machine: &Machine, mark: Mark) -> Vec<PathBuf> {
        match self.runtime {
            Runtime::Container { .. } => Vec::new(),
            _ => machine.cgroups.dirs(&format!("scalebox-{mark}"), &self.spec.grant),
        }
    }

    pub(super) fn resource_limits(&self, machine: &Machine, mark: Mark, image: &Image) -> ResourceLimits {
        let (grant, cgroups) = (&self.spec.grant, self.cgroup_dirs(machine, mark));
        let is_in_engines = image.controllers.is_some_and(|has| has.memory) && self.is_limited_by_engine();
        ResourceLimits {
            has_memory_cgroup: (grant.memory_bytes().is_some() || grant.best_effort)
                && (is_in_engines || !cgroups.is_empty()),
            cgroups,
            cores: None,
            best_effort: grant.best_effort,
        }
    }

    /// The default numbers of threads, which any variable that is set overrides.
    pub(super) fn thread_variables(&self) -> Vec<(String, String)> {
        let threads = self.spec.grant.threads();
        THREAD_VARIABLES.iter().filter_map(|name| Some((name.to_string(), threads.clone()?))).collect()
    }

    /// The engine's options for the limits, but for those that the launch command sets itself.
    pub(super) fn limit_options(&self, image: &Image) -> Vec<String> {
        let grant = &self.spec.grant;
        // The agent's own measuring keeps the limits that the engine cannot.
        let (has_cpu, has_memory) = image.controllers.map_or((false, false), |has| (has.cpu, has.memory));
        let memory = grant.memory_bytes().filter(|_| has_memory).map(|bytes| bytes.max(LEAST_CONTAINER_BYTES));
        let cores = std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
        let cpus = grant.cpu_limit().filter(|_| has_cpu).map(|cpu| cpu.as_f64().clamp(LEAST_CONTAINER_CPU, cores));
        let options: [(&[&str], _); 4] = [
            (&["-m", "--memory"], memory.map(|bytes| format!("--memory={bytes}"))),
            (&["-m", "--memory"], memory.map(|bytes| format!("--memory-swap={bytes}"))),
            (&["--cpus", "--cpu-quota"], cpus.map(|cpus| format!("--cpus={cpus}"))),
            (&["-c", "--cpu-shares"], (grant.best_effort && has_cpu).then(|| "--cpu-shares=2".into())),
        ];
        let options =
            options.into_iter().filter(|(names, _)| self.is_limited_by_engine() && !self.template.has_option(names));
        options.filter_map(|(_, option)| option).collect()
    }

    /// Checkpoints are under the data root, so that the next attempt finds them on any host, or else in this host's
    /// scratch.
    pub(super) fn checkpoints_dir(&self, machine: &Machine) -> Option<PathBuf> {
        let (spec, data_root) = (&self.spec, Path::new(&self.spec.data_root));
        let is_seen = self.is_plain() || !spec.launch.options.disable_data_mapping && data_root.parent().is_some();
        let is_usable =
            is_seen && data_root.is_absolute() && rustix::fs::access(data_root, rustix::fs::Access::WRITE_OK).is_ok();
        let parent = if is_usable { data_root.into() } else { app_dir(&machine.apps_dir(), spec.app) };
        Some(parent.join(spec.checkpoints.as_ref()?))
    }
}
