//! `run`: create an app, feed it its start tasks, and perhaps see it through.

use super::app_output::Outputs;
use super::app_source::{FileOptions, Server, names_an_app, source_here};
use super::interrupt::{self, Interrupts};
use super::run_lines::{LineOptions, Lines};
use super::run_words::{check_is_no_mistyped_app, is_body_after_dashes};
use super::suspend::Suspends;
use super::wait::Watch;
use super::{cluster, example, seconds};
use crate::batches::Batches;
use crate::client::Client;
use crate::context::Context;
use crate::exit::Exit;
use crate::graph_input::{ranked, read_graph};
use crate::input::{self, Input, Syntax};
use crate::new_tasks::{TaskOptions, Template};
use crate::output::{self, PipeClosed};
use crate::progress;
use anyhow::{Context as _, Result, bail, ensure};
use scalebox_appfile::{AppFile, AppSource, CodeApp, CommandApp, DEFAULT_APP_FILE, Plan};
use scalebox_model::{AppId, AppSpec, InputId, LineSyntax, MaxFailures, NewTask, RetryRules};
use scalebox_protocol::{Added, OutputFilter, UsualSecondsOf, ask};
use std::ffi::OsString;
use std::time::{Duration, Instant};

pub const EXAMPLE: &str = example!(
    "find . -type f | scalebox run --wait -- sha256sum {} > sums.txt",
    "ls *.fits | scalebox run -e prod.env path/to/app",
    "scalebox run --wait git+https://example.org/survey.git@v2 night-7"
);

#[derive(clap::Args)]
pub struct Run {
    /// The app's directory, .yaml file or git address [default: app.yaml], then a start task's body
    #[arg(value_name = "DIR|FILE] [BODY", allow_negative_numbers = true)]
    words: Vec<OsString>,
    /// Run this for every line of input; {} is the line, which goes last if there is no {}
    #[arg(last = true, value_name = "CMD", conflicts_with = "CodeOptions")]
    command: Vec<String>,
    #[command(flatten)]
    files: FileOptions,
    /// Show progress until the app has nothing left to do; with a CMD, print each task's output
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long, with exit code 124; the app goes on
    #[arg(long, value_name = "SECONDS", requires = "wait", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Pause a module once this many of its tasks have failed for good
    #[arg(long, value_name = "N|N%")]
    max_failures: Option<MaxFailures>,
    /// List the tasks that would run and why, and change nothing
    #[arg(long, conflicts_with = "graph")]
    dry_run: bool,
    /// Run this module's tasks even if they are up to date, and replace their outputs whoever made them
    #[arg(long, value_name = "MODULE", value_delimiter = ',', conflicts_with = "command")]
    force: Vec<String>,
    /// The same for every module
    #[arg(long, conflicts_with = "command")]
    force_all: bool,
    /// The app's name
    #[arg(long, value_name = "NAME")]
    app_name: Option<String>,
    /// The cluster to run on, in place of the app file's [default: local]
    #[arg(alias = "app-cluster", long, value_name = "NAME", value_parser = super::agent::name)]
    cluster: Option<String>,
    /// The module that gets the start tasks; then no line names one [default: the router or the first module]
    #[arg(long, value_name = "MODULE", conflicts_with = "command", help_heading = "Start tasks")]
    sink_module: Option<String>,
    #[command(flatten, next_help_heading = "Start tasks")]
    tasks: TaskOptions,
    #[command(flatten, next_help_heading = "With a CMD")]
    per_command: CommandOptions,
    #[command(flatten)]
    lines: LineOptions,
    #[arg(skip)]
    syntax: LineSyntax,
    #[command(flatten, next_help_heading = "With no app file")]
    code: CodeOptions,
}

