//! The variables that are the same for all of a slot's tasks.

use super::{Recipe, Runtime};
use crate::attributes::own_locality;
use crate::container::{IN_CONTAINER_VARIABLE, inside};
use crate::machine::Machine;
use crate::wire::{CALL_SOCKET, Environment, SlotPaths};
use scalebox_model::{
    CPU, CPUS_VARIABLE, OsText, SLOT_VARIABLES, START_VALUES, VISIBLE_DEVICES, displaced_name, platform_variables,
};
use scalebox_protocol::SLOT_SOCKET_VARIABLE;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

/// How the variables of a job of Slurm, Grid Engine, PBS and LSF begin.
const BATCH_PREFIXES: [&str; 7] = ["SLURM_", "SLURMD_", "SGE_", "NSLOTS", "PE_HOSTFILE", "PBS_", "LSB_"];
/// With the visible-device lists and a batch job's variables, these mean nothing on another machine.
const MACHINE_VARIABLES: [&str; 7] = [
    "TMPDIR",
    "HOSTNAME",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "GPU_DEVICE_ORDINAL",
    "NVIDIA_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
];
/// The runner needs these of the agent's, and on another machine tasks get them where the submitter has none.
pub(super) const AGENT_BASICS: [&str; 3] = ["HOME", "LD_LIBRARY_PATH", "TZ"];

fn belongs_to_machine(name: &OsStr) -> bool {
    MACHINE_VARIABLES.iter().chain(&VISIBLE_DEVICES).any(|known| name == *known)
        || BATCH_PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

impl Recipe {
    /// The weakest layer outside a container. On the submitter's machine, none of it is the agent's.
    pub(super) fn inherited_variables(&self) -> BTreeMap<OsText, OsText> {
        let mut variables = self.submitters_and_machines_variables();
        variables.retain(|name, _| !self.replaces_device_list(name));
        variables
    }

    fn submitters_and_machines_variables(&self) -> BTreeMap<OsText, OsText> {
        let submitter = &self.spec.submitter;
        if self.spec.is_submitters_machine {
            return submitter.variables().cloned().collect();
        }
        let mut variables = BTreeMap::from([("TMPDIR".into(), "/tmp".into())]);
        // A shell sets `HOSTNAME` without exporting it, so the agent may lack it.
        variables.extend(submitter.variable("HOSTNAME").map(|_| ("HOSTNAME".into(), own_locality().node.into())));
        let own = std::env::vars_os()
            .filter(|(name, _)| belongs_to_machine(name) || AGENT_BASICS.iter().any(|basic| name == basic));
        variables.extend(own.map(|(name, value)| (name.into(), value.into())));
        variables.extend(submitter.variables().filter(|(name, _)| !belongs_to_machine(name)).cloned());
        variables
    }

    /// What an image gets of the submitter's variables. The launch command's own `-e` is stronger.
    fn container_variables(&self) -> Vec<(String, String)> {
        let submitter = &self.spec.submitter;
        let is_in_command =
            |name: &str| self.template.values(&["-e", "--env"]).any(|set| set.split('=').next() == Some(name));
        let holds_here = |name: &str| self.spec.is_submitters_machine || !belongs_to_machine(name.as_ref());
        let names = submitter.container_names.iter().filter(|_| self.image().is_some());
        let names = names.filter(|name| holds_here(name) && !is_in_command(name));
        names.filter_map(|name| Some((name.clone(), submitter.variable(name)?.to_string_lossy().into()))).collect()
    }

    pub(super) fn environment(&self, machine: &Machine, paths: &SlotPaths) -> Environment {
        let (spec, tools) = (&self.spec, Path::new(inside::TOOLS));
        let (first_on_path, last_on_path) = match self.runtime {
            Runtime::Host => (machine.tools.for_host(), Vec::new()),
            Runtime::Namespace => (tools.into(), vec![inside::CODE.into()]),
            // The image's own functions.sh is found before ours.
            Runtime::Container { .. } => (tools.join("bin"), vec![inside::CODE.into(), tools.join("share")]),
        };
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let [tmp_dir, shm_dir] = self.scratch_dirs(machine);
        let max_seconds = spec.launch.task_max_seconds.map(|seconds| seconds.to_string()).unwrap_or_default();
        let values: [_; SLOT_VARIABLES.len()] = [
            ("APP_ID", spec.app.to_string()),
            ("MODULE_ID", spec.module.to_string()),
            ("PLAT_MODULE_ID", spec.module.to_string()),
            ("MODULE_NAME", spec.module_name.clone()),
            ("PLAT_MODULE_NAME", spec.module_name.clone()),
            ("SLOT_ID", spec.slot.to_string()),
            ("SLOT_SEQ", spec.seq.to_string()),
            ("SLOT_ROLE", if spec.group_prefix.is_some() { "group" } else { "" }.into()),
            ("CLUSTER", spec.cluster.clone()),
            ("HOST_NAME", machine.name.clone()),
            ("LOCAL_IP", self.spec.address.clone()),
            ("LOCAL_TMPDIR", text(&tmp_dir)),
            ("LOCAL_SHMDIR", text(&shm_dir)),
            ("CLUSTER_DATA_ROOT", spec.data_root.clone()),
            ("SINK_MODULE", spec.sink_module.clone().unwrap_or_default()),
            ("WORK_DIR", text(&paths.work_dir)),
            ("TASK_MAX_SECONDS", max_seconds.clone()),
            ("TASK_TIMEOUT_SECONDS", max_seconds.clone()),
            ("PLAT_TASK_MAX_SECONDS", max_seconds),
            ("PLAT_TASK_MIN_SECONDS", spec.task_min_seconds.map(|seconds| seconds.to_string()).unwrap_or_default()),
        ];
        let users_value = |name| Some((name, spec.submitter.variable(name)?.to_string_lossy().into_owned()));
        let overridden: BTreeMap<_, _> =
            platform_variables().filter(|_| spec.submitter.overrides_platform).filter_map(users_value).collect();
        let start_values: BTreeMap<_, _> = values.iter().cloned().chain(overridden.clone()).collect();
        let name_for = |name| if overridden.contains_key(name) { displaced_name(name) } else { name.into() };
        let mut platform = self.container_variables();
        platform.extend(self.inherited_device_lists());
        platform.extend(values.map(|(name, value)| (name_for(name), value)));
        platform.push((START_VALUES.into(), serde_json::to_string(&start_values).expect("a map of strings is JSON")));
        platform.push((SLOT_SOCKET_VARIABLE.into(), text(&paths.slot_dir.join(CALL_SOCKET))));
        platform.extend(spec.grant.resources.get(CPU).map(|cpus| (CPUS_VARIABLE.into(), cpus.to_string())));
        platform.extend((!self.is_plain()).then(|| (IN_CONTAINER_VARIABLE.into(), "yes".into())));
        platform.extend(self.device_variables(machine));
        Environment {
            defaults: self.thread_variables(),
            inherited: match &spec.submitter.container {
                Some(view) => Some(view.environment.clone()),
                None => self.starts_runner_directly().then(|| self.inherited_variables().into_iter().collect()),
            },
            platform,
            overridden: overridden.into_keys().map(Into::into).collect(),
            module: self.environments.clone(),
            first_on_path,
            last_on_path,
        }
    }
}
