//! How a slot's GPUs reach its processes: each vendor's own variables, and a container engine's options.

use super::Recipe;
use crate::container::{Dialect, Image};
use crate::machine::Machine;
use scalebox_model::{OsText, VISIBLE_DEVICES};
use std::ffi::OsStr;
use std::path::Path;

const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";
const AMD_DRIVER: &str = "/dev/kfd";
/// With a device's name after `=`, it is how Podman, and Docker with CDI, is given an NVIDIA device.
const NVIDIA_CDI: &str = "nvidia.com/gpu";

#[derive(Clone, Copy, PartialEq)]
enum Vendor {
    Nvidia,
    Amd,
}

/// By the tool that has listed the devices, or else by the driver. None where `total.gpu` merely claims some.
fn vendor_of(machine: &Machine) -> Option<Vendor> {
    match machine.gpus.iter().find(|gpu| !gpu.names.index.is_empty()) {
        Some(listed) => Some(if listed.names.is_amd { Vendor::Amd } else { Vendor::Nvidia }),
        None if Path::new("/dev/nvidiactl").exists() => Some(Vendor::Nvidia),
        None => Path::new(AMD_DRIVER).exists().then_some(Vendor::Amd),
    }
}

/// An engine numbers all of the machine's devices, where an agent in a Slurm job may number only its own.
fn uuids(machine: &Machine, devices: &[String]) -> Vec<String> {
    let uuid = |id: &String| machine.gpus.iter().find(|gpu| gpu.id == *id && !gpu.names.uuid.is_empty());
    devices.iter().map(|id| uuid(id).map_or(id, |gpu| &gpu.names.uuid).clone()).collect()
}

impl Recipe {
    /// A slot that was granted no device would take those that the app's other modules have claimed, unless its launch
    /// command picks some.
    fn sets_device_lists(&self) -> bool {
        !self.spec.grant.devices.is_empty() || self.spec.app_asks_for_gpus && !self.command_sets_a_list()
    }

    fn command_sets_a_list(&self) -> bool {
        self.template.0.iter().any(|word| word.contains("_VISIBLE_DEVICES"))
    }

    /// Apptainer shows a container all of the machine's devices, so only a batch job's lists keep it from other jobs'.
    pub(super) fn inherited_device_lists(&self) -> Vec<(String, String)> {
        if self.image().is_none() || self.is_under_docker() || self.command_sets_a_list() {
            return Vec::new();
        }
        let inherited = self.inherited_variables();
        let list = |name: &str| Some((name.into(), inherited.get(&OsText::from(name))?.to_string_lossy().into()));
        VISIBLE_DEVICES.into_iter().filter_map(list).collect()
    }

    /// Whether the slot must not inherit this variable. Slurm sets every vendor's list, and frameworks refuse another's.
    pub(super) fn replaces_device_list(&self, name: &OsStr) -> bool {
        (VISIBLE_DEVICES.iter().any(|list| name == *list) || name == "GPU_DEVICE_ORDINAL") && self.sets_device_lists()
    }

    fn is_under_docker(&self) -> bool {
        self.image().is_some_and(|(engine, _)| engine.dialect == Dialect::Docker)
    }

    fn command_picks_nvidia_devices(&self) -> bool {
        let mut devices = self.template.values(&["--device"]);
        self.template.has_option(&["--gpus"])
            || devices.any(|device| device.starts_with(NVIDIA_CDI) || device.starts_with("/dev/nvidia"))
            || self.template.values(&["-e", "--env"]).any(|variable| variable.starts_with("NVIDIA_VISIBLE_DEVICES"))
    }

    pub(super) fn device_variables(&self, machine: &Machine) -> Vec<(String, String)> {
        self.variables_for_devices(machine, &self.spec.grant.devices)
    }

    /// For a process of this slot, or of its twin in a gang, that is to use these devices.
    pub fn variables_for_devices(&self, machine: &Machine, devices: &[String]) -> Vec<(String, String)> {
        if !self.sets_device_lists() {
            return Vec::new();
        }
        let positions = Vec::from_iter((0..devices.len()).map(|position| position.to_string())).join(",");
        let [cuda, rocr, hip] = VISIBLE_DEVICES.map(String::from);
        let list = match vendor_of(machine) {
            // HIP counts among the devices that ROCR's list has left, and reads CUDA's list as its own.
            Some(Vendor::Amd) => return vec![(rocr, devices.join(",")), (hip, positions.clone()), (cuda, positions)],
            Some(Vendor::Nvidia) if self.is_under_docker() => {
                let may_see_others = self.command_picks_nvidia_devices() || self.template.has_option(&["--privileged"]);
                if may_see_others { uuids(machine, devices).join(",") } else { positions }
            }
            _ => devices.join(","),
        };
        let order = match self.spec.is_submitters_machine {
            true => self.spec.submitter.variable(DEVICE_ORDER).map(|order| order.to_string_lossy().into()),
            false => std::env::var(DEVICE_ORDER).ok(),
        };
        // The numbers are nvidia-smi's. CUDA's own order is another on a host with several models.
        let order = (!devices.is_empty()).then(|| (DEVICE_ORDER.into(), order.unwrap_or("PCI_BUS_ID".into())));
        [(cuda, list)].into_iter().chain(order).collect()
    }

    /// The engine's options for the devices, but for those that the launch command sets itself.
    pub(super) fn device_options(&self, machine: &Machine, image: &Image) -> Vec<String> {
        let devices = &self.spec.grant.devices;
        let Some(vendor) = vendor_of(machine).filter(|_| !devices.is_empty()) else {
            return Vec::new();
        };
        match vendor {
            _ if !self.is_under_docker() => {
                let option = if vendor == Vendor::Amd { "--rocm" } else { "--nv" };
                Vec::from_iter((!self.template.has_option(&[option])).then(|| option.into()))
            }
            Vendor::Amd => {
                let is_lacking =
                    |path: &&str| !self.template.values(&["--device"]).any(|given| given.starts_with(path));
                [AMD_DRIVER, "/dev/dri"].into_iter().filter(is_lacking).map(|path| format!("--device={path}")).collect()
            }
            Vendor::Nvidia if self.command_picks_nvidia_devices() => Vec::new(),
            // Podman before 5.0 takes `--gpus` and does nothing.
            Vendor::Nvidia if image.engine_is_podman => {
                uuids(machine, devices).iter().map(|uuid| format!("--device={NVIDIA_CDI}={uuid}")).collect()
            }
            // Docker reads the value as CSV, so a list needs the quotes.
            Vendor::Nvidia => vec![format!("--gpus=\"device={}\"", uuids(machine, devices).join(","))],
        }
    }
}
