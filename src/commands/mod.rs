//! The commands, one family a file.
//!
//! Scripts call `scalebox` once or more per task, so every enum of subcommands is `defer`red: clap builds only the
//! command that was typed. Help texts stand on the variants; a doc comment on an argument type would replace them.

mod agent;
mod app;
mod app_graph;
mod app_output;
mod app_source;
mod backup;
mod cache;
mod capacity;
mod cluster;
mod dashboard;
mod doctor;
mod dry_run;
mod event;
mod executor;
mod gang;
mod generate;
mod host;
mod inheritance;
mod init;
mod interrupt;
mod live;
mod module;
pub mod parallel;
mod provision;
mod prune;
mod queue;
mod quota;
mod reach;
mod remote;
mod report;
mod run;
mod run_lines;
mod run_words;
mod semaphore;
mod server;
mod shortcut;
mod slot;
mod status;
mod suspend;
mod task;
mod task_add;
mod task_logs;
mod update;
mod variable;
mod vtask;
mod wait;

use crate::context::{CommonOptions, Context};
use anyhow::Result;
use scalebox_protocol::Scope;
use std::time::Duration;

/// The part of a help page that shows a command in use.
macro_rules! example {
    ($($line:literal),+) => { concat!("Example:", $("\n  ", $line),+) };
}
pub(crate) use example;

/// Runs huge numbers of script and container tasks as streaming pipelines
#[derive(clap::Parser)]
#[command(name = "scalebox", version, after_help = example!(
    "find . -type f | scalebox run --wait -- sha256sum {} > sums.txt",
    "scalebox run --wait path/to/app"
))]
pub struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: CommonOptions,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
enum Command {
    /// Start an app, or run a command once for every line of input
    #[command(after_help = run::EXAMPLE)]
    Run(Box<run::Run>),
    #[command(about = parallel::ABOUT, after_help = parallel::EXAMPLE)]
    Parallel(Box<parallel::Parallel>),
    /// Write a small app to start from
    #[command(after_help = example!("scalebox init hello"))]
    Init(init::Init),
    /// Report every error and warning in an app or cluster file
    #[command(after_help = example!("scalebox validate -e prod.env path/to/app"))]
    Validate(app_source::Validate),
    /// Show the server, its hosts and its tasks
    #[command(after_help = example!("scalebox status --json | jq .server.pid"))]
    Status,
    /// Say why work waits
    #[command(after_help = example!("scalebox explain --app-id 3 --module reduce"))]
    Explain(status::Explain),
    /// Say what will work on this machine, or try a cluster's batch system
    #[command(after_help = example!("scalebox doctor", "scalebox doctor --cluster hpc"))]
    Doctor(doctor::Doctor),
    /// Find the fewest hosts and moves that hold a list of requests
    #[command(after_help = example!("scalebox plan --hosts hosts.csv --requests requests.csv --out plan.csv"))]
    Plan(scalebox_capacity::plan::Args),
    /// Feed a list of requests through the scheduler, and compare policies
    #[command(after_help = example!("scalebox simulate --hosts hosts.csv --requests requests.csv --fail zone=a@600"))]
    Simulate(scalebox_capacity::simulate::Args),
    /// Print the address of the live dashboard
    #[command(after_help = example!("scalebox dashboard --port 8070"))]
    Dashboard(dashboard::Dashboard),
    /// List, watch, pause, change and delete apps
    #[command(after_help = example!("scalebox app wait --app-id 3"))]
    App(Family<app::Command>),
    /// Add, list, inspect, retry and cancel tasks
    #[command(after_help = example!("scalebox task list --status failed"))]
    Task(Family<task::Command>),
    /// Follow work items on their trip through several modules
    #[command(after_help = example!("scalebox vtask list --status failed"))]
    Vtask(vtask::Vtask),
    /// In a task of a gang: run a command in another member's slot
    #[command(after_help = example!("scalebox gang exec member-1 ./worker --join $MASTER_ADDR"))]
    Gang(Family<gang::Command>),
    /// Show an app's modules
    #[command(after_help = example!("scalebox module show reduce"))]
    Module(Family<module::Command>),
    /// Show and recover slots
    #[command(after_help = example!("scalebox slot list --module reduce"))]
    Slot(Family<slot::Command>),
    /// Show, drain and change hosts
    #[command(after_help = example!("scalebox host drain n7"))]
    Host(Family<host::Command>),
    /// Declare and show clusters
    #[command(after_help = example!("scalebox cluster create cluster.yaml"))]
    Cluster(Family<cluster::Command>),
    /// Limit what a project's slots may claim
    #[command(after_help = example!("scalebox quota set survey cpu=64 mem_gb=256"))]
    Quota(Family<quota::Command>),
    /// Forget the results that later runs would reuse
    #[command(after_help = example!("scalebox cache clear ."))]
    Cache(Family<cache::Command>),
    /// Add and list events
    #[command(after_help = example!("scalebox event list --app-id 3"))]
    Event(Family<event::Command>),
    /// An app's counters
    #[command(after_help = example!("scalebox semaphore decrement parts:$1"))]
    Semaphore(Scoped<semaphore::Command>),
    /// The smallest or largest of a group of counters
    #[command(after_help = example!("scalebox semagroup increment load:"))]
    Semagroup(Scoped<semaphore::GroupCommand>),
    /// An app's named texts
    #[command(after_help = example!("scalebox variable set stage calibrate"))]
    Variable(Scoped<variable::Command>),
    /// Named texts that all apps share
    #[command(after_help = example!("scalebox global set pipeline_version 20260411"))]
    Global(Family<variable::Command>),
    /// Priority queues that all apps share
    #[command(after_help = example!("scalebox queue push disks /data/d3 5"))]
    Queue(Family<queue::Command>),
    /// Start and stop the server
    #[command(after_help = example!("scalebox server start --listen 0.0.0.0:7070"))]
    Server(Family<server::Command>),
    /// Join this machine to a server as a host
    #[command(after_help = example!("scalebox agent --join-file token.txt --name n7 --label rack=2"))]
    Agent(agent::Agent),
    /// Create, list and revoke tokens
    #[command(after_help = example!("scalebox token create --role agent"))]
    Token(Family<server::TokenCommand>),
    /// What Python's `Executor` runs
    #[command(hide = true, after_help = example!("scalebox executor get --app-id 3 c0ffee > value"))]
    Executor(Family<executor::Command>),
    /// Make shell completions, manual pages or the JSON Schema of app files
    #[command(after_help = example!("scalebox generate completions zsh"))]
    Generate(Family<generate::Command>),
    #[command(hide = true)]
    Version,
}

