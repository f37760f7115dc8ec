//! A checked app, as the app file reader hands it to the server.

use crate::{Autoscaling, Launch, MaxFailures, Needs, OsText, RetryRules, Service, SlotRule, Submitter, words};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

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
    pub invocation: Invocation,
    /// The app file's path or git address.
    pub source: Option<String>,
    pub commit: Option<String>,
    /// `run -- CMD`: every line is a task, even a repeated one.
    pub every_line_is_a_task: bool,
    /// It is cancelled when its input stream breaks, since the command that holds the stream takes its results.
    pub attended: bool,
    /// Set for an app that a task has started.
    pub loan: Option<crate::Loan>,
    /// Set by the store's migration, for an app whose equal lines have been one task so far. An update ends it.
    pub merges_equal_lines: bool,
    /// Set for an app that keeps blobs, which are values too large for a task.
    pub blobs: Option<crate::BlobDirId>,
    /// It runs on the server's host each time the app comes to rest.
    pub on_end: Option<crate::Run>,
    /// The records of tasks that succeeded longer ago than this are deleted.
    pub keep_days: Option<f64>,
    /// For an app that is read from no git address: the commit of the work tree that holds it.
    pub work_tree_commit: Option<String>,
}

/// What the app file was read with, so that an update reads it in the same way. It may hold secrets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Invocation {
    /// The app file, and what `${PWD}` was for it.
    pub file_and_pwd: Option<(String, OsText)>,
    /// Absolute.
    pub env_files: Vec<String>,
    /// Those, with the files beneath them and the site's and the app's own, weakest first. A revival reads them again.
    pub loaded_env_files: Vec<OsText>,
    /// What references took from the process environment.
    pub shell_values: BTreeMap<String, String>,
    /// The names of the `shell_values` that were erased when the app ended.
    pub erased_values: BTreeSet<String>,
    pub app_name: Option<String>,
    /// `run --cluster`, which replaces the file's own `cluster`.
    pub cluster: Option<String>,
    pub max_failures: Option<MaxFailures>,
    /// Where the app's tasks run, and so where its tables and declared paths start.
    pub working_dir: Option<OsText>,
    /// `run --force`: the modules whose tasks are never skipped.
    pub forced: BTreeSet<String>,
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

words! {
    /// How an app's work stands. An app has succeeded or failed when `app wait` would exit 0 or 1 at once.
    #[derive(Default)]
    pub enum AppOutcome {
        #[default]
        Running = "running",
        /// Work waits, nothing runs, and nothing will start with no one's help.
        Stalled = "stalled",
        Succeeded = "succeeded",
        Failed = "failed",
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
    pub declared: crate::Declared,
    pub faults: Faults,
    pub admission: Admission,
    /// `initial_task_status: INITIAL`: new tasks wait for `app resume` or `task retry`.
    pub tasks_start_initial: bool,
    pub task_id_in_headers: bool,
    /// `visible: no`.
    pub hidden: bool,
    /// For a code directory that is read from no git address: the commit of the work tree that holds it.
    pub work_tree_commit: Option<String>,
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
    /// In a nested app: what each slot has of the lender's claim.
    pub borrowed: Option<crate::Grant>,
    /// `task_batch_size`.
    pub batch_size: Option<u32>,
    /// `slot_max_tasks`: the slot starts afresh after this many tasks.
    pub max_tasks: Option<u64>,
    /// `slot_timeout_minutes`: its processes end once the app has had nothing to do for this long.
    pub idle_seconds: Option<f64>,
    /// `slot_recoverable`: a slot in ERROR is tried again, with back-off.
    pub recoverable: bool,
    /// `initial_slot_status: OFF`: a new slot takes no task until `slot set-status` makes it READY.
    pub start_off: bool,
    /// `skip_draining_host`. Where a module sets it, its app's other modules go on working on a drained host.
    pub skip_drained_hosts: bool,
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
    /// Options of the command line are stronger than the file.
    pub fn apply_options(&mut self, app_name: Option<String>, max_failures: Option<MaxFailures>) {
        self.name = app_name.clone().unwrap_or(std::mem::take(&mut self.name));
        for module in &mut self.modules {
            module.faults.max_failures = max_failures.or(module.faults.max_failures);
        }
        (self.invocation.app_name, self.invocation.max_failures) = (app_name, max_failures);
    }

    /// Keeps what does not come from the file, whoever applies it and from where.
    pub fn succeed(&mut self, old: &Self) {
        let Submitter { file_variables, container_names, local_tmpdir, local_shmdir, .. } =
            std::mem::take(&mut self.submitter);
        self.submitter =
            Submitter { file_variables, container_names, local_tmpdir, local_shmdir, ..old.submitter.clone() };
        self.invocation.forced.clone_from(&old.invocation.forced);
        self.every_line_is_a_task = old.every_line_is_a_task;
        self.blobs = old.blobs;
        self.apply_options(
            old.invocation.app_name.clone(),
            self.invocation.max_failures.or(old.invocation.max_failures),
        );
    }

    /// An app that has ended starts no task, so it needs none of its submitter's secrets.
    pub fn erase_variables(&mut self) {
        (self.submitter.environment, self.submitter.file_variables) = Default::default();
        self.submitter.container = None;
        let Invocation { shell_values, erased_values, .. } = &mut self.invocation;
        erased_values.extend(std::mem::take(shell_values).into_keys());
    }

    pub fn has_variables(&self) -> bool {
        self.submitter.variables().next().is_some()
            || self.submitter.container.is_some()
            || !self.invocation.shell_values.is_empty()
    }

    pub fn asks_for_gpus(&self) -> bool {
        self.modules.iter().map(|module| &module.needs).any(|needs| {
            needs.resources.get(crate::GPU).is_some_and(|amount| amount.0 > 0)
                || needs.resource_fields.contains_key(crate::GPU)
        })
    }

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
