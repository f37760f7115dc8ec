//! `task`, but for `task add`.

use super::example;
use super::report::ExportAttempts;
use super::task_add::TaskAdd;
use super::task_logs::Logs;
use crate::client::Client;
use crate::context::{Context, variable};
use crate::exit::not_found;
use crate::listing::Format;
use crate::new_tasks::key_value;
use crate::output;
use anyhow::{Context as _, Result, bail};
use scalebox_model::{AppId, AttemptId, TaskId, TaskSearch, TaskStatus};
use scalebox_protocol::{Ask, AttemptView, Rerun, TaskFilter, TaskSelection, TaskView, ask};
use scalebox_web::{ExactAttempt, ExactTask};
use serde_json::json;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

pub const PAGE_TASKS: u32 = 2_000;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Add one task, or one for every piped line
    #[command(after_help = example!(
        "scalebox task add --sink-module reduce -H level=3 part-7",
        "ls *.fits | scalebox task add --app-id 3"
    ))]
    Add(Box<TaskAdd>),
    /// List an app's tasks, in id order
    #[command(visible_alias = "ls", after_help = example!("scalebox task list --module reduce --status failed --json", "scalebox task list --field sample=s1 --body '*.fq'"))]
    List {
        #[command(flatten)]
        filter: Filter,
        /// At most this many
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
    },
    /// Show a task and the record of each attempt
    #[command(visible_alias = "get", after_help = example!("scalebox task show 42"))]
    Show(OneTask),
    /// Print what a task wrote to standard output, then to standard error
    #[command(visible_alias = "log", after_help = example!("scalebox task logs 42 --stderr", "scalebox task logs 42 --follow", "scalebox task logs --body data/a.txt"))]
    Logs(Logs),
    /// Print the record of every attempt of an app, as CSV or JSON lines
    #[command(after_help = example!("scalebox task export --app-id 3 --brief > attempts.csv"))]
    Export(ExportAttempts),
    /// Run failed tasks again; with ids, --all or --status, cancelled ones too
    #[command(after_help = example!("scalebox task retry 42", "scalebox task retry --app-id 3 --failed"))]
    Retry(Selection),
    /// Run finished tasks again, even if they are up to date, and then whatever depends on them
    #[command(after_help = example!("scalebox task rerun 42 43", "scalebox task rerun --app-id 3 --module align"))]
    Rerun {
        /// The tasks, all of one app
        #[arg(value_name = "ID", required_unless_present = "module")]
        ids: Vec<TaskId>,
        /// Every finished task of this module
        #[arg(long, conflicts_with = "ids")]
        module: Option<String>,
    },
    /// End unfinished tasks; with ids, --all or --failed, dismiss failed ones too, so that a wait can exit 0
    #[command(after_help = example!("scalebox task cancel 42", "scalebox task cancel --app-id 3 --failed"))]
    Cancel(Selection),
    /// Print one header
    #[command(override_usage = "scalebox task get-header [ID] <NAME>")]
    #[command(after_help = example!("scalebox task get-header 42 from_module"))]
    GetHeader(HeaderWords),
    /// Set one header
    #[command(override_usage = "scalebox task set-header [ID] <NAME> <VALUE>")]
    #[command(after_help = example!("scalebox task set-header --task-id 42 level 3"))]
    SetHeader(HeaderWords),
    /// Remove one header
    #[command(override_usage = "scalebox task remove-header [ID] <NAME>")]
    #[command(after_help = example!("scalebox task remove-header 42 level"))]
    RemoveHeader(HeaderWords),
}

#[derive(clap::Args)]
pub struct OneTask {
    /// The task [default: $TASK_ID]
    id: Option<TaskId>,
    #[arg(from_global)]
    task_id: Option<TaskId>,
}