#[derive(clap::Args)]
#[command(subcommand_required = true, arg_required_else_help = true)]
struct Family<C: clap::Subcommand> {
    #[command(subcommand)]
    command: C,
}

#[derive(clap::Args)]
#[command(subcommand_required = true, arg_required_else_help = true)]
struct Scoped<C: clap::Subcommand> {
    #[command(subcommand)]
    command: C,
    /// Use this vtask's own names, not the app's
    #[arg(long, global = true, value_name = "ID")]
    vtask_id: Option<scalebox_model::VtaskId>,
}

/// Whose semaphores or variables a command means. The app is looked up only once it is known whether to change it.
#[derive(Clone, Copy)]
enum Owner {
    App,
    Known(Scope),
}

impl<C: clap::Subcommand> Scoped<C> {
    fn owner(&self) -> Owner {
        self.vtask_id.map_or(Owner::App, |vtask| Owner::Known(Scope::Vtask(vtask)))
    }
}

impl Owner {
    fn to_read(self, context: &mut Context) -> Result<Scope> {
        match self {
            Self::App => context.app_or_newest().map(Scope::App),
            Self::Known(scope) => Ok(scope),
        }
    }

    fn to_change(self, context: &mut Context) -> Result<Scope> {
        match self {
            Self::App => context.app().map(Scope::App),
            Self::Known(scope) => Ok(scope),
        }
    }
}