#[derive(clap::Args)]
#[group(requires = "command")]
struct CommandOptions {
    /// Run this many at once [default: as many as there are free CPUs]
    #[arg(long, value_name = "N")]
    slots: Option<u32>,
    /// Exit codes that earn more runs: 91 earns one, 92:3 three, and * stands for any other
    #[arg(long, value_name = "RULES")]
    retry: Option<RetryRules>,
    /// End a task after this long, with code 124
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    task_max_seconds: Option<Duration>,
    /// With no, record a success without waiting until what the task wrote is on disk [default: yes]
    #[arg(long, value_name = "yes|no", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    sync_outputs: Option<bool>,
    /// Print outputs in the order of the input
    #[arg(long, short = 'k')]
    keep_order: bool,
}

impl CommandOptions {
    fn are_unset(&self) -> bool {
        self.slots.is_none() && self.retry.is_none() && self.task_max_seconds.is_none() && !self.keep_order
    }
}

#[derive(clap::Args)]
struct CodeOptions {
    /// The module's image [default: the stock image]
    #[arg(long, value_name = "IMAGE")]
    image_name: Option<String>,
    /// The module's code [default: ./code]
    #[arg(long, value_name = "DIR")]
    code_path: Option<String>,
    /// The module's slots [default: h0]
    #[arg(long, value_name = "PATTERN[:COUNT]")]
    slot_regex: Option<String>,
    /// The router's image [default: the stock image]
    #[arg(long, value_name = "IMAGE")]
    mr_image_name: Option<String>,
    /// The router's code [default: ./mr-code]
    #[arg(long, value_name = "DIR")]
    mr_code_path: Option<String>,
    /// Print the app file that these options stand for, and create nothing
    #[arg(long)]
    print_yaml: bool,
}

/// An app that exists, and what is left of its input.
struct Created {
    app: AppId,
    added: Added,
    rest: Option<(Vec<Rest>, InputId)>,
}

/// The start tasks that do not come with the request that creates the app.
enum Rest {
    Lines(Box<Input>),
    Listed(Batches),
}

impl Run {
    pub fn execute(mut self, context: &mut Context) -> Result<()> {
        let started = Instant::now();
        self.words.retain(|word| !self.tasks.claims(word));
        self.files.chosen_cluster.clone_from(&self.cluster);
        let (source, body) = self.source_and_body()?;
        if self.code.print_yaml {
            return self.print_yaml(source);
        }
        let lines = self.lines.open(&mut self.command, &mut self.tasks, self.dry_run)?;
        ensure!(lines.is_none() || body.is_none(), "give the command its input through a pipe, or after `:::`");
        self.syntax = lines.as_ref().map(|lines| lines.syntax.clone()).unwrap_or_default();
        self.per_command.slots = self.lines.slots(self.cluster.is_some())?.or(self.per_command.slots);
        let AppFile { app, start_tasks, plan, clusters } = self.read(source)?;
        let Some(mut spec) = app else {
            ensure!(!self.dry_run, "the file has no `modules`, so it runs nothing");
            let wants_an_app = body.is_some() || self.tasks.task_file.is_some() || self.cluster.is_some() || self.wait;
            ensure!(!wants_an_app, "the file has no `modules`, so it runs nothing; `scalebox cluster create` reads it");
            return cluster::create(clusters, false, context);
        };
        spec.invocation.forced = self.forced_modules(&spec)?;
        if self.dry_run {
            return match lines {
                Some(lines) => lines.print_commands(&spec.modules[0].launch, self.lines.tag),
                None => super::dry_run::list(&spec, &plan, &self.tasks.template()?.headers, context),
            };
        }
        let (tasks, input) = self.start_tasks(&spec, start_tasks, plan, body, lines, &mut context.client)?;
        crate::left_out::note_unsplit_body(&spec, &tasks);
        cluster::create(clusters, true, context)?;
        let keys = if self.wait { Some((Interrupts::catch()?, Suspends::catch()?)) } else { None };
        let created = create(spec, tasks, input, context)?;
        let (app, is_filter) = (created.app, self.wait && !self.command.is_empty());
        let announcement = serde_json::json!({"app_id": app});
        if is_filter {
            output::note(announcement);
        } else if let Err(error) = output::line(announcement)
            && !error.is::<PipeClosed>()
        {
            return Err(error);
        }
        let Some((interrupts, suspends)) = keys else { return created.feed(&mut context.client) };
        interrupts.stop_app_on_one(app, is_filter, context.client.sibling());
        created.feed_in_background(&mut context.client);
        let input_order = self.per_command.keep_order;
        let outputs = is_filter.then(|| Outputs::new(OutputFilter { app, input_order, ..OutputFilter::default() }));
        let outputs = outputs.map(|outputs| outputs.with_tags(self.lines.tag.then_some(self.syntax)));
        see_through(Watch { app, timeout: self.timeout, started }, outputs, suspends, &mut context.client)
    }

