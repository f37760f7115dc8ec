//! A module's run script and hooks: where they are, and the arguments and variables that they get.

use super::activation::Activation;
use super::checkpoints::Checkpoints;
use super::environment::{TaskVariables, slot_variables};
use super::gang;
use super::job_line::JobLine;
use super::pipes::Pipes;
use super::script::{Script, shell};
use super::shell_line::{ShellLine, ShellLists, is_bash};
use super::slot::Prepared;
use super::spawn::{Spawner, variable};
use super::task_words;
use crate::files::find_program;
use crate::wire::{RunnerConfig, vtask_path};
use scalebox_model::{Outcome, Quoting, Run, headers_json, words};
use scalebox_protocol::{Assignment, GangMember};
use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

const SPLICE_ADVICE: &str = "which the shell would read as code where {} is part of its -c text. Pass the body as an \
    argument, as in `sh -c 'cmd \"$1\"' sh {}`, or use no shell: `cmd {}`. To run each body as code, write `sh -c {}`";

words! {
    pub enum Hook {
        Activate = "activate",
        Setup = "setup.sh",
        Check = "check.sh",
        Teardown = "teardown.sh",
    }
}

impl Hook {
    /// None for one that is no script.
    fn variable(self) -> Option<&'static str> {
        match self {
            Self::Activate => None,
            Self::Setup => Some("ACTION_SETUP"),
            Self::Check => Some("ACTION_CHECK"),
            Self::Teardown => Some("ACTION_TEARDOWN"),
        }
    }
}

enum Arguments {
    /// These words, then the body and the headers.
    Leading(Vec<OsString>),
    /// The whole command, in which `{}` is the body.
    Template(Vec<String>),
}

pub struct Programs {
    run: Option<(Script, Arguments)>,
    /// Set where `run` is a shell line.
    pub shell_line: Option<ShellLine>,
    shell_lists: Option<ShellLists>,
    spliced: Vec<Quoting>,
    takes_path_forms: bool,
    job_line: Option<JobLine>,
    ready: Option<(Script, Arguments)>,
    pub checkpoints: Option<Checkpoints>,
    hooks: BTreeMap<Hook, Script>,
    /// Until it has run.
    activation: Option<Activation>,
    for_tasks: Spawner,
    for_hooks: Spawner,
    search_path: OsString,
    task_variables: TaskVariables,
    /// The same variables, all empty.
    with_no_task: Vec<CString>,
    apps_dir: PathBuf,
    slot_dir: PathBuf,
}

