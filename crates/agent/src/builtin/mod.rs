//! The built-in modules. Each is a run script like any other, and reaches the engine through its runner.

mod cron;
mod dir_list;
mod file_copy;
mod location;
mod schedule;

use anyhow::{Context, anyhow, bail};
use scalebox_model::{AppId, Builtin, Headers, NewTask, Text, VtaskRole, parse_headers};
use scalebox_protocol::{Ask, Call, Channel, FromReply, FromServer, SLOT_SOCKET_VARIABLE, ToServer, ask, connect_unix};
use std::ffi::OsString;
use std::os::unix::net::UnixStream;

pub const ENTRY: &str = "internal-builtin";

/// The tool's exit code becomes the task's, so that `retry_rules` can tell a broken link from a missing file.
#[derive(Debug, thiserror::Error)]
#[error("{0} ended with {1}")]
pub struct ToolFailed(&'static str, pub std::process::ExitStatus);

struct Task {
    app: AppId,
    body: Text,
    headers: Headers,
    runner: Channel<UnixStream>,
}

/// `NAME BODY HEADERS`.
pub fn run(arguments: &[OsString]) -> anyhow::Result<()> {
    let argument = |position: usize| arguments.get(position).cloned().unwrap_or_default();
    let builtin: Builtin = argument(0).to_string_lossy().parse().map_err(|cause: String| anyhow!(cause))?;
    let socket = std::env::var_os(SLOT_SOCKET_VARIABLE).context("a built-in module runs only in a slot")?;
    let headers = arguments.get(2).map_or(Ok(Headers::new()), |json| parse_headers(&json.to_string_lossy()));
    let mut task = Task {
        app: std::env::var("APP_ID")?.parse().context("APP_ID")?,
        body: Text(argument(1).into_encoded_bytes()),
        headers: headers.map_err(|cause| anyhow!(cause))?,
        runner: Channel::new(connect_unix(socket.as_ref())?),
    };
    match builtin {
        Builtin::DirList => dir_list::run(&mut task),
        Builtin::FileCopy => file_copy::run(&mut task),
        Builtin::Cron => cron::run(&mut task),
        Builtin::WaitQueue => start_vtask(&mut task),
    }
    .context(builtin)
}

impl Task {
    /// The header, else the variable of that name in upper case.
    fn option(&self, name: &str) -> Option<String> {
        let header = self.headers.get(name).filter(|value| !value.is_empty()).cloned();
        header.or_else(|| std::env::var(name.to_ascii_uppercase()).ok().filter(|value| !value.is_empty()))
    }

    fn call<A: Ask>(&mut self, ask: A) -> anyhow::Result<A::Reply> {
        self.runner.send(&ToServer::Call(Call::new(ask)))?;
        match self.runner.receive()? {
            FromServer::Answer(_, answer) => Ok(FromReply::from_answer(answer)?),
            other => bail!("the runner answered {other:?}"),
        }
    }

    /// Adds follow-on tasks, which commit with this task's result.
    fn emit(&mut self, tasks: Vec<NewTask>) -> anyhow::Result<()> {
        self.call(ask::AddTasks { app: self.app, tasks, direct: false }).map(drop)
    }
}

/// `wait-queue`. The engine offers it a task only while a permit is free, so it never waits itself.
fn start_vtask(task: &mut Task) -> anyhow::Result<()> {
    let modules = task.call(ask::Modules(Some(task.app)))?;
    let role = |text: &String| text.parse::<VtaskRole>().ok();
    let head =
        modules.into_iter().find(|module| module.settings.get("vtask_role").and_then(role) == Some(VtaskRole::Head));
    let module = Some(head.context("the app has no module with `vtask_role: head`")?.name);
    task.call(ask::BindVtask)?;
    let is_about_this_hop = |name: &str| ["from_", "last_from_", "to_"].iter().any(|start| name.starts_with(start));
    let mut headers = task.headers.clone();
    headers
        .retain(|name, _| !is_about_this_hop(name) && !["task_id", "_vtask_id", "_vtask_size_sema"].contains(&&**name));
    task.emit(vec![NewTask { module, app: None, body: task.body.clone(), headers }])
}
