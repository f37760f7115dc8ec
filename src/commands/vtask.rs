//! `vtask`.

use super::task_add::TaskAdd;
use super::{Owner, example, semaphore, task, variable};
use crate::context::Context;
use crate::exit::not_found;
use crate::listing::Format;
use crate::output;
use anyhow::{Context as _, Result, bail, ensure};
use scalebox_model::{VtaskId, VtaskRole, VtaskStatus};
use scalebox_protocol::{Ask, Scope, TaskFilter, VtaskView, ask};
use serde_json::json;

#[derive(clap::Args)]
#[command(subcommand_required = true, arg_required_else_help = true)]
pub struct Vtask {
    #[command(subcommand)]
    command: Command,
    /// The vtask [default: the calling task's]
    #[arg(long, global = true, value_name = "ID")]
    vtask_id: Option<VtaskId>,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
enum Command {
    /// List an app's vtasks
    #[command(visible_alias = "ls", after_help = example!("scalebox vtask list --status failed"))]
    List {
        /// Only vtasks that are running, waiting, succeeded, failed or cancelled
        #[arg(long)]
        status: Option<VtaskStatus>,
    },
    /// Show a vtask
    #[command(visible_alias = "show", after_help = example!("scalebox vtask get 7"))]
    Get { id: Option<VtaskId> },
    /// List a vtask's tasks
    #[command(after_help = example!("scalebox vtask list-subtasks 7"))]
    ListSubtasks { id: Option<VtaskId> },
    /// Fail a vtask and free its permit
    #[command(after_help = example!("scalebox vtask fail 7"))]
    Fail { id: Option<VtaskId> },
    /// Run a failed vtask again
    #[command(after_help = example!("scalebox vtask retry 7"))]
    Retry {
        id: Option<VtaskId>,
        /// Start from its head, on another host if there is one; the vtask may still be running
        #[arg(long)]
        restart: bool,
    },
    /// In a task: take a permit ahead of the head, and print its host or group number
    #[command(after_help = example!("scalebox vtask bind"))]
    Bind {
        /// The head module, as a check
        #[arg(long, value_name = "MODULE")]
        module: Option<String>,
    },
    /// Give a permit back
    #[command(after_help = example!("scalebox vtask unbind"))]
    Unbind {
        id: Option<VtaskId>,
        /// The permit's semaphore; a twin, whose name starts with `:`, is raised by one
        #[arg(long, value_name = "NAME")]
        sema_name: Option<String>,
    },
    /// Add a task to a vtask
    #[command(after_help = example!("scalebox vtask add-subtask --module transform part-3"))]
    AddSubtask(Box<TaskAdd>),
    /// Create a counter that belongs to the vtask
    #[command(after_help = example!("scalebox vtask create-semaphore parts 4"))]
    CreateSemaphore(semaphore::Create),
    /// Print one of the vtask's counters
    #[command(after_help = example!("scalebox vtask get-semaphore parts"))]
    GetSemaphore(semaphore::Selector),
    /// Add a number to one of the vtask's counters and print the new value
    #[command(after_help = example!("scalebox vtask add-semaphore-value parts -1"))]
    AddSemaphoreValue(semaphore::Add),
    /// Delete one of the vtask's counters
    #[command(after_help = example!("scalebox vtask delete-semaphore parts"))]
    DeleteSemaphore(semaphore::Selector),
    /// Print one of the vtask's variables
    #[command(after_help = example!("scalebox vtask get-variable format"))]
    GetVariable(semaphore::Selector),
    /// Set one of the vtask's variables
    #[command(after_help = example!("scalebox vtask set-variable format fits"))]
    SetVariable(variable::Set),
}

impl Vtask {
    pub fn add_subtask(add: Box<TaskAdd>, vtask_id: Option<VtaskId>) -> Self {
        Self { command: Command::AddSubtask(add), vtask_id }
    }

