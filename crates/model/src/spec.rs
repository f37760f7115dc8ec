//! A checked app, as the app file reader hands it to the server.

use crate::{Autoscaling, Launch, MaxFailures, Needs, RetryRules, Service, SlotRule, words};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The cluster of the server's own host, and of any app or agent that names none.
pub const LOCAL_CLUSTER: &str = "local";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AppSpec {
    pub name: String,
    pub label: Option<String>,
    pub version: Option<String>,
    pub cluster: String,
    pub project: Option<String>,
    pub router: Option<String>,
    pub initial_status: AppStatus,
    /// In the order of the file, which is the order of the stages.
    pub modules: Vec<ModuleSpec>,
    /// Module to slot count, on hosts that join later and match none of the module's rules.
    pub slot_group: BTreeMap<String, u32>,
    pub submitter: Submitter,
    /// The app file's path or git address.
    pub source: Option<String>,
    pub commit: Option<String>,
    /// `run -- CMD`: every line is a task, even a repeated one.
    pub every_line_is_a_task: bool,
}

/// What tasks inherit from the shell in which the app was started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Submitter {
    /// Where a plain process starts, on hosts that have it.
    pub working_dir: String,
    /// The weakest layer of a plain process's environment. It may hold secrets, so no view shows it.
    pub environment: Vec<(String, String)>,
    /// From env files. They replace the platform's.
    pub local_tmpdir: Option<String>,
    pub local_shmdir: Option<String>,
    /// None leaves each agent's own.
    pub umask: Option<u32>,
}

words! {
    #[derive(Default)]
    pub enum AppStatus {
        Initial = "INITIAL",
        #[default]
        Running = "RUNNING",
        Paused = "PAUSED",
        Finished = "FINISHED",
        Cancelled = "CANCELLED",
    }
}

impl AppStatus {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Finished | Self::Cancelled)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModuleSpec {
    pub name: String,
    pub label: Option<String>,
    /// The module's own, else the app's.
    pub cluster: String,
    pub launch: Launch,
    pub slots: Slots,
    pub needs: Needs,
    pub service: Option<Service>,
    pub routing: Routing,
    pub faults: Faults,
    pub admission: Admission,
    /// `initial_task_status: INITIAL`: new tasks wait for `app resume` or `task retry`.
    pub tasks_start_initial: bool,
    pub task_id_in_headers: bool,
    /// `visible: no`.
    pub hidden: bool,
    /// Every setting as written, the app's own among them, under its flattened name.
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Slots {
    /// With none the module is elastic. The reader gives a router or a SLOT-BOUND module one slot on the head.
    pub rules: Vec<SlotRule>,
    /// `run --slots N`: up to N elastic slots, which claim nothing.
    pub unclaimed: Option<u32>,
    /// `task_batch_size`.
    pub batch_size: Option<u32>,
    /// `slot_max_tasks`: the slot starts afresh after this many tasks.
    pub max_tasks: Option<u64>,
    /// `slot_timeout_minutes`: its processes end once the app has had nothing to do for this long.
    pub idle_seconds: Option<f64>,
    /// `slot_recoverable`: a slot in ERROR is tried again, with back-off.
    pub recoverable: bool,
    /// It sets the count on each host. The rules, if any, give the hosts and the first count.
    pub autoscaling: Option<Autoscaling>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Routing {
    pub sink_modules: Vec<String>,
    pub sink_vmodules: Vec<String>,
    pub mode: DistMode,
    pub pod_id: Option<String>,
    /// The slot of a SLOT-BOUND router that takes this module's tasks.
    pub router_index: Option<u32>,
    pub group_regex: Option<String>,
    /// Capture groups in sort order. Empty means group 1.
    pub group_index: Vec<usize>,
}

words! {
    #[derive(Default)]
    pub enum DistMode {
        #[default]
        Default = "DEFAULT",
        HostBound = "HOST-BOUND",
        SlotBound = "SLOT-BOUND",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Faults {
    pub retry_rules: RetryRules,
    pub retry_delay_seconds: Option<f64>,
    pub max_failures: Option<MaxFailures>,
    /// `rerun: never`.
    pub never_rerun: bool,
    pub max_tasks_per_minute: Option<u32>,
    pub task_min_seconds: Option<f64>,
    /// `quarantine: no`.
    pub no_quarantine: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Admission {
    pub vtask_role: Option<VtaskRole>,
    pub vtask_size: Option<i64>,
    pub vtask_size_sema_copy: bool,
    /// `node_progress_gap`: a regex for the start of a host name, and the gap. One number has an empty regex.
    pub progress_gaps: Vec<(String, i64)>,
    /// `progress_by: script`.
    pub progress_by_script: bool,
}

words! {
    pub enum VtaskRole {
        Head = "head",
        Core = "core",
        Tail = "tail",
    }
}

impl AppSpec {
    /// The names of the modules that are no services.
    fn task_takers(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().filter(|module| module.service.is_none()).map(|module| module.name.as_str())
    }

    pub fn project_name(&self) -> &str {
        self.project.as_deref().unwrap_or(crate::DEFAULT_PROJECT)
    }

    /// Where start tasks go.
    pub fn entry_module(&self) -> Option<&str> {
        self.router.as_deref().or(self.task_takers().next())
    }

    /// Where `module`'s follow-on tasks go when they name no module.
    pub fn default_sink<'a>(&'a self, module: &'a ModuleSpec) -> Option<&'a str> {
        let by_router = || match self.router.as_deref()? {
            router if router == module.name => self.task_takers().find(|name| *name != router),
            router => Some(router),
        };
        module.routing.sink_modules.first().map(String::as_str).or_else(by_router)
    }
}
