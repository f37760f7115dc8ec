//! From a slot's spec to the command that starts its runner, and that runner's config.

mod devices;
mod environment;
mod grant;
mod key;
mod layout;
mod secrets;

pub use key::foretell_key;

use crate::attributes::{attribute_setter, set_ulimits};
use crate::container::{
    ContainerEngine, Dialect, IMAGE, Image, Mount, RUNNER, Substitutions, TEMPORARY_DIR_VARIABLES, Template, inside,
    podman_options,
};
use crate::gates::{DiskLimits, Limit, LimitKind};
use crate::machine::Machine;
use crate::processes::Mark;
use crate::slot_dir::{SlotDir, SlotRecord};
use crate::wire::{Isolation, RunnerConfig, SLOT_DIR_VARIABLE, SlotPaths};
use anyhow::{Context, anyhow, ensure};
use environment::AGENT_BASICS;
use scalebox_model::{Builtin, ImageKind, ProcessAttributes, SlotValues, SpaceLimit, Ulimits, expand_expressions};
use scalebox_protocol::SlotSpec;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

const DEFAULT_GRACE_SECONDS: f64 = 5.0;
const LONGEST_SECONDS: f64 = 1e9;

/// Where a slot's scripts run.
enum Runtime {
    Host,
    /// The stock image, which is a mount namespace over the host's own files.
    Namespace,
    Container {
        engine: ContainerEngine,
        image: String,
    },
}

/// A slot's spec with its expressions worked out.
pub struct Recipe {
    pub spec: SlotSpec,
    runtime: Runtime,
    builtin: Option<Builtin>,
    template: Template,
    environments: Vec<(String, String)>,
    /// For a slot of an app that was started from a container: that container's `WORK_DIR`, on the host.
    pub lent_work_dir: Option<PathBuf>,
}

pub struct Launch {
    pub command: Command,
    pub config: RunnerConfig,
    pub limits: DiskLimits,
}

fn expand(spec: &SlotSpec, text: &str) -> anyhow::Result<String> {
    let gpu = &spec.grant.devices.join(",");
    let values = SlotValues { seq: spec.seq, globals: &spec.globals, parameters: &spec.parameters, gpu };
    expand_expressions(text, &values).map_err(|cause| anyhow!(cause))
}

/// The submitter's `PATH` comes first: the agent's may be that of a shell long gone.
fn search_path(spec: &SlotSpec) -> OsString {
    let submitted = spec.submitter.variable("PATH").map(OsString::from);
    let paths: Vec<_> = submitted.into_iter().chain(std::env::var_os("PATH")).collect();
    paths.join(":".as_ref())
}

fn seconds(value: f64) -> Duration {
    Duration::from_secs_f64(value.clamp(0.0, LONGEST_SECONDS))
}

impl Recipe {
    pub fn new(spec: SlotSpec) -> anyhow::Result<Self> {
        let launch = &spec.launch;
        let image = launch.image.as_ref().map(|image| expand(&spec, image).context("base_image")).transpose()?;
        let template = launch.command.as_ref().map(|text| Template::parse(text, |word| expand(&spec, word)));
        let mut template = template.transpose().context("command")?;
        let mut environments = Vec::new();
        let kind = image.as_deref().map(ImageKind::of);
        if matches!(kind, Some(ImageKind::Stock | ImageKind::Builtin(_)))
            && let Some(for_engine) = template.take_if(|template| template.has_image())
        {
            // These images need no engine, so of an engine's command only the variables count.
            let variables = for_engine.values(&["-e", "--env"]).filter_map(|variable| variable.split_once('='));
            environments.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
        }
        for (name, value) in &launch.environments {
            environments.push((name.clone(), expand(&spec, value).with_context(|| format!("environments: {name}"))?));
        }
        let needs_paths = launch.code.is_some() || launch.run.is_some() || !launch.volumes.is_empty();
        let runtime = match (kind, image) {
            (Some(ImageKind::Other), Some(image)) => {
                ensure!(!image.starts_with('-') && !image.is_empty(), "base_image: `{image}` is not an image's name");
                ensure!(template.as_ref().is_none_or(Template::has_image), "command: it lacks {IMAGE}");
                let default_runtime = spec.parameters.get("default_runtime").map(String::as_str);
                let engine = ContainerEngine::choose(&image, template.as_ref(), default_runtime, search_path(&spec))?;
                let template = template.get_or_insert_with(|| engine.default_template());
                template.stay_attached();
                // `--rm` is added again unless the container is to be kept.
                template.remove_option("--rm");
                Runtime::Container { engine, image }
            }
            (Some(ImageKind::Builtin(_)), _) if !needs_paths => Runtime::Host,
            (Some(_), _) => Runtime::Namespace,
            (None, _) => Runtime::Host,
        };
        let builtin = if let Some(ImageKind::Builtin(builtin)) = kind { Some(builtin) } else { None };
        Ok(Self {
            spec,
            runtime,
            builtin,
            template: template.unwrap_or(Template::of(&[RUNNER])),
            environments,
            lent_work_dir: None,
        })
    }