    pub fn execute(self, context: &mut Context) -> Result<()> {
        let flag = self.vtask_id;
        let on_semaphore = |command, context: &mut Context| semaphore::execute(owner(flag, context)?, command, context);
        let on_variable = |command, context: &mut Context| variable::execute(owner(flag, context)?, command, context);
        match self.command {
            Command::List { status } => list(status, context),
            Command::Get { id } => context.format().show(&read(or_own(id.or(flag), context)?, context)?),
            Command::ListSubtasks { id } => {
                let vtask = read(or_own(id.or(flag), context)?, context)?;
                task::list(
                    TaskFilter { app: vtask.app_id, vtask: Some(vtask.id), ..TaskFilter::default() },
                    None,
                    context,
                )
            }
            Command::Fail { id } => change(ask::FailVtask, id.or(flag), context),
            Command::Retry { id, restart: false } => change(ask::RetryVtask, id.or(flag), context),
            Command::Retry { id, restart: true } => change(ask::RestartVtask, id.or(flag), context),
            Command::Bind { module } => bind(module, context),
            Command::Unbind { id, sema_name } => match sema_name.filter(|name| name.starts_with(':')) {
                Some(twin) => unbind_twin(id.or(flag), &twin, context),
                None => context.change(ask::UnbindVtask(id.or(flag))),
            },
            Command::AddSubtask(add) => {
                if !context.client.in_task() {
                    context.options.app_id = Some(read(or_own(flag, context)?, context)?.app_id);
                }
                add.execute(flag, context)
            }
            Command::CreateSemaphore(create) => on_semaphore(semaphore::Command::Create(create), context),
            Command::GetSemaphore(name) => on_semaphore(semaphore::Command::Get(name), context),
            Command::AddSemaphoreValue(add) => on_semaphore(semaphore::Command::IncrementN(add), context),
            Command::DeleteSemaphore(name) => on_semaphore(semaphore::Command::Delete(name), context),
            Command::GetVariable(name) => on_variable(variable::Command::Get(name), context),
            Command::SetVariable(set) => on_variable(variable::Command::Set(set), context),
        }
    }
}

fn bind(module: Option<String>, context: &mut Context) -> Result<()> {
    ensure!(context.client.in_task(), "`vtask bind` works only inside a task");
    let app = context.app()?;
    let head = context.modules(app)?.into_iter().find(|module| module.vtask_role == Some(VtaskRole::Head));
    let head = head.context("the app has no module with vtask_role head")?;
    if let Some(named) = module.filter(|named| *named != head.name) {
        bail!("--module {named} is not the head module, which is {}", head.name);
    }
    let resource = context.change(ask::BindVtask)?;
    match context.format() {
        Format::Json => output::json(&json!({"resource": resource, "mode": head.task_dist_mode})),
        Format::Plain(_) => output::line(resource),
    }
}

/// A script that counts with a twin need not be in a vtask.
fn unbind_twin(id: Option<VtaskId>, twin: &str, context: &mut Context) -> Result<()> {
    let scope = Scope::App(context.app()?);
    context.change(ask::AddToSemaphore { scope, name: twin.into(), delta: 1, auto_create: false })?;
    or_own(id, context).map_or(Ok(()), |id| context.change(ask::UnbindVtask(Some(id))))
}

fn or_own(id: Option<VtaskId>, context: &mut Context) -> Result<VtaskId> {
    if let Some(id) = id {
        return Ok(id);
    }
    ensure!(context.client.in_task(), "which vtask? Give --vtask-id; `scalebox vtask list` shows them");
    context.client.call(ask::OwnVtask)
}

fn owner(id: Option<VtaskId>, context: &mut Context) -> Result<Owner> {
    Ok(Owner::Known(Scope::Vtask(or_own(id, context)?)))
}

fn change<A: Ask<Reply = ()>>(change: fn(VtaskId) -> A, id: Option<VtaskId>, context: &mut Context) -> Result<()> {
    let id = or_own(id, context)?;
    context.change(change(id))
}

fn read(id: VtaskId, context: &mut Context) -> Result<VtaskView> {
    let mut vtasks = context.client.call(ask::Vtask(id))?;
    vtasks.pop().ok_or_else(|| not_found(format!("there is no vtask {id}")))
}

fn list(status: Option<VtaskStatus>, context: &mut Context) -> Result<()> {
    let Some(app) = context.app_to_list()? else { return Ok(()) };
    let columns = ["id", "status", "host", "open_tasks", "restarts", "body", "reason"];
    context.format().list_pages(&columns, |last: Option<&VtaskView>| {
        let after = last.map_or(VtaskId(0), |vtask| vtask.id);
        context.client.call(ask::Vtasks { app, status, after })
    })
}