#[derive(clap::Args, Default, PartialEq)]
pub struct Filter {
    /// Only tasks of this module
    #[arg(long, alias = "module-name")]
    module: Option<String>,
    /// Only tasks that are initial, blocked, ready, queued, running, succeeded, failed or cancelled
    #[arg(long)]
    status: Option<TaskStatus>,
    /// The same as `--status failed`
    #[arg(long, conflicts_with = "status")]
    failed: bool,
    /// Only tasks on this host
    #[arg(long)]
    host: Option<String>,
    /// Only tasks with this body, in which `*` stands for any text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    body: Option<OsString>,
    /// Only tasks with this field, with `*` as for --body; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = key_value)]
    field: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub struct Selection {
    /// The tasks
    #[arg(value_name = "ID", conflicts_with_all = ["Filter", "all"])]
    ids: Vec<TaskId>,
    #[arg(from_global)]
    task_id: Option<TaskId>,
    #[command(flatten)]
    filter: Filter,
    /// Every task of the app to which the command applies
    #[arg(long)]
    all: bool,
}

#[derive(clap::Args)]
pub struct HeaderWords {
    #[arg(hide = true, allow_negative_numbers = true)]
    words: Vec<String>,
    #[arg(from_global)]
    task_id: Option<TaskId>,
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Add(add) => add.execute(None, context),
            Self::List { filter, limit } => match context.app_to_list()? {
                Some(app) => list(filter.in_app(app, context)?, limit, context),
                None => Ok(()),
            },
            Self::Show(task) => show(task.id()?, context),
            Self::Logs(logs) => logs.print(context),
            Self::Export(export) => export.execute(context),
            Self::Retry(selection) => selection.apply(ask::RetryTasks, TaskStatus::Cancelled, context),
            Self::Cancel(selection) => selection.apply(ask::CancelTasks, TaskStatus::Failed, context),
            Self::Rerun { ids, module } => {
                check_are_named(&ids, context)?;
                let which = match module {
                    Some(module) => Rerun::Module(context.app()?, module),
                    None => Rerun::Tasks(ids),
                };
                output::json(&json!({"num_tasks": context.change(ask::RerunTasks(which))?}))
            }
            Self::GetHeader(words) => {
                let (task, [name]) = words.split("NAME")?;
                let value = read(task, &mut context.client)?.0.headers.remove(&name);
                output::line(value.ok_or_else(|| not_found(format!("task {task} has no header `{name}`")))?)
            }
            Self::SetHeader(words) => {
                let (task, [name, value]) = words.split("NAME VALUE")?;
                context.change(ask::SetHeader { task, name, value: Some(value) })
            }
            Self::RemoveHeader(words) => {
                let (task, [name]) = words.split("NAME")?;
                context.change(ask::SetHeader { task, name, value: None })
            }
        }
    }
}

impl OneTask {
    pub fn is_named(&self) -> bool {
        self.id.or(self.task_id).is_some()
    }

    pub fn id(&self) -> Result<TaskId> {
        or_own_task(self.id.or(self.task_id))
    }
}

impl Filter {
    pub fn in_app(self, app: AppId, context: &mut Context) -> Result<TaskFilter> {
        let status = if self.failed { Some(TaskStatus::Failed) } else { self.status };
        let search = TaskSearch { body: self.body.map(OsString::into_vec), fields: self.field };
        let module = context.module_filter(app, self.module)?;
        Ok(TaskFilter { app, module, status, host: self.host, vtask: None, search })
    }
}

impl Selection {
    /// `also_with_all` is a status that the change leaves out unless it is named, and that `--all` takes in.
    fn apply<A: Ask<Reply = u64>>(
        self,
        change: fn(TaskSelection) -> A,
        also_with_all: TaskStatus,
        context: &mut Context,
    ) -> Result<()> {
        let ids: Vec<_> = self.ids.into_iter().chain(self.task_id).collect();
        check_are_named(&ids, context)?;
        let mut selections: Vec<_> = ids.into_iter().map(TaskSelection::One).collect();
        if selections.is_empty() {
            if self.all || self.filter != Filter::default() || context.options.module_id.is_some() {
                let filter = self.filter.in_app(context.app()?, context)?;
                let further = (self.all && filter.status.is_none())
                    .then(|| TaskFilter { status: Some(also_with_all), ..filter.clone() });
                selections.extend([filter].into_iter().chain(further).map(TaskSelection::Matching));
            } else {
                let own = variable("TASK_ID")?.context("which tasks? Give ids, a filter such as --failed, or --all")?;
                selections.push(TaskSelection::One(own));
            }
        }
        let mut count = 0;
        for selection in selections {
            count += context.change(change(selection))?;
        }
        output::json(&json!({"num_tasks": count}))
    }
}