    fn source_and_body(&mut self) -> Result<(Option<AppSource>, Option<OsString>)> {
        let has_place = self.files.app_file.is_none() && self.words.first().is_some_and(|first| names_an_app(first));
        let place = has_place.then(|| self.words.remove(0));
        let named = self.files.app_file.clone().map(OsString::from).or(place.clone());
        if let [first, second, ..] = &self.words[..] {
            let (first, second) = (first.display(), second.display());
            bail!("`{first}` and `{second}` cannot both be the start task: pipe a list, or put a command after `--`");
        }
        let mut body = self.words.pop();
        let may_be_body = body.is_none()
            && self.per_command.are_unset()
            && self.tasks.task_file.is_none()
            && self.tasks.graph.is_none();
        match (&self.command[..], &named, &body) {
            ([word], ..) if may_be_body && is_body_after_dashes(word, named.is_some()) => {
                output::note(format_args!("`{}` is no program, so it is a start task's body", output::excerpt(word)));
                body = self.command.pop().map(OsString::from);
            }
            ([_, ..], Some(app), _) => bail!("give an app ({}) or a command after `--`, not both", app.display()),
            ([_, ..], None, None) | ([], Some(_), _) | ([], None, None) => {}
            (command, None, Some(word)) => {
                if command.is_empty() {
                    check_is_no_mistyped_app(word)?;
                }
                let word = output::excerpt(&word.to_string_lossy());
                output::note(format_args!("`{word}` is no directory and no .yaml file, so it is a start task's body"));
            }
        }
        let source = self.files.source(place.as_ref().map(AsRef::as_ref)).or_else(source_here);
        let source = source.filter(|_| self.command.is_empty());
        ensure!(
            source.is_none() || (CodeApp { app_name: None, cluster: None, ..self.code_app() }) == CodeApp::default(),
            "the image, code and slot options are for an app with no file, and there is one: set them in that file"
        );
        Ok((source, body))
    }

    fn read(&self, source: Option<AppSource>) -> Result<AppFile> {
        let mut file = match source {
            _ if !self.command.is_empty() => {
                let app =
                    self.files.checked(Server::Start, |context, report| self.command_app().build(context, report));
                AppFile { app: Some(app?), ..AppFile::default() }
            }
            Some(source) => self.files.read(&source, Server::Start)?,
            None => self.files.checked(Server::Start, |context, report| self.code_app().build(context, report))?,
        };
        file.app.iter_mut().for_each(|app| app.apply_options(self.app_name.clone(), self.max_failures));
        Ok(file)
    }

    fn print_yaml(&self, source: Option<AppSource>) -> Result<()> {
        let path = match source {
            Some(AppSource::File(file)) => file,
            Some(AppSource::Dir(dir)) => dir.join(DEFAULT_APP_FILE),
            Some(AppSource::Git(_)) => bail!("--print-yaml is for an app that has no file, and this one is in git"),
            None => {
                let yaml =
                    self.files.checked(Server::OnlyIfRunning, |context, report| self.code_app().yaml(context, report));
                return output::write(yaml?.as_bytes());
            }
        };
        let changes_the_app = self.cluster.is_some() || self.app_name.is_some();
        ensure!(!changes_the_app, "--print-yaml prints an app file as it is, so it takes no --cluster or --app-name");
        output::write(&std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?)
    }