    pub fn image(&self) -> Option<(&ContainerEngine, &str)> {
        if let Runtime::Container { engine, image } = &self.runtime { Some((engine, image)) } else { None }
    }

    pub fn grace(&self) -> Duration {
        seconds(self.spec.launch.grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS))
    }

    fn is_plain(&self) -> bool {
        matches!(self.runtime, Runtime::Host)
    }

    /// False where an engine or a launch command comes between. Then the runner passes on to its tasks what that has
    /// given it.
    fn starts_runner_directly(&self) -> bool {
        self.image().is_none() && self.template.0 == [RUNNER]
    }

    fn ulimits(&self, machine: &Machine) -> Ulimits {
        let mut ulimits = Ulimits::from([("nofile".into(), machine.open_files)]);
        ulimits.extend(self.spec.submitter.ulimits.clone());
        ulimits
    }

    pub fn process_attributes(&self) -> Option<&ProcessAttributes> {
        self.spec.submitter.process.as_ref().filter(|_| self.spec.is_submitters_machine)
    }

    fn working_dir(&self) -> &Path {
        Path::new(&self.spec.submitter.working_dir.0)
    }

    /// `LOCAL_TMPDIR` and `LOCAL_SHMDIR`.
    fn scratch_dirs(&self, machine: &Machine) -> [PathBuf; 2] {
        let submitter = &self.spec.submitter;
        [(&submitter.local_tmpdir, "tmp"), (&submitter.local_shmdir, "shm")]
            .map(|(chosen, name)| chosen.as_ref().map_or_else(|| machine.scratch_dir().join(name), PathBuf::from))
    }

    pub fn slot_record(&self, machine: &Machine, mark: Mark) -> SlotRecord {
        let (options, engine) = (&self.spec.launch.options, self.image().map(|(engine, _)| engine));
        SlotRecord {
            mark,
            cgroups: self.cgroup_dirs(machine, mark),
            engine: engine.cloned(),
            engine_dir: engine.and_then(|engine| engine.temporary_dir(mark)),
            works_in_memory: options.tmpfs_workdir,
            reserve_as: options.reserved_on_exit.then(|| machine.own_dir("reserved").join(self.spec.slot.to_string())),
        }
    }

    pub fn launch(
        &self,
        machine: &Machine,
        dir: &SlotDir,
        code: Option<&Path>,
        image: &Image,
    ) -> anyhow::Result<Launch> {
        let [tmp_dir, shm_dir] = self.scratch_dirs(machine);
        // A host may lack these and run tasks that never use them.
        for path in [&tmp_dir, &shm_dir, Path::new(&self.spec.data_root), &machine.apps_dir()] {
            let _ = std::fs::create_dir_all(path);
        }
        let resource_limits = self.resource_limits(machine, dir.mark(), image);
        machine.cgroups.make(&resource_limits.cgroups, &self.spec.grant).context("cannot set the slot's limits")?;
        let mounts = self.mounts(machine, dir, code, image)?;
        let command = self.command(machine, dir, &mounts, image).context("command")?;
        let paths = self.paths(machine, dir, code, &mounts);
        let limits = self.limits(&paths)?;
        let (spec, launch) = (&self.spec, &self.spec.launch);
        let shared_code = self.builtin.map_or(inside::SHARED_CODE.into(), |builtin| machine.tools.builtin_dir(builtin));
        let work_dir_is_a_volume = paths.to_host.on_host(&paths.work_dir) != Some(dir.work_dir());
        let code_dir: Option<PathBuf> =
            code.map(|code| if self.is_plain() { code.into() } else { inside::CODE.into() });
        let config = RunnerConfig {
            mark: dir.mark(),
            isolation: match self.runtime {
                Runtime::Host => Isolation::None,
                Runtime::Namespace => Isolation::Namespace(mounts),
                Runtime::Container { .. } => {
                    Isolation::Container { user: machine.user.clone(), groups: machine.groups.clone() }
                }
            },
            umask: spec.submitter.umask.unwrap_or(machine.umask),
            ulimits: if self.starts_runner_directly() { self.ulimits(machine) } else { Ulimits::new() },
            process: self.process_attributes().filter(|_| self.starts_runner_directly()).cloned(),
            app: spec.app,
            module_name: spec.module_name.clone(),
            module_names: spec.module_names.clone(),
            has_sink: spec.sink_module.is_some(),
            run: launch.run.clone(),
            spliced: launch.spliced.clone(),
            files: launch.files.clone(),
            line: launch.line.clone(),
            seq: spec.seq,
            key: self.key(image, code_dir.as_deref()),
            code_dir,
            stray_script: launch.stray_script.clone(),
            hook_dirs: match self.runtime {
                // The code directory is the lender's, and so are its hooks.
                _ if spec.submitter.container.is_some() => Vec::new(),
                Runtime::Host => code.map(PathBuf::from).into_iter().chain([shared_code]).collect(),
                _ => vec![inside::CODE.into(), inside::SHARED_CODE.into()],
            },
            environment: self.environment(machine, &paths),
            paths,
            task_timeout: launch.task_max_seconds.filter(|&limit| limit > 0.0).map(seconds),
            grace: self.grace(),
            kills_background: launch.kills_background,
            is_in_job: machine.has_time_limit,
            keeps_failed_files: launch.options.reserved_on_exit || work_dir_is_a_volume,
            output: launch.output.clone(),
            log: launch.log.clone(),
            activate: launch.activate.clone(),
            batch_atomic: launch.batch_atomic,
            resident: launch.resident.map(|most| most as usize),
            service: spec.service.clone(),
            resource_limits,
            checkpoints: self.checkpoints_dir(machine),
        };
        Ok(Launch { command, config, limits })
    }

    fn plain_command(&self, machine: &Machine, dir: &SlotDir) -> anyhow::Result<Command> {
        let words = self
            .template
            .fill(&Substitutions { runner: machine.tools.runner_on_host(), ..Substitutions::default() })?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_clear();
        if self.starts_runner_directly() {
            command.envs(AGENT_BASICS.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        } else {
            // A launch command starts as in the submitter's shell, so that what it changes holds for the tasks.
            command.envs(self.inherited_variables().into_iter().map(|(name, value)| (name.0, value.0)));
            command.env("PATH", search_path(&self.spec));
            let (ulimits, set_attributes) = (self.ulimits(machine), self.process_attributes().map(attribute_setter));
            let prepare = move || {
                set_ulimits(&ulimits);
                set_attributes.iter().for_each(|set_attributes| set_attributes());
                Ok(())
            };
            // SAFETY: it makes only system calls.
            unsafe { command.pre_exec(prepare) };
        }
        command.env(SLOT_DIR_VARIABLE, &dir.path);
        Ok(command)
    }

    fn command(&self, machine: &Machine, dir: &SlotDir, mounts: &[Mount], image: &Image) -> anyhow::Result<Command> {
        let Runtime::Container { engine, .. } = &self.runtime else {
            return self.plain_command(machine, dir);
        };
        let words = self.template.fill(&Substitutions {
            // All other variables reach the runner through its socket, which keeps secrets out of argv.
            envs: vec!["--env".into(), format!("{SLOT_DIR_VARIABLE}={}", inside::SLOT_DIR)],
            volumes: layout::with_nameable_sources(mounts, dir)?
                .iter()
                .flat_map(|mount| engine.mount_words(mount))
                .collect(),
            options: [
                engine.run_options(&self.template, dir.mark(), self.spec.launch.options.reserved_on_exit),
                if image.engine_is_podman && self.spec.launch.command.is_none() {
                    podman_options()
                } else {
                    Vec::new()
                },
                self.limit_options(image),
                self.device_options(machine, image),
                Vec::from_iter(image.must_be_unpacked.then(|| "--unsquash".into())),
            ]
            .concat(),
            image: image.name.clone(),
            runner: machine.tools.runner_in_container(),
            has_entry_point: engine.dialect == Dialect::Docker,
        })?;
        let mut command = engine.command(&words);
        command.process_group(0);
        if let Some(path) = &dir.record.engine_dir {
            command.envs(TEMPORARY_DIR_VARIABLES.map(|name| (name, path)));
        }
        Ok(command)
    }

    fn limits(&self, paths: &SlotPaths) -> anyhow::Result<DiskLimits> {
        let bytes = |gb: f64| (gb * f64::from(1 << 30)).round() as u64;
        let base = if self.is_plain() { self.working_dir() } else { Path::new(&self.spec.data_root) };
        let work_out = |kind, limit: &SpaceLimit| {
            let text = expand(&self.spec, &limit.gb)?;
            let gb = text.trim().parse::<f64>().ok().filter(|gb| *gb >= 0.0);
            let named = PathBuf::from(expand(&self.spec, &limit.dir)?);
            let dir = paths.to_host.on_host(&named).unwrap_or_else(|| base.join(named));
            Ok(Limit { kind, dir, bytes: bytes(gb.with_context(|| format!("`{text}` is not a number of GiB"))?) })
        };
        let all = |kind, limits: &[SpaceLimit]| -> anyhow::Result<Vec<_>> {
            limits.iter().map(|limit| work_out(kind, limit)).collect()
        };
        let disk = &self.spec.launch.disk;
        let mut limits = all(LimitKind::Quota, &disk.dir_quota).context("dir_quota_gb")?;
        limits.extend(all(LimitKind::KeptFree, &disk.free_space).context("free_space_gb")?);
        limits.retain(|limit| limit.bytes > 0);
        Ok(DiskLimits { limits, task_bytes: bytes(disk.task_disk_gb) })
    }
}
