//! `parallel`: GNU parallel's everyday options, standard output and exit status, with each job as a task.

mod command;
mod events;
mod halt;
mod joblog;
mod jobs;
mod meter;
mod options;
mod printer;
mod results;
mod session;
mod shell;

pub use options::Parallel;

use super::app_source::{FileOptions, Server};
use super::example;
use crate::context::{CommonOptions, Context, variable};
use crate::exit::{self, Exit};
use crate::job_limit::JobLimit;
use crate::output::{self, PipeClosed};
use crate::sources::{self, Format, Source};
use anyhow::{Context as _, Result, bail, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::{Args as _, FromArgMatches as _};
use command::{Command, Job, Notation};
use halt::{Halt, Tally};
use joblog::JobLog;
use jobs::Jobs;
use meter::Meter;
use printer::{Buffering, Printer};
use results::Results;
use scalebox_appfile::CommandApp;
use scalebox_model::*;
use session::{Pace, Session};
use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

pub const ABOUT: &str = "Run a shell command for every line of input, as GNU parallel does";
pub const EXAMPLE: &str = example!(
    "scalebox parallel gzip -9 ::: *.log",
    "find . -name '*.png' | scalebox parallel -j 4 --bar convert {} {.}.jpg",
    "scalebox parallel --cluster hpc --mem 8G --joblog log --resume ./fit {1} {2} ::: a b ::: 1 2 3"
);
const NAME: &str = "parallel";
/// Lower codes count failed jobs.
const ERROR: Exit = Exit(255);
/// An image may lack bash.
const BEST_SHELL_OF_IMAGE: &str = r#"command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0""#;

type JobStream = Box<dyn Iterator<Item = Result<Job>> + Send>;

/// Runs `scalebox parallel`, or the binary under the name `parallel`. It has a parser of its own, since the common
/// options and the usual exit codes would mean something else to its users.
pub fn run_if_named(arguments: &[OsString]) -> Option<ExitCode> {
    let words = match arguments {
        [program, words @ ..] if Path::new(program).ends_with(NAME) => words,
        [_, command, words @ ..] if command == NAME => words,
        _ => return None,
    };
    let ran =
        parse(words).map_err(as_exit).and_then(|options| options.execute(&mut Context::new(CommonOptions::default())));
    Some(ran.map_or_else(|error| exit::report(&error), |()| ExitCode::SUCCESS))
}

/// The variable `PARALLEL` holds options that come before the command's own.
fn parse(words: &[OsString]) -> Result<Parallel> {
    let defaults = variable::<String>("PARALLEL")?.unwrap_or_default();
    let defaults = shlex::split(&defaults).context("the variable PARALLEL has a quote that is not closed")?;
    let parser = clap::Command::new("scalebox parallel").no_binary_name(true).version(env!("CARGO_PKG_VERSION"));
    let parser = Parallel::augment_args(parser).about(ABOUT).after_help(EXAMPLE);
    match parser.try_get_matches_from(defaults.into_iter().map(OsString::from).chain(words.iter().cloned())) {
        Ok(matches) => Ok(Parallel::from_arg_matches(&matches)?),
        Err(error) => {
            if let (ErrorKind::UnknownArgument, Some(option)) = (error.kind(), error.get(ContextKind::InvalidArg)) {
                bail!("the option `{option}` is not supported; `scalebox parallel --help` lists those that are");
            }
            let _ = error.print();
            Err(if error.use_stderr() { ERROR } else { Exit(0) }.into())
        }
    }
}

fn as_exit(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Exit>() {
        Some(Exit(0)) => error,
        None if error.is::<PipeClosed>() => Exit::OUTPUT_UNREAD.into(),
        _ => {
            exit::report(&error);
            ERROR.into()
        }
    }
}

impl Parallel {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        output::SHOWS_COLOURS.store(true, std::sync::atomic::Ordering::Relaxed);
        match self.run(context).map_err(as_exit)? {
            0 => Ok(()),
            status => Err(Exit(status).into()),
        }
    }

    fn run(mut self, context: &mut Context) -> Result<u8> {
        let lists = self.words.iter().position(|word| sources::starts_a_source(word)).unwrap_or(self.words.len());
        let lists = self.words.split_off(lists);
        let at_once = self.jobs_at_once()?;
        let (names, rows) = sources::open(self.sources(&lists)?, self.format())?;
        let command = Arc::new(Command::new(&self.words, self.quote, self.notation(names))?);
        let results = self.output.results.as_ref().map(|name| Results::new(name, &command.notation)).transpose()?;
        let resumes = self.control.resume || self.control.resume_failed;
        let joblog = self.output.joblog.as_ref().map(|name| JobLog::new(name, resumes));

        let width = at_once.map_or_else(|| JobLimit::ONE_PER_CPU.on_this_machine(), Ok)?;
        let jobs = self.jobs(rows, command.clone(), width);
        let mut jobs = self.without_ended(jobs, joblog.as_ref(), results.as_ref())?;
        let mut printer = self.printer(&command, at_once)?;
        if self.output.dry_run {
            return jobs
                .zip((1..=width).cycle())
                .try_for_each(|(job, slot)| printer.print_command(&job?, slot))
                .map(|()| 0);
        }
        let shows_progress = self.output.bar || self.output.eta;
        let mut total = None;
        if shows_progress || self.control.halt.needs_total() {
            let all: Vec<_> = jobs.collect::<Result<_>>()?;
            (total, jobs) = (Some(all.len() as u64), Box::new(all.into_iter().map(Ok)));
        }
        printer.record_in(results, joblog, resumes)?;
        let Some(first) = jobs.next().transpose()? else { return Ok(0) };

        let spec = self.app(&command, at_once, context)?;
        let meter = total.filter(|_| shows_progress).map(Meter::new);
        let tally = Tally::new(self.control.halt, total);
        Session::new(command, printer, tally, meter, self.pace(at_once)).run(spec, first, jobs, &mut context.client)
    }

    /// None is as many as there is room for, by what each claims.
    fn jobs_at_once(&self) -> Result<Option<u32>> {
        let claims_no_cpu = self.request.resources().get(CPU) == Some(&Amount(0));
        ensure!(!claims_no_cpu, "--cpu must be above 0; to run jobs that claim nothing, give only -j");
        match self.control.jobs {
            Some(limit) if self.cluster.is_some() => limit.on_a_cluster(),
            None if self.cluster.is_some() || !self.request.resources().is_empty() => Ok(None),
            limit => limit.unwrap_or(JobLimit::ONE_PER_CPU).on_this_machine().map(Some),
        }
    }

    fn sources(&self, lists: &[OsString]) -> Result<Vec<Source>> {
        let mut sources: Vec<_> = self.input.arg_file.iter().map(Source::file).chain(Source::all_in(lists)).collect();
        if sources.is_empty() {
            ensure!(lists.is_empty(), "no file follows `::::`");
            if std::io::stdin().is_terminal() {
                output::note("reading lines from the terminal until Ctrl-D; a list goes after `:::`");
            }
            sources.push(Source::file("-"));
        }
        Ok(sources)
    }

    fn format(&self) -> Format {
        let input = &self.input;
        Format {
            delimiter: input.delimiter.as_deref().unwrap_or(if input.null { b"\0" } else { b"\n" }).into(),
            separator: input.colsep.clone(),
            has_header: input.header.is_some(),
            skips_blank_lines: input.no_run_if_empty,
            tidies_files: false,
            links_all: input.link,
        }
    }

    fn rows_per_job(&self) -> Option<usize> {
        self.input.max_replace_args.or(self.input.max_args)
    }

    fn notation(&self, names: Vec<String>) -> Notation {
        Notation {
            body_mark: self.body_mark.clone().filter(|mark| !mark.is_empty()).map_or(b"{}".into(), OsString::into_vec),
            names,
            has_context: self.input.many_in_context || self.input.max_replace_args.is_some(),
            hides_values: self.rows_per_job() == Some(0),
        }
    }

    fn jobs(&self, rows: sources::Rows, command: Arc<Command>, width: u32) -> Jobs {
        let takes_many = self.input.many || self.input.many_in_context;
        let most_rows = self.rows_per_job().unwrap_or(if takes_many { usize::MAX } else { 1 }).max(1);
        Jobs::new(rows, command, most_rows, if takes_many { width as usize } else { 1 })
    }

    fn without_ended(&self, jobs: Jobs, joblog: Option<&JobLog>, results: Option<&Results>) -> Result<JobStream> {
        let (resume, resume_failed) = (self.control.resume, self.control.resume_failed);
        Ok(match (joblog, results) {
            _ if !resume && !resume_failed => Box::new(jobs),
            (Some(log), _) => {
                let ended = log.ended_jobs(resume_failed)?;
                Box::new(jobs.filter(move |job| !job.as_ref().is_ok_and(|job| ended.contains(&job.number))))
            }
            (None, Some(Results::Files(files))) => {
                // The files do not tell which jobs have failed.
                let files = files.clone();
                Box::new(jobs.filter(move |job| resume_failed || !job.as_ref().is_ok_and(|job| files.has(job))))
            }
            _ => bail!("--resume and --resume-failed need --joblog, or --results with a file for each job"),
        })
    }

    fn printer(&self, command: &Arc<Command>, at_once: Option<u32>) -> Result<Printer> {
        let (shown, notation) = (&self.output, &command.notation);
        let tag =
            shown.tagstring.as_ref().map(|text| options::unescaped(text.as_bytes())).filter(|tag| !tag.is_empty());
        let tag = tag.or(shown.tag.then(|| notation.body_mark.clone())).filter(|_| !shown.ungroup);
        tag.as_deref().map(command::refuse_perl).transpose()?;
        let buffering = match () {
            () if shown.results.is_some() => Buffering::Job,
            () if shown.ungroup => Buffering::None,
            () if shown.line_buffer => Buffering::Line,
            () => Buffering::Job,
        };
        // A slot starts its next job before the last one's result has come, and one job at a time must not mix.
        let keeps_order = shown.keep_order || at_once == Some(1);
        Ok(Printer::new(command.clone(), tag.map(|tag| notation.template(&tag)), buffering, keeps_order))
    }

    fn pace(&self, at_once: Option<u32>) -> Pace {
        let delay = self.control.delay.filter(|delay| !delay.is_zero());
        let retries_in_turn = at_once == Some(1) && self.control.retries.is_some();
        let needs_lockstep = self.control.halt != Halt::Never || delay.is_some() || retries_in_turn;
        Pace { lockstep: at_once.filter(|_| needs_lockstep).map(|count| count as usize), delay }
    }

    /// The command that runs a task's body, and how it reads that.
    fn runner(&self, command: &Command) -> Result<(Vec<String>, LineSyntax)> {
        let shell = shell::users_shell()?;
        let sees_our_programs = self.image.is_none() && self.cluster.is_none();
        let program = command.program.as_ref().filter(|_| command.is_plain && sees_our_programs);
        // A shell that has nothing to do would take most of a short job's time.
        let has_columns = program.is_some_and(|program| shell::only_starts(&shell, program));
        let argv = match () {
            () if has_columns => vec!["{}"],
            () if self.image.is_some() => vec!["sh", "-c", BEST_SHELL_OF_IMAGE, "{}"],
            () => vec![&shell, "-c", "{}"],
        };
        Ok((argv.into_iter().map(String::from).collect(), LineSyntax { has_columns, ..LineSyntax::default() }))
    }

    fn app(&self, command: &Command, at_once: Option<u32>, context: &mut Context) -> Result<AppSpec> {
        let (argv, syntax) = self.runner(command)?;
        let retries = self.control.retries.map(|tries| RetryRule { code: None, retries: tries.wrapping_sub(1) });
        let app = CommandApp {
            argv,
            syntax,
            name: Some(command.name.as_ref().map_or(NAME.into(), |name| format!("{NAME} {name}"))),
            cluster: self.cluster.clone(),
            slots: at_once,
            retry_rules: RetryRules(retries.into_iter().collect()),
            task_max_seconds: self.control.timeout.map(|time| time.as_secs_f64()),
            ..CommandApp::default()
        };
        let mut spec = FileOptions::default().checked(Server::Start, |context, report| app.build(context, report))?;
        spec.attended = true;
        // Lines that were written for GNU parallel count on these.
        let environment = &mut spec.submitter.environment;
        environment.retain(|(name, _)| name.0 != "PARALLEL_PID");
        environment.push(("PARALLEL_PID".into(), std::process::id().to_string().into()));
        environment.extend(std::env::var_os("TMPDIR").is_none().then(|| ("TMPDIR".into(), "/tmp".into())));
        let module = &mut spec.modules[0];
        module.needs.resources = self.request.resources();
        module.launch.output.text_bytes = limits::OUTPUT_TEXT_BYTES;
        (module.launch.mounts_working_dir, module.launch.image) = (self.image.is_some(), self.image.clone());
        // A job runs as often as `--retries` says, and a failure is its own, however many there are.
        (module.faults.no_quarantine, module.needs.ignores_memory_pressure) = (true, true);
        if !module.needs.resources.is_empty() {
            super::host::await_head(context)?;
        }
        super::inheritance::warn_of_server_limits(&spec.submitter, context)?;
        if self.cluster.is_none() {
            ensure!(
                !context.client.reaches_another_machine(),
                "the server is on another machine, so the jobs cannot stay on this one: `--cluster {LOCAL_CLUSTER}` \
                 runs them on its hosts"
            );
            spec.modules[0].needs.require.insert(scalebox_placement::HOST_LABEL.into(), vec![HEAD_HOST.into()]);
        }
        Ok(spec)
    }
}