    fn forced_modules(&self, spec: &AppSpec) -> Result<std::collections::BTreeSet<String>> {
        let names: Vec<_> = spec.modules.iter().map(|module| module.name.clone()).collect();
        if let Some(name) = self.force.iter().find(|name| !names.contains(name)) {
            bail!("--force: the app has no module `{name}`, only {}", names.join(", "));
        }
        Ok(names.into_iter().filter(|name| self.force_all || self.force.contains(name)).collect())
    }

    fn command_app(&self) -> CommandApp {
        let CommandOptions { slots, retry, task_max_seconds, sync_outputs, .. } = &self.per_command;
        CommandApp {
            argv: self.command.clone(),
            syntax: self.syntax.clone(),
            cluster: self.cluster.clone(),
            slots: *slots,
            is_host_bound: self.tasks.names_a_host(),
            retry_rules: retry.clone().unwrap_or_default(),
            task_max_seconds: task_max_seconds.map(|time| time.as_secs_f64()),
            resources: self.tasks.requests.resources(),
            skips_sync: *sync_outputs == Some(false),
            ..CommandApp::default()
        }
    }

    fn code_app(&self) -> CodeApp {
        CodeApp {
            app_name: self.app_name.clone(),
            cluster: self.cluster.clone(),
            image_name: self.code.image_name.clone(),
            code_path: self.code.code_path.clone(),
            slot_regex: self.code.slot_regex.clone(),
            mr_image_name: self.code.mr_image_name.clone(),
            mr_code_path: self.code.mr_code_path.clone(),
        }
    }

    /// The tasks that the app is created with, and the input if it has more.
    fn start_tasks(
        &self,
        spec: &AppSpec,
        mut tasks: Vec<NewTask>,
        plan: Plan,
        body: Option<OsString>,
        lines: Option<Lines>,
        client: &mut Client,
    ) -> Result<(Vec<NewTask>, Vec<Rest>)> {
        let mut template = Template { module: self.sink_module.clone(), ..self.tasks.template()? };
        if self.command.is_empty() {
            template.headers.extend(self.tasks.requests.headers());
        }
        let mut modules: Vec<_> = spec.modules.iter().map(|module| module.name.clone()).collect();
        if let Some(name) = &self.sink_module {
            ensure!(
                modules.contains(name),
                "--sink-module: the app has no module `{name}`, only {}",
                modules.join(", ")
            );
            modules.clear();
        }
        let entry = spec.modules.iter().position(|module| Some(&*module.name) == spec.entry_module());
        let asks_for_lines = self.sink_module.is_some() || self.tasks.task_file.is_some();
        let reads_lines = asks_for_lines || !entry.is_some_and(|entry| plan.declares_tasks_of(entry, spec));
        let declared = plan.into_start_tasks(spec).map(|task| template.apply(task).map_err(anyhow::Error::msg));
        let mut declared = Batches::new(declared.collect::<Result<_>>()?);
        tasks.extend(declared.next_batch());
        let mut rest = Vec::from_iter(declared.has_more().then_some(Rest::Listed(declared)));
        if let Some(path) = &self.tasks.graph {
            ensure!(body.is_none(), "give a BODY or --graph, not both");
            let names: Vec<_> = spec.modules.iter().map(|module| module.name.clone()).collect();
            tasks.extend(ranked(
                read_graph(path, &template, &names)?,
                UsualSecondsOf::Spec(spec.clone().into()),
                client,
            )?);
            let mut batches = Batches::new(tasks);
            let first = batches.next_batch();
            rest.extend(batches.has_more().then_some(Rest::Listed(batches)));
            return Ok((first, rest));
        }
        let has_body = body.is_some();
        tasks.extend(body.map(|body| template.task(body)).transpose()?);
        let syntax =
            Syntax { format: self.tasks.line_format(spec.every_line_is_a_task), modules, may_mix: false, template };
        if !reads_lines && input::has_piped_bytes() {
            output::note(
                "standard input is not read, since the app declares its tasks; --sink-module names a module for it",
            );
        }
        let mut input = match lines {
            Some(lines) => Some(lines.into_input(syntax.template)?),
            None if reads_lines => Input::open(self.tasks.task_file.as_deref(), syntax)?,
            None => None,
        };
        match &mut input {
            Some(input) => {
                let lines = input.first_batch()?;
                if has_body && self.tasks.task_file.is_none() && (!lines.is_empty() || input.has_more()) {
                    output::note("also reading start tasks from standard input; with `< /dev/null` only the BODY runs");
                }
                tasks.extend(lines);
            }
            None if tasks.is_empty() && spec.every_line_is_a_task => {
                output::note("the command runs once for every piped line, and nothing is piped");
            }
            None => {}
        }
        rest.extend(input.filter(Input::has_more).map(|input| Rest::Lines(input.into())));
        Ok((tasks, rest))
    }
}