impl Programs {
    pub fn find(config: &RunnerConfig, pipes: &Pipes) -> io::Result<Self> {
        let environment = slot_variables(&config.environment, &config.paths.start_dir);
        let search_path = environment[OsStr::new("PATH")].clone();
        let look_up = |variable: &str, file: &str| {
            // A link that leads nowhere counts, so that its tasks fail and are not forwarded.
            let in_hook_dirs = |name: &OsStr| {
                config.hook_dirs.iter().map(|dir| dir.join(name)).find(|path| path.symlink_metadata().is_ok())
            };
            match environment.get(OsStr::new(variable)).filter(|name| !name.is_empty()) {
                Some(name) => Some(in_hook_dirs(name).or(find_program(name, &search_path)).unwrap_or(name.into())),
                None => in_hook_dirs(file.as_ref()),
            }
            .map(Script::new)
        };
        let shell = shell(&search_path);
        let in_shell = |line: &ShellLine| {
            let words = ["-c", &line.code, &config.module_name].map(OsString::from);
            (Script::new(&shell), Arguments::Leading(words.into()))
        };
        let as_list = |words: &[String], find: &dyn Fn(&str) -> PathBuf| {
            words.first().map(|name| (Script::new(find(name)), Arguments::Template(words.into())))
        };
        let mut shell_line = None;
        let run = match &config.run {
            Some(Run::Shell(line)) => Some(in_shell(shell_line.insert(ShellLine::new(
                line,
                &shell,
                &config.module_name,
                &config.paths.slot_dir,
            )?))),
            Some(Run::Argv(words)) => as_list(words, &|name| name.into()),
            None => look_up("ACTION_RUN", "run.sh").map(|script| (script, Arguments::Leading(Vec::new()))),
        };
        let beside_hooks = |name: &str| {
            config.hook_dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file()).unwrap_or(name.into())
        };
        let hooks: BTreeMap<_, _> =
            Hook::ALL.iter().filter_map(|&hook| Some((hook, look_up(hook.variable()?, hook.word())?))).collect();
        if let Some(dir) = config.code_dir.as_ref().filter(|_| config.run.is_none()) {
            let refuse = |cause: String| io::Error::other(format!("the code in {} {cause}", dir.display()));
            rustix::fs::access(dir, rustix::fs::Access::EXEC_OK)
                .map_err(|error| refuse(format!("cannot be read: {error}")))?;
            if let (None, Some(script)) = (&run, &config.stray_script) {
                return Err(refuse(format!("has {script} but no run.sh, and the image has no run script either")));
            }
            if run.is_none() && hooks.is_empty() {
                return Err(refuse("has no run.sh and no hook".into()));
            }
        }
        let task_variables = TaskVariables::new(&config.environment);
        Ok(Self {
            run,
            shell_line,
            shell_lists: match &config.run {
                Some(Run::Shell(line)) => ShellLists::find(line, config.files.list_names(), is_bash(&shell)),
                _ => None,
            },
            takes_path_forms: config.files.takes_path_forms,
            spliced: config.spliced.clone(),
            job_line: JobLine::of(config),
            ready: config.service.as_ref().and_then(|service| match service.ready.as_ref()? {
                Run::Shell(line) => Some(in_shell(&ShellLine::untraced(line, &shell))),
                Run::Argv(words) => as_list(words, &beside_hooks),
            }),
            checkpoints: config.checkpoints.as_ref().map(|parent| Checkpoints::new(parent, config.mark)),
            hooks,
            activation: Activation::of(config, &shell, &environment),
            for_tasks: Spawner::new(&environment, pipes.stdout.writer(), pipes.stderr.writer())?,
            for_hooks: Spawner::new(&environment, pipes.hooks.writer(), pipes.hooks.writer())?,
            search_path,
            with_no_task: task_variables.with_values(Default::default())?,
            task_variables,
            apps_dir: config.paths.apps_dir.clone(),
            slot_dir: config.paths.slot_dir.clone(),
        })
    }

    pub fn has_run(&self) -> bool {
        self.run.is_some()
    }

    pub fn has(&self, hook: Hook) -> bool {
        self.hooks.contains_key(&hook) || hook == Hook::Activate && self.activation.is_some()
    }

    /// Call it once `activate` has succeeded.
    pub fn adopt_activation(&mut self) -> Result<(), String> {
        let variables = self.activation.take().expect("it has just run").variables()?;
        self.search_path.clone_from(&variables[OsStr::new("PATH")]);
        let mut spawners = [&mut self.for_tasks, &mut self.for_hooks].into_iter();
        spawners.try_for_each(|spawner| spawner.set_environment(&variables)).map_err(|error| error.to_string())
    }

    /// Call it after each run of the run script. For a shell line, it names the command that has failed.
    pub fn shell_failure(&mut self, outcome: Outcome, stderr: &[u8]) -> Option<(Outcome, String)> {
        self.shell_line.as_mut()?.failure(outcome, stderr)
    }

    fn prelude(&self) -> Option<CString> {
        self.shell_line.as_ref()?.prelude.clone()
    }

    /// `port` is for a member of a gang.
    pub fn start_task(&mut self, task: &Assignment, prepared: &Prepared, port: u16) -> Result<libc::pid_t, String> {
        let check = |value: &[u8]| match self.spliced.iter().find_map(|quoting| quoting.first_special(value)) {
            Some(special) => Err(format!("the body holds {special:?}, {SPLICE_ADVICE}")),
            None => Ok(()),
        };
        let job_argv = match &self.job_line {
            Some(line) => Some(line.argv(task, check)?),
            None => check(&task.body.0).map(|()| None)?,
        };
        let mut variables = self.task_variables(task)?;
        variables.extend(self.job_line.iter().flat_map(|line| line.variables(task)));
        if let Some(member) = &task.gang {
            let own = self.gang_variables(member, port).map_err(|error| format!("cannot join its gang: {error}"))?;
            variables.extend(own);
        }
        variables.extend(task_words::variables(task, prepared).map_err(|error| error.to_string())?);
        if let Some(seconds) = task.max_ms.map(|time| (time as f64 / 1e3).to_string()) {
            let names = ["TASK_MAX_SECONDS", "TASK_TIMEOUT_SECONDS"];
            variables.extend(names.iter().filter_map(|name| variable(name.as_ref(), seconds.as_ref()).ok()));
        }
        if task.gang.as_deref().is_some_and(gang::serves_first) {
            let words = gang::SERVE.map(OsStr::new);
            return Script::new(words[0]).start(&self.for_tasks, &self.search_path, &words[1..], &variables);
        }
        variables.extend(self.prelude());
        if let Some(path) = task.vtask_dir.map(|dir| vtask_path(&self.apps_dir, dir)) {
            std::fs::create_dir_all(&path).map_err(|error| format!("cannot make {}: {error}", path.display()))?;
        }
        self.checkpoints.iter_mut().try_for_each(|checkpoints| checkpoints.open(task.task))?;
        let (script, arguments) = self.run.as_mut().expect("only a module with a run script starts tasks");
        let words = match arguments {
            Arguments::Leading(words) => {
                let mut words = Vec::from_iter(words.iter().cloned().chain(body_and_headers(task)));
                if let Some((lists, line)) = self.shell_lists.as_ref().zip(self.shell_line.as_ref()) {
                    let with_lists = task_words::shell_code(lists, &line.code, prepared, &self.slot_dir);
                    let (code, assignments) =
                        with_lists.map_err(|error| format!("cannot pass on the lists: {error}"))?;
                    words[1] = code;
                    variables.push(assignments);
                }
                words
            }
            Arguments::Template(words) => {
                let argv =
                    job_argv.map_or_else(|| task_words::argv(words, self.takes_path_forms, task, prepared), Ok)?;
                let mut words = argv.into_iter();
                if let Some(name) = words.next().filter(|name| name != script.name()) {
                    *script = Script::new(name);
                }
                words.collect()
            }
        };
        let words: Vec<&OsStr> = words.iter().map(OsString::as_os_str).collect();
        script.start(&self.for_tasks, &self.search_path, &words, &variables)
    }

    fn gang_variables(&self, member: &GangMember, port: u16) -> io::Result<Vec<CString>> {
        let defaults = gang::defaults(member).filter(|(name, _)| !self.for_tasks.has_variable(name));
        let all = gang::variables(member, port, &self.slot_dir)?
            .into_iter()
            .chain(defaults.map(|(a, b)| (a.into(), b.into())));
        all.map(|(name, value)| variable(name.as_ref(), value.as_ref())).collect()
    }

    /// A resident script gets no body and no headers, and so `{}` is left as it is.
    pub fn start_resident(
        &mut self,
        config: &RunnerConfig,
        descriptors: [std::os::fd::BorrowedFd; 4],
    ) -> Result<libc::pid_t, String> {
        let prelude = self.prelude();
        let program = self.run.as_mut().expect("only a module with a run script is resident");
        let spawner = self.for_tasks.redirected(descriptors);
        let most = variable("SCALEBOX_RESIDENT".as_ref(), config.resident.unwrap_or(1).to_string().as_ref());
        let checkpoints = config.checkpoints.iter().map(|parent| variable("CHECKPOINTS_DIR".as_ref(), parent.as_ref()));
        let variables: Vec<_> = checkpoints
            .chain([most])
            .chain(prelude.map(Ok))
            .collect::<io::Result<_>>()
            .map_err(|error| error.to_string())?;
        start_with_no_task(program, &spawner, &self.search_path, &[&self.with_no_task[..], &variables].concat())
    }

    pub fn start_service(&mut self) -> Result<libc::pid_t, String> {
        let prelude = self.prelude();
        let program = self.run.as_mut().ok_or("the module has no `run` and no run.sh")?;
        start_with_no_task(
            program,
            &self.for_hooks,
            &self.search_path,
            &[&self.with_no_task, prelude.as_slice()].concat(),
        )
    }

    pub fn start_probe(&mut self) -> Result<libc::pid_t, String> {
        let program = self.ready.as_mut().ok_or("`ready` names no program")?;
        start_with_no_task(program, &self.for_hooks, &self.search_path, &self.with_no_task)
    }

    /// `check.sh` also learns of the task that waits.
    pub fn start_hook(&mut self, hook: Hook, task: Option<&Assignment>) -> Result<libc::pid_t, String> {
        if let Some(activation) = self.activation.as_ref().filter(|_| hook == Hook::Activate) {
            let code = activation.prepare().map_err(|error| format!("cannot start {hook}: {error}"))?;
            let words = ["-c", &code, hook.word()].map(OsStr::new);
            return Script::new(&activation.shell).start(&self.for_hooks, &self.search_path, &words, &[]);
        }
        let variables = task.map_or_else(|| Ok(self.with_no_task.clone()), |task| self.task_variables(task))?;
        let words = task.map(body_and_headers);
        let words: Vec<&OsStr> = words.iter().flatten().map(OsString::as_os_str).collect();
        let script = self.hooks.get_mut(&hook).expect("only a hook that exists is started");
        script.start(&self.for_hooks, &self.search_path, &words, &variables)
    }

    fn task_variables(&self, task: &Assignment) -> Result<Vec<CString>, String> {
        let header = |name| task.headers.get(name).map(OsString::from).unwrap_or_default();
        let values = [
            task.task.to_string().into(),
            task.number.to_string().into(),
            header("from_module"),
            header("from_ip"),
            task.vtask_dir.map(|dir| vtask_path(&self.apps_dir, dir)).unwrap_or_default().into(),
            self.checkpoints.as_ref().map(|checkpoints| checkpoints.path(task.task)).unwrap_or_default().into(),
        ];
        self.task_variables.with_values(values).map_err(|error| error.to_string())
    }
}

fn start_with_no_task(
    (script, arguments): &mut (Script, Arguments),
    spawner: &Spawner,
    search_path: &OsStr,
    variables: &[CString],
) -> Result<libc::pid_t, String> {
    let words: Vec<&OsStr> = match arguments {
        Arguments::Leading(words) => words.iter().map(OsString::as_os_str).collect(),
        Arguments::Template(words) => words[1..].iter().map(OsStr::new).collect(),
    };
    script.start(spawner, search_path, &words, variables)
}

fn body_and_headers(task: &Assignment) -> [OsString; 2] {
    [OsString::from_vec(task.body.0.clone()), headers_json(&task.headers).into()]
}