/// Refuses a task that is not of the app and module that flags name.
fn check_are_named(ids: &[TaskId], context: &mut Context) -> Result<()> {
    if !ids.is_empty() && (context.options.app_id.is_some() || context.options.module_id.is_some()) {
        let app = context.app()?;
        let only = context.module_filter(app, None)?;
        for id in ids {
            let TaskView { app_id, module, .. } = read(*id, &mut context.client)?.0;
            let is_named = app_id == app && only.as_ref().is_none_or(|only| *only == module);
            anyhow::ensure!(is_named, "task {id} is of app {app_id}, module {module}; nothing was changed");
        }
    }
    Ok(())
}

impl HeaderWords {
    /// One word more than the command needs means that the first is the task.
    fn split<const N: usize>(mut self, expected: &str) -> Result<(TaskId, [String; N])> {
        if self.words.len() == N + 1 && self.task_id.is_none() {
            let id = self.words.remove(0);
            self.task_id = Some(id.parse().ok().with_context(|| format!("`{id}` is not a task id"))?);
        }
        let Ok(words) = self.words.try_into() else { bail!("this command takes [ID] {expected}") };
        Ok((or_own_task(self.task_id)?, words))
    }
}

pub fn or_own_task(id: Option<TaskId>) -> Result<TaskId> {
    id.map_or_else(|| variable("TASK_ID")?.context("which task? Give its id; `scalebox task list` shows them"), Ok)
}

pub fn read(task: TaskId, client: &mut Client) -> Result<(TaskView, Vec<AttemptView>)> {
    client.call(ask::Task(task))
}

pub fn list(filter: TaskFilter, limit: Option<u32>, context: &mut Context) -> Result<()> {
    let mut left = limit.unwrap_or(u32::MAX);
    let columns = ["id", "module", "status", "code", "attempts", "host", "body"];
    context.format().list_pages(&columns, |last: Option<&ExactTask>| {
        if left == 0 {
            return Ok(Vec::new());
        }
        let after = last.map_or(TaskId(0), |task| task.view.id);
        let tasks = context.client.call(ask::Tasks { filter: filter.clone(), after, limit: left.min(PAGE_TASKS) })?;
        left -= tasks.len() as u32;
        Ok(tasks.into_iter().map(ExactTask::from).collect())
    })
}

/// Prints the part of an attempt's standard output that was too long for its record, less its first `skipped` bytes.
pub fn print_chunks(attempt: AttemptId, chunks: u32, mut skipped: u64, client: &mut Client) -> Result<()> {
    for index in 0..chunks {
        let bytes = read_chunk(attempt, index, client)?;
        output::write(bytes.get(skipped as usize..).unwrap_or_default())?;
        skipped = skipped.saturating_sub(bytes.len() as u64);
    }
    Ok(())
}

pub fn read_chunk(attempt: AttemptId, index: u32, client: &mut Client) -> Result<Vec<u8>> {
    Ok(client.call(ask::OutputChunk { attempt, index })?.0)
}

/// The part of an attempt's standard output that was too long for its record.
pub fn read_chunks(attempt: AttemptId, chunks: u32, client: &mut Client) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for index in 0..chunks {
        bytes.extend(read_chunk(attempt, index, client)?);
    }
    Ok(bytes)
}

fn show(task: TaskId, context: &mut Context) -> Result<()> {
    let (task, attempts) = read(task, &mut context.client)?;
    let mut records = Vec::new();
    for mut attempt in attempts {
        let attributes = attempt.extra_attrs.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
        let mut record = match context.format() {
            Format::Json => {
                attempt.stdout.0.extend(read_chunks(attempt.id, attempt.stdout_chunks, &mut context.client)?);
                json!(ExactAttempt::from(attempt))
            }
            Format::Plain(_) => {
                attempt.point_to_long_stdout();
                json!(attempt)
            }
        };
        record["extra_attrs"] = attributes;
        records.push(record);
    }
    let mut shown = json!(ExactTask::from(task));
    shown["records"] = records.into();
    context.format().show(&shown)
}
