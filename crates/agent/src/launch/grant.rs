//! How what a slot was granted reaches its processes: variables, limits, devices and checkpoints.

use super::{Recipe, Runtime};
use crate::cgroups::Cgroups;
use crate::container::{ContainerEngine, Dialect, Image};
use crate::machine::Machine;
use crate::processes::Mark;
use crate::wire::{ResourceLimits, app_dir};
use scalebox_model::{CPU, VISIBLE_DEVICES};
use std::path::{Path, PathBuf};

const THREAD_VARIABLES: [&str; 3] = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"];
const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";
const NVIDIA_DRIVER: &str = "/dev/nvidiactl";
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
        let threads = self.spec.grant.resources.get(CPU).map(|cpu| (cpu.as_f64() as u64).max(1).to_string());
        THREAD_VARIABLES.iter().filter_map(|name| Some((name.to_string(), threads.clone()?))).collect()
    }

    pub(super) fn device_variables(&self, machine: &Machine) -> Vec<(String, String)> {
        let devices = &self.spec.grant.devices;
        if devices.is_empty() {
            // A slot that was granted no device would take those that the app's other modules have claimed, unless its
            // launch command picks some.
            let picks_its_own = self.template.0.iter().any(|word| word.contains("_VISIBLE_DEVICES"));
            let hidden = VISIBLE_DEVICES.into_iter().filter(|_| self.spec.app_asks_for_gpus && !picks_its_own);
            return hidden.map(|name| (name.into(), String::new())).collect();
        }
        // The daemon numbers all of the machine's devices, where an agent in a Slurm job numbers only its own.
        let is_renumbered = self.is_limited_by_engine() && Path::new(NVIDIA_DRIVER).exists();
        let uuid = |id: &String| {
            let gpu = machine.gpus.iter().find(|gpu| is_renumbered && gpu.id == *id)?;
            Some(&gpu.names.uuid).filter(|uuid| !uuid.is_empty())
        };
        let for_cuda: Vec<_> = devices.iter().map(|id| uuid(id).unwrap_or(id).as_str()).collect();
        let order = match self.spec.is_submitters_machine {
            true => self.spec.submitter.variable(DEVICE_ORDER).map(|order| order.to_string_lossy().into()),
            false => std::env::var(DEVICE_ORDER).ok(),
        };
        let positions: Vec<_> = (0..devices.len()).map(|position| position.to_string()).collect();
        let variables = [
            ("CUDA_VISIBLE_DEVICES", for_cuda.join(",")),
            // The numbers are nvidia-smi's. CUDA's own order is another on a host with several models.
            (DEVICE_ORDER, order.unwrap_or("PCI_BUS_ID".into())),
            ("ROCR_VISIBLE_DEVICES", devices.join(",")),
            // HIP would apply CUDA's list to what ROCR's has left. HIP's own list overrides CUDA's, and keeps all of
            // those devices.
            ("HIP_VISIBLE_DEVICES", positions.join(",")),
        ];
        variables.map(|(name, value)| (name.into(), value)).into()
    }

    /// The engine's options for the limits and the devices, but for those that the launch command sets itself.
    pub(super) fn grant_options(&self, engine: &ContainerEngine, image: &Image) -> Vec<String> {
        let grant = &self.spec.grant;
        let has_driver = |device: &str| !grant.devices.is_empty() && Path::new(device).exists();
        let (nvidia, amd) = (has_driver(NVIDIA_DRIVER), has_driver("/dev/kfd"));
        // Podman before 5.0 takes `--gpus` and does nothing.
        let all_gpus = if engine.is_podman() { "--device=nvidia.com/gpu=all" } else { "--gpus=all" };
        // The agent's own measuring keeps the limits that the engine cannot.
        let (has_cpu, has_memory) = image.controllers.map_or((false, false), |has| (has.cpu, has.memory));
        let memory = grant.memory_bytes().filter(|_| has_memory).map(|bytes| bytes.max(LEAST_CONTAINER_BYTES));
        let cores = std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
        let cpus = grant.cpu_limit().filter(|_| has_cpu).map(|cpu| cpu.as_f64().clamp(LEAST_CONTAINER_CPU, cores));
        let options: Vec<(&[&str], _)> = match engine.dialect {
            Dialect::Apptainer => {
                vec![(&["--nv"], nvidia.then(|| "--nv".into())), (&["--rocm"], amd.then(|| "--rocm".into()))]
            }
            Dialect::Docker => vec![
                (&["-m", "--memory"], memory.map(|bytes| format!("--memory={bytes}"))),
                (&["-m", "--memory"], memory.map(|bytes| format!("--memory-swap={bytes}"))),
                (&["--cpus", "--cpu-quota"], cpus.map(|cpus| format!("--cpus={cpus}"))),
                (&["-c", "--cpu-shares"], (grant.best_effort && has_cpu).then(|| "--cpu-shares=2".into())),
                (&["--gpus", "--runtime", "--device"], nvidia.then(|| all_gpus.into())),
                (&["--device"], amd.then(|| "--device=/dev/kfd".into())),
                (&["--device"], amd.then(|| "--device=/dev/dri".into())),
            ],
        };
        let is_set =
            |names: &[&str]| self.template.0.iter().any(|word| names.contains(&word.split('=').next().unwrap_or(word)));
        options.into_iter().filter_map(|(names, option)| option.filter(|_| !is_set(names))).collect()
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