impl Command {
    /// Whether its `-e` fills the `${NAME}`s of a file.
    fn reads_env_files(&self) -> bool {
        matches!(
            self,
            Self::Run(_)
                | Self::Validate(_)
                | Self::App(Family { command: app::Command::Run(_) | app::Command::Update(_) })
                | Self::Cluster(Family { command: cluster::Command::Create { .. } })
        )
    }
}

impl CommandLine {
    pub fn execute(self) -> Result<()> {
        if !self.options.env_file.is_empty() && !self.command.reads_env_files() {
            app_source::supply_variables(self.options.env_file.clone())?;
        }
        let context = &mut Context::new(self.options);
        self.command.check_reach(context)?;
        match self.command {
            Command::Run(run) => run.execute(context),
            Command::Version => {
                crate::output::write(<Self as clap::CommandFactory>::command().render_version().as_bytes())
            }
            Command::Parallel(parallel) => parallel.execute(context),
            Command::Init(init) => init.execute(),
            Command::Generate(family) => family.command.execute(),
            Command::Validate(validate) => validate.execute(),
            Command::Status => status::status(context),
            Command::Explain(explain) => explain.execute(context),
            Command::Doctor(doctor) => doctor.execute(context),
            Command::Plan(args) => capacity::plan(&args, context),
            Command::Simulate(args) => capacity::simulate(&args, context),
            Command::Dashboard(dashboard) => dashboard.execute(context),
            Command::App(family) => family.command.execute(context),
            Command::Task(family) => family.command.execute(context),
            Command::Vtask(vtask) => vtask.execute(context),
            Command::Gang(family) => family.command.execute(context),
            Command::Module(family) => family.command.execute(context),
            Command::Slot(family) => family.command.execute(context),
            Command::Host(family) => family.command.execute(context),
            Command::Cluster(family) => family.command.execute(context),
            Command::Quota(family) => family.command.execute(context),
            Command::Cache(family) => family.command.execute(context),
            Command::Event(family) => family.command.execute(context),
            Command::Semaphore(scoped) => semaphore::execute(scoped.owner(), scoped.command, context),
            Command::Semagroup(scoped) => semaphore::execute_group(scoped.owner(), scoped.command, context),
            Command::Variable(scoped) => variable::execute(scoped.owner(), scoped.command, context),
            Command::Global(family) => variable::execute(Owner::Known(Scope::Server), family.command, context),
            Command::Queue(family) => family.command.execute(context),
            Command::Server(family) => family.command.execute(context),
            Command::Executor(family) => family.command.execute(context),
            Command::Agent(agent) => agent.execute(),
            Command::Token(family) => family.command.execute(context),
        }
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    const A_CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
    let seconds = text.parse().ok().filter(|seconds| (0.0..=A_CENTURY).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "it must be a number of seconds, from 0 to a century".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    fn visit(command: &clap::Command, path: &str, check: &mut impl FnMut(&clap::Command, &str)) {
        check(command, path);
        for child in command.get_subcommands().filter(|child| child.get_name() != "help" && !child.is_hide_set()) {
            visit(child, &format!("{path} {}", child.get_name()), check);
        }
    }

    fn every_command(mut check: impl FnMut(&clap::Command, &str)) {
        let mut root = CommandLine::command();
        root.build();
        visit(&root, "scalebox", &mut check);
    }

    #[test]
    fn the_manual_has_every_command() {
        let manual = include_str!("../../docs/cli.md");
        every_command(|command, path| {
            let name = path.trim_start_matches("scalebox ");
            assert!(command.has_subcommands() || manual.contains(&format!("`{name}")), "docs/cli.md lacks `{name}`");
        });
    }

    #[test]
    fn every_help_page_has_an_example_that_parses() {
        every_command(|command, path| {
            let examples = command.get_after_help().unwrap_or_else(|| panic!("`{path}` has no example")).to_string();
            for example in examples.lines().skip(1) {
                let words = shlex::split(example).unwrap().into_iter().skip_while(|word| word != "scalebox");
                let words = words.take_while(|word| !["|", ">", "<"].contains(&word.as_str()));
                if let Err(error) = <CommandLine as clap::Parser>::try_parse_from(words) {
                    panic!("`{example}`: {error}");
                }
            }
        });
    }
}
