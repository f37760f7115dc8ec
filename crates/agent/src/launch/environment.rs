//! The variables that are the same for all of a slot's tasks.

use super::{Place, Recipe, inside};
use crate::machine::Machine;
use crate::wire::{CALL_SOCKET, Environment, Places};
use scalebox_protocol::SLOT_SOCKET_VARIABLE;
use std::path::Path;

/// Tells `get_host_path` and the built-in modules that the host's paths are mapped.
pub const IN_CONTAINER_VARIABLE: &str = "SCALEBOX_IN_CONTAINER";

impl Recipe {
    pub(super) fn environment(&self, machine: &Machine, places: &Places) -> Environment {
        let (spec, tools) = (&self.spec, Path::new(inside::TOOLS));
        let (submitted, first_on_path, last_on_path) = match self.place {
            Place::Host => (&spec.submitter.environment[..], machine.tools.for_host(), Vec::new()),
            Place::Namespace => (&spec.submitter.environment[..], tools.into(), vec![inside::CODE.into()]),
            // The image's own functions.sh is found before ours.
            Place::Container { .. } => (&[][..], tools.join("bin"), vec![inside::CODE.into(), tools.join("share")]),
        };
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let [tmp_dir, shm_dir] = self.scratch_dirs(machine);
        let max_seconds = spec.launch.task_max_seconds.map(|seconds| seconds.to_string()).unwrap_or_default();
        let platform = [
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
            ("WORK_DIR", text(&places.work_dir)),
            ("TASK_MAX_SECONDS", max_seconds.clone()),
            ("TASK_TIMEOUT_SECONDS", max_seconds),
            (SLOT_SOCKET_VARIABLE, text(&places.slot_dir.join(CALL_SOCKET))),
            (IN_CONTAINER_VARIABLE, if self.is_plain() { "" } else { "yes" }.into()),
        ];
        let platform = submitted
            .iter()
            .cloned()
            .chain(platform.map(|(name, value)| (name.into(), value)))
            .chain(self.device_variables(machine))
            .collect();
        Environment {
            defaults: self.thread_variables(),
            platform,
            module: self.environments.clone(),
            first_on_path,
            last_on_path,
        }
    }
}