fn create(spec: AppSpec, tasks: Vec<NewTask>, rest: Vec<Rest>, context: &mut Context) -> Result<Created> {
    if spec.modules.iter().any(|module| !module.needs.resources.is_empty() || !module.needs.require.is_empty()) {
        super::host::await_head(context)?;
    }
    super::inheritance::warn_of_server_limits(&spec.submitter, context)?;
    let rest = (!rest.is_empty()).then(|| (rest, input::new_stream_id()));
    let change = ask::CreateApp { spec: spec.into(), tasks, input: rest.as_ref().map(|(_, stream)| *stream) };
    let scalebox_protocol::Created { app, added, warnings } = context.change(change)?;
    output::warn(&warnings);
    Ok(Created { app, added, rest })
}

impl Created {
    fn feed(self, client: &mut Client) -> Result<()> {
        let Self { app, mut added, rest } = self;
        let sent = rest.map_or(Ok(()), |(rest, stream)| {
            client.hold_input(app, stream)?;
            let send = |client: &mut Client, tasks| client.call(ask::AddTasks { app, tasks, direct: true });
            rest.into_iter().try_for_each(|rest| match rest {
                Rest::Lines(mut input) => input.send_rest(client, &mut added, send),
                Rest::Listed(mut batches) => batches.send_rest(client, &mut added, send),
            })
        });
        interrupt::give_way();
        progress::suspend(|| input::note_skipped(&added, app));
        input::end_stream(client, sent)
    }

    /// The input stream is tied to the connection that created the app, so the thread takes that one with it.
    fn feed_in_background(self, client: &mut Client) {
        if self.rest.is_none() {
            return input::note_skipped(&self.added, self.app);
        }
        let mut connected = std::mem::replace(client, client.sibling());
        scalebox_outside::start_thread(move || {
            if let Err(error) = self.feed(&mut connected) {
                progress::suspend(|| output::note(format_args!("error: {error:#}")));
            }
        });
    }
}

fn see_through(watch: Watch, mut outputs: Option<Outputs>, suspends: Suspends, client: &mut Client) -> Result<()> {
    let progress = suspends.pause_app_during(watch.app, client, |client| watch.follow(outputs.as_mut(), client));
    interrupt::give_way();
    match progress {
        // Nobody wants the rest, and with endless input it would fill the disk.
        Err(error) if error.is::<PipeClosed>() => {
            client.call(ask::InterruptApp { app: watch.app })?;
            Err(Exit::OUTPUT_UNREAD.into())
        }
        progress => watch.summarise(&progress?, client),
    }
}
